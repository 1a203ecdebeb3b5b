"""Products of sparse tensors that are wanted only at a third's entries."""

import numpy as np
import pytest
from samples import HUGE, array, assert_matches, entries, hypersparse, sparse

import sparsa as sa

(M, m), (A, a), (B, b) = (sparse(23, 23, seed=seed, density=0.3) for seed in range(3))


def is_masked(function, *arguments):
    return "on(" in sa.jit(function).explain(*arguments).kernels[0].expression


@pytest.mark.parametrize("format", ["csr", "dcsr", "csc", "coo", "bsr(2,2)"])
def test_a_mask_keeps_the_entries_that_it_would_keep_afterwards(format):
    mask, function = M.asformat(format), lambda M, A, B: M * (A @ B)
    assert entries(sa.jit(function)(mask, A, B)) == entries(function(mask, A, B))
    assert_matches(sa.jit(function)(mask, A, B), m * (a @ b))
    assert_matches(sa.jit(lambda *operands: function(*operands).sum())(mask, A, B), (m * (a @ b)).sum())
    assert is_masked(function, mask, A, B) == (format in ("csr", "dcsr"))


@pytest.mark.parametrize(
    "function",
    [
        lambda M, A, B: M + A @ B,
        lambda M, A, B: M * (product := A @ B) + product,
        lambda M, A, B: M * (product := A @ B) * product.T,
        lambda M, A, B: M.T * (A @ B),
        lambda M, A, B: (M * (A @ B).T).sum(0),
        lambda M, A, B: (M * (product := A @ B)).sum() + product.sum(),
        lambda M, A, B: M @ (A @ B),
    ],
)
def test_no_entry_that_is_wanted_is_masked_away(function):
    assert_matches(sa.jit(function)(M, A, B), function(m, a, b))


def test_a_product_whose_entries_are_counted_is_built_whole():
    assert sa.jit(lambda M, A, B: (M * (P := A @ B)).sum() * 0 + P.nnz)(M, A, B) == (A @ B).nnz


def test_short_rows_meet_long_ones_either_way_round():
    lopsided = array(60, 60, density=0.04)
    lopsided[7], lopsided[:, 7] = array(60), array(60, seed=1)
    graph = sa.asarray(lopsided, "csr")
    assert_matches(sa.einsum("ij,ik,kj->ij", graph, graph, graph), lopsided * (lopsided @ lopsided))
    assert_matches(sa.einsum("ij,ik,jk->", graph, graph, graph), (lopsided * (lopsided @ lopsided.T)).sum())
    vector, values = sparse(60, density=0.2)
    assert_matches(sa.einsum("ij,j->i", graph, vector, format="dense"), lopsided @ values)


def test_a_huge_dimension_gets_no_table():
    graph = sa.from_coo([[5, 5, 7], [5, 7, 5]], [2.0, 3, 4], shape=(HUGE, HUGE), format="dcsr")
    assert entries(sa.jit(lambda A: A * (A @ A))(graph)) == {(5, 5): 32, (5, 7): 18, (7, 5): 32}
    assert sa.einsum("ij,ik,kj->", *[hypersparse()] * 3) == np.float64(0)
