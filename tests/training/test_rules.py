import numpy as np
import pytest
from training.references import reference, resting_batches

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
