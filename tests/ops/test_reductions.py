import numpy as np
import pytest
import scipy.special
from samples import array, assert_matches, assert_same_pattern, csr, sparse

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
