"""The generated function through which Python calls compiled code.

An entry checks its arguments natively and returns None if they are not what it was compiled for.
So a warm call needs no checks in Python, and wrong arguments never reach a kernel.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from sparsa.backends.cpu.runtime import allocator, interpreter
from sparsa.backends.cpu.runtime.failures import STATUS_WORDS, Status, is_null
from sparsa.backends.cpu.runtime.linker import Library, load_library
from sparsa.backends.cpu.runtime.support import ensure_support
from sparsa.backends.cpu.runtime.threads import nanoseconds
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    NULL,
    Expression,
    Global,
    Symbol,
    Value,
    call,
    cast,
    equal,
    make_complex,
    not_equal,
    offset,
    product,
    typed,
)
from sparsa.compiler.loop.statements import Module
from sparsa.compiler.loop.types import ADDRESS, FLOAT64, INDEX, INT32, INT64, UINT8, UINT64, VOID, Type, type_of

ENTRY = "sparsa_entry"
# Below this many elements a call keeps the GIL: taking it back can cost more than the work.
_ELEMENTS_TO_RELEASE_GIL = 4096
_NANOSECONDS_BETWEEN_SIGNALS = 100_000_000


class ArrayArgument(NamedTuple):
    object: Expression
    data: Expression
    shape: tuple[Expression, ...]
    byte_strides: tuple[Expression, ...]
    flags: Expression


class Entry:
    """Builds an entry's body: read and check the arguments, do the work, return.

    It may return early from anywhere, and then releases the buffers that are `owned` at that point.
    """

    def __init__(self, builder: Builder, arguments: Expression) -> None:
        self.builder = builder
        self.status = Status(builder)
        self.owned: Callable[[], Sequence[Expression]] = tuple
        self._arguments = arguments
        self._thread: Symbol | None = None  # once the GIL may have been released; null while it is held
        self._deadline = builder.variable(0, "deadline")

    def _unwind(self) -> None:
        self._take_gil()
        for buffer in self.owned():
            self.status.release(buffer)

    def require(self, condition: Expression) -> None:
        with self.builder.when(~condition):
            self._unwind()
            self.builder.finish(self.none())

    def none(self) -> Expression:
        return self.new_reference(Global(ADDRESS, "sparsa_none"))

    def is_none(self, position: int) -> Expression:
        return equal(self._arguments[position], Global(ADDRESS, "sparsa_none"))

    def require_none(self, position: int) -> None:
        self.require(self.is_none(position))

    def _field(self, owner: Expression, byte: int, type: Type, name: str = "field") -> Expression:
        return self.builder.let(cast(offset(owner, byte), type.pointer)[0], name)

    def array(
        self, position: int, dtype: np.dtype[Any], rank: int, flags: int = 0, name: str = "array"
    ) -> ArrayArgument:
        builder, array = self.builder, self.builder.let(self._arguments[position], "argument")
        self.require(equal(self._field(array, interpreter.TYPE, ADDRESS), Global(ADDRESS, "sparsa_array_type")))
        flags |= interpreter.ALIGNED
        self.require(
            equal(self._field(array, interpreter.RANK, INT32), rank)
            & equal(self._field(array, interpreter.FLAGS, INT32) & flags, flags)
        )
        actual, wanted = self._field(array, interpreter.DTYPE, ADDRESS), _dtype_object(dtype)
        with builder.when(not_equal(actual, wanted)):
            self.require(not_equal(call("PyArray_EquivTypes", UINT8, actual, wanted), 0))
        shape, strides = (self._field(array, byte, INDEX.pointer) for byte in (interpreter.SHAPE, interpreter.STRIDES))
        return ArrayArgument(
            array,
            self._field(array, interpreter.DATA, type_of(dtype).pointer, name),
            tuple(builder.let(shape[axis], "size") for axis in range(rank)),
            tuple(builder.let(strides[axis], "stride") for axis in range(rank)),
            self._field(array, interpreter.FLAGS, INT32),
        )

    def scalar(self, position: int, type: Type, name: str = "scalar") -> Expression:
        """A Python number, converted to this type and held by value."""
        builder, number = self.builder, self._arguments[position]
        if type.kind == "complex":
            parts = (call(f"PyComplex_{part}AsDouble", FLOAT64, number) for part in ("Real", "Imag"))
            value = builder.let(make_complex(*parts))
        elif type == UINT64:
            value = builder.let(call("PyLong_AsUnsignedLongLong", UINT64, number))
        elif type.is_integer:
            value = builder.let(call("PyLong_AsLongLong", INT64, number))
        else:
            value = builder.let(call("PyFloat_AsDouble", FLOAT64, number))
        with builder.when(~is_null(call("PyErr_Occurred", ADDRESS))):
            builder.evaluate(call("PyErr_Clear", VOID))
            self.require(FALSE)
        return builder.let(cast(value, type), name)

    @contextmanager
    def working(self, elements: Expression) -> Iterator[None]:
        """Lets other Python threads run during a block, if it touches many elements."""
        self._thread = self.builder.variable(NULL, "thread")
        self.release_gil_for(elements)
        yield
        self._take_gil()
        self._thread = None

    def release_gil_for(self, elements: Expression) -> None:
        assert self._thread is not None
        with self.builder.when(is_null(self._thread) & (elements >= _ELEMENTS_TO_RELEASE_GIL)):
            self.builder.assign(self._thread, call("PyEval_SaveThread", ADDRESS))

    def _take_gil(self) -> None:
        if self._thread is not None:
            with self.builder.when(~is_null(self._thread)):
                self.builder.evaluate(call("PyEval_RestoreThread", VOID, self._thread))
                self.builder.assign(self._thread, NULL)

    @contextmanager
    def in_python(self) -> Iterator[None]:
        """A block in the middle of the work that holds the GIL."""
        thread = self._thread
        assert thread is not None
        was_released = self.builder.let(~is_null(thread), "was_released")
        self._take_gil()
        self._thread = None
        yield
        self._thread = thread
        with self.builder.when(was_released):
            self.builder.assign(thread, call("PyEval_SaveThread", ADDRESS))

    def _pass_on_error(self, has_raised: Expression) -> None:
        with self.builder.when(has_raised):
            self._unwind()
            self.builder.finish(NULL)

    def handle_signals(self) -> None:
        """Lets Ctrl-C end a long loop. Most calls only read the clock, since taking the GIL can mean a long wait."""
        builder = self.builder
        now = nanoseconds(builder)
        with builder.when(now >= self._deadline):
            with builder.when(not_equal(self._deadline, 0)), self.in_python():
                self._pass_on_error(not_equal(call("PyErr_CheckSignals", INT32), 0))
            builder.assign(self._deadline, now + _NANOSECONDS_BETWEEN_SIGNALS)

    def call_back(self, position: int, given: Sequence[Expression], count: int) -> Entry:
        """Calls an argument on a tuple. It returns `count` objects that it keeps alive, which are read as arguments."""
        builder, packed = self.builder, self.pack(given)
        self._pass_on_error(is_null(packed))
        returned = builder.let(call("PyObject_CallOneArg", ADDRESS, self._arguments[position], packed))
        builder.evaluate(call("Py_DecRef", VOID, packed))
        self._pass_on_error(is_null(returned))
        reader = copy.copy(self)
        reader._arguments = builder.local(ADDRESS, max(count, 1), "returned")
        for place in range(count):
            builder.store(reader._arguments, place, call("PyTuple_GetItem", ADDRESS, returned, place))
        builder.evaluate(call("Py_DecRef", VOID, returned))
        return reader

    def raise_if_failed(self, buffers: Sequence[Expression] = ()) -> None:
        builder = self.builder
        with builder.when(~self.status.ok):
            self._unwind()
            for buffer in buffers:
                self.status.release(buffer)
            status = builder.let(call("PyBytes_FromStringAndSize", ADDRESS, self.status.words, 8 * STATUS_WORDS))
            builder.evaluate(call("PyObject_CallOneArg", ADDRESS, Global(ADDRESS, "sparsa_raise"), status))
            builder.evaluate(call("Py_DecRef", VOID, status))
            builder.finish(NULL)

    def new_reference(self, value: Expression) -> Expression:
        self.builder.evaluate(call("Py_IncRef", VOID, value))
        return value

    def wrap(self, buffer: Expression, dtype: np.dtype[Any], shape: Sequence[Value]) -> Expression:
        """An array that gives its buffer back to the pool when its last view is gone. Null on an error."""
        builder = self.builder
        owner = builder.let(call("PyCapsule_New", ADDRESS, buffer, NULL, Global(ADDRESS, allocator.RELEASE_CAPSULE)))
        array = self._new_array(dtype, shape, buffer, interpreter.WRITEABLE)
        builder.branch(
            is_null(array),
            lambda: builder.evaluate(call("Py_DecRef", VOID, owner)),
            lambda: builder.evaluate(call("PyArray_SetBaseObject", INT32, array, owner)),
        )
        return array

    def copy_of(self, buffer: Expression, dtype: np.dtype[Any], shape: Sequence[Value]) -> Expression:
        """An array with memory of its own. Null on an error."""
        array = self._new_array(dtype, shape, NULL, 0)
        with self.builder.when(~is_null(array)):
            data = self._field(array, interpreter.DATA, ADDRESS)
            self.builder.evaluate(call("memcpy", ADDRESS, data, buffer, product(shape) * dtype.itemsize))
        return array

    def _new_array(self, dtype: np.dtype[Any], shape: Sequence[Value], data: Expression, flags: int) -> Expression:
        sizes = self.builder.local(INDEX, max(1, len(shape)), "sizes")
        for axis, size in enumerate(shape):
            self.builder.store(sizes, axis, size)
        kind = Global(ADDRESS, "sparsa_array_type"), self.new_reference(_dtype_object(dtype))
        layout = typed(len(shape), INT32), sizes, NULL, data, typed(flags, INT32), NULL
        return self.builder.let(call("PyArray_NewFromDescr", ADDRESS, *kind, *layout))

    def integer(self, value: Value) -> Expression:
        return self.builder.let(call("PyLong_FromLongLong", ADDRESS, value))

    def finish(self, results: Sequence[Expression]) -> None:
        """Returns one object as it is, and any other number of them as a tuple."""
        self.builder.finish(results[0] if len(results) == 1 else self.pack(results))

    def pack(self, items: Sequence[Expression]) -> Expression:
        """A tuple that takes over the items. Null if making it or any of them failed."""
        builder = self.builder
        packed = builder.variable(call("PyTuple_New", ADDRESS, len(items)), "packed")
        with builder.when(~is_null(packed)):
            for place, item in enumerate(items):
                builder.evaluate(call("PyTuple_SetItem", INT32, packed, place, item))
        with builder.when(~is_null(call("PyErr_Occurred", ADDRESS))):
            builder.evaluate(call("Py_DecRef", VOID, packed))
            builder.assign(packed, NULL)
        return builder.let(packed, "packed")


def _dtype_object(dtype: np.dtype[Any]) -> Expression:
    return Global(ADDRESS, interpreter.dtype_symbol(dtype))


def build_entry(argument_count: int, body: Callable[[Entry], None]) -> Module:
    builder = Builder()
    module, arguments, count = Symbol(ADDRESS, "module"), Symbol(ADDRESS.pointer, "arguments"), Symbol(INDEX, "count")
    with builder.function(ENTRY, [module, arguments, count], ADDRESS, exported=True, glue=True):
        entry = Entry(builder, arguments)
        entry.require(equal(count, argument_count))
        body(entry)
    return builder.module()


def load_entry(key: str, build: Callable[[], Module]) -> tuple[Callable[..., Any], Library]:
    ensure_support()
    library = load_library(key, build)
    return interpreter.as_builtin(library.address(ENTRY)), library
