"""Tells whether a tensor's values have changed, as a rule without reading them.

A tensor's version misses writes through `.data`, NumPy and fused optimizers. But a storage that is marked as
copy-on-write loses the mark as soon as anything asks for a pointer to write through, and is not copied if no clone
is left. Only a pointer that was given out earlier escapes that, so while one may be alive, checksums are compared.
"""

from __future__ import annotations

import threading
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from sparsa.array.interop import memory_of
from sparsa.optim.shared_memory import count_holders
from sparsa.storage.checksums import checksum
from sparsa.system.virtual_memory import is_private_mapping
from sparsa.torch.tables import Table

_C: Any = torch._C
_is_marked, _address_of = _C._is_cow_tensor, _C._data_address
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__, Table.__torch_dispatch__
_LOCK = threading.RLock()  # PyTorch does not guard a storage against being marked from two threads


class _Memory:
    """What is known of one storage. Its `epoch` rises whenever it is marked anew."""

    def __init__(self) -> None:
        self.epoch, self.is_foreign, self.aliases = 0, False, weakref.WeakSet[Alias]()


_MEMORIES: Any = WeakIdKeyDictionary()


class Alias:
    """A tensor's memory and shape at one moment.

    It vouches that the tensor, and any others that are added to `tensors`, are only ever written through PyTorch.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.held = tensor.detach()
        self.tensors = [tensor, self.held]
        with _LOCK:
            self._register()

    def _register(self) -> None:
        self.memory: _Memory = _MEMORIES.setdefault(self.held.untyped_storage(), _Memory())
        self.memory.aliases.add(self)
        self.address = _address_of(self.held)

    def matches(self, tensor: torch.Tensor) -> bool:
        try:
            return self.held.is_set_to(tensor) and _address_of(self.held) == self.address
        except RuntimeError:  # it has another device or layout
            return False

    def array(self) -> Any:
        """For reading, while it `matches`. Unlike `numpy()`, this leaves the mark."""
        held = self.held
        empty, size = memory_of(held.new_empty(0)), held.element_size()
        if not held.numel():
            return empty.reshape(held.shape)
        data, strides = self.address + held.storage_offset() * size, tuple(step * size for step in held.stride())
        layout = {"data": (data, False), "shape": tuple(held.shape), "strides": strides, "typestr": empty.dtype.str}
        return np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}, owner=self)).view(empty.dtype)


def is_dense(tensor: Any) -> bool:
    """Whether it is a tensor with plain memory, of which there can be an `Alias`."""
    if not isinstance(tensor, torch.Tensor) or type(tensor).__torch_dispatch__ not in _PLAIN_DISPATCH:
        return False
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


class Stamp(Alias):
    """A tensor's values at one moment."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        with _LOCK:
            self._leave_file()
        self._epoch = self._mark()
        self._checksum = _checksum(self.held)

    @property
    def reads_values(self) -> bool:
        """Whether `is_current` has to."""
        return self._epoch is None

    def is_current(self, tensor: torch.Tensor) -> bool:
        if not self.matches(tensor):
            return False
        if _is_marked(self.held) and self._epoch == self.memory.epoch:
            return True
        epoch = self._mark()
        if _checksum(self.held) != self._checksum:
            return False
        self._epoch = epoch
        return True

    def _vouched(self) -> list[torch.Tensor] | None:
        """All the tensors on the storage, or None if some of them are unknown."""
        storage = self.held.untyped_storage()
        known = {id(t): t for alias in self.memory.aliases for t in alias.tensors if is_dense(t)}
        tensors = [tensor for tensor in known.values() if tensor.untyped_storage() is storage]
        return tensors if count_holders(self.held) == len(tensors) + 1 else None  # the storage's object counts too

    def _mark(self) -> int | None:
        """Gives the epoch, or None if a write could leave the mark."""
        with _LOCK:
            if not _is_marked(self.held):
                # `numpy()` makes a storage unresizable for good, and each array keeps a tensor of its own on it.
                if self.memory.is_foreign or not (self.held.untyped_storage().resizable() or self._vouched()):
                    return None
                self.memory.epoch += 1
                try:
                    torch._lazy_clone(self.held)
                except RuntimeError:  # the memory is NumPy's, a file's or another process's too
                    self.memory.is_foreign = True
                    return None
            return self.memory.epoch

    def _leave_file(self) -> None:
        """Weights that are mapped from a checkpoint cannot be marked, so they move to memory of PyTorch's own."""
        storage = self.held.untyped_storage()
        if storage.resizable() or not (tensors := self._vouched()) or not is_private_mapping(self.address):
            return
        moved, aliases = storage.clone(), list(self.memory.aliases)  # type: ignore[no-untyped-call]
        for tensor in tensors:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.new_empty(0).set_(moved, tensor.storage_offset(), tensor.shape, tensor.stride())
        for alias in aliases:
            alias._register()


def _checksum(tensor: torch.Tensor) -> bytes:
    return checksum(Alias(tensor.cpu().contiguous().view(-1).view(torch.uint8)).array())
