"""`jvp` and `vjp`, against derivatives worked out by hand. `drawing_transforms.py` covers the operators."""

import numpy as np
import pytest
from samples import HUGE, array, assert_matches, assert_same_pattern, hypersparse, sparse

import sparsa as sa

A, a = sparse(5, 4)
x, t, g = array(4) / 4, array(4, seed=1), array(5, seed=2)
jacobian = a * np.cos(x)


def f(x):
    return A @ sa.sin(x)


def test_trees_integers_and_aux():
    def run(tree, ids):
        return {"y": tree["x"][ids] * tree["scale"], "ids": ids + 1}, "note"

    ids = np.array([3, 0, 3])
    primals = {"x": x, "scale": 2.0}, ids
    value, tangent, aux = sa.jvp(run, primals, ({"scale": 1.0, "x": t}, np.zeros(3)), has_aux=True)
    assert_matches(value["y"], 2 * x[ids])
    assert_matches(tangent["y"], 2 * t[ids] + x[ids])
    assert aux == "note" and not tangent["ids"].any()
    _, pull_back, aux = sa.vjp(run, *primals, has_aux=True)
    tree, zeros = pull_back({"y": np.ones(3), "ids": ids})
    assert_matches(tree["x"], np.array([2.0, 0, 0, 4]))
    assert aux == "note" and tree["scale"] == x[ids].sum() and not zeros.any()


@pytest.mark.parametrize("format", ["csr", "coo", "bsr(2,2)", "hyb"])
def test_a_sparse_tangent_has_its_primals_pattern(format):
    B, dense = A.asformat(format), array(5, 4, seed=3)
    value, tangent = sa.jvp(lambda B: B * B, (B,), (dense,))
    assert_same_pattern(tangent, value)
    assert_matches(tangent, 2 * a * dense)
    (cotangent,) = sa.vjp(lambda B: B * B, B)[1](dense)
    assert_same_pattern(cotangent, B)
    assert_matches(cotangent, 2 * a * dense)


def test_nothing_turns_dense():
    H = hypersparse()
    tangent = sa.jvp(lambda H: H @ H, (H,), (H,))[1]
    assert tangent.shape == (HUGE, HUGE) and np.array_equal(tangent.values, 2 * (H @ H).values)


def test_jacobians_and_hessians():
    assert_matches(sa.vmap(lambda t: sa.jvp(f, (x,), (t,))[1], out_axes=1)(np.eye(4)), jacobian)
    assert_matches(sa.vmap(sa.vjp(f, x)[1])(np.eye(5))[0], jacobian)
    assert_matches(sa.jit(lambda x: sa.vmap(sa.vjp(f, x)[1])(np.eye(5))[0])(x), jacobian)
    product = -(g @ a) * np.sin(x) * t
    assert_matches(sa.jvp(sa.grad(lambda x: f(x) @ g), (x,), (t,))[1], product)
    assert_matches(sa.grad(lambda x: sa.jvp(f, (x,), (t,))[1] @ g)(x), product)
    assert_matches(sa.grad(lambda x: sa.vjp(f, x)[1](g)[0] @ t)(x), product)
    assert_matches(sa.jvp(lambda x: sa.jvp(f, (x,), (t,))[1], (x,), (t,))[1], -a @ (np.sin(x) * t * t))


def test_a_loop_keeps_no_history():
    def power(x):
        return sa.scan(lambda carry, _: ((carry[0] * x, carry[0]), None), (x, np.zeros(4)), length=5)[0][1]

    pushed = sa.jit(lambda x, t: sa.jvp(power, (x,), (t,))[1])
    assert_matches(pushed(x, t), 5 * x**4 * t)
    assert "stack" not in str(pushed.explain(x, t))


def test_a_pull_back_belongs_to_the_call_that_made_it():
    point, weights, rng = x.copy(), t.copy(), np.random.default_rng(0)
    value, pull_back = sa.vjp(lambda x: x * x * weights * rng.random(4), point)
    point[:], weights[:] = 7, 9
    for call in pull_back, pull_back, sa.jit(lambda g: pull_back(g)):
        assert_matches(call(np.ones(4))[0], 2 * value / x)
    value, pull_back = sa.vjp(lambda x: x * x, x)
    assert_matches(call(np.ones(4))[0], 2 * x)


def test_a_pull_back_through_loops_and_built_patterns():
    def run(A, x, n):
        S = A.T @ A
        return sa.scan(lambda y, _: (S.with_values(S.values / n) @ y, None), x, length=3)[0]

    found = sa.vjp(lambda A, x: run(A, x, A.nnz), A, x)[1](t)
    expected = sa.grad(lambda A, x: run(A, x, A.nnz) @ t, (0, 1))(A, x)
    assert_matches(found[0], expected[0].to_numpy())
    assert_matches(found[1], np.linalg.matrix_power(a.T @ a / A.nnz, 3) @ t)


def test_pytorch():
    torch = pytest.importorskip("torch")
    point = torch.tensor(x, requires_grad=True)
    product = -(g @ a) * np.sin(x) * t
    (sa.jvp(f, (point,), (torch.tensor(t),))[1] @ torch.tensor(g)).backward()
    assert_matches(point.grad.numpy(), product)
    (sa.vjp(f, point)[1](torch.tensor(g))[0] @ torch.tensor(t)).backward()
    assert_matches(point.grad.numpy(), 2 * product)


def escaped():
    kept = []
    sa.jit(lambda x: kept.append(sa.vjp(f, x)[1]) or x)(x)
    kept[0](g)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: sa.jvp(f, x, t), TypeError, "primals must be a tuple"),
        (lambda: sa.jvp(f, (x,), (t, t)), TypeError, "nested as primals"),
        (lambda: sa.jvp(f, (x,), (g,)), ValueError, r"tangent has shape \(5,\), and its primal has \(4,\)"),
        (lambda: sa.jvp(f, (np.arange(4),), (t,)), TypeError, "real floats"),
        (lambda: sa.jvp(lambda x: x * 1j, (x,), (t,)), TypeError, "complex"),
        (lambda: sa.vjp(3, x), TypeError, "takes a function"),
        (lambda: sa.vjp(f, x)[1](t), ValueError, r"cotangent has shape \(4,\), and its value has \(5,\)"),
        (lambda: sa.vjp(f, x)[1]((g, g)), TypeError, "nested as the function's value"),
        (escaped, TypeError, "kept after its function returned"),
    ],
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, sa.SparsaError)


def test_while_loops_branches_and_sparse_carries():
    S, s = sparse(4, 4)

    def power(S):
        grown = sa.while_loop(lambda c: c[1] < 2, lambda c: (c[0] @ S, c[1] + 1), (S, 0))[0]
        return sa.cond(sa.sum(S * S) > 0, lambda P: P * P, lambda P: P, grown)

    value, tangent = sa.jvp(power, (S,), (S,))
    assert_same_pattern(tangent, value)
    assert_matches(tangent, 6 * (s @ s @ s) ** 2)
