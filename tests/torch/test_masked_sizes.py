"""The backend on sizes that depend on the data: one graph where that is sound, and eager's results always."""

import pytest
import torch

from sparsa.torch import reporting


def spread(x, edges):
    return torch.zeros_like(x).index_add_(0, edges[1], x[edges[0]])


FUNCTIONS = {
    "filters": lambda x, edges, mask: spread(x, edges[:, mask[edges[0]]]),
    "subtracts": lambda x, edges, mask: spread(x - x[torch.arange(len(x)) == edges[0, 0]], edges),
    "squeezes": lambda x, edges, mask: spread(x, edges) * x[mask].squeeze().dim(),
    "branches": lambda x, edges, mask: spread(x * 2 if len(x[mask]) > 1 else x, edges),
    "averages": lambda x, edges, mask: spread(x, edges)[mask].sum(0) / (1 + x[mask].shape[0]),
    "looks up": lambda x, edges, mask: x[edges[0][mask[edges[1]]]].relu().reshape(-1, 2) * 2,
    "renumbers": lambda x, edges, mask: x[torch.unique(edges[0])] + x[mask.nonzero()[:, 0]].sum(0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_are_eagers_for_any_count(name):
    torch.compiler.reset()
    torch.manual_seed(0)
    reporting.COMPILED.clear()
    compiled = torch.compile(FUNCTIONS[name], backend="sparsa")
    for count in 3, 1, 0:
        x, edges, mask = torch.randn(6, 4, requires_grad=True), torch.randint(6, (2, 20)), torch.arange(6) < count
        results = [f(x, edges, mask) for f in (compiled, FUNCTIONS[name])]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))
    assert any(decision.action == "fused" for decision in reporting.COMPILED)
    assert not torch._dynamo.config.capture_dynamic_output_shape_ops


def test_removing_self_loops_breaks_no_graph():
    def layer(x, edges):
        return spread(x.tanh(), edges[:, edges[0] != edges[1]]).relu()

    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.compile(layer, backend="sparsa")(torch.randn(6, 4), torch.randint(6, (2, 20)))
    assert not torch._dynamo.utils.counters["graph_break"]
