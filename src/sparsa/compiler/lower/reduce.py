"""Runs a reduction into an accumulator, and hands its elements over when it is done."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from sparsa import heuristics
from sparsa.compiler.formats.levels import Compressed
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.folds import fold_halves, fold_lanes
from sparsa.compiler.loop.loop_expressions import (
    ONE,
    TRUE,
    ZERO,
    Constant,
    Expression,
    Load,
    as_index,
    known,
    load_padded,
    product,
)
from sparsa.compiler.loop.types import BOOL, arithmetic_type, type_of
from sparsa.compiler.lower.dot_products import Dots
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.gathered_sums import GatheredSums
from sparsa.compiler.lower.iterate.counted_loops import Iteration, Shape, count
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Body, Deliver, Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.lower.long_sums import Blocks, Rows, Totals, row_counts
from sparsa.compiler.lower.output.layout_copies import run_copy
from sparsa.compiler.lower.rotated_rows import Given, add_rotated
from sparsa.compiler.lower.row_sums import RowSums
from sparsa.compiler.lower.temporaries import Temporaries
from sparsa.compiler.notation.expressions import Reduce, accesses, substitute
from sparsa.compiler.schedule.legality import merges
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.nest import WHOLLY
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.several_entries import grouped_terms
from sparsa.compiler.schedule.strides import is_strided
from sparsa.compiler.schedule.summation import InnerCut, Lengths, inner_cut, scattered_tile, sum_lengths, summed_loops


def combine(builder: Builder, reduction: Reduce, total: Expression, value: Expression) -> Expression:
    """Unlike an expression's own `+`, that of a sum takes in its term's product as a fused multiply-add."""
    total, value = builder.let(total, "total"), builder.let(value)
    return total + value if reduction.is_sum else reduction.monoid.combine.emit(builder, total, value)


class Accumulator:
    """Emits the loops from `plan.inner` on.

    The accumulator has an element for each point of the tile. If the innermost loop is a vectorized or
    unrolled reduction, each element is a row of partial results, one for each lane of each copy, with
    one more for a scalar tail. A reduction that is unrolled around the tile gets a whole tile for each copy,
    so that one addition need not wait for the last.
    """

    def __init__(self, frame: Frame, plan: Plan, reduction: Reduce) -> None:
        stage = plan.stage
        self.frame, self.builder, self.plan, self.reduction = frame, frame.builder, plan, reduction
        self.loops = plan.loops[plan.inner :]
        self.type = arithmetic_type(type_of(reduction.dtype))
        self.identity = Constant(self.type, reduction.identity.value)
        self.emitter = LoopEmitter(frame, stage, stage.iterated, stage.formula, Temporaries(frame, plan))
        epilogue = accesses(substitute(stage.value, {reduction: reduction.identity}))
        self.writer = LoopEmitter(
            frame, stage, epilogue if stage.assembles else [*epilogue, stage.target], stage.coverage
        )
        if plan.tiles_pairs:
            self.writer = LoopEmitter(frame, stage, stage.iterated, stage.formula)
        self.layout = self.emitter.ranges.layout(plan.tile)
        self.dots = Dots(self.emitter, plan, plan.intrinsic) if plan.intrinsic else None
        last = self.loops[-2 if self.dots else -1] if self.loops else None
        self.innermost = self.emitter.shape(last) if last else Shape()
        self.partial = Shape() if last in plan.tile else self.innermost
        self.row = self.partial.ways + self.partial.has_tail
        factors = [loop.unroll for loop in self.loops if loop not in plan.tile and loop.unroll > 1]
        is_small = known(product(extent for _, extent in self.layout)) is not None and self.row == 1 and not self.dots
        self.copies = max(factors) if factors and is_small and not plan.sums_by_rows else 1

    def run(self, point: Point, deliver: Deliver) -> None:
        if not self.loops:
            deliver(point, Evaluator(self.frame, self.emitter.cursors, point).value(self.reduction.body))
            return
        if self.plan.sums_by_rows:
            self._run_by_rows(point, deliver)
            return
        is_whole = self.dots.is_whole if self.dots else TRUE
        tile = [loop for loop in self.plan.tile if loop is not self.plan.overrunning]
        self.builder.branch(
            is_whole,
            lambda: self.emitter.by_fullness(tile, point.knowing(is_whole), lambda inside: self._run(inside, deliver)),
            lambda: self._run(replace(point, ragged=True), deliver),
        )

    def _run_by_rows(self, point: Point, deliver: Deliver) -> None:
        extents = [extent for _, extent in self.layout]
        with self.frame.scratch(self.type, extents, "totals") as totals:
            RowSums(self.emitter, self.writer, self.plan, totals, self._combine).run(
                point,
                lambda: self._clear(totals, [ONE, *extents]),
                lambda inside, add: self._add_terms(totals, inside, add),
                deliver,
            )

    def _run(self, point: Point, deliver: Deliver) -> None:
        frame, builder, dots, plan = self.frame, self.builder, self.dots, self.plan
        extents = [as_index(self.copies), *(extent for _, extent in self.layout), as_index(self.row)]
        size = product(extents[1:])
        with ExitStack() as stack:
            totals = excesses = stack.enter_context(frame.scratch(self.type, extents, "totals"))
            self._clear(totals, extents[:-1])
            if dots and dots.shifts:
                excesses = stack.enter_context(frame.scratch(self.type, extents, "excesses"))
                self._clear(excesses, extents[:-1])

            def place_of(inside: Point) -> Expression:
                return inside.offset_in(self.layout) * self.row

            def add(inside: Point, given: Given | None = None) -> None:
                term = Evaluator(frame, self.emitter.cursors, inside, given).value(self.reduction.body)
                way = ZERO if self.row == 1 else as_index(self.row - 1) if inside.way is None else inside.way
                place = inside.copy % self.copies * size + place_of(inside) + way
                total = load_padded(totals, place)
                builder.store(totals, total.index, combine(builder, self.reduction, total, term), padded=True)
                if self._may_end_early():
                    builder.leave(term if self.reduction.monoid.terminal else ~term)

            def hand_over(inside: Point) -> None:
                total = self._total(load_padded(totals, place_of(inside)))
                for copy in range(1, self.copies):
                    more = load_padded(totals, copy * size + place_of(inside))
                    total = combine(builder, self.reduction, total, more)
                deliver(inside, dots.corrected(inside, total, excesses, place_of) if dots else total)

            start = replace(self._as_if_full(point), way=None)
            if terms := grouped_terms(plan):
                sums = GatheredSums(self.emitter, plan, self._combine)
                self.emitter.started_by = {terms: functools.partial(sums.add_groups, totals)}
            if dots:
                self.emitter.run(self.loops[:-2], start, lambda inside: dots.add(inside, totals, excesses, place_of))
            else:
                plain = functools.partial(self._add_terms, totals, start, add)
                add_rotated(self.emitter, plan, start, totals, self.copies, add, plain)
            if rows := self._rows_to_fold_together():
                folded, (loop,) = self._fold_together(totals, rows), plan.tile
                self.writer.run(
                    [replace(loop, origin=replace(loop.origin, vectorized=True, unroll=1))],
                    replace(point, temporaries={}),
                    lambda p: deliver(p, load_padded(folded, p.offset_in(self.layout))),
                )
                return
            self.writer.by_fullness(
                [plan.overrunning] if plan.overrunning and not point.ragged else [],
                replace(point, temporaries={}),
                lambda inside: run_copy(self.writer, plan.tile, inside, hand_over, [plan.stage.target]),
            )

    def _may_end_early(self) -> bool:
        """Whether one term can settle the total, and all the terms come one by one from a loop over a sparse row."""
        plan, loop = self.plan, self.loops[-1]
        if self.reduction.monoid.terminal is None or len(self.loops) > 1 or plan.tile or plan.stage.is_bound:
            return False
        if self.innermost.lanes > 1 or any(outer.vectorized for outer in plan.loops[:-1]):
            return False
        match plan.iterators_of(loop):
            case [row] if type(row.level) is Compressed and (row.parent is None or row.parent.level.is_sorted):
                return loop.origin.variable is loop.axis and not merges(plan.stage, loop, plan.stage.formula)
        return False

    def _add_terms(self, totals: Expression, point: Point, add: Body) -> None:
        plan, emitter, lengths = self.plan, self.emitter, sum_lengths(self.plan)
        loops = self.loops[:-2] if plan.sums_by_rows else self.loops

        def run(start: int, inside: Point) -> None:
            if self._reads_across():
                run_copy(emitter, loops[start:], inside, add, ())
            else:
                emitter.run(loops[start:], inside, add)

        if lengths and (along := scattered_tile(plan)) is not None and not plan.stage.is_bound:
            split = len(self.layout) - sum(loop.span is not None for loop in along)
            rows, width = (product(extent for _, extent in part) for part in (self.layout[:split], self.layout[split:]))
            with row_counts(
                self.frame, lengths, Rows([rows * self.copies], [0], width), ONE, lambda _: totals
            ) as counts_of:
                counts = counts_of(ZERO)

                def add_row(inside: Point) -> None:
                    counts.note([inside.copy % self.copies * rows + inside.offset_in(self.layout[:split])])
                    run(len(loops) - len(along), inside)

                emitter.run(loops[: len(loops) - len(along)], point, add_row)
        elif lengths and (cut := inner_cut(plan, lengths, self._totals_of)):
            first = loops.index(summed_loops(plan)[0])

            def run_blocks(inside: Point) -> None:
                with self._in_blocks(self._totals_within(totals, first, inside), cut, lengths):
                    run(first, inside)

            emitter.run(loops[:first], point, run_blocks)
        else:
            run(0, point)

    def _totals_of(self, loop: LoweredLoop) -> int:
        """How many totals take turns at the iterations of a summed loop."""
        own = self.partial.ways if loop is self.loops[-1] else self.copies if loop.unroll == self.copies else 1
        return own * (known(self.emitter.sharers(loop)) or 1)

    def _totals_within(self, totals: Expression, first: int, point: Point) -> Totals:
        """Those that the loops from `first` on add to."""
        known_already = sum(loop.span is not None for loop in self.loops[:first])
        extents = [extent for _, extent in self.layout[known_already:]]
        size, whole = product([*extents, self.row]), product([*(extent for _, extent in self.layout), self.row])
        start = point.offset_in(self.layout[:known_already]) * size

        def each(visit: Callable[[Expression, Expression], object]) -> None:
            for copy in range(self.copies):
                self._each_place(
                    [ONE, *extents],
                    lambda place: visit(copy * whole + start + place, copy * size + place),  # noqa: B023
                )

        lanes = self.frame.target.lanes(self.type.size) if self.innermost.lanes > 1 else 1
        return Totals(self.frame, totals, self.copies * size, each, lanes)

    @contextmanager
    def _in_blocks(self, totals: Totals, cut: InnerCut, lengths: Lengths) -> Iterator[None]:
        emitter, stage, loop = self.emitter, self.plan.stage, cut.loop
        summed = frozenset().union(*(loop.axes for loop in summed_loops(self.plan)))
        is_dense = not any(iterator.is_sparse for iterator in emitter.cursors.iterators)
        terms = product(emitter.ranges.extent(axis, None) for axis in stage.space.axes if axis in summed)
        blocks, enter = Blocks(totals, cut, lengths, terms if is_dense else None), emitter.enter
        spread = self._totals_of(loop) // (known(emitter.sharers(loop)) or 1) * emitter.sharers(loop)

        def count_blocks(values: Range, point: Point, iteration: Iteration) -> None:
            is_sparse_loop = bool(self.plan.iterators_of(loop))
            blocks.count(
                values,
                emitter.shape(loop),
                spread,
                is_sparse_loop,
                lambda block: emitter.iterate(loop, block, point, iteration),
            )

        def enter_merge(entered: LoweredLoop, point: Point, body: Body) -> None:
            assert enter and blocks.shared
            if entered is loop:
                blocks.shared.make_room(cut.additions)
            enter(entered, point, body)

        is_merge = merges(stage, loop, stage.formula)
        with blocks.second_level(blocks.terms) if cut.is_nested or is_merge else nullcontext() as blocks.shared:
            emitter.counted_by, emitter.enter = ({}, enter_merge) if is_merge else ({loop: count_blocks}, enter)
            yield
            emitter.counted_by, emitter.enter = {}, enter

    def _rows_to_fold_together(self) -> int | None:
        """Several dot products side by side end as one vector, and are written as one."""
        plan = self.plan
        if len(plan.tile) != 1 or plan.scatters or plan.rounds or self.dots or not 1 < self.partial.ways == self.row:
            return None
        loop = plan.tile[0]
        is_plain = loop.unroll == WHOLLY and (loop.positions or not plan.iterators_of(loop))
        return known(self.layout[0][1]) if is_plain and self.partial.lanes > 1 else None

    def _reads_across(self) -> bool:
        """Whether the innermost loops read an array's rows with a lane for each, so that loads can be transposed."""
        stage, loops = self.plan.stage, self.loops
        if (
            len(loops) < 2
            or loops[-2].unroll != WHOLLY
            or stage.space.iterators(stage.iterated)
            or self.plan.temporaries
        ):
            return False
        lane = loops[-1].axis
        return lane is not None and any(is_strided(stage.space, access, lane) for access in accesses(stage.term))

    def _as_if_full(self, point: Point) -> Point:
        values = self.plan.overrunning and self.emitter.counted_range(self.plan.overrunning, point)
        conditions = values.fills_window() if values and values.window else []
        return point.knowing(*(condition for condition in conditions if not isinstance(condition, Constant)))

    def _clear(self, totals: Expression, extents: Sequence[Expression]) -> None:
        self._each_place(extents, lambda place: self.builder.store(totals, place, self.identity))

    def _each_place(self, extents: Sequence[Expression], visit: Callable[[Expression], object]) -> None:
        """In the shapes of the updates, or LLVM would not keep the elements in registers."""
        builder, lanes = self.builder, self.innermost.lanes
        along_tile = lanes > 1 and self.partial.lanes == 1 and len(extents) > 1
        rows, width = (product(extents[:-1]), extents[-1]) if along_tile else (product(extents), as_index(self.row))

        def run(values: Range, shape: Shape) -> None:
            count(builder, values, shape, Point(), lambda place, _: visit(place))

        row_count, row_width = known(rows), known(width)
        if row_count is None or row_width is None or row_count * row_width > heuristics.MOST_STORES_IN_LINE * lanes:
            run(Range((ZERO,), (rows * width,)), Shape(self.frame.target.lanes(self.type.size)))
            return
        for row in range(row_count):
            start = as_index(row * row_width)
            run(Range((start,), (start + row_width,), start, row_width), Shape(lanes, WHOLLY))

    def _total(self, first: Load) -> Expression:
        """Folds a row of partial results."""
        if self.row == 1:
            return first
        total = fold_lanes(self.builder, [self._vector(first)], self._combine)
        return (
            self._combine(total, first.pointer[first.index + self.row - 1]) if self.row > self.partial.ways else total
        )

    def _combine(self, total: Expression, value: Expression) -> Expression:
        return combine(self.builder, self.reduction, total, value)

    def _fold_together(self, totals: Expression, count: int) -> Expression:
        """An array of the totals of all the rows."""
        builder, lanes = self.builder, self.partial.lanes
        folded = builder.local(self.type, count + lanes, "folded")
        for start in range(0, count, lanes):
            rows = [self._vector(totals[row * self.row]) for row in range(start, min(start + lanes, count))]
            value = fold_lanes(builder, rows, self._combine)
            builder.store_vector(folded, start, value)
        return folded

    def _vector(self, first: Load) -> Expression:
        """Folds the vectors of one row into one."""
        lanes = self.partial.lanes
        everywhere = Constant(BOOL.vector(lanes), True)
        parts: list[Expression] = [
            Load(self.type.vector(lanes), first.pointer, first.index + way, everywhere)
            for way in range(0, self.partial.ways, lanes)
        ]
        return self.builder.let(fold_halves(parts, self._combine))
