"""A stable merge sort of places by their keys, on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from sparsa.backends.cuda.launch_frame import ELEMENT_THREADS, DeviceFrame
from sparsa.compiler.loop import device
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Expression, as_index, ceiling_divide, equal, minimum, offset
from sparsa.compiler.loop.types import INDEX

_RUN = ELEMENT_THREADS  # sorted by one block

Key = Callable[[Expression], Expression]


@contextmanager
def merge_sort(frame: DeviceFrame, count: Expression, keys: Sequence[Key]) -> Iterator[list[Expression]]:
    """Lends each of the keys in order, the first most significant, and then the place that each came from."""
    builder = frame.builder
    # Each pass reads one half of these, and writes the other.
    columns = [frame.allocate(INDEX, [2, count], "column") for _ in range(len(keys) + 1)]
    _sort_runs(frame, keys, count, columns)
    run, current = builder.variable(_RUN, "run"), builder.variable(0, "current")
    with builder.repeat(run < count):
        _merge(frame, count, run, current, columns)
        builder.assign(run, 2 * run)
        builder.assign(current, count - current)
    yield [offset(column, current) for column in columns]
    for column in columns:
        frame.release(column)


def _precedes(
    builder: Builder, rival: Sequence[Expression], own: Sequence[Expression], on_a_tie: Expression
) -> Expression:
    for theirs, ours in reversed([*zip(map(builder.let, rival), own, strict=True)]):
        on_a_tie = (theirs < ours) | equal(theirs, ours) & on_a_tie
    return on_a_tie


def _sort_runs(frame: DeviceFrame, keys: Sequence[Key], count: Expression, columns: Sequence[Expression]) -> None:
    """A key's place in its run is the number of those that come before it."""
    builder = frame.builder
    with frame.launch("rank", ceiling_divide(count, _RUN), _RUN):
        runs, thread = [builder.local(INDEX, _RUN, "run", shared=True) for _ in keys], builder.let(device.THREAD)
        with builder.loop(device.BLOCK * _RUN, count, device.BLOCKS * _RUN, "first") as first:
            place = builder.let(first + thread, "place")
            builder.evaluate(device.barrier())
            with builder.when(place < count):
                for run, key_at in zip(runs, keys):
                    builder.store(run, thread, key_at(place))
            builder.evaluate(device.barrier())
            with builder.when(place < count):
                own, rank = [builder.let(run[thread], "key") for run in runs], builder.variable(0, "rank")
                with builder.loop(0, minimum(count - first, _RUN), name="other") as other:
                    is_before = _precedes(builder, [run[other] for run in runs], own, other < thread)
                    builder.assign(rank, rank + as_index(is_before))
                for column, value in zip(columns, (*own, place)):
                    builder.store(column, first + rank, value)


def _merge(
    frame: DeviceFrame, count: Expression, run: Expression, source: Expression, columns: Sequence[Expression]
) -> None:
    """Each key searches the other run of its pair. Those of the first run go before their equals in the second."""
    builder = frame.builder
    with frame.each("merge", count) as place:
        start = builder.let(place & -run, "start")
        other, own = builder.let(start ^ run, "other"), [builder.let(column[source + place]) for column in columns]
        low, high = (builder.let(minimum(end, count)) for end in (other, other + run))

        def follows(rival: Expression) -> Expression:
            return ~_precedes(builder, [column[source + rival] for column in columns[:-1]], own[:-1], other < start)

        before = builder.first_where(low, high, follows) - low
        moved = builder.let(count - source + minimum(start, other) + place - start + before, "moved")
        for column, value in zip(columns, own):
            builder.store(column, moved, value)
