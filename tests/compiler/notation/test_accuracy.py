"""The inline functions are within a few units in the last place, over the whole range."""

import decimal
import functools
import math

import numpy as np
import pytest
from compiler.loop.harness import apply, compile_all
from compiler.notation.calls import calling

from sparsa.backends.llvm.machine import find_target, host_target

PI = decimal.Decimal("3.14159265358979323846264338327950288419716939937510582097494459")


def normal(x):
    """Phi(x), by its series near zero and by a continued fraction in the tails."""
    density = (-x * x / 2).exp() / (2 * PI).sqrt()
    if abs(x) < 5:
        total = term = x
        for odd in range(3, 200, 2):
            term *= x * x / odd
            total += term
        return density * total + decimal.Decimal("0.5")
    fraction = abs(x)
    for depth in range(60, 0, -1):
        fraction = abs(x) + depth / fraction
    return density / fraction if x < 0 else 1 - density / fraction


def tiny(x):
    return abs(x) < 1e-25


# By name: the bound in ulp, and the function on decimals.
EXACT = {
    "exp": (1.5, lambda x: x.exp()),
    "expm1": (2.5, lambda x: x if tiny(x) else x.exp() - 1),
    "log": (1.5, lambda x: x.ln()),
    "log2": (2.5, lambda x: x.ln() / decimal.Decimal(2).ln()),
    "log1p": (2, lambda x: x if tiny(x) else (1 + x).ln()),
    "tanh": (3, lambda x: x if tiny(x) else 1 - 2 / ((2 * x).exp() + 1)),
    "sigmoid": (3, lambda x: 1 / (1 + (-x).exp())),
    "softplus": (3, lambda x: x.exp() if x < -60 else (1 + x.exp()).ln()),
    "silu": (4, lambda x: x / (1 + (-x).exp())),
    "erf": (2.5, lambda x: 2 * x / PI.sqrt() if tiny(x) else 2 * normal(x * decimal.Decimal(2).sqrt()) - 1),
    "gelu": (7, lambda x: x * normal(x)),
}
DTYPES = np.float32, np.float64


def arguments(name, dtype, count=150):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    reach = -math.log(info.smallest_subnormal) + 10
    small = np.exp(random.uniform(math.log(info.smallest_subnormal), 0, count))
    if name.startswith("log"):
        large = np.exp(random.uniform(0, math.log(info.max), count))
        x = np.concatenate([small, large, random.uniform(0, 3, 2 * count), 1 + random.normal(0, 1e-3, count)])
        return (np.concatenate([x - 1, small, -small]) if name == "log1p" else x).astype(dtype)
    reach = math.sqrt(2 * reach) if name in ("erf", "gelu") else reach
    ends = math.log(info.max) + random.uniform(-1, 0.1, 20), random.uniform(-reach, -0.9 * reach, count)
    spread = (random.uniform(-limit, limit, count) for limit in (0.5, 2, 6, 20, reach))
    return np.concatenate([small * random.choice([-1, 1], count), *ends, *spread]).astype(dtype)


@functools.cache
def reference(name, dtype):
    x = arguments(name, dtype)
    with decimal.localcontext(prec=60):
        exact = [EXACT[name][1](decimal.Decimal(float(value))) for value in x]
    with np.errstate(over="ignore"):
        return x, exact, np.array([float(value) for value in exact]).astype(dtype)


@functools.cache
def compiled(cpu):
    cases = [(name, dtype) for name in EXACT for dtype in DTYPES]
    return dict(zip(cases, compile_all([calling(name, [dtype], 4) for name, dtype in cases], find_target(cpu))))


@pytest.mark.parametrize("cpu", [None, "x86-64-v2"], ids=["host", "without_fused_multiply_add"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", EXACT)
def test_error_is_within_bound(name, dtype, cpu):
    if cpu and not host_target().triple.startswith("x86"):
        pytest.skip("needs an x86 processor")
    x, exact, rounded = reference(name, dtype)
    actual = apply(compiled(cpu)[name, dtype], dtype, x)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    error, worst = max(
        (abs(decimal.Decimal(float(actual[i])) - exact[i]) / decimal.Decimal(float(np.spacing(abs(rounded[i])))), x[i])
        for i in np.flatnonzero(finite)
    )
    assert error <= EXACT[name][0], f"{error:.2f} ulp at {worst!r}"


def test_float32_power_is_within_one_ulp():
    random = np.random.default_rng(0)
    base = np.exp(random.normal(0, 1, 20001) * random.choice([1e-4, 1, 20], 20001)).astype(np.float32)
    exponent = (random.uniform(-105, 88, 20001) / np.log(base + 1e-9 * (base == 1))).astype(np.float32)
    (run,) = compile_all([calling("power", [np.float32] * 2, 8)])
    expected = np.power(base, exponent, dtype=np.float64).astype(np.float32)
    np.testing.assert_array_max_ulp(apply(run, np.float32, base, exponent), expected, 1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_log2_is_exact_at_powers_of_two(dtype):
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    np.testing.assert_array_equal(apply(compiled(None)["log2", dtype], dtype, np.ldexp(dtype(1), exponents)), exponents)
