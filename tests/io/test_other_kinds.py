import gzip
import io
import zipfile

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from sparsa.array.constructors import asarray
from sparsa.io import AmbiguousFileError, read, table
from sparsa.io.contents import has_values


def archive(**arrays):
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return stream.getvalue()


@pytest.mark.parametrize("text", ["1 1 1 2.5\n2 3 1 -1\n", "# from zero\n0 0 0 2.5\n1 2 0 -1\n"])
def test_frostt_bases(load, text):
    tensor = load("a.tns", text)
    assert tensor.to_numpy().tolist() == [[[2.5], [0], [0]], [[0], [0], [-1]]]


@pytest.mark.parametrize("comment", ["", "# shape: 3 2\n"])
def test_frostt_base_is_never_guessed(load, refusal, comment):
    text = comment + "1 0 2.5\n2 1 4\n"
    assert "index_base=(1, 0)" in refusal("a.tns", text, AmbiguousFileError)
    assert load("a.tns", text, index_base=0).shape == (3, 2)
    assert load("a.tns", text, index_base=(1, 0)).to_numpy().tolist()[:2] == [[2.5, 0], [0, 4]]


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.tns", "sptensor\n3\n2 2 3\n2\n"),
        ("a.txt", "sptensor\n3 \n2 2 3 \n2 \n"),
        ("a.tns", "3\n2 2 3\n"),
        ("a.tns", "3 2\n2 2 3\n"),
    ],
)
def test_a_header_gives_a_tensor_its_shape(load, name, header):
    tensor = load(name, header + "1 2 1 2.5000000000000000e+00\n2 2 2 -1\n")
    assert tensor.to_numpy().tolist() == [[[0, 0, 0], [2.5, 0, 0]], [[0, 0, 0], [0, -1, 0]]]


def test_a_first_entry_that_could_be_the_sizes(load, refusal):
    entries = "1 1 0.5\n2 1 4\n"
    assert "header=True" in refusal("a.tns", "2 3 2\n" + entries, AmbiguousFileError)
    assert load("a.tns", "2 3 2\n" + entries, header=False).to_numpy().tolist() == [[0.5, 0, 0], [4, 0, 2]]
    for header in "2 3 2\n", "2 3\n", "# shape: 2 3\ni j value\n":
        assert load("a.tns", header + entries, header=True).to_numpy().tolist() == [[0.5, 0, 0], [4, 0, 0]]


@pytest.mark.parametrize(
    ("text", "options", "coords", "value"),
    [
        ("# value i j\n5 1 2\n", {}, [0, 1], 5),
        ("# shape: 4 4 4\n# i, val, k, j\n1 0.5 3 2\n", {}, [0, 1, 2], 0.5),
        ("# rating user item week\n5 1 2 3\n", {}, [0, 1, 2], 5),
        ("# col row value\n2 1 5\n", {}, [0, 1], 5),
        ("# i j k\n1 2 3\n", {}, [0, 1, 2], 1),
        ("# i j v\n1 2 3\n", {}, [0, 1], 3),
        ("# data from Paris\n1 2 3\n", {}, [0, 1], 3),
        ("count doc word\n5 1 2\n", {"header": True}, [0, 1], 5),
    ],
)
def test_names_pick_a_tensors_columns(load, text, options, coords, value):
    tensor = load("a.tns", text, **options)
    assert (tensor.coords.T.tolist(), tensor.values.tolist()) == ([coords], [value])


def test_a_comment_that_may_name_a_tensors_columns(load, refusal):
    text = "# count doc word\n5 1 2\n"
    assert "header=True" in refusal("a.tns", text, AmbiguousFileError)
    assert load("a.tns", text, header=True).values.tolist() == [5]
    assert load("a.tns", text, header=False).values.tolist() == [2]


def test_tensor_toolbox(load):
    assert load("a.tns", "tensor\n2\n2 3\n1\n2\n3\n4\n5\n6.5\n").to_numpy().tolist() == [[1, 3, 5], [2, 4, 6.5]]
    assert load("a.tns", "sptensor\n2\n2 3\n0").shape == (2, 3)


def test_frostt_files(data):
    rows = np.loadtxt(data / "tensors/splatt_med.tns.gz")
    rows = rows[np.lexsort(rows[:, 2::-1].T)]
    tensor = read(data / "tensors/splatt_med.tns.gz")
    assert_array_equal(tensor.coords, rows[:, :3].T - 1)
    assert_array_equal(tensor.values, rows[:, 3])
    mixed = read(data / "tensors/splatt_small4_zeroidx.tns", index_base=(1, 1, 1, 0))
    assert_array_equal(mixed.to_numpy(), read(data / "tensors/splatt_small4.tns").to_numpy())


def test_values_are_integers_only_if_all_are(load, monkeypatch):
    monkeypatch.setattr(table, "_BLOCK_BYTES", 4)
    assert load("a.tns", f"1 {2**53 + 1}\n2 3\n").values.tolist() == [2**53 + 1, 3]
    assert_array_equal(load("a.tns", "1 1000\n2 2000\n3 0.5\n4 4000\n").values, [1e3, 2e3, 0.5, 4e3], strict=True)
    assert load("a.tns", f"1 {2**53 + 1}\n2 3.0\n", dtype="int64").values.tolist() == [2**53 + 1, 3]


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("a.tns", "# nothing\n", ["no entries"]),
        ("a.tns", "5\n", ["line 1", "found 1 field"]),
        ("a.tns", "1 1 1 2\n1 1 2\n", ["line 2", "expected 4", "found 3"]),
        ("a.tns", "1 1 2\n1 -4 2\n", ["line 2", "-4"]),
        ("a.tns", "# shape: 2 2\n1 1 2\n1 3 2\n", ["line 3", "2 x 2"]),
        ("a.tns", "sptensor\n2\n2 2\n2\n1 1 2\n", ["line 4", "promises 2 entries", "after 1"]),
        ("a.tns", "sptensor\n2\n2 2\n1\n1 3 2\n", ["line 5", "2 x 2"]),
        ("a.tns", "sptensor\n3\n2 2\n0\n", ["line 3", "3 sizes"]),
        ("a.tns", "sptensor\n2\n2 2\n", ["inside its header"]),
        ("a.tns", "tensor\n1\n1\n1\n2\n", ["line 5", "holds 2"]),
        ("a.tns", "matrix\n2\n2 2\n1\n2\n3\n4\n", ["by columns", "as a tensor"]),
        ("a.smtx", "", ["three sizes"]),
        ("a.smtx", "2, 3, 2\n0 1\n0 2\n", ["line 2", "3 row pointers", "are 2"]),
        ("a.smtx", "2, 3, 2\n0 1 2\n0\n", ["line 3", "2 column indices", "are 1"]),
        ("a.smtx", "2, 3, 2\n0 1 2\n", ["2 column indices", "are 0"]),
        ("a.smtx", "2, 3, 2\n0 3 2\n0 1\n", ["line 2", "decrease"]),
        ("a.smtx", "2, 3, 2\n1 1 2\n0 1\n", ["line 2", "from 0 to 2"]),
        ("a.smtx", "2, 3, 2\n0 1 2\n0 3\n", ["line 3", "index 3", "2 x 3"]),
        ("a.smtx", "2, 3, 2\n0 1 2\n0 x\n", ["line 3", "'x'", "field 2"]),
        ("a.smtx", "2, 3, 2\n0 1 2\n0 1\n0.5 0.5\n", ["line 4"]),
    ],
)
def test_bad_text(refusal, name, text, parts):
    message = refusal(name, text)
    assert all(part in message for part in parts), message


def test_smtx(load, refusal):
    tensor = load("a.smtx", "3, 4, 3\n0 2 2 3 \n3 0 1 \n")
    assert not has_values(tensor)
    assert tensor.to_numpy().tolist() == [[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0]]
    assert load("a.smtx", "2, 4, 0\n0 0 0\n").shape == (2, 4)
    assert "line 1" in refusal("a.smtx", f"{10**17}, 4, 0\n0\n", MemoryError)


def test_smtx_file(data):
    path = data / "pruned/transformer_ffn_98.smtx.gz"
    _, pointers, indices = gzip.decompress(path.read_bytes()).splitlines()
    matrix = read(path).to_scipy()
    assert matrix.indptr.tolist() == list(map(int, pointers.split()))
    assert matrix.indices.tolist() == list(map(int, indices.split()))


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "dia"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.complex128])
def test_scipy_archives_keep_their_format(tmp_path, format, dtype):
    array = np.kron([[1, 0, 2], [0, 3, 0]], [[1, 2], [3, 4]]).astype(dtype)
    matrix = scipy.sparse.csr_array(array).asformat(format)
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
    tensor = read(tmp_path / "a.npz")
    assert tensor.format == asarray(matrix).format
    assert_array_equal(tensor.to_numpy(), array, strict=True)


def test_archives_of_edges(load):
    edges = np.array([[0, 1], [2, 0], [1, 1]])
    expected = [[0, 1, 0], [0, 1, 0], [1, 0, 0]]
    assert load("a.npz", archive(edges=edges)).to_numpy().tolist() == expected
    assert load("a.npz", archive(edge_index=edges.T.astype(">u2"))).to_numpy().tolist() == expected
    tensor = load("a.npz", archive(edges=edges, weights=[1.5, 2, 3], node_labels=np.zeros(5)))
    assert (tensor.shape, tensor.values.tolist()) == ((5, 5), [1.5, 3, 2])
    assert load("a.npz", archive(edge_index=edges.T, num_nodes=7)).shape == (7, 7)


CYCLE = [[0, 1, 2], [1, 2, 0]]


@pytest.mark.parametrize("name", ["edge_attr", "weight", "values", "data", "w", "ratings"])
@pytest.mark.parametrize("weights", [[2.0, 3, 4], [[2.0], [3], [4]]])
def test_an_archives_weights(load, name, weights):
    others = {"x": np.ones((3, 2)), "y": [0, 1, 0], "train_mask": [True] * 3, "names": ["a", "b", "c"]}
    assert load("a.npz", archive(edge_index=CYCLE, **others, **{name: weights})).values.tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("arrays", "name"),
    [
        ({"flow": [2, 3, 4]}, "flow"),
        ({"time": [2, 3, 4]}, "time"),
        ({"y": [2, 3, 4], "num_nodes": 9}, "y"),
        ({"edge_attr": [[7, 2], [8, 3], [9, 4]]}, "edge_attr[1]"),
        ({"weights": [2, 3, 4], "edge_attr": [7, 8, 9]}, "weights"),
        ({"values": [2, 3, 4], "k": [7, 8, 9]}, "values"),
    ],
)
def test_an_array_that_may_hold_the_weights(load, refusal, arrays, name):
    data = archive(edge_index=CYCLE, **arrays)
    assert "columns=" in refusal("a.npz", data, AmbiguousFileError)
    assert load("a.npz", data, columns=(0, 1, name)).values.tolist() == [2, 3, 4]
    assert load("a.npz", data, columns=(1, 0, name)).values.tolist() == [4, 2, 3]
    assert not has_values(load("a.npz", data, columns=(0, 1)))
    assert "could be weights" in refusal("a.npz", data, columns=(0, 1, "other"))


def test_an_archives_shape_and_spare_arrays(load, refusal):
    assert load("a.npz", archive(edge_index=CYCLE, shape=(9, 4))).shape == (9, 4)
    assert load("a.npz", archive(edge_index=CYCLE, x=np.ones((9, 2)))).shape == (9, 9)
    refusal("a.npz", archive(edge_index=CYCLE, shape=(9, 2)))
    assert load("a.npz", archive(edges_test=[[0, 1]]), key="edges_test").shape == (2, 2)
    assert "3 edges" in refusal("a.npz", archive(edge_index=CYCLE, edge_attr=[1, 2]))
    assert not has_values(load("a.npz", archive(edge_index=CYCLE, edge_type=[0, 1, 0], timestamps=[5, 6, 7])))
    assert load("a.npz", archive(edges=[[0, 1], [1, 0]], w=[2, 3], context=[0, 1])).values.tolist() == [2, 3]
    assert "'context'" in refusal("a.npz", archive(edges=[[0, 1], [0, 1]], w=[2, 3], context=[0, 1]))
    assert "does not apply" in refusal("a.npz", archive(**CSR), columns=(0, 1))


@pytest.mark.parametrize("prefix", ["adj_", "adj_matrix."])
def test_archives_of_graph_benchmarks(load, refusal, prefix):
    def arrays(prefix, dense):
        matrix = scipy.sparse.csr_array(dense)
        return {prefix + key: getattr(matrix, key) for key in ("data", "indices", "indptr", "shape")}

    graph, features = [[0, 2], [0, 0]], [[1, 0, 3], [0, 4, 0]]
    both = arrays(prefix, graph) | arrays("attr_", features) | {"class_names": np.array([{}])}
    assert load("a.npz", archive(**both)).to_numpy().tolist() == graph
    assert load("a.npz", archive(**both), key="attr").to_numpy().tolist() == features
    assert "key=" in refusal("a.npz", archive(**both, edges=[[0, 1]]), AmbiguousFileError)
    assert "no matrix 'x'" in refusal("a.npz", archive(**both), key="x")
    coordinates = archive(adj_row=[0], adj_col=[1], adj_data=[2], adj_shape=(2, 2))
    assert load("a.npz", coordinates).to_numpy().tolist() == graph


def test_archive_of_a_real_graph(data):
    tensor = read(data / "graphs/tolokers.npz")
    assert (tensor.shape, tensor.nnz, has_values(tensor)) == ((11758, 11758), 519000, False)


CSR = {"format": b"csr", "shape": (2, 3), "data": [1.0, 2.0], "indices": [0, 2], "indptr": [0, 1, 2]}


@pytest.mark.parametrize(
    ("arrays", "part"),
    [
        ({"weights": [1]}, "holds 'weights'"),
        ({"edges": [[0, -1]]}, "edges[0, 1] is -1"),
        ({"edges": [[0.5, 1]]}, "integers"),
        ({"edges": np.ones((2, 3), int)}, "(n, 2)"),
        (CSR | {"format": b"lil"}, "'lil'"),
        (CSR | {"indices": [0, 3]}, "indices[1] is 3"),
        (CSR | {"indptr": [0, 2, 1]}, "never decrease"),
        (CSR | {"indptr": [0, 2]}, "3 numbers"),
        (CSR | {"data": [1.0]}, "2 indices and 1 values"),
        (CSR | {"shape": (2, 3, 4)}, "shape"),
        (CSR | {"data": np.array([1, None])}, "never loaded"),
        (CSR | {"format": b"coo"}, "no array 'row'"),
    ],
)
def test_bad_archives(refusal, arrays, part):
    assert part in refusal("a.npz", archive(**arrays))


def test_damaged_archives(refusal):
    assert "cut off" in refusal("a.npz", archive(**CSR)[:300])
    assert "not a NumPy archive" in refusal("a.npz", "1 2\n")
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as output, output.open("edges.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<i8", "fortran_order": False, "shape": (10**16, 2)})
    assert "would take" in refusal("a.npz", stream.getvalue(), MemoryError)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32"])
def test_repeated_edges_of_narrow_integers_do_not_wrap(tmp_path, dtype):
    path, edges, greatest = tmp_path / "a.npz", [[0, 1], [1, 0], [0, 1]], np.iinfo(dtype).max
    np.savez(path, edges=edges, weights=np.array([greatest, 1, 3], dtype))
    assert read(path, dtype="float64").values.tolist() == [greatest + 3, 1]
    with pytest.raises(ValueError, match=rf"{greatest + 3} at \(0, 1\) cannot be held in {dtype}"):
        read(path)
    np.savez(path, edges=edges, weights=np.array([greatest - 3, 1, 3], dtype))
    for format in "csr", "ell", "bsr(2,2)", "dense":
        assert (tensor := read(path, format)).dtype == dtype
        assert tensor.to_numpy().tolist() == [[0, greatest], [1, 0]]


@pytest.mark.parametrize("format", ["csr", "csc", "bsr"])
def test_repeats_in_an_archive_of_integers_are_summed_or_refused(format, tmp_path):
    def saved(value):
        values = np.full((2, 2, 2) if format == "bsr" else 2, value, np.int8)
        shape = (4, 4) if format == "bsr" else (2, 2)
        matrix = getattr(scipy.sparse, f"{format}_array")((values, [1, 1], [0, 2, 2]), shape=shape)
        scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
        return matrix

    matrix, found = saved(60), read(tmp_path / "a.npz")
    assert np.array_equal(found.to_numpy(), matrix.toarray()) and found.nnz == asarray(matrix).nnz
    assert found.to_scipy().format == format
    saved(100)
    with pytest.raises(ValueError, match="int8"):
        read(tmp_path / "a.npz")
