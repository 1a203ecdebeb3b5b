"""Breadth-first search, shortest paths, PageRank, components and triangles, each as one native call."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from common import Array

import sparsa as sa


def one_entry(length: int, place: int, value: Any) -> sa.Tensor:
    return sa.from_coo(sa.full((1, 1), place), sa.full(1, value), shape=(length,))


@sa.jit
def breadth_first_search(A: sa.Tensor, source: int) -> Array:
    """The fewest edges from the source to each node, or -1. `A[i, j]` is an edge from `i` to `j`."""

    def step(state: tuple[sa.Tensor, Array, int]) -> tuple[sa.Tensor, Array, int]:
        frontier, levels, depth = state
        frontier = sa.matmul(frontier, A.pattern, semiring="or_and").keep(levels < 0)
        return frontier, sa.where(frontier, depth, levels), depth + 1

    start = one_entry(A.shape[0], source, True)
    levels = sa.where(sa.arange(A.shape[0]) == source, np.int32(0), np.int32(-1))
    return sa.while_loop(lambda state: state[0].nnz > 0, step, (start, levels, 1))[1]


@sa.jit
def shortest_paths(A: sa.Tensor, source: int) -> Array:
    """Bellman-Ford, on the nodes whose distance has just fallen. No cycle may have a negative length."""

    def step(state: tuple[sa.Tensor, Array]) -> tuple[sa.Tensor, Array]:
        frontier, distances = state
        offers = sa.matmul(frontier, A, semiring="min_plus")
        frontier = offers.keep(offers < distances)
        return frontier, sa.where(frontier.pattern, frontier, distances)

    start = one_entry(A.shape[0], source, A.dtype.type(0))
    distances = sa.where(sa.arange(A.shape[0]) == source, A.dtype.type(0), A.dtype.type(np.inf))
    return sa.while_loop(lambda state: state[0].nnz > 0, step, (start, distances))[1]


@sa.jit
def pagerank(A: sa.Tensor, damping: float = 0.85, tolerance: float = 1e-5) -> Array:
    """Until the ranks change by less than the tolerance in all. A node with no edges out shares its rank with all."""
    links, count = A.pattern, A.shape[0]
    degrees = links.sum(axis=1).astype(A.dtype)
    shares = sa.where(degrees > 0, damping / degrees, 0)

    def step(state: tuple[Array, float]) -> tuple[Array, float]:
        ranks = state[0]
        spread = (1 - damping + damping * sa.where(degrees > 0, 0, ranks).sum()) / count
        new = (ranks * shares) @ links.asformat("csc") + spread
        return new, abs(new - ranks).sum()

    return sa.while_loop(lambda state: state[1] > tolerance, step, (sa.full(count, 1 / count, A.dtype), np.inf))[0]


@sa.jit
def components(A: sa.Tensor) -> Array:
    """The least node that each is connected to, where every edge goes both ways."""

    def step(state: tuple[Array, bool]) -> tuple[Array, bool]:
        labels = state[0]
        new = sa.minimum(labels, sa.matmul(A, labels, semiring="min_second"))
        new = new[new]  # following a label's own label halves the way
        return new, (new != labels).sum() > 0

    return sa.while_loop(lambda state: state[1], step, (sa.arange(A.shape[0]), True))[0]


@sa.jit
def triangles(A: sa.Tensor) -> Array:
    """Where every edge goes both ways. The product is computed only at the edges."""
    lower = sa.tril(A.pattern, -1)
    return ((lower @ lower) * lower).sum().astype(np.int64)


def roads(side: int) -> sa.Tensor:
    """A square grid of two-way streets with random lengths, of which one in ten is missing."""
    rng, grid = np.random.default_rng(0), np.arange(side * side).reshape(side, side)
    ends = np.hstack([[grid[:, :-1].ravel(), grid[:, 1:].ravel()], [grid[:-1].ravel(), grid[1:].ravel()]])
    ends = ends[:, rng.random(ends.shape[1]) < 0.9]
    lengths = rng.uniform(1, 2, ends.shape[1]).astype(np.float32)
    return sa.from_coo(np.hstack([ends, ends[::-1]]), np.tile(lengths, 2), shape=(grid.size,) * 2, format="csr")


def main(arguments: Sequence[str] | None = None) -> dict[str, Array]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", nargs="?", type=Path, help="a matrix or a list of edges; by default a grid of roads")
    parser.add_argument("--side", type=int, default=300, help="crossings along each side of the grid")
    parser.add_argument("--source", type=int, default=0)
    options = parser.parse_args(arguments)

    A = sa.read(options.graph).asformat("csr").astype(np.float32) if options.graph else roads(options.side)
    both_ways = A.pattern + A.pattern.T
    found = {
        "levels": breadth_first_search(A, options.source),
        "distances": shortest_paths(A, options.source),
        "ranks": pagerank(A),
        "labels": components(both_ways),
        "triangles": triangles(both_ways),
    }
    reached = found["levels"] >= 0
    print(f"{A.shape[0]:,} nodes and {A.nnz:,} edges")
    print(f"components: {len(np.unique(found['labels'])):,}; triangles: {int(found['triangles']):,}")
    print(f"node {options.source} reaches {reached.sum():,} nodes within {found['levels'].max()} edges")
    print(f"the farthest is {found['distances'][reached].max():.1f} away")
    print(f"the highest ranks are those of {np.argsort(-found['ranks'])[:5].tolist()}")
    return found


if __name__ == "__main__":
    main()
