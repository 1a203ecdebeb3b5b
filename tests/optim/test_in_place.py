"""A parameter that is changed in place stays the one that its optimizer, its layer and its array know."""

import operator

import numpy as np
import pytest
import torch
from systems import not_under_wine

import sparsa as sa

START = np.linspace(1, 2, 12, dtype=np.float32).reshape(4, 3)
ELEMENTWISE = [getattr(operator, name) for name in ["iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"]]


def row_step(optimizer):
    return optimizer.minimize(lambda table, ids: sa.sum(table[ids]))


@pytest.mark.parametrize(
    ("change", "other"),
    [
        *((change, np.float64(0.7)) for change in ELEMENTWISE),
        (operator.isub, np.arange(3.0)),
        (operator.imul, torch.full((4, 1), 2.0, requires_grad=True)),
        (operator.imatmul, np.eye(3)[::-1]),
    ],
)
def test_an_operator_in_place_catches_up_and_reaches_the_shared_array(change, other):
    table = sa.Parameter(array := START.copy())
    step = row_step(sa.optim.SGD([table], lr=0.25, weight_decay=1))
    step(np.array([0]))
    expected = change(table.to_numpy(), other.detach().numpy() if torch.is_tensor(other) else other)
    assert change(table, other) is table and table.dtype == np.float32
    np.testing.assert_allclose(array, expected, rtol=1e-6)
    step(np.array([0]))
    np.testing.assert_allclose(table[1:], 0.75 * expected[1:], rtol=1e-6)


def test_sparse_and_ill_fitting_operands():
    table, mask = sa.Parameter(START.copy()), np.eye(4, 3, dtype=np.float32)
    table *= sa.asarray(mask, "csr")
    for bad in np.ones((2, 4, 3)), np.ones(5), 1j, "2":
        with pytest.raises(sa.SparsaError):
            table += bad
    with pytest.raises(sa.SparsaError, match="changes a parameter in place"):
        sa.jit(lambda x: operator.imul(table, 2) + x)(START)
    np.testing.assert_array_equal(table.to_numpy(), START * mask)


@pytest.mark.parametrize(
    ("change", "rows", "number"), [(operator.imul, 10**8, 0.5), (operator.imul, 9, 0), (operator.iadd, 9, 1)]
)
def test_rows_that_are_yet_to_be_drawn_change_too(change, rows, number):
    table, ids = sa.Parameter.normal((rows, 3), seed=1), np.array([0, 1, rows - 1])
    step = row_step(sa.optim.SGD([table], lr=0.25, weight_decay=1))
    step(ids[:1])
    expected = change(table[ids], number)
    change(table, number)
    step(ids[:1])
    np.testing.assert_allclose(table[ids], 0.75 * expected - [[0.25], [0], [0]], rtol=1e-5)


def test_a_layer_stays_with_its_optimizer():
    layer, other = (sa.nn.Embedding(3, 1, weight=np.ones((3, 1), np.float32)) for _ in range(2))
    optimizer = sa.optim.SGD(layer.parameters(), lr=0.25)
    layer.weight *= 0.5
    layer.weight = layer.weight * 3
    optimizer.minimize(lambda _, ids: sa.sum(layer(ids)))(np.array([1]))
    assert layer(np.array([0, 1])).tolist() == [[1.5], [1.25]]
    with pytest.raises(sa.SparsaError, match="an optimizer trains this layer"):
        layer.weight = other.weight
    with pytest.raises(sa.SparsaError, match="the layer needs"):
        layer.weight = np.ones(1)
    with pytest.raises(sa.SparsaError, match="make a new layer"):
        sa.nn.Linear(START).weight = START
    other.weight = layer.weight
    assert other.parameters()[0] is optimizer.params[0]


@pytest.mark.parametrize("shared", [lambda tensor: tensor, lambda tensor: tensor.detach().numpy()])
@not_under_wine
def test_each_change_makes_pytorch_refuse_a_stale_backward_pass(shared, tmp_path):
    table = sa.Parameter(shared(tensor := torch.tensor(START, requires_grad=True)))
    optimizer = sa.optim.SGD([table], lr=0.25, weight_decay=1)
    optimizer.save(tmp_path / "run")
    for change in (
        lambda: optimizer.step([START]),
        lambda: operator.setitem(table, 0, 1.0),
        lambda: operator.imul(table, 2),
        lambda: optimizer.load(tmp_path / "run"),
        lambda: tensor.detach().mul_(2),
        lambda: row_step(optimizer)(np.array([0])),
    ):
        loss, version = tensor.square().sum(), table._version
        change()
        assert table._version != version
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    version = table._version
    optimizer.flush()
    assert table._version == version
