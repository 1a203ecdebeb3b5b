import itertools
import re
import sys
import threading
from pathlib import Path

import drawing_tables
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from drawing_tables import bucket

import sparsa as sa
from sparsa.io.columns import delimited
from sparsa.io.read_ahead import THREAD_NAME

ROLES = {"label": "y", "numeric": ["x"], "categorical": ["c"]}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, **options):
    if isinstance(content, dict):
        pyarrow.parquet.write_table(pa.table(content), "t")
    else:
        Path("t").write_bytes(content if isinstance(content, bytes) else content.encode())
    [batch] = sa.stream_table("t", 1000, **options)
    return [None if array is None else array.tolist() for array in batch]


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_drawn_tables(first, tmp_path):
    for seed in range(first, first + 50):
        drawing_tables.check(seed, tmp_path)


def test_one_row_after_a_blank_line_and_with_no_end():
    assert read("\n1,2", label=0, numeric=1) == [[[2]], [[]], [1], None]


def test_criteos_raw_layout():
    rows = [["1", "", "-3", *[""] * 11, "68fd1e64", *[""] * 25], ["0", *["7"] * 13, *["00000e12"] * 26]]
    text = "".join("\t".join(row) + "\n" for row in rows)
    numeric, ids, labels, weights = read(text, label=0, numeric=range(1, 14), categorical=range(14, 40), buckets=999)
    assert (numeric, labels, weights) == ([[0, -3, *[0] * 11], [7] * 13], [1, 0], None)
    assert ids == [[bucket(cell, 999) for cell in row[14:]] for row in rows]


def test_a_number_reads_the_same_beside_a_quote():
    """Rows with no quote take a native pass, and others go to PyArrow."""

    def outcome(cell, neighbour):
        try:
            return repr(read(f"1,{cell},{neighbour}\n", label=0, numeric=1, categorical=2, dtype="float64", missing=7))
        except ValueError as error:
            return str(error)

    cells = ["".join(letters) for size in range(4) for letters in itertools.product("1.e-+", repeat=size)]
    cells += ["nan", "-NAN", "+inf", "Infinity", "1E+3", "1.e2", "1e999", "5e-324", "0x1", " 1", "1 ", "9" * 30, "-0"]
    for cell in cells:
        assert outcome(cell, "a") == outcome(cell, '"a"'), cell


def test_only_a_row_with_no_text_is_blank():
    numeric = read("x,unread\nNA,\n,\n , \n,a\n", numeric="x", missing=7)[0]
    assert numeric == [[7], [7]]


def test_a_category_has_one_id_in_every_type():
    large = [2**64 - 1, 2**64 - 2, None]
    columns = {
        "unsigned": pa.array(large, pa.uint64()),
        "widened": [12345678901.0, 0.5, np.nan],
        "coded": pa.array(["b", "a", None]).dictionary_encode(),
        "bytes": [b"b", b"a", None],
    }
    cells = [[str(large[0]), "12345678901", "b", "b"], [str(large[1]), "0.5", "a", "a"], [""] * 4]
    expected = [[bucket(cell, 2**62) for cell in row] for row in cells]
    assert read(columns, categorical=list(columns), buckets=2**62)[1] == expected
    text = "".join(f"{','.join(row)},unread\n" for row in cells)
    assert read(text, categorical=range(4), buckets=2**62, header=False)[1] == expected


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("y, x, c\n1, 0.5, é\n0, , b\n", {}),
        ("y, x, c\n1, 0.5, é\n0, ?, b\n", {}),
        ("y;x;c\n1;0,5;é\n0;NA;b\n", {"decimal": ","}),
        ("Clicks, by day\n\ny,x,c\n1,0.5,é\n0,,b", {"skip_rows": 1}),
        ("y,x,c\r1,0.5,é\r0,,b\r".encode("cp1252"), {"encoding": "cp1252"}),
        ("y x c\n1 5e-1 é\n0 nan b\n", {"delimiter": " "}),
        ({"C": ["é", "b"], "X": [" 0.5", ""], "Y": [True, False]}, {}),
    ],
)
def test_other_ways_of_saving(content, options):
    assert read(content, **ROLES, **options) == read("y,x,c\n1,0.5,é\n0,,b\n", **ROLES)


@pytest.mark.parametrize("block", [16, 1 << 20])
@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("\ny,z,c\n1,2,a\n", {}, "t, row 2: there is no column 'x'; the row has 3 cells: 'y', 'z', 'c'"),
        ("Title\ny,x,c\n1,2,a\n", {}, "skip_rows="),
        ("y,x,x,c\n1,2,3,a\n", {}, "the columns [1, 2] are all 'x'"),
        ('y,x,c\n1,2,"a\nb"\n\n \n1,2\n', {}, "t, row 5: it has 2 cells, and the first row has 3: '1,2'"),
        ("y,x,c\n \n1,2,a\n\nyes,2,a\n", {}, "t, row 5: the label 'yes' in column 'y' is not a number"),
        ("y,x,c\n \n1,2,a\n\n,2,a\n", {}, "t, row 5: the label is missing"),
        ("y,x,c\n1,2,a\nNA,NA,\n", {}, "t, row 3: the label is missing"),
        ("y,x,c\n1,2,a,1\n2,a\n", {}, "t, row 2: it has 4 cells"),
        ("y;x;c\n1;2,5;a\n", {}, 'pass decimal=","'),
        ("y,x,c\n1,1e39,a\n", {}, "t, row 2: column 'x' is infinite, or too large for float32"),
        ("y,x,c,w\n1,1,a,-1\n", {"weight": "w"}, "t, row 2: the weight -1.0 is out of range"),
        ('y,x,c\n1,1,a\n1,1,"b\n1,1,c\n', {}, "t, row 3: a quote opens a cell here"),
        (b"y,x,c\n1,1,\xe9\n", {}, "encoding="),
        ("y,x,c\n1,1,a\n", {"weight": 1}, "column 'x' is asked for twice"),
        ("y,x,c\n1,1,a\n", {"header": False}, "goes by its number"),
        ("a,b\nc,d\n", {"label": None, "numeric": [], "categorical": [0]}, "header=True"),
        ("0,1,2\n1,2,3\n", {"label": 0, "numeric": [1], "categorical": [2]}, "header=True"),
        ({"y": ["1", "no"], "x": [1, 2], "c": [1, 2]}, {}, "t, row 2: 'no' in column 'y' is not a number"),
        ({"y": [1, None], "x": [1, 2], "c": [1, 2]}, {}, "t, row 2: the label is missing"),
        ({"y": [1], "x": [1], "c": [[1, 2]]}, {}, "cannot be read as categories"),
        (b"PAR1\x15" + bytes(50), {}, "damaged or cut off"),
        ("", {"buckets": [1, 2]}, "buckets has 2 sizes"),
        ("", {"delimiter": "::"}, "one ASCII character"),
        ("", {"encoding": "klingon"}, "no text encoding"),
    ],
    ids=lambda _: "",
)
def test_refusals(content, options, cause, block, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block)
    with pytest.raises(ValueError, match=re.escape(cause)) as caught:
        read(content, **ROLES | options)
    assert isinstance(caught.value, sa.SparsaError)


def test_shards_are_shuffled_resumed_and_closed():
    Path("day-0.csv").write_text("y,x\n" + "".join(f"{row},{-row}\n" for row in range(100)))
    Path("day-1.csv").write_text("X;Y\n" + "".join(f"{-row};{row}\n" for row in range(100, 200)))
    Path("day-2.csv").write_text("y,x\n")

    def stream(**options):
        return sa.stream_table("day-*.csv", 32, label="y", numeric="x", shuffle_buffer=50, seed=3, **options)

    numeric, _, labels = map(np.concatenate, list(zip(*stream()))[:3])
    assert sorted(labels) == list(range(200)) != list(labels) and np.array_equal(numeric[:, 0], -labels)
    resumed = stream(skip=2)
    assert np.array_equal(next(resumed).labels, labels[64:96])
    resumed.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(THREAD_NAME)]


def test_without_pyarrow_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[tables\]"'):
        read("y,x,c\n", **ROLES)
