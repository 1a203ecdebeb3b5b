"""CSV and its kin. Each run of whole rows is parsed by itself, so runs can go to several threads."""

import contextlib
import csv
import functools
import importlib.util
import io
import itertools
import re
from collections.abc import Container, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsa.compiler.formats.levels import Array
from sparsa.errors import SparsaValueError
from sparsa.io.columns.category_hash import category_ids
from sparsa.io.columns.cell_values import Cells, Piece, arrow, cells_of
from sparsa.io.columns.column_roles import MISSING, SAMPLED_ROWS, Choose, Column, Roles, Top, described, is_number
from sparsa.io.columns.plain_rows import read_plain_rows
from sparsa.io.read_ahead import mapped
from sparsa.io.text import counted, decoded, quoted, whole_lines

BLOCK_BYTES = 1 << 20
_LONGEST_CELL = 1 << 24  # a quote that stays open for longer is taken for a stray one
_DELIMITERS = "\t;|,"  # of two that are as frequent, the comma is the likelier to be part of a cell
_NULLS = [*MISSING, *(f" {cell}" for cell in MISSING)]  # Arrow strips the space after a delimiter only from numbers
_BAD_NUMBER = re.compile(r"column #(\d+): Row #(\d+): .*? invalid value '(.*)'", re.DOTALL)


@dataclass(frozen=True)
class Dialect:
    """How a table is written as text. None leaves it to the file."""

    header: bool | None = None
    delimiter: str | None = None
    decimal: str = "."
    encoding: str | None = None
    skip_rows: int = 0

    def __post_init__(self) -> None:
        if self.header not in (None, True, False):
            raise SparsaValueError(f"header must be True, False or None, not {self.header!r}")
        if self.delimiter is not None and not re.fullmatch(r"[\t !#-~]", str(self.delimiter)):
            raise SparsaValueError(f"the delimiter must be one ASCII character, not {self.delimiter!r}")
        if self.decimal not in (".", ","):
            raise SparsaValueError(f"the decimal mark must be '.' or ',', not {self.decimal!r}")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise SparsaValueError(f"there is no text encoding called {self.encoding!r}") from None


class _RowError(Exception):
    """Holds a row's number within its run, and the cause."""


def _whole_rows(texts: Iterator[bytes], delimiter: str) -> Iterator[bytes]:
    """Joins runs of lines where a quoted cell spans them. If a quote never closes, the last run ends with it."""
    inside = rb"[^%b\n]" % re.escape(delimiter.encode())
    closed = re.compile(rb'(?:[^"]++|(?<=%b)"|"(?:[^"]++|"")*+")*+' % inside)
    held = b""
    for text in texts:
        held += text
        end = match.end() if b'"' in held and (match := closed.match(held)) else len(held)
        if end == len(held):
            yield held
            held = b""
        elif len(held) - end > _LONGEST_CELL:
            break
    if held:
        yield held[: end + 1]


@dataclass(frozen=True)
class _Parser:
    """Reads the runs of rows of one file. Its `roles` go by number."""

    top: Top
    has_header: bool
    roles: Roles
    delimiter: str
    decimal: str
    dtype: np.dtype[Any]

    def __call__(self, text: bytes) -> tuple[Cells, Array, int]:
        """The cells of the rows that are not blank, those rows' numbers, and how many rows there are in all."""
        if not text.endswith(b"\n"):
            columns, skipped = self._columns(text[: text.rfind(b"\n") + 1] + b"\n", self.roles.numbers)
            raise _RowError(len(columns[0]) + len(skipped), "a quote opens a cell here, and none closes it")
        cells, skipped = self._cells(text)
        rows = len(cells)
        row_numbers = np.delete(np.arange(rows + len(skipped)), np.array(skipped, np.int64) - 1) + 1
        if len(blank := self._blank_rows(text, cells)):
            kept = np.delete(np.arange(rows), blank)
            cells, row_numbers = cells.take(kept), row_numbers[kept]
        return cells, row_numbers, rows + len(skipped)

    def _cells(self, text: bytes) -> tuple[Cells, list[int]]:
        roles, width = self.roles, len(self.top.first_row)
        if self.decimal == "." and (plain := read_plain_rows(text, self.delimiter, width, roles)):
            return cells_of(roles, plain[0].T, plain[1], self.dtype), []
        columns, skipped = self._columns(text, set(roles.numbers))
        numbers = [columns[int(place)].to_numpy(zero_copy_only=False) for place in roles.numbers]
        ids = category_ids(len(columns[0]), [columns[int(place)] for place in roles.categorical], roles.buckets)
        return cells_of(roles, numbers, ids, self.dtype), skipped

    def _blank_rows(self, text: bytes, cells: Cells) -> Array:
        """A row that gave nothing may yet hold `NA`, or something in another column. Only its text tells."""
        rows = np.arange(len(cells))
        numeric, ids, labels, _ = cells.batch
        if labels is not None:
            rows = rows[np.isnan(labels)]
        rows = rows[np.isnan(numeric[rows]).all(axis=1) & (ids[rows] < 0).all(axis=1)]
        for column in self._columns(text, ())[0] if len(rows) else ():
            rows = rows[np.array([not cell.strip() for cell in column.take(rows).to_pylist()], bool)]
        return np.asarray(rows)

    def _columns(self, text: bytes, numeric: Container[Column]) -> tuple[list[Any], list[int]]:
        """Arrow's arrays of floats or bytes, and the numbers of the rows that were skipped as blank but ragged."""
        pa, pa_csv, width = arrow(), arrow("pyarrow.csv"), len(self.top.first_row)
        skipped: list[int] = []
        ragged: list[Any] = []

        def meet_ragged(row: Any) -> str:
            if row.text.replace(self.delimiter, "").strip():
                ragged.append(row)
                return "error"
            skipped.append(row.number)
            return "skip"

        # Arrow's own thread may be the last to hold the text, and must not need an interpreter that is exiting.
        buffer = pa.allocate_buffer(len(text))
        memoryview(buffer).cast("B")[:] = text
        types = {str(place): pa.float64() if place in numeric else pa.large_binary() for place in range(width)}
        try:
            table = pa_csv.read_csv(
                pa.BufferReader(buffer),
                pa_csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=list(types)),
                pa_csv.ParseOptions(
                    delimiter=self.delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=meet_ragged,
                ),
                pa_csv.ConvertOptions(column_types=types, null_values=_NULLS, decimal_point=self.decimal),
            )
        except pa.ArrowInvalid as error:
            if ragged:
                found = f"it has {counted(ragged[0].actual_columns, 'cell')}, and the first row has {width}"
                raise _RowError(ragged[0].number, f"{found}: {quoted(ragged[0].text)}") from None
            raise self._bad_number(error) from None
        return [own.chunk(0) if own.num_chunks == 1 else own.combine_chunks() for own in table.columns], skipped

    def _bad_number(self, error: Exception) -> _RowError:
        if not (match := _BAD_NUMBER.search(str(error))):
            return _RowError(1, f"a row from here on cannot be parsed ({error})")
        place, row, cell = int(match[1]), int(match[2]), match[3]
        role = {self.roles.label: "the label", self.roles.weight: "the weight"}.get(place, "the value")
        cause = f"{role} {quoted(cell)} in {described(self.top, self.has_header, place)} is not a number"
        if is_number(cell) and self.decimal not in cell and (other := "," if self.decimal == "." else ".") in cell:
            cause += f'; if {other!r} is its decimal mark, pass decimal="{other}"'
        return _RowError(row, cause)


def _delimiter(text: str) -> str:
    line = re.sub(r'"[^"]*"', "", text).lstrip(" \n").partition("\n")[0]
    return max(_DELIMITERS, key=line.count) if any(mark in line for mark in _DELIMITERS) else ","


def read_delimited(
    name: str, stream: io.BufferedReader, dialect: Dialect, choose: Choose, dtype: np.dtype[Any], threads: int
) -> Generator[Piece, None, None]:
    if importlib.util.find_spec("pyarrow") is None:
        arrow()  # raises now, and not at the first row that is not plain
    done = dialect.skip_rows
    try:
        texts = whole_lines(name, decoded(stream, BLOCK_BYTES, dialect.encoding, "strict"), b"")
        start = b"".join(itertools.islice(texts, 2))  # a last line with no end comes by itself
        lines = io.StringIO(start.decode().removeprefix("\ufeff")).readlines()[done:]
        while lines and not lines[0].strip(f" \n{_DELIMITERS}"):
            lines, done = lines[1:], done + 1
        if not lines:
            if any(text.strip() for text in texts):
                raise SparsaValueError(f"{name}: its first megabyte holds no row")
            return
        delimiter = dialect.delimiter or _delimiter("".join(lines[:SAMPLED_ROWS]))
        reader = csv.reader(lines, delimiter=delimiter)
        first_row, header_lines = next(reader), reader.line_num

        @functools.cache
        def sampled() -> list[list[str]]:
            rows = (row for row in reader if len(row) == len(first_row) and "".join(row).strip())
            return list(itertools.islice(rows, SAMPLED_ROWS))

        top = Top(name, first_row, dialect.header, lambda place: [row[place] for row in sampled()], done + 1)
        roles, has_header = choose(top).placed(top)
        done += has_header
        texts = itertools.chain(filter(None, ["".join(lines[header_lines * has_header :]).encode()]), texts)
        parse = _Parser(top, has_header, roles, delimiter, dialect.decimal, dtype)
        with contextlib.closing(mapped(parse, _whole_rows(texts, delimiter), threads)) as parsed:
            for cells, numbers, rows in parsed:
                yield Piece(name, cells, numbers + done)
                done += rows
    except _RowError as error:
        raise SparsaValueError(f"{name}, row {done + error.args[0]}: {error.args[1]}") from None
    except csv.Error as error:
        raise SparsaValueError(f"{name}: its first rows cannot be parsed; a quote may be open ({error})") from None
    except UnicodeDecodeError as error:
        near = quoted(error.object[max(0, error.start - 20) : error.end + 20].decode(error.encoding, "replace"))
        advice = 'name its encoding, as in encoding="cp1252"'
        raise SparsaValueError(f"{name}: this is not {error.encoding} text, near {near}; {advice}") from None
