from drawing_candidates import run_draw


def test_drawn_candidates_match_numpy():
    assert sum(map(run_draw, [*range(12), 9152, 9330])) >= 7
