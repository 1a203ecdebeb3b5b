"""Selecting, joining and assembling by generated code: at once on large matrices, and inside programs."""

import collections

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparsa as sa
from sparsa import heuristics
from sparsa.storage import compressed_rows

RNG = np.random.default_rng(0)
ROWS, COLUMNS = RNG.integers(61, size=90), RNG.integers(83, size=120)
MASK = RNG.random(61) < 0.5


@pytest.fixture(autouse=True)
def _compiled_from_the_first_call(monkeypatch):
    monkeypatch.setattr(heuristics, "FEWEST_FOR_NATIVE", 0)
    monkeypatch.setattr(compressed_rows, "_CALLS", collections.Counter())
    monkeypatch.setattr(heuristics, "FEWEST_TO_REPAY_COMPILING", 0)


def matrix(seed=0, dtype="f4", format="csr", shape=(61, 83)):
    """It has empty rows, short ones and a full one."""
    rng = np.random.default_rng(seed)
    dense = rng.integers(1, 99, shape) * (rng.random(shape) < rng.choice([0, 0.05, 0.4], (shape[0], 1)))
    dense[shape[0] // 2] = 7
    return sa.asarray(dense.astype(dtype), format), dense.astype(dtype)


def assert_is(tensor, dense, format):
    """It also checks the order of the entries."""
    expected = sa.asarray(dense, format)
    assert (tensor.format, tensor.dtype, tensor.shape) == (expected.format, dense.dtype, dense.shape)
    assert np.array_equal(tensor.coords, expected.coords) and np.array_equal(tensor.values, expected.values)


def assert_is_native(function, *arguments):
    assert "run from Python" not in str(function.explain(*arguments))


SELECTIONS = {
    "rows": lambda A, rows, columns, mask: A[rows],
    "columns": lambda A, rows, columns, mask: A[:, columns],
    "both": lambda A, rows, columns, mask: A[rows[:, None], columns],
    "rows and a slice": lambda A, rows, columns, mask: A[rows, 70:3:-2],
    "mask": lambda A, rows, columns, mask: A[mask],
    "subgraph": lambda A, rows, columns, mask: A[rows][:, columns],
}


@pytest.mark.parametrize("format", ["csr", "csc"])
@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_is_numpys(name, format):
    (A, a), select = matrix(format=format), SELECTIONS[name]
    jitted = sa.jit(select)
    for count in None, 1, 0:
        keys = ROWS[:count], COLUMNS[:count], MASK & (count is None)
        assert_is(select(A, *keys), select(a, *keys), format)
        assert_is(jitted(A, *keys), select(a, *keys), format)
    assert_is_native(jitted, A, ROWS, COLUMNS, MASK)


@pytest.mark.parametrize("dtype", ["?", "i1", "f2", "f8", "c16"])
def test_values_of_any_type_move_whole(dtype):
    A, a = matrix(dtype=dtype)
    assert_is(A[ROWS - 61], a[ROWS], "csr")
    assert_is(sa.concatenate([A, A], 1), np.concatenate([a, a], 1), "csr")


def test_a_pattern_stays_without_values():
    A, a = matrix()
    assert (A.pattern[ROWS] @ np.ones(83, "f4")).dtype == np.float32
    assert_is(sa.concatenate([A.pattern, A.pattern]), np.concatenate([a != 0] * 2).astype(float), "csr")


def test_a_transpose_is_selected_from_and_joined():
    A, a = matrix()
    assert_is(A.T[COLUMNS], a.T[COLUMNS], "csc")
    assert_is(
        sa.jit(lambda A, rows: sa.concatenate([A.T[:, rows], (2 * A).T], 1))(A, ROWS),
        np.hstack([a.T[:, ROWS], 2 * a.T]),
        "csc",
    )


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("join", ["concatenate", "stack"])
def test_a_join_is_numpys(join, axis, format):
    tensors, arrays = zip(*(matrix(seed, format=format) for seed in range(3)))
    expected, jitted = getattr(np, join)(arrays, axis), sa.jit(lambda *pieces: getattr(sa, join)(pieces, axis))
    for result in getattr(sa, join)(tensors, axis), jitted(*tensors):
        assert_is(result, expected, result.format)
    assert_is_native(jitted, *tensors)


@pytest.mark.parametrize("shape", [(83, 61), (-1,), (61, 1, 83)])
def test_a_reshape_is_numpys(shape):
    A, a = matrix()
    assert_is(A.reshape(shape), a.reshape(shape), "csr" if len(shape) == 2 else "csf")
    jitted = sa.jit(lambda A, rows: A[rows].reshape(shape))
    assert np.array_equal(jitted(A, np.arange(61)[::-1].copy()).to_numpy(), a[::-1].reshape(shape))
    assert_is_native(jitted, A, np.arange(61))


def test_gradients_pass_through_selections_and_joins():
    (A, a), weights = matrix(dtype="f8"), RNG.normal(size=(151, 120))

    def loss(A, xp, total):
        return total(
            xp.concatenate([A[ROWS], A], 0)[:, COLUMNS] ** 2 * (torch.tensor(weights) if xp is torch else weights)
        )

    leaf = torch.tensor(a, requires_grad=True)
    loss(leaf, torch, torch.sum).backward()
    np.testing.assert_allclose(
        sa.grad(lambda A: loss(A, sa, sa.sum))(A).to_numpy(), leaf.grad.numpy() * (a != 0), atol=1e-9
    )
    values = torch.tensor(A.values, requires_grad=True)
    loss(A.with_values(values), sa, sa.sum).backward()
    np.testing.assert_allclose(values.grad, leaf.grad[a != 0], atol=1e-9)


def test_a_bad_id_is_named():
    A = matrix()[0]
    for select in lambda A, ids: A[ids], sa.jit(lambda A, ids: A[ids]), sa.jit(lambda A, ids: A[:, ids]):
        with pytest.raises(IndexError, match="99"):
            select(A, np.array([3, 99]))


def entries(count=500, shape=(9, 40), seed=0):
    rng = np.random.default_rng(seed)
    return np.stack([rng.integers(size, size=count) for size in shape]), rng.integers(1, 9, count).astype("f4")


@pytest.mark.parametrize("format", [None, "csc", "dcsr", "coo", "ell"])
def test_assembly_sums_repeats(format):
    jitted = sa.jit(lambda coords, values, n: sa.from_coo(coords, values, shape=(n, 40), format=format))
    for count, rows in (500, 9), (3, 700), (0, 2):
        coords, values = entries(count, (rows, 40))
        expected = sp.coo_array((values, coords), (rows, 40)).toarray()
        assert_is(jitted(coords, values, rows), expected, format or "csr")
        assert_is(sa.from_coo(coords, values, shape=(rows, 40), format=format), expected, format or "csr")


def test_coordinates_too_long_for_one_word():
    coords, values = entries(3000, (5, 7, 3))
    coords, shape = coords * np.array([[2**59], [2**40], [2**33]]), (2**62, 2**43, 2**35)
    distinct, groups = np.unique(coords, axis=1, return_inverse=True)
    tensor = sa.from_coo(coords, values, shape=shape)
    assert np.array_equal(tensor.coords, distinct) and np.array_equal(tensor.values, np.bincount(groups, values))


def test_repeats_are_counted_or_kept():
    coords, values = entries()
    counts = sp.coo_array((np.ones(500), coords), (9, 40)).toarray()
    for build in sa.from_coo, sa.jit(lambda coords, shape: sa.from_coo(coords, shape=shape)):
        product = build(coords, shape=(9, 40)) @ np.eye(40, dtype="f4")
        assert product.dtype == np.float32 and np.array_equal(product, counts)
    kept = sa.jit(lambda coords, values: sa.from_coo(coords, values, shape=(9, 40), duplicates="keep"))(coords, values)
    order = np.lexsort(coords[::-1])
    assert np.array_equal(kept.coords, coords[:, order]) and np.array_equal(kept.values, values[order])


def test_sorted_entries_share_their_values():
    A = matrix()[0]
    values = A.values.copy()
    assert np.shares_memory(sa.from_coo(A.coords, values, shape=A.shape).values, values)


def test_a_pattern_built_in_a_program_has_gradients_and_follows_its_ids():
    (coords, values), x = entries(), RNG.normal(size=(40, 3)).astype("f4")
    gradient = sa.jit(sa.grad(lambda w, x, coords: sa.sum((sa.from_coo(coords, w, shape=(9, 40)) @ x) ** 2), (0, 1)))
    for change in None, None, 499:
        if change:
            coords[1, change] = (coords[1, change] + 1) % 40
        leaves = [torch.tensor(own, requires_grad=True) for own in (values, x)]
        (
            torch.zeros(9, 40).index_put(tuple(torch.tensor(coords)), leaves[0], accumulate=True) @ leaves[1]
        ).square().sum().backward()
        for ours, leaf in zip(gradient(values, x, coords), leaves):
            np.testing.assert_allclose(ours, leaf.grad, rtol=1e-4, atol=1e-2)
    coords[0, 7] = 9
    with pytest.raises(IndexError, match="9"):
        gradient(values, x, coords)


def test_compressed_rows_in_a_program():
    build = sa.jit(lambda indptr, indices, values: sa.from_csr(indptr, indices, values, shape=(len(indptr) - 1, 5)))
    indptr, indices, values = np.array([0, 3, 3, 5]), np.array([4, 0, 4, 2, 1]), np.arange(1.0, 6)
    assert_is(build(indptr, indices, values), sp.csr_array((values, indices, indptr), (3, 5)).toarray(), "csr")
    with pytest.raises(ValueError, match="offsets"):
        build(np.array([0, 4, 3, 5]), indices, values)


def test_diagonals_in_a_program():
    build = sa.jit(lambda main, other, k: sa.diags([main, other, 2.0], [0, k, -1], shape=(len(main), 7)))
    for size, k in (5, 2), (9, 3), (4, -2):
        main, other = np.arange(1.0, size + 1), np.arange(10.0, 20)
        lengths = [len(np.eye(size, 7).diagonal(offset)) for offset in (0, k, -1)]
        expected = sp.diags_array(
            [main[: lengths[0]], other[: lengths[1]], [2.0] * lengths[2]], offsets=[0, k, -1], shape=(size, 7)
        )
        assert np.array_equal(build(main, other, k).to_numpy(), expected.toarray())
    assert np.array_equal(sa.grad(lambda d: sa.sum(sa.diags(d) @ np.arange(3.0)))(np.ones(3)), np.arange(3.0))


def test_a_negative_zero_keeps_its_sign():
    tensor = sa.from_coo(np.array([[1, 0], [0, 1]]), np.array([-0.0, 0.0]), shape=(2, 2))
    assert np.signbit(tensor.values).tolist() == [False, True]
