"""Shapes and layouts that have rules of their own, so that they cost no more than their neighbours."""

import re

import numpy as np
import pytest
from samples import misaligned

import sparsa as sa
from sparsa import heuristics
from sparsa.compiler.graph.passes import specialization

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def assert_close(found, expected):
    np.testing.assert_allclose(found.to_numpy() if isinstance(found, sa.Tensor) else found, expected, 1e-4, 1e-4)


@pytest.fixture(autouse=True)
def every_width_is_new(monkeypatch):
    monkeypatch.setattr(specialization, "_SEEN", {})


@pytest.mark.parametrize("width", [2, 3, 4, 7])
def test_short_rows(width):
    @sa.jit
    def several(x, b):
        return x * x, x + b, sa.sum(x, axis=0), sa.max(x, axis=1), sa.sum(x), sa.softmax(x, axis=1)

    for rows in 0, 5, 64, 203:
        x, b = normal(rows, width), normal(width)
        softmax = np.exp(x) / np.exp(x).sum(1, keepdims=True)
        for found, expected in zip(several(x, b), (x * x, x + b, x.sum(0), x.max(1), x.sum(), softmax), strict=True):
            assert_close(found, expected)


@pytest.mark.parametrize("format", ["csr", "csc", "dcsr", "coo", "row_sparse"])
def test_work_that_needs_no_coordinates_is_one_loop(format):
    a = sa.random(41, 9, density=0.2, rng=0).asformat(format, fill=True)
    scaled, total = sa.jit(lambda a, s: sa.tanh(a) * s), sa.jit(lambda a: sa.sum(a * a))
    assert "in values" in str(scaled.explain(a, 2.0))
    assert_close(scaled(a, 2.0), np.tanh(a.to_numpy()) * 2)
    assert_close(total(a), (a.to_numpy() ** 2).sum())
    assert_close(scaled(a[3:20], 2.0), np.tanh(a.to_numpy()[3:20]) * 2)


def test_coordinates_and_other_layouts_keep_their_loops():
    x, y = normal(9, 3), normal(3, 9)
    assert_close(sa.compute("Y[i,k] = X[i,k] * i", X=x), x * np.arange(9)[:, None])
    assert_close(sa.jit(lambda x, y: x * y.T)(x, y), x * y.T)
    assert_close(sa.jit(lambda x: x * 2)(y[:, :5]), y[:, :5] * 2)


def test_one_generic_kernel_serves_every_width(monkeypatch):
    monkeypatch.setattr(heuristics, "MOST_SPECIALIZATIONS", 0)
    a, product = sa.random(23, 17, density=0.3, dtype="float32", rng=0), sa.jit(lambda a, x: sa.relu(a @ x))
    product(a, normal(17, 5))
    before = sa.stats()["compiles"]
    for width in *range(2, 36), 63, 64, 65, 127, 128, 129, 200, 300:
        assert_close(product(a, x := normal(17, width)), np.maximum(a.to_numpy() @ x, 0))
    assert sa.stats()["compiles"] == before


@pytest.mark.parametrize("format", ["csr", "csc", "dcsr"])
def test_a_sampled_product_packs_transposed_operands(format):
    a, x, y = sa.random(37, 29, density=0.2, dtype="float32", rng=0).asformat(format), normal(37, 21), normal(21, 29)
    sampled = sa.jit(lambda a, x, y: a * (x @ y))
    for left in x, np.asfortranarray(x):
        assert_close(sampled(a, left, y), a.to_numpy() * (x @ y))
    assert "temporary" in str(sampled.explain(a, np.asfortranarray(x), y))


def test_the_padded_length_of_ids_is_not_a_width():
    layer = sa.nn.EmbeddingBag(9, 5, weight=(table := normal(9, 5)))
    layer(RNG.integers(-1, 9, (4, 2)))
    before = sa.stats()["compiles"]
    for length in 3, 7, 40:
        ids = RNG.integers(-1, 9, (4, length))
        assert_close(layer(ids), (table[ids] * (ids >= 0)[..., None]).sum(1))
    assert sa.stats()["compiles"] == before


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex128", "int8"])
@pytest.mark.parametrize("shape", [(64,), (2, 32)])
def test_rows_that_straddle_lines_and_are_picked_often(dtype, shape):
    a, rest = RNG.integers(0, 2, (90, 7)).astype(dtype), "hk"[: len(shape)]
    product = sa.jit(lambda a, x: sa.einsum(f"ij,j{rest}->i{rest}", a, x))
    for offset in 0, 16, 48:
        x = misaligned(RNG.integers(-3, 4, (7, *shape)).astype(dtype), offset)
        assert np.array_equal(product(sa.asarray(a, "csr"), x), np.tensordot(a, x, 1))
    assert "aligned" in str(product.explain(sa.asarray(a, "csr"), x).loops)


@pytest.mark.parametrize("widths", [(1, 1), (3, 40), (16, 16), (37, 1, 21), (5, 0, 70)])
@pytest.mark.parametrize("axis", [0, 1])
def test_joined_arrays_and_their_gradients(widths, axis):
    def joined(pieces):
        return sa.concatenate([sa.concatenate(pieces[:2], axis), *pieces[2:]], axis)

    pieces = [np.ascontiguousarray(np.swapaxes(normal(width, 19), 0, axis)) for width in widths]
    whole = np.concatenate(pieces, axis)
    assert np.array_equal(sa.jit(joined)(pieces), whole)
    assert_close(sa.jit(lambda pieces: joined(pieces)[1::2, ::-1] * 2)(pieces), whole[1::2, ::-1] * 2)
    weights = normal(*whole.shape)
    first = sa.grad(lambda pieces, weights: sa.sum(joined(pieces) ** 3 * weights))
    second = sa.grad(lambda pieces, weights: sum(map(sa.sum, first(pieces, weights))))
    assert_close(np.concatenate(first(pieces, weights), axis), 3 * whole**2 * weights)
    assert_close(np.concatenate(second(pieces, weights), axis), 6 * whole * weights)


@pytest.mark.parametrize("shape", [(1, 9), (7, 33), (3, 6, 5), (0, 4), (40, 2)])
def test_running_sums_along_rows(shape):
    x = normal(*shape)
    assert_close(sa.cumsum(x, -1), x.cumsum(-1))
    assert_close(sa.cumsum(x.T, 0), x.T.cumsum(0))


@pytest.mark.parametrize("block", [(8, 8), (16, 16), (32, 8), (10, 6)])
@pytest.mark.parametrize("width", [5, 64, 100])
def test_large_blocks_are_small_dense_products(block, width):
    a = sa.random(75, 53, density=0.004, dtype="float32", rng=1).asformat("bsr({},{})".format(*block))
    x, layer = normal(53, width), sa.jit(lambda a, x: sa.relu(a @ x + 1))
    assert "i_1_band" in str(layer.explain(a, x))
    assert_close(layer(a, x), np.maximum(a.to_numpy() @ x + 1, 0))
    assert_close(a.T @ layer(a, x), a.to_numpy().T @ layer(a, x))


def test_a_partial_tile_is_not_tested_for_fullness_again():
    """The code behind that test could never run, and was a third of a dense layer's."""
    loops = sa.jit(lambda x, w: sa.tanh(x @ w)).explain(normal(30, 100), normal(100, 70)).loops
    assert not re.search(r"^( +)(if .*\n)(?:\1 .*\n)+\1else:\n\1 +\2", loops, re.MULTILINE)


@pytest.mark.parametrize("rows", [0, 3, 2500])
def test_threads_share_the_terms_of_a_small_result(rows):
    x, g, w = (RNG.integers(-2, 3, shape).astype(np.float32) for shape in ((rows, 20), (rows, 70), (20, 70)))
    update = sa.jit(lambda x, g, w: w - 0.5 * (x.T @ g))
    assert np.array_equal(update(x, g, w), w - 0.5 * (x.T @ g))
    assert np.array_equal(sa.matmul(x.T, g), x.T @ g)
    assert '.parallel("k_block")' in str(sa.explain("Y[i,j] = X[k,i] * G[k,j]", X=x, G=g))


@pytest.mark.parametrize("shape", [(1, 1), (9, 3), (4, 40), (2, 5, 7), (3, 0)])
def test_looking_ahead_across_rows_of_ids(shape):
    table, ids = normal(11, 64), RNG.integers(11, size=shape)
    assert_close(sa.jit(lambda table, ids: sa.sum(table[ids], axis=-2))(table, ids), table[ids].sum(-2))
