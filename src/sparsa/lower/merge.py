"""The merge loop, which goes through several sparse levels at once.

The next coordinate is the presence formula over the levels' next coordinates, with max for *and* and
min for *or*. The body is emitted once, so the code grows linearly with the operands. Only an innermost
union of two levels has a body for each case, which halves the instructions that it runs.
"""

from collections.abc import Callable, Sequence

from sparsa.loop.expressions import FALSE, TRUE, Expression, Symbol, as_index, equal, maximum, minimum, select
from sparsa.lower.cursors import Cursors
from sparsa.lower.point import Cursor, Interval, Point
from sparsa.lower.ranges import Range
from sparsa.notation.expressions import Access
from sparsa.notation.presence import Presence, fold, holds
from sparsa.schedule.space import Track

_END = as_index(2**63 - 1)  # the coordinate of a level that has run out


def merge(
    cursors: Cursors,
    tracks: Sequence[Track],
    formula: Presence,
    values: Range,
    point: Point,
    iteration: Callable[[Expression, Point], object],
) -> None:
    builder = cursors.builder

    def walker_of(access: Access) -> Track | None:
        return next((track for track in cursors.space.chain(access) if track in tracks), None)

    def may_lag(track: Track) -> bool:
        return not holds(
            formula, lambda a: walker_of(a) is track if walker_of(a) else cursors.is_present(a, point) == TRUE
        )

    is_innermost = sum(axis not in point.values for axis in cursors.space.axes) == 1
    is_union = not any(map(may_lag, tracks)) and not holds(formula, lambda access: walker_of(access) is None)
    if is_innermost and is_union and len(tracks) == 2:
        _unite_pair(cursors, tracks, values, point, iteration)
        return

    low, high = builder.let(values.low, "low"), builder.let(values.high, "high")
    slots, stops = {}, {}
    for track in tracks:
        start, stops[track] = cursors.slots(track, point)
        first = start if values.whole else cursors.search(track, (start, stops[track]), low, point)
        slots[track] = builder.variable(first, "slot")
    least = builder.variable(low, "least")  # the next coordinate of whatever is not walked here
    heads = {track: builder.variable(_END, "head") for track in tracks}

    def read_head(track: Track) -> None:
        builder.assign(heads[track], _END)
        with builder.when(slots[track] < stops[track]):
            builder.assign(heads[track], cursors.coordinate(track, slots[track], point))

    def next_of(access: Access) -> Expression:
        track = walker_of(access)
        return heads[track] if track else select(cursors.is_present(access, point), least, _END)

    for track in tracks:
        read_head(track)
    with builder.repeat():
        coordinate = builder.let(fold(formula, next_of, maximum, minimum, least + 0), "coordinate")
        builder.leave(coordinate >= high)
        for track in filter(may_lag, tracks):
            with builder.when(heads[track] < coordinate):
                _gallop(cursors, track, slots[track], stops[track], coordinate, point)
                read_head(track)
        found = {}
        for track in tracks:
            slot, present = builder.let(slots[track], "slot"), builder.let(equal(heads[track], coordinate), "present")
            found[track] = Cursor(cursors.position(track, slot, point), present)
            # A branch, not arithmetic: real patterns are regular enough to predict, which hides the loads.
            with builder.when(present):
                builder.assign(slots[track], slot + 1)
                read_head(track)
        builder.assign(least, coordinate + 1)
        inside = point.with_cursors(found)
        # Where no level can lag, the one that gave the coordinate is present, and that is enough.
        iteration(coordinate, inside if any(map(may_lag, tracks)) else inside.knowing(cursors.holds(formula, inside)))


def slots_within(cursors: Cursors, track: Track, values: Range, point: Point) -> Interval:
    """The slots of a level whose coordinates are among these values."""
    start, stop = cursors.slots(track, point)
    if values.whole:
        return start, stop
    builder = cursors.builder
    low, high = builder.let(values.low, "low"), builder.let(values.high, "high")
    # A range that reaches either end of the level needs no search there.
    start = cursors.search(track, (start, select(low > 0, stop, start)), low, point)
    return start, cursors.search(track, (select(high < cursors.view(track).extent, start, stop), stop), high, point)


def _unite_pair(
    cursors: Cursors,
    tracks: Sequence[Track],
    values: Range,
    point: Point,
    iteration: Callable[[Expression, Point], object],
) -> None:
    """Merges while both levels last, and then walks what is left of either."""
    builder, (left, right) = cursors.builder, tracks
    spans = {track: slots_within(cursors, track, values, point) for track in tracks}
    slots = {track: builder.variable(spans[track][0], "slot") for track in tracks}
    lasts = {track: slots[track] < spans[track][1] for track in tracks}

    def head(track: Track) -> Expression:
        return builder.let(cursors.coordinate(track, slots[track], point), "head")

    def take(coordinate: Expression, *present: Track) -> None:
        positions = {track: cursors.position(track, builder.let(slots[track], "slot"), point) for track in tracks}
        found = {track: Cursor(positions[track], TRUE if track in present else FALSE) for track in tracks}
        iteration(coordinate, point.with_cursors(found))
        for track in present:
            builder.assign(slots[track], slots[track] + 1)

    with builder.repeat(lasts[left] & lasts[right]):
        first, second = head(left), head(right)
        builder.branch(
            equal(first, second),
            lambda: take(first, left, right),
            lambda: builder.branch(first < second, lambda: take(first, left), lambda: take(second, right)),
        )
    for track in tracks:
        with builder.repeat(lasts[track]):
            take(head(track), track)


def _gallop(cursors: Cursors, track: Track, slot: Symbol, stop: Expression, wanted: Expression, point: Point) -> None:
    """Skips to a coordinate in doubling steps, so that a short list meets a long one in logarithmic time."""
    builder = cursors.builder
    step = builder.variable(1, "step")
    with builder.repeat(slot + step < stop):
        builder.leave(cursors.coordinate(track, slot + step, point) >= wanted)
        builder.assign(slot, slot + step)
        builder.assign(step, step * 2)
    builder.assign(slot, cursors.search(track, (slot + 1, minimum(slot + step, stop)), wanted, point))
