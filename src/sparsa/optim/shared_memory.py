"""Keeps the other users of a parameter's memory away from the rows that lag.

A catch-up would apply the steps that a row is owed to whatever was written there meanwhile. So a NumPy array is made
read-only while rows lag. Other libraries' arrays cannot be, so their rows lag only while nobody else holds them.
"""

from __future__ import annotations

import mmap
import sys
import weakref
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.compiler.formats.levels import Array


class SharedMemory:
    """A parameter's memory, as others can reach it."""

    is_private = False

    def is_exposed(self) -> bool:
        """Whether somebody can reach the memory in a way that `lock` does not stop."""
        return False

    def lock(self) -> None:
        """Rows lag from now on."""

    def unlock(self) -> None:
        """Every row is up to date."""

    def is_mapped(self) -> bool:
        """Whether a child process may share the memory, and not get a copy."""
        return False

    def is_intact(self) -> bool:
        """Whether the memory is still there: a file may have been cut short."""
        return True

    def write_back(self) -> None:
        """Sends the memory to its file, if it has one."""


class PrivateMemory(SharedMemory):
    is_private = True


class _Allocation:
    """The parameters on views of one NumPy array, which is `root`."""

    def __init__(self, root: Array) -> None:
        self.root = root
        self.users: weakref.WeakSet[_NumPyMemory] = weakref.WeakSet()
        self.locked: list[Array] = []  # each base comes before its views, as NumPy needs for unlocking
        self._export: memoryview | None = None

    def update_locks(self) -> None:
        for array in self.locked:
            array.flags.writeable = True
        wanted = [array for user in self.users if user.is_locked for array in user.chain]
        self.locked = [array for array in wanted if array.flags.writeable]
        for array in self.locked:
            array.flags.writeable = False
        # A map that is exported cannot be closed, which would leave the last catch-up nowhere to write.
        self._export = memoryview(self.root.base) if wanted and isinstance(self.root.base, mmap.mmap) else None


_ALLOCATIONS: weakref.WeakValueDictionary[int, _Allocation] = weakref.WeakValueDictionary()


class _NumPyMemory(SharedMemory):
    """`chain` runs from the array that has the memory to the view of it that the parameter was given."""

    def __init__(self, parameter: Any, chain: list[Array]) -> None:
        self.chain, self.is_locked, self.parameter = chain, False, weakref.ref(parameter)
        self._allocation = allocation = _ALLOCATIONS.setdefault(id(chain[0]), _Allocation(chain[0]))
        overlapping = [user for user in allocation.users if np.shares_memory(user.chain[-1], chain[-1])]
        self._overlapping: list[weakref.ref[Any]] = [user.parameter for user in overlapping]
        was_locked = bool(allocation.locked)
        for user in list(allocation.users):
            if (other := user.parameter()) is not None:
                other._settle()
        if was_locked and chain[0].flags.writeable:  # a view that was taken under the lock has inherited it
            parameter._weights.flags.writeable = True
        for user in overlapping:
            user._overlapping = [*(other for other in user._overlapping if other() is not None), self.parameter]
        allocation.users.add(self)

    def is_exposed(self) -> bool:
        return bool(self._overlapping) and any(other() is not None for other in self._overlapping)

    def lock(self) -> None:
        if not self.is_locked:
            self.is_locked = True
            self._allocation.update_locks()

    def unlock(self) -> None:
        if self.is_locked:
            self.is_locked = False
            self._allocation.update_locks()

    def is_mapped(self) -> bool:
        return self.chain[0].base is not None

    def is_intact(self) -> bool:
        root: Any = self.chain[0]
        if not (isinstance(root, np.memmap) and isinstance(file := root.base, mmap.mmap)):
            return True
        return not file.closed and file.size() >= root.offset + root.nbytes

    def write_back(self) -> None:
        if isinstance(root := self.chain[0], np.memmap):
            root.flush()


def count_holders(source: Any) -> int:
    """The tensors on a PyTorch tensor's storage, or the references to any other object. Only differences tell."""
    if interop.is_torch(source):
        return int(interop.torch()._C._storage_Use_Count(source.untyped_storage()._cdata))
    return sys.getrefcount(source)


def _is_borrowed(tensor: Any) -> bool:
    """Whether a CPU tensor lies in memory that PyTorch does not own, and so cannot clone lazily."""
    torch, storage = interop.torch(), tensor.untyped_storage()
    if storage.resizable() or torch._C._is_cow_tensor(tensor):
        return False
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return True
    storage.data_ptr()  # which takes off the clone's mark: `torch/writes.py` would read that as "unchanged"
    return False


class TorchMemory(SharedMemory):
    """`own` of the tensors on the storage are the parameter's."""

    def __init__(self, tensor: Any, own: int) -> None:
        self._storage, self._is_cpu = tensor.untyped_storage(), tensor.is_cpu
        self._is_borrowed = self._is_cpu and _is_borrowed(tensor)  # its owner's users cannot be counted
        self.own = own + 1  # the storage's Python object counts too
        self._references = sys.getrefcount(self._storage)

    def is_exposed(self) -> bool:
        return (
            self._is_borrowed
            or interop.torch()._C._storage_Use_Count(self._storage._cdata) > self.own
            or sys.getrefcount(self._storage) > self._references
            or (self._is_cpu and self._storage.is_shared())  # with other processes
        )


class _OtherMemory(SharedMemory):
    """`own` of the references to the source are the parameter's."""

    def __init__(self, source: Any, own: int) -> None:
        self._source, self._own = source, own + 2  # this object's, and the argument of `getrefcount`

    def is_exposed(self) -> bool:
        return sys.getrefcount(self._source) > self._own


class _UnlockableMemory(SharedMemory):
    """Under a NumPy array that could never be made writeable again, as that of a PyTorch tensor or a pickle."""

    def __init__(self, weights: Array) -> None:
        chain = _chain(weights)
        self._parts: list[SharedMemory] = [_OtherMemory(base, own=1) for base in chain[:-1]]  # each has its view
        if interop.is_torch(tensor := chain[0].base):
            self._parts.append(TorchMemory(tensor, own=2))  # that one, and the alias whose version is counted

    def is_exposed(self) -> bool:
        return any(part.is_exposed() for part in self._parts)

    def is_mapped(self) -> bool:
        return True


def _chain(array: Array) -> list[Array]:
    chain = [array]
    while isinstance(chain[0].base, np.ndarray):
        chain.insert(0, chain[0].base)
    return chain


def shared_memory(parameter: Any, source: Any, own: int) -> SharedMemory:
    """`own` is how much the parameter has added to `count_holders(source)`."""
    if interop.is_torch(source):
        return TorchMemory(source, own)
    if not isinstance(source, np.ndarray):
        return _OtherMemory(source, own)
    chain = _chain(source)
    try:
        chain[0].flags.writeable = chain[0].flags.writeable
    except ValueError:
        return _UnlockableMemory(parameter._weights)
    return _NumPyMemory(parameter, chain)
