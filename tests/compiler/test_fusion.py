"""What fuses, as `explain` shows it, and that the fused programs agree with PyTorch on dense masks."""

import re

import numpy as np
import pytest
import torch
from samples import array, assert_matches, sparse

import sparsa as sa

NODES, HEADS, WIDTH = 150, 3, 20
GRAPH, DENSE_GRAPH = sparse(NODES, NODES, density=0.05)


def normal(*shape, seed):
    return np.random.default_rng(seed).standard_normal(shape)


def attention(a, q, k, v):
    return sa.softmax(sa.einsum("ij,id,jd->ij", a, q, k) * 0.125, axis=1) @ v


def multi_head_attention(a, q, k, v):
    return sa.einsum("ijh,jhd->ihd", sa.softmax(sa.einsum("ij,ihd,jhd->ijh", a, q, k) * 0.125, axis=1), v)


def graph_attention(a, s, t, v):
    return sa.softmax(sa.on(a, lambda s, t: sa.leaky_relu(s + t, 0.2), s[:, None], t[None, :]), axis=1) @ v


def masked_softmax(scores):
    mask = torch.tensor(DENSE_GRAPH != 0)
    return torch.softmax(scores.masked_fill(~mask, -1e30), -1) * mask


WEIGHTS = torch.tensor(DENSE_GRAPH) * 0.125
LAYERS = {
    attention: ([(NODES, WIDTH)] * 3, lambda q, k, v: masked_softmax(WEIGHTS * (q @ k.T)) @ v),
    multi_head_attention: (
        [(NODES, HEADS, WIDTH)] * 3,
        lambda q, k, v: torch.einsum("hij,jhd->ihd", masked_softmax(WEIGHTS * torch.einsum("ihd,jhd->hij", q, k)), v),
    ),
    graph_attention: (
        [(NODES,), (NODES,), (NODES, WIDTH)],
        lambda s, t, v: masked_softmax(torch.nn.functional.leaky_relu(s[:, None] + t, 0.2)) @ v,
    ),
}


def results_of(explanation):
    return re.findall(r"result \S+: (.*)", str(explanation))


def assert_stores_nothing_per_entry_and_feature(explanation):
    """Nor anything per pair of nodes."""
    assert results_of(explanation)
    for result in results_of(explanation):
        sizes = result.split(", ")[1].split(" x ")
        assert sizes[:2] != ["?", "?"] or str(WIDTH) not in sizes or "dense" in result.split(", ")[2:3], result
        assert len(sizes) <= 3 and not result.endswith("? x ?, dense"), result


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_is_one_kernel_that_stores_only_its_result(layer):
    shapes, reference = LAYERS[layer]
    operands, jitted = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)], sa.jit(layer)
    np.testing.assert_allclose(jitted(GRAPH, *operands), reference(*map(torch.tensor, operands)), atol=1e-12)
    explanation = jitted.explain(GRAPH, *operands)
    assert len(explanation.kernels) == 1 and not explanation.conversions
    assert sum("one block of rows at a time" not in result for result in results_of(explanation)) == 1


@pytest.mark.parametrize("layer", LAYERS)
def test_a_backward_pass_stores_nothing_per_entry_and_feature(layer):
    shapes, reference = LAYERS[layer]
    operands = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    gradient = sa.jit(sa.grad(lambda *operands: sa.sum(sa.sin(layer(GRAPH, *operands))), (0, 1, 2)))
    tensors = [torch.tensor(operand, requires_grad=True) for operand in operands]
    for found, expected in zip(gradient(*operands), torch.autograd.grad(reference(*tensors).sin().sum(), tensors)):
        np.testing.assert_allclose(found, expected, atol=1e-11)
    assert_stores_nothing_per_entry_and_feature(gradient.explain(*operands))


def test_a_chain_after_a_lookup_is_one_kernel():
    def chain(table, ids):
        rows = table[ids]
        rows = rows + rows
        return rows * rows

    table, ids = array(30, 8), np.arange(20).reshape(4, 5)
    assert_matches(sa.jit(chain)(table, ids), chain(table, ids))
    assert len(sa.jit(chain).explain(table, ids).kernels) == 1


@pytest.mark.parametrize("format", ["csr", "ell", "dense"])
def test_bias_and_activation_fuse_into_a_product(format):
    jitted, (tensor, a) = sa.jit(lambda a, x, bias: sa.relu(a @ (x * 1) + bias)), sparse(9, 7, format=format)
    x, bias = array(7, 20), array(20)
    assert_matches(jitted(tensor, x, bias), np.maximum(a @ x + bias, 0))
    assert len(jitted.explain(tensor, x, bias).kernels) == 1


def test_messages_are_gathered_and_summed_without_being_stored():
    def passing(x, weights, senders, receivers):
        return sa.segment_sum(x[senders] * weights[:, None], receivers, x.shape[0])

    x, weights, (senders, receivers) = array(9, 8), array(40), np.random.default_rng(0).integers(9, size=(2, 40))
    expected = np.zeros_like(x)
    np.add.at(expected, receivers, x[senders] * weights[:, None])
    assert_matches(sa.jit(passing)(x, weights, senders, receivers), expected)
    *by_edge, product = (
        kernel.expression for kernel in sa.jit(passing).explain(x, weights, senders, receivers).kernels
    )
    assert "x[" in product and not any("x[" in expression for expression in by_edge)


def test_a_masked_dense_product_is_sampled():
    jitted, x = sa.jit(lambda a, x: a * (x @ x.T)), array(NODES, WIDTH)
    assert_matches(jitted(GRAPH, x), DENSE_GRAPH * (x @ x.T))
    assert len(jitted.explain(GRAPH, x).kernels) == 1


def test_dropout_fuses_in_both_directions():
    gradient = sa.jit(sa.grad(lambda x, seed: sa.sum(sa.dropout(x, 0.5, seed) * x)))
    assert len(gradient.explain(array(9, 8), 1).kernels) == 1


def test_permuted_rows_are_not_fused_with_plain_ones():
    tensor, a = sparse(300, 9, format="(i, j) -> (permuted(i): dense, j: compressed)")
    x, scale = array(9, 4), array(300, 4, seed=1)

    def stages(A, x, scale):
        weights = sa.sum(scale, axis=1)
        y = A @ x + weights[:, None]
        return y * sa.sum(y, axis=1, keepdims=True), weights

    y = a @ x + scale.sum(axis=1, keepdims=True)
    assert_matches(sa.jit(stages)(tensor, x, scale)[0], y * y.sum(axis=1, keepdims=True))


def test_a_flat_program_of_a_thousand_operators():
    """A chain of stages that share their rows, and then one that is inlined."""

    def f(x, xp=sa):
        for _ in range(350):
            x = x * x * 0.001 + x * 0.5
        for _ in range(200):
            x = xp.abs(-x)
        return x

    x = np.full((300, 2), 499.0)
    np.testing.assert_allclose(sa.jit(f)(x), f(x, np))


def test_the_gradient_of_a_value_with_hundreds_of_readers():
    gradient = sa.jit(sa.grad(lambda x: sa.sum(sum(x * float(k) for k in range(400)))))(np.ones(5))
    assert gradient.tolist() == [sum(range(400))] * 5
