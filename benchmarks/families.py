"""Families of generated graphs, for checking that a gain holds on matrices that it was not tuned on.

Each is symmetric, with random float32 values. 20,000 nodes stay in the caches, and 400,000 do not.
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
from inputs import RNG, from_edges, power_law


def _undirected(first: np.ndarray, second: np.ndarray, nodes: int) -> sp.csr_array:
    return from_edges(np.concatenate([first, second]), np.concatenate([second, first]), (nodes, nodes))


def shuffled(matrix: sp.csr_array) -> sp.csr_array:
    """The same graph with its nodes numbered at random."""
    ids, (rows, columns) = RNG.permutation(matrix.shape[0]), matrix.tocoo().coords
    return from_edges(ids[rows], ids[columns], matrix.shape)


def communities(nodes: int, size: int = 500, degree: int = 20, mixing: float = 0.1) -> sp.csr_array:
    """Each run of `size` nodes is a community. A share of the edges, `mixing`, leads anywhere instead."""
    first = RNG.integers(nodes, size=nodes * degree // 2)
    within = np.minimum(first // size * size + RNG.integers(size, size=len(first)), nodes - 1)
    second = np.where(RNG.random(len(first)) < mixing, RNG.integers(nodes, size=len(first)), within)
    return _undirected(first, second, nodes)


def mesh(nodes: int, unknowns: int = 1) -> sp.csr_array:
    """A 27-point stencil on a cube, with so many unknowns at each point."""
    side = round((nodes / unknowns) ** (1 / 3))
    line = sp.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    pattern = sp.kron(sp.kron(sp.kron(line, line, "csr"), line, "csr"), np.ones((unknowns, unknowns)), "coo")
    pattern.eliminate_zeros()
    return from_edges(*pattern.coords, pattern.shape)


def roads(nodes: int) -> sp.csr_array:
    """A square grid that has lost three streets in ten, which leaves the degrees of a road map."""
    side = round(nodes**0.5)
    ids = np.arange(side * side).reshape(side, side)
    first, second = np.append(ids[:, :-1], ids[:-1]), np.append(ids[:, 1:], ids[1:])
    kept = RNG.random(len(first)) < 0.7
    return _undirected(first[kept], second[kept], side * side)


FAMILIES: dict[str, Callable[[int], sp.csr_array]] = {
    "communities": communities,
    "shuffled communities": lambda nodes: shuffled(communities(nodes)),
    "dense communities": lambda nodes: communities(nodes, size=32, degree=64, mixing=0.05),
    "mesh": mesh,
    "shuffled mesh": lambda nodes: shuffled(mesh(nodes)),
    "elastic mesh": lambda nodes: mesh(nodes, 3),
    "roads": roads,
    "shuffled roads": lambda nodes: shuffled(roads(nodes)),
    "power law": lambda nodes: power_law(nodes, 7 * nodes),
}
