"""A tensor's values, kept on a GPU."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from sparsa.array import interop
from sparsa.array.devices import device_name, gpu_of, parse_device
from sparsa.array.tensor import Tensor, array_order
from sparsa.array.torch_values import TorchValues
from sparsa.backends.cuda import dlpack
from sparsa.backends.cuda.arrays import OwnArray, Session, open_session, will_change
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

    __slots__ = ("_changes", "_dtype", "device")

    def __init__(self, device: Device, source: Any, dtype: np.dtype[Any], adopts: bool = False) -> None:
        super().__init__(None)
        self.device, self.source, self.adopts = device, source, adopts
        self._changes = [0]  # a list, which the values that share the source also share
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

    @property
    def version(self) -> int:
        """It rises with each change in place by Sparsa, or by PyTorch if the source is its own."""
        return self._changes[0] + (interop.version_of(self.source) if interop.is_torch(self.source) else 0)

    def read(self, pattern: Pattern) -> NoReturn:
        raise SparsaTypeError(
            f'the tensor is on {self.device.name}, and this needs its values on the CPU; call its to("cpu")'
        )

    def lend(self, pattern: Pattern) -> Tensor:
        _require_plain_values(pattern)
        if self.source is None:
            raise SparsaTypeError("the tensor stores no values; give it some with with_values")
        return Tensor._sharing(dense_pattern((pattern.nnz,)), self)

    def download(self) -> Array | None:
        if self.source is None:
            return None
        with open_session(self.device, [self.source]) as session:
            return session.download(session.view(self.source, "values")).reshape(-1)

    def overwrite(self, source: Any, dtype: np.dtype[Any]) -> None:
        """With a packed array of as many stored values, whose dtype is that of these if there are any."""
        self._changes[0] += 1
        if self.source is None:
            self.source, self._dtype = source, dtype
        else:
            will_change(self.source)
            with open_session(self.device, [self.source]) as session:
                target = session.view(self.source, "the tensor")
                target.require_writable("the array of the tensor's values")
                size = int(np.prod(target.shape)) * target.dtype.itemsize
                self.device.copy(target.address, session.view(source, "the result").address, size, session.stream)
            if interop.is_torch(self.source):
                interop.torch().autograd.graph.increment_version(self.source)
        self.adopts = False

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
        with open_session(self.device, [self.source]) as session:
            view = _laid_out(session.view(self.source, "the tensor"), pattern)
            if isinstance(self.source, OwnArray):
                self.source.memory.export()
            wanted = stream or dlpack.LEGACY_STREAM
            if stream != dlpack.NO_ORDERING and wanted != (session.stream or dlpack.LEGACY_STREAM):
                self.device.order(session.stream, wanted)
        return dlpack.write_capsule(view, self.gpu, max_version)


def with_entries(tensor: Tensor, entries: Any) -> Tensor:
    """The pattern of a tensor on a GPU, on an array of one value an entry, which it shares."""
    pattern, ordinal = tensor._pattern, tensor._values.gpu
    if ordinal is None or gpu_of(entries) != ordinal:
        raise SparsaValueError(f"the tensor is on {tensor.device}, and values is on {device_name(entries)}")
    if interop.is_sparse_torch(entries) or (isinstance(entries, Tensor) and not entries._pattern.is_array):
        raise SparsaTypeError("values must be a dense array")
    if interop.is_torch(source := array_under(entries)):
        _require_one_each(pattern, tuple(entries.shape))
        return Tensor._sharing(pattern, TorchValues.of_entries(pattern, source))
    _require_plain_values(pattern)
    with open_session(device := open_device(ordinal), [source]) as session:
        view = view_of(entries, "values", session)
    assert view is not None
    _require_one_each(pattern, view.shape)
    if view.strides != (1,) and pattern.nnz > 1:
        raise SparsaValueError("on a GPU, values must be contiguous")
    values = DeviceValues(device, source, view.dtype)
    if isinstance(entries, Tensor) and isinstance(entries._values, DeviceValues):
        values._changes = entries._values._changes
    return Tensor._sharing(pattern, values)


def _require_one_each(pattern: Pattern, shape: tuple[int, ...]) -> None:
    if shape != (pattern.nnz,):
        raise SparsaValueError(f"values has shape {shape}, and the tensor stores {pattern.nnz} entries")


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
    if type(value) is not Tensor:
        return value
    return value._values.value_tensor() if type(value._values) is TorchValues else value._values.source


def view_of(value: Any, name: str, session: Session) -> dlpack.View | None:
    """Of an array on the session's GPU, or of a tensor's stored values there. None if it stores no values."""
    if type(value) is not Tensor:
        return session.view(value, name)
    if not value._values.has_values:
        return None
    view, pattern = session.view(array_under(value), name), value._pattern
    if type(value._values) is TorchValues and view.shape != (pattern.value_count,):  # as after `resize_`
        raise SparsaValueError(f"{name} has {view.shape[0]} values, and its pattern needs {pattern.value_count}")
    return _laid_out(view, pattern) if pattern.is_array else view


def _laid_out(view: dlpack.View, pattern: Pattern) -> dlpack.View:
    """A plain array, from its stored values."""
    layout = pattern.shape, _strides_of(pattern)
    return dlpack.View(view.address, view.dtype, *layout, view.owner, is_read_only=view.is_read_only)


def to_device(tensor: Tensor, name: Any) -> Tensor:
    pattern, values = tensor._pattern, tensor._values
    if (ordinal := parse_device(name, values.gpu or 0)) == values.gpu:
        return tensor
    if type(values) is TorchValues and (values.gpu is not None or values.requires_grad):  # autograd follows the copy
        return Tensor._sharing(pattern, TorchValues(values.value_tensor().to("cpu" if ordinal is None else ordinal)))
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
