"""Worked cases, each a kind of fault that users of other sparse tools have reported.

Those about processes, threads and the cache are in `runtime/`.
"""

import numpy as np
import pytest
from samples import array, assert_matches, csr

import sparsa as sa


def test_a_broadcast_sum_is_a_union():
    b, c = sa.asarray([0, 4, 0], format="csf"), sa.asarray([7, 0], format="csf")
    assert_matches(sa.compute("A[i,j] = b[i] + c[j]", b=b, c=c), [[7, 0], [11, 4], [7, 0]])


def test_a_sparse_result_under_a_reduction():
    result = csr([[1, 2, 0], [0, 0, 0], [0, 3, 4]]) @ csr([[0, 5], [6, 7], [0, -1]])
    assert_matches(result, [[12.0, 19], [0, 0], [18, 17]])
    assert result.to_scipy().indptr.tolist() == [0, 2, 2, 4]


@pytest.mark.parametrize("format", ["csr", "coo", "dia", "bsr(2,2)"])
def test_a_repeated_index(format):
    tensor = csr([[2, 9, 0], [0, 0, 4], [1, 0, 5]]).asformat(format)
    assert_matches(sa.einsum("ii->", tensor), 7.0)
    assert_matches(sa.einsum("ii->i", tensor), [2.0, 0, 5])


@pytest.mark.parametrize("format", ["csr", "dense"])
def test_ragged_tiles_reach_each_element_once(format):
    tiles = sa.Schedule().split("i", "io", "ii", 2).split("j", "jo", "ji", 3).reorder("io", "jo", "ii", "ji")
    schedule, a = tiles.fuse("io", "jo", "tile").parallel("tile"), array(5, 7)
    tensor = sa.asarray(a, format=format)
    assert_matches(sa.compute("Y[i,j] = 2 * A[i,j]", A=tensor, schedule=schedule, out=np.full((5, 7), np.nan)), 2 * a)
    assert_matches(sa.compute("y = A[i,j] * A[i,j]", A=tensor, schedule=schedule), (a * a).sum())


def test_zero_sizes():
    assert_matches(csr(np.zeros((4, 0))) @ np.zeros((0, 2)), np.zeros((4, 2)))
    assert_matches(csr(np.zeros((0, 3))) @ np.ones((3, 2)), np.zeros((0, 2)))


def test_order_after_a_transpose():
    tensor = sa.from_coo([[0, 1, 1], [2, 0, 1]], [5, 8, 2], shape=(2, 3))
    assert_matches(tensor.T @ [1, 10], [80, 20, 5])


def test_unsorted_repeated_read_only_input():
    columns, values = np.array([3, 1, 3]), np.array([2, 7, 4])
    columns.flags.writeable = values.flags.writeable = False
    assert_matches(sa.from_csr([0, 3], columns, values, shape=(1, 4)) ** 2, [[0, 49, 0, 36]])
    assert (columns.tolist(), values.tolist()) == ([3, 1, 3], [2, 7, 4])


def test_a_stored_zero():
    assert_matches(sa.softmax(sa.from_csr([0, 2], [0, 2], [0, np.log(3)], shape=(1, 3))).values, [0.25, 0.75])


def test_absent_times_infinity():
    assert_matches(csr([[0, 3], [2, 0]]) @ np.array([np.inf, 5]), [15, np.inf])


def test_stale_output():
    assert_matches(sa.matmul(csr([[0, 2], [0, 0]]), [1.0, 4.0], out=np.full(2, np.nan)), [8.0, 0])


def test_a_maximum_of_negatives():
    assert_matches(csr([[-6, 0, -2], [0, 0, 0]]).max(1, stored=True), [-2.0, 0])


def test_a_zero_dimensional_scalar():
    def scaled(s):
        return sa.compute("y[i] = s * (A[i,j] * x[j])", s=np.array(s), A=csr([[0, 2], [3, 0]]), x=np.array([1.0, 4]))

    assert_matches(scaled(2.5), [20, 7.5])
    before = sa.stats()["compiles"]
    assert_matches(scaled(-1.0), [-8.0, -3])
    assert sa.stats()["compiles"] == before


def test_an_offset_past_31_bits(tmp_path):
    rows = 70_000_000
    table = np.memmap(tmp_path / "table", np.float32, "w+", shape=(rows, 32))  # only its last page is ever touched
    table[-1] = np.arange(32)
    ids = sa.from_padded(np.array([[rows - 1]], np.int32), shape=(1, rows))
    for found in ids @ table, sa.take(table, np.int32([rows - 1])), sa.embedding_bag(table, np.int32([[rows - 1]])):
        assert_matches(found, np.arange(32, dtype="f4")[None])
    (tmp_path / "table").unlink()


def test_a_zero_dimensional_scalar_under_jit():
    scaled, tensor, x = sa.jit(lambda s, a, x: s * (a @ x)), csr([[0, 2], [3, 0]]), np.array([1.0, 4])
    assert_matches(scaled(np.array(2.5), tensor, x), [20, 7.5])
    before = sa.stats()["compiles"]
    assert_matches(scaled(-1.0, tensor, x), [-8.0, -3])
    assert sa.stats()["compiles"] == before


def test_a_gradient_stays_sparse():
    size = 400_000  # a dense gradient would take more than a terabyte
    tensor, x = sa.from_coo([[1, 9], [2, 2]], [3.0, 4.0], shape=(size, size)), np.zeros((size, 2))
    x[2] = 5, 6
    value, (of_tensor, of_x) = sa.value_and_grad(lambda a, x: sa.sum(a @ x), (0, 1))(tensor, x)
    assert (value, of_tensor.values.tolist(), of_x[2].tolist(), of_x.sum()) == (77, [11, 11], [7, 7], 14)


def test_empty_bags():
    bags = sa.embedding_bag(np.array([[1.0, -8], [3, -2], [5, -4]]), [0, 2], [0, 0, 2, 2], mode="mean")
    assert_matches(bags, [[0.0, 0], [3, -6], [0, 0]])


def test_bad_offsets_or_ids():
    with pytest.raises(sa.SparsaError, match=r"offsets\[[12]\]"):
        sa.embedding_bag(np.ones((3, 2)), [0, 1, 2], [0, 9, 3])
    with pytest.raises(IndexError, match="id 3 at position 2"):
        sa.embedding_bag(np.ones((3, 2)), [0, 1, 3], [0, 1, 3])
    with pytest.raises(sa.SparsaError, match=r"indptr\[[12]\]"):
        sa.from_csr([0, 9, 3], [0, 1, 2], shape=(2, 3))
    with pytest.raises(IndexError, match=r"indices\[2\]"):
        sa.from_csr([0, 1, 3], [0, 1, 3], shape=(2, 3))


def test_a_short_file(tmp_path):
    (tmp_path / "short.mtx").write_text("%%MatrixMarket matrix coordinate real general\n3 3 2\n1 1 0.5\n")
    with pytest.raises(sa.SparsaError, match=r"promises 2 entries.*after 1"):
        sa.read(tmp_path / "short.mtx")


@pytest.mark.parametrize("format", ["csr", "dense"])
def test_int8_does_not_saturate(format):
    weights = sa.asarray(np.full((1, 64), 120, np.int8), format=format)
    assert_matches(weights @ np.full(64, 250, np.uint8), np.array([1_920_000], np.int32))
