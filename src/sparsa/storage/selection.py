"""NumPy's indexing, on patterns."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.compiler.formats.format import Format, as_format, is_plain, may_repeat
from sparsa.compiler.formats.levels import Array, Compressed, Dense, LevelArrays, ranges
from sparsa.errors import SparsaIndexError, SparsaTypeError, SparsaValueError
from sparsa.storage.conversion import convert
from sparsa.storage.entries import Entries, unpack
from sparsa.storage.pattern import Pattern, frozen_part
from sparsa.storage.permutation import ValuePermutation
from sparsa.storage.sorting import run_starts, sorting_order
from sparsa.storage.structure import keeps_pattern, repack


class BadIndexError(SparsaIndexError, SparsaTypeError):
    """An index is of a kind that cannot index. NumPy raises IndexError for that, and Python TypeError."""


class Selection(NamedTuple):
    """An index key, checked against a shape."""

    selectors: tuple[range | Array, ...]  # for each old dimension; arrays have the broadcast rank, and no negatives
    # Where each new dimension comes from: an old one's range, an axis of the broadcast arrays, or nowhere.
    origins: tuple[tuple[str, int], ...]
    shape: tuple[int, ...]


class Mask(NamedTuple):
    """A boolean index, by the places where it is true, in C order."""

    shape: tuple[int, ...]
    indices: tuple[Array, ...]
    size: int


def sparse_mask(pattern: Pattern, values: Array) -> Mask:
    listed, truths = convert(pattern, values, as_format("csf", len(pattern.shape)))
    assert truths is not None
    indices, _, count = listed.entries().select(truths)
    return Mask(pattern.shape, indices, count)


def _as_item(item: Any) -> Any:
    """None, Ellipsis, a slice, a `Mask`, or an array of integers."""
    if item is None or item is Ellipsis or isinstance(item, slice | Mask):
        return item
    if isinstance(item, int) and abs(item) >= 2**63:
        raise SparsaIndexError(f"index {item} does not fit in 64 bits")
    try:
        array = np.asarray(item)
    except ValueError:
        raise BadIndexError("an index list has rows of different lengths") from None
    if array.dtype == bool:
        return Mask(array.shape, np.nonzero(array) if array.ndim else (), int(np.count_nonzero(array)))
    if array.dtype.kind in "iu":
        return array
    if array.size == 0 and not isinstance(item, np.ndarray):
        return array.astype(np.int64)
    raise BadIndexError(f"Index dimensions with integers, slices, None, ... or booleans; not {array.dtype}")


def _in_range(array: Array, axis: int, size: int) -> Array:
    least = int(array.min()) if array.size else 0
    if least < -size or (array.size and int(array.max()) >= size):
        place = np.unravel_index(np.argmax((array < -size) | (array >= size)), array.shape)
        where = f" at position {', '.join(map(str, place))}" if place else ""
        raise SparsaIndexError(f"index ({array[place]}){where} out of range for axis {axis} of size {size}")
    array = array.astype(np.int64)
    return np.where(array < 0, array + size, array) if least < 0 else array


def _as_range(item: slice, size: int) -> range:
    try:
        span = range(*item.indices(size))
    except TypeError:
        raise BadIndexError(f"the bounds and step of {item} must be integers or None") from None
    except ValueError:
        raise SparsaValueError("a slice's step cannot be zero") from None
    return span if len(span) > 1 else range(span.start, span.start + 1) if span else range(0)


def parse_key(key: Sequence[Any], shape: tuple[int, ...]) -> Selection:
    items = [_as_item(item) for item in key]
    used = sum(len(item.shape) if isinstance(item, Mask) else isinstance(item, slice | np.ndarray) for item in items)
    ellipses = sum(item is Ellipsis for item in items)
    if ellipses > 1:
        raise SparsaIndexError("an index can only have a single ellipsis")
    if used > len(shape):
        raise SparsaIndexError(f"too many indices: the tensor has {len(shape)} dimensions, and {used} were indexed")
    selectors: list[range | Array] = []
    origins: list[tuple[str, int]] = []
    shapes, array_places, first_array = [], [], None
    for place, item in enumerate(items if ellipses else [*items, Ellipsis]):
        axis = len(selectors)
        if item is None:
            origins.append(("new", 0))
        elif not isinstance(item, np.ndarray | Mask):
            for piece in [slice(None)] * (len(shape) - used) if item is Ellipsis else [item]:
                origins.append(("range", len(selectors)))
                selectors.append(_as_range(piece, shape[len(selectors)]))
        else:
            array_places.append(place)
            first_array = len(origins) if first_array is None else first_array
            if not isinstance(item, Mask):
                shapes.append(item.shape)
                selectors.append(_in_range(item, axis, shape[axis]))
            elif item.shape != (covered := shape[axis : axis + len(item.shape)]):
                raise SparsaIndexError(f"the bool index at axis {axis} has shape {item.shape} instead of {covered}")
            else:
                shapes.append((item.size,))
                selectors += item.indices
    try:
        broadcast = np.broadcast_shapes(*shapes)
    except ValueError:
        raise SparsaIndexError(
            f"shape mismatch: index arrays of shapes {', '.join(map(str, shapes))} do not broadcast"
        ) from None
    # As in NumPy, the arrays' dimensions stand in their place if the arrays are adjacent, and otherwise first.
    start = first_array if array_places and array_places[-1] - array_places[0] < len(array_places) else 0
    origins[start:start] = [("array", axis) for axis in range(len(broadcast))]
    sizes = (len(selectors[n]) if kind == "range" else broadcast[n] if kind == "array" else 1 for kind, n in origins)
    aligned = (p if isinstance(p, range) else p.reshape((1,) * (len(broadcast) - p.ndim) + p.shape) for p in selectors)
    return Selection(tuple(aligned), tuple(origins), tuple(sizes))


def select(pattern: Pattern, selection: Selection) -> ValuePermutation:
    selectors, origins, shape = selection
    only_ranges = origins == tuple(("range", axis) for axis in range(len(selectors)))
    if only_ranges and all(selector == range(size) for selector, size in zip(selectors, pattern.shape)):
        return ValuePermutation(pattern)
    if only_ranges and (section := _section(pattern, selectors)):
        return section
    entries = _candidates(pattern, selectors) if all(shape) else _nothing(len(selectors))
    found: dict[tuple[str, int], Array] = {}
    for axis, selector in enumerate(selectors):
        if isinstance(selector, range) and selector != range(pattern.shape[axis]):
            steps, rest = np.divmod(entries.indices[axis] - selector.start, selector.step)
            indices = (*entries.indices[:axis], steps, *entries.indices[axis + 1 :])
            entries = entries._replace(indices=indices).select((rest == 0) & (steps >= 0) & (steps < len(selector)))
    for axes, group in _groups(selectors) if entries.size else ():
        wanted = np.broadcast_arrays(*(selectors[axis] for axis in group))
        numbers, places = _matches(
            [entries.indices[axis] for axis in group], [a.ravel() for a in wanted], [pattern.shape[a] for a in group]
        )
        entries, found = entries.select(numbers), {origin: index[numbers] for origin, index in found.items()}
        if axes:
            digits = np.unravel_index(places, wanted[0].shape)
            found |= {("array", axis): digits[axis] for axis in axes}
    found |= {("range", axis): index for axis, index in enumerate(entries.indices)}
    indices = tuple(found.get(origin, np.zeros(entries.size, np.int64)) for origin in origins)
    # Slices leave a plain format's dense rows whole, so it adds no zeros.
    whole = only_ranges and is_plain(pattern.format) and not may_repeat(pattern.format)
    selected = Entries(indices, entries.position_numbers(), entries.size)
    return repack(selected, shape, [pattern], whole or keeps_pattern(pattern.format))


def _nothing(ndim: int) -> Entries:
    return Entries((np.zeros(0, np.int64),) * ndim, None, 0)


def _section(pattern: Pattern, selectors: Sequence[range | Array]) -> ValuePermutation | None:
    """A range of the first level, if that is dense and all that is cut. Its values are a view of the old ones."""
    format = pattern.format
    if not (isinstance(format, Format) and is_plain(format) and format.levels[0] == Dense()):
        return None
    major = format.coordinates[0].base.dimension
    span, shape = selectors[major], tuple(map(len, selectors))
    if not (isinstance(span, range) and span.step == 1):
        return None
    if any(selector != range(pattern.shape[axis]) for axis, selector in enumerate(selectors) if axis != major):
        return None
    levels = [LevelArrays(len(span))]
    for coordinate, level, arrays in list(zip(format.coordinates, format.levels, pattern.parts[0].levels))[1:]:
        if (cut := level.section(arrays, span, coordinate.extent(shape))) is None:
            return None
        levels.append(cut[0])
        span = cut[1]
    return ValuePermutation(Pattern(format, shape, (frozen_part(levels),)), slice(span.start, span.stop))


def _candidates(pattern: Pattern, selectors: Sequence[range | Array]) -> Entries:
    """At least the entries that are selected. Where the first level can be searched, the rest are never listed."""
    format, part = pattern.format, pattern.parts[0]
    if not (isinstance(format, Format) and format.levels and format.coordinates[0].is_plain):
        return pattern.entries()
    selector, stored = selectors[format.coordinates[0].base.dimension], part.levels[0].coordinates
    if (len(selector) if isinstance(selector, range) else selector.size) >= part.levels[0].size:
        return pattern.entries()
    roots = (
        np.sort(selector.start + selector.step * np.arange(len(selector)))
        if isinstance(selector, range)
        else np.unique(selector)
    )
    if stored is not None:
        if not isinstance(format.levels[0], Compressed):
            return pattern.entries()
        roots = roots.astype(stored.dtype)  # else NumPy would cast all the stored coordinates
        starts = np.searchsorted(stored, roots)
        roots = ranges(starts, np.searchsorted(stored, roots, "right") - starts)
    return unpack(format, pattern.shape, part.levels, part.orders, roots)


def _groups(selectors: Sequence[range | Array]) -> list[tuple[set[int], list[int]]]:
    """The dimensions indexed by arrays, grouped by the broadcast axes along which they vary.

    Groups are matched one after another, so `A[rows[:, None], columns]` never lists all the pairs.
    """
    groups: list[tuple[set[int], list[int]]] = []
    for dimension, selector in enumerate(selectors):
        if not isinstance(selector, range):
            axes, members = {axis for axis, size in enumerate(selector.shape) if size != 1}, [dimension]
            for group in [group for group in groups if group[0] & axes]:
                groups.remove(group)
                axes, members = axes | group[0], members + group[1]
            groups.append((axes, members))
    return sorted(groups, key=lambda group: len(group[0]))  # those that only filter come first


def _matches(stored: list[Array], wanted: list[Array], extents: list[int]) -> tuple[Array, Array]:
    """Every pair of an entry and a wanted place that have the same indices: their numbers, in two arrays."""
    count = len(wanted[0])
    if len(stored) == 1:
        (stored_keys,), (wanted_keys,), extent = stored, wanted, extents[0]
    elif (extent := math.prod(extents)) < 2**62:
        stored_keys, wanted_keys = (np.ravel_multi_index(tuple(keys), extents) for keys in (stored, wanted))
    else:  # number the distinct tuples instead
        keys = [np.concatenate(pair) for pair in zip(wanted, stored)]
        extent, order = len(keys[0]), sorting_order(keys, extents)
        order = np.arange(extent) if order is None else order
        numbers = np.empty(extent, np.int64)
        numbers[order] = np.cumsum(run_starts([key[order] for key in keys], extent)[-1]) - 1
        wanted_keys, stored_keys = numbers[:count], numbers[count:]
    order = sorting_order([wanted_keys], [extent])
    order = np.arange(count) if order is None else order
    in_order = wanted_keys[order]
    starts = np.searchsorted(in_order, stored_keys)
    counts = np.searchsorted(in_order, stored_keys, "right") - starts
    total = int(counts.sum())
    require_memory(f"selecting {total} entries", 32 * total)
    return np.repeat(np.arange(len(counts)), counts), order[ranges(starts, counts)]
