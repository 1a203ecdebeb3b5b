"""The parts of CPython's and NumPy's C interfaces that generated entries use."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sparsa.backends.cpu.runtime.failures import raise_failure
from sparsa.backends.cpu.runtime.linker import define_symbol
from sparsa.compiler.loop.types import NUMPY_DTYPES, bfloat16_dtype, bfloat16_may_exist
from sparsa.errors import CompilerError

# Byte offsets in PyArrayObject, whose layout is part of NumPy's binary interface.
_HEAD = object.__basicsize__
TYPE = _HEAD - 8
DATA, RANK, SHAPE, STRIDES, _BASE, DTYPE, FLAGS = range(_HEAD, _HEAD + 56, 8)
C_CONTIGUOUS, F_CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x2, 0x100, 0x400

_FAST_CALL = 0x80
_PYTHON_FUNCTIONS = (
    *("PyBytes_FromStringAndSize", "PyCapsule_GetPointer", "PyCapsule_New", "PyErr_Clear", "PyErr_Occurred"),
    *(
        "PyComplex_ImagAsDouble",
        "PyComplex_RealAsDouble",
        "PyFloat_AsDouble",
        "PyLong_AsLongLong",
        "PyLong_AsUnsignedLongLong",
    ),
    *("PyEval_RestoreThread", "PyEval_SaveThread", "PyLong_FromLongLong", "PyObject_CallOneArg"),
    *("PyErr_CheckSignals", "PyTuple_GetItem", "PyTuple_New", "PyTuple_SetItem", "Py_DecRef", "Py_IncRef"),
)
_NUMPY_FUNCTIONS = {"PyArray_NewFromDescr": 94, "PyArray_EquivTypes": 182, "PyArray_SetBaseObject": 282}


def dtype_symbol(dtype: np.dtype[Any]) -> str:
    return f"sparsa_dtype_{dtype.name}"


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
    objects = {"sparsa_none": None, "sparsa_array_type": np.ndarray, "sparsa_raise": raise_failure}
    for name, value in (objects | {dtype_symbol(dtype): dtype for dtype in NUMPY_DTYPES}).items():
        define_symbol(name, id(value))


def define_bfloat16_symbol() -> None:
    """Code for bfloat16 is only ever loaded once such an array exists, which may be long after the other symbols."""
    if bfloat16_may_exist():
        define_symbol(dtype_symbol(bfloat16_dtype()), id(bfloat16_dtype()))


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


@functools.cache  # a call that fails is traced and linked again each time
def as_builtin(address: int) -> Callable[..., Any]:
    """A `METH_FASTCALL` function as a Python callable, which holds on to its own definition."""
    definition = _MethodDefinition(b"compiled", address, _FAST_CALL, None)
    create = _python_function("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    builtin: Callable[..., Any] = create(ctypes.addressof(definition), definition, None)
    # CPython reads the definition while it frees the function, so the definition is never freed.
    _python_function("Py_IncRef", None, ctypes.py_object)(definition)
    return builtin
