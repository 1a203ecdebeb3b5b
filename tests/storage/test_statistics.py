from dataclasses import astuple

import numpy as np
import pytest

import sparsa as sa
from sparsa.storage.statistics import index_bytes, row_lengths


@pytest.mark.parametrize("density", [0, 0.005, 0.3, 1])
def test_statistics_match_numpy(density):
    tensor = sa.random(30, 21, density, rng=0)
    for axis, rows in enumerate(map(row_lengths, tensor.coords, tensor.shape)):
        n = tensor.pattern.to_numpy().sum(1 - axis)
        assert astuple(rows) == pytest.approx((n.min(), np.median(n), n.mean(), n.max(), (n == 0).sum()))
    assert index_bytes(tensor._pattern) == 31 * 8 + 4 * tensor.nnz


def test_hypersparse_rows_are_counted_without_being_listed():
    assert row_lengths(np.array([5, 6, 0]), 10**12).empty == 10**12 - 3
