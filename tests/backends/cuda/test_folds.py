"""Every monoid in the simulator."""

import numpy as np
import pytest
import scipy.special
from mock_cuda import to_gpu, to_numpy
from samples import array, assert_matches, sparse

import sparsa as sa


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("name", ["argmax", "prod", "any", "all", "count_nonzero", "std", "logsumexp", "nanmin"])
def test_a_reduction_matches_numpy(mock, name, axis):
    a = -abs(array(9, 11, dtype="f4", density=0.9))
    expected = (getattr(np, name, None) or scipy.special.logsumexp)(a / 2, axis)
    assert_matches(to_numpy(getattr(sa, name)(to_gpu(sa.asarray(a / 2, "csr")), axis)), expected, 1e-5)


@pytest.mark.parametrize("width", [(), (20,)])
@pytest.mark.parametrize("format", ["csr", "csc", "dense"])
def test_a_semiring_matches_numpy(mock, format, width):
    (tensor, a), x = sparse(40, 70, format=format, dtype="f4"), array(70, *width, dtype="f4", density=0.1)
    weights = np.where((a == 0) & (format != "dense"), np.inf, a).reshape(40, 70, *[1] * len(width))
    assert_matches(to_numpy(sa.matmul(to_gpu(tensor), to_gpu(x), semiring="min_plus")), (weights + x).min(1))
    assert_matches(to_numpy(sa.matmul(to_gpu(tensor), to_gpu(x), semiring="or_and")), (a != 0) @ (x != 0))


def test_segments_match_numpy(mock):
    x, ids = array(30, 4, dtype="f4"), np.arange(30) % 5
    for name in "min", "prod", "std":
        expected = getattr(np, name)(x.reshape(6, 5, 4), 0)
        assert_matches(to_numpy(getattr(sa, f"segment_{name}")(to_gpu(x), to_gpu(ids), 5)), expected, 1e-5)


@pytest.mark.parametrize("format", ["hyb", "bsr(2,2)"])
def test_a_reduction_along_the_first_level_gathers(loaded, format):
    a = array(9, 11, dtype="f4", density=0.5)
    assert np.array_equal(to_numpy(sa.argmax(to_gpu(sa.asarray(a, format)), 0)), a.argmax(0))


def test_a_softmax_over_segments_matches_scipy(loaded):
    x, ids = array(30, 4, dtype="f4"), np.arange(30) % 5
    expected = scipy.special.softmax(x.reshape(6, 5, 4), 0).reshape(30, 4)
    assert_matches(to_numpy(sa.segment_softmax(to_gpu(x), to_gpu(ids), 7)), expected, 1e-5)
