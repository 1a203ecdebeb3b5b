import numpy as np
import pytest
from samples import array, assert_matches, assert_same_pattern, csr, sparse

import sparsa as sa


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dcsr", "ell", "dia", "bsr(4,2)", "hyb(2)", "row_sparse"])
def test_products_with_arrays_on_either_side(format):
    tensor, a = sparse(13, 11, format=format)
    assert_matches(tensor @ array(11), a @ array(11))
    assert_matches(tensor @ array(11, 19), a @ array(11, 19))
    assert_matches(array(5, 13) @ tensor, array(5, 13) @ a)


@pytest.mark.parametrize(
    ("left", "right"),
    [((6,), (6,)), ((6,), (2, 6, 5)), ((2, 4, 6), (6,)), ((2, 4, 6), (2, 6, 5)), ((1, 4, 6), (3, 2, 6, 5))],
)
def test_matmul_takes_vectors_and_broadcasts_batches(left, right):
    (first, a), (second, b) = sparse(*left), sparse(*right, seed=1)
    for operands in (first, b), (a, second), (first, second):
        assert_matches(sa.matmul(*operands), a @ b)


def test_dense_products_with_ragged_tiles():
    for rows, depth, columns in (1, 1, 1), (7, 1030, 21), (301, 9, 21):
        a, b = array(rows, depth, dtype="f4"), array(depth, columns, dtype="f4")
        assert_matches(sa.matmul(a, b), a @ b)


@pytest.mark.parametrize(
    ("spec", "kinds"),
    [
        ("ij,jk", "sd"),
        ("ji", "s"),
        ("jA,jk", "sd"),
        ("ij,ij", "ss"),
        ("...j,jk->...k", "sd"),
        ("i...,i...", "sd"),
        ("iij->j", "s"),
        ("ii,ij->ij", "sd"),
        ("i,j->ij", "ss"),
        ("ijk->kij", "s"),
        ("ijk,jr,kr->ir", "sdd"),
        ("ij,jk,kl->il", "sss"),
        ("ij,jk,ki->", "sss"),
        ("i,ij,jk,k", "dssd"),
        ("ij,ik,kj->ij", "sss"),
    ],
)
def test_einsum(spec, kinds):
    terms = spec.partition("->")[0].replace("...", "xy").split(",")
    pairs = [sparse(*(3 + ord(index) % 4 for index in term), density=0.6, seed=n) for n, term in enumerate(terms)]
    operands = [pair[kind == "d"] for pair, kind in zip(pairs, kinds)]
    assert_matches(sa.einsum(spec, *operands), np.einsum(spec, *(values for _, values in pairs)))


def test_einsum_takes_scalars_and_stretches_size_one():
    tensor, a = sparse(4, 5)
    assert_matches(sa.einsum(",ij,ij->i", 2.0, tensor, array(1, 5)), 2 * (a * array(1, 5)).sum(1))


def test_a_chain_is_ordered_to_avoid_a_dense_temporary():
    size = 400_000  # the outer product of the first two would take over a terabyte
    x = array(size)
    assert_matches(sa.einsum("i,j,jk,k->i", x, x, sa.eye(size), x), x * (x @ x))


def test_a_sampled_product_has_the_pattern():
    tensor, a = sparse(9, 7)
    q, k = array(9, 2, 20), array(7, 2, 20)
    result = sa.einsum("ij,id,jd->ij", tensor, q[:, 0], k[:, 0])
    assert_same_pattern(result, tensor)
    assert_matches(result, a * (q[:, 0] @ k[:, 0].T))
    heads = sa.einsum("ij,ihd,jhd->ijh", tensor, q, k)
    assert heads.format == "(i, j, h) -> (i: dense, j: compressed, h: dense)"
    assert_matches(heads, np.einsum("ij,ihd,jhd->ijh", a, q, k))


@pytest.mark.parametrize(
    ("text", "oracle"),
    [
        ("Y[i,k] = s * A[i,j] * X[j,k] + 3 * X[i,k]", lambda a, x: 0.5 * a @ x + 3 * x),
        ("Y[i,k] = s * tanh(sum(j, A[i,j] * X[j,k]))", lambda a, x: 0.5 * np.tanh(a @ x)),
        ("Y[i,k] = max(j, A[i,j] * X[j,k]) - s", lambda a, x: (a[:, :, None] * x).max(1) - 0.5),
        ("y[i] = s * abs(A[i,j]) + X[i,k]", lambda a, x: 0.5 * abs(a.sum(1)) + x.sum(1)),
        ("Y[i,j] = A[i,j] * (i > j) * s * X[j,k]", lambda a, x: np.tril(a, -1) * 0.5 * x.sum(1)),
    ],
)
def test_index_notation(text, oracle):
    (tensor, a), x = sparse(6, 6), array(6, 3)
    assert_matches(sa.compute(text, A=tensor, X=x, s=0.5), oracle(a, x))


def test_shape_gives_the_sizes_that_no_operand_does():
    assert_matches(sa.compute("Y[i,j] = 10 * i + j", shape=(2, np.int64(3))), [[0, 1, 2], [10, 11, 12]])


def test_absent_entries_hide_infinity_and_nan():
    tensor = csr([[0, 0, 2], [0, 0, 0]])
    for format in "csr", "csc", "coo", "ell", "hyb(1)":
        assert_matches(tensor.asformat(format) @ np.array([np.inf, np.nan, 1]), [2.0, 0])
    assert_matches(tensor * np.array([np.inf, np.nan, 1]), [[0, 0, 2.0], [0, 0, 0]])
    assert_matches(sa.einsum("ij,jk,k->i", tensor, np.full((3, 2), np.inf), np.ones(2)), [np.inf, 0])


def test_a_stored_zero_does_not_hide_infinity():
    assert_matches(csr([[0, 3]]).asformat("bsr(1,2)", fill=True) @ np.array([np.inf, 5]), [np.nan])


@pytest.mark.parametrize("shape", [(1, 2), (2, 1), (1, 1)])
def test_a_stretched_absent_entry_hides_infinity(shape):
    assert_matches(csr(np.zeros(shape)) * np.full((2, 2), np.inf), np.zeros((2, 2)))
