"""Stable sorting of entries by several keys, in linear time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.loop.builder import Builder
from sparsa.storage.radix_sort import scratch_words, sort_places


def is_sorted(keys: Sequence[Array]) -> bool:
    in_order = keys[-1][:-1] <= keys[-1][1:]
    for key in reversed(keys[:-1]):
        in_order = (key[:-1] < key[1:]) | ((key[:-1] == key[1:]) & in_order)
    return bool(in_order.all())


def sorting_order(keys: Sequence[Array], extents: Sequence[int]) -> Array | None:
    """The stable order that sorts by int64 keys, the first most significant. None if they are sorted."""
    # Trailing keys that are in order need no pass: a stable sort by the others keeps them so.
    unsorted = next((first for first in range(len(keys)) if is_sorted(keys[first:])), len(keys))
    if not unsorted:
        return None
    count = len(keys[0])
    if count < heuristics.FEWEST_FOR_NATIVE:
        return np.lexsort(keys[:unsorted][::-1])
    order, scratch = np.empty(count, np.int64), np.empty(scratch_words(count), np.int64)
    _sort(order, scratch, *(np.ascontiguousarray(key) for key in keys[:unsorted]), *extents[:unsorted])
    return order


@Routine
def _sort(builder: Builder, order: routine.Array, scratch: routine.Array, *rest: Any) -> None:
    keys, extents = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    sort_places(builder, [key.data for key in keys], extents, order.length, order.data, (), scratch.data)


def run_starts(keys: Sequence[Array], count: int) -> list[Array]:
    """For each prefix of sorted keys, the empty one first: whether an entry differs in it from the one before."""
    starts = [np.arange(count) == 0]
    for key in keys:
        differs = starts[-1].copy()
        differs[1:] |= key[1:] != key[:-1]
        starts.append(differs)
    return starts
