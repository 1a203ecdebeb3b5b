"""Stable sorting of entries by several keys, in linear time."""

from collections.abc import Sequence

import numpy as np

from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Expression, as_index

# Below this many entries NumPy is quick enough, and nothing has to be compiled.
FEWEST_FOR_NATIVE = 2048
_WORD_BITS = 63
_DIGIT_BITS = 12  # more buckets than this, and their write positions no longer stay in the cache


@Routine
def _counting_pass(
    builder: Builder,
    keys: routine.Array,
    order: routine.Array,
    shift: Expression,
    cursors: routine.Array,
    sorted_keys: routine.Array,
    sorted_order: routine.Array,
) -> None:
    """Sorts by one digit. `cursors` is zero, and has one entry for each value of the digit."""

    def digit_at(place: Expression) -> Expression:
        return builder.let((as_index(keys.data[place]) >> shift) & (cursors.length - 1))

    with builder.loop(0, keys.length) as place:
        digit = digit_at(place)
        builder.store(cursors.data, digit, cursors.data[digit] + 1)
    counts_to_starts(builder, cursors.data, cursors.length)
    with builder.loop(0, keys.length) as place:
        digit = digit_at(place)
        target = builder.let(cursors.data[digit])
        builder.store(cursors.data, digit, target + 1)
        builder.store(sorted_keys.data, target, keys.data[place])
        builder.store(sorted_order.data, target, order.data[place])


def counts_to_starts(builder: Builder, counts: Expression, length: Expression) -> None:
    """Emits an exclusive scan, in place."""
    total = builder.variable(counts[0] - counts[0], "total")
    with builder.loop(0, length) as place:
        count = builder.let(counts[place])
        builder.store(counts, place, total)
        builder.assign(total, total + count)


def _words(keys: Sequence[Array], extents: Sequence[int]) -> list[tuple[Array, int]]:
    """The keys packed into as few 63-bit words as hold them, each with its bit count."""
    words: list[tuple[Array, int]] = []
    for key, extent in zip(keys, extents):
        bits = max(extent - 1, 0).bit_length()
        if words and words[-1][1] + bits <= _WORD_BITS:
            words[-1] = (words[-1][0] << bits) | key, words[-1][1] + bits
        else:
            words.append((key, bits))
    return words


def _is_sorted(keys: Sequence[Array]) -> bool:
    in_order = keys[-1][:-1] <= keys[-1][1:]
    for key in reversed(keys[:-1]):
        in_order = (key[:-1] < key[1:]) | ((key[:-1] == key[1:]) & in_order)
    return bool(in_order.all())


def sorting_order(keys: Sequence[Array], extents: Sequence[int]) -> Array | None:
    """The stable order that sorts by int64 keys, the first most significant. None if they are sorted."""
    # Trailing keys that are in order need no pass: a stable sort by the others keeps them so.
    unsorted = next((first for first in range(len(keys)) if _is_sorted(keys[first:])), len(keys))
    if not unsorted:
        return None
    count = len(keys[0])
    if count < FEWEST_FOR_NATIVE:
        return np.lexsort(keys[:unsorted][::-1])
    order, spare_order, spare_word = np.arange(count), np.empty(count, np.int64), np.empty(count, np.int64)
    for word, bits in reversed(_words(keys[:unsorted], extents[:unsorted])):
        word = word[order]
        passes = max(1, -(-bits // _DIGIT_BITS))
        width = max(1, -(-bits // passes))
        for shift in range(0, bits, width):
            _counting_pass(word, order, shift, np.zeros(1 << width, np.int64), spare_word, spare_order)
            word, spare_word, order, spare_order = spare_word, word, spare_order, order
    return order


def run_starts(keys: Sequence[Array], count: int) -> list[Array]:
    """For each prefix of sorted keys, the empty one first: whether an entry differs in it from the one before."""
    starts = [np.arange(count) == 0]
    for key in keys:
        differs = starts[-1].copy()
        differs[1:] |= key[1:] != key[:-1]
        starts.append(differs)
    return starts
