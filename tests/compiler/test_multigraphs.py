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
