"""The parts of CPython's and NumPy's C interfaces that the Python entry uses."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sparsa.backends.cpu.runtime.calling_convention import FIRST_ARRAY_TYPE, OPAQUE, array_type
from sparsa.backends.cpu.runtime.failures import raise_failure
from sparsa.backends.cpu.runtime.linker import define_symbol
from sparsa.compiler.loop.types import NUMPY_DTYPES, bfloat16_dtype, bfloat16_may_exist
from sparsa.errors import CompilerError

# Byte offsets in PyArrayObject, whose layout is part of NumPy's binary interface.
_HEAD = object.__basicsize__
TYPE = _HEAD - 8
DATA, RANK, SHAPE, STRIDES, _BASE, DTYPE, FLAGS = range(_HEAD, _HEAD + 56, 8)
C_CONTIGUOUS, WRITEABLE = 0x1, 0x400

_FAST_CALL = 0x80
BYTE_ORDER, TYPE_NUMBER = _HEAD + 10, _HEAD + 12  # in a dtype

_PYTHON_FUNCTIONS = (
    *("PyBytes_FromStringAndSize", "PyCapsule_GetPointer", "PyCapsule_New", "PyErr_Clear", "PyErr_Occurred"),
    *("PyComplex_ImagAsDouble", "PyComplex_RealAsDouble", "PyFloat_AsDouble", "PyLong_AsDouble", "PyErr_NoMemory"),
    *("PyLong_AsLongLong", "PyLong_AsUnsignedLongLong", "PyLong_AsVoidPtr", "PyLong_FromLongLong"),
    *("PyEval_RestoreThread", "PyEval_SaveThread", "PyObject_CallOneArg", "PyErr_CheckSignals"),
    *("PyTuple_GetItem", "PyTuple_New", "PyTuple_SetItem", "Py_DecRef", "Py_IncRef"),
)
_NUMPY_FUNCTIONS = {"PyArray_NewCopy": 85, "PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}

# The convention's type for each of NumPy's type numbers, and the dtype for each type. Other libraries' numbers start at
# 256.
TYPE_NUMBERS = 512
_ARRAY_TYPES = np.full(TYPE_NUMBERS, OPAQUE, np.int64)
_DTYPES = np.full(FIRST_ARRAY_TYPE + len(NUMPY_DTYPES) + 1, None)


def _note_dtype(dtype: np.dtype[Any]) -> None:
    _ARRAY_TYPES[dtype.num], _DTYPES[array_type(dtype)] = array_type(dtype), np.dtype(dtype.name)


def data_address(array: np.ndarray[Any, Any]) -> int:
    """The same as `array.ctypes.data`, in a tenth of the time."""
    return ctypes.c_int64.from_address(id(array) + DATA).value


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    """A private prototype, since `ctypes.pythonapi`'s own are shared with every other library."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def define_symbols() -> None:
    probe = np.empty((2, 3))
    word = ctypes.c_int64.from_address
    if (word(id(probe) + DATA).value, word(id(probe) + DTYPE).value) != (probe.ctypes.data, id(probe.dtype)):
        raise CompilerError(f"the arrays of NumPy {np.__version__} have a layout that Sparsa does not know")
    for name in _PYTHON_FUNCTIONS:
        define_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    table = _python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(capsule, None)
    for name, slot in _NUMPY_FUNCTIONS.items():
        define_symbol(name, word(table + 8 * slot).value)
    objects = {"none": None, "raise": raise_failure} | {
        kind.__name__: kind for kind in (np.ndarray, bool, int, float, complex)
    }
    for name, value in objects.items():
        define_symbol(f"sparsa_{name}", id(value))
    for name, array in ("array_types", _ARRAY_TYPES), ("dtypes", _DTYPES):
        define_symbol(f"sparsa_{name}", data_address(array))
    for dtype in map(np.dtype, np.typecodes["All"]):  # some have two numbers, as `long` and `long long` do
        if dtype in NUMPY_DTYPES:
            _note_dtype(dtype)


def note_bfloat16() -> None:
    """Code for bfloat16 is only ever loaded once such an array exists, which may be long after the other dtypes."""
    if bfloat16_may_exist():
        _note_dtype(bfloat16_dtype())


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


@functools.cache
def _definition(entry: int) -> _MethodDefinition:
    """CPython reads it while it frees a function, so it is never freed."""
    definition = _MethodDefinition(b"compiled", entry, _FAST_CALL, None)
    _python_function("Py_IncRef", None, ctypes.py_object)(definition)
    return definition


def as_builtin(entry: int, program: int) -> Callable[..., Any]:
    """The `METH_FASTCALL` function at `entry`, bound to a program's address."""
    create = _python_function("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    builtin: Callable[..., Any] = create(ctypes.addressof(_definition(entry)), program, None)
    return builtin
