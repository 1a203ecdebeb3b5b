"""Tracing: running operators on stand-ins for the arguments, to record a Graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa.errors import SparsaValueError
from sparsa.formats.format import AnyFormat, dense_format
from sparsa.formats.levels import Array
from sparsa.frontend.arithmetic import Arithmetic
from sparsa.frontend.terms import Scalar, Term, require_fits, typed
from sparsa.graph.define import define, store
from sparsa.graph.nodes import Graph
from sparsa.notation.expressions import (
    INDEX_DTYPE,
    Access,
    DType,
    Expression,
    Index,
    Number,
    Operand,
    Reduce,
    Strides,
    Structure,
)
from sparsa.notation.functions import FUNCTIONS
from sparsa.notation.promotion import Kind
from sparsa.notation.sizes import Size
from sparsa.schedule.schedule import Schedule
from sparsa.storage.pattern import Pattern

MAXIMUM_RANK = 16
_LETTERS = "ijklmnpqrsuvwxyz"


class Traced(Arithmetic):
    """Stands for a tensor or a number while a function is traced."""

    __slots__ = ("name", "sizes", "trace")

    def __init__(self, trace: Trace, name: str, sizes: tuple[Size, ...]) -> None:
        self.trace, self.name, self.sizes = trace, name, sizes

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def example_shape(self) -> tuple[int, ...]:
        return tuple(size.example for size in self.sizes)

    @property
    def is_sparse(self) -> bool:
        return False

    def at(self, subscripts: Sequence[Expression]) -> Term:
        raise NotImplementedError

    def broadcast_at(self, indices: Sequence[Index]) -> Term:
        """The element at these indices. A dimension of size one stretches, and any other must match."""
        subscripts: list[Expression] = []
        stretched = []
        for size, index in zip(self.sizes, indices):
            if size.example == index.extent.example:
                size.join(index.extent)
                subscripts.append(index)
            else:
                assert size.pin() == 1
                stretched.append(Index("unit", size))
                subscripts.append(stretched[-1] if self.has_pattern else Number(INDEX_DTYPE, 0))
        term = self.at(subscripts)
        if not (stretched and self.has_pattern):
            return term
        squeezed = Reduce(FUNCTIONS["add"], tuple(stretched), term.expression)
        return typed(
            store(self.trace.graph, squeezed, is_sparse=len(stretched) < self.ndim and self.is_sparse),
            term.kind is None,
        )

    @property
    def has_pattern(self) -> bool:
        return False


class TracedTensor(Traced):
    __slots__ = ("adopts", "operand")

    def __init__(self, trace: Trace, operand: Operand, adopts: bool = False) -> None:
        super().__init__(trace, operand.name, operand.shape)
        self.operand, self.adopts = operand, adopts

    @property
    def is_sparse(self) -> bool:
        return self.operand.is_sparse

    @property
    def has_pattern(self) -> bool:
        return self.operand.structure is not None

    def at(self, subscripts: Sequence[Expression]) -> Term:
        return typed(Access(self.operand, tuple(subscripts)), self.adopts)


class TracedNumber(Traced):
    """A number that is passed by value, converted on the way in to each type that it is used as."""

    __slots__ = ("_operands", "example", "kind", "place")

    def __init__(self, trace: Trace, name: str, place: int, kind: Kind, example: Scalar) -> None:
        super().__init__(trace, name, ())
        self.place, self.kind, self.example = place, kind, example
        self._operands: dict[DType, Operand] = {}

    def at(self, subscripts: Sequence[Expression]) -> Term:
        return Term(self.kind, self._as_type)

    def _as_type(self, dtype: DType) -> Expression:
        require_fits(self.example, dtype)
        require_fits(self.example, INDEX_DTYPE if dtype.kind in "iu" else dtype)
        if dtype not in self._operands:
            self._operands[dtype] = Operand(self.name, dtype, (), dense_format(()), by_value=True)
            self.trace.graph.inputs.append((self.place, self._operands[dtype]))
        return Access(self._operands[dtype], ())

    def as_size(self, what: str) -> Size:
        if not isinstance(self.example, int) or isinstance(self.example, bool) or self.example < 0:
            raise SparsaValueError(f"{what} must be an integer that is not negative, not {self.example!r}")
        size = Size(self.example)
        self.trace.graph.size_arguments.append((self.place, size))
        return size


class Trace:
    def __init__(self) -> None:
        self.graph = Graph()
        self._structures: dict[int, Structure] = {}

    def _take_places(self, count: int) -> int:
        self.graph.argument_count += count
        return self.graph.argument_count - count

    def _sizes(self, name: str, shape: Sequence[int]) -> tuple[Size, ...]:
        if len(shape) > MAXIMUM_RANK:
            raise SparsaValueError(f"{name} has {len(shape)} dimensions, and kernels take at most {MAXIMUM_RANK}")
        return tuple(map(Size, shape))

    def number(self, name: str, value: Scalar, kind: Kind) -> TracedNumber:
        return TracedNumber(self, name, self._take_places(1), kind, value)

    def array(self, name: str, array: Array) -> TracedTensor:
        order, strides = _layout(array)
        operand = Operand(name, array.dtype, self._sizes(name, array.shape), dense_format(order), strides=strides)
        self.graph.inputs.append((self._take_places(1), operand))
        return TracedTensor(self, operand)

    def tensor(self, name: str, pattern: Pattern, values: Array | None, adopts: bool) -> TracedTensor:
        density = max(pattern.slots, 1) / max(math.prod(pattern.shape), 1)
        structure = self._structures.setdefault(pattern.identity, Structure(min(density, 0.5)))
        dtype = np.dtype(np.float64) if values is None else values.dtype
        operand = Operand(
            name, dtype, self._sizes(name, pattern.shape), pattern.sized_format, structure, values is not None
        )
        self.graph.inputs.append((self._take_places(2), operand))
        return TracedTensor(self, operand, adopts)

    def define(
        self,
        indices: Sequence[Index],
        value: Expression,
        name: str | None = None,
        format: AnyFormat | None = None,
        schedule: Schedule | None = None,
    ) -> TracedTensor:
        return TracedTensor(self, define(self.graph, indices, value, name=name, format=format, schedule=schedule))


def _layout(array: Array) -> tuple[list[int], Strides]:
    """The dimensions from the largest stride to the smallest, and what is known of the strides."""
    order = list(range(array.ndim))
    if array.flags.c_contiguous:
        return order, "packed"
    order.sort(key=lambda d: (array.shape[d] > 1, array.strides[d] == array.itemsize, -abs(array.strides[d] or 2**62)))
    if array.transpose(order).flags.c_contiguous:
        return order, "packed"
    return order, "unit" if array.strides[order[-1]] == array.itemsize else "any"


def indices_for(sizes: Sequence[Size]) -> tuple[Index, ...]:
    return tuple(Index(_LETTERS[number % len(_LETTERS)], size) for number, size in enumerate(sizes))


def broadcast(operands: Sequence[Traced]) -> tuple[tuple[Index, ...], list[Term]]:
    """The result's indices, and each operand's element there."""
    rank = max(operand.ndim for operand in operands)
    sizes = []
    for back in range(rank, 0, -1):
        found = [operand.sizes[-back] for operand in operands if operand.ndim >= back]
        sizes.append(next((size for size in found if size.example != 1), found[0]))
        if any(size.example not in (1, sizes[-1].example) for size in found):
            shapes = " and ".join(f"{o.name} of shape {o.example_shape}" for o in operands if o.ndim)
            raise SparsaValueError(f"{shapes} cannot be broadcast together")
    indices = indices_for(sizes)
    return indices, [operand.broadcast_at(indices[rank - operand.ndim :]) for operand in operands]


def is_traced(value: Any) -> bool:
    return isinstance(value, Traced)
