"""The cases that `gpu_check.py` times on a GPU, each beside PyTorch, whose sparse products are cuSPARSE's."""

import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from timing import duration
from torch.nn import functional

import sparsa as sa
from sparsa.backends.cuda.driver import DEFAULT_STREAM, open_device

Call = Callable[[], torch.Tensor]
Case = tuple[str, Call, Call]  # a label, Sparsa's way and PyTorch's
GPU = 0
CYCLES_A_SECOND = 3e9  # more than any GPU's clock
HEADS, HEAD_WIDTH = 8, 8


class Scale(NamedTuple):
    nodes: int
    edges: int
    widths: tuple[int, ...]
    tokens: int
    rounds: int
    calls: int  # in a round; all their launches must fit in a stream's queue


FULL, TINY = Scale(200_000, 4_000_000, (64, 16, 256), 8192, 5, 10), Scale(12, 40, (16,), 32, 1, 1)


class Times(NamedTuple):
    """Seconds for each call: until all its work is done, of the GPU alone, and of Python until it returns."""

    whole: float
    kernels: float | None
    launching: float


def wait() -> None:
    with (device := open_device(GPU)):
        device.wait()


def repeated(call: Call, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return time.perf_counter() - start


def behind_a_backlog(call: Call, count: int, seconds: float) -> float | None:
    """The GPU idles for `seconds` while the calls are queued, and then runs them with no gaps. None if they wait."""
    if torch.cuda.is_available():
        torch.cuda._sleep(int(seconds * CYCLES_A_SECOND))
    queueing = []
    with (device := open_device(GPU)):
        elapsed = device.time(lambda: queueing.append(repeated(call, count)), DEFAULT_STREAM)
    return elapsed if queueing[0] < seconds else None


def by_the_profiler(call: Call, count: int) -> float | None:
    """It sees the driver's launches too, where the system lets it."""
    with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profile:
        repeated(call, count)
        wait()
    on_gpu = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.time_range.elapsed_us() for event in on_gpu) / 1e6 or None


def timed(call: Call, scale: Scale) -> Times:
    rounds = []
    for _ in range(scale.rounds):
        wait()
        start, launching = time.perf_counter(), repeated(call, scale.calls)
        wait()
        rounds.append((time.perf_counter() - start, launching))
    whole, launching = map(statistics.median, zip(*rounds))
    kernels = behind_a_backlog(call, scale.calls, 3 * launching + 0.005) or by_the_profiler(call, scale.calls)
    return Times(whole / scale.calls, kernels and kernels / scale.calls, launching / scale.calls)


def compare(label: str, ours: Call, theirs: Call, scale: Scale) -> None:
    start, actual = time.perf_counter(), ours().cpu()
    first, expected = time.perf_counter() - start, theirs().cpu()
    tolerance = 2e-3 if expected.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())
    print(f"{label}: matches; first call {duration(first)}")
    for name, own, rival in zip(Times._fields, timed(ours, scale), timed(theirs, scale)):
        cells = [f"{duration(seconds) if seconds else 'unknown':>10}" for seconds in (own, rival)]
        print(
            f"  {name:<10} sparsa {cells[0]}   pytorch {cells[1]}" + (f"   {rival / own:.2f}x" if own and rival else "")
        )


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape).to(GPU)


def for_cusparse(matrix: sa.Tensor, index_type: torch.dtype = torch.int32) -> torch.Tensor:
    own = matrix.asformat("csr").to_torch()
    arrays = own.crow_indices().to(index_type), own.col_indices().to(index_type), own.values()
    return torch.sparse_csr_tensor(*arrays, own.shape).to(GPU)


@sa.jit
def sampled(A: sa.Tensor, Q: torch.Tensor, K: torch.Tensor) -> torch.Tensor:
    return sa.einsum("ij,id,jd->ij", A.pattern, Q, K).values


@sa.jit
def attend(A: sa.Tensor, Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor, scale: float) -> torch.Tensor:
    return sa.softmax(sa.einsum("ij,id,jd->ij", A.pattern, Q, K) * scale, axis=1) @ V


def products(matrix: sa.Tensor, width: int, is_first: bool) -> Iterator[Case]:
    A, peer, turned, wide = matrix.to("cuda"), *map(for_cusparse, (matrix, matrix.T)), for_cusparse(matrix, torch.int64)
    x, Q, K = normal(A.shape[1]), normal(A.shape[0], width), normal(A.shape[1], width)
    if is_first:
        yield "A @ x", lambda: A @ x, lambda: peer @ x
    yield f"A @ X, width {width}", lambda: A @ K, lambda: peer @ K
    yield f"A.T @ X beside a stored transpose, width {width}", lambda: A.T @ Q, lambda: turned @ Q
    label = f"sampled product, width {width}"
    yield label, lambda: sampled(A, Q, K), lambda: torch.sparse.sampled_addmm(wide, Q, K.T, beta=0).values()


def attention(matrix: sa.Tensor, width: int, is_first: bool) -> Iterator[Case]:
    A, peer, rows = matrix.to("cuda"), for_cusparse(matrix, torch.int64), torch.from_numpy(matrix.coords[0]).to(GPU)
    Q, K, V = (normal(A.shape[0], width) for _ in range(3))

    def composed() -> torch.Tensor:
        scores, zeros = (
            torch.sparse.sampled_addmm(peer, Q, K.T, beta=0, alpha=width**-0.5).values(),
            Q.new_zeros(len(Q)),
        )
        weights = (scores - zeros.scatter_reduce(0, rows, scores, "amax", include_self=False)[rows]).exp()
        weights /= zeros.index_add(0, rows, weights)[rows]
        return (
            torch.sparse_csr_tensor(peer.crow_indices(), peer.col_indices(), weights, peer.shape, device=Q.device) @ V
        )

    yield f"attention, width {width}", lambda: attend(A, Q, K, V, width**-0.5), composed


def block_attention(tokens: int, width: int) -> Case:
    """Each token sees those up to a sixteenth of the sequence away, in whole blocks."""
    blocks = np.arange(tokens) // 16
    mask = np.abs(blocks[:, None] - blocks) <= tokens // 256
    A = sa.asarray(mask.astype(np.float16), "csr").asformat("bsr(16,16)", fill=True).to("cuda")
    (Q, K, V), dense = (normal(tokens, width).half() for _ in range(3)), torch.from_numpy(mask).to(GPU)
    return (
        f"attention in blocks of float16 beside masked scaled_dot_product_attention, {tokens} tokens, width {width}",
        lambda: attend(A, Q, K, V, width**-0.5),
        lambda: functional.scaled_dot_product_attention(Q[None, None], K[None, None], V[None, None], dense)[0, 0],
    )


def gat_in_pytorch(h: torch.Tensor, left: torch.Tensor, right: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
    """The operators of PyTorch Geometric's `GATConv`."""
    target, source, zeros = edges[0], edges[1], h.new_zeros(h.shape[:2])
    scores = functional.leaky_relu((h * left).sum(-1)[target] + (h * right).sum(-1)[source], 0.2)
    largest = zeros.scatter_reduce(0, target[:, None].expand_as(scores), scores.detach(), "amax", include_self=False)
    weights = (scores - largest[target]).exp()
    weights = weights / zeros.index_add(0, target, weights)[target]
    return torch.zeros_like(h).index_add(0, target, h[source] * weights[..., None])


@sa.jit
def gat_in_sparsa(h: torch.Tensor, left: torch.Tensor, right: torch.Tensor, A: sa.Tensor) -> torch.Tensor:
    sides = sa.einsum("ihd,hd->ih", h, left)[:, None], sa.einsum("jhd,hd->jh", h, right)[None]
    scores = sa.on(A[:, :, None], lambda own, other: sa.leaky_relu(own + other, 0.2), *sides)
    return sa.einsum("ijh,jhd->ihd", sa.softmax(scores, axis=1), h)


def gat(matrix: sa.Tensor, width: int, is_first: bool) -> Iterator[Case]:
    from sparsa.torch.dynamo_backend import compile_graph  # the name "sparsa" is known only once it is installed
    from sparsa.torch.reporting import COMPILED

    if not is_first:
        return
    x, A, edges = normal(matrix.shape[0], width), matrix.pattern.to("cuda"), torch.from_numpy(matrix.coords).to(GPU)
    shapes = (width, HEADS * HEAD_WIDTH), (HEADS, HEAD_WIDTH), (HEADS, HEAD_WIDTH)
    weights = [(normal(*shape) / shape[0] ** 0.5).requires_grad_() for shape in shapes]

    def step(layer: Callable[..., torch.Tensor], graph: object) -> Call:
        def gradients() -> torch.Tensor:
            loss = layer((x @ weights[0]).view(-1, HEADS, HEAD_WIDTH), *weights[1:], graph).square().mean()
            return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, weights)])

        return gradients

    eager, compiled = step(gat_in_pytorch, edges), torch.compile(gat_in_pytorch, backend=compile_graph)
    yield "GAT forward and backward, in Sparsa's operators", step(gat_in_sparsa, A), eager
    yield "GAT forward and backward, through torch.compile", step(compiled, edges), eager
    while COMPILED:
        print(f"  {(decision := COMPILED.popleft()).action}: {decision.reason}")


def graphs(paths: Sequence[str], scale: Scale) -> dict[str, sa.Tensor]:
    if paths:
        return {path: sa.read(path, format="csr", dtype="float32") for path in paths}
    rng, powers, made = np.random.default_rng(0), {"power-law degrees": 3, "even degrees": 1}, {}
    for name, power in list(powers.items())[: 1 if scale is TINY else None]:
        coords = rng.permutation(scale.nodes)[(rng.random((2, scale.edges)) ** power * scale.nodes).astype(np.int64)]
        made[name] = sa.from_coo(coords, rng.random(scale.edges, np.float32), shape=(scale.nodes,) * 2).asformat("csr")
    return made


def cases(stage: str, paths: Sequence[str], scale: Scale) -> Iterator[Case]:
    """The likeliest width comes first, in case time runs out."""
    matrices = graphs(paths, scale)
    for name, matrix in matrices.items():
        print(f"{name}: {matrix.shape[0]:,} rows, {matrix.nnz:,} entries")
    if stage == "attention":
        yield block_attention(scale.tokens, scale.widths[0])
    for width in scale.widths:
        for name, matrix in matrices.items():
            for label, *calls in STAGES[stage](matrix, width, width == scale.widths[0]):
                yield f"{name}, {label}", *calls


STAGES = {"products": products, "attention": attention, "gat": gat}


def run(stage: str, paths: Sequence[str], end: float, is_simulated: bool) -> bool:
    """Whether every case that was begun by the time `end` matched PyTorch."""
    warnings.filterwarnings("ignore", "Sparse .*")
    if is_simulated:
        import mock_torch

        mock_torch.install()
    elif not torch.cuda.is_available():
        print("this needs an NVIDIA GPU, and a PyTorch that was built for CUDA")
        return False
    torch.manual_seed(0)
    scale, outcomes = TINY if is_simulated else FULL, []
    for label, ours, theirs in cases(stage, paths, scale):
        if time.time() > end:
            print("the other cases were not reached")
            break
        try:
            compare(label, ours, theirs, scale)
        except Exception:
            print(f"{label}: FAILED\n{traceback.format_exc(limit=-8)}")
            outcomes.append(False)
        else:
            outcomes.append(True)
    return bool(outcomes) and all(outcomes)
