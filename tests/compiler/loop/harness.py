"""Compiles small Loop programs in batches, and runs them on NumPy arrays."""

import ctypes
import itertools
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from sparsa.backends.cpu.runtime.linker import Library
from sparsa.backends.llvm.machine import host_target, to_object
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Symbol, cast, minimum
from sparsa.compiler.loop.types import INDEX, type_of
from sparsa.compiler.notation.promotion import is_inexact


class Program(NamedTuple):
    """`body(builder, count, *pointers)`, with the dtypes of its arrays."""

    body: Callable
    dtypes: tuple


def build(programs):
    builder = Builder()
    for number, (body, dtypes) in enumerate(programs):
        parameters = [Symbol(INDEX, "count"), *(Symbol(type_of(np.dtype(d)).pointer, "array") for d in dtypes)]
        with builder.function(f"program{number}", parameters, exported=True):
            body(builder, *parameters)
    # llvmlite reserves no room for the addresses of outside functions unless a module has some writable data.
    return builder.module([("spare", 8)])


def compile_all(programs, target=None):
    """A function `(count, *arrays)` for each program. One module holds them all, which saves time."""
    library = Library(to_object(build(programs), target or host_target()), compiled=True)

    def bind(number, dtypes):
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(dtypes))

        def run(count, *arrays):
            assert [array.dtype for array in arrays] == list(dtypes)
            assert all(array.flags.c_contiguous for array in arrays)
            prototype(library.address(f"program{number}"))(count, *(array.ctypes.data for array in arrays))

        return run

    return [bind(number, program.dtypes) for number, program in enumerate(programs)]


def each_element(step, width):
    """A body that runs `step(builder, place, *pointers)` on vectors of this width, with a masked tail."""

    def body(builder, count, *pointers):
        with builder.loop(0, count, width) as start, builder.lanes(width, 0, minimum(width, count - start)) as lane:
            step(builder, start + lane, *pointers)

    return body


def mapping(formula, operands, result, width):
    """The program `out[i] = formula(builder, x[i], y[i], ...)`."""

    def step(builder, place, out, *pointers):
        builder.store(out, place, formula(builder, *(builder.let(pointer[place]) for pointer in pointers)))

    return Program(each_element(step, width), (result, *operands))


def casting(source, result, width):
    return mapping(lambda builder, x: cast(x, type_of(np.dtype(result))), [source], result, width)


def apply(run, result, *operands):
    """Runs a compiled `mapping`, and checks that it writes nothing past the end."""
    count = len(operands[0])
    out = np.full(count + 16, 1, result)
    run(count, out, *operands)
    assert (out[count:] == 1).all()
    return out[:count]


def edge_values(dtype):
    """Values at which arithmetic tends to go wrong, and a few plain ones."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True, True])
    if dtype.kind == "c":
        parts = [0.0, -0.0, 1, -2, 0.3, np.inf, -np.inf, np.nan]
        return np.array([*itertools.starmap(complex, itertools.product(parts, parts)), 1e-9 - 2e-9j, 3 + 4j, 5], dtype)
    if is_inexact(dtype):
        info = ml_dtypes.finfo(dtype)
        sizes = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 100, np.inf, info.max, info.tiny, info.smallest_subnormal]
        return np.array([*map(float, sizes), *(-float(size) for size in sizes), np.nan], dtype)
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 100, info.bits - 1, info.bits, info.max - 1, info.max, info.max // 2 + 1]
    return np.array(values + ([-1, -2, -7, -100, info.min, info.min + 1] if info.min else []), dtype)


def assert_identical(actual, expected, message=""):
    """Equal values, and zeros of equal sign. NaN equals NaN."""
    assert actual.dtype == expected.dtype, message
    if not is_inexact(actual.dtype):
        np.testing.assert_array_equal(actual, expected, err_msg=message)
        return
    with np.errstate(invalid="ignore"):
        actual, expected = (array.astype(np.complex128).view(np.float64) for array in (actual, expected))
    np.testing.assert_array_equal(actual, expected, err_msg=message)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]), message)
