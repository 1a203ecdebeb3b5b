"""Lowers a stage whose result is dense, or shares a pattern that exists."""

from __future__ import annotations

import functools
from collections.abc import Callable

from sparsa.backends.cpu.runtime.failures import BROKEN_BOUND, PADDING_SHOWED
from sparsa.compiler.loop.arithmetic import is_nan
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Constant,
    Expression,
    Load,
    all_of,
    cast,
    equal,
    imaginary,
    not_equal,
    offset,
    product,
    real,
    select,
)
from sparsa.compiler.loop.types import INDEX, arithmetic_type, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.gathered_sums import GatheredSums
from sparsa.compiler.lower.iterate.counted_loops import Iteration
from sparsa.compiler.lower.iterate.gathers import by_gathering
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Body, Point
from sparsa.compiler.lower.iterate.position_tables import with_position_table
from sparsa.compiler.lower.iterate.ranges import Range, Ranges
from sparsa.compiler.lower.long_sums import RowCounts, Rows, in_rounds, row_counts
from sparsa.compiler.lower.output.layout_copies import run_copy
from sparsa.compiler.lower.output.streaming import in_bands, streams
from sparsa.compiler.lower.partitioning import choose_task_count, for_each_element, in_ranges, in_tasks, is_one_vector
from sparsa.compiler.lower.prefetch import by_prefetching
from sparsa.compiler.lower.reduce import Accumulator, combine
from sparsa.compiler.lower.sampled_dots import SampledDots
from sparsa.compiler.lower.temporaries import Temporaries
from sparsa.compiler.notation.expressions import Reduce
from sparsa.compiler.schedule.legality import carried_axes
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.several_entries import diagonal_rows, grouped_dots
from sparsa.compiler.schedule.space import level_coordinates
from sparsa.compiler.schedule.summation import (
    outer_cut,
    repeats_often,
    scattered_rows,
    scatters_single_values,
    sum_lengths,
)


def check_bounds(frame: Frame, plan: Plan) -> None:
    ranges = Ranges(frame, plan.stage)
    for variable, bound in plan.stage.provenance.bounds:
        extent = ranges.extent(variable, None)
        with frame.builder.when(extent > bound):
            frame.status.fail(BROKEN_BOUND, extent, bound)


def fill(frame: Frame, plan: Plan) -> None:
    """Sets the whole result to what it is where the loops do not go."""
    operand = plan.stage.target.operand
    data, element = frame.buffers[operand].data, type_of(operand.dtype)
    value = cast(Constant(arithmetic_type(element), plan.stage.identity), element)
    is_needed = equal(Ranges(frame, plan.stage).extent(plan.panels.variable, None), 0) if plan.panels else TRUE
    with frame.builder.when(is_needed):
        for_each_element(
            frame, element, frame.value_count(operand), lambda place: frame.builder.store(data, place, value)
        )


def write(frame: Frame, plan: Plan) -> None:
    data, tasks = frame.buffers[plan.stage.target.operand].data, choose_task_count(frame, plan)
    if plan.privatised and plan.stage.reduction:
        _write_privately(frame, plan, plan.stage.reduction, data, tasks)
    else:
        Writer(frame, plan).run(tasks, lambda task: data)


def _write_privately(frame: Frame, plan: Plan, reduction: Reduce, data: Expression, tasks: Expression) -> None:
    """The first task folds into the result, and the others into copies that are folded in afterwards, in order."""
    builder, element = frame.builder, data.type.element
    size = builder.let(frame.value_count(plan.stage.target.operand), "size")
    # Copies start on cache lines of their own.
    pitch = builder.let((size + frame.target.line_bytes) & -frame.target.line_bytes, "pitch")
    with frame.status.temporary(element, [tasks - 1, pitch], "copies") as copies:
        identity = Constant(element, reduction.identity.value)
        if is_one_vector(frame, element, size):
            with builder.loop(0, (tasks - 1) * pitch, pitch, "copy") as first:
                for_each_element(frame, element, size, lambda place: builder.store(copies, first + place, identity))
        else:
            for_each_element(frame, element, (tasks - 1) * pitch, lambda place: builder.store(copies, place, identity))
        Writer(frame, plan).run(tasks, lambda task: select(equal(task, 0), data, offset(copies, (task - 1) * pitch)))
        with builder.loop(0, tasks - 1, name="copy") as copy:
            for_each_element(
                frame,
                element,
                size,
                lambda at: builder.store(data, at, combine(builder, reduction, data[at], copies[copy * pitch + at])),
            )


class Writer:
    def __init__(self, frame: Frame, plan: Plan, is_private: bool = False) -> None:
        """A private result has slack at its end, and one thread fills it."""
        stage = plan.stage
        axes = [loop.variable for loop in plan.loops if loop.axes & stage.space.axes_of(stage.target)]
        stored = level_coordinates(stage.target, stage.space.indices) if is_private else []
        self.is_private = is_private
        self.streamed: Expression = FALSE  # whether the loops being emitted write past the caches
        # Masked stores are slow. Where elements are written in storage order, later ones cover what a tail spills.
        self.spills = is_private and axes == [stage.space.axis_at.get(coordinate) for coordinate in stored]
        self.frame, self.builder, self.plan, self.stage = frame, frame.builder, plan, stage
        formula = stage.coverage if stage.reduction and (plan.panels or not plan.scatters) else stage.formula
        self.emitter = LoopEmitter(
            frame, stage, stage.iterated, formula, Temporaries(frame, plan), plan.rounds, plan.runs
        )
        self.lengths = sum_lengths(plan) if stage.reduction and not stage.is_bound and repeats_often(plan) else None
        self.cut = outer_cut(plan) if self.lengths else None
        is_counted = self.lengths and plan.scatters and not self.cut and not scatters_single_values(plan)
        self.rows = scattered_rows(plan) if is_counted else None
        self.counts: RowCounts | None = None  # of the task at hand

    def run(self, tasks: Expression, data_of: Callable[[Expression], Expression]) -> None:
        frame, operand = self.frame, self.stage.target.operand
        if not (self.lengths and self.rows):
            self._run_tasks(tasks, data_of, lambda _: None)
            return
        extents = [frame.shape(operand)[dimension] for dimension in operand.order]
        rows = Rows(extents[: -self.rows.dimensions], self.rows.order, product(extents[-self.rows.dimensions :]))
        with row_counts(frame, self.lengths, rows, tasks if self.plan.privatised else ONE, data_of) as counts_of:
            self._run_tasks(tasks, data_of, lambda task: counts_of(task if self.plan.privatised else ZERO))

    def _run_tasks(
        self,
        tasks: Expression,
        data_of: Callable[[Expression], Expression],
        counts_of: Callable[[Expression], RowCounts | None],
    ) -> None:
        loops, emitter = self.plan.loops, self.emitter
        place = next((number for number, loop in enumerate(loops) if loop.opens_tasks), None)

        def rest(start: int, point: Point, task: Expression) -> None:
            with with_position_table(emitter.cursors, self.plan, point) as inside:
                self.counts, name = counts_of(task), self.stage.target.operand.name
                data = self.counts.data if self.counts else self.builder.let(data_of(task), name)
                in_bands(self.frame, self.plan, inside, data, functools.partial(self.run_from, start))

        if place is None:
            rest(0, Point(), ZERO)
        elif self.plan.ranged:
            in_ranges(emitter, self.plan, tasks, lambda point, task: rest(0, point, task))
        else:
            self._flush_between_rounds(data_of(ZERO))
            emitter.run(
                loops[:place],
                Point(),
                lambda p: in_tasks(emitter, loops[place], tasks, p, lambda q, task: rest(place, q, task)),
            )

    def run_from(self, start: int, point: Point, data: Expression) -> None:
        if not self.stage.pads:
            self._run_from(start, point, data)
            return
        self.showed = self.builder.local(INDEX, 1, "showed")
        self.builder.store(self.showed, 0, 0)
        self._run_from(start, point, data)
        with self.builder.when(not_equal(self.showed[0], 0)):
            self.frame.status.fail(PADDING_SHOWED)

    def _run_from(self, start: int, point: Point, data: Expression) -> None:
        lowered_loops, stage = self.plan.loops[start : self.plan.inner], self.stage
        compute = functools.partial(self._compute, data=data)
        self.streamed = streams(self.frame, self.plan, data)

        def copy(streamed: Expression) -> None:
            self.streamed = streamed
            by_gathering(self.frame, self.plan, lambda: run_copy(self.emitter, lowered_loops, point, compute, ()))

        if stage.reduction is None and not carried_axes(stage) and not self.spills:
            by_prefetching(self.frame, self.plan, copy, self.streamed)
        else:
            self._flush_between_rounds(data)
            self._take_entries_together(data)
            loops = functools.partial(self._run_loops, start, point, compute)
            by_prefetching(self.frame, self.plan, lambda _: by_gathering(self.frame, self.plan, loops))

    def _flush_between_rounds(self, data: Expression) -> None:
        def count_rounds(loop: LoweredLoop, values: Range, point: Point, iteration: Iteration) -> None:
            with in_rounds(self.frame, self.plan, loop, data, values) as start_round:
                self.emitter.iterate(loop, values, point, lambda v, p: (start_round(v, p), iteration(v, p)))

        self.emitter.counted_by = {self.cut: functools.partial(count_rounds, self.cut)} if self.cut else {}

    def _take_entries_together(self, data: Expression) -> None:
        plan, emitter, reduction = self.plan, self.emitter, self.stage.reduction

        def deliver(point: Point, total: Expression) -> None:
            self._deliver(point, data, total)

        if entries := grouped_dots(plan):
            emitter.counted_by[entries] = SampledDots(emitter, plan, deliver).count
        elif reduction and (rows := diagonal_rows(plan)):
            sums = GatheredSums(emitter, plan, functools.partial(combine, self.builder, reduction))
            emitter.counted_by[rows] = functools.partial(sums.count_rows, deliver)

    def _run_loops(self, start: int, point: Point, compute: Body) -> None:
        loops, target, counts, rows = self.plan.loops[: self.plan.inner], self.stage.target, self.counts, self.rows
        if not (counts and rows):
            self.emitter.run(loops[start:], point, compute)
            return

        def add_row(inside: Point) -> None:
            evaluator, gathering = (
                Evaluator(self.frame, self.emitter.cursors, inside),
                target.operand.order[: -rows.dimensions],
            )
            row = [self.builder.let(evaluator.subscript(target.subscripts[dimension])) for dimension in gathering]
            counts.note(row)
            self.emitter.run(loops[rows.start :], inside, compute)

        self.emitter.run(loops[start : rows.start], point, add_row)

    def _compute(self, point: Point, data: Expression) -> None:
        reduction = self.stage.reduction
        if reduction is None:
            self._deliver(point, data, None)
        else:
            Accumulator(self.frame, self.plan, reduction).run(point, lambda p, total: self._deliver(p, data, total))

    def _deliver(self, point: Point, data: Expression, total: Expression | None) -> None:
        builder, stage, reduction = self.builder, self.stage, self.stage.reduction
        place = Evaluator(self.frame, self.emitter.cursors, point).place(stage.target)[1]

        if stage.pads and total is not None:
            total = builder.let(total, "total")
            parts = (real(total), imaginary(total)) if total.type.kind == "complex" else (total,)
            # An infinity is reported too, since a total may overflow where a division of its terms was put off.
            with builder.when(~all_of(~is_nan(part - part) for part in parts)):
                builder.store(self.showed, 0, 1)

        def finished(total: Expression | None) -> Expression:
            given = {} if reduction is None or total is None else {reduction: builder.let(total, "total")}
            evaluator = Evaluator(self.frame, self.emitter.cursors, point, given, stage.target)  # type: ignore[arg-type]
            return cast(evaluator.value(stage.value), data.type.element)

        if reduction is None or total is None or not (self.plan.scatters or self.plan.rounds):
            value = builder.let(finished(total))
            builder.branch(
                self.streamed,
                lambda: builder.store(data, place, value, streams=True),
                lambda: builder.store(data, place, value, spills=self.spills),
            )
        elif self.plan.scatters:
            value, panels = builder.let(cast(total, data.type.element), "total"), self.plan.panels
            builder.branch(
                equal(point.values[panels.variable], 0) if panels else FALSE,
                lambda: builder.store(data, place, value),
                lambda: builder.store(data, place, combine(builder, reduction, data[place], value)),
            )
        else:
            rounds = [(point.values[m.variable], self.emitter.ranges.of(m.variable, point)) for m in self.plan.rounds]
            is_first = all_of(equal(value, values.low) for value, values in rounds)
            is_last = all_of(value + 1 >= values.high for value, values in rounds)
            earlier = select(
                is_first, Constant(total.type, reduction.identity.value), Load(total.type, data, place, ~is_first)
            )
            total = builder.let(combine(builder, reduction, earlier, total), "total")
            builder.store(data, place, select(is_last, finished(total), total))
