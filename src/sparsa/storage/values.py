"""A tensor's values: one per slot for kernels, and one per entry for users."""

import sys
from typing import Any

import numpy as np

from sparsa.errors import SparsaTypeError
from sparsa.formats.levels import Array
from sparsa.loop.types import NUMPY_DTYPES, bfloat16_dtype, is_bfloat16
from sparsa.storage.pattern import Pattern

_STORED = frozenset(NUMPY_DTYPES)


def checked_dtype(dtype: Any, name: str = "dtype") -> np.dtype[Any]:
    """One of the types that tensors store, in native byte order."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        return bfloat16_dtype()
    try:
        result: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError):
        raise SparsaTypeError(f"{name} {dtype!r} is not a NumPy type") from None
    result = result if result.isnative else result.newbyteorder("=")
    if result not in _STORED and not is_bfloat16(result):
        names = ", ".join(map(str, NUMPY_DTYPES))
        raise SparsaTypeError(f"{name} is {result}, and a tensor stores one of {names} or bfloat16")
    return result


def suits_kernels(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


class Values:
    """The values of a tensor, shared with its transposes.

    Mostly `slots` is all there is, and users get that very array. Where the pattern has padding, or the
    user's array is strided, the user holds `entries` instead and may change it at any time, so each use
    copies it to the slots. That ends when nobody else can reach it.
    """

    __slots__ = ("adopts", "entries", "is_constant", "slots")

    def __init__(self, slots: Array | None, entries: Array | None = None, is_constant: bool = False) -> None:
        self.slots, self.entries, self.is_constant = slots, entries, is_constant
        self.adopts = False  # whether these are only counts of repeats, which take the other operand's dtype

    @classmethod
    def of_entries(cls, pattern: Pattern, entries: Array) -> "Values":
        """Shares an array of one value per entry."""
        if pattern.entry_slots is None and suits_kernels(entries):
            return cls(entries)
        return cls(np.zeros(pattern.slots, entries.dtype.newbyteorder("=")), entries)

    def _references(self) -> int:
        return sys.getrefcount(self.entries)

    def refreshed(self, pattern: Pattern) -> Array | None:
        """The slots, brought up to date with `entries`."""
        # Every view of an array that owns its memory refers to that array, so the count covers views too.
        unshared = self._references() <= _UNSHARED
        entries, slots = self.entries, self.slots
        if entries is not None and slots is not None:
            slots[slice(None) if pattern.entry_slots is None else pattern.entry_slots] = entries
            if unshared and entries.flags.owndata:
                self.entries = None
        return slots

    def lend(self, pattern: Pattern) -> Array:
        """One value per entry. Changes to it are seen, unless the tensor is constant or has no values."""
        if (entries := self.entries) is not None:
            return entries
        if self.slots is not None and pattern.entry_slots is None:
            return self.slots
        entries = np.ones(pattern.nnz) if self.slots is None else self.slots[pattern.entry_slots]
        if self.slots is None or self.is_constant:
            entries.setflags(write=False)
        else:
            self.slots, self.entries = self.slots.copy(), entries  # the old slots may be the caller's array
        return entries


_UNSHARED = Values(None, np.zeros(1))._references()  # measured, since it varies with the Python version
