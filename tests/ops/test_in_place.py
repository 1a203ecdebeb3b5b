"""`*=` and its kin on traced values: they reach every name, view and argument that they would in NumPy."""

import numpy as np
import pytest
from samples import array, assert_matches, sparse

import sparsa as sa


def through_a_list(x):
    ys = [x * 1]
    for y in ys:
        y /= 2
    return ys[0]


def keeping_the_dtype(x):
    y = x.astype(np.float32)
    y *= x
    return y


def but_not_a_copy(x):
    y = x + 1
    copied, flat, picked = y.copy(), y.flatten(), y[[0, 1]]
    y *= 2
    return copied + flat.reshape(y.shape) + picked.sum() + y


def through_views(x):
    y = x * 1
    flat, turned, row = y.reshape(-1), y.T, y[1]
    turned += x.T
    row *= 3
    y[::-2, 1:] -= 5
    flat /= 2
    for each in y:
        each -= each.sum()
    return y + turned.T + flat.reshape(y.shape) + row


def on_a_reshaped_transpose(x):
    hidden = x * 1
    y = hidden.T.reshape(2, -1)
    y += 1
    return y


def on_a_number(x):
    total = first = x.sum()
    total += 1
    return x * first + total


def on_the_argument(x):
    x[0] *= 2
    x += 1
    return x * 3


@pytest.mark.parametrize(
    "function",
    [
        through_a_list,
        keeping_the_dtype,
        but_not_a_copy,
        through_views,
        on_a_reshaped_transpose,
        on_a_number,
        on_the_argument,
    ],
)
def test_as_in_numpy(function):
    jitted, ours, theirs = sa.jit(function), array(3, 4), array(3, 4)
    for _ in range(2):
        assert_matches(jitted(ours), function(theirs))
        assert_matches(ours, theirs)


def test_gradients_pass_through_and_are_taken_at_the_given_point():
    x, nudge = array(3, 4), array(3, 4, seed=1) * 1e-6
    for function in through_views, on_the_argument:
        loss = lambda x: (function(x) ** 2).sum()  # noqa: B023, E731
        gradient = sa.grad(loss)(x)
        assert_matches(x, array(3, 4))
        assert np.sum(gradient * nudge) == pytest.approx((loss(x + nudge) - loss(x - nudge)) / 2, rel=1e-6)


@pytest.mark.parametrize("format", ["csr", "ell"])
def test_a_sparse_argument(format):
    def function(a, x):
        turned = a.T
        a *= 2
        a.values += 1
        return turned @ x

    (tensor, a), x = sparse(4, 5, format=format), array(4)
    assert_matches(sa.jit(function)(tensor, x), (expected := np.where(a, 2 * a + 1, 0)).T @ x)
    assert_matches(tensor, expected)


def scaled(x, y=2):
    x *= y
    return x


def test_a_loop_changes_its_own_carry():
    start = np.ones(2)
    assert sa.scan(lambda carry, _: (scaled(carry), None), start, length=3)[0].tolist() == [8, 8]
    assert start.tolist() == [1, 1]


def test_a_rule_of_an_optimizer():
    class Momentum(sa.optim.Optimizer):
        def initial_state(self, options):
            return {"velocity": 0.0}

        def update(self, weight, gradient, state, options, step):
            state["velocity"] *= 0.5
            state["velocity"] += gradient
            weight -= options.lr * state["velocity"]
            return weight, state

    optimizer = Momentum([sa.Parameter(weights := np.zeros(2))], {"lr": 1.0})
    optimizer.step([np.ones(2)])
    optimizer.step([np.ones(2)])
    assert weights.tolist() == [-2.5, -2.5]


OUTSIDE = np.ones((2, 2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: sa.jit(lambda x: scaled(x.astype(int), 0.5))(x), "cannot store a result of float64 in int64"),
        (lambda x: sa.jit(lambda x: scaled(x[0] * 1, x))(x), "cannot change the shape"),
        (lambda x: sa.jit(lambda x: sa.jit(scaled)(OUTSIDE, x))(x), "did not get as an argument"),
        (lambda x: sa.jit(lambda x: sa.scan(lambda c, _: (c + scaled(x), None), x, length=2))(x), "from outside"),
        (lambda x: sa.jit(lambda x: scaled(x.T.reshape(-1)))(x), "may or may not be a view"),
        (lambda x: sa.jit(lambda x: scaled((y := x.T * 1).reshape(-1)).sum() + y)(x), "may or may not be a view"),
        (lambda x: sa.jit(scaled)(sa.Parameter(x)), "a parameter"),
        (lambda x: sa.jit(lambda x, y: scaled(x) + y)(x, x.T), "shares memory"),
        (lambda x: sa.jit(scaled)(np.broadcast_to(x, (2, 2))), "read-only"),
        (lambda x: sa.jit(scaled)(sa.constant(x)), "constant"),
    ],
)
def test_what_could_differ_from_numpy_is_refused(mistake, message):
    x = np.ones((2, 2))
    with pytest.raises(sa.SparsaError, match=message):
        mistake(x)
    assert (x == 1).all() and (OUTSIDE == 1).all()


@pytest.mark.parametrize(
    "derive",
    [
        lambda a: a.asformat("coo"),
        lambda a: a.asformat("dcsr"),
        lambda a: a.asformat("csc"),
        lambda a: a.reshape(-1),
        lambda a: a[:, :2],
        sa.tril,
    ],
)
def test_values_that_happen_not_to_move_are_not_shared(derive):
    tensor = sa.asarray(np.eye(2), "csr")
    derived = derive(tensor)
    derived *= 2
    assert (tensor.sum(), derived.sum()) == (2, 4)


def test_an_array_with_no_zeros_is_not_shared_with_its_sparse_form():
    tensor = sa.asarray(dense := np.ones((2, 2)), "csr")
    tensor *= 2
    assert (dense.sum(), tensor.sum()) == (4, 8)


def test_a_slice_changes_in_place_or_not_at_all():
    tensor = sa.asarray(np.eye(3), "csr")
    tensor[:2] *= 2
    with pytest.raises(TypeError, match="pattern is fixed"):
        tensor[:, :2] *= 5
    assert tensor.values.tolist() == [2, 2, 1]
