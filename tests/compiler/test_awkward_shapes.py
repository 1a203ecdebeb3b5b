"""Shapes and layouts that have rules of their own, so that they cost no more than their neighbours."""

import numpy as np
import pytest

import sparsa as sa
from sparsa.driver import widths

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def assert_close(found, expected):
    np.testing.assert_allclose(found.to_numpy() if isinstance(found, sa.Tensor) else found, expected, 1e-4, 1e-4)


@pytest.fixture(autouse=True)
def every_width_is_new(monkeypatch):
    monkeypatch.setattr(widths, "_SEEN", {})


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
    a = sa.random(41, 9, density=0.2, rng=0).asformat(format)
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
    monkeypatch.setattr(widths, "_HANDFUL", 0)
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
