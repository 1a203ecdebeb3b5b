"""Variations of common operators, each beside a plain neighbour that does as much arithmetic on as much memory.

Each figure is the variation's time over its neighbour's. Those over 2 are starred.
"""

import functools
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse as sp
from inputs import RNG, normal, scattered
from timing import race

import sparsa as sa

NODES, ENTRIES, ELEMENTS = 10_000, 200_000, 1 << 20
WIDTHS = {1: 8, 3: 8, 7: 8, 33: 40, 300: 304}  # and their neighbours, which are whole vectors
GRAPH = sa.asarray(scattered(NODES, NODES, ENTRIES))
Call = Callable[[], object]
Pairs = Iterator[tuple[str, Call, Call]]


def bound(function: Callable, *arguments: object) -> Call:
    return functools.partial(sa.jit(function), *arguments)


def sampled(graph, left, right):
    return sa.einsum("ij,id,jd->ij", graph, left, right)


def largest(graph, dense):
    rest = ",k" * (dense.ndim - 1)
    return sa.compute(f"Y[i{rest}] = max(j, A[i,j] * X[j{rest}])", A=graph, X=dense)


def widths(make: Callable[[int], Call]) -> Pairs:
    for width, neighbour in WIDTHS.items():
        yield f"width {width}", make(width), make(neighbour)


def same_elements(function: Callable) -> Pairs:
    for width in WIDTHS:
        yield f"width {width}", *(bound(function, normal(ELEMENTS // n, n), normal(n)) for n in (width, 8))


def operands(function: Callable, *shape: int, count: int = 1) -> Pairs:
    """float64 is set beside twice the width, where there is one."""

    def on(graph: sa.Tensor, dense: np.ndarray) -> Call:
        return bound(function, graph, *[dense] * count)

    dense = normal(NODES, *shape)
    plain, doubled = on(GRAPH, dense), normal(NODES, *(2 * size for size in shape))
    yield "float64", on(GRAPH.astype("float64"), dense.astype(np.float64)), on(GRAPH, doubled)
    yield "64-bit indices", on(GRAPH.asformat("(i, j) -> (i: dense, j: compressed(index=64))"), dense), plain
    yield "transposed matrix", on(GRAPH.T, dense), plain
    yield "every other row", on(GRAPH, normal(2 * NODES, *shape)[::2]), plain
    if shape:
        yield "transposed operand", on(GRAPH, np.asfortranarray(dense)), plain
        yield "every other column", on(GRAPH, doubled[:, ::2]), plain
    if count == 1:
        yield "max", bound(largest, GRAPH, dense), plain


def formats(function: Callable) -> Pairs:
    for format in "coo", "csc":
        yield format, bound(function, GRAPH.asformat(format)), bound(function, GRAPH)


def patterns(make: Callable[[sa.Tensor], Call]) -> Pairs:
    """Each beside a matrix of the same shape and entries, spread evenly; a million rows beside ten calls on a tenth."""
    giant = sp.vstack([scattered(1, 100_000, 300_000), scattered(999, 100_000, 5000)], "csr")
    hollow = sp.vstack([scattered(NODES, NODES, ENTRIES), sp.csr_array((20 * NODES, NODES), dtype=np.float32)], "csr")
    for label, matrix in ("one giant row", giant), ("mostly empty rows", hollow):
        yield label, make(sa.asarray(matrix)), make(sa.asarray(scattered(*matrix.shape, matrix.nnz)))
    whole, tenth = (make(sa.asarray(scattered(rows, NODES, 4 * rows))) for rows in (10**6, 10**5))
    yield "a million rows", whole, lambda: [tenth() is None for _ in range(10)]


def recurring() -> Pairs:
    """Each variation is first called for a second, in which its pattern earns a transpose or offsets."""
    dense, softmax = normal(NODES, 64), functools.partial(sa.softmax, axis=1)
    for label, varied, plain in (
        ("transposed matrix", bound(sa.matmul, GRAPH.T, dense), bound(sa.matmul, GRAPH, dense)),
        ("softmax in coo", bound(softmax, GRAPH.asformat("coo")), bound(softmax, GRAPH)),
    ):
        varied()
        end = time.perf_counter() + 1
        while time.perf_counter() < end:
            varied()
        yield label, varied, plain


def families() -> dict[str, list[Pairs]]:
    ids = RNG.integers(NODES, size=ENTRIES // 4)
    return {
        "sparse x dense": [
            widths(lambda width: bound(sa.matmul, GRAPH, normal(NODES, width))),
            operands(sa.matmul, 64),
            patterns(lambda graph: bound(sa.matmul, graph, normal(graph.shape[1], 16))),
        ],
        "sparse x vector": [
            operands(sa.matmul),
            patterns(lambda graph: bound(sa.matmul, graph, normal(graph.shape[1]))),
        ],
        "sampled product": [
            widths(lambda width: bound(sampled, GRAPH, normal(NODES, width), normal(NODES, width))),
            operands(sampled, 64, count=2),
            patterns(lambda graph: bound(sampled, graph, *(normal(size, 16) for size in graph.shape))),
        ],
        "sparse softmax": [
            formats(lambda graph: sa.softmax(graph, axis=1)),
            patterns(lambda graph: bound(lambda graph: sa.softmax(graph, axis=1), graph)),
        ],
        "recurring pattern": [recurring()],
        "lookup": [widths(lambda width: bound(lambda table, ids: table[ids] * 2, normal(NODES, width), ids))],
        "segment sum": [
            widths(
                lambda width: bound(lambda rows, ids: sa.segment_sum(rows, ids, NODES), normal(len(ids), width), ids)
            )
        ],
        "bias and tanh": [same_elements(lambda x, bias: sa.tanh(x + bias))],
        "sums of columns": [same_elements(lambda x, _: sa.sum(x, axis=0))],
        "dense softmax": [same_elements(lambda x, _: sa.softmax(x, axis=1))],
    }


def main() -> None:
    for family, groups in families().items():
        if any(word in family for word in sys.argv[1:] or [""]):
            times = {label: race(*calls, rounds=3, seconds=0.02) for group in groups for label, *calls in group}
            ratios = {label: varied / plain for label, (varied, plain) in times.items()}
            print(f"{family}:", ", ".join(f"{k} {v:.1f}{'*' * (v > 2)}" for k, v in ratios.items()), flush=True)


if __name__ == "__main__":
    main()
