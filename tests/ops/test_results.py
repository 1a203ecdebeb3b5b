"""The formats of results, and `out=`."""

import numpy as np
import pytest
import scipy.sparse
from samples import array, assert_matches, sparse

import sparsa as sa


@pytest.mark.parametrize(
    ("left", "right", "expected"), [("csr", "csr", "csr"), ("csc", "csc", "csc"), ("dcsr", "dcsr", "dcsr")]
)
def test_a_new_pattern_follows_the_operands_format(left, right, expected):
    (first, a), (second, b) = sparse(8, 8, format=left), sparse(8, 8, format=right, seed=1)
    for result, values in (first + second, a + b), (first * second, a * b), (first @ second, a @ b):
        assert result.format == expected
        assert_matches(result, values)


@pytest.mark.parametrize("format", ["dense", "csc", "coo", "ell", "dia", "bsr(2,2)", "row_sparse", "hyb"])
def test_a_result_in_the_format_asked_for(format):
    (first, a), (second, b) = sparse(7, 9), sparse(9, 5)
    result = sa.einsum("ij,jk->ik", first, second, format=format)
    assert isinstance(result, np.ndarray) if format == "dense" else result.format == format
    assert_matches(result, a @ b)


def test_a_sparse_product_has_scipys_index_arrays():
    first, second = sa.random(300, 200, 0.03, rng=0), sa.random(200, 5000, 0.01, rng=1)
    result, expected = (first @ second).to_scipy(), (first.to_scipy() @ second.to_scipy()).sorted_indices()
    assert np.array_equal(result.indptr, expected.indptr) and np.array_equal(result.indices, expected.indices)
    assert_matches(result.data, expected.data)


OUTS = {
    "plain": lambda: np.full((6, 4), np.nan),
    "Fortran": lambda: np.full((6, 4), np.nan, order="F"),
    "strided": lambda: np.full((6, 8), np.nan)[::-1, ::2],
    "byte-swapped": lambda: np.full((6, 4), np.nan, ">f8"),
    "wider": lambda: np.full((6, 4), np.nan, complex),
}


@pytest.mark.parametrize("kind", OUTS)
@pytest.mark.parametrize("format", ["csr", "csc"])
def test_out_is_overwritten_and_returned(kind, format):
    (tensor, a), out = sparse(6, 5, format=format), OUTS[kind]()
    assert sa.matmul(tensor, array(5, 4), out=out) is out
    assert np.array_equal(out, a @ array(5, 4))


def test_out_may_overlap_an_operand():
    (tensor, a), x = sparse(6, 6), array(7, 4)
    expected = a @ x[:6]
    assert_matches(sa.matmul(tensor, x[:6], out=x[1:]), expected)
    assert_matches(sa.einsum("ij->ji", a, out=a), tensor.to_numpy().T)


def test_out_may_overlap_a_tensors_values():
    tensor = sa.from_coo([[0, 1, 2], [2, 0, 1]], [1.0, 2, 3], shape=(3, 3)).T
    assert_matches(sa.matmul(tensor, np.array([1.0, 10, 100]), out=tensor.values), [20.0, 300, 1])


def test_adding_to_out_or_to_an_operand():
    (tensor, a), x, y = sparse(6, 5), array(5), array(6)
    assert_matches(sa.compute("y[i] += A[i,j] * x[j]", A=tensor, x=x, y=y), array(6) + a @ x)
    assert_matches(y, array(6))
    sa.compute("y[i] += A[i,j] * x[j]", A=tensor, x=x, out=y)
    assert_matches(y, array(6) + a @ x)


def test_a_sparse_result_goes_to_an_array_or_to_the_same_pattern():
    tensor, a = sparse(6, 5)
    assert_matches(sa.einsum("ij,j->ij", tensor, array(5), out=np.full((6, 5), np.nan)), a * array(5))
    assert sa.einsum("ij,j->ij", tensor, array(5), out=tensor) is tensor
    assert_matches(tensor, a * array(5))


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros((5, 6)), ValueError, r"out has shape \(5, 6\).*\(6, 5\)"),
        (np.zeros((6, 5), "f4"), TypeError, "float32.*float64"),
        (np.broadcast_to(0.0, (6, 5)), ValueError, "read-only"),
        (sparse(6, 5, seed=1)[0], ValueError, "pattern"),
        (sparse(6, 5)[0].pattern, ValueError, "read-only"),
        (scipy.sparse.eye_array(6, 5), TypeError, "out must be"),
    ],
)
def test_a_wrong_out_is_refused(out, error, message):
    with pytest.raises(error, match=message):
        sa.einsum("ij,j->ij", sparse(6, 5)[0], array(5), out=out)


@pytest.mark.parametrize("make", [lambda: np.zeros(12)[::2], lambda: np.zeros(6, ">f8")])
def test_out_may_be_a_dense_tensor_on_any_array(make):
    (tensor, a), memory = sparse(6, 5), make()
    out = sa.asarray(memory)
    assert sa.matmul(tensor, array(5), out=out) is out
    assert_matches(out, a @ array(5))
    assert np.array_equal(memory, a @ array(5))


def test_a_dense_tensor_without_values_is_refused_as_out():
    with pytest.raises(ValueError, match="read-only"):
        sa.matmul(array(6, 5), array(5), out=sa.asarray(array(6)).pattern)


def test_a_dense_tensor_on_a_strided_array_stays_shared():
    memory = array(4, 2)
    column = sa.asarray(memory[:, 0])
    scaled = sa.jit(lambda x: column * x)
    scaled(2.0)
    memory += 1
    column.to_numpy()[0] = 9
    assert memory[0, 0] == 9
    assert_matches(scaled(2.0), memory[:, 0] * 2)
