"""Arrays on a GPU: whose they are, on which stream a call runs, and where its results come from."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np

from sparsa.cuda import dlpack
from sparsa.cuda.dlpack import View
from sparsa.cuda.driver import DEFAULT_STREAM, Array, Device, Memory
from sparsa.cuda.writable import WritableArray
from sparsa.errors import SparsaMemoryError, SparsaTypeError, SparsaValueError


class OwnArray:
    """A packed array in Sparsa's own memory. It is written on the default stream."""

    def __init__(self, memory: Memory, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.memory, self.dtype, self.shape = memory, dtype, shape

    def reshape(self, shape: tuple[int, ...]) -> OwnArray:
        return OwnArray(self.memory, self.dtype, shape)

    def view_for(self, stream: int) -> View:
        if stream not in (DEFAULT_STREAM, dlpack.LEGACY_STREAM):
            self.memory.lend()
            self.memory.device.order(DEFAULT_STREAM, stream)
        return View(self.memory.address, self.dtype, self.shape, dlpack.packed_strides(self.shape), self.memory)


class Session:
    """One call's device and stream. Without PyTorch or CuPy, those are the default stream and Sparsa's own memory."""

    def __init__(self, device: Device) -> None:
        self.device, self.stream = device, DEFAULT_STREAM
        self._exits = ExitStack()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Its other methods are called within this."""
        with self._scope(), self.device.current(), self._exits:
            yield

    def owns(self, array: object) -> bool:
        """Whether the array is ordered on this stream already."""
        return False

    def _scope(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def empty(self, count: int, dtype: np.dtype[Any]) -> tuple[Any, int]:
        """A flat array, and its address."""
        memory = Memory(self.device, count * dtype.itemsize)
        return OwnArray(memory, dtype, (count,)), memory.address

    def view(self, array: Any, name: str) -> View:
        """Whatever has been queued to write the array runs before this stream's next work."""
        if isinstance(array, OwnArray):
            return array.view_for(self.stream)
        if isinstance(array, WritableArray):
            self._exits.enter_context(self.device.table_lock)
            array.use_on(self.stream)
            if array.source is not None and not self.owns(array.source):
                self.view(array.source, name)
            return array
        if torch := _library_of(array, "torch", "Tensor"):
            if array.requires_grad and torch.is_grad_enabled():
                raise SparsaTypeError(
                    f"{name} requires a gradient, which would not reach it on a GPU; detach() it, and use sparsa.grad"
                )
            if array.layout != torch.strided:
                raise SparsaTypeError(
                    f'{name} is a sparse PyTorch tensor on a GPU; pass sparsa.asarray({name}.cpu()).to("cuda")'
                )
            array = array.detach().resolve_neg()
        stream = dlpack.NO_ORDERING if self.owns(array) else self.stream or dlpack.LEGACY_STREAM
        view = dlpack.read_capsule(array.__dlpack__(stream=stream), name)
        if view.address % view.dtype.itemsize:
            raise SparsaValueError(f"{name} is not aligned to the size of its elements; pass a copy")
        if not self.owns(array):  # its library would reuse its memory without regard to this stream
            self._exits.callback(self.device.wait, self.stream)
        return view

    def download(self, view: View) -> Array:
        """Of a packed array. It waits for the stream."""
        array = np.empty(view.shape, view.dtype)
        self.device.download(view.address, array, self.stream)
        return array


class _TorchSession(Session):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.torch = sys.modules["torch"]
        self.stream = self.torch.cuda.current_stream(device.ordinal).cuda_stream

    def owns(self, array: object) -> bool:
        return isinstance(array, self.torch.Tensor)

    def _scope(self) -> AbstractContextManager[Any]:
        return self.torch.cuda.device(self.device.ordinal)  # type: ignore[no-any-return]

    def empty(self, count: int, dtype: np.dtype[Any]) -> tuple[Any, int]:
        try:
            array = self.torch.empty(count, dtype=getattr(self.torch, dtype.name), device=self.device.name)
        except self.torch.cuda.OutOfMemoryError:
            raise SparsaMemoryError(f"the GPU has no room for {count * dtype.itemsize:,} bytes") from None
        return array, array.data_ptr()


class _CupySession(Session):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.cupy = sys.modules["cupy"]
        with self._scope():
            self.stream = self.cupy.cuda.get_current_stream().ptr

    def owns(self, array: object) -> bool:
        return isinstance(array, self.cupy.ndarray)

    def _scope(self) -> AbstractContextManager[Any]:
        return self.cupy.cuda.Device(self.device.ordinal)  # type: ignore[no-any-return]

    def empty(self, count: int, dtype: np.dtype[Any]) -> tuple[Any, int]:
        try:
            array = self.cupy.empty(count, dtype)
        except MemoryError:
            raise SparsaMemoryError(f"the GPU has no room for {count * dtype.itemsize:,} bytes") from None
        return array, array.data.ptr


def _library_of(array: object, name: str, kind: str) -> Any:
    module = sys.modules.get(name)
    return module if module is not None and isinstance(array, getattr(module, kind)) else None


def open_session(device: Device, arrays: Iterable[object]) -> Session:
    """The first of the arrays that is PyTorch's or CuPy's decides."""
    for array in arrays:
        if _library_of(array, "torch", "Tensor"):
            return _TorchSession(device)
        if _library_of(array, "cupy", "ndarray"):
            return _CupySession(device)
    return Session(device)
