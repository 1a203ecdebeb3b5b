"""Writes columns of numbers as text that reads back to the same bits."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK_ROWS = 1 << 17
_ROWS_WORTH_SCIPY = 1 << 15


def _is_whole(values: NDArray[Any]) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.all(values == np.floor(values)))


def _cells(values: NDArray[Any]) -> tuple[bytes, list[Any]]:
    """A conversion for the `%` operator, and what it is to convert."""
    if values.dtype.kind in "biu":
        return b"%d", values.tolist()
    # Narrow floats are widened, so that a reader which knows only float64 still gets the very same numbers.
    with np.errstate(invalid="ignore"):
        values = values.astype(np.float64)
    # SciPy finds the shortest digits several times faster than `repr`, but writes 1.0 as if it were an integer.
    if len(values) < _ROWS_WORTH_SCIPY or _is_whole(values):
        return b"%r", values.tolist()
    import scipy.io

    stream = io.BytesIO()
    scipy.io.mmwrite(stream, values[:, None], symmetry="general")
    return b"%b", stream.getvalue().split()[-len(values) :]


def format_rows(columns: Sequence[NDArray[Any]], delimiter: bytes = b" ", end: bytes = b"\n") -> Iterator[bytes]:
    """The rows of a table, in blocks of bounded size."""
    for start in range(0, len(columns[0]), _BLOCK_ROWS):
        conversions, parts = zip(*(_cells(column[start : start + _BLOCK_ROWS]) for column in columns))
        cells: list[Any] = [None] * (len(parts[0]) * len(parts))
        for number, part in enumerate(parts):
            cells[number :: len(parts)] = part
        yield (delimiter.join(conversions) + end) * len(parts[0]) % tuple(cells)
