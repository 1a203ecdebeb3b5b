"""`stream_table`: batches of examples from files of columns, in bounded memory."""

import contextlib
import math
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sparsa.array.constructors import optional_dtype
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.io.columns.cell_values import Cells, Piece, TableBatch, arrow
from sparsa.io.columns.column_roles import Choose, Column, Roles, Top
from sparsa.io.columns.delimited import Dialect, read_delimited
from sparsa.io.columns.parquet import MAGIC, read_parquet
from sparsa.io.file_shards import FilePaths, Stream, checked_count
from sparsa.io.memory import naming_memory_errors
from sparsa.io.read_ahead import Producer, prefetched
from sparsa.io.streams import open_unpacked


def _check(piece: Piece, roles: Roles, needs_labels: bool) -> None:
    numeric, _, labels, weights = piece.cells.batch
    if labels is not None:
        piece.refuse(np.isnan(labels) & needs_labels, lambda row: "the label is missing")
        piece.refuse(np.isinf(labels), lambda row: "the label is infinite")
    if weights is not None:
        piece.refuse(np.isnan(weights), lambda row: "the weight is missing")
        piece.refuse((weights < 0) | np.isinf(weights), lambda row: f"the weight {weights[row]} is out of range")
    if (is_infinite := np.isinf(numeric)).any():
        cause = f"is infinite, or too large for {numeric.dtype}"
        piece.refuse(is_infinite.any(1), lambda row: f"column {roles.numeric[is_infinite[row].argmax()]!r} {cause}")


def read_pieces(
    name: str, dialect: Dialect, choose: Choose, dtype: np.dtype[Any], threads: int = 1, needs_labels: bool = True
) -> Generator[Piece, None, None]:
    """The checked rows of one file, in the columns that `choose` picks when it has seen the file's start."""
    chosen: list[Roles] = []

    def noted(top: Top) -> Roles:
        chosen.append(choose(top))
        return chosen[0]

    with naming_memory_errors(name), open_unpacked(name) as stream:
        if stream.peek(len(MAGIC)).startswith(MAGIC + b"\x15"):  # the first byte of a page's header or of the footer
            pieces = read_parquet(name, noted, dtype)
        else:
            pieces = read_delimited(name, stream, dialect, noted, dtype, threads)
        with contextlib.closing(pieces):
            for piece in pieces:
                _check(piece, chosen[0], needs_labels)
                yield piece


def _column(column: Any, what: str) -> Column:
    return column if isinstance(column, str) else checked_count(column, f"a column's number in {what}", 0)


def _columns(columns: Any, what: str) -> tuple[Column, ...]:
    if isinstance(columns, set | frozenset):
        raise SparsaTypeError(f"{what} must have an order, which a set has not")
    is_one = isinstance(columns, str) or not np.iterable(columns)
    return tuple(_column(column, what) for column in ([columns] if is_one else columns))


def stream_table(
    paths: FilePaths,
    batch_size: int,
    *,
    label: int | str | None = None,
    weight: int | str | None = None,
    numeric: Iterable[int | str] = (),
    categorical: Iterable[int | str] = (),
    buckets: int | Iterable[int] = 2**20,
    missing: float = 0.0,
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str = ".",
    encoding: str | None = None,
    skip_rows: int = 0,
    shuffle_buffer: int = 0,
    seed: int = 0,
    skip: int = 0,
    dtype: DTypeLike = "float32",
) -> Generator[TableBatch, None, None]:
    """Yields batches of numbers and hashed categories from CSV, TSV or Parquet files, in bounded memory.

    It needs PyArrow. A column goes by its name, in any letter case, or by its number from 0.

    Parameters
    ----------
    paths, batch_size, shuffle_buffer, seed, skip
        As for `stream_libsvm`.
    label, weight
        The columns of each row's label and weight, if it has them.
    numeric
        The columns of numbers.
    categorical
        The columns whose text is hashed. An integer is hashed as its digits.
    buckets
        How many ids each categorical column has: one number, or one for each.
    missing
        What an empty numeric cell reads as.
    header
        Whether the first row holds names. By default it does if a column goes by name, or if it has text in the label,
        the weight and each numeric column.
    delimiter
        By default whichever of a tab, `;`, `|` and `,` is the most frequent in the first row.
    decimal
        The decimal mark, "." or ",".
    encoding
        Of text that is not UTF-8, UTF-16 or UTF-32.
    skip_rows
        How many lines, such as a title, come before the table.
    dtype
        The floating-point type of `numeric`.

    Returns
    -------
    generator
        Of named tuples `(numeric, ids, labels, weights)`. The first two have a column for each that was asked for.
        `ids` is int64, with -1 for an empty cell. `labels` is float64 and `weights` float32, or None if not asked for.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("clicks.csv").write_text("click,price,city\\n1,2.5,Oslo\\n0,,\\n")
    >>> [batch] = sa.stream_table("clicks.csv", 256, label="click", numeric=["price"], categorical=["city"])
    >>> batch.labels.tolist(), batch.numeric.tolist(), (batch.ids >= 0).tolist()
    ([1.0, 0.0], [[2.5], [0.0]], [[True], [False]])
    """
    arrow()
    stream = Stream.checked(paths, batch_size, 0, shuffle_buffer, seed, skip)
    dialect = Dialect(header, delimiter, decimal, encoding, checked_count(skip_rows, "skip_rows", 0))
    categories = _columns(categorical, "categorical")
    given: Any = buckets if np.iterable(buckets) else [buckets] * len(categories)
    sizes = tuple(checked_count(size, "buckets", 1) for size in given)
    if len(sizes) != len(categories):
        raise SparsaValueError(f"there are {len(categories)} categorical columns, and buckets has {len(sizes)} sizes")
    label, weight = (None if c is None else _column(c, what) for c, what in ((label, "label"), (weight, "weight")))
    roles = Roles(label, weight, _columns(numeric, "numeric"), categories, sizes)
    if not roles.numbers and not categories:
        raise SparsaValueError("name the columns to read, with label, numeric or categorical")
    kind = optional_dtype("float32" if dtype is None else dtype)
    if kind is None or (kind.kind != "f" and kind.name != "bfloat16"):
        raise SparsaTypeError(f"dtype must be a floating-point type, not {kind}")
    if not isinstance(missing, int | float | np.integer | np.floating):
        raise SparsaTypeError(f"missing must be a number, not {type(missing).__name__}")

    def read(name: str) -> Generator[Cells, None, None]:
        with contextlib.closing(read_pieces(name, dialect, lambda top: roles, kind)) as pieces:
            for piece in pieces:
                if not math.isnan(missing):
                    values = piece.cells.batch.numeric
                    np.putmask(values, np.isnan(values), kind.type(missing))
                yield piece.cells

    def produce(producer: Producer) -> Iterator[tuple[TableBatch, int]]:
        return ((cells.batch, cells.nbytes) for cells in stream.cut(producer, read))

    return prefetched(produce)
