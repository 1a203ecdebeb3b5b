"""Derivatives through the drop-in embeddings, against PyTorch's modules or, where those refuse, its operators."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch import nn
from torch.testing import assert_close

import sparsa as sa
import sparsa.torch as st

IDS, OFFSETS = torch.tensor([1, 1, 3, 0, 2, 4, 1, 4]), torch.tensor([0, 0, 3, 6, 7])
BAGS = [[], [0, 1, 2], [3, 4, 5], [6], [7]]


def small_integers(*shape, seed=0):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(seed)).double()


def layer(kind, **options):
    return kind.from_pretrained(small_integers(5, 6), freeze=False, **options)


def derivatives(output, inputs):
    """The output, the gradients of its cubes, and those of their squares."""
    found, loss = [output], output.pow(3).sum()
    for _ in range(2):
        gradients = [gradient.to_dense() for gradient in torch.autograd.grad(loss, inputs, create_graph=True)]
        found, loss = found + gradients, sum(gradient.square().sum() for gradient in gradients)
    return found


def pooled(table, weights, mode, padding):
    """`max` with a dimension gives its gradient to the first of equals."""
    fold = {"sum": lambda rows: rows.sum(0), "mean": lambda rows: rows.mean(0), "max": lambda rows: rows.max(0)[0]}[
        mode
    ]
    bags = [[table[IDS[place]] * weights[place] for place in bag if IDS[place] != padding] for bag in BAGS]
    return torch.stack([fold(torch.stack(rows or [table[0] * 0])) for rows in bags])


@pytest.mark.parametrize("padding", [None, 1])
@pytest.mark.parametrize("sparse", [False, True])
def test_higher_derivatives_of_a_lookup(padding, sparse):
    ours, theirs = layer(st.Embedding, padding_idx=padding, sparse=sparse), layer(nn.Embedding, padding_idx=padding)
    assert_close(*(derivatives(table(IDS.reshape(2, 4)), table.weight) for table in (ours, theirs)))


@pytest.mark.parametrize(("mode", "padding", "sparse"), [("mean", None, False), ("max", 1, True)])
def test_higher_derivatives_of_bags(mode, padding, sparse):
    bag = layer(st.EmbeddingBag, mode=mode, padding_idx=padding, sparse=sparse)
    expected = pooled(bag.weight, torch.ones(8), mode, padding)
    assert_close(derivatives(bag(IDS, OFFSETS), bag.weight), derivatives(expected, bag.weight))


@pytest.mark.parametrize(("mode", "padding"), [("sum", 1), ("max", None)])
def test_second_derivatives_in_a_table_and_its_weights(mode, padding):
    bag = layer(st.EmbeddingBag, mode=mode, padding_idx=padding, sparse=True)
    weights = (small_integers(8, seed=1) * 2 + 1).requires_grad_()
    inputs = bag.weight, weights
    if mode == "sum":
        output = bag(IDS, OFFSETS, weights)
    else:
        output = bag(sa.from_coo([[1, 1, 1, 2, 2, 2, 3, 4], IDS], weights, shape=(5, 5), duplicates="keep"))
    (slope,) = torch.autograd.grad(output.pow(3).sum(), weights, create_graph=True)
    assert torch.autograd.grad(slope.square().sum(), bag.weight, retain_graph=True)[0].is_sparse
    assert_close(derivatives(output, inputs), derivatives(pooled(*inputs, mode, padding), inputs))


@pytest.mark.parametrize("ids", [IDS[:0], IDS[:2]], ids=["none", "only padding"])
def test_higher_derivatives_with_no_row_in_use(ids):
    table, bag = layer(st.Embedding, padding_idx=1), layer(st.EmbeddingBag, padding_idx=1)
    for output, weight in (table(ids), table.weight), (bag(ids, OFFSETS[:1]), bag.weight):
        assert not any(gradient.any() for gradient in derivatives(output, weight)[1:])


@pytest.mark.parametrize("padding", [None, 1])
@pytest.mark.parametrize("arguments", [(IDS, OFFSETS), (IDS.reshape(2, 4),), (IDS[:0], OFFSETS[:2])])
def test_the_first_of_tied_maxima_gets_the_gradient(padding, arguments):
    arguments = arguments[0].flip(0), *arguments[1:]
    bags = [layer(layers.EmbeddingBag, mode="max", padding_idx=padding) for layers in (st, nn)]
    for bag in bags:
        output = bag(*arguments)
        bag.weight.detach().neg_()  # PyTorch remembers the winners, so it allows this
        output.backward(small_integers(*output.shape, seed=1) + 3)
    assert_close(bags[0].weight.grad, bags[1].weight.grad)


def test_a_row_sparse_gradient_of_maxima_leaves_out_the_padding():
    bag = layer(st.EmbeddingBag, mode="max", padding_idx=1, sparse=True)
    bag(IDS[:3], OFFSETS[:1]).sum().backward()
    assert bag.weight.grad.coalesce().indices().tolist() == [[3]]


@pytest.mark.parametrize("changed", range(3))
def test_a_tensor_that_changes_before_the_backward_pass_is_refused(changed):
    bag = layer(st.EmbeddingBag, mode="sum", include_last_offset=True)
    arguments = IDS.clone(), torch.tensor([0, 3, 8]), torch.ones(8).double()
    output = bag(*arguments)
    arguments[changed][1] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_an_array_may_change_before_the_backward_pass():
    table, bag = layer(st.Embedding), layer(st.EmbeddingBag, mode="sum")
    ids, batch = np.array([0, 2]), sp.csr_array(np.array([[1.0, 0, 1, 0, 0]]))
    loss = table(ids).sum() + bag(batch).sum()
    ids[:], batch.indices[:], batch.data[:] = 4, 4, 9
    loss.backward()
    assert table.weight.grad[:, 0].tolist() == bag.weight.grad[:, 0].tolist() == [1, 0, 1, 0, 0]
