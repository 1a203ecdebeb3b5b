"""Unpacking: from a format's level arrays to a list of entries."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.compiler.formats.coordinates import join_digits, solve_indices
from sparsa.compiler.formats.format import Format
from sparsa.compiler.formats.levels import Array, LevelArrays
from sparsa.storage.handle import Orders


class Entries(NamedTuple):
    """Stored entries: an int64 index along each dimension, and a position in the value array."""

    indices: tuple[Array, ...]
    positions: Array | None  # None if entry n is in position n
    size: int

    def position_numbers(self) -> Array:
        return np.arange(self.size) if self.positions is None else self.positions

    def stacked(self) -> Array:
        """The indices, as a new array with a row for each dimension."""
        return np.array(self.indices, np.int64).reshape(len(self.indices), self.size)

    def select(self, chosen: Array) -> "Entries":
        """Some of the entries, by a mask or by their numbers."""
        numbers = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        stored = numbers if self.positions is None else self.positions[numbers]
        return Entries(tuple(index[numbers] for index in self.indices), stored, len(numbers))


def overhangs(format: Format, shape: Sequence[int]) -> bool:
    """Whether the levels' coordinates can name a place outside the shape."""
    return any(c.base.other is not None or shape[c.base.dimension] % c.divisor for c in format.coordinates)


def is_unpadded(format: Format, shape: Sequence[int]) -> bool:
    """Whether the format and shape alone show that every position holds an entry."""
    if any(level.has_padding for level in format.levels):
        return False
    return not format.levels or format.levels[-1].stores_coordinates or not overhangs(format, shape)


def unpack(
    format: Format, shape: Sequence[int], levels: Sequence[LevelArrays], orders: Orders, roots: Array | None = None
) -> Entries:
    """The entries of one part in storage order; or only those under `roots`, positions of the first level."""
    if not levels:
        return Entries((), None, 1)
    if not levels[-1].size:
        return Entries(tuple(np.zeros(0, np.int64) for _ in shape), None, 0)
    digits: list[Array] = []
    if roots is None:
        require_memory(f"listing the entries of a tensor of shape {tuple(shape)}", 8 * len(levels) * levels[-1].size)
    else:
        digits.append(roots if levels[0].coordinates is None else levels[0].coordinates[roots].astype(np.int64))
    positions = roots
    for coordinate, level, arrays in list(zip(format.coordinates, format.levels, levels))[len(digits) :]:
        counts, positions, own = level.unpack(arrays, positions, coordinate.extent(shape))
        if not (isinstance(counts, int) and counts == 1):
            digits = [np.repeat(digit, counts) for digit in digits]
        digits.append(own.astype(np.int64, copy=False))

    def index_at(dimension: int, places: Array) -> Array:
        order = orders[dimension][0]
        return np.where(places < len(order), order.take(places, mode="clip"), -1)

    solved = solve_indices(join_digits(dict(zip(format.coordinates, digits))), shape, index_at)
    entries = Entries(tuple(solved[dimension] for dimension in range(len(shape))), positions, len(digits[0]))
    if overhangs(format, shape):
        inside = np.logical_and.reduce([(index >= 0) & (index < size) for index, size in zip(entries.indices, shape)])
        if not inside.all():
            return entries.select(inside)
    return entries
