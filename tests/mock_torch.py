"""A device for a PyTorch that was built without CUDA, whose tensors lie in the memory of `mock_cuda`'s driver.

The tensors are PyTorch's own, with its storages, views, versions and autograd, whose backward pass runs on the device's
thread. As on a GPU, the process cannot read their addresses, and an operator refuses to mix them with the CPU's. An
operator waits for the current stream alone, and then runs on the CPU. Only the device's name tells it from "cuda".

PyTorch cannot forget a device, so this is installed in a process of its own.
"""

import contextlib
import functools
import types

import mock_cuda
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from sparsa.backends.cuda import dlpack

NAME = "simulated"
_EXTENSION = 12  # DLPack's kDLExtDev, which PyTorch takes for its spare type of device
# By the prefix of a layout's dispatch key, the operators that touch no element, whose CPU kernels serve any device.
_ON_METADATA = {
    "": "as_strided view _reshape_alias unfold is_set_to set_.source_Tensor set_.source_Storage_storage_offset",
    "Sparse": """_indices _values indices values _nnz sparse_dim dense_dim is_coalesced _coalesced_
        _sparse_coo_tensor_with_dims_and_tensors _sparse_coo_tensor_with_dims""",
    "SparseCsr": "crow_indices col_indices values _nnz sparse_dim dense_dim empty.memory_format",
}
_MAY_MIX = "copy_", "index", "index_put_", "_index_put_impl_"
state = types.SimpleNamespace(mock=None, stream=0, libraries=[])


class _Allocation:
    def __init__(self, size):
        self.address, self.mock, self.stream = state.mock.allocate(size), state.mock, state.stream

    def __del__(self):
        self.mock.cuMemFreeAsync(self.address, self.stream)


def _empty_strided(size, stride, *, dtype=None, **_):
    dtype = dtype or torch.get_default_dtype()
    span = 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride))
    memory = _Allocation(count := max(span * dtype.itemsize, 16))
    capsule = dlpack.write_capsule(dlpack.View(memory.address, np.dtype(np.uint8), (count,), (1,), memory), 0)
    dlpack._opened(capsule)[0].device_type = _EXTENSION
    storage = torch._C._from_dlpack(capsule).untyped_storage()
    return torch._C._acc.create_empty_tensor((0,), dtype).set_(storage, 0, size, stride)


def _empty(size, *, dtype=None, memory_format=None, **_):
    return _empty_strided(size, torch.empty(size, device="meta", memory_format=memory_format).stride(), dtype=dtype)


def _is_there(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _parts(tensor):
    if tensor.is_sparse:
        return tensor._indices(), tensor._values()
    return tensor.crow_indices(), tensor.col_indices(), tensor.values()


def _like(tensor, move):
    """A sparse tensor, with its arrays moved."""
    parts = [*map(move, _parts(tensor))]
    options = {"size": tensor.shape, "device": parts[0].device, "check_invariants": False}
    if tensor.is_sparse:
        return torch.sparse_coo_tensor(*parts, is_coalesced=tensor.is_coalesced(), **options)
    return torch.sparse_csr_tensor(*parts, **options)


def _on_cpu(value, part=0):
    """A tensor on the same memory; or with a `part` of 1, on the flags that say which bytes have been written."""
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    if not _is_there(value):
        return value
    if value.layout != torch.strided:
        return _like(value, _on_cpu)
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    storage, size = value.untyped_storage(), value.element_size()
    raw = torch.from_numpy(state.mock.bytes_at(storage.data_ptr(), storage.nbytes() // size * size)[part])
    if part:
        strides = [step * size for step in value.stride()]
        return raw.as_strided((*value.shape, size), (*strides, 1), value.storage_offset() * size)
    return raw.view(value.dtype).as_strided(value.shape, value.stride(), value.storage_offset())


def _written(tensor):
    if _is_there(tensor) and tensor.layout == torch.strided and tensor.numel():
        _on_cpu(tensor, 1).fill_(True)
    return tensor


def _on_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        return _like(value, _on_device)
    value = value.contiguous() if 0 in value.stride() else value
    _on_cpu(copy := _empty_strided(value.shape, value.stride(), dtype=value.dtype)).copy_(value)
    return _written(copy)


def _replace(tensor, new):
    """For an operator that has resized the tensor that it writes."""
    if tensor.layout == torch.strided:
        tensor.set_(_on_device(new))
    else:
        tensor.data = _on_device(new)


def _run(operator, *arguments, **keywords):
    name, schema = operator.overloadpacket.__name__, operator._schema
    tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
    if name not in _MAY_MIX and any(not _is_there(tensor) and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
    given = {**dict(zip((own.name for own in schema.arguments), arguments)), **keywords}
    changed = tree_leaves([given.get(own.name) for own in schema.arguments if own.is_write])
    state.mock.drain(state.stream)
    for tensor in tensors:
        if _is_there(tensor) and tensor.layout == torch.strided and not any(tensor is other for other in changed):
            is_written = not tensor.numel() or _on_cpu(tensor, 1)[..., 0].all()
            assert is_written, f"{operator} reads memory that nothing has written"
    aliases = {id(tensor): _on_cpu(tensor) for tensor in tensors}
    moved = tree_map(lambda leaf: aliases[id(leaf)] if id(leaf) in aliases else _on_cpu(leaf), (arguments, keywords))
    result = operator(*moved[0], **moved[1])
    for tensor in filter(_is_there, changed):
        if tensor.layout != torch.strided or aliases[id(tensor)].shape != tensor.shape:
            _replace(tensor, aliases[id(tensor)])
        _written(tensor)
    originals = {id(aliases[id(tensor)]): tensor for tensor in changed if tensor is not None}
    return tree_map(lambda leaf: originals[id(leaf)] if id(leaf) in originals else _on_device(leaf), result)


def _resize(tensor, size, *, memory_format=None):
    return tensor if tuple(size) == tensor.shape else tensor.set_(_empty(size, dtype=tensor.dtype))


_ALLOCATING = {"empty.memory_format": _empty, "empty_strided": _empty_strided, "resize_": _resize}


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _as_on_cpu(name, prefix):
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, f"{prefix}CPU"))
    return functools.partial(_operator(name).redispatch, keys)


def _to_copy(tensor, *, device=None, dtype=None, **_):
    """Of a sparse tensor, which PyTorch's own would move by steps that have no kernel here."""
    return _like(tensor, lambda part: part.to(device, dtype if part.is_floating_point() else None, copy=True))


@contextlib.contextmanager
def on_stream(number):
    before, state.stream = state.stream, number
    try:
        yield
    finally:
        state.stream = before


@functools.cache
def install():
    """Gives the mock of the driver."""
    state.mock = mock_cuda.install(pytest.MonkeyPatch())
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    everything, own = state.libraries = [torch.library.Library(name, "IMPL") for name in ("_", "aten")]
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for key in "PrivateUse1", "AutogradPrivateUse1":  # so that `module.to` keeps its parameters, as it does for CUDA
        own.impl("_has_compatible_shallow_copy_type", lambda old, new: old.layout == new.layout, key)
    for prefix, names in _ON_METADATA.items():
        kernels = {name: _as_on_cpu(name, prefix) for name in names.split()}
        own_kernels = *torch._C._dispatch_get_registrations_for_dispatch_key(f"{prefix}CPU"), "aten::copy_"
        for name in (name.removeprefix("aten::") for name in own_kernels if name.startswith("aten::")):
            kernels.setdefault(name, functools.partial(_run, _operator(name)))
        for name, kernel in (kernels | ({"_to_copy": _to_copy} if prefix else _ALLOCATING)).items():
            own.impl(name, kernel, f"{prefix}PrivateUse1")
    torch.Tensor.is_cuda = property(_is_there)
    torch._C._cuda_getCurrentRawStream = lambda ordinal: state.stream
    return state.mock
