"""Training on a GPU, beside dense optimizers in NumPy whose gradients are worked out by hand."""

import itertools
from typing import NamedTuple

import numpy as np
from mock_cuda import to_gpu

import sparsa as sa

ROWS = 23


def sgd(weight, gradient, state, step, lr, momentum=0, weight_decay=0):
    state["velocity"] = momentum * state.get("velocity", 0) + gradient + weight_decay * weight
    return weight - lr * state["velocity"]


def adagrad(weight, gradient, state, step, lr, squared=np.square):
    state["sum"] = state.get("sum", 0) + squared(gradient)
    return weight - lr * gradient / (np.sqrt(state["sum"]) + 1e-10)


def row_wise_adagrad(*given, lr):
    return adagrad(*given, lr, lambda g: np.mean(g * g, tuple(range(1, g.ndim)), keepdims=True) + 0 * g)


def adam(weight, gradient, state, step, lr, weight_decay=0):
    state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * gradient
    state["square"] = 0.999 * state.get("square", 0) + 0.001 * gradient**2
    change = state["mean"] / (1 - 0.9**step) / (np.sqrt(state["square"] / (1 - 0.999**step)) + 1e-8)
    return weight * (1 - lr * weight_decay) - lr * change


def ftrl(weight, gradient, state, step, lr, l1):
    before, state["n"] = state.get("n", 0), state.get("n", 0) + gradient**2
    z = state["z"] = state.get("z", 0) + gradient - (np.sqrt(state["n"]) - np.sqrt(before)) / lr * weight
    return np.where(abs(z) <= l1, 0, (np.sign(z) * l1 - z) * lr / (1 + np.sqrt(state["n"])))


OPTIMIZERS = {
    "sgd": (sa.optim.SGD, sgd, {}),
    "momentum": (sa.optim.SGD, sgd, {"momentum": 0.9, "weight_decay": 0.1}),
    "adagrad": (sa.optim.Adagrad, adagrad, {}),
    "row-wise adagrad": (sa.optim.RowWiseAdagrad, row_wise_adagrad, {}),
    "lazy adam": (sa.optim.Adam, adam, {"lazy": True}),
    "adamw": (sa.optim.AdamW, adam, {"weight_decay": 0.1}),
    "ftrl": (sa.optim.FTRL, ftrl, {"l1": 0.01}),
}


class Reference:
    def __init__(self, name, weight):
        _, self.rule, options = OPTIMIZERS[name]
        self.options = {key: value for key, value in options.items() if key != "lazy"}
        self.weight, self.state, self.steps, self.is_lazy = weight.astype(np.float64), {}, 0, "lazy" in options

    def step(self, gradient, rows, lr):
        self.steps += 1
        state = dict(self.state)
        weight = self.rule(self.weight, gradient, state, self.steps, lr=lr, **self.options)
        moves = (np.isin(np.arange(len(weight)), rows) | (not self.is_lazy)).reshape(-1, *[1] * (weight.ndim - 1))
        self.weight = np.where(moves, weight, self.weight)
        self.state = {name: np.where(moves, value, self.state.get(name, 0)) for name, value in state.items()}


def optimizer(name, parameters):
    kind, _, options = OPTIMIZERS[name]
    return kind(parameters, lr=0.05, **options)


class Batch(NamedTuple):
    """`arguments` make `selection @ table` in some way. The loss is half of that product's squares."""

    arguments: tuple
    selection: np.ndarray


def one_hot(ids):
    return (ids[..., None] == np.arange(ROWS)).astype(np.float64)


def draw_ids(rng, *shape):
    """Some rows are popular, some rest for long, and the last is never used."""
    chances = 0.8 ** np.arange(ROWS - 1)
    return rng.choice(ROWS - 1, shape, p=chances / chances.sum())


def lookup(rng, count=6):
    ids = draw_ids(rng, count, 2).astype(np.int32)
    return Batch((ids,), one_hot(ids).reshape(-1, ROWS))


def padded(rng):
    ids = np.where(rng.random((4, 3)) < 0.3, -1, draw_ids(rng, 4, 3))
    return Batch((ids,), one_hot(ids).sum(1))


def offsets(rng):
    ids, cuts = draw_ids(rng, 9), np.array([0, 0, 4, 5, 9])
    return Batch((ids, cuts), np.array([one_hot(ids[low:high]).sum(0) for low, high in itertools.pairwise(cuts)]))


def matrix(format):
    def draw(rng):
        dense = (padded(rng).selection * rng.uniform(0.5, 1, ROWS)).astype(np.float32)
        return Batch((sa.asarray(dense, format),), dense)

    return draw


def two_lookups(rng):
    first, second = draw_ids(rng, 2, 5)
    return Batch((first, second), one_hot(first) + 2 * one_hot(second))


READS = {
    "lookup": (lookup, sa.take),
    "padded bags": (padded, lambda table, ids: sa.embedding_bag(table, ids, padding_id=-1)),
    "bags": (offsets, sa.embedding_bag),
    "two lookups": (two_lookups, lambda table, first, second: table[first] + 2 * table[second]),
    **{format: (matrix(format), lambda table, X: X @ table) for format in ("csr", "coo", "ell")},
}


def loss_of(read):
    return lambda table, *batch: sa.sum(READS[read][1](table, *batch) ** 2) / 2


def gradient_of(batch, weight):
    """With the loss, and the rows that were read."""
    product = np.tensordot(batch.selection, weight, 1)
    return np.tensordot(batch.selection.T, product, 1), (product**2).sum() / 2, np.flatnonzero(batch.selection.any(0))


def start(name, shape=(5,), dtype=np.float32, seed=0):
    weight = np.random.default_rng(seed).standard_normal((ROWS, *shape)).astype(dtype)
    table = sa.Parameter(weight).to("cuda")
    return table, optimizer(name, [table]), Reference(name, weight)


def train(opt, reference, read="lookup", steps=4, seed=0, draw=None, tolerance=1e-4):
    rng, step = np.random.default_rng(seed), opt.minimize(loss_of(read))
    for number in range(steps):
        batch, opt.lr = (draw or READS[read][0])(rng), 0.05 / (1 + number % 3)
        gradient, loss, rows = gradient_of(batch, reference.weight)
        np.testing.assert_allclose(step(*map(to_gpu, batch.arguments)).item(), loss, rtol=tolerance)
        reference.step(gradient, rows, opt.lr)
    assert_same(opt.params[0], reference.weight, tolerance)


def assert_same(parameter, expected, tolerance=1e-4):
    np.testing.assert_allclose(parameter.to("cpu").to_numpy(), expected, rtol=tolerance, atol=tolerance)
