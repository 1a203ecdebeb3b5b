"""`sort`, `argsort`, `top_k`, `unique` and `nonzero`, beyond what `drawing_selections.py` draws."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from samples import array

import sparsa as sa

RNG = np.random.default_rng(0)
HUGE = sa.from_coo([[5, 5, 2**39], [1, 2**38, 7]], [1.0, 0, -2], shape=(2**40, 2**40), format="dcsr")


@pytest.mark.parametrize("shape", [(50_000,), (300, 200)])
def test_every_bit_of_a_value_counts(shape):
    bits = RNG.integers(-(2**63), 2**63, shape)
    for x in bits, bits.view(np.float64):
        assert_array_equal(sa.argsort(x), np.argsort(x, kind="stable"))


def test_descending_order_is_stable():
    x = np.array([0.0, np.nan, 2, -0.0, 2, -np.inf])
    assert sa.argsort(x, descending=True).tolist() == [1, 2, 4, 0, 3, 5]


def test_complex_numbers_are_in_the_order_of_numpy():
    x = np.array([complex(*RNG.choice([0, 1, -1, np.nan], 2)) for _ in range(60)])
    assert_array_equal(sa.argsort(x), np.argsort(x, kind="stable"))


@pytest.mark.parametrize(("shape", "axis"), [((40, 2), 0), ((2, 30, 2), -2)])
def test_unique_slices(shape, axis):
    x = RNG.integers(-1, 1, shape)
    for ours, theirs in zip(sa.unique(x, True, True, True, axis), np.unique(x, True, True, True, axis), strict=True):
        assert_array_equal(ours, theirs, strict=True)


def test_unique_may_keep_each_nan():
    x = np.array([np.nan, 1, np.nan, 1])
    assert_array_equal(sa.unique(x, equal_nan=False), [1, np.nan, np.nan])


def test_the_gradient_of_unique_reaches_first_occurrences():
    assert sa.grad(lambda x: sa.sum(sa.unique(x) ** 2))(np.array([3.0, 1, 3])).tolist() == [6, 2, 0]


def test_a_sparse_operand_is_not_made_dense():
    assert sa.unique(HUGE).tolist() == [-2, 0, 1]
    assert np.array(sa.nonzero(HUGE)).tolist() == [[5, 2**39], [1, 7]]
    values, indices = sa.top_k(sa.from_coo([[0, 0, 0], [0, 2, 2**39]], [-1.0, -2, 4], shape=(2, 2**40)), 3)
    assert values.tolist() == [[4, 0, 0], [0, 0, 0]] and indices.tolist() == [[2**39, 1, 3], [0, 1, 2]]


@pytest.mark.parametrize("format", ["csr", "dcsr"])
def test_top_k_of_a_product_counts_its_absent_entries(format):
    a, b = array(20, 15, density=0.1), array(15, 30, density=0.2, seed=1)
    operands, order = (sa.asarray(a, format), sa.asarray(b, "csr")), np.argsort(-a @ b, kind="stable")[:, :4]
    top = sa.jit(lambda A, B: sa.top_k(A @ B, 4))
    assert ("top(sum(" in str(top.explain(*operands))) == (format == "csr")  # whose loops reach every row
    values, indices = top(*operands)
    assert np.array_equal(indices, order) and np.allclose(values, np.take_along_axis(a @ b, order, 1))


def test_top_k_agrees_with_pytorch():
    torch = pytest.importorskip("torch")
    x, weights = torch.tensor(RNG.normal(size=(6, 50)), requires_grad=True), torch.tensor(array(6, 4, seed=1))
    ours, theirs = sa.top_k(x, 4), torch.topk(x, 4)
    torch.testing.assert_close(ours, tuple(theirs))
    torch.testing.assert_close(*(torch.autograd.grad(values, x, weights) for values, _ in (ours, theirs)))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: sa.top_k(np.ones(3), 4), ValueError, "only 3 elements"),
        (lambda: sa.sort(np.ones(3), 1), IndexError, "axis 1"),
        (lambda: sa.nonzero(1.0), ValueError, "at least one dimension"),
        (lambda: sa.unique(np.ones((3, 65)), axis=0), ValueError, "at most 64"),
        (lambda: sa.unique(HUGE, return_counts=True), ValueError, "too many to count"),
        (lambda: sa.jit(sa.unique).explain(np.ones(3), target="sm_90"), sa.ScheduleError, "no GPU schedule"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message) as raised:
        action()
    assert isinstance(raised.value, sa.SparsaError)
