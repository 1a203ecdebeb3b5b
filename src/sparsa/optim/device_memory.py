"""Where a parameter's weights, and so its optimizer's state, lie when they are on a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.device_values import array_under, view_of
from sparsa.array.devices import gpu_of
from sparsa.array.parameter_base import ParameterBase
from sparsa.array.tensor import Tensor
from sparsa.backends.cuda.arrays import open_session, will_change
from sparsa.backends.cuda.dlpack import packed_strides
from sparsa.backends.cuda.driver import Device, open_device
from sparsa.backends.cuda.writable import HostWords, WritableArray
from sparsa.compiler.formats.levels import Array
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.optim.host_memory import HostMemory
from sparsa.transforms.jit import run_traced


class DeviceMemory(HostMemory):
    """It is taken whole, so no row is left to be initialised later."""

    def __init__(self, device: Device) -> None:
        self._device, self.name = device, device.name

    @staticmethod
    def of(ordinal: int) -> DeviceMemory:
        return DeviceMemory(open_device(ordinal))

    def shared_weights(self, array: Any) -> Any:
        return array if isinstance(array, WritableArray) else _shared(array)

    def placed(self, array: Array) -> Any:
        placed = WritableArray.zeros(self._device, array.shape, array.dtype)
        placed[:] = array
        return placed

    def words(self, array: Array) -> Array:
        return array.view(HostWords)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any], folder: str | None = None) -> tuple[Any, None]:
        if folder is not None:
            raise SparsaValueError(f"the state of a parameter on {self.name} stays there, not in a state_folder")
        return WritableArray.zeros(self._device, shape, dtype), None

    def fetched(self, value: Any) -> Any:
        if (ordinal := gpu_of(value)) is None:
            return value
        packed = value if isinstance(value, Tensor) else run_traced(lambda array: array, value)
        if isinstance(packed, Tensor):
            return packed.to("cpu").to_numpy()
        session = open_session(open_device(ordinal), [packed])
        with session:
            return session.download(session.view(packed, "the array"))

    def wait(self) -> None:
        with self._device:
            self._device.wait()


def _shared(array: Any) -> WritableArray:
    is_tensor, device = isinstance(array, Tensor), open_device(gpu_of(array) or 0)
    if isinstance(array, ParameterBase) or (is_tensor and not array._pattern.is_array):
        raise SparsaTypeError(f"a Parameter is made from a dense array, not from {array!r}")
    source = array.detach() if interop.is_torch(array) else array_under(array)
    will_change(source)
    session = open_session(device, [source])
    with session:
        view = view_of(array if is_tensor else source, "a parameter", session)
    assert view is not None
    view.require_writable("the array that a Parameter shares")
    strides = packed_strides(view.shape)
    if 0 not in view.shape and any(size > 1 and a != b for size, a, b in zip(view.shape, view.strides, strides)):
        raise SparsaValueError("on a GPU, a Parameter shares its array, which must be contiguous and row-major")
    return WritableArray(view.address, view.dtype, view.shape, strides, view.owner, device, source, session.stream)
