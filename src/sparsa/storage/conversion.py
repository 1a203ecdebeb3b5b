"""Conversion between any two formats."""

from typing import Any

import numpy as np

from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.compiler.formats.format import (
    AnyFormat,
    dense_format,
    is_dense,
    is_plain,
    may_repeat,
    parts_of,
    require_shape,
    sized_for,
)
from sparsa.compiler.formats.levels import Array, LevelArrays
from sparsa.storage.entries import Entries
from sparsa.storage.packing import pack
from sparsa.storage.pattern import Part, Pattern
from sparsa.storage.permutation import ValuePermutation
from sparsa.storage.transpose import can_transpose, transpose_rows
from sparsa.storage.values import aligned_empty


def conversion(pattern: Pattern, format: AnyFormat, value_bytes: int = 1) -> ValuePermutation:
    """The pattern's entries in another concrete format, and how their values get there."""
    if format == pattern.format:
        return ValuePermutation(pattern)
    require_shape(format, pattern.shape)
    if sized_for(format, pattern.shape) == pattern.sized_format:
        return ValuePermutation(Pattern(format, pattern.shape, pattern.parts, pattern.identity))
    if can_transpose(pattern, format):
        sources = np.empty(pattern.value_count, np.int64)
        return ValuePermutation(transpose_rows(pattern, format, None, sources), sources)
    distinct = not may_repeat(pattern.format)
    return pack(
        pattern.entries(), pattern.shape, format, distinct=distinct, value_bytes=value_bytes, known=pattern.derived
    )


def convert(
    pattern: Pattern, values: Array | None, format: AnyFormat, dtype: Any = np.float64
) -> tuple[Pattern, Array | None]:
    """A pattern and its positions' values (None for all ones) in another concrete format.

    Stored zeros stay, except from a dense format to a sparse one. Repeats stay if the format can hold them,
    and are summed otherwise. Values stay None unless sums or padding zeros need real ones, of type `dtype`.
    """
    value_bytes = np.dtype(dtype).itemsize if values is None else values.itemsize
    if values is not None and _can_block(pattern, format):
        return _blocked(to_array(pattern, values), format)
    if values is not None and is_dense(pattern.format) and not is_dense(format):
        permutation = pack(
            nonzero_entries(pattern, values), pattern.shape, format, distinct=True, value_bytes=value_bytes
        )
    elif can_transpose(pattern, format):  # moving the values at once saves a pass
        require_shape(format, pattern.shape)
        moved = None if values is None else np.empty_like(values)
        return transpose_rows(pattern, format, values, moved), moved
    else:
        permutation = conversion(pattern, format, value_bytes)
    return permutation.pattern, permutation.apply(values, dtype)


def convert_cached(
    pattern: Pattern, values: Array | None, format: AnyFormat, dtype: Any = np.float64
) -> tuple[Pattern, Array | None]:
    """As `convert`, but the source pattern remembers the work, so later calls give the same `Pattern`.

    What is remembered cannot depend on values, so a dense source keeps its zeros.
    """
    if format == pattern.format:
        return pattern, values
    if values is not None and _can_block(pattern, format):
        return _blocked(to_array(pattern, values), format)
    permutation = pattern.derived.get(format)
    if permutation is None:
        value_bytes = np.dtype(dtype).itemsize if values is None else values.itemsize
        permutation = pattern.derived.setdefault(format, conversion(pattern, format, value_bytes))
    return permutation.pattern, permutation.apply(values, dtype)


def _can_block(pattern: Pattern, format: AnyFormat) -> bool:
    bases = (coordinate.base for coordinate in parts_of(format)[0].coordinates)
    is_tiling = is_dense(format) and not is_plain(format) and all(b.other is None and not b.permuted for b in bases)
    return is_tiling and pattern.is_array


def _blocked(array: Array, format: AnyFormat) -> tuple[Pattern, Array]:
    """An array in a dense, blocked format. That is a transposition, so no entries need be listed."""
    coordinates = parts_of(format)[0].coordinates
    digits = sorted(coordinates, key=lambda coordinate: (coordinate.base.dimension, -coordinate.divisor))
    pattern = dense_pattern(array.shape, format)
    require_memory(f"a tensor of shape {array.shape} in the format {format}", pattern.value_count * array.itemsize)
    padded = tuple(c.extent(array.shape) * c.divisor for c in digits if c.modulus is None)
    if padded != array.shape:
        array = np.pad(array, [(0, whole - size) for whole, size in zip(padded, array.shape)])
    cut = array.reshape([coordinate.extent(pattern.shape) for coordinate in digits])
    blocks, values = cut.transpose([*map(digits.index, coordinates)]), aligned_empty(pattern.value_count, array.dtype)
    values.reshape(blocks.shape)[...] = blocks
    return pattern, values


def dense_pattern(shape: tuple[int, ...], format: AnyFormat | None = None) -> Pattern:
    """The pattern of a C-ordered array, or of another format whose levels are all dense."""
    (format,) = parts_of(format or dense_format(range(len(shape))))
    levels, size = [], 1
    for coordinate in format.coordinates:
        size *= coordinate.extent(shape)
        levels.append(LevelArrays(size))
    return Pattern(format, shape, (Part(tuple(levels)),))


def nonzero_entries(pattern: Pattern, values: Array) -> Entries:
    """The entries of a dense format that are not zero."""
    if not (pattern.shape and values.size and is_plain(pattern.format)):
        entries = pattern.entries()
        return entries.select((values if entries.positions is None else values[entries.positions]) != 0)
    order = [coordinate.base.dimension for coordinate in parts_of(pattern.format)[0].coordinates]
    stored = np.flatnonzero(values != 0)
    digits = np.unravel_index(stored, [pattern.shape[dimension] for dimension in order])
    return Entries(tuple(digits[order.index(dimension)] for dimension in range(len(order))), stored, len(stored))


def to_array(pattern: Pattern, values: Array | None) -> Array:
    """A dense NumPy array. It shares the values of a plain dense format."""
    if values is not None and is_dense(pattern.format) and is_plain(pattern.format):
        order = [coordinate.base.dimension for coordinate in parts_of(pattern.format)[0].coordinates]
        return values.reshape([pattern.shape[dimension] for dimension in order]).transpose(np.argsort(order))
    dense, values = convert(pattern, values, dense_format(range(len(pattern.shape))))
    return np.ones(dense.shape) if values is None else values.reshape(dense.shape)
