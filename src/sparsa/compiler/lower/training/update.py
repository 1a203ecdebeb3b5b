"""Applies a rule in place. Each row's gradient is summed in registers, and is used at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from sparsa.compiler.loop.loop_expressions import ZERO, Constant, Expression, as_index, cast
from sparsa.compiler.loop.types import INT64
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.long_sums import SecondLevel, Totals
from sparsa.compiler.lower.reduce import combine
from sparsa.compiler.lower.training.group_by import Buckets, Row, Visit
from sparsa.compiler.lower.training.history import History
from sparsa.compiler.lower.training.row_lookups import Contribution, Walk, evaluator
from sparsa.compiler.lower.training.table_layout import (
    STEPS,
    TICKS,
    Column,
    Columns,
    Rows,
    Table,
    TableView,
    each_row,
    fold_parts,
)
from sparsa.compiler.notation import expressions as notation
from sparsa.compiler.notation.expressions import Reduce, outer_reductions, subexpressions
from sparsa.compiler.schedule.summation import BLOCK

_CYCLES_PER_ROW = 16


def entry_term(
    frame: Frame, part: Contribution, row: Row, run: Expression, slot: Expression
) -> Callable[[Column], Expression]:
    walk = Walk(frame, part.lookup)
    indices = walk.indices_at(run, slot)
    if isinstance(part.lookup.id, notation.Index):  # it is at hand, and its place in the pattern is not
        indices[part.lookup.id] = row.id
    given = {} if part.lookup.id in indices else {part.lookup.id: frame.builder.let(cast(row.id, INT64), "id")}
    return lambda column: walk.term_at(part.term, slot, {**indices, **dict(zip(part.columns, column.indices))}, given)


def entry_fetcher(frame: Frame, parts: Sequence[Contribution]) -> Visit:
    return lambda number, run, slot: Walk(frame, parts[number].lookup).fetch(parts[number], run, slot)


def gradient_summer(columns: Columns, parts: Sequence[Contribution], stack: ExitStack) -> Callable[[Row], Expression]:
    """For one task: a function that sums a row's gradient into an array. `parts` has each lookup's contribution."""
    frame, builder, total = columns.frame, columns.builder, columns.scratch(stack, "gradient")
    memory = stack.enter_context(SecondLevel.memory_for(frame, columns.element, columns.width, columns.lanes))
    totals = Totals(frame, total, columns.width, lambda f: columns.each(lambda at: f(at.flat, at.flat)), columns.lanes)

    def sum_row(row: Row) -> Expression:
        level = SecondLevel(totals, memory, BLOCK)

        def add(number: int, run: Expression, slot: Expression) -> None:
            level.make_room(1)
            term = entry_term(frame, parts[number], row, run, slot)
            columns.each(lambda at: builder.store(total, at.flat, total[at.flat] + cast(term(at), columns.element)))

        columns.each(lambda at: builder.store(total, at.flat, 0))
        row.entries(add)
        level.finish()
        return total

    return sum_row


def update(frame: Frame, table: Table, rows: Rows, parts: Sequence[Contribution]) -> None:
    with frame.kernel():
        Stepper(TableView(frame, table), rows, parts).emit()


class Stepper:
    def __init__(self, view: TableView, rows: Rows, parts: Sequence[Contribution]) -> None:
        assert view.layout.rule is not None
        self.view, self.frame, self.builder, self.rule = view, view.frame, view.builder, view.layout.rule
        self.rows, self.parts, self.ticks = rows, parts, rows is not None and view.layout.rest is not None
        self.scalars = self.view.scalars()
        given = dict[notation.Expression, Expression](zip(self.rule.scalars, self.scalars))
        shared = evaluator(self.frame, given)
        self.given = given | {part: shared.value(part) for part in self.rule.scalar_parts(*self.rule.values)}
        found = (part for value in self.rule.values for part in reversed([*subexpressions(value)]))
        self.reductions = list(dict.fromkeys(part for part in found if isinstance(part, Reduce)))  # inner ones first
        self.tick = self.builder.let(as_index(self.view.data("clock")[TICKS]) + 1, "tick")

    def emit(self) -> None:
        view = self.view
        is_direct = not isinstance(self.rows, Buckets) and not any(map(outer_reductions, self.rule.values))

        def in_task(stack: ExitStack) -> Callable[[Row], None]:
            if is_direct:
                return lambda row: self.step(row, entry_term(self.frame, self.parts[0], row, ZERO, row.place))
            sum_row = gradient_summer(view.columns, self.parts, stack)

            def body(row: Row) -> None:
                total = sum_row(row)
                self.step(row, lambda at: total[at.flat])

            return body

        cycles = view.columns.width * len(self.rule.variables) // 4 + (1 if self.rows is None else _CYCLES_PER_ROW)
        is_flat = is_direct and view.columns.lanes == 1 and view.layout.state_columns(1)[-1] <= 1  # or it would gather
        lanes = self.frame.target.lanes(view.element.size) if is_flat else 1
        each_row(view, self.rows, cycles, in_task, lanes, entry_fetcher(self.frame, self.parts))
        if self.ticks:
            History(view).record(self.scalars)
        view.set_clock(STEPS, view.data("clock")[STEPS] + 1)

    def step(self, row: Row, gradient: Callable[[Column], Expression]) -> None:
        view, builder, variables = self.view, self.builder, list(enumerate(self.rule.variables))
        given = self.given | {v.symbol: view.load(n, row.id, view.first) for n, v in variables if v.per_row}

        def values_at(column: Column, *wanted: notation.Expression) -> list[Expression]:
            own = {v.symbol: view.load(n, row.id, column) for n, v in variables if not v.per_row}
            own[self.rule.gradient] = builder.let(cast(gradient(column), view.element), "gradient")
            return [*map(evaluator(self.frame, given | own).value, wanted)]

        for reduction in self.reductions:
            given[reduction] = self.fold(reduction, lambda column: values_at(column, reduction.body)[0])  # noqa: B023
        whole_row = evaluator(self.frame, given)
        for number, variable in variables:
            if variable.per_row:
                given[self.rule.values[number]] = whole_row.value(self.rule.values[number])
                view.store(number, row.id, view.first, given[self.rule.values[number]])
        numbers = [number for number, variable in variables if not variable.per_row]

        def store(column: Column) -> None:
            for number, value in zip(numbers, values_at(column, *(self.rule.values[number] for number in numbers))):
                view.store(number, row.id, column, value)

        view.columns.each(store)
        if self.ticks:
            view.set_stamp(row.id, self.tick)

    def fold(self, reduction: Reduce, term: Callable[[Column], Expression]) -> Expression:
        builder, columns = self.builder, self.view.columns
        type = evaluator(self.frame, {}).value(reduction.identity).type
        parts = builder.local(type, columns.lanes, "parts")
        with builder.lanes(columns.lanes) as lane:
            builder.store(parts, lane, Constant(type, reduction.identity.value))

        def add(at: Column) -> None:
            builder.store(parts, at.way, combine(builder, reduction, builder.let(parts[at.way]), term(at)))

        columns.each(add)
        return fold_parts(builder, parts, columns.lanes, lambda left, right: combine(builder, reduction, left, right))
