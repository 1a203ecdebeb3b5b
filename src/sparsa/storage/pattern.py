"""Patterns: which entries a tensor stores, and where."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sparsa.compiler.formats.format import (
    AnyFormat,
    as_format,
    extended,
    is_dense,
    is_masked,
    is_plain,
    parts_of,
    sized_for,
    transposed,
    with_fill,
)
from sparsa.compiler.formats.levels import Array, LevelArrays
from sparsa.errors import SparsaValueError
from sparsa.storage.checks import check_part, checked_shape
from sparsa.storage.entries import Entries, is_unpadded, unpack
from sparsa.storage.handle import write_handle
from sparsa.storage.memo import Memo

_IDENTITIES = itertools.count()


@dataclass(frozen=True, eq=False)
class Part:
    """The index arrays of one format. `orders[d]` holds, for `permuted` dimension `d`, the index at each
    place and the place of each index, both int64."""

    levels: tuple[LevelArrays, ...]
    orders: Mapping[int, tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]] = field(default_factory=dict)

    @property
    def value_count(self) -> int:
        return self.levels[-1].size if self.levels else 1


@dataclass(frozen=True, eq=False)
class Pattern:
    """Checked, sorted, read-only index arrays, with one `Part` for each part of the format.

    A value array has one position for each position of the last level, part after part. Positions that are
    padding or outside the shape hold no entry, and kernels never read them.

    Patterns with the same `identity` share their index arrays, so a kernel iterates them once for all.
    """

    format: AnyFormat
    shape: tuple[int, ...]
    parts: tuple[Part, ...]
    identity: int = field(default_factory=lambda: next(_IDENTITIES))

    @Memo
    def value_count(self) -> int:
        return sum(part.value_count for part in self.parts)

    @Memo
    def sized_format(self) -> AnyFormat:
        return sized_for(self.format, self.shape)

    @Memo
    def is_array(self) -> bool:
        """Whether the values are just a NumPy array's."""
        return is_dense(self.format) and is_plain(self.format)

    @Memo
    def handle(self) -> np.ndarray[Any, Any]:
        """What generated code reads. It holds addresses, so it is valid only while this pattern lives."""
        parts = [(part.levels, part.orders) for part in self.parts]
        return write_handle(self.sized_format, self.identity, self.shape, parts)

    @Memo
    def derived(self) -> dict[Any, Any]:
        """Transposes and conversions of this pattern, which live as long as it does."""
        return {}

    @Memo
    def entry_positions(self) -> Array | None:
        """The position of each entry, in storage order. None if the positions are just the entries."""
        if all(is_unpadded(format, self.shape) for format in parts_of(self.format)):
            return None
        return self.entries().positions

    @property
    def nnz(self) -> int:
        return self.value_count if self.entry_positions is None else len(self.entry_positions)

    def entries(self) -> Entries:
        """Every stored entry, in storage order: part after part, each sorted by its levels' coordinates."""
        formats = parts_of(self.format)
        found = [unpack(format, self.shape, part.levels, part.orders) for format, part in zip(formats, self.parts)]
        if len(found) == 1:
            indices, stored, count = found[0]
        else:
            bases = itertools.accumulate((part.value_count for part in self.parts), initial=0)
            indices = tuple(np.concatenate(pieces) for pieces in zip(*(entries.indices for entries in found)))
            stored = np.concatenate([entries.position_numbers() + base for entries, base in zip(found, bases)])
            count = len(stored)
        if stored is not None and count == self.value_count and (stored[:-1] < stored[1:]).all():
            stored = None
        return Entries(indices, stored, count)

    def transposed(self, axes: Sequence[int]) -> Pattern:
        """The same arrays with the dimensions in another order. Asking again gives the same object."""
        axes = tuple(axes)
        if axes == tuple(range(len(axes))):
            return self
        known = self.derived.get(axes)
        result: Pattern | None = known() if isinstance(known, weakref.ref) else known
        if result is None:
            numbers = {old: new for new, old in enumerate(axes)}
            parts = tuple(Part(p.levels, {numbers[d]: order for d, order in p.orders.items()}) for p in self.parts)
            shape = tuple(self.shape[axis] for axis in axes)
            result = self.derived[axes] = Pattern(transposed(self.format, axes), shape, parts, self.identity)
            # The way back is weak, since a cycle would keep large arrays until the next collection.
            result.derived[tuple(numbers[axis] for axis in range(len(axes)))] = weakref.ref(self)
        return result

    def without_idle_mask(self) -> Pattern:
        """The pattern with no mask if its blocks have no holes, so that kernels have nothing to test."""
        if not is_masked(self.format):
            return self
        *upper, last = (part := self.parts[0]).levels
        parts = Part((*upper, LevelArrays(last.size)), part.orders), *self.parts[1:]
        filled = Pattern(with_fill(self.format), self.shape, parts)
        entries = self.nnz if self.parts[1:] or last.coordinates is None else np.count_nonzero(last.coordinates)
        return filled if entries == filled.nnz else self

    def as_data(self) -> tuple[Any, ...]:
        """What `restored` takes."""
        parts = [([tuple(level) for level in part.levels], dict(part.orders)) for part in self.parts]
        return self.format, self.shape, parts

    def extended(self, sizes: Sequence[int]) -> Pattern:
        """This pattern with more dimensions, each entry becoming a dense block."""
        (format,), (part,) = parts_of(self.format), self.parts
        counts = itertools.accumulate(sizes, lambda count, size: count * size, initial=part.value_count)
        levels = (*part.levels, *(LevelArrays(count) for count in list(counts)[1:]))
        return Pattern(extended(format, len(sizes)), (*self.shape, *sizes), (Part(levels, part.orders),), self.identity)


def frozen_part(levels: Sequence[LevelArrays], orders: Mapping[int, tuple[Array, Array]] | None = None) -> Part:
    """A part of arrays that nobody else holds, which become read-only."""
    for level in levels:
        for array in level[2:]:
            if array is not None:
                array.setflags(write=False)
    for array in itertools.chain(*orders.values()) if orders else ():
        array.setflags(write=False)
    return Part(tuple(levels), orders or {})


def restored(format: AnyFormat, shape: tuple[int, ...], saved: list[tuple[Any, Any]]) -> Pattern:
    """Unpickles. The arrays are copied, since a pickle's buffers may belong to the caller, and checked."""

    def owned(array: Array | None) -> Any:
        return None if array is None else np.array(array, array.dtype.newbyteorder("="), order="C")

    shape = checked_shape(shape)
    formats = parts_of(sized_for(as_format(format, len(shape)), shape))
    if len(saved) != len(formats):
        raise SparsaValueError(f"the pickled tensor is damaged: it has {len(saved)} parts, not {len(formats)}")
    parts = []
    for part_format, (levels, orders) in zip(formats, saved):
        arrays = [LevelArrays(size, width, *map(owned, rest)) for size, width, *rest in levels]
        parts.append(frozen_part(arrays, {d: (owned(order), owned(places)) for d, (order, places) in orders.items()}))
        check_part(part_format, shape, parts[-1].levels, parts[-1].orders)
    return Pattern(format, shape, tuple(parts))


class Stored(NamedTuple):
    """A pattern, and one value for each of its positions or None for all ones."""

    pattern: Pattern
    values: Array | None
