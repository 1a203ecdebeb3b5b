"""What a pattern would be like in another format, and a few numbers by which similar patterns are recognised."""

from __future__ import annotations

import copy
import functools
import math
import zlib
from collections.abc import Sequence

import numpy as np

from sparsa.compiler.formats.format import Format, parts_of
from sparsa.compiler.formats.levels import Array
from sparsa.storage.clustering import clustered_order
from sparsa.storage.pattern import Pattern

_SKETCHED = 512
_SAMPLED_ENTRIES = 20_000
_WINDOW = 96  # rows that are sampled together; a multiple of every block's height


def sketch(pattern: Pattern) -> tuple[float, ...]:
    """The logarithms of the entry count, of the spread of row lengths, and of the usual gap between neighbours.

    A last number, a checksum, tells the same pattern from a similar one. It reads a fixed number of indices, since
    it is taken of every new pattern that a tuned program meets.
    """
    known: tuple[float, ...] | None = pattern.derived.get("sketch")
    if known is None:
        levels = max(pattern.parts, key=lambda part: part.value_count).levels
        last = next((level for level in reversed(levels) if level.coordinates is not None), None)
        spread = gap = checksum = 0.0
        if last is not None and last.coordinates is not None and last.size > 1:
            gap = float(_logarithms_of_steps(last.coordinates[: last.size]).mean())
            checksum = zlib.crc32(last.coordinates[: last.size : last.size // _SKETCHED | 1].astype("<i8"))
            if last.offsets is not None and len(last.offsets) > 1:
                spread = float(_logarithms_of_steps(last.offsets).std())
        count = round(math.log2(pattern.value_count + 1), 6)
        known = pattern.derived["sketch"] = count, round(spread, 3), round(gap, 3), checksum
    return known


def _logarithms_of_steps(array: Array) -> Array:
    stride = len(array) // _SKETCHED | 1
    steps: Array = np.log2(1 + np.abs(np.subtract(array[1::stride], array[:-1:stride], dtype=np.float64)))
    return steps


def _keys(digits: Sequence[Array]) -> Array:
    keys = np.zeros(len(digits[0]), np.uint64)
    for digit in digits:  # a rare collision only blurs an estimate
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + digit.astype(np.uint64)
    return keys


def _distinct(digits: Sequence[Array]) -> int:
    keys = np.sort(_keys(digits))
    return int(np.count_nonzero(keys[1:] != keys[:-1])) + bool(len(keys))


class Profile:
    """Estimates from windows of neighbouring rows, where `row` is the dimension that a kernel would iterate first."""

    def __init__(self, pattern: Pattern, row: int) -> None:
        self.shape, self.row, self._derived = pattern.shape, row, pattern.derived
        entries = pattern.entries()
        self.count = entries.size
        self.lengths = np.unique(entries.indices[row], return_counts=True)[1]  # of the rows that are not empty
        self._take_sample(entries.indices)

    def _take_sample(self, indices: Sequence[Array]) -> None:
        row, self._indices = self.row, indices
        chosen = indices[row] // _WINDOW % max(1, self.count // _SAMPLED_ENTRIES) == 0
        self._sample = [index[chosen] for index in indices] if chosen.any() else list(indices)
        self._scale = self.count / max(1, len(self._sample[0]))
        others = [index for dimension, index in enumerate(self._sample) if dimension != row]
        near = _distinct([self._sample[row] // 32, *others]) / max(1, len(self._sample[0]))
        self.reuse = 1 - near  # the share of entries whose column a row just before has also had
        self.columns_nearby = max(1.0, near * self.count / max(1, self.shape[row] / 32))  # of those rows together
        self._sizes: dict[Format, list[float]] = {}

    @functools.cached_property
    def clustered(self) -> Profile:
        """Of the same matrix with its rows in their clustered order."""
        indices, profile = list(self._indices), copy.copy(self)
        places = clustered_order(indices, self.shape, self.row, 1 - self.row, self._derived)[1]
        indices[self.row] = places[indices[self.row]]
        profile._take_sample(indices)
        return profile

    def share_in_blocks(self, height: int, width: int, fewest: int) -> float:
        """Of a matrix's entries, those whose block has at least so many."""
        rows, columns = self._sample[self.row] // height, self._sample[1 - self.row] // width
        counts = np.unique(_keys([rows, columns]), return_counts=True)[1]
        return float(counts[counts >= fewest].sum() / max(1, len(rows)))

    def level_sizes(self, format: Format) -> list[float]:
        """How many positions each level would have. Padding is not counted."""
        if format not in self._sizes:
            sizes = [1.0]
            for depth, (coordinate, level) in enumerate(zip(format.coordinates, format.levels)):
                if not level.stores_coordinates:
                    sizes.append(sizes[-1] * coordinate.extent(self.shape))
                else:
                    sizes.append(self.count if depth == len(format.levels) - 1 else self._prefixes(format, depth))
            self._sizes[format] = sizes[1:]
        return self._sizes[format]

    def _prefixes(self, format: Format, depth: int) -> float:
        coordinates = format.coordinates[: depth + 1]
        by_rows = any(c.base.dimensions == (self.row,) and c.modulus is None for c in coordinates)
        indices = self._sample if by_rows else self._indices
        digits = [c.digit(c.base.value(indices, self.shape, lambda _, index: index)) for c in coordinates]
        return _distinct(digits) * (self._scale if by_rows else 1)

    def value_count(self, format: Format) -> float:
        """How many values it would store, with padding."""
        last = format.levels[-1]
        if not last.has_padding or not self.count:
            return self.level_sizes(format)[-1]
        rows = getattr(last, "slice", None) or len(self.lengths)
        is_sorted = any(coordinate.base.permuted for part in parts_of(format) for coordinate in part.coordinates)
        lengths = np.sort(self.lengths)[::-1] if is_sorted else self.lengths
        return float(np.maximum.reduceat(lengths, np.arange(0, len(lengths), rows)).sum() * rows)
