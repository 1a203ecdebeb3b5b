"""Emits a stage's nested loops: over coordinates, over one level's positions, or as a merge."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from sparsa import heuristics
from sparsa.compiler.formats.levels import Masked
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expression,
    Sum,
    Symbol,
    all_of,
    as_index,
    maximum,
)
from sparsa.compiler.loop.types import INDEX
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.coiteration import merge, positions_within
from sparsa.compiler.lower.iterate.counted_loops import Iteration, Shape, count
from sparsa.compiler.lower.iterate.cursors import Constraint, Cursors
from sparsa.compiler.lower.iterate.point import Body, Cursor, Interval, Point
from sparsa.compiler.lower.iterate.position_tables import intersect
from sparsa.compiler.lower.iterate.ranges import Range, Ranges
from sparsa.compiler.lower.iterate.repeat_runs import each_run
from sparsa.compiler.lower.prefetch import prefetch
from sparsa.compiler.notation.expressions import Access, accesses
from sparsa.compiler.notation.presence import Presence
from sparsa.compiler.schedule.flat import listing_levels
from sparsa.compiler.schedule.legality import carried_axes, gathered, is_driven_by, level_iterators, paired_level
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.nest import WHOLLY, Stage
from sparsa.compiler.schedule.plan import vector_lanes
from sparsa.compiler.schedule.provenance import Axis, Positions
from sparsa.compiler.schedule.space import LevelIterator, part_format

# Runs a loop's body at a point, having set up whatever the schedule attaches to that loop.
Enter = Callable[[LoweredLoop, Point, Body], None]
# Emits a counted loop in some other way than `LoopEmitter.iterate` alone would.
Count = Callable[[Range, Point, Iteration], None]
# Runs the first iterations of a counted loop by itself, and gives those that are left, if any.
Start = Callable[[Range, Point], Range | None]


class LoopEmitter:
    """Visits the points where `formula` holds, following the levels of the `iterated` accesses.

    An emitter with no `enter` is a side trip, such as writing a tile out: it has no temporaries or prefetches.
    The `at_least_once` loops run even when their range is empty. Those `in_runs` step over repeats together.
    """

    def __init__(
        self,
        frame: Frame,
        stage: Stage,
        iterated: Sequence[Access],
        formula: Presence,
        enter: Enter | None = None,
        at_least_once: Sequence[LoweredLoop] = (),
        in_runs: Sequence[LoweredLoop] = (),
    ) -> None:
        self.frame, self.builder, self.stage, self.formula = frame, frame.builder, stage, formula
        self.cursors, self.ranges = Cursors(frame, stage.space, iterated), Ranges(frame, stage)
        self.enter, self.at_least_once, self.in_runs = enter, at_least_once, in_runs
        self.counted_by: dict[LoweredLoop, Count] = {}
        self.started_by: dict[LoweredLoop, Start] = {}

    def run(self, loops: Sequence[LoweredLoop], point: Point, body: Body) -> None:
        def onward(inside: Point) -> None:
            self.run(loops[1:], inside, body)

        # An absent term evaluates to zero, so a sum takes the holes of a block with no branch, which would mispredict.
        holes = [iterator for iterator in self._holed if iterator in point.cursors]
        filled = {i: point.cursors[i]._replace(present=point.cursors[i.parent].present) for i in holes}
        condition = self.cursors.holds(self.formula, point.with_cursors(filled))
        with self.builder.when(condition):
            point = point if condition == TRUE else self._assuming(condition, point)
            if not loops:
                body(point)
            elif (enter := self.enter) is None:
                self._emit_loop(loops[0], point, onward)
            else:
                self._emit_loop(loops[0], point, lambda inside: enter(loops[0], inside, onward))

    def _assuming(self, condition: Expression, point: Point) -> Point:
        reached = [i for i in self.cursors.iterators if i in point.cursors and i not in self._holed]
        required = [iterator for iterator in reached if is_driven_by(self.stage.space, self.formula, [iterator])]
        point = point.with_cursors({iterator: point.cursors[iterator]._replace(present=TRUE) for iterator in required})
        is_exact = point.cursors.keys().isdisjoint(self._holed)
        return point.knowing(condition, *[self.cursors.holds(self.formula, point)] * is_exact)

    @functools.cached_property
    def _holed(self) -> list[LevelIterator]:
        """The masked last levels of a plain sum into an array."""
        stage = self.stage
        is_plain_sum = stage.reduction is not None and stage.reduction.is_sum and not stage.target.operand.is_sparse
        if not is_plain_sum or any(access.is_scatter for access in (stage.target, *accesses(stage.term))):
            return []
        iterators, parents = self.cursors.iterators, {iterator.parent for iterator in self.cursors.iterators}
        return [iterator for iterator in iterators if isinstance(iterator.level, Masked) and iterator not in parents]

    def shape(self, loop: LoweredLoop) -> Shape:
        if not loop.vectorized:
            return Shape(1, loop.unroll, exits=1 < loop.unroll <= heuristics.MOST_LOOP_EXITS and self._may_exit(loop))
        if loop.origin.intrinsic:
            return Shape(loop.origin.intrinsic.lanes, WHOLLY)
        lanes = vector_lanes(self.stage, self.frame.target)
        if not (loop.axis and gathered(self.stage, loop.axis)):
            return Shape(lanes, loop.unroll)
        if self.frame.gathers:
            return Shape(min(lanes, heuristics.GATHER_LANES), loop.unroll, ends_masked=True)
        return Shape(lanes, loop.unroll, scalar_tail=True)

    def _may_exit(self, lowered: LoweredLoop) -> bool:
        """Whether it iterates over a sparse level, whose rows differ in length.

        Lanes and GPU threads would exit apart.
        """
        stage = self.stage
        outer = itertools.takewhile(lambda loop: loop.name != lowered.origin.name, stage.loops)
        is_sparse_loop = lowered.axis is not None and bool(
            level_iterators(stage.space, self.cursors.iterators, lowered.axis)
        )
        return is_sparse_loop and not stage.is_bound and not any(loop.vectorized for loop in outer)

    def count(self, loop: LoweredLoop, values: Range, point: Point, iteration: Iteration) -> None:
        self.counted_by.get(loop, functools.partial(self.iterate, loop))(values, point, iteration)

    def sharers(self, loop: LoweredLoop) -> Expression:
        """How many threads of a device take turns at a loop."""
        return ONE

    def iterate(self, loop: LoweredLoop, values: Range, point: Point, iteration: Iteration) -> None:
        """Every counted loop comes through here, so that a device can map its iterations onto threads."""
        if lengths := loop.vectorized and point.lengths.get(loop.origin.variable):
            values = replace(values, filled=lengths[0], window=lengths[1])
        if rest := self.started_by[loop](values, point) if loop in self.started_by else values:
            count(self.builder, rest, self.shape(loop), point, iteration)

    def with_spans(self, loop: LoweredLoop, point: Point) -> Point:
        """Reads the extents of the position loops that a lowered loop was made from."""
        for relation in self.stage.provenance.positions(loop.origin.variable):
            if relation not in point.spans:
                first, *deeper = (self.stage.space.chain(relation.access)[depth] for depth in relation.depths)
                spans = [self.cursors.position_range(first, point)]
                for iterator in deeper:
                    start, stop = (iterator.level.first_position(self.cursors.view(iterator), end) for end in spans[-1])
                    spans.append((self.builder.let(start, "start"), self.builder.let(stop, "stop")))
                point = replace(point, spans={**point.spans, relation: tuple(spans)})
        return point

    def counted_range(self, loop: LoweredLoop, point: Point) -> Range | None:
        """What a loop counts through, if that is a plain range: coordinates, or the positions of one level."""
        if loop.positions:
            if len(loop.positions.depths) > 1:
                return None
            return self.ranges.of(loop.positions.position, point).shifted(point.spans[loop.positions][0][0])
        if loop.axis is None:
            return self.ranges.of(loop.variable, point)
        if level_iterators(self.stage.space, self.cursors.iterators, loop.axis):
            return None
        lows, highs, unknown = [], [], Symbol(INDEX, "unknown")
        for constraint in self.cursors.solve(loop.axis, unknown, point)[1]:
            if (weight := _weight(constraint, unknown)) in (1, -1):
                rest = constraint.value - weight * unknown
                bounds = (-rest, constraint.extent - rest) if weight == 1 else (rest - constraint.extent + 1, rest + 1)
                lows += [bounds[0]] * (constraint.may_be_negative or weight == -1)
                highs.append(bounds[1])
        return self.ranges.of(loop.axis, point).within(lows, highs)

    def by_fullness(self, tile: Sequence[LoweredLoop], point: Point, body: Body) -> None:
        """A full tile and a partial one get separate code, so that the first needs no masks or tests."""
        conditions: list[Expression] = []
        for number, loop in enumerate(tile):
            earlier = tile[:number]
            is_ready = not any(loop.axes & other.axes for other in earlier) and not (earlier and loop.positions)
            if is_ready and loop.axis and (loop.vectorized or loop.unroll == WHOLLY):
                point = self.with_spans(loop, point)
                if (values := self.counted_range(loop, point)) and values.window is not None:
                    conditions += values.fills_window()
        tested = frozenset(map(point.simplified, conditions)) - {TRUE}
        has_failed = any(failure <= tested for failure in point.failures)  # in a test around this one
        self.builder.branch(
            FALSE if has_failed else all_of(map(point.simplified, conditions)),
            lambda: body(point.knowing(*conditions)),
            lambda: self._by_length(tile, replace(point, ragged=True, failures=(*point.failures, tested)), body),
        )

    def _by_length(self, tile: Sequence[LoweredLoop], point: Point, body: Body) -> None:
        """A wide tile of an axis that may be far narrower gets code for one vector, for two, for four and so on."""
        loop = tile[0] if len(tile) == 1 and self.enter else None
        is_open = loop and loop.vectorized and loop.axis and loop.axis.extent is None and not loop.origin.intrinsic
        values = self.counted_range(loop, point) if loop and is_open else None
        if not (loop and values and values.window and values.low == values.origin):
            body(point)
            return
        lanes, window, length = self.shape(loop).lanes, values.window, values.high - values.origin

        # Each diagonal covers only a part of the tile, so no vector is sure to be full.
        has_diagonals = any(axis.coordinate.base.other is not None for axis in self.stage.space.axes)

        def branch(least: int, most: int) -> None:
            def run() -> None:
                body(replace(point, lengths={loop.origin.variable: (0 if has_diagonals else least, min(most, window))}))

            if most >= window:
                run()
            else:
                self.builder.branch(length <= most, run, lambda: branch(most, 2 * most))

        branch(0, lanes if 4 * lanes <= window <= 16 * lanes else window)

    def at(self, axis: Axis, value: Expression, point: Point) -> Point:
        """The point with one more axis bound, to a value that is taken to be in range."""
        indices = self.cursors.solve(axis, value, point)[0]
        return self.cursors.settle(self.cursors.with_indices(indices, self.ranges.with_value(axis, value, point)))

    def at_entry(self, loop: LoweredLoop, position: Expression, point: Point, prefetches: bool = False) -> Point:
        """The point at a position of the one level that a loop iterates over, which must be a last one, unpadded."""
        assert loop.axis
        cursors, (iterator,) = self.cursors, level_iterators(self.stage.space, self.cursors.iterators, loop.axis)
        if prefetches:
            prefetch(self.frame, cursors, self.ranges, loop, position, cursors.view(iterator).size, iterator, point)
        coordinate = self.builder.let(cursors.coordinate(iterator, position, point), loop.axis.name)
        return self.at(loop.axis, coordinate, point.with_cursors({iterator: Cursor(position)}))

    def _emit_loop(self, loop: LoweredLoop, point: Point, body: Body) -> None:
        point, axis = self.with_spans(loop, point), loop.axis
        if loop.is_flat:
            self.count(loop, self.ranges.of(loop.variable, point), point, lambda v, p: body(self._at_value(v, p)))
        elif axis is None:
            values = self.ranges.of(loop.variable, point)
            if loop in self.at_least_once:
                window = None if values.window is None else max(values.window, 1)
                values = replace(values, highs=(maximum(values.high, values.low + 1),), window=window)
            self.count(loop, values, point, lambda v, p: body(self.ranges.with_value(loop.variable, v, p)))
        elif loop.positions:
            self._iterate_positions(loop, axis, loop.positions, point, body)
        elif (values_or_none := self.counted_range(loop, point)) is not None:
            self._iterate_coordinates(loop, axis, values_or_none, point, body)
        else:
            self._iterate_levels(loop, axis, point, body)

    def _at_value(self, place: Expression, point: Point) -> Point:
        """The point of a flat loop.

        Its place goes in the last index, with the others zero, which addresses packed arrays. Beside a pattern, arrays
        are addressed by the coordinates that it lists.
        """
        *outer, last = (axis.coordinate.base.dimension for axis in self.stage.space.axes)
        indices = {**dict.fromkeys(outer, ZERO), last: place}
        for iterator in listing_levels(self.stage.own_iterators):
            indices[iterator.coordinate.base.dimension] = as_index(self.cursors.view(iterator).coordinates[place])
        point = replace(point, indices=indices)
        return point.with_cursors(dict.fromkeys(self.cursors.iterators, Cursor(place)))

    def _iterate_coordinates(self, loop: LoweredLoop, axis: Axis, values: Range, point: Point, body: Body) -> None:
        def iteration(value: Expression, inside: Point) -> None:
            if self.enter:
                prefetch(
                    self.frame, self.cursors, self.ranges, loop, value, self.ranges.extent(axis, point), None, inside
                )
            self._bind(axis, value, inside, body, tightened=True)

        if values.whole and len(self.stage.space.axes) == 1 and axis in carried_axes(self.stage):
            # With the first step apart, the last element is read without a test, and LLVM keeps it in a register.
            with self.builder.when(values.high > 0):
                iteration(ZERO, point)
            self.count(loop, values.within([as_index(1)]), point, lambda v, p: iteration(v, p.knowing(v > 0)))
        else:
            self.count(loop, values, point, iteration)

    def _iterate_levels(self, loop: LoweredLoop, axis: Axis, point: Point, body: Body) -> None:
        cursors, values = self.cursors, self.ranges.of(axis, point)
        iterators = level_iterators(self.stage.space, cursors.iterators, axis)
        if len(iterators) > 1 or not is_driven_by(self.stage.space, self.formula, iterators):
            self._merge(axis, iterators, values, point, body)
            return
        if values.whole and iterators[0] in point.members:
            members, first = point.members[iterators[0]]
            for number, member in enumerate(members):
                body(self.at(axis, as_index(member), point.with_cursors({iterators[0]: Cursor(first + number)})))
            return
        if not iterators[0].level.is_sorted:
            self._iterate_groups(loop, axis, iterators[0], values, point, body)
            return
        start, stop = positions_within(cursors, iterators[0], values, point)
        self._iterate_level(loop, axis, iterators[0], Range((start,), (stop,)), point, body)

    def _merge(self, axis: Axis, iterators: Sequence[LevelIterator], values: Range, point: Point, body: Body) -> None:
        def iteration(value: Expression, inside: Point) -> None:
            self._bind(axis, value, inside, body)

        def merge_all() -> None:
            merge(self.cursors, iterators, self.formula, values, point, iteration)

        is_intersection = all(is_driven_by(self.stage.space, self.formula, [iterator]) for iterator in iterators)
        if (
            point.table
            and {point.table.tabled, point.table.iterated} == {*iterators}
            and is_intersection
            and values.whole
        ):
            intersect(self.cursors, point, iteration, merge_all)
        else:
            merge_all()

    def _iterate_groups(
        self, lowered: LoweredLoop, axis: Axis, iterator: LevelIterator, values: Range, point: Point, body: Body
    ) -> None:
        """If the level below is unrolled, each group gets a loop that knows its members. Nothing can be searched."""
        builder, cursors = self.builder, self.cursors
        child = next(other for other in cursors.iterators if other.parent is iterator)
        parent, below = point.cursors[iterator.parent], self.stage.space.axis_at.get(child.coordinate)
        is_unrolled = any(loop.variable is below and loop.unroll == WHOLLY for loop in self.stage.loops)

        def within_range(inside: Point) -> None:
            with builder.when((inside.values[axis] >= values.low) & (inside.values[axis] < values.high)):
                body(inside)

        if not (is_unrolled and values.whole and parent.present == TRUE):
            start, stop = cursors.position_range(iterator, point)
            self._iterate_level(
                lowered, axis, iterator, Range((start,), (stop,)), point, body if values.whole else within_range
            )
            return
        groups = iterator.level.groups(cursors.view(iterator), parent.position, child.coordinate.modulus or 0)
        start = builder.let(groups[0].start, "start")
        first = builder.let(child.level.first_position(cursors.view(child), start), "first")
        for members, _, end in groups:
            stop = builder.let(end, "stop")

            def knowing_members(inside: Point) -> None:
                position = first + (inside.cursors[iterator].position - start) * len(members)  # noqa: B023
                body(replace(inside, members={**inside.members, child: (members, position)}))  # noqa: B023

            self._iterate_level(lowered, axis, iterator, Range((start,), (stop,)), point, knowing_members)
            start, first = stop, builder.let(first + (stop - start) * len(members), "first")

    def _iterate_level(
        self, loop: LoweredLoop, axis: Axis, iterator: LevelIterator, positions: Range, point: Point, body: Body
    ) -> None:
        cursors, relation = self.cursors, loop.positions

        def iteration(position: Expression, inside: Point, repeats: Expression = ZERO) -> None:
            if self.enter and iterator.level.is_contiguous:
                prefetch(
                    self.frame, cursors, self.ranges, loop, position, cursors.view(iterator).size, iterator, inside
                )
            if relation and iterator.depth == relation.depths[-1]:
                inside = self.ranges.with_value(relation.position, position - inside.spans[relation][-1][0], inside)
            coordinate = self.builder.let(cursors.coordinate(iterator, position, inside), axis.name)
            present = iterator.level.holds_entry(cursors.view(iterator), position, TRUE)
            inside = inside.with_cursors(
                {iterator: Cursor(cursors.position(iterator, position, inside), present, repeats)}
            )
            is_last = iterator.depth == len(part_format(iterator.operand, self.stage.space.part).levels) - 1
            if iterator.is_sparse and (is_last or paired_level(self.stage, axis)):
                body(self.at(axis, coordinate, inside))  # a stored entry lies within the shape
            else:
                self._bind(axis, coordinate, inside, body)

        if loop in self.in_runs:
            each_run(
                self.frame,
                cursors.view(iterator).coordinates,
                positions,
                lambda position, more: iteration(position, point, more),
            )
        else:
            self.count(loop, positions, point, iteration)

    def _iterate_positions(self, loop: LoweredLoop, axis: Axis, relation: Positions, point: Point, body: Body) -> None:
        """A run of positions across rows is a search for its first and last rows, and then a row loop."""
        iterators = [self.stage.space.chain(relation.access)[depth] for depth in relation.depths]
        level = [iterator.coordinate for iterator in iterators].index(axis.coordinate)
        if (positions := self.counted_range(loop, point)) is not None:
            self._iterate_level(loop, axis, iterators[0], positions, point, body)
            return
        if level == 0:
            point = replace(point, windows={**point.windows, relation: self._windows(relation, iterators, point)})
        start, stop = self.cursors.position_range(iterators[level], point)
        low, high = point.windows[relation][level]
        self._iterate_level(loop, axis, iterators[level], Range((start, low), (stop, high)), point, body)

    def _windows(self, relation: Positions, iterators: Sequence[LevelIterator], point: Point) -> tuple[Interval, ...]:
        builder, spans, values = self.builder, point.spans[relation], self.ranges.of(relation.position, point)
        if values.whole:
            return spans
        windows = [(builder.let(spans[-1][0] + values.low, "low"), builder.let(spans[-1][0] + values.high, "high"))]
        for iterator, span in zip(iterators[:0:-1], spans[-2::-1]):
            view, level, (low, high) = self.cursors.view(iterator), iterator.level, windows[0]
            first = builder.first_where(*span, lambda parent: level.first_position(view, parent + 1) > low)  # noqa: B023
            last = builder.first_where(first, span[1], lambda parent: level.first_position(view, parent) >= high)  # noqa: B023
            windows.insert(0, (first, last))
        return tuple(windows)

    def _bind(self, axis: Axis, value: Expression, point: Point, body: Body, tightened: bool = False) -> None:
        """With `tightened`, the loop's range already meets each constraint that moves in step with the axis."""
        constraints = self.cursors.solve(axis, value, point)[1]
        if tightened:
            unknown = Symbol(INDEX, "unknown")
            general = self.cursors.solve(axis, unknown, point)[1]
            constraints = [c for c, other in zip(constraints, general) if _weight(other, unknown) not in (1, -1)]
        inside = all_of(((c.value >= ZERO) if c.may_be_negative else TRUE) & (c.value < c.extent) for c in constraints)
        with self.builder.when(inside):
            body(self.at(axis, value, point))


def _weight(constraint: Constraint, unknown: Symbol) -> int:
    value = constraint.value
    return 1 if value is unknown else dict(value.terms).get(unknown, 0) if isinstance(value, Sum) else 0
