"""Follows storage levels as axes become known: indices, bounds, positions and presence."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sparsa.compiler.formats.coordinates import join_digits, solve_indices
from sparsa.compiler.formats.levels import LevelView
from sparsa.compiler.loop.loop_expressions import FALSE, TRUE, Expression, equal, known
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.point import Cursor, Interval, Point
from sparsa.compiler.notation.expressions import Access
from sparsa.compiler.notation.presence import Presence, fold
from sparsa.compiler.schedule.provenance import Axis
from sparsa.compiler.schedule.space import LevelIterator, Space, part_format


class Constraint(NamedTuple):
    """`value` must lie in `range(extent)`: the last block or a diagonal may reach outside the shape."""

    value: Expression
    extent: Expression
    may_be_negative: bool


class Cursors:
    def __init__(self, frame: Frame, space: Space, iterated: Sequence[Access]) -> None:
        self.frame, self.builder, self.space = frame, frame.builder, space
        self.iterators = space.iterators(iterated)
        self.shape = [frame.size(index.extent) for index in space.indices]

    def view(self, iterator: LevelIterator) -> LevelView:
        return self.frame.level(iterator, self.space.part)

    def _index_at(self, number: int, place: Expression) -> Expression:
        """Undoes a `permuted` coordinate. Only one structure in a stage has any."""
        iterator = next(
            t
            for t in self.space.known_iterators
            if t.coordinate.base.permuted and t.coordinate.base.dimension == number
        )
        dimension = part_format(iterator.operand, self.space.part).coordinates[iterator.depth].base.dimension
        return self.frame.part(iterator.operand, self.space.part).orders[dimension][0][place]

    def solve(self, axis: Axis, value: Expression, point: Point) -> tuple[dict[int, Expression], list[Constraint]]:
        """The indices that binding this axis determines, and what must hold for them to be within the shape."""
        values = {**point.values, axis: value}
        complete = [
            a for a in self.space.axes if all(digit in values for digit in self.space.digits(a.coordinate.base))
        ]
        bases = join_digits({a.coordinate: values[a] for a in complete})
        solved = solve_indices(bases, self.shape, self._index_at)
        indices = {number: index for number, index in solved.items() if number not in point.indices}
        base, constraints = axis.coordinate.base, []
        if base in bases and len(digits := self.space.digits(base)) > 1:
            extent, block = base.extent(self.shape), max(digit.coordinate.divisor for digit in digits)
            if (constant := known(extent)) is None or constant % block:
                constraints.append(Constraint(bases[base], extent, False))
        plain = {base.dimension for base in bases if base.other is None}
        constraints += (Constraint(index, self.shape[n], True) for n, index in indices.items() if n not in plain)
        return indices, constraints

    def position_range(self, iterator: LevelIterator, point: Point) -> Interval:
        """A level's positions under its parent; none if the parent is absent."""
        builder, view, parent = self.builder, self.view(iterator), point.cursors[iterator.parent]
        last = parent.position + parent.repeats
        bounds = iterator.level.first_position(view, parent.position), iterator.level.end_position(view, last)
        if parent.present == TRUE:
            start = builder.let(bounds[0], "start")
            return start, start + 1 if known(bounds[1] - bounds[0]) == 1 else builder.let(bounds[1], "stop")
        variables = builder.variable(0, "start"), builder.variable(0, "stop")
        with builder.when(parent.present):
            for variable, bound in zip(variables, bounds):
                builder.assign(variable, bound)
        return builder.let(variables[0], "start"), builder.let(variables[1], "stop")

    def coordinate(self, iterator: LevelIterator, position: Expression, point: Point) -> Expression:
        return iterator.level.coordinate(self.view(iterator), point.cursors[iterator.parent].position, position)

    def position(self, iterator: LevelIterator, position: Expression, point: Point) -> Expression:
        return iterator.level.position(point.cursors[iterator.parent].position, position)

    def search(self, iterator: LevelIterator, positions: Interval, wanted: Expression, point: Point) -> Expression:
        """The first of these positions whose coordinate is at least the wanted one."""
        return self.builder.first_where(
            *positions, lambda position: self.coordinate(iterator, position, point) >= wanted
        )

    def settle(self, point: Point) -> Point:
        """Locates every level whose parent and coordinate are known, and that no loop has iterated."""
        for iterator in self.iterators:
            if iterator not in point.cursors and iterator.parent in point.cursors:
                if (coordinate := self._known_coordinate(iterator, point)) is not None:
                    point = point.with_cursors({iterator: self._locate(iterator, coordinate, point)})
        return point

    def _known_coordinate(self, iterator: LevelIterator, point: Point) -> Expression | None:
        if (axis := self.space.axis_at.get(iterator.coordinate)) is not None:
            return point.values.get(axis)
        base = iterator.coordinate.base
        if not all(number in point.indices for number in base.dimensions):
            return None
        assert not base.permuted
        digit: Expression = iterator.coordinate.digit(base.value(point.indices, self.shape, lambda _, index: index))
        return digit

    def _locate(self, iterator: LevelIterator, coordinate: Expression, point: Point) -> Cursor:
        parent = point.cursors[iterator.parent]
        if not iterator.is_sparse:
            position = iterator.level.first_position(self.view(iterator), parent.position) + coordinate
            return Cursor(position, iterator.level.holds_entry(self.view(iterator), position, parent.present))
        positions = self.position_range(iterator, point)
        position, found = self.search(iterator, positions, coordinate, point), self.builder.variable(FALSE, "found")
        with self.builder.when(position < positions[1]):
            self.builder.assign(found, equal(self.coordinate(iterator, position, point), coordinate))
        return Cursor(self.position(iterator, position, point), self.builder.let(found, "present"))

    def is_present(self, access: Access, point: Point) -> Expression:
        """Whether an access can still be present, going by the levels reached so far."""
        reached = [point.cursors[iterator] for iterator in self.space.chain(access) if iterator in point.cursors]
        return reached[-1].present if reached else TRUE

    def holds(self, formula: Presence, point: Point) -> Expression:
        condition: Expression = fold(formula, lambda a: self.is_present(a, point), operator.and_, operator.or_, TRUE)
        return point.simplified(condition)

    def with_indices(self, indices: dict[int, Expression], point: Point) -> Point:
        """A permuted index is a load, so it is bound to a name. The others stay as sums, whose terms can cancel."""
        permuted = {axis.coordinate.base.dimension for axis in self.space.axes if axis.coordinate.base.permuted}
        named = {
            n: self.builder.let(index, self.space.indices[n].name) if n in permuted else index
            for n, index in indices.items()
        }
        return replace(point, indices={**point.indices, **named})
