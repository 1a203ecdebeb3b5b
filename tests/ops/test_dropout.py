import numpy as np
import pytest
from samples import array, assert_matches, assert_same_pattern, sparse

import sparsa as sa

ONES = np.ones((300, 400), np.float32)


@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 1])
def test_the_rate_and_the_scale(rate):
    result = sa.dropout(ONES, rate, 7)
    assert result.dtype == ONES.dtype and abs(np.mean(result == 0) - rate) < 0.005
    np.testing.assert_allclose(result[result != 0] * (1 - rate), 1, rtol=1e-6)


def test_seeds_rows_and_columns_are_independent():
    first, again, second, far = (sa.dropout(ONES, 0.5, seed) == 0 for seed in (0, 0, 1, 2**32))
    assert np.array_equal(first, again)
    pairs = (first, second), (first, far), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])
    for left, right in *pairs, (first[1:], second[:-1]), (first[:, :300], first[:, :300].T):
        assert abs(np.mean(left == right) - 0.5) < 0.01


@pytest.mark.parametrize("format", ["csr", "csc", "ell"])
def test_a_sparse_tensor_keeps_its_pattern(format):
    tensor, a = sparse(30, 40, format=format)
    assert_same_pattern(result := sa.dropout(tensor, 0.5, 3), tensor)
    assert_matches(result, sa.dropout(a, 0.5, 3))


def test_the_backward_pass_uses_the_same_mask():
    def loss(x, seed):
        dropped = sa.dropout(x, 0.25, seed)
        return sa.sum(dropped), dropped

    step, x = sa.jit(sa.grad(loss, has_aux=True)), array(20, 30)
    for seed in 0, 1:
        gradient, dropped = step(x, seed)
        assert_matches(gradient, dropped / x)
        assert_matches(dropped, sa.dropout(x, 0.25, seed))


@pytest.mark.parametrize("rate", [-0.1, 1.5, float("nan")])
def test_a_bad_rate_is_refused_by_a_warm_program_too(rate):
    jitted = sa.jit(sa.dropout)
    jitted(ONES, 0.5, 0)
    for function in jitted, sa.dropout:
        with pytest.raises(ValueError, match="rate"):
            function(ONES, rate, 0)


def test_a_seed_must_be_an_integer():
    with pytest.raises(TypeError, match="seed"):
        sa.dropout(ONES, 0.5, 0.5)


def test_a_rate_of_one_has_a_gradient_of_zero():
    gradient, x = sa.jit(sa.grad(lambda x, rate: sa.sum(sa.dropout(x, rate, 0)))), array(5)
    assert_matches(gradient(x, 0.0), np.ones(5))
    assert_matches(gradient(x, 1.0), np.zeros(5))


def test_a_computed_rate_of_one_has_a_zero_gradient():
    gradient = sa.jit(sa.grad(lambda x, rates: sa.sum(sa.dropout(x, sa.sum(rates), 7))))(ONES, np.array([0.5, 0.5]))
    assert not gradient.any()
