"""SciPy's methods and functions, against SciPy's own results."""

import numpy as np
import pytest
import scipy.sparse as sp
from samples import HUGE, array, assert_matches, hypersparse, sparse

import sparsa as sa

# Each takes the module, a 4 x 6 matrix, and a dense one of that shape.
CALLS = {
    "conversions": lambda m, A, x: (A.toarray(), A.tocsc(), A.tocoo(), A.tobsr((2, 3)), A.reshape(3, 8, order="F")),
    "arrays": lambda m, A, x: (
        A.tocsr().data,
        *(i.astype(int) for B in (A.tocsr(), A.tocsc()) for i in (B.indices, B.indptr)),
    ),
    "arithmetic": lambda m, A, x: (
        A.multiply(x),
        A.power(-1.0),
        A.maximum(1),
        A.minimum(-A),
        A.tanh(),
        round(A / 7, 1),
    ),
    "parts": lambda m, A, x: ((A * 1j).imag, (A * (2 + 1j)).real, (A * 1j).conjugate(), A.max(1, explicit=True)),
    "diagonals": lambda m, A, x: (
        A.diagonal(),
        A.diagonal(k=3),
        A.diagonal(-1),
        A.diagonal(9),
        A.trace(1),
    ),
    "blocks": lambda m, A, x: (m.kron(A, A.T), m.kron(x, A), m.block_diag([A, x, A.T])),
}


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("name", CALLS)
def test_scipys_spellings_give_scipys_answers(name):
    (tensor, a), x, function = sparse(4, 6), array(4, 6), CALLS[name]
    wanted = [own.toarray() if sp.issparse(own) else own for own in function(sp, sp.csr_array(a), x)]
    for found in function(sa, tensor, x), sa.jit(lambda A, x: function(sa, A, x))(tensor, x):
        for result, expected in zip(found, wanted, strict=True):
            assert_matches(result, expected)


@pytest.mark.parametrize("format", ["coo", "csc", "ell", "dia", "bsr(2,2)", "dense"])
def test_any_format_will_do(format):
    tensor, a = sparse(4, 6, format=format)
    assert_matches(tensor.diagonal(1), a.diagonal(1))
    assert_matches(sa.kron(tensor, tensor), np.kron(a, a))
    assert_matches(sa.block_diag([tensor, 5]), sp.block_diag([a, [[5]]]).toarray())
    assert not np.shares_memory(tensor.toarray(), tensor.values)


@pytest.mark.parametrize(("left", "right"), [((3,), (2, 3, 4)), ((2, 2, 3), (4, 3, 2)), ((2, 2, 3), (3,))])
def test_products_at_any_rank(left, right):
    (A, a), (B, b) = sparse(*left), sparse(*right, seed=1)
    assert_matches(A.dot(B), a.dot(b))
    assert type(A.dot(b)) is np.ndarray
    assert_matches(sa.jit(lambda A, b: A.dot(b))(A, b), a.dot(b))
    assert_matches(sa.kron(A, B), np.kron(a, b))
    assert_matches(A.tensordot(B, 0), np.tensordot(a, b, 0))


def test_a_diagonal_of_other_axes_and_a_traced_offset():
    tensor, a = sparse(3, 2, 4, dtype=np.int8)
    assert_matches(sa.diagonal(tensor, 1, 2, 0), a.diagonal(1, 2, 0))
    assert_matches(sa.trace(a * 30, 0, 0, 2), (a * 30).trace(0, 0, 2))
    diagonal, (matrix, m) = sa.jit(sa.diagonal), sparse(4, 6, density=0.8)
    for offset in range(-5, 8):
        assert_matches(diagonal(matrix, offset), m.diagonal(offset))
        assert_matches(sa.diagonal(m.T, offset), m.T.diagonal(offset))


def test_huge_shapes_cost_only_their_entries():
    huge = hypersparse()
    assert (huge @ huge).trace() == 12 and huge.trace(2) == 1 and huge.row.tolist() == [5, 5, HUGE - 1]
    assert sa.kron(huge, sa.eye(2)).nnz == sa.block_diag([huge, huge], "dcsr").nnz == 6
    with pytest.raises(MemoryError):
        huge.toarray()


def test_gradients():
    (A, a), (B, b), weights = sparse(3, 3), sparse(2, 2, density=0.9), array(6, 6)

    def loss(A):
        return (sa.kron(A, B) * weights).sum() + sa.block_diag([B, A]).sum() * 2 + sa.trace(A) * 5 + A.toarray()[0, 1]

    expected = (
        np.einsum("ikjl,kl->ij", weights.reshape(3, 2, 3, 2), b) + 2 + 5 * np.eye(3) + np.outer([1, 0, 0], [0, 1, 0])
    )
    assert_matches(sa.grad(loss)(A), np.where(a, expected, 0))
    values = pytest.importorskip("torch").tensor(A.values, requires_grad=True)
    loss(A.with_values(values)).backward()
    assert np.allclose(values.grad, expected[a != 0])


def test_the_values_are_shared_and_the_indices_are_safe():
    tensor, a = sparse(4, 6)
    tensor.data *= 2
    assert np.array_equal(sp.csr_array((tensor.data, tensor.indices, tensor.indptr), tensor.shape).toarray(), 2 * a)
    assert tensor.tocsr() is tensor and tensor.tolil().format == "lil" and not hasattr(tensor.tocoo(), "indptr")
    with pytest.raises(ValueError, match="read-only"):
        tensor.indices[0] = 99
    assert not sa.from_padded([[1, 1]], shape=(1, 2)).has_canonical_format and tensor.tocoo().has_canonical_format


def test_a_small_tensor_prints_its_entries():
    tensor = sa.asarray(np.array([[0.1, 0], [0, -3]], np.float32), "csr")
    assert str(tensor) == f"{tensor}" == f"{tensor!r}\n  (0, 0)  0.1\n  (1, 1)  -3.0"
    assert str(sa.asarray([1, 2])).endswith("\n[1 2]") and str(sa.eye(51)) == repr(sa.eye(51))
    assert f"{sa.asarray(2.345):.1f}" == "2.3" and round(sa.asarray(2.5)) == 2


def test_another_class_gets_its_turn():
    class Other:
        def __rmatmul__(self, matrix):
            return "reflected"

    assert sa.eye(2) @ Other() == "reflected"
    with pytest.raises(sa.SparsaError, match="of type Other"):
        sa.eye(2) + Other()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda A: A.tensordot(np.ones((1, 3)), 1), "not aligned"),
        (lambda A: A.tensordot(A, ([0, 1], [0])), "same length"),
        (lambda A: A.tensordot(A, ([0, 0], [0, 1])), "twice"),
        (lambda A: A[0].diagonal(), "two dimensions"),
        (lambda A: A[0].tocsc(), "format of matrices"),
        (lambda A: A.diagonal(0.5), "integer"),
        (lambda A: sa.block_diag([]), "at least one"),
        (lambda A: sa.block_diag([A, np.ones((1, 1, 1))]), "block 1 has 3"),
        (lambda A: A.power(0), r"A \*\* n"),
        (lambda A: A.resize(2, 2), "from_coo"),
        (lambda A: setattr(A, "data", A.data + 1), "with_values"),
    ],
)
def test_an_error_names_its_cause(mistake, message):
    with pytest.raises(sa.SparsaError, match=message):
        mistake(sparse(3, 3)[0])
