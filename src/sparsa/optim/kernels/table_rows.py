"""A table's rows and their elements, as generated code sees them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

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
    product,
    reinterpret,
    select,
)
from sparsa.compiler.loop.types import FLOAT64, Type, arithmetic_type, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.notation.expressions import Index, Operand
from sparsa.compiler.schedule.space import Space
from sparsa.optim.table_layout import STEPS, Table

Given = Mapping[Any, Expression]  # the values of some subexpressions


def evaluator(frame: Frame, given: Given, indices: Mapping[Index, Expression] | None = None) -> Evaluator:
    """For expressions that read no sparse operand, outside any scheduled stage."""
    indices = indices or {}
    point = Point(indices=dict(enumerate(indices.values())))
    return Evaluator(frame, Cursors(frame, Space(tuple(indices), ()), ()), point, given)


class Row(NamedTuple):
    """`place` tells it from a loop's other rows. `entries(visit)` visits the place of each entry that looks it up."""

    id: Expression
    place: Expression
    entries: Callable[[Callable[[Expression], None]], None] = lambda visit: None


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
        *self._starts, self.pitch = map(as_index, self.layout.state_columns(self.columns.width))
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
        return self.data("state"), id * self.pitch + self._starts[number - 1] + within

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
        if not number and self.layout.is_lazy:  # an initialized zero is stored as -0.0
            bits = self.builder.let(reinterpret(value, _bits(value.type)))
            value = reinterpret(select(equal(bits, 0), -(1 << bits.type.bits - 1), bits), value.type)
        self.builder.store(data, place, value)

    def is_uninitialized(self, id: Expression) -> Expression:
        data, place = self._place(0, id, self.first)
        return self.builder.let(equal(reinterpret(data[place], _bits(data.type.element)), 0), "is_uninitialized")

    def last_update(self, id: Expression) -> Expression:
        """The step that a row has reached, unless the whole table has been settled since."""
        return as_index(reinterpret(self.data("state")[id * self.pitch + self._starts[-1]], _bits(self.element)))

    def set_last_update(self, id: Expression, step: Expression) -> None:
        last_update = reinterpret(cast(step, _bits(self.element)), self.element)
        self.builder.store(self.data("state"), id * self.pitch + self._starts[-1], last_update)
