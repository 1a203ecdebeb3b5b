"""Parquet files, a few thousand rows at a time."""

from collections.abc import Generator
from typing import Any

import numpy as np

from sparsa.errors import SparsaError, SparsaValueError
from sparsa.io.columns.category_hash import category_ids
from sparsa.io.columns.cell_values import Piece, arrow, cells_of
from sparsa.io.columns.column_roles import MISSING, SAMPLED_ROWS, Choose, Column, Top, described
from sparsa.io.text import quoted

MAGIC = b"PAR1"
BLOCK_ROWS = 8192
_BUFFER_BYTES = 1 << 16  # for each column; with none, PyArrow reads a whole row group at once


def _texts(array: Any) -> Any:
    """As a CSV file would hold them. Whole floats are integers that pandas widened to make room for NaN."""
    pa, compute = arrow(), arrow("pyarrow.compute")
    if pa.types.is_floating(array.type):
        values = array.cast(pa.float64()).to_numpy(zero_copy_only=False)
        is_whole = (values == np.floor(values)) & (abs(values) < 2.0**63)
        integers = pa.array(np.where(is_whole, values, 0).astype(np.int64)).cast(pa.string())
        array = compute.if_else(is_whole, integers, compute.if_else(np.isnan(values), "", array.cast(pa.string())))
    elif "binary" not in str(array.type):
        array = array.cast(pa.large_string())
    return array.cast(pa.large_binary()).fill_null(b"")


def _numbers(array: Any) -> Any:
    pa, compute = arrow(), arrow("pyarrow.compute")
    if "string" in str(array.type):
        array = compute.utf8_trim_whitespace(array.cast(pa.string()))
        array = compute.if_else(compute.is_in(array, pa.array(MISSING)), None, array)
    return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def read_parquet(name: str, choose: Choose, dtype: np.dtype[Any]) -> Generator[Piece, None, None]:
    pa, done = arrow(), 0

    def sample(place: int) -> list[str] | None:
        kind = file.schema_arrow.types[place]
        is_real = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
        batch = next(file.iter_batches(SAMPLED_ROWS, columns=[names[place]], use_threads=False), None)
        return [str(cell) for cell in (batch[0].to_pylist() if batch else [])] if is_real else None

    def converted(convert: Any, batch: Any, place: Column) -> Any:
        array, column = batch.column(names[int(place)]), described(top, True, place)
        try:
            return convert(array)
        except pa.ArrowNotImplementedError:
            wanted = "numbers" if convert is _numbers else "categories"
            raise SparsaValueError(f"{name}: {column} holds {array.type}, which cannot be read as {wanted}") from None
        except pa.ArrowInvalid:
            for row in range(len(array)):
                try:
                    convert(array[row : row + 1])
                except pa.ArrowInvalid:
                    cause = f"{quoted(str(array[row]))} in {column} is not a number"
                    raise SparsaValueError(f"{name}, row {done + row + 1}: {cause}") from None
            raise

    try:
        with pa.OSFile(name) as source:
            file = arrow("pyarrow.parquet").ParquetFile(source, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            names = file.schema_arrow.names
            top = Top(name, names, True, sample)
            roles, _ = choose(top).placed(top)
            wanted = [names[int(place)] for place in (*roles.numbers, *roles.categorical)]
            if twice := [own for own in wanted if names.count(own) > 1]:
                raise SparsaValueError(f"{name}: several of its columns are called {twice[0]!r}")
            for batch in file.iter_batches(BLOCK_ROWS, columns=wanted, use_threads=False):
                numbers = [converted(_numbers, batch, place) for place in roles.numbers]
                texts = [converted(_texts, batch, place) for place in roles.categorical]
                cells = cells_of(roles, numbers, category_ids(batch.num_rows, texts, roles.buckets), dtype)
                yield Piece(name, cells, np.arange(done, done + batch.num_rows) + 1)
                done += batch.num_rows
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, SparsaError):
            raise
        cause = "this Parquet file is damaged or cut off, or is piped or packed"
        raise SparsaValueError(f"{name}: {cause} ({error})") from None
