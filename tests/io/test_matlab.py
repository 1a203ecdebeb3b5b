import io
import random
import struct
import zlib

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

from sparsa.errors import SparsaError
from sparsa.io import AmbiguousFileError

ARRAY = np.array([[0, 1.5, 0], [-2, 0, 0]])
SPARSE = scipy.sparse.csr_array(ARRAY)


def saved(variables, **options):
    stream = io.BytesIO()
    scipy.io.savemat(stream, variables, **options)
    return stream.getvalue()


@pytest.mark.parametrize("options", [{}, {"do_compression": True}, {"format": "4"}])
@pytest.mark.parametrize("array", [ARRAY, ARRAY * 1j])
def test_what_savemat_writes(load, options, array):
    for matrix in array, scipy.sparse.csr_array(array):
        assert_array_equal(load("a.mat", saved({"A": matrix, "n": 3}, **options)).to_numpy(), array, strict=True)


def test_dtypes_and_ranks(load):
    for array in ARRAY != 0, ARRAY.astype(np.int16), np.arange(12, dtype=np.float32).reshape(2, 3, 2):
        assert_array_equal(load("a.mat", saved({"A": array})).to_numpy(), array, strict=True)
    assert load("a.bin", saved({"A": SPARSE != 0})).dtype == bool


def test_doubles_that_matlab_saved_as_bytes(load):
    array = np.uint8([[200, 100]])
    for variable in array, {"A": array, "z": 1j}, scipy.sparse.csr_array(array):
        # An array's flags, with the class uint8 replaced by double.
        content = saved({"A": variable}).replace(struct.pack("=3I", 6, 8, 9), struct.pack("=3I", 6, 8, 6))
        assert_array_equal(load("a.mat", content).to_numpy(), array.astype(np.float64), strict=True)


def test_which_variable(load, refusal):
    problem = {"name": "test", "A": SPARSE, "Zeros": SPARSE.T, "b": np.ones(2)}
    for variables in {"labels": np.arange(2), "graph": SPARSE, "title": "text"}, {"Problem": problem}:
        assert_array_equal(load("a.mat", saved(variables)).to_numpy(), ARRAY)
    both = saved({"A": SPARSE, "B": SPARSE.T, "y": np.ones((2, 1))})
    assert "'A', 'B'; choose one, as in key=" in refusal("a.mat", both, AmbiguousFileError)
    assert_array_equal(load("a.mat", both, key="B").to_numpy(), ARRAY.T)
    assert load("a.mat", both, key="y").shape == (2, 1)
    assert "no matrix 'C'" in refusal("a.mat", both, key="C")


def test_bad_files(refusal):
    whole = saved({"A": SPARSE})
    assert "no array" in refusal("a.mat", saved({"title": "text"}))
    assert "cut off" in refusal("a.mat", whole[:-20])
    assert "not a MATLAB file" in refusal("a.mat", "1 2 3\n" * 50)
    assert "-v7" in refusal("a.mat", b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    packed = zlib.compress(whole[128:] + bytes(10**6))
    assert "header promises" in refusal("a.mat", whole[:128] + struct.pack("=II", 15, len(packed)) + packed)


def test_damage_does_not_crash_the_process(load):
    """Many of these files crash `loadmat`."""
    whole = saved({"S": {"A": SPARSE * 1j, "cells": np.array([ARRAY, "text"], object)}, "x": ARRAY})
    generator, refused = random.Random(0), 0
    for _ in range(400):
        content = bytearray(whole)
        content[generator.randrange(128, len(whole), 4) + generator.choice([0, 0, 1])] = generator.randrange(20)
        try:
            load("a.mat", content)
        except SparsaError:
            refused += 1
    assert 0 < refused < 400
