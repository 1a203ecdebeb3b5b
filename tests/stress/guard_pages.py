"""Puts every array against a page that cannot be touched, so that a stray read or write ends the process.

NumPy's allocator and Sparsa's are both replaced, which covers operands, index arrays, results and temporaries.
NumPy's arrays end exactly at the page. Sparsa's keep their 64-byte alignment; writes to the gap are found on release.
Fresh memory is filled with NaN, or -1, so that reading what was never written shows in a result.
"""

import ctypes
import mmap
import sys

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.runtime import allocator, interpreter, python_entry
from sparsa.backends.cpu.runtime.linker import define_symbol, load_library
from sparsa.backends.cpu.runtime.support import ensure_support
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    NULL,
    Global,
    Symbol,
    call,
    cast,
    equal,
    maximum,
    minimum,
    not_equal,
    select,
    typed,
)
from sparsa.compiler.loop.types import ADDRESS, FLOAT64, INDEX, INT32, UINT8, VOID
from sparsa.storage import values

PAGE, POISON, MOST_POISONED = mmap.PAGESIZE, 0xFF, 1 << 24
_STATE = Global(INDEX.pointer, "guard_state")  # whether arrays begin at a guard; how many have been guarded
_SET_HANDLER = 304  # in NumPy's table of C functions


def _header(address):
    """A block is a page for its size and length, a guard, the data and another guard."""
    return cast((cast(address, INDEX) & -PAGE) - 2 * PAGE, INDEX.pointer)


def _fill(builder, address, byte, count):
    builder.evaluate(call("memset", ADDRESS, cast(address, ADDRESS), typed(byte, INT32), count))


def _define_blocks(builder):
    size, alignment, address = Symbol(INDEX, "size"), Symbol(INDEX, "alignment"), Symbol(ADDRESS, "address")
    with builder.function("take", [size, alignment], ADDRESS):
        used = builder.let((maximum(size, 1) + alignment - 1) & -alignment)
        length = builder.let((used + PAGE - 1) & -PAGE)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        how = [typed(number, INT32) for number in (access, flags, -1)]
        base = builder.let(cast(call("mmap", ADDRESS, NULL, length + 3 * PAGE, *how, typed(0, INDEX)), INDEX))
        with builder.when(equal(base, -1)):
            builder.finish(NULL)
        for guard in base + PAGE, base + 2 * PAGE + length:
            failed = call("mprotect", INT32, cast(guard, ADDRESS), typed(PAGE, INDEX), typed(0, INT32))
            with builder.when(not_equal(failed, 0)):
                builder.evaluate(call("abort", VOID))
        builder.store(cast(base, INDEX.pointer), 0, size)
        builder.store(cast(base, INDEX.pointer), 1, length)
        builder.store(_STATE, 1, _STATE[1] + 1)
        _fill(builder, base + 2 * PAGE, POISON, minimum(length, MOST_POISONED))
        _fill(builder, base + PAGE + length, POISON, typed(PAGE, INDEX))
        builder.finish(cast(base + 2 * PAGE + select(equal(_STATE[0], 0), length - used, 0), ADDRESS))

    with builder.function("guard_release", [address], exported=True), builder.when(not_equal(address, NULL)):
        header = builder.let(_header(address))
        end = builder.let(cast(header, INDEX) + 2 * PAGE + header[1] - cast(address, INDEX))
        with builder.loop(header[0], minimum(end, header[0] + 64)) as place:
            with builder.when(not_equal(cast(address, UINT8.pointer)[place], POISON)):
                builder.evaluate(call("abort", VOID))
        builder.evaluate(call("munmap", INT32, cast(header, ADDRESS), header[1] + 3 * PAGE))


def _build():
    builder = Builder()
    _define_blocks(builder)
    context, address, wanted = Symbol(ADDRESS, "context"), Symbol(ADDRESS, "address"), Symbol(FLOAT64, "wanted")
    size, count = Symbol(INDEX, "size"), Symbol(INDEX, "count")

    def take(size, alignment=1):
        return builder.let(call("take", ADDRESS, size, typed(alignment, INDEX)))

    with builder.function("guard_allocate", [wanted], ADDRESS, exported=True):
        with builder.when(wanted > cast(allocator.LIMIT, FLOAT64)):
            builder.finish(NULL)
        builder.finish(take(cast(wanted, INDEX), 64))
    with builder.function("guard_release_capsule", [address], exported=True):
        builder.evaluate(call("guard_release", VOID, call("PyCapsule_GetPointer", ADDRESS, address, NULL)))

    with builder.function("guard_malloc", [context, size], ADDRESS, exported=True):
        builder.finish(take(size))
    with builder.function("guard_calloc", [context, count, size], ADDRESS, exported=True):
        block = take(count * size)
        with builder.when(not_equal(block, NULL)):
            _fill(builder, block, 0, count * size)
        builder.finish(block)
    with builder.function("guard_realloc", [context, address, size], ADDRESS, exported=True):
        block = take(size)
        with builder.when(not_equal(block, NULL) & not_equal(address, NULL)):
            builder.evaluate(call("memcpy", ADDRESS, block, address, minimum(size, _header(address)[0])))
            builder.evaluate(call("guard_release", VOID, address))
        builder.finish(block)
    with builder.function("guard_free", [context, address, size], exported=True):
        builder.evaluate(call("guard_release", VOID, address))
    return builder.module([("guard_state", 16)])


def _build_entry():
    python_entry.define_entry(builder := Builder())
    return builder.module()


class _Handler(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * 127), ("version", ctypes.c_uint8), ("words", ctypes.c_void_p * 5))


def _replace_numpys_allocator(library):
    functions = [library.address(f"guard_{name}") for name in ("malloc", "calloc", "realloc", "free")]
    handler, name = _Handler(b"guard pages", 1, (None, *functions)), b"mem_handler"
    pointer, anything = ctypes.c_void_p, ctypes.py_object
    for kept in handler, name:  # arrays refer to them until the very end
        ctypes.pythonapi.Py_IncRef(anything(kept))
    wrap = ctypes.PYFUNCTYPE(anything, pointer, ctypes.c_char_p, pointer)(("PyCapsule_New", ctypes.pythonapi))
    unwrap = ctypes.PYFUNCTYPE(pointer, anything, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    table = ctypes.cast(unwrap(np._core._multiarray_umath._ARRAY_API, None), ctypes.POINTER(pointer))
    ctypes.PYFUNCTYPE(anything, anything)(table[_SET_HANDLER])(wrap(ctypes.addressof(handler), name, None))


class Guards:
    """Make one before any kernel is loaded. It holds for the rest of the process."""

    def __init__(self):
        ensure_support()
        with open(__file__) as source:
            library = load_library(source.read(), _build)
        self._state = (ctypes.c_int64 * 2).from_address(library.address("guard_state"))
        define_symbol(allocator.ALLOCATE, library.address("guard_allocate"))
        define_symbol(allocator.RELEASE, library.address("guard_release"))
        define_symbol(allocator.RELEASE_CAPSULE, library.address("guard_release_capsule"))
        # The support library's entry gives results to its own allocator, so programs get another.
        self._entry = load_library("guarded entry", _build_entry)
        as_builtin, entry = interpreter.as_builtin, self._entry.address(python_entry.ENTRY)
        interpreter.as_builtin = lambda _, program: as_builtin(entry, program)
        _replace_numpys_allocator(library)
        # These two would leave room after an array, where a stray read would go unseen.
        heuristics.SMALLEST_MAPPED = sys.maxsize
        values.aligned_empty.__code__ = (lambda count, dtype: np.empty(count, dtype)[:]).__code__

    def place(self, side):
        """Whether later arrays "end" or "begin" at a guard."""
        self._state[0] = ["end", "begin"].index(side)

    @property
    def count(self):
        return self._state[1]
