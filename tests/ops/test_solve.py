"""`sa.solve` against NumPy's direct solver and PyTorch's derivative of it, and tensors in SciPy's solvers."""

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sla
import torch
from numpy.testing import assert_allclose

import sparsa as sa

rng = np.random.default_rng(0)


def poisson(side, dtype=np.float64):
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sp.kronsum(line, line, format="csr").astype(dtype)


def general(n, dtype=np.float64):
    return sp.csr_array(sp.random_array((n, n), density=0.15, rng=n, dtype=dtype) + 3 * sp.eye_array(n), dtype=dtype)


@pytest.mark.parametrize("method", ["cg", "bicgstab", "gmres"])
def test_columns_of_any_scale_converge_each_by_itself(method):
    S = poisson(9) if method == "cg" else general(81)
    b = rng.normal(size=(81, 5)) * [1, 0, 1e-200, 1e200, 0]
    b[3, 4] = 1
    x, expected = sa.solve(sa.asarray(S), b, method), np.linalg.solve(S.toarray(), b)
    assert (np.abs(x - expected) <= 1e-8 * np.abs(expected).max(axis=0)).all()


def test_other_sizes_and_tolerances_compile_nothing():
    sa.solve(general(50), np.ones(50), rtol=1e-3, maxiter=100)
    compiles = sa.stats()["compiles"]
    for n, rtol in (60, 1e-6), (70, 1e-12):
        S, b = general(n), rng.normal(size=n)
        assert np.linalg.norm(S @ sa.solve(S, b, rtol=rtol, maxiter=n) - b) <= rtol * np.linalg.norm(b)
    assert sa.stats()["compiles"] == compiles


def test_matrices_on_which_plain_bicgstab_breaks_down():
    for dense in [[0.0, 1], [-1, 0]], [[0.0, 1], [1, 0]], np.eye(2), np.roll(np.eye(6), 1, axis=0):
        b = np.eye(len(dense))[0]
        assert_allclose(sa.solve(sp.csr_array(dense), b), np.linalg.solve(dense, b), atol=1e-9)


def test_single_precision_gets_as_near_as_rounding_allows():
    S, b = poisson(60, np.float32), np.ones(3600, np.float32)
    x = sa.solve(S, b, "cg")
    assert x.dtype == np.float32
    assert_allclose(x, sla.spsolve(S.astype(float), b), rtol=1e-4)
    with pytest.raises(sa.ConvergenceError, match=r"stalled.*float64"):
        sa.solve(S, b, "cg", rtol=1e-9)


def test_complex_and_integer_systems():
    S, b = general(30, np.complex128), rng.normal(size=30) + 1j
    assert_allclose(sa.solve(sa.asarray(S, "coo"), b), np.linalg.solve(S.toarray(), b), atol=1e-8)
    assert_allclose(sa.solve([[2, 1], [1, 3]], [1, 2], "cg"), [0.2, 0.6])


def test_preconditioners_and_first_guesses_save_iterations():
    scale = sp.diags_array(np.logspace(0, 3, 64))
    S, b = sp.csr_array(scale @ poisson(8) @ scale), rng.normal(size=64)
    expected = np.linalg.solve(S.toarray(), b)
    assert_allclose(sa.solve(S, b, "cg", M="jacobi", maxiter=60), expected, atol=1e-9)
    assert_allclose(sa.solve(S, b, "cg", M=np.linalg.inv(S.toarray()), maxiter=2), expected, atol=1e-9)
    assert_allclose(sa.solve(S, b, "cg", x0=expected, maxiter=0), expected)
    with pytest.raises(sa.ConvergenceError, match="reached maxiter after 60 iterations"):
        sa.solve(S, b, "cg", x0=0 * b, maxiter=60)


@pytest.mark.parametrize("shape", [(20,), (20, 3)])
def test_gradients_of_both_arguments(shape):
    S, b = general(20), rng.normal(size=shape)
    gradient = sa.grad(lambda A, b: sa.sum(sa.tanh(sa.solve(A, b))), argnums=(0, 1))
    dA, db = (sa.jit(gradient) if len(shape) == 1 else gradient)(sa.asarray(S), b)
    tA, tb = torch.tensor(S.toarray(), requires_grad=True), torch.tensor(b, requires_grad=True)
    torch.linalg.solve(tA, tb).tanh().sum().backward()
    assert dA.nnz == S.nnz
    assert_allclose(dA.to_numpy(), tA.grad.numpy() * (S.toarray() != 0), atol=1e-8)
    assert_allclose(db, tb.grad, atol=1e-8)


def test_gradients_reach_pytorch():
    S, b = poisson(3), torch.ones(9, dtype=torch.float64, requires_grad=True)
    sa.solve(S, b, "cg").sum().backward()
    assert_allclose(b.grad, sla.spsolve(S, np.ones(9)))


def test_a_second_derivative():
    S, b = poisson(3), rng.normal(size=9)
    A = sa.asarray(S)
    found = sa.grad(lambda v: sa.sum(sa.grad(lambda v: sa.sum(sa.solve(A.with_values(v), b, "cg") ** 2))(v) ** 2))(
        S.data
    )
    values = torch.tensor(S.data, requires_grad=True)
    dense = torch.zeros(9, 9, dtype=torch.float64).index_put(tuple(torch.tensor(A.coords)), values)
    (first,) = torch.autograd.grad(torch.linalg.solve(dense, torch.tensor(b)).square().sum(), values, create_graph=True)
    assert_allclose(found, torch.autograd.grad(first.square().sum(), values)[0], atol=1e-7)


def test_implicit_time_steps_in_a_scan():
    S, b = poisson(4), rng.normal(size=16)
    A, inverse = sa.asarray(S), np.linalg.inv(S.toarray())
    found = sa.grad(lambda b: sa.sum(sa.scan(lambda x, _: (sa.solve(A, x, "cg"), None), b, length=3)[0]))(b)
    assert_allclose(found, np.linalg.matrix_power(inverse, 3).sum(axis=0), atol=1e-8)


def test_a_failure_is_an_error_and_never_a_wrong_answer():
    singular = sp.csr_array(np.ones((4, 4)))
    with pytest.raises(sa.ConvergenceError, match="did not converge"):
        sa.solve(singular, np.arange(4.0))
    for bad in np.nan, np.inf:
        with pytest.raises(sa.ConvergenceError, match="infinity or NaN"):
            sa.solve(general(4), np.array([1, bad, 0, 0]))
    with pytest.raises(sa.ConvergenceError, match="did not converge"):
        sa.jit(lambda A, b: sa.sum(sa.solve(A, b, "cg")))(singular, np.arange(4.0))


def test_a_solver_that_diverges_stops_early():
    S = sp.csr_array(sp.random_array((3000, 3000), density=0.002, rng=0) + 0.1 * sp.eye_array(3000))
    with pytest.raises(sa.ConvergenceError, match=r"diverged after \d{1,3} iterations"):
        sa.solve(S, np.ones(3000), "cg")


def test_gmres_restarts_and_takes_complex_values():
    S, b = general(30, np.complex128), rng.normal(size=30) + 1j
    assert_allclose(sa.solve(S, b, "gmres", M="jacobi", restart=3), np.linalg.solve(S.toarray(), b), atol=1e-8)
    shift, b = sp.csr_array(np.roll(np.eye(40), 1, axis=0)), np.eye(40)[0]
    assert_allclose(sa.solve(shift, b, "gmres", restart=40, maxiter=40), shift.T @ b, atol=1e-9)
    with pytest.raises(sa.ConvergenceError, match=r"stalled.*restart"):
        sa.solve(shift, b, "gmres")


def test_a_function_of_a_grid_and_the_gradient_of_what_it_uses():
    line = sa.asarray(sp.diags_array([-1.0, 2.0, -0.5], offsets=[-1, 0, 1], shape=(5, 5)), "csr")
    shift, b, direction = rng.random((3, 5, 5))

    def solved(shift, b):
        return sa.solve(lambda u: line @ u + u @ line.T + shift * u, b, "gmres", M=lambda r: r / (4 + shift))

    inverse = np.linalg.inv(sp.kronsum(line.to_scipy(), line.to_scipy()).toarray() + np.diag(shift.ravel()))
    x, y = (inverse @ b.ravel()).reshape(5, 5), inverse.sum(axis=0).reshape(5, 5)
    found = sa.grad(lambda *given: sa.sum(solved(*given)), (0, 1))(shift, b)
    assert_allclose(found, [-y * x, y], atol=1e-8)
    found = sa.jvp(lambda shift: solved(shift, b), (shift,), (direction,))
    assert_allclose(found, [x, (-inverse @ (direction * x).ravel()).reshape(5, 5)], atol=1e-8)


def test_a_function_is_read_anew_and_is_never_answered_wrongly():
    d, b = np.arange(1.0, 5), np.full(4, 8.0)

    def scaled(x):
        return d * x

    assert_allclose(sa.solve(scaled, b, "cg"), b / d)
    d = d + 1
    assert_allclose(sa.solve(scaled, b, "cg"), b / d)
    with pytest.raises(sa.ConvergenceError, match="linear"):
        sa.solve(lambda x: d * x * 0 + 1, b, "cg")


def test_triangular_solves_precondition():
    S, b = poisson(12), rng.normal(size=144)
    A, expected = sa.asarray(S), np.linalg.solve(S.toarray(), b)

    def gauss_seidel(r):
        return sa.solve_triangular(A, 4 * sa.solve_triangular(A, r), lower=False)

    assert_allclose(sa.solve(A, b, "cg", M=gauss_seidel, maxiter=25), expected, atol=1e-8)
    with pytest.raises(sa.ConvergenceError, match="maxiter"):
        sa.solve(A, b, "cg", maxiter=25)


def test_a_batch_of_matrices():
    S, b = general(20), rng.normal(size=(2, 20))
    A, values = sa.asarray(S), S.data * rng.uniform(1, 2, (2, S.nnz))
    found = sa.vmap(lambda values, b: sa.solve(A.with_values(values), b))(values, b)
    assert_allclose(found, [np.linalg.solve(A.with_values(v).to_numpy(), own) for v, own in zip(values, b)], atol=1e-8)


def test_an_empty_system():
    assert sa.solve(sp.csr_array((0, 0)), np.zeros(0), "cg").shape == (0,)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A": np.ones((3, 4))}, "square"),
        ({"b": np.ones(4)}, "3 rows"),
        ({"x0": np.ones(2)}, "x0 must have shape"),
        ({"M": np.ones(3)}, "M must have shape"),
        ({"M": "ilu"}, "jacobi"),
        ({"method": "minres"}, "bicgstab"),
        ({"restart": 0}, "restart"),
        ({"A": lambda x: x[:2]}, r"A must return b's shape \(3,\), and returns \(2,\)"),
        ({"M": lambda x: None}, "M must return one array"),
        ({"A": lambda x: x, "M": "jacobi"}, "diagonal"),
        ({"rtol": -1}, "rtol"),
        ({"atol": "small"}, "atol"),
        ({"maxiter": 2.5}, "maxiter"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(sa.SparsaError, match=message):
        sa.solve(**{"A": np.eye(3), "b": np.ones(3), **changes})


@pytest.mark.parametrize(
    "name", ["cg", "minres", "bicg", "bicgstab", "cgs", "gmres", "lgmres", "qmr", "gcrotmk", "tfqmr"]
)
def test_scipy_solvers_take_a_tensor(name):
    S, b = poisson(6), rng.normal(size=36)
    x, info = getattr(sla, name)(sa.asarray(S), b, rtol=1e-10)
    assert info == 0
    assert_allclose(x, sla.spsolve(S, b), atol=1e-7)


def test_scipys_direct_solver_is_told_what_to_call():
    with pytest.raises(ValueError) as caught:
        sla.spsolve(sa.asarray(poisson(2)), np.ones(4))
    assert "to_scipy()" in str(caught.value.__cause__)


def test_scipy_least_squares_and_spectra_take_a_tensor():
    S, b = general(30, np.complex128)[:, :20], rng.normal(size=30)
    A, P = sa.asarray(S), poisson(6)
    for solver in sla.lsqr, sla.lsmr:
        assert_allclose(solver(A, b + 0j, atol=1e-12, btol=1e-12)[0], np.linalg.lstsq(S.toarray(), b)[0], atol=1e-8)
    assert_allclose(sla.svds(A, 2)[1], np.linalg.svdvals(S.toarray())[1::-1])
    largest = np.linalg.eigvalsh(P.toarray())[-1:]
    assert_allclose(sla.eigsh(sa.asarray(P), 1)[0], largest)
    assert_allclose(sla.eigs(sa.asarray(P), 1)[0], largest)
    assert_allclose(sla.lobpcg(sa.asarray(P), rng.normal(size=(36, 1)), maxiter=200)[0], largest)
