"""Every order of the pieces of an index that is split twice gives the right answer, or is refused."""

import itertools

import numpy as np
import pytest
from drawing_formats import check_invariants

import sparsa as sa

RNG = np.random.default_rng(0)
a, b = (RNG.integers(1, 9, (23, 23)) * (RNG.random((23, 23)) < 0.4) * 1.0 for _ in range(2))
SUM = "R[i,j] = A[i,j] + B[i,j]"


@pytest.mark.parametrize("again", ["outer", "inner"])
@pytest.mark.parametrize(("index", "fusions"), [("i", [None, 0, 1]), ("j", [None])])
def test_a_new_pattern_is_sorted(index, fusions, again):
    pieces = ["high", "low", "inner"] if again == "outer" else ["outer", "high", "low"]
    split, accepted = sa.Schedule().split(index, "outer", "inner", 5).split(again, "high", "low", 2), []
    for order, fused in itertools.product(itertools.permutations(pieces), fusions):
        schedule = split.reorder(*order)
        schedule = schedule if fused is None else schedule.fuse(*order[fused : fused + 2], "both")
        try:
            result = sa.compute(SUM, schedule=schedule, A=sa.asarray(a, "dcsr"), B=sa.asarray(b, "dcsr"))
        except sa.ScheduleError:
            continue
        check_invariants(result)
        assert np.array_equal(result.to_numpy(), a + b)
        accepted.append(list(order))
    assert pieces in accepted  # other orders of the last level's pieces go through a workspace
