"""The graph algorithms give SciPy's answers, each from one native call."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse import csgraph

import sparsa as sa


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("graph_algorithms")


def check(found, matrix, source):
    levels = csgraph.shortest_path(matrix, unweighted=True, indices=source)
    assert np.array_equal(found["levels"], np.where(np.isinf(levels), -1, levels))
    np.testing.assert_allclose(found["distances"], csgraph.dijkstra(matrix, indices=source), rtol=1e-5)

    links = matrix.toarray() != 0
    moves = np.where(links.any(axis=1, keepdims=True), links, True)
    ranks = np.linalg.solve(
        np.eye(len(links)) - 0.85 * (moves / moves.sum(axis=1, keepdims=True)).T, np.ones(len(links))
    )
    assert abs(found["ranks"] - ranks / ranks.sum()).sum() < 1e-4

    labels = csgraph.connected_components(matrix, directed=False)[1]
    assert np.array_equal(found["labels"], np.unique(labels, return_index=True)[1][labels])
    edges = ((links | links.T) & ~np.eye(len(links), dtype=bool)) * 1.0
    assert found["triangles"] == np.trace(edges @ edges @ edges) / 6


def test_a_grid_and_then_a_file_with_no_more_compiling(example, tmp_path, capsys):
    check(example.main(["--side", "15"]), example.roads(15).to_scipy(), 0)
    assert "225 nodes" in capsys.readouterr().out
    matrix = sp.random_array((150, 150), density=0.015, format="csr", dtype=np.float32, rng=1)
    before = sa.stats()["compiles"]
    example.breadth_first_search(sa.asarray(matrix), 5), example.shortest_paths(sa.asarray(matrix), 5)
    assert sa.stats()["compiles"] == before
    sa.write(tmp_path / "graph.mtx", sa.asarray(matrix))
    found = example.main([str(tmp_path / "graph.mtx"), "--source", "67"])
    check(found, matrix, 67)
    assert found["triangles"] and found["labels"].any() and found["levels"].min() < 0 < found["levels"].max()


def test_nothing_runs_from_python_and_searches_make_no_pass_over_all_nodes(example):
    A = example.roads(5)
    for search in example.breadth_first_search, example.shortest_paths:
        explanation = str(search.explain(A, 0))
        assert "from Python" not in explanation and "overwrites" in explanation
    assert not any("from Python" in str(function.explain(A)) for function in (example.pagerank, example.components))
