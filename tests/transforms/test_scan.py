"""`scan`, against the same loop written in Python."""

import numpy as np
import pytest
from drawing_functions import check_gradient
from samples import array, assert_matches, sparse

import sparsa as sa

TENSOR, MATRIX = sparse(5, 5)


def unrolled(f, carry, xs, reverse=False):
    outputs = []
    for x in xs[:: -1 if reverse else 1]:
        carry, y = f(carry, x)
        outputs.append(y)
    return carry, np.array(outputs[:: -1 if reverse else 1])


@pytest.mark.parametrize("reverse", [False, True])
def test_carries_and_outputs(reverse):
    def step(carry, x):
        return TENSOR @ carry * 0.5 + x, carry[1:] * x[0]

    xs = array(6, 5)
    for found, expected in zip(sa.scan(step, xs[0], xs, reverse=reverse), unrolled(step, xs[0], xs, reverse)):
        assert_matches(found, expected)


def test_trees_and_numbers_as_carries():
    def step(carry, x):
        return {"total": carry["total"] + x[0] * x[1], "count": carry["count"] + 1}, [carry["count"], None]

    xs = array(4, dtype="f4")
    carry, (counts, nothing) = sa.scan(step, {"count": 0, "total": 0.0}, (xs, xs))
    assert_matches(carry["total"], xs @ xs)
    assert (carry["count"], counts.tolist(), nothing) == (4, [0, 1, 2, 3], None)


def test_one_compile_serves_every_length_size_and_number():
    @sa.jit
    def decay(x, rate, length):
        last, history = sa.scan(lambda carry, _: (carry * rate, carry), x, length=length)
        return last, history + x

    counts = set()
    for size, rate, length in (3, 0.5, 4), (6, 2.0, 1), (2, -1.0, 300):
        last, history = decay(x := array(size), rate, length)
        assert_matches(last, x * rate**length)
        assert_matches(history, x * rate ** np.arange(length)[:, None] + x)
        counts.add(sa.stats()["compiles"])
    assert len(counts) == 1


def test_a_loop_of_no_steps():
    jitted = sa.jit(lambda x, length: sa.scan(lambda carry, _: (carry + 1, (carry, carry[1:])), x, length=length))
    for size, length in (3, 0), (5, 0), (4, 2), (6, 0):
        last, (whole, part) = jitted(array(size), length)
        assert_matches(last, array(size) + length)
        assert (whole.shape, part.shape) == ((length, size), (length, size - 1))
    assert_matches(sa.grad(lambda x: sa.scan(lambda c, _: (c * c, None), x, length=0)[0].sum())(array(3)), np.ones(3))


def recurrence(a, scale, first, xs):
    def step(carry, x):
        state, count = carry
        return (sa.tanh(a @ state * scale + x) + first, count + 1), sa.sum(state * state) * count

    (last, _), outputs = sa.scan(step, (first, 0), xs)
    return sa.sum(last) + sa.sum(sa.sin(outputs))


def nested(a, scale, first, xs):
    def outer(carry, x):
        last, history = sa.scan(lambda inner, _: (sa.tanh(a @ inner * scale + x), inner), carry, length=2)
        return last + history[1] * first, None

    return sa.sum(sa.scan(outer, first, xs, reverse=True)[0] ** 2)


ARGUMENTS = [TENSOR * 0.2, np.array(0.7), array(5) / 5, array(4, 5) / 5]


def test_nested_loops():
    a, scale, carry, xs = ARGUMENTS
    for x in xs[::-1]:
        middle = np.tanh(a @ carry * scale + x)
        carry = np.tanh(a @ middle * scale + x) + middle * ARGUMENTS[2]
    assert_matches(sa.jit(nested)(*ARGUMENTS), carry @ carry)


@pytest.mark.parametrize("loss", [recurrence, nested])
def test_gradients_of_carries_slices_and_captured_values(loss):
    check_gradient(sa.jit(loss), ARGUMENTS, (0, 1, 2, 3), np.random.default_rng(0))


def test_second_derivatives():
    def norm(*arguments):
        return sum(sa.sum(gradient**2) for gradient in sa.grad(recurrence, (0, 1, 3))(*arguments))

    check_gradient(sa.jit(norm), ARGUMENTS, (0, 1, 2, 3), np.random.default_rng(0))


def test_the_backward_pass_sees_captured_variables_as_they_were():
    def loss(x):
        for power in 1, 2:
            x = sa.scan(lambda carry, _: (carry * x * power, None), x, length=2)[0]  # noqa: B023
        return x

    assert sa.grad(loss)(2.0) == 4 * 9 * 2.0**8


def test_a_bad_id_inside_a_loop():
    with pytest.raises(IndexError, match="id 5"):
        sa.scan(lambda total, id: (total + sa.take(MATRIX, id), None), np.zeros(5), np.array([1, 5]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda c, x: c, array(3), array(4)), "pair"),
        ((lambda c, x: (c[1:], None), array(3), array(4)), "shape"),
        ((lambda c, x: ((c, c), None), array(3), array(4)), "nested"),
        ((lambda c, x: (c * x, None), array(3, dtype="f4"), array(4)), "float32"),
        ((lambda c, x: (c + 1, None), TENSOR, array(4)), "sparse, and then dense"),
        ((lambda c, x: (c, None), array(3)), "length"),
        ((lambda c, x: (c, None), array(3), array(4), 5), "length"),
        ((lambda c, x: (c, None), array(3), None, -1), "negative"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(sa.SparsaError, match=message):
        sa.scan(*arguments)


def test_what_every_step_repeats_is_done_once_and_only_if_there_are_steps():
    @sa.jit
    def total(x, ids, steps):
        return sa.scan(lambda c, _: (c * 2 + sa.sum(x[ids]), None), 0.0, length=steps)[0]

    x, ids = array(5), np.array([4, 1])
    assert total(x, ids, 3) == 7 * x[ids].sum() and total(x, ids + 9, 0) == 0
    before, _ = str(total.explain(x, ids, 3)).split("scan(")
    assert "check the range" in before and "sum(" in before
    with pytest.raises(IndexError, match="id 13"):
        total(x, ids + 9, 1)
