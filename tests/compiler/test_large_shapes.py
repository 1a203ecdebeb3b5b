"""Work follows the entries and not the shape, and what cannot fit is refused with its size."""

import numpy as np
import pytest
import scipy.special
from processes import finish, start
from samples import HUGE, assert_matches, entries, hypersparse, sparse

import sparsa as sa

LAST = HUGE - 1


@pytest.mark.parametrize("format", ["dcsr", "coo"])
def test_hypersparse_operands(format):
    tensor, vector = hypersparse(format), sa.from_coo([[5, 7]], [1.0, 10.0], shape=(HUGE,))
    assert entries(tensor + tensor.T) == {(5, 7): 1, (7, 5): 1, (5, LAST): 5, (LAST, 5): 5}
    assert entries(tensor @ tensor) == {(5, 5): 6, (LAST, 7): 3, (LAST, LAST): 6}
    assert entries(tensor @ vector) == {(5,): 10, (LAST,): 3}
    assert entries(sa.einsum("ij->i", tensor, format="csf")) == {(5,): 3, (LAST,): 3}
    assert (tensor.sum(), tensor.min(), tensor.min(stored=True)) == (6, 0, 1)


@pytest.mark.parametrize("format", ["dcsr", "coo"])
def test_hypersparse_softmax(format):
    assert_matches(sa.softmax(hypersparse(format), 1).values, [*scipy.special.softmax([1, 2]), 1])


def _symmetric(A, xp):
    scale = xp.where((sums := xp.sum(A, axis=1)) > 0, sums, 1) ** -0.5
    return scale[:, None] * A * scale[None, :]


NORMALISATIONS = {
    "rows": lambda A, xp: A / (xp.sum(A, axis=1, keepdims=True) + 1),
    "columns": lambda A, xp: A * xp.exp(-xp.max(A, axis=0)),
    "symmetric": _symmetric,
    "squares": lambda A, xp: A * xp.sum(xp.sum(A, axis=0) ** 2),
}


@pytest.mark.parametrize(("name", "format"), [*zip(NORMALISATIONS, ["dcsr", "coo", "dcsc", "dcsr"])])
def test_a_program_keeps_no_dense_temporary_beside_a_hypersparse_matrix(name, format):
    places, values, f = ([0, 0, 1, 2, 2], [1, 2, 0, 0, 2]), np.array([1.0, 3, 2, 4, 5]), NORMALISATIONS[name]

    def expected(values):
        a = np.zeros((3, 3))
        a[places] = values
        return f(a, np)[places]

    A = sa.from_coo(np.array(places) * 10**11, values, shape=(HUGE, HUGE), format=format)
    result, gradient = sa.jit(lambda A: (f(A, sa), sa.grad(lambda A: sa.sum(f(A, sa) ** 2))(A)))(A)
    slopes = [((expected(values + h) ** 2).sum() - (expected(values - h) ** 2).sum()) / 2e-6 for h in 1e-6 * np.eye(5)]
    np.testing.assert_allclose(result.asformat("dcsr").values, expected(values))
    np.testing.assert_allclose(gradient.asformat("dcsr").values, slopes, rtol=1e-5, atol=1e-8)


def test_absent_rows_count_in_a_sum_that_does_not_vanish_there():
    A = sa.from_coo([[5, 5, 7], [7, 9, 5]], [1.0, 3, 2], shape=(10**9, 10**9), format="dcsr")
    assert sa.jit(lambda A: (sa.sum(sa.sum(A, axis=1) + 1), sa.min(sa.sum(A, axis=1) + 1)))(A) == (10**9 + 6, 1)


def test_fibres_are_normalised_with_no_dense_matrix_of_norms():
    T = sa.from_coo([[5, 5, 7], [7, 7, 5], [1, 2, 3]], [3.0, 4, 1], shape=(10**6,) * 3, format="csf")
    assert sa.jit(lambda T: T / (sa.norm(T, axis=2, keepdims=True) + 3))(T).values.tolist() == [0.375, 0.5, 0.25]


@pytest.mark.parametrize("spacing", [10**7 + 1, 2**32])
def test_a_hashed_workspace_agrees_with_the_product_of_the_used_columns(spacing):
    (first, a), (second, b) = sparse(20, 30), sparse(30, 200)
    spread = sa.from_coo(second.coords * [[1], [spacing]], second.values, shape=(30, 200 * spacing))
    result = first @ spread
    rows, columns = np.nonzero(abs(a) @ abs(b))
    assert np.array_equal(result.coords, [rows, columns * spacing])
    assert_matches(result.values, (a @ b)[rows, columns])


def test_a_narrow_index_does_not_narrow_the_result():
    narrow = sa.eye(3).asformat("(i, j) -> (i: dense, j: compressed(index=8))")
    assert entries(narrow @ sa.from_coo([[2], [LAST]], [4.0], shape=(3, HUGE))) == {(2, LAST): 4}


@pytest.mark.parametrize(
    "compute",
    [
        lambda: sa.exp(hypersparse()),
        lambda: hypersparse() + 1,
        lambda: hypersparse().sum(1),
        lambda: sa.cumsum(hypersparse(), 0),
        lambda: sa.einsum("ij,jk->ik", hypersparse(), hypersparse(), format="csr"),
        lambda: sa.einsum("i,j->ij", np.ones(10**7), np.ones(10**7)),
        lambda: sa.compute("Y[i,j] = 1", shape=(2**40, 2**40)),
    ],
)
def test_what_cannot_fit_is_refused_with_its_size(compute):
    with pytest.raises(MemoryError, match=r"would take [\d.e+]+ [TPE]iB") as caught:
        compute()
    assert isinstance(caught.value, sa.SparsaError)


@pytest.mark.parametrize(
    "expression",
    ["hypersparse() + sa.from_coo([[5]], shape=(HUGE,))", "csr(np.ones((10**6, 1))) @ csr(np.ones((1, 10**6)))"],
)
def test_a_pattern_that_cannot_fit_is_not_counted_to_the_end(expression):
    script = f"try:\n    {expression}\nexcept MemoryError as error:\n    print(error)"
    assert "would take" in finish(start(script), patience=30)
