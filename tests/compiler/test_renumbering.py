"""A clustered order is carried through a program, and changes no result."""

import numpy as np
import pytest
from drawing_chains import run_draw
from recording import clear_log, record, try_alone, with_format
from samples import array, assert_matches, sparse

import sparsa as sa
from sparsa import heuristics
from sparsa.dispatch.programs import forget_programs


def loop(A, X, W):
    """The second carry is renumbered only because the first is."""

    def step(carry, _):
        H, total = carry
        return (0.1 * (A @ H) + X, total + H), H.sum(axis=0)

    (H, total), sums = sa.scan(step, (X, X * 2), length=3)
    return H, total, sums


def plain_loop(a, X, W):
    H = [X]
    for _ in range(3):
        H.append(0.1 * (a @ H[-1]) + X)
    return H[3], X * 2 + sum(H[:3]), np.stack([own.sum(axis=0) for own in H[:3]])


def outputs_between(A, X, W):
    H = A @ X
    return H, A @ H


# Each with its oracle, if NumPy cannot run it, and the number of arrays that are copied into or out of the order.
PROGRAMS = {
    "layers": (lambda A, X, W: A @ (A @ (A @ X)), None, 1),
    "dense between": (lambda A, X, W: (A @ (np.tanh(A @ X) @ W)) @ W, None, 1),
    "teleport": (lambda A, X, W: A @ (A @ X + X) + X, None, 1),
    "transposed": (lambda A, X, W: ((A @ X).T @ A).T, None, 1),
    "sum at the end": (lambda A, X, W: X.T @ (A @ (A @ X)), None, 1),
    "outputs between": (outputs_between, None, 2),
    "order matters": (lambda A, X, W: A @ np.cumsum(A @ X, axis=0), None, 2),
    "slices": (lambda A, X, W: (A @ (A @ X))[:7] * (A @ X)[1:8], None, None),
    "places of maxima": (lambda A, X, W: np.argmax(A @ (A @ X), axis=0), None, None),
    "loop": (loop, plain_loop, 4),
}


def copies(plan):
    return sum("order[" in line or "places[" in line for line in plan.conversions)


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    program, oracle, expected_copies = PROGRAMS[name]
    (A, a), arrays, jitted = sparse(30, 30, format="clustered"), (array(30, 8), array(8, 8)), sa.jit(program)
    found, expected = jitted(A, *arrays), (oracle or program)(a, *arrays)
    for own, wanted in zip(found, expected) if isinstance(found, tuple) else [(found, expected)]:
        assert_matches(own, wanted)
    assert expected_copies in (None, copies(jitted.explain(A, *arrays)))


def test_a_drawn_chain():
    run_draw(1)


def test_rows_and_columns_of_a_rectangle_have_their_own_orders():
    normal = sa.jit(lambda A, x: A @ (A.T @ (A @ x)))
    for shape in (30, 20), (20, 20), (5, 40):
        (A, a), x = sparse(*shape, format="clustered"), array(shape[1])
        assert_matches(normal(A, x), a @ (a.T @ (a @ x)))
    assert copies(normal.explain(A, x)) == 1


def test_two_matrices_do_not_share_an_order():
    (A, a), x = sparse(30, 30, format="clustered"), array(30)
    B = sa.asarray(b := np.roll(a, 1, axis=0), "clustered")
    assert_matches(sa.jit(lambda A, B, x: A @ (B @ (A @ (B @ x))))(A, B, x), a @ (b @ (a @ (b @ x))))


def test_a_solver_stays_in_the_order():
    a = sparse(30, 30)[1]
    a, b = a @ a.T + 5 * np.eye(30), array(30)
    A, solve = sa.asarray(a, "clustered"), sa.jit(lambda A, b: sa.solve(A, b, "cg", rtol=1e-12))
    assert np.allclose(solve(A, b), np.linalg.solve(a, b))
    lines = solve.explain(A, b).conversions
    assert lines and not any("each step" in line for line in lines)


def test_gradients_of_values_and_features():
    (A, a), X = sparse(30, 30, format="clustered"), array(30, 8)
    of_A, of_X = sa.jit(sa.grad(lambda A, X: sa.sum(A @ (A @ X)), argnums=(0, 1)))(A, X)
    ones = np.ones_like(X)
    assert_matches(of_X, a.T @ a.T @ ones)
    assert np.allclose(of_A.to_numpy(), (ones @ (a @ X).T + a.T @ ones @ X.T) * (a != 0))


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_tuned_program_carries_the_order_and_a_lone_product_keeps_its_format(is_constant):
    (A, a), X, (program, *_) = sparse(30, 30), array(30, 8), PROGRAMS["layers"]
    A, layers = sa.constant(A) if is_constant else A, sa.jit(program)
    records = record(layers, (A, X, None), with_format("clustered"))
    try:
        assert_matches(layers(A, X, None), a @ a @ a @ X)
        assert copies(layers.explain(A, X, None)) == 1
        assert not sa.jit(lambda A, X: A @ X).explain(A, X).conversions
    finally:
        clear_log()
        forget_programs({own.task for own in records})


def test_the_tuner_tries_clustered_formats(monkeypatch):
    monkeypatch.setattr(heuristics, "FEWEST_CLUSTERED", 0)
    community = np.random.default_rng(0).permutation(600) % 40
    A, X, formats = sa.asarray((community[:, None] == community) * 2.0, "csr"), array(600, 32), set()

    def choose(candidates):
        layouts = [own for own in candidates.layouts_near(()) if "clustered" in str(own)]
        is_first = not formats
        formats.update(str(format) for ((_, format),) in layouts)
        return [candidates.make(layout, {}) for layout in layouts[:3]] * is_first

    assert len(try_alone(lambda A, X: A @ (A @ X), (A, X), choose)) == 3
    assert any("clustered(j)" in text for text in formats) and any("grouped" in text for text in formats)
    assert not any("clustered(j)" in str(own) for own in sa.tasks(lambda A, X: A @ X, A, X)[0].candidates())
