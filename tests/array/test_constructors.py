import numpy as np
import pytest
import scipy.sparse as sp
from drawing_formats import check_invariants

import sparsa as sa

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64, ">i4"]


def long_rows(rng, rows=700, columns=120):
    """Enough entries for the native check, with empty rows at the start, in the middle and at the end."""
    dense = (rng.random((rows, columns)) < 0.05) * rng.integers(1, 9, (rows, columns))
    dense[[0, 1, 50, 51, -1]] = 0
    return sp.csr_array(dense.astype(np.float32))


def test_unsorted_repeated_and_read_only():
    arrays = [np.array([0, 3]), np.array([3, 1, 3]), np.array([2.0, 7, 4])]
    for array in arrays:
        array.setflags(write=False)
    tensor = sa.from_csr(*arrays, shape=(1, 4))
    assert tensor.coords.tolist() == [[0, 0], [1, 3]] and tensor.values.tolist() == [7, 6]
    assert arrays[1].tolist() == [3, 1, 3] and arrays[2].tolist() == [2, 7, 4]
    kept = sa.from_csr(*arrays, shape=(1, 4), duplicates="keep")
    assert kept.coords[1].tolist() == [1, 3, 3] and kept.values.tolist() == [7, 2, 4]
    assert kept.format == "(i, j) -> (i: dense, j: compressed(nonunique))"
    assert kept.asformat("coo").nnz == 3 and kept.asformat("csc").nnz == 2


@pytest.mark.parametrize("dtype", INTEGERS)
def test_from_csr_owns_indices_of_any_type_and_shares_values(dtype):
    matrix = long_rows(np.random.default_rng(0))
    indices = matrix.indices.astype(dtype)
    tensor = sa.from_csr(matrix.indptr.astype(np.uint64), indices, matrix.data, shape=matrix.shape)
    indices[:] = 0
    check_invariants(tensor)
    assert np.shares_memory(tensor.values, matrix.data)
    np.testing.assert_array_equal(tensor.to_numpy(), matrix.toarray())


def test_one_changed_index_anywhere_is_noticed():
    rng = np.random.default_rng(1)
    matrix = long_rows(rng)
    for place in [*range(20), *range(matrix.nnz - 20, matrix.nnz), *rng.integers(matrix.nnz, size=100)]:
        indices = matrix.indices.copy()
        indices[place] = rng.choice([0, 119, indices[place - 1]])
        expected = sp.csr_array((matrix.data, indices, matrix.indptr), matrix.shape, copy=True)
        expected.sum_duplicates()
        result = sa.from_csr(matrix.indptr, indices, matrix.data, shape=matrix.shape).to_scipy()
        assert np.array_equal(result.indices, expected.indices) and np.array_equal(result.data, expected.data)
        indices[place] = bad = rng.choice([-1, 120, -(2**31)])
        with pytest.raises(IndexError, match=rf"indices\[{place}\] = {bad} is out of range"):
            sa.from_csr(matrix.indptr, indices, shape=matrix.shape)


@pytest.mark.parametrize("length", [5, 400])
@pytest.mark.parametrize("presorted", [False, True])
def test_large_batches_with_repeats(length, presorted):
    rng = np.random.default_rng(3)
    ids = rng.integers(2 * length, size=(6000 // length, length))
    ids = np.sort(ids) if presorted else ids
    indptr, shape = np.arange(len(ids) + 1) * length, (len(ids), 2 * length)
    for values in None, rng.integers(9, size=ids.size).astype(np.float32):
        data = np.ones(ids.size) if values is None else values
        expected = sp.csr_array((data, ids.ravel(), indptr), shape).toarray()
        for duplicates in "sum", "keep":
            tensor = sa.from_csr(indptr, ids.ravel(), values, shape=shape, duplicates=duplicates)
            check_invariants(tensor)
            np.testing.assert_array_equal(tensor.to_numpy(), expected, strict=True)
        stable = np.argsort(ids, kind="stable") + indptr[:-1, None]
        np.testing.assert_array_equal(tensor.values, data[stable.ravel()])


@pytest.mark.parametrize("place", [0, 1, 350, 700])
@pytest.mark.parametrize("offset", [-5, 2**40, -(2**63), 2**63 - 1])
def test_wild_offsets_are_refused(place, offset):
    matrix = long_rows(np.random.default_rng(2))
    indptr = matrix.indptr.astype(np.int64)
    indptr[place] = offset
    with pytest.raises(ValueError, match=rf"indptr\[{place}\] = {offset}"):
        sa.from_csr(indptr, matrix.indices, shape=matrix.shape)


def test_wide_matrices_take_64_bit_indices_but_no_negative_ones():
    indices = np.arange(3000, dtype=np.int32)
    tensor = sa.from_csr([0, 3000], indices, shape=(1, 5 * 10**9))
    assert tensor._pattern.parts[0].levels[1].coordinates.dtype == np.int64 and tensor.coords[1, -1] == 2999
    with pytest.raises(IndexError, match="-1"):
        sa.from_csr([0, 3000], indices - 1, shape=(1, 5 * 10**9))


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (lambda: sa.from_csr([0, 9, 3], [0, 1, 2], shape=(2, 3)), ValueError, r"indptr\[1\] = 9 and indptr\[2\] = 3"),
        (lambda: sa.from_csr([0, 1], [0], shape=(2, 3)), ValueError, "2 entries, and the shape needs 3"),
        (lambda: sa.from_csr([0, 2], [0], shape=(1, 3)), ValueError, "there are 1 indices"),
        (lambda: sa.from_csr([0, 1], [0.0], shape=(1, 3)), TypeError, "indices must hold integers, not float64"),
        (lambda: sa.from_csr([0, 1], [2**70], shape=(1, 3)), TypeError, "fit in 64 bits"),
        (lambda: sa.from_csr([0, 1], np.uint64([2**64 - 1]), shape=(1, 3)), IndexError, "18446744073709551615"),
        (lambda: sa.from_csr([0, 1], [0], [1, 2], shape=(1, 3)), ValueError, r"values has shape \(2,\)"),
        (lambda: sa.from_csr([0, 1], [0], ["a"], shape=(1, 3)), TypeError, "dtype of values"),
        (lambda: sa.from_csr([0, 1], [[0]], shape=(1, 3)), ValueError, "1-dimensional"),
        (lambda: sa.from_csr([0], [], shape=(0,)), ValueError, "2 dimensions"),
        (lambda: sa.from_csr([0], [], shape=(0, 1), duplicates="max"), ValueError, "sum"),
        (lambda: sa.from_coo([[0], [3]], shape=(1, 3)), IndexError, r"coords\[1\]\[0\] = 3 .* axis 1 of size 3"),
        (lambda: sa.from_coo([[0], [-1]], shape=(1, 3)), ValueError, "-1 is out of range"),
        (lambda: sa.from_coo([[0, 0], [1]], shape=(1, 3)), ValueError, r"coords\[1\] has 1 entries"),
        (lambda: sa.from_coo(np.zeros((3, 2), int), shape=(1, 3)), ValueError, "ndim x nnz"),
        (lambda: sa.from_coo(7, shape=(1, 3)), ValueError, "coords must have shape"),
        (lambda: sa.from_coo([[0], [0]], shape=(1, -3)), ValueError, r"shape\[1\] = -3 is negative"),
        (lambda: sa.from_coo([[0], [0]], shape=(2**63, 1)), ValueError, "64 bits"),
        (lambda: sa.from_coo([[0], [0]], shape=(1.5, 1)), TypeError, "tuple of integers"),
        (lambda: sa.from_coo([[0], [0]], shape=(2**62, 2**62), format="dia"), ValueError, "overflow"),
        (lambda: sa.from_coo([[0], [0]], shape=(1, 1), format="csr", duplicates="keep"), ValueError, "non-unique"),
        (lambda: sa.from_padded([[0, -2]], shape=(1, 3)), IndexError, r"indices\[0, 1\] = -2"),
        (lambda: sa.from_padded([[0], [1]], shape=(1, 3)), ValueError, "2 rows"),
        (lambda: sa.asarray([[1], [1, 2]]), ValueError, "different lengths"),
        (lambda: sa.asarray("graph.mtx"), TypeError, "a tensor stores one of"),
        (lambda: sa.asarray(np.ma.array([1], mask=[True])), TypeError, "masked"),
        (lambda: sa.asarray([1], dtype="text"), TypeError, "not a NumPy type"),
        (lambda: sa.eye(10**13), MemoryError, "would take"),
        (lambda: sa.diags([[1, 2]], [0], shape=(3, 3)), ValueError, "has 3 entries"),
        (lambda: sa.diags([1, 2], [0, 0], shape=(3, 3)), ValueError, "repeat"),
        (lambda: sa.random(3, 3, density=2), ValueError, "density"),
        (lambda: sa.Tensor([1]), TypeError, "asarray"),
    ],
)
def test_bad_input_is_named(build, kind, message):
    with pytest.raises(kind, match=message) as caught:
        build()
    assert isinstance(caught.value, sa.SparsaError)


def test_defaults_and_zero_sizes():
    assert sa.from_coo([], shape=(4, 0)).format == "csr"
    assert sa.from_coo([[], [], []], [], shape=(0, 3, 2)).format == "csf"
    assert sa.from_csr([0], [], shape=(0, 3)).to_numpy().shape == (0, 3)
    assert sa.from_padded(np.zeros((2, 0), int), shape=(2, 3)).nnz == 0
    assert sa.from_coo(np.zeros((0, 2), int), [2, 3], shape=()).to_numpy() == 5
    assert sa.asarray(2.5).to_numpy() == 2.5 and sa.asarray([[1, 0]]).format == "dense"


def test_from_padded_sorts_and_keeps_repeats():
    ids = np.array([[4, -1, 1, 4], [-1, -1, -1, -1], [-1, 0, -1, -1]])
    tensor = sa.from_padded(ids, np.arange(12.0).reshape(3, 4), shape=(3, 5))
    check_invariants(tensor)
    assert tensor.format == "ell" and tensor.coords.tolist() == [[0, 0, 0, 2], [1, 4, 4, 0]]
    assert tensor.values.tolist() == [2, 0, 3, 9] and tensor.to_numpy()[0, 4] == 3
    assert tensor._pattern.parts[0].levels[1].coordinates.tolist() == [1, 4, 4, -1, -1, -1, 0, -1, -1]
    assert sa.from_padded(ids, shape=(3, 5))._stored_values() is None


@pytest.mark.parametrize("arguments", [(3,), (3, 5, 1), (5, 3, -2), (2, 2, 7), (0,)])
def test_eye(arguments):
    np.testing.assert_array_equal(
        sa.eye(*arguments, dtype="int8").to_numpy(), np.eye(*arguments, dtype="int8"), strict=True
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ([1.0, 2, 3], 0, None),
        ([1.0, 2], -1, None),
        ([[1.0, 2], [3.0, 4, 5], [6.0]], [1, 0, -2], None),
        ([1.0, -2.0, 1.0], [-1, 0, 1], (4, 6)),
        ([2.0], 1, (3, 2)),
    ],
)
def test_diags(arguments):
    tensor = sa.diags(*arguments)
    check_invariants(tensor)
    assert tensor.format == "dia"
    np.testing.assert_array_equal(tensor.to_numpy(), sp.diags(*arguments).toarray(), strict=True)


def test_random():
    tensor = sa.random(30, 20, 0.1, dtype="float32", rng=1)
    assert (tensor.nnz, tensor.dtype, tensor.format) == (60, np.float32, "csr") and 0.3 < tensor.values.mean() < 0.7
    np.testing.assert_array_equal(tensor.to_numpy(), sa.random(30, 20, 0.1, dtype="float32", random_state=1).to_numpy())
    assert sa.random((3, 4, 5), density=1, data_rvs=np.ones).to_numpy().all()
    assert sa.random(10**12, 10**12, 1e-22, "coo", "int8").nnz == 100


def test_one_fault_is_found_wherever_the_threads_cut_the_arrays():
    indptr, indices = np.arange(0, 2101, 7), np.tile(np.arange(7), 300)
    for place in range(len(indices)):
        faulty = indices.copy()
        faulty[place] = (faulty[place] - 1) % 7  # a repeat
        assert sa.from_csr(indptr, faulty, shape=(300, 7)).nnz == len(indices) - 1
        faulty[place] = 7
        with pytest.raises(sa.SparsaError, match=rf"indices\[{place}\] = 7"):
            sa.from_csr(indptr, faulty, shape=(300, 7))
    for row in range(1, 300):
        for offset in indptr[row - 1] - 1, 2**40:
            with pytest.raises(ValueError, match="indptr decreases"):
                sa.from_csr(np.where(np.arange(301) == row, offset, indptr), indices, shape=(300, 7))
