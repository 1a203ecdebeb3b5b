"""Builds a `row_sparse` gradient: finds the distinct ids, sorts them, and sums each one's entries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from sparsa.compiler.formats.levels import LevelView
from sparsa.compiler.loop.loop_expressions import NULL, ZERO, Expression, as_index, cast, maximum, minimum
from sparsa.compiler.loop.types import INDEX, INT32, UINT16, arithmetic_type, type_of
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.lower.training.group_by import (
    Buckets,
    Lookahead,
    Row,
    bit_length,
    each_distinct_row,
    fill,
    in_batches,
)
from sparsa.compiler.lower.training.row_lookups import Contribution
from sparsa.compiler.lower.training.table_layout import Columns
from sparsa.compiler.lower.training.update import entry_fetcher, gradient_summer
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.schedule.space import part_format
from sparsa.storage.handle import PartView
from sparsa.storage.sorting import counts_to_starts

_CYCLES_PER_ENTRY = 8
_MOST_DIGIT_BITS = 11


def sum_rows(frame: Frame, result: Operand, buckets: Buckets, parts: Sequence[Contribution]) -> None:
    builder, element, shape = frame.builder, type_of(result.dtype), frame.shape(result)
    entries, columns = frame.size(buckets.ids.shape[0]), Columns(frame, result, arithmetic_type(element))
    offsets = frame.allocate(INDEX, [2], "offsets")
    ranks = frame.allocate(INT32, [entries + 1], "ranks")
    rows = builder.variable(0, "rows")
    with frame.kernel():
        fill(frame, ranks, entries, 0)
        each_distinct_row(
            frame,
            buckets,
            as_index(_CYCLES_PER_ENTRY),
            Lookahead(),
            lambda _: lambda row: builder.store(ranks, row.place, 1),
        )
        found = builder.variable(0, "found")
        with builder.loop(0, entries) as entry:
            builder.assign(found, found + as_index(ranks[entry]))
        builder.store(offsets, 0, 0)
        builder.store(offsets, 1, found)
    with builder.when(frame.status.ok):
        builder.assign(rows, offsets[1])
    count = builder.let(rows, "rows")
    coordinates = frame.allocate(type_of(part_format(result, 0).levels[0].index_dtype), [count], "coordinates")
    values = frame.allocate(element, [count, *shape[1:]], result.name)
    with frame.kernel():
        _rank(frame, frame.buffers[buckets.ids].data, entries, count, shape[0], ranks, coordinates)

    def in_task(stack: ExitStack) -> Callable[[Row], None]:
        sum_row = gradient_summer(columns, parts, stack)

        def body(row: Row) -> None:
            total = sum_row(row)
            first = builder.let(as_index(ranks[row.place]) * columns.width, "first")
            columns.each(lambda at: builder.store(values, first + at.flat, cast(total[at.flat], element)))

        return body

    with frame.kernel():
        each_distinct_row(
            frame,
            buckets,
            columns.width // 4 + _CYCLES_PER_ENTRY,
            Lookahead(entry=entry_fetcher(frame, parts)),
            in_task,
        )
    frame.release(ranks)
    levels = [LevelView(count, ZERO, offsets, NULL, coordinates, shape[0])]
    for extent in shape[1:]:
        levels.append(LevelView(levels[-1].size * extent, ZERO, NULL, NULL, NULL, extent))
    frame.buffers[result] = Buffer(values, (), (PartView(tuple(levels), {}),))


def _rank(
    frame: Frame,
    ids: Expression,
    entries: Expression,
    count: Expression,
    limit: Expression,
    ranks: Expression,
    coordinates: Expression,
) -> None:
    """Sorts the entries that `ranks` marks, by radix. Each mark becomes its id's place among the coordinates."""
    builder, everything = frame.builder, Range((ZERO,), (count,))
    bits = builder.let(bit_length(maximum(limit - 1, 1)), "bits")
    widest = builder.let(maximum(4, minimum(_MOST_DIGIT_BITS, bit_length(count))), "widest")
    passes = builder.let((bits + widest - 1) // widest, "passes")
    width = builder.let((bits + passes - 1) // passes, "width")
    digits, pitch = builder.let(as_index(1) << width, "digits"), builder.let(count + 1, "pitch")
    cursors = builder.local(INT32, 1 << _MOST_DIGIT_BITS, "cursors")
    with (
        frame.status.temporary(UINT16, [pitch], "keys") as keys,
        frame.status.temporary(INT32, [2, pitch], "owners") as owners,
        frame.status.temporary(INT32, [pitch], "turns") as turns,
    ):
        filled = builder.variable(0, "filled")

        def gather(batch: Sequence[Expression]) -> None:
            for entry, mark in [(entry, builder.let(as_index(ranks[entry]))) for entry in batch]:
                builder.store(owners, filled, cast(entry, INT32))
                builder.assign(filled, filled + mark)

        in_batches(builder, Range((ZERO,), (entries,)), gather)
        with builder.loop(0, passes, name="pass") as number:
            source, target = builder.let((number & 1) * pitch), builder.let((number + 1 & 1) * pitch)

            def digit_at(place: Expression) -> Expression:
                return builder.let(as_index(keys[place]), "digit")

            def take_turns(batch: Sequence[Expression]) -> None:
                for place, digit in zip(batch, [*map(digit_at, batch)]):
                    builder.store(turns, place, turn := builder.let(cursors[digit]))
                    builder.store(cursors, digit, turn + 1)

            def move(batch: Sequence[Expression]) -> None:
                found = [builder.let(target + as_index(cursors[digit_at(place)] + turns[place])) for place in batch]
                for place, moved in zip(batch, found):
                    builder.store(owners, moved, owners[source + place])

            fill(frame, cursors, digits, 0)
            with builder.loop(0, count) as place:
                digit = as_index(ids[owners[source + place]]) >> number * width & digits - 1
                builder.store(keys, place, cast(digit, UINT16))
            in_batches(builder, everything, take_turns)
            counts_to_starts(builder, cursors, digits)
            in_batches(builder, everything, move)
        last = builder.let((passes & 1) * pitch, "last")

        def finish(batch: Sequence[Expression]) -> None:
            for place, owner in [(place, builder.let(owners[last + place])) for place in batch]:
                builder.store(coordinates, place, cast(ids[owner], coordinates.type.element))
                builder.store(ranks, owner, cast(place, INT32))

        in_batches(builder, everything, finish)
