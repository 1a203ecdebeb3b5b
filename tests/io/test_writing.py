import errno
import os
import re
import stat

import ml_dtypes  # noqa: F401 (it makes "bfloat16" a dtype's name)
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal
from systems import only_posix, only_unprivileged

from sparsa.array.constructors import asarray, from_coo
from sparsa.errors import SparsaError
from sparsa.io import formatting, read, streams, write
from sparsa.io.contents import has_values

ARRAY = np.array([[0, 1.5, 0, 0], [-2, 0, 0.1, 0], [0, 0, 0, 0]])
WITH_VALUES = ["a.mtx", "a.tns", "a.npz", "a.txt", "a.csv", "a.tsv"]


@pytest.mark.parametrize("compression", ["", ".gz", ".bz2", ".XZ"])
@pytest.mark.parametrize("name", WITH_VALUES)
def test_round_trip_keeps_trailing_empty_slices(tmp_path, name, compression):
    path = tmp_path / (name + compression)
    for x in ARRAY, scipy.sparse.csc_array(ARRAY), scipy.sparse.coo_matrix(ARRAY), asarray(ARRAY, format="dcsr"):
        write(path, x)
        assert_array_equal(read(path).to_numpy(), ARRAY, strict=True)
    assert path.read_bytes().startswith({".gz": b"\x1f\x8b", ".bz2": b"BZh", ".XZ": b"\xfd7z"}.get(compression, b""))
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("name", ["a.mtx", "a.tns", "a.csv", "a.npz"])
def test_values_round_trip_bit_for_bit(tmp_path, monkeypatch, name, dtype, is_large):
    if is_large:
        monkeypatch.setattr(formatting, "_ROWS_WORTH_SCIPY", 0)
        monkeypatch.setattr(formatting, "_BLOCK_ROWS", 77)
    values = np.frombuffer(np.random.default_rng(0).bytes(4000), dtype).copy()
    if values.dtype.kind == "f":
        values[np.isnan(values)] = np.nan
        values[:5] = -0.0, np.inf, -np.inf, np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max
    write(tmp_path / name, from_coo([np.arange(len(values))] * 2, values, shape=(len(values),) * 2))
    assert read(tmp_path / name, dtype=dtype).values.tobytes() == values.tobytes()
    assert_array_equal(read(tmp_path / name).values, values)


@pytest.mark.parametrize("name", [*WITH_VALUES, "a.smtx"])
@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (2, 3)])
def test_tensors_with_no_entries(tmp_path, name, shape):
    for x in np.zeros(shape), scipy.sparse.csr_array(shape):
        write(tmp_path / name, x)
        assert_array_equal(read(tmp_path / name).to_numpy(), np.zeros(shape))


@pytest.mark.parametrize("name", [*WITH_VALUES, "a.smtx"])
def test_patterns(tmp_path, name):
    write(tmp_path / name, asarray(ARRAY, format="csc").pattern)
    tensor = read(tmp_path / name)
    assert_array_equal(tensor.to_numpy(), ARRAY != 0)
    assert has_values(tensor) == (name in ("a.tns", "a.npz"))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("a.mtx", (5,)), ("a.tns", (5,)), ("a.npz", (5,)), ("a.tns", (2, 3, 4, 2)), ("a.npz", (2, 3, 4))],
)
def test_other_ranks(tmp_path, name, shape):
    array = np.zeros(shape)
    array.flat[[1, 3]] = 2, 4
    for x in array, asarray(array, format="csf"):
        write(tmp_path / name, x)
        assert_array_equal(read(tmp_path / name).to_numpy(), array, strict=True)


@pytest.mark.parametrize("name", WITH_VALUES)
def test_hypersparse(tmp_path, name):
    write(tmp_path / name, from_coo([[2**60 + 1], [2**31 - 1]], [2.5], shape=(2**61, 2**31), format="dcsr"))
    tensor = read(tmp_path / name)
    assert (tensor.shape, tensor.coords.tolist()) == ((2**61, 2**31), [[2**60 + 1], [2**31 - 1]])


@pytest.mark.parametrize("name", WITH_VALUES)
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "float16", "bfloat16"])
def test_narrow_dtypes(tmp_path, name, dtype):
    array = (abs(ARRAY) * 33).astype(dtype)
    for x in array, asarray(array, format="csr"):
        write(tmp_path / name, x)
        assert read(tmp_path / name, dtype=dtype).to_numpy().tobytes() == array.tobytes()


@pytest.mark.parametrize("name", ["a.mtx", "a.npz"])
def test_complex_values(tmp_path, name):
    array = np.array([[0, complex(np.inf, 0.1)], [complex(-0.0, -np.inf), 0]], np.complex64)
    for x in array, asarray(array, format="csr"):
        write(tmp_path / name, x)
        assert read(tmp_path / name, dtype="complex64").to_numpy().tobytes() == array.tobytes()


def test_scipy_reads_a_vector(tmp_path):
    write(tmp_path / "a.mtx", np.arange(3.0))
    assert scipy.io.mmread(tmp_path / "a.mtx", spmatrix=False).tolist() == [[0], [1], [2]]
    write(tmp_path / "a.mtx", asarray(np.arange(3.0), format="csf"))
    assert scipy.io.mmread(tmp_path / "a.mtx", spmatrix=False).toarray().tolist() == [[0], [1], [2]]
    write(tmp_path / "a.mtx", np.ones((3, 1)))
    assert read(tmp_path / "a.mtx").shape == (3, 1)


def test_other_tools_read_what_we_write(tmp_path):
    for array in ARRAY, ARRAY * (1 + 2j), (ARRAY * 10).astype(np.int32):
        write(tmp_path / "a.mtx", array)
        assert_array_equal(scipy.io.mmread(tmp_path / "a.mtx", spmatrix=False), array)
        for format in "csr", "csc", "coo", "bsr", "dia":
            matrix = scipy.sparse.csr_array(array).asformat(format)
            write(tmp_path / "a.mtx", matrix)
            write(tmp_path / "a.npz", matrix)
            assert_array_equal(scipy.io.mmread(tmp_path / "a.mtx", spmatrix=False).toarray(), array)
            loaded = scipy.sparse.load_npz(tmp_path / "a.npz")
            assert loaded.format == asarray(matrix).to_scipy().format
            assert_array_equal(loaded.toarray(), array, strict=True)
    write(tmp_path / "a.tns", ARRAY)
    assert np.loadtxt(tmp_path / "a.tns").tolist() == [[1, 2, 1.5], [2, 1, -2], [2, 3, 0.1]]
    write(tmp_path / "a.csv", np.eye(2))
    assert (tmp_path / "a.csv").read_text() == "source,target,weight\n0,0,1.0\n1,1,1.0\n"


@pytest.mark.parametrize(
    ("name", "x", "part"),
    [
        ("a.mtx", np.ones((2, 2, 2)), "rank 3"),
        ("a.csv", np.ones(2), "rank 1"),
        ("a.tns", np.float64(1), "rank 0"),
        ("a.tns", ARRAY * 1j, "complex"),
        ("a.txt", ARRAY * 1j, "complex"),
        ("a.smtx", ARRAY, "no values"),
        ("a.xyz", ARRAY, "extension"),
        ("a.svm", ARRAY, "extension"),
        ("a.mtx", "text", None),
    ],
)
def test_what_a_kind_cannot_hold_is_refused(tmp_path, name, x, part):
    (tmp_path / name).write_text("old")
    with pytest.raises(SparsaError, match=part):
        write(tmp_path / name, x)
    assert (tmp_path / name).read_text() == "old"


@pytest.mark.parametrize("name", ["a.mtx", "a.npz", "a.tns.gz"])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch, name, failure):
    def fail(descriptor):
        raise failure

    (tmp_path / name).write_text("old")
    with monkeypatch.context() as patch, pytest.raises(type(failure)) as caught:
        patch.setattr(os, "fsync", fail)
        write(tmp_path / name, ARRAY)
    assert isinstance(caught.value, SparsaError) == isinstance(failure, OSError)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "old")]


@only_posix
def test_links_are_followed_and_permissions_kept(tmp_path):
    target, link, fresh = tmp_path / "target", tmp_path / "link.mtx", tmp_path / "fresh.mtx"
    target.write_text("old")
    write(fresh, ARRAY)
    assert fresh.stat().st_mode == target.stat().st_mode
    target.chmod(0o640)
    link.symlink_to(target)
    write(link, ARRAY)
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert_array_equal(read(target).to_numpy(), ARRAY)


def test_places_that_cannot_be_written(tmp_path):
    (tmp_path / "folder.mtx").mkdir()
    for name, kind in ("none/a.mtx", FileNotFoundError), ("folder.mtx", IsADirectoryError):
        with pytest.raises(kind, match=re.escape(f"{tmp_path / name}: cannot write")) as caught:
            write(tmp_path / name, ARRAY)
        assert isinstance(caught.value, SparsaError)


@only_unprivileged
def test_protected_files(tmp_path):
    path = tmp_path / "a.mtx"
    path.touch(0o000)
    for action in lambda: read(path), lambda: write(path, ARRAY):
        with pytest.raises(PermissionError) as caught:
            action()
        assert isinstance(caught.value, SparsaError)


@pytest.mark.parametrize("can_link", [True, False])
def test_a_file_has_no_name_until_it_is_whole(tmp_path, monkeypatch, can_link):
    def refuse(*arguments, **keywords):
        raise PermissionError

    if not can_link:
        monkeypatch.setattr(os, "link", refuse)
    elif (descriptor := streams.open_nameless(str(tmp_path / "trial"), 0o600)) is None:
        pytest.skip("this system has no nameless files")
    else:
        os.close(descriptor)
    with streams.open_atomic(str(tmp_path / "a")) as file:
        file.write(b"new")
        assert len(os.listdir(tmp_path)) == (not can_link)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "new")]
