"""Follows storage levels as axes become known: indices, bounds, positions and presence."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sparsa.formats.coordinates import join_digits, solve_indices
from sparsa.formats.levels import LevelView
from sparsa.loop.expressions import FALSE, TRUE, Expression, equal, known
from sparsa.lower.frame import Frame
from sparsa.lower.point import Cursor, Interval, Point
from sparsa.notation.expressions import Access
from sparsa.notation.presence import Presence, fold
from sparsa.schedule.provenance import Axis
from sparsa.schedule.space import Space, Track, part_format


class Constraint(NamedTuple):
    """`value` must lie in `range(extent)`: the last block or a diagonal may reach outside the shape."""

    value: Expression
    extent: Expression
    may_be_negative: bool


class Cursors:
    def __init__(self, frame: Frame, space: Space, walked: Sequence[Access]) -> None:
        self.frame, self.builder, self.space = frame, frame.builder, space
        self.tracks = space.tracks(walked)
        self.shape = [frame.size(index.extent) for index in space.indices]

    def view(self, track: Track) -> LevelView:
        return self.frame.part(track.operand, self.space.part).levels[track.depth]

    def _index_at(self, number: int, place: Expression) -> Expression:
        """Undoes a `permuted` coordinate. Only one structure in a stage has any."""
        track = next(
            t for t in self.space.known_tracks if t.coordinate.base.permuted and t.coordinate.base.dimension == number
        )
        dimension = part_format(track.operand, self.space.part).coordinates[track.depth].base.dimension
        return self.frame.part(track.operand, self.space.part).orders[dimension][0][place]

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

    def slots(self, track: Track, point: Point) -> Interval:
        """A level's slots under its parent; none if the parent is absent."""
        builder, view, parent = self.builder, self.view(track), point.cursors[track.parent]
        last = parent.position + parent.repeats
        bounds = track.level.first_slot(view, parent.position), track.level.end_slot(view, last)
        if parent.present == TRUE:
            start = builder.let(bounds[0], "start")
            return start, start + 1 if known(bounds[1] - bounds[0]) == 1 else builder.let(bounds[1], "stop")
        variables = builder.variable(0, "start"), builder.variable(0, "stop")
        with builder.when(parent.present):
            for variable, bound in zip(variables, bounds):
                builder.assign(variable, bound)
        return builder.let(variables[0], "start"), builder.let(variables[1], "stop")

    def coordinate(self, track: Track, slot: Expression, point: Point) -> Expression:
        return track.level.coordinate(self.view(track), point.cursors[track.parent].position, slot)

    def position(self, track: Track, slot: Expression, point: Point) -> Expression:
        return track.level.position(point.cursors[track.parent].position, slot)

    def search(self, track: Track, slots: Interval, wanted: Expression, point: Point) -> Expression:
        """The first of these slots whose coordinate is at least the wanted one."""
        return self.builder.first_where(*slots, lambda slot: self.coordinate(track, slot, point) >= wanted)

    def settle(self, point: Point) -> Point:
        """Locates every level whose parent and coordinate are known, and that no loop has walked."""
        for track in self.tracks:
            if track not in point.cursors and track.parent in point.cursors:
                if (coordinate := self._known_coordinate(track, point)) is not None:
                    point = point.with_cursors({track: self._locate(track, coordinate, point)})
        return point

    def _known_coordinate(self, track: Track, point: Point) -> Expression | None:
        if (axis := self.space.axis_at.get(track.coordinate)) is not None:
            return point.values.get(axis)
        base = track.coordinate.base
        if not all(number in point.indices for number in base.dimensions):
            return None
        assert not base.permuted
        digit: Expression = track.coordinate.digit(base.value(point.indices, self.shape, lambda _, index: index))
        return digit

    def _locate(self, track: Track, coordinate: Expression, point: Point) -> Cursor:
        parent = point.cursors[track.parent]
        if not track.is_sparse:
            return Cursor(track.level.first_slot(self.view(track), parent.position) + coordinate, parent.present)
        slots = self.slots(track, point)
        slot, found = self.search(track, slots, coordinate, point), self.builder.variable(FALSE, "found")
        with self.builder.when(slot < slots[1]):
            self.builder.assign(found, equal(self.coordinate(track, slot, point), coordinate))
        return Cursor(self.position(track, slot, point), self.builder.let(found, "present"))

    def is_present(self, access: Access, point: Point) -> Expression:
        """Whether an access can still be present, going by the levels reached so far."""
        reached = [point.cursors[track] for track in self.space.chain(access) if track in point.cursors]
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
