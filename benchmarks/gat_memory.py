"""The peak memory of a process that trains two of PyTorch Geometric's `GATConv` layers, eagerly and compiled."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import torch
from torch_geometric.nn import GATConv

NODES, EDGES, HEADS, WIDTH = 200_000, 3_000_000, 8, 64


class Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = (GATConv(WIDTH, WIDTH // HEADS, HEADS) for _ in range(2))

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        return self.second(torch.nn.functional.elu(self.first(x, edges)), edges)


def peak_mebibytes(is_compiled: bool) -> float:
    torch.manual_seed(0)
    model, x, edges = Network(), torch.randn(NODES, WIDTH), torch.randint(NODES, (2, EDGES))
    forward = torch.compile(model, backend="sparsa") if is_compiled else model
    for _ in range(2):
        forward(x, edges).square().mean().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        ours, eager = pool.map(peak_mebibytes, (True, False))
    print(f"{EDGES:,} edges: sparsa {ours:,.0f} MiB, eager {eager:,.0f} MiB, a share of {ours / eager:.2f}")
