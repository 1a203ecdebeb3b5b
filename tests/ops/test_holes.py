"""What a block, a diagonal or a dense row adds to a tensor is absent, unless it is filled."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import sparsa as sa

FORMATS = ["bsr(2,2)", "bsr(4,16)", "dia", "row_sparse", "(i, j) -> (j // 2: compressed, i: compressed, j % 2: dense)"]
RNG = np.random.default_rng(0)
STORED = RNG.random((10, 18)) < 0.2
STORED[3] = STORED[:, 5] = False
DENSE = np.where(STORED, RNG.normal(size=STORED.shape), 0)
CSR = sa.asarray(DENSE, "csr")


def softmax(dense):
    powers = np.where(STORED, np.exp(dense), 0)
    return powers / np.maximum(powers.sum(axis=1, keepdims=True), 1e-300)


def assert_has_the_entries(tensor, expected):
    assert sorted(map(tuple, tensor.coords.T)) == sorted(map(tuple, np.argwhere(STORED)))
    assert tensor.nnz == STORED.sum() and np.allclose(tensor.to_numpy(), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_every_way_into_a_format_keeps_the_entries(format):
    made = [
        CSR.asformat(format),
        CSR.asformat("bsr(3,3)").asformat(format),
        sa.asarray(DENSE, format),
        sa.from_coo(CSR.coords, CSR.values, shape=CSR.shape, format=format),
        sa.jit(lambda A: A.asformat(format))(CSR),
        sa.compute("B[i,j] = A[i,j]", A=CSR, format=format),
        pickle.loads(pickle.dumps(CSR.asformat(format))),
    ]
    for tensor in made:
        assert tensor.format == format and tensor.asformat(format) is tensor
        assert_has_the_entries(tensor, DENSE)


@pytest.mark.parametrize("format", FORMATS)
def test_operators_do_not_see_holes(format):
    A, x = CSR.asformat(format), np.ones((18, 3))
    x[5] = np.inf
    assert np.allclose(A @ x, DENSE @ np.ones((18, 3))) and np.allclose(A @ x[:, 0], DENSE.sum(axis=1))
    assert_has_the_entries(sa.softmax(A, axis=1), softmax(DENSE))
    assert_has_the_entries(A + sa.asarray(DENSE, format), 2 * DENSE)
    assert_has_the_entries(sa.grad(lambda A: sa.sum(A * A))(A), 2 * DENSE)
    largest = np.where(STORED.any(axis=1), np.where(STORED, DENSE, -np.inf).max(axis=1), 0)
    assert np.allclose(sa.asarray(sa.max(A, axis=1, stored=True)).to_numpy(), largest)
    assert np.allclose(sa.jit(lambda A: sa.mean(A.values))(A), DENSE[STORED].mean())
    A *= 3
    assert_has_the_entries(A, 3 * DENSE)


def test_batched_attention_under_blocks_with_holes():
    q, k, v = (RNG.normal(size=(2, n, 4)) for n in (10, 18, 18))

    @sa.jit
    def attend(mask, q, k, v):
        return sa.einsum("hij,hjd->hid", sa.softmax(sa.einsum("ij,hid,hjd->hij", mask, q, k), axis=2), v)

    expected = [softmax(q[head] @ k[head].T) @ v[head] for head in range(2)]
    assert np.allclose(attend(CSR.pattern.asformat("bsr(4,4)"), q, k, v), expected)


@pytest.mark.parametrize(
    "convert", [lambda A: A.asformat("bsr(2,2)", fill=True), sa.jit(lambda A: A.asformat("bsr(2,2)", fill=True))]
)
def test_fill_stores_what_scipy_would(convert):
    expected = sp.bsr_array(DENSE, blocksize=(2, 2))
    for filled in convert(CSR), convert(CSR.asformat("bsr(2,2)")), sa.asarray(expected):
        assert filled.nnz == expected.nnz and np.array_equal(filled.to_numpy(), DENSE)
        assert filled.asformat("csr").nnz == expected.nnz


def test_other_libraries_get_zeros_in_the_holes_and_files_do_not(tmp_path):
    A = CSR.asformat("bsr(2,2)") * 1.0
    assert A.to_scipy().format == "bsr" and np.array_equal(A.to_scipy().toarray(), DENSE)
    assert np.array_equal(CSR.asformat("dia").to_scipy().toarray(), DENSE)
    assert np.array_equal(A.to_torch().to_dense(), DENSE)
    sa.write(tmp_path / "a.npz", A)
    assert_has_the_entries(sa.read(tmp_path / "a.npz"), DENSE)


def test_integer_dot_products_skip_holes():
    w = sa.asarray(np.where(STORED, 3, 0).astype(np.int8), "bsr(16,4)")
    w += w  # a kernel leaves anything in the holes
    x = RNG.integers(256, size=(5, 18), dtype=np.uint8)
    dots = sa.Schedule().reorder("m", "n_0", "c_0", "n_1", "c_1").tensorize("n_1", "dot_uint8_int8")
    y = sa.compute("Y[m,n] = x[m,c] * w[n,c]", x=x, w=w, schedule=dots)
    assert np.array_equal(y, x.astype(np.int32) @ np.where(STORED, 6, 0).T)


def test_a_product_that_is_built_in_dense_rows_keeps_its_entries():
    product = sa.einsum("ij,jk->ik", CSR, sa.eye(18), format="row_sparse")
    assert product.format == "row_sparse"
    assert_has_the_entries(product, DENSE)
