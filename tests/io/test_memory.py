"""Files that expand past memory, or past their own headers."""

import bz2
import gzip
import io
import lzma
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import scipy.io
from systems import limits_address_space

import sparsa as sa
from sparsa.backends.cpu.runtime import settings

BANNER = b"%%MatrixMarket matrix coordinate real general\n"


def expanding(head, unit, mebibytes=200, compress=gzip.compress):
    return compress(head) + compress(unit * (2**20 // len(unit))) * mebibytes


def archive(**shapes):
    """Arrays with headers and no contents, so that reading one would fail in another way."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as output:
        for key, shape in shapes.items():
            with output.open(f"{key}.npy", "w") as member:
                if isinstance(shape, tuple):
                    np.lib.format.write_array_header_1_0(
                        member, {"descr": "<i8", "fortran_order": False, "shape": shape}
                    )
                else:
                    np.save(member, shape)
    return stream.getvalue()


@pytest.fixture
def peak():
    """Gives the most bytes that were allocated at once."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "head", "unit", "compress"),
    [
        ("a.mtx", BANNER + b"1 1 1\n", b"1 1 1\n", gzip.compress),
        ("a.mtx", BANNER + b"1 1 1\n", b"1 1 1\n", lzma.compress),
        ("a.mtx", BANNER + b"1 1 1\n", b"1 ", bz2.compress),
        ("a.smtx", b"1, 1, 1\n0 1\n", b"0 ", gzip.compress),
        ("a.tns", b"sptensor\n1\n1\n1\n", b"1 1\n", gzip.compress),
        ("a.tns", b"tensor\n1\n1\n", b"1.5\n", gzip.compress),
        ("a.tns", b"2 1\n1 1\n", b"1 1 1\n", gzip.compress),
        ("out.a", b"% asym positive\n% 1 1 1\n", b"1 1\n", gzip.compress),
    ],
    ids=lambda _: "",
)
def test_text_that_outgrows_its_header(refusal, peak, name, head, unit, compress):
    content = expanding(head, unit, compress=compress)
    tracemalloc.reset_peak()
    assert "the header promises" in refusal(name, content)
    assert peak() < 50e6


def test_examples_that_outgrow_their_header(tmp_path):
    """The stream is cut off at its end, which is never reached."""
    (tmp_path / "a.svm").write_bytes(expanding(b"2 5\n", b"1 1:1\n")[:-9])
    with pytest.raises(ValueError, match=r"a\.svm, line 1 .*promises 2 rows, and the file holds more"):
        sa.read_libsvm(tmp_path / "a.svm")
    np.save(tmp_path / "a.npy", np.zeros(1, [("label", "<f4"), ("ids", "<i4", 1)]))
    (tmp_path / "a.npy").write_bytes(expanding((tmp_path / "a.npy").read_bytes(), b"\0")[:-9])
    with pytest.raises(ValueError, match=r"a\.npy: the header promises 1 record, and more follow"):
        next(sa.stream_records(tmp_path / "a.npy", 1, n_features=1))


def test_arrays_that_outgrow_their_matrix(refusal):
    csr = {"format": b"csr", "shape": np.array([1, 1]), "data": (1,), "indices": (1,), "indptr": (2,)}
    for key, part in {"shape": "rank", "indptr": "2 numbers", "indices": "1 values", "data": "1 indices"}.items():
        assert part in refusal("a.npz", archive(**csr | {key: (10**7,)}))
    assert "weights" in refusal("a.npz", archive(edges=(1, 2), weights=(10**7,)))


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        *(("a.txt", b"1 1\n"), ("a.txt", b"1 "), ("a.txt", b"# a\n"), ("a.tns", b"1 1\n"), ("a.adjlist", b"1 1\n")),
        *(("a.svm", b"1 1:1\n"), ("a.svm", b"1:1 "), ("a.svm", b"# a\n"), ("a.npz", b"\0"), ("a.mat", b"\0")),
    ],
)
def test_a_stream_that_unpacks_past_memory(refusal, monkeypatch, name, unit):
    monkeypatch.setattr(settings, "memory_limit", lambda: 10**7)
    assert "would take" in refusal(name, expanding(b"", unit)[:-9], MemoryError)


def test_arrays_that_unpack_past_memory(refusal, monkeypatch):
    monkeypatch.setattr(settings, "memory_limit", lambda: 10**6)
    assert "would take" in refusal("a.npz", archive(edges=(25_000, 2), weights=(25_000,)), MemoryError)
    scipy.io.savemat(stream := io.BytesIO(), {"A": np.zeros((500, 500))}, do_compression=True)
    assert "would take" in refusal("a.mat", stream.getvalue(), MemoryError)


@limits_address_space
def test_a_limit_on_the_address_space(tmp_path):
    files = {
        "a.txt": expanding(b"", b"1 1\n", 2000),
        "a.mtx": expanding(BANNER + b"1 1 100000000\n", b"1 1 1\n"),
        "a.npz": archive(edges=(10**8, 2)),
        "a.mat": expanding(b"", b"\0", 2000),
        "tall.txt": b"60000000 1\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    code = """if True:
        import resource, sys, scipy.io, sparsa as sa
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**27,) * 2)
        for name in sys.argv[1:]:
            try:
                sa.read(name)
            except sa.SparsaError as error:
                print(isinstance(error, MemoryError) and str(error).startswith(name))
    """
    result = subprocess.run([sys.executable, "-c", code, *(tmp_path / name for name in files)], capture_output=True)
    assert result.stdout.split() == [b"True"] * len(files), result.stderr
