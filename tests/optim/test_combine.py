import threading
from pathlib import Path

import numpy as np
import pytest

import sparsa as sa
from sparsa.optim import Adam, AdamW, RowWiseAdagrad, combine

RANDOM = np.random.default_rng(0)
TABLE, WEIGHTS = RANDOM.normal(size=(30, 4)), RANDOM.normal(size=4)
BATCHES = [(RANDOM.integers(30, size=8), RANDOM.normal(size=8)) for _ in range(6)]


def loss(table, w, ids, y):
    return sa.sum((table[ids] @ w - y) ** 2) / 2


def optimizers(rule=RowWiseAdagrad):
    return rule([sa.Parameter(TABLE.copy())], lr=0.1, eps=1e-8), Adam([sa.Parameter(WEIGHTS.copy())], lr=0.01)


def by_hand(max_norm):
    table, w, squares, mean, variance = TABLE.copy(), WEIGHTS.copy(), np.zeros((30, 1)), 0, 0
    for step, (ids, y) in enumerate(BATCHES, 1):
        errors, of_table = table[ids] @ w - y, np.zeros_like(table)
        np.add.at(of_table, ids, np.outer(errors, w))
        of_w = errors @ table[ids]
        scale = min(1, (max_norm or np.inf) / (np.sqrt((of_table**2).sum() + of_w @ of_w) + 1e-6))
        of_table, of_w = of_table * scale, of_w * scale
        squares += (of_table**2).mean(axis=1, keepdims=True)
        table -= 0.1 * of_table / (np.sqrt(squares) + 1e-8)
        mean, variance = 0.9 * mean + 0.1 * of_w, 0.999 * variance + 0.001 * of_w**2
        w -= (0.01 if step < 4 else 0.002) * mean / (1 - 0.9**step) / (np.sqrt(variance / (1 - 0.999**step)) + 1e-8)
    return table, w


@pytest.mark.parametrize(("is_compiled", "max_norm"), [(True, None), (True, 2.0), (False, None)])
def test_each_parameter_follows_its_own_rule(is_compiled, max_norm):
    tables, layers = optimizers()
    both = combine(combine(tables), layers)
    step = both.minimize(loss, max_norm=max_norm)
    for number, batch in enumerate(BATCHES):
        layers.lr = 0.01 if number < 3 else 0.002
        if is_compiled:
            step(*batch)
        else:
            both.step(sa.grad(loss, (0, 1))(*both.params, *batch))
    for parameter, expected in zip([*tables.params, *layers.params], by_hand(max_norm), strict=True):
        assert parameter.to_numpy() == pytest.approx(expected, abs=1e-9)
    assert [both.get_state(parameter)["step"] for parameter in both.params] == [6, 6]
    both.set_state(both.params[1], {"step": 9})
    assert layers.get_state(both.params[1])["step"] == 9


@pytest.mark.parametrize("rule", [RowWiseAdagrad, AdamW])
def test_a_loaded_run_goes_on_with_the_same_bits(rule, tmp_path):
    first, second = combine(*optimizers(rule)), combine(*optimizers(rule))
    steps = first.minimize(loss), second.minimize(loss)
    first.param_groups[1]["lr"] = 0.5
    for batch in BATCHES[:3]:
        steps[0](*batch)
    first.save(path := tmp_path / "run", {"epoch": 1})
    assert second.load(path) == {"epoch": 1}
    for batch in BATCHES[3:]:
        assert steps[0](*batch) == steps[1](*batch)
    assert all(np.array_equal(a.to_numpy(), b.to_numpy()) for a, b in zip(first.params, second.params))

    for other in combine(*optimizers(rule)[::-1]), optimizers(rule)[0]:
        with pytest.raises(sa.SparsaError, match=rf"the optimizer is {rule.__name__} \+ Adam in the checkpoint"):
            other.load(path)
    assert list(Path(tmp_path).iterdir()) == [path]


def test_threads_that_combine_in_either_order_lose_no_step():
    tables, layers = optimizers()
    forward, backward = combine(tables, layers), combine(layers, tables)
    calls = [(forward, [TABLE, WEIGHTS]), (backward, [WEIGHTS, TABLE]), (layers, [WEIGHTS])]
    threads = [threading.Thread(target=lambda o=o, g=g: [o.step(g) for _ in range(200)]) for o, g in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [forward.get_state(parameter)["step"] for parameter in forward.params] == [400, 600]


def test_misuse():
    tables, layers = optimizers()
    both = combine(tables, layers)
    for call, kind, cause in [
        (combine, ValueError, "at least one"),
        (lambda: combine([tables, layers]), TypeError, "not a list"),
        (lambda: combine(both, tables), ValueError, "the same parameter"),
        (lambda: both.step([None]), ValueError, "2 parameters"),
        (lambda: setattr(both, "lr", 0.1), TypeError, "a learning rate each"),
        (lambda: both.add_param_group({"params": []}), TypeError, "add the group"),
        (lambda: (layers.add_param_group({"params": tables.params}), both.step([None] * 3)), ValueError, "the same"),
    ]:
        with pytest.raises(kind, match=cause) as caught:
            call()
        assert isinstance(caught.value, sa.SparsaError)
