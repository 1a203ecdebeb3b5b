"""The counting transpose: compressed rows as compressed columns, or the reverse."""

from __future__ import annotations

import functools

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.backends.cpu.runtime.threads import count_tasks
from sparsa.compiler.formats.format import AnyFormat, is_plain, parts_of, sized_for
from sparsa.compiler.formats.levels import Array, Compressed, Dense
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import ZERO, Expression, as_index, cast, minimum, offset, select
from sparsa.storage.compressed_rows import rows_pattern
from sparsa.storage.pattern import Pattern


@Routine
def _counting_transpose(
    builder: Builder,
    offsets: routine.Array,
    coordinates: routine.Array,
    values: routine.Array | None,
    spare: routine.Array,
    new_offsets: routine.Array,
    new_coordinates: routine.Array,
    moved: routine.Array | None,
) -> None:
    """A counting transpose. `moved` gets the values, or without them the old positions.

    Each task takes a range of rows, and has a cursor for every column. The last task's cursors end up at the start of
    the next column, so they are the new offsets; the others' are in `spare`. Both arrays begin as zeros.
    """
    entries, columns = coordinates.length, builder.let(new_offsets.length - 1, "columns")
    tasks = builder.let(count_tasks(entries, spare.length // columns + 1, 1), "tasks")

    def cursors_of(task: Expression) -> Expression:
        return builder.let(select(task < tasks - 1, offset(spare.data, task * columns), offset(new_offsets.data, 1)))

    def first_row(task: Expression) -> Expression:
        share = builder.let(entries * task // tasks, "share")
        return builder.first_where(0, offsets.length - 1, lambda row: offsets.data[row] >= share)

    def column_at(position: Expression) -> Expression:
        return builder.let(as_index(coordinates.data[position]), "column")

    with builder.parallel(tasks) as task:
        cursors = cursors_of(task)
        with builder.loop(offsets.data[first_row(task)], offsets.data[first_row(task + 1)]) as position:
            column = column_at(position)
            builder.store(cursors, column, cursors[column] + 1)

    total = builder.variable(cast(ZERO, new_offsets.data.type.element), "total")
    with builder.loop(0, columns) as column, builder.loop(0, tasks) as task:
        cursors = cursors_of(task)
        count = builder.let(cursors[column], "count")
        builder.store(cursors, column, total)
        builder.assign(total, total + count)

    def prefetch(cursors: Expression, position: Expression) -> None:
        """First an entry's cursor, and later the places that the cursor names."""
        near, far = (
            column_at(minimum(position + steps * heuristics.TRANSPOSE_ENTRIES_AHEAD, entries - 1)) for steps in (1, 2)
        )
        builder.prefetch(cursors, far)
        for array in filter(None, (new_coordinates, moved)):
            builder.prefetch(array.data, cursors[near])

    def scatter(task: Expression, prefetches: bool) -> None:
        cursors = cursors_of(task)
        with builder.loop(first_row(task), first_row(task + 1)) as row:
            with builder.loop(offsets.data[row], offsets.data[row + 1]) as position:
                if prefetches:
                    prefetch(cursors, position)
                column = column_at(position)
                target = builder.let(cursors[column], "target")
                builder.store(cursors, column, target + 1)
                builder.store(new_coordinates.data, target, cast(row, new_coordinates.data.type.element))
                if moved is not None:
                    value = cast(position, moved.data.type.element) if values is None else values.data[position]
                    builder.store(moved.data, target, value)

    with builder.parallel(tasks) as task:
        is_large = (entries > heuristics.TRANSPOSE_ENTRIES_TO_PREFETCH) & (
            columns > heuristics.TRANSPOSE_COLUMNS_TO_PREFETCH
        )
        builder.branch(is_large, lambda: scatter(task, True), lambda: scatter(task, False))


@functools.lru_cache(maxsize=256)
def _is_rows(format: AnyFormat) -> bool:
    return is_plain(format) and [type(level) for level in parts_of(format)[0].levels] == [Dense, Compressed]


def can_transpose(pattern: Pattern, format: AnyFormat) -> bool:
    """Whether `transpose_rows` does this conversion."""
    if not (pattern.value_count and _is_rows(pattern.format) and _is_rows(format)):
        return False
    (source,), (target,) = parts_of(pattern.format), parts_of(format)
    return source.coordinates != target.coordinates and source.levels[1].is_unique >= target.levels[1].is_unique


def transpose_rows(pattern: Pattern, format: AnyFormat, values: Array | None, moved: Array | None) -> Pattern:
    """Compressed rows as compressed columns, or the reverse. Fills `moved` as `_counting_transpose` does."""
    (target,), arrays = parts_of(sized_for(format, pattern.shape)), pattern.parts[0].levels[1]
    assert arrays.coordinates is not None
    rows = pattern.shape[target.coordinates[0].base.dimension]
    require_memory(f"the offsets of {rows} rows or columns", 8 * rows, "coo and csf take memory only for their entries")
    offsets, coordinates = np.zeros(rows + 1, np.int64), np.empty(arrays.size, target.levels[1].index_dtype)
    tasks = max(
        1,
        min(
            heuristics.MOST_TRANSPOSE_TASKS,
            arrays.size // max(heuristics.TRANSPOSE_TASK_ENTRIES, heuristics.TRANSPOSE_TASK_ENTRIES_IN_A_COLUMN * rows),
        ),
    )
    spare = np.zeros((tasks - 1) * rows, np.int64)
    _counting_transpose(arrays.offsets, arrays.coordinates[: arrays.size], values, spare, offsets, coordinates, moved)
    return rows_pattern(format, pattern.shape, offsets, coordinates)
