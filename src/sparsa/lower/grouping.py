"""Brings the entries that pick the same row together.

One counting pass deals the entries into buckets by id, each small enough for the nearest cache. A task then takes
whole buckets, and chains the entries of each id through a hash table. So a row belongs to one task, and meets its
entries in their original order however many threads there are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from sparsa.loop.expressions import (
    TRUE,
    ZERO,
    Constant,
    Expression,
    Value,
    as_index,
    cast,
    equal,
    maximum,
    minimum,
    offset,
    reinterpret,
    select,
    unary,
)
from sparsa.loop.types import FLOAT32, FLOAT64, INDEX, INT32, UINT32, UINT64, type_of
from sparsa.lower.counting import Shape, count
from sparsa.lower.frame import Buffer, Frame
from sparsa.lower.picks import Pick, Walk
from sparsa.lower.point import Point
from sparsa.lower.ranges import Range
from sparsa.lower.tasks import even_share
from sparsa.notation.expressions import Operand
from sparsa.runtime.failures import OUT_OF_MEMORY
from sparsa.runtime.threads import count_tasks

_ENTRIES_PER_BUCKET = 1024
_MOST_BUCKET_BITS = 10
_MOST_ENTRIES = 2**31 - 2
_CYCLES_PER_ENTRY = 3
_TASKS_PER_THREAD = 4
_GOLDEN = 0x9E3779B97F4A7C15  # Knuth's multiplicative hashing

Visit = Callable[[int, Expression, Expression], None]  # the pick's number, and the entry's run and slot


class Row(NamedTuple):
    """`entries(visit)` visits each entry that picks this row. `place` tells it from the other rows of a loop."""

    id: Expression
    place: Expression
    entries: Callable[[Visit], None]


class Lookahead(NamedTuple):
    """`fetch(id)` asks for a row's memory, `distance` rows before its turn."""

    fetch: Callable[[Expression], None]
    distance: int


@dataclass(frozen=True, eq=False)
class Buckets:
    """The entries of pick `n` in bucket `b` start at `starts[b * len(picks) + n]`.

    Each has its id, and its place: the run in the upper half, and the slot within the run in the lower.
    """

    picks: tuple[Pick, ...]
    ids: Operand
    places: Operand
    starts: Operand

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.ids, self.places, self.starts


def bit_length(value: Value) -> Expression:
    return 64 - unary("leading_zeros", as_index(value))


def _hashed(key: Expression, bits: Expression) -> Expression:
    """In two shifts, since one of all 64 bits is undefined."""
    return cast(cast(key, UINT64) * _GOLDEN >> 1 >> cast(63 - bits, UINT64), INDEX)


def _bucket(id: Expression, bits: Expression) -> Expression:
    """Ids that agree in their ten leading bits share a bucket.

    Neighbours share page tables, so they are best fetched together; but small ids, which are often the
    most popular, must still spread over the buckets.
    """
    return _hashed(reinterpret(cast(id, FLOAT32), UINT32) >> 14, bits)


def fill(frame: Frame, data: Expression, length: Expression, value: int) -> None:
    builder, shape = frame.builder, Shape(frame.target.lanes(data.type.element.size))
    count(builder, Range((ZERO,), (length,)), shape, Point(), lambda place, _: builder.store(data, place, value))


def deal(frame: Frame, buckets: Buckets) -> None:
    builder, walks = frame.builder, [Walk(frame, pick) for pick in buckets.picks]
    total, bits = builder.variable(0, "entries"), builder.variable(0, "bits")
    with builder.when(frame.status.ok):  # or else a pattern may be missing
        builder.assign(total, sum((walk.slots for walk in walks), ZERO))
        with builder.when((total > _MOST_ENTRIES) | (sum((walk.runs for walk in walks), ZERO) > _MOST_ENTRIES)):
            frame.status.fail(OUT_OF_MEMORY, reinterpret(cast(total, FLOAT64) * Constant(FLOAT64, 24), INDEX))
        builder.assign(bits, minimum(bit_length(total // _ENTRIES_PER_BUCKET), _MOST_BUCKET_BITS))
    entries, bucket_bits = builder.let(total, "entries"), builder.let(bits, "bits")
    number = builder.let(as_index(1) << bucket_bits, "buckets")
    for operand, length in zip(buckets.operands, (entries, entries, builder.let(number * len(walks) + 1))):
        frame.sizes[operand.shape[0].root] = length
        frame.buffers[operand] = Buffer(frame.allocate(type_of(operand.dtype), [length], operand.name), (as_index(1),))
    with frame.kernel():
        _deal(frame, buckets, walks, entries, bucket_bits)


def _deal(frame: Frame, buckets: Buckets, walks: Sequence[Walk], entries: Expression, bits: Expression) -> None:
    builder = frame.builder
    ids, places, starts = (frame.buffers[operand].data for operand in buckets.operands)
    number = builder.let(as_index(1) << bits, "buckets")
    tasks = builder.let(count_tasks(entries * _CYCLES_PER_ENTRY, entries, 1), "tasks")
    pitch = builder.let(number + frame.target.line_bytes, "pitch")
    with frame.status.temporary(INT32, [tasks, len(walks), pitch], "cursors") as cursors:

        def each_entry(visit: Callable[[Walk, Expression, Expression, Expression, Expression], None]) -> None:
            with builder.parallel(tasks) as task:
                for place, walk in enumerate(walks):
                    own = builder.let(offset(cursors, (task * len(walks) + place) * pitch), "cursors")

                    def at(run: Expression, slot: Expression, walk: Walk = walk, own: Expression = own) -> None:
                        id = walk.id_at(run, slot)
                        with builder.when(id >= 0 if walk.pick.is_padded else TRUE):
                            visit(walk, builder.let(offset(own, _bucket(id, bits)), "cursor"), id, run, slot)

                    start, stop = (builder.let(even_share(walk.slots, n, tasks), "cut") for n in (task, task + 1))
                    walk.each(start, stop, at)

        def move(walk: Walk, cursor: Expression, id: Expression, run: Expression, slot: Expression) -> None:
            target = builder.let(cursor[0], "target")
            builder.store(cursor, 0, target + 1)
            builder.store(ids, target, cast(id, ids.type.element))
            builder.store(places, target, cast((run << 32) + slot - walk.first_slot(run), places.type.element))

        fill(frame, cursors, tasks * len(walks) * pitch, 0)
        each_entry(lambda walk, cursor, *_: builder.store(cursor, 0, cursor[0] + 1))
        dealt = builder.variable(Constant(INT32, 0), "dealt")
        with builder.loop(0, number, name="bucket") as bucket:
            for place in range(len(walks)):
                builder.store(starts, bucket * len(walks) + place, cast(dealt, starts.type.element))
                with builder.loop(0, tasks) as task:
                    cursor = (task * len(walks) + place) * pitch + bucket
                    counted = builder.let(cursors[cursor])
                    builder.store(cursors, cursor, dealt)
                    builder.assign(dealt, dealt + counted)
        builder.store(starts, number * len(walks), cast(dealt, starts.type.element))
        each_entry(move)


def each_distinct_row(
    frame: Frame,
    buckets: Buckets,
    cycles: Expression,
    ahead: Lookahead | None,
    in_task: Callable[[ExitStack], Callable[[Row], None]],
) -> None:
    """`in_task` sets a task up, and gives the body for each of its rows. `cycles` is the work for one entry."""
    builder, picks = frame.builder, len(buckets.picks)
    walks = [Walk(frame, pick) for pick in buckets.picks]
    ids, places, starts = (frame.buffers[operand].data for operand in buckets.operands)
    number = builder.let((frame.size(buckets.starts.shape[0]) - 1) // picks, "buckets")
    tasks = builder.let(count_tasks(frame.size(buckets.ids.shape[0]) * cycles, number, _TASKS_PER_THREAD), "tasks")

    def start(bucket: Expression, pick: int = 0) -> Expression:
        return builder.let(as_index(starts[bucket * picks + pick]), "start")

    with builder.parallel(tasks) as task, ExitStack() as stack:
        first, last = (builder.let(even_share(number, n, tasks), "bucket") for n in (task, task + 1))
        largest = builder.variable(0, "largest")
        with builder.loop(first, last) as bucket:
            builder.assign(largest, maximum(largest, start(bucket + 1) - start(bucket)))
        longest = builder.let(largest + 1, "longest")
        bits = builder.let(bit_length(longest * 3), "bits")
        size = builder.let(as_index(1) << bits, "size")
        latest = stack.enter_context(frame.scratch(INT32, [size], "latest"))
        links, heads = (stack.enter_context(frame.scratch(INT32, [longest], name)) for name in ("links", "heads"))
        body = in_task(stack)
        fill(frame, latest, size, -1)
        with builder.loop(first, last, name="bucket") as bucket:
            low, high = start(bucket), start(bucket + 1)
            following = builder.let(offset(links, 1 - low), "following")  # the place before `low` takes stray links
            rows = builder.variable(0, "rows")
            with builder.loop(low, high, name="entry") as entry:
                id = builder.let(ids[entry], "id")
                probe = builder.variable(_hashed(id, bits), "probe")
                other = builder.variable(as_index(latest[probe]), "other")
                with builder.repeat(other >= low):  # what earlier buckets left counts as empty
                    builder.leave(equal(ids[other], id))
                    builder.assign(probe, probe + 1 & size - 1)
                    builder.assign(other, as_index(latest[probe]))
                builder.store(latest, probe, cast(entry, INT32))
                builder.store(following, maximum(other, low - 1), cast(entry, INT32))
                builder.store(following, entry, -1)
                builder.store(heads, rows, cast(entry, INT32))
                builder.assign(rows, rows + as_index(other < low))
            ends = [start(bucket, pick) for pick in range(1, picks)]
            found = builder.let(rows, "rows")
            if ahead:
                with builder.loop(0, minimum(found, ahead.distance)) as early:
                    ahead.fetch(builder.let(as_index(ids[heads[early]]), "ahead"))
            with builder.loop(0, found, name="row") as row:
                if ahead:
                    later = builder.let(row + ahead.distance, "later")
                    coming = select(later < found, as_index(heads[minimum(later, found - 1)]), high + later - found)
                    ahead.fetch(builder.let(as_index(ids[minimum(coming, start(last) - 1)]), "ahead"))
                head = builder.let(as_index(heads[row]), "head")

                def entries(visit: Visit, head: Expression = head, ends: Sequence[Expression] = ends) -> None:
                    entry = builder.variable(head, "entry")
                    with builder.repeat():
                        _visit_entry(frame, walks, ends, builder.let(entry), places, visit)
                        builder.assign(entry, as_index(following[entry]))
                        builder.leave(entry < 0)

                body(Row(builder.let(as_index(ids[head]), "id"), head, entries))


def _visit_entry(
    frame: Frame, walks: Sequence[Walk], ends: Sequence[Expression], entry: Expression, places: Expression, visit: Visit
) -> None:
    builder = frame.builder
    place = builder.let(as_index(places[entry]), "place")
    run = builder.let(place >> 32, "run")

    def visit_from(number: int) -> None:
        def own() -> None:
            visit(number, run, builder.let(walks[number].first_slot(run) + (place & 0xFFFFFFFF), "slot"))

        builder.branch(entry < ends[number] if number < len(ends) else TRUE, own, lambda: visit_from(number + 1))

    visit_from(0)
