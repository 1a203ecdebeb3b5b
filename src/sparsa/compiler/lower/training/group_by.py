"""Brings the entries that look up the same row together.

One counting pass partitions the entries into buckets by id, each small enough for a core's cache. A task then takes
whole buckets, and chains the entries of each id through a hash table. So a row belongs to one task, and meets its
entries in their original order however many threads there are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from sparsa.backends.cpu.runtime.failures import OUT_OF_MEMORY
from sparsa.backends.cpu.runtime.threads import count_tasks
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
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
from sparsa.compiler.loop.types import FLOAT32, FLOAT64, INDEX, INT32, UINT16, UINT32, UINT64, type_of
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.lower.partitioning import even_share
from sparsa.compiler.lower.training.row_lookups import RowLookup, Walk
from sparsa.compiler.notation.expressions import Operand

_LEAST_PER_BUCKET, _MOST_PER_BUCKET = 512, 4096
_BITS_FOR_THREADS, _MOST_BUCKET_BITS = 4, 10
_MOST_ENTRIES = 2**31 - 2
_CYCLES_PER_ENTRY = 3
_TASKS_PER_THREAD = 4
_BATCH = 8
_SLOTS_PER_ENTRY = 4
_GOLDEN = 0x9E3779B97F4A7C15  # Knuth's multiplicative hashing

Visit = Callable[[int, Expression, Expression], None]  # the lookup's number, and the entry's run and slot


class Row(NamedTuple):
    """`entries(visit)` visits each entry that looks up this row. `place` tells it from a loop's other rows."""

    id: Expression
    place: Expression
    entries: Callable[[Visit], None]


class Lookahead(NamedTuple):
    """`fetch` asks for an id's row, and is best called `distance` rows before its turn.

    `entry` asks for what one entry's contribution reads.
    """

    fetch: Callable[[Expression], None] = lambda id: None
    distance: int = 0
    entry: Visit | None = None


InTask = Callable[[ExitStack], Callable[[Row], None]]


@dataclass(frozen=True, eq=False)
class Buckets:
    """The entries of lookup `n` in bucket `b` start at `starts[b * len(lookups) + n]`.

    Each has its id, and its place: the run in the upper half, and the slot in the lower.
    """

    lookups: tuple[RowLookup, ...]
    ids: Operand
    places: Operand
    starts: Operand

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.ids, self.places, self.starts


def bit_length(value: Value) -> Expression:
    return 64 - unary("leading_zeros", as_index(value))


def _bucket(id: Expression, bits: Expression) -> Expression:
    """Ids that agree in their ten leading bits share a bucket.

    Neighbours share page tables, so they are best fetched together; but small ids, which are often the
    most popular, must still spread over the buckets.
    """
    leading = reinterpret(cast(id, FLOAT32), UINT32) >> 14
    return leading * (_GOLDEN >> 32) >> 16 >> cast(16 - bits, UINT32)


def fill(frame: Frame, data: Expression, length: Expression, value: int) -> None:
    builder, shape = frame.builder, Shape(frame.target.lanes(data.type.element.size))
    count(builder, Range((ZERO,), (length,)), shape, Point(), lambda place, _: builder.store(data, place, value))


def partition_ids(frame: Frame, buckets: Buckets) -> None:
    builder, walks = frame.builder, [Walk(frame, lookup) for lookup in buckets.lookups]
    total, bits = builder.variable(0, "entries"), builder.variable(0, "bits")
    with builder.when(frame.status.ok):  # or else a pattern may be missing
        builder.assign(total, sum((walk.slots for walk in walks), ZERO))
        with builder.when((total > _MOST_ENTRIES) | (sum((walk.runs for walk in walks), ZERO) > _MOST_ENTRIES)):
            frame.status.fail(OUT_OF_MEMORY, reinterpret(cast(total, FLOAT64) * Constant(FLOAT64, 24), INDEX))
        for_threads = minimum(bit_length(total // _LEAST_PER_BUCKET), _BITS_FOR_THREADS)
        builder.assign(bits, minimum(maximum(bit_length(total // _MOST_PER_BUCKET), for_threads), _MOST_BUCKET_BITS))
    entries, bucket_bits = builder.let(total, "entries"), builder.let(bits, "bits")
    number = builder.let(as_index(1) << bucket_bits, "buckets")
    for operand, length in zip(buckets.operands, (entries, entries, builder.let((number + 1) * len(walks)))):
        frame.sizes[operand.shape[0].root] = length
        frame.buffers[operand] = Buffer(frame.allocate(type_of(operand.dtype), [length], operand.name), (as_index(1),))
    with frame.kernel():
        _deal(frame, buckets, walks, entries, bucket_bits)


def _deal(frame: Frame, buckets: Buckets, walks: Sequence[Walk], entries: Expression, bits: Expression) -> None:
    """In several simple passes: where speculation is restricted, a load waits for every earlier store's address."""
    builder = frame.builder
    ids, places, starts = (frame.buffers[operand].data for operand in buckets.operands)
    number = builder.let(as_index(1) << bits, "buckets")
    tasks = builder.let(count_tasks(entries * _CYCLES_PER_ENTRY, entries, 1), "tasks")
    pitch = builder.let(number + frame.target.line_bytes, "pitch")  # one more bucket takes the padding
    with (
        frame.status.temporary(INT32, [tasks, len(walks), pitch], "cursors") as cursors,
        frame.status.temporary(UINT16, [entries], "homes") as homes,
        frame.status.temporary(INT32, [entries], "ranks") as ranks,
    ):

        def each_run(visit: Callable[[_Share, Expression, Range], None]) -> None:
            with builder.parallel(tasks) as task:
                for place, walk in enumerate(walks):
                    own = builder.let(offset(cursors, (task * len(walks) + place) * pitch), "cursors")
                    share = _Share(walk, own, builder.let(sum((other.slots for other in walks[:place]), ZERO), "first"))
                    start, stop = (builder.let(even_share(walk.slots, n, tasks), "cut") for n in (task, task + 1))
                    walk.each_run(start, stop, functools.partial(visit, share))

        def rank(share: _Share, run: Expression, slots: Range) -> None:
            def find_home(slot: Expression, _: Point) -> None:
                id = share.walk.id_at(run, slot)
                home = _bucket(builder.let(cast(id, ids.type.element)), bits)
                home = select(id >= 0 if share.walk.lookup.is_padded else TRUE, home, cast(number, UINT32))
                builder.store(homes, share.first + slot, cast(home, UINT16))

            def take_turns(batch: Sequence[Expression]) -> None:
                for slot, home in [(slot, builder.let(as_index(homes[share.first + slot]))) for slot in batch]:
                    turn = builder.let(share.cursors[home], "turn")
                    builder.store(share.cursors, home, turn + 1)
                    builder.store(ranks, share.first + slot, turn)

            count(builder, slots, Shape(frame.target.lanes(UINT32.size)), Point(), find_home)
            in_batches(builder, slots, take_turns)

        def move(share: _Share, run: Expression, slots: Range) -> None:
            base = builder.let(run << 32, "base")

            def move_batch(batch: Sequence[Expression]) -> None:
                found = [share.cursors[homes[share.first + slot]] + ranks[share.first + slot] for slot in batch]
                targets = [builder.let(as_index(target), "target") for target in found]
                for slot, target, id in zip(batch, targets, [share.walk.id_at(run, slot) for slot in batch]):
                    builder.prefetch(places, target + frame.target.line_bytes // places.type.element.size)
                    builder.prefetch(ids, target + frame.target.line_bytes // ids.type.element.size)
                    builder.store(ids, target, cast(id, ids.type.element))
                    builder.store(places, target, cast(base + slot, places.type.element))

            in_batches(builder, slots, move_batch)

        fill(frame, cursors, tasks * len(walks) * pitch, 0)
        each_run(rank)
        placed = builder.variable(Constant(INT32, 0), "placed")
        with builder.loop(0, number + 1, name="bucket") as bucket:
            for place in range(len(walks)):
                builder.store(starts, bucket * len(walks) + place, placed)
                with builder.loop(0, tasks) as task:
                    cursor = (task * len(walks) + place) * pitch + bucket
                    counted = builder.let(cursors[cursor])
                    builder.store(cursors, cursor, placed)
                    builder.assign(placed, placed + counted)
        each_run(move)


class _Share(NamedTuple):
    """A task's part of one lookup: its cursor in each bucket, and where the lookup's slots start among all."""

    walk: Walk
    cursors: Expression
    first: Expression


def in_batches(builder: Builder, slots: Range, body: Callable[[Sequence[Expression]], None]) -> None:
    """For a body that loads the addresses of several stores before it makes any."""
    end = builder.let(slots.high - (slots.high - slots.low & _BATCH - 1), "end")
    with builder.loop(slots.low, end, _BATCH) as first:
        body([first + step for step in range(_BATCH)])
    with builder.loop(end, slots.high) as slot:
        body([slot])


class _Tasks:
    """Shares out whole buckets."""

    def __init__(self, frame: Frame, buckets: Buckets, cycles: Expression) -> None:
        self.frame, self.builder, self.lookups = frame, frame.builder, len(buckets.lookups)
        self.ids, self.places, self._starts = (frame.buffers[operand].data for operand in buckets.operands)
        self.number = self.builder.let(frame.size(buckets.starts.shape[0]) // self.lookups - 1, "buckets")
        work = frame.size(buckets.ids.shape[0]) * cycles
        self.count = self.builder.let(count_tasks(work, self.number, _TASKS_PER_THREAD), "tasks")

    def start(self, bucket: Expression, lookup: int = 0) -> Expression:
        return self.builder.let(as_index(self._starts[bucket * self.lookups + lookup]), "start")

    def first_bucket(self, task: Expression) -> Expression:
        return self.builder.let(even_share(self.number, task, self.count), "bucket")


def each_looked_up_row(frame: Frame, buckets: Buckets, cycles: Expression, ahead: Lookahead, in_task: InTask) -> None:
    """As `each_distinct_row`, for a body that may see a row again and needs none of its entries."""
    builder, tasks = frame.builder, _Tasks(frame, buckets, cycles)
    with builder.parallel(tasks.count) as task, ExitStack() as stack:
        body = in_task(stack)
        low, high = (tasks.start(tasks.first_bucket(number)) for number in (task, task + 1))
        with builder.loop(low, high, name="entry") as entry:
            ahead.fetch(builder.let(as_index(tasks.ids[minimum(entry + ahead.distance, high - 1)]), "ahead"))
            body(Row(builder.let(as_index(tasks.ids[entry]), "id"), entry, lambda visit: None))


def each_distinct_row(frame: Frame, buckets: Buckets, cycles: Expression, ahead: Lookahead, in_task: InTask) -> None:
    """`in_task` sets a task up, and gives the body for each of its rows. `cycles` is the work for one entry."""
    builder, tasks = frame.builder, _Tasks(frame, buckets, cycles)
    with builder.parallel(tasks.count) as task, ExitStack() as stack:
        first, last = tasks.first_bucket(task), tasks.first_bucket(task + 1)
        largest = builder.variable(1, "largest")
        with builder.loop(first, last) as bucket:
            builder.assign(largest, maximum(largest, tasks.start(bucket + 1) - tasks.start(bucket)))
        chains = _Chains(frame, stack, tasks.ids, builder.let(largest, "longest"), ahead.distance)
        body = in_task(stack)
        with builder.loop(first, last, name="bucket") as bucket:
            low, high = tasks.start(bucket), tasks.start(bucket + 1)
            with builder.when(low < high):
                ends = [tasks.start(bucket, lookup) for lookup in range(1, tasks.lookups)]

                def fetch_entry(entry: Expression) -> None:
                    if ahead.entry:
                        _visit_entry(builder, ends, entry, tasks.places, ahead.entry)

                following, rows = chains.link(low, high, fetch_entry)

                def entries(head: Expression, visit: Visit) -> None:
                    entry = builder.variable(head, "entry")
                    with builder.repeat():
                        _visit_entry(builder, ends, builder.let(entry), tasks.places, visit)
                        builder.assign(entry, as_index(following[entry]))
                        builder.leave(entry < 0)

                def fetch(row: Expression) -> None:
                    ahead.fetch(builder.let(as_index(chains.rows[row]), "ahead"))

                with builder.loop(0, minimum(rows, ahead.distance)) as row:
                    fetch(row)
                coming = builder.variable(as_index(chains.rows[0]), "coming")
                with builder.loop(0, rows, name="row") as row:
                    id, head = builder.let(coming, "id"), builder.let(as_index(chains.heads[row]), "head")
                    builder.assign(coming, as_index(chains.rows[row + 1]))
                    fetch(row + ahead.distance)
                    body(Row(id, head, functools.partial(entries, head)))


class _Chains:
    """A task's hash table. Of a bucket's distinct ids, `rows` has each and `heads` its first entry."""

    def __init__(self, frame: Frame, stack: ExitStack, ids: Expression, longest: Expression, slack: int) -> None:
        self.frame, self.builder, self.ids, self.slack = frame, frame.builder, ids, slack
        self.bits = self.builder.let(minimum(bit_length(longest * _SLOTS_PER_ENTRY), 31), "bits")
        self.size = self.builder.let(as_index(1) << self.bits, "size")
        self.latest = stack.enter_context(frame.scratch(INT32, [self.size], "latest"))
        self.links, self.heads = (stack.enter_context(frame.scratch(INT32, [longest], n)) for n in ("links", "heads"))
        self.rows = stack.enter_context(frame.scratch(ids.type.element, [longest + slack + 1], "rows"))
        fill(frame, self.latest, self.size, -1)

    def _home(self, entry: Expression) -> Expression:
        return cast(cast(self.ids[entry], UINT64) * _GOLDEN >> cast(64 - self.bits, UINT64), INDEX)

    def link(
        self, low: Expression, high: Expression, meet: Callable[[Expression], None]
    ) -> tuple[Expression, Expression]:
        """Gives each entry's next with the same id, or -1; and how many distinct ids there are."""
        builder, ids, latest = self.builder, self.ids, self.latest
        following = builder.let(offset(self.links, -low), "following")
        rows, coming = builder.variable(0, "rows"), builder.variable(self._home(low), "coming")
        with builder.loop(low, high, name="entry") as entry:
            id, probe = builder.let(ids[entry], "id"), builder.variable(coming, "probe")
            builder.assign(coming, self._home(minimum(entry + 1, high - 1)))
            meet(entry)
            with builder.repeat():
                other = builder.let(as_index(latest[probe]), "other")
                with builder.when(other < low):  # what earlier buckets left counts as empty
                    builder.store(self.heads, rows, cast(entry, INT32))
                    builder.store(self.rows, rows, id)
                    builder.assign(rows, rows + 1)
                    builder.leave()
                with builder.when(equal(ids[other], id)):
                    builder.store(following, other, cast(entry, INT32))
                    builder.leave()
                builder.assign(probe, probe + 1 & self.size - 1)
            builder.store(latest, probe, cast(entry, INT32))
            builder.store(following, entry, -1)
        fill(self.frame, builder.let(offset(self.rows, rows)), as_index(self.slack + 1), 0)
        return following, builder.let(rows, "rows")


def _visit_entry(
    builder: Builder, ends: Sequence[Expression], entry: Expression, places: Expression, visit: Visit
) -> None:
    """`ends` are where each lookup but the last ends in the entry's bucket."""
    place = builder.let(as_index(places[entry]), "place")
    run, slot = builder.let(place >> 32, "run"), builder.let(place & 0xFFFFFFFF, "slot")

    def visit_from(number: int) -> None:
        is_own = entry < ends[number] if number < len(ends) else TRUE
        builder.branch(is_own, lambda: visit(number, run, slot), lambda: visit_from(number + 1))

    visit_from(0)
