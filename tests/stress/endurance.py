"""Makes mixed calls from four threads, checks every answer, and watches resident memory."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from samples import array, sparse

import sparsa as sa

THREADS = 4
_gradient = sa.jit(sa.grad(lambda x, A: sa.sum((A @ x) ** 2)))


def _calls(seed):
    """Each gives a result and what it should be. Sizes and patterns change from round to round."""
    rng, table = np.random.default_rng(seed), sa.Parameter(np.zeros((300, 8)))
    step, moved = sa.optim.SGD([table], 1).minimize(lambda table, ids: sa.sum(table[ids])), np.zeros(300)
    while True:
        rows = int(rng.integers(20, 300))
        (A, a), x = sparse(rows, 60, density=0.1, seed=int(rng.integers(1000))), array(60, 8)
        ids = rng.integers(60, size=(rows, 3))
        yield A @ x, a @ x
        yield A.T @ (a @ x), a.T @ (a @ x)
        yield sa.constant(A) @ x, a @ x
        yield A.to_scipy() @ sa.asarray(x), a @ x
        yield A + A[::-1], a + a[::-1]
        yield pickle.loads(pickle.dumps(A.asformat("hyb"))), a
        yield _gradient(x, A), 2 * a.T @ (a @ x)
        yield sa.embedding_bag(x, ids), x[ids].sum(axis=1)
        with pytest.raises(IndexError):
            sa.embedding_bag(x, ids + 60)
        yield step(ids), 8 * moved[ids].sum()
        np.subtract.at(moved, ids, 1)


def _resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth(calls):
    """The bytes gained over so many calls, after a quarter as many have filled the pools."""

    def check(stream, count):
        for _, (found, expected) in zip(range(count // THREADS), stream):
            assert np.array_equal(found.to_numpy() if isinstance(found, sa.Tensor) else found, expected)

    streams, marks = [*map(_calls, range(THREADS))], []
    with ThreadPoolExecutor(THREADS) as pool:
        for count in calls // 4, calls:
            list(pool.map(check, streams, [count] * THREADS))
            marks.append(_resident())
    return marks[1] - marks[0]
