"""Index arrays on a GPU. They never change, so each is copied once, and stays for as long as the original lives."""

from __future__ import annotations

import weakref

import numpy as np

from sparsa.backends.cuda.driver import Array, Device, Memory
from sparsa.storage.pattern import Pattern

_COPIES: dict[tuple[int, Device], Memory] = {}


def address_of(array: Array | None, device: Device) -> int:
    if array is None:
        return 0
    if (memory := _COPIES.get(key := (id(array), device))) is None:
        memory = _COPIES.setdefault(key, device.upload(array))
        memory.lend()
        weakref.finalize(array, _COPIES.pop, key, None).atexit = False
    return memory.address


def words_of(pattern: Pattern, device: Device) -> list[int]:
    """The longest row; then as in a handle, the shape, five words a level and two a permuted dimension."""
    if (words := pattern.derived.get(device)) is None:
        offsets = pattern.parts[0].levels[1].offsets if len(pattern.parts[0].levels) > 1 else None
        words = [0 if offsets is None else int(np.diff(offsets).max(initial=0)), *pattern.shape]
        for part in pattern.parts:
            for level in part.levels:
                arrays = level.offsets, level.lengths, level.coordinates
                words += level.size, level.width, *(address_of(array, device) for array in arrays)
            words += (
                address_of(array, device) for dimension in sorted(part.orders) for array in part.orders[dimension]
            )
        pattern.derived[device] = words
    return words
