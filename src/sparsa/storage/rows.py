"""Native paths for a dense level over a compressed one: taking its arrays in, and swapping the two."""

import numpy as np

from sparsa.formats.format import AnyFormat, Format, is_plain, parts_of, sized_for
from sparsa.formats.levels import Array, Compressed, Dense, LevelArrays
from sparsa.loop.builder import Builder
from sparsa.loop.expressions import Expression, as_index, cast, maximum, minimum, not_equal, offset, select
from sparsa.loop.types import INT32, Type
from sparsa.runtime import routine
from sparsa.runtime.routine import Routine
from sparsa.runtime.settings import require_memory
from sparsa.storage.checks import check_offsets, checked_indices
from sparsa.storage.entries import Entries
from sparsa.storage.movement import Movement
from sparsa.storage.packing import pack
from sparsa.storage.pattern import Part, Pattern, frozen_part
from sparsa.storage.sorting import FEWEST_FOR_NATIVE, counts_to_starts

_LANES = 16


@Routine
def _copy_if_canonical(
    builder: Builder,
    indptr: routine.Array,
    indices: routine.Array,
    limit: Expression,
    offsets: routine.Array,
    coordinates: routine.Array,
) -> Expression:
    """Copies both arrays, and returns whether every row rises strictly within [0, limit). Needs two indices.

    Rows are too short to vectorize, so the places where the indices fail to rise are counted over the whole
    array, and then at the rows' boundaries. The counts agree only if there are none inside a row.
    """
    count, element = indices.length, indices.data.type.element
    unsigned = Type("uint", element.bits)  # in which a negative index is a large one
    largest, falls = builder.local(unsigned, _LANES, "largest"), builder.local(INT32, _LANES, "falls")
    with builder.lanes(_LANES) as lane:
        builder.store(largest, lane, cast(indices.data[0], unsigned))
        builder.store(falls, lane, 0)
    builder.store(coordinates.data, 0, cast(indices.data[0], coordinates.data.type.element))

    def visit(place: Expression, lane: Expression | int) -> None:
        index = builder.let(indices.data[place])
        builder.store(coordinates.data, place, cast(index, coordinates.data.type.element))
        builder.store(largest, lane, maximum(largest[lane], cast(index, unsigned)))
        builder.store(falls, lane, falls[lane] + cast(index <= indices.data[place - 1], INT32))

    tail = builder.let(count - (count - 1) % _LANES)
    with builder.loop(1, tail, _LANES) as first, builder.lanes(_LANES) as lane:
        visit(first + lane, lane)
    with builder.loop(tail, count) as place:
        visit(place, 0)

    unexplained, wrong = builder.variable(0, "unexplained"), builder.variable(not_equal(indptr.data[0], 0), "wrong")
    for number in range(_LANES):
        builder.assign(unexplained, unexplained + as_index(falls[number]))
        builder.assign(wrong, wrong | (cast(largest[number], Type("uint", 64)) >= cast(limit, Type("uint", 64))))
    previous = builder.variable(0, "previous")
    builder.store(offsets.data, 0, 0)
    with builder.loop(1, indptr.length) as row:
        end = builder.let(as_index(indptr.data[row]))
        builder.store(offsets.data, row, cast(end, offsets.data.type.element))
        builder.assign(wrong, wrong | (end < previous))
        place = builder.let(maximum(minimum(end, count - 1), 1))
        explains = (previous < end) & (end < count) & (indices.data[place] <= indices.data[place - 1])
        builder.assign(unexplained, unexplained - as_index(explains))
        builder.assign(previous, end)
    return select(wrong | not_equal(unexplained, 0) | not_equal(previous, count), 0, 1)


def pack_rows(
    indptr: Array, indices: Array, shape: tuple[int, ...], format: Format, names: tuple[str, str], sum_repeats: bool
) -> Movement:
    """Checks and copies compressed rows (or columns) from `integer_array`, into a dense and a compressed level."""
    major = format.coordinates[0].base.dimension
    rows, columns, count = shape[major], shape[1 - major], len(indices)
    if count >= FEWEST_FOR_NATIVE and len(indptr) == rows + 1:
        offsets = np.empty(rows + 1, np.int64)
        coordinates = np.empty(count, np.int32 if columns < 2**31 else np.int64)
        limit = min(columns, 1 << (8 * indices.itemsize - (indices.dtype.kind == "i")))
        if _copy_if_canonical(indptr, indices, limit, offsets, coordinates):
            offsets.setflags(write=False)
            coordinates.setflags(write=False)
            levels = LevelArrays(rows), LevelArrays(count, 0, offsets, None, coordinates)
            return Movement(Pattern(format, shape, (Part(levels),)))
    check_offsets(indptr, names[0], rows, count)
    minors = checked_indices(indices, names[1], columns, 1 - major)
    majors = np.repeat(np.arange(rows), np.diff(indptr.astype(np.int64)))
    entries = Entries((minors, majors) if major else (majors, minors), None, count)
    return pack(entries, shape, format, sum_repeats=sum_repeats)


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
    with builder.loop(0, offsets.length - 1) as row:
        with builder.loop(offsets.data[row], offsets.data[row + 1]) as position:
            column = builder.let(as_index(coordinates.data[position]))
            target = builder.let(cursors[column])
            builder.store(cursors, column, target + 1)
            builder.store(new_coordinates.data, target, cast(row, new_coordinates.data.type.element))
            if moved is not None:
                value = cast(position, moved.data.type.element) if values is None else values.data[position]
                builder.store(moved.data, target, value)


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
    part = frozen_part([LevelArrays(rows), LevelArrays(arrays.size, 0, offsets, None, coordinates)])
    return Pattern(format, pattern.shape, (part,))
