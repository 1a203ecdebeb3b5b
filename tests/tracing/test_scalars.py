"""Numbers are passed by value, in any of their forms, and neither they nor sizes cause a compile."""

import numpy as np
import pytest
from samples import array, assert_matches, sparse

import sparsa as sa

X = array(4, 5)
USES = {
    "scale": (lambda xp, s: X * s if xp is np else sa.multiply(X, s), float),
    "fill value": (lambda xp, s: xp.full((2, 3), s), float),
    "offset": (lambda xp, k: xp.tril(X, k) + xp.triu(X, -k), int),
    "size": (lambda xp, n: xp.full((n, n + 1), 2.0) * xp.arange(n + 1), int),
}


@pytest.mark.parametrize("use", USES)
def test_every_form_of_a_number_shares_one_compile(use):
    function, kind = USES[use]
    jitted, counts = sa.jit(lambda number: function(sa, number)), set()
    for number in kind(2), np.dtype(kind).type(3), np.array(kind(4)), kind(0), kind(1):
        assert_matches(jitted(number), function(np, number))
        counts.add(sa.stats()["compiles"])
    assert len(counts) == 1


def test_a_number_is_an_argument_by_value_and_promotes_weakly():
    jitted, x = sa.jit(lambda x, scale: x * (scale / 2 + 1)), X.astype("f4")
    assert_matches(jitted(x, 3.0), x * 2.5)
    assert_matches(jitted(x, np.float64(3)), x * np.float64(2.5))
    assert "scale: float32, by value" in str(sa.jit(lambda x, scale: x * scale).explain(x, 3.0))


def test_a_computed_value_stands_wherever_a_number_can():
    def function(a, x, ids):
        offset = ids.min()
        return sa.tril(x, offset) * x.max() + sa.full(x.shape, x.sum()), sa.triu(a, offset), x[offset]

    tensor, a = sparse(4, 5)
    first, second, third = sa.jit(function)(tensor, X, np.array([3, 1]))
    assert_matches(first, np.tril(X, 1) * X.max() + X.sum())
    assert_matches(second, np.triu(a, 1))
    assert_matches(third, X[1])


@pytest.mark.parametrize(("size", "error"), [(-1, ValueError), (2.0, TypeError), (2**62, MemoryError)])
def test_a_warm_program_refuses_a_bad_size(size, error):
    jitted = sa.jit(lambda n: sa.ones((n, 8)))
    assert_matches(jitted(2), np.ones((2, 8)))
    with pytest.raises(error):
        jitted(size)


def test_a_hundred_graphs_batch_sizes_and_numbers_compile_nothing_new():
    def loss(weights, a, table, ids, scale):
        hidden = sa.relu(sa.softmax(a * scale, 1) @ table @ weights + 1)
        return sa.mean(hidden[ids] ** 2)

    rng, weights, counts = np.random.default_rng(0), array(8, 4), set()
    step = sa.jit(sa.value_and_grad(loss))
    for call in range(100):
        nodes, batch, scale = int(rng.integers(2, 90)), 1 + (call + 5) % 20, float(rng.normal())
        (tensor, a), table = sparse(nodes, nodes, density=rng.random(), seed=call), array(nodes, 8)
        ids = rng.integers(nodes, size=batch)
        shares = np.exp(a * scale) * (a != 0)
        hidden = np.maximum(shares / np.maximum(shares.sum(1, keepdims=True), 1e-300) @ table @ weights + 1, 0)
        assert_matches(step(weights, tensor, table, ids, scale)[0], np.mean(hidden[ids] ** 2))
        counts.add(sa.stats()["compiles"])
    assert len(counts) == 1


def test_a_first_batch_of_one_serves_larger_batches():
    jitted, counts = sa.jit(lambda table, ids, bias: sa.softmax(table[ids] * 2 + bias).sum(0) + table[ids].mean(0)), []
    for batch in 1, 5, 1, 7:
        ids = np.arange(batch) % 4
        shares = np.exp(X[ids] * 2 + X[0])
        assert_matches(jitted(X, ids, X[0]), (shares / shares.sum(1, keepdims=True)).sum(0) + X[ids].mean(0))
        counts.append(sa.stats()["compiles"])
    assert len(set(counts)) == 1


def test_a_number_worked_out_from_arguments_decides_the_pattern_as_an_argument_does():
    tensor, dense = sparse(6, 5)
    for function in (lambda a, t: a > t * 2), (lambda a, t: sa.maximum(a, 1 / a.shape[0] - t)):
        jitted = sa.jit(function)
        for number in 0.25, -0.25, 0.5, 1, -1:
            found, eager = jitted(tensor, number), function(tensor, number)
            assert type(found) is type(eager)
            np.testing.assert_allclose(sa.asarray(found).to_numpy(), np.asarray(function(dense, number)))


def test_a_number_worked_out_inside_a_loop_keeps_the_pattern():
    tensor, dense = sparse(6, 5)
    count = sa.jit(lambda a, t: sa.scan(lambda c, _: (c + sa.sum((a > t * 2).values), None), 0, length=2)[0])
    assert count(tensor, 0.1) == 2 * np.sum(dense > 0.2)
    assert count(tensor, -0.1) == 2 * np.sum(dense > -0.2)


def test_a_number_divided_by_a_size_is_a_size():
    jitted = sa.jit(lambda x: sa.zeros((12 // x.shape[0], 12 % x.shape[0])))
    assert [jitted(array(size)).shape for size in (5, 3)] == [(2, 2), (4, 0)]


@pytest.mark.parametrize(
    "formula", [lambda n: n * n, lambda n: n * n * n - 1, lambda n: n * n // 7 + n, lambda n: -n * n]
)
def test_products_of_python_integers_do_not_wrap(formula):
    scaled = sa.jit(lambda x, n: x * formula(n))
    for n in 3, 2**22, 2**40, -(2**40), 5, 2**31 + 1:
        np.testing.assert_allclose(scaled(np.ones(2), n), float(formula(n)), rtol=1e-15)


@pytest.mark.parametrize("kind", [np.int8, np.uint8, np.int32])
def test_arithmetic_on_a_narrow_integer_gives_a_size_and_wraps_as_a_value(kind):
    assert sa.jit(lambda x, n: x[: n + 1])(np.arange(5), kind(2)).tolist() == [0, 1, 2]
    doubled = sa.jit(lambda x, n: x + n * 2)
    for n in kind(3), kind(np.iinfo(kind).max), kind(4):
        expected = np.zeros(2, kind) + np.array([n]) * 2
        assert (result := doubled(np.zeros(2, kind), n)).tolist() == expected.tolist() and result.dtype == kind
