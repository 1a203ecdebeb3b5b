"""Breadth-first search, shortest paths and PageRank beside python-graphblas, on graphs and on a grid of roads.

Both run the same algorithms, in float32, on matrices that they already hold in their own form and its transpose.
"""

import argparse
import functools
import sys
from pathlib import Path

import graphblas as gb
import inputs
import numpy as np
from timing import compare

import sparsa as sa

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import graph_algorithms as ours


def breadth_first_search(A: gb.Matrix, source: int) -> gb.Vector:
    levels, frontier, depth = gb.Vector(np.int32, A.nrows), gb.Vector(bool, A.nrows), 0
    frontier[source] = True
    any_pair = gb.semiring.any_pair[bool]
    while frontier.nvals:
        levels(frontier.S)[:] = depth
        frontier(~levels.S, replace=True) << frontier.vxm(A, any_pair)
        depth += 1
    return levels


def shortest_paths(A: gb.Matrix, source: int) -> gb.Vector:
    distances = gb.Vector.from_scalar(np.inf, A.nrows, np.float32)
    frontier, falls = gb.Vector(np.float32, A.nrows), gb.Vector(bool, A.nrows)
    distances[source] = frontier[source] = 0
    while frontier.nvals:
        frontier << frontier.vxm(A, gb.semiring.min_plus)
        falls << frontier.ewise_mult(distances, gb.binary.lt)
        frontier(falls.V, replace=True) << frontier
        distances(gb.binary.min) << frontier
    return distances


def pagerank(A: gb.Matrix, transposed: gb.Matrix, damping: float = 0.85, tolerance: float = 1e-5) -> gb.Vector:
    count, plus_second = A.nrows, gb.semiring.plus_second[np.float32]
    ones = gb.Vector.from_scalar(1, count, np.float32)
    degrees = A.mxv(ones, plus_second).new()
    is_sink = ones.dup(mask=~degrees.S)
    shares = gb.Vector.from_scalar(0, count, np.float32)
    shares(degrees.S) << degrees.apply(gb.binary.truediv, left=np.float32(damping))
    ranks, new, scratch = (gb.Vector.from_scalar(1 / count, count, np.float32) for _ in range(3))
    change = np.inf
    while change > tolerance:
        lost = ranks.inner(is_sink).new().get(0) if is_sink.nvals else 0
        scratch << ranks.ewise_mult(shares, gb.binary.times)
        new[:] = (1 - damping + damping * lost) / count
        new(gb.binary.plus) << transposed.mxv(scratch, plus_second)
        ranks(gb.binary.minus) << new
        ranks << ranks.apply(gb.unary.abs)
        ranks, new, change = new, ranks, ranks.reduce().new().value
    return ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    inputs.add_data_option(parser)
    parser.add_argument("--side", type=int, default=500, help="crossings along each side of the grid")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name, matrix in [*inputs.graphs(options.data), ("roads", ours.roads(options.side).to_scipy())]:
        A, G, source = sa.asarray(matrix), gb.io.from_scipy_sparse(matrix), int(np.diff(matrix.indptr).argmax())
        cases = {
            "search": (ours.breadth_first_search, (source,), breadth_first_search, (source,), -1),
            "shortest paths": (ours.shortest_paths, (source,), shortest_paths, (source,), np.inf),
            "PageRank": (ours.pagerank, (), pagerank, (G.T.new(),), 0),
        }
        for label, (own, arguments, rival, theirs, absent) in cases.items():
            calls = {"sparsa": functools.partial(own, A, *arguments), "graphblas": functools.partial(rival, G, *theirs)}
            np.testing.assert_allclose(calls["sparsa"](), calls["graphblas"]().to_dense(absent), rtol=1e-3)
            compare(f"{label}, {name}", options.rounds, **calls)


if __name__ == "__main__":
    main()
