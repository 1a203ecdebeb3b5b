"""Times a training epoch of examples/gcn.py beside PyTorch with CSR operands and cached transposes."""

import argparse
import itertools
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import compare

import sparsa as sa

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import common
import gcn


class Product(torch.autograd.Function):
    """A sparse matrix times a dense one. PyTorch's own backward pass would transpose the matrix at every step."""

    @staticmethod
    def forward(context: Any, matrix: torch.Tensor, transpose: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        context.transpose = transpose
        return matrix @ dense

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> tuple[None, None, torch.Tensor]:
        return None, None, context.transpose @ cotangent


def torch_csr(matrix: sa.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """The function that puts values on the matrix's pattern. MKL takes 32-bit indices without a copy."""
    arrays = matrix.asformat("csr").to_scipy()
    offsets, columns = (torch.from_numpy(array.astype(np.int32)) for array in (arrays.indptr, arrays.indices))
    return lambda values: torch.sparse_csr_tensor(offsets, columns, values, matrix.shape, check_invariants=False)


class Peer:
    def __init__(self, graph: common.Citations, parameters: Sequence[np.ndarray]) -> None:
        self.parameters = [torch.tensor(parameter, requires_grad=True) for parameter in parameters]
        self.optimizer = torch.optim.Adam(self.parameters, gcn.LEARNING_RATE, weight_decay=gcn.WEIGHT_DECAY, fused=True)
        self.adjacency = torch_csr(graph.adjacency)(torch.tensor(graph.adjacency.values))  # its own transpose
        self.values = torch.tensor(graph.features.values)
        self.by_rows, self.by_columns = torch_csr(graph.features), torch_csr(graph.features.T)
        self.column_order = torch.from_numpy(np.lexsort(graph.features.coords))
        self.nodes, self.labels = map(torch.tensor, graph.train)

    def loss(self, rate: float) -> torch.Tensor:
        def dropout(values: torch.Tensor) -> torch.Tensor:
            """Faster on a CPU than torch.nn.functional.dropout."""
            return values * torch.rand_like(values).ge_(rate).div_(1 - rate)

        first, first_bias, second, second_bias = self.parameters
        values, adjacency = dropout(self.values), self.adjacency
        transpose = self.by_columns(values.index_select(0, self.column_order))
        hidden = Product.apply(self.by_rows(values), transpose, first)
        hidden = torch.relu(Product.apply(adjacency, adjacency, hidden) + first_bias)
        logits = Product.apply(adjacency, adjacency, dropout(hidden) @ second) + second_bias
        return torch.nn.functional.cross_entropy(logits.index_select(0, self.nodes), self.labels)

    def epoch(self) -> None:
        self.optimizer.zero_grad()
        self.loss(gcn.DROPOUT).backward()
        self.optimizer.step()


def check(graph: common.Citations, parameters: Sequence[np.ndarray]) -> None:
    """The two sides draw different masks, so they are compared without dropout."""

    def loss(parameters: Sequence[np.ndarray]) -> Any:
        return common.cross_entropy(gcn.predict(parameters, graph.adjacency, graph.features), graph.train)

    value, gradients = sa.value_and_grad(loss)(parameters)
    peer = Peer(graph, parameters)
    expected = peer.loss(0.0)
    expected.backward()
    np.testing.assert_allclose(value, expected.item(), rtol=1e-4)
    for gradient, parameter in zip(gradients, peer.parameters):
        np.testing.assert_allclose(gradient, parameter.grad.numpy(), rtol=1e-3, atol=1e-6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help=common.FOLDER_HELP)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")

    graph = common.citations(options.folder)
    parameters = gcn.initial_parameters(graph, seed=0)
    check(graph, parameters)
    state, steps = common.Adam.start(parameters), itertools.count(1)

    def epoch() -> None:
        nonlocal state
        state, _ = gcn.train_step(state, graph.adjacency, graph.features, graph.train, next(steps), 0)

    print(f"{graph.features.shape[0]:,} nodes, {graph.adjacency.nnz:,} edges, {graph.features.nnz:,} feature entries")
    compare("one epoch", options.rounds, Sparsa=epoch, PyTorch=Peer(graph, parameters).epoch)


if __name__ == "__main__":
    main()
