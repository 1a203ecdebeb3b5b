"""Casts between all dtypes agree with NumPy and ml_dtypes."""

import warnings

import numpy as np
import pytest
from compiler.loop.harness import apply, assert_identical, casting, compile_all, edge_values, mapping
from value_types import BFLOAT16_DTYPE, DTYPES

from sparsa.backends.llvm.machine import find_target, host_target
from sparsa.compiler.loop.loop_expressions import TRUE, Constant, cast, select
from sparsa.compiler.loop.types import type_of
from sparsa.compiler.notation.promotion import is_inexact


def astype(values, dtype):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
        return values.astype(dtype)


def convertible(source, result):
    """Floats outside an integer dtype's range have no defined result."""
    values = edge_values(source)
    if is_inexact(source) and result.kind in "iu":
        real = astype(values, np.float64)
        return values[(real >= np.iinfo(result).min) & (real < np.iinfo(result).max)]
    return values


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_pair_of_dtypes(source):
    cases = [(result, width) for result in DTYPES for width in (1, 4)]
    for (result, width), run in zip(cases, compile_all([casting(source, *case) for case in cases])):
        values = convertible(source, result)
        expected = values != 0 if result.kind == "b" else astype(values, result)
        assert_identical(apply(run, result, values), expected, f"to {result}, {width} lanes")


@pytest.mark.parametrize("cpu", [None, "x86-64-v2"], ids=["host", "without_float16_instructions"])
@pytest.mark.parametrize("half", [np.dtype(np.float16), BFLOAT16_DTYPE], ids=str)
def test_every_16_bit_float_and_every_tie(half, cpu):
    if cpu and not host_target().triple.startswith("x86"):
        pytest.skip("needs an x86 processor")
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    wide = astype(every, np.float64)
    with np.errstate(invalid="ignore"):
        ties = np.append((wide[:-1] + wide[1:]) / 2, [65520, -65520, 1e5, 1e39, 1e-300])
    for dtype in np.float32, np.float64:
        widen, narrow = compile_all([casting(half, dtype, 8), casting(dtype, half, 8)], find_target(cpu))
        assert_identical(apply(widen, dtype, every), astype(every, dtype))
        middle = astype(ties, dtype)
        with np.errstate(all="ignore"):
            around = np.nextafter(middle, -np.inf), middle, np.nextafter(middle, np.inf), astype(wide, dtype)
        values = np.concatenate(around)
        assert_identical(apply(narrow, half, values), astype(values, half))


def test_constants_of_every_dtype():
    def choosing(dtype):
        type = type_of(dtype)
        return mapping(lambda builder, x: select(x, cast(TRUE, type), Constant(type, 100)), [bool], dtype, 4)

    for dtype, run in zip(DTYPES, compile_all([choosing(dtype) for dtype in DTYPES])):
        assert_identical(apply(run, dtype, np.array([True, False])), np.array([1, 100]).astype(dtype))
