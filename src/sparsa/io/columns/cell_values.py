"""From Arrow's columns to checked arrays of numbers and hashed ids."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import ONE, ZERO, Constant, Expression, as_index, cast, equal, select
from sparsa.compiler.loop.types import INT64, UINT64
from sparsa.errors import MissingExtraError, SparsaValueError
from sparsa.io.columns.column_roles import Column, Roles

# The hash is FNV-1a and then MurmurHash3's finalizer. Stored models depend on it, so it never changes.
_FNV_BASIS, _FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3
_FINALIZER = 0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53


class TableBatch(NamedTuple):
    """Some rows of a table, as `stream_table` yields them."""

    numeric: NDArray[Any]
    ids: NDArray[np.int64]
    labels: NDArray[np.float64] | None
    weights: NDArray[np.float32] | None


class Cells:
    """A `TableBatch` as a run of rows, which can be cut into batches."""

    def __init__(self, *arrays: Any) -> None:
        self.batch = TableBatch(*arrays)
        self.nbytes = sum(array.nbytes for array in arrays if array is not None)

    def __len__(self) -> int:
        return len(self.batch.ids)

    @staticmethod
    def joined(runs: Sequence["Cells"]) -> "Cells":
        return Cells(*(None if own[0] is None else np.concatenate(own) for own in zip(*(run.batch for run in runs))))

    def take(self, chosen: Array) -> "Cells":
        return Cells(*(None if array is None else array.take(chosen, axis=0) for array in self.batch))


class Piece(NamedTuple):
    """Cells as they are written, with NaN for an empty number. `numbers` are the rows' own, from 1."""

    name: str
    cells: Cells
    numbers: Array

    def place_of_row(self, row: int) -> str:
        return f"{self.name}, row {self.numbers[row]}"

    def refuse(self, is_bad: Array, cause: Callable[[int], str]) -> None:
        if is_bad.any():
            row = int(is_bad.argmax())
            raise SparsaValueError(f"{self.place_of_row(row)}: {cause(row)}")


def arrow(module: str = "pyarrow") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtraError('tables need PyArrow; in a clone of Sparsa, run: pip install ".[tables]"') from None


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
        start, end = (builder.variable(as_index(offsets.data[row + side])) for side in (0, 1))
        with builder.repeat(start < end):
            builder.leave(text.data[start] > ord(" "))
            builder.assign(start, start + 1)
        with builder.repeat(start < end):
            builder.leave(text.data[end - 1] > ord(" "))
            builder.assign(end, end - 1)
        # pandas writes 17 as 17.0 in a file where its column has an empty cell, and not in the next.
        with builder.when(end - start > 2):
            with builder.when(equal(text.data[end - 2], ord(".")) & equal(text.data[end - 1], ord("0"))):
                digit = builder.variable(start + select(equal(text.data[start], ord("-")), ONE, ZERO))
                with builder.repeat((text.data[digit] >= ord("0")) & (text.data[digit] <= ord("9"))):
                    builder.assign(digit, digit + 1)
                builder.assign(end, select(equal(digit, end - 2), end - 2, end))
        state = builder.variable(Constant(UINT64, _FNV_BASIS), "state")
        with builder.loop(start, end) as place:
            builder.assign(state, (state ^ cast(text.data[place], UINT64)) * Constant(UINT64, _FNV_PRIME))
        for factor in _FINALIZER:
            builder.assign(state, (state ^ (state >> 33)) * Constant(UINT64, factor))
        bucket = cast((state ^ (state >> 33)) % cast(buckets, UINT64), INT64)
        builder.store(ids.data, row * stride, select(start < end, bucket, Constant(INT64, -1)))


def cells_of(
    rows: int, roles: Roles, numbers: Callable[[Column], Array], texts: Callable[[Column], Any], dtype: np.dtype[Any]
) -> Cells:
    """`numbers` gives a column as floats, and `texts` as an Arrow array of large binaries with no nulls."""
    numeric, ids = np.empty((rows, len(roles.numeric)), dtype), np.empty((rows, len(roles.categorical)), np.int64)
    with np.errstate(over="ignore"):
        for place, column in enumerate(roles.numeric):
            numeric[:, place] = numbers(column)
        weights = None if roles.weight is None else numbers(roles.weight).astype(np.float32)
    for place, (column, buckets) in enumerate(zip(roles.categorical, roles.buckets) if rows else ()):
        array = texts(column)
        _, offsets, text = array.buffers()
        offsets = np.frombuffer(offsets, np.int64, rows + 1, 8 * array.offset)
        _hash_column(offsets, np.frombuffer(text or b"", np.uint8), buckets, ids.reshape(-1)[place:], ids.shape[1])
    return Cells(numeric, ids, None if roles.label is None else numbers(roles.label).copy(), weights)
