"""Each limit in docs/limits.md: what is at it works, and what is past it is refused before anything is compiled."""

import numpy as np
import pytest

import sparsa as sa

X = np.ones(2)


def wrapped(count, wrap, inner):
    for _ in range(count):
        inner = wrap(inner)
    return inner


def looped(f):
    return lambda x: sa.scan(lambda carry, _: (f(carry), None), x, length=1)[0]


def operands(count):
    given = {f"x{number}": X for number in range(count)}
    return sa.compute("y[i] = " + " + ".join(f"{name}[i]" for name in given), **given)[0] / count


def total(leaves):
    return "x[i]" if leaves == 1 else f"({total(leaves // 2)} + {total(leaves - leaves // 2)})"


def innermost(depth):
    return wrapped(depth, lambda tree: tree[0], sa.jit(lambda tree: tree)(wrapped(depth, lambda v: [v], X)))[0]


# The limit, and a function of a number that gives one if it works.
LIMITS = {
    "tensor rank": (64, lambda n: sa.from_coo(np.zeros((n, 1), int), shape=(1,) * n).nnz),
    "operand rank": (16, lambda n: sa.sum(np.ones((1,) * n))),
    "result rank": (32, lambda n: sa.full((1,) * n, 1.0).item()),
    "operands": (32, operands),
    "einsum operands": (32, lambda n: sa.einsum(",".join("i" * n) + "->i", *[X] * n)[0]),
    "expression depth": (100, lambda n: sa.compute("y[i] = " + "+" * (n - 1) + "x[i]", x=X)[0]),
    "operations": (1000, lambda n: sa.compute(f"y[i] = {total(n + 1)}", x=X)[0] / (n + 1)),
    "tree depth": (100, innermost),
    "jit": (64, lambda n: wrapped(n, lambda f: sa.jit(lambda x: f(x)), abs)(X)[0]),
    "grad": (8, lambda n: wrapped(n - 1, sa.grad, sa.grad(sa.positive))(1.0) + 1),
    "scan": (16, lambda n: wrapped(n, looped, abs)(X)[0]),
    "while_loop": (16, lambda n: wrapped(n, lambda f: lambda x: sa.while_loop(lambda x: x[0] < 0, f, x), abs)(-X)[0]),
    "cond": (32, lambda n: wrapped(n, lambda f: lambda x: sa.cond(x[0] > 0, f, abs, x), abs)(X)[0]),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_can_be_reached_and_not_passed(name):
    limit, attempt = LIMITS[name]
    before = sa.stats()
    with pytest.raises(ValueError, match=rf"\b{limit:,}\b") as caught:
        attempt(limit + 1)
    assert isinstance(caught.value, sa.SparsaError) and sa.stats() == before
    assert attempt(limit) == 1


def test_what_has_no_end_is_refused():
    cycle = []
    cycle.append(cycle)

    def endless(x):
        return endless(x)

    for attempt, cause in [
        (lambda: sa.jit(lambda tree: tree)(cycle), "contain themselves"),
        (lambda: sa.jit(endless)(X), "recursion limit"),
        (lambda: sa.compute("y[i] = " + "(" * 10**5 + "x[i]" + ")" * 10**5, x=X), "nested"),
        (lambda: sa.from_coo([[0]], shape=(2**63,)), "64 bits"),
        (lambda: sa.full((2**62, 8), 1.0), "256 EiB"),
    ]:
        with pytest.raises(sa.SparsaError, match=cause):
            attempt()


def test_a_bad_id_is_located_at_any_rank():
    ids = np.zeros((*[1] * 15, 2), int)
    ids[..., 1] = 7
    with pytest.raises(IndexError, match=r"id 7 at position \((0, ){15}1\)"):
        sa.take(X, ids)
