"""Summaries of a pattern. They cost time and memory in proportion to its entries, whatever its shape."""

from dataclasses import dataclass

import numpy as np

from sparsa.compiler.formats.levels import Array
from sparsa.storage.pattern import Pattern


@dataclass(frozen=True)
class RowLengths:
    """How many entries share each index along one axis. Empty rows count."""

    least: int
    median: float
    mean: float
    greatest: int
    empty: int


def index_bytes(pattern: Pattern) -> int:
    arrays = [array for part in pattern.parts for level in part.levels for array in level[2:]]
    arrays += [array for part in pattern.parts for pair in part.orders.values() for array in pair]
    return sum(array.nbytes for array in arrays if array is not None)


def row_lengths(indices: Array, rows: int) -> RowLengths:
    """From each entry's index along an axis of size `rows`."""
    counts = np.bincount(indices) if rows <= 4 * len(indices) else np.unique(indices, return_counts=True)[1]
    counts = np.sort(counts[counts > 0])
    empty = rows - len(counts)
    if not len(counts):
        return RowLengths(0, 0.0, 0.0, 0, empty)

    def ranked(rank: int) -> int:
        return 0 if rank < empty else int(counts[rank - empty])

    median = (ranked((rows - 1) // 2) + ranked(rows // 2)) / 2
    return RowLengths(ranked(0), median, len(indices) / rows, ranked(rows - 1), empty)


def plane(shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns drawn: a vector is one row, and dimensions past the second are summed over."""
    return (1, shape[0]) if len(shape) == 1 else (shape[0], shape[1])


def count_cells(coordinates: Array, shape: tuple[int, ...], height: int, width: int) -> Array:
    """How many entries fall in each cell of a grid laid over the tensor."""
    indices = (np.zeros_like(coordinates[0]), coordinates[0]) if len(shape) == 1 else coordinates[:2]
    flat = np.zeros(coordinates.shape[1], np.int64)
    for index, size, cells in zip(indices, plane(shape), (height, width)):
        # In floating point, because an index times a count of cells can pass 64 bits.
        flat = flat * cells + np.minimum(((index + 0.5) * (cells / max(size, 1))).astype(np.int64), cells - 1)
    return np.bincount(flat, minlength=height * width).reshape(height, width)
