"""The one native sort: a stable, parallel radix sort of places by their keys, as Loop code.

Each place is packed into a word under as many bits of its keys as fit, so a pass moves one word for each. Keys that
are longer take further rounds, from their least significant bits up. One pass partitions the words by their top digit,
so they cross between cores only once. Each bucket is then sorted in one core's cache. A lone task takes a short
array as one bucket, or if the keys have few values, places each key straight away by a counting sort.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sparsa import heuristics
from sparsa.backends.cpu.runtime.threads import atomic, count_tasks, even_share
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    TRUE,
    ZERO,
    Constant,
    Expression,
    Load,
    Symbol,
    Value,
    as_index,
    call,
    cast,
    ceiling_divide,
    equal,
    maximum,
    minimum,
    not_equal,
    offset,
    select,
    shuffle,
    splat,
    unary,
)
from sparsa.compiler.loop.statements import Store
from sparsa.compiler.loop.types import INDEX, INT32, UINT64, VOID
from sparsa.storage.key_stretches import Stretches

_LANES, _BATCH = 4, 8
_COUNTS = 16  # of 32 bits, in a vector
_ROUNDS = 4  # which sort any run of that many words; it is even, so that they end in the array where they began
_SPARE_WORDS = 2  # for each place. A counting sort keeps two counts in each, and is the faster while they all fit

Batch = Sequence[tuple[Expression, Expression]]  # words, each with its turn: where the cursor of its digit stood


def scratch_words(count: Any) -> Any:
    return _SPARE_WORDS * count + (heuristics.MOST_SORT_TASKS << heuristics.MOST_DIGIT_BITS)


def bit_length(value: Value) -> Expression:
    return 64 - unary("leading_zeros", as_index(value))


def sort_places(
    builder: Builder,
    keys: Sequence[Expression],
    extents: Sequence[Expression],
    count: Expression,
    order: Expression,
    sorted_keys: Sequence[Expression],
    scratch: Expression,
    may_share: Expression = TRUE,
) -> None:
    """Fills `order`, and the `sorted_keys` if there are any. A key outside its extent is taken as the extent.

    A module holds the code once for each combination of types.
    """
    limit = select(may_share, minimum(count, heuristics.MOST_SORT_TASKS), 1)
    tasks = count_tasks(count * heuristics.SORT_CYCLES, limit, 1)
    _call(builder, "sort", _sort_all, len(keys), count, tasks, order, scratch, *extents, *keys, *sorted_keys)


def _call(builder: Builder, name: str, emit: Callable[..., None], rank: int, *given: Expression) -> None:
    arrays = [array for array in given if array.type != INDEX]
    if (name := "_".join([name, str(rank), *(str(array.type.element) for array in arrays)])) not in builder.functions:
        own = [Symbol(value.type, "given") for value in given]
        with builder.function(name, own):
            emit(builder, rank, *own)
    builder.evaluate(call(name, VOID, *given))


def _sort_all(builder: Builder, rank: int, *given: Expression) -> None:
    """Stretches of one key that are already in order among themselves are sorted apart, each by a lone task."""
    count, tasks, order, scratch, *rest = given
    order, scratch = (builder.let(cast(array, INDEX.pointer), "words") for array in (order, scratch))

    def sort(*arguments: Expression) -> None:
        _call(builder, "sort_stretch", lambda *own: _Sort(*own).emit(), rank, *arguments)

    def whole() -> None:
        sort(count, tasks, ZERO, ZERO, order, scratch, offset(scratch, _SPARE_WORDS * count), *rest)

    def apart() -> None:
        """Each task takes the next stretch that is left, so that it uses the same cached scratch for all of its own."""
        builder.store(taken := builder.local(INDEX, 1, "taken"), 0, 0)
        with builder.parallel(tasks) as task:
            cursors = builder.local(INDEX, 1 << heuristics.MOST_DIGIT_BITS, "cursors")
            spare = builder.let(offset(scratch, _SPARE_WORDS * stretches.longest * task), "spare")
            with builder.repeat():
                builder.leave((number := builder.let(atomic("add", taken, 0, 1), "number")) >= stretches.count)
                start, least = builder.let(stretches.cuts[number], "start"), builder.let(stretches.bounds[number])
                words, *keys = (offset(array, start) for array in (order, *rest[1:]))
                length, extent = stretches.cuts[number + 1] - start, stretches.bounds[number + 1] - least + 1
                sort(length, as_index(1), start, least, words, spare, cursors, extent, *keys)

    if rank == 1:
        stretches = Stretches(builder, rest[1], count, rest[0], tasks)
        builder.branch(stretches.are_found, apart, whole)
    else:
        whole()


class _Sort:
    """Its places count from `first_place`, and each key is at least `least_key`, from which the extents count."""

    def __init__(self, builder: Builder, rank: int, *given: Expression) -> None:
        count, self.tasks, self.first_place, self.least_key, self.order, self.spare, self.cursors, *rest = given
        self.builder, self.count = builder, count
        self.extents, self.keys, self.sorted_keys = rest[:rank], rest[rank : 2 * rank], rest[2 * rank :]
        self.words, self.other = builder.variable(self.order, "words"), builder.variable(self.spare, "other")
        self.place_bits = builder.let(bit_length(count), "place_bits")
        self.place_mask, self.room = builder.let(_ones(self.place_bits)), builder.let(63 - self.place_bits, "room")
        self.bits = [builder.let(bit_length(extent), "bits") for extent in self.extents]
        self.starts = [builder.let(sum(self.bits[number + 1 :], ZERO), "start") for number in range(rank)]
        self.all_bits = builder.let(self.starts[0] + self.bits[0], "all_bits")

    def emit(self) -> None:
        builder, count = self.builder, self.count
        is_counted = builder.variable(FALSE, "is_counted")
        if len(self.keys) == 1:
            is_short = (self.tasks <= heuristics.MOST_TASKS_TO_COUNT) & (count <= heuristics.LONGEST_COUNTING_SORT)
            with builder.when(is_short & (self.extents[0] <= 2 * _SPARE_WORDS * count - _COUNTS)):
                builder.assign(is_counted, self._falls(lambda place: self._key(0, place)))
        builder.branch(is_counted, self._by_counting, self._by_digits)

    def _falls(self, value: Callable[[Expression], Expression]) -> Expression:
        """Whether any value is below the one before."""
        builder, at = self.builder, self.builder.variable(1, "first_fall")
        with builder.repeat(at < self.count):
            builder.leave(value(at) < value(at - 1))
            builder.assign(at, at + 1)
        return at < self.count

    def _by_counting(self) -> None:
        """The whole key is the one digit, so no words are packed."""
        builder, values = self.builder, self.extents[0] + 1
        counts, key_at = builder.let(cast(self.spare, INT32.pointer), "counts"), functools.partial(self._key, 0)

        def fetch(first: Expression, _: Batch) -> None:
            """The results too, in order, since they will be written in none."""
            for array in self.order, *self.sorted_keys, *self.keys:
                builder.prefetch(array, first + heuristics.PREFETCH_BYTES // INDEX.size)

        def put(first: Expression, batch: Batch) -> None:
            for step, (key, turn) in enumerate(batch):
                builder.store(self.order, turn, self.first_place + first + step)
                for keys in self.sorted_keys:
                    builder.store(keys, turn, cast(key + self.least_key, keys.type.element))

        with builder.loop(0, values, _COUNTS) as first, builder.lanes(_COUNTS) as lane:
            builder.store(counts, first + lane, 0)
        _take_turns(builder, ZERO, self.count, counts, key_at, lambda key: key, fetch)
        _scan(builder, counts, values, ZERO)
        _take_turns(builder, ZERO, self.count, counts, key_at, lambda key: key, put)

    def _by_digits(self) -> None:
        builder = self.builder
        with builder.loop(0, maximum(self.all_bits, 1), self.room, "low_bit") as low_bit:
            with self._shares() as (_, start, stop):
                self._pack(low_bit, start, stop)
            with builder.when(self._falls(self.words.__getitem__)):
                self._sort_words(builder.let(minimum(self.all_bits - low_bit, self.room), "bits"))
        with self._shares() as (_, start, stop):
            self._unpack(start, stop)

    @contextmanager
    def _shares(self, per_thread: int = 1) -> Iterator[tuple[Expression, Expression, Expression]]:
        tasks = self.builder.let(select(self.tasks > 1, self.tasks * per_thread, 1), "tasks")
        with self.builder.parallel(tasks) as task:
            start, stop = (self.builder.let(even_share(self.count, n, tasks), "cut") for n in (task, task + 1))
            yield task, start, stop

    def _in_vectors(self, start: Expression, stop: Expression, body: Callable[[Expression], None]) -> None:
        end = self.builder.let(stop - (stop - start & _LANES - 1), "end")
        with self.builder.loop(start, end, _LANES) as first, self.builder.lanes(_LANES) as lane:
            body(first + lane)
        with self.builder.loop(end, stop) as place:
            body(place)

    def _key(self, number: int, place: Expression) -> Expression:
        key, extent = self.builder.let(as_index(self.keys[number][place]) - self.least_key, "key"), self.extents[number]
        return cast(minimum(cast(key, UINT64), cast(extent, UINT64)), INDEX)

    def _pack(self, low_bit: Expression, start: Expression, stop: Expression) -> None:
        builder, words, numbers = self.builder, self.words, range(len(self.keys))

        def pack_whole(place: Expression) -> None:
            key = functools.reduce(operator.or_, (self._key(n, place) << self.starts[n] for n in numbers))
            builder.store(words, place, key << self.place_bits | place)

        def pack_part() -> None:
            with builder.loop(start, stop) as at:
                place, key = builder.let(select(equal(low_bit, 0), at, words[at] & self.place_mask), "place"), ZERO
                for number in numbers:
                    up, own = builder.let(self.starts[number] - low_bit, "up"), builder.let(self._key(number, place))
                    key |= select(up < 0, own >> minimum(maximum(-up, 0), 63), own << minimum(maximum(up, 0), 63))
                builder.store(words, at, (key & _ones(self.room)) << self.place_bits | place)

        builder.branch(self.all_bits <= self.room, lambda: self._in_vectors(start, stop, pack_whole), pack_part)

    def _sort_words(self, bits: Expression) -> None:
        builder, cursors, words, other = self.builder, self.cursors, self.words, self.other
        wanted = minimum(maximum(1, self.place_bits - heuristics.SORT_BUCKET_BITS), heuristics.MOST_TOP_BITS)
        is_one_bucket = equal(self.tasks, 1) & (self.count <= heuristics.LONGEST_SORTED_BUCKET)
        low_bits = select(bits <= heuristics.MOST_DIGIT_BITS, 0, bits - select(is_one_bucket, 0, wanted))
        low_bits = builder.let(low_bits, "low_bits")
        top = _Digit(builder, self.place_bits + low_bits, bits - low_bits)

        def partition() -> None:
            with self._shares() as (task, start, stop):
                top.count(words, start, stop, builder.let(offset(cursors, task * top.values)))
            placed = builder.variable(0, "placed")
            with builder.loop(0, top.values) as digit, builder.loop(0, self.tasks) as task:
                _advance(builder, cursors, task * top.values + digit, placed)
            with self._shares() as (task, start, stop):
                top.move(words, start, stop, builder.let(offset(cursors, task * top.values)), other, prefetches=True)

        def keep_together() -> None:
            builder.store(cursors, 0, self.count)
            _swap(builder, words, other)

        builder.branch(low_bits < bits, partition, keep_together)
        ends = builder.let(offset(cursors, (self.tasks - 1) * top.values), "ends")
        with builder.when(low_bits > 0), self._shares(heuristics.TASKS_PER_THREAD) as (_, start, stop):
            counts = builder.local(INDEX, 2 << heuristics.MOST_DIGIT_BITS, "counts")
            first, last = (builder.first_where(0, top.values, lambda at: ends[at] > cut) for cut in (start, stop))  # noqa: B023
            with builder.loop(first, last) as bucket:
                begin = builder.let(select(bucket > 0, ends[maximum(bucket - 1, 0)], 0), "begin")
                sort_bucket(
                    builder, other, words, begin, builder.let(ends[bucket], "end"), self.place_bits, low_bits, counts, 1
                )
        with builder.when(equal(low_bits, 0)):
            _swap(builder, words, other)

    def _unpack(self, start: Expression, stop: Expression) -> None:
        """The words may lie in `order` itself, so it is reached through them alone."""
        builder, words = self.builder, self.words

        def unpack_whole(at: Expression) -> None:
            for keys, first, bits in zip(self.sorted_keys, self.starts, self.bits):
                key = words[at] >> self.place_bits + first & _ones(bits)
                builder.store(keys, at, cast(key + self.least_key, keys.type.element))

        def gather() -> None:
            with builder.loop(start, stop) as at:
                for number, keys in enumerate(self.sorted_keys):
                    key = self._key(number, words[at] & self.place_mask)
                    builder.store(keys, at, cast(key + self.least_key, keys.type.element))

        def keep_places(target: Expression) -> Callable[[], None]:
            return lambda: self._in_vectors(
                start, stop, lambda at: builder.store(target, at, (words[at] & self.place_mask) + self.first_place)
            )

        builder.branch(self.all_bits <= self.room, lambda: self._in_vectors(start, stop, unpack_whole), gather)
        builder.branch(equal(cast(words, INDEX), cast(self.order, INDEX)), keep_places(words), keep_places(self.order))


def sort_bucket(
    builder: Builder,
    given: Expression,
    wanted: Expression,
    start: Expression,
    stop: Expression,
    low_bit: Expression,
    bits: Expression,
    counts: Expression,
    spare_bits: int = 0,
) -> None:
    """Sorts words by so many bits, from one array into the same places of another, with room for a digit's `counts`.

    After a digit that has a value for each word, few words are out of order. If the counts have room for
    `spare_bits` more, a long bucket takes wider digits, which may save it a pass.
    """
    is_done = builder.variable(FALSE, "is_done")
    most = heuristics.MOST_DIGIT_BITS + spare_bits * as_index(stop - start > 4 << heuristics.MOST_DIGIT_BITS)
    widest = builder.let(maximum(4, minimum(most, bit_length(stop - start) + 1)), "widest")
    source, target = builder.variable(given, "source"), builder.variable(wanted, "target")
    passes = builder.let(ceiling_divide(bits, widest), "passes")
    width = builder.let(ceiling_divide(bits, passes), "width")
    is_short = stop - start < select(passes > 2, as_index(4) << widest, as_index(1) << width)
    # The turn -1 is that attempt. If it fails, the digits follow from the least up.
    with builder.loop(select((passes > 1) & is_short, -1, 0), select(stop > start, passes, -1), 1, "turn") as turn:
        builder.leave(is_done)
        shift = low_bit + select(turn < 0, bits - widest, turn * width)
        digit = _Digit(builder, shift, select(turn < 0, widest, width))
        digit.count(source, start, stop, counts)
        _scan(builder, counts, digit.values, start)
        digit.move(source, start, stop, counts, target)
        _swap(builder, source, target)
        with builder.when(turn < 0):
            _order_neighbours(builder, source, target, start, stop, low_bit)
            builder.assign(is_done, insertion_sort(builder, source, start, stop, low_bit, 2 * (stop - start)))
    with builder.when(not_equal(cast(source, INDEX), cast(wanted, INDEX))), builder.loop(start, stop) as at:
        builder.store(target, at, source[at])


def _order_neighbours(
    builder: Builder, words: Symbol, spare: Symbol, start: Expression, stop: Expression, low_bit: Expression
) -> None:
    """A few rounds of an odd-even sort, in vectors. They order the runs on which an insertion sort would mispredict."""
    ignored, lanes = builder.let(_ones(low_bit), "ignored"), 2 * _LANES
    with builder.loop(0, select(stop - start > _BATCH * lanes, _ROUNDS, 0), name="round") as round:

        def exchange(at: Expression, before: Expression, after: Expression) -> None:
            left, word, right = (builder.let(words[place], "word") for place in (before, at, after))
            least, most = select(word > right | ignored, right, word), select(left > word | ignored, left, word)
            builder.store(spare, at, select(equal(at + round & 1, 0), least, most))

        with builder.loop(start + 1, stop - 1, lanes) as next:
            first = builder.let(minimum(next, stop - 1 - lanes), "first")  # so the last vector overlaps another
            with builder.lanes(lanes) as lane:
                exchange(first + lane, first + lane - 1, first + lane + 1)
        exchange(start, start, start + 1)
        exchange(stop - 1, stop - 2, stop - 1)
        _swap(builder, words, spare)


def insertion_sort(
    builder: Builder, words: Expression, start: Expression, stop: Expression, low_bit: Expression, most_moves: Value
) -> Expression:
    """Whether it finished within so many moves."""
    moves, ignored = builder.variable(most_moves, "moves_left"), builder.let(_ones(low_bit), "ignored")
    with builder.loop(start + 1, stop) as at:
        word = builder.let(words[at], "word")
        with builder.when(words[at - 1] > word | ignored):
            hole = builder.variable(at, "hole")
            with builder.repeat(hole > start):
                builder.leave(words[hole - 1] <= word | ignored)
                builder.store(words, hole, words[hole - 1])
                builder.assign(hole, hole - 1)
            builder.store(words, hole, word)
            builder.assign(moves, moves - (at - hole))
            builder.leave(moves < 0)
    return moves >= 0


class _Digit:
    """So many bits of a word, from `shift` up."""

    def __init__(self, builder: Builder, shift: Expression, bits: Expression) -> None:
        self.builder, self.shift, self.values = builder, builder.let(shift), builder.let(as_index(1) << bits, "values")

    def count(self, words: Expression, start: Expression, stop: Expression, counts: Expression) -> None:
        with self.builder.loop(0, self.values) as value:
            self.builder.store(counts, value, 0)
        self.move(words, start, stop, counts, None)

    def move(
        self,
        words: Expression,
        start: Expression,
        stop: Expression,
        cursors: Expression,
        target: Expression | None,
        prefetches: bool = False,
    ) -> None:
        def put(_: Expression, batch: Batch) -> None:
            if target is not None:
                for word, turn in batch:
                    self.builder.store(target, turn, word)
                    if prefetches:  # another core may hold the next line
                        self.builder.prefetch(target, turn + 2 * _BATCH)

        _take_turns(self.builder, start, stop, cursors, words.__getitem__, self._of, put)

    def _of(self, word: Expression) -> Expression:
        return word >> self.shift & self.values - 1


def _take_turns(
    builder: Builder,
    start: Expression,
    stop: Expression,
    cursors: Expression,
    word_at: Callable[[Expression], Expression],
    digit_of: Callable[[Expression], Expression],
    finish: Callable[[Expression, Batch], None],
) -> None:
    """Each word advances the cursor of its digit. `finish` is given each batch, after the place where that starts.

    Each batch is loaded first: where speculation is restricted, a load waits for all earlier stores.
    """
    end = builder.let(stop - (stop - start & _BATCH - 1))
    for low, high, size in (start, end, _BATCH), (end, stop, 1):
        with builder.loop(low, high, size) as first:
            batch, turns = [builder.let(word_at(first + step), "word") for step in range(size)], []
            for word in batch:
                digit = builder.let(digit_of(word), "digit")
                turns.append(builder.let(cursors[digit], "turn"))
                builder.store(cursors, digit, turns[-1] + 1)
            finish(first, [*zip(batch, map(as_index, turns))])


def _advance(builder: Builder, counts: Expression, at: Expression, placed: Symbol) -> None:
    """One step of the scan that turns counts into cursors."""
    counted = builder.let(counts[at], "counted")
    builder.store(counts, at, placed)
    builder.assign(placed, placed + counted)


def _scan(builder: Builder, counts: Expression, length: Expression, start: Expression) -> None:
    """Turns counts into cursors, by whole vectors. What lies past their length is never used."""
    lanes = _COUNTS * INT32.size // (element := counts.type.element).size
    everywhere, zeros = Constant(TRUE.type.vector(lanes), True), Constant(element.vector(lanes), 0)
    placed = builder.variable(splat(cast(start, element), lanes), "placed")
    with builder.loop(0, length, lanes) as at:
        sums = own = builder.let(Load(zeros.type, counts, at, everywhere), "counts")
        for step in (1 << power for power in range(lanes.bit_length() - 1)):
            sums = builder.let(sums + shuffle(zeros, sums, range(lanes - step, 2 * lanes - step)), "sums")
        builder.emit(Store(counts, at, placed + sums - own, everywhere))
        builder.assign(placed, placed + shuffle(sums, sums, [lanes - 1] * lanes))


def _swap(builder: Builder, one: Symbol, other: Symbol) -> None:
    kept = builder.let(one)
    builder.assign(one, other)
    builder.assign(other, kept)


def _ones(bits: Expression) -> Expression:
    return (as_index(1) << bits) - 1
