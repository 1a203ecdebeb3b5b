"""Slips with parameters and optimizers give Sparsa's errors, and change nothing."""

import operator
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from systems import only_posix

import sparsa as sa


@pytest.mark.parametrize(
    ("slip", "kind", "words"),
    [
        (lambda p, _: operator.setitem(p, 0, [1, 2, 3]), ValueError, r"shape \(4, 2\).*\(3,\)"),
        (lambda p, _: operator.setitem(p, (0, 5), 1), IndexError, "index 5"),
        (lambda p, _: operator.setitem(p, 0, None), TypeError, "object"),
        (lambda p, _: operator.setitem(p, 0, np.array([1j, 2])), TypeError, "complex"),
        (lambda p, _: p[0, 5], IndexError, "index 5"),
        (lambda p, _: p[::0], ValueError, "step"),
        (lambda p, _: p[1.5:], TypeError, "integers"),
        (lambda p, _: p.reshape(3), ValueError, "reshape"),
        (lambda p, _: float(p), TypeError, "one element"),
        (lambda p, optimizer: optimizer.set_state(p, None), TypeError, "dict"),
        (lambda p, optimizer: optimizer.get_state(p, slice(0, 2, 0)), ValueError, "step"),
        (lambda _, optimizer: optimizer.add_param_group({"params": 3}), TypeError, "not int"),
        (lambda p, _: sa.optim.Adam([p], state_folder=3), TypeError, "state_folder"),
        (lambda p, _: sa.optim.Adam([p], state_folder=__file__ + ".missing"), FileNotFoundError, "missing"),
        (lambda p, _: sa.optim.Adam([p], state_folder=__file__), NotADirectoryError, "state in"),
    ],
)
def test_a_slip_is_named(slip, kind, words):
    parameter = sa.Parameter(array := np.ones((4, 2)))
    with pytest.raises(kind, match=words) as caught:
        slip(parameter, sa.optim.SGD([parameter], 0.1))
    assert isinstance(caught.value, sa.SparsaError) and (array == 1).all()


@only_posix
def test_saving_into_a_pipe_leaves_it_a_pipe(tmp_path):
    optimizer = sa.optim.SGD([sa.Parameter(np.ones(3))], 0.1)
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as reader:
        content = reader.submit(pipe.read_bytes)
        optimizer.save(pipe, {"steps": 7})
    (copy := tmp_path / "copy").write_bytes(content.result())
    assert stat.S_ISFIFO(pipe.stat().st_mode) and optimizer.load(copy) == {"steps": 7}


@pytest.mark.parametrize("form", [float, np.float32, np.array])
def test_a_limit_may_be_any_kind_of_scalar(form):
    for clip in sa.optim.clip_by_norm, sa.optim.clip_by_value:
        assert clip([np.array([3.0, -4.0])], form(np.inf))[0].tolist() == [3, -4]
