"""Each function agrees with NumPy on every combination of edge values, in scalar and in vector code."""

import functools

import ml_dtypes
import numpy as np
import pytest
from compiler.loop.harness import Program, apply, assert_identical, compile_all, edge_values, mapping
from compiler.notation.calls import calling, result_dtype
from compiler.notation.references import OUTSIDE_NUMPY, REFERENCES
from value_types import BFLOAT16_DTYPE, DTYPES

from sparsa.compiler.loop.loop_expressions import TRUE, ZERO, Constant, Load
from sparsa.compiler.loop.statements import Store
from sparsa.compiler.loop.types import type_of
from sparsa.compiler.notation.functions import FUNCTIONS
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.errors import SparsaTypeError

COMPARISONS = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"
# NumPy's choice between 0.0 and -0.0 here depends on the processor.
EITHER_ZERO = "maximum", "minimum", "clip", "relu"
# Where C gives no rule for a complex function at infinity or NaN, NumPy's results are accidents of its formulas.
FINITE_ONLY = "expm1", "log1p", "power", "reciprocal", "sigmoid", "sign"


def combinations(dtypes):
    values = [edge_values(dtype)[:: 3 if len(dtypes) == 3 and np.dtype(dtype).kind == "c" else 1] for dtype in dtypes]
    return [grid.ravel() for grid in np.meshgrid(*values, indexing="ij")]


def expected_values(name, operands):
    """NumPy's result. Floats are computed in double precision, and rounded once."""
    wanted, result = FUNCTIONS[name].signature(*(operand.dtype for operand in operands))
    operands = [operand.astype(dtype) for operand, dtype in zip(operands, wanted)]
    if name == "power" and result.kind == "i":
        base, exponent = operands
        return np.where((exponent < 0) & (abs(base) != 1), 0, base ** np.where(exponent < 0, exponent & 1, exponent))
    if name == "reciprocal" and not is_inexact(result):
        return np.where(operands[0] == 0, 0, np.reciprocal(operands[0]))
    if name == "log1p" and result.kind == "c":
        x = operands[0].astype(complex)
        return np.where(abs(x) < 1e-6, x - x * x / 2, np.log1p(x)).astype(result)
    widened = (x.astype(np.promote_types(x.dtype, np.float64)) if is_inexact(x.dtype) else x for x in operands)
    return REFERENCES[name](*widened).astype(result)


def check(name, run, dtypes):
    operands, message = combinations(dtypes), f"{name}{tuple(map(str, dtypes))}"
    if name in FINITE_ONLY and dtypes[0].kind == "c":
        keep = np.isfinite(operands).all(axis=0) & ((operands[0] != 0) | (name != "reciprocal"))
        operands = [operand[keep] for operand in operands]
    with np.errstate(all="ignore"):
        expected = expected_values(name, operands)
    actual = apply(run, expected.dtype, *operands)
    if not is_inexact(expected.dtype):
        assert_identical(actual, expected, message)
        return
    info = ml_dtypes.finfo(expected.dtype)
    tolerance = float(info.eps) * (1 if info.bits == 16 else 8)
    actual, expected = actual.astype(complex), expected.astype(complex)
    with np.errstate(all="ignore"):
        error = np.nan_to_num(tolerance * abs(expected), posinf=0) + float(info.smallest_subnormal)
        for got, wanted in (actual.real, expected.real), (actual.imag, expected.imag):
            close = np.isclose(got, wanted, rtol=tolerance, atol=error, equal_nan=True)
            assert close.all(), f"{message} at {[x[~close] for x in operands]}: {got[~close]}, not {wanted[~close]}"
    if name not in EITHER_ZERO and dtypes[0].kind != "c":
        zero = expected == 0
        np.testing.assert_array_equal(np.signbit(actual.real[zero]), np.signbit(expected.real[zero]), message)


def is_worth_testing(name, dtype):
    """Leaves out what is refused, and most cases that only add a cast to another dtype's code."""
    try:
        wanted, _ = FUNCTIONS[name].signature(*[dtype] * FUNCTIONS[name].arity)
    except SparsaTypeError:
        return False
    if dtype in (np.float16, BFLOAT16_DTYPE):
        return name in ("add", "multiply", "divide", "sqrt", "exp", "gelu", "maximum", "less", "isnan", "where", "sin")
    return wanted[-1] == dtype or name in ("multiply", "divide", "sqrt", "logical_and", "logical_not")


@functools.cache
def compiled(dtype, width):
    names = [name for name in FUNCTIONS if is_worth_testing(name, dtype)]
    return dict(zip(names, compile_all([calling(name, [dtype] * FUNCTIONS[name].arity, width) for name in names])))


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_functions_agree_with_numpy(dtype, width):
    faults = []
    for name, run in compiled(dtype, width).items():
        try:
            check(name, run, [dtype] * FUNCTIONS[name].arity)
        except AssertionError as fault:
            faults.append(str(fault))
    assert not faults, "\n".join(faults)


def test_every_function_is_run():
    assert all(any(is_worth_testing(name, dtype) for dtype in DTYPES) for name in FUNCTIONS)
    assert not any(hasattr(np, name) for name in OUTSIDE_NUMPY)


def test_mixed_signs_compare_exactly():
    pairs = ("int64", "uint64"), ("uint64", "int64"), ("int8", "uint64"), ("uint8", "int8")
    cases = [(name, pair) for name in COMPARISONS for pair in pairs]
    for (name, pair), run in zip(cases, compile_all([calling(name, pair, 4) for name, pair in cases])):
        x, y = combinations(pair)
        expected = REFERENCES[name](x.astype(object), y.astype(object))
        assert_identical(apply(run, result_dtype(name, *pair), x, y), expected, f"{name}{pair}")


@pytest.mark.parametrize(("dtype", "exponents"), [("float32", [-1, 0, 0.5, 1, 2, 3]), ("int32", [-2, -1, 0, 1, 2, 13])])
def test_constant_exponents(dtype, exponents):
    def raising(exponent):
        return lambda builder, x: FUNCTIONS["power"].emit(builder, x, Constant(x.type, exponent))

    x = edge_values(dtype)
    for exponent, run in zip(exponents, compile_all([mapping(raising(e), [dtype], dtype, 4) for e in exponents])):
        with np.errstate(all="ignore"):
            expected = expected_values("power", [x, np.full_like(x, exponent)])
        assert_identical(apply(run, dtype, x), expected, f"exponent {exponent}")


def test_complex_division_does_not_overflow_early():
    x, y = np.array([3e30 + 4e30j, 1e-30j], np.complex64), np.array([1e30 - 2e30j, 1e-30 + 1e-30j], np.complex64)
    actual = apply(compiled(x.dtype, 4)["divide"], x.dtype, x, y)
    np.testing.assert_allclose(actual, [-1 + 2j, 0.5 + 0.5j], rtol=1e-6)


def test_reducing_functions_take_vectors():
    def on_vectors(name, dtype):
        def body(builder, count, out, *pointers):
            type, mask = type_of(np.dtype(dtype)).vector(4), Constant(TRUE.type.vector(4), True)
            operands = (builder.let(Load(type, pointer, ZERO, mask)) for pointer in pointers)
            builder.emit(Store(out, ZERO, FUNCTIONS[name].emit(builder, *operands), mask))

        return Program(body, (dtype,) * 3)

    cases = [(name, d) for name in ("add", "multiply", "maximum", "minimum") for d in ("bool", "uint32", "float32")]
    cases += [("add", "complex64"), ("multiply", "complex128")]
    for (name, dtype), run in zip(cases, compile_all([on_vectors(*case) for case in cases])):
        x, y = np.array([0, 3, 0, 5], dtype), np.array([0, 0, 2, 7], dtype)
        if x.dtype.kind == "c":
            x, y = x + 1j, y - 2j
        assert_identical(apply(run, dtype, x, y), REFERENCES[name](x, y), name)
