"""A stable merge sort of places by their keys, on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sparsa.backends.cuda.launch_frame import ELEMENT_THREADS, DeviceFrame, Passes
from sparsa.compiler.loop import device
from sparsa.compiler.loop.loop_expressions import (
    Expression,
    Symbol,
    as_index,
    ceiling_divide,
    equal,
    minimum,
    offset,
)
from sparsa.compiler.loop.types import INDEX

_RUN = ELEMENT_THREADS  # sorted by one block

Key = Callable[[Expression], Expression]


@contextmanager
def merge_sort(frame: DeviceFrame, count: Expression, key_at: Key) -> Iterator[tuple[Expression, Expression]]:
    """Lends the keys in order, and the place that each came from. Equal keys keep their order."""
    # Each pass reads one half of these, and writes the other.
    keys, places = frame.allocate(INDEX, [2, count], "keys"), frame.allocate(INDEX, [2, count], "places")
    _sort_runs(frame, key_at, count, keys, places)
    passes = Symbol(INDEX, "passes")
    run, current = as_index(_RUN) << passes, (passes & 1) * count
    merge = frame.recorded(lambda: _merge(frame, count, run, current, keys, places))
    frame.steps.append(Passes(passes, run < count, merge))
    yield offset(keys, current), offset(places, current)
    frame.release(keys)
    frame.release(places)


def _sort_runs(frame: DeviceFrame, key_at: Key, count: Expression, keys: Expression, places: Expression) -> None:
    """A key's place in its run is the number of those that come before it."""
    builder = frame.builder
    with frame.launch("rank", ceiling_divide(count, _RUN), _RUN):
        run, own = builder.local(INDEX, _RUN, "run", shared=True), builder.let(device.THREAD, "thread")
        with builder.loop(device.BLOCK * _RUN, count, device.BLOCKS * _RUN, "first") as first:
            builder.evaluate(device.barrier())
            with builder.when(first + own < count):
                builder.store(run, own, key_at(builder.let(first + own, "place")))
            builder.evaluate(device.barrier())
            with builder.when(first + own < count):
                key, rank = builder.let(run[own], "key"), builder.variable(0, "rank")
                with builder.loop(0, minimum(count - first, _RUN), name="other") as other:
                    rival = builder.let(run[other], "rival")
                    builder.assign(rank, rank + as_index((rival < key) | equal(rival, key) & (other < own)))
                builder.store(keys, first + rank, key)
                builder.store(places, first + rank, first + own)


def _merge(
    frame: DeviceFrame, count: Expression, run: Expression, source: Expression, keys: Expression, places: Expression
) -> None:
    """Each key searches the other run of its pair. Those of the first run go before their equals in the second."""
    builder = frame.builder
    with frame.each("merge", count) as place:
        start = builder.let(place & -run, "start")
        other, key = builder.let(start ^ run, "other"), builder.let(keys[source + place], "key")
        least = builder.let(key + as_index(other < start), "least")
        low, high = (builder.let(minimum(end, count)) for end in (other, other + run))
        before = builder.first_where(low, high, lambda rival: keys[source + rival] >= least) - low
        moved = builder.let(count - source + minimum(start, other) + place - start + before, "moved")
        builder.store(keys, moved, key)
        builder.store(places, moved, places[source + place])
