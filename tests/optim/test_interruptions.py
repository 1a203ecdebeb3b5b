"""Ctrl-C at each point, in turn, of the work that replaces what an optimizer keeps. The table is read at once."""

import itertools

import numpy as np
import pytest
from optim.interrupting import each_interruption, is_interrupted

import sparsa as sa
from sparsa.optim.checkpoints import Checkpoint

_KEEPERS = "optim/state.py", "optim/optimizer.py", "optim/parameter.py"
_BATCHES = np.random.default_rng(0).integers(30, size=(11, 3))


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
        was_interrupted = is_interrupted(lambda: run.go_until(before + 1, first=before), point, _KEEPERS)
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


def outcome(use):
    try:
        return use()
    except sa.SparsaError as error:
        assert "load again" in str(error)


def test_an_interrupted_load_leaves_the_old_state_or_the_new_or_a_refusal(tmp_path):
    def saved(steps):
        tables = [sa.Parameter.normal((40, 2), dtype=np.float64), sa.Parameter(np.ones((40, 2)))]
        step = (optimizer := sa.optim.SGD(tables, 0.1, 0.9)).minimize(lambda a, b, ids: loss(a, ids) + loss(b, ids))
        for batch in _BATCHES[:steps]:
            step(batch)
        optimizer.save(path := tmp_path / str(steps))
        return optimizer, path, [table.to_numpy().tolist() for table in tables]

    (_, new, new_values), (optimizer, old, old_values) = saved(2), saved(1)
    reads = [(table.to_numpy, lambda t=table: t[:], sa.jit(lambda t=table: t + 0)) for table in optimizer.params]

    def written():
        optimizer.save(tmp_path / "after")
        return (tmp_path / "after").read_bytes()

    seen = set()
    for _ in each_interruption(lambda: optimizer.load(new), "optim/optimizer.py", "optim/checkpoints.py", every=7):
        seen.add(content := outcome(written))
        found = [[outcome(read) for read in own] for own in reads]
        assert any(
            all(read is None or np.allclose(read, table) for own, table in zip(found, values) for read in own)
            for values in (old_values, new_values)
        )
        assert (outcome(lambda: optimizer.step([None, None]) or True) is None) == (content is None)
        optimizer.load(old)
    assert seen - {new.read_bytes()} == {None, old.read_bytes()}


def test_after_a_disk_fails_in_a_load_no_other_optimizer_saves_its_parameters(tmp_path, monkeypatch):
    def failing(checkpoint, states):
        monkeypatch.setattr(checkpoint._archive, "read", lambda name: open(tmp_path).close())
        restore(checkpoint, states)

    run, restore = Run(sa.optim.SGD, {"momentum": 0.9}, 3), Checkpoint.restore
    run.optimizer.save(path := tmp_path / "run")
    expected, earlier = run.table.to_numpy(), sa.optim.SGD([run.table])
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(Checkpoint, "restore", failing)
        run.optimizer.load(path)
    for optimizer in run.optimizer, earlier, (later := sa.optim.SGD([run.table])):
        for use in lambda o=optimizer: o.save(path), optimizer.flush, lambda o=optimizer: o.minimize(loss)(_BATCHES[0]):
            with pytest.raises(sa.SparsaError, match="load again"):
                use()
    later.load(path)
    np.testing.assert_array_equal(run.table.to_numpy(), expected)


def test_an_interrupted_set_state_leaves_the_old_state_or_the_new():
    run = Run(sa.optim.AdamW, {"betas": (0.5, 0.6)}, 1)
    old, new = ({"step": n, "exp_avg": np.full((40, 2), n), "exp_avg_sq": np.full((40, 2), n)} for n in (1, 2))
    run.optimizer.set_state(run.table, old)
    for _ in each_interruption(lambda: run.optimizer.set_state(run.table, new), *_KEEPERS):
        assert len({*np.hstack([np.ravel(piece) for piece in run.optimizer.get_state(run.table).values()])}) == 1
        run.optimizer.set_state(run.table, old)
