"""Keeps the results of preludes, and knows ids that come again by their contents. All programs share it."""

from __future__ import annotations

import collections
import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.backends.cpu.runtime.threads import atomic, count_tasks, even_share
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.graph.fingerprint import fingerprint
from sparsa.compiler.graph.passes.prelude import Prelude
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Expression, call, cast, not_equal, offset
from sparsa.compiler.loop.types import ADDRESS, INDEX, INT32
from sparsa.storage.pattern import Pattern, Stored

_SAMPLES = 8  # of an array, which tell most new ids from the old at once


@Routine
def _differ(builder: Builder, one: routine.Array, other: routine.Array, found: routine.Array) -> Expression:
    with builder.parallel(tasks := builder.let(count_tasks(one.length // 16, one.length, 1))) as task:
        start, stop = (builder.let(even_share(one.length, number, tasks)) for number in (task, task + 1))
        shares = (cast(offset(array.data, start), ADDRESS) for array in (one, other))
        with builder.when(not_equal(call("memcmp", INT32, *shares, stop - start), 0)):
            builder.evaluate(atomic("exchange", cast(found.data, INDEX.pointer), 0, 1))
    return found.data[0]


def _is_equal(array: Array, kept: Array) -> bool:
    if array.nbytes < heuristics.BYTES_TO_COMPARE_ON_THREADS or not array.flags.c_contiguous:
        return array.tobytes() == kept.tobytes()
    return not _differ(array.reshape(-1).view(np.uint8), kept.reshape(-1).view(np.uint8), np.zeros(1, np.int64))


class _Entry(NamedTuple):
    arrays: list[Array]
    results: Sequence[Any]
    bytes: int


class _Cache:
    """Ids that came only once make way for the next few, so minibatches hold little. Those that came again stay longer.

    Threads may lose each other's entries, but never see a wrong one.
    """

    def __init__(self) -> None:
        self._new: dict[Hashable, _Entry] = {}
        self._recurring: dict[Hashable, _Entry] = {}
        self._dropped: collections.deque[int] = collections.deque(maxlen=heuristics.MOST_KEPT_PRELUDES)

    def find(self, key: Hashable, arrays: Sequence[Array]) -> Sequence[Any] | None:
        entry = self._recurring.pop(key, None) or self._new.pop(key, None)
        if entry is None or not all(map(_is_equal, arrays, entry.arrays)):
            return None
        self._keep(key, entry)
        return entry.results

    def add(self, key: Hashable, entry: _Entry) -> None:
        if hash(key) in self._dropped:
            self._keep(key, entry)
            return
        self._new[key] = entry
        for old in list(self._new)[: -heuristics.MOST_NEW_PRELUDES]:
            self._new.pop(old, None)
            self._dropped.append(hash(old))

    def _keep(self, key: Hashable, entry: _Entry) -> None:
        self._recurring[key] = entry
        entries = list(self._recurring.items())
        sizes = [own.bytes for _, own in entries]
        room = max(heuristics.BYTES_OF_KEPT_PRELUDES, heuristics.MOST_NEW_PRELUDES * max(sizes[-8:], default=0))
        excess = sum(sizes) - room
        for number, (old, own) in enumerate(entries[:-1]):
            if excess <= 0 and len(entries) - number <= heuristics.MOST_KEPT_PRELUDES:
                break
            self._recurring.pop(old, None)
            excess -= own.bytes

    def clear(self) -> None:
        self._new, self._recurring = {}, {}


CACHE = _Cache()
_BY_PATTERN: weakref.WeakKeyDictionary[Pattern, _Cache] = weakref.WeakKeyDictionary()


class CachedPrelude:
    """`run` is the compiled body's."""

    def __init__(self, node: Prelude, places: Sequence[int], run: Callable[..., Sequence[Any] | None]) -> None:
        self._inputs, self._sizes, self._run = list(zip(places, node.inputs)), node.sizes, run
        self._name = hashlib.sha256(fingerprint(node.body, with_names=False).encode()).digest()

    def results(self, flat: Sequence[Any], held: Any) -> Sequence[Any] | None:
        """The program has accepted the arguments."""
        sizes = [source.read(flat) for source in self._sizes]
        key, arrays, given, patterns = [self._name, *sizes], [], list[Any](), []
        for place, operand in self._inputs:
            value = flat[place]
            if operand.structure is not None:
                patterns.append(held[operand])
                key.append(held[operand].identity)
                given += value, flat[place + 1]
            elif operand.by_value:
                key.append(value)
                given.append(value)
            else:
                key += value.shape, value.flat[:: value.size // _SAMPLES or 1].tobytes()
                arrays.append(value)
                given.append(value)
        # What follows from a pattern goes when the pattern does.
        cache = _BY_PATTERN.get(patterns[0]) or _BY_PATTERN.setdefault(patterns[0], _Cache()) if patterns else CACHE
        if (results := cache.find(tuple(key), arrays)) is None:
            copies = [array.copy() for array in arrays]
            if (results := self._run([*given, *sizes], patterns)) is not None:
                size = sum(map(_bytes, (*copies, *results)))
                cache.add(tuple(key), _Entry(copies, results, size))
        return results


def _bytes(value: Array | Stored) -> int:
    if not isinstance(value, Stored):
        return value.nbytes
    return sum(array.nbytes for level in value.pattern.parts[0].levels for array in level[2:] if array is not None)
