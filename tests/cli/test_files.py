"""The program as a whole, `info` and `convert`."""

import importlib.metadata
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

from sparsa.cli.spy import draw_text
from sparsa.storage.statistics import count_cells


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
        (["info", "a.mtx", "--columns", "0"], "--columns"),
        (["info", "a.mtx", "--kind", "xls"], "one of mtx"),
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


@pytest.mark.parametrize(
    ("name", "text", "flags", "shape"),
    [
        ("a.tns", "1 0 2.5\n", "--index-base 1,0", "1 x 1"),
        ("a.txt", "4 2\n0 1\n2 3\n", "--header", "4 x 4"),
        ("a.txt", "4 2\n0 1\n2 3\n", "--no-header", "5 x 5"),
        ("a.txt", "1 2 1500000000\n", "--columns 0,1", "3 x 3"),
        ("a.csv", "user,item,label\n0,1,1\n", "--columns user,item,label", "2 x 2"),
        ("a.csv", 'from;to;"net, gross"\n0;1;1\n', """--columns 'from,to,"net, gross"'""", "2 x 2"),
        ("a.graph", "0 1\n", "--kind edges", "2 x 2"),
        ("a.svm", "1 2 3 4\n", "--bare-ids", "1 x 4"),
    ],
)
def test_an_error_names_the_flag_that_settles_it(run, failure, name, text, flags, shape):
    Path(name).write_text(text)
    for command in ["info", name], ["convert", name, "b.npz"], ["bench", name], ["tune", name]:
        assert f" {flags}" in failure(*command)
    assert shape in run("info", name, *shlex.split(flags)).out
    assert shape in run("convert", name, "b.npz", *shlex.split(flags)).out


def test_every_command_that_reads_a_matrix_takes_its_options(run, failure):
    scipy.io.savemat("a.mat", {"A": np.ones((2, 2, 2)), "B": np.ones((3, 3, 3))})
    assert "--key A" in failure("info", "a.mat")
    for command in "bench", "tune":
        assert "rank 3" in failure(command, "a.mat", "--key", "B")
        assert "--columns does not apply" in failure(command, "a.mtx", "--columns", "0,1")


@pytest.mark.parametrize("name", ["a.libsvm", "a9a", "train.txt"])
def test_info_takes_libsvm_text_under_any_name(run, name):
    Path(name).write_text("1 1:0.5 3:2\n0 2:1\n")
    assert "2 x 3" in run("info", name).out


def test_convert_drops_labels_only_when_asked(run, failure):
    Path("a9a").write_text("1 1:0.5 3:2\n0 2:1\n")
    assert "--kind libsvm" in failure("convert", "a9a", "b.mtx")
    assert "2 x 3" in run("convert", "a9a", "b.mtx", "--kind", "libsvm").out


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
