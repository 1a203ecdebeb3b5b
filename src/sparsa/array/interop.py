"""Dense PyTorch tensors as NumPy arrays and back, unless PyTorch is following their values."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from sparsa.array.base import CURRENT_TRACE
from sparsa.array.dynamo import hide_from_dynamo
from sparsa.backends.cpu.runtime.support import share_threads_with
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.loop.types import bfloat16_dtype, is_bfloat16
from sparsa.errors import MissingExtraError, SparsaTypeError, SparsaValueError
from sparsa.storage.values import checked_dtype, memory_owner


class _Thread(threading.local):
    is_inside = False  # of `unrecorded`


_THREAD = _Thread()


def is_scipy(source: object) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(source)


def is_torch(source: object) -> bool:
    if (module := sys.modules.get("torch")) is None:
        return False
    hide_from_dynamo()
    return isinstance(source, module.Tensor)


@functools.cache
def torch() -> Any:
    """PyTorch, once its tensors pass in or out. From then on, kernels run on its threads.

    Merely loading it is not enough: its team takes microseconds longer to start a job than Sparsa's own.
    """
    try:
        module = importlib.import_module("torch")
    except ImportError:
        raise MissingExtraError('this needs PyTorch; in a clone of Sparsa, run: pip install ".[torch]"') from None
    share_threads_with(module._C.__file__)
    return module


def recorder() -> str | None:
    """What is following PyTorch's operators just now, other than its backward pass. It would not see Sparsa's."""
    module = sys.modules["torch"]
    if CURRENT_TRACE.get() is not None:
        return "a traced function's tape"
    if _THREAD.is_inside:
        return None
    if module._C._is_tracing():
        return "torch.jit.trace"
    if module._C._are_functorch_transforms_active():
        return "torch.func"
    if module.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    return "torch.export" if module.compiler.is_exporting() else None


def wants_gradient(source: Any) -> bool:
    """Whether this is a PyTorch tensor that expects a gradient of whatever is now computed from it."""
    return is_torch(source) and ((source.requires_grad and torch().is_grad_enabled()) or is_recorded())


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For the inside of an operator that PyTorch records as a whole. Captured tensors are read as they are."""
    was_inside, _THREAD.is_inside = _THREAD.is_inside, True
    try:
        with torch().utils._python_dispatch._disable_current_modes(), torch()._C._DisableFuncTorch():
            yield
    finally:
        _THREAD.is_inside = was_inside


def is_recorded() -> bool:
    """Whether PyTorch follows its tensors' values, which NumPy must then not read."""
    return CURRENT_TRACE.get() is None and recorder() is not None


def captured_while_recording() -> SparsaTypeError:
    return SparsaTypeError(
        "PyTorch cannot record a tensor that a traced function uses without being given it; pass it as an argument "
        "of a jitted function"
    )


def is_batched(tensor: Any) -> bool:
    functorch = torch()._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor) and not functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return bool(functorch.is_batchedtensor(tensor))


def autocast(result: Any) -> Any:
    """A dense product in the dtype that PyTorch's own would have. It was summed in float32."""
    module = torch()
    if isinstance(result, module.Tensor) and result.dtype == module.float32:
        if module.is_autocast_enabled(kind := "cpu" if result.is_cpu else result.device.type):
            return result.to(module.get_autocast_dtype(kind))
    return result


def is_sparse_torch(source: Any) -> bool:
    return is_torch(source) and source.layout != sys.modules["torch"].strided


def numpy_dtype(dtype: Any) -> Any:
    """A PyTorch dtype's name, and anything else as it is."""
    return str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype


def from_dense_torch(source: Any) -> Any:
    """A NumPy array that shares a dense PyTorch tensor's memory, and anything else as it is."""
    if not is_torch(source):
        return source
    if not is_recorded():
        if _THREAD.is_inside and (torch()._C._functorch.is_functorch_wrapped_tensor(source) or source._python_dispatch):
            raise captured_while_recording()
        return _memory_of(source)
    is_ids = not (source.is_floating_point() or source.is_complex() or is_batched(source))
    if is_ids and recorder() not in ("torch.export", "torch.jit.trace"):  # they have no derivative
        return memory_of(source)
    raise SparsaTypeError(f"{recorder()} cannot follow a tensor through this function; call it inside sa.jit")


def for_kernels(source: Any) -> Any:
    """As `from_dense_torch`, except that a tensor on a GPU, which kernels read as it is, is only detached."""
    return source.detach() if getattr(source, "is_cuda", False) else from_dense_torch(source)


def as_torch(result: Any) -> Any:
    """A dense result of a call on what `for_kernels` gave. An autograd function must not give a view."""
    return to_dense_torch(result) if type(result) is np.ndarray else result.detach()


def version_of(tensor: Any) -> int:
    """It rises with each change in place, except that an inference tensor has none."""
    return 0 if tensor.is_inference() else int(tensor._version)


def zeros_like(tensor: Any) -> Any:
    """An array to trace with, in place of a PyTorch tensor whose sizes may be symbols. Its pages are never touched."""
    shape = [size.node.hint or 2 if isinstance(size, torch().SymInt) else int(size) for size in tensor.shape]
    return np.zeros(shape, checked_dtype(numpy_dtype(tensor.dtype)))


def outline_of(source: Any) -> Any:
    """Zeros for a recorded tensor, by which to check its shape and dtype. Anything else stays as it is."""
    return zeros_like(source) if is_torch(source) and is_recorded() else source


def memory_of(source: Any) -> Any:
    """A dense PyTorch tensor's, whatever follows the tensor."""
    if not torch()._C._are_functorch_transforms_active():
        return _memory_of(source)
    with torch()._C._DisableFuncTorch():
        return _memory_of(torch().func.debug_unwrap(source))


def _memory_of(source: Any) -> Any:
    if source.device.type != "cpu" or source.layout != torch().strided:
        raise SparsaTypeError(f"expected a dense tensor on the CPU, not one of {source.layout} on {source.device}")
    checked_dtype(numpy_dtype(source.dtype), "the PyTorch tensor's dtype")
    source = source.detach().resolve_conj().resolve_neg()
    is_brain_float = source.dtype == torch().bfloat16
    return source.view(torch().int16).numpy().view(bfloat16_dtype()) if is_brain_float else source.numpy()


def to_dense_torch(array: Array) -> Any:
    """A PyTorch tensor that shares an array's memory if it can."""
    flags = array.flags
    if not (flags.carray and array.size > 1) and (not flags.writeable or min(array.strides, default=0) < 0):
        array = array.copy()
    if array.dtype.kind == "V" and is_bfloat16(array.dtype):  # the kind is far quicker to test
        return torch().from_numpy(array.view(np.int16)).view(torch().bfloat16)
    return torch().from_numpy(array)


def clone_with_strides(tensor: Any, strides: tuple[int, ...] | None = None) -> Any:
    """A copy that autograd records, and that the programs compiled for these strides, or its own, also take."""
    strides = strides or tensor.stride()
    own = tensor[tuple(slice(None if step else 1) for step in strides)] if 0 in strides else tensor
    copy = own.new_empty_strided(own.shape, strides).copy_(own)
    return copy if own is tensor else copy.expand(tensor.shape)


def tensor_under(array: Any) -> Any:
    """The PyTorch tensor whose memory a NumPy array views, if there is one."""
    return owner if is_torch(owner := memory_owner(array)) else None


def value_array(source: Any, name: str, dtype: Any = None) -> Array:
    """A plain array of a type that tensors store. It shares the source's memory unless it is cast."""
    hide_from_dynamo()
    if type(source) is not np.ndarray:
        if isinstance(source, np.ma.MaskedArray):
            raise SparsaTypeError(f"{name} is a masked array, whose mask would be lost; call its filled(0)")
        source = from_dense_torch(source)
        try:
            source = np.asarray(source)
        except RuntimeError as error:  # PyTorch's, for a tensor in a list
            raise SparsaTypeError(
                f"{name} holds tensors that require a gradient; join them with torch.stack"
            ) from error
        except ValueError:
            raise SparsaValueError(f"{name} has rows of different lengths") from None
    array: Array = source
    if dtype is not None and (array.dtype.kind in "biufc" or is_bfloat16(array.dtype)):
        return array.astype(dtype, copy=False)
    checked_dtype(array.dtype, f"the dtype of {name}")
    return array
