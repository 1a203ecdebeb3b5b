"""From a cell's text to a category's id, by FNV-1a and MurmurHash3's finalizer. Stored models depend on every step."""

from typing import Any

import numpy as np

from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import ONE, ZERO, Constant, Expression, Symbol, as_index, cast, equal, select
from sparsa.compiler.loop.types import INT64, UINT64

_FNV_BASIS, _FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3
_FINALIZER = 0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53


def _trim(builder: Builder, text: Expression, start: Symbol, end: Symbol) -> None:
    """Drops the blanks around a cell, and the `.0` that pandas gives integers in a column with an empty cell."""
    with builder.repeat(start < end):
        builder.leave(text[start] > ord(" "))
        builder.assign(start, start + 1)
    with builder.repeat(start < end):
        builder.leave(text[end - 1] > ord(" "))
        builder.assign(end, end - 1)
    with builder.when(end - start > 2), builder.when(equal(text[end - 2], ord(".")) & equal(text[end - 1], ord("0"))):
        digit = builder.variable(start + select(equal(text[start], ord("-")), ONE, ZERO))
        with builder.repeat((text[digit] >= ord("0")) & (text[digit] <= ord("9"))):
            builder.assign(digit, digit + 1)
        builder.assign(end, select(equal(digit, end - 2), end - 2, end))


def category_id(
    builder: Builder, text: Expression, start: Expression, end: Expression, buckets: Expression
) -> Expression:
    """Of the cell `text[start:end]`, or -1 if it is blank."""
    start, end = builder.variable(start, "start"), builder.variable(end, "end")
    _trim(builder, text, start, end)
    state = builder.variable(Constant(UINT64, _FNV_BASIS), "state")
    with builder.loop(start, end) as place:
        builder.assign(state, (state ^ cast(text[place], UINT64)) * Constant(UINT64, _FNV_PRIME))
    for factor in _FINALIZER:
        builder.assign(state, (state ^ (state >> 33)) * Constant(UINT64, factor))
    bucket = cast((state ^ (state >> 33)) % cast(buckets, UINT64), INT64)
    return select(start < end, bucket, Constant(INT64, -1))


@Routine
def _hash_column(
    builder: Builder,
    offsets: routine.Array,
    text: routine.Array,
    buckets: Expression,
    ids: routine.Array,
    stride: Expression,
) -> None:
    with builder.loop(0, offsets.length - 1) as row:
        start, end = (as_index(offsets.data[row + side]) for side in (0, 1))
        builder.store(ids.data, row * stride, category_id(builder, text.data, start, end, buckets))


def category_ids(rows: int, columns: list[Any], buckets: tuple[int, ...]) -> Array:
    """A column of ids for each of Arrow's arrays, which hold large binaries and no nulls."""
    ids = np.empty((rows, len(columns)), np.int64)
    for place, (array, size) in enumerate(zip(columns, buckets) if rows else ()):
        _, offsets, text = array.buffers()
        offsets = np.frombuffer(offsets, np.int64, rows + 1, 8 * array.offset)
        _hash_column(offsets, np.frombuffer(text or b"", np.uint8), size, ids.reshape(-1)[place:], len(columns))
    return ids
