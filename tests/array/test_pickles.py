"""Pickles that a release wrote must open in every later one. Never rewrite a stored file: add another."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from samples import assert_matches

import sparsa as sa

MATRIX = np.array([[1, 0, 2, 0, 3], [0, 0, 0, 0, 0], [0, 4, 0, 0, 0], [5, 0, 0, -6, 0]], np.float64)
CUBE = np.stack([MATRIX, 0 * MATRIX, -MATRIX])
NAMED = ["csr", "csc", "dcsr", "coo", "ell", "dia", "bsr(2,2)", "row_sparse", "dense", "hyb(1)"]


def examples():
    """What `pickles/first.pickle` holds, each with its elements."""
    csr, bags = sa.asarray(MATRIX, format="csr"), ([0, 3, 4], [1, 0, 1, 2], [1.0, 2.0, 3.0, 4.0])
    permuted = "(i, j) -> (permuted(i): dense, j: compressed)"
    return {
        **{format: (sa.asarray(MATRIX).asformat(format, fill=True), MATRIX) for format in NAMED},
        **{dtype: (csr.astype(dtype), MATRIX.astype(dtype)) for dtype in ("bool", "int8", "float16", "complex64")},
        "csf": (sa.asarray(CUBE, format="csf"), CUBE),
        "permuted": (sa.asarray(MATRIX, format=permuted), MATRIX),
        "narrow": (sa.asarray(MATRIX, format="(i, j) -> (i: dense, j: compressed(index=8))"), MATRIX),
        "repeats": (sa.from_csr(*bags, shape=(2, 3), duplicates="keep"), np.array([[2.0, 4, 0], [0, 0, 4]])),
        "empty": (sa.asarray(np.zeros((0, 3)), format="csr"), np.zeros((0, 3))),
        "constant": (sa.constant(csr), MATRIX),
        "no values": (csr.pattern, (MATRIX != 0).astype(np.float64)),
    }


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((Path(__file__).parent / "pickles" / "first.pickle").read_bytes())


def test_every_stored_tensor_opens_whole(stored):
    expected = examples()
    assert list(stored) == list(expected)
    for name, (fresh, elements) in expected.items():
        tensor = stored[name]
        assert_matches(tensor, elements)
        assert (tensor.format, repr(tensor)) == (fresh.format, repr(fresh))
        assert np.array_equal(tensor.coords, fresh.coords) and np.array_equal(tensor.values, fresh.values)
        assert tensor.values.flags.writeable == (name not in ("constant", "no values"))


@pytest.mark.parametrize("name", ["csr", "hyb(1)", "permuted", "constant", "no values"])
def test_a_stored_tensor_computes(stored, name):
    assert_matches(stored[name] @ np.arange(5.0), examples()[name][1] @ np.arange(5.0))


def test_stored_tensors_still_share_a_pattern(stored):
    assert stored["constant"]._pattern is stored["no values"]._pattern


def test_the_other_stored_objects_open_whole():
    """`pickles/objects.pickle` holds these, made from one matrix of weights."""
    stored = pickle.loads((Path(__file__).parent / "pickles" / "objects.pickle").read_bytes())
    weights, ids = np.arange(6, dtype=np.float32).reshape(3, 2), np.array([[1, 2]])
    assert_matches(stored["parameter"].to_numpy(), weights)
    assert stored["schedule"] == sa.Schedule().split("i", "a", "b", 4).parallel("a") and stored["composite"] == "hyb(2)"
    assert_matches(stored["jitted"](weights), weights.sum(0))
    assert_matches(stored["embedding"](ids), weights[ids])
    for name in "bag", "sparse input":
        assert_matches(stored[name](ids), weights[ids].sum(1))
    assert_matches(stored["linear"](np.float32([[1, -1]])), np.zeros((1, 3), np.float32))
    assert isinstance(stored["error"], sa.ScheduleError)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_new_pickle_names_only_public_modules(protocol):
    tensor = sa.asarray(MATRIX, "hyb(1)")
    objects = [tensor, tensor.pattern, sa.Parameter(MATRIX.copy()), sa.Schedule().parallel("i"), sa.jit(sa.softmax)]
    data = pickle.dumps(objects, protocol)
    assert b"sparsa" in data and b"sparsa." not in data
    loaded = pickle.loads(data)
    assert_matches(loaded[0], MATRIX)
    assert loaded[0]._pattern is loaded[1]._pattern and loaded[3] == objects[3]
