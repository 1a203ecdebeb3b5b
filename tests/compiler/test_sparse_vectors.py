"""A sparse vector times a matrix, and the update of a dense carry, touch only what the vector reaches."""

import numpy as np
import pytest
import scipy.sparse as sp
from samples import array, assert_matches, sparse

import sparsa as sa


@pytest.mark.parametrize(("length", "entries"), [(50, 400), (20_000, 60_000), (300_000, 100_000), (2_000_000, 9_000)])
def test_products_with_few_terms_and_with_many(length, entries):
    """Each product finds the memory of the workspace as the last one left it."""
    rng = np.random.default_rng(0)
    rows = rng.integers(min(length, 3000), size=entries)
    matrix = sp.csr_array(
        (rng.integers(1, 5, entries) * 1.0, (rows, rng.integers(length, size=entries))), (length,) * 2
    )
    A, large = sa.asarray(matrix), sa.jit(lambda x, A: (y := x @ A).keep(y > 4))
    for count in 3000, 1, 300, 0, 20, 1:
        places = np.unique(rng.choice(rows, count))
        row = sp.csr_array((rng.integers(1, 3, len(places)) * 1.0, (0 * places, places)), (1, length))
        x, expected = sa.from_coo([places], row.data, shape=(length,)), (row @ matrix).sorted_indices()
        for found in x @ A, A.T @ x, sa.asarray(row) @ A:
            assert np.array_equal(found.coords[-1], expected.indices) and np.array_equal(found.values, expected.data)
        assert np.array_equal(large(x, A).coords[0], expected.indices[expected.data > 4])


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dcsr"])
def test_the_vector_leads_in_any_format(format):
    (A, a), (x, dense) = sparse(9, 9, format=format), sparse(9)
    for product, expected in (lambda A, x: x @ A, dense @ a), (lambda A, x: A @ x, a @ dense):
        assert_matches(product(A, x), expected)
        assert "through a workspace" in str(sa.jit(product).explain(A, x))


def where(condition, a, b):
    return (np if isinstance(b, np.ndarray) else sa).where(condition != 0, a, b)


@pytest.mark.parametrize(
    ("update", "in_place"),
    [
        (lambda x, a, b: (where(x, 7.0, a), b + x), 2),
        (lambda x, a, b: (a - x, where(x, b * 2, b + x * a)), 1),
        (lambda x, a, b: (x - a, b * x + b * 2), 0),
        (lambda x, a, b: (a + x, b + (a + x).sum() * a), 0),  # the old value is read after the new
        (lambda x, a, b: (b + x, a + x), 0),
        (lambda x, a, b: (where(x, a[::-1], a), b), 0),
        (lambda x, a, b: (a + x * b, b + x * a), 1),
        (lambda x, a, b: (a + x, b + a.reshape(2, 3).sum(axis=0)[1]), 1),
    ],
)
def test_carries_are_updated_in_place(update, in_place):
    (A, matrix), (x, vector), a, b = sparse(6, 6, density=0.2), sparse(6), array(6), array(6, seed=1)
    compiled = sa.jit(lambda A, *c: sa.scan(lambda c, _: ((c[0] @ A, *update(*c)), None), c, length=3)[0][1:])
    found, expected = compiled(A, x, a, b), (a, b)
    for _ in range(3):
        vector, expected = vector @ matrix, update(vector, *expected)
    for own, wanted in zip((*found, a, b), (*expected, array(6), array(6, seed=1))):
        assert_matches(own, wanted)
    assert str(compiled.explain(A, x, a, b)).count("overwrites") >= in_place
