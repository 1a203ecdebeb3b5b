"""Keeps the largest entries of a row, in a heap that lies where the result will hold them."""

from __future__ import annotations

from typing import NamedTuple

from sparsa.compiler.loop.arithmetic import is_nan
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import FALSE, TRUE, ZERO, Constant, Expression, cast, minimum, select
from sparsa.compiler.loop.types import arithmetic_type, dtype_of
from sparsa.compiler.lower.output.workspace import shell_sort
from sparsa.compiler.notation.monoids import MAX


class _Entry(NamedTuple):
    coordinate: Expression
    value: Expression

    def loses_to(self, other: _Entry) -> Expression:
        """NaN is larger than any number, and of equal values the first wins."""
        return _is_less(self.value, other.value) | ~_is_less(other.value, self.value) & (
            self.coordinate > other.coordinate
        )


def _is_less(left: Expression, right: Expression) -> Expression:
    return (left < right) | is_nan(right) & ~is_nan(left) if left.type.kind == "float" else left < right


class Heap:
    """Has room for `limit` entries, at least one. They become a heap, with the worst first, when one more comes."""

    def __init__(self, builder: Builder, coordinates: Expression, values: Expression, limit: Expression) -> None:
        self.builder, self.limit = builder, limit
        self.coordinates, self.values = builder.let(coordinates, "best"), builder.let(values, "best")
        self.type = arithmetic_type(values.type.element)
        self.size, self.is_heap = builder.variable(0, "size"), builder.variable(FALSE, "is_heap")
        self.floor = builder.variable(Constant(self.type, MAX.identity(dtype_of(self.type))), "floor")

    def offer(self, coordinate: Expression, value: Expression) -> None:
        """Most values of a long row are below the floor, and cost one comparison."""
        builder, entry = self.builder, _Entry(cast(coordinate, self.coordinates.type.element), value)

        def append() -> None:
            self._write(self.size, entry)
            builder.assign(self.size, self.size + 1)

        def replace_worst() -> None:
            with builder.loop(0, select(self.is_heap, 0, self.limit >> 1)) as step:
                parent = builder.let((self.limit >> 1) - 1 - step, "parent")
                self._sift(parent, self._read(parent))
            builder.assign(self.is_heap, TRUE)
            with builder.when(self._read(ZERO).loses_to(entry)):
                self._sift(ZERO, entry)
            builder.assign(self.floor, self._read(ZERO).value)

        with builder.when(~(value < self.floor)):
            builder.branch(self.size < self.limit, append, replace_worst)

    def sort(self) -> None:
        """By coordinate."""
        shell_sort(self.builder, self.size, self.coordinates, self.values)

    def _read(self, place: Expression) -> _Entry:
        let = self.builder.let
        return _Entry(let(self.coordinates[place], "coordinate"), let(cast(self.values[place], self.type)))

    def _write(self, place: Expression, entry: _Entry) -> None:
        self.builder.store(self.coordinates, place, entry.coordinate)
        self.builder.store(self.values, place, cast(entry.value, self.values.type.element))

    def _sift(self, start: Expression, entry: _Entry) -> None:
        builder, hole = self.builder, self.builder.variable(start, "hole")
        with builder.repeat(2 * hole + 1 < self.limit):
            left, right = builder.let(2 * hole + 1, "left"), builder.let(minimum(2 * hole + 2, self.limit - 1), "right")
            child = builder.let(left + cast(self._read(right).loses_to(self._read(left)), left.type), "child")
            worse = self._read(child)
            builder.leave(entry.loses_to(worse))
            self._write(hole, worse)
            builder.assign(hole, child)
        self._write(hole, entry)
