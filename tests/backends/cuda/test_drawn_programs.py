import collections

from drawing_gpu_programs import run_draw


def test_drawn_programs_match_numpy_and_have_no_races(mock):
    outcomes = collections.Counter(run_draw(seed, mock) for seed in range(50))
    assert outcomes["bound"] >= 12 and outcomes["default"] >= 12, outcomes
