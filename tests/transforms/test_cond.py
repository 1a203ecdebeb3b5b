"""`cond`, against Python's `if`."""

import numpy as np
import pytest
from drawing_functions import check_gradient
from samples import array, assert_matches, sparse

import sparsa as sa

TENSOR, MATRIX = sparse(5, 5)


def python_cond(p, f, g, *operands):
    return (f if p else g)(*operands)


def test_one_compile_serves_both_branches():
    def choose(cond, x, y):
        return cond(x.sum() > 0, lambda x, y: {"a": x * y, "b": 1}, lambda x, y: {"b": y.sum(), "a": x}, x, y)

    compiled, x, y = sa.jit(lambda x, y: choose(sa.cond, x, y)), abs(array(4, dtype="f4")), array(4, dtype="f4", seed=1)
    compiled(x, y)
    before = sa.stats()["compiles"]
    for given in x, -x:
        found, expected = compiled(given, y), choose(python_cond, given, y)
        assert_matches(found["a"], expected["a"])
        assert_matches(found["b"], np.float32(expected["b"]))
        assert not np.shares_memory(found["a"], given)
    assert sa.stats()["compiles"] == before


@pytest.mark.parametrize("p", [True, False, 0, 2, np.bool_(False), np.array(0.5)])
def test_predicates(p):
    assert sa.cond(p, lambda: 1.5, lambda: 2) == (1.5 if p else 2)


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "ell", "bsr(2,2)"])
def test_sparse_results(format):
    def choose(cond, p, A):
        return cond(p, lambda: (A @ A, A * 2, A, A.T), lambda: (A, -A, A + 1, A.T * A))

    compiled = sa.jit(lambda p, A: choose(sa.cond, p, A))
    for p in np.array([True, False]):
        found = compiled(p, TENSOR.asformat(format))
        for own, expected in zip(found, choose(python_cond, p, MATRIX)):
            assert_matches(own, expected)
        assert [isinstance(own, sa.Tensor) for own in found] == [True, True, False, True] and found[1].format == format


def test_only_one_branch_runs():
    lookup = sa.jit(lambda x, id: sa.cond(id < x.shape[0], lambda: x[id], lambda: 0.0))
    assert [lookup(np.array([4.0, 5]), np.array(id)) for id in (1, 7)] == [5, 0]
    root = sa.jit(sa.grad(lambda x: sa.cond(x > 0, sa.sqrt, lambda x: x * 3, x)))
    assert [root(4.0), root(-1.0)] == [0.25, 3]


def test_branches_and_loops_nest():
    def run(cond, loop, x):
        def halved(x):
            return loop(lambda x: abs(x).sum() > 1, lambda x: cond(x.sum() > 2, lambda: x / 3, lambda: x / 2), x)

        return cond(x[0] > 0, halved, lambda x: cond(x[1] > 0, abs, lambda x: -x, x), x)

    def python_while(condition, body, x):
        return python_while(condition, body, body(x)) if condition(x) else x

    compiled = sa.jit(lambda x: run(sa.cond, sa.while_loop, x))
    for x in np.array([[30.0, 9], [-1, 2], [-1, -2]]):
        assert_matches(compiled(x), run(python_cond, python_while, x))


def dense_results(A, x, sign):
    return (sa.cond(sign > 0, lambda x: sa.tanh(A @ x), lambda x: x, x) ** 2).sum()


def sparse_results(A, x, sign):
    B, C = sa.cond(sign > 0, lambda: (A @ A, A * x), lambda: (A * sign, A))
    return sa.sin(B @ x).sum() + (C * C).sum()


def within_a_loop(A, x, sign):
    return sa.scan(lambda y, s: (sa.cond(s * sign > 0, lambda: sa.sin(A @ y), lambda: y * s), None), x, x)[0].sum()


@pytest.mark.parametrize("loss", [dense_results, sparse_results, within_a_loop])
def test_gradients(loss):
    for sign in 1.0, -2.0:
        check_gradient(sa.jit(loss), [TENSOR * 0.3, array(5), np.array(sign)], (0, 1, 2), np.random.default_rng(0))


def test_second_derivatives():
    second = sa.jit(sa.grad(sa.grad(lambda x: sa.cond(x > 0, lambda: x**3, lambda: x * x))))
    assert [second(2.0), second(-1.0)] == [12, 2]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((True, abs, lambda x: x[1:], array(3)), ValueError, r"shape \(3,\) in one branch, and \(2,\)"),
        ((True, abs, lambda x: x.astype("f4"), array(3)), TypeError, "dtype float64 in one branch, and float32"),
        ((True, abs, lambda x: (x, x), array(3)), TypeError, "nested"),
        ((array(3) > 0, abs, abs, array(3)), TypeError, "one boolean"),
        ((None, abs, abs, array(3)), TypeError, "one boolean"),
        ((True, abs, 2, array(3)), TypeError, "functions"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message) as caught:
        sa.cond(*arguments)
    assert isinstance(caught.value, sa.SparsaError)
