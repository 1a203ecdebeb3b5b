"""A composite of dense blocks and rows; and patterns without values, in it and in panels."""

import pickle
import re

import numpy as np
import pytest
from drawing_formats import check_invariants
from recording import try_alone
from samples import array, assert_matches

import sparsa as sa

FULL, HOLED = "bsr(4,2) + csr by blocks(4, 2)", "bsr(4,2) + csr by blocks(4, 2, 5)"


@pytest.fixture(scope="module")
def a():
    """Nearly dense blocks among scattered entries, in a shape that the blocks do not divide."""
    rng, (i, j) = np.random.default_rng(0), np.indices((38, 33))
    return rng.integers(1, 9, i.shape) * (rng.random(i.shape) < np.where(i // 8 == j // 8, 0.93, 0.05)) * 1.0


@pytest.mark.parametrize(("format", "fewest"), [(FULL, 8), (HOLED, 5)])
def test_blocks_with_enough_entries_go_to_the_first_part(a, format, fewest):
    A, counts = sa.asarray(a, format), np.pad(a != 0, [(0, 2), (0, 1)]).reshape(10, 4, 17, 2).sum(axis=(1, 3))
    blocks, rest = (part.value_count for part in A._pattern.parts)
    assert (blocks, rest) == (8 * np.sum(counts >= fewest), counts[counts < fewest].sum())
    assert A.format == format and A.nnz == np.count_nonzero(a)
    for same in A, A.T.T, pickle.loads(pickle.dumps(A)), A.T.asformat("csr").asformat(A.T.format).T:
        assert np.array_equal(same.to_numpy(), a) and same.nnz == A.nnz
        check_invariants(same)


@pytest.mark.parametrize("format", [FULL, HOLED])
def test_the_holes_of_a_block_are_absent(a, format):
    A, X = sa.asarray(a, format), array(33, 8)
    X[3, 0] = np.inf
    expected = np.where((a != 0)[:, :, None], np.maximum(a, 1)[:, :, None] * X, 0).sum(axis=1)
    assert np.allclose(A @ X, expected)
    assert np.array_equal(sa.min(A, axis=1, stored=True)[:32], np.where(a, a, 9).min(axis=1)[:32])
    gradient = sa.grad(lambda A: sa.sum(A.T @ np.arange(38.0)))(A)
    assert gradient.nnz == A.nnz and np.array_equal(gradient.to_numpy(), (a != 0) * np.arange(38.0)[:, None])


def test_filling_stores_the_holes(a):
    filled = sa.asarray(a, "csr").asformat(HOLED, fill=True)
    assert filled.nnz > np.count_nonzero(a) and np.array_equal(filled.to_numpy(), a)


@pytest.mark.parametrize("format", ["csr", "clustered", "panels(3)", FULL])
def test_a_pattern_without_values_loads_and_multiplies_nothing(a, format):
    A, X = sa.from_coo(np.nonzero(a), shape=a.shape).asformat(format), array(33, 16)
    product = sa.jit(lambda A, X: A @ X)
    assert_matches(product(A, X), (a != 0) @ X)
    plan = product.explain(A, X)
    assert A._stored_values() is None and "A[" not in plan.loops
    assert not re.search(r"fmul [a-z ]*<|llvm\.fma\.v", plan.llvm)


@pytest.mark.parametrize("has_values", [True, False])
def test_the_tuner_tries_dense_parts(a, has_values):
    A = sa.asarray(a, "csr") if has_values else sa.from_coo(np.nonzero(a), shape=a.shape)

    def choose(candidates):
        return [candidates.make(own, {}) for own in candidates.layouts_near(()) if "blocks(4, 1" in str(own)][:1]

    ((_, format),) = try_alone(lambda A, X: A @ X, (A, array(33, 16)), choose)[0].layout
    assert format.rule.leaves_holes == has_values


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("bsr(4,4) + csr by blocks(4, 2)", "must not overlap"),
        ("csr + bsr(4,2) by blocks(4, 2)", "must not overlap"),
        ("bsr(4,2) + csr by blocks(4, 2, axis=1)", "must not overlap"),
        ("(i, j) -> (j - i: compressed, i // 2: compressed, i % 2: dense) + csr by blocks(2, 1)", "must not overlap"),
        ("bsr(4,2) + csr by blocks(4)", "rows and columns"),
        ("csr + csr by blocks(0, 2)", "rows and columns"),
        ("bsr(4,2) + csr by blocks(4, 2, 9)", "never has 9"),
        ("bsr(4,2) + csr + csr by blocks(4, 2)", "2 parts"),
        ("(i) -> (i: compressed) + csf by blocks(4, 2)", "matrix"),
    ],
)
def test_bad_rules(text, cause):
    with pytest.raises(sa.SparsaError, match=cause):
        sa.Format(text)
