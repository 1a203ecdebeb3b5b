"""Takes in compressed rows, checking and copying them natively, since that may happen at every call."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.backends.cpu.runtime.threads import atomic, count_tasks
from sparsa.compiler.formats.format import AnyFormat, Format
from sparsa.compiler.formats.levels import Array, LevelArrays
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import FALSE, Expression, as_index, cast, maximum, not_equal, select
from sparsa.compiler.loop.types import INDEX, INT32, INT64, UINT64, Type
from sparsa.storage.checks import check_offsets, checked_indices
from sparsa.storage.entries import Entries
from sparsa.storage.packing import pack
from sparsa.storage.pattern import Part, Pattern
from sparsa.storage.permutation import ValuePermutation
from sparsa.storage.values import suits_kernels

_LANES = 16
_CALLS, _COPIES = collections.Counter[str](), itertools.count()
_INVALID, _VALID, _CANONICAL = range(3)
_FAULTS, _UNEXPLAINED = range(2)

Span = tuple[Expression, Expression]


def _visit(builder: Builder, span: Span, visit: Callable[[Expression, Expression | int], None]) -> None:
    """Calls `visit(place, lane)` for the places in a span, by whole vectors and then one by one."""
    start, stop = span
    tail = builder.let(stop - (stop - start) % _LANES)
    with builder.loop(start, tail, _LANES) as first, builder.lanes(_LANES) as lane:
        visit(first + lane, lane)
    with builder.loop(tail, stop) as place:
        visit(place, 0)


def _copy_indices(
    builder: Builder, span: Span, indices: routine.Array, limit: Expression, coordinates: routine.Array
) -> tuple[Expression, Expression]:
    """Gives whether any is out of range, and how many do not rise above the one before."""
    unsigned = Type("uint", indices.data.type.element.bits)  # in which a negative index is a large one
    largest, falls = builder.local(unsigned, _LANES, "largest"), builder.local(INT32, _LANES, "falls")
    with builder.lanes(_LANES) as lane:
        builder.store(largest, lane, cast(indices.data[0], unsigned))
        builder.store(falls, lane, 0)

    def copy(place: Expression, lane: Expression | int) -> None:
        index = builder.let(indices.data[place])
        builder.store(coordinates.data, place, cast(index, coordinates.data.type.element))
        builder.store(largest, lane, maximum(largest[lane], cast(index, unsigned)))
        builder.store(falls, lane, falls[lane] + cast(index <= indices.data[place - 1], INT32))

    _visit(builder, span, copy)
    wrong, total = builder.variable(FALSE, "wrong"), builder.variable(0, "falls")
    with builder.loop(0, _LANES) as number:
        builder.assign(total, total + as_index(falls[number]))
        builder.assign(wrong, wrong | (cast(largest[number], UINT64) >= cast(limit, UINT64)))
    return wrong, total


def _copy_offsets(
    builder: Builder, span: Span, indptr: routine.Array, indices: routine.Array, offsets: routine.Array
) -> tuple[Expression, Expression]:
    """Gives whether they decrease, and at how many boundaries between rows the indices do not rise."""
    falling = builder.local(INDEX, _LANES, "falling")
    with builder.lanes(_LANES) as lane:
        builder.store(falling, lane, 0)

    def copy(row: Expression, lane: Expression | int) -> None:
        end = builder.let(as_index(indptr.data[row]))
        builder.store(offsets.data, row, cast(end, INT64))
        builder.store(falling, lane, falling[lane] | as_index(end < as_index(indptr.data[row - 1])))

    _visit(builder, span, copy)
    wrong, falls = builder.variable(FALSE, "wrong"), builder.variable(0, "falls")
    with builder.loop(0, _LANES) as number:
        builder.assign(wrong, wrong | not_equal(falling[number], 0))
    with builder.when(~wrong):  # so they are sorted, and the searches keep every read inside the indices
        first = builder.first_where(*span, lambda row: offsets.data[row] > 0)
        last = builder.first_where(*span, lambda row: as_index(offsets.data[row]) >= indices.length)
        with builder.loop(first, last) as row:
            start = builder.let(as_index(offsets.data[row]))
            is_new = as_index(indptr.data[row - 1]) < start  # empty rows share a boundary
            builder.assign(falls, falls + as_index(is_new & (indices.data[start] <= indices.data[start - 1])))
    return wrong, falls


@Routine
def _copy_and_check(
    builder: Builder,
    indptr: routine.Array,
    indices: routine.Array,
    limit: Expression,
    offsets: routine.Array,
    coordinates: routine.Array,
) -> Expression:
    """Copies both arrays, which must not be empty. Canonical rows are valid ones that rise strictly.

    Rows are too short to vectorize, so the places where the indices fail to rise are counted over the whole
    array, and then at the rows' boundaries. The counts agree only if there are none inside a row.
    Each thread copies about the part that it will read in a kernel, and so finds it in its own cache.
    """
    tally = builder.local(INDEX, 2, "tally")
    builder.store(tally, _FAULTS, as_index(not_equal(indptr.data[0], 0)))
    builder.store(tally, _UNEXPLAINED, 0)
    builder.store(offsets.data, 0, 0)
    builder.store(coordinates.data, 0, cast(indices.data[0], coordinates.data.type.element))
    tasks = builder.let(count_tasks(indices.length // 2 + 3 * indptr.length, indices.length, 1), "tasks")
    with builder.parallel(tasks) as task:

        def share(array: routine.Array) -> Span:
            start, stop = (builder.let(1 + (array.length - 1) * number // tasks) for number in (task, task + 1))
            return start, stop

        is_outside, falls = _copy_indices(builder, share(indices), indices, limit, coordinates)
        decreases, explained = _copy_offsets(builder, share(indptr), indptr, indices, offsets)
        builder.evaluate(atomic("add", tally, _FAULTS, as_index(is_outside | decreases)))
        builder.evaluate(atomic("add", tally, _UNEXPLAINED, falls - explained))
    wrong = not_equal(tally[_FAULTS], 0) | not_equal(as_index(offsets.data[indptr.length - 1]), indices.length)
    return select(wrong, _INVALID, select(not_equal(tally[_UNEXPLAINED], 0), _VALID, _CANONICAL))


@Routine
def _copy_words(builder: Builder, source: routine.Array, target: routine.Array) -> None:
    tasks = builder.let(count_tasks(source.length // 2, source.length, 1), "tasks")
    with builder.parallel(tasks) as task:
        start, stop = (builder.let(source.length * number // tasks) for number in (task, task + 1))
        _visit(builder, (start, stop), lambda place, _: builder.store(target.data, place, source.data[place]))


def copied_values(values: Array) -> Array:
    """A packed copy. As with the indices, each thread copies about the part that it will read in a kernel."""
    is_suitable = values.ndim == 1 and values.itemsize % 4 == 0 and suits_kernels(values)
    if not (
        is_suitable and len(values) >= heuristics.FEWEST_FOR_NATIVE and next(_COPIES)
    ):  # one copy does not repay compiling
        return np.array(values)
    copy = np.empty_like(values)
    _copy_words(values.view(np.int32), copy.view(np.int32))
    return copy


@Routine
def _sort_nearly_sorted(
    builder: Builder, offsets: routine.Array, coordinates: routine.Array, order: routine.Array
) -> Expression:
    """Insertion-sorts each row, and `order` with it. Returns the number of moves, or gives up and returns -1."""
    moves, budget = builder.variable(0, "moves"), heuristics.MOST_INSERTION_MOVES * coordinates.length
    with builder.loop(0, offsets.length - 1) as row:
        start = builder.let(as_index(offsets.data[row]))
        with builder.loop(start + 1, offsets.data[row + 1]) as position:
            column = builder.let(coordinates.data[position])
            with builder.when(column < coordinates.data[position - 1]):
                hole = builder.variable(position, "hole")
                with builder.repeat(hole > start):
                    builder.leave(coordinates.data[hole - 1] <= column)
                    builder.store(coordinates.data, hole, coordinates.data[hole - 1])
                    builder.store(order.data, hole, order.data[hole - 1])
                    builder.assign(hole, hole - 1)
                builder.store(coordinates.data, hole, column)
                builder.store(order.data, hole, cast(position, INT64))
                builder.assign(moves, moves + position - hole)
                builder.leave(moves > budget)
        builder.leave(moves > budget)
    return select(moves > budget, -1, moves)


@Routine
def _merge_repeats(
    builder: Builder, offsets: routine.Array, coordinates: routine.Array, runs: routine.Array
) -> Expression:
    """Closes up sorted rows in place, notes where each run of one column started, and returns how many there are."""
    kept, start = builder.variable(0, "kept"), builder.variable(0, "start")
    with builder.loop(1, offsets.length) as row:
        end, previous = builder.let(as_index(offsets.data[row])), builder.variable(-1, "previous")
        with builder.loop(start, end) as position:
            column = builder.let(coordinates.data[position])
            builder.store(coordinates.data, kept, column)
            builder.store(runs.data, kept, cast(position, INT64))
            builder.assign(kept, kept + as_index(not_equal(as_index(column), previous)))
            builder.assign(previous, as_index(column))
        builder.store(offsets.data, row, cast(kept, INT64))
        builder.assign(start, end)
    return kept


def _tidy(
    format: Format, shape: tuple[int, ...], offsets: Array, coordinates: Array, merge: bool
) -> ValuePermutation | None:
    """Finishes valid rows that are short or nearly sorted, as a batch of ids with a few repeats is."""
    count = len(coordinates)
    order, runs = np.arange(count), np.empty(count, np.int64)
    if (moves := _sort_nearly_sorted(offsets, coordinates, order)) < 0:
        return None
    kept = _merge_repeats(offsets, coordinates, runs) if merge else count
    coordinates.setflags(write=False)
    pattern = rows_pattern(format, shape, offsets, coordinates[:kept])
    return ValuePermutation(pattern, order if moves else None, runs[:kept] if kept < count else None, count)


def prepare_for_repeats(entries: int, columns: int) -> None:
    """Compiles now what rows of this size will need once one of them repeats a column."""
    if entries >= heuristics.FEWEST_FOR_NATIVE:
        offsets, coordinates, places = np.zeros(1, np.int64), np.zeros(0, _index_dtype(columns)), np.zeros(0, np.int64)
        _sort_nearly_sorted(offsets, coordinates, places)
        _merge_repeats(offsets, coordinates, places)


def _index_dtype(columns: int) -> type[np.integer]:
    return np.int32 if columns < 2**31 else np.int64


def rows_pattern(format: AnyFormat, shape: tuple[int, ...], offsets: Array, coordinates: Array) -> Pattern:
    offsets.setflags(write=False)
    coordinates.setflags(write=False)
    levels = LevelArrays(len(offsets) - 1), LevelArrays(len(coordinates), 0, offsets, None, coordinates)
    return Pattern(format, shape, (Part(levels),))


def repays_compiling(kind: str, entries: int) -> bool:
    """For a program's one call of a kind on a matrix of modest size, NumPy is done before the compiler would be."""
    if entries < heuristics.FEWEST_FOR_NATIVE:
        return False
    _CALLS[kind] += 1
    return _CALLS[kind] > 1 or entries >= heuristics.FEWEST_TO_REPAY_COMPILING


def pack_rows(
    indptr: Array, indices: Array, shape: tuple[int, ...], format: Format, names: tuple[str, str], sum_repeats: bool
) -> ValuePermutation:
    """Checks and copies compressed rows (or columns) from `integer_array`, into a dense and a compressed level."""
    major = format.coordinates[0].base.dimension
    rows, columns, count = shape[major], shape[1 - major], len(indices)
    index_dtype = _index_dtype(columns)
    if repays_compiling("rows", count) and len(indptr) == rows + 1:
        offsets: Array = np.empty(rows + 1, np.int64)
        coordinates = np.empty(count, index_dtype)
        limit = min(columns, 1 << (8 * indices.itemsize - (indices.dtype.kind == "i")))
        validity = _copy_and_check(indptr, indices, limit, offsets, coordinates)
        if validity == _CANONICAL:
            return ValuePermutation(rows_pattern(format, shape, offsets, coordinates))
        if validity == _VALID and (permutation := _tidy(format, shape, offsets, coordinates, sum_repeats)):
            return permutation
    check_offsets(indptr, names[0], rows, count)
    minors = checked_indices(indices, names[1], columns, 1 - major)
    offsets = indptr.astype(np.int64)
    majors = np.arange(rows).repeat(offsets[1:] - offsets[:-1])
    if ((minors[:-1] < minors[1:]) | (majors[:-1] != majors[1:])).all():
        return ValuePermutation(rows_pattern(format, shape, offsets, minors.astype(index_dtype)))
    entries = Entries((minors, majors) if major else (majors, minors), None, count)
    return pack(entries, shape, format, sum_repeats=sum_repeats)
