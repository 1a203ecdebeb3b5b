"""Patterns whose coordinates repeat."""

import numpy as np
import pytest
import scipy.special
from samples import array, assert_matches, assert_same_pattern, csr, entries

import sparsa as sa

SUMMED = np.array([[0, -3.0, 1], [0, 0, 0], [4, 0, 0]])


@pytest.fixture(params=["kept", "padded"])
def graph(request):
    if request.param == "kept":
        return sa.from_coo([[0, 0, 0, 2], [1, 1, 2, 0]], [2.0, -5, 1, 4], shape=(3, 3), duplicates="keep")
    return sa.from_padded(
        [[1, -1, 1, 2], [-1] * 4, [-1, 0, -1, -1]], [[2.0, 9, -5, 1], [9] * 4, [9, 4, 9, 9]], shape=(3, 3)
    )


def test_products_count_each_repeat(graph):
    assert_matches(graph @ array(3, 5), SUMMED @ array(3, 5))
    assert_matches(graph.T @ array(3), SUMMED.T @ array(3))
    assert_matches(graph @ graph, SUMMED @ SUMMED)


def test_a_result_that_shares_the_pattern_keeps_the_repeats(graph):
    assert_same_pattern(abs(graph), graph)
    assert abs(graph).values.tolist() == [2, 5, 1, 4]
    assert_matches(sa.softmax(graph).values, [*scipy.special.softmax([2, -5, 1]), 1])


def test_stored_only_reductions_count_each_repeat(graph):
    assert_matches(graph.mean(1, stored=True), [-2 / 3, 0, 4])
    assert_matches(graph.max(1, stored=True), [2.0, 0, 4])


def test_everything_else_sums_first(graph):
    assert entries(sa.maximum(graph, csr([[0, -4, 0], [0] * 3, [0] * 3]))) == {(0, 1): -3, (0, 2): 1, (2, 0): 4}
    assert_matches(sa.exp(graph), np.exp(SUMMED))
    assert_matches(graph.max(1), SUMMED.max(1))
    assert_matches(sa.norm(graph), np.linalg.norm(SUMMED))


@pytest.mark.parametrize("index", [8, 16, 32, 64])
def test_runs_of_every_length_are_walked_whole(index):
    """Lengths lie on both sides of the coordinates that are compared at once, and the longest run is the last."""
    lengths, rng = [1, 0, 2, 15, 16, 17, 18, 1, 1, 33, 0, 50], np.random.default_rng(0)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    columns, values = rng.integers(9, size=len(rows)), rng.integers(1, 5, len(rows)).astype(float)
    format = f"(i, j) -> (i: compressed(nonunique, index={index}), j: singleton)"
    graph = sa.from_coo([rows, columns], values, shape=(12, 9), duplicates="keep", format=format)
    (rows, columns), values, summed = graph.coords, graph.values, np.zeros((12, 9))
    np.add.at(summed, (rows, columns), values)
    assert "repeats together" in str(sa.jit(sa.matmul).explain(graph, array(9)))
    assert_matches(graph @ array(9), summed @ array(9))
    assert_matches(graph @ array(9, 20), summed @ array(9, 20))
    assert_matches(sa.softmax(graph).values, np.exp(values) / np.bincount(rows, np.exp(values))[rows])
    sampled = sa.einsum("ij,id,jd->ij", graph, array(12, 3), array(9, 3))
    assert_matches(sampled.values, values * (array(12, 3) @ array(9, 3).T)[rows, columns])


def test_runs_nest_in_a_tensor_of_higher_rank():
    values = array(3, 4, 40, density=0.8)
    tensor = sa.asarray(values, "coo")
    assert_matches(sa.einsum("ijk,j,k->i", tensor, array(4), array(40)), values @ array(40) @ array(4))
    assert_matches(sa.einsum("ijk,k->ij", tensor, array(40), format="dense"), values @ array(40))


@pytest.mark.parametrize("mapped", ["i % 3: compressed, i // 3: compressed", "permuted(i): compressed"])
@pytest.mark.parametrize("format", ["coo", "(i, j) -> (j % 2: compressed(nonunique), i: singleton, j // 2: singleton)"])
def test_repeats_count_under_loops_that_follow_another_operands_map(format, mapped):
    coords, values = np.array([[0, 0, 0, 1, 4, 4, 4, 4], [1, 1, 2, 0, 3, 3, 2, 3]]), np.arange(1.0, 9)
    A = sa.from_coo(coords, values, shape=(6, 4), format=format, duplicates="keep")
    c = np.array([1.0, 0, 3, 0, 2, 0])
    result = sa.compute("r[i] = c[i] * sqrt(sum(j, A[i,j] * A[i,j]))", A=A, c=sa.asarray(c, f"(i) -> ({mapped})"))
    np.testing.assert_allclose(result.to_numpy(), c * np.sqrt(np.bincount(coords[0], values**2, 6)))
