"""Functions that between them use every kind of step, each with arguments of any size."""

import numpy as np
import scipy.sparse

import sparsa as sa

_rng = np.random.default_rng(0)
w = (_rng.normal(size=(12, 8)) * (_rng.random((12, 8)) < 0.3)).astype(np.float32)
table, bias = _rng.normal(size=(20, 8)).astype(np.float32), _rng.normal(size=12).astype(np.float32)
W = sa.asarray(w, "csr")
band = np.abs(np.subtract.outer(np.arange(24), np.arange(24))) <= 2
MASK = sa.asarray(band.astype(np.float32), "csr")
spd = np.eye(8) * 4 + np.eye(8, k=1) + np.eye(8, k=-1)
SPD, LOWER = sa.asarray(spd, "csr"), sa.asarray(np.tril(spd), "csr")


def rows(rng, n):
    return (rng.normal(size=(n, 8)).astype(np.float32),)


def ids(rng, n):
    return (rng.integers(0, 20, n),)


def graph(rng, n):
    return sa.asarray(scipy.sparse.random_array((n, n), density=0.3, rng=rng, format="csr")), rng.normal(size=(n, 3))


def heads(rng, n):
    return tuple(rng.normal(size=(3, 24, 16)).astype(np.float32))


def attention(Q, K, V):
    return sa.softmax((MASK * (Q @ K.T)) * Q.shape[-1] ** -0.5, axis=1) @ V


def dense_attention(Q, K, V):
    weights = np.exp(Q @ K.T / np.sqrt(Q.shape[-1])) * band
    return weights / weights.sum(axis=1, keepdims=True) @ V


def recurrence(x):
    last, stacked = sa.scan(lambda h, row: (sa.tanh(h + row), h * 2), sa.zeros(8, dtype="float32"), x)
    return last, stacked


def looped(x):
    h, stacked = np.zeros(8, np.float32), []
    for row in x:
        stacked.append(h * 2)
        h = np.tanh(h + row)
    return h, np.array(stacked)


def halved(x):
    while np.abs(x).max() > 0.1:
        x = x / 2
    return x


def bagged(rng, n):
    return rng.integers(0, 20, 2 * n), np.arange(0, 2 * n + 1, 2)


def segment_maxima(x, i):
    return np.array([x[i == k].max(axis=0) if (i == k).any() else np.zeros(8) for k in range(20)], np.float32)


def dense(A):
    return A.to_scipy().toarray()


# The function, the same in NumPy, and its arguments.
PROGRAMS = {
    "layer": (lambda x: sa.relu(x @ W.T + bias), lambda x: np.maximum(x @ w.T + bias, 0), rows),
    "attention": (attention, dense_attention, heads),
    "lookup": (lambda i: sa.take(table, i) @ w.T, lambda i: table[i] @ w.T, ids),
    "bags": (
        lambda i, offsets: sa.embedding_bag(table, i, offsets=offsets),
        lambda i, offsets: table[i].reshape(-1, 2, 8).sum(axis=1),
        bagged,
    ),
    "segments": (lambda x, i: sa.segment_max(x, i, 20), segment_maxima, lambda rng, n: rows(rng, n) + ids(rng, n)),
    "shapes": (
        lambda x: sa.concatenate([x[1:, ::2], x.reshape(-1, 4)]).T.cumsum(axis=1) / x.shape[0],
        lambda x: np.concatenate([x[1:, ::2], x.reshape(-1, 4)]).T.cumsum(axis=1) / x.shape[0],
        rows,
    ),
    "statistics": (
        lambda x: {"std": x.std(axis=1), "best": x.argmax(axis=1), "sum": [x.sum(), None]},
        lambda x: {"std": x.std(axis=1), "best": x.argmax(axis=1), "sum": [x.sum(), None]},
        rows,
    ),
    "top": (lambda x: sa.top_k(x, 3), lambda x: (-np.sort(-x)[:, :3], np.argsort(-x)[:, :3]), rows),
    "sort": (lambda x: sa.sort(x, axis=0), lambda x: np.sort(x, axis=0), rows),
    "graph": (lambda A, X: A @ X + A.T @ X, lambda A, X: dense(A) @ X + dense(A).T @ X, graph),
    "sparse results": (
        lambda A, X: (A @ A, A + A.T, A.with_values(A.values**2), A.keep(A > 0.5)),
        lambda A, X: ((a := dense(A)) @ a, a + a.T, a**2, a * (a > 0.5)),
        graph,
    ),
    "unique": (lambda A, X: sa.unique(A), lambda A, X: np.unique(dense(A)), graph),
    "gradient": (sa.grad(lambda x: sa.sum((x @ W.T) ** 2)), lambda x: 2 * x @ w.T @ w, rows),
    "scan": (recurrence, looped, rows),
    "while": (lambda x: sa.while_loop(lambda x: abs(x).max() > 0.1, lambda x: x / 2, x), halved, rows),
    "cond": (
        lambda x: sa.cond(x.sum() > 0, lambda x: x + 1, lambda x: -x, x),
        lambda x: x + 1 if x.sum() > 0 else -x,
        rows,
    ),
    "solvers": (
        lambda b: (sa.solve(SPD, b, "cg"), sa.solve_triangular(LOWER, b)),
        lambda b: (np.linalg.solve(spd, b), np.linalg.solve(np.tril(spd), b)),
        lambda rng, n: (rng.normal(size=8),),
    ),
    "numbers": (
        lambda x, scale, n: x * scale + sa.ones((n, 1, 1), dtype="float32"),
        lambda x, scale, n: x * scale + np.ones((n, 1, 1), np.float32),
        lambda rng, n: (*rows(rng, n), n / 4, n + 2),
    ),
}


def assert_same(got, expected):
    if isinstance(expected, dict | list | tuple):
        assert type(got) is type(expected) and len(got) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(got[key], expected[key])
    elif expected is None:
        assert got is None
    else:
        got = got.to_numpy() if isinstance(got, sa.Tensor) else got
        assert np.shape(got) == np.shape(expected)
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)
