"""Packing: from a list of entries, in any order, to a pattern in any format."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.compiler.formats.coordinates import Clustered
from sparsa.compiler.formats.format import (
    AnyFormat,
    Composite,
    Format,
    is_dense,
    keeps_repeats,
    parts_of,
    require_shape,
    sized_for,
)
from sparsa.compiler.formats.levels import Array, Packing
from sparsa.storage.clustering import Order, clustered_order, with_places
from sparsa.storage.entries import Entries
from sparsa.storage.pattern import Part, Pattern, frozen_part
from sparsa.storage.permutation import ValuePermutation
from sparsa.storage.sorting import run_starts, sorting_order


def pack(
    entries: Entries,
    shape: tuple[int, ...],
    format: AnyFormat,
    *,
    sum_repeats: bool = False,
    distinct: bool = False,
    value_bytes: int = 1,
    known: dict[Any, Any] | None = None,
) -> ValuePermutation:
    """Stores entries whose indices are in range. Repeats are kept if the format can and `sum_repeats` is off.

    `distinct` promises that there are none. `value_bytes`, the size of a value, counts toward the memory needed.
    `known` keeps the clustering of these entries, for any other format that they are packed in.
    """
    require_shape(format, shape)
    budget = _Budget(format, shape, value_bytes)
    merge = not distinct and (sum_repeats or not keeps_repeats(format))
    sized = sized_for(format, shape)
    if isinstance(sized, Composite):
        return _pack_composite(entries, shape, format, sized, merge, budget)
    part, order, runs, targets = _pack_part(entries.indices, entries.size, shape, sized, merge, budget, known)
    return ValuePermutation(
        Pattern(format, shape, (part,)), _then(entries.positions, order), runs, entries.size, targets
    )


class _Budget:
    """Adds up a pattern's arrays, and refuses the first that would not fit."""

    def __init__(self, format: AnyFormat, shape: tuple[int, ...], value_bytes: int) -> None:
        self.format, self.shape, self.value_bytes = format, shape, value_bytes
        self.index_bytes = 0

    def reserve(self, index_bytes: int, positions: int) -> None:
        self.index_bytes += index_bytes
        # Each position leads to at least a value or an offset, so this also keeps positions within 64 bits.
        total = self.index_bytes + (positions * self.value_bytes if all(self.shape) else 0)
        if total > 1 << 20:
            what = f"a tensor of shape {self.shape} in the format {self.format.name or self.format}"
            require_memory(what, total, "coo and csf take memory only for their entries")


def _then(first: Array | None, second: Array | None) -> Array | None:
    """One gather that does the work of two."""
    return second if first is None else first if second is None else first[second]


def _sort(
    keys: list[Array], extents: Sequence[int], count: int, merge: bool
) -> tuple[list[Array], Array | None, Array | None]:
    """The keys sorted, and merged if asked; the order that sorts them; and where each merged run started."""
    order = sorting_order(keys, extents)
    if order is not None:
        keys = [key[order] for key in keys]
    if not merge or (starts := run_starts(keys, count)[-1]).all():
        return keys, order, None
    runs = np.flatnonzero(starts)
    return [key[runs] for key in keys], order, runs


def _orders(
    indices: Sequence[Array],
    shape: tuple[int, ...],
    format: Format,
    merge: bool,
    budget: _Budget,
    known: dict[Any, Any],
) -> dict[int, Order]:
    """Each permuted dimension's. A clustered one follows its links to the first other dimension that is stored."""
    orders, stored = {}, [dimension for c in format.coordinates for dimension in c.base.dimensions]
    for base in dict.fromkeys(c.base for c in format.coordinates if c.base.permuted):
        dimension = base.dimension
        budget.reserve(16 * shape[dimension], 0)
        if not isinstance(base, Clustered):
            distinct = _sort(list(indices), shape, len(indices[0]), merge)[0] if merge else indices
            orders[dimension] = _by_entry_count(distinct[dimension], shape[dimension], base.window)
        else:
            other = next((own for own in stored if own != dimension), dimension)
            orders[dimension] = clustered_order(indices, shape, dimension, other, known)
    return dict(sorted(orders.items()))


def _by_entry_count(index: Array, size: int, window: int | None) -> Order:
    counts = np.bincount(index, minlength=size)
    most = int(counts.max(initial=0))
    order = sorting_order([np.arange(size) // (window or max(size, 1)), most - counts], [size, most + 1])
    return with_places(np.arange(size) if order is None else order)


def _pack_part(
    indices: Sequence[Array],
    count: int,
    shape: tuple[int, ...],
    format: Format,
    merge: bool,
    budget: _Budget,
    known: dict[Any, Any] | None = None,
) -> tuple[Part, Array | None, Array | None, Array | None]:
    """A part, and the order, runs and targets that take the entries to its positions."""
    orders = _orders(indices, shape, format, merge, budget, {} if known is None else known)
    bases = {c.base: c.base.value(indices, shape, lambda d, index: orders[d][1][index]) for c in format.coordinates}
    digits = [coordinate.digit(bases[coordinate.base]) for coordinate in format.coordinates]
    extents = [coordinate.extent(shape) for coordinate in format.coordinates]
    sorts = merge or not is_dense(format)
    digits, order, runs = _sort(digits, extents, count, merge) if sorts else (digits, None, None)
    count = count if runs is None else len(runs)
    groups, regrouping = None, None
    if len(digits) > 1 and not format.levels[-2].is_sorted:
        digits, groups, regrouping = _group(digits, extents, count)
    # A level opens a position for each distinct prefix up to the last of the singletons after it.
    ends = [depth for depth, level in enumerate(format.levels) if not level.is_single] + [len(digits)]
    starts = run_starts(digits[: ends[-2]], count) if len(ends) > 1 and not is_dense(format) else []
    levels, positions, size = [], np.zeros(count, np.int64), 1
    for depth, level in enumerate(format.levels):
        end = next(end for end in ends if end > depth)
        opens = starts[end] if end < len(starts) else None
        packing = Packing(positions, size, digits[depth], opens, extents[depth], budget.reserve, groups)
        arrays, positions = level.pack(packing)
        levels.append(arrays)
        size = arrays.size
    if regrouping is not None:
        positions[regrouping] = positions.copy()
    in_place = regrouping is None and sorts and size == count and all(level.is_contiguous for level in format.levels)
    return frozen_part(levels, orders), order, runs, None if in_place else positions


def _group(
    digits: list[Array], extents: Sequence[int], count: int
) -> tuple[list[Array], tuple[Array, int], Array | None]:
    """Sorts the last level but one by the set of coordinates under it. Gives the digits, groups and order."""
    opens, width = run_starts(digits[:-1], count)[-1], 2 ** extents[-1] - 1
    masks = np.bitwise_or.reduceat(1 << digits[-1], np.flatnonzero(opens)) if count else digits[-1]
    groups = masks[np.cumsum(opens) - 1] - 1
    order = sorting_order([*digits[:-2], groups], [*extents[:-2], width])
    if order is None:
        return digits, (groups, width), None
    return [digit[order] for digit in digits], (groups[order], width), order


def _pack_composite(
    entries: Entries, shape: tuple[int, ...], format: AnyFormat, sized: Composite, merge: bool, budget: _Budget
) -> ValuePermutation:
    axes = [sized.rule.axis, *(axis for axis in range(len(shape)) if axis != sized.rule.axis)]
    keys, order, runs = _sort([entries.indices[a] for a in axes], [shape[a] for a in axes], entries.size, merge)
    count = len(keys[0])
    owners = np.zeros(0, np.int64)
    if count:
        starts = run_starts(keys, count)
        owners = sized.rule.partition(shape[axes[0]], np.diff(np.flatnonzero(starts[1]), append=count), keys)
        owners = owners[starts[-1]][np.cumsum(starts[-1]) - 1]  # repeats stay together, so the parts are disjoint
    parts, targets, base = [], np.empty(count, np.int64), 0
    for number, part_format in enumerate(parts_of(sized)):
        chosen = np.flatnonzero(owners == number)
        indices = [keys[axes.index(axis)][chosen] for axis in range(len(shape))]
        part, part_order, _, positions = _pack_part(indices, len(chosen), shape, part_format, False, budget)
        targets[_then(chosen, part_order)] = base + (np.arange(len(chosen)) if positions is None else positions)
        parts.append(part)
        base += part.value_count
    return ValuePermutation(
        Pattern(format, shape, tuple(parts)), _then(entries.positions, order), runs, entries.size, targets
    )
