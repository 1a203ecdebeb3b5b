"""A `csr` pattern as square tiles, each with a bit mask of its entries. Within a tile, rows are the inner dimension."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.compiler.formats.format import Format
from sparsa.compiler.formats.levels import Array
from sparsa.storage.compressed_rows import rows_pattern
from sparsa.storage.conversion import conversion
from sparsa.storage.pattern import Pattern

SIDE = 16
CSR = Format("csr")
_TILED = Format(f"(i, j) -> (i // {SIDE}: dense, j // {SIDE}: compressed, j % {SIDE}: dense, i % {SIDE}: dense)")
_SAMPLED_BANDS = 8


class Tiles(NamedTuple):
    tiles: Pattern  # an entry for each tile
    by_columns: Pattern  # for each column of tiles, the numbers of those in it
    bands: Array  # each tile's row
    masks: Array  # for each column of each tile, a bit for each row that has an entry there
    positions: Array  # for each such place, which entry it is
    filled: Array  # for each row of each band, whether it has any entry


def _padding(pattern: Pattern, bands: range) -> float:
    level, places, entries = pattern.parts[0].levels[1], 0, 0
    assert level.offsets is not None and level.coordinates is not None
    for band in bands:
        columns = level.coordinates[
            level.offsets[band * SIDE] : level.offsets[min((band + 1) * SIDE, pattern.shape[0])]
        ]
        places, entries = places + len(np.unique(columns // SIDE)) * SIDE**2, entries + len(columns)
    return places / entries if entries else 0


def fills_tiles(pattern: Pattern) -> bool:
    """Whether dense tiles would be faster than its entries one by one."""
    if "fills tiles" not in pattern.derived:
        pattern.derived["fills tiles"] = _fills_tiles(pattern)
    return bool(pattern.derived["fills tiles"])


def _fills_tiles(pattern: Pattern) -> bool:
    """A few bands of rows rule most patterns out, before all tiles are counted."""
    if pattern.format != CSR or pattern.nnz < heuristics.FEWEST_TILED_ENTRIES:
        return False
    bands, most = -(-pattern.shape[0] // SIDE), heuristics.MOST_TILE_PADDING
    sampled = range(0, bands, bands // _SAMPLED_BANDS or 1)
    return _padding(pattern, sampled) < 2 * most and _count(pattern) * SIDE**2 < most * pattern.nnz


def _count(pattern: Pattern) -> int:
    rows, columns = pattern.entries().indices
    is_first = np.r_[True, (rows[1:] != rows[:-1]) | (columns[1:] // SIDE != columns[:-1] // SIDE)]
    return len(np.unique(np.stack([rows[is_first] // SIDE, columns[is_first] // SIDE]), axis=1)[0])


def tiles_of(pattern: Pattern) -> Tiles:
    if (known := pattern.derived.get("tiles")) is None:
        permutation = conversion(pattern, _TILED)
        level, shape = permutation.pattern.parts[0].levels[1], tuple(-(-size // SIDE) for size in pattern.shape)
        numbers = permutation.apply(np.arange(1, pattern.nnz + 1))
        assert level.offsets is not None and level.coordinates is not None and numbers is not None
        columns, numbers = level.coordinates, numbers.reshape(-1, SIDE, SIDE)
        offsets = np.r_[0, np.cumsum(np.bincount(columns, minlength=shape[1]))]
        order = np.argsort(columns, kind="stable").astype(np.int32)
        lengths = np.diff(np.asarray(pattern.parts[0].levels[1].offsets))
        known = pattern.derived["tiles"] = Tiles(
            rows_pattern(CSR, shape, level.offsets, columns),
            rows_pattern(CSR, (shape[1], len(columns)), offsets, order),
            np.repeat(np.arange(shape[0]), np.diff(level.offsets)),
            np.packbits(numbers > 0, axis=2, bitorder="little").view("<u2")[..., 0],
            np.maximum(numbers - 1, 0),
            np.pad(lengths > 0, (0, -len(lengths) % SIDE)).reshape(-1, SIDE),
        )
    found: Tiles = known
    return found
