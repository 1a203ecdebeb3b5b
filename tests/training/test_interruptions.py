"""Ctrl-C at each point, in turn, of a step that also changes what the optimizer keeps. The table is read at once."""

import itertools
import sys

import numpy as np
import pytest

import sparsa as sa

_KEEPERS = "optim/state.py", "optim/optimizer.py", "frontend/parameters.py"
_BATCHES = np.random.default_rng(0).integers(30, size=(11, 3))


def is_interrupted(work, point):
    """Python runs a signal's handler when a function begins, and when a built-in one returns."""
    points = itertools.count()

    def watch(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.endswith(_KEEPERS) and next(points) == point:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def loss(table, ids):
    return sa.sum(table[ids])


class Run:
    def __init__(self, kind, options, steps):
        self.table = sa.Parameter.normal((40, 2), dtype=np.float64)
        self.optimizer = kind([self.table], 0.01, **options)
        self._step = self.optimizer.minimize(loss)
        self.go_until(steps, first=0)

    def go_until(self, steps, first=None):
        for number in range(self.optimizer.get_state(self.table, [0])["step"] if first is None else first, steps):
            self._step(_BATCHES[number % len(_BATCHES)])


@pytest.mark.parametrize(
    ("kind", "options", "before", "changes"),
    [
        pytest.param(sa.optim.SGD, {"momentum": 0.9}, 2048, {}, id="the history grows"),
        pytest.param(sa.optim.AdamW, {"betas": (0.5, 0.6)}, 5, {"betas": (0.99, 0.999)}, id="other rates of fading"),
        pytest.param(sa.optim.SGD, {"weight_decay": 0.5}, 5, {"momentum": 0.9}, id="another rule"),
    ],
)
def test_training_carries_on_as_if_never_interrupted(kind, options, before, changes):
    def tables(point):
        run = Run(kind, options, before)
        run.optimizer.param_groups[0].update(changes)
        was_interrupted = is_interrupted(lambda: run.go_until(before + 1, first=before), point)
        at_once = run.table.to_numpy()
        run.go_until(before + 100)
        return was_interrupted, at_once, run.table.to_numpy()

    untaken = Run(kind, options, before).table.to_numpy()
    _, taken, expected = tables(None)
    for point in itertools.count():
        was_interrupted, at_once, in_the_end = tables(point)
        assert any(np.allclose(at_once, table, rtol=1e-9, atol=0) for table in (untaken, taken)), point
        np.testing.assert_allclose(in_the_end, expected, rtol=1e-9, err_msg=str(point))
        if not was_interrupted:
            break
    assert point > 10
