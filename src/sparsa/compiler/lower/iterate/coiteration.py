"""The merge loop, which goes through several sparse levels at once.

The next coordinate is the presence formula over the levels' next coordinates, with max for *and* and
min for *or*. The body is emitted once, so the code grows linearly with the operands. Only an innermost
union of two levels has a body for each case, which halves the instructions that it runs.
"""

from collections.abc import Callable, Sequence

from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    TRUE,
    Expression,
    Symbol,
    as_index,
    equal,
    maximum,
    minimum,
    select,
)
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.lower.iterate.point import Cursor, Interval, Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.notation.expressions import Access
from sparsa.compiler.notation.presence import Presence, fold, holds
from sparsa.compiler.schedule.space import LevelIterator

_END = as_index(2**63 - 1)  # the coordinate of a level that has run out


def merge(
    cursors: Cursors,
    iterators: Sequence[LevelIterator],
    formula: Presence,
    values: Range,
    point: Point,
    iteration: Callable[[Expression, Point], object],
) -> None:
    builder = cursors.builder

    def iterator_of(access: Access) -> LevelIterator | None:
        return next((iterator for iterator in cursors.space.chain(access) if iterator in iterators), None)

    def may_lag(iterator: LevelIterator) -> bool:
        return not holds(
            formula, lambda a: iterator_of(a) is iterator if iterator_of(a) else cursors.is_present(a, point) == TRUE
        )

    is_innermost = sum(axis not in point.values for axis in cursors.space.axes) == 1
    is_union = not any(map(may_lag, iterators)) and not holds(formula, lambda access: iterator_of(access) is None)
    if is_innermost and is_union and len(iterators) == 2:
        _unite_pair(cursors, iterators, values, point, iteration)
        return

    low, high = builder.let(values.low, "low"), builder.let(values.high, "high")
    positions, stops = {}, {}
    for iterator in iterators:
        start, stops[iterator] = cursors.position_range(iterator, point)
        first = start if values.whole else cursors.search(iterator, (start, stops[iterator]), low, point)
        positions[iterator] = builder.variable(first, "position")
    least = builder.variable(low, "least")  # the next coordinate of whatever is not iterated here
    heads = {iterator: builder.variable(_END, "head") for iterator in iterators}

    def read_head(iterator: LevelIterator) -> None:
        builder.assign(heads[iterator], _END)
        with builder.when(positions[iterator] < stops[iterator]):
            builder.assign(heads[iterator], cursors.coordinate(iterator, positions[iterator], point))

    def next_of(access: Access) -> Expression:
        iterator = iterator_of(access)
        return heads[iterator] if iterator else select(cursors.is_present(access, point), least, _END)

    for iterator in iterators:
        read_head(iterator)
    with builder.repeat():
        coordinate = builder.let(fold(formula, next_of, maximum, minimum, least + 0), "coordinate")
        builder.leave(coordinate >= high)
        for iterator in filter(may_lag, iterators):
            with builder.when(heads[iterator] < coordinate):
                _gallop(cursors, iterator, positions[iterator], stops[iterator], coordinate, point)
                read_head(iterator)
        found = {}
        for iterator in iterators:
            position, present = (
                builder.let(positions[iterator], "position"),
                builder.let(equal(heads[iterator], coordinate), "present"),
            )
            found[iterator] = Cursor(cursors.position(iterator, position, point), present)
            # A branch, not arithmetic: real patterns are regular enough to predict, which hides the loads.
            with builder.when(present):
                builder.assign(positions[iterator], position + 1)
                read_head(iterator)
        builder.assign(least, coordinate + 1)
        inside = point.with_cursors(found)
        # Where no level can lag, the one that gave the coordinate is present, and that is enough.
        iteration(
            coordinate, inside if any(map(may_lag, iterators)) else inside.knowing(cursors.holds(formula, inside))
        )


def positions_within(cursors: Cursors, iterator: LevelIterator, values: Range, point: Point) -> Interval:
    """The positions of a level whose coordinates are among these values."""
    start, stop = cursors.position_range(iterator, point)
    if values.whole:
        return start, stop
    builder = cursors.builder
    low, high = builder.let(values.low, "low"), builder.let(values.high, "high")
    # A range that reaches either end of the level needs no search there.
    start = cursors.search(iterator, (start, select(low > 0, stop, start)), low, point)
    return start, cursors.search(
        iterator, (select(high < cursors.view(iterator).extent, start, stop), stop), high, point
    )


def _unite_pair(
    cursors: Cursors,
    iterators: Sequence[LevelIterator],
    values: Range,
    point: Point,
    iteration: Callable[[Expression, Point], object],
) -> None:
    """Merges while both levels last, and then iterates over what is left of either."""
    builder, (left, right) = cursors.builder, iterators
    spans = {iterator: positions_within(cursors, iterator, values, point) for iterator in iterators}
    places = {iterator: builder.variable(spans[iterator][0], "position") for iterator in iterators}
    lasts = {iterator: places[iterator] < spans[iterator][1] for iterator in iterators}

    def head(iterator: LevelIterator) -> Expression:
        return builder.let(cursors.coordinate(iterator, places[iterator], point), "head")

    def take(coordinate: Expression, *present: LevelIterator) -> None:
        positions = {
            iterator: cursors.position(iterator, builder.let(places[iterator], "position"), point)
            for iterator in iterators
        }
        found = {
            iterator: Cursor(positions[iterator], TRUE if iterator in present else FALSE) for iterator in iterators
        }
        iteration(coordinate, point.with_cursors(found))
        for iterator in present:
            builder.assign(places[iterator], places[iterator] + 1)

    with builder.repeat(lasts[left] & lasts[right]):
        first, second = head(left), head(right)
        builder.branch(
            equal(first, second),
            lambda: take(first, left, right),
            lambda: builder.branch(first < second, lambda: take(first, left), lambda: take(second, right)),
        )
    for iterator in iterators:
        with builder.repeat(lasts[iterator]):
            coordinate = head(iterator)
            # This never holds. Without it LLVM calls `memcpy`, which is slow for the few entries that are usually left.
            builder.leave(coordinate < 0)
            take(coordinate, iterator)


def _gallop(
    cursors: Cursors, iterator: LevelIterator, position: Symbol, stop: Expression, wanted: Expression, point: Point
) -> None:
    """Skips to a coordinate in doubling steps, so that a short list meets a long one in logarithmic time."""
    builder = cursors.builder
    step = builder.variable(1, "step")
    with builder.repeat(position + step < stop):
        builder.leave(cursors.coordinate(iterator, position + step, point) >= wanted)
        builder.assign(position, position + step)
        builder.assign(step, step * 2)
    builder.assign(position, cursors.search(iterator, (position + 1, minimum(position + step, stop)), wanted, point))
