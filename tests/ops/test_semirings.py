import numpy as np
import pytest
import scipy.sparse.csgraph
from samples import HUGE, array, assert_matches, csr, entries, hypersparse, sparse

import sparsa as sa


def min_plus(a, b):
    """Of arrays in which infinity stands for what is absent."""
    return (a[:, :, None] + b).min(axis=1)


def distances(a):
    return np.where(a == 0, np.inf, a)


@pytest.mark.parametrize(
    "semiring",
    [
        "min_plus",
        sa.Semiring(sa.minimum, sa.add),
        sa.Semiring(np.minimum, np.add),
        sa.Semiring("min", lambda a, b: a + b),
    ],
)
def test_every_spelling_gives_the_same_product(semiring):
    (tensor, a), x = sparse(9, 7), array(7, 21)
    assert semiring in ("min_plus", sa.Semiring("min", "plus"))
    assert_matches(sa.matmul(tensor, x, semiring=semiring), min_plus(distances(a), x))


def test_a_stored_zero_is_a_term_and_an_absent_entry_is_not():
    tensor = sa.from_coo([[0, 0, 2], [0, 1, 1]], [0.0, 5.0, -1.0], shape=(3, 3), format="csr")
    assert_matches(sa.matmul(tensor, np.array([2, 1, np.nan]), semiring="min_plus"), [2, np.inf, 0])
    assert entries(sa.matmul(tensor, tensor, semiring="min_plus")) == {(0, 0): 0, (0, 1): 5}


def test_a_dense_format_holds_the_identity():
    (left, a), (right, b) = sparse(9, 7), sparse(7, 8)
    result = sa.einsum("ij,jk->ik", left, right, format="dense", semiring="min_plus")
    assert_matches(result, min_plus(distances(a), distances(b)))


def test_repeated_products_find_shortest_paths():
    a = abs(array(30, 30, density=0.1, dtype="i4"))
    tensor, infinity = sa.asarray(a, "csr"), np.iinfo("i4").max
    found = np.where(np.arange(30) == 0, 0, infinity).astype("i4")
    for _ in range(30):
        found = sa.compute("d[j] += d[i] * A[i,j]", d=found, A=tensor, semiring="min_plus")
    expected = scipy.sparse.csgraph.dijkstra(a, indices=0)
    assert_matches(found, np.minimum(expected, infinity).astype("i4"))


def test_a_product_written_in_python():
    a, b = array(5, 7), array(7, 18)
    result = sa.matmul(a, b, semiring=sa.Semiring(sa.add, lambda x, y: abs(x - y) / 2))
    assert_matches(result, abs(a[:, :, None] - b).sum(axis=1) / 2)


def test_counting_common_neighbours_under_a_mask():
    tensor, a = sparse(12, 12, dtype=bool)
    counts = sa.einsum("ij,ik,kj->ij", tensor, tensor, tensor, semiring="plus_pair")
    assert counts.nnz == tensor.nnz
    assert_matches(counts, a * (a.astype(int) @ a.astype(int)))


@pytest.mark.parametrize(
    ("name", "function"), [("bor", np.bitwise_or), ("band", np.bitwise_and), ("bxor", np.bitwise_xor)]
)
def test_sets_of_bits(name, function):
    (tensor, a), bits = sparse(9, 7), array(7, 5, dtype="i8").view("u8")
    expected = [function.reduce(bits[row != 0]) for row in a]
    assert_matches(sa.matmul(tensor.pattern, bits, semiring=f"{name}_second"), expected)


def test_a_single_element_that_is_broadcast_can_be_absent():
    for value, expected in (0, np.inf), (2, 3.0):
        assert_matches(sa.einsum("ij,ij->i", csr([[value]]), np.ones((2, 2)), semiring="min_plus"), [expected] * 2)


def test_sums_of_bytes_are_exact():
    assert_matches(sa.matmul(np.int8([[100]]), np.int8([[100]]), semiring="max_plus"), np.int32([[200]]))


def test_each_repeat_is_a_term():
    tensor = sa.from_coo([[0, 0, 1], [1, 1, 0]], [5.0, 3.0, 1.0], shape=(2, 2), duplicates="keep")
    assert_matches(sa.matmul(tensor, np.array([10.0, 20]), semiring="min_plus"), [23.0, 11])


def test_a_hypersparse_product():
    result = sa.matmul(hypersparse(), hypersparse(), semiring="max_plus")
    assert entries(result) == {(5, 5): 5, (HUGE - 1, 7): 4, (HUGE - 1, HUGE - 1): 5}


@pytest.mark.parametrize("dtype", ["f8", "f2"])
@pytest.mark.parametrize("format", ["csr", "dense"])
def test_tied_paths_share_the_gradient(dtype, format):
    a, b = (sa.asarray(np.array(x, dtype), format) for x in ([[0.1, 700, 900]], [[700], [0.1], [1]]))
    found = sa.grad(lambda a, b: sa.sum(sa.matmul(a, b, semiring="min_plus")))(a, b)
    assert_matches(found, np.array([[0.5, 0.5, 0]], dtype))


def test_autograd_passes_through():
    torch = pytest.importorskip("torch")
    (tensor, a), x = sparse(9, 7, density=0.7), torch.rand(7, 4, dtype=torch.float64, requires_grad=True)
    expected = (torch.tensor(distances(a))[:, :, None] + x).amin(1)
    result = sa.matmul(tensor, x, semiring="min_plus")
    assert torch.equal(result, expected)
    assert torch.allclose(*(torch.autograd.grad(y[2:].square().sum(), x)[0] for y in (result, expected)))


def test_in_index_notation_a_sum_leaves_out_what_is_absent():
    (left, a), (right, b) = sparse(8, 8, density=0.2), sparse(8, 8, density=0.2, seed=1)
    result = sa.compute("C[i,k] = A[i,k] + A[i,j] * B[j,k]", A=left, B=right, semiring="min_plus")
    expected = np.minimum(distances(a), min_plus(distances(a), distances(b)))
    assert entries(result) == {tuple(place): expected[tuple(place)] for place in np.argwhere(expected < np.inf)}


def test_subscripts_keep_their_own_arithmetic():
    x, w, ids = array(12), array(3), np.array([2, 0, 2])
    dilated = sa.compute("y[i] = x[2*i+k] * w[k]", x=x, w=w, shape=5, semiring="max_plus")
    assert_matches(dilated, [(x[2 * i : 2 * i + 3] + w).max() for i in range(5)])
    least = sa.compute("y[ids[b]] += w[b] * 1", w=w, ids=ids, shape=3, semiring="min_plus")
    assert_matches(least, [w[1] + 1, np.inf, min(w[0], w[2]) + 1])


def test_a_stencil_takes_only_the_cells_that_are_there():
    (tensor, v), w = sparse(15, density=0.3), array(3)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(distances(v), 1, constant_values=np.inf), 3)
    result = sa.compute("y[x] = V[x+a-1] * w[a]", V=tensor, w=w, format="dense", semiring="min_plus")
    assert_matches(result, (windows + w).min(axis=1))
    result = sa.compute("y[x] = min(a, V[x+a-1] * w[a], stored=True, initial=9)", V=tensor, w=np.ones(3))
    assert_matches(result, windows.min(axis=1, initial=9))


@pytest.mark.parametrize(
    "add", [sa.subtract, sa.divide, np.power, "first", np.sin, sa.exp, lambda a, b: (a + b) / 2, 3]
)
def test_a_sum_that_is_no_monoid_is_refused(add):
    with pytest.raises(sa.SparsaError, match="monoid"):
        sa.Semiring(add, sa.add)


@pytest.mark.parametrize(
    ("semiring", "kind", "words"),
    [
        ("minus_times", ValueError, "monoid"),
        ("tropical", ValueError, "unknown semiring 'tropical'"),
        ("min_sin", ValueError, "two operands"),
        ((sa.minimum, sa.add), TypeError, "not tuple"),
        ("bor_times", TypeError, "bitwise_or is not defined for float64"),
    ],
)
def test_a_bad_semiring_is_refused(semiring, kind, words):
    with pytest.raises(kind, match=words) as caught:
        sa.matmul(csr([[1]]), np.ones(1), semiring=semiring)
    assert isinstance(caught.value, sa.SparsaError)


def test_integer_infinity_does_not_wrap_however_the_product_is_written():
    infinity, semiring = np.iinfo(np.int64).max, sa.Semiring(sa.minimum, lambda a, b: b + a)
    A = sa.asarray([[1, 0], [0, 2]], "csr")
    assert sa.matmul(A, np.array([infinity, 1]), semiring=semiring).tolist() == [infinity, 3]
