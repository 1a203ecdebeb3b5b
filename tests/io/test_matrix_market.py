import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

from sparsa.io import matrix_market, read, table
from sparsa.io.contents import has_values

REAL = "%%MatrixMarket matrix coordinate real general\n"


def banner(words):
    return f"%%MatrixMarket {words}\n"


def dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix


@pytest.fixture(params=["small", "large"])
def either_path(request, monkeypatch):
    """Runs a test as it is, and again with the file taken for a large one."""
    if request.param == "large":
        monkeypatch.setattr(matrix_market, "_BYTES_WORTH_SCIPY", 0)
        monkeypatch.setattr(table, "_BLOCK_BYTES", 4)


def test_conformance_files(data, either_path):
    paths = [path for path in (data / "conformance").rglob("*.mtx*") if not path.name.startswith("vector")]
    assert len(paths) > 30
    for path in paths:
        expected = dense(scipy.io.mmread(path, spmatrix=False))
        assert_array_equal(read(path).to_numpy(), expected, err_msg=path.name)


def test_conformance_vectors(data):
    paths = list((data / "conformance").glob("vector*"))
    assert len(paths) == 5
    for path in paths:
        expected = [101, 202 + 1j if "complex" in path.name else 202, 0, 404]
        assert_array_equal(read(path).to_numpy(), expected, err_msg=path.name)


def test_real_matrices(data):
    for name in "graphs/pubmed.mtx.gz", "matrices/memplus.mtx.gz":
        expected, tensor = scipy.io.mmread(data / name, spmatrix=False).tocsr(), read(data / name)
        assert tensor.nnz == expected.nnz
        assert (tensor.to_scipy() != expected).nnz == 0


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("dtype", [np.int64, np.float64, np.complex128])
def test_every_field_and_symmetry(load, either_path, layout, symmetry, dtype):
    random = np.random.default_rng(0)
    array = random.integers(-3, 4, (5, 5)) * {np.int64: 1, np.float64: 0.1, np.complex128: 0.1 + 3j}[dtype]
    array = array + {"general": 0, "symmetric": array.T, "skew-symmetric": -array.T}.get(symmetry, array.T.conj())
    stream = io.BytesIO()
    scipy.io.mmwrite(stream, layout(array), symmetry=symmetry)
    assert_array_equal(load("a.mtx", stream.getvalue()).to_numpy(), array, strict=True)


def test_pattern_has_no_values_unless_a_dtype_is_given(load, either_path):
    text = banner("matrix coordinate pattern symmetric") + "2 2 2\n2 1\n2 2\n"
    assert not has_values(load("a.mtx", text))
    assert_array_equal(load("a.mtx", text).to_numpy(), [[0, 1], [1, 1]])
    assert_array_equal(load("a.mtx", text, dtype="int32").values, np.ones(3, np.int32), strict=True)


def test_repeats_are_summed_and_zeros_stay_stored(load, either_path):
    tensor = load("a.mtx", REAL + "2 2 4\n2 2 1.5\n1 1 0\n2 2 2\n1 2 3\n")
    assert tensor.coords.tolist() == [[0, 0, 1], [0, 1, 1]]
    assert tensor.values.tolist() == [0, 3, 3.5]
    pattern = load("a.mtx", banner("matrix coordinate pattern general") + "1 2 3\n1 1\n1 2\n1 1\n")
    assert pattern.to_numpy().tolist() == [[2, 1]]


@pytest.mark.parametrize(
    "text", ["real skew-symmetric\n2 2 2\n2 1 3\n2 2 7\n", "complex hermitian\n2 2 2\n2 1 3 1\n2 2 7 1e-17\n"]
)
def test_a_diagonal_is_read_as_written(load, either_path, text):
    text = f"%%MatrixMarket matrix coordinate {text}"
    assert_array_equal(load("a.mtx", text).to_numpy(), scipy.io.mmread(io.StringIO(text), spmatrix=False).toarray())


def test_either_triangle_will_do(load):
    tensor = load("a.mtx", banner("matrix coordinate real symmetric") + "3 3 2\n1 2 5\n3 1 7\n")
    assert tensor.to_numpy().tolist() == [[0, 5, 7], [5, 0, 0], [7, 0, 0]]


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (2, 2)])
def test_no_entries(load, either_path, shape):
    tensor = load("a.mtx", REAL + f"{shape[0]} {shape[1]} 0")
    assert (tensor.shape, tensor.nnz) == (shape, 0)


def test_large_integers_are_exact(load, either_path):
    text = banner("matrix coordinate integer general") + f"{2**62} {2**62} 2\n{2**62 - 1} 1 {2**63 - 1}\n1 2 {-(2**63)}"
    tensor = load("a.mtx", text)
    assert tensor.coords.tolist() == [[0, 2**62 - 2], [1, 0]]
    assert tensor.values.tolist() == [-(2**63), 2**63 - 1]


@pytest.mark.parametrize(
    "word", ["0.1", "4.9e-324", "1.7976931348623157E308", "9007199254740993", "1.00000000000000011102230246251566",
             "+.5", "5.", "-0", "1D-3", "2.5d+2", "-Inf", "NaN", "1e-999"]
)  # fmt: skip
def test_floats_are_correctly_rounded(load, either_path, word):
    expected = np.float64(word.lower().replace("d", "e"))
    assert load("a.mtx", REAL + f"1 1 1\n1 1 {word}\n").values.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("", ["banner"]),
        ("2 2 1\n1 1 1\n", ["line 1", "banner"]),
        (banner("matrix coordinate real"), ["line 1", "4 words"]),
        (banner("matrix coordinate rael general"), ["'rael'", "real, "]),
        (banner("matrix array pattern general") + "1 1\n", ["cannot be pattern"]),
        (REAL + "% only a comment\n", ["ends before its size line"]),
        (REAL + "2 2\n", ["line 2", "3 sizes"]),
        (REAL + "2 -2 0\n", ["line 2", "'-2'"]),
        (REAL + f"2 {2**63} 0\n", ["64 bits"]),
        (REAL + "2 2 2\n1 1 1\n", ["promises 2 entries", "ends after 1"]),
        (REAL + "2 2 1\n1 1 1\n\n2 2 2\n", ["line 5", "promises 1 entry", "holds 2"]),
        (REAL + "2 2 2\n1 1 1\n2 2", ["line 4", "'2 2'", "found 2", "truncated"]),
        (REAL + "2 2 2\n1 1 1\n% note\n\n2 2 1.5x\n", ["line 6", "'2 2 1.5x'", "not a number"]),
        (REAL + "2 2 1\n1 1 1 9\n", ["line 3", "found 4"]),
        (REAL + "2 2 1\n1 1 1,5\n", ["'1,5'", "decimal point"]),
        (REAL + "2 2 1\n1 1 1.#INF\n", ["'1.#INF'"]),
        (REAL + "2 2 1\n1 1 1\0\n", ["line 3"]),
        (REAL + "2 2 1\n1.5 1 1\n", ["row '1.5'", "whole"]),
        (REAL + "2 2 2\n1 1 1\n% note\n1 3 1\n", ["line 5", "column 3", "2 x 2"]),
        (REAL + "2 2 1\n0 1 1\n", ["line 3", "row 0", "less than 1"]),
        (banner("matrix coordinate integer general") + "1 1 1\n1 1 2.5\n", ["'2.5'", "whole"]),
        (banner("matrix coordinate integer general") + f"1 1 1\n1 1 {2**63}\n", ["line 3", "int64"]),
        (banner("matrix coordinate integer general") + f"1 1 2\n1 1 {2**62}\n1 1 {2**62}\n", ["sum", "int64"]),
        (banner("matrix coordinate pattern general") + "1 1 1\n1 1 7\n", ["found 3"]),
        (banner("matrix coordinate real symmetric") + "2 3 0\n", ["square"]),
        (banner("matrix coordinate real symmetric") + "2 2 2\n2 1 5\n1 2 5\n", ["line 4", "mirror"]),
        (banner("matrix coordinate integer skew-symmetric") + f"2 2 1\n2 1 {-(2**63)}\n", ["line 3", "negative"]),
        (banner("matrix array real general") + "2 2\n1\n2\n3\n", ["promises 4", "after 3"]),
    ],
)
def test_bad_files(refusal, either_path, text, parts):
    message = refusal("bad.mtx", text)
    assert all(part in message for part in parts), message


@pytest.mark.parametrize(
    "text", [REAL + f"9 9 {10**17}\n1 1 1\n", banner("matrix array real general") + "999999999 999999999\n"]
)
def test_a_header_that_promises_too_much(refusal, either_path, text):
    message = refusal("huge.mtx", text, MemoryError)
    assert "line 2" in message
    assert "would take" in message


def test_hypersparse_shapes(load, refusal):
    text = REAL + f"{10**14} {10**14} 1\n{10**14} 5 2.5\n"
    tensor = load("a.mtx", text)
    assert (tensor.shape, tensor.coords.tolist()) == ((10**14, 10**14), [[10**14 - 1], [4]])
    assert "would take" in refusal("a.mtx", text, MemoryError, format="csr")
