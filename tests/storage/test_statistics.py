from dataclasses import astuple

import numpy as np
import pytest

import sparsa as sa
from sparsa.storage.statistics import Band, statistics


@pytest.mark.parametrize("density", [0, 0.005, 0.3, 1])
def test_statistics_match_numpy(density):
    tensor = sa.random(30, 21, density, rng=0)
    stored, found = tensor.pattern.to_numpy(), statistics(tensor._pattern, tensor._slot_values())
    for axis, rows in enumerate(found.rows):
        n = stored.sum(1 - axis)
        assert astuple(rows) == pytest.approx((n.min(), np.median(n), n.mean(), n.std(), n.max(), (n == 0).sum()))
    assert found.density == pytest.approx(stored.mean())
    assert (found.index_bytes, found.value_bytes) == (31 * 8 + 4 * tensor.nnz, 8 * tensor.nnz)


def test_a_hypersparse_band():
    found = statistics(sa.from_coo([[5, 6, 0], [2, 3, 9]], shape=(10**12, 10**12), format="coo")._pattern)
    assert found.band == Band(lower=3, upper=9, diagonals=2) and found.rows[0].empty == 10**12 - 3
