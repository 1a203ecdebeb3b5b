import gc
import gzip
import os
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from systems import only_posix

import sparsa as sa
from sparsa.io import read_ahead, read_libsvm, records, stream_libsvm, stream_records, streams
from sparsa.io.libsvm import blocks

RECORD = np.dtype([("label", "<f4"), ("ids", "<i4", 4)])


def line(row):
    """Its label is its number, from which its entries follow."""
    return f"{row}" + "".join(f" {row % 5 + 7 * place}:{row + place}" for place in range(row % 4)) + "\n"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 300)
    monkeypatch.setattr(records, "BLOCK_BYTES", 50)
    monkeypatch.setattr(read_ahead, "_GROUP_ITEMS", 3)


@pytest.fixture
def shards(tmp_path):
    """Rows 0 to 999, in three files of which one is empty and one compressed."""
    (tmp_path / "part-0").write_text("".join(map(line, range(333))))
    (tmp_path / "part-1").write_text("")
    (tmp_path / "part-2").write_bytes(gzip.compress("".join(map(line, range(333, 1000))).encode()))
    return ["part-0", "part-1", "part-2"]


@pytest.fixture
def left_behind(monkeypatch):
    """Gives the threads and files that streams still hold."""
    files = []
    monkeypatch.setattr(streams, "open", lambda *a: files.append(open(*a)) or files[-1], raising=False)  # noqa: SIM115

    def left_behind():
        assert files
        threads = [thread for thread in threading.enumerate() if thread.name.startswith(read_ahead.THREAD_NAME)]
        return threads + [file for file in files if not file.closed]

    return left_behind


def labels(batches):
    return [y.tolist() for _, y in batches]


@pytest.mark.parametrize("batch_size", [1, 64, 500, 5000])
@pytest.mark.parametrize("shuffle_buffer", [0, 10, 300, 10**12])
def test_every_row_comes_once_with_its_entries(shards, tmp_path, batch_size, shuffle_buffer):
    (tmp_path / "whole").write_text("".join(map(line, range(1000))))
    whole = read_libsvm("whole", n_features=20)[0].to_numpy()
    batches = list(stream_libsvm(shards, batch_size, n_features=20, shuffle_buffer=shuffle_buffer))
    order = np.concatenate([y for _, y in batches]).astype(int)
    assert [len(y) for _, y in batches] == [min(batch_size, 1000 - start) for start in range(0, 1000, batch_size)]
    assert sorted(order) == list(range(1000))
    assert (order.tolist() == list(range(1000))) == (not shuffle_buffer)
    assert np.array_equal(np.concatenate([X.to_numpy() for X, _ in batches]), whole[order])


def test_shuffling_follows_the_seed_alone(shards, monkeypatch):
    def order(**options):
        return labels(stream_libsvm("part-*", 32, n_features=20, shuffle_buffer=200, **options))

    first = order(seed=1)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 19)
    assert order(seed=1) == first != order(seed=2)
    for skip in 1, 7, 31, 32, 99:
        assert order(seed=1, skip=skip) == first[skip:]
    assert {order(seed=seed)[0][0] < 333 for seed in range(8)} == {True, False}


def test_a_large_buffer_mixes_a_sorted_file(shards):
    batches = labels(stream_libsvm(shards, 100, n_features=20, shuffle_buffer=1000))
    assert all(400 < np.mean(batch) < 600 for batch in batches)


def test_batches_of_any_size_share_a_kernel(shards):
    weights, stream = np.ones(20, np.float32), stream_libsvm(shards, 300, n_features=20)
    next(stream)[0] @ weights
    compiles = sa.stats()["compiles"]
    assert [len(X @ weights) for X, _ in stream] == [300, 300, 100]
    assert sa.stats()["compiles"] == compiles


def test_the_options_of_read_libsvm(tmp_path):
    (tmp_path / "a").write_text("3 4 5\n" + "".join(f"{n},4 qid:{n} {n}:3:1 9:{n}:2\n" for n in range(3)))
    options = {"multilabel": True, "query_id": True, "fields": True, "dtype": "float64", "shuffle_buffer": 9}
    seen = []
    for X, y, queries, fields in stream_libsvm(["a", "a"], 4, n_features=4, **options):
        assert (X.dtype, y) == (np.float64, [(query, 4) for query in queries])
        assert fields.tolist() == [field for query in queries for field in (9, query)]
        seen += queries.tolist()
    assert sorted(seen) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("texts", "options", "outcome"),
    [
        (["1 2:1", "1 0:1", "1 3:1"], {}, [2, 0, 3]),
        (["1 2:1", "1 5:1"], {}, [1, 4]),
        (["1 2:1"], {}, [1]),
        (["1", "0"], {}, []),
        (["1 5 2\n1 2:1", "1 5 2\n1 3:1"], {}, [2, 3]),
        (["1 2:1", "1 3:1"], {"zero_based": True}, [2, 3]),
        (["1 2:1", "1 3:1"], {}, "ambiguous.*pass zero_based"),
        (["1 0:1", "1 5:1"], {}, r"part-1, line 1 .*part-0, line 1 .*ambiguous"),
        (["1 5:1", "1 0:1"], {}, "ambiguous"),
        (["1 0:1", "1 6:1"], {}, "part-1, line 1 .*past n_features=5"),
    ],
)
def test_shards_have_one_index_base(tmp_path, texts, options, outcome):
    for number, text in enumerate(texts):
        (tmp_path / f"part-{number}").write_text(text)
    stream = stream_libsvm("part-*", 1, n_features=5, **options)
    if isinstance(outcome, str):
        with pytest.raises(sa.SparsaError, match=outcome):
            list(stream)
    else:
        assert [column for X, _ in stream for column in X.coords[1]] == outcome


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"batch_size": 0}, ValueError),
        ({"batch_size": 1.5}, TypeError),
        ({"n_features": None}, TypeError),
        ({"shuffle_buffer": -1}, ValueError),
        ({"seed": -1}, ValueError),
        ({"skip": -1}, ValueError),
        ({"paths": []}, ValueError),
        ({"paths": 3}, TypeError),
        ({"paths": ["part-0", "absent"]}, FileNotFoundError),
        ({"paths": "absent-*"}, FileNotFoundError),
        ({"paths": "."}, IsADirectoryError),
    ],
)
def test_bad_arguments_are_refused_at_the_call(shards, options, kind):
    with pytest.raises(kind) as caught:
        stream_libsvm(**{"paths": shards, "batch_size": 8, "n_features": 20, **options})
    assert isinstance(caught.value, sa.SparsaError)


def test_an_error_follows_the_batches_before_it(shards, tmp_path, left_behind):
    (tmp_path / "part-2").write_bytes((tmp_path / "part-2").read_bytes()[:-9])
    seen = []
    with pytest.raises(ValueError, match="part-2: the gzip stream is cut off"):
        for _, y in stream_libsvm(shards, 10, n_features=20):
            seen += y.tolist()
    assert len(seen) >= 330
    assert seen == list(range(len(seen)))
    assert not left_behind()


@pytest.mark.parametrize("ending", ["exhausted", "closed", "dropped", "collected"])
def test_nothing_is_left_behind(shards, left_behind, ending):
    stream = stream_libsvm(shards, 2, n_features=20, shuffle_buffer=10)
    next(stream)
    assert left_behind()
    if ending == "exhausted":
        list(stream)
    elif ending == "closed":
        stream.close()
    else:
        cycle = [stream]
        cycle += [cycle] * (ending == "collected")
        del stream, cycle
        gc.collect()
    assert not left_behind()


def test_a_failed_read_leaves_nothing_behind(tmp_path, left_behind):
    (tmp_path / "a").write_text("1 1:1\n" * 5000 + "1 x\n" + "1 1:1\n" * 5000)
    with pytest.raises(ValueError, match="line 5001"):
        read_libsvm("a")
    assert not left_behind()


@only_posix
def test_a_process_exits_or_forks_with_a_stream_half_read(shards):
    script = """
import os, sparsa.io as io
stream = io.stream_libsvm(["part-0"] * 9999, 2, n_features=20)
next(stream)
if not os.fork():
    try:
        list(stream)
    except ValueError as error:
        print(error, len(list(io.stream_libsvm("part-0", 200, n_features=20))), flush=True)
    os._exit(0)
os.wait()
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "this stream was started before a fork; make a new one in each process 2\n"


@only_posix
def test_a_pipe(tmp_path):
    os.mkfifo("pipe")
    with pytest.raises(ValueError, match="pass zero_based"):
        stream_libsvm("pipe", 2, n_features=5)
    writer = threading.Thread(target=(tmp_path / "pipe").write_bytes, args=(gzip.compress(b"1 1:1\n2 2:1\n3\n"),))
    writer.start()
    assert labels(stream_libsvm("pipe", 2, n_features=5, zero_based=False)) == [[1, 2], [3]]
    writer.join()


def test_memory_does_not_grow_with_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 16)

    def peak(copies):
        (tmp_path / "a").write_text("".join(map(line, range(1000))) * copies)
        tracemalloc.start()
        try:
            assert sum(len(y) for _, y in stream_libsvm("a", 500, n_features=20, shuffle_buffer=5000)) == 1000 * copies
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(400) < 1.2 * peak(40)


@pytest.mark.parametrize(
    "layout",
    [
        RECORD,
        [("ids", ">i8", 4), ("time", "u1", 3), ("label", "i1"), ("values", ">f2", 4)],
        [("label", "f8"), ("ids", "u2", 4)],
    ],
)
@pytest.mark.parametrize("kind", ["raw", "gzip", "npy"])
def test_records(tmp_path, layout, kind):
    rng, table, dense = np.random.default_rng(0), np.zeros(100, layout), np.zeros((100, 7))
    ids, values = rng.integers(-1, 6, (100, 4)), np.ones((100, 4))
    ids[3] = -1
    table["ids"], table["label"] = ids, np.arange(100)
    if "values" in table.dtype.names:
        values = table["values"] = rng.integers(1, 9, (100, 4))
    np.add.at(dense, (np.arange(100)[:, None], ids), values)
    np.save("npy.npy", table)
    (tmp_path / "raw").write_bytes(table.tobytes())
    (tmp_path / "gzip").write_bytes(gzip.compress(table.tobytes()))
    options = {"n_features": 6, "shuffle_buffer": 20, "record": None if kind == "npy" else layout}
    batches = list(stream_records(kind + "*", 32, **options))
    assert sorted(np.concatenate(labels(batches))) == list(range(100))
    assert labels(stream_records(kind + "*", 32, skip=3, **options)) == labels(batches[3:])
    for X, y in batches:
        assert X.nnz == (ids[y.astype(int)] >= 0).sum()
        assert X.coords.T.tolist() == sorted(X.coords.T.tolist())
        assert np.array_equal(X @ np.eye(6, dtype=np.float32), dense[y.astype(int), :6])


def test_bad_records(tmp_path):
    def refusal(content, record=RECORD):
        (tmp_path / "a").write_bytes(content)
        with pytest.raises(sa.SparsaError) as caught:
            list(stream_records("a", 8, n_features=6, record=record))
        return str(caught.value)

    table = np.zeros(40, RECORD)
    np.save("a.npy", table)
    saved = (tmp_path / "a.npy").read_bytes()
    assert "a, record 40: it has 19 of 20 bytes" in refusal(table.tobytes()[:-1])
    assert "promises 40 records, and 39 follow" in refusal(saved[:-20])
    assert "header is damaged" in refusal(saved[:30])
    assert "but record is" in refusal(saved, [("label", "f4"), ("ids", "i4", 5)])
    assert "needs a record" in refusal(table.tobytes(), None)
    assert "structured dtype" in refusal(b"", "int32")
    assert "row of integers" in refusal(b"", [("label", "f4"), ("ids", "f4", 4)])
    assert "of shape (4,)" in refusal(b"", [*RECORD.descr, ("values", "f4", 3)])
    table["ids"][29, 2] = 6
    assert "a, record 30: the id 6 is past n_features=6" in refusal(table.tobytes())
    table["ids"][0, 0] = -2
    assert "a, record 1: the id -2 is negative" in refusal(table.tobytes())
