"""Tensors keep NumPy's and SciPy's meanings."""

import numpy as np
import pytest
import scipy.sparse as sp
from samples import array, assert_matches, assert_same_pattern, hypersparse, sparse

import sparsa as sa


@pytest.mark.parametrize(
    "format", ["csr", "coo", "ell", "bsr(2,2)", "dense", "(i, j) -> (j: dense, i: dense)", "nc2n2c"]
)
def test_operators_in_place_keep_the_object_the_dtype_and_the_memory(format):
    tensor, a = sparse(4, 5, format=format, dtype=np.float32)
    a, same, turned, values, part = a.copy(), tensor, tensor.T, tensor.values, sa.asarray(np.triu(a), "csc")
    tensor *= np.float64(2)
    tensor /= array(5)
    tensor -= part
    expected = (2 * a / array(5) - np.triu(a)).astype(np.float32)
    assert tensor is same and tensor.format == format and np.array_equal(values, tensor.values)
    assert_matches(tensor, expected)
    assert_matches(turned, expected.T)


def test_in_place_reaches_the_shared_array_and_gives_a_pattern_values():
    tensor = sa.from_csr([0, 2], [0, 1], values := np.array([1.0, 2]), shape=(1, 2))
    tensor **= 2
    tensor += 0
    ones = tensor.pattern
    ones *= 3
    scalar = same = sa.asarray(2.0)
    scalar *= 4
    assert same.item() == 8
    assert values.tolist() == [1, 4] and ones.values.tolist() == [3, 3] and tensor.pattern.values.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("A += 1", r"pattern.*x = x \+ y"),
        ("A += A.T", "pattern"),
        ("A *= A.T", r"pattern.*x = x \* y"),
        ("A @= A", "pattern"),
        ("A **= 0", "pattern"),
        ("A *= 1j", "complex128 in float64"),
    ],
)
def test_in_place_never_changes_a_pattern_or_a_kind(statement, message):
    tensor = hypersparse()
    with pytest.raises(sa.SparsaError, match=message):
        exec(statement, {"A": tensor})
    assert tensor.values.tolist() == [1, 2, 3]


def test_a_warm_operator_in_place_still_checks_the_pattern():
    tensor = sa.asarray(np.triu(np.ones((3, 3))), "csr")
    tensor += sa.eye(3)
    with pytest.raises(ValueError, match="pattern"):
        tensor += sa.eye(3, k=-1)
    assert_matches(tensor, np.triu(np.ones((3, 3))) + np.eye(3))


@pytest.mark.parametrize("tidy", ["eliminate_zeros", "sort_indices", "sum_duplicates"])
@pytest.mark.parametrize("make", [sa.asarray, sa.transpose, lambda matrix: sa.tril(matrix, 5)])
def test_tidying_a_scipy_matrix_leaves_its_tensor_alone(tidy, make):
    matrix = sp.csr_array(([1.0, 0, 2, 3], [0, 1, 0, 1], [0, 2, 4]))
    before = (tensor := make(matrix)).to_numpy()
    getattr(matrix, tidy)()
    matrix.data[:] = 9
    assert np.array_equal(tensor.to_numpy(), before)


def test_copy_gives_any_source_values_of_its_own():
    for source in (dense := np.ones(3)), sa.asarray(dense):
        assert not np.shares_memory(sa.asarray(source, copy=True).values, dense)


@pytest.mark.parametrize("function", [lambda a: sum([a, a]), lambda a: 0 - a + a * 3, lambda a: (a + 0.0) * 2 - 0])
def test_adding_a_written_zero_keeps_the_pattern(function):
    tensor = hypersparse()
    for result in function(tensor), sa.jit(function)(tensor):
        assert_same_pattern(result, tensor)
        assert result.values.tolist() == [2, 4, 6]


@pytest.mark.parametrize("kind", [sp.csr_array, sp.coo_matrix, sp.dia_array])
def test_scipys_multiply(kind):
    (tensor, a), b = sparse(4, 5), array(4, 5, density=0.7, seed=1)
    for other, dense in (tensor, a), (tensor[:1], a[:1]), (tensor.asformat("dense"), a):
        assert np.array_equal(kind(b).multiply(other).toarray(), dense * b)
    assert sp.eye_array(200_000, format="csr").multiply(sa.eye(200_000) * 3).sum() == 600_000
    with pytest.raises(TypeError, match="to_scipy"):
        sp.csr_array(b).maximum(tensor)


def test_numpys_tests_of_equality():
    (tensor, a), huge = sparse(4, 5), hypersparse()
    assert np.array_equal(tensor, tensor) and np.array_equal(a, tensor) and np.array_equal(tensor, sp.coo_array(a))
    assert np.array_equal(huge, huge.asformat("coo")) and not np.array_equal(huge, huge * 2)
    assert not np.array_equal(tensor, tensor.T) and not np.array_equal(tensor, "text")
    assert np.array_equiv(tensor[:1], np.stack([a[0]] * 2)) and not np.array_equal(tensor[:1], a[0])
    repeated = sa.from_coo([[0, 0]], [1.0, 2.0], shape=(2,), duplicates="keep")
    assert np.array_equal(repeated, [3, 0]) and np.array_equal(sa.Parameter(a), tensor)
    tensor.values[0] = np.nan
    assert not np.array_equal(tensor, tensor) and np.array_equal(tensor, tensor, equal_nan=True)
    with pytest.raises(TypeError, match="traced"):
        sa.jit(lambda x: x * np.array_equal(x, x))(a)
    with pytest.raises(TypeError, match="never made dense"):
        np.isclose(tensor, a)


def test_a_dtype_is_not_taken_for_keepdims():
    tensor, a = sparse(4, 5, dtype=np.float32)
    for mistake in lambda: tensor.sum(0, np.float64), lambda: sa.mean(a, 0, "f8"), lambda: tensor.max(0, np.empty(5)):
        with pytest.raises(TypeError, match="keepdims must be True or False"):
            mistake()
    with pytest.raises(TypeError, match="no order"):
        sa.norm(a, None, 1)
    assert_matches(np.sum(tensor, 0, np.float64), a.sum(0, np.float64))
    assert_matches(tensor.mean(1, dtype="float64"), a.mean(1, np.float64))
