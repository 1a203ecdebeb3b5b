"""The level kinds. Each says where its entries are, as Loop code, and packs and unpacks them with NumPy.

A level maps each position of its parent to a run of *positions*, mostly sorted by coordinate. A position indexes the
level's coordinates, and is a parent of the next level.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sparsa.compiler.loop.digits import divide_index
from sparsa.compiler.loop.loop_expressions import Expression, Load, as_index
from sparsa.compiler.loop.types import UINT8

Array = np.ndarray[Any, Any]

INDEX_DTYPES: dict[int, np.dtype[Any]] = {
    8: np.dtype(np.uint8),
    16: np.dtype(np.uint16),
    32: np.dtype(np.int32),
    64: np.dtype(np.int64),
}


class LevelArrays(NamedTuple):
    """One level of one tensor. Offsets and lengths are int64."""

    size: int  # how many positions it has
    width: int = 0
    offsets: np.ndarray[Any, Any] | None = None
    lengths: np.ndarray[Any, Any] | None = None
    coordinates: np.ndarray[Any, Any] | None = None


class LevelView(NamedTuple):
    """`LevelArrays` as generated code sees them, and the number of possible coordinates."""

    size: Expression
    width: Expression
    offsets: Expression
    lengths: Expression
    coordinates: Expression
    extent: Expression


class Packing(NamedTuple):
    """Sorted entries on their way down the levels."""

    parents: Array  # each entry's position in the level above
    parent_size: int
    digits: Array  # each entry's coordinate in this level
    opens: Array | None  # whether an entry opens a new position here; None if each does
    extent: int
    reserve: Callable[[int, int], None]  # (bytes of index arrays, positions); raises if they cannot fit
    groups: tuple[Array, int] | None = None  # for a level that is not sorted: each entry's group, and their number

    def openers(self) -> tuple[Array, Array]:
        """The parent and the coordinate of each position."""
        if self.opens is None:
            return self.parents, self.digits
        return self.parents[self.opens], self.digits[self.opens]

    def spread(self, positions: Array) -> Array:
        """Each entry's position, from those of the openers."""
        return positions if self.opens is None else positions[np.cumsum(self.opens) - 1]


class Children(NamedTuple):
    """The used positions under some parents, parent after parent."""

    counts: Array | int  # for each parent
    positions: Array | None  # None for all of the level's, in order
    digits: Array


class Group(NamedTuple):
    members: tuple[int, ...]
    start: Expression
    stop: Expression


def running_total(counts: Array) -> Array:
    """Offsets from counts: zero, and then each partial sum."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def ranges(starts: Array, counts: Array) -> Array:
    """`arange(start, start + count)` for each pair, end to end."""
    offsets = running_total(counts)
    result: Array = np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])
    return result


def _fits(array: Array | None, length: int, dtype: Any = np.int64) -> bool:
    return isinstance(array, np.ndarray) and array.shape == (length,) and array.dtype == dtype


def _are_offsets(array: Array | None, runs: int) -> bool:
    return array is not None and _fits(array, runs + 1) and array[0] == 0 and bool((array[:-1] <= array[1:]).all())


LEVEL_KINDS: dict[str, type[Level]] = {}


@dataclass(frozen=True)
class Level:
    """A kind of level, with its options. The methods on arrays expect the index width to be decided.

    A subclass becomes part of the format language under its `keyword`, with its fields as options.
    """

    keyword: ClassVar[str]
    stores_coordinates: ClassVar[bool] = True
    has_padding: ClassVar[bool] = False
    is_sorted: ClassVar[bool] = True
    is_single: ClassVar[bool] = False  # whether each parent has exactly one position
    is_appendable: ClassVar[bool] = False  # whether a kernel can build it, entry by entry in order

    index: int | None = None  # the bits of a coordinate; by default 32, or 64 if the extent needs them

    def __init_subclass__(cls) -> None:
        if "keyword" in vars(cls):
            LEVEL_KINDS[cls.keyword] = cls

    @property
    def is_unique(self) -> bool:
        """Whether a coordinate appears at most once under a parent."""
        return True

    @property
    def is_contiguous(self) -> bool:
        """Whether every position holds an entry, and those of consecutive parents follow each other."""
        return True

    @property
    def index_dtype(self) -> np.dtype[Any]:
        return INDEX_DTYPES[self.index or 32]

    def sized_for(self, extent: int) -> Level:
        """This level with its index width decided."""
        if self.index or not self.stores_coordinates:
            return self
        return replace(self, index=32 if extent < 2**31 else 64)

    def options(self) -> list[str]:
        return [f"index={self.index}"] if self.index else []

    def __str__(self) -> str:
        options = self.options()
        return f"{self.keyword}({', '.join(options)})" if options else self.keyword

    def first_position(self, view: LevelView, parent: Expression) -> Expression:
        """Where a parent's positions start. A contiguous level also answers for the parent after the last."""
        raise NotImplementedError

    def end_position(self, view: LevelView, parent: Expression) -> Expression:
        return self.first_position(view, parent + 1)

    def position(self, parent: Expression, position: Expression) -> Expression:
        return position

    def positions_before(self, view: LevelView, parent: Expression) -> Expression:
        """About how many positions the earlier parents have, for sharing out work."""
        return self.first_position(view, parent)

    def coordinate(self, view: LevelView, parent: Expression, position: Expression) -> Expression:
        return as_index(view.coordinates[self.position(parent, position)])

    def holds_entry(self, view: LevelView, position: Expression, reached: Expression) -> Expression:
        """Whether a position in its parent's range holds an entry. It may be read only where it is `reached`."""
        return reached

    def groups(self, view: LevelView, parent: Expression, extent: int) -> list[Group]:
        """Runs of positions under which the next level, of this extent, is known to hold the same coordinates."""
        return []

    def pack(self, entries: Packing) -> tuple[LevelArrays, Array]:
        """The level's arrays, and each entry's position in it."""
        raise NotImplementedError

    def unpack(self, arrays: LevelArrays, parents: Array | None, extent: int) -> Children:
        """What is stored under some parents, or under all of them."""
        raise NotImplementedError

    def is_sound(self, arrays: LevelArrays, parent_size: int, extent: int) -> bool:
        """Whether arrays from outside have the types, lengths and offsets that `unpack` and kernels rely on."""
        raise NotImplementedError

    def section(self, arrays: LevelArrays, span: range, extent: int) -> tuple[LevelArrays, range] | None:
        """The level under a range of parents, and which positions that is. None if it cannot be cut out."""
        return None


@dataclass(frozen=True)
class Dense(Level):
    """Every coordinate, and no arrays."""

    keyword = "dense"
    stores_coordinates = False
    is_appendable = True

    def first_position(self, view: LevelView, parent: Expression) -> Expression:
        return parent * view.extent

    def end_position(self, view: LevelView, parent: Expression) -> Expression:
        return self.first_position(view, parent) + view.extent

    def coordinate(self, view: LevelView, parent: Expression, position: Expression) -> Expression:
        return position - self.first_position(view, parent)

    def pack(self, entries: Packing) -> tuple[LevelArrays, Array]:
        size = entries.parent_size * entries.extent
        entries.reserve(0, size)
        return LevelArrays(size), entries.parents * entries.extent + entries.digits

    def unpack(self, arrays: LevelArrays, parents: Array | None, extent: int) -> Children:
        count = arrays.size // max(extent, 1) if parents is None else len(parents)
        digits = np.arange(extent if count else 0)
        positions = None if parents is None else (parents[:, None] * extent + digits).ravel()
        return Children(extent, positions, np.tile(digits, count))

    def is_sound(self, arrays: LevelArrays, parent_size: int, extent: int) -> bool:
        return arrays.size == parent_size * extent

    def section(self, arrays: LevelArrays, span: range, extent: int) -> tuple[LevelArrays, range]:
        return LevelArrays(len(span) * extent), range(span.start * extent, span.stop * extent)


@dataclass(frozen=True)
class Masked(Dense):
    """As `dense`, but only the positions whose byte in `coordinates` is set hold entries: a block with holes."""

    keyword = "masked"
    has_padding = True
    is_appendable = False

    @property
    def index_dtype(self) -> np.dtype[Any]:
        return INDEX_DTYPES[8]

    def holds_entry(self, view: LevelView, position: Expression, reached: Expression) -> Expression:
        return Load(UINT8.vector(reached.type.lanes), view.coordinates, position, reached) > 0

    def pack(self, entries: Packing) -> tuple[LevelArrays, Array]:
        entries.reserve(size := entries.parent_size * entries.extent, size)
        mask, positions = np.zeros(size, np.uint8), entries.parents * entries.extent + entries.digits
        mask[positions] = 1
        return LevelArrays(size, coordinates=mask), positions

    def unpack(self, arrays: LevelArrays, parents: Array | None, extent: int) -> Children:
        assert arrays.coordinates is not None
        rows = arrays.coordinates.reshape(arrays.size // max(extent, 1), extent)
        owners, digits = np.nonzero(rows := rows if parents is None else rows[parents])
        positions = (owners if parents is None else parents[owners]) * extent + digits
        return Children(np.bincount(owners, minlength=len(rows)), positions, digits)

    def is_sound(self, arrays: LevelArrays, parent_size: int, extent: int) -> bool:
        return arrays.size == parent_size * extent and _fits(arrays.coordinates, arrays.size, np.uint8)

    def section(self, arrays: LevelArrays, span: range, extent: int) -> tuple[LevelArrays, range]:
        assert arrays.coordinates is not None
        level, positions = super().section(arrays, span, extent)
        return level._replace(coordinates=arrays.coordinates[positions.start : positions.stop]), positions


@dataclass(frozen=True)
class Compressed(Level):
    """Parent `p` has `coordinates[offsets[p]:offsets[p + 1]]`."""

    keyword = "compressed"
    is_appendable = True
    nonunique: bool = False

    @property
    def is_unique(self) -> bool:
        return not self.nonunique

    def options(self) -> list[str]:
        return ["nonunique"] * self.nonunique + super().options()

    def first_position(self, view: LevelView, parent: Expression) -> Expression:
        return as_index(view.offsets[parent])

    def pack(self, entries: Packing) -> tuple[LevelArrays, Array]:
        parents, digits = entries.openers()
        entries.reserve(8 * (entries.parent_size + 1) + self.index_dtype.itemsize * len(digits), len(digits))
        offsets = np.bincount(parents + 1, minlength=entries.parent_size + 1)
        np.cumsum(offsets, out=offsets)
        arrays = LevelArrays(len(digits), offsets=offsets, coordinates=digits.astype(self.index_dtype))
        return arrays, entries.spread(np.arange(len(digits)))

    def unpack(self, arrays: LevelArrays, parents: Array | None, extent: int) -> Children:
        assert arrays.offsets is not None and arrays.coordinates is not None
        if parents is None:
            return Children(np.diff(arrays.offsets), None, arrays.coordinates[: arrays.size])
        starts = arrays.offsets[parents]
        counts = arrays.offsets[parents + 1] - starts
        positions = ranges(starts, counts)
        return Children(counts, positions, arrays.coordinates[positions])

    def is_sound(self, arrays: LevelArrays, parent_size: int, extent: int) -> bool:
        if arrays.offsets is None or not _are_offsets(arrays.offsets, parent_size):
            return False
        return arrays.offsets[-1] == arrays.size and _fits(arrays.coordinates, arrays.size, self.index_dtype)

    def section(self, arrays: LevelArrays, span: range, extent: int) -> tuple[LevelArrays, range]:
        assert arrays.offsets is not None and arrays.coordinates is not None
        offsets = arrays.offsets[span.start : span.stop + 1]
        start, stop = int(offsets[0]), int(offsets[-1])
        return LevelArrays(stop - start, 0, offsets - start, None, arrays.coordinates[start:stop]), range(start, stop)


@dataclass(frozen=True)
class Singleton(Level):
    """Parent `p` has exactly `coordinates[p]`."""

    keyword = "singleton"
    is_single = True

    def first_position(self, view: LevelView, parent: Expression) -> Expression:
        return parent

    def pack(self, entries: Packing) -> tuple[LevelArrays, Array]:
        entries.reserve(self.index_dtype.itemsize * entries.parent_size, entries.parent_size)
        coordinates = np.zeros(entries.parent_size, self.index_dtype)
        coordinates[entries.parents] = entries.digits
        return LevelArrays(entries.parent_size, coordinates=coordinates), entries.parents

    def unpack(self, arrays: LevelArrays, parents: Array | None, extent: int) -> Children:
        assert arrays.coordinates is not None
        return Children(1, parents, arrays.coordinates[slice(arrays.size) if parents is None else parents])

    def is_sound(self, arrays: LevelArrays, parent_size: int, extent: int) -> bool:
        return arrays.size == parent_size and _fits(arrays.coordinates, parent_size, self.index_dtype)

    def section(self, arrays: LevelArrays, span: range, extent: int) -> tuple[LevelArrays, range]:
        assert arrays.coordinates is not None
        return LevelArrays(len(span), coordinates=arrays.coordinates[span.start : span.stop]), span


@dataclass(frozen=True)
class Fixed(Level):
    """Every parent has `width` positions. The first `lengths[p]` are used, and the rest hold -1.

    With a `slice`, each so many parents share a width and interleave: slice `s` has the columns from
    `offsets[s]` to `offsets[s + 1]`, and a column has one position for each of its parents.
    Coordinates may repeat, as they do in a padded batch of ids.
    """

    keyword = "fixed"
    has_padding = True
    slice: int | None = None

    @property
    def is_unique(self) -> bool:
        return False

    @property
    def is_contiguous(self) -> bool:
        return self.slice is None

    def options(self) -> list[str]:
        return ([f"slice={self.slice}"] if self.slice else []) + super().options()

    def first_position(self, view: LevelView, parent: Expression) -> Expression:
        return (
            parent * view.width if self.slice is None else as_index(view.offsets[divide_index(parent, self.slice)[0]])
        )

    def end_position(self, view: LevelView, parent: Expression) -> Expression:
        return self.first_position(view, parent) + as_index(view.lengths[parent])

    def position(self, parent: Expression, position: Expression) -> Expression:
        return position if self.slice is None else position * self.slice + divide_index(parent, self.slice)[1]

    def positions_before(self, view: LevelView, parent: Expression) -> Expression:
        return self.first_position(view, parent) * (self.slice or 1)

    def _positions(self, arrays: LevelArrays, parents: Array, counts: Array) -> Array:
        if self.slice is None:
            return ranges(parents * arrays.width, counts)
        assert arrays.offsets is not None
        places = ranges(arrays.offsets[parents // self.slice], counts)
        positions: Array = places * self.slice + np.repeat(parents % self.slice, counts)
        return positions

    def _widths(self, lengths: Array) -> Array:
        return np.maximum.reduceat(lengths, np.arange(0, len(lengths), self.slice or 1))

    def pack(self, entries: Packing) -> tuple[LevelArrays, Array]:
        parents, digits = entries.openers()
        entries.reserve(8 * entries.parent_size, 0)
        lengths = np.bincount(parents, minlength=entries.parent_size)
        width = int(lengths.max(initial=0))
        offsets = None if self.slice is None else running_total(self._widths(lengths))
        size = entries.parent_size * width if offsets is None else int(offsets[-1]) * (self.slice or 1)
        entries.reserve(self.index_dtype.itemsize * size, size)
        coordinates = np.full(size, np.int64(-1).astype(self.index_dtype))
        arrays = LevelArrays(size, width, offsets, lengths, coordinates)
        positions = self._positions(arrays, np.arange(entries.parent_size), lengths)
        coordinates[positions] = digits
        return arrays, entries.spread(positions)

    def unpack(self, arrays: LevelArrays, parents: Array | None, extent: int) -> Children:
        assert arrays.lengths is not None and arrays.coordinates is not None
        parents = np.arange(len(arrays.lengths)) if parents is None else parents
        counts = arrays.lengths[parents]
        positions = self._positions(arrays, parents, counts)
        return Children(counts, positions, arrays.coordinates[positions])

    def is_sound(self, arrays: LevelArrays, parent_size: int, extent: int) -> bool:
        lengths, offsets = arrays.lengths, arrays.offsets
        if lengths is None or not _fits(lengths, parent_size) or lengths.min(initial=0) < 0:
            return False
        if lengths.max(initial=0) > arrays.width or not _fits(arrays.coordinates, arrays.size, self.index_dtype):
            return False
        if self.slice is None:
            return arrays.size == parent_size * arrays.width
        if offsets is None or not _are_offsets(offsets, -(-parent_size // self.slice)):
            return False
        return arrays.size == int(offsets[-1]) * self.slice and bool((self._widths(lengths) <= np.diff(offsets)).all())


@dataclass(frozen=True)
class Grouped(Level):
    """As `compressed`, but a parent's positions are grouped by which coordinates the next level holds under them.

    That set, as a bit mask, is `g + 1` for the positions from `offsets[p * width + g]` on. A kernel can then have a
    loop for each set, with no test inside it: the register tiling of Wilkinson, Cheshmi and Dehnavi (PLDI 2023).
    """

    keyword = "grouped"
    is_sorted = False
    MOST_MEMBERS: ClassVar[int] = 6

    @property
    def is_unique(self) -> bool:
        return False  # nothing repeats, but as with repeats it cannot be merged or searched

    def first_position(self, view: LevelView, parent: Expression) -> Expression:
        return as_index(view.offsets[parent * view.width])

    def groups(self, view: LevelView, parent: Expression, extent: int) -> list[Group]:
        bounds = [as_index(view.offsets[parent * (2**extent - 1) + group]) for group in range(2**extent)]
        members = (tuple(bit for bit in range(extent) if mask >> bit & 1) for mask in range(1, 2**extent))
        return [*map(Group, members, bounds, bounds[1:])]

    def pack(self, entries: Packing) -> tuple[LevelArrays, Array]:
        assert entries.groups is not None
        groups, width = entries.groups
        cells = entries._replace(parents=entries.parents * width + groups, parent_size=entries.parent_size * width)
        arrays, positions = Compressed(self.index).pack(cells)
        return arrays._replace(width=width), positions

    def unpack(self, arrays: LevelArrays, parents: Array | None, extent: int) -> Children:
        assert arrays.offsets is not None
        return Compressed().unpack(arrays._replace(offsets=arrays.offsets[:: arrays.width]), parents, extent)

    def is_sound(self, arrays: LevelArrays, parent_size: int, extent: int) -> bool:
        return arrays.width > 0 and Compressed(self.index).is_sound(arrays, parent_size * arrays.width, extent)
