"""A parameter and what its optimizer keeps for it, as generated code sees them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparsa.backends.cpu.runtime.threads import count_tasks
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.folds import fold_lanes
from sparsa.compiler.loop.loop_expressions import (
    TRUE,
    ZERO,
    Constant,
    Expression,
    Load,
    as_index,
    cast,
    equal,
    known,
    minimum,
    product,
    reinterpret,
    select,
)
from sparsa.compiler.loop.types import FLOAT64, Type, arithmetic_type, type_of
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.lower.partitioning import TASKS_PER_THREAD, even_share
from sparsa.compiler.lower.training.group_by import Buckets, InTask, Lookahead, Row, Visit, each_distinct_row
from sparsa.compiler.lower.training.row_lookups import MOST_LINES_PER_ROW, RowLookup, Walk
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.idle_steps import IdleStep
from sparsa.compiler.notation.update_rules import Rule

# The words of a clock: the steps taken; those of them that let rows rest, which are called ticks; the tick that
# every drawn row has reached; the ticks that the history has taken in; a lock; how many ticks a replay covers; and
# the tick from which a row that is yet to be drawn has rested.
STEPS, TICKS, SETTLED, TABULATED, LOCK, WINDOW, UNDRAWN = range(CLOCK_WORDS := 7)
# The words of a draw. The standard deviation and the scale, which multiplies what is drawn, are float64.
SEED, STD, SCALE, DRAW_LOCK = range(DRAW_WORDS := 4)
_LINES_IN_FLIGHT = 96


class Layout(NamedTuple):
    """What decides the code for a table. With `draws`, a row whose first element has no bit set is yet to be drawn."""

    draws: bool = False
    rule: Rule | None = None
    rest: IdleStep | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The arrays that follow the weights."""
        kept = ("state", "clock", "options") if self.rule else ()
        return ("draw",) * self.draws + kept + (("log", "near", "far", "coefficients", "powers") if self.rest else ())

    def state_columns(self, width: Any) -> list[Any]:
        """Where each piece starts in a row of the state, then the row's stamp, and then the row's length.

        A row's pieces lie together, so that a narrow one is one cache line. Each is stored XORed with its
        initial value, so that memory that was never touched reads as that.
        """
        starts = [0]
        for variable in self.rule.variables[1:] if self.rule else ():
            starts.append(starts[-1] + (1 if variable.per_row else width))
        return [*starts, starts[-1] + bool(self.rest)]


@dataclass(frozen=True, eq=False)
class Table:
    """`has_idled` says whether any row ever has. If not, a parameter that is read whole needs no code to catch up."""

    weight: Operand
    layout: Layout
    arrays: tuple[Operand, ...]
    has_idled: Callable[[], bool] = lambda: True

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.weight, *self.arrays

    def may_lag(self, whole: bool = False) -> bool:
        """Whether its rows have to be brought up to date before some of them are read, or the `whole`."""
        return self.layout.draws or (self.layout.rest is not None and (not whole or self.has_idled()))

    def array(self, name: str) -> Operand:
        return self.arrays[self.layout.names.index(name)]


class Column(NamedTuple):
    """An element of a row: its indices, its number in C order, and which lane's accumulator it may use."""

    indices: tuple[Expression, ...]
    flat: Expression
    way: Expression


class Columns:
    """Loops over the elements of one row of an array."""

    def __init__(self, frame: Frame, operand: Operand, element: Type) -> None:
        self.frame, self.builder, self.element = frame, frame.builder, element
        self.extents = frame.shape(operand)[1:]
        self.width = product(self.extents)
        self.lanes = 1 if known(self.width) == 1 else frame.target.lanes(element.size)

    def each(self, body: Callable[[Column], object], lanes: int | None = None) -> None:
        def descend(indices: tuple[Expression, ...], flat: Expression, way: Expression) -> None:
            if len(indices) == len(self.extents):
                body(Column(indices, flat, way))
                return
            extent = self.extents[len(indices)]
            shape = Shape((lanes or self.lanes) if len(indices) + 1 == len(self.extents) else 1)
            values = Range((ZERO,), (extent,), window=known(extent) or None if shape.lanes > 1 else None)
            count(
                self.builder,
                values,
                shape,
                Point(),
                lambda at, point: descend((*indices, at), flat * extent + at, ZERO if point.way is None else point.way),
            )

        descend((), ZERO, ZERO)

    def scratch(self, stack: ExitStack, name: str) -> Expression:
        return stack.enter_context(self.frame.scratch(self.element, [self.width], name))


def fold_parts(
    builder: Builder, parts: Expression, lanes: int, combine: Callable[[Expression, Expression], Expression]
) -> Expression:
    total = builder.let(Load(parts.type.element.vector(lanes), parts, ZERO, Constant(TRUE.type.vector(lanes), True)))
    return fold_lanes(builder, [total], lambda left, right: combine(builder.let(left), builder.let(right)))


def _bits(type: Type) -> Type:
    return Type("int", type.bits)


class TableView:
    """Loads and stores a row's variables, which are numbered as in the rule."""

    def __init__(self, frame: Frame, table: Table) -> None:
        self.frame, self.builder, self.table, self.layout = frame, frame.builder, table, table.layout
        self.element = arithmetic_type(type_of(table.weight.dtype))
        self.columns = Columns(frame, table.weight, self.element)
        *self._starts, self._pitch = map(as_index, self.layout.state_columns(self.columns.width))
        self.first = Column((ZERO,) * len(self.columns.extents), ZERO, ZERO)

    def data(self, name: str) -> Expression:
        return self.frame.buffers[self.table.array(name)].data

    def set_clock(self, word: int, value: Expression) -> None:
        self.builder.store(self.data("clock"), word, value)

    def scalars(self) -> list[Expression]:
        """The values of the rule's scalars for the coming step."""
        assert self.layout.rule is not None
        options = (self.data("options")[number] for number in range(len(self.layout.rule.options)))
        numbers = cast(self.data("clock")[STEPS] + 1, FLOAT64), cast(self.columns.width, FLOAT64), *options
        return [self.builder.let(number) for number in numbers]

    def _place(self, number: int, id: Expression, column: Column) -> tuple[Expression, Expression]:
        if not number:
            buffer = self.frame.buffers[self.table.weight]
            return buffer.data, sum((at * stride for at, stride in zip((id, *column.indices), buffer.strides)), ZERO)
        assert self.layout.rule is not None
        within = ZERO if self.layout.rule.variables[number].per_row else column.flat
        return self.data("state"), id * self._pitch + self._starts[number - 1] + within

    def _toggled(self, number: int, value: Expression) -> Expression:
        rule = self.layout.rule
        if not number or rule is None or not (initial := rule.variables[number].initial):
            return value
        mask = np.array(initial, rule.dtype).view(f"i{rule.dtype.itemsize}").item()
        return reinterpret(reinterpret(value, _bits(value.type)) ^ mask, value.type)

    def load(self, number: int, id: Expression, column: Column) -> Expression:
        data, place = self._place(number, id, column)
        return self.builder.let(self._toggled(number, cast(data[place], self.element)))

    def store(self, number: int, id: Expression, column: Column, value: Expression) -> None:
        data, place = self._place(number, id, column)
        value = self.builder.let(cast(self._toggled(number, value), data.type.element))
        if not number and self.layout.draws:  # a drawn zero is stored as -0.0
            bits = self.builder.let(reinterpret(value, _bits(value.type)))
            value = reinterpret(select(equal(bits, 0), -(1 << bits.type.bits - 1), bits), value.type)
        self.builder.store(data, place, value)

    def is_undrawn(self, id: Expression) -> Expression:
        data, place = self._place(0, id, self.first)
        return self.builder.let(equal(reinterpret(data[place], _bits(data.type.element)), 0), "is_undrawn")

    def stamp(self, id: Expression) -> Expression:
        """The tick that a row has reached, unless the whole table has been settled since."""
        return as_index(reinterpret(self.data("state")[id * self._pitch + self._starts[-1]], _bits(self.element)))

    def set_stamp(self, id: Expression, tick: Expression) -> None:
        stamp = reinterpret(cast(tick, _bits(self.element)), self.element)
        self.builder.store(self.data("state"), id * self._pitch + self._starts[-1], stamp)

    def lookahead(self) -> Lookahead:
        buffer, line = self.frame.buffers[self.table.weight], self.frame.target.line_bytes
        arrays = [(buffer.data, buffer.strides[0], self.columns.width, False)]
        if known(self._pitch) != 0:
            arrays.append((self.data("state"), self._pitch, self._pitch, True))
        wanted = []
        for data, pitch, length, is_aligned in arrays:
            size = data.type.element.size
            reach = min(known(length) or 2 * line // size, MOST_LINES_PER_ROW * line // size)
            straddles = reach > 1 and not (is_aligned and math.gcd(reach * size, line) in (line, reach * size))
            elements = dict.fromkeys([*range(0, reach, line // size), *[reach - 1] * straddles])
            wanted += [(data, pitch, element) for element in elements]

        def fetch(id: Expression) -> None:
            for data, pitch, element in wanted:
                self.builder.prefetch(data, id * pitch + element)

        return Lookahead(fetch, max(4, _LINES_IN_FLIGHT // len(wanted)))


Rows = Buckets | RowLookup | None  # those that buckets hold, those of a one-dimensional lookup in turn, or all


def each_row(
    view: TableView,
    rows: Rows,
    cycles: Expression,
    in_task: InTask,
    lanes: int = 1,
    fetch_entry: Visit | None = None,
) -> None:
    """`in_task` sets a task up, and gives the body for each of its rows. All rows may go `lanes` at a time."""
    frame, builder, ahead = view.frame, view.builder, view.lookahead()
    if isinstance(rows, Buckets):
        each_distinct_row(frame, rows, cycles, ahead._replace(entry=fetch_entry), in_task)
        return
    walk = Walk(frame, rows) if rows else None
    total = builder.let(walk.slots if walk else frame.size(view.table.weight.shape[0]), "rows")
    tasks = builder.let(count_tasks(total * cycles, total, TASKS_PER_THREAD), "tasks")
    with builder.parallel(tasks) as task, ExitStack() as stack:
        body = in_task(stack)

        def at(place: Expression, _: Point) -> None:
            if walk:
                ahead.fetch(walk.id_at(ZERO, minimum(place + ahead.distance, total - 1)))
            body(Row(walk.id_at(ZERO, place) if walk else place, place, lambda visit: visit(0, ZERO, place)))

        start, stop = (builder.let(even_share(total, number, tasks), "cut") for number in (task, task + 1))
        count(builder, Range((start,), (stop,)), Shape(1 if walk else lanes), Point(), at)


def operands_of(rows: Rows) -> Sequence[Operand]:
    if isinstance(rows, Buckets):
        return [*rows.operands, *(operand for lookup in rows.lookups for operand in lookup.operands)]
    return rows.operands if rows else ()
