"""Reads and writes DLPack capsules, by which libraries share arrays that are on a GPU."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparsa.compiler.loop.types import bfloat16_dtype, is_bfloat16
from sparsa.errors import SparsaTypeError, SparsaValueError

CUDA = 2  # the type of device
LEGACY_STREAM, NO_ORDERING = 1, -1  # as streams
_VERSION, _READ_ONLY = (1, 0), 1  # the latter is a flag
_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class _Tensor(ctypes.Structure):
    """`DLTensor`, with which a capsule's `DLManagedTensor` begins."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(eq=False)
class View:
    """An array on a GPU, with strides in elements. It is valid while `owner` lives."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    owner: object
    is_read_only: bool = field(default=False, kw_only=True)

    def require_writable(self, name: str) -> None:
        if self.is_read_only:
            raise SparsaValueError(f"{name} is read-only; pass a copy")

    def addresses(self) -> np.ndarray[Any, Any]:
        """A NumPy array with this layout at this address. It must never be read."""
        return np.asarray(_Layout(self))

    @property
    def byte_bounds(self) -> tuple[int, int]:
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * stride * self.dtype.itemsize for size, stride in zip(self.shape, self.strides)]
        low = self.address + sum(min(reach, 0) for reach in reaches)
        return low, low + sum(map(abs, reaches)) + self.dtype.itemsize


@functools.lru_cache(maxsize=1024)
def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dimension in range(len(shape) - 1, 0, -1):
        strides[dimension - 1] = strides[dimension] * shape[dimension]
    return tuple(strides)


def _opened(capsule: object) -> tuple[_Tensor, int]:
    """Its tensor and its flags."""
    if (name := _name_of(capsule)) != b"dltensor_versioned":
        return _Tensor.from_address(_pointer_in(capsule, b"dltensor")), 0
    managed = _Versioned.from_address(_pointer_in(capsule, name))
    if managed.major != _VERSION[0]:
        raise SparsaTypeError(f"an array came in version {managed.major} of DLPack, and Sparsa reads version 1")
    return managed.tensor, managed.flags


def _capsule_of(array: Any, max_version: Any, **options: Any) -> object:
    """As the array API standard prescribes, a library from before DLPack 1.0 is asked again without a version."""
    try:
        return array.__dlpack__(max_version=max_version, **options)
    except TypeError:
        return array.__dlpack__(**options)


def read(array: Any, stream: int, name: str) -> View:
    return read_capsule(_capsule_of(array, _VERSION, stream=stream), name)


def read_capsule(capsule: object, name: str) -> View:
    """The capsule is not marked as used, so it releases the array when it is dropped."""
    tensor, flags = _opened(capsule)
    kind = _CODES.get(tensor.code)
    try:
        dtype = bfloat16_dtype() if kind == "bfloat" else np.dtype(kind if kind == "bool" else f"{kind}{tensor.bits}")
    except TypeError:
        dtype = None
    if dtype is None or tensor.lanes != 1 or dtype.itemsize * 8 != tensor.bits:
        raise SparsaTypeError(
            f"{name} has a type that no tensor stores: DLPack's code {tensor.code}, of {tensor.bits} bits"
        )
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else packed_strides(shape)
    return View(tensor.data + tensor.byte_offset, dtype, shape, strides, capsule, is_read_only=bool(flags & _READ_ONLY))


class _Layout:
    """Shows NumPy a device's address as if it were an array, which nothing reads."""

    def __init__(self, view: View) -> None:
        self.owner, size = view.owner, view.dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            "data": (view.address or size, view.is_read_only),  # NumPy 2.0 refuses the null of an empty array
            "shape": view.shape,
            "strides": tuple(stride * size for stride in view.strides),
            "typestr": "<u2" if is_bfloat16(view.dtype) else view.dtype.str,
        }


def write_capsule(view: View, ordinal: int, max_version: Any = None) -> object:
    """NumPy makes it, and then it is relabelled: a deleter in C is safe from any thread, and during shutdown."""
    tensor, _ = _opened(capsule := _capsule_of(view.addresses(), max_version))
    tensor.data, tensor.byte_offset, tensor.device_type, tensor.device_id = view.address, 0, CUDA, ordinal
    if is_bfloat16(view.dtype):
        tensor.code = 4
    return capsule
