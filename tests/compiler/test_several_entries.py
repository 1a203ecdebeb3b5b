"""SDDMM and SpMV with several entries in a vector: right answers, and the same bits whichever way a row takes."""

import numpy as np
import pytest
import scipy.sparse as sp
from processes import run

import sparsa as sa
from sparsa.backends.cpu.runtime import disk_cache, probes
from sparsa.backends.llvm.machine import find_target, host_target

RNG = np.random.default_rng(0)
SCALAR = sa.Schedule().split("i", "pair", "row", 2).unroll("j", 4).parallel("pair")  # which finds no diagonals


def weighted(pattern, dtype):
    a = sp.csr_array(pattern, dtype=dtype)
    a.eliminate_zeros()
    a.data = RNG.uniform(1, 9, a.nnz).astype(dtype)
    return a


def shifted(array, elements):
    """A copy that starts so many elements after a cache line, between NaNs."""
    room = np.full(array.size + 48, np.nan, array.dtype)
    start = -room.ctypes.data % 64 // array.itemsize + elements
    room[start : start + array.size] = array.ravel()
    return room[start : start + array.size].reshape(array.shape)


@pytest.mark.parametrize(("width", "dtype"), [(3, "f4"), (20, "f4"), (64, "f4"), (160, "f4"), (32, "f8")])
def test_sampled_dots_do_not_depend_on_where_the_rows_lie(width, dtype):
    a = weighted(np.tri(11, 12, -1), dtype)  # rows of every length around a group's
    A, q, k = sa.asarray(a), *(RNG.normal(size=(rows, width)).astype(dtype) for rows in a.shape)
    sampled = sa.jit(lambda A, q, k: sa.einsum("ij,id,jd->ij", A, q, k))
    results = [sampled(A, shifted(q, 1), shifted(k, shift)).to_numpy() for shift in range(16)]
    assert np.allclose(results[0], a.toarray() * (q @ k.T), atol=1e-3 if dtype == "f4" else 1e-12)
    assert all(np.array_equal(result, results[0]) for result in results)
    assert "an entry in each lane" in str(sampled.explain(A, q, k))


def test_an_infinity_stays_in_its_own_dot_product():
    A, q, k = sa.asarray(np.ones((3, 5), "f4"), "csr"), np.ones((3, 64), "f4"), np.ones((5, 64), "f4")
    q[1, 0] = k[2, -1] = np.inf
    assert np.array_equal(sa.einsum("ij,id,jd->ij", A, shifted(q, 3), shifted(k, 5)).to_numpy(), q @ k.T)


def meshes(dtype):
    line = sp.diags([1.0, 1, 1], [-1, 0, 1], (19, 19))
    band = sp.diags([1.0] * 7, [-30, -2, -1, 0, 1, 5, 9], (120, 120)).tolil()
    band[60, 61], band[60, 63] = 0, 1  # as long as its neighbours, with one entry off the diagonals
    uneven = sp.csr_array((np.ones(16), [*range(8), *range(1, 9)], [0, 2, 3, 6, 8, 10, 12, 14, 16]), (8, 9))
    return [weighted(a, dtype) for a in (sp.kronsum(line, line), sp.kron(line, line), band, uneven, np.tri(70, 69, -1))]


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
def test_diagonals_and_long_rows_give_the_bits_of_the_scalar_loop(dtype):
    for a in meshes(dtype):
        A, x = sa.asarray(a), RNG.uniform(-9, 9, a.shape[1]).astype(dtype)
        assert np.allclose(y := A @ x, a @ x, atol=1e-3 if dtype == "f4" else 1e-12)
        assert np.array_equal(y, sa.compute("y[i] = A[i,j] * x[j]", A=A, x=x, schedule=SCALAR))
        totals = np.zeros((a.shape[0], 4), dtype)
        for row, columns in enumerate(np.split(a.indices, a.indptr[1:-1])):
            np.add.at(totals[row], np.arange(len(columns)) % 4, x[columns])
        ones = sa.from_csr(a.indptr, a.indices, shape=a.shape)
        assert np.array_equal(ones @ x, totals[:, 0] + totals[:, 2] + (totals[:, 1] + totals[:, 3]))


def test_diagonals_take_any_fold_epilogue_and_index_width():
    a = meshes("f8")[2]
    x, b = RNG.uniform(1, 2, (2, 120))
    A = sa.asarray(a, "(i, j) -> (i: dense, j: compressed(index=8))")
    largest = sa.compute("y[i] = tanh(max(j, A[i,j] * x[j] * b[i]) / 40)", A=A, x=x, b=b)
    assert np.allclose(largest, np.tanh((a.toarray() * x).max(axis=1) * b / 40))


def test_the_answer_of_the_probe_changes_no_bit(tmp_path):
    """Rows of every length around a step's, and so few entries that the loop is scalar. Idle lanes meet infinity."""
    script = """
        import hashlib
        import sparsa.compiler.lower.iterate.gathers as gathers

        gathers.gathers_fast, digest = lambda target: ANSWER, hashlib.sha256()
        scaled = sa.jit(lambda A, x, y: sa.tanh(A * x * y))
        for stored in np.tri(301, 300, -1, bool), np.eye(301, 300, dtype=bool):
            stored[:, 0] = False
            a, x = stored * np.sin(np.arange(300, dtype="f4")), np.cos(np.arange(300, dtype="f4"))
            expected, x[0], A = [a @ x, np.tanh(a * x * x[1])], np.inf, sa.asarray(a, "csr")
            results = A @ x, scaled(A, x, np.full((301, 1), x[1])).to_numpy()
            for result, wanted in zip(results, expected):
                assert np.allclose(result, wanted, atol=1e-4)
                digest.update(result)
        print(digest.hexdigest(), len(sa.jit(lambda A, x: A @ x).explain(A, x).loops))
    """
    slow, fast = (run(script.replace("ANSWER", own), SPARSA_CACHE_DIR=tmp_path / own).split() for own in "01")
    assert slow[0] == fast[0] and int(slow[1]) < int(fast[1])  # only the second has loops with gathers too


def test_a_probe_runs_once_and_only_for_the_host(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSA_CACHE_DIR", str(tmp_path))
    assert probes._gather_slowdown() > 0
    slowdowns, probe = [0.5], probes.gathers_fast.__wrapped__
    monkeypatch.setattr(probes, "_gather_slowdown", slowdowns.pop)
    assert not probe(find_target("sapphirerapids")) and slowdowns
    assert probe(host_target()) == probe(host_target()) == host_target().masked_memory
    assert disk_cache.entries()


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_work_by_listed_coordinates_is_one_loop(format):
    a = weighted(np.tri(9, 7, -1), "f8")
    A, scales = sa.asarray(a, format), [RNG.normal(size=shape) for shape in ((9, 1), (1, 7))]
    scaled = sa.jit(lambda A, scale: A * scale)
    for scale, is_listed in zip(scales, (format != "csr", format != "csc")):
        assert np.array_equal(scaled(A, scale).to_numpy(), a.toarray() * scale)
        assert ("in values" in str(scaled.explain(A, scale))) or not is_listed
