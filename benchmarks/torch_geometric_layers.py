"""Each of PyTorch Geometric's layers, forward and backward, through the backend and beside eager PyTorch."""

import argparse
import runpy
from pathlib import Path

import torch
from timing import compare

import sparsa as sa

WIDTH = 64
_TESTED = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "geometric_layers.py"))
EDGE_WIDTH, LAYERS = _TESTED["EDGE_WIDTH"], _TESTED["LAYERS"]


def time_layer(name: str, edges: torch.Tensor, nodes: int, backends: list[str]) -> None:
    torch.compiler.reset()
    make, apply = LAYERS[name]
    layer, more = make(WIDTH), torch.randn(edges.shape[1], EDGE_WIDTH)
    x, cotangent = torch.randn(nodes, WIDTH, requires_grad=True), torch.randn(nodes, WIDTH)
    forms = {backend: torch.compile(apply, backend=backend) for backend in backends} | {"eager": apply}
    calls = {
        label: lambda form=form: torch.autograd.grad(
            form(layer, x, edges, more), [x, *layer.parameters()], cotangent, allow_unused=True
        )
        for label, form in forms.items()
    }
    compare(name, rounds=3, **calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path, help="an edge list or a matrix")
    parser.add_argument("layers", nargs="*", help="by default all")
    parser.add_argument("--inductor", action="store_true", help="times it too, which needs a C++ compiler")
    options = parser.parse_args()
    matrix = sa.read(options.graph)
    torch.manual_seed(0)
    edges = torch.from_numpy(matrix.coords)[:, torch.randperm(matrix.nnz)]
    print(f"{matrix.shape[0]:,} nodes, {matrix.nnz:,} edges")
    for name in options.layers or LAYERS:
        time_layer(name, edges, matrix.shape[0], ["sparsa", *["inductor"] * options.inductor])


if __name__ == "__main__":
    main()
