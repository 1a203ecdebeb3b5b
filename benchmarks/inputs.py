"""The matrices that benchmarks run on: a folder of the user's, or generated ones of the same kinds."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import sparsa as sa

Named = Iterator[tuple[str, sp.csr_array]]
RNG = np.random.default_rng(0)


def add_data_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FOLDER",
        help="holds matrix files, directly or in graphs/ and matrices/; pruned weights in pruned/; a citation graph "
        "in cora/. What it lacks is generated.",
    )


def normal(*shape: int, dtype: type = np.float32) -> np.ndarray:
    return RNG.standard_normal(shape, dtype)


def from_edges(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sp.csr_array:
    """With random values, and the 32-bit indices that suit every rival."""
    matrix = sp.csr_array((np.ones(len(rows), np.float32), (rows.astype(np.int32), columns.astype(np.int32))), shape)
    matrix.sum_duplicates()
    matrix.data[:] = RNG.uniform(0.1, 1, matrix.nnz)
    return matrix


def scattered(rows: int, columns: int, entries: int) -> sp.csr_array:
    return from_edges(RNG.integers(rows, size=entries), RNG.integers(columns, size=entries), (rows, columns))


def power_law(nodes: int, edges: int) -> sp.csr_array:
    chances = RNG.permutation(np.arange(5, nodes + 5) ** -0.75)
    ends = RNG.choice(nodes, (2, edges), p=chances / chances.sum())
    return from_edges(ends.ravel(), ends[::-1].ravel(), (nodes, nodes))


def mesh(side: int, unknowns: int) -> sp.csr_array:
    line = sp.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    pattern = sp.kron(sp.kron(line, line), np.ones((unknowns, unknowns)), "coo")
    pattern.eliminate_zeros()
    return from_edges(*pattern.coords, pattern.shape)


def files(data: Path | None, *folders: str) -> list[Path]:
    found = (path for name in folders if data for path in sorted((data / name).glob("*")))
    suffixes = {".mtx", ".smtx", ".npz", ".txt", ".csv"}
    return [path for path in found if path.is_file() and suffixes.intersection(path.suffixes)]


def _read(paths: list[Path]) -> Named:
    for path in paths:
        if path.suffix == ".npz" and "edges" in np.load(path):
            edges = np.load(path)["edges"].T
            coords, shape = np.hstack([edges, edges[::-1]]), (edges.max() + 1,) * 2
        else:
            coords, shape = (tensor := sa.read(path)).coords, tensor.shape
        yield path.name.split(".")[0], from_edges(*coords, shape)


def graphs(data: Path | None) -> Named:
    if paths := files(data, "graphs") or files(data, "."):
        yield from _read(paths)
    else:
        yield from (("thin graph", power_law(30_000, 150_000)), ("thick graph", power_law(10_000, 500_000)))


def matrices(data: Path | None) -> Named:
    """Those from engineering, if the folder keeps them apart from its graphs."""
    if paths := files(data, "matrices") or files(data, "."):
        yield from _read(paths)
    else:
        yield from (("scalar mesh", mesh(100, 1)), ("elastic mesh", mesh(50, 3)))


def graphs_and_matrices(data: Path | None) -> Named:
    yield from {**dict(graphs(data)), **dict(matrices(data))}.items()


def weights(data: Path | None) -> Named:
    if paths := files(data, "pruned"):
        yield from _read(paths)
    else:
        for percent in 70, 90, 98:
            yield f"{percent}% pruned", from_edges(*np.nonzero(RNG.random((2048, 512)) * 100 > percent), (2048, 512))
