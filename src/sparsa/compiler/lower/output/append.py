"""The runs of a stage's loops that bound, count and fill a new pattern, each task appending to its own part.

A coordinate of an upper level is kept only if something was stored under it.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sparsa.backends.cpu.runtime import allocator
from sparsa.backends.cpu.runtime.failures import PATTERN_TOO_LARGE
from sparsa.compiler.formats.levels import Compressed
from sparsa.compiler.loop.compensated import double_precision
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    TRUE,
    ZERO,
    Constant,
    Expression,
    Symbol,
    as_index,
    cast,
    maximum,
    minimum,
    not_equal,
    offset,
    product,
    reinterpret,
    select,
)
from sparsa.compiler.loop.types import FLOAT64, INDEX, INT32, arithmetic_type, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.lower.iterate.coiteration import positions_within
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Interval, Point
from sparsa.compiler.lower.iterate.position_tables import with_position_table
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.lower.output.compaction import Ledger
from sparsa.compiler.lower.output.workspace import Add, Workspace, open_workspace
from sparsa.compiler.lower.partitioning import in_tasks
from sparsa.compiler.lower.reduce import Accumulator, combine
from sparsa.compiler.lower.temporaries import Temporaries
from sparsa.compiler.notation.expressions import Access, accesses
from sparsa.compiler.notation.keep_functions import selection_of
from sparsa.compiler.notation.presence import fold
from sparsa.compiler.schedule.assembly_plan import Assembly
from sparsa.compiler.schedule.legality import is_driven_by, level_iterators
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.space import LevelIterator, part_format

_COUNTLESS = 1 << 40  # where bounds stop growing, so that their sums cannot overflow


class Layout(NamedTuple):
    assembly: Assembly
    extents: Sequence[Expression]
    compressed: Sequence[int]  # depths
    entry_bytes: int


class _Pass:
    """Iterates over the levels above the last compressed one, and leaves each task's counts in the ledger."""

    def __init__(self, frame: Frame, plan: Plan, layout: Layout, ledger: Ledger) -> None:
        stage = plan.stage
        self.frame, self.builder, self.plan, self.stage, self.ledger = frame, frame.builder, plan, stage, ledger
        self.assembly, self.extents, self.compressed, self.entry_bytes = layout
        self.last = self.compressed[-1]
        self.loops, self.axis = self.assembly.levels[self.last], self.assembly.axes[self.last]
        self.selection = selection_of(stage.value)
        self.emitter = LoopEmitter(
            frame, stage, accesses(stage.term) if self.selection else stage.iterated, stage.formula
        )
        self.counters: dict[int, Symbol] = {}
        self.task = ZERO

    @property
    def is_bounded(self) -> bool:
        """Dense blocks cost more to move than to count, and a loop over positions has no range of coordinates."""
        return self.last == len(self.extents) - 1 and not any(loop.positions for loop in self.loops)

    def run(self) -> None:
        def run_task(point: Point, task: Expression) -> None:
            self.task = task
            firsts = {depth: self.builder.let(self._first(depth), "first") for depth in self.compressed}
            self.counters = {depth: self.builder.variable(first, "entries") for depth, first in firsts.items()}
            with self._in_task(point) as start:
                self._level(0, start, ZERO)
            for depth, counter in self.counters.items():
                self.ledger.write(task, self.ledger.counts[depth], counter - firsts[depth])

        if self.plan.loops[0].opens_tasks:
            in_tasks(self.emitter, self.plan.loops[0], self.ledger.tasks, Point(), run_task)
        else:
            run_task(Point(), ZERO)

    def fail_if_too_large(self, entries: Expression) -> None:
        size = cast(entries, FLOAT64) * float(self.entry_bytes)
        with self.builder.when(size > cast(allocator.LIMIT, FLOAT64)):
            self.frame.status.fail(PATTERN_TOO_LARGE, reinterpret(size, INDEX))

    def selected(self, entries: Expression) -> Expression:
        """How many of so many entries of a row a selection can keep."""
        if not (self.selection and self.selection.k):
            return entries
        competing = self.extents[self.last] if self.selection.takes_absent else entries
        return minimum(competing, self.frame.size(self.selection.k))

    @property
    def _cut(self) -> int:
        return next(number for number, loop in enumerate(self.loops) if loop.variable is self.axis)

    def _count_terms(
        self, point: Point, visit: Callable[[Point, Mapping[LevelIterator, Interval]], None] = lambda *_: None
    ) -> Symbol:
        """A bound on a row's terms. It reads lengths in place of the last level's loop, and visits those positions.

        The bound is the presence formula with min for *and* and + for *or*.
        """
        builder, cursors, terms = self.builder, self.emitter.cursors, self.builder.variable(0, "terms")
        iterators = level_iterators(self.stage.space, cursors.iterators, self.axis)

        def measure(inside: Point) -> None:
            values = emitter.ranges.of(self.axis, emitter.with_spans(self.loops[self._cut], inside))
            width = minimum(maximum(values.high - values.low, 0), _COUNTLESS)
            positions = {iterator: positions_within(cursors, iterator, values, inside) for iterator in iterators}

            def length(access: Access) -> Expression:
                lengths = (positions[t][1] - positions[t][0] for t in cursors.space.chain(access) if t in positions)
                return next(lengths, select(cursors.is_present(access, inside), width, 0))

            entries = builder.let(fold(self.stage.formula, length, minimum, operator.add, width), "entries")
            builder.assign(terms, minimum(terms + entries, _COUNTLESS))
            visit(inside, positions)

        emitter = copy.copy(self.emitter)
        emitter.enter = None  # it needs no temporaries or prefetches
        emitter.run([replace(loop, is_marked=False) for loop in self.loops[: self._cut]], point, measure)
        return terms

    def _first(self, depth: int) -> Expression:
        return ZERO

    def _in_task(self, point: Point) -> AbstractContextManager[Point]:
        raise NotImplementedError

    def _row(self, point: Point) -> None:
        """Adds to the last compressed level all that lies under one parent."""
        raise NotImplementedError

    def _append(self, depth: int, coordinate: Expression) -> Expression:
        position = self.builder.let(self.counters[depth], "position")
        self.builder.assign(self.counters[depth], position + 1)
        return position

    def _close(self, depth: int, parent: Expression) -> None:
        """Ends what a compressed level has under a parent."""

    def _level(self, depth: int, point: Point, parent: Expression) -> None:
        def visit(inside: Point) -> None:
            coordinate = inside.values[self.assembly.axes[depth]]
            if depth in self.counters:
                before = self.builder.let(self.counters[depth + 1], "before")
                self._level(depth + 1, inside, ZERO)
                with self.builder.when(self.counters[depth + 1] > before):
                    self._close(depth + 1, self._append(depth, coordinate))
            else:
                position = parent * self.extents[depth] + coordinate
                self._level(depth + 1, inside, position)
                if depth + 1 in self.counters:
                    self._close(depth + 1, position)

        if depth == self.last:
            self._row(point)
        else:
            self.emitter.run(self.assembly.levels[depth], point, visit)


class Bounding(_Pass):
    """Bounds each row's entries by its terms."""

    @contextmanager
    def _in_task(self, point: Point) -> Iterator[Point]:
        self._least, self._most = self.builder.variable(0, "least"), self.builder.variable(0, "most")
        yield point
        self.ledger.write(self.task, self.ledger.least, self._least)
        self.ledger.write(self.task, self.ledger.most, self._most)

    def _row(self, point: Point) -> None:
        builder, cursors, counter = self.builder, self.emitter.cursors, self.counters[self.last]
        iterators = level_iterators(self.stage.space, cursors.iterators, self.axis)
        least = builder.variable(0, "least")

        def note_least(inside: Point, positions: Mapping[LevelIterator, Interval]) -> None:
            if not self.selection and self._stores_every_entry(iterators, inside):
                builder.assign(least, maximum(least, positions[iterators[0]][1] - positions[iterators[0]][0]))

        most = self._count_terms(point, note_least)
        builder.assign(most, minimum(most, self.extents[self.last]))
        builder.assign(self._most, minimum(self._most + most, _COUNTLESS))
        for iterator in iterators if self._cut else ():  # a mask's row limits the result's, however many terms meet it
            if iterator.parent in point.cursors and is_driven_by(self.stage.space, self.stage.formula, [iterator]):
                start, stop = cursors.position_range(iterator, point)
                builder.assign(most, minimum(most, stop - start))
        builder.assign(counter, minimum(counter + minimum(self.selected(most), _COUNTLESS), _COUNTLESS))
        builder.assign(self._least, self._least + least)

    def _stores_every_entry(self, iterators: Sequence[LevelIterator], point: Point) -> bool:
        """Whether one level is iterated, and each of its positions is sure to give a different entry of the row."""
        space, unreached = self.stage.space, [t for t in self.emitter.cursors.iterators if t not in point.cursors]
        return (
            len(iterators) == 1
            and isinstance(iterators[0].level, Compressed)
            and iterators[0].level.is_unique
            and [iterator for iterator in unreached if iterator.is_sparse] == [iterators[0]]
            and is_driven_by(space, self.stage.formula, iterators)
            and all(axis.coordinate.is_plain and (axis is self.axis or axis in point.values) for axis in space.axes)
        )


class Counting(_Pass):
    """Visits every entry of the result, and computes no values."""

    _workspace: Workspace | None = None
    has_totals = False  # whether its workspace sums the terms, or only counts their coordinates

    @contextmanager
    def _in_task(self, point: Point) -> Iterator[Point]:
        with (
            self._open_workspace() as self._workspace,
            with_position_table(self.emitter.cursors, self.plan, point) as start,
        ):
            yield start

    def _open_workspace(self) -> AbstractContextManager[Workspace | None]:
        if not self.assembly.has_workspace:
            return nullcontext()
        cursors, extent = self.emitter.cursors, self.extents[self.last]
        sources = [
            iterator
            for iterator in cursors.iterators
            if iterator.is_sparse and iterator.coordinate == self.axis.coordinate
        ]
        is_sparse = is_driven_by(self.stage.space, self.stage.formula, sources)
        distinct = sum((cursors.view(iterator).size for iterator in sources), as_index(0)) if is_sparse else extent
        terms = self.ledger.read(self.task, self.ledger.most) if self.is_bounded else extent
        identity = self._identity() if self.has_totals else None
        stored = part_format(self.stage.target.operand, 0).levels[self.last].index_dtype
        coordinate = INT32 if np.can_cast(stored, np.int32) else INDEX
        return open_workspace(self.frame, extent, distinct, terms, identity, coordinate)

    def _identity(self) -> Constant:
        """In double precision if it starts a reduction, which may be of any length."""
        reduction, element = self.stage.reduction, arithmetic_type(type_of(self.stage.term.dtype))
        return Constant(double_precision(element), reduction.identity.value) if reduction else Constant(element, 0)

    def _sum_row(self, workspace: Workspace, point: Point) -> None:
        builder, reduction = self.builder, self.stage.reduction

        def add_term(add: Add, inside: Point) -> None:
            term = Evaluator(self.frame, self.emitter.cursors, inside).value(self.stage.term)
            term = builder.let(cast(term, workspace.totals.type.element), "term")
            add(inside.values[self.axis], lambda total: combine(builder, reduction, total, term) if reduction else term)

        terms = self._count_terms(point) if self.is_bounded else ZERO
        workspace.sum_row(lambda add: self.emitter.run(self.loops, point, lambda inside: add_term(add, inside)), terms)

    def _row(self, point: Point) -> None:
        if self._workspace:
            self._through(self._workspace, point)
        else:
            self.emitter.run(self.loops, point, self._visit)

    def _through(self, workspace: Workspace, point: Point) -> None:
        """Counting stops once one task alone has more than memory holds. The refusal gives the size so far."""
        with self.builder.when(self.frame.status.ok):
            found = workspace.count_row(
                lambda note: self.emitter.run(self.loops, point, lambda inside: note(inside.values[self.axis]))
            )
            self.builder.assign(self.counters[self.last], self.counters[self.last] + found)
            self.fail_if_too_large(self.counters[self.last])

    def _visit(self, point: Point) -> None:
        """Adds one coordinate to the last compressed level, if anything is present under it."""
        builder, stage, block = self.builder, self.stage, self.assembly.block
        found: Expression = TRUE
        if any(iterator.is_sparse and iterator not in point.cursors for iterator in self.emitter.cursors.iterators):
            found = variable = builder.variable(FALSE, "found")
            probe = LoopEmitter(self.frame, stage, stage.iterated, stage.formula)
            probe.run(
                [replace(loop, is_marked=False) for loop in block], point, lambda _: builder.assign(variable, TRUE)
            )
        with builder.when(found):
            self._entry(point, self._append(self.last, point.values[self.axis]))

    def _entry(self, point: Point, position: Expression) -> None:
        """Computes what is stored at a position of the last compressed level."""


class Filling(Counting):
    """Writes each task's coordinates, offsets and values, from the places that the ledger gives."""

    has_totals = True

    def __init__(self, frame: Frame, plan: Plan, layout: Layout, ledger: Ledger, room: Buffer) -> None:
        super().__init__(frame, plan, layout, ledger)
        self.emitter.enter = Temporaries(frame, plan)
        self._data, self._views = room.data, room.parts[0].levels

    def _first(self, depth: int) -> Expression:
        return self.ledger.read(self.task, self.ledger.starts[depth])

    @contextmanager
    def _in_task(self, point: Point) -> Iterator[Point]:
        self._parents = self.builder.variable(-1, "parents")  # the dense ones closed so far end here
        with super()._in_task(point) as start:
            yield start
        self.ledger.write(self.task, self.ledger.end_parent, self._parents)

    def _append(self, depth: int, coordinate: Expression) -> Expression:
        position, coordinates = super()._append(depth, coordinate), self._views[depth].coordinates
        self.builder.store(coordinates, position, cast(coordinate, coordinates.type.element))
        return position

    def _close(self, depth: int, parent: Expression) -> None:
        builder, offsets = self.builder, self._views[depth].offsets
        if depth == self.compressed[0]:

            def repeat_offset() -> None:
                with builder.loop(self._parents, parent) as skipped:
                    builder.store(offsets, skipped + 1, offsets[self._parents])

            with builder.when(not_equal(self._parents, parent)):  # the loops skip parents with nothing under them
                builder.branch(
                    self._parents < 0,
                    lambda: self.ledger.write(self.task, self.ledger.first_parent, parent),
                    repeat_offset,
                )
            builder.assign(self._parents, parent + 1)
        builder.store(offsets, parent + 1, self.counters[depth])

    def _through(self, workspace: Workspace, point: Point) -> None:
        builder, counter = self.builder, self.counters[self.last]
        self._sum_row(workspace, point)
        arrays = self._views[self.last].coordinates, self._data
        workspace.drain_into(*(builder.let(offset(array, counter), "row") for array in arrays))
        builder.assign(counter, counter + workspace.found)

    def _entry(self, point: Point, position: Expression) -> None:
        builder, reduction, data, element = self.builder, self.stage.reduction, self._data, self._data.type.element
        dense = list(zip(self.assembly.axes, self.extents))[self.last + 1 :]
        size = product(extent for _, extent in dense)
        start = builder.let(position * size, "block")
        if dense or reduction:
            identity = cast(Constant(arithmetic_type(element), self._identity().value), element)
            shape = Shape(self.frame.target.lanes(element.size))
            count(
                builder,
                Range((start,), (start + size,)),
                shape if dense else Shape(),
                point,
                lambda at, _: builder.store(data, at, identity),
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
                deliver(inside, Evaluator(self.frame, self.emitter.cursors, inside).value(self.stage.value))

        first = len(self.plan.loops) - len(self.assembly.block)
        self.emitter.run(self.plan.loops[first : self.plan.inner], point, compute)
