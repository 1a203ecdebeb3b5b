"""The merge loop, which goes through several sparse levels at once.

The next coordinate is the presence formula over the levels' next coordinates, with max for *and* and
min for *or*. The body is emitted once, so the code grows linearly with the operands.
"""

from collections.abc import Callable, Sequence

from sparsa.loop.expressions import TRUE, Expression, Symbol, as_index, equal, maximum, minimum, select
from sparsa.lower.cursors import Cursors
from sparsa.lower.point import Cursor, Point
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

    def walker_of(access: Access) -> Track | None:
        return next((track for track in cursors.space.chain(access) if track in heads), None)

    def next_of(access: Access) -> Expression:
        track = walker_of(access)
        return heads[track] if track else select(cursors.is_present(access, point), least, _END)

    def may_lag(track: Track) -> bool:
        return not holds(
            formula, lambda a: walker_of(a) is track if walker_of(a) else cursors.is_present(a, point) == TRUE
        )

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


def _gallop(cursors: Cursors, track: Track, slot: Symbol, stop: Expression, wanted: Expression, point: Point) -> None:
    """Skips to a coordinate in doubling steps, so that a short list meets a long one in logarithmic time."""
    builder = cursors.builder
    step = builder.variable(1, "step")
    with builder.repeat(slot + step < stop):
        builder.leave(cursors.coordinate(track, slot + step, point) >= wanted)
        builder.assign(slot, slot + step)
        builder.assign(step, step * 2)
    builder.assign(slot, cursors.search(track, (slot + 1, minimum(slot + step, stop)), wanted, point))
