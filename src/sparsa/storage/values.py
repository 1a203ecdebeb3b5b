"""A tensor's values: one per position for kernels, and one per entry for users."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from sparsa.compiler.formats.levels import Array
from sparsa.compiler.loop.types import NUMPY_DTYPES, bfloat16_dtype, is_bfloat16
from sparsa.errors import SparsaTypeError
from sparsa.storage.pattern import Pattern

_FLOAT64 = np.dtype(np.float64)
_STORED = frozenset(NUMPY_DTYPES)
_CONSTANT_ARRAYS: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
_WEIGHTS: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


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
    return array.flags.c_contiguous and array.dtype.isnative


def is_constant_array(value: object) -> bool:
    """Whether this very object is the values of a constant, so that its id can stand for its contents."""
    return value is not None and _CONSTANT_ARRAYS.get(id(value)) is value


def mark_as_weights(values: Array | None) -> None:
    """Lets the cost model choose a format for a constant's values, though that may take a compilation of its own."""
    if values is not None:
        _WEIGHTS[id(values)] = values


def are_weights(value: object) -> bool:
    return value is not None and _WEIGHTS.get(id(value)) is value


def aligned_empty(count: int, dtype: np.dtype[Any]) -> Array:
    """A flat array that starts on a cache line, so that no vector load of it straddles two."""
    room = np.empty(count * dtype.itemsize + 64, np.uint8)
    start = -room.ctypes.data % 64
    return room[start : start + count * dtype.itemsize].view(dtype)


def memory_owner(array: Array) -> object:
    """The object that an array and all its views have in common."""
    owner: Any = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    return owner


def copy_with_strides(array: Array) -> Array:
    """A copy that the programs compiled for the array's layout also take."""
    if array.flags.c_contiguous or array.flags.f_contiguous:
        return array.copy("K")
    low, high = byte_bounds(array)
    copy = np.ndarray(array.shape, array.dtype, np.empty(high - low, np.uint8), array.ctypes.data - low, array.strides)
    copy[...] = array
    return copy


class Values:
    """The values of a tensor, shared with its transposes. Subclasses keep them in PyTorch or on a GPU.

    Mostly `value_count` is all there is, and users get that very array. Where the pattern has padding, the user's
    array is strided, or a change must be noticed, the user holds `entries` instead and may change it at any
    time, so each use copies it to the positions. That ends when nobody else can reach it.
    """

    __slots__ = ("adopts", "arrays", "entries", "is_constant", "source", "stored")
    source: Any  # in a subclass, the other library's array

    def __init__(self, stored: Array | None, entries: Array | None = None, is_constant: bool = False) -> None:
        self.stored, self.entries, self.is_constant = stored, entries, is_constant
        self.adopts = False  # whether these are only counts of repeats, which take the other operand's dtype
        if is_constant and stored is not None:
            self.arrays: dict[Pattern, Array] = {}
            _CONSTANT_ARRAYS[id(stored)] = stored

    @property
    def has_values(self) -> bool:
        """False for all ones."""
        return self.stored is not None

    @property
    def dtype(self) -> np.dtype[Any]:
        return _FLOAT64 if self.stored is None else self.stored.dtype

    @property
    def gpu(self) -> int | None:
        """The number of the GPU that they are on."""
        return None

    @property
    def requires_grad(self) -> bool:
        return False

    def read(self, pattern: Pattern) -> Array | None:
        """What kernels read: a plain, contiguous, native array of one value a position. None for all ones."""
        return self.stored if self.entries is None else self.refreshed(pattern)

    def constant_array(self, pattern: Pattern, make: Callable[[], Array]) -> Array:
        """A dense constant as an array. It is the same object every time, so work on it can be found again."""
        if (array := self.arrays.get(pattern)) is None:
            array = self.arrays.setdefault(pattern, make())
            _CONSTANT_ARRAYS[id(array)] = array
        return array

    @classmethod
    def of_entries(cls, pattern: Pattern, entries: Array) -> "Values":
        """Shares an array of one value per entry."""
        if pattern.entry_positions is None and suits_kernels(entries):
            return cls(entries)
        return cls(np.zeros(pattern.value_count, entries.dtype.newbyteorder("=")), entries)

    def _references(self) -> int:
        return sys.getrefcount(self.entries)

    def refreshed(self, pattern: Pattern) -> Array | None:
        """The stored values, brought up to date with `entries`."""
        # Every view of an array that owns its memory refers to that array, so the count covers views too.
        unshared = self._references() <= _UNSHARED
        entries, stored = self.entries, self.stored
        if entries is not None and stored is not None:
            places = slice(None) if pattern.entry_positions is None else pattern.entry_positions
            if self.adopts and not np.array_equal(stored[places], entries):  # they are counts no longer
                self.adopts = False
            stored[places] = entries
            if unshared and entries.flags.owndata:
                self.entries = None
        return stored

    def lend(self, pattern: Pattern) -> Any:
        """One value per entry. Changes to it are seen, unless the tensor is constant or has no values."""
        if (entries := self.entries) is not None:
            return entries
        if self.stored is None:
            entries = np.ones(pattern.nnz)
        elif pattern.entry_positions is not None:
            entries = self.stored[pattern.entry_positions]
        elif self.adopts:
            entries = self.stored.copy()
        else:
            return self.stored
        if self.stored is None or self.is_constant:
            entries.setflags(write=False)
        else:
            self.stored, self.entries = self.stored.copy(), entries  # the old values may be the caller's array
        return entries


_UNSHARED = Values(None, np.zeros(1))._references()  # measured, since it varies with the Python version
