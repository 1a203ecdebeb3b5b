"""Writes the result of an operator in place, such as `*=`, to the caller's array or tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.devices import gpu_of
from sparsa.array.tensor import Tensor, array_order
from sparsa.array.torch_values import TorchValues
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.tracing.guards import arrays_in

_ADVICE = "write x = x * y in place of x *= y"


def require_apart(operands: Sequence[Any], written: Sequence[int]) -> None:
    """A program reads each operand as it was before the call, where Python would see a change through an alias."""
    arrays = [[a for a in arrays_in(operand) if isinstance(a, np.ndarray)] for operand in operands]
    for number in written:
        others = (array for other, own in enumerate(arrays) if other != number for array in own)
        if any(np.shares_memory(array, other) for other in others for array in arrays[number]):
            raise SparsaValueError(
                f"the function changes argument {number} in place, and that shares memory with another operand; "
                f"pass a copy, or {_ADVICE}"
            )


def mark_changed(array: Any) -> None:
    """So that PyTorch's backward pass notices, if it has kept the tensor whose memory this is."""
    if (tensor := array if interop.is_torch(array) else interop.tensor_under(array)) is not None:
        interop.torch().autograd.graph.increment_version(tensor)


def assign(target: Any, new: Any) -> None:
    """`new` has the target's shape and dtype, and its pattern if it is not a plain array."""
    if isinstance(target, Tensor):
        _assign_tensor(target, new)
    elif interop.is_scipy(target) or interop.is_sparse_torch(target) or not hasattr(target, "dtype"):
        raise SparsaTypeError(f"a {type(target).__name__} cannot be changed in place; use sa.asarray, or {_ADVICE}")
    elif interop.is_torch(target):
        target.copy_(interop.to_dense_torch(new) if isinstance(new, np.ndarray) else new)
    elif gpu_of(target) is not None:
        target[...] = new
    else:
        _assign_array(np.asarray(target), new)


def _assign_array(target: Any, new: Any) -> None:
    if not target.flags.writeable:
        raise SparsaValueError(f"the array is read-only, so it cannot be changed in place; {_ADVICE}")
    if interop.wants_gradient(new):
        raise SparsaTypeError(f"a NumPy array cannot hold a result that requires a gradient; {_ADVICE}")
    mark_changed(target)
    target[...] = interop.from_dense_torch(new)


def _assign_tensor(target: Tensor, new: Any) -> None:
    pattern, values = target._pattern, target._values
    if values.is_constant:
        raise SparsaValueError(f"a constant cannot be changed in place; {_ADVICE}")
    if values.gpu is not None and type(values) is not TorchValues:
        if new.requires_grad if isinstance(new, Tensor) else interop.wants_gradient(new):
            raise SparsaTypeError(f"a tensor on a GPU cannot take in a result that requires a gradient; {_ADVICE}")
        order = array_order(new._pattern) if isinstance(new, Tensor) and pattern.is_array else range(target.ndim)
        if pattern.is_array and [*array_order(pattern)] != [*order]:
            raise SparsaTypeError(f"on a GPU, a dense tensor changes in place only if it is row-major; {_ADVICE}")
        source, dtype = (new._values.source, new.dtype) if isinstance(new, Tensor) else (new, target.dtype)
        values.overwrite(source, dtype)  # type: ignore[attr-defined]
        return
    if isinstance(new, Tensor):
        entries = new.values
        entries = entries._values.source if isinstance(entries, Tensor) else entries  # as on a GPU
    else:
        order = array_order(pattern)
        entries = (new.permute(order) if interop.is_torch(new) else new.transpose(order)).reshape(-1)
    if type(values) is TorchValues:
        if not values.is_shared(pattern):
            raise SparsaTypeError(
                f"the tensor's values follow from a PyTorch tensor that it had to rearrange; change that, or {_ADVICE}"
            )
        assign(values.entry_tensor(pattern), entries)
        return
    if not values.has_values:
        values.stored = np.zeros(pattern.value_count, target.dtype)
    own = target.values
    _assign_array(own, entries.detach() if interop.is_torch(entries) else entries)
    if interop.wants_gradient(entries):
        # The transposes share this object, so it changes its class, and they get the gradient too.
        source = TorchValues.of_entries(pattern, interop.to_dense_torch(own).copy_(entries)).source
        values.__class__, values.source, values.stored, values.entries = TorchValues, source, None, None
    values.adopts = False
