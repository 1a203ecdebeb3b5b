"""Loops, branches and solvers on the GPU, in the simulator and through `ptxas`."""

import functools
import sys

import numpy as np
import pytest
from gpu_programs import sample_matrix, squares
from mock_cuda import to_gpu, to_numpy

import sparsa as sa

torch = pytest.importorskip("torch")

A = sample_matrix(12, 12).astype("float64")
a, X = A.to_numpy(), np.random.default_rng(0).standard_normal((5, 12))
system = a + a.T + 30 * np.eye(12)
S = sa.asarray(system, "csr")


def gradients(function, *arrays):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    return [part.numpy() for part in torch.autograd.grad(function(*tensors), tensors)]


def recurrence(A, X):
    last, states = sa.scan(lambda h, x: (sa.tanh(A @ h + x), h), X[0], X, reverse=True)
    return sa.sum(last) + squares(states)


def test_the_gradient_of_a_scan_matches_pytorch_and_never_waits(mock):
    def expected(a, X):
        h, total = X[0], 0
        for x in X.flip(0):
            h, total = torch.tanh(a @ h + x), total + h @ h
        return h.sum() + total

    function, arguments = sa.jit(sa.grad(recurrence, (0, 1))), (to_gpu(A), to_gpu(X))
    function(*arguments)
    waits = mock.waits
    of_a, of_x = function(*arguments)
    assert mock.waits == waits
    np.testing.assert_allclose(to_numpy(of_a), gradients(expected, a, X)[0] * (a != 0), atol=1e-12)
    np.testing.assert_allclose(to_numpy(of_x), gradients(expected, a, X)[1], atol=1e-12)


def test_a_scan_of_any_length_frees_all_but_its_results(mock):
    sums = sa.jit(lambda X: sa.scan(lambda total, x: (total + x, total), sa.zeros(12), X))
    for steps in 0, 1, 4:
        before = len(mock.allocations)
        last, stack = sums(to_gpu(X[:steps]))
        np.testing.assert_allclose(to_numpy(last), X[:steps].sum(0))
        np.testing.assert_allclose(to_numpy(stack), np.cumsum(X[:steps], 0) - X[:steps], atol=1e-12)
        del last, stack
        mock.cuCtxSynchronize()
        assert len(mock.allocations) == before


@pytest.mark.parametrize("steps", [0, 6])
def test_a_while_loop_and_its_gradient_run_on_the_callers_stream(mock, steps):
    def loss(x, A, steps):
        return squares(sa.while_loop(lambda s: s[1] < steps, lambda s: (sa.tanh(A @ s[0]), s[1] + 1), (x, 0))[0])

    def expected(x):
        for _ in range(steps):
            x = torch.tanh(torch.tensor(a) @ x)
        return x @ x

    cupy = sys.modules["cupy"]
    cupy.stream = 7
    result = sa.grad(loss)(cupy.asarray(X[0]), to_gpu(A), steps)
    np.testing.assert_allclose(result.get(), gradients(expected, X[0])[0])
    assert {stream for _, stream in mock.launches} == {7}


def test_a_branch_runs_one_side_and_may_choose_a_pattern(any_gpu):
    def choose(x, A, S):
        chosen = sa.cond(x[0] > 0, lambda: A * 2, lambda: S)
        return chosen, sa.grad(lambda x: squares(sa.cond(x[0] > 0, lambda: chosen.T @ x, lambda: x)))(x)

    for x in abs(X[0]), -abs(X[0]):
        chosen, gradient = sa.jit(choose)(to_gpu(x), to_gpu(A), to_gpu(S))
        assert np.array_equal(to_numpy(chosen), 2 * a if x[0] > 0 else system)
        np.testing.assert_allclose(to_numpy(gradient), 8 * a @ a.T @ x if x[0] > 0 else 2 * x)


def test_a_carry_whose_pattern_is_built_from_ids_at_each_step(any_gpu):
    ids = np.random.default_rng(1).integers(0, 12, (5, 2, 12))

    def step(M, own):
        new = sa.from_coo(own[0], M @ own[1], shape=(12, 12), format="csr")
        return new, new

    last, stack = sa.jit(lambda A, ids, X: sa.scan(step, A, (ids, X)))(*map(to_gpu, (A, ids, X)))
    expected = np.concatenate([a[None], np.zeros((5, 12, 12))])
    for number in range(5):
        np.add.at(expected[number + 1], tuple(ids[number]), expected[number] @ X[number])
    np.testing.assert_allclose(to_numpy(last), expected[-1])
    np.testing.assert_allclose(to_numpy(stack), expected[1:])


def test_a_dense_carry_changes_at_a_sparse_tensors_entries(any_gpu):
    result = sa.jit(lambda D, A: sa.scan(lambda D, _: (D + A, None), D, None, length=3)[0])(to_gpu(system), to_gpu(A))
    np.testing.assert_allclose(to_numpy(result), system + 3 * a)


def test_an_id_is_checked_at_each_step(any_gpu):
    with pytest.raises(IndexError, match="id 12 is out of range"):
        sa.jit(lambda x, ids: sa.scan(lambda c, i: (c + x[i], None), 0.0, ids))(to_gpu(X[0]), to_gpu(np.arange(9, 14)))


@pytest.mark.parametrize(("method", "b"), [("cg", X[0]), ("gmres", X[:2].T)])
def test_solve_matches_numpy(loaded, method, b):
    solve = functools.partial(sa.solve, to_gpu(S), to_gpu(b), method, M="jacobi", rtol=1e-4, restart=3)
    np.testing.assert_allclose(to_numpy(solve(maxiter=99)), np.linalg.solve(system, b), atol=2e-5)
    with pytest.raises(sa.ConvergenceError, match=r"reached maxiter after 1 iterations.* where 0.0001 is needed"):
        solve(maxiter=1)


def test_the_gradient_of_gmres_compiles():
    function = sa.jit(sa.grad(lambda b, S: sa.sum(sa.solve(S, b, "gmres"))))
    assert "in blocks of" in str(function.explain(X[0], S, target="sm_80"))


@pytest.mark.parametrize(("format", "b"), [("csr", X[0]), ("csc", X.T)])
def test_solve_triangular_and_its_gradient(loaded, format, b):
    of_s, of_b = sa.grad(lambda S, b: squares(sa.solve_triangular(S, b)), (0, 1))(to_gpu(S.asformat(format)), to_gpu(b))
    expected = gradients(lambda S, b: torch.linalg.solve(S.tril(), b).square().sum(), system, b)
    np.testing.assert_allclose(to_numpy(of_s), expected[0] * (system != 0), atol=1e-12)
    np.testing.assert_allclose(to_numpy(of_b), expected[1], atol=1e-12)
    with pytest.raises(np.linalg.LinAlgError, match="row 0"):
        sa.solve_triangular(to_gpu(A.asformat(format)), to_gpu(b))
