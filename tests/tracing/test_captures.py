"""A traced function reads what lies outside it as its Python would: at each call, and as it is when used."""

import collections
import dataclasses
import functools
import gc
import itertools
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
from samples import array, assert_matches, misaligned, sparse

import sparsa as sa

X = np.ones(2)
SCALE = 2.0


def counting(function):
    """The jitted function, and a list with an item for each of its traces."""
    traces = []

    def counted(*arguments):
        traces.append(None)
        return function(*arguments)

    return sa.jit(counted), traces


def test_an_array_is_read_as_it_was_when_used():
    def function(x):
        w, total = np.ones(3), 0
        for _ in range(3):
            total = total + sa.sum(x * w)
            w *= 0.5
        return total

    for _ in range(2):
        value, gradient = sa.value_and_grad(function)(np.ones(3))
        assert value == 5.25 and gradient.tolist() == [1.75] * 3


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: np.ones((2, 4))[:, 0], lambda w: w.fill(3)),
        (lambda: np.ones(()), lambda w: w.fill(3)),
        (lambda: [1.0, 1.0], lambda w: w.__setitem__(slice(None), [3.0, 3.0])),
        (lambda: sa.asarray(np.ones(2), "csf"), lambda w: w.values.fill(3)),
        (lambda: sa.from_coo([[0, 1]], shape=(2,)), lambda w: w.__imul__(3)),
        (lambda: sp.coo_array(np.ones(2)), lambda w: w.data.fill(3)),
    ],
)
def test_any_kind_of_operand_is_read_as_it_was_when_used(make, change):
    def function(x):
        first = sa.sum(x * (w := make()))
        change(w)
        return first + 10 * sa.sum(x * w)

    jitted, traces = counting(function)
    assert jitted(X) == jitted(X) == 62 and len(traces) == 1


def test_a_function_that_changes_an_outside_array_does_so_at_each_call():
    before, after = np.ones(2), np.ones(2)

    def function(x):
        nonlocal before, after
        before *= 2
        y = x * before + x * after
        after *= 3
        return y

    jitted = sa.jit(function)
    assert [jitted(X)[0] for _ in range(3)] == [3, 7, 17]


def test_a_huge_array_that_changes_while_tracing_is_refused():
    def function(x):
        first = x + sa.sum(w := np.zeros(9_000_000))
        w[77] = 1
        return first

    with pytest.raises(TypeError, match="changed in place"):
        sa.jit(function)(X)


def test_a_rebound_variable_is_seen_and_compiles_nothing(monkeypatch):
    shift, weights = 1.0, np.ones(2)
    jitted = sa.jit(lambda x: x * SCALE * weights + shift)
    assert jitted(X).tolist() == [3, 3]
    before = sa.stats()["compiles"]
    shift = 7.0
    assert jitted(X).tolist() == [9, 9]
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert jitted(X).tolist() == [12, 12]
    old, weights = weakref.ref(weights), np.arange(2.0)
    assert jitted(X).tolist() == [7, 12] and sa.stats()["compiles"] == before
    gc.collect()
    assert old() is None


def test_a_number_worked_out_from_a_rebound_one_stops_compiling():
    step, counts = 1, []
    jitted = sa.jit(lambda x: x * 0.9**step + step)
    for step in range(1, 6):
        assert_matches(jitted(X), X * 0.9**step + step)
        counts.append(sa.stats()["compiles"])
    assert len(set(counts[1:])) == 1


class Layer:
    gain = 2.0

    def __init__(self):
        self.settings, self.activation = {"bias": 1.0, "epoch": 0}, sa.abs

    @property
    def twice(self):
        return 2 * self.gain

    def __call__(self, x):
        return self.activation(x * self.twice) + self.settings["bias"] + self.settings.get("more", 0)


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.layers[0], "gain", 3.0),
        lambda model: setattr(model.layers[1], "activation", sa.negative),
        lambda model: model.layers[0].settings.update(bias=5.0),
        lambda model: model.layers[0].settings.update(more=5.0),
        lambda model: model.layers.pop(),
        lambda model: model.layers.append(lambda x: x + 1),
        lambda model: setattr(model.last, "gain", 7.0),
        lambda model: setattr(model, "extra", 7.0),
    ],
)
def test_attributes_and_items_are_followed_through_other_functions(change):
    model = types.SimpleNamespace(layers=[Layer(), Layer()], last=Slotted(1.0))

    def forward(owner, x):
        for layer in owner.layers:
            x = layer(x)
        return x * owner.last.gain + getattr(owner, "extra", 0)

    inner = sa.jit(functools.partial(forward, model))
    outer = sa.jit(sa.value_and_grad(lambda x: sa.sum(inner(x))))
    for _ in range(2):
        assert_matches(inner(X), forward(model, X))
        assert outer(X)[0] == forward(model, X).sum()
        change(model)


def test_a_static_argument_and_a_loss_are_followed():
    layer = Layer()
    jitted = sa.jit(Layer.__call__, static_argnums=0)
    step = sa.optim.SGD([sa.Parameter(np.ones(2))], lr=0).minimize(lambda w: sa.sum(layer(w)))
    for layer.gain in 2.0, 3.0:
        assert jitted(layer, X).sum() == step() == layer(X).sum()


def test_what_the_function_does_not_read_causes_no_trace():
    layer, weights, bias, count = Layer(), np.ones(2), np.ones(2), 0

    def function(x):
        nonlocal count
        count += 1
        layer.last_input = x
        y = layer(x) * weights / np.sqrt(weights.shape[0])
        return y if bias is None else y + bias

    jitted, traces = counting(function)
    for layer.settings["epoch"] in range(3):
        weights += 1
        bias += 1
        assert_matches(jitted(X), 5 * weights / np.sqrt(2) + bias)
    assert count == len(traces) == 1


def test_a_switch_keeps_the_program_for_each_setting():
    mode = "double"
    jitted, traces = counting(lambda x: x * 2 if mode == "double" else x + 5)
    for mode in ["double", "shift"] * 3:
        assert jitted(X)[0] == (2 if mode == "double" else 6)
    assert len(traces) == 2


def test_what_python_computed_from_an_array_follows_it():
    w, flags, (tensor, _) = array(2, 400), np.array([True]), sparse(2, 2, density=1)
    functions = [
        lambda x: x @ (w * 2),
        lambda x: x @ w / w.max(),
        lambda x: x if flags[0] else -x,
        lambda x: tensor.copy() @ x + tensor @ x,
        lambda x: x @ tensor.to_numpy(),
        lambda x: sa.diags(w[:, 0]) @ x,
    ]
    jitted = [*map(sa.jit, functions)]
    for _ in range(3):
        for ours, function in zip(jitted, functions):
            assert_matches(ours(X), function(X))
        w[0, 0] += 10
        flags ^= True
        tensor.values[0] += 1


def test_a_captured_operand_that_had_to_be_converted_follows_its_source():
    matrix, crooked = sp.coo_array(([1.0, 1.0], ([1, 0], [0, 1]))), misaligned(np.ones(2), 3)
    swapped, listed = np.ones(2, ">f8"), [1.0, 1.0]
    jitted, traces = counting(lambda x: sa.matmul(matrix, x) * crooked * swapped)
    assert jitted(X).tolist() == [1, 1]
    matrix.data *= 3
    assert jitted(X).tolist() == [3, 3]
    matrix.row[:], crooked[0], swapped[0] = 0, 2, 5
    assert jitted(X).tolist() == [60, 0] and len(traces) == 1
    scaled = sa.jit(lambda x: x * listed)
    assert scaled(X)[0] == 1
    listed[0] = 4.0
    assert scaled(X)[0] == 4


def test_a_function_that_draws_or_counts_does_so_at_each_call():
    rng, seeds, step = np.random.default_rng(0), itertools.count(1), 0

    def stepping(x):
        nonlocal step
        step += 1
        return x * step

    for function in stepping, lambda x: x * next(seeds), lambda x: x * rng.random(2), lambda x: x * np.random.rand():
        jitted = sa.jit(function)
        assert len({jitted(X)[0] for _ in range(3)}) == 3


def test_a_function_that_reads_nothing_outside_has_no_guard():
    double = sa.jit(lambda x: x + x)
    assert double(np.ones(2)).tolist() == double(x=np.ones(2)).tolist() == [2, 2]
    assert [program.guard for programs in double._programs.values() for program in programs] == [None, None]


def weighted_mean(x, weights):
    return sa.sum(x * weights) / weights.sum()


def penalised(x, layers):
    for layer in layers:
        x = x * layer
    return sa.sum(x) + float(sum(np.sum(layer**2) for layer in layers))


@pytest.mark.parametrize("use", [weighted_mean, lambda x, weights: penalised(x, [weights, weights])])
def test_an_array_that_reaches_both_an_operator_and_numpy_under_another_name(use):
    weights = np.array([2.0, 3])
    jitted = sa.jit(lambda x: use(x, weights))
    for _ in range(2):
        assert jitted(X) == use(X, weights)
        weights *= 2


def test_a_large_array_that_numpy_reads_is_followed():
    w, x = np.ones(300_000), np.ones(300_000)
    tensor, held = sa.from_coo([np.arange(len(w))], w, shape=w.shape), {"w": w}

    def looped(x):
        for _ in range(3):
            x = x * w
        return sa.sum(x) / np.sum(w)

    def branched(x):
        most = w.max()
        return sa.sum(x * w) if most < 2 else -sa.sum(x * w)

    functions = [
        looped,
        branched,
        lambda x: weighted_mean(x, w),
        lambda x: penalised(x, [w, w]),
        lambda x: sa.sum(sa.multiply(w, np.sum(w)) * x),
        lambda x: sa.sum(x * held["w"]) * (1 if held["w"][7] < 2 else 3),
        lambda x: sa.sum(x * tensor) * (1 if tensor.values[7] < 2 else 3),
    ]
    jitted = [*map(sa.jit, functions)]
    for w[7] in 1, 50:
        for ours, function in zip(jitted, functions):
            assert_matches(ours(x), function(x))


def test_an_array_from_which_python_takes_a_size_or_a_decision_is_followed():
    ids, table, x = np.array([0, 1, 1, 2]), np.ones((40, 40), int), np.arange(4.0)

    def decided(x):
        total = np.sum(ids)
        return x * ids if total > 4 else -x * ids

    def repeated(x):
        for _ in range(np.count_nonzero(table - 1)):
            x = x + x
        return x

    def cut(x):
        length = ids[1]
        return sa.take(x, ids)[:length]

    functions = [
        decided,
        repeated,
        cut,
        lambda x: x[: table[2, 3]],
        lambda x: x[: max(table[2])],
        lambda x: sa.segment_sum(x, ids, len(np.unique(ids))),
    ]
    jitted = [*map(sa.jit, functions)]
    for ids[:], table[2, 3] in ([0, 1, 1, 2], 1), ([0, 2, 1, 3], 2):
        for ours, function in zip(jitted, functions):
            assert_matches(ours(x), function(x))


def test_views_of_an_array_for_operators_are_not_read_by_the_guard():
    layers, edges, bias = np.ones((2, 2, 2)), np.zeros((2, 200), int), np.ones(200)

    def function(x):
        return np.tanh(x @ layers[1] + bias[:2]) + sa.sum(sa.take(x, edges[0]) * np.asarray(bias[:, None]))

    jitted, traces = counting(function)
    for _ in range(2):
        assert_matches(jitted(X), function(X))
        layers += 1
        edges[0, 0], bias[0] = 1, 3
    assert len(traces) == 1


def test_an_array_that_only_operators_take_is_not_read_by_the_guard():
    w, table, held, (tensor, _) = np.ones((2, 2)), np.ones((9, 2)), {"bias": np.ones(2)}, sparse(2, 2, density=1)

    def function(x):
        y = x @ w + w.T @ x + held["bias"]
        y = y + sa.take(
            table,
            np.arange(2),
        )
        return y * tensor.sum(axis=0) / np.float32(3)

    jitted, traces = counting(function)
    for _ in range(2):
        assert_matches(jitted(X), function(X))
        for changed in w, table, held["bias"], tensor.values:
            changed += 1
    assert len(traces) == 1


def test_settings_that_are_reached_without_their_names(monkeypatch):
    def scaled(x, scale):
        return x * scale

    def imported(x):
        import sparsa_test_settings

        return x * sparsa_test_settings.scale

    record = dataclasses.make_dataclass("Record", ["scale"])(2.0)
    namespace, local, module = types.SimpleNamespace(), threading.local(), types.ModuleType("sparsa_test_settings")
    chain, mapping = collections.ChainMap({}, {}), collections.UserDict()
    monkeypatch.setitem(sys.modules, module.__name__, module)
    functions = [
        lambda x: scaled(x, **dataclasses.asdict(record)),
        lambda x: scaled(x, **vars(namespace)),
        lambda x: x * local.scale,
        lambda x: x * chain["scale"],
        lambda x: x * mapping["scale"],
        lambda x: x * float(os.environ["SPARSA_TEST_SCALE"]),
        imported,
    ]
    jitted = [*map(sa.jit, functions)]
    for scale in 2.0, 5.0:
        record.scale = namespace.scale = local.scale = module.scale = chain.maps[1]["scale"] = mapping["scale"] = scale
        monkeypatch.setenv("SPARSA_TEST_SCALE", str(scale))
        assert [function(X)[0] for function in jitted] == [scale] * len(functions)


def test_a_loop_that_draws_with_numpy_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="pass them as scan's xs"):
        sa.scan(lambda total, _: (total + rng.random(2), None), X, length=3)
