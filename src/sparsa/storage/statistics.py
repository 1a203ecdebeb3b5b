"""Summaries of a pattern. They cost time and memory in proportion to its entries, whatever its shape."""

import math
from dataclasses import dataclass

import numpy as np

from sparsa.formats.levels import Array
from sparsa.storage.pattern import Pattern


@dataclass(frozen=True)
class RowLengths:
    """How many entries share each index along one axis. Empty rows count."""

    least: int
    median: float
    mean: float
    deviation: float
    greatest: int
    empty: int


@dataclass(frozen=True)
class Band:
    """Where a matrix's entries lie in relation to the main diagonal."""

    lower: int  # the farthest distance below it
    upper: int
    diagonals: int  # how many hold an entry


@dataclass(frozen=True)
class Statistics:
    entries: int
    density: float
    rows: tuple[RowLengths, ...]  # along each axis
    band: Band | None  # for matrices
    index_bytes: int
    value_bytes: int  # padding included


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
        return RowLengths(0, 0.0, 0.0, 0.0, 0, empty)

    def ranked(rank: int) -> int:
        return 0 if rank < empty else int(counts[rank - empty])

    mean = len(indices) / rows
    variance = (float(((counts - mean) ** 2).sum()) + empty * mean**2) / rows
    median = (ranked((rows - 1) // 2) + ranked(rows // 2)) / 2
    return RowLengths(ranked(0), median, mean, math.sqrt(variance), ranked(rows - 1), empty)


def statistics(pattern: Pattern, values: Array | None = None) -> Statistics:
    indices, _, count = pattern.entries()
    band = None
    if len(indices) == 2:
        offsets = np.unique(indices[1] - indices[0])
        band = Band(-int(offsets.min(initial=0)), int(offsets.max(initial=0)), len(offsets))
    rows = tuple(map(row_lengths, indices, pattern.shape))
    density = count / max(math.prod(pattern.shape), 1)
    return Statistics(count, density, rows, band, index_bytes(pattern), 0 if values is None else values.nbytes)
