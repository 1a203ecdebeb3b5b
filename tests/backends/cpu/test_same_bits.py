"""Light code and the best code compute the same bits."""

import drawing_optimizations
import numpy as np
import pytest

import sparsa as sa
from sparsa.backends.cpu.runtime.routine import Routine

FUNCTIONS = ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "softplus", "erf", "gelu", "sin"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_and_sums_of_products(dtype):
    x, y = np.random.default_rng(0).uniform(0.1, 9, (2, 37, 70)).astype(dtype)
    A = sa.random(37, density=0.4, dtype=dtype, rng=0)

    def f(A, x, y):
        powers = 2.0**x + 10.0**y + x**0.5
        return powers, sum(getattr(sa, name)(x * y) for name in FUNCTIONS), A @ (x - y * 0.1), sa.var(x, axis=1)

    assert drawing_optimizations.compare(lambda: sa.jit(f)(A, x, y)) == 1


@pytest.mark.parametrize("text", ["a * b + c", "c + a * b", "a * b - c", "c - a * b", "-(a * b) - c", "c - -(a * b)"])
def test_a_multiply_add_keeps_its_signs(text):
    """In the Loop IR, since an expression's own sums are never fused."""

    def write(builder, x, result):
        with builder.loop(0, result.length) as place:
            terms = {name: builder.let(x.data[3 * place + number]) for number, name in enumerate("abc")}
            builder.store(result.data, place, eval(text, terms))

    write.__qualname__ += text
    Routine(write)(x := np.arange(2.0, 59), result := np.empty(19))
    assert np.array_equal(result, eval(text, dict(zip("abc", x.reshape(-1, 3).T))))


def test_equal_products_cancel():
    a, b = np.random.default_rng(0).normal(size=(2, 50))
    assert not sa.jit(lambda a, b, c, d: a * b - c * d)(a, b, a.copy(), b.copy()).any()
    assert not sa.jit(lambda z: z * sa.conj(z))(a + 1j * b).imag.any()
