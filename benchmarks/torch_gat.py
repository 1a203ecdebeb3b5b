"""A graph attention layer written with Sparsa, beside PyTorch Geometric's GATConv."""

import argparse
from pathlib import Path

import torch
from timing import compare
from torch_geometric.nn import GATConv

import sparsa as sa

INPUTS, HEADS, WIDTH = 64, 8, 8


def adjacency(edges: torch.Tensor, nodes: int) -> sa.Tensor:
    """A row for each target. As in GATConv, each node has exactly one loop, and a repeated edge counts each time."""
    loops = torch.arange(nodes).expand(2, nodes)
    edges = torch.cat([edges[:, edges[0] != edges[1]], loops], 1)
    return sa.from_coo(edges.flip(0), shape=(nodes, nodes), duplicates="keep")


@sa.jit
def attend(graph, messages, source, target, bias):
    scores = sa.on(
        graph[:, :, None],
        lambda left, right: sa.leaky_relu(left + right, 0.2),
        sa.einsum("ihd,hd->ih", messages, target)[:, None],
        sa.einsum("jhd,hd->jh", messages, source)[None],
    )
    return sa.einsum("ijh,jhd->ihd", sa.softmax(scores, axis=1), messages) + bias


class Attention(torch.nn.Module):
    """Its parameters have GATConv's names and shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.att_src, self.att_dst = (torch.nn.Parameter(torch.randn(1, HEADS, WIDTH)) for _ in range(2))
        self.bias = torch.nn.Parameter(torch.zeros(HEADS * WIDTH))
        self.lin = torch.nn.Linear(INPUTS, HEADS * WIDTH, bias=False)

    def forward(self, x: torch.Tensor, graph: sa.Tensor) -> torch.Tensor:
        messages = self.lin(x).view(-1, HEADS, WIDTH)
        return attend(graph, messages, self.att_src[0], self.att_dst[0], self.bias.view(HEADS, WIDTH)).flatten(1)


def passes(edges: torch.Tensor, nodes: int, dtype: torch.dtype) -> dict:
    """Each gives the output, and the gradients of the input and of every parameter."""
    theirs, ours = GATConv(INPUTS, WIDTH, HEADS).to(dtype), Attention().to(dtype)
    torch.nn.init.normal_(theirs.bias)
    ours.load_state_dict(theirs.state_dict())
    x, cotangent = torch.randn(nodes, INPUTS, dtype=dtype, requires_grad=True), torch.randn(nodes, HEADS * WIDTH)
    graph = adjacency(edges, nodes)

    def both_ways(layer: torch.nn.Module, structure: object) -> tuple[torch.Tensor, ...]:
        output, parameters = layer(x, structure), [p for _, p in sorted(layer.named_parameters())]
        return output, *torch.autograd.grad(output, [x, *parameters], cotangent.to(dtype))

    return {
        "sparsa": lambda: both_ways(ours, graph),
        "GATConv": lambda: both_ways(theirs, edges),
        "sparsa, building the graph at each call": lambda: both_ways(ours, adjacency(edges, nodes)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path, help="an edge list, such as SNAP's email-Enron.txt.gz")
    matrix = sa.read(parser.parse_args().graph)
    torch.manual_seed(0)

    awkward = torch.randint(30, (2, 400))  # many repeats and loops; and nodes 30 to 39 are isolated
    calls = passes(awkward, 40, torch.float64)
    torch.testing.assert_close(calls["sparsa"](), calls["GATConv"]())
    print("outputs and gradients match, with repeated edges, loops and isolated nodes")

    calls = passes(torch.from_numpy(matrix.coords), matrix.shape[0], torch.float32)
    errors = [(a - b).norm() / b.norm() for a, b in zip(calls["sparsa"](), calls["GATConv"]())]
    assert max(errors) < 1e-3
    print(f"{matrix.shape[0]:,} nodes, {matrix.nnz:,} edges; largest relative error {max(errors):.1e}")
    compare("forward and backward", rounds=5, **calls)


if __name__ == "__main__":
    main()
