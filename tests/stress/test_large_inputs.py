"""At full size, ten times the largest inputs that the benchmarks use."""

import numpy as np
import pytest
import scipy.sparse
from stress.amounts import IS_FULL, amount

import sparsa as sa

ROWS, ENTRIES = amount((20_000, 200_000), (2_000_000, 20_000_000))


@pytest.fixture(scope="module")
def graph():
    """Skewed rows, many of them empty, and one that holds a twentieth of the entries."""
    rng = np.random.default_rng(0)
    rows, columns = (ROWS * rng.random(ENTRIES) ** 4).astype(np.int32), rng.integers(ROWS, size=ENTRIES, dtype=np.int32)
    rows[: ENTRIES // 20] = ROWS - 1
    values = rng.integers(1, 3, ENTRIES).astype(np.float32)
    peer = scipy.sparse.csr_array((values, (rows, columns)), shape=(ROWS, ROWS))
    return sa.from_coo([rows, columns], values, shape=peer.shape), peer


@pytest.fixture(scope="module")
def features():
    return np.random.default_rng(1).integers(-1, 2, (ROWS, 32), np.int8).astype(np.float32)


def test_products(graph, features):
    A, peer = graph
    assert np.array_equal(A @ features, peer @ features)
    assert np.array_equal(A.T @ features, peer.T @ features)


def test_new_patterns_and_conversions(graph):
    A, peer = graph
    assert ((A + A.T).to_scipy() != peer + peer.T).nnz == 0
    assert (A.asformat("coo").to_scipy() != peer).nnz == 0


def test_attention(graph, features):
    A, peer = graph
    attend = sa.jit(lambda A, X: sa.softmax(sa.einsum("ij,id,jd->ij", A, X, X) * 0.1, axis=1) @ X)
    found = attend(A, features)
    for row in 0, 1, *range(7, ROWS, ROWS // 50), ROWS - 1:
        own = slice(*peer.indptr[row : row + 2])
        neighbours = features[peer.indices[own]].astype(float)
        weights = np.exp(0.1 * peer.data[own] * (neighbours @ features[row]))
        np.testing.assert_allclose(found[row], weights @ neighbours / max(weights.sum(), 1e-300), atol=2e-3)


def test_a_table_of_billions_of_rows():
    rows, rng = 3_000_000_000, np.random.default_rng(0)
    table = sa.Parameter.zeros((rows,))
    step = sa.optim.SGD([table], 1.0).minimize(lambda table, X: sa.sum(X @ table))
    batches = rows - 1 - rng.integers(50_000, size=(3, amount(100, 2560), 300)) ** 2
    for ids in batches:
        step(sa.from_padded(ids, shape=(len(ids), rows)))
    ids, counts = np.unique(batches, return_counts=True)
    assert np.array_equal(table[ids], -counts)


@pytest.mark.skipif(not IS_FULL, reason="it takes 2 GiB")
def test_a_result_of_more_than_two_billion_elements():
    rows = 2**25 + 3
    found = sa.take(np.arange(128, dtype=np.int8).reshape(2, 64), np.arange(rows) % 2)
    assert found.size > 2**31 and found[-2:].ravel().tolist() == [*range(64, 128), *range(64)]
    assert sa.sum(found) == (rows // 2) * sum(range(128)) + sum(range(64))
