"""Index expressions: a scalar formula over tensor elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from sparsa.compiler.formats.format import AnyFormat, Format, dense_format, is_dense
from sparsa.compiler.notation.functions import FUNCTIONS, Function
from sparsa.compiler.notation.monoids import SUM, Monoid
from sparsa.compiler.notation.sizes import Size

DType = np.dtype[Any]
INDEX_DTYPE: DType = np.dtype(np.int64)
# How a plain array's strides are known: they follow from its shape, or only its last level's is one, or neither.
Strides = Literal["packed", "unit", "any"]


@dataclass(frozen=True, eq=False)
class Structure:
    """Stands for a set of index arrays. Operands with the same structure are iterated once for all."""

    density: float = 0.01  # in the call being traced; it only guides the order of contractions
    is_bags: bool = False  # whether each coordinate of its last level is its own position


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor in a program. One without a structure is a plain array, or a scalar held by value.

    If its pattern is another operand's, `pattern_owner` holds that one, and its own dimension for each of the owner's.
    """

    name: str
    dtype: DType
    shape: tuple[Size, ...]
    format: AnyFormat  # with its index widths decided
    structure: Structure | None = None
    has_values: bool = True
    strides: Strides = "packed"
    by_value: bool = False
    pattern_owner: tuple[Operand, tuple[int, ...]] | None = None

    @property
    def is_sparse(self) -> bool:
        return not is_dense(self.format)

    @property
    def order(self) -> tuple[int, ...]:
        """A plain array's dimensions, from the largest stride to the smallest."""
        assert isinstance(self.format, Format)
        return tuple(coordinate.base.dimension for coordinate in self.format.coordinates)


def array_operand(name: str, dtype: DType, shape: tuple[Size, ...]) -> Operand:
    return Operand(name, dtype, shape, dense_format(range(len(shape))))


@dataclass(frozen=True, eq=False)
class Index:
    """An index variable. As an expression, it is its own value."""

    name: str
    extent: Size
    dtype = INDEX_DTYPE


@dataclass(frozen=True)
class Extent:
    """A size, as a value."""

    size: Size
    dtype = INDEX_DTYPE


@dataclass(frozen=True)
class Number:
    dtype: DType
    value: bool | int | float | complex

    def __eq__(self, other: object) -> bool:
        """Python holds 0.0 and -0.0 to be equal, but they compute differently."""
        if not isinstance(other, Number):
            return NotImplemented
        is_equal = (self.dtype, self.value) == (other.dtype, other.value)
        return is_equal and repr(complex(self.value)) == repr(complex(other.value))


@dataclass(frozen=True)
class Access:
    """An element. A sparse operand's subscripts are index variables; an array's are any integer expressions."""

    operand: Operand
    subscripts: tuple[Expression, ...]

    @property
    def dtype(self) -> DType:
        return self.operand.dtype

    @property
    def is_scatter(self) -> bool:
        """Whether its subscripts are anything but distinct index variables."""
        return len({subscript for subscript in self.subscripts if isinstance(subscript, Index)}) < len(self.subscripts)

    @property
    def indices(self) -> tuple[Index, ...]:
        indices = tuple(subscript for subscript in self.subscripts if isinstance(subscript, Index))
        assert len(indices) == len(self.subscripts)
        return indices


@dataclass(frozen=True)
class Apply:
    """An elementwise function of operands that already have the types it takes."""

    dtype: DType
    function: Function
    operands: tuple[Expression, ...]

    def __hash__(self) -> int:
        """Kept, since passes hash every level of an expression, which would be quadratic in its depth."""
        if (known := self.__dict__.get("_hash")) is None:
            known = self.__dict__["_hash"] = hash((self.dtype, self.function, self.operands))
        return known


@dataclass(frozen=True)
class Cast:
    dtype: DType
    value: Expression


@dataclass(frozen=True)
class On:
    """`value` wherever `mask` is present, and absent elsewhere. The mask's own values are not read."""

    mask: Expression
    value: Expression

    @property
    def dtype(self) -> DType:
        return self.value.dtype


@dataclass(frozen=True)
class Reduce:
    """Folds the terms that are present, starting from the monoid's identity."""

    monoid: Monoid
    indices: tuple[Index, ...]
    body: Expression

    @property
    def dtype(self) -> DType:
        return self.body.dtype

    @property
    def is_sum(self) -> bool:
        return self.monoid is SUM

    @property
    def identity(self) -> Number:
        return Number(self.dtype, self.monoid.identity(self.dtype))


@dataclass(frozen=True)
class Previous:
    """The result's own element one step back along an index, or zero at its start."""

    dtype: DType
    index: Index


Expression = Index | Extent | Number | Access | Apply | Cast | On | Reduce | Previous


def children(expression: Expression) -> tuple[Expression, ...]:
    match expression:  # with no captures, which take Python several times as long
        case Index():
            return ()
        case Access():
            return expression.subscripts
        case Apply():
            return expression.operands
        case Cast():
            return (expression.value,)
        case Reduce():
            return (expression.body,)
        case Previous():
            return (expression.index,)
        case On():
            return expression.mask, expression.value
    return ()


def map_children(expression: Expression, change: Callable[[Expression], Expression]) -> Expression:
    match expression:
        case Access(operand, subscripts):
            return Access(operand, tuple(map(change, subscripts)))
        case Apply(dtype, function, operands):
            return Apply(dtype, function, tuple(map(change, operands)))
        case Cast(dtype, value):
            return Cast(dtype, change(value))
        case On(mask, value):
            return On(change(mask), change(value))
        case Reduce():
            return replace(expression, body=change(expression.body))
    return expression


def subexpressions(expression: Expression) -> Iterator[Expression]:
    """Every node, parents first and from left to right."""
    pending = [expression]
    while pending:
        node = pending.pop()
        yield node
        pending.extend(reversed(children(node)))


def evaluated(expression: Expression) -> list[Expression]:
    """The distinct nodes that are computed, which masks are not."""
    found: dict[Expression, None] = {}
    pending = [expression]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending.extend((node.value,) if isinstance(node, On) else reversed(children(node)))
    return list(found)


def accesses(*expressions: Expression) -> list[Access]:
    """In the order of `subexpressions`."""
    found: dict[Access, None] = {}
    pending = list(expressions[::-1])
    while pending:
        if isinstance(node := pending.pop(), Access):
            found[node] = None
        if not isinstance(node, Index):
            pending += children(node)[::-1]
    return list(found)


def sparse_accesses(*expressions: Expression) -> list[Access]:
    return [access for access in accesses(*expressions) if access.operand.is_sparse]


def outer_reductions(expression: Expression) -> list[Reduce]:
    """The reductions that lie inside no other."""
    if isinstance(expression, Reduce):
        return [expression]
    return list(dict.fromkeys(found for child in children(expression) for found in outer_reductions(child)))


def free_indices(*expressions: Expression) -> list[Index]:
    found: dict[Index, None] = {}
    for expression in expressions:
        if isinstance(expression, Index):
            found[expression] = None
        elif inner := children(expression):
            for index in free_indices(*inner):
                if not (isinstance(expression, Reduce) and index in expression.indices):
                    found[index] = None
    return list(found)


def substitute(expression: Expression, replacements: Mapping[Any, Expression]) -> Expression:
    if expression in replacements:
        return replacements[expression]
    return map_children(expression, lambda child: substitute(child, replacements))


def cast(value: Expression, dtype: DType) -> Expression:
    return value if value.dtype == dtype else Cast(dtype, value)


def apply(name: str, *operands: Expression) -> Expression:
    """A function of typed operands, promoted as NumPy would."""
    function = FUNCTIONS[name]
    taken, result = function.signature(*(operand.dtype for operand in operands))
    return Apply(result, function, tuple(map(cast, operands, taken)))


def factors_of(expression: Expression) -> list[Expression]:
    if isinstance(expression, Apply) and expression.function is FUNCTIONS["multiply"]:
        return [factor for operand in expression.operands for factor in factors_of(operand)]
    return [expression]


def product_of(factors: list[Expression]) -> Expression:
    """The product of factors of one type, in that type."""
    result = factors[0]
    for factor in factors[1:]:
        result = Apply(result.dtype, FUNCTIONS["multiply"], (result, factor))
    return result


def total(indices: tuple[Index, ...], body: Expression) -> Expression:
    return Reduce(SUM, indices, body) if indices else body


def stride_of(subscript: Expression, index: Index) -> int | None:
    """How far a subscript moves for each step of an index, if that is a constant."""
    if index not in free_indices(subscript):
        return 0
    match subscript:
        case Index():
            return 1
        case Apply(_, function, (left, right)) if subscript.dtype == INDEX_DTYPE:
            strides = stride_of(left, index), stride_of(right, index)
            if strides[0] is None or strides[1] is None:
                return None
            if function.name in ("add", "subtract"):
                return strides[0] + (strides[1] if function.name == "add" else -strides[1])
            for factor, stride in (left, strides[1]), (right, strides[0]):
                if function.name == "multiply" and isinstance(factor, Number) and isinstance(factor.value, int):
                    return factor.value * stride
    return None


_INDEX_LETTERS = "ijklmnpqrsuvwxyz"


def indices_for(sizes: Sequence[Size]) -> tuple[Index, ...]:
    return tuple(Index(_INDEX_LETTERS[number % len(_INDEX_LETTERS)], size) for number, size in enumerate(sizes))


def everywhere(operand: Operand) -> tuple[Index, ...]:
    return indices_for(operand.shape)


def unmasked(expression: Expression) -> Expression:
    """The same value, where every sparse operand is known to be present."""
    return unmasked(expression.value) if isinstance(expression, On) else map_children(expression, unmasked)


def symbol(name: str, dtype: DType) -> Access:
    """A number that whoever evaluates an expression supplies."""
    return Access(Operand(name, dtype, (), dense_format(()), by_value=True), ())
