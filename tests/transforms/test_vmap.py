"""`vmap`, against NumPy on the whole batch. `drawing_transforms.py` covers the operators."""

import numpy as np
import pytest
from drawing_transforms import DRAWS_PER_FUNCTION, run_draw
from samples import array, assert_matches, sparse

import sparsa as sa

A, a = sparse(5, 4)
X, V = array(3, 4), array(3, A.nnz)
stack = np.stack([A.with_values(values).to_numpy() for values in V])


def in_turn(x):
    """The same values, through a node that has no batching rule."""
    return sa.compute("y[i] = x[i]", x=x, schedule=sa.Schedule())


@pytest.mark.parametrize("function", [14, 8, 9, 17, 11, 19, 13])  # one of each kind
def test_drawn_functions(function):
    run_draw(function * DRAWS_PER_FUNCTION)


@pytest.mark.parametrize("through", [lambda x: x, in_turn])
def test_axes_trees_and_keywords(through):
    def run(tree, scale, *, shift):
        return {"y": A @ through(tree["x"]) * scale + shift, "fixed": tree["w"] * 2}, tree["w"]

    mapped = sa.vmap(run, ({"x": -1, "w": None}, None), ({"y": 1, "fixed": None}, 0))
    for size in 3, 1, 0:
        tree, repeated = mapped({"x": X[:size].T, "w": X[0]}, 2, shift=X[:size, 0])
        assert_matches(tree["y"], a @ X[:size].T * 2 + X[:size, 0])
        assert_matches(tree["fixed"], X[0] * 2)
        assert_matches(repeated, np.tile(X[0], (size, 1)))


def test_products_are_batched_and_sizes_stay_symbolic():
    traces = []
    mapped = sa.jit(sa.vmap(lambda A, x: traces.append(1) or sa.relu(A @ x), (None, 0)))
    for size in 40, 50:
        assert_matches(mapped(A, batch := array(size, 4)), np.maximum(batch @ a.T, 0))
    assert len(traces) == 1 and "scan" not in str(mapped.explain(A, X))


@pytest.mark.parametrize("through", [lambda x: x, in_turn])
def test_items_share_a_pattern(through):
    S = sa.vmap(lambda values: A.with_values(through(values)))(V)
    assert_matches(S, stack)
    assert S.format == "(b, i, j) -> (i: dense, j: compressed, b: dense)"
    assert_matches(sa.vmap(lambda B, x: B @ through(x))(S, X), np.einsum("bij,bj->bi", stack, X))
    assert_matches(sa.vmap(lambda B: through(B.values))(S), V)
    assert_matches(sa.vmap(lambda B: through(B.values))(sa.asarray(stack, S.format)), V)
    assert_matches(
        sa.vmap(lambda B: B.with_values(through(B.values)).T @ A, out_axes=1)(S), np.einsum("bij,ik->jbk", stack, a)
    )
    gradient = sa.grad(lambda S: sa.sum(sa.vmap(lambda B, x: B @ through(x))(S, X)))(S)
    assert_matches(gradient, (a != 0) * X[:, None])


@pytest.mark.parametrize("through", [lambda x: x, in_turn])
@pytest.mark.parametrize("format", ["csf", "coo"])
def test_items_with_patterns_of_their_own(format, through):
    T, dense = sparse(5, 3, 4, format=format)
    assert_matches(sa.vmap(lambda B, x: B @ through(x), (1, 0))(T, X), np.einsum("ibj,bj->bi", dense, X))
    found = sa.vmap(lambda B, x: B * through(x) + A, (1, 0), 1)(T, X)
    assert_matches(found, dense * X + a[:, None])
    assert found.nnz == np.count_nonzero((dense != 0) | (a != 0)[:, None])
    gradient = sa.grad(lambda T: sa.sum(sa.vmap(lambda B, x: B * through(x) + A, (1, 0))(T, X)))(T)
    assert_matches(gradient, (dense != 0) * X)


@pytest.mark.parametrize("format", ["csr", "csc", "hyb"])
def test_rows_of_a_matrix(format):
    B = A.asformat(format)
    assert_matches(sa.vmap(lambda row: row @ X.T)(B), a @ X.T)
    assert_matches(sa.vmap(lambda row: sa.softmax(row))(B), sa.softmax(A, axis=1).to_numpy())
    assert_matches(sa.vmap(lambda row: row @ A.T)(B), a @ a.T)
    assert_matches(sa.vmap(lambda column: column.nnz + 0 * column.sum(), 1)(B), (a != 0).sum(0) * 1.0)


def test_maps_of_maps_and_of_gradients():
    assert_matches(
        sa.vmap(lambda x: sa.vmap(lambda values: A.with_values(values) @ x)(V))(X), np.einsum("vij,xj->xvi", stack, X)
    )
    each = sa.vmap(sa.grad(lambda A, x: sa.sum((A @ x) ** 2) / 2), (None, 0))(A, X)
    assert_matches(each, (X @ a.T)[:, :, None] * X[:, None] * (a != 0))
    held = sa.grad(lambda X: sa.sum(sa.vmap(lambda x: x * sa.stop_gradient(x))(X)))(X)
    assert_matches(held, X)


def test_pytorch():
    torch = pytest.importorskip("torch")
    values = torch.tensor(V, requires_grad=True)
    sa.vmap(lambda values, x: A.with_values(values) @ x)(values, torch.tensor(X)).sum().backward()
    assert_matches(values.grad.numpy(), X[:, A.coords[1]])


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (
            lambda: sa.vmap(sa.add)(X, X.T),
            ValueError,
            "unequal sizes: 3 along axis 0 of argument 0, 4 along axis 0 of argument 1",
        ),
        (lambda: sa.vmap(sa.sin, 2)(X), ValueError, "axis 2 of argument 0, which has 2 dimensions"),
        (lambda: sa.vmap(sa.add)(X, 1.0), ValueError, "argument 1, which has 0 dimensions"),
        (lambda: sa.vmap(sa.sin, None)(X), ValueError, "needs an argument to map"),
        (lambda: sa.vmap(sa.sin, (0, 0))(X), ValueError, "2 items, and the call has 1"),
        (lambda: sa.vmap(sa.sin, ({"x": 0},))(X), ValueError, "not nested so"),
        (lambda: sa.vmap(sa.sin, 0.5), TypeError, "in_axes"),
        (lambda: sa.vmap(sa.sin, "0"), TypeError, "in_axes"),
        (lambda: sa.vmap(sa.sin, 0, None)(X), ValueError, "out_axes is None"),
        (lambda: sa.vmap(sa.sin, 0, 2)(X), ValueError, "axis 2 of a result"),
        (lambda: sa.vmap(lambda x, id: x[id])(X, np.array([0, 1, 4])), IndexError, "4"),
    ],
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, sa.SparsaError)


def test_items_that_take_their_own_ways():
    halved = sa.vmap(lambda x: sa.while_loop(lambda x: x > 1, lambda x: x / 2, x))
    assert_matches(halved(np.array([0.5, 3, 20])), np.array([0.5, 0.75, 0.625]))
    assert_matches(sa.grad(lambda x: halved(x).sum())(np.array([0.5, 3, 20])), 0.5 ** np.array([0, 2, 5]))
    kept = sa.vmap(lambda values: (B := A.with_values(values)).keep(B > 0))(V)
    assert_matches(kept, np.maximum(stack, 0))
    assert kept.nnz == (stack > 0).sum()


def test_items_that_take_the_same_steps_share_one_loop():
    def run(x, inputs):
        step = lambda c, u: ((c[1], sa.tanh(A.T @ (A @ c[0]) / 50 + u), c[2] + 1), c[0] * c[2])  # noqa: E731
        last, outputs = sa.scan(step, (np.ones(4), x, 0), inputs)
        return sa.while_loop(lambda c: c[1] > 0, lambda c: (c[0] * x, c[1] - 1), (outputs, last[2]))[0]

    inputs, mapped, alone = array(3, 5, 4), sa.jit(sa.vmap(run)), sa.jit(run)
    assert_matches(mapped(X, inputs), np.stack([*map(alone, X, inputs)]))
    assert str(mapped.explain(X, inputs)).count("scan(") == 2
