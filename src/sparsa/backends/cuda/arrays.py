"""Arrays on a GPU: whose they are, on which stream a call runs, and where its results come from."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from sparsa.backends.cuda import dlpack
from sparsa.backends.cuda.dlpack import View
from sparsa.backends.cuda.driver import DEFAULT_STREAM, Array, Device, Memory
from sparsa.backends.cuda.writable import WritableArray
from sparsa.errors import SparsaMemoryError, SparsaTypeError, SparsaValueError
from sparsa.storage.values import checked_dtype


class OwnArray:
    """A packed array in Sparsa's own memory. It is first written on the default stream."""

    def __init__(self, memory: Memory, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.memory, self.dtype, self.shape = memory, dtype, shape

    def reshape(self, shape: tuple[int, ...]) -> OwnArray:
        return OwnArray(self.memory, self.dtype, shape)

    def view_for(self, stream: int) -> View:
        device = self.memory.device
        if stream not in (DEFAULT_STREAM, dlpack.LEGACY_STREAM):
            self.memory.lend()
            device.order(DEFAULT_STREAM, stream)
        if self.memory.changes_in_place:
            device.order(device.joining_stream, stream)
        return View(self.memory.address, self.dtype, self.shape, dlpack.packed_strides(self.shape), self.memory)


def will_change(array: object) -> None:
    """To be said before an array is viewed for writing. Another library orders the uses of its own arrays."""
    if isinstance(array, OwnArray):
        array.memory.changes_in_place = True


class Session:
    """One call's device and stream. Without PyTorch or CuPy, those are the default stream and Sparsa's own memory.

    Its methods are called in a `with` of it.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.stream = device, DEFAULT_STREAM
        self._locks, self._must_wait = 0, False

    def __enter__(self) -> Self:
        self.device.__enter__()
        if self.stream != DEFAULT_STREAM:
            self.device.streams_in_use.append(self.stream)
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if self.stream != DEFAULT_STREAM:  # now, since its owner may destroy the stream after the call
                self.device.order(self.stream, self.device.joining_stream)
            if self._must_wait:
                self.device.wait(self.stream)
        finally:
            if self.stream != DEFAULT_STREAM:
                self.device.streams_in_use.remove(self.stream)
            for _ in range(self._locks):
                self.device.table_lock.release()
            self._locks, self._must_wait = 0, False
            self.device.__exit__()

    def owns(self, array: object) -> bool:
        """Whether the array is ordered on this stream already."""
        return False

    def empty(self, count: int, dtype: np.dtype[Any]) -> tuple[Any, int]:
        """A flat array, and its address."""
        memory = Memory(self.device, count * dtype.itemsize)
        return OwnArray(memory, dtype, (count,)), memory.address

    def view(self, array: Any, name: str) -> View:
        """Whatever has been queued to write the array runs before this stream's next work."""
        if isinstance(array, OwnArray):
            return array.view_for(self.stream)
        if isinstance(array, WritableArray):
            self._locks += self.device.table_lock.acquire()
            array.use_on(self.stream)
            if array.source is not None and not self.owns(array.source):
                self.view(array.source, name)
            return array
        if (torch := _library_of(array, "torch", "Tensor")) and array.layout != torch.strided:
            raise SparsaTypeError(
                f'{name} is a sparse PyTorch tensor on a GPU; pass sparsa.asarray({name}.cpu()).to("cuda")'
            )
        view = self._read(array, name)
        if view.address % view.dtype.itemsize:
            raise SparsaValueError(f"{name} is not aligned to the size of its elements; pass a copy")
        return view

    def _read(self, array: Any, name: str) -> View:
        if _library_of(array, "torch", "Tensor"):
            array = array.detach().resolve_neg()
        if self.owns(array):
            return dlpack.read(array, dlpack.NO_ORDERING, name)
        self._must_wait = True  # its library would reuse its memory without regard to this stream
        return dlpack.read(array, self.stream or dlpack.LEGACY_STREAM, name)

    def download(self, view: View) -> Array:
        """Of a packed array. It waits for the stream."""
        array = np.empty(view.shape, view.dtype)
        self.device.download(view.address, array, self.stream)
        return array


class TorchSession(Session):
    """PyTorch's current stream and its allocator. In a backward pass, that stream is the forward pass's."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.torch = sys.modules["torch"]
        # The public way makes an object, which takes as long as a launch.
        if raw_stream := getattr(self.torch._C, "_cuda_getCurrentRawStream", None):
            self.stream = raw_stream(device.ordinal)
        else:
            self.stream = self.torch.cuda.current_stream(device.ordinal).cuda_stream

    def owns(self, array: object) -> bool:
        return isinstance(array, self.torch.Tensor)

    def _read(self, array: Any, name: str) -> View:
        """PyTorch's attributes are ten times faster than DLPack, which also refuses all but the current GPU."""
        if not self.owns(array):
            return super()._read(array, name)
        array, dtype = array.resolve_neg().resolve_conj(), _numpy_type(array.dtype)
        return View(array.data_ptr(), dtype, tuple(array.shape), array.stride(), array)

    def empty(self, count: int, dtype: np.dtype[Any]) -> tuple[Any, int]:
        try:
            array = self.torch.empty(count, dtype=_torch_type(self.torch, dtype), device=self.device.ordinal)
        except self.torch.cuda.OutOfMemoryError:
            raise SparsaMemoryError(f"the GPU has no room for {count * dtype.itemsize:,} bytes") from None
        return array, array.data_ptr()


class _CupySession(Session):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.cupy = sys.modules["cupy"]
        self.stream = self.cupy.cuda.get_current_stream(device.ordinal).ptr

    def owns(self, array: object) -> bool:
        return isinstance(array, self.cupy.ndarray)

    def empty(self, count: int, dtype: np.dtype[Any]) -> tuple[Any, int]:
        try:
            with self.cupy.cuda.Device(self.device.ordinal):
                array = self.cupy.empty(count, dtype)
        except MemoryError:
            raise SparsaMemoryError(f"the GPU has no room for {count * dtype.itemsize:,} bytes") from None
        return array, array.data.ptr


@functools.cache
def _torch_type(torch: Any, dtype: np.dtype[Any]) -> Any:
    return getattr(torch, dtype.name)


@functools.cache
def _numpy_type(dtype: Any) -> np.dtype[Any]:
    return checked_dtype(str(dtype).removeprefix("torch."), "the PyTorch tensor's dtype")


def _library_of(array: object, name: str, kind: str) -> Any:
    module = sys.modules.get(name)
    return module if module is not None and isinstance(array, getattr(module, kind)) else None


def open_session(device: Device, arrays: Iterable[object]) -> Session:
    """The first of the arrays that is PyTorch's or CuPy's decides."""
    for array in arrays:
        if _library_of(array, "torch", "Tensor"):
            return TorchSession(device)
        if _library_of(array, "cupy", "ndarray"):
            return _CupySession(device)
    return Session(device)
