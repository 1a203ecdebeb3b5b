"""What could hold up a step after the first: a new kind of batch, and the move to huge pages."""

import sys
import threading

import numpy as np
import pytest

import sparsa as sa
from sparsa.backends.cpu.runtime import linker
from sparsa.storage import pages

MAKERS = {
    "csr": lambda ids: sa.from_csr(np.arange(len(ids) + 1) * ids.shape[1], ids.ravel(), shape=(len(ids), 5000)),
    "coo": lambda ids: sa.from_coo([np.arange(len(ids)).repeat(ids.shape[1]), ids.ravel()], shape=(len(ids), 5000)),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_the_first_batch_that_repeats_an_id_compiles_nothing(make):
    table, expected = sa.Parameter(np.ones(5000, np.float32)), np.ones(5000, np.float32)
    step = sa.optim.SGD([table], lr=0.25).minimize(lambda w, X: sa.sum((X * X) @ w))
    distinct = np.arange(4000).reshape(100, 40)
    for number, ids in enumerate([distinct, distinct, distinct // 2 * 2, distinct]):
        loaded, counts = len(linker._LOADED), np.stack([np.bincount(row, minlength=5000) for row in ids])
        loss = step(make(ids))
        assert loss.dtype == np.float32 and loss == (counts**2 @ expected).sum()
        assert number < 2 or len(linker._LOADED) == loaded
        expected -= 0.25 * (counts**2).sum(axis=0)
    assert np.array_equal(table.to_numpy(), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these pages")
@pytest.mark.parametrize(("batches", "is_waited_for"), [(1, True), (32, False)])
def test_only_the_first_step_waits_for_huge_pages(monkeypatch, batches, is_waited_for):
    movers, collapse = [], pages._collapse
    monkeypatch.setattr(pages, "_collapse", lambda own: (movers.append(threading.current_thread()), collapse(own)))
    table, ids = sa.Parameter(np.zeros(1 << 22, np.float32)), np.arange(0, 3 << 20, 1024)
    optimizer = sa.optim.Adagrad([table], lr=1.0)
    step = optimizer.minimize(lambda w, ids: 2 * sa.sum(w[ids]))
    for batch in np.split(ids, batches):
        step(batch)
    for mover in threading.enumerate():
        if mover.name == "sparsa-pages":
            mover.join()
    assert [mover is threading.current_thread() for mover in movers] == [is_waited_for]
    assert (optimizer.get_state(table, ids)["sum"] == 4).all()
