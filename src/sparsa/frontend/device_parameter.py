"""Parameters whose weights, and so whose optimizer's state, are on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa.cuda.arrays import open_session
from sparsa.cuda.dlpack import packed_strides
from sparsa.cuda.driver import open_device
from sparsa.cuda.writable import HostWords, WritableArray
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.formats.levels import Array
from sparsa.frontend import foreign
from sparsa.frontend.device_values import array_under, parse_device, view_of
from sparsa.frontend.devices import gpu_of
from sparsa.frontend.indexing import expanded_key
from sparsa.frontend.jit import run_traced
from sparsa.frontend.parameters import Parameter, require_float, starts_with_rows
from sparsa.frontend.selecting import getitem
from sparsa.frontend.shared_memory import count_holders, shared_memory
from sparsa.frontend.tensor import Tensor
from sparsa.frontend.tracing import CURRENT
from sparsa.lower.tables import Layout
from sparsa.runtime.settings import require_memory


class DeviceParameter(Parameter):
    """Its memory is taken whole, so none of its rows is left to be drawn."""

    __slots__ = ()
    _weights: Any  # a `WritableArray`

    def __init__(self, array: Any) -> None:
        holders = count_holders(array)
        weights = array if isinstance(array, WritableArray) else _shared(array)
        require_float(weights.dtype)
        rows: Any = weights.reshape(weights.shape or (1,))
        self._start(array, rows, not weights.shape)
        if not isinstance(array, WritableArray):
            del weights  # whose references to the array would count as this parameter's
            own = count_holders(array) - holders
            self._shared = shared_memory(self, array, own)

    @property
    def device(self) -> str:
        return str(self._weights.device.name)

    def _placed(self, array: Array) -> Any:
        placed = WritableArray.zeros(self._weights.device, array.shape, array.dtype)
        placed[:] = array
        return placed

    def _words(self, array: Array) -> Array:
        return array.view(HostWords)

    def _zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any], folder: str | None) -> tuple[Any, None]:
        if folder is not None:
            raise SparsaValueError(f"the state of {self!r} stays on its GPU, so it cannot be kept in a state_folder")
        return WritableArray.zeros(self._weights.device, shape, dtype), None

    def _settle(self, draws: bool = False) -> None:
        """It waits, so that any stream may then read the shared array."""
        super()._settle(draws)
        with self._weights.device:
            self._weights.device.wait()

    def _read(self, rows: Array, layout: Layout, arrays: Sequence[Array], numbers: tuple[int, ...]) -> list[Array]:
        found: list[Any] = super()._read(self._placed(rows), layout, arrays, numbers)
        return [tensor.to("cpu").to_numpy() for tensor in found]

    def _catch_up(self, rows: Array) -> None:
        super()._catch_up(self._placed(rows))

    def _clear(self) -> None:
        for start, stop in self._blocks():
            self._weights[start:stop] = 0

    def to_numpy(self) -> Array:
        return super().to_numpy() if CURRENT.get() else np.asarray(self._weights)  # which raises

    def _whole(self) -> Any:
        return self[...]

    def __getitem__(self, key: Any) -> Any:
        return getitem(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not CURRENT.get():
            key, value = tuple(map(downloaded, key if isinstance(key, tuple) else (key,))), downloaded(value)
        super().__setitem__(key, value)

    def _assign(self, key: Any, value: Any) -> None:
        items = [None] if self._is_scalar else expanded_key(key, self.ndim)
        rows = self._rows(items[0] if starts_with_rows(items) else slice(None))
        if not starts_with_rows(items):
            shape = self.shape
        elif isinstance(items[0], slice):
            shape, key = (len(rows), *self.shape[1:]), (slice(None), *items[1:])
        else:
            given, (rows, places) = rows.shape, np.unique(rows, return_inverse=True)
            shape, key = (len(rows), *self.shape[1:]), (places.reshape(given), *items[1:])
        self._catch_up(rows)
        block = self._weights[rows]
        block.reshape(shape)[key] = value
        self._weights[rows] = block

    def __bool__(self) -> bool:
        return bool(float(self)) if self.size == 1 else super().__bool__()

    def __repr__(self) -> str:
        return f"Parameter(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"


def downloaded(value: Any) -> Any:
    """A copy on the CPU of any library's array that is on a GPU, and anything else as it is."""
    if (ordinal := gpu_of(value)) is None:
        return value
    packed = run_traced(lambda array: array, value)
    if isinstance(packed, Tensor):
        return packed.to("cpu")
    session = open_session(open_device(ordinal), [packed])
    with session:
        return session.download(session.view(packed, "the array"))


def _shared(array: Any) -> WritableArray:
    is_tensor, device = isinstance(array, Tensor), open_device(gpu_of(array) or 0)
    if isinstance(array, Parameter) or (is_tensor and not array._pattern.is_array):
        raise SparsaTypeError(f"a Parameter is made from a dense array, not from {array!r}")
    source = array.detach() if foreign.is_torch(array) else array_under(array)
    session = open_session(device, [source])
    with session:
        view = view_of(array if is_tensor else source, "a parameter", session)
    assert view is not None
    strides = packed_strides(view.shape)
    if 0 not in view.shape and any(size > 1 and a != b for size, a, b in zip(view.shape, view.strides, strides)):
        raise SparsaValueError("on a GPU, a Parameter shares its array, which must be contiguous and row-major")
    return WritableArray(view.address, view.dtype, view.shape, strides, view.owner, device, source, session.stream)


def moved(parameter: Parameter, name: Any) -> Parameter:
    if (ordinal := parse_device(name, gpu_of(parameter) or 0)) == gpu_of(parameter):
        return parameter
    shape, dtype = parameter._weights.shape, parameter.dtype
    if ordinal is None:
        require_memory(f"a copy of {parameter!r}", parameter.size * dtype.itemsize, "copy some of its rows instead")
    weights: Any = (
        np.empty(shape, dtype) if ordinal is None else WritableArray.zeros(open_device(ordinal), shape, dtype)
    )
    parameter._copy_into(weights)
    return Parameter(weights.reshape(parameter.shape))
