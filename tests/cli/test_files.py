"""The program as a whole, `info` and `convert`."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

from sparsa.cli.spy import count_cells, draw_text


def test_version_and_help(run):
    assert run("--version") == (0, f"sparsa {importlib.metadata.version('sparsa')}\n", "")
    for command in "info", "convert", "explain", "bench":
        assert command in run().out
        assert f"sparsa {command}" in run(command, "-h").out


@pytest.mark.parametrize(
    ("arguments", "part"),
    [
        (["nfo"], "nfo"),
        (["info"], "FILE"),
        (["info", "a.mtx", "--plt"], "sparsa info --help"),
        (["info", "[red]none[/].mtx"], "[red]none[/].mtx: cannot read"),
        (["info", "a\x1b[2J.mtx"], "a\\x1b[2J.mtx"),
        (["info", "."], "directory"),
        (["info", "a.mtx", "--plot", "a.mtx"], ".png"),
        (["info", "a.mtx", "--plot", "none/a.png"], "cannot write"),
        (["info", "a.mtx", "--index-base", "2"], "0 or 1"),
        (["convert", "a.mtx", "b.xyz"], "extension"),
        (["convert", "a.mtx", "b.smtx"], "--pattern"),
        (["convert", "a.mtx", "b.mtx", "--dtype", "int32"], "2.5"),
        (["convert", "a.mtx", "b.mtx", "--dtype", "flaot"], "flaot"),
        (["convert", "a.mtx", "b.mtx", "--format", "crs"], "crs"),
    ],
)
def test_errors_are_one_line(failure, arguments, part):
    assert part in failure(*arguments)
    assert os.listdir() == ["a.mtx"]


def test_info(run):
    Path("a.mtx").rename("[bold]:smile:.mtx")
    status, out, err = run("info", "[bold]:smile:.mtx")
    assert (status, err) == (0, "")
    assert "[bold]:smile:.mtx" in out
    for fact in "Shape +3 x 4", r"Entries +3 \(25%", "float64, from -1 to 4", "Rows +0 to 2 entries.* 1 empty":
        assert re.search(fact, out), out
    assert "│██    ██│\n│        │\n│  ██    │" in out


@pytest.mark.parametrize(
    ("name", "text", "shape"),
    [
        ("a.tns", "3 1.5\n9 nan\n", "9"),
        ("a.tns", "1 2 3 4 1.5\n", "1 x 2 x 3 x 4"),
        ("a.tns", "# shape: 0 3\n", "0 x 3"),
        ("a.txt", f"0 {2**63 - 2}\n{2**63 - 2} 7\n", f"{2**63 - 1:,} x {2**63 - 1:,}"),
        ("a.mtx", "%%MatrixMarket matrix array complex general\n1 2\n0 0\n3 4\n", "1 x 2"),
    ],
)
def test_info_at_any_rank_and_size(run, name, text, shape):
    Path(name).write_text(text)
    status, out, err = run("info", name)
    assert (status, err) == (0, "")
    assert re.search(f"Shape +{shape}\n", out)
    assert run("info", name, "--plot", "a.png")[::2] == (0, "")
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_shows_every_entry_and_fits():
    coordinates = np.random.default_rng(0).integers(0, [[1000], [600]], (2, 500))
    expected = np.histogram2d(*coordinates, bins=(10, 6), range=((0, 1000), (0, 600)))[0]
    assert_array_equal(count_cells(coordinates, (1000, 600), 10, 6), expected)
    for width in 20, 40, 80:
        assert max(map(len, draw_text(coordinates, (1000, 600), width, "ascii"))) <= width


def test_a_plot_without_matplotlib(failure, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in failure("info", "a.mtx", "--plot", "a.png")


def test_a_warning_is_one_line(run):
    Path("a.tns").write_text("1 0 2.5\n")
    status, _, err = run("info", "a.tns")
    assert status == 0
    assert re.fullmatch(r"sparsa: warning: a\.tns: .*\n", err)
    assert run("info", "a.tns", "--index-base", "1,0").err == ""


def test_as_a_module_on_an_ascii_pipe(run):
    Path("a.mtx").rename("caf\xe9.mtx")
    command = [sys.executable, "-m", "sparsa", "info", "caf\xe9.mtx"]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"|##    ##|" in result.stdout
    assert result.stdout.isascii()
    assert b"\x1b" not in result.stdout


def test_convert(run):
    expected = scipy.io.mmread("a.mtx", spmatrix=False).toarray()
    assert run("convert", "a.mtx", "b.csv.gz") == (0, "Wrote b.csv.gz: 3 x 4, 3 entries, float64\n", "")
    assert run("convert", "b.csv.gz", "c.npz", "--format", "csc", "--dtype", "float32").status == 0
    matrix = scipy.sparse.load_npz("c.npz")
    assert matrix.format == "csc"
    assert_array_equal(matrix.toarray(), expected.astype(np.float32), strict=True)
    assert run("convert", "c.npz", "d.smtx", "--pattern").status == 0
    assert Path("d.smtx").read_text() == "3, 4, 3\n0 2 2 3 \n0 3 1 \n"
    assert run("convert", "a.mtx", "a.mtx", "--format", "dense").status == 0
    assert_array_equal(scipy.io.mmread("a.mtx", spmatrix=False), expected)
    assert run("convert", "a.mtx", "e.txt", "--pattern").status == 0
    assert Path("e.txt").read_text() == "# shape: 3 4\n0 0\n0 3\n2 1\n"
