"""Applies a rule to one row in place, for any backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sparsa.compiler.loop.loop_expressions import TRUE, Constant, Expression, as_index, cast
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.reduce import combine
from sparsa.compiler.notation import expressions as notation
from sparsa.compiler.notation.expressions import Reduce, subexpressions
from sparsa.optim.kernels.table_rows import Column, Row, TableView, evaluator, fold_parts
from sparsa.optim.table_layout import SPARSE_STEPS
from sparsa.optim.table_nodes import EntryTerm, Rows

Gradient = Callable[[Column], Expression]


def entry_term(frame: Frame, part: EntryTerm, row: Row, place: Expression) -> Gradient:
    def at(column: Column) -> Expression:
        indices = {part.place: place, part.row: row.id, **dict(zip(part.columns, column.indices))}
        return evaluator(frame, {}, indices).value(part.term)

    return at


def in_lookup(
    frame: Frame, parts: Sequence[EntryTerm], place: Expression, visit: Callable[[EntryTerm, Expression], None]
) -> None:
    """Visits the part that a place belongs to, with its place within that."""
    length = frame.size(parts[0].place.extent)
    frame.builder.branch(
        place < length if parts[1:] else TRUE,
        lambda: visit(parts[0], place),
        lambda: in_lookup(frame, parts[1:], frame.builder.let(place - length, "place"), visit),
    )


class Stepper:
    def __init__(self, view: TableView, rows: Rows | None) -> None:
        assert view.layout.rule is not None
        self.view, self.frame, self.builder, self.rule = view, view.frame, view.builder, view.layout.rule
        self.sparse_steps = rows is not None and view.layout.idle_step is not None
        self.scalars = self.view.scalars()
        given = dict[notation.Expression, Expression](zip(self.rule.scalars, self.scalars))
        shared = evaluator(self.frame, given)
        self.given = given | {part: shared.value(part) for part in self.rule.scalar_parts(*self.rule.values)}
        found = (part for value in self.rule.values for part in reversed([*subexpressions(value)]))
        self.reductions = list(dict.fromkeys(part for part in found if isinstance(part, Reduce)))  # inner ones first
        self.next_step = self.builder.let(as_index(self.view.data("clock")[SPARSE_STEPS]) + 1, "step")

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
        if self.sparse_steps:
            view.set_last_update(row.id, self.next_step)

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
