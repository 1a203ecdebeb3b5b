"""A tensor's values, kept in a PyTorch tensor on the CPU or on a GPU."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.base import CURRENT_TRACE
from sparsa.compiler.formats.levels import Array
from sparsa.storage.pattern import Pattern
from sparsa.storage.permutation import ValuePermutation
from sparsa.storage.values import Values, checked_dtype


class TorchValues(Values):
    """`source` is the PyTorch tensor, and the movement that takes its elements to the positions, if one is needed.

    Each use goes back to that tensor, so an optimizer's step, a cast and `requires_grad_` are all followed.
    """

    __slots__ = ()
    source: tuple[Any, ValuePermutation | None]

    def __init__(self, tensor: Any, permutation: ValuePermutation | None = None) -> None:
        super().__init__(None)
        self.source = tensor, permutation if permutation and _moves(permutation) else None

    @classmethod
    def of_entries(cls, pattern: Pattern, entries: Any) -> TorchValues:
        return cls(entries, ValuePermutation(pattern, targets=pattern.entry_positions))

    @property
    def has_values(self) -> bool:
        return True

    @property
    def dtype(self) -> np.dtype[Any]:
        return checked_dtype(interop.numpy_dtype(self.source[0].dtype))

    @property
    def gpu(self) -> int | None:
        return int(self.source[0].get_device()) if self.source[0].is_cuda else None

    @property
    def version(self) -> int:
        return interop.version_of(self.source[0])

    @property
    def requires_grad(self) -> bool:
        return bool(self.source[0].requires_grad) or interop.is_recorded()

    def value_tensor(self) -> Any:
        """One value a position, by steps that autograd records."""
        tensor, permutation = self.source
        if type(tensor) is interop.torch().nn.Parameter and interop.recorder() == "torch.export":
            # The exporter has swapped the module's parameter for a fake one, which its converter remembers.
            tensor = interop.torch()._guards.detect_fake_mode().from_tensor(tensor, static_shapes=True)
        if interop.is_sparse_torch(tensor):
            tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        flat = tensor if tensor.ndim == 1 else tensor.reshape(-1)
        return flat.contiguous() if permutation is None else moved(flat, permutation)

    def read(self, pattern: Pattern) -> Array:
        stored: Array = interop.from_dense_torch(self.value_tensor())
        return stored

    def is_shared(self, pattern: Pattern) -> bool:
        """Whether the PyTorch tensor's elements are the entries, in their order."""
        tensor, permutation = self.source
        if interop.is_sparse_torch(tensor) or not (tensor.ndim == 1 or tensor.is_contiguous()):
            return False
        if permutation is None:
            return pattern.entry_positions is None
        return permutation.sources is None and permutation.runs is None and len(tensor.reshape(-1)) == pattern.nnz

    def entry_tensor(self, pattern: Pattern) -> Any:
        if self.is_shared(pattern):
            tensor = self.source[0]
            return tensor if tensor.ndim == 1 else tensor.view(-1)
        stored = self.value_tensor()
        return stored if pattern.entry_positions is None else stored[_as_indices(pattern.entry_positions, stored)]

    def lend(self, pattern: Pattern) -> Any:
        entries = self.entry_tensor(pattern)
        if self.requires_grad or entries.is_cuda:
            return entries
        array = interop.from_dense_torch(entries)
        if not self.is_shared(pattern):  # a write to it would be lost
            array.setflags(write=False)
        return array


def _moves(permutation: ValuePermutation) -> bool:
    return not (permutation.sources is None and permutation.runs is None and permutation.targets is None)


def _as_indices(places: Array, values: Any) -> Any:
    indices = interop.to_dense_torch(places.astype(np.int64, copy=False))
    return indices.to(values.device) if values.is_cuda else indices


def moved(values: Any, permutation: ValuePermutation) -> Any:
    """`ValuePermutation.apply` for a flat PyTorch tensor."""

    def placed(values: Any, places: Array, count: int) -> Any:
        return values.new_zeros(count).index_add(0, _as_indices(places, values), values)

    if (sources := permutation.sources) is not None:
        places = np.arange(len(values))[sources] if isinstance(sources, slice) else sources
        values = values[_as_indices(places, values)]
    if (runs := permutation.runs) is not None:
        values = placed(values, np.repeat(np.arange(len(runs)), np.diff(runs, append=len(values))), len(runs))
    return (
        values if permutation.targets is None else placed(values, permutation.targets, permutation.pattern.value_count)
    )


def untaped() -> AbstractContextManager[Any]:
    """For a look at a PyTorch tensor's shape and dtype through NumPy, which a trace would take for a read of values."""
    trace = CURRENT_TRACE.get()
    return nullcontext() if trace is None else trace.untaped()


def is_learned(source: Any) -> bool:
    """Whether it is a PyTorch tensor that needs a gradient. A frozen parameter counts, since it may be thawed."""
    if not interop.is_torch(source):
        return False
    return source.requires_grad or isinstance(source, interop.torch().nn.Parameter) or interop.is_recorded()


def following(source: Any, permutation: ValuePermutation) -> TorchValues:
    """The values of a new tensor. A leaf is what an optimizer changes, so it is sorted and merged at each use."""
    values = TorchValues(source, permutation)
    return values if source.is_leaf else TorchValues(values.value_tensor())
