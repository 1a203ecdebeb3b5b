"""What every kind of file has in common."""

import bz2
import codecs
import gzip
import io
import lzma
import pickle
import random
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from sparsa.array.constructors import asarray
from sparsa.backends.cpu.runtime import settings
from sparsa.errors import SparsaError
from sparsa.io import matrix_market, read
from sparsa.io import text as text_module

FILES = {
    "a.mtx": "%%MatrixMarket matrix coordinate real general\n2 2 2\n1 2 1.0e0\n2 2 1\n",
    "a.tns": "1 2 1.0e0\n2 2 1\n",
    "a.smtx": "2, 2, 2\n0 1 2\n1 1\n",
    "a.txt": "0 1\n1 1\n",
    "a.csv": "source,target,weight\n0,1,1.0e0\n1,1,1\n",
}
WAYS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "upper case": str.upper,
    "lower case": str.lower,
    "indents": lambda text: "  " + text.replace("\n", " \n \t"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n  \n"),
    "comments": lambda text: ("% first\n" + text.replace("\n", ' % note\n # caf\xe9, 3"\n')).encode("latin-1"),
    "fortran": lambda text: text.replace("e0", "D+00"),
    "no final newline": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip in two members": lambda text: gzip.compress(text[:5].encode()) + gzip.compress(text[5:].encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("way", WAYS)
def test_files_as_people_save_them(load, way):
    for name, text in FILES.items():
        assert load(name, WAYS[way](text)).to_numpy().tolist() == [[0, 1], [0, 1]], name


@pytest.mark.parametrize("name", ["A.MTX", "a.Mtx.GZ", "a.txt", "a", "a.unknown"])
def test_a_banner_tells_the_kind_under_any_name(load, name):
    assert load(name, FILES["a.mtx"]).shape == (2, 2)


def test_unknown_extensions(load, refusal):
    assert load("papers.cites", "3\t1\n").coords.tolist() == [[3], [1]]
    assert "kind=" in refusal("a.tensor", "1 2 x\n")
    assert 'kind="edges"' in refusal("a.xyz", "1 2 3\n")
    assert "unpack" in refusal("a.mtx.zst", b"\x28\xb5\x2f\xfd")


@pytest.mark.parametrize(
    ("name", "kinds"), [("a.tns", ["tns", ".TNS", "frostt"]), ("a.smtx", ["smtx"]), ("a.txt", ["edges", "edge list"])]
)
def test_kind_overrules_the_extension(load, name, kinds):
    for kind in kinds:
        for other in "a.npz", "a.mtx", "a.svm", "a.xyz":
            assert load(other, FILES[name], kind=kind).to_numpy().tolist() == [[0, 1], [0, 1]]


def test_the_features_of_a_libsvm_file(load):
    assert load("a.libsvm", "1 1:0.1 3:2\n0,2 2:1\n").to_numpy().tolist() == [[0.1, 0, 2], [0, 1, 0]]
    assert load("a.txt", "1 2 1\n", kind="libsvm", bare_ids=True, index_base=0).to_numpy().tolist() == [[0, 1, 1]]


def test_an_option_of_another_kind(refusal):
    for option, value in {"columns": (0, 1), "header": False, "index_base": 0, "key": "A", "bare_ids": True}.items():
        assert f"{option}= does not apply" in refusal("a.mtx", FILES["a.mtx"], **{option: value})


@pytest.mark.parametrize("way", ["crlf", "cr", "comments", "utf-8 mark", "utf-16", "no final newline"])
def test_where_a_piece_ends_does_not_matter(load, monkeypatch, way):
    monkeypatch.setattr(text_module, "_PIECE_BYTES", 3)
    for name, text in FILES.items():
        assert load(name, WAYS[way](text)).to_numpy().tolist() == [[0, 1], [0, 1]], name
    assert load("a.mtx", FILES["a.mtx"] + "% a b c d e f g h i j k\n" * 50).nnz == 2


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_broken_compression(refusal, compress):
    packed = compress(FILES["a.mtx"].encode())
    for length in 12, len(packed) // 2, len(packed) - 1:
        assert "cut off" in refusal("a.mtx.gz", packed[:length])
    assert "damaged" in refusal("a.mtx.gz", packed[:-8] + b"\xff" * 8)


def test_errors_of_the_file_system(tmp_path):
    (tmp_path / "file").touch()
    kinds = {"none.mtx": FileNotFoundError, ".": IsADirectoryError, "file/a.mtx": NotADirectoryError}
    for name, kind in kinds.items():
        with pytest.raises(kind, match="cannot read") as caught:
            read(tmp_path / name)
        assert isinstance(caught.value, SparsaError)
        assert caught.value.filename == str(tmp_path / name)
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        *({"dtype": "text"}, {"dtype": object}, {"format": "crs"}, {"index_base": 2}, {"index_base": (0, 0, 0)}),
        *({"kind": "xls"}, {"kind": 3}, {"header": 0}, {"header": "yes"}),
        *({"columns": columns} for columns in ("ab", [0], (0, 1, 2, 3), (0, -1), (0, 1.0))),
    ],
)
def test_bad_arguments(load, options):
    with pytest.raises(SparsaError):
        load("a.txt", FILES["a.txt"], **options)


@pytest.mark.parametrize("path", [None, 3, "", "a\0.mtx"])
def test_bad_paths(path):
    with pytest.raises(SparsaError, match="path"):
        read(path)


@pytest.mark.parametrize("format", ["csc", "coo", "dcsr", "dense"])
@pytest.mark.parametrize("name", FILES)
def test_format_and_dtype(load, name, format):
    expected = np.array([[0, 1], [0, 1]], np.float32)
    tensor = load(name, FILES[name], format=format, dtype="float32")
    assert tensor.format == asarray(expected, format=format).format
    assert_array_equal(tensor.to_numpy(), expected, strict=True)


@pytest.mark.parametrize(
    ("field", "value", "dtype"),
    [
        ("real", "2.5", "int32"),
        ("real", "2.5", "bool"),
        ("real", "nan", "int64"),
        ("real", "9223372036854775808", "int64"),
        ("real", "1e300", "float32"),
        ("integer", "3000000000", "int32"),
        ("complex", "1 1", "float64"),
    ],
)
def test_a_dtype_never_loses_a_value(refusal, field, value, dtype):
    text = f"%%MatrixMarket matrix coordinate {field} general\n2 3 1\n2 3 {value}\n"
    assert f"at (1, 2) cannot be held in {dtype}" in refusal("a.mtx", text, dtype=dtype)


def test_importing_does_not_load_scipy():
    code = "import sys, sparsa.io; sys.exit('scipy.io' in sys.modules or 'scipy.sparse' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def fuzz_samples():
    samples = [(name, text.encode()) for name, text in FILES.items()]
    for words, body in [
        ("matrix array complex hermitian", "2 2\n1 0\n2 3\n4 0\n"),
        ("matrix coordinate integer skew-symmetric", "3 3 2\n2 1 4\n3 1 -5\n"),
        ("vector coordinate real general", "4 2\n1 0.5\n4 2\n"),
    ]:
        samples.append(("a.mtx", f"%%MatrixMarket {words}\n{body}".encode()))
    samples.append(("a.csv", b'# shape: 4 4\n"source";"target";"label";"weight"\n0;1;"a;b";0,5\n3;1;c;2\n'))
    samples.append(("a.txt", b"0 1 {'weight': 2.5, 'a': 'b'}\n1 2 {}\n"))
    samples.append(("a.txt", b'# u v\n"from" "to"\n"1" 0 1\n"2" 1 2\n'))
    samples.append(("a.txt", b"4 2\n0 1 5\n2 3 6\n"))
    samples.append(("out.a", b"% sym positive\n% 2 3 3\n1 2 1 99\n2 3 1 98\n"))
    samples.append(("a.adjlist", b"0 1 2\n1\n2 0\n"))
    samples.append(("a.tns", b"sptensor\n2\n2 2\n1\n1 2 2.5\n"))
    samples.append(("a.tns", b"tensor\n2\n1 2\n1\n2.5\n"))
    samples.append(("a.tns.gz", gzip.compress(FILES["a.tns"].encode(), mtime=0)))
    stream = io.BytesIO()
    scipy.sparse.save_npz(stream, scipy.sparse.csr_array(np.eye(2)), compressed=False)
    return [*samples, ("a.npz", stream.getvalue())]


PIECES = [
    *(bytes([byte]) for byte in b'\0\t\n\r\x0b\x1c "#%+,-.019:;de|\x85\xa0\xff'),
    *(b"%d" % number for number in (2**31, 2**53 + 1, 2**63 - 1, 2**63, -(2**63), 10**30)),
    *(b"nan", b"inf", b"1e999", b"1e9999999999999999999", "\u0663".encode(), b"9" * 5000),
]


def mutated(generator, content):
    content = bytearray(content)
    for _ in range(generator.randint(1, 3)):
        start = generator.randrange(len(content) + 1)
        end = start + generator.choice([0, 0, 1, 1, 2, 5, 10**6])
        content[start:end] = generator.choice(
            [b"", generator.choice(PIECES), generator.choice(PIECES), content[:start]]
        )
    return bytes(content)


@pytest.mark.parametrize(("name", "content"), fuzz_samples(), ids=lambda value: value if isinstance(value, str) else "")
def test_mutated_files_raise_only_our_errors(load, monkeypatch, name, content):
    monkeypatch.setattr(matrix_market, "_BYTES_WORTH_SCIPY", 0)
    monkeypatch.setattr(settings, "memory_limit", lambda: 1 << 26)
    generator, refused = random.Random(name + str(len(content))), 0
    with warnings.catch_warnings(action="error"):
        for _ in range(300):
            try:
                tensor = load(name, mutated(generator, content))
            except SparsaError:
                refused += 1
            else:
                assert all(0 <= index < size for row, size in zip(tensor.coords, tensor.shape) for index in row)
    assert 0 < refused < 300


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fraction_is_never_cut_to_an_integer(load, refusal, tmp_path):
    """NumPy's tokenizer does so before release 2.3, with a warning that users do not see."""
    assert load("a.csv", "0,1,0.5\n1,0,2.75\n").values.tolist() == [0.5, 2.75]
    assert "not a whole number" in refusal("a.txt", "0 1.5\n")
    assert "not a whole number" in refusal("a.smtx", "1, 2, 1\n0 1\n1.5\n")
    assert "does not fit" in refusal("a.tns", f"1 {2**64}\n", dtype="int64")
    (path := tmp_path / "b.tns").write_text("1 1 1\n" * 50_000 + "2 2 0.5\n")
    with ThreadPoolExecutor(4) as pool:
        assert all(tensor.values.tolist() == [50_000, 0.5] for tensor in pool.map(read, [path] * 16))
