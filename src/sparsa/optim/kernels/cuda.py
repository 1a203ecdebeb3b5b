"""Steps, catches up and reads the rows of a table, each in a group of threads, with the same formulas as on a CPU.

A table's clock, options and seed stay in Python's memory. Kernels take their words as parameters, so no step waits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sparsa import heuristics
from sparsa.backends.cuda.group_by import opens_group
from sparsa.backends.cuda.launch_frame import DeviceFrame, GetWord, SetWord
from sparsa.backends.cuda.program import LOWERINGS
from sparsa.backends.cuda.thread_reductions import across_lanes
from sparsa.compiler.loop import device
from sparsa.compiler.loop.loop_expressions import (
    TRUE,
    Constant,
    Expression,
    Symbol,
    Value,
    as_index,
    equal,
    minimum,
    not_equal,
)
from sparsa.compiler.loop.types import FLOAT64, INDEX, INT64
from sparsa.compiler.lower.reduce import combine
from sparsa.compiler.notation.expressions import Reduce, accesses
from sparsa.optim.kernels.catch_up import Catcher, Deliver, store_results
from sparsa.optim.kernels.gpu_groups import Entries, Gradients, GroupColumns
from sparsa.optim.kernels.history import History
from sparsa.optim.kernels.table_rows import Column, Row, TableView, evaluator
from sparsa.optim.kernels.update import Stepper, entry_term
from sparsa.optim.table_layout import SETTLED, SPARSE_STEPS, STEPS, TABULATED, Table
from sparsa.optim.table_nodes import CatchUp, ReadRows, Rows, Update

_WORD_TYPES = {"clock": INDEX, "options": FLOAT64, "lazy_init": INT64}


@dataclass(eq=False, slots=True)
class _Words(Expression):
    """Stands for an array in Python's memory. A word has the value that it has before the kernel being built."""

    frame: DeviceFrame
    array: Expression

    def __getitem__(self, index: Value) -> Expression:  # type: ignore[override]
        assert isinstance(index, int)
        word = Symbol(self.type.element, "word")
        self.frame.steps.append(GetWord(word, self.array, index))
        return word


class _View(TableView):
    frame: DeviceFrame
    columns: GroupColumns

    def __init__(self, frame: DeviceFrame, table: Table) -> None:
        super().__init__(frame, table)
        self.columns = GroupColumns(frame, table.weight, self.element)

    def data(self, name: str) -> Expression:
        array = super().data(name)
        return _Words(_WORD_TYPES[name].pointer, self.frame, array) if name in _WORD_TYPES else array

    def set_clock(self, word: int, value: Expression) -> None:
        self.frame.steps.append(SetWord(super().data("clock"), word, value))

    def store(self, number: int, id: Expression, column: Column, value: Expression) -> None:
        if self.layout.rule and self.layout.rule.variables[number].per_row:
            with self.columns.alone():
                super().store(number, id, column, value)
        else:
            super().store(number, id, column, value)

    def set_last_update(self, id: Expression, step: Expression) -> None:
        with self.columns.alone():
            super().set_last_update(id, step)

    def count(self, rows: Rows | None) -> Expression:
        """Of the places in `each_row`."""
        return self.frame.value_count(rows.ids) if rows else self.frame.size(self.table.weight.shape[0])

    @contextmanager
    def each_row(self, rows: Rows | None) -> Iterator[Row]:
        with self.columns.places(self.count(rows)) as place:
            ids, extent = self.frame.buffers[rows.ids].data if rows else None, self.count(None)
            with self.builder.when(
                opens_group([ids], extent, place) if ids is not None and rows and rows.order else TRUE
            ):
                yield Row(place if ids is None else self.builder.let(as_index(ids[place]), "id"), place)


class _Stepper(Stepper):
    view: _View

    def fold(self, reduction: Reduce, term: Callable[[Column], Expression]) -> Expression:
        builder, columns = self.builder, self.view.columns
        part = builder.variable(evaluator(self.frame, {}).value(reduction.identity), "part")
        columns.each(lambda at: builder.assign(part, combine(builder, reduction, builder.let(part), term(at))))
        return across_lanes(builder, reduction, part, columns.threads)


def update(frame: DeviceFrame, node: Update) -> None:
    builder, view, rows, gradients = frame.builder, _View(frame, node.table), node.rows, None
    frame.first_change = len(frame.steps) if frame.first_change is None else frame.first_change
    if rows and rows.order:
        # Chunks of one entry store every term before any row moves.
        chunk = 1 if _reads_across_columns(node) else heuristics.GPU_ENTRIES_IN_A_CHUNK
        gradients = Gradients(Entries(frame, node.table, rows), view.columns, node.parts, chunk)
    with view.columns.launch("update", view.count(rows)):
        stepper = _Stepper(view, rows)
        with view.each_row(rows) as row:
            stepper.step(
                row,
                functools.partial(gradients.of, row) if gradients else entry_term(frame, node.parts[0], row, row.place),
            )
        if stepper.sparse_steps:
            with builder.when(equal(device.BLOCK + device.THREAD, 0)):
                History(view).record(stepper.scalars)
    view.set_clock(STEPS, view.data("clock")[STEPS] + 1)
    if gradients:
        frame.release(gradients.sums)


def _reads_across_columns(node: Update) -> bool:
    """Whether a thread's gradient reads weights that another thread changes."""
    reads = ((part, access) for part in node.parts for access in accesses(part.term))
    return any(access.operand is node.table.weight and access.subscripts[1:] != part.columns for part, access in reads)


class _Catcher(Catcher):
    view: _View

    def start(self, id: Expression) -> tuple[Expression, Expression]:
        found = super().start(id)
        self.view.columns.synchronise()  # or one thread could initialize the element that tells the others to
        return found

    def advance(self, id: Expression, start: Expression, is_new: Expression, deliver: Deliver) -> None:
        is_replayed = self.idle_step is not None and self.idle_step.is_replayed
        self._advance(id, start, is_new, functools.partial(self._replay, id, start) if is_replayed else None, deliver)

    def _replay(self, id: Expression, start: Expression, column: Column) -> Expression:
        assert self.idle_step is not None and self.idle_step.driver is not None
        builder, values = self.builder, self._sources(id, column)
        total = builder.variable(Constant(self.view.element, 0), "replayed")
        with builder.when(not_equal(values[self.idle_step.driver], 0)), self._pieces(start) as (steps, factor):
            with builder.loop(steps.low, steps.high, name="step") as step:
                builder.assign(total, total + self._remainder(values, step, step - start) * self._carried(step, factor))
        return total


def _tabulate(view: _View) -> None:
    if view.layout.idle_step is not None:
        clock = view.data("clock")
        with view.frame.launch("tabulate", minimum(clock[SPARSE_STEPS] - clock[TABULATED], 1), 1):
            History(view).tabulate()


def catch_up(frame: DeviceFrame, node: CatchUp) -> None:
    view, rows = _View(frame, node.table), node.rows
    _tabulate(view)
    clock = view.data("clock") if view.layout.idle_step else None
    is_due = (
        TRUE if clock is None or (view.layout.is_lazy and node.initializes) else clock[SETTLED] < clock[SPARSE_STEPS]
    )
    with frame.builder.when(is_due), view.columns.launch("catch_up", view.count(rows)):
        catcher = _Catcher(view)
        with view.each_row(rows) as row:
            catcher.bring_up(row.id, catcher.advance, rows is None, node.initializes)
    if clock is not None and rows is None:
        view.set_clock(SETTLED, clock[SPARSE_STEPS])


def read_rows(frame: DeviceFrame, node: ReadRows) -> None:
    view = _View(frame, node.table)
    for result in node.results:
        frame.allocate_array(result)
    _tabulate(view)
    with view.columns.launch("read", view.count(node.rows)):
        catcher = _Catcher(view)
        with view.each_row(node.rows) as row:
            catcher.advance(row.id, *catcher.start(row.id), store_results(view, node, row, equal(view.columns.lane, 0)))


LOWERINGS.register(Update, update)
LOWERINGS.register(CatchUp, catch_up)
LOWERINGS.register(ReadRows, read_rows)
