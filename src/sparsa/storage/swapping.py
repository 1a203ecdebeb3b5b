"""The counting transpose: compressed rows as compressed columns, or the reverse."""

import functools

import numpy as np

from sparsa.formats.format import AnyFormat, is_plain, parts_of, sized_for
from sparsa.formats.levels import Array, Compressed, Dense
from sparsa.loop.builder import Builder
from sparsa.loop.expressions import Expression, as_index, cast, minimum, offset
from sparsa.runtime import routine
from sparsa.runtime.routine import Routine
from sparsa.runtime.settings import require_memory
from sparsa.storage.pattern import Pattern
from sparsa.storage.rows import rows_pattern
from sparsa.storage.sorting import counts_to_starts

# Past both of these, the lines that are being filled no longer fit a core's cache.
_ENTRIES_TO_PREFETCH, _ROWS_TO_PREFETCH = 1 << 17, 1 << 12
_ENTRIES_AHEAD = 16


@Routine
def _swap(
    builder: Builder,
    offsets: routine.Array,
    coordinates: routine.Array,
    values: routine.Array | None,
    new_offsets: routine.Array,
    new_coordinates: routine.Array,
    moved: routine.Array | None,
) -> None:
    """A counting transpose. `new_offsets` is zero. `moved` gets the values, or without them the old positions."""
    cursors = offset(new_offsets.data, 1)  # each ends up at the start of the next row, which is its offset
    with builder.loop(0, coordinates.length) as position:
        column = builder.let(as_index(coordinates.data[position]))
        builder.store(cursors, column, cursors[column] + 1)
    counts_to_starts(builder, cursors, new_offsets.length - 1)

    def prefetch(position: Expression) -> None:
        """First an entry's cursor, and later the places that the cursor names."""
        near, far = (minimum(position + steps * _ENTRIES_AHEAD, coordinates.length - 1) for steps in (1, 2))
        builder.prefetch(cursors, as_index(coordinates.data[far]))
        target = builder.let(cursors[as_index(coordinates.data[near])])
        for array in filter(None, (new_coordinates, moved)):
            builder.prefetch(array.data, target)

    def scatter(prefetches: bool = False) -> None:
        with builder.loop(0, offsets.length - 1) as row:
            with builder.loop(offsets.data[row], offsets.data[row + 1]) as position:
                if prefetches:
                    prefetch(position)
                column = builder.let(as_index(coordinates.data[position]))
                target = builder.let(cursors[column])
                builder.store(cursors, column, target + 1)
                builder.store(new_coordinates.data, target, cast(row, new_coordinates.data.type.element))
                if moved is not None:
                    value = cast(position, moved.data.type.element) if values is None else values.data[position]
                    builder.store(moved.data, target, value)

    is_large = (coordinates.length > _ENTRIES_TO_PREFETCH) & (new_offsets.length > _ROWS_TO_PREFETCH)
    builder.branch(is_large, lambda: scatter(prefetches=True), scatter)


@functools.lru_cache(maxsize=256)
def _is_rows(format: AnyFormat) -> bool:
    return is_plain(format) and [type(level) for level in parts_of(format)[0].levels] == [Dense, Compressed]


def can_swap(pattern: Pattern, format: AnyFormat) -> bool:
    """Whether `swap` does this conversion."""
    if not (pattern.slots and _is_rows(pattern.format) and _is_rows(format)):
        return False
    (source,), (target,) = parts_of(pattern.format), parts_of(format)
    return source.coordinates != target.coordinates and source.levels[1].is_unique >= target.levels[1].is_unique


def swap(pattern: Pattern, format: AnyFormat, values: Array | None, moved: Array | None) -> Pattern:
    """Compressed rows as compressed columns, or the reverse. Fills `moved` as `_swap` does."""
    (target,), arrays = parts_of(sized_for(format, pattern.shape)), pattern.parts[0].levels[1]
    assert arrays.coordinates is not None
    rows = pattern.shape[target.coordinates[0].base.dimension]
    require_memory(f"the offsets of {rows} rows or columns", 8 * rows, "coo and csf take memory only for their entries")
    offsets, coordinates = np.zeros(rows + 1, np.int64), np.empty(arrays.size, target.levels[1].index_dtype)
    _swap(arrays.offsets, arrays.coordinates[: arrays.size], values, offsets, coordinates, moved)
    return rows_pattern(format, pattern.shape, offsets, coordinates)
