"""A task's workspace: it sums one row of a sparse result in any order, and gives it back sorted.

It is indexed by coordinate, unless the dimension is far larger than the operands' entry counts. Then
it is a hash table, big enough for every coordinate that the task can meet, so it never has to grow.
A task with few terms, as in a sparse vector times a matrix, clears only the places that they reach.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from sparsa import heuristics
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    TRUE,
    ZERO,
    Constant,
    Expression,
    Symbol,
    Value,
    as_index,
    cast,
    equal,
    maximum,
    minimum,
    not_equal,
    select,
    unary,
)
from sparsa.compiler.loop.types import INDEX, UINT32, UINT64, Type
from sparsa.compiler.lower.frame import Frame

_FIBONACCI = Constant(UINT64, 0x9E3779B97F4A7C15)  # 2**64 over the golden ratio: Knuth's multiplicative hash
_BIT = Constant(UINT64, 1)

# Adds a term: takes its coordinate, and a function from the total so far to the new one.
Add = Callable[[Expression, Callable[[Expression], Expression]], None]


@dataclass(frozen=True)
class Workspace:
    builder: Builder
    is_hashed: Expression
    is_lazy: Expression  # whether it starts with no place cleared
    is_crowded: Expression | None  # if it serves one row alone: whether that has as many terms as there are places
    size: Expression
    row_mark: Symbol  # marks the places used by this row, so that nothing is cleared between rows
    found: Symbol
    terms: Symbol  # how many were added to this row
    marks: Expression
    keys: Expression
    # Only when values are computed:
    identity: Expression  # what a total is between rows
    totals: Expression
    coordinates: Expression
    bits: Expression  # one for each coordinate
    words: Expression  # one bit for each word of `bits`

    def count_row(self, loops: Callable[[Callable[[Expression], object]], None]) -> Expression:
        """How many different coordinates the loops pass to the function that they are given."""
        self._begin_row()
        with self.builder.when(self.is_lazy):
            loops(lambda coordinate: self.builder.store(self.marks, coordinate, 0))
        loops(self._note)
        return self.found

    def sum_row(self, loops: Callable[[Add], None]) -> None:
        """The loops are emitted for each way to add, which all give the same sums. The row before chooses."""
        builder = self.builder
        is_short = self.found <= heuristics.LONGEST_PREDICTED_ROW
        repeats = select(is_short, heuristics.TERMS_TO_PREDICT, heuristics.TERMS_TO_PREDICT_LONG_ROWS)
        mostly_repeats = builder.let(self.terms > self.found * repeats, "mostly_repeats")
        hashed, direct = replace(self, is_hashed=TRUE), replace(self, is_hashed=FALSE)
        self._begin_row()
        with builder.when(self.is_lazy):
            loops(self._clear)

        def add_directly() -> None:
            if self.is_crowded is None:
                builder.branch(mostly_repeats, lambda: loops(direct._add), lambda: loops(direct._add_unbranched))
            else:
                builder.branch(
                    self.is_crowded, lambda: self._mark_and_list(loops), lambda: loops(direct._add_unbranched)
                )

        builder.branch(self.is_hashed, lambda: loops(hashed._add), add_directly)

    def _mark_and_list(self, loops: Callable[[Add], None]) -> None:
        """One look at every place afterwards costs less than asking at each term whether its coordinate is new."""
        builder = self.builder

        def add(coordinate: Expression, fold: Callable[[Expression], Expression]) -> None:
            builder.store(self.marks, place := builder.let(coordinate, "place"), self.row_mark)
            self._fold_into(place, fold)

        loops(add)
        with builder.loop(0, self.size) as place:
            builder.store(self.coordinates, self.found, place)
            builder.assign(self.found, self.found + as_index(equal(self.marks[place], self.row_mark)))

    def _clear(self, coordinate: Expression, _: object) -> None:
        self.builder.store(self.marks, coordinate, 0)
        self.builder.store(self.totals, coordinate, self.identity)

    def _begin_row(self) -> None:
        self.builder.assign(self.row_mark, self.row_mark + 1)
        self.builder.assign(self.found, 0)
        self.builder.assign(self.terms, 0)

    def _place(self, coordinate: Expression) -> Expression:
        builder = self.builder
        place = builder.variable(coordinate, "place")
        with builder.when(self.is_hashed):
            mixed = cast(cast(coordinate, UINT64) * _FIBONACCI >> 24, INDEX)
            builder.assign(place, mixed & self.size - 1)
            with builder.repeat(equal(self.marks[place], self.row_mark)):
                builder.leave(equal(self.keys[place], coordinate))
                builder.assign(place, place + 1 & self.size - 1)
            builder.store(self.keys, place, coordinate)
        return builder.let(place, "place")

    def _note(self, coordinate: Expression) -> Expression:
        """Counts a coordinate if it is new to this row, with no branch. Gives its place."""
        place = self._place(coordinate)
        self.builder.assign(self.found, self.found + as_index(not_equal(self.marks[place], self.row_mark)))
        self.builder.store(self.marks, place, self.row_mark)
        return place

    def _add(self, coordinate: Expression, fold: Callable[[Expression], Expression]) -> None:
        builder, place = self.builder, self._place(coordinate)
        with builder.when(not_equal(self.marks[place], self.row_mark)):
            builder.store(self.marks, place, self.row_mark)
            builder.store(self.coordinates, self.found, coordinate)
            builder.assign(self.found, self.found + 1)
        self._fold_into(place, fold)

    def _add_unbranched(self, coordinate: Expression, fold: Callable[[Expression], Expression]) -> None:
        self.builder.store(self.coordinates, self.found, coordinate)
        self._fold_into(self._note(coordinate), fold)

    def _fold_into(self, place: Expression, fold: Callable[[Expression], Expression]) -> None:
        self.builder.store(self.totals, place, fold(self.totals[place]))
        self.builder.assign(self.terms, self.terms + 1)

    def filtered(self, is_kept: Callable[[Expression, Expression], Expression]) -> Workspace:
        """The row without the coordinates and totals that fail a test."""
        builder, kept = self.builder, self.builder.variable(0, "kept")
        with self._each_found() as (coordinate, place):
            total = builder.let(self.totals[place], "total")
            passes = is_kept(coordinate, total)
            builder.store(self.totals, place, select(passes, total, self.identity))
            builder.store(self.coordinates, kept, coordinate)
            builder.assign(kept, kept + as_index(passes))
        return replace(self, found=kept)

    def drain(self, append: Callable[[Expression, Expression], None]) -> None:
        """Hands over each coordinate and total in order, and leaves the totals at the identity."""

        def by_sorting() -> None:
            shell_sort(self.builder, self.found, self.coordinates)
            self.drain_unsorted(append)

        # The bitmap costs a look at each of its upper words, which a short row of a wide matrix cannot repay.
        is_short = self.is_hashed | (self.found * self.found * 4 < (self.size >> 12) + 8)
        self.builder.branch(is_short, by_sorting, lambda: self._scan_bits(lambda at: append(at, self._take(at))))

    def drain_unsorted(self, append: Callable[[Expression, Expression], None]) -> None:
        with self._each_found() as (coordinate, place):
            append(coordinate, self._take(place))

    @contextmanager
    def _each_found(self) -> Iterator[tuple[Expression, Expression]]:
        """Gives each coordinate of the row, and its place."""
        with self.builder.loop(0, self.found) as number:
            coordinate = self.builder.let(self.coordinates[number], "coordinate")
            yield coordinate, self._place(coordinate)

    def _take(self, place: Expression) -> Expression:
        total = self.builder.let(self.totals[place], "total")
        self.builder.store(self.totals, place, self.identity)
        return total

    def _scan_bits(self, visit: Callable[[Expression], None]) -> None:
        builder = self.builder
        lowest, highest = builder.variable(self.size, "lowest"), builder.variable(-1, "highest")
        with builder.when(self.is_lazy):
            with builder.loop(0, (self.size >> 12) + 1) as upper:
                builder.store(self.words, upper, 0)
            with builder.loop(0, self.found) as number:
                builder.store(self.bits, self.coordinates[number] >> 6, 0)
        with builder.loop(0, self.found) as number:
            coordinate = builder.let(self.coordinates[number], "coordinate")
            for bitmap, bit in (self.bits, coordinate), (self.words, coordinate >> 6):
                builder.store(bitmap, bit >> 6, bitmap[bit >> 6] | _BIT << cast(bit & 63, UINT64))
            builder.assign(lowest, minimum(lowest, coordinate))
            builder.assign(highest, maximum(highest, coordinate))
        with builder.loop(lowest >> 12, (highest >> 12) + 1) as upper:
            with self._each_bit(self.words, upper) as word, self._each_bit(self.bits, word) as coordinate:
                visit(coordinate)

    @contextmanager
    def _each_bit(self, bitmap: Expression, word: Expression) -> Iterator[Expression]:
        builder = self.builder
        left = builder.variable(bitmap[word], "left")
        builder.store(bitmap, word, 0)
        with builder.repeat(not_equal(left, 0)):
            bit = builder.let(word * 64 + cast(unary("trailing_zeros", left), INDEX), "bit")
            builder.assign(left, left & left - 1)
            yield bit


def shell_sort(builder: Builder, count: Expression, keys: Expression, *companions: Expression) -> None:
    """Sorts in place, with Knuth's gaps. The elements of the `companions` move with their keys."""
    arrays, gap = (keys, *companions), builder.variable(1, "gap")
    with builder.repeat(gap * 9 < count):
        builder.assign(gap, gap * 3 + 1)
    with builder.repeat(gap > 0):
        with builder.loop(gap, count) as number:
            items, hole = [builder.let(array[number], "item") for array in arrays], builder.variable(number, "hole")
            with builder.repeat(hole >= gap):
                builder.leave(keys[hole - gap] <= items[0])
                for array in arrays:
                    builder.store(array, hole, array[hole - gap])
                builder.assign(hole, hole - gap)
            for array, item in zip(arrays, items):
                builder.store(array, hole, item)
        builder.assign(gap, gap // 3)


@contextmanager
def open_workspace(
    frame: Frame,
    extent: Expression,
    distinct: Expression,
    terms: Expression,
    identity: Expression | None,
    is_one_row: bool,
) -> Iterator[Workspace]:
    """`distinct` limits how many coordinates a row can have, and `terms` how many the task meets in all its rows.

    Without an `identity`, they are only counted.
    """
    builder, status = frame.builder, frame.status
    is_hashed = builder.let((extent > heuristics.LARGEST_DIRECT_WORKSPACE) & (extent >> 3 > distinct), "is_hashed")
    is_lazy = builder.let(~is_hashed & (terms < extent // heuristics.PLACES_TO_CLEAR_LAZILY), "is_lazy")
    is_crowded = builder.let(terms >= extent, "is_crowded") if is_one_row else None
    distinct = builder.let(minimum(distinct, terms), "distinct")
    size = builder.let(select(is_hashed, as_index(4) << 63 - unary("leading_zeros", distinct + 1), extent), "size")
    computed, identity = (ZERO, ZERO) if identity is None else (size, identity)
    mapped = select(is_hashed, 0, computed)
    arrays: list[tuple[Type, Expression, str, Value | None]] = [
        (UINT32, size, "marks", 0),
        (INDEX, select(is_hashed, size, 0), "keys", None),
        (identity.type, computed, "totals", identity),
        (INDEX, minimum(computed, distinct) + 1, "coordinates", None),
        (UINT64, (mapped >> 6) + 1, "bits", 0),
        (UINT64, (mapped >> 12) + 1, "words", 0),
    ]
    marks, keys, *others = buffers = [status.allocate(type, [length], name) for type, length, name, _ in arrays]
    with builder.when(status.ok):
        for buffer, (_, length, _, initial) in zip(buffers, arrays):
            if initial is not None:
                with builder.loop(0, select(is_lazy, 0, length)) as place:
                    builder.store(buffer, place, initial)
        row_mark, found = builder.variable(Constant(UINT32, 0), "row_mark"), builder.variable(0, "found")
        added = builder.variable(0, "terms")
        yield Workspace(
            builder, is_hashed, is_lazy, is_crowded, size, row_mark, found, added, marks, keys, identity, *others
        )
    for buffer in buffers:
        status.release(buffer)
