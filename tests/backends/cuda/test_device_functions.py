"""Every elementwise function on the GPU, in the simulator, and through `ptxas`."""

import numpy as np
import pytest
from gpu_programs import sample_matrix
from mock_cuda import to_gpu, to_numpy

import sparsa as sa
from sparsa.compiler.notation.functions import FUNCTIONS

torch = pytest.importorskip("torch")

CIRCULAR = ["sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "arcsinh", "arccosh", "arctanh"]
INLINE = [*CIRCULAR, "log10", "arctan2", "hypot", "remainder", "floor_divide"]
COMPLEX = [*CIRCULAR, "tanh", "sqrt", "exp", "expm1", "log", "log1p", "abs", "sign", "power", "divide"]
SPECIAL = [0, -0.0, 1, -1, 0.5, np.inf, -np.inf, np.nan, np.pi, 89, 710, 1e-45]


def applying(names):
    return sa.jit(lambda x, y: [getattr(sa, name)(*(x, y)[: FUNCTIONS[name].arity]) for name in names])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_what_the_c_library_does_on_a_cpu_is_within_a_few_ulp(loaded, dtype):
    rng, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    drawn = rng.integers(0, 256, (2, 300 * size), np.uint8).view(dtype), *(rng.uniform(-r, r, (2, 300)) for r in (1, 9))
    x, y = np.hstack([*drawn, np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1))]).astype(dtype)
    for name, result in zip(INLINE, applying(INLINE)(to_gpu(x), to_gpu(y)), strict=True):
        is_exact = name in ("remainder", "floor_divide")
        operands = (own if is_exact else own.astype(np.float64) for own in (x, y)[: FUNCTIONS[name].arity])
        result, expected = to_numpy(result), getattr(np, name)(*operands).astype(dtype)
        is_near = (result == expected) | (abs(result - expected) <= np.spacing(abs(expected)) * 4 * (not is_exact))
        is_right = np.where(
            np.isnan(expected), np.isnan(result), is_near & (np.signbit(result) == np.signbit(expected))
        )
        assert is_right.all(), (name, *(own[~is_right] for own in (x, y, result, expected)))


def test_the_floats_that_lie_nearest_to_a_multiple_of_a_right_angle(any_gpu):
    single, double = np.float32([16367173 * 2.0**72]), np.array([6381956970095103 * 2.0**797])
    np.testing.assert_allclose(to_numpy(sa.cos(to_gpu(single))), -1.6147697982476211e-09, rtol=2e-7)
    np.testing.assert_allclose(to_numpy(sa.cos(to_gpu(double))), -4.687165924254628e-19, rtol=4e-16)


def test_complex_functions_match_numpy_on_both_sides_of_their_cuts(any_gpu):
    parts = [-40, -2.5, -0.7, -1e-3, -0.0, 0.0, 1e-9, 0.4, 1.5, 30]
    x = np.array([complex(a, b) for a in parts for b in parts if a or b])
    for name, result in zip(COMPLEX, applying(COMPLEX)(to_gpu(x), to_gpu(x[::-1] / 8)), strict=True):
        expected = getattr(np, name)(*(x, x[::-1] / 8)[: FUNCTIONS[name].arity])
        expected = x / abs(x) if name == "sign" else expected  # which NumPy 1 defines otherwise
        np.testing.assert_allclose(to_numpy(result), expected, rtol=1e-13, atol=1e-15, err_msg=name)


def test_complex_products_and_sums(loaded):
    A, X = sample_matrix().astype("c8") * (1 + 2j), np.exp(1j * np.arange(38 * 4)).reshape(38, 4).astype("c8")
    function, a = sa.jit(lambda A, X, z: (A @ X * z, A @ X[:, 0], sa.sum(A))), A.to_numpy()
    for result, expected in zip(function(to_gpu(A), to_gpu(X), 2 - 1j), (a @ X * (2 - 1j), a @ X[:, 0], a.sum())):
        np.testing.assert_allclose(to_numpy(result), expected, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@np.errstate(all="ignore")
def test_every_other_function_matches_numpy_or_pytorch(loaded, dtype):
    x, y = np.random.default_rng(0).uniform(-6, 6, (2, 5, 8)).astype(dtype)
    names = [name for name in FUNCTIONS if name not in INLINE and hasattr(sa, name) and FUNCTIONS[name].arity < 3]
    bitwise = [name for name in names if name.startswith(("bitwise", "invert")) or name.endswith("shift")]
    names = [*bitwise, "remainder", "floor_divide"] if dtype == "int8" else sorted({*names} - {*bitwise, "leaky_relu"})
    for name, result in zip(names, applying(names)(to_gpu(x), to_gpu(y)), strict=True):
        if hasattr(np, name):
            expected = getattr(np, name)(*(x, y)[: FUNCTIONS[name].arity])
        else:
            expected = (getattr(torch, name, None) or getattr(torch.nn.functional, name))(torch.tensor(x).double())
        np.testing.assert_allclose(to_numpy(result), expected, rtol=1e-5, err_msg=name)
