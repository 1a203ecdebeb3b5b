"""Finds the patterns of a program's results, from those of its arguments and the arrays of those that it built."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sparsa.compiler.boundary import Origin
from sparsa.compiler.formats.coordinates import Coordinate
from sparsa.compiler.formats.format import AnyFormat, Format, parts_of, with_levels
from sparsa.compiler.formats.levels import LevelArrays
from sparsa.compiler.graph.result_formats import shared_format
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.presence import deciding_depth
from sparsa.storage.pattern import Part, Pattern

# In one call: each operand's pattern; under `(operand,)` what Python made; and by number, what a call back lends.
Held = dict[Operand | tuple[Operand] | int, Any]


def recover_pattern(
    operand: Operand, shape: tuple[int, ...] | None, held: Held, origins: Mapping[Operand, Origin]
) -> Pattern:
    """Follows the chain of sharing back to a pattern that is at hand. Without a shape, new sizes are constants."""
    if operand not in origins:
        pattern: Pattern = held[operand]
        return pattern
    owner, dimensions = origins[operand]
    if owner in origins:  # only its deciding levels are wanted, so the other sizes do not matter
        pattern = recover_pattern(owner, shape and tuple(1 if d < 0 else shape[d] for d in dimensions), held, origins)
    else:
        pattern = held[owner]
    if (axes := _transposition(dimensions, len(operand.shape))) is not None:
        same = pattern.transposed(axes) if axes else pattern
        if shape is None or shape == same.shape:
            return same
    if shape is None:
        shape = tuple(
            pattern.shape[dimensions.index(axis)] if axis in dimensions else size.example
            for axis, size in enumerate(operand.shape)
        )
    return _with_other_blocks(pattern, dimensions, shape)


@functools.cache
def _transposition(dimensions: tuple[int, ...], rank: int) -> tuple[int, ...] | None:
    """The axes that turn an owner's pattern into its sharer's: none if equal, and None if dimensions come or go."""
    if sorted(dimensions) != list(range(rank)):
        return None
    return () if dimensions == tuple(range(rank)) else tuple(map(dimensions.index, range(rank)))


def _with_other_blocks(pattern: Pattern, dimensions: tuple[int, ...], shape: tuple[int, ...]) -> Pattern:
    """The same deciding levels, then other dense ones. The last one made is kept, along with its own conversions."""
    known: Pattern | None = pattern.derived.get(key := ("blocks", dimensions, len(shape)))
    if known is None or known.shape != shape:
        (format,), (part,) = parts_of(shared_format(pattern.format, dimensions, range(len(shape)))), pattern.parts
        levels = list(part.levels[: deciding_depth(format)])
        for coordinate in format.coordinates[len(levels) :]:
            levels.append(LevelArrays(levels[-1].size * coordinate.extent(shape)))
        orders = {dimensions[dimension]: order for dimension, order in part.orders.items()}
        known = pattern.derived[key] = Pattern(format, shape, (Part(tuple(levels), orders),), pattern.identity)
    return known


def built_pattern(operand: Operand, pieces: Iterator[Any]) -> Pattern:
    (format, kinds), shape = _built_levels(operand.format), next(pieces)
    levels, size = [], 1
    for coordinate, index_dtype in kinds:
        if index_dtype is None:
            levels.append(LevelArrays(size := size * coordinate.extent(shape)))
            continue
        offsets, coordinates = next(pieces), next(pieces)
        if coordinates is None:
            coordinates = np.arange(offsets[-1], dtype=index_dtype)
        if offsets is not None:
            offsets.setflags(write=False)
        coordinates.setflags(write=False)
        levels.append(LevelArrays(size := len(coordinates), 0, offsets, None, coordinates))
    pattern = Pattern(format, shape, (Part(tuple(levels), {}),))
    return pattern if pattern.sized_format == operand.format else replace(pattern, format=operand.format)


@functools.lru_cache(maxsize=1024)
def _built_levels(sized: AnyFormat) -> tuple[Format, list[tuple[Coordinate, np.dtype[Any] | None]]]:
    """The format as users see it, and each level's coordinate, with its dtype if the level stores it."""
    (part,), (format,) = parts_of(sized), parts_of(with_levels(sized, lambda _, level: replace(level, index=None)))
    dtypes = [level.index_dtype if level.stores_coordinates else None for level in part.levels]
    return format, list(zip(format.coordinates, dtypes))
