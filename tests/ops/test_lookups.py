"""Indirect indexing, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch
from samples import array, assert_matches, sparse
from torch.nn import functional

import sparsa as sa

X = array(6, 7, 5)
IDS = np.array([[4, 0, 4], [1, 3, 2]])


@pytest.mark.parametrize(("axis", "ids"), [(0, IDS), (1, IDS[0].astype("u1")), (-1, IDS.T), (1, 3), (0, IDS[:0])])
def test_take(axis, ids):
    assert_matches(sa.take(X, ids, axis), np.take(X, ids, axis))


def test_take_from_a_sparse_tensor_is_sparse():
    tensor, a = sparse(6, 7)
    for axis in 0, 1:
        result = sa.take(tensor, IDS[0], axis)
        assert isinstance(result, sa.Tensor)
        assert_matches(result, np.take(a, IDS[0], axis))


def test_indexing_follows_numpy():
    def function(x, ids):
        return x[ids, ids[0]], x[ids, :, ids], x[1:, ids[1], None, ::-2], x[..., ids[0, ids[1] // 2]], x[-1, 2:4], x[9:]

    for found, expected in zip(sa.jit(function)(X, IDS), function(X, IDS)):
        assert_matches(found, expected)


def test_lookups_and_affine_subscripts_in_notation():
    table, ids = X[0], IDS[0]
    pairs = sa.compute("y[b] = W[u[b],k] * W[v[b],k]", W=table, u=ids, v=IDS[1])
    assert_matches(pairs, (table[ids] * table[IDS[1]]).sum(1))
    signal, taps = array(9), array(3)
    assert_matches(sa.compute("y[i] = x[2*i+j] * w[j]", x=signal, w=taps, shape=4), np.correlate(signal, taps)[::2])
    expected = table.copy()
    np.add.at(expected, ids, X[1, :3])
    assert_matches(sa.compute("W[ids[b],k] += X[b,k]", W=table, ids=ids, X=X[1, :3]), expected)
    with pytest.raises(IndexError, match="9"):
        sa.compute("y[i] = x[2*i+1]", x=signal, shape=5)


@pytest.mark.parametrize(("mode", "is_weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)])
@pytest.mark.parametrize("offsets", [None, np.array([0, 0, 4, 5, 5, 12], np.int32)])
def test_embedding_bag_and_its_gradient(mode, is_weighted, offsets):
    rng = np.random.default_rng(0)
    ids = np.array([[1, 5, 2, 0], [2, 2, 2, 2], [3, 7, 2, 4]]).reshape((3, 4) if offsets is None else 12)
    table, weights = rng.standard_normal((8, 5)), rng.standard_normal(ids.shape) if is_weighted else None
    leaf = torch.tensor(table, requires_grad=True)
    expected = functional.embedding_bag(
        torch.tensor(ids),
        leaf,
        None if offsets is None else torch.tensor(offsets).long(),
        mode=mode,
        per_sample_weights=torch.tensor(weights) if is_weighted else None,
        padding_idx=2,
        include_last_offset=offsets is not None,
    )

    def loss(table):
        bags = sa.embedding_bag(table, ids, offsets, mode=mode, weights=weights, padding_id=2)
        return sa.sum(sa.sin(bags)), bags

    gradient, bags = sa.grad(loss, has_aux=True)(table)
    assert_matches(bags, expected.detach().numpy())
    assert_matches(gradient, torch.autograd.grad(expected.sin().sum(), leaf)[0].numpy())


def test_a_negative_id_may_be_the_padding_and_its_row_is_never_used():
    table = np.array([[np.nan], [1.0], [2.0]])
    assert_matches(sa.embedding_bag(table, [[1, -1, 2], [-1, -1, -1]], mode="mean", padding_id=-1), [[1.5], [0]])


@pytest.mark.parametrize("name", ["sum", "mean", "max"])
def test_segment_reductions(name):
    ids = np.array([3, 0, 3, 3, 1, 0])
    expected = [getattr(np, name)(X[ids == n], 0) if n in ids else np.zeros((7, 5)) for n in range(5)]
    assert_matches(getattr(sa, f"segment_{name}")(X, ids, 5), expected)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_upsampling(mode):
    expected = functional.interpolate(torch.tensor(X)[None], scale_factor=(2, 3), mode=mode)[0]
    np.testing.assert_allclose(sa.upsample(X, (2, 3), mode), expected, atol=1e-12)
    assert len(sa.jit(lambda x: sa.upsample(x, 2) + 1).explain(X).kernels) == 1


@pytest.mark.parametrize("bad", [500, -1, 2**40])
def test_a_bad_id_is_named_with_its_position_from_a_fused_parallel_program(bad):
    table, ids = array(500, 16), np.arange(4000).reshape(1000, 4) % 500
    jitted = sa.jit(lambda table, ids: sa.relu(table[ids] + 1).sum(1))
    expected = np.maximum(table[ids] + 1, 0).sum(1)
    assert_matches(jitted(table, ids), expected)
    broken = ids.copy()
    broken[777, 2] = bad
    with pytest.raises(IndexError, match=rf"id {bad} at position \(777, 2\)"):
        jitted(table, broken)
    assert_matches(jitted(table, ids), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sa.take(X, [0.0]), TypeError, "integers"),
        (lambda: sa.take(X, np.array([2**63 + 1], np.uint64)), IndexError, "out of range"),
        (lambda: sa.segment_sum(X, [0, 1, 2, 3, 4, 1], 4), IndexError, "id 4 at position 4"),
        (lambda: sa.segment_sum(X, [0, 1], 4), ValueError, "shape"),
        (lambda: sa.embedding_bag(X[0], IDS, mode="median"), ValueError, "mode"),
        (lambda: sa.embedding_bag(X[0], IDS[0]), ValueError, "dimension"),
        (lambda: sa.embedding_bag(X[0], IDS, weights=array(3)), ValueError, "weights"),
        (lambda: sa.embedding_bag(X[0], IDS[0], [0, 2]), ValueError, "offsets"),
        (lambda: sa.grad(lambda x: sa.take(x, [1, 6]).sum())(X), IndexError, "id 6 at position 1"),
        (lambda: sa.grad(lambda x: sa.take(x, [1, 6]).sum(), sparse=True)(X), IndexError, "id 6 at position 1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, sa.SparsaError)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 2, 4], r"offsets\[0\] = 1, and must be 0"),
        ([-1, 2, 4], r"offsets\[0\] = -1, and must be 0"),
        ([0, 3, 2, 4], r"offsets\[1\] = 3 and offsets\[2\] = 2"),
        ([0, 9, 4], r"offsets\[1\] = 9, but there are 4"),
        ([0, 2, 3], r"offsets\[2\] = 3, but there are 4"),
        ([0], r"offsets\[0\] = 0, but there are 4"),
        (np.array([0, 2**64 - 1, 4], np.uint64), rf"offsets\[1\] = {2**64 - 1}, but there are 4"),
    ],
)
def test_bad_offsets_are_named_by_position(offsets, message):
    with pytest.raises(ValueError, match=message):
        sa.embedding_bag(np.ones((3, 2)), np.array([0, 1, 2, 1]), np.asarray(offsets))


def test_offsets_of_any_type_and_stride():
    table, ids = np.arange(6.0).reshape(3, 2), np.array([0, 1, 2, 1])
    for offsets in np.array([0, 9, 3, 9, 4], np.uint8)[::2], np.array([4, 3, 0], np.int16)[::-1]:
        assert sa.embedding_bag(table, ids, offsets).tolist() == [[6, 9], [2, 3]]
    assert sa.embedding_bag(table, ids[:0], np.array([0])).shape == (0, 2)


def test_an_unsigned_id_is_reported_as_it_was_given():
    with pytest.raises(IndexError, match=f"id {2**64 - 1} at position 1"):
        sa.take(np.ones(3), np.array([0, 2**64 - 1], np.uint64))


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_a_table_with_no_rows_takes_padding_and_no_other_id(mode):
    pool = sa.jit(lambda table, ids: sa.embedding_bag(table, ids, mode=mode, padding_id=-1))
    ids = np.full((2, 20), -1)
    for rows in 3, 0:
        assert np.array_equal(pool(np.ones((rows, 4)), ids), np.zeros((2, 4)))
    assert sa.grad(lambda table: sa.sum(pool(table, ids)))(np.ones((0, 4))).shape == (0, 4)
    ids[1, 7] = 0
    with pytest.raises(IndexError, match=r"id 0 at position \(1, 7\) is out of range for a dimension of size 0"):
        pool(np.ones((0, 4)), ids)
    assert np.array_equal(pool(np.ones((3, 4)), ids), [[0] * 4, [1] * 4])


def test_padding_brings_no_nan_into_gradients():
    table, ids, weights = np.array([[np.inf, 1], [2, 3]]), np.array([[1, -1]]), np.array([[4, np.nan]])
    slopes = sa.grad(lambda t, w: sa.sum(sa.embedding_bag(t, ids, weights=w, padding_id=-1)), (0, 1))(table, weights)
    assert np.array_equal(slopes[0], [[0, 0], [4, 4]]) and np.array_equal(slopes[1], [[5, 0]])
