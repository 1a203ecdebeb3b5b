import bz2
import gzip
import lzma
import random
import re

import numpy as np
import pytest
from drawing_libsvm import check, draw_number, expected

import sparsa as sa
from sparsa.backends.llvm.machine import find_target, to_object
from sparsa.io import read_libsvm
from sparsa.io.libsvm import blocks, tokenizer

TEXT = "1 1:2.5 4:-1\n-1\n+1 2:3e-1\n"
BARE = {"bare_ids": True}
DENSE = [[2.5, 0, 0, -1], [0, 0, 0, 0], [0, 0.3, 0, 0]]


@pytest.fixture(params=[5, 1 << 19], ids=["tiny blocks", "one block"])
def load(request, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param)

    def load(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_libsvm(tmp_path / name, **options)

    return load


def test_rows_and_labels(load):
    X, y = load("a.svm", TEXT)
    assert (X.format, X.dtype, y.dtype) == (sa.Format("csr"), np.float32, np.float64)
    assert np.array_equal(X.to_numpy(), np.float32(DENSE))
    assert y.tolist() == [1, -1, 1]
    assert (X @ np.ones(4, np.float32)).tolist() == pytest.approx([1.5, 0, 0.3])


@pytest.mark.parametrize(
    "content",
    [
        TEXT.rstrip(),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", " \t\n\n  ").replace(" ", "\t "),
        "# title\n" + TEXT.replace("\n", " # 9:9\n") + "#",
        TEXT.replace("\n", "#9:9\n"),
        TEXT.encode("utf-8-sig"),
        TEXT.replace(":", ": "),
        TEXT.encode("utf-16"),
        b"# caf\xe9\n" + TEXT.encode(),
        "1 qid:7 4:-1 1:2 1:.5\n-1 qid:7\n1 qid:8 2:3D-1\n",
        "1 0:1:2.5 3:4:-1\n-1\n1 2:2:0.3\n",
        "1 1:2.5 -1 4:-1\n-1 -1 -1:0 -1\n1 2:0.3 -1:0.0 -1\n",
        gzip.compress(TEXT[:9].encode()) + gzip.compress(TEXT[9:].encode()),
        gzip.compress(gzip.compress(TEXT.encode())),
        bz2.compress(TEXT.encode()),
        lzma.compress(TEXT.encode()),
    ],
    ids=lambda _: "",
)
@pytest.mark.parametrize("preamble", [0, 100])
def test_spellings_of_one_file(load, content, preamble):
    if isinstance(content, str):
        content = "   \n" * preamble + content  # the first read is long, and this puts the rows past it
    X, y = load("a.svm", content, dtype="float64")
    assert (X.to_numpy().tolist(), y.tolist()) == (DENSE, [1, -1, 1])


@pytest.mark.parametrize("content", ["", "\n\n", "# nothing", gzip.compress(b"")], ids=lambda _: "")
def test_no_rows(load, content):
    X, y = load("a.svm", content)
    assert (X.shape, X.dtype, y.shape) == ((0, 0), np.float32, (0,))
    assert load("a.svm", content, n_features=5, multilabel=True)[1] == []


@pytest.mark.parametrize(
    ("content", "options", "columns", "width"),
    [
        ("1 1:1 3:1", {}, [0, 2], 3),
        ("1 1:1\n" + "1\n" * 200 + "1 0:1 3:1", {}, [1, 0, 3], 4),
        ("1 1:1 3:1", {"zero_based": True}, [1, 3], 4),
        ("1 1:1 3:1", {"n_features": 9}, [0, 2], 9),
        ("1 5000000000:2", {}, [4999999999], 5000000000),
        ("1 2147483648:2 2147483647:1", {}, [2**31 - 2, 2**31 - 1], 2**31),
        (f"1 {2**63 - 1}:2 {2**53 + 1}:1", {}, [2**53, 2**63 - 2], 2**63 - 1),
        ("1 7 2 5\n0 3", BARE, [1, 4, 6, 2], 7),
        ("2 9 4\n1 1:1\n3 2:1", {}, [1, 2], 9),
        ("2 9\n1 1:1\n3 9:1", {}, [0, 8], 9),
        ("# counts\n1 9 4\n1 1:1", {"zero_based": False, "n_features": 12}, [0], 12),
        ("3 9 2\n1 1\n0 2\n1 3", BARE | {"header": True}, [1, 2, 3], 9),
        ("0 9 2", BARE, [1, 8], 9),
        ("1 9 2\n0 3", BARE, [1, 8, 2], 9),
        ("1 9 2\n0 3", BARE | {"header": True}, [3], 9),
        ("1 9 2\n0 3:1\n1 4:1", BARE, [1, 8, 2, 3], 9),
        ("3 9 2\n0 3\n1 4", BARE, [1, 8, 2, 3], 9),
        ("2 9 2\n0 3\n1 14", BARE, [1, 8, 2, 13], 14),
        ("2 9 2\n0 3\n1 4", BARE | {"header": False}, [1, 8, 2, 3], 9),
        ("5 9 2\n0 3:1", BARE | {"header": False}, [1, 8, 2], 9),
    ],
    ids=lambda _: "",
)
def test_columns(load, content, options, columns, width):
    X, _ = load("a.svm", content, **options)
    assert (X.coords[1].tolist(), X.shape[1]) == (columns, width)


def test_bare_ids_are_ones_and_zeros_stay_stored(load):
    X, _ = load("a.svm", "1 3 1 3 2:0", bare_ids=True)
    assert (X.values.tolist(), X.dtype) == ([1, 0, 2], np.float32)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("1\t5\t0\t3\n0\t2\t1\t4\n", 1),
        ("1 50 3:1\n0 1 2:1\n", 1),
        ("1 1:0.5 123:0.75\n0 1:0.5 12", 2),
        ("1 5\n0 2\n", 2),
        ("0 9 2\n", 1),
        ("1 1:1 -1 # 5\n\n0 2: 1 3\n", 3),
    ],
)
def test_a_table_a_weight_or_a_cut_is_not_taken_for_bare_ids(refusal, tmp_path, text, line):
    assert re.search(f"line {line} .*bare_ids=True", refusal("a.svm", text, sa.io.AmbiguousFileError))
    with pytest.raises(ValueError, match="bare_ids=True"):
        list(sa.stream_libsvm(tmp_path / "a.svm", 1, n_features=200))
    batches = sa.stream_libsvm(tmp_path / "a.svm", 1, n_features=200, bare_ids=True)
    assert len(list(batches)) == len(list(filter(None, text.split("\n"))))


@pytest.mark.parametrize("text", ["3 9 2\n1 1\n0 2\n1 3", "2 9\n1 1:1\n0 2:1", "5 9 2\n0 3:1"])
def test_among_bare_ids_a_header_is_not_guessed(refusal, text):
    assert re.search("line 1 .*header=True.*header=False", refusal("a.svm", text, sa.io.AmbiguousFileError, **BARE))


def test_several_labels(load):
    X, y = load("a.svm", "4 4 9\n8,2 0:1\n 1:1 2:1\n0.5 3:1\n1, 2, 3 1:1", multilabel=True)
    assert (X.shape, y) == ((4, 4), [(8, 2), (), (0.5,), (1, 2, 3)])


@pytest.mark.parametrize("line", ["2\t5\t9 1:0.5", "2\t5\t1:0.5"])
def test_labels_with_tabs_between_them_are_not_taken_for_ids(load, line):
    with pytest.raises(ValueError, match=r"line 2 .* put commas between labels"):
        load("a.svm", f"1\t3:1\n{line}\n", multilabel=True)


def test_a_tab_may_follow_the_labels(load):
    X, y = load("a.svm", "1\t3 5\n1,2\t4\t6:2\n", multilabel=True, header=False, bare_ids=True)
    assert y == [(1,), (1, 2)] and X.coords[1].tolist() == [2, 4, 3, 5]


def test_queries_and_fields(load):
    text = f"1 qid:{2**63 - 1} 5:3:1 0:1:2 6:3:4\n0 qid:-2 7:2:8\n"
    X, _, queries, fields = load("a.ffm", text, query_id=True, fields=True)
    assert queries.tolist() == [2**63 - 1, -2]
    assert (X.coords[1].tolist(), X.values.tolist(), fields.tolist()) == ([0, 2, 2, 1], [2, 1, 4, 8], [0, 5, 6, 7])
    assert (X @ np.float32([1, 10, 100])).tolist() == [502, 80]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8", "uint64", "complex64"])
def test_dtypes(load, dtype):
    X, y = load("a.svm", "0.1 1:3 2:1.0e2", dtype=dtype)
    assert (X.dtype.name, X.values.tolist(), y.tolist()) == (dtype, [3, 100], [0.1])


@pytest.mark.parametrize(
    ("line", "options", "cause"),
    [
        ("1 3:x", {}, "the value 'x' is not a number"),
        ("1 3:", {}, "the value is missing"),
        ("1 3: 4:1", {}, "the value is missing"),
        ("1 3:\u22122", {}, "MINUS SIGN"),
        ("1 3:0,5", {}, "decimal point"),
        ("1 3:1.#INF", {}, "not a number"),
        ("#N/A 3:1", {}, "the label '#N/A' is not a number"),
        ("1 :2", {}, "the id in ':2' is missing"),
        ("1 -3:2", {}, "is negative"),
        ("1 -1:2", {}, "is negative"),
        ("1 0.5 0.25", {}, "not a whole number"),
        (f"1 {2**64 + 3}:2", {}, "too large"),
        (f"1 {2**63 - 1}:2 0:1", {}, "64 bits"),
        ("1 1:2:3:4", {}, "field:id:value"),
        ("1 3:1 qid:4", {}, "straight after the label"),
        ("cat 3:1", {}, "the label 'cat'"),
        ("3:1", {}, "the label is missing"),
        ("1,2 3:1", {}, "multilabel=True"),
        ("1 3:1e39", {}, "cannot be read into float32"),
        ("1 3:2.5", {"dtype": "int32"}, "int32"),
        ("1 3:100 3:100", {"dtype": "int8"}, "200.0 of id 3"),
        (f"1 3:{2**53 + 1}", {"dtype": "int64"}, "int64"),
        ("1 3:1", {"query_id": True}, "no qid"),
        ("1 3:1", {"fields": True}, "field:id:value"),
        ("1 6:1", {"n_features": 5}, "the id 6 is past n_features=5"),
        ("1 5:1", {"n_features": 5, "zero_based": True}, "the id 5 is past n_features=5"),
        ("1 0:1 5:1", {"n_features": 5}, "ambiguous"),
        ("1 0:1", {"zero_based": False}, "zero_based=False"),
    ],
)
def test_a_bad_line_is_named(refusal, line, options, cause):
    message = refusal("a.svm", "# first\r\n\n" + "1 qid:1 0:2:1\n" * 40 + line + "\n", **options)
    assert f"a.svm, line 43 ({line!r})" in message
    assert cause in message


def test_an_id_out_of_range_is_also_an_index_error(refusal):
    assert "the header's 5 features" in refusal("a.svm", "2 5 2\n1 1:1\n1 6:1", IndexError)
    assert "n_features=0" in refusal("a.svm", "1 0:1", IndexError, n_features=0)


def test_a_header_is_held_to_its_count(refusal):
    assert "promises 3 rows, and the file holds 2" in refusal("a.svm", "3 5 2\n1 1:1\n0 2:1\n")
    assert "expected a header" in refusal("a.svm", TEXT, header=True)


@pytest.mark.parametrize(
    ("compress", "kind"), [(gzip.compress, "gzip"), (bz2.compress, "bzip2"), (lzma.compress, "xz")]
)
def test_damaged_compression(refusal, compress, kind):
    packed = compress(TEXT.encode() * 50)
    for length in 12, len(packed) // 2, len(packed) - 1:
        assert f"the {kind} stream is cut off" in refusal("a.svm", packed[:length])
    assert "a.svm" in refusal("a.svm", packed[:30] + bytes(8) + packed[38:])


@pytest.mark.parametrize(
    "options", [{"n_features": -1}, {"n_features": 2.5}, {"zero_based": "yes"}, {"header": 2}, {"dtype": "text"}]
)
def test_bad_arguments(load, options):
    with pytest.raises(sa.SparsaError, match=next(iter(options))):
        load("a.svm", TEXT, **options)


def test_files_that_cannot_be_read(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.svm"):
        read_libsvm(tmp_path / "absent.svm")
    with pytest.raises(IsADirectoryError):
        read_libsvm(tmp_path)
    (tmp_path / "zeros").write_bytes(bytes(1 << 22))
    with pytest.raises(sa.SparsaError, match="not a text file"):
        read_libsvm(tmp_path / "zeros")


def test_the_densest_text_fits_the_tokenizer(tmp_path):
    for unit, rows, labels, entries in ("1\n", 9000, 1, 0), ("1 ", 1, 1, 1), ("1,", 1, 9000, 0):
        (tmp_path / "a.svm").write_text((unit * 9000)[:-1])
        X, y = read_libsvm(tmp_path / "a.svm", multilabel=True, bare_ids=True)
        assert (len(y), len(y[0]), X.nnz) == (rows, labels, entries)


def test_floats_round_as_pythons_do(tmp_path):
    rng = random.Random(0)
    words = [draw_number(rng) for _ in range(30_000)]
    words += [
        "2.2250738585072011e-308",
        "1.7976931348623158e308",
        "9007199254740993",
        "1e23",
        "0." + "0" * 400 + "1e401",
    ]
    (tmp_path / "a.svm").write_text("".join(f"{word} 1:{word}\n" for word in words))
    X, y = read_libsvm(tmp_path / "a.svm", dtype="float64")
    wanted = np.array([float(word.replace("D", "e")) for word in words])
    assert X.values.tobytes() == y.tobytes() == wanted.tobytes()


def test_usual_lines_are_read_natively(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer, "parse_line", None)
    rng = np.random.default_rng(0)
    numbers = (rng.normal(size=2000) * 10.0 ** rng.integers(-99, 9, 2000)).tolist()
    lines = (f"+1,2 qid:3 1:{x!r}\t2:{x:.18e} 7:3:{x:.30g} 4 5:nan 6:{x:f} -1 -1:0 # note\n" for x in numbers)
    (tmp_path / "a.svm").write_text("".join(lines))
    X, _ = read_libsvm(tmp_path / "a.svm", multilabel=True, dtype="float64", bare_ids=True)
    assert X.values.reshape(-1, 6)[:, :3].tolist() == [[x] * 3 for x in numbers]


def test_drawn_texts_agree_with_the_oracle(tmp_path):
    outcomes = [check(seed, tmp_path / "drawn.svm") for seed in range(1200)]
    assert 0.3 < np.mean(outcomes) < 0.8


@pytest.mark.parametrize("cpu", ["haswell", "neoverse-n1"])
def test_the_tokenizer_compiles_for_other_processors(cpu):
    kinds = (np.dtype("u1"), "int", *map(np.dtype, ["u8", "i8", "i8", "f8", "i8", "i8", "f8"]))
    code = to_object(tokenizer._tokenize.module(kinds), find_target(cpu))
    assert not re.search(rb"__\w+ti3", code)  # 128-bit arithmetic must need no library


@pytest.mark.parametrize(
    ("name", "shape", "base"),
    [
        ("libsvm/a9a.gz", (32561, 123), 1),
        ("libsvm/criteo_small_train.ffm", (200, 9991), 0),
        ("libsvm/delicious_test.txt.gz", (3185, 500), 0),
        ("libsvm/mq2008_test.txt.gz", (2874, 46), 1),
        ("libsvm/reuters_small_test.dat.gz", (600, 9930), 1),
        ("conformance/svmlight_classification.txt", (4, 21), 1),
        ("conformance/svmlight_multilabel.txt", (3, 20), 1),
    ],
)
def test_real_files(data, name, shape, base):
    text = (data / name).read_bytes()
    rows = expected(gzip.decompress(text) if name.endswith(".gz") else text)[-shape[0] :]
    X, y = read_libsvm(data / name, multilabel=True, dtype="float64")
    assert (X.shape, y) == (shape, [labels for labels, _ in rows])
    entries = [(row, id - base, sum(found[id])) for row, (_, found) in enumerate(rows) for id in sorted(found)]
    assert list(zip(*X.coords.tolist(), X.values.tolist())) == entries
