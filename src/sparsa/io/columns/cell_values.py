"""A table's rows as arrays of numbers and ids, whatever file they came from."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsa.compiler.formats.levels import Array
from sparsa.errors import MissingExtraError, SparsaValueError
from sparsa.io.columns.column_roles import Roles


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


def cells_of(roles: Roles, numbers: Sequence[Array] | Array, ids: Array, dtype: np.dtype[Any]) -> Cells:
    """`numbers` has the float64 column of each of `roles.numbers`."""
    columns, numeric = dict(zip(roles.numbers, numbers)), np.empty((len(ids), len(roles.numeric)), dtype)
    with np.errstate(over="ignore"):
        for place, column in enumerate(roles.numeric):
            numeric[:, place] = columns[column]
        weights = None if roles.weight is None else columns[roles.weight].astype(np.float32)
    return Cells(numeric, ids, None if roles.label is None else columns[roles.label].copy(), weights)
