"""Checks on shapes and index arrays that come from outside."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa.compiler.formats.format import Format, is_carried, stores_only_entries
from sparsa.compiler.formats.levels import Array, LevelArrays
from sparsa.errors import CoordinateError, SparsaTypeError, SparsaValueError
from sparsa.storage.entries import unpack
from sparsa.storage.handle import Orders

LARGEST_SIZE = 2**63 - 1
MOST_DIMENSIONS = 64  # as in NumPy


def checked_integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise SparsaTypeError(f"{name} must be an integer, not {value!r}") from None


def checked_shape(shape: Any) -> tuple[int, ...]:
    """A tuple of Python integers, from a sequence of sizes or from one size."""
    try:
        sizes = tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)
    except TypeError:
        raise SparsaTypeError(f"shape must be a tuple of integers, not {shape!r}") from None
    if len(sizes) > MOST_DIMENSIONS:
        raise SparsaValueError(f"a tensor has at most {MOST_DIMENSIONS} dimensions, not {len(sizes)}")
    for size in sizes:
        if not 0 <= size <= LARGEST_SIZE:
            cause = "is negative" if size < 0 else "does not fit in 64 bits"
            raise SparsaValueError(f"shape[{sizes.index(size)}] = {size} {cause}")
    return sizes


def integer_array(source: Any, name: str, ndim: int) -> Array:
    """A plain, aligned, contiguous array of native integers, which may be the caller's own."""
    try:
        array = np.asarray(source)
    except ValueError:
        raise SparsaValueError(f"{name} has rows of different lengths") from None
    if array.dtype.kind not in "iu":
        if array.size:
            cause = "integers that fit in 64 bits" if array.dtype == object else f"integers, not {array.dtype}"
            raise SparsaTypeError(f"{name} must hold {cause}")
        array = array.astype(np.int64)  # an empty list has no type of its own
    if array.ndim != ndim:
        raise SparsaValueError(f"{name} must be {ndim}-dimensional, but has shape {array.shape}")
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def checked_indices(array: Array, name: str, size: int, axis: int, least: int = 0) -> Array:
    """Indices along one axis as int64, once they are known to lie in range."""
    if array.size and (int(array.min()) < least or int(array.max()) >= size):
        place = np.unravel_index(np.argmax((array < least) | (array >= size)), array.shape)
        raise CoordinateError(
            f"{name}[{', '.join(map(str, place))}] = {array[place]} is out of range for axis {axis} of size {size}"
        )
    return array.astype(np.int64, copy=False)


def check_offsets(offsets: Array, name: str, rows: int, count: int) -> None:
    """Offsets that cut `count` indices into `rows` runs."""
    if len(offsets) != rows + 1:
        raise SparsaValueError(f"{name} has {len(offsets)} entries, and the shape needs {rows + 1}")
    if offsets[0] != 0:
        raise SparsaValueError(f"{name}[0] = {offsets[0]}, and must be 0")
    if (falls := offsets[1:] < offsets[:-1]).any():
        place = int(falls.argmax())
        raise SparsaValueError(
            f"{name} decreases: {name}[{place}] = {offsets[place]} and {name}[{place + 1}] = {offsets[place + 1]}"
        )
    if int(offsets[-1]) != count:
        raise SparsaValueError(f"{name}[{rows}] = {offsets[-1]}, but there are {count} indices")


def _groups_agree(grouped: LevelArrays, members: LevelArrays, extent: int) -> bool:
    assert grouped.offsets is not None and members.offsets is not None and members.coordinates is not None
    counts = np.diff(members.offsets)
    found = np.bincount(np.repeat(np.arange(grouped.size), counts), 2.0**members.coordinates, grouped.size)
    promised = np.repeat(np.arange(len(grouped.offsets) - 1) % grouped.width + 1, np.diff(grouped.offsets))
    return grouped.width == 2**extent - 1 and np.array_equal(found, promised)


def check_part(format: Format, shape: Sequence[int], levels: Sequence[LevelArrays], orders: Orders) -> None:
    """Everything that kernels assume of unpickled arrays. The format's index widths are decided."""

    def require(holds: object, cause: str) -> None:
        if not holds:
            raise SparsaValueError(f"the pickled tensor is damaged: {cause}")

    require(len(levels) == len(format.levels), "it has the wrong number of levels")
    require(set(orders) == {c.base.dimension for c in format.coordinates if c.base.permuted}, "an order is missing")
    for dimension, (order, places) in orders.items():
        require(all(a.shape == (shape[dimension],) and a.dtype == np.int64 for a in (order, places)), "a bad order")
        require(((order >= 0) & (order < len(order))).all(), "an order is out of range")
        require((places[order] == np.arange(len(order))).all(), "an order is not a permutation")
    if is_carried(format) and shape[0] == shape[1]:
        require(np.array_equal(orders[0][0], orders[1][0]), "its rows and columns are clustered differently")
    size, positions = 1, None
    tied = np.zeros(0, bool)  # whether a position and the next have the same parent and coordinate
    for depth, (coordinate, level, arrays) in enumerate(zip(format.coordinates, format.levels, levels)):
        extent = coordinate.extent(shape)
        require(level.is_sound(arrays, size, extent), f"the arrays of level {depth} do not fit together")
        size = arrays.size
        if not level.stores_coordinates and positions is None:
            continue
        counts, positions, digits = level.unpack(arrays, positions, extent)
        if level.stores_coordinates:
            require(((digits >= 0) & (digits < extent)).all(), f"a coordinate of level {depth} is out of range")
            if not level.is_single:
                owners = np.repeat(np.arange(np.size(counts)), counts)
                tied = owners[:-1] == owners[1:]
                require(level.has_padding or len(digits) == size, f"level {depth} has entries under padding")
            is_sorted = not (tied & (digits[:-1] > digits[1:])).any()
            require(is_sorted or not level.is_sorted, f"level {depth} is not sorted")
            tied = tied & (digits[:-1] == digits[1:])
            require(level.is_single or not (level.is_unique and tied.any()), f"level {depth} has repeats")
    if len(levels) > 1 and not format.levels[-2].is_sorted:
        require(
            _groups_agree(levels[-2], levels[-1], format.coordinates[-1].extent(shape)), "a group has other members"
        )
    if stores_only_entries(format):
        used = size if positions is None else len(positions)
        require(unpack(format, shape, levels, orders).size == used, "an entry lies outside the shape")
