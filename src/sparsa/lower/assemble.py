"""Lowers a stage that builds its result's pattern: count, scan, fill.

Each task counts the coordinates that it will add to each compressed level. A scan over the tasks gives
every one its starting place, and the sizes to allocate. The same loops then run again and write.
A coordinate of an upper level is kept only if something was stored under it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import NamedTuple

from sparsa.formats.format import is_plain
from sparsa.formats.levels import LevelView
from sparsa.loop.expressions import (
    FALSE,
    NULL,
    TRUE,
    ZERO,
    Constant,
    Expression,
    Symbol,
    as_index,
    cast,
    maximum,
    product,
    reinterpret,
)
from sparsa.loop.types import FLOAT64, INDEX, arithmetic_type, type_of
from sparsa.lower.counting import Shape, count
from sparsa.lower.frame import Buffer, Frame
from sparsa.lower.picked import picked_operands
from sparsa.lower.point import Point
from sparsa.lower.ranges import Range, Ranges
from sparsa.lower.reduce import Accumulator, combine
from sparsa.lower.sweep import Sweep
from sparsa.lower.tasks import choose_task_count, in_tasks
from sparsa.lower.temporaries import Temporaries
from sparsa.lower.values import Evaluator
from sparsa.lower.workspace import Workspace, open_workspace
from sparsa.notation.expressions import Access
from sparsa.notation.presence import Both, Either
from sparsa.runtime import memory
from sparsa.runtime.failures import OUT_OF_MEMORY
from sparsa.schedule.assembly import Assembly
from sparsa.schedule.legality import is_driven_by
from sparsa.schedule.plan import Plan
from sparsa.schedule.space import part_format
from sparsa.storage.handle import PartView


class _Layout(NamedTuple):
    assembly: Assembly
    extents: Sequence[Expression]
    compressed: Sequence[int]  # depths


def assemble(frame: Frame, plan: Plan, assembly: Assembly) -> None:
    """Allocates and fills the target, and gives it its buffer."""
    builder, operand = frame.builder, plan.stage.target.operand
    levels, ranges = part_format(operand, 0).levels, Ranges(frame, plan.stage)
    compressed = [depth for depth, level in enumerate(levels) if level.stores_coordinates]
    layout = _Layout(assembly, [ranges.extent(axis, None) for axis in assembly.axes], compressed)
    _refuse_huge_broadcasts(frame, plan)
    tasks = choose_task_count(frame, plan)
    starts = frame.allocate(INDEX, [tasks, len(compressed)], "starts")
    with frame.kernel():
        _Pass(frame, plan, layout, None).run(tasks, starts)

    totals = {depth: builder.variable(0, "total") for depth in compressed}
    with builder.when(frame.status.ok), builder.loop(0, tasks) as task:
        for number, total in enumerate(totals.values()):
            place = task * len(compressed) + number
            counted = builder.let(starts[place], "counted")
            builder.store(starts, place, total)
            builder.assign(total, total + counted)

    # The values come first: they are the largest array, and so the likeliest to be refused.
    block = layout.extents[compressed[-1] + 1 :]
    values = frame.allocate(type_of(operand.dtype), [totals[compressed[-1]], *block], operand.name)
    views, parents = [], as_index(1)
    for depth, (level, extent) in enumerate(zip(levels, layout.extents)):
        size = builder.let(totals[depth] if depth in totals else parents * extent, "size")
        offsets = frame.allocate(INDEX, [parents + 1], "offsets") if depth in totals else NULL
        coordinates = frame.allocate(type_of(level.index_dtype), [size], "coordinates") if depth in totals else NULL
        views.append(LevelView(size, ZERO, offsets, NULL, coordinates, extent))
        parents = size
    frame.buffers[operand] = result = Buffer(values, (), (PartView(tuple(views), {}),))

    with frame.kernel():
        first, parents = views[compressed[0]].offsets, product(layout.extents[: compressed[0]])
        with builder.loop(0, parents + 1) as parent:
            builder.store(first, parent, 0)
        for depth in compressed[1:]:
            builder.store(views[depth].offsets, 0, 0)
        with picked_operands(frame, plan):
            _Pass(frame, plan, layout, result).run(tasks, starts)
        if compressed[0] == 0:
            builder.store(first, 1, views[0].size)
        reached = builder.variable(0, "reached")
        with builder.loop(1, parents + 1) as parent:  # the loops skip parents that have nothing under them
            builder.assign(reached, maximum(reached, first[parent]))
            builder.store(first, parent, reached)
    frame.release(starts)


def _refuse_huge_broadcasts(frame: Frame, plan: Plan) -> None:
    """An outer product or a broadcast has a size that is known without counting, which could take years."""
    stage, formula = plan.stage, plan.stage.formula
    for term in () if stage.reduction else formula.terms if isinstance(formula, Either) else (formula,):
        factors = term.terms if isinstance(term, Both) else (term,)
        operands = [f for f in factors if isinstance(f, Access) and is_plain(f.operand.format)]
        used = [index for access in operands for index in access.indices]
        spread = [frame.size(index.extent) for index in stage.target.indices if index not in used]
        if len(operands) == len(factors) and len(set(used)) == len(used) and len(operands) + len(spread) > 1:
            least = [*(frame.slots(access.operand) for access in operands), *spread]
            frame.release(frame.allocate(type_of(stage.target.dtype), least, "least"))


class _Pass:
    """One run of the loops. It counts if there is no result yet, and else fills."""

    def __init__(self, frame: Frame, plan: Plan, layout: _Layout, result: Buffer | None) -> None:
        stage = plan.stage
        self.frame, self.builder, self.plan, self.stage, self.result = frame, frame.builder, plan, stage, result
        self.assembly, self.extents, self.compressed = layout
        self.last = self.compressed[-1]
        self.sweep = Sweep(frame, stage, stage.walked, stage.formula, Temporaries(frame, plan) if result else None)
        self.counters: dict[int, Symbol] = {}

    def run(self, tasks: Expression, starts: Expression) -> None:
        builder, first_move = self.builder, self.plan.moves[0]

        def run_task(point: Point, task: Expression) -> None:
            places = {depth: task * len(self.compressed) + n for n, depth in enumerate(self.compressed)}
            self.counters = {d: builder.variable(starts[p] if self.result else 0, "entries") for d, p in places.items()}
            with ExitStack() as stack:
                workspace = stack.enter_context(self._open_workspace()) if self.assembly.has_workspace else None
                self._level(0, point, ZERO, workspace)
            for depth, place in places.items() if self.result is None else ():
                builder.store(starts, place, self.counters[depth])

        if first_move.opens_tasks:
            in_tasks(self.sweep, first_move, tasks, Point(), run_task)
        else:
            run_task(Point(), ZERO)

    def _open_workspace(self) -> AbstractContextManager[Workspace]:
        cursors, axis, extent = self.sweep.cursors, self.assembly.axes[self.last], self.extents[self.last]
        sources = [track for track in cursors.tracks if track.is_sparse and track.coordinate == axis.coordinate]
        is_sparse = is_driven_by(self.stage.space, self.stage.formula, sources)
        distinct = sum((cursors.view(track).size for track in sources), as_index(0)) if is_sparse else extent
        element = arithmetic_type(type_of(self.stage.target.dtype)) if self.result else None
        return open_workspace(self.frame, extent, distinct, element)

    def _fail_if_too_large(self) -> None:
        """Counting stops once one task alone has more than memory holds. The refusal gives the size so far."""
        coordinate = part_format(self.stage.target.operand, 0).levels[self.last].index_dtype
        size = self.counters[self.last] * (self.stage.target.dtype.itemsize + coordinate.itemsize)
        with self.builder.when(size > memory.LIMIT):
            self.frame.status.fail(OUT_OF_MEMORY, reinterpret(cast(size, FLOAT64), INDEX))

    def _view(self, depth: int) -> LevelView:
        assert self.result is not None
        return self.result.parts[0].levels[depth]

    def _append(self, depth: int, coordinate: Expression) -> Expression:
        position = self.builder.let(self.counters[depth], "position")
        if self.result:
            coordinates = self._view(depth).coordinates
            self.builder.store(coordinates, position, cast(coordinate, coordinates.type.element))
        self.builder.assign(self.counters[depth], position + 1)
        return position

    def _close(self, depth: int, parent: Expression) -> None:
        if self.result and depth in self.counters:
            self.builder.store(self._view(depth).offsets, parent + 1, self.counters[depth])

    def _level(self, depth: int, point: Point, parent: Expression, workspace: Workspace | None) -> None:
        builder, axis = self.builder, self.assembly.axes[depth]

        def visit(inside: Point) -> None:
            coordinate = inside.values[axis]
            if depth == self.last:
                self._entry(inside, coordinate)
            elif depth in self.counters:
                before = builder.let(self.counters[depth + 1], "before")
                self._level(depth + 1, inside, ZERO, workspace)
                with builder.when(self.counters[depth + 1] > before):
                    self._close(depth + 1, self._append(depth, coordinate))
            else:
                position = parent * self.extents[depth] + coordinate
                self._level(depth + 1, inside, position, workspace)
                self._close(depth + 1, position)

        if workspace and depth == self.last:
            self._through(workspace, point)
        else:
            self.sweep.run(self.assembly.levels[depth], point, visit)

    def _through(self, workspace: Workspace, point: Point) -> None:
        builder, result, reduction = self.builder, self.result, self.stage.reduction
        moves, axis = self.assembly.levels[self.last], self.assembly.axes[self.last]
        workspace.begin_row()
        if result is None:
            with builder.when(self.frame.status.ok):
                self.sweep.run(moves, point, lambda inside: workspace.note(inside.values[axis]))
            builder.assign(self.counters[self.last], self.counters[self.last] + workspace.found)
            self._fail_if_too_large()
            return

        def add(inside: Point) -> None:
            term = Evaluator(self.frame, self.sweep.cursors, inside).value(self.stage.term)
            workspace.add(
                inside.values[axis], lambda total: combine(builder, reduction, total, term) if reduction else term
            )

        def append(coordinate: Expression, total: Expression) -> None:
            builder.store(result.data, self._append(self.last, coordinate), cast(total, result.data.type.element))

        self.sweep.run(moves, point, add)
        workspace.drain(append)

    def _entry(self, point: Point, coordinate: Expression) -> None:
        """Adds one coordinate to the last compressed level, if anything is present under it."""
        builder, stage, block = self.builder, self.stage, self.assembly.block
        found: Expression = TRUE
        if any(track.is_sparse and track not in point.cursors for track in self.sweep.cursors.tracks):
            found = variable = builder.variable(FALSE, "found")
            probe = Sweep(self.frame, stage, stage.walked, stage.formula)
            probe.run(
                [replace(move, is_marked=False) for move in block], point, lambda _: builder.assign(variable, TRUE)
            )
        with builder.when(found):
            position = self._append(self.last, coordinate)
            if self.result:
                self._fill_block(point, self.result.data, position)

    def _fill_block(self, point: Point, data: Expression, position: Expression) -> None:
        builder, reduction, element = self.builder, self.stage.reduction, data.type.element
        dense = list(zip(self.assembly.axes, self.extents))[self.last + 1 :]
        size = product(extent for _, extent in dense)
        start = builder.let(position * size, "block")
        if dense or reduction:
            zero, shape = (
                cast(Constant(arithmetic_type(element), 0), element),
                Shape(self.frame.target.lanes(element.size)),
            )
            count(
                builder,
                Range((start,), (start + size,)),
                shape if dense else Shape(),
                point,
                lambda at, _: builder.store(data, at, zero),
            )

        def deliver(inside: Point, value: Expression) -> None:
            place = start + inside.offset_in(tuple(dense))
            builder.store(
                data, place, combine(builder, reduction, data[place], value) if reduction else cast(value, element)
            )

        def compute(inside: Point) -> None:
            if reduction:
                Accumulator(self.frame, self.plan, reduction).run(inside, deliver)
            else:
                deliver(inside, Evaluator(self.frame, self.sweep.cursors, inside).value(self.stage.value))

        first = len(self.plan.moves) - len(self.assembly.block)
        self.sweep.run(self.plan.moves[first : self.plan.inner], point, compute)
