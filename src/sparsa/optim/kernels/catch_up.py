"""Brings rows up to date: initializes those that are new, and takes the others through the steps in which they were
idle.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from sparsa import heuristics
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    TRUE,
    ZERO,
    Expression,
    as_index,
    cast,
    known,
    load_padded,
    maximum,
    minimum,
    not_equal,
    reinterpret,
    select,
)
from sparsa.compiler.loop.types import FLOAT64, INT64, arithmetic_type, type_of
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.notation import expressions as notation
from sparsa.compiler.notation.expressions import INDEX_DTYPE, accesses, symbol
from sparsa.compiler.notation.internal_functions import random_normal
from sparsa.optim.kernels.history import BLOCK, History
from sparsa.optim.kernels.table_rows import Column, Row, TableView, evaluator, fold_parts
from sparsa.optim.table_layout import INIT_STEP, SCALE, SEED, SETTLED, SPARSE_STEPS, STD, WINDOW
from sparsa.optim.table_nodes import ReadRows

_COUNTERS = [symbol(name, INDEX_DTYPE) for name in ("seed", "row", "column")]

Values = dict[int, Expression]  # by the variables' numbers
Deliver = Callable[[Column, Values, Values], None]  # takes the values before and after, of all or some variables
Advance = Callable[[Expression, Expression, Expression, Deliver], None]  # takes a row's id, and what `start` gives
Replayed = Callable[[Column], Expression]  # what the replayed steps add to an element of the weight


class Catcher:
    """The history must be tabulated up to now."""

    def __init__(self, view: TableView) -> None:
        self.view, self.frame, self.builder, self.idle_step = view, view.frame, view.builder, view.layout.idle_step
        self.variables = view.layout.rule.variables if view.layout.rule else ()
        self.now = self.settled = self.window = self.init_step = ZERO
        self.cycles = view.columns.width + heuristics.CATCH_UP_CYCLES
        builder = self.builder
        if view.layout.is_lazy:
            self.seed = builder.let(view.data("lazy_init")[SEED], "seed")
            self.spread, self.scale = (
                builder.let(cast(reinterpret(view.data("lazy_init")[word], FLOAT64), view.element))
                for word in (STD, SCALE)
            )
        if self.idle_step is None:
            return
        self.history = History(view)
        clock = view.data("clock")
        self.now, self.settled, self.window, self.init_step = (
            builder.let(as_index(clock[word])) for word in (SPARSE_STEPS, SETTLED, WINDOW, INIT_STEP)
        )
        self.cycles += view.columns.width * self.window // 2
        self.block = builder.let(self.now // BLOCK, "block")
        self.recent = self.history.matrix("near", self.block * BLOCK)
        scalars = evaluator(self.frame, dict(zip(self.idle_step.rule.scalars, view.scalars())))
        parts = self.idle_step.rule.scalar_parts(self.idle_step.remainder) if self.idle_step.remainder else []
        self.constants = {part: scalars.value(part) for part in parts if part not in self.idle_step.coefficients}

    def start(self, id: Expression) -> tuple[Expression, Expression]:
        """The step that a row has reached, and whether it is yet to be initialized."""
        is_new = self.view.is_uninitialized(id) if self.view.layout.is_lazy else FALSE
        start = (
            select(is_new, self.init_step, maximum(self.view.last_update(id), self.settled)) if self.idle_step else ZERO
        )
        return self.builder.let(start, "start"), is_new

    def bring_up(self, id: Expression, advance: Advance, is_full_pass: bool, initializes: bool) -> None:
        """Catches one row up in place."""
        builder, view, (start, is_new) = self.builder, self.view, self.start(id)

        def store(column: Column, before: Values, after: Values) -> None:
            for number, value in after.items():
                is_changed = not_equal(value, before[number]) | (FALSE if number else is_new)
                with builder.when(is_changed if is_full_pass else TRUE):
                    view.store(number, id, column, value)

        is_behind = start < self.now
        with builder.when(is_behind | is_new if initializes else is_behind & ~is_new):
            advance(id, start, is_new, store)
            if self.idle_step and not is_full_pass:
                view.set_last_update(id, self.now)

    def for_task(self, stack: ExitStack) -> Advance:
        columns = self.view.columns
        is_narrow = (known(columns.width) or columns.lanes * 2) * 2 <= self.frame.target.lanes(columns.element.size)
        is_replayed = self.idle_step is not None and self.idle_step.is_replayed
        sums = columns.scratch(stack, "replayed") if is_replayed else None

        def advance(id: Expression, start: Expression, is_new: Expression, deliver: Deliver) -> None:
            if sums is not None:
                (self._replay_along_time if is_narrow else self._replay_along_row)(id, start, sums)
            self._advance(id, start, is_new, None if sums is None else lambda column: sums[column.flat], deliver)

        return advance

    def _initial_value(self, id: Expression, column: Column) -> Expression:
        counters = self.seed, *(self.builder.let(cast(number, INT64)) for number in (id, column.flat))
        normal = evaluator(self.frame, dict(zip(_COUNTERS, counters))).value(random_normal(*_COUNTERS))
        stored = type_of(self.view.table.weight.dtype)
        return cast(cast(cast(normal, self.view.element) * self.spread, stored), self.view.element) * self.scale

    def _advance(
        self, id: Expression, start: Expression, is_new: Expression, replayed: Replayed | None, deliver: Deliver
    ) -> None:
        view, builder, idle_step = self.view, self.builder, self.idle_step
        matrix: Mapping[tuple[int, int], Expression] = {}
        if idle_step is not None:
            beyond = self.history.beyond(builder.let(start >> BLOCK.bit_length() - 1), self.block, self.recent)
            wide = self.history.product(beyond, self.history.matrix("near", start))
            matrix = {entry: builder.let(cast(value, view.element)) for entry, value in wide.items()}
        whole = {n: view.load(n, id, view.first) for n, variable in enumerate(self.variables) if variable.per_row}
        has_idled = builder.let(start < self.now, "has_idled")

        def moved(values: Values, numbers: Sequence[int]) -> Values:
            found = {}
            for number in (number for number in numbers if (number, number) in matrix):
                terms = [factor * values[column] for (row, column), factor in matrix.items() if row == number]
                found[number] = builder.let(select(has_idled, sum(terms[1:], terms[0]), values[number]))
            return found

        def at(column: Column, initializes: bool) -> None:
            numbers = [number for number in range(max(1, len(self.variables))) if number not in whole]
            before = {number: view.load(number, id, column) for number in numbers}
            values = whole | before | ({0: builder.let(self._initial_value(id, column))} if initializes else {})
            after = ({0: values[0]} if initializes else {}) | moved(values, numbers)
            if replayed is not None:
                after[0] = builder.let(after[0] + replayed(column))
            elif idle_step and idle_step.remainder:
                last = self._remainder(values, maximum(self.now - 1, 0), ZERO)
                after[0] = builder.let(select(has_idled, last, values[0]))
            deliver(column, before, after)

        builder.branch(
            is_new, lambda: view.columns.each(lambda c: at(c, True)), lambda: view.columns.each(lambda c: at(c, False))
        )
        deliver(view.first, whole, moved(whole, list(whole)))

    def _remainder(self, values: Values, step: Expression, age: Expression) -> Expression:
        """What a step adds to the weight, of a row that had these values `age` steps before."""
        assert self.idle_step is not None and self.idle_step.remainder is not None
        builder, given = self.builder, dict[notation.Expression, Expression](self.constants)
        given |= {self.variables[number].symbol: value for number, value in values.items()}
        for row, number in enumerate(self.idle_step.fading):
            given[self.variables[number].symbol] = builder.let(values[number] * self.history.load("powers", row, age))
        for row, part in enumerate(self.idle_step.coefficients):
            given[part] = builder.let(
                cast(self.history.load("coefficients", row, step), arithmetic_type(type_of(part.dtype)))
            )
        return builder.let(cast(evaluator(self.frame, given).value(self.idle_step.remainder), self.view.element))

    def _sources(self, id: Expression, column: Column) -> Values:
        assert self.idle_step is not None and self.idle_step.remainder is not None
        read = accesses(self.idle_step.remainder)
        return {
            n: self.view.load(n, id, column) for n, variable in enumerate(self.variables) if variable.symbol in read
        }

    @contextmanager
    def _pieces(self, start: Expression) -> Iterator[tuple[Range, Expression]]:
        """The steps to replay, cut where `near` starts again, and the weight's factor from there to now."""
        builder = self.builder
        stop = builder.let(minimum(self.now, start + self.window), "stop")
        low = builder.variable(start, "low")
        with builder.repeat(low < stop):
            first = builder.let(low, "first")
            block = builder.let(first + 1 >> BLOCK.bit_length() - 1, "block")
            high = builder.let(minimum(stop, block * BLOCK + BLOCK - 1), "high")
            factor = cast(self.history.beyond(block, self.block, self.recent)[0, 0], self.view.element)
            yield Range((first,), (high,)), builder.let(factor, "factor")
            builder.assign(low, high)

    def _carried(self, step: Expression, factor: Expression) -> Expression:
        """How much of what a step adds to the weight is left now."""
        return cast(self.history.load("near", 0, step + 1), self.view.element) * factor

    def _replay_along_time(self, id: Expression, start: Expression, sums: Expression) -> None:
        """The steps of a replay are independent, so a narrow row fills its vectors with them."""
        builder, element = self.builder, self.view.element
        lanes = self.frame.target.lanes(element.size)

        def replay(column: Column) -> None:
            assert self.idle_step is not None and self.idle_step.driver is not None
            values, parts = self._sources(id, column), builder.local(element, lanes, "parts")
            with builder.lanes(lanes) as lane:
                builder.store(parts, lane, 0)
            with builder.when(not_equal(values[self.idle_step.driver], 0)), self._pieces(start) as (steps, factor):

                def add(step: Expression, point: Point) -> None:
                    assert point.way is not None
                    term = self._remainder(values, step, step - start) * self._carried(step, factor)
                    builder.store(parts, point.way, load_padded(parts, point.way) + term, padded=True)

                count(builder, steps, Shape(lanes), Point(), add)
            builder.store(sums, column.flat, fold_parts(builder, parts, lanes, lambda left, right: left + right))

        self.view.columns.each(replay, lanes=1)

    def _replay_along_row(self, id: Expression, start: Expression, sums: Expression) -> None:
        assert self.idle_step is not None and self.idle_step.driver is not None
        builder, columns, driver = self.builder, self.view.columns, self.idle_step.driver
        columns.each(lambda column: builder.store(sums, column.flat, 0))
        moves = builder.variable(FALSE, "moves")
        columns.each(lambda at: builder.assign(moves, moves | not_equal(self.view.load(driver, id, at), 0)), lanes=1)
        with builder.when(moves), self._pieces(start) as (steps, factor):
            with builder.loop(steps.low, steps.high, name="step") as step:
                carried = builder.let(self._carried(step, factor), "carried")

                def add(column: Column) -> None:
                    values = self._sources(id, column)
                    term = select(not_equal(values[driver], 0), self._remainder(values, step, step - start), 0)
                    builder.store(sums, column.flat, sums[column.flat] + term * carried)

                columns.each(add)


def store_results(view: TableView, node: ReadRows, row: Row, is_first: Expression = TRUE) -> Deliver:
    """Of the threads that share a row, only the one that `is_first` writes what the row has one of."""
    builder, rule, results = view.builder, view.layout.rule, dict(zip(node.numbers, node.outputs))

    def store(column: Column, before: Values, after: Values) -> None:
        for number, value in (before | after).items():
            if number in results:
                buffer = view.frame.buffers[results[number]]
                with builder.when(is_first | (not rule or not rule.variables[number].per_row)):
                    builder.store(
                        buffer.data, row.place * buffer.strides[0] + column.flat, cast(value, buffer.data.type.element)
                    )

    return store
