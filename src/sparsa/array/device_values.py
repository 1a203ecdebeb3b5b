"""A tensor's values, kept on a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from sparsa.array.devices import device_name, gpu_of, parse_device
from sparsa.array.tensor import Tensor, array_order
from sparsa.backends.cuda import dlpack
from sparsa.backends.cuda.arrays import OwnArray, Session, open_session
from sparsa.backends.cuda.device_cache import words_of
from sparsa.backends.cuda.driver import Device, open_device
from sparsa.compiler.formats.levels import Array
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.storage.conversion import dense_pattern
from sparsa.storage.pattern import Pattern
from sparsa.storage.values import Values


class DeviceValues(Values):
    """`source` is a packed array of the stored values, of any library's, or None for all ones. A plain array always has
    one.

    The tensor's pattern is on both sides.
    """

    __slots__ = ("_dtype", "device")

    def __init__(self, device: Device, source: Any, dtype: np.dtype[Any], adopts: bool = False) -> None:
        super().__init__(None)
        self.device, self.source, self.adopts = device, source, adopts
        self._dtype = np.dtype(np.float64) if source is None else dtype

    @property
    def has_values(self) -> bool:
        return self.source is not None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def gpu(self) -> int:
        return self.device.ordinal

    def read(self, pattern: Pattern) -> NoReturn:
        raise SparsaTypeError(
            f'the tensor is on {self.device.name}, and this needs its values on the CPU; call its to("cpu")'
        )

    def lend(self, pattern: Pattern) -> Tensor:
        _require_plain_values(pattern)
        if self.source is None:
            raise SparsaTypeError("the tensor stores no values; give it some with with_values")
        return Tensor._sharing(dense_pattern((pattern.nnz,)), self)

    @contextmanager
    def _session(self, array: Any) -> Iterator[Session]:
        session = open_session(self.device, [array])
        with session:
            yield session

    def view(self, pattern: Pattern, session: Session, name: str) -> dlpack.View:
        """Of the stored values; or if the tensor is a plain array, of that."""
        view = session.view(self.source, name)
        if not pattern.is_array:
            return view
        layout = pattern.shape, _strides_of(pattern)
        return dlpack.View(view.address, view.dtype, *layout, view.owner, is_read_only=view.is_read_only)

    def download(self) -> Array | None:
        if self.source is None:
            return None
        with self._session(self.source) as session:
            return session.download(session.view(self.source, "values")).reshape(-1)

    def overwrite(self, new: DeviceValues) -> None:
        """With as many stored values of the same dtype."""
        if self.source is None:
            self.source, self._dtype = new.source, new.dtype
        else:
            with self._session(self.source) as session:
                target = session.view(self.source, "the tensor")
                target.require_writable("the array of the tensor's values")
                size = int(np.prod(target.shape)) * target.dtype.itemsize
                self.device.copy(target.address, session.view(new.source, "the result").address, size, session.stream)
        self.adopts = False

    def replaced(self, pattern: Pattern, entries: Any) -> DeviceValues:
        """Values that share an array of one value an entry."""
        _require_plain_values(pattern)
        if gpu_of(entries) != self.gpu:
            raise SparsaValueError(f"the tensor is on {self.device.name}, and values is on {device_name(entries)}")
        if isinstance(entries, Tensor) and not entries._pattern.is_array:
            raise SparsaTypeError("values must be a dense array")
        with self._session(source := array_under(entries)) as session:
            view = view_of(entries, "values", session)
        assert view is not None
        if view.shape != (pattern.nnz,):
            raise SparsaValueError(f"values has shape {view.shape}, and the tensor stores {pattern.nnz} entries")
        if view.strides != (1,) and pattern.nnz > 1:
            raise SparsaValueError("on a GPU, values must be contiguous")
        return DeviceValues(self.device, source, view.dtype)

    def capsule(
        self,
        pattern: Pattern,
        stream: int | None = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> object:
        """The answer to `__dlpack__`."""
        if copy or (dl_device is not None and tuple(dl_device) != (dlpack.CUDA, self.gpu)):
            raise BufferError(f'a tensor on {self.device.name} is shared in place; to copy it, call its to("cpu")')
        with self._session(self.source) as session:
            view = self.view(pattern, session, "the tensor")
            if isinstance(self.source, OwnArray):
                self.source.memory.export()
            wanted = stream or dlpack.LEGACY_STREAM
            if stream != dlpack.NO_ORDERING and wanted != (session.stream or dlpack.LEGACY_STREAM):
                self.device.order(session.stream, wanted)
        return dlpack.write_capsule(view, self.gpu, max_version)


def _require_plain_values(pattern: Pattern) -> None:
    if pattern.entry_positions is not None:
        raise SparsaTypeError(
            'on a GPU, the values of a padded format are read and replaced only under jit, or after to("cpu")'
        )


def _strides_of(pattern: Pattern) -> tuple[int, ...]:
    """Of a plain array."""
    if (strides := pattern.derived.get("strides")) is None:
        order = array_order(pattern)
        packed = dlpack.packed_strides(tuple(pattern.shape[dimension] for dimension in order))
        strides = pattern.derived["strides"] = tuple(packed[order.index(d)] for d in range(len(order)))
    return strides


def array_under(value: Any) -> Any:
    """The array of a library's that holds a tensor's values, and any other array as it is."""
    return value._values.source if type(value) is Tensor else value


def view_of(value: Any, name: str, session: Session) -> dlpack.View | None:
    """Of an array or a tensor on the session's GPU. None if it stores no values."""
    if type(value) is Tensor and isinstance(values := value._values, DeviceValues):
        return values.view(value._pattern, session, name) if values.has_values else None
    return session.view(value, name)


def to_device(tensor: Tensor, name: Any) -> Tensor:
    pattern, values = tensor._pattern, tensor._values
    if (ordinal := parse_device(name, values.gpu or 0)) == values.gpu:
        return tensor
    if tensor._tracked_values() is not None:
        raise SparsaTypeError("the tensor requires a gradient, which would not reach it from a GPU; detach() it")
    stored = values.download() if isinstance(values, DeviceValues) else tensor._stored_values()
    if ordinal is None:
        (result := Tensor._of(pattern, stored))._values.adopts = values.adopts
        return result
    if stored is None and pattern.is_array:
        stored = np.ones(pattern.value_count)
    device = open_device(ordinal)
    with device:
        words_of(pattern, device)
        source = None if stored is None else OwnArray(device.upload(stored), stored.dtype, stored.shape)
    return Tensor._sharing(pattern, DeviceValues(device, source, tensor.dtype, values.adopts))
