"""Patterns that a program builds from ids on the GPU, in the simulator and through `ptxas`."""

import numpy as np
import pytest
from gpu_programs import squares, summed_at
from mock_cuda import to_gpu, to_numpy

import sparsa as sa

RNG = np.random.default_rng(0)
ROWS, COLUMNS = RNG.integers(1, 19, (2, 600))  # which takes two merges, and leaves the first and last rows empty
WEIGHTS, X = RNG.standard_normal(600), RNG.standard_normal((20, 4))
LISTS = "(i, j) -> (i: dense, j: compressed(nonunique))"


def dense(keys, values, shape):
    np.add.at(result := np.zeros(shape), tuple(keys), values)
    return result


A = dense((ROWS, COLUMNS), WEIGHTS, (20, 20))


@pytest.mark.parametrize(
    ("format", "duplicates", "rank"),
    [
        ("csr", "sum", 2),
        ("csf", "sum", 3),
        ("bsr(2,2)", "sum", 2),
        ("coo", "keep", 3),
        (LISTS, "keep", 2),
    ],
)
def test_from_coo_has_the_entries_that_it_has_on_a_cpu(any_gpu, format, duplicates, rank):
    options = {"shape": (20,) * rank, "format": format, "duplicates": duplicates}
    for count in 600, 1, 0:
        keys, values = np.stack([ROWS, COLUMNS, ROWS * COLUMNS % 3])[:rank, :count], WEIGHTS[:count]
        built, expected = sa.from_coo(to_gpu(keys), to_gpu(values), **options), sa.from_coo(keys, values, **options)
        assert built.device == "cuda:0" and built.format == expected.format
        assert np.array_equal(built.to("cpu").coords, expected.coords)
        np.testing.assert_allclose(to_numpy(built), dense(keys, values, options["shape"]), atol=1e-12)


def test_from_csr_and_diags(any_gpu):
    built = sa.from_csr(*map(to_gpu, (np.arange(21) * 30, COLUMNS, WEIGHTS)), shape=(20, 20))
    np.testing.assert_allclose(to_numpy(built), dense((np.arange(600) // 30, COLUMNS), WEIGHTS, (20, 20)))
    x = WEIGHTS[:9]
    assert np.array_equal(to_numpy(sa.diags([to_gpu(x), to_gpu(x[1:])], [0, -1])), np.diag(x) + np.diag(x[1:], -1))


def product_gradients(format, duplicates):
    def loss(weights, X, rows, columns):
        return squares(sa.from_coo((rows, columns), weights, shape=(20, 20), format=format, duplicates=duplicates) @ X)

    return sa.jit(sa.grad(loss, (0, 1)))


@pytest.mark.parametrize(("format", "duplicates"), [("csr", "sum"), ("coo", "keep")])
def test_a_built_pattern_and_its_transpose_stay_on_the_gpu(mock, format, duplicates):
    arguments = [*map(to_gpu, (WEIGHTS, X, ROWS, COLUMNS))]
    mock.uploads.clear()
    of_weights, of_x = product_gradients(format, duplicates)(*arguments)
    assert not mock.uploads
    np.testing.assert_allclose(to_numpy(of_weights), (2 * A @ X @ X.T)[ROWS, COLUMNS])
    np.testing.assert_allclose(to_numpy(of_x), 2 * A.T @ A @ X)


def test_a_conversion_sums_repeats(loaded):
    def turned(rows, columns, weights):
        return sa.from_coo((rows, columns), weights, shape=(20, 20), format="coo", duplicates="keep").asformat("csc")

    result = sa.jit(turned)(*map(to_gpu, (ROWS, COLUMNS, WEIGHTS)))
    assert result.nnz == np.count_nonzero(A)
    np.testing.assert_allclose(to_numpy(result), A)


def test_a_decision_on_an_entry_count_holds_for_each_call(any_gpu):
    @sa.jit
    def last_values(rows, weights):
        return sa.from_coo((rows, rows), weights, shape=(20, 20)).values[-3:]

    for rows in ROWS, ROWS % 2, ROWS % 5:
        expected = summed_at(20, rows, WEIGHTS)[np.unique(rows)][-3:]
        np.testing.assert_allclose(to_numpy(last_values(to_gpu(rows), to_gpu(WEIGHTS))), expected)


@pytest.mark.parametrize("bad", [-1, 20])
def test_a_coordinate_is_checked(any_gpu, bad):
    with pytest.raises(IndexError, match=f"id {bad} at position 600 is out of range for a dimension of size 20"):
        sa.from_coo((to_gpu(np.r_[ROWS, 0]), to_gpu(np.r_[COLUMNS, bad])), shape=(20, 20))


@pytest.mark.parametrize(("dtype", "count"), [("f4", 9000), ("f4", 0), ("?", 257)])
def test_cumsum_of_a_vector(loaded, dtype, count):
    x = RNG.integers(-3, 9, count).astype(dtype)
    result = to_numpy(sa.cumsum(to_gpu(x)))
    assert np.array_equal(result, np.cumsum(x)) and result.dtype == np.cumsum(x).dtype


def test_argsort_is_stable_and_puts_nan_last(any_gpu):
    x = np.where(ROWS == 3, np.nan, COLUMNS - 9.0).reshape(2, 300)
    assert np.array_equal(to_numpy(sa.argsort(to_gpu(x))), np.argsort(x, kind="stable"))
