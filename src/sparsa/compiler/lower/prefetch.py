"""Prefetches dense operands. Each rule of the plan is a branch, so one kernel serves every size and pattern."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

from sparsa import heuristics
from sparsa.compiler.formats.levels import LevelView
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    ZERO,
    Expression,
    all_of,
    as_index,
    ceiling_divide,
    maximum,
    minimum,
    offset,
    product,
    select,
    unary,
)
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Ranges
from sparsa.compiler.notation.expressions import Access, Index, accesses, free_indices
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.provenance import Cut, Variable
from sparsa.compiler.schedule.space import LevelIterator


def check_prefetch_rules(frame: Frame, plan: Plan) -> None:
    builder = frame.builder
    for rule in plan.memory.prefetches:
        operand = rule.prefetch.access.operand
        later = operand.order[1:] if rule.prefetch.access.is_scatter else operand.order[-1:]
        row = product(frame.size(operand.shape[dimension]) for dimension in later) * operand.dtype.itemsize
        least = select(row > frame.target.line_bytes, as_index(rule.least_bytes), rule.least_for_short_rows)
        size = frame.value_count(operand) * operand.dtype.itemsize
        is_worth = builder.variable(size * frame.turns > least, "prefetches")
        if rule.level and rule.is_sampled:
            with builder.when(is_worth):
                builder.assign(is_worth, _jumps_far(frame, frame.level(rule.level, plan.stage.space.part), row))
        frame.prefetching[rule.prefetch] = builder.let(is_worth | heuristics.ALWAYS_PREFETCH, "prefetches")
        distance = as_index(rule.prefetch.distance)
        distance = select(frame.footprint > rule.far[0], rule.far[1], distance) if rule.far else distance
        frame.distances[rule.prefetch] = builder.let(distance, "distance")


def _jumps_far(frame: Frame, view: LevelView, row: Expression) -> Expression:
    """Samples the pattern. In a banded one, the rows are in the cache already and prefetches only cost."""
    builder = frame.builder
    far, is_far = builder.variable(0, "far"), builder.variable(FALSE, "is_far")
    with builder.when(view.size > heuristics.BAND_SAMPLE_GAP):
        with builder.loop(0, heuristics.BAND_SAMPLES) as sample:
            place = builder.let((view.size - heuristics.BAND_SAMPLE_GAP) // heuristics.BAND_SAMPLES * sample, "place")
            jump = as_index(view.coordinates[place + heuristics.BAND_SAMPLE_GAP]) - as_index(view.coordinates[place])
            builder.assign(far, far + as_index(unary("absolute", jump) * row > frame.target.cache_bytes // 2))
        builder.assign(is_far, far >= heuristics.FAR_JUMPS_OF_NO_BAND)
    return is_far


def by_prefetching(frame: Frame, plan: Plan, emit: Callable[[Expression], None], other: Expression = FALSE) -> None:
    """Emits the loops, and their plain copy if the plan has one.

    `emit` is given the `other` condition that the body tests, which is false in that copy too.
    """
    if not plan.memory.has_plain_copy:
        emit(other)
        return
    decided = {rule.prefetch: frame.prefetching[rule.prefetch] for rule in plan.memory.prefetches}

    def without() -> None:
        frame.prefetching.update(dict.fromkeys(decided, FALSE))
        emit(FALSE)
        frame.prefetching.update(decided)

    frame.builder.branch(functools.reduce(operator.or_, decided.values(), other), lambda: emit(other), without)


def prefetch(
    frame: Frame,
    cursors: Cursors,
    ranges: Ranges,
    loop: LoweredLoop,
    now: Expression,
    end: Expression,
    iterator: LevelIterator | None,
    point: Point,
) -> None:
    """`now` is the loop's position on the level iterator, or else its coordinate. The look-ahead stays before `end`."""
    if not (loop.is_last and loop.axis) or loop.vectorized:
        return
    builder = frame.builder
    for wanted in loop.origin.prefetches:
        access = wanted.access
        with builder.when(frame.prefetching[wanted]):
            ahead, start = minimum(now + frame.distances[wanted], end - 1), point
            if not iterator and (row := _row_of_ids(cursors, access, loop, point)) is not None:
                ahead, start = _in_later_row(builder, now, wanted.distance, end, row, point)
            value = builder.let(cursors.coordinate(iterator, ahead, point) if iterator else ahead, "ahead")
            future, elements = _start_of_tile(cursors, ranges, access, start, loop, value)
            if future is None:
                continue
            # A prefetch cannot fault, but the look-up of an id can.
            looked_up = free_indices(*(s for s in access.subscripts if not isinstance(s, Index)))
            guesses = [(future.indices[cursors.space.indices.index(i)], frame.size(i.extent)) for i in looked_up]
            with builder.when(all_of((guess >= 0) & (guess < extent) for guess, extent in guesses)):
                first = builder.let(offset(*Evaluator(frame, cursors, future).place(access)), "line")
                per_line = max(1, frame.target.line_bytes // access.dtype.itemsize)
                reach = min(elements, heuristics.MOST_PREFETCHED_LINES * per_line)
                # NumPy does not align arrays to lines, so the last element may lie on one more.
                for element in dict.fromkeys([*range(0, reach, per_line), reach - 1]):
                    builder.prefetch(first, element)


def _row_of_ids(cursors: Cursors, access: Access, loop: LoweredLoop, point: Point) -> int | None:
    """If the loop runs along a row of ids: the number of the index that counts those rows."""
    space = cursors.space
    for ids in (ids for ids in accesses(*access.subscripts) if len(ids.subscripts) > 1 and not ids.is_scatter):
        row, place = ids.indices[-2:]
        if space.axes_of(place) == {loop.axis} and row is not place and space.indices.index(row) in point.indices:
            return space.indices.index(row)
    return None


def _in_later_row(
    builder: Builder, now: Expression, distance: int, length: Expression, row: int, point: Point
) -> tuple[Expression, Point]:
    """Rows of ids are often about as short as the look-ahead, which then goes to the same place in a later row."""
    is_short = builder.let(length <= heuristics.LOOK_AHEADS_IN_A_SHORT_ROW * distance, "is_short")
    rows = select(is_short, ceiling_divide(as_index(distance), maximum(length, 1)), 0)
    later = builder.let(point.indices[row] + rows, "later")
    return now + select(is_short, ZERO, distance), replace(point, indices={**point.indices, row: later})


def _start_of_tile(
    cursors: Cursors, ranges: Ranges, access: Access, point: Point, loop: LoweredLoop, value: Expression
) -> tuple[Point | None, int]:
    """The point where the inner loops will start to read the access, and how many elements they will read."""
    space, provenance, elements = cursors.space, ranges.provenance, 1
    needed = space.axes_of(access)
    for axis in (axis for axis in needed if axis.coordinate.base.permuted and axis not in point.values):
        is_padded = any(t.level.has_padding for t in cursors.iterators if t.coordinate == axis.coordinate)
        if axis is not loop.axis or len(space.digits(axis.coordinate.base)) > 1 or is_padded:
            return None, 0  # the look-up of a wrong guess could read outside the permutation
    for axis in space.axes:
        if axis is loop.axis or (axis in needed and axis not in point.values):
            start = value
            if axis is not loop.axis:
                start = ZERO
                inner: Variable = axis
                while isinstance(cut := provenance.user.get(inner), Cut) and cut.outer in point.values:
                    start, inner = start + point.values[cut.outer] * ranges.extent(cut.inner, point), cut.inner
                elements *= point.lengths.get(inner, (0, provenance.limit(inner)))[1] or heuristics.PREFETCHED_ELEMENTS
            indices = cursors.solve(axis, start, point)[0]
            point = replace(point, values={**point.values, axis: start}, indices={**point.indices, **indices})
    return point, elements
