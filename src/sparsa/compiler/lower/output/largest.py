"""Keeps the largest entries of a row: a few in a shortlist that is ranked with vectors, and more in a heap."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from sparsa import heuristics
from sparsa.compiler.loop.arithmetic import is_nan
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    TRUE,
    ZERO,
    Constant,
    Expression,
    as_index,
    cast,
    equal,
    minimum,
    rarely,
    select,
)
from sparsa.compiler.loop.types import INT32, arithmetic_type, dtype_of
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.output.workspace import shell_sort
from sparsa.compiler.notation.monoids import MAX


class _Entry(NamedTuple):
    coordinate: Expression
    value: Expression

    def loses_to(self, other: _Entry) -> Expression:
        """NaN is larger than any number, and of equal values the first wins."""
        is_later = self.coordinate > other.coordinate
        return _is_less(self.value, other.value) | ~_is_less(other.value, self.value) & is_later


def _is_less(left: Expression, right: Expression) -> Expression:
    return ~((left >= right) | is_nan(left)) if left.type.kind == "float" else left < right


class Largest:
    """Takes entries, and leaves the `limit` largest, at least one, in the result's arrays, sorted by coordinate.

    Those that it holds so far lie in `coordinates` and `values`. No value below the `floor` can be among the largest.
    """

    def __init__(self, frame: Frame, coordinates: Expression, values: Expression, limit: Expression) -> None:
        self.frame, self.builder, self.limit = frame, frame.builder, limit
        self.coordinates, self.values = self.builder.let(coordinates, "best"), self.builder.let(values, "best")
        self.type, self.size = arithmetic_type(values.type.element), self.builder.variable(0, "size")
        self.floor = self.builder.variable(Constant(self.type, MAX.identity(dtype_of(self.type))), "floor")

    def offer(self, coordinate: Expression, value: Expression, is_eligible: Expression = TRUE) -> None:
        raise NotImplementedError

    def finish(self, came_in_order: bool) -> Expression:
        """Gives how many entries it left."""
        raise NotImplementedError

    def _read(self, place: Expression) -> _Entry:
        let = self.builder.let
        return _Entry(let(self.coordinates[place], "coordinate"), let(cast(self.values[place], self.type)))

    def _write(self, place: Expression, entry: _Entry) -> None:
        for array, part in zip((self.coordinates, self.values), entry):
            self.builder.store(array, place, cast(part, array.type.element))


class Shortlist(Largest):
    """Collects entries on the stack, and whenever that is full, ranks each against all. No branch depends on one."""

    def __init__(self, frame: Frame, coordinates: Expression, values: Expression, limit: Expression) -> None:
        super().__init__(frame, coordinates, values, limit)
        self._result = self.coordinates, self.values
        self.coordinates, self.values, self._ranks = (
            self.builder.local(element, heuristics.SHORTLIST, "shortlist")
            for element in (coordinates.type.element, self.type, INT32)
        )

    def offer(self, coordinate: Expression, value: Expression, is_eligible: Expression = TRUE) -> None:
        builder = self.builder
        self._write(self.size, _Entry(coordinate, value))
        builder.assign(self.size, self.size + as_index(is_eligible & ~(value < self.floor)))
        with builder.when(rarely(equal(self.size, heuristics.SHORTLIST))):
            self._prune()

    def finish(self, came_in_order: bool) -> Expression:
        builder = self.builder
        with builder.when(self.size > self.limit):
            self._prune()
        if not came_in_order:
            self._rank(lambda one, other: one.coordinate > other.coordinate)
        with builder.loop(0, self.size) as place:
            for array, part in zip(self._result, self._read(place)):
                builder.store(array, place if came_in_order else self._ranks[place], cast(part, array.type.element))
        return self.size

    def _prune(self) -> None:
        builder, kept = self.builder, self.builder.variable(0, "kept")
        self._rank(_Entry.loses_to)
        with builder.loop(0, self.size) as place:
            entry, rank = self._read(place), builder.let(as_index(self._ranks[place]), "rank")
            self._write(kept, entry)
            builder.assign(kept, kept + as_index(rank < self.limit))
            builder.assign(self.floor, select(equal(rank, self.limit - 1), entry.value, self.floor))
        builder.assign(self.size, self.limit)

    def _rank(self, is_behind: Callable[[_Entry, _Entry], Expression]) -> None:
        """Counts, for each entry, the others that it is behind."""
        builder, lanes = self.builder, min(self.frame.target.lanes(INT32.size), heuristics.SHORTLIST)
        with builder.loop(0, self.size, lanes) as first, builder.lanes(lanes) as lane:
            entry, rank = self._read(first + lane), builder.variable(Constant(INT32, 0), "rank")
            with builder.loop(0, self.size) as other:
                builder.assign(rank, rank + cast(is_behind(entry, self._read(other)), INT32))
            builder.store(self._ranks, first + lane, rank)


class Heap(Largest):
    """Works in the result's arrays. They become a heap, with the worst first, when one entry too many comes."""

    def __init__(self, frame: Frame, coordinates: Expression, values: Expression, limit: Expression) -> None:
        super().__init__(frame, coordinates, values, limit)
        self.is_heap = self.builder.variable(FALSE, "is_heap")

    def offer(self, coordinate: Expression, value: Expression, is_eligible: Expression = TRUE) -> None:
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

        with builder.when(is_eligible & ~(value < self.floor)):
            builder.branch(self.size < self.limit, append, replace_worst)

    def finish(self, came_in_order: bool) -> Expression:
        with self.builder.when(self.is_heap if came_in_order else TRUE):
            shell_sort(self.builder, self.size, self.coordinates, self.values)
        return self.size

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
