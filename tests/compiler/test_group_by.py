"""The native sort, through the operators that group ids."""

import numpy as np
import pytest

import sparsa as sa


@pytest.mark.parametrize("count", [0, 1, 7, 300, 5000])
@pytest.mark.parametrize("extent", [1, 5, 3000, 70_000])
def test_a_scatter_of_wide_rows_is_grouped_and_right(count, extent):
    rng = np.random.default_rng(count + extent)
    ids, rows = rng.integers(extent, size=count), rng.integers(-9, 9, (count, 32)).astype(np.float32)
    expected = np.zeros((extent, 32), np.float32)
    np.add.at(expected, ids, rows)
    summed = sa.jit(sa.segment_sum)
    assert np.array_equal(summed(rows, ids, extent), expected)
    assert "group by" in str(summed.explain(rows, ids, extent))


def test_grouping_keeps_the_order_of_equal_ids():
    """A float32 sum of these depends on the order of its terms."""
    terms = np.float32([1e8, 1, -1e8, 1])
    rows, ids = np.repeat(terms, 64)[:, None] * np.ones(32, np.float32), np.tile(np.arange(64)[::-1], 4)
    grouped = sa.segment_sum(rows, ids, 64)
    assert (grouped == sa.segment_sum(rows[::64], np.zeros(4, int), 1)).all()
