"""Each example runs from its command line's arguments, and reaches its goal."""

import gzip
import importlib
import statistics
from pathlib import Path

import pytest

import sparsa as sa


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return lambda name, *arguments: importlib.import_module(name).main(list(map(str, arguments)))


def test_gcn_learns_and_new_seeds_compile_nothing(run):
    assert run("gcn", "--epochs", 60)[0] > 0.6  # chance is one in seven
    before = sa.stats()["compiles"]
    run("gcn", "--epochs", 2, "--seeds", 3)
    assert sa.stats()["compiles"] == before


def test_gcn_reaches_the_usual_accuracy_on_cora(run, data):
    assert statistics.mean(run("gcn", data / "cora", "--seeds", 5)) >= 0.807


def test_a_folder_is_read_and_normalised(run, tmp_path):
    files = {"net": "0 1\n2 3\n", "label": "0 0\n1 0\n2 1\n3 1\n", "train": "0\n2\n", "test": "1\n3\n"}
    for name, text in files.items():
        (tmp_path / f"{name}.txt").write_text(text)
    (tmp_path / "feature.txt.gz").write_bytes(gzip.compress(b"0\t0:1 1:3\n1\t0:2\n2\t2:1\n3\n"))
    graph = importlib.import_module("common").citations(tmp_path)
    assert graph.features.to_numpy().tolist() == [[0.25, 0.75, 0], [1, 0, 0], [0, 0, 1], [0, 0, 0]]
    assert graph.adjacency.to_numpy()[1].tolist() == [0.5, 0.5, 0, 0]
    assert (graph.classes, graph.test.labels.tolist()) == (2, [0, 1])


def test_gat_learns(run):
    assert run("gat", "--epochs", 40) > 0.6


def test_gat_stops_when_validation_stalls(run, capsys):
    run("gat", "--patience", 1)
    assert "stopped at epoch" in capsys.readouterr().out


def test_block_attention_matches_numpy_with_a_ragged_last_block(run):
    assert run("block_attention", "--length", 203, "--block", 8, "--width", 16, "--window", 2) < 1e-5


def test_stiffnesses_are_recovered_and_plotted(run, tmp_path):
    picture = tmp_path / "springs.png"
    assert run("springs", "--side", 3, "--steps", 1000, "--iterations", 80, "--plot", picture) < 0.05
    assert picture.read_bytes().startswith(b"\x89PNG")
