"""Tensors whose values are on a GPU."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from sparsa.cuda import dlpack
from sparsa.cuda.arrays import OwnArray, Session, open_session
from sparsa.cuda.driver import Device, open_device
from sparsa.cuda.residence import words_of
from sparsa.errors import ScheduleError, SparsaTypeError, SparsaValueError
from sparsa.formats.format import AnyFormat, dense_format, is_dense
from sparsa.formats.levels import Array
from sparsa.formats.parser import as_format
from sparsa.frontend import foreign
from sparsa.frontend.arithmetic import OPERATORS, Arithmetic
from sparsa.frontend.devices import gpu_of
from sparsa.frontend.jit import run_traced
from sparsa.frontend.tensor import Tensor
from sparsa.storage.convert import dense_pattern
from sparsa.storage.pattern import Pattern
from sparsa.storage.values import checked_dtype


class _Elsewhere:
    """Stands for the values, so that whatever would read them on the CPU fails."""

    def __init__(self, device: Device) -> None:
        self.name = device.name

    def __getattr__(self, attribute: str) -> NoReturn:
        raise SparsaTypeError(f'the tensor is on {self.name}, and this needs its values on the CPU; call its to("cpu")')


class DeviceTensor(Tensor):
    """The pattern is on both sides. `_data` is a packed array of its slots, of any library's, or None for all ones.

    A plain array always has `_data`.
    """

    __slots__ = ("_adopts", "_data", "_device", "_dtype")
    _data: Any
    _device: Device
    _dtype: np.dtype[Any]
    _adopts: bool

    @staticmethod
    def on(device: Device, pattern: Pattern, data: Any, dtype: np.dtype[Any], adopts: bool = False) -> DeviceTensor:
        tensor = object.__new__(DeviceTensor)
        tensor._pattern, tensor._values = pattern, _Elsewhere(device)  # type: ignore[assignment]
        tensor._device, tensor._data, tensor._adopts = device, data, adopts
        tensor._dtype = np.dtype(np.float64) if data is None else dtype
        return tensor

    def _on_pattern(self, pattern: Pattern) -> DeviceTensor:
        return DeviceTensor.on(self._device, pattern, self._data, self._dtype, self._adopts)

    @contextmanager
    def _session(self, *arrays: Any) -> Iterator[Session]:
        session = open_session(self._device, arrays)
        with session:
            yield session

    def _view(self, session: Session, name: str) -> dlpack.View:
        """Of its slots; or if it is a plain array, of that."""
        view = session.view(self._data, name)
        if not self._pattern.is_array:
            return view
        return dlpack.View(view.address, view.dtype, self._pattern.shape, _strides_of(self._pattern), view.owner)

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def to(self, device: Any) -> Tensor:
        if parse_device(device, self._device.ordinal) == self._device.ordinal:
            return self
        values = None
        if self._data is not None:
            with self._session(self._data) as session:
                values = session.download(session.view(self._data, "values")).reshape(-1)
        tensor = Tensor._of(self._pattern, values)
        tensor._values.adopts = self._adopts
        return moved(tensor, device)

    def item(self) -> Any:
        """Its one element, as a Python number. This waits for the GPU."""
        if self.size != 1:
            raise SparsaValueError(f"item needs a tensor of one element, not one of shape {self.shape}")
        return self.to("cpu").to_numpy().item()

    def _require_plain_slots(self) -> None:
        if self._pattern.entry_slots is not None:
            raise SparsaTypeError(
                'on a GPU, the values of a padded format are read and replaced only under jit, or after to("cpu")'
            )

    @property
    def values(self) -> Any:
        """A dense tensor on the same device that shares them."""
        self._require_plain_slots()
        if self._data is None:
            raise SparsaTypeError("the tensor stores no values; give it some with with_values")
        return DeviceTensor.on(self._device, dense_pattern((self.nnz,)), self._data, self._dtype)

    @values.setter
    def values(self, values: Any) -> None:
        raise SparsaTypeError("values cannot be replaced: use A.with_values(v)")

    def with_values(self, values: Any) -> Tensor:
        if values is None:
            return self.pattern
        if isinstance(values, Arithmetic) and not isinstance(values, Tensor):  # it is being traced
            return OPERATORS["with_values"](self, values)  # type: ignore[no-any-return]
        self._require_plain_slots()
        if gpu_of(values) != self._device.ordinal:
            raise SparsaValueError(f"the tensor is on {self.device}, and values is on {device_name(values)}")
        is_tensor = isinstance(values, DeviceTensor)
        if is_tensor and not values._pattern.is_array:
            raise SparsaTypeError("values must be a dense array")
        data = values._data if is_tensor else values
        with self._session(data) as session:
            view = values._view(session, "values") if is_tensor else session.view(values, "values")
        if view.shape != (self.nnz,):
            raise SparsaValueError(f"values has shape {view.shape}, and the tensor stores {self.nnz} entries")
        if view.strides != (1,) and self.nnz > 1:
            raise SparsaValueError("on a GPU, values must be contiguous")
        return DeviceTensor.on(self._device, self._pattern, data, view.dtype)

    @property
    def pattern(self) -> Tensor:
        return moved(Tensor._of(self._pattern, None), self.device)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def transpose(self, *axes: Any) -> Tensor:
        return self._on_pattern(Tensor._of(self._pattern, None).transpose(*axes)._pattern)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        dtype = checked_dtype(foreign.numpy_dtype(dtype))
        is_same = not copy and self._data is not None and dtype == self._dtype
        return self if is_same else OPERATORS["astype"](self, dtype)

    def copy(self) -> Tensor:
        return self if self._data is None else self.astype(self._dtype)

    def asformat(self, format: str | AnyFormat) -> Tensor:
        if (wanted := as_format(format, self.ndim)) == self.format:
            return self
        if is_dense(self.format) and wanted != dense_format(range(self.ndim)):
            raise ScheduleError('converting a dense tensor has no GPU schedule. Convert it after to("cpu").')
        return OPERATORS["asformat"](self, format)  # type: ignore[no-any-return]

    def reshape(self, *shape: Any) -> Tensor:
        return run_traced(lambda tensor: tensor.reshape(*shape), self)  # type: ignore[no-any-return]

    def __getitem__(self, key: Any) -> Any:
        return indexed(self, key) if is_dense(self.format) else run_traced(lambda tensor: tensor[key], self)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._device.ordinal

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> object:
        if not self._pattern.is_array:
            raise BufferError("only a dense tensor can be shared through DLPack; share a sparse one's values")
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(f'a tensor on {self.device} is shared in place; to copy it, call its to("cpu")')
        with self._session(self._data) as session:
            view = self._view(session, "the tensor")
            if isinstance(self._data, OwnArray):
                self._data.memory.lend()
            if stream != dlpack.NO_ORDERING and (stream or dlpack.LEGACY_STREAM) != (
                session.stream or dlpack.LEGACY_STREAM
            ):
                self._device.order(session.stream, stream or dlpack.LEGACY_STREAM)
        return dlpack.write_capsule(view, self._device.ordinal)

    def __bool__(self) -> bool:
        raise SparsaTypeError(f"the tensor is on {self.device}; call its item(), which waits for the GPU")

    def __copy__(self) -> Tensor:
        return self._on_pattern(self._pattern)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.copy()

    def __repr__(self) -> str:
        values = "no values" if self._data is None else f"dtype={self.dtype}"
        format = self.format.name or str(self.format)
        return f"Tensor(shape={self.shape}, nnz={self.nnz}, {values}, format={format!r}, device={self.device!r})"


def _strides_of(pattern: Pattern) -> tuple[int, ...]:
    """Of a plain array."""
    if (strides := pattern.derived.get("strides")) is None:
        order = [coordinate.base.dimension for coordinate in pattern.format.coordinates]  # type: ignore[union-attr]
        packed = dlpack.packed_strides(tuple(pattern.shape[dimension] for dimension in order))
        strides = pattern.derived["strides"] = tuple(packed[order.index(d)] for d in range(len(order)))
    return strides


def indexed(array: Any, key: Any) -> Any:
    """Part of a dense array. Places and bounds are arguments, or each row or batch would be compiled for."""
    items = key if isinstance(key, tuple) else (key,)

    def numbers_in(item: Any) -> list[Any]:
        if isinstance(item, slice):
            return [item.start, item.stop]
        return [item] if isinstance(item, int | np.integer) and item >= 0 else []  # an id cannot count from the end

    def rebuilt(item: Any, numbers: list[Any]) -> Any:
        if isinstance(item, slice):
            return slice(numbers[0], numbers[1], item.step)
        return numbers[0] if numbers else item

    return run_traced(lambda array, given: array[tuple(map(rebuilt, items, given))], array, [*map(numbers_in, items)])


def downloaded(value: Any) -> Any:
    """A copy on the CPU of any library's array that is on a GPU, and anything else as it is."""
    if (ordinal := gpu_of(value)) is None:
        return value
    packed = run_traced(lambda array: array, value)
    if isinstance(packed, DeviceTensor):
        return packed.to("cpu")
    session = open_session(open_device(ordinal), [packed])
    with session:
        return session.download(session.view(packed, "the array"))


def device_name(value: object) -> str:
    return "cpu" if (ordinal := gpu_of(value)) is None else f"cuda:{ordinal}"


def parse_device(device: Any, usual: int = 0) -> int | None:
    """A GPU's number, or None for the CPU. It may be PyTorch's `device`."""
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]{1,9}))?", str(device))):
        raise SparsaValueError(f'a device is "cpu", "cuda" or "cuda:N", not {device!r}')
    return None if match[0] == "cpu" else int(match[1] or usual)


def moved(tensor: Tensor, name: Any) -> Tensor:
    """A tensor on the CPU, on this device."""
    if (ordinal := parse_device(name)) is None:
        return tensor
    device, pattern = open_device(ordinal), tensor._pattern
    values: Array | None = tensor._slot_values()
    if values is None and pattern.is_array:
        values = np.ones(pattern.slots)
    with device:
        words_of(pattern, device)
        data = None if values is None else OwnArray(device.upload(values), values.dtype, values.shape)
    return DeviceTensor.on(device, pattern, data, tensor.dtype, tensor._values.adopts)
