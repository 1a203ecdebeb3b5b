import copy
import pickle

import numpy as np
import pytest
from drawing_formats import check_invariants, draw_format

import sparsa as sa
from sparsa.compiler.formats.levels import LevelArrays
from sparsa.storage.pattern import Part, Pattern

DENSE = np.array([[1.0, 0, 2], [0, 0, 0], [0, 3, 0]])
FORMATS = ["csr", "dense", "ell", "dia", "bsr(2,2)", "hyb(1)", "(i, j) -> (i: dense, j: fixed(slice=2))"]


def test_order_after_a_transpose():
    tensor = sa.from_coo([[0, 1, 1], [2, 0, 1]], [5, 8, 2], shape=(2, 3)).T
    assert tensor.format == "csc" and (tensor.to_scipy() @ np.array([1, 10])).tolist() == [80, 20, 5]
    assert tensor.asformat("csr").values.tolist() == [8, 2, 5]


@pytest.mark.parametrize("format", FORMATS)
def test_updates_in_place_are_seen(format):
    tensor = sa.asarray(DENSE.copy(), format)
    turned, view = tensor.T, tensor.values[:]
    for factor in 2, 4:
        view *= 2
        np.testing.assert_array_equal(turned.to_numpy(), DENSE.T * factor)
    view *= 2
    del view
    np.testing.assert_array_equal(tensor.to_numpy(), DENSE * 8)
    assert tensor._values.entries is None
    tensor.values *= 2
    np.testing.assert_array_equal(tensor.to_numpy(), DENSE * 16)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("step", "dtype"), [(1, "f4"), (2, "f4"), (1, ">f4")])
def test_with_values_shares_any_array(format, step, dtype):
    tensor = sa.asarray(DENSE, format)
    owner = np.repeat(tensor.values, step).astype(dtype)
    other = tensor.with_values(owner[::step])
    assert other._pattern is tensor._pattern and other.dtype == np.float32
    for factor in 2, 4:
        owner *= 2
        np.testing.assert_array_equal(other.to_numpy(), DENSE * factor)
    with pytest.raises(ValueError, match=f"stores {tensor.nnz} entries"):
        tensor.with_values([1])


def test_a_tensor_without_values():
    tensor = sa.asarray(DENSE.astype("int8"), "ell").pattern
    assert tensor._stored_values() is None and tensor.dtype == np.float64 and tensor.values.tolist() == [1, 1, 1]
    assert not tensor.values.flags.writeable and "no values" in repr(tensor)
    np.testing.assert_array_equal(tensor.astype("int8").to_numpy(), (DENSE != 0).astype("int8"), strict=True)
    assert sa.asarray(tensor, dtype="float64")._stored_values() is not None


@pytest.mark.parametrize("format", FORMATS)
def test_constants_are_frozen_private_copies(format):
    source = sa.asarray(DENSE.copy(), format)
    frozen = sa.constant(source)
    source.values[:] = 9
    for tensor in frozen, frozen.T.T, pickle.loads(pickle.dumps(frozen)), copy.deepcopy(frozen):
        np.testing.assert_array_equal(tensor.to_numpy(), DENSE)
        assert sa.constant(tensor) is tensor
        with pytest.raises(ValueError, match="read-only"):
            tensor.values[0] = 1
    assert frozen.copy().values.flags.writeable


def test_copies():
    tensor = sa.asarray(DENSE, "csr")
    shallow, deep = copy.copy(tensor), copy.deepcopy(tensor)
    tensor.values[0] = 7
    assert (shallow[0, 0], deep[0, 0]) == (7, 1)


def test_nothing_turns_dense_implicitly():
    tensor = sa.asarray(DENSE, "csr")
    with pytest.raises(TypeError, match=r"to_numpy\(\)"):
        np.asarray(tensor)
    with pytest.raises(TypeError, match="pattern is fixed"):
        tensor[0, 0] = 1
    with pytest.raises(TypeError, match="with_values"):
        tensor.values = np.ones(3)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(tensor)
    with pytest.raises(MemoryError, match="would take"):
        sa.eye(10**6).to_numpy()
    assert np.shares_memory(np.asarray(sa.asarray(DENSE)), DENSE)
    assert repr(tensor) == "Tensor(shape=(3, 3), nnz=3, dtype=float64, format='csr')"
    assert [row.nnz for row in tensor] == [2, 0, 1]


def test_unpickling_gives_a_fresh_identity():
    tensor = sa.asarray(DENSE, "csr")
    first, second = pickle.loads(pickle.dumps([tensor, tensor.pattern]))
    assert first._pattern is second._pattern and first._pattern.identity != tensor._pattern.identity


@pytest.mark.parametrize(
    ("offsets", "coordinates", "cause"),
    [
        ([0, 3, 2], [0, 1], "do not fit"),
        ([0, 2], [0, 1], "do not fit"),
        ([0, 2, 2], [0, 5], "out of range"),
        ([0, 2, 2], [1, 0], "not sorted"),
        ([0, 2, 2], [1, 1], "repeats"),
    ],
)
def test_unpickling_rechecks_the_arrays(offsets, coordinates, cause):
    level = LevelArrays(2, offsets=np.array(offsets), coordinates=np.int32(coordinates))
    saved = pickle.dumps(sa.Tensor._of(Pattern(sa.Format("csr"), (2, 2), (Part((LevelArrays(2), level)),)), None))
    with pytest.raises(ValueError, match=cause):
        pickle.loads(saved)


def draw_key(rng, shape):
    key, axis, length = [], 0, int(rng.integers(0, 4))
    while axis < len(shape) and rng.random() < 0.9:
        size, kind = shape[axis], rng.integers(10)
        if kind < 3 or not size:
            start, stop = (None if rng.random() < 0.4 else int(rng.integers(-7, 7)) for _ in range(2))
            key.append(slice(start, stop, [None, None, 1, 2, 3, -1, -2][rng.integers(7)]))
        elif kind == 3:
            key.append(int(rng.integers(-size, size)))
        elif kind < 7:
            key.append(rng.integers(-size, size, [(length,), (length,), (2, 1), (2, length), (1,)][rng.integers(5)]))
        elif kind == 7:
            key.append(rng.random(shape[axis : axis + rng.integers(1, 3)]) < 0.6)
            axis += key[-1].ndim - 1
        else:
            key.append([None, None, Ellipsis, Ellipsis, True, np.False_][rng.integers(6)])
            axis -= 1
        axis += 1
    return tuple(key)


@pytest.mark.parametrize("seed", range(4))
def test_indexing_matches_numpy(seed):
    rng, compared = np.random.default_rng(seed), 0
    for _ in range(50):
        shape = tuple(rng.integers(rng.random() < 0.9, 6, rng.integers(1, 5)))
        dense = rng.integers(1, 99, shape) * (rng.random(shape) < 0.5)
        tensor = sa.asarray(dense, draw_format(rng, len(shape)))
        for _ in range(8):
            key = draw_key(rng, shape)
            try:
                expected = dense[key]
            except IndexError:
                with pytest.raises(IndexError):
                    tensor[key]
                continue
            result = tensor[key]
            if isinstance(result, sa.Tensor):
                check_invariants(result)
                result = result.to_numpy()
            np.testing.assert_array_equal(result, expected, strict=True)
            compared += 1
    assert compared > 250


def test_a_range_of_rows_shares_its_values():
    tensor = sa.random(50, 40, 0.2, rng=0)
    for part, expected in (tensor[10:-5], tensor.to_numpy()[10:-5]), (tensor.T[:, 3:9], tensor.to_numpy().T[:, 3:9]):
        assert np.shares_memory(part.values, tensor.values)
        np.testing.assert_array_equal(part.to_numpy(), expected)
    assert tensor[10:20].format == tensor[[3, 1, 3]].format == tensor[:, ::2].format == "csr"


def test_indexing_a_hypersparse_tensor():
    size = 10**12
    tensor = sa.from_coo([[3, 7, size - 1], [size - 2, 0, 5]], [1, 2, 3], shape=(size, size), format="dcsr")
    assert (tensor[-1, 5], tensor[4, 4]) == (3, 0)
    assert tensor[::-1, ::5].coords.tolist() == [[0, size - 8], [1, 0]]
    assert tensor[[7, 3, 7, 2], [0, -2, 0, 0]].to_numpy().tolist() == [2, 1, 2, 0]
    many = np.arange(200_000)
    assert tensor[many[:, None], many].coords.tolist() == [[7], [0]]


def test_a_sparse_mask_stays_sparse():
    size = 10**12
    tensor = sa.from_coo([[3, 7], [size - 2, 0]], [1, 2], shape=(size, size), format="dcsr")
    mask = sa.from_coo([[7, 5, 3], [0, 5, size - 2]], [True, True, False], shape=(size, size), format="dcsc")
    assert tensor[mask].to_numpy().tolist() == [0, 2]
    assert sa.asarray(DENSE)[sa.asarray(DENSE > 1, "csc").to_scipy()].tolist() == [2, 3]
    with pytest.raises(IndexError, match="mask of booleans"):
        tensor[tensor]


def test_indexing_keeps_repeats():
    bags = sa.from_padded([[1, 1, 0], [2, -1, -1]], shape=(2, 3))
    assert bags[:1].nnz == bags[0].nnz == 3 and bags[0, 1] == 2


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (3, r"index \(3\) out of range for axis 0 of size 3"),
        ((0, [0, -4]), r"index \(-4\) at position 1 out of range for axis 1"),
        (np.uint64([2**64 - 1]), "out of range"),
        (2**70, "64 bits"),
        ((0, 0, 0), "too many"),
        (1.0, "not float64"),
        (slice(0.5), "must be integers"),
        ([True], r"bool index at axis 0 has shape \(1,\)"),
        (([0, 1], [0, 1, 2]), "do not broadcast"),
    ],
)
def test_bad_indices(key, message):
    with pytest.raises(IndexError, match=message) as caught:
        sa.asarray(DENSE, "csr")[key]
    assert isinstance(caught.value, sa.SparsaError)
