"""Patterns that keep coming back earn a transpose, offsets or narrow indices, and no bit of a result changes."""

import gc
import threading
import weakref

import numpy as np
import pytest
import scipy.sparse as sp

import sparsa as sa
from sparsa import heuristics
from sparsa.backends.cpu import recurring

RNG = np.random.default_rng(0)


@pytest.fixture
def earn(monkeypatch):
    """Calls a function until its variant runs. Gives the results before and after, or None if it has no variant."""
    monkeypatch.setattr(heuristics, "FEWEST_WATCHED_ENTRIES", 100)
    monkeypatch.setattr(heuristics, "FEWEST_NARROWED_ENTRIES", 100)
    ran, run_variant = [], recurring.Recurring._run_variant
    monkeypatch.setattr(recurring.Recurring, "_run_variant", lambda *given: ran.append(run_variant(*given)) or ran[-1])

    def call(function, *arguments):
        ran.clear()
        before, compiles = function(*arguments), sa.stats()["compiles"]
        with monkeypatch.context() as free:
            free.setattr(heuristics, "SECONDS_TO_COMPILE_A_NODE", 0)
            free.setattr(heuristics, "SECONDS_TO_REINDEX_AN_ENTRY", 0)
            assert not ran and not workers()
            function(*arguments)
        for worker in workers():
            worker.join()
        after = function(*arguments)
        assert sa.stats()["compiles"] == compiles
        return (before, after) if ran and ran[-1] is not None else None

    return call


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "sparsa recurring patterns"]


def with_columns(lengths, dtype="f4"):
    """Its columns have these lengths, which lie around those at which a sum is flushed."""
    stored = np.arange(max(lengths))[:, None] < np.array(lengths)
    return sp.csr_array(RNG.permuted(stored, axis=0) * RNG.normal(size=stored.shape), dtype=dtype)


LENGTHS = [0, 1, 5, 63, 64, 65, 128, 300, 1024, 2047, 2048, 2049, 2112, 2113, 2176, 3072, 3500]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_scatter_earns_its_transpose(earn, dtype):
    a = with_columns(LENGTHS, dtype)
    A, X = sa.asarray(a), RNG.normal(size=(a.shape[0], 72)).astype(dtype)
    before, after = earn(product := sa.jit(lambda A, X: A.T @ X), A, X)
    assert np.array_equal(before, after) and np.allclose(after, a.T @ X, atol=1e-3)
    A.values[:] *= 2
    assert np.array_equal(product(A, X), 2 * before)


def test_a_gradient_with_an_epilogue_earns_it_too(earn):
    a = with_columns(LENGTHS)
    A, X, G = sa.asarray(a), *(RNG.normal(size=(rows, 64)).astype("f4") for rows in a.shape[::-1])
    gradient = sa.jit(lambda A, X, G: X - 0.1 * sa.grad(lambda X: sa.sum((sa.tanh(A) @ X) * G))(X))
    before, after = earn(gradient, A, X, G)
    assert np.array_equal(before, after) and np.allclose(after, X - 0.1 * a.tanh().T @ G, atol=1e-3)


def test_a_list_of_coordinates_earns_offsets(earn):
    a = with_columns(LENGTHS).T.tocsr()
    A, x = sa.asarray(a, "coo"), RNG.normal(size=a.shape[1]).astype("f4")
    before, after = earn(sa.jit(lambda A, x: (S := sa.softmax(A, axis=1), S @ x)), A, x)
    assert np.array_equal(before[0].values, after[0].values) and np.array_equal(before[1], after[1])
    assert after[0].format == A.format and after[0]._pattern is A._pattern
    weights = np.exp(a.toarray()) * (a.toarray() != 0)
    assert np.allclose(after[0].to_numpy()[1:], weights[1:] / weights[1:].sum(axis=1, keepdims=True), atol=1e-6)


def test_a_large_spmv_earns_narrow_indices_if_its_columns_fit(earn):
    product = sa.jit(lambda A, x: A @ x)
    for columns in 1 << 16, (1 << 16) + 1:
        a = sp.hstack([sp.csr_array((17, columns - 3500), dtype="f4"), with_columns(LENGTHS).T], "csr")
        x = RNG.normal(size=columns).astype("f4")
        results = earn(product, A := sa.asarray(a), x)
        assert np.array_equal(*results) if columns == 1 << 16 else results is None
        assert np.allclose(product(A, x), a @ x, atol=1e-3)


@pytest.mark.parametrize(("format", "function"), [("csr", lambda A, X: A.T @ X), ("coo", lambda A, X: A.sum(axis=0))])
def test_nothing_is_earned_that_would_add_in_another_order(earn, format, function):
    a = with_columns(LENGTHS)
    assert earn(sa.jit(function), sa.asarray(a, format), np.ones((a.shape[0], 8), "f4")) is None


def test_new_patterns_earn_nothing_and_old_ones_are_let_go(earn):
    a, product = with_columns([200, 100]), sa.jit(lambda A, X: A.T @ X)
    A, X = sa.asarray(a), np.ones((200, 64), "f4")
    assert earn(product, A, X)
    pattern = weakref.ref(A._pattern)
    del A
    gc.collect()
    assert pattern() is None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heuristics, "SECONDS_TO_REINDEX_AN_ENTRY", 1.0)
        for _ in range(3):
            assert np.allclose(product(sa.asarray(a), X), a.T @ X, atol=1e-4) and not workers()
