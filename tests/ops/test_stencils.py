"""Affine subscripts on sparse operands, against dense NumPy and against dictionaries of cells."""

import gc
import itertools

import numpy as np
import pytest
from drawing_stencils import DRAWS_FOR_A_PROGRAM, run_draw

import sparsa as sa
from sparsa.compiler.graph import neighbour_maps

SUM = "U[x-1,y] + U[x+1,y] + U[x,y-1] + U[x,y+1] - 4*U[x,y]"
LAPLACIAN = f"L[x,y] = M[x,y] * ({SUM})"
CONVOLUTION = "Y[x,y,k] = M[x,y] * V[x+a-1,y+b-1,c] * W[a,b,c,k]"
PIXELS = "(x, y, c) -> (x: compressed, y: compressed, c: dense)"


def grid(seed, shape=(9, 11), density=0.5):
    rng = np.random.default_rng(seed)
    return rng.normal(size=shape) * (rng.random(shape[:2]) < density).reshape(shape[:2] + (1,) * (len(shape) - 2))


def laplacian(u):
    padded = np.pad(u, 1)
    return padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] - 4 * u


def convolved(v, w):
    padded, (rows, columns, _) = np.pad(v, ((1, 1), (1, 1), (0, 0))), v.shape
    return sum(padded[a : a + rows, b : b + columns] @ w[a, b] for a in range(3) for b in range(3))


@pytest.fixture
def searches(monkeypatch):
    """It gets an item for each neighbour map that is found."""
    found, find = [], neighbour_maps._find
    monkeypatch.setattr(neighbour_maps, "_ANSWERS", {})
    monkeypatch.setattr(neighbour_maps, "_find", lambda *arguments: found.append(0) or find(*arguments))
    return found


@pytest.mark.parametrize("program", [5, 10, 27])
def test_drawn_stencils_match_numpy_and_finite_differences(program):
    for draw in range(5):
        run_draw(program * DRAWS_FOR_A_PROGRAM + draw)


def test_a_mask_gives_its_pattern_and_no_mask_gives_all_that_is_reached():
    u, m = grid(0, density=0.2), grid(1)
    U, M = sa.asarray(u, "csr"), sa.asarray(m, "csr")
    masked, whole = sa.compute(LAPLACIAN, M=M, U=U), sa.compute(f"L[x,y] = {SUM}", U=U)
    assert np.array_equal(masked.coords, M.coords) and np.allclose(masked.to_numpy(), m * laplacian(u))
    assert np.array_equal(whole.coords, np.nonzero(laplacian(u))) and np.allclose(whole.to_numpy(), laplacian(u))
    product = sa.compute("P[x,y] = M[x,y] * U[x+1,y]", M=M, U=U)
    assert np.array_equal(product.coords, np.nonzero(m[:-1] * u[1:])) and product.format == "csr"


def test_time_and_memory_follow_the_cells_of_a_huge_grid():
    side, u = 10**12, grid(2, (30, 30))
    u[0, 0] = u[-1, -1] = 1
    near = np.array(np.nonzero(u))
    U = sa.from_coo(np.hstack([near, near + side - 30]), np.tile(u[u != 0], 2), shape=(side, side), format="dcsr")
    assert np.allclose(sa.compute(LAPLACIAN, M=U.pattern, U=U).values, np.tile(laplacian(u)[u != 0], 2))

    wider = laplacian(np.pad(u, 1))
    whole = sa.compute(f"L[x,y] = {SUM}", U=U)
    assert np.allclose(whole.values, np.r_[*(part[part != 0] for part in (wider[1:, 1:], wider[:-1, :-1]))])

    def energy(U):
        return sa.compute("e = sum(x, y, (U[x+1,y] - U[x,y])**2)", U=U)

    steps = np.diff(np.pad(u, ((1, 1), (0, 0))), axis=0)
    value, gradient = sa.value_and_grad(energy)(U)
    assert np.isclose(value, (steps**2).sum() + (steps[1:] ** 2).sum())
    assert np.allclose(gradient.values[near.shape[1] :], -2 * np.diff(steps, axis=0)[u != 0])


@pytest.mark.parametrize("format", [PIXELS, "coo"])
def test_a_convolution_has_gradients_for_values_and_weights(format):
    """It has several blocks of cells, partial tiles, and channels that fill no vector."""
    rng, v = np.random.default_rng(0), grid(3, (70, 70, 19))
    w, cotangent, mask = rng.normal(size=(3, 3, 19, 21)), rng.normal(size=(70, 70, 21)), v.any(axis=2)
    M, V = sa.from_coo(np.nonzero(mask), shape=mask.shape), sa.asarray(v, format)
    step = sa.jit(sa.value_and_grad(lambda V, W: (sa.compute(CONVOLUTION, M=M, V=V, W=W) * cotangent).sum(), (0, 1)))
    value, (for_values, for_weights) = step(V, w)
    reaching, padded = cotangent * mask[..., None], np.pad(v, ((1, 1), (1, 1), (0, 0)))
    assert np.isclose(value, (convolved(v, w) * reaching).sum())
    assert np.allclose(for_values.to_numpy(), convolved(reaching, w[::-1, ::-1].swapaxes(2, 3)) * mask[..., None])
    for a, b in itertools.product(range(3), repeat=2):
        assert np.allclose(for_weights[a, b], np.tensordot(padded[a : a + 70, b : b + 70], reaching, [(0, 1)] * 2))


def test_voxels_of_a_huge_grid_may_need_converting_and_may_be_none():
    v, w, side = grid(4, (9, 11, 3)), np.random.default_rng(0).normal(size=(3, 3, 3, 2)), 10**9
    format = "(x, y, c) -> (x: compressed(nonunique), y: singleton, c: dense)"
    for own in v, 0 * v:
        M = sa.from_coo(np.nonzero(mask := own.any(axis=2)), shape=(side, side), format="coo")
        V = sa.from_coo(np.nonzero(own), own[own != 0], shape=(side, side, 3), format=format)
        assert np.allclose(sa.compute(CONVOLUTION, M=M, V=V, W=w).values, convolved(own, w)[mask].ravel())


def test_the_channels_run_as_register_tiles():
    v = grid(0, (9, 9, 32)).astype(np.float32)
    operands = {"M": sa.asarray(v[..., 0], "csr").pattern, "V": sa.asarray(v, PIXELS)}
    plan = str(sa.explain(CONVOLUTION, target="haswell", W=np.ones((3, 3, 32, 32), np.float32), **operands))
    assert "total[neighbour_row,k_lane] = 0" in plan


def test_what_is_absent_contributes_nothing_even_against_infinity():
    V = sa.from_coo([[0, 0, 2], [0, 1, 0]], [1.0, 2, 3], shape=(4, 2))
    W = np.array([[1.0, 1], [1, 1], [1, np.inf]])
    assert sa.compute("y[x] = V[x+a-1,c] * W[a,c]", V=V, W=W).to_numpy().tolist() == [3, 6, 3, 3]

    U, M = sa.from_coo([[0, 1, 5]], [0.0, 4, 0], shape=7), sa.from_coo([[0, 3]], [2, np.inf], shape=7)
    assert sa.compute("y[x] = M[x] * (U[x+1] + U[x-1])", M=M, U=U).values.tolist() == [8, 0]
    gradient = sa.grad(lambda U: sa.compute("y[x] = U[x] + sqrt(U[x]) * U[x-1]", U=U).sum())(U)
    assert gradient.values.tolist() == [3, 1, 1]


def test_strides_shifts_and_constants():
    a = grid(4)
    A = sa.asarray(a, "csr")
    assert np.array_equal(sa.compute("B[i,j] = A[2*i+1,10-j]", A=A, shape=(4, 11)).to_numpy(), a[1::2, ::-1])
    assert np.array_equal(sa.compute("B[i,j] = A[(i-1)%9,j]", A=A).to_numpy(), np.roll(a, 1, axis=0))
    assert np.array_equal(sa.compute("d[i] = A[i,i+2]", A=A).to_numpy(), a.diagonal(2))
    assert sa.compute("s = A[r,3] + A[-1,3]", A=A, r=int(row := np.flatnonzero(a[:, 3])[0])) == a[row, 3]
    y = sa.compute("y[i] = A[i+1,j] * x[j]", A=A, x=np.arange(11.0))
    assert isinstance(y, np.ndarray) and np.allclose(y, np.r_[a[1:] @ np.arange(11), 0])


def test_two_long_sparse_vectors_correlate_by_their_entries():
    V = sa.from_coo([[5, 10**11]], [2.0, 3], shape=10**12)
    U = sa.from_coo([[1, 10**10]], [10.0, 100], shape=10**12)
    y = sa.compute("y[i] = V[i+j] * U[j]", V=V, U=U, format="csf")
    assert dict(zip(y.coords[0].tolist(), y.values)) == {4: 20, 9 * 10**10: 300, 10**11 - 1: 30}


def test_new_patterns_sizes_and_shifts_compile_nothing():
    def run(seed, shape, shift):
        u = grid(seed, shape, density=seed % 3 / 2)
        U = sa.asarray(u, "csr")
        assert np.allclose(sa.compute(LAPLACIAN, M=U.pattern, U=U).to_numpy(), laplacian(u) * (u != 0))
        assert np.array_equal(sa.compute("S[x,y] = U[x+s,y]", U=U, s=shift).to_numpy()[:-shift], u[shift:])

    run(1, (9, 11), 1)
    before = sa.stats()["compiles"]
    for seed in range(2, 6):
        run(seed, (10 * seed, 7 * seed), seed)
    assert sa.stats()["compiles"] == before


def test_the_map_is_found_once_for_each_pattern(searches):
    v, w = grid(5, (9, 11, 4)), np.ones((3, 3, 4, 4))
    M, V = sa.asarray(v[..., 0], "csr").pattern, sa.asarray(v, PIXELS)
    sa.compute(CONVOLUTION, M=M, V=V, W=w)
    sa.compute(CONVOLUTION, M=M, V=V * 2, W=w)
    sa.compute(CONVOLUTION, M=M, V=sa.asarray(v, PIXELS), W=w)
    sa.grad(lambda w: sa.compute(CONVOLUTION, M=M, V=V, W=w).sum())(w)
    assert len(searches) == 1


def test_maps_do_not_pile_up(searches):
    for seed in range(40):
        U = sa.asarray(grid(seed), "csr")
        sa.compute(LAPLACIAN, M=U.pattern, U=U)
    gc.collect()
    assert len(searches) == 40 and len(neighbour_maps._ANSWERS) < 10


@pytest.mark.parametrize("carry", ["values", "tensor"])
def test_a_simulation_runs_and_is_differentiated_under_scan(carry, searches):
    u = grid(6)
    U, M, active = sa.asarray(u, "csr"), sa.asarray(1.0 * (u != 0), "csr"), u != 0

    def on_values(rate, U):
        def step(values, _):
            return values + rate * sa.compute(LAPLACIAN, M=M, U=U.with_values(values)).values, None

        return (sa.scan(step, U.values, length=6)[0] ** 2).sum()

    def on_tensors(rate, U):
        return (sa.scan(lambda U, _: (U + rate * sa.compute(LAPLACIAN, M=M, U=U), None), U, length=6)[0] ** 2).sum()

    def dense(rate, u=u):
        for _ in range(6):
            u = u + rate * laplacian(u) * active
        return (u**2).sum()

    value, slope = sa.jit(sa.value_and_grad(on_values if carry == "values" else on_tensors))(0.1, U)
    assert np.isclose(value, dense(0.1)) and np.isclose(slope, (dense(0.1 + 1e-6) - dense(0.1 - 1e-6)) / 2e-6)
    assert len(searches) == 1


def test_on_samples_a_stencil_without_working_it_out_elsewhere():
    u = grid(7, density=0.2)
    U = sa.asarray(u, "csr")

    def sampled(U):
        return sa.on(U, lambda change: change + 1, sa.compute(f"L[x,y] = {SUM}", U=U))

    for result in sampled(U), sa.jit(sampled)(U):
        assert np.allclose(result.values, laplacian(u)[u != 0] + 1)
    assert "stored(" not in str(sa.jit(sampled).explain(U))


def test_jvp_and_vmap():
    u, values = grid(8), np.random.default_rng(0).normal(size=(3, np.count_nonzero(grid(8))))
    U = sa.asarray(u, "csr")

    def change(values):
        return sa.compute(LAPLACIAN, M=U.pattern, U=U.with_values(values)).values

    expected = [laplacian(U.with_values(own).to_numpy())[u != 0] for own in values]
    assert np.allclose(sa.vmap(change)(values), expected)
    assert np.allclose(sa.jvp(change, (values[0],), (values[1],))[1], expected[1])


def test_pytorch_gets_the_gradients_of_its_own_convolution():
    torch = pytest.importorskip("torch")
    v = grid(9, (9, 11, 5))
    mask, V = v.any(axis=2), sa.asarray(v, PIXELS)
    values, W = (
        torch.tensor(V.values, requires_grad=True),
        torch.randn(3, 3, 5, 6, dtype=torch.float64).requires_grad_(),
    )
    Y = sa.compute(CONVOLUTION, M=sa.from_coo(np.nonzero(mask), shape=mask.shape), V=V.with_values(values), W=W)
    image = torch.zeros(v.shape, dtype=torch.float64).masked_scatter(torch.tensor(mask)[..., None], values)
    dense = torch.nn.functional.conv2d(image.permute(2, 0, 1), W.permute(3, 2, 0, 1), padding=1)
    expected = dense.permute(1, 2, 0)[torch.tensor(mask)].reshape(-1)
    assert torch.allclose(Y.values, expected)
    gradients = (torch.autograd.grad(result.square().sum(), (values, W)) for result in (Y.values, expected))
    assert all(map(torch.allclose, *gradients))


@pytest.mark.parametrize(
    ("text", "options", "error", "words"),
    [
        ("B[i,j] = A[i*j,j]", {"shape": (2, 2)}, ValueError, "affine"),
        ("B[b,j] = A[ids[b],j]", {"ids": np.array([0, 1])}, ValueError, "index it first"),
        ("B[i,j] = A[i+0.5,j]", {}, TypeError, "must be integers"),
        ("B[i,j] = A[2*i,j]", {}, ValueError, "pass the result's shape="),
        ("B[i,j] = A[i+1,j]", {"schedule": sa.Schedule().parallel("i")}, ValueError, "no schedule"),
        ("B[i,j] = A[0*i,j]", {"shape": (10**15, 2)}, MemoryError, "stencil"),
    ],
)
def test_bad_subscripts_are_refused(text, options, error, words):
    with pytest.raises(error, match=words) as caught:
        sa.compute(text, A=sa.eye(2), **options)
    assert isinstance(caught.value, sa.SparsaError)


def test_a_gpu_refuses_stencils():
    with pytest.raises(sa.ScheduleError, match="find neighbours"):
        sa.explain(LAPLACIAN, M=sa.eye(3), U=sa.eye(3), target="sm_80")
