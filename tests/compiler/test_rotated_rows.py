"""An array that is not aligned to cache lines gives the bits that an aligned one does."""

import numpy as np
import pytest
from samples import misaligned

import sparsa as sa
from sparsa import heuristics
from sparsa.backends.llvm.machine import host_target

TILES = sa.Schedule().split("k", "tile", "lane", 32).reorder("i", "tile", "j", "lane").vectorize("lane").unroll("j", 2)


@pytest.mark.parametrize(
    ("text", "format", "width", "schedule", "oracle"),
    [
        ("Y[i,k] = A[i,j] * X[j,k]", "csr", 48, None, lambda a, x: a @ x),
        ("Y[i,k] = A[i,j] * X[j,k]", "bsr(2,3)", 32, None, lambda a, x: a @ x),
        ("Y[i,k] = A[i,j] * tanh(X[j,k])", "csr", 64, TILES, lambda a, x: a @ np.tanh(x)),
        ("Y[i,k] = max(j, A[i,j] * X[j,k])", "csr", 32, None, lambda a, x: (a[:, :, None] * x).max(axis=1)),
    ],
)
def test_every_offset(monkeypatch, text, format, width, schedule, oracle):
    """The rows are empty, short, and too long to be summed in one piece."""
    monkeypatch.setattr(heuristics, "MOST_REALIGNED_BYTES", 0)
    rng = np.random.default_rng(0)
    a = (rng.random((5, 2101)) < [[0], [0.001], [0.02], [0.1], [1]]).astype("f4")
    A, x = sa.asarray(a, format), rng.standard_normal((2101, width), "f4")
    fold = sa.jit(lambda A, X: sa.compute(text, A=A, X=X, schedule=schedule))
    expected = fold(A, misaligned(x, 0))
    assert ("read by whole cache lines" in str(fold.explain(A, x))) == host_target().permutes_pairs
    assert np.allclose(expected, oracle(a.astype(float), x.astype(float)), atol=1e-3)
    for offset in 1, 4, 16, 34, 60:
        assert np.array_equal(fold(A, misaligned(x, offset)), expected)
