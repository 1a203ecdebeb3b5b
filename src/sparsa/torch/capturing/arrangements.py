"""Traced tensors whose elements may lie in another order than their axes.

Each axis is a product of factors, and so is each dimension of the array that holds the elements. A reshape or a
transpose only regroups the factors, so heads are split and merged for nothing. A product with weights gives its result
with the features first, where the tokens fill the vectors, and the work after it keeps that order.
"""

from __future__ import annotations

import itertools
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy

import sparsa as sa
from sparsa.torch.capturing.size_formulas import ONE, Formula, Shape, TracedSizes, quotient


@dataclass(frozen=True, eq=False)
class Factor:
    size: Formula  # never 1


Group = tuple[Factor, ...]  # the outermost first
# Multiplies a matrix by weights. Its flag says that a token is a column, and not a row, of that and of the result.
Product = Callable[[Any, bool], Any]


def group_of(size: Formula) -> Group:
    return () if size == 1 else (Factor(size),)


def _joined(groups: Iterable[Group]) -> Group:
    return tuple(itertools.chain.from_iterable(groups))


def _shape_of(groups: Iterable[Group]) -> Shape:
    return tuple(sympy.Mul(*(factor.size for factor in group)) for group in groups)


def _cut(groups: Iterable[Group], are_apart: Callable[[Factor, Factor], bool]) -> list[Group]:
    pieces: list[Group] = []
    for group in groups:
        for number, factor in enumerate(group):
            if number and not are_apart(group[number - 1], factor):
                pieces[-1] += (factor,)
            else:
                pieces.append((factor,))
    return pieces


@dataclass(frozen=True, eq=False)
class Arranged:
    """`dimensions` are those of the traced `array`, and `axes` those of the tensor. Both have the same factors."""

    sizes: TracedSizes
    array: Any
    dimensions: tuple[Group, ...]
    axes: tuple[Group, ...]

    @staticmethod
    def plain(sizes: TracedSizes, array: Any, shape: Shape) -> Arranged:
        array, axes = sizes.trace.tensor_of(sizes.trace.lift(array)), tuple(map(group_of, shape))
        for size, formula in zip(array.sizes, shape, strict=True):
            sizes.unify(formula, size)
        return Arranged(sizes, array, axes, axes)

    @property
    def shape(self) -> Shape:
        return _shape_of(self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def logical(self) -> Any:
        """The array that PyTorch would have."""
        return self.laid(self.axes)

    def laid(self, dimensions: Sequence[Group]) -> Any:
        """An array with these dimensions. It is a view, or a transpose that fuses into its readers, if it can be."""
        if tuple(dimensions) == self.dimensions:
            return self.array
        following = {first: second for group in dimensions for first, second in itertools.pairwise(group)}
        pieces = _cut([_joined(self.dimensions)], lambda first, second: following.get(first) is not second)
        order = sorted(range(len(pieces)), key=lambda number: _joined(dimensions).index(pieces[number][0]))
        array = self.array
        if order != sorted(order):
            array = sa.transpose(array.reshape(self.sizes.numbers(_shape_of(pieces))), order)
        return array.reshape(self.sizes.numbers(_shape_of(dimensions)))

    def with_dimensions(self, dimensions: Sequence[Group]) -> Arranged:
        return replace(self, array=self.laid(dimensions), dimensions=tuple(dimensions))

    def astype(self, dtype: Any) -> Arranged:
        is_same = str(dtype).removeprefix("torch.") == self.array.dtype.name
        return self if is_same else replace(self, array=self.array.astype(dtype))

    def permuted(self, order: Iterable[int]) -> Arranged:
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def swapped(self, first: int = -2, second: int = -1) -> Arranged:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.permuted(order)

    def padded(self, rank: int) -> Arranged:
        return replace(self, axes=((),) * (rank - self.ndim) + self.axes)

    def reshaped(self, shape: Sequence[Formula]) -> Arranged:
        waiting, dimensions, axes = list(_joined(self.axes)), self.dimensions, []
        for size in shape:
            group: Group = ()
            while size != 1 and waiting:
                if (rest := quotient(size, waiting[0].size)) is not None:
                    group, size = (*group, waiting.pop(0)), rest
                elif (rest := quotient(waiting[0].size, size)) is not None:
                    whole, parts = waiting[0], (Factor(size), Factor(rest))
                    dimensions = tuple(_joined(parts if f is whole else (f,) for f in own) for own in dimensions)
                    waiting[:1] = parts
                else:
                    break
            if size != 1:
                break
            axes.append(group)
        if waiting or len(axes) < len(shape):
            return Arranged.plain(self.sizes, self.logical.reshape(self.sizes.numbers(shape)), tuple(shape))
        return replace(self, dimensions=dimensions, axes=tuple(axes))

    def sliced(self, axis: int, key: slice, size: Formula) -> Arranged:
        """`size` is what the key leaves of the axis."""
        old, new, axes = self.axes[axis], group_of(size), list(self.axes)
        pieces = _cut(self.dimensions, lambda first, second: (first in old) != (second in old))
        place = next((number for number, piece in enumerate(pieces) if piece[0] in old), 0)
        before, after = pieces[:place], [piece for piece in pieces[place:] if piece[0] not in old]
        array, axes[axis] = self.laid([*before, old, *after])[(*[slice(None)] * place, key)], new
        self.sizes.unify(size, array.sizes[place])
        return Arranged(self.sizes, array, (*before, new, *after), tuple(axes))

    def along(self, axes: Iterable[int], function: Callable[[Any, tuple[int, ...]], Any], reduces: bool) -> Arranged:
        """`function` takes an array and the dimensions for these axes. If it `reduces`, it leaves them of size 1."""
        chosen = _joined(self.axes[axis] for axis in axes)
        pieces = _cut(self.dimensions, lambda first, second: (first in chosen) != (second in chosen))
        pieces += [] if chosen else [()]
        places = tuple(number for number, piece in enumerate(pieces) if not piece or piece[0] in chosen)

        def left(groups: Iterable[Group]) -> tuple[Group, ...]:
            return tuple(() if reduces and group and group[0] in chosen else group for group in groups)

        return Arranged(self.sizes, function(self.laid(pieces), places), left(pieces), left(self.axes))


def _matched(tensor: Arranged, axes: Sequence[Group]) -> tuple[Arranged, dict[Factor, Group]]:
    """A tensor that broadcasts to these axes, regrouped to have its own factors for each of theirs that it spans."""
    spanned = _joined(group for group, own in zip(axes, tensor.padded(len(axes)).axes) if own)
    tensor = tensor.reshaped([factor.size for factor in spanned])
    return tensor, dict(zip(spanned, tensor.axes))


def elementwise(function: Callable[..., Any], *tensors: Arranged) -> Arranged:
    """The result lies as an operand that is not broadcast does, and by choice as one that a product has arranged."""
    rank = max(tensor.ndim for tensor in tensors)
    padded = [tensor.padded(rank) for tensor in tensors]
    shape = [next((size for size in own if size != 1), ONE) for own in zip(*(tensor.shape for tensor in padded))]
    axes = dimensions = tuple(map(group_of, shape))
    if whole := [tensor for tensor in padded if [*map(bool, tensor.axes)] == [*map(bool, axes)]]:
        lead = min(whole, key=lambda own: (_joined(own.dimensions) == _joined(own.axes), len(own.dimensions)))
        axes, dimensions = lead.axes, lead.dimensions
    matches = [_matched(tensor, axes) for tensor in tensors]
    dimensions = tuple(_cut(dimensions, lambda a, b: any((a in own) != (b in own) for _, own in matches))) or ((),)
    arrays = (  # PyTorch's type rules tell a tensor with no axes from one with a single element
        tensor.laid([_joined(own.get(factor, ()) for factor in group) for group in dimensions] * bool(given.axes))
        for given, (tensor, own) in zip(tensors, matches)
    )
    return Arranged(tensors[0].sizes, function(*arrays), dimensions if rank else (), axes)


def float_product(matrix: Any, x: Any, has_columns: bool) -> Any:
    return sa.einsum("nc,ci->ni" if has_columns else "nc,ic->in", matrix, x, format="dense")


def weighted(x: Arranged, product: Product, features: Formula, features_first: bool) -> Arranged:
    """The product reads `x` as it lies. Its result has so many `features`, and turning it costs no pass of its own."""
    summed, new, factors = x.axes[-1], group_of(features), _joined(x.dimensions)
    tokens = tuple(factor for factor in factors if factor not in summed)
    has_columns = bool(tokens) and factors[-1] in tokens
    given, made = ((summed, tokens), (new, tokens)) if has_columns else ((tokens, summed), (tokens, new))
    array = Arranged.plain(x.sizes, product(x.laid(given), has_columns), _shape_of(made)).array
    y = Arranged(x.sizes, array, made, (*x.axes[:-1], new))
    return y.with_dimensions((new, tokens) if features_first and tokens else (tokens, new))


def batched_product(left: Arranged, right: Arranged) -> Arranged:
    """The result lies as the left operand does, with the new axis in the place of the summed one.

    So if queries have their tokens innermost, the scores do too, and then the heads' results lie as the queries did.
    """
    left, right = left.padded(right.ndim), right.padded(left.ndim)
    *batch, _, summed = left.axes
    if any(own and not group for own, group in zip(right.axes, batch)):
        shape = [own if size == 1 else size for size, own in zip(left.shape[:-2], right.shape)]
        product = sa.matmul(left.logical, right.logical)
        return Arranged.plain(left.sizes, product, (*shape, left.shape[-2], right.shape[-1]))
    column, factors = Factor(right.shape[-1]), _joined(left.dimensions)
    shared = (*_joined(group for group, own in zip(batch, right.axes) if own), *summed, column)
    place = next((number for number, factor in enumerate(factors) if factor in summed), len(factors))
    order = [factor for factor in (*factors[:place], column, *factors[place:]) if factor not in summed]
    right = right.reshaped([factor.size for factor in shared])
    stored = _joined(right.dimensions)
    pairs = sorted(zip(shared, right.axes), key=lambda pair: stored.index(pair[1][0]) if pair[1] else -1)
    letters = dict(zip((*factors, column), string.ascii_lowercase))
    terms = ("".join(map(letters.__getitem__, own)) for own in (factors, dict(pairs), order))
    arrays = left.laid([(factor,) for factor in factors]), right.laid([group for _, group in pairs])
    new = () if column.size == 1 else (column,)
    dimensions = tuple(new if factor is column else (factor,) for factor in order)
    return Arranged(left.sizes, sa.einsum("{},{}->{}".format(*terms), *arrays), dimensions, (*left.axes[:-1], new))
