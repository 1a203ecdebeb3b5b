"""The cases that `compare.py` times beside other libraries."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import inputs
import numpy as np
import rivals
import scipy.sparse as sp
import torch
from inputs import RNG, normal

import sparsa as sa

TUNING_SECONDS = 5


class Case(NamedTuple):
    """The first rival gives the right answer. `size` is the bytes that any way of doing it must read or write."""

    label: str
    ours: Callable[[], object]
    rivals: rivals.Rivals
    multiplications: float  # of float32; one of float64 counts double
    size: float


Cases = Iterator[Case]
Data = Path | None


def size_of(*arrays: np.ndarray | sp.csr_array) -> int:
    return sum(a.data.nbytes + a.indices.nbytes + a.indptr.nbytes if sp.issparse(a) else a.nbytes for a in arrays)


def bound(function: Callable, *arguments: object, tunes: bool = False) -> Callable[[], object]:
    jitted = sa.jit(function)
    if tunes:
        sa.tune(jitted, *arguments, seconds=TUNING_SECONDS, progress=False)
    return lambda: jitted(*arguments)


def products(named: inputs.Named, widths: tuple[int, ...], tunes: bool = False) -> Cases:
    """With no widths, times a vector of float64."""
    for (name, matrix), width in itertools.product(named, widths or [None]):
        dense = normal(matrix.shape[1], width) if width else normal(matrix.shape[1], dtype=np.float64)
        matrix = matrix.astype(dense.dtype)
        ours = bound(sa.matmul, (sa.constant if tunes else sa.asarray)(matrix), dense, tunes=tunes)
        label, size = f"{name} x {width}" if width else name, size_of(matrix, dense, ours())
        yield Case(label, ours, rivals.product(matrix, dense), matrix.nnz * (width or 2), size)


def sampled(data: Data) -> Cases:
    for (name, matrix), width in itertools.product(inputs.graphs_and_matrices(data), (32, 128)):
        left, right = (normal(count, width) for count in matrix.shape)
        ours = bound(lambda a, x, y: sa.einsum("ij,id,jd->ij", a, x, y), sa.asarray(matrix).pattern, left, right)
        operands = rivals.to_torch(matrix), torch.from_numpy(left), torch.from_numpy(right).T
        theirs = {"PyTorch": lambda operands=operands: torch.sparse.sampled_addmm(*operands, beta=0)}
        yield Case(f"{name} x {width}", ours, theirs, matrix.nnz * width, size_of(matrix, left, right))


def new_patterns(data: Data) -> Cases:
    """One operand is converted from SciPy's form in each call, so nothing about it can be remembered."""
    for name, matrix in inputs.matrices(data):
        tensor, first = sa.asarray(matrix), rivals.to_torch(matrix)
        terms = (np.bincount(matrix.indices).astype(float) ** 2).sum()
        pairs = [("sum", matrix[np.arange(matrix.shape[0]) - 1], lambda a, b: a + b, 0)]
        pairs += [("product", matrix.T.tocsr(), lambda a, b: a @ b, terms)] * bool(terms < 5e7)
        for label, other, combine, work in pairs:
            second = rivals.to_torch(other)
            theirs = {"SciPy": lambda: combine(matrix, other), "PyTorch": lambda: combine(first, second)}  # noqa: B023
            size = size_of(matrix, other, combine(matrix, other))
            yield Case(f"{name}, {label}", lambda: combine(tensor, sa.asarray(other)), theirs, work, size)  # noqa: B023


def dense_products(data: Data) -> Cases:
    for rows, depth, columns in (30_000, 64, 64), (3000, 1500, 16), (128, 768, 3072), (1024, 1024, 1024):
        left, right = normal(rows, depth), normal(depth, columns)
        tensors = torch.from_numpy(left), torch.from_numpy(right)
        theirs = {"NumPy": lambda: left @ right, "PyTorch": lambda: torch.mm(*tensors)}  # noqa: B023
        size = size_of(left, right) + 4 * rows * columns
        yield Case(f"{rows} x {depth} x {columns}", bound(sa.matmul, left, right), theirs, left.size * columns, size)


def attend(graph, queries, keys, values):
    return sa.softmax(sa.einsum("ij,id,jd->ij", graph, queries, keys) / 8, axis=1) @ values


def attention(data: Data, backward: bool = False) -> Cases:
    gradient = sa.grad(lambda graph, q, k, v, weights: sa.sum(attend(graph, q, k, v) * weights), (1, 2, 3))
    for name, matrix in inputs.graphs(data):
        (rows, columns), graph, layer = matrix.shape, sa.asarray(matrix), rivals.Attention(matrix)
        *arrays, weights = (normal(count, 64) for count in (rows, columns, columns, rows))
        tensors = [torch.from_numpy(array).requires_grad_(backward) for array in arrays]

        def theirs(layer=layer, tensors=tensors, weights=weights):
            output = layer(*tensors)
            return torch.autograd.grad(output, tensors, torch.from_numpy(weights)) if backward else output

        ours = bound(gradient, graph, *arrays, weights) if backward else bound(attend, graph, *arrays)
        size = size_of(matrix, weights, *arrays * (1 + backward))
        yield Case(name, ours, {"PyTorch": theirs}, matrix.nnz * 64 * (5 if backward else 2), size)


def layers(data: Data) -> Cases:
    for (name, matrix), tokens in itertools.product(inputs.weights(data), (8, 128)):
        batch = normal(tokens, matrix.shape[1])
        ours = bound(lambda x, w: x @ w.T, batch, sa.constant(matrix), tunes=True)
        size = size_of(matrix, batch, ours())
        yield Case(f"{name}, {tokens} tokens", ours, rivals.layer(batch, matrix), matrix.nnz * tokens, size)


def int8(data: Data) -> Cases:
    """Its limit is that of dot-product instructions, with four multiplications to a lane."""
    for rows, depth, columns in (1, 768, 3072), (16, 768, 768), (128, 768, 3072), (128, 3072, 768):
        batch = RNG.integers(0, 256, (rows, depth), np.uint8)
        weights = RNG.integers(-128, 128, (depth, columns), np.int8)
        ours, theirs = bound(sa.matmul, batch, sa.constant(weights), tunes=True), rivals.exact_int8(batch, weights)
        size = size_of(batch, weights, ours())
        yield Case(f"{rows} x {depth} x {columns}", ours, theirs, rows * weights.size / 4, size)


def training(data: Data) -> Cases:
    """Logistic regression on 256 examples of 300 ids. Each id costs a cache line, in and out, for each array."""
    for name, features, width in ("SGD", 300_000_000, 1), ("Adagrad", 300_000_000, 1), ("Adagrad", 10_000_000, 16):
        yield _training(name, features, width)


def _training(name: str, features: int, width: int) -> Case:
    batches = [(np.sort(RNG.integers(features, size=(256, 300))), RNG.random(256, np.float32)) for _ in range(64)]
    table, offsets = sa.Parameter(np.full((features, width), 1e-4, np.float32)), np.arange(0, 257 * 300, 300)
    bag = torch.nn.EmbeddingBag(features, width, mode="sum", sparse=True, _weight=torch.full(table.shape, 1e-4))
    optimizer, turns = getattr(torch.optim, name)(bag.parameters(), 0.1), [itertools.cycle(batches) for _ in range(2)]

    @getattr(sa.optim, name)([table], 0.1).minimize
    def step(weights, examples, targets):
        scores = sa.sum(examples @ weights, axis=1)
        return sa.mean(sa.softplus(scores) - targets * scores)

    def ours():
        ids, targets = next(turns[0])
        return step(sa.from_csr(offsets, ids.ravel(), shape=(len(ids), features)), targets)

    def theirs():
        ids, targets = (torch.from_numpy(array) for array in next(turns[1]))
        optimizer.zero_grad()
        (loss := torch.nn.functional.binary_cross_entropy_with_logits(bag(ids).sum(1), targets)).backward()
        optimizer.step()
        return loss

    for _ in batches:  # the first pass takes the memory for the state
        ours(), theirs()
    size = 256 * 300 * 64 * 2 * (1 if name == "SGD" else 2)
    return Case(f"{name}, {features:,} x {width}", ours, {"PyTorch": theirs}, 0, size)


def reading(data: Data) -> Cases:
    from sklearn import datasets

    matrix = inputs.scattered(10_000, 1_000_000, 2_000_000)
    matrix.data[:] = matrix.data.round(3)
    with tempfile.TemporaryDirectory() as folder:
        path, options = f"{folder}/examples.svm", {"n_features": matrix.shape[1], "zero_based": True}
        datasets.dump_svmlight_file(matrix, np.ones(matrix.shape[0]), path)
        theirs = {"scikit-learn": lambda: datasets.load_svmlight_file(path, dtype=np.float32, **options)[0]}
        size = Path(path).stat().st_size + size_of(matrix)
        yield Case("2M entries", lambda: sa.read_libsvm(path, **options)[0], theirs, 0, size)


WORKLOADS: dict[str, Callable[[Data], Cases]] = {
    "SpMM": lambda data: products(inputs.graphs_and_matrices(data), (16, 64, 256)),
    "SpMM, tuned": lambda data: products(inputs.graphs_and_matrices(data), (64,), tunes=True),
    "SpMV": lambda data: products(inputs.graphs_and_matrices(data), ()),
    "SpMV, tuned": lambda data: products(inputs.graphs_and_matrices(data), (), tunes=True),
    "pruned weights, tuned": lambda data: products(inputs.weights(data), (32, 256), tunes=True),
    "pruned layer, tuned": layers,
    "exact int8, tuned": int8,
    "dense x dense": dense_products,
    "SpGEMM and sums": new_patterns,
    "SDDMM": sampled,
    "attention": attention,
    "attention's gradient": lambda data: attention(data, backward=True),
    "training step": training,
    "reading LIBSVM": reading,
}
