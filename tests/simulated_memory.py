"""The simulator's memory, which remembers who touched each element and when, and so finds faults."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from sparsa.errors import CompilerError

Array = np.ndarray[Any, Any]
_NOBODY = 2**62


class DeviceFault(CompilerError):
    """A simulated kernel did something whose outcome on a GPU is undefined."""


class Clocks:
    """When each thread last passed a barrier with the threads around it. Threads are numbered across the grid."""

    def __init__(self, blocks: int, threads: int) -> None:
        self.threads, self.now = threads, 0
        self.ids = np.arange(blocks * threads)
        self._passed: dict[int, Array] = {}  # by the number of threads that the barrier joins

    def synchronise(self, width: int, active: Array) -> None:
        self.now += 1
        self._passed.setdefault(width, np.zeros(len(self.ids), np.int64))[active] = self.now

    def team(self, thread: Array, width: int) -> Array:
        """The first of the `width` threads that this one is among."""
        first: Array = thread - thread % self.threads % width
        return first

    def follows(self, thread: Array, lowest: Array, highest: Array, time: Array) -> Array:
        """Whether each thread is sure to run after what the threads from `lowest` to `highest` did at that time."""
        ordered: Array = (highest < 0) | ((lowest == thread) & (highest == thread))
        for width, passed in self._passed.items():
            team = self.team(thread, width)
            ordered |= (lowest >= team) & (highest < team + width) & (passed[thread] > time)
        return ordered

    def describe(self, thread: int) -> str:
        return f"thread {thread % self.threads} of block {thread // self.threads}"


class _Touches:
    """For each element, the span of the threads that touched it in one way since it was last ordered, and when."""

    def __init__(self, size: int) -> None:
        self.lowest, self.highest, self.time = np.full(size, _NOBODY), np.full(size, -1), np.zeros(size, np.int64)

    def precede(self, clocks: Clocks, threads: Array, places: Array) -> Array:
        return clocks.follows(threads, self.lowest[places], self.highest[places], self.time[places])

    def add(self, clocks: Clocks, threads: Array, places: Array) -> None:
        settled = places[self.precede(clocks, threads, places)]
        self.lowest[settled], self.highest[settled] = _NOBODY, -1
        np.minimum.at(self.lowest, places, threads)
        np.maximum.at(self.highest, places, threads)
        self.time[places] = clocks.now


class Region:
    """One allocation. `defined` marks the elements that hold a value; without it, all do."""

    def __init__(self, name: str, data: Array, defined: Array | None = None, address: int = 0) -> None:
        self.name, self.data, self.defined, self.address = name, data, defined, address
        self._touches: dict[str, _Touches] | None = None

    def watch(self, for_races: bool) -> None:
        """Starts a kernel, which follows all that went before it."""
        self._touches = {} if for_races else None

    def touch(self, kind: str, clocks: Clocks, threads: Array, places: Array) -> None:
        """`kind` is "read", "write" or "atomic"."""
        if self._touches is None:
            return
        if kind not in self._touches:
            self._touches[kind] = _Touches(len(self.data))
        for other, touches in self._touches.items():
            if other != kind or kind == "write":
                self._require_order(kind, other, touches, clocks, threads, places)
        self._touches[kind].add(clocks, threads, places)
        if kind == "write":  # by two threads at once
            self._require_order(kind, kind, self._touches[kind], clocks, threads, places)

    def _require_order(
        self, kind: str, other: str, touches: _Touches, clocks: Clocks, threads: Array, places: Array
    ) -> None:
        if not (ordered := touches.precede(clocks, threads, places)).all():
            thread, place = threads[~ordered][0], places[~ordered][0]
            rival = touches.lowest[place] if touches.lowest[place] != thread else touches.highest[place]
            raise DeviceFault(
                f"race on element {place} of {self.name}: no barrier lies between the {kind} by "
                f"{clocks.describe(thread)} and the {other} by {clocks.describe(rival)}"
            )


class Pointer(NamedTuple):
    """A thread may reach `size` elements from its `base`, and points `offset` beyond that."""

    region: Region
    size: int
    offset: Any = 0
    base: Any = 0

    def places(self, verb: str, clocks: Clocks, index: Array, mask: Array) -> tuple[Array, Array]:
        """The thread and the element of each access that the mask leaves on."""
        threads = np.nonzero(mask)[0]
        within = np.broadcast_to(self.offset + index, mask.shape)[mask]
        if (outside := (within < 0) | (within >= self.size)).any():
            raise DeviceFault(
                f"out of bounds: {clocks.describe(threads[outside][0])} {verb} element {within[outside][0]} "
                f"of {self.region.name}, which has {self.size}"
            )
        return threads, within if isinstance(self.base, int) else within + self.base[threads]
