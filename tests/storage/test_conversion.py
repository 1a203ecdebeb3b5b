import gc
import pickle
import weakref
from collections import Counter

import numpy as np
import pytest
import scipy.sparse as sp
from drawing_formats import check_invariants, draw_format
from value_types import DTYPES

import sparsa as sa
from sparsa.compiler.formats.format import as_format, is_dense, keeps_repeats, stores_only_entries
from sparsa.storage.conversion import convert_cached
from sparsa.storage.sorting import sorting_order

HUGE = 10**12


def entry_counts(tensor):
    return Counter(map(tuple, tensor.coords.T.tolist()))


@pytest.mark.parametrize("seed", range(8))
def test_random_formats_convert_pairwise(seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        ndim = int(rng.integers(1, 5))
        shape = tuple(int(size) for size in rng.integers(0 if rng.random() < 0.1 else 1, 9 - ndim, ndim))
        count = int(rng.integers(0, 20)) * all(shape)
        coords = np.array([rng.integers(max(size, 1), size=count) for size in shape])
        values = None if rng.random() < 0.25 else rng.integers(-2, 5, count).astype(np.float32)
        expected = np.zeros(shape)
        np.add.at(expected, tuple(coords), 1 if values is None else values)
        first = as_format(draw_format(rng, ndim), ndim)
        duplicates = "keep" if keeps_repeats(first) and rng.random() < 0.7 else "sum"
        source = sa.from_coo(coords, values, shape=shape, format=first, duplicates=duplicates)
        axes = rng.permutation(ndim)
        turned = source.transpose(axes)
        second = as_format(draw_format(rng, ndim), ndim)
        target = turned.asformat(second)
        assert source.format == first and target.format == second
        restored = pickle.loads(pickle.dumps(target))
        for tensor in source, turned, target, restored:
            check_invariants(tensor)
            np.testing.assert_array_equal(tensor.to_numpy(), expected if tensor is source else expected.transpose(axes))
        if not is_dense(first):
            before, after = entry_counts(turned), entry_counts(target)
            if stores_only_entries(second):
                assert after == (before if keeps_repeats(second) else Counter(set(before)))
            assert set(before) <= set(after)


@pytest.mark.parametrize("format", ["csc", "coo", "dcsc", "ell", "hyb", "bsr(4,3)", "bucketed(4,16)"])
def test_large_conversions_match_scipy(format):
    matrix = sp.random_array((700, 9000), density=0.002, rng=0, format="csr")
    back = sa.asarray(matrix).asformat(format).asformat("csr").to_scipy()
    assert back.has_canonical_format and (back != matrix).nnz == 0


@pytest.mark.parametrize("columns", [1, 300, 5000])
@pytest.mark.parametrize("lengths", ["even", "one row", "empty ends"])
def test_a_transpose_on_threads_keeps_the_order_of_repeats(columns, lengths):
    rng, count, height = np.random.default_rng(columns), 800_000, 1000
    low, high = {"even": (0, height), "one row": (7, 8), "empty ends": (400, 402)}[lengths]
    coords, values = np.array([rng.integers(low, high, count), rng.integers(columns, size=count)]), np.arange(count)
    by_rows, by_columns = (f"(i, j) -> ({a}: dense, {b}: compressed(nonunique))" for a, b in ("ij", "ji"))
    tensor = sa.from_coo(coords, values, shape=(height, columns), format=by_rows, duplicates="keep")
    turned, order = tensor.asformat(by_columns), np.lexsort(coords)
    np.testing.assert_array_equal(turned.coords, coords[:, order])
    np.testing.assert_array_equal(turned.values, order)
    np.testing.assert_array_equal(tensor.pattern.asformat(by_columns).coords, coords[:, order])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_moves_and_sums(dtype):
    tensor = sa.from_coo([[1, 0, 1], [0, 2, 0]], np.array([1, 3, 1]).astype(dtype), shape=(2, 3))
    for format in "csc", "dia", "ell":
        result = tensor.asformat(format).to_numpy()
        assert result.dtype == dtype
        np.testing.assert_array_equal(result, np.array([[0, 0, 3], [2, 0, 0]]).astype(dtype))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "bfloat16", "complex64"])
def test_many_repeats_sum_as_numpy_does(dtype):
    rng = np.random.default_rng(0)
    coords, values = rng.integers(3000, size=(1, 9000)), rng.integers(0, 3, 9000)
    summed = sa.from_coo(coords, values.astype(dtype), shape=(3000,)).to_numpy()
    np.testing.assert_array_equal(summed, np.bincount(coords[0], values, 3000).astype(dtype), strict=True)


def test_half_precision_repeats_accumulate_in_float32():
    tensor = sa.from_coo(np.zeros((1, 1000), int), np.ones(1000, "bfloat16"), shape=(1,))
    assert tensor.values.tolist() == [1000]


@pytest.mark.parametrize("extents", [(5,), (1, 7), (70_000, 3), (HUGE, HUGE), (2**63 - 1, 2, 2**40)])
def test_native_sort_is_stable(extents):
    rng = np.random.default_rng(0)
    keys = [rng.choice(rng.integers(extent, size=300), 5000) for extent in extents]
    np.testing.assert_array_equal(sorting_order(keys, extents), np.lexsort(keys[::-1]))


def test_stored_zeros_stay_and_only_dense_drops_them():
    tensor = sa.from_coo([[0, 1], [1, 0]], [0.0, 2.0], shape=(2, 2))
    assert [tensor.asformat(format).nnz for format in ("csc", "coo", "ell", "hyb")] == [2] * 4
    assert tensor.asformat("dense").asformat("csr").nnz == 1
    assert tensor.asformat("nc16n4c").asformat("csr").nnz == 1
    assert sa.asarray([[np.nan, 0]], "csr").nnz == 1


def test_in_bounds_slots_of_dense_levels_are_stored_when_filled():
    tensor = sa.from_coo([[0, 4], [1, 4]], shape=(5, 5))
    assert {f: tensor.asformat(f, fill=True).nnz for f in ("bsr(2,2)", "dia", "row_sparse", "ell")} == {
        "bsr(2,2)": 5,
        "dia": 9,
        "row_sparse": 10,
        "ell": 2,
    }


def test_values_stay_unstored_until_zeros_or_sums_need_them():
    tensor = sa.from_coo([[0, 0, 1], [0, 1, 1]], shape=(2, 2))
    assert all(tensor.asformat(format)._stored_values() is None for format in ("csc", "ell", "hyb(1)", "dia"))
    pattern, values = convert_cached(tensor._pattern, None, sa.Format("bsr(2,2)"), dtype=np.int8)
    assert pattern.nnz == 4 and values.dtype == np.int8 and values.tolist() == [1, 1, 0, 1]
    assert sa.from_coo([[0, 0]], shape=(1,)).values.tolist() == [2]


def test_permuted_orders_by_descending_count_stably():
    dense = np.tril(np.ones((3, 3)))[[0, 2, 1, 2, 0]]
    tensor = sa.asarray(dense, "(i, j) -> (permuted(i): dense, j: compressed)")
    assert tensor._pattern.parts[0].orders[0][0].tolist() == [1, 3, 2, 0, 4]


def test_rules_deal_entries_as_documented():
    dense = np.tril(np.ones((4, 4)))

    def counts(format):
        return [part.value_count for part in sa.asarray(dense, format)._pattern.parts]

    assert counts("csr + csr by leading(2)") == [7, 3]
    assert counts("csr + csr by leading") == [9, 1]
    assert counts("csr + csr + coo by row_length(1, 3)") == [1, 5, 4]


def test_cached_conversion_gives_the_same_pattern_and_fresh_values():
    tensor, csr = sa.asarray(np.array([[1.0, 2], [3, 0]]), "csr"), sa.Format("csr")
    first, _ = convert_cached(tensor.T._pattern, tensor._stored_values(), csr)
    tensor.values[:] = [4, 5, 6]
    second, values = convert_cached(tensor.T._pattern, tensor._stored_values(), csr)
    assert second is first and values.tolist() == [4, 6, 5]
    assert tensor.T.T._pattern is tensor._pattern


def test_caches_make_no_cycles():
    gc.disable()
    try:
        tensor = sa.eye(3)
        convert_cached(tensor.T.T._pattern, None, sa.Format("csc"))
        alive = weakref.ref(tensor._pattern)
        del tensor
        assert alive() is None
    finally:
        gc.enable()


def test_hypersparse_shapes():
    coords = [[HUGE - 1, 5, 5], [0, HUGE - 2, 3]]
    tensor = sa.from_coo(coords, [1, 2, 3], shape=(HUGE, HUGE), format="coo")
    for format in "dcsr", "dcsc", "(i, j) -> (j - i: compressed, j // 8: compressed, j % 8: compressed)":
        back = pickle.loads(pickle.dumps(tensor.asformat(format))).asformat("coo")
        assert back.coords.tolist() == [[5, 5, HUGE - 1], [3, HUGE - 2, 0]] and back.values.tolist() == [3, 2, 1]
    assert tensor.asformat("dcsr").to_scipy().format == "coo"


@pytest.mark.parametrize(
    "format", ["csr", "csc", "dense", "dia", "ell", "(i, j) -> (permuted(i): compressed, j: fixed)"]
)
def test_what_cannot_fit_is_refused_with_its_size(format):
    tensor = sa.from_coo([[1], [2]], shape=(HUGE, HUGE), format="coo")
    with pytest.raises(MemoryError, match=r"would take [\d.e+]+ [TPE]iB"):
        tensor.asformat(format)


def test_one_long_row_is_refused_as_ell_but_fits_as_hyb():
    count = 1_000_000
    tensor = sa.from_coo([np.zeros(count, int), np.arange(count)], shape=(count, count))
    with pytest.raises(MemoryError, match="ell would take"):
        tensor.asformat("ell")
    assert tensor.asformat("hyb").nnz == count


def test_narrow_indices_must_hold_the_extent():
    format = "(i, j) -> (i: dense, j: fixed(index=8))"
    assert sa.from_coo([[0], [255]], shape=(2, 256), format=format).coords.tolist() == [[0], [255]]
    with pytest.raises(ValueError, match="257 coordinates, and index=8 holds 256"):
        sa.from_coo([[0], [1]], shape=(2, 257), format=format)
    with pytest.raises(ValueError, match="index=8"):
        sa.eye(300).asformat("(i, j) -> (j: dense, i: compressed(index=8))")
