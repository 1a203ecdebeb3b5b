"""Numbers and sizes under a trace keep Python's arithmetic, hashing and equality, or the trace raises."""

import math

import numpy as np
import pytest

import sparsa as sa

X = np.ones(2)


@pytest.mark.parametrize(
    "formula",
    [
        lambda k: 10**-k,
        lambda k: k**3,
        lambda k: (k > 0) + (k > 1) - (k == 2),
        lambda k: ~(k > 0) * 2 + -(k < 3),
        lambda k: k**3 % 1000 + (k << 50) // 7,
        lambda k: 7 // (k - 5) + 7 % (k - 5) + sum(divmod(k, -3)),
        lambda k: round(k / 2) + math.floor(k / 3) + math.ceil(-k / 4) + abs(k - 2),
        lambda k: (k + 2**53 + 1 == float(2**53)) + (k * 0.1) % 0.25,
        lambda k: (k - 2) ** 0.5,
    ],
)
def test_arithmetic_on_an_argument(formula):
    jitted = sa.jit(lambda x, k: x * formula(k))
    for k in 3, 0, 2, -1, 300, 3:
        expected = X * float(formula(k)) if type(formula(k)) is int else X * formula(k)
        np.testing.assert_array_equal(jitted(X, k), expected, strict=True)


def test_large_results_and_new_values():
    cubed, scaled = sa.jit(lambda x, n: x * n**3), sa.jit(lambda x, k: x * 10**-k)
    assert cubed(X, 2)[0] == 8 and scaled(X, 1)[0] == 0.1
    before = sa.stats()["compiles"]
    assert cubed(X, 3_000_000)[0] == 2.7e19 and scaled(X, 3)[0] == 1e-3 and sa.stats()["compiles"] == before
    with pytest.raises(ValueError, match="out of range for int64"):
        cubed(np.ones(2, int), 3_000_000)
    assert sa.jit(lambda n: sa.ones(2**n))(3).shape == (8,)


@pytest.mark.parametrize("formula", [lambda k: 1 / k, lambda k: 1 // k, lambda k: 1.0 % k, lambda k: 1 / (k * 0.5)])
def test_dividing_by_zero_raises(formula):
    jitted = sa.jit(lambda x, k: x * formula(k))
    assert jitted(X, 2)[0] == formula(2)
    with pytest.raises(ZeroDivisionError):
        jitted(X, 0)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: {2: 5.0}.get(x.shape[0], -1),
        lambda x: {(3,): 5.0}.get(x.shape, -1),
        lambda x: x.shape[0] in {2, 4},
        lambda x: len({x.shape[0], x.size, 3}),
        lambda x: {"n2": 5.0}.get(f"n{x.shape[0]}", -1) + len(str(x.shape[0] * 4)),
        lambda x: 1 if x.shape[0] / 2 == 1.0 else 7,
        lambda x: int(x.shape[0] ** 0.5 * 3) + math.log(x.size),
        lambda x: x.shape[0] ** -0.5,
    ],
)
def test_python_may_look_at_a_size(formula):
    jitted = sa.jit(lambda x: x * formula(x))
    for size in 2, 3, 2:
        np.testing.assert_array_equal(jitted(np.ones(size)), np.ones(size) * formula(np.ones(size)))


def test_the_size_of_a_hypersparse_tensor_does_not_wrap():
    density = sa.jit(lambda A: A.sum() / A.size)
    for side in 4, 10**12:
        assert density(sa.from_coo([[1], [2]], [1.0], shape=(side, side), format="dcsr")) == 1 / float(side**2)


@pytest.mark.parametrize("look", [lambda k: {2: 5.0}.get(k, -1), lambda k: k in {2}, lambda k: hash(sa.sum(k))])
def test_an_argument_is_no_key(look):
    with pytest.raises(TypeError, match="static_argnums"):
        sa.jit(lambda x, k: x * look(k))(X, 2)


def test_a_long_chain_of_numbers():
    def function(x, n, step):
        time, rate = 0.0, step
        for _ in range(350):
            n, time, rate = n + 1, time + step, (rate + rate) ** 0.5
        return x * 2 ** -(n - 350) + time + rate

    jitted = sa.jit(function)
    for arguments in (1, 0.25), (2, 0.5):
        np.testing.assert_array_equal(jitted(X, *arguments), function(X, *arguments))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: x * (2 if isinstance(k, int) else 3),
        lambda x, k: x * (2 if isinstance(k / 2, float) and isinstance(x.shape[0], int) else 3),
        lambda x, k: x * (2 if np.isscalar(k) else 3),
        lambda x, k: x * {"w1": 5, "w2": 7}.get(f"w{k}", 1),
        lambda x, k: x / np.prod(x.shape),
    ],
)
def test_types_and_text_are_those_of_the_number(function):
    jitted = sa.jit(function)
    for x, k in (X, 1), (X, 2), (np.ones(4), 2.0):
        assert jitted(x, k).tolist() == function(x, k).tolist()
