"""Files that are cut off, damaged, from a later release, or whole but wrong."""

import json
import subprocess
import sys

import drawing_exports
import numpy as np
import pytest
from drawing_exports import FIXTURES, opened, sealed

import sparsa as sa

X = np.ones((4, 8), np.float32)


@pytest.fixture
def load(tmp_path):
    def loaded(contents, trusted=False):
        (path := tmp_path / "f.sparsa").unlink(missing_ok=True)
        path.write_bytes(contents)
        return sa.load(path, trusted=trusted)

    return loaded


@pytest.mark.parametrize("trusted", [False, True])
def test_any_cut_or_changed_byte_is_refused(load, trusted, tmp_path):
    sa.export(lambda x: x @ X.T, X, path=tmp_path / "whole")
    whole = (tmp_path / "whole").read_bytes()
    for place in [*range(80), *range(80, len(whole), len(whole) // 50), len(whole) - 1]:
        with pytest.raises(ValueError, match="cut off"):
            load(whole[:place], trusted)
        with pytest.raises(sa.SparsaError, match=r"damaged|cut off|not written by"):
            load(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :], trusted)
    with pytest.raises(ValueError, match="damaged"):
        load(whole + b"\0", trusted)


def test_later_releases_are_refused(load):
    description, data = opened(FIXTURES / "layer.sparsa")
    with pytest.raises(ValueError, match=r"later release.*version 3"):
        load(sealed(description, data, version=3))
    description["program"]["steps"][0]["op"] = "teleport"
    with pytest.raises(ValueError, match=r"later release.*'teleport'"):
        load(sealed(description, data))


@pytest.mark.parametrize("text", [b"", b"[]", b"{", b"\xff", b"[" * 100_000], ids=len)
def test_a_description_that_is_no_program(load, text):
    with pytest.raises(ValueError, match="damaged"):
        load(sealed(text, b""))


def program(*steps):
    """A file of these steps on `x`, which is value 0. The last makes value 1."""
    x = {"name": "x", "dtype": "float32", "shape": ["rows", "columns"], "example": [4, 8]}
    trees = {"arguments": {"tuple": ["value"]}, "results": "value"}
    steps = [*steps[:-1], steps[-1] | {"results": [1]}]
    stored = {"steps": steps, "outputs": [1]}
    return sealed({"inputs": [x], **trees, "constants": [], "program": stored, "code": []}, b"")


def row_of(value, size="rows"):
    return {"op": "compute", "name": "y", "indices": [["i", size]], "rank": 1, "value": value}


I, ZERO, MILLION = ["index", 0], ["number", "int64", 0], ["number", "int64", 10**6]  # noqa: E741


def test_a_program_written_from_the_manual(load):
    step = row_of(["reduce", "add", [1], ["apply", "square", ["element", 0, I, ["index", 1]]]])
    step["indices"].append(["j", "columns"])
    assert load(program(step))(2 * X).tolist() == [32] * 4


@pytest.mark.parametrize(
    "step",
    [
        row_of(["element", 0, I, ZERO], size=10**6),
        row_of(["element", 0, I, MILLION]),
        row_of(["element", 0, I, ["number", "int64", -1]]),
        row_of(["element", 0, ["apply", "multiply", I, MILLION], ZERO]),
        row_of(["element", 0, ["apply", "window", I, MILLION], ZERO], size=10**6),
        row_of(["element", 0, ["cast", "int64", ["apply", "negative", ["element", 0, I, ZERO]]], ZERO]),
        row_of(["number", "float32", "1.0"]) | {"op": "scatter", "shape": [2], "at": [I], "fold": "add"},
    ],
)
def test_every_subscript_is_checked_though_the_file_has_no_checks(load, step):
    with pytest.raises(IndexError, match="out of range"):
        load(program(step))(X)


def test_counts_are_checked_for_each_call(load):
    loaded = load(program({"op": "reshape", "of": 0, "shape": [32]}))
    assert loaded(X).shape == (32,)
    with pytest.raises(ValueError, match="do not suit"):
        loaded(X[:2])
    shorter = {"op": "size", "function": "subtract", "of": ["rows", 3], "size": "fewer"}
    loaded = load(program(shorter, row_of(I, size="fewer")))
    assert loaded(X).tolist() == [0]
    with pytest.raises(ValueError, match=r"\(x.shape\[0\] - 3\) is -1"):
        loaded(X[:2])


@pytest.mark.parametrize(
    "step",
    [
        {"op": "reshape", "of": 0, "shape": [2**61 + 4, 8]},  # whose product wraps around to 32
        {"op": "reshape", "of": 1, "shape": [32]},
        {"op": "bags", "offsets": 0, "shape": [3, 3]},
        {"op": "concatenate", "of": [0, 0], "axis": 2},
        row_of(["index", 1]),
        row_of(["element", 0, I]),
        row_of(["apply", "add", I, ["element", 0, I, ZERO]]),
        row_of(["apply", "eval", I]),
        row_of(I, size="unknown"),
        row_of(I, size=-1),
    ],
)
def test_malformed_steps_are_refused_on_loading(load, step):
    with pytest.raises(ValueError, match="damaged"):
        load(program(step))


def test_a_constants_indices_and_extent_are_checked(load):
    description, data = opened(FIXTURES / "layer.sparsa")
    tensor = next(own for own in description["constants"] if "parts" in own)
    start, changed = tensor["parts"][0]["levels"][1]["coordinates"]["offset"], bytearray(data)
    changed[start : start + 4] = (10**6).to_bytes(4, "little")
    with pytest.raises(ValueError, match="out of range"):
        load(sealed(description, changed))
    tensor["values"]["count"] -= 1
    with pytest.raises(ValueError, match="wrong number of values"):
        load(sealed(description, data))
    tensor["values"]["offset"] = 64 * len(data)
    with pytest.raises(ValueError, match="outside the file"):
        load(sealed(description, data))


def test_a_sizes_name_cannot_put_code_in_a_header(load):
    description, data = opened(FIXTURES / "layer.sparsa")
    text = json.dumps(description).replace('"n0"', '"*/ #error /*"')
    with pytest.raises(ValueError, match="no identifier"):
        load(sealed(text.encode(), data))


def test_drawn_changes_never_crash():
    ran = subprocess.run([sys.executable, drawing_exports.__file__, "0", "100"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-50:] + ran.stderr
    assert "refused" in ran.stdout and "ran" in ran.stdout
