"""`sa.solve_triangular` against SciPy's dense solver and PyTorch's derivative of it."""

import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.testing import assert_allclose

import sparsa as sa

rng = np.random.default_rng(0)


def matrix(n, dtype=np.float64):
    a = (rng.normal(size=(n, n)) * (rng.random((n, n)) < 0.2) / 4 + np.diag(rng.uniform(1, 2, n))).astype(dtype)
    return a * np.exp(1j * rng.random((n, n))) if a.dtype.kind == "c" else a


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("format", ["csr", "csc", "dense", "bsr(2,2)"])
def test_only_the_triangle_is_read(format, lower):
    for n, columns in (31, ()), (0, ()), (1, ()), (31, (21,)), (31, (1,)), (31, (0,)):
        a, b = matrix(n), rng.normal(size=(n, *columns))
        given = b.copy()
        x = sa.solve_triangular(sa.asarray(a, format), given, lower)
        assert_allclose(x, scipy.linalg.solve_triangular(a, b, lower=lower), atol=1e-12, strict=True)
        assert np.array_equal(given, b)


@pytest.mark.parametrize(("dtype", "columns"), [(np.complex128, ()), (np.complex128, (3,)), (np.float32, (19,))])
def test_dtypes(dtype, columns):
    a, b = matrix(20, dtype), rng.normal(size=(20, *columns)).astype(np.float32)
    expected = scipy.linalg.solve_triangular(a, b, lower=True)
    assert_allclose(sa.solve_triangular(sa.asarray(a, "csr"), b), expected, atol=1e-5, strict=True)


def test_integers_patterns_and_a_unit_diagonal():
    assert_allclose(sa.solve_triangular([[2, 0], [1, 4]], [1, 2]), [0.5, 0.375])
    chain = sa.asarray(np.eye(4, k=-1), "coo").pattern
    assert_allclose(sa.solve_triangular(chain, np.ones(4), unit_diagonal=True), [1, 0, 1, 0])


@pytest.mark.parametrize(
    ("format", "lower", "unit", "columns"),
    [("csr", True, False, ()), ("csc", False, True, (3,)), ("coo", False, False, (9,)), ("dense", True, False, ())],
)
def test_gradients(format, lower, unit, columns):
    a, b = matrix(12), rng.normal(size=(12, *columns))
    A = sa.asarray(a, format)

    def loss(A, b):
        return sa.sum(sa.tanh(sa.solve_triangular(A, b, lower, unit_diagonal=unit)))

    dA, db = sa.grad(loss, (0, 1))(A, b)
    ta, tb = torch.tensor(a, requires_grad=True), torch.tensor(b, requires_grad=True)
    torch.linalg.solve_triangular(ta, tb.reshape(12, -1), upper=not lower, unitriangular=unit).tanh().sum().backward()
    assert_allclose(sa.asarray(dA).to_numpy(), ta.grad.numpy() * ((a != 0) | (format == "dense")), atol=1e-12)
    assert_allclose(db, tb.grad, atol=1e-12)
    assert_allclose(sa.jvp(loss, (A, b), (A, b))[1], (ta.grad * ta).sum().item() + (db * b).sum(), atol=1e-10)


def test_a_batch_of_right_hand_sides_is_one_sweep():
    a, b = matrix(12), rng.normal(size=(4, 12, 3))
    mapped, A = sa.jit(sa.vmap(sa.solve_triangular, (None, 0))), sa.asarray(a, "csr")
    assert_allclose(mapped(A, b), np.linalg.solve(np.tril(a), b))
    assert "scan" not in str(mapped.explain(A, b))


@pytest.mark.parametrize("columns", [(), (21,)])
def test_a_singular_triangle(columns):
    a = matrix(6)
    A, a[4, 4] = sa.asarray(a, "csr"), 0
    for singular in sa.asarray(a, "csr"), A.with_values(a[tuple(A.coords)]), a:
        with pytest.raises(np.linalg.LinAlgError, match=r"singular.*row 4") as caught:
            sa.solve_triangular(singular, np.ones((6, *columns)))
        assert isinstance(caught.value, sa.SparsaError)


def test_bad_shapes():
    with pytest.raises(sa.SparsaError, match="square"):
        sa.solve_triangular(np.ones((3, 4)), np.ones(3))
    with pytest.raises(sa.SparsaError, match="3 rows"):
        sa.solve_triangular(np.eye(3), np.ones(4))
