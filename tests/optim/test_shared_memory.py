"""The array or file that a parameter shares is whole once its optimizer is gone, and is safe while rows lag."""

import array
import contextlib
import gc
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from systems import only_posix

import sparsa as sa
from sparsa.backends.llvm.llvm_lock import LLVM_LOCK

FIRST = np.array([0])


def first_row(table, ids):
    return sa.sum(table[ids])


def halving(table):
    """Its steps halve every row but the first."""
    optimizer = sa.optim.SGD([table], 0.5, weight_decay=1)
    step = optimizer.minimize(first_row)
    return optimizer, lambda: step(FIRST)


def in_file(path):
    weights = np.memmap(path, np.float64, "w+", shape=(4, 1))
    weights[:] = 1
    return weights


@pytest.mark.parametrize("end", ["flush", "drop", "collect", "in a trace", "in the compiler", "hand over", "share"])
def test_an_array_is_read_only_until_it_is_whole(tmp_path, end):
    weights = in_file(tmp_path / "table")
    optimizer, step = halving(table := sa.Parameter(view := weights[:]))
    step()
    for target in weights, view, weights[1:]:
        with pytest.raises(ValueError, match="read-only"):
            target[-1] = 5
    step()
    cycle = [optimizer, step]
    del optimizer, step
    if end == "flush":
        cycle[0].flush()
    elif end == "drop":
        cycle.clear()
    elif end == "collect":
        cycle.append(cycle)
        del cycle
        gc.collect()
    elif end == "in a trace":
        sa.jit(lambda x: cycle.clear() or x)(FIRST)
    elif end == "in the compiler":
        with LLVM_LOCK:
            before = set(threading.enumerate())
            cycle.clear()
        for thread in set(threading.enumerate()) - before:
            thread.join()
    elif end == "hand over":
        sa.optim.Adagrad([table])
    else:
        sa.optim.Adagrad([sa.Parameter(weights[:])])
    assert np.fromfile(tmp_path / "table")[1:].tolist() == [0.25] * 3
    weights[1], view[2] = 5, 6
    assert table[1:, 0].tolist() == [5, 6, 0.25]


def test_dense_and_lazy_steps_leave_an_array_writeable():
    table = sa.Parameter(weights := np.ones((4, 1)))
    sa.optim.SGD([table], 0.5, weight_decay=1, lazy=True).minimize(first_row)(FIRST)
    optimizer, step = halving(table)
    weights[1] = 8
    step()
    optimizer.step([np.zeros((4, 1))])
    weights[2] = 3
    assert table[1:, 0].tolist() == [2, 3, 0.25]


def test_parameters_on_parts_of_one_array():
    weights = np.ones((8, 1))
    parts = weights[:4], weights[4:]
    (first, first_step), (second, second_step) = (halving(sa.Parameter(part)) for part in parts)
    first_step(), second_step(), first.flush()
    assert [array.flags.writeable for array in (*parts, weights)] == [True, False, False]
    twin = sa.Parameter(weights[4:])
    second_step()
    assert twin[1, 0] == 0.25 and weights.flags.writeable and second.params[0][1, 0] == 0.25


@pytest.mark.parametrize(
    ("make", "shared"),
    [
        (lambda: torch.ones(4, 1, dtype=torch.float64), lambda tensor: tensor),
        (lambda: torch.ones(4, 1, dtype=torch.float64), lambda tensor: tensor[:]),
        (lambda: torch.ones(4, 1, dtype=torch.float64), torch.Tensor.numpy),
        (lambda: array.array("d", [1] * 4), lambda numbers: numbers),
        (lambda: pickle.loads(pickle.dumps(np.ones((400, 1)), protocol=4)), lambda numbers: numbers[:4]),
    ],
)
def test_no_row_lags_while_others_hold_memory_that_cannot_be_locked(make, shared):
    _, step = halving(table := sa.Parameter(shared(memory := make())))
    step()
    memory[1] = 8
    step()
    assert np.ravel(memory.tolist())[1:3].tolist() == table[1:3].ravel().tolist() == [4, 0.25]
    del memory
    step()
    assert table._is_behind


@only_posix  # Windows shortens no file while it is mapped
def test_a_map_cannot_be_closed_under_rows_that_lag_and_a_shortened_file_is_left_alone(tmp_path):
    optimizer, step = halving(sa.Parameter(weights := in_file(tmp_path / "table")))
    step()
    with pytest.raises(BufferError):
        weights.base.close()
    os.truncate(tmp_path / "table", 0)
    del optimizer, step
    assert (tmp_path / "table").stat().st_size == 0


SCRIPT = """
import os, sys, numpy as np, sparsa as sa
table = sa.Parameter(np.memmap(sys.argv[1], np.float64, "r+", shape=(4, 1)))
step = sa.optim.SGD([table], 0.5, weight_decay=1).minimize(lambda table, ids: sa.sum(table[ids]))
step(np.array([0]))
if not os.fork():
    sys.exit()
os.wait()
step(np.array([0]))
"""


@only_posix
def test_a_file_is_whole_at_exit_and_a_child_does_not_pay_again(tmp_path):
    in_file(tmp_path / "table").flush()
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "table"], check=True)
    assert np.fromfile(tmp_path / "table")[1:].tolist() == [0.25] * 3


def test_an_array_is_whole_after_rows_were_loaded_that_lag_or_are_yet_to_be_drawn(tmp_path):
    saving, step = halving(seeded := sa.Parameter.normal((4, 1), dtype=np.float64))
    step()
    saving.save(tmp_path / "run")
    optimizer, _ = halving(sa.Parameter(weights := np.ones((4, 1))))
    optimizer.load(tmp_path / "run")
    with contextlib.suppress(ValueError):
        weights[1] = 5
    del optimizer, _
    np.testing.assert_array_equal(weights, seeded.to_numpy())
