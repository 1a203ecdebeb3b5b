"""Checks Sparsa's results on a GPU, and times them beside PyTorch's, whose sparse products are cuSPARSE's.

python benchmarks/cuda.py [FILE...]     without files, on a random graph with a power-law degree
"""

import statistics
import sys
from collections.abc import Callable

import numpy as np
import torch
from timing import duration

import sparsa as sa

ROUNDS, CALLS = 9, 20
Call = Callable[[], torch.Tensor]


def seconds_on_device(call: Call) -> float:
    """By events. It includes any time for which the GPU waits for Python."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(CALLS):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / CALLS


def compare(label: str, ours: Call, theirs: Call) -> None:
    expected = theirs()
    torch.testing.assert_close(ours(), expected, rtol=0, atol=1e-3 * expected.abs().max().item())
    rounds = [(seconds_on_device(ours), seconds_on_device(theirs)) for _ in range(ROUNDS)]
    own, rival = map(statistics.median, zip(*rounds))
    print(f"{label}: sparsa {duration(own)}, pytorch {duration(rival)} ({rival / own:.2f}x)", flush=True)


@sa.jit
def sampled(A: sa.Tensor, Q: torch.Tensor, K: torch.Tensor) -> torch.Tensor:
    return sa.einsum("ij,id,jd->ij", A.pattern, Q, K).values


@sa.jit
def attention(A: sa.Tensor, Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor, scale: float) -> torch.Tensor:
    return sa.softmax(sa.einsum("ij,id,jd->ij", A.pattern, Q, K) * scale, axis=1) @ V


def measure(name: str, matrix: sa.Tensor, device: str = "cuda") -> None:
    A, peer = matrix.to(device), matrix.to_torch().to(device)
    turned, rows = matrix.T.asformat("csr").to_torch().to(device), torch.from_numpy(matrix.coords[0]).to(device)
    x = torch.randn(A.shape[1], device=device)
    compare(f"{name} x vector", lambda: A @ x, lambda: peer @ x)

    def at_width(width: int) -> None:
        Q, K, V = (torch.randn(size, width, device=device) for size in (A.shape[0], A.shape[1], A.shape[1]))

        def scores(scale: float = 1) -> torch.Tensor:
            return torch.sparse.sampled_addmm(peer, Q, K.T, beta=0, alpha=scale).values()

        def composed() -> torch.Tensor:
            found, zeros = scores(width**-0.5), torch.zeros(A.shape[0], device=device)
            weights = (found - zeros.scatter_reduce(0, rows, found, "amax", include_self=False)[rows]).exp()
            weights /= zeros.index_add(0, rows, weights)[rows]
            return torch.sparse_csr_tensor(peer.crow_indices(), peer.col_indices(), weights, peer.shape) @ V

        compare(f"{name} x dense, width {width}", lambda: A @ V, lambda: peer @ V)
        compare(f"{name} transposed x dense, width {width}", lambda: A.T @ Q, lambda: turned @ Q)
        compare(f"{name} sampled product, width {width}", lambda: sampled(A, Q, K), scores)
        compare(f"{name} attention, width {width}", lambda: attention(A, Q, K, V, width**-0.5), composed)

    for width in 16, 64, 256:
        at_width(width)


def random_graph(nodes: int = 200_000, edges: int = 4_000_000) -> sa.Tensor:
    rng = np.random.default_rng(0)
    coords = rng.permutation(nodes)[(rng.random((2, edges)) ** 3 * nodes).astype(np.int64)]
    return sa.from_coo(coords, rng.random(edges, np.float32), shape=(nodes, nodes))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs an NVIDIA GPU, and a PyTorch that was built for CUDA")
    print(torch.cuda.get_device_name())
    for path in sys.argv[1:]:
        measure(path, sa.read(path, format="csr", dtype="float32"))
    if not sys.argv[1:]:
        measure("random graph", random_graph())
