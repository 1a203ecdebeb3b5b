"""A program is called as C would call it, with no Python object in sight."""

import ctypes

import numpy as np

from sparsa.backends.cpu.runtime import calling_convention as c
from sparsa.backends.cpu.runtime.support import load_program
from sparsa.compiler.loop.types import FLOAT64

WORDS = ctypes.POINTER(ctypes.c_int64)


def scaling(caller):
    array = caller.array(0, np.dtype(np.float64), 1, "x", written=True)
    factor = caller.scalar(1, FLOAT64)
    with caller.builder.loop(0, array.shape[0]) as i:
        caller.builder.store(array.data, i, array.data[i] * factor)
    caller.finish([caller.sizes(array.shape)])


def call(dtype, flags):
    _, library = load_program("scaling in place", lambda: c.build_program(2, scaling))
    program = ctypes.CFUNCTYPE(ctypes.c_int64, WORDS, ctypes.c_int64, WORDS)(library.address(c.PROGRAM))
    x, shape, given = np.arange(3.0), np.array([3]), []

    @ctypes.CFUNCTYPE(None, WORDS, WORDS, ctypes.c_int64)
    def give(host, results, count):
        given.append((count, results[c.TYPE], ctypes.cast(results[c.SHAPE], WORDS)[0]))

    array = c.array_type(np.dtype(dtype)), 1, x.ctypes.data, shape.ctypes.data, 0, flags
    number = c.REAL, 0, 0, int(np.float64(2.5).view(np.int64)), 0, 0
    host = (ctypes.c_int64 * c.HOST_WORDS)(ctypes.cast(give, ctypes.c_void_p).value)
    return program((ctypes.c_int64 * 12)(*array, *number), 2, host), x.tolist(), given


def test_a_program_runs_and_gives_its_results():
    assert call(np.float64, c.WRITABLE) == (c.DONE, [0, 2.5, 5], [(1, c.SIZES, 3)])


def test_a_program_declines_other_arguments_and_touches_nothing():
    assert call(np.float32, c.WRITABLE) == call(np.float64, 0) == (c.DECLINED, [0, 1, 2], [])
