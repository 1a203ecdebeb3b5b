"""PyTorch Geometric's own layers through the backend, beside eager PyTorch, on graphs of three sizes."""

import pytest
import torch
from geometric_layers import EDGE_WIDTH, LAYERS

import sparsa.torch
from sparsa.compiler import pipeline
from sparsa.compiler.graph.grouping import GroupBy
from sparsa.torch.dynamo_backend import compile_graph

WIDTH = 16


def outcome(function, layer, nodes, count):
    """The graph has repeated edges, self-loops and nodes without any edge."""
    torch.manual_seed(nodes)
    x, more = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((nodes, WIDTH), (count, EDGE_WIDTH))
    )
    y = function(layer, x, torch.randint(nodes - 2, (2, count)), more)
    return y, torch.autograd.grad(y.sin().sum(), [x, more, *layer.parameters()], materialize_grads=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_eager_pytorch(name):
    torch.compiler.reset()
    torch.manual_seed(0)
    (make, apply), start = LAYERS[name], len(sparsa.torch.report())
    layer, compiled = make(WIDTH).double(), torch.compile(apply, backend=compile_graph, dynamic=True)
    for size in (23, 150), (61, 77), (300, 2500):
        torch.testing.assert_close(outcome(compiled, layer, *size), outcome(apply, layer, *size))
    decisions = sparsa.torch.Report(sparsa.torch.report()[start:])
    assert any(d.action == "fused" and "scatter" in d.reason for d in decisions), decisions
    assert "because of" not in str(decisions) and "PyTorch ran a call" not in str(decisions), decisions


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("changes_edges", [False, True])
def test_layers_that_each_add_self_loops_share_their_sorts(changes_edges, monkeypatch):
    def twice(layer, x, edges, more):
        x = apply(layer, x, edges, more).tanh()
        if changes_edges:
            edges[0, :40] = 1
        return apply(layer, x, edges, more)

    torch.compiler.reset()
    sorts, sort_edges = [], pipeline.sort_edges

    def counting(graph, transposes):
        copies = sort_edges(graph, transposes)
        sorts.append(sum(isinstance(node, GroupBy) for node in graph.nodes))
        return copies

    monkeypatch.setattr(pipeline, "sort_edges", counting)
    make, apply = LAYERS["GATConv"]
    layer, compiled = make(WIDTH).double().eval(), torch.compile(twice, backend=compile_graph, dynamic=True)
    torch.testing.assert_close(outcome(compiled, layer, 61, 300), outcome(twice, layer, 61, 300))
    assert changes_edges or max(sorts) == 2, sorts  # by target and by source
