"""Flushes the totals of long sums into compensated ones, where `compiler/schedule/summation.py` has decided to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from sparsa import heuristics
from sparsa.backends.cpu.runtime.failures import is_null
from sparsa.compiler.loop.compensated import two_sum
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    ZERO,
    Constant,
    Expression,
    Load,
    Operation,
    Value,
    as_index,
    cast,
    equal,
    known,
    minimum,
    not_equal,
    offset,
    product,
    rarely,
    select,
)
from sparsa.compiler.loop.types import INDEX, UINT8, UINT16, UINT64, VOID, Type
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.counted_loops import Iteration, Shape
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.schedule import summation
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.summation import InnerCut, Lengths

# Calls its argument with each total's place, and with its number among the totals that are flushed together.
EachTotal = Callable[[Callable[[Expression, Expression], object]], None]


@dataclass(frozen=True)
class Totals:
    """`size` running totals, which `each` visits in the shapes that keep them in registers."""

    frame: Frame
    data: Expression
    size: Expression
    each: EachTotal
    lanes: int


class SecondLevel:
    """Compensated sums, into which some totals are flushed. `room` is how many more additions those can take.

    The `first` flush comes after so many additions, and the others after each `block`. For a large tile the
    arithmetic is a loop over memory, so that it costs little code and no registers.
    """

    def __init__(self, totals: Totals, memory: Expression, block: Value, first: Value | None = None) -> None:
        self.totals, self.builder, self.block = totals, totals.frame.builder, as_index(block)
        self.pitch = self.padded(totals.size, totals.lanes)
        self.memory = memory
        self.room = self.builder.variable(block if first is None else first, "room")
        self.is_used = self.builder.variable(FALSE, "is_flushed")

    @staticmethod
    def padded(size: Expression, lanes: int) -> Expression:
        return (size + lanes - 1) // lanes * lanes

    @classmethod
    @contextmanager
    def memory_for(cls, frame: Frame, element: Type, size: Expression, lanes: int) -> Iterator[Expression]:
        """The sums, then their errors, then a copy of the totals."""
        with frame.scratch(element, [3 * cls.padded(size, lanes)], "flushed") as memory:
            yield memory

    def make_room(self, additions: Value) -> None:
        with self.builder.when(rarely(self.room < additions)):
            self._flush()
            self.builder.assign(self.room, self.block)
        self.builder.assign(self.room, self.room - additions)

    def _flush(self) -> None:
        builder, totals, memory, pitch = self.builder, self.totals, self.memory, self.pitch

        def take(place: Expression, number: Expression) -> None:
            builder.store(memory, 2 * pitch + number, totals.data[place])
            builder.store(totals.data, place, 0)

        # What lies past the last total could be a slow subnormal.
        with builder.when(pitch > totals.size), builder.lanes(totals.lanes) as lane:
            builder.store(memory, 3 * pitch - totals.lanes + lane, 0)
        totals.each(take)
        if (count := known(pitch)) is not None and count <= heuristics.MOST_TOTALS_IN_LINE:
            for start in range(0, count, totals.lanes):
                self._add_vector(as_index(start))
        else:
            with builder.loop(0, pitch, totals.lanes) as first:
                self._add_vector(first)
        builder.assign(self.is_used, True)

    def _add_vector(self, first: Expression) -> None:
        builder, memory, pitch = self.builder, self.memory, self.pitch
        with builder.lanes(self.totals.lanes) as lane:
            large, error = (select(self.is_used, memory[start + first + lane], 0) for start in (ZERO, pitch))
            for start, value in zip((ZERO, pitch), two_sum(builder, large, error + memory[2 * pitch + first + lane])):
                builder.store(memory, start + first + lane, value)

    def finish(self) -> None:
        """Leaves the whole sums in the totals."""
        builder, data = self.builder, self.totals.data
        with builder.when(rarely(self.is_used)):
            self.totals.each(lambda place, number: builder.store(data, place, data[place] + self.memory[number]))


@dataclass
class Blocks:
    """Runs the cut loop of an accumulator a block at a time. `terms` is the whole sum's length, if known."""

    totals: Totals
    cut: InnerCut
    lengths: Lengths
    terms: Expression | None
    shared: SecondLevel | None = None

    @contextmanager
    def second_level(self, terms: Expression | None, is_row: bool = False) -> Iterator[SecondLevel]:
        """A sparse row is flushed where `RowCounts` would flush it, so that a transpose changes no bit."""
        totals, (short, block) = self.totals, self.lengths
        length = block if terms is None or short == block else select(terms > short, block, short)
        with SecondLevel.memory_for(totals.frame, totals.data.type.element, totals.size, totals.lanes) as memory:
            level = SecondLevel(totals, memory, length, short if is_row else None)
            yield level
            level.finish()

    def count(
        self, values: Range, shape: Shape, spread: Expression, is_sparse_loop: bool, run: Callable[[Range], None]
    ) -> None:
        """Consecutive iterations add to `spread` different totals."""
        builder, each = self.totals.frame.builder, self.cut.additions
        if self.shared:
            self._in_blocks(self.shared, values, shape, spread, run)
            return

        def run_long() -> None:
            with self.second_level(None if is_sparse_loop else self.terms, is_sparse_loop) as level:
                self._in_blocks(level, values, shape, spread, run)

        def run_short() -> None:
            builder.evaluate(Operation(VOID, "assume", (values.low < values.high,)))
            run(values)

        short = max(1, self.lengths.short // each)
        if is_sparse_loop and self.totals.frame.longest_row <= short * (known(spread) or 1):
            with builder.when(values.low < values.high):
                run(values)
        elif is_sparse_loop:  # a row may hold so few entries that setting up blocks would show
            # One test serves for both an empty row and a long one, so a short row takes no more branches than it must.
            last, limit = (cast(n, UINT64) for n in (values.high - values.low - 1, short * spread))
            builder.branch(rarely(last >= limit), run_long, run_short)
        else:
            run_long()

    def _in_blocks(
        self, level: SecondLevel, values: Range, shape: Shape, spread: Expression, run: Callable[[Range], None]
    ) -> None:
        builder, each = level.builder, self.cut.additions
        step, high = builder.let(level.block // each * spread, "block"), builder.let(values.high, "high")
        with builder.loop(values.low, high, step, "first") as first:
            last = builder.let(minimum(first + step, high), "last")
            if self.shared:  # what is left over after the whole vectors all goes to the first totals
                ways = 0 if shape.exits else shape.ways - 1 if shape.has_tail else shape.unroll - 1
                level.make_room(((last - first + spread - 1) // spread + minimum(last - first, ways)) * each)
            else:
                level.make_room(level.block)
            run(Range((first,), (last,)))


class Rows(NamedTuple):
    """An array as rows of `width` elements, under dimensions with these `extents`.

    Their counts are laid out in the `order` of the loops, so that threads which share the outermost keep apart.
    """

    extents: Sequence[Expression]
    order: Sequence[int]
    width: Expression

    def number(self, indices: Sequence[Expression], order: Iterable[int]) -> Expression:
        return functools.reduce(lambda number, place: number * self.extents[place] + indices[place], order, ZERO)


class RowCounts:
    """Counts the additions to each row of an array that is scattered into, and flushes the rows that get many."""

    def __init__(self, frame: Frame, lengths: Lengths, rows: Rows, arrays: Sequence[Expression]) -> None:
        self.frame, self.builder, self.lengths, self.rows = frame, frame.builder, lengths, rows
        self.data, self.flushed, self.errors, self.counts, self.is_used = arrays

    def note(self, indices: Sequence[Expression]) -> None:
        """Comes before each addition. A count's top bit is set when a flush is due, and its lowest after one."""
        builder, (short, block), data = self.builder, self.lengths, self.data
        due, row = 1 << self.counts.type.element.bits - 1, builder.let(self.rows.number(indices, self.rows.order))
        step, number = due // short, builder.let(self.counts[row], "count")
        builder.store(self.counts, row, number + step)
        with builder.when(rarely(number >= due)):
            left = block - 1  # additions until the next flush, which is due when the count has taken `short` steps
            builder.store(self.counts, row, (short - left) * step + 1)
            builder.store(self.is_used, 0, 1)
            with self._each_place(indices) as place:
                large, error = (
                    Load(data.type.element, own, place, number > due) for own in (self.flushed, self.errors)
                )
                for array, value in zip((self.flushed, self.errors), two_sum(builder, large, error + data[place])):
                    builder.store(array, place, value)
                builder.store(data, place, 0)

    @contextmanager
    def _each_place(self, indices: Sequence[Expression]) -> Iterator[Expression]:
        builder, width = self.builder, self.rows.width
        start = builder.let(self.rows.number(indices, range(len(indices))) * width, "start")
        if known(width) == 1:
            yield start
            return
        lanes = min(self.frame.target.lanes(self.data.type.element.size), 1 << (known(width) or 64).bit_length() - 1)
        with builder.loop(0, width, lanes) as first:
            stop = lanes if known(width % lanes) == 0 else minimum(width - first, lanes)
            with builder.lanes(lanes, 0, stop) as lane:
                yield start + first + lane

    def finish(self) -> None:
        builder, rows, indices = self.builder, self.rows, [*self.rows.extents]
        with ExitStack() as stack:
            for place in rows.order:
                indices[place] = stack.enter_context(builder.loop(0, rows.extents[place]))
            with builder.when(rarely(not_equal(self.counts[rows.number(indices, rows.order)] & 1, 0))):
                with self._each_place(indices) as at:
                    builder.store(self.data, at, self.data[at] + self.flushed[at])


@contextmanager
def row_counts(
    frame: Frame, lengths: Lengths, rows: Rows, arrays: Expression, data_of: Callable[[Expression], Expression]
) -> Iterator[Callable[[Expression], RowCounts]]:
    """For so many `arrays` of one shape. Only the rows that are flushed touch memory besides their counts."""
    builder, count, counter = frame.builder, product(rows.extents), UINT8 if lengths.short < 128 else UINT16
    lanes, line = frame.target.lanes(counter.size), frame.target.line_bytes
    pitch, is_used = builder.let((count + line) & -line, "pitch"), builder.local(INDEX, 1, "is_flushed")
    with (
        frame.status.temporary(counter, [arrays, pitch], "counts") as counts,
        frame.status.temporary(data_of(ZERO).type.element, [arrays, count, rows.width], "flushed") as flushed,
        frame.status.temporary(data_of(ZERO).type.element, [arrays, count, rows.width], "errors") as errors,
    ):
        builder.store(is_used, 0, 0)
        with builder.loop(0, arrays * pitch, lanes) as first, builder.lanes(lanes) as lane:
            builder.store(counts, first + lane, 0)

        def of(number: Expression) -> RowCounts:
            start = number * count * rows.width
            own = data_of(number), offset(flushed, start), offset(errors, start), offset(counts, number * pitch)
            return RowCounts(frame, lengths, rows, [*map(builder.let, own), is_used])

        yield of
        with builder.when(not_equal(is_used[0], 0)), builder.loop(0, arrays) as number:
            of(number).finish()


@contextmanager
def in_rounds(frame: Frame, plan: Plan, loop: LoweredLoop, data: Expression, values: Range) -> Iterator[Iteration]:
    """Encloses an outer loop of a sum, and gives what each of its iterations must start with.

    What was flushed returns to the result before the last round, which may apply an epilogue to it.
    """
    builder, stage, element, rounds = frame.builder, plan.stage, data.type.element, summation.ROUNDS
    emitter = LoopEmitter(frame, stage, [stage.target], stage.coverage)
    inside = [replace(m, is_marked=False) for m in (*plan.loops[plan.loops.index(loop) + 1 : plan.inner], *plan.tile)]
    low, high = builder.let(values.low, "low"), builder.let(values.high, "high")
    memory = builder.variable(Constant(element.pointer, 0), "flushed")
    with builder.when(high - low > rounds + 1):
        builder.assign(memory, frame.status.allocate(element, [frame.value_count(stage.target.operand)], "flushed"))
    flushed = builder.let(memory, "flushed")

    def start_round(value: Expression, point: Point) -> None:
        done, is_last = builder.let(value - low, "done"), builder.let(equal(value + 1, high), "is_last")

        def flush(at: Point) -> None:
            place = builder.let(Evaluator(frame, emitter.cursors, at).place(stage.target)[1], "place")
            total, error = two_sum(builder, Load(element, flushed, place, done > rounds), data[place])
            builder.store(flushed, place, total)
            builder.store(data, place, select(is_last, total, error))

        with builder.when(rarely(~is_null(flushed) & (done > 0) & (is_last | equal(done % rounds, 0)))):
            emitter.run(inside, replace(point, temporaries={}), flush)

    yield start_round
    with builder.when(~is_null(flushed)):
        frame.status.release(flushed)
