"""Operations that move entries about and compute nothing. Each gives a `ValuePermutation`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa.compiler.formats.format import (
    AnyFormat,
    Composite,
    as_format,
    is_plain,
    keeps_repeats,
    may_repeat,
    parts_of,
    plain_format,
    shape_fault,
    stores_only_entries,
)
from sparsa.compiler.formats.levels import Array, Compressed, Dense, Level
from sparsa.errors import SparsaIndexError, SparsaValueError
from sparsa.storage.checks import LARGEST_SIZE, checked_integer, checked_shape
from sparsa.storage.entries import Entries
from sparsa.storage.packing import pack
from sparsa.storage.pattern import Pattern
from sparsa.storage.permutation import ValuePermutation

# Dense levels are worth their offsets up to this many positions, or this many for each entry.
_FREE_POSITIONS, _POSITIONS_PER_ENTRY = 1 << 24, 16


class AxisError(SparsaValueError, SparsaIndexError):
    """A tensor has no such axis. As in NumPy, this is both a ValueError and an IndexError."""


def checked_axis(axis: Any, ndim: int) -> int:
    number = checked_integer(axis, "axis")
    if not -ndim <= number < ndim:
        raise AxisError(f"axis out of range: there is no axis {number} among {ndim} dimensions")
    return number % ndim


def checked_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """A permutation of the dimensions; by default their reversal."""
    if axes is None:
        return tuple(reversed(range(ndim)))
    given = tuple(axes if np.iterable(axes) else (axes,))
    if len(given) != ndim:
        raise AxisError(f"axes don't match matrix dimensions: {given} must name each of the {ndim} dimensions once")
    if len(set(order := tuple(checked_axis(axis, ndim) for axis in given))) < ndim:
        raise SparsaValueError(f"repeated axis in transpose: {order} must name each of the {ndim} dimensions once")
    return order


def resolved_shape(wanted: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape to reshape to, with its -1 worked out."""
    sizes = [checked_integer(size, "each size") for size in (wanted if np.iterable(wanted) else (wanted,))]
    total, asked = math.prod(shape), tuple(sizes)
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = total // known
    if math.prod(sizes) != total or min(sizes, default=0) < 0:
        raise SparsaValueError(f"cannot reshape array of shape {shape}, which has {total} elements, to {asked}")
    return checked_shape(sizes)


def _affordable(positions: int, count: int) -> bool:
    return positions <= max(_FREE_POSITIONS, _POSITIONS_PER_ENTRY * count)


def default_format(ndim: int, repeats: bool = False, dense_rows: bool = True) -> AnyFormat:
    """`csr` at rank 2 and otherwise `csf`, with a non-unique last level for repeats."""
    levels: list[Level] = [Compressed(nonunique=repeats and depth == ndim - 1) for depth in range(ndim)]
    if ndim == 2 and dense_rows:
        levels[0] = Dense()
    return plain_format(range(ndim), levels)


def _can_have_repeats(format: AnyFormat) -> bool:
    """A composite has none unless all its parts keep them, since packing sums them before it partitions."""
    return keeps_repeats(format) if isinstance(format, Composite) else may_repeat(format)


def _suits(format: AnyFormat, source: Pattern, shape: tuple[int, ...], count: int) -> bool:
    """Whether a format can take another shape without its leading dense levels outgrowing the entries."""
    if format.ndim != len(shape) or shape_fault(format, shape):
        return False
    for part in parts_of(format):
        dense = list(itertools.takewhile(lambda pair: pair[1] == Dense(), zip(part.coordinates, part.levels)))
        before, after = (math.prod(c.extent(sizes) for c, _ in dense) for sizes in (source.shape, shape))
        if after > before and not _affordable(after, count):
            return False
    return True


def repack(entries: Entries, shape: tuple[int, ...], sources: Sequence[Pattern], keep_format: bool) -> ValuePermutation:
    """Packs entries taken from some patterns: in their common format if asked and if it suits, else in a default."""
    repeats, format = any(_can_have_repeats(source.format) for source in sources), sources[0].format
    common = all(source.format == format for source in sources)
    if common and format == "coo":
        format = as_format("coo", len(shape))
    elif not (common and keep_format and _suits(format, sources[0], shape, entries.size)):
        format = default_format(len(shape), repeats, bool(shape) and _affordable(shape[0], entries.size))
    return pack(entries, shape, format, distinct=not repeats)


def keeps_pattern(format: AnyFormat) -> bool:
    """Whether a format holds any of its own entries as they are, adding no zeros and summing no repeats."""
    return stores_only_entries(format) and (keeps_repeats(format) or not _can_have_repeats(format))


def reshape(pattern: Pattern, shape: tuple[int, ...]) -> ValuePermutation:
    if shape == pattern.shape:
        return ValuePermutation(pattern)
    entries = pattern.entries()
    # Past 64 bits, the linear index is held in Python integers.
    linear: Array = np.zeros(entries.size, np.int64 if math.prod(shape) <= LARGEST_SIZE else object)
    for index, size in zip(entries.indices, pattern.shape):
        linear = linear * size + index.astype(linear.dtype, copy=False)
    indices = []
    for size in reversed(shape):
        indices.append((linear % max(size, 1)).astype(np.int64, copy=False))
        linear = linear // max(size, 1)
    keep_format = is_plain(pattern.format) and not may_repeat(pattern.format) and keeps_pattern(pattern.format)
    return repack(entries._replace(indices=tuple(reversed(indices))), shape, [pattern], keep_format)


def triangle(pattern: Pattern, diagonal: int, lower: bool) -> ValuePermutation:
    """The entries on and below, or on and above, a diagonal of the last two dimensions."""
    entries = pattern.entries()
    offsets = entries.indices[-1] - entries.indices[-2]
    kept = entries.select(offsets <= diagonal if lower else offsets >= diagonal)
    return repack(kept, pattern.shape, [pattern], keeps_pattern(pattern.format))


def join(patterns: Sequence[Pattern], axis: int, new_axis: bool) -> ValuePermutation:
    """Concatenates, or stacks along a new axis. The old positions are those of the patterns, end to end."""
    pieces, stored, start, base = [], [], 0, 0
    sizes = list(patterns[0].shape)
    sizes[axis : axis + (not new_axis)] = [sum(1 if new_axis else pattern.shape[axis] for pattern in patterns)]
    shape = checked_shape(sizes)
    for pattern in patterns:
        entries = pattern.entries()
        indices = list(entries.indices)
        if new_axis:
            indices.insert(axis, np.zeros(entries.size, np.int64))
        indices[axis] = indices[axis] + start
        pieces.append(indices)
        stored.append(entries.position_numbers() + base)
        start, base = start + (1 if new_axis else pattern.shape[axis]), base + pattern.value_count
    joined = Entries(tuple(map(np.concatenate, zip(*pieces))), np.concatenate(stored), sum(map(len, stored)))
    return repack(joined, shape, patterns, keeps_pattern(patterns[0].format))
