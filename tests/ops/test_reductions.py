import numpy as np
import pytest
import scipy.special
from drawing_reductions import DRAWS_PER_PROGRAM, run_draw
from samples import array, assert_matches, assert_same_pattern, csr, hypersparse, sparse

import sparsa as sa


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (0, False), (-1, True), ((0, 2), True)])
def test_absent_entries_count_as_zero(name, axis, keepdims):
    tensor, a = sparse(4, 3, 5, density=0.8)
    assert_matches(getattr(sa, name)(tensor, axis, keepdims), getattr(np, name)(a, axis, keepdims=keepdims))


@pytest.mark.parametrize("name", ["mean", "max", "min"])
@pytest.mark.parametrize(("format", "axis"), [("csr", 1), ("csr", 0), ("ell", 1), ("bsr(2,2)", 1), ("hyb(1)", 1)])
def test_stored_only_reductions(name, format, axis):
    tensor, a = sparse(7, 9, format=format)
    stored = np.ma.array(a, mask=tensor.pattern.to_numpy() == 0)
    assert_matches(getattr(tensor, name)(axis, stored=True), getattr(stored, name)(axis).filled(0))


def test_a_full_row_has_no_zero_to_win():
    assert_matches(csr([[-6, -2], [-1, 0], [np.nan, 0]]).max(1), [-2, 0, np.nan])


def test_reductions_of_nothing():
    empty = csr(np.zeros((2, 0)))
    assert_matches(empty.sum(1), [0.0, 0.0])
    assert_matches(empty.mean(1), [np.nan, np.nan])
    assert_matches(empty.max(1, stored=True), [0.0, 0.0])
    with pytest.raises(ValueError, match="size zero"):
        empty.max(1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("format", "shape", "axis", "keepdims"),
    [
        *((format, (3, 0), 1, False) for format in ("row_sparse", "dcsr", "coo", "csc", "ell", "dia", "hyb", "dense")),
        *((format, (0, 3), 0, True) for format in ("row_sparse", "dcsr", "bsr(2,2)")),
        ("row_sparse", (3, 0), None, False),
        ("row_sparse", (3, 0), 0, False),
        ("row_sparse", (3, 0, 2), 1, True),
        ("csf", (3, 2, 0), 2, False),
        ("csf", (3, 2, 0), (0, 2), True),
    ],
)
def test_reductions_of_nothing_in_any_format(format, shape, axis, keepdims):
    a = np.zeros(shape, "f4")
    tensor, zeros = sa.asarray(a, format=format), a.sum(axis, keepdims=keepdims)
    assert_matches(sa.mean(tensor, axis, keepdims), a.mean(axis, keepdims=keepdims))
    assert_matches(sa.sum(tensor, axis, keepdims), zeros)
    assert_matches(sa.norm(tensor, axis, keepdims), zeros)
    assert_matches(sa.mean(tensor, axis, keepdims, stored=True), zeros)
    assert_matches(sa.min(tensor, axis, keepdims, stored=True), zeros)


@pytest.mark.parametrize(("dtype", "result"), [("i2", "f8"), ("f2", "f2"), ("c8", "c8")])
def test_a_mean_is_nan_only_while_its_axis_is_empty(dtype, result):
    mean = sa.jit(lambda x: sa.mean(x, 1) + 1)
    for width, expected in (2, 2), (0, np.nan), (3, 2):
        tensor = sa.asarray(np.ones((3, width), dtype), format="row_sparse")
        assert_matches(mean(tensor), np.full(3, expected, result))


def test_the_gradient_of_a_mean_of_nothing():
    assert_matches(sa.grad(lambda x: sa.sum(sa.mean(x, 1)))(np.zeros((3, 0))), np.zeros((3, 0)))


@pytest.mark.parametrize("name", ["sum", "mean", "max"])
def test_numpy_reaches_the_methods(name):
    tensor, a = sparse(4, 5)
    assert_matches(getattr(np, name)(tensor, axis=0), getattr(np, name)(a, axis=0))


@pytest.mark.parametrize(("format", "axis"), [("csr", 1), ("csr", 0), ("coo", None), ("ell", -1), ("dia", 1)])
def test_softmax_is_over_stored_entries(format, axis):
    tensor, a = sparse(7, 9, format=format)
    stored = tensor.pattern.to_numpy() != 0
    with np.errstate(invalid="ignore"):
        expected = np.where(stored, scipy.special.softmax(np.where(stored, a, -np.inf), axis), 0)
    assert_same_pattern(sa.softmax(tensor, axis), tensor)
    assert_matches(sa.softmax(tensor, axis), expected)


@pytest.mark.parametrize("format", ["dense", "csr"])
def test_the_largest_of_huge_scaled_scores_cancels_exactly(format):
    scores = np.array([[-1e30, -1e30, -1e30], [3e12, 1, -7e12]], np.float32)  # the first row is all masked
    shifted = sa.jit(lambda x: (sa.softmax(x * 1.37), sa.log_softmax(x * 1.37), sa.logsumexp(x * 1.37, axis=1)))
    scaled = scores * np.float32(1.37)
    expected = scipy.special.softmax(scaled, 1), scipy.special.log_softmax(scaled, 1), scaled.max(axis=1)
    for result, wanted in zip(shifted(sa.asarray(scores, format)), expected):
        assert_matches(result, wanted)


def test_a_maximum_is_found_again_by_a_kernel_that_shares_its_product():
    x = np.random.default_rng(0).normal(size=(60, 40)).astype(np.float32)
    gradient = sa.jit(sa.grad(lambda x: sa.sum(sa.max(x * 1.37 + 0.3, axis=1)) + sa.sum((x * 1.37) ** 2)))
    assert np.allclose(gradient(x), 1.37 * (x == x.max(axis=1, keepdims=True)) + 2 * 1.37**2 * x, atol=1e-5)


def test_softmax_neither_overflows_nor_underflows():
    tensor = csr([[5000, 0, 5000], [-5000, -7000, 0]])
    assert_matches(sa.softmax(tensor).values, [0.5, 0.5, 1, 0])
    assert_matches(sa.log_softmax(tensor).values, [-np.log(2), -np.log(2), 0, -2000])


def test_softmax_of_an_array():
    assert_matches(sa.softmax(array(3, 21), 0), scipy.special.softmax(array(3, 21), 0))


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_cumsum_and_norm(axis):
    tensor, a = sparse(6, 19, dtype="i4")
    assert_matches(sa.cumsum(tensor, axis), np.cumsum(a, axis))
    assert_matches(sa.norm(tensor, axis), np.linalg.norm(a, axis=axis))


@pytest.mark.parametrize("length", [0, 1, 2, 37])
def test_cumsum_of_a_vector(length):
    assert_matches(sa.cumsum(array(length), 0), np.cumsum(array(length)))


def test_an_empty_sum_is_zero_beside_an_infinity():
    a = sa.asarray([np.inf, 0, 2], "csf")
    for factor in a, a.to_numpy():
        result = sa.compute("y[j] = sum(i, a[j] * (b[i] + 1))", a=factor, b=np.ones(0), format="dense")
        assert result.tolist() == [0, 0, 0]


def test_drawn_reductions_match_numpy():
    """For a long run, `drawing_reductions.py FIRST_SEED COUNT`."""
    families = {run_draw(program * DRAWS_PER_PROGRAM + draw) for program in range(18) for draw in range(6)}
    assert len(families) == 3


@pytest.mark.parametrize(("format", "axis"), [("csr", 1), ("csr", 0), ("csc", None), ("coo", 1), ("hyb(1)", 0)])
def test_the_first_absent_entry_can_be_the_maximum(format, axis):
    a = -abs(array(9, 11, density=0.85))
    a[0] = a[:, 0] = -1
    tensor = sa.asarray(a, format)
    assert_matches(sa.argmax(tensor, axis), a.argmax(axis))
    assert_matches(sa.argmin(tensor * 0, axis), (a * 0).argmin(axis))


def test_reductions_of_a_hypersparse_matrix_go_by_its_entries():
    tensor = sa.from_coo([[0, 0, 10**9 - 1], [0, 1, 5]], [-1.0, -2.0, -3.0], shape=(10**9, 10**9), format="dcsr")
    assert (sa.argmax(tensor), sa.argmin(tensor), sa.prod(tensor)) == (2, (10**9 - 1) * 10**9 + 5, 0)
    assert np.isclose(sa.var(tensor), 14e-18, atol=0) and np.isclose(sa.logsumexp(tensor), np.log(1e18))
    assert sa.jit(lambda x: sa.sum(sa.any(x, 1)))(hypersparse()) == 2
    with pytest.raises(ValueError, match="does not fit in 64 bits"):
        sa.argmax(hypersparse())


def test_a_zero_factor_wins_over_overflow_but_not_over_infinity():
    a = np.full((3, 100), 1e30, "f4")
    a[:2, 0], a[1, 1] = 0, np.inf
    for x in a, sa.asarray(a, "csr"):
        assert_matches(sa.prod(x, 1), np.array([0, np.nan, np.inf], "f4"))


def test_the_derivatives_of_a_product_at_zeros():
    gradient = sa.grad(sa.prod)
    assert_matches(gradient(np.array([2.0, 0, 3])), [0.0, 6, 0])
    assert_matches(gradient(np.array([0.0, 0, 3])), [0.0, 0, 0])
    assert_matches(sa.grad(lambda x: gradient(x)[0])(np.array([0.0, 0, 3])), [0.0, 3, 0])
    assert_matches(sa.grad(lambda x: gradient(x)[0])(np.array([2.0, 0, 3])), [0.0, 3, 0])


def test_a_variance_is_accurate_far_from_zero():
    x = (1e4 + np.random.default_rng(0).normal(size=100_000)).astype("f4")
    assert np.isclose(sa.var(x), x.astype("f8").var(), rtol=1e-4)
    assert_matches(sa.std(np.array([300, -300], "f2")), np.float16(300))


def test_a_stored_reduction_of_an_empty_row_is_initial_or_zero():
    tensor = csr([[2, 0, 3], [0, 0, 0]])
    for name, value in ("prod", 6.0), ("all", True), ("argmax", 2), ("nanmin", 2.0), ("std", 0.5):
        assert_matches(getattr(sa, name)(tensor, 1, stored=True), [value, type(value)(0)])
    assert_matches(sa.prod(tensor, 1, stored=True, initial=2), [12.0, 2])
    assert_matches(sa.min(tensor, 1, stored=True, initial=np.inf), [2, np.inf])
    assert_matches(sa.min(tensor.astype("i2"), 1, stored=True, initial=np.inf), np.int16([2, 2**15 - 1]))
    assert_matches(sa.jit(lambda x: sa.argmax(x, 1, stored=True, initial=-1))(tensor), [2, -1])


def test_dtype_is_that_of_the_terms_and_of_the_result():
    tensor, a = sparse(4, 5, dtype="i1", density=1)
    for name, dtype in ("prod", "i1"), ("prod", "f4"), ("var", "f4"), ("std", "f4"), ("nansum", "i2"):
        assert_matches(getattr(sa, name)(tensor, 1, dtype=dtype), getattr(np, name)(a, 1, dtype=dtype))


def test_a_new_initial_or_ddof_needs_no_new_program():
    tensor, a = sparse(4, 5)
    sa.max(tensor, 1, initial=0.5), sa.var(tensor, 1, ddof=1)
    before = sa.stats()
    assert_matches(sa.max(tensor, 1, initial=2.5), a.max(1, initial=2.5))
    assert_matches(sa.var(tensor, 1, ddof=2), a.var(1, ddof=2))
    assert sa.stats() == before


def test_repeats_are_summed_unless_only_stored_entries_count():
    tensor = sa.from_coo([[0, 0, 0], [1, 1, 2]], [2.0, -2.0, 1.0], shape=(1, 3), duplicates="keep")
    assert (sa.count_nonzero(tensor), sa.argmax(tensor), sa.argmin(tensor)) == (1, 2, 0)
    assert (sa.count_nonzero(tensor, stored=True), sa.argmax(tensor, stored=True)) == (3, 1)


def test_a_whole_reduction_is_a_number():
    assert round(sa.mean(csr([[1, 0, 1]])), 2) == 0.67 and [5, 6, 7][sa.argmin(csr([[1, 0, 1]]))] == 6


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: sa.argmax(np.ones((2, 0)), 1), ValueError, "size zero"),
        (lambda: sa.max(np.ones(2), initial=np.ones(2)), ValueError, "initial must be a single number"),
        (lambda: sa.max(np.ones(2, "u1"), initial=-1), ValueError, "out of range"),
        (lambda: sa.compute("y = max(j, x[j], ddof=1)", x=np.ones(2)), ValueError, "takes the keywords"),
    ],
)
def test_bad_arguments_are_refused(call, kind, words):
    with pytest.raises(kind, match=words) as caught:
        call()
    assert isinstance(caught.value, sa.SparsaError)


@pytest.mark.parametrize("width", [9, 17, 40])
def test_a_diagonal_has_no_terms_outside_the_matrix(width):
    a = abs(array(2, width))
    assert_matches(sa.min(sa.asarray(a, "dia"), 0), a.min(0))
    assert_matches(sa.matmul(np.ones(2), sa.asarray(a, "dia"), semiring="min_plus"), a.min(0) + 1)


@pytest.mark.parametrize("axis", [None, 1])
def test_stored_zeros_share_a_maximum_evenly_with_absent_entries(axis):
    coords = [[0, 0, 0, 1, 1, 2, 2, 2, 2], [0, 1, 2, 0, 3, 0, 1, 2, 3]]
    A = sa.from_coo(coords, [0.0, 0, -1, -2, -3, 0, 0, -1, -1], shape=(3, 4))
    is_largest = A.to_numpy() == 0
    expected = is_largest / is_largest.sum(axis, keepdims=True)
    assert np.allclose(sa.grad(lambda A: sa.sum(sa.max(A, axis)))(A).values, expected[tuple(A.coords)])
    assert np.allclose(sa.grad(lambda A: sa.sum(sa.min(-A, axis)))(A).values, -expected[tuple(A.coords)])


def test_sums_in_another_dtype():
    a = np.array([[1.5, np.nan, 0], [0, 100, 100]])
    A = sa.asarray(a, "csr")
    assert_matches(sa.nansum(A, 1, dtype=int), np.nansum(a, 1, dtype=int))
    assert_matches(np.cumsum(A[1:], 1, "int8"), np.cumsum(a[1:], 1, "int8"))
