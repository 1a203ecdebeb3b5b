"""Conversion between any two formats."""

from typing import Any

import numpy as np

from sparsa.formats.format import AnyFormat, dense_format, is_dense, is_plain, may_repeat, parts_of, sized_for
from sparsa.formats.levels import Array, LevelArrays
from sparsa.formats.validation import require_shape
from sparsa.storage.entries import Entries
from sparsa.storage.movement import Movement
from sparsa.storage.packing import pack
from sparsa.storage.pattern import Part, Pattern
from sparsa.storage.swapping import can_swap, swap


def conversion(pattern: Pattern, format: AnyFormat, value_bytes: int = 1) -> Movement:
    """The pattern's entries in another concrete format, and how their values get there."""
    if format == pattern.format:
        return Movement(pattern)
    require_shape(format, pattern.shape)
    if sized_for(format, pattern.shape) == pattern.sized_format:
        return Movement(Pattern(format, pattern.shape, pattern.parts, pattern.identity))
    if can_swap(pattern, format):
        sources = np.empty(pattern.slots, np.int64)
        return Movement(swap(pattern, format, None, sources), sources)
    distinct = not may_repeat(pattern.format)
    return pack(pattern.entries(), pattern.shape, format, distinct=distinct, value_bytes=value_bytes)


def convert(
    pattern: Pattern, values: Array | None, format: AnyFormat, dtype: Any = np.float64
) -> tuple[Pattern, Array | None]:
    """A pattern and its slots' values (None for all ones) in another concrete format.

    Stored zeros stay, except from a dense format to a sparse one. Repeats stay if the format can hold them,
    and are summed otherwise. Values stay None unless sums or padding zeros need real ones, of type `dtype`.
    """
    value_bytes = np.dtype(dtype).itemsize if values is None else values.itemsize
    if values is not None and is_dense(pattern.format) and not is_dense(format):
        movement = pack(nonzero_entries(pattern, values), pattern.shape, format, distinct=True, value_bytes=value_bytes)
    elif can_swap(pattern, format):  # moving the values at once saves a pass
        require_shape(format, pattern.shape)
        moved = None if values is None else np.empty_like(values)
        return swap(pattern, format, values, moved), moved
    else:
        movement = conversion(pattern, format, value_bytes)
    return movement.pattern, movement.apply(values, dtype)


def convert_cached(
    pattern: Pattern, values: Array | None, format: AnyFormat, dtype: Any = np.float64
) -> tuple[Pattern, Array | None]:
    """As `convert`, but the source pattern remembers the work, so later calls give the same `Pattern`.

    What is remembered cannot depend on values, so a dense source keeps its zeros.
    """
    if format == pattern.format:
        return pattern, values
    movement = pattern.derived.get(format)
    if movement is None:
        value_bytes = np.dtype(dtype).itemsize if values is None else values.itemsize
        movement = pattern.derived.setdefault(format, conversion(pattern, format, value_bytes))
    return movement.pattern, movement.apply(values, dtype)


def dense_pattern(shape: tuple[int, ...]) -> Pattern:
    """The pattern of a C-ordered array."""
    levels, size = [], 1
    for extent in shape:
        size *= extent
        levels.append(LevelArrays(size))
    return Pattern(dense_format(range(len(shape))), shape, (Part(tuple(levels)),))


def nonzero_entries(pattern: Pattern, values: Array) -> Entries:
    """The entries of a dense format that are not zero."""
    if not (pattern.shape and values.size and is_plain(pattern.format)):
        entries = pattern.entries()
        return entries.select((values if entries.slots is None else values[entries.slots]) != 0)
    order = [coordinate.base.dimension for coordinate in parts_of(pattern.format)[0].coordinates]
    slots = np.flatnonzero(values != 0)
    digits = np.unravel_index(slots, [pattern.shape[dimension] for dimension in order])
    return Entries(tuple(digits[order.index(dimension)] for dimension in range(len(order))), slots, len(slots))


def to_array(pattern: Pattern, values: Array | None) -> Array:
    """A dense NumPy array. It shares the values of a plain dense format."""
    if values is not None and is_dense(pattern.format) and is_plain(pattern.format):
        order = [coordinate.base.dimension for coordinate in parts_of(pattern.format)[0].coordinates]
        return values.reshape([pattern.shape[dimension] for dimension in order]).transpose(np.argsort(order))
    dense, values = convert(pattern, values, dense_format(range(len(pattern.shape))))
    return np.ones(dense.shape) if values is None else values.reshape(dense.shape)
