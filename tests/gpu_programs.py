"""The programs that a GPU must run, each with what NumPy makes of the same dense arrays."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import sparsa as sa


class Case(NamedTuple):
    function: object
    arguments: tuple
    expected: object
    tolerance: float = 2e-4


def attention(A, Q, K, V):
    return sa.softmax(sa.einsum("ij,id,jd->ij", A, Q, K) * 0.5, axis=1) @ V


def dense_attention(a, mask, Q, K, V):
    """The result, and the gradients of the sum of its squares."""
    weights = np.where(mask, np.exp(np.where(mask, a * (Q @ K.T) * 0.5, 0)), 0)
    weights /= np.maximum(weights.sum(1, keepdims=True), 1e-300)
    result = weights @ V
    through = 2 * result @ V.T
    scores = weights * (through - (through * weights).sum(1, keepdims=True)) * a * 0.5
    return result, (scores @ K, scores.T @ Q, weights.T @ (2 * result))


def summed_at(rows, ids, terms):
    result = np.zeros((rows, *terms.shape[ids.ndim :]))
    np.add.at(result, ids, terms)
    return result


def squares(result):
    return sa.sum(result * result)


def cases(A, width=16, seed=0):
    """By name, for a float32 `csr` matrix. Each is built when it is called."""
    rng, (rows, columns) = np.random.default_rng(seed), A.shape
    a, mask = A.to_numpy().astype(np.float64), A.pattern.to_numpy() != 0

    def normal(*shape):
        return (rng.standard_normal(shape) / 2).astype(np.float32)

    x, X, V, Q, W = (
        normal(columns),
        normal(columns, width),
        normal(columns, width),
        normal(rows, width),
        normal(width, 8),
    )
    ids, grid = rng.integers(0, columns, 700), rng.integers(0, columns, (9, 5)).astype(np.int32)
    offsets = np.sort(np.r_[0, 0, 700, rng.integers(0, 700, 20)])
    bag = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    sums, counts = summed_at(len(offsets) - 1, bag, X[ids]), np.maximum(np.diff(offsets), 1)[:, None]

    def blocks(dtype, format, function=sa.matmul, tolerance=2e-2):
        B, Y = sa.asarray(a.astype(dtype)).asformat(format, fill=True), X.astype(dtype)
        return Case(function, (B, Y), a.astype(dtype).astype(float) @ Y.astype(float), tolerance)

    def sampled_blocks():
        B, left, right = (
            sa.asarray(a.astype(np.float16)).asformat("bsr(16,16)", fill=True),
            Q.astype(np.float16),
            X.astype(np.float16),
        )
        expected = B.to_numpy().astype(float) * (left.astype(float) @ right.astype(float).T)
        return Case(lambda B, Q, K: sa.einsum("ij,id,jd->ij", B, Q, K), (B, left, right), expected, 2e-2)

    return {
        "vector": lambda: Case(sa.matmul, (A, x), a @ x),
        "dense": lambda: Case(sa.matmul, (A, X), a @ X),
        "transposed": lambda: Case(lambda A, Q: A.T @ Q, (A, Q), a.T @ Q),
        "dense first": lambda: Case(lambda Q, A: Q.T @ A, (Q, A), Q.T @ a),
        "layer": lambda: Case(lambda A, X, W: sa.relu(A @ X) @ W, (A, X, W), np.maximum(a @ X, 0) @ W),
        "sampled": lambda: Case(lambda A, Q, K: sa.einsum("ij,id,jd->ij", A, Q, K), (A, Q, X), a * (Q @ X.T)),
        "attention": lambda: Case(attention, (A, Q, X, V), dense_attention(a, mask, Q, X, V)[0]),
        "total": lambda: Case(lambda A, X: squares(A @ X), (A, X), ((a @ X) ** 2).sum()),
        "joined": lambda: Case(lambda A, X, Q: sa.concatenate([Q[:, 1:], A @ X], 1), (A, X, Q), np.c_[Q[:, 1:], a @ X]),
        "many joined": lambda: Case(lambda X, V: sa.concatenate([X, V] * 13, 1), (X, V), np.hstack([X, V] * 13)),
        "joined gradient": lambda: Case(sa.grad(lambda X, V: squares(sa.concatenate([V, X], 1))), (X, V), 2 * X),
        "lookup": lambda: Case(sa.take, (X, grid), X[grid]),
        "bag": lambda: Case(sa.embedding_bag, (X, grid), X[grid].sum(1)),
        "bag maximum": lambda: Case(lambda X, i: sa.embedding_bag(X, i, mode="max"), (X, grid), X[grid].max(1)),
        "bag mean": lambda: Case(
            lambda X, i, o: sa.embedding_bag(X, i, o, mode="mean"), (X, ids, offsets), sums / counts
        ),
        "segments": lambda: Case(
            lambda X, i: sa.segment_sum(X, i, columns), (X[ids], ids), summed_at(columns, ids, X[ids])
        ),
        "product gradients": lambda: Case(
            sa.grad(lambda A, X: squares(A @ X), (0, 1)), (A, X), (mask * (2 * a @ X @ X.T), 2 * a.T @ a @ X)
        ),
        "vector gradient": lambda: Case(sa.grad(lambda x, A: squares(A @ x)), (x, A), 2 * a.T @ a @ x),
        "weight gradient": lambda: Case(sa.grad(lambda W, Q: squares(Q @ W)), (W, Q), 2 * Q.T @ Q @ W),
        "sampled gradient": lambda: Case(
            sa.grad(lambda K, A, Q: sa.sum(sa.einsum("ij,id,jd->ij", A, Q, K))), (X, A, Q), a.T @ Q
        ),
        "attention gradients": lambda: Case(
            sa.grad(lambda *given: squares(attention(*given)), (1, 2, 3)),
            (A, Q, X, V),
            dense_attention(a, mask, Q, X, V)[1],
        ),
        "lookup gradient": lambda: Case(
            sa.grad(lambda X, i: squares(sa.take(X, i))), (X, grid), summed_at(columns, grid, 2 * X[grid])
        ),
        "bag gradient": lambda: Case(
            sa.grad(lambda X, i, o: squares(sa.embedding_bag(X, i, o))),
            (X, ids, offsets),
            summed_at(columns, ids, 2 * sums[bag]),
        ),
        "float16 blocks": lambda: blocks(np.float16, "bsr(16,16)"),
        "bfloat16 blocks": lambda: blocks(ml_dtypes.bfloat16, "bsr(32,32)"),
        "sampled blocks": sampled_blocks,
    }


def sample_matrix(rows=45, columns=38, seed=1):
    """It has empty rows, and a full one."""
    rng = np.random.default_rng(seed)
    dense = rng.standard_normal((rows, columns)) * (rng.random((rows, columns)) < 0.15)
    dense[[0, 7, -1]], dense[3] = 0, rng.standard_normal(columns)
    return sa.asarray(dense.astype(np.float32), format="csr")


def skewed_matrix():
    """Two rows span several chunks of entries."""
    rng = np.random.default_rng(2)
    dense = rng.standard_normal((30, 1300)) * (rng.random((30, 1300)) < 0.01)
    dense[[0, 5, 29]], dense[[4, 6]] = 0, rng.standard_normal((2, 1300))
    return sa.asarray((dense / 8).astype(np.float32), format="csr")


NAMES = list(cases(sample_matrix()))


def check(case, place, fetch):
    results = sa.jit(case.function)(*map(place, case.arguments))
    pairs = zip(results, case.expected, strict=True) if isinstance(results, tuple) else [(results, case.expected)]
    for result, expected in pairs:
        scale = max(np.abs(expected).max(initial=0), 1e-30)
        np.testing.assert_allclose(fetch(result).astype(np.float64), expected, atol=case.tolerance * scale, rtol=0)


def assembled(function, arguments, target, tmp_path):
    assemble(ptx := function.explain(*arguments, target=target).assembly, tmp_path)
    return ptx


def assemble(ptx, tmp_path):
    package = Path(sysconfig.get_path("purelib"), "nvidia", "cuda_nvcc", "bin")
    if not (ptxas := shutil.which("ptxas", path=package) or shutil.which("ptxas")):
        pytest.skip("NVIDIA has no ptxas for this system")
    target = re.search(r"\.target (\w+)", ptx)[1]
    (tmp_path / "program.ptx").write_text(ptx)
    command = [ptxas, "--verbose", f"--gpu-name={target}", "program.ptx"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)) == {"0"}
    assert not re.search(r"\b(atom|red)\.\S*f\d\d", ptx)
