import numpy as np
import pytest
from optim.references import reference, resting_batches, row_sparse

import sparsa as sa

RULES = [
    ("SGD", {}, 3),
    ("SGD", {"weight_decay": 0.05}, 1),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True, "weight_decay": 0.5}, 3),
    ("SGD", {"momentum": 0.99, "weight_decay": 0.02, "nesterov": True}, 1),
    ("Adagrad", {"lr_decay": 0.01, "initial_accumulator_value": 0.1}, 19),
    ("RowWiseAdagrad", {"initial_accumulator_value": 0.5}, 19),
    ("Adam", {}, 1),
    ("Adam", {"betas": (0.9, 0.5), "amsgrad": True}, 2),
    ("Adam", {"betas": (0.0, 0.9)}, 1),
    ("AdamW", {"weight_decay": 0.1}, 1),
    ("AdamW", {"betas": (0.97, 0.99), "eps": 1e-3}, 19),
    ("FTRL", {"l1": 0.3, "l2": 0.1}, 3),
    ("AdamW", {}, 1031),  # too wide to specialise on
]


def rate(step):
    return 0.02 * (1.1 + np.sin(step / 37)) * min(1, (step + 1) / 50)


@pytest.mark.parametrize(("name", "options", "width"), RULES, ids=lambda value: str(value).replace(" ", ""))
def test_rows_that_rest_get_the_dense_rule(name, options, width):
    rng = np.random.default_rng(0)
    start = rng.normal(size=(26, width))
    table, dense = sa.Parameter(raw := start.copy()), reference(name, [start], lr=0.1, **options)
    optimizer = getattr(sa.optim, name)([table], lr=0.1, **options)
    step = optimizer.minimize(lambda table, ids, targets: sa.sum(sa.tanh(table[ids] - targets)))
    for number, ids in enumerate(resting_batches(rng, 1000, len(start))):
        targets, gradient = rng.normal(size=(len(ids), width)), np.zeros_like(start)
        errors = np.tanh(dense.weights[0][ids] - targets)
        np.add.at(gradient, ids, 1 - errors**2)
        optimizer.lr = rate(number)
        dense.step([gradient], rate(number))
        assert step(ids, targets) == pytest.approx(errors.sum(), abs=1e-9)
    np.testing.assert_allclose(table.to_numpy(), dense.weights[0], rtol=0, atol=1e-9)
    optimizer.flush()
    np.testing.assert_allclose(raw, dense.weights[0], rtol=0, atol=1e-9)


@pytest.mark.parametrize(("name", "options", "width"), [RULES[n] for n in (3, 5, 9, 11)], ids=lambda v: str(v)[:12])
def test_dense_and_row_sparse_gradients_mix(name, options, width):
    """Past the first growth of the history, for a table and for a vector."""
    rng = np.random.default_rng(1)
    starts = [rng.normal(size=(12, width, 2)), rng.normal(size=40)]
    parameters, dense = [sa.Parameter(start.copy()) for start in starts], reference(name, starts, lr=0.1, **options)
    optimizer = getattr(sa.optim, name)(parameters, lr=0.1, **options)
    for number, ids in enumerate(resting_batches(rng, 2200 if name == "SGD" else 300, 12)):
        gradients = [rng.normal(size=start.shape) for start in starts]
        given = gradients
        if number % 130 != 100 or number > 400:
            for gradient in gradients:
                gradient[np.setdiff1d(np.arange(len(gradient)), ids)] = 0
            given = [row_sparse(gradient, ids) for gradient in gradients]
        optimizer.lr = rate(number)
        optimizer.step(given)
        dense.step(gradients, rate(number))
    for parameter, expected in zip(parameters, dense.weights):
        np.testing.assert_allclose(parameter.to_numpy(), expected, rtol=0, atol=1e-9)


def test_a_repeated_id_is_summed_before_the_update():
    table = sa.Parameter(np.array([[10.0]]))
    optimizer = sa.optim.Adagrad([table], lr=1)
    optimizer.minimize(lambda table, ids, scales: sa.sum(table[ids] * scales))(np.array([0, 0]), np.array([[3.0], [4]]))
    assert optimizer.get_state(table)["sum"] == 49
    assert table[0, 0] == pytest.approx(9)


@pytest.mark.parametrize(("lazy", "expected"), [(False, [0.8330, 0.9256]), (True, [0.9, 0.9256])])
def test_lazy_or_not(lazy, expected):
    table = sa.Parameter(np.ones(2))
    optimizer = sa.optim.Adam([table], lr=0.1, lazy=lazy)
    for row in 0, 1:
        optimizer.step([row_sparse(np.ones(2), [row])])
    np.testing.assert_allclose(table.to_numpy(), expected, atol=5e-5)


@pytest.mark.parametrize("name", ["Adam", "Adagrad", "RowWiseAdagrad"])
def test_coupled_weight_decay_is_refused_on_rows_only(name):
    table = sa.Parameter(np.ones((3, 2)))
    optimizer = getattr(sa.optim, name)([table], weight_decay=0.1)
    with pytest.raises(ValueError, match=r"AdamW.*lazy=True"):
        optimizer.step([row_sparse(np.ones((3, 2)), [1])])
    with pytest.raises(sa.SparsaError, match=r"AdamW.*lazy=True"):
        optimizer.minimize(lambda table, ids: sa.sum(table[ids]))(np.array([1]))
    assert (table.to_numpy() == 1).all()
    if name != "RowWiseAdagrad":
        dense = reference(name, [np.ones((3, 2))], weight_decay=0.1)
        optimizer.step([np.eye(3, 2)])
        dense.step([np.eye(3, 2)], optimizer.lr)
        np.testing.assert_allclose(table.to_numpy(), dense.weights[0], rtol=1e-12)


def test_any_option_may_change_between_steps():
    rng = np.random.default_rng(2)
    start = rng.normal(size=(12, 1))
    table, dense = sa.Parameter(start.copy()), reference("AdamW", [start], weight_decay=0)
    optimizer = sa.optim.AdamW([table], weight_decay=0)
    changes = {20: {"weight_decay": 0.3}, 40: {"betas": (0.8, 0.9)}, 60: {"eps": 0.1, "weight_decay": 0.1}}
    for number, ids in enumerate(resting_batches(rng, 80, 12)):
        for own in optimizer, dense.optimizer:
            own.param_groups[0].update(changes.get(number, {}))
        gradient = np.zeros_like(start)
        gradient[ids] = rng.normal(size=(3, 1))
        optimizer.step([row_sparse(gradient, ids)])
        dense.step([gradient], optimizer.lr)
    np.testing.assert_allclose(table.to_numpy(), dense.weights[0], rtol=0, atol=1e-12)
    state, expected = optimizer.get_state(table), dense.optimizer.state[dense.tensors[0]]
    assert set(state) == set(expected)
    for name in state:
        np.testing.assert_allclose(state[name], expected[name], rtol=1e-10)


class RMSprop(sa.optim.Optimizer):
    def __init__(self, params, lr, alpha=0.99, momentum=0.8):
        super().__init__(params, {"lr": lr, "alpha": alpha, "momentum": momentum})

    def initial_state(self, options):
        return {"square_avg": 0, "momentum_buffer": 0}

    def update(self, weight, gradient, state, options, step):
        square = options.alpha * state["square_avg"] + (1 - options.alpha) * gradient**2
        velocity = options.momentum * state["momentum_buffer"] + gradient / (sa.sqrt(square) + 1e-8)
        return weight - options.lr * velocity, {"square_avg": square, "momentum_buffer": velocity}


def test_a_users_rule_gets_its_catch_up():
    rng = np.random.default_rng(3)
    start = rng.normal(size=(12, 5))
    table, dense = sa.Parameter(start.copy()), reference("RMSprop", [start], momentum=0.8)
    optimizer = RMSprop([table], 0.1)
    for number, ids in enumerate(resting_batches(rng, 300, 12)):
        gradient = np.zeros_like(start)
        gradient[ids] = rng.normal(size=(3, 5))
        optimizer.lr = rate(number)
        optimizer.step([row_sparse(gradient, ids)])
        dense.step([gradient], rate(number))
    np.testing.assert_allclose(table.to_numpy(), dense.weights[0], rtol=0, atol=1e-10)


def with_rule(update, **state):
    members = {"update": lambda self, *arguments: update(*arguments), "initial_state": lambda self, options: state}
    return type("Mine", (sa.optim.Optimizer,), members)([sa.Parameter(np.ones((3, 2)))], {"lr": 0.1})


def test_a_rule_whose_steps_never_die_away_is_refused_on_rows():
    def lion(weight, gradient, state, options, step):
        return weight - options.lr * sa.sign(state["m"] + gradient), {"m": 0.9 * state["m"] + gradient}

    with pytest.raises(ValueError, match=r"Mine.*sign.*lazy=True"):
        with_rule(lion, m=0).step([row_sparse(np.ones((3, 2)), [1])])


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda w, g, *_: (w - g / sa.norm(g), {}), "each row by itself"),
        (lambda w, g, *_: (w - g[::-1], {}), "each row by itself"),
        (lambda w, g, *_: (w - sa.cumsum(g, axis=1), {}), "each row by itself"),
        (lambda w, g, *_: (w - g * np.ones(5), {}), "no other array"),
        (lambda w, g, *_: w - g, "must return a pair"),
        (lambda w, g, *_: (w, {"m": g}), "'m'"),
        (lambda w, g, *_: (w, {"total": g}), r"\(rows, 1\)"),
    ],
)
def test_a_rule_that_cannot_work_by_rows_is_refused(update, message):
    with pytest.raises(sa.SparsaError, match=message):
        with_rule(update, total=sa.optim.PerRow())


@pytest.mark.parametrize("target", ["haswell", "neoverse-n1"])
def test_a_step_compiles_for_other_processors(target):
    tables = [sa.Parameter.normal((9, width)) for width in (1, 12)]
    step = sa.optim.AdamW(tables).minimize(lambda U, V, ids: sa.sum(U[ids] * V[ids]))
    explanation = step.explain(np.array([1]), target=target)
    assert str(explanation).count("= group by") == 1 and "sqrt" in explanation.assembly
