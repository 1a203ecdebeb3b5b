"""Clustered orders bring a pattern's structure back, and change no entry."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from drawing_formats import check_invariants

import sparsa as sa
from sparsa.storage import clustering

ROWS = "(i, j) -> (clustered(i): dense, j: compressed)"


def orders_of(tensor):
    return {dimension: order for dimension, (order, _) in tensor._pattern.parts[0].orders.items()}


def planted(rows, columns, rng):
    """Ten communities under shuffled ids, with a tenth of the entries astray. Also gives each row's community."""
    of_row, of_column = (rng.permutation(size) % 10 for size in (rows, columns))
    of_column = of_row if rows == columns else of_column
    chances = np.where(of_row[:, None] == of_column, 180 / columns, 2 / columns)
    return rng.random((rows, columns)) < chances, of_row


@pytest.mark.parametrize("kind", ["undirected", "directed", "bipartite"])
def test_shuffled_communities_come_together(kind):
    stored, community = planted(2000, 1500 if kind == "bipartite" else 2000, np.random.default_rng(0))
    stored = np.triu(stored) | np.triu(stored).T if kind == "undirected" else stored
    tensor = sa.asarray(stored, "clustered")
    assert np.array_equal(tensor.to_numpy(), stored)
    found = community[orders_of(tensor)[0]]
    assert np.mean(found[1:] == found[:-1]) > 0.9  # and 0.1 as given
    assert kind == "bipartite" or np.array_equal(*orders_of(tensor).values())


def test_a_shuffled_mesh_gets_its_neighbours_near():
    line = sp.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(70, 70))
    ids = np.random.default_rng(0).permutation(4900)
    mesh = sp.kron(line, line, "csr")[ids][:, ids]
    places, (rows, columns) = np.argsort(orders_of(sa.asarray(mesh, "clustered"))[0]), mesh.nonzero()
    assert np.mean(abs(places[rows] - places[columns]) < 128) > 0.8  # and 0.15 as given


@pytest.mark.parametrize(
    ("shape", "format"),
    [
        *((shape, "clustered") for shape in ((0, 0), (0, 4), (5, 0), (1, 1), (400, 400), (3, 300))),
        ((9, 7), "(i, j) -> (clustered(i) // 2: dense, j: grouped, clustered(i) % 2: compressed)"),
        ((9, 9), "(i, j) -> (clustered(j): compressed, permuted(i): fixed)"),
        ((9, 9), f"{ROWS} + csr by leading(2)"),
        ((4, 5, 6), "(i, j, k) -> (clustered(k): dense, i: compressed, clustered(j): compressed)"),
        ((6,), "(i) -> (clustered(i): compressed)"),
    ],
)
def test_any_shape_keeps_its_entries(shape, format):
    """In the largest, each node has more links than the queue has rings."""
    rng = np.random.default_rng(0)
    dense = rng.integers(0, 2 if max(shape) < 400 else 20, shape).astype(float)
    tensor = sa.asarray(dense, format)
    assert np.array_equal(tensor.to_numpy(), dense) and sa.Format(str(tensor.format)) == format
    assert np.array_equal(pickle.loads(pickle.dumps(tensor)).to_numpy(), dense)
    if dense.size < 1000:
        check_invariants(tensor)


def test_a_pattern_is_clustered_once_for_all_its_formats(monkeypatch):
    tensor = sa.random(50, 40, density=0.1, rng=0)
    both = tensor.asformat("clustered")
    monkeypatch.setattr(clustering, "_order_nodes", None)
    assert orders_of(tensor.asformat(ROWS))[0] is orders_of(both)[0]


def test_a_pickle_whose_two_orders_differ_is_refused():
    """A program would read one kernel's rows as the next one's columns."""
    tensor = sa.asarray(np.ones((3, 3)), "clustered")
    order = np.roll(orders_of(tensor)[0], 1)
    tensor._pattern.parts[0].orders[1] = order, np.argsort(order)
    with pytest.raises(sa.SparsaError, match="clustered differently"):
        pickle.loads(pickle.dumps(tensor))


def test_too_many_nodes_are_refused():
    with pytest.raises(MemoryError, match="clustering"):
        sa.from_coo([[1], [10**11]], shape=(4, 10**12), format=ROWS)
