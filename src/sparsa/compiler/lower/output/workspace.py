"""A task's workspace: it sums one row of a sparse result in any order, and gives it back sorted.

It is indexed by coordinate, unless the dimension is far larger than the operands' entry counts. Then
it is a hash table, big enough for every coordinate that the task can meet, so it never has to grow.
A task with few terms, as in a sparse vector times a matrix, clears only the places that they reach.

Each row picks its accumulator by how many terms it has. With many, it flags their places and then scans the flags.
With few, it lists each new coordinate, and sorts the list. All ways give the same sums.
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
    Load,
    Operation,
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
from sparsa.compiler.loop.statements import Store
from sparsa.compiler.loop.types import BOOL, INDEX, UINT8, UINT32, UINT64, Type
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Range

_FIBONACCI = Constant(UINT64, 0x9E3779B97F4A7C15)  # 2**64 over the golden ratio: Knuth's multiplicative hash
_BIT = Constant(UINT64, 1)
_BITS_AT_ONCE = 4

# Adds a term: takes its coordinate, and a function from the total so far to the new one.
Add = Callable[[Expression, Callable[[Expression], Expression]], None]


@dataclass(frozen=True)
class Workspace:
    builder: Builder
    lanes: int  # of a vector of coordinates
    is_hashed: Expression
    is_lazy: Expression  # whether it starts with no place cleared
    size: Expression
    row_mark: Symbol  # marks the places used by this row, so that nothing is cleared between rows
    found: Symbol
    terms: Symbol  # how many this row has, at most
    is_sorted: Symbol  # whether `coordinates` are
    marks: Expression
    keys: Expression
    # Only when values are computed:
    identity: Expression  # what a total is between rows
    totals: Expression
    coordinates: Expression
    flags: Expression  # a byte for each coordinate, which unlike a bit is set without being read
    bits: Expression  # one for each coordinate
    words: Expression  # one bit for each word of `bits`

    def count_row(self, loops: Callable[[Callable[[Expression], object]], None]) -> Expression:
        """How many different coordinates the loops pass to the function that they are given."""
        self._begin_row()
        with self.builder.when(self.is_lazy):
            loops(lambda coordinate: self.builder.store(self.marks, coordinate, 0))
        loops(self._note)
        return self.found

    def sum_row(self, loops: Callable[[Add], None], terms: Expression) -> None:
        """The loops are emitted for each way to add. Whether most terms will be repeats is told by the row before."""
        builder = self.builder
        mostly_repeats = builder.let(self.terms > self.found * heuristics.TERMS_TO_PREDICT, "mostly_repeats")
        hashed, direct = replace(self, is_hashed=TRUE), replace(self, is_hashed=FALSE)
        self._begin_row()
        builder.assign(self.terms, terms)
        is_crowded = self.terms > self.size // heuristics.PLACES_TO_SCAN
        builder.assign(self.is_sorted, is_crowded & ~self.is_hashed & ~self.is_lazy)

        def add_directly() -> None:
            with builder.when(self.is_lazy):
                loops(self._clear)
            builder.branch(mostly_repeats, lambda: loops(direct._add), lambda: loops(direct._add_unbranched))

        builder.branch(
            self.is_sorted,
            lambda: self._flag_and_scan(loops),
            lambda: builder.branch(self.is_hashed, lambda: loops(hashed._add), add_directly),
        )

    def _flag_and_scan(self, loops: Callable[[Add], None]) -> None:
        """A look at 64 flags at a time costs less than asking at each term whether its coordinate is new."""
        builder, flags, everywhere = self.builder, UINT8.vector(64), Constant(BOOL.vector(64), True)

        def add(coordinate: Expression, fold: Callable[[Expression], Expression]) -> None:
            builder.store(self.flags, place := builder.let(coordinate, "place"), 1)
            self._fold_into(place, fold)

        loops(add)
        with builder.loop(0, stop := builder.let(self.size + 63 >> 6, "words"), 64) as first:
            used = builder.variable(Constant(UINT64, 0), "used")
            with builder.loop(first, minimum(first + 64, stop)) as word:
                are_set = not_equal(Load(flags, self.flags, word * 64, everywhere), 0)
                bits = builder.let(Operation(UINT64, "reinterpret", (are_set,)), "bits")
                builder.store(self.bits, word, bits)
                builder.assign(used, used | cast(not_equal(bits, 0), UINT64) << cast(word - first, UINT64))
            with self._each_word(first, used) as word:
                builder.emit(Store(self.flags, word * 64, Constant(flags, 0), everywhere))
                self._list_bits(word, self.found)

    def _clear(self, coordinate: Expression, _: object) -> None:
        self.builder.store(self.marks, coordinate, 0)
        self.builder.store(self.totals, coordinate, self.identity)

    def _begin_row(self) -> None:
        self.builder.assign(self.row_mark, self.row_mark + 1)
        self.builder.assign(self.found, 0)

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
            self._list(self.found, coordinate)
            builder.assign(self.found, self.found + 1)
        self._fold_into(place, fold)

    def _add_unbranched(self, coordinate: Expression, fold: Callable[[Expression], Expression]) -> None:
        self._list(self.found, coordinate)
        self._fold_into(self._note(coordinate), fold)

    def _list(self, number: Expression, coordinate: Expression) -> None:
        self.builder.store(self.coordinates, number, cast(coordinate, self.coordinates.type.element))

    def _fold_into(self, place: Expression, fold: Callable[[Expression], Expression]) -> None:
        self.builder.store(self.totals, place, fold(self.totals[place]))

    def filtered(self, is_kept: Callable[[Expression, Expression], Expression]) -> Workspace:
        """The row without the coordinates and totals that fail a test."""
        builder, kept = self.builder, self.builder.variable(0, "kept")
        with self._each_found() as (coordinate, place):
            total = builder.let(self.totals[place], "total")
            passes = is_kept(coordinate, total)
            builder.store(self.totals, place, select(passes, total, self.identity))
            self._list(kept, coordinate)
            builder.assign(kept, kept + as_index(passes))
        return replace(self, found=kept)

    def drain(self, append: Callable[[Expression, Expression], None]) -> None:
        """Hands over each coordinate and total in order, and leaves the totals at the identity."""
        builder = self.builder
        # The bitmap costs a look at each of its upper words, which a short row of a wide matrix cannot repay.
        is_short = self.is_hashed | (self.found * self.found * 4 < (self.size >> 12) + 8)
        with builder.when(~self.is_sorted):
            builder.branch(is_short, lambda: shell_sort(builder, self.found, self.coordinates), self._sort_by_bits)
        self.drain_unsorted(append)

    def drain_into(self, coordinates: Expression, values: Expression) -> None:
        """As `drain`, into arrays. A short row is not sorted first: each entry goes straight to its rank."""
        builder, element = self.builder, self.coordinates.type.element

        def put(number: Expression, coordinate: Expression, total: Expression) -> None:
            builder.store(coordinates, number, cast(coordinate, coordinates.type.element))
            builder.store(values, number, cast(total, values.type.element))

        def by_ranks() -> None:
            ranks = builder.local(element, heuristics.LONGEST_RANKED_ROW + self.lanes, "ranks")
            with builder.loop(0, self.found, self.lanes) as first, builder.lanes(self.lanes) as lane:
                own, rank = builder.let(self.coordinates[first + lane]), builder.variable(Constant(element, 0), "rank")
                with builder.loop(0, self.found) as other:
                    builder.assign(rank, select(self.coordinates[other] < own, rank + 1, rank))
                builder.store(ranks, first + lane, rank)
            with builder.loop(0, self.found) as number:
                coordinate = builder.let(as_index(self.coordinates[number]), "coordinate")
                put(builder.let(as_index(ranks[number]), "rank"), coordinate, self._take(coordinate))

        def in_order() -> None:
            written = builder.variable(0, "written")

            def append(coordinate: Expression, total: Expression) -> None:
                put(written, coordinate, total)
                builder.assign(written, written + 1)

            builder.branch(
                self.is_hashed,
                lambda: replace(self, is_hashed=TRUE).drain(append),
                lambda: replace(self, is_hashed=FALSE).drain(append),
            )

        is_short = (self.found <= heuristics.LONGEST_RANKED_ROW) & ~self.is_sorted & ~self.is_hashed
        builder.branch(is_short, by_ranks, in_order)

    def drain_unsorted(self, append: Callable[[Expression, Expression], None]) -> None:
        with self._each_found() as (coordinate, place):
            append(coordinate, self._take(place))

    @contextmanager
    def _each_found(self) -> Iterator[tuple[Expression, Expression]]:
        """Gives each coordinate of the row, and its place."""
        with self.builder.loop(0, self.found) as number:
            coordinate = self.builder.let(as_index(self.coordinates[number]), "coordinate")
            yield coordinate, self._place(coordinate)

    def _take(self, place: Expression) -> Expression:
        total = self.builder.let(self.totals[place], "total")
        self.builder.store(self.totals, place, self.identity)
        return total

    def _sort_by_bits(self) -> None:
        builder = self.builder
        lowest, highest = builder.variable(self.size, "lowest"), builder.variable(-1, "highest")
        with builder.when(self.is_lazy):
            with builder.loop(0, (self.size >> 12) + 1) as upper:
                builder.store(self.words, upper, 0)
            with builder.loop(0, self.found) as number:
                builder.store(self.bits, as_index(self.coordinates[number]) >> 6, 0)
        with builder.loop(0, self.found) as number:
            coordinate = builder.let(as_index(self.coordinates[number]), "coordinate")
            for bitmap, bit in (self.bits, coordinate), (self.words, coordinate >> 6):
                builder.store(bitmap, bit >> 6, bitmap[bit >> 6] | _BIT << cast(bit & 63, UINT64))
            builder.assign(lowest, minimum(lowest, coordinate))
            builder.assign(highest, maximum(highest, coordinate))
        listed = builder.variable(0, "listed")
        with builder.loop(lowest >> 12, (highest >> 12) + 1) as upper:
            used = builder.variable(self.words[upper], "used")
            builder.store(self.words, upper, 0)
            with self._each_word(upper * 64, used) as word:
                self._list_bits(word, listed)

    @contextmanager
    def _each_word(self, first: Expression, used: Symbol) -> Iterator[Expression]:
        """Those of the 64 words of `bits` from the first on that are `used`."""
        with self.builder.repeat(not_equal(used, 0)):
            yield self._take_bit(first, used)

    def _take_bit(self, first: Expression, bits: Symbol) -> Expression:
        bit = self.builder.let(first + cast(unary("trailing_zeros", bits), INDEX), "bit")
        self.builder.assign(bits, bits & bits - 1)
        return bit

    def _list_bits(self, word: Expression, listed: Symbol) -> None:
        """Lists a word's coordinates, and clears it. A few at a time spare most words a mispredicted branch."""
        builder, left = self.builder, self.builder.variable(self.bits[word], "left")
        builder.store(self.bits, word, 0)
        start = builder.let(listed, "start")
        builder.assign(listed, start + cast(unary("count_ones", left), INDEX))
        with builder.loop(start, listed, _BITS_AT_ONCE) as first:
            for number in range(_BITS_AT_ONCE):
                self._list(first + number, self._take_bit(word * 64, left))


def shell_sort(builder: Builder, length: Expression, keys: Expression, *companions: Expression) -> None:
    """Sorts in place, with Knuth's gaps. The elements of the `companions` move with their keys."""
    arrays, gap = (keys, *companions), builder.variable(1, "gap")
    with builder.repeat(gap * 9 < length):
        builder.assign(gap, gap * 3 + 1)
    with builder.repeat(gap > 0):
        with builder.loop(gap, length) as number:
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
    coordinate: Type,
) -> Iterator[Workspace]:
    """`distinct` limits how many coordinates a row can have, and `terms` how many the task meets in all its rows.

    Without an `identity`, they are only counted.
    """
    builder, status, lanes = frame.builder, frame.status, frame.target.lanes(coordinate.size)
    is_hashed = builder.let((extent > heuristics.LARGEST_DIRECT_WORKSPACE) & (extent >> 3 > distinct), "is_hashed")
    is_lazy = builder.let(~is_hashed & (terms < extent // heuristics.PLACES_TO_CLEAR_LAZILY), "is_lazy")
    distinct = builder.let(minimum(distinct, terms), "distinct")
    size = builder.let(select(is_hashed, as_index(4) << 63 - unary("leading_zeros", distinct + 1), extent), "size")
    computed, identity = (ZERO, ZERO) if identity is None else (size, identity)
    mapped = select(is_hashed, 0, computed)
    arrays: list[tuple[Type, Expression, str, Value | None]] = [
        (UINT32, size, "marks", 0),
        (INDEX, select(is_hashed, size, 0), "keys", None),
        (identity.type, computed, "totals", identity),
        (coordinate, minimum(computed, distinct) + max(lanes, _BITS_AT_ONCE), "coordinates", None),
        (UINT8, select(is_lazy, 0, mapped) + 64, "flags", 0),
        (UINT64, (mapped >> 6) + 1, "bits", 0),
        (UINT64, (mapped >> 12) + 1, "words", 0),
    ]
    marks, keys, *others = buffers = [status.allocate(type, [length], name) for type, length, name, _ in arrays]
    with builder.when(status.ok):
        for buffer, (type, length, _, initial) in zip(buffers, arrays):
            if initial is not None:
                places, shape = Range((ZERO,), (select(is_lazy, 0, length),)), Shape(frame.target.lanes(type.size))
                count(builder, places, shape, Point(), lambda at, _: builder.store(buffer, at, initial))  # noqa: B023
        row_mark, found = builder.variable(Constant(UINT32, 0), "row_mark"), builder.variable(0, "found")
        row = row_mark, found, builder.variable(0, "terms"), builder.variable(FALSE, "is_sorted")
        yield Workspace(builder, lanes, is_hashed, is_lazy, size, *row, marks, keys, identity, *others)
    for buffer in buffers:
        status.release(buffer)
