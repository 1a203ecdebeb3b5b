"""Large arrays of zeros that cost memory only for the pages that are written."""

from __future__ import annotations

import contextlib
import math
import mmap
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.runtime.settings import describe_bytes, memory_limit
from sparsa.compiler.formats.levels import Array, ranges
from sparsa.errors import SparsaMemoryError
from sparsa.system import virtual_memory
from sparsa.system.virtual_memory import PAGE_BYTES

_SAMPLES = 256
_STRETCH = 1 << 25  # bytes, which are whole huge pages


class Pages:
    """`array` is in anonymous memory, or else in a nameless file in `folder`."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype[Any], folder: str | None = None) -> None:
        size = math.prod(shape) * dtype.itemsize
        self._map: mmap.mmap | None = None  # if it is anonymous
        self._may_grow_pages = False
        if size < heuristics.SMALLEST_MAPPED:
            self.array: Array = np.zeros(shape, dtype)
            return
        if folder is not None:
            with tempfile.TemporaryFile(dir=folder) as file:
                memory = virtual_memory.map_zeros(size, file)
        else:
            try:
                memory = self._map = virtual_memory.map_zeros(size)
            except (OSError, OverflowError):
                wanted = describe_bytes(size)
                raise SparsaMemoryError(f"there is no address space, or paging file, for {wanted} of rows") from None
        self.array = np.frombuffer(memory, np.uint8).view(dtype).reshape(shape)
        self._start_small()

    def _advise(self, advice: int) -> None:
        virtual_memory.advise(self.array.ctypes.data, self.array.nbytes, advice)

    def _start_small(self) -> None:
        if virtual_memory.HAS_HUGE_PAGES and self._map and len(self._map) >= heuristics.SMALLEST_FOR_HUGE_PAGES:
            self._advise(virtual_memory.SMALL_PAGES)
            self._may_grow_pages = 2 * len(self._map) <= memory_limit()

    def _whole_pages(self) -> tuple[Array, Array]:
        """A row of words for each, and the bytes after the last."""
        own = self.array.reshape(-1).view(np.uint8)
        end = len(own) // PAGE_BYTES * PAGE_BYTES
        return own[:end].view(np.uint64).reshape(-1, PAGE_BYTES // 8), own[end:]

    def _share_in_use(self) -> float:
        pages, _ = self._whole_pages()
        # Unseeded, or it would find just the rows that a caller drew with the same seed. No result depends on it.
        return float(pages[np.random.default_rng().integers(len(pages), size=_SAMPLES)].any(axis=1).mean())

    def grow_pages_if_full(self, is_first_step: bool = False) -> None:
        """Huge pages make scattered rows faster. Once many of the pages are in use, the rest soon will be.

        Another thread does the move, so that no step pauses. But if the first step alone used that many pages, each
        later one would fault on as many again, so the first step does the move itself.
        """
        least = heuristics.FIRST_SHARE_FOR_HUGE_PAGES if is_first_step else heuristics.SHARE_FOR_HUGE_PAGES
        if not self._may_grow_pages or (share := self._share_in_use()) < least:
            return
        self._may_grow_pages = False
        self._advise(virtual_memory.HUGE_PAGES)
        if is_first_step and share < 1:
            _collapse(weakref.ref(self))
            return
        with contextlib.suppress(RuntimeError):  # with no thread to spare, the system does it in its own time
            threading.Thread(target=_collapse, args=[weakref.ref(self)], name="sparsa-pages", daemon=True).start()

    def clear(self) -> None:
        self._start_small()  # first, since the system then refuses a move that is under way
        if self._map is not None and virtual_memory.discard(self._map):
            return
        pages, rest = self._whole_pages()
        rest[...] = 0
        # Only pages that hold something are written, since the others take no room.
        for start in range(0, len(pages), height := _STRETCH // PAGE_BYTES):
            stretch = pages[start : start + height]
            stretch[stretch.any(axis=1)] = 0

    def touched_rows(self, start: int, stop: int) -> Array | None:
        """Those of these rows that may not be zero, found without reading them. None if the system cannot say."""
        if self._map is None:
            return None
        length, address = self.array.strides[0], self.array.ctypes.data
        first, last = (address + start * length) // PAGE_BYTES, (address + stop * length - 1) // PAGE_BYTES
        used = virtual_memory.pages_in_use(first, last + 1 - first)
        if used is None or 2 * len(used) > last + 1 - first:
            return None
        places = used * PAGE_BYTES - address
        lows, highs = np.maximum(places // length, start), np.minimum((places + PAGE_BYTES - 1) // length + 1, stop)
        lows[1:] = np.maximum(lows[1:], highs[:-1])  # a row may lie on two pages
        return ranges(lows, highs - lows)


def _collapse(pages: weakref.ref[Pages]) -> None:
    """Moves to huge pages a stretch at a time, until the array is dropped or cleared."""
    done = 0
    while (own := pages()) and not own._may_grow_pages and done < own.array.nbytes:
        start = own.array.ctypes.data + done
        length = min(_STRETCH - start % _STRETCH, own.array.nbytes - done)
        virtual_memory.advise(start, length, virtual_memory.COLLAPSE)
        done += length
