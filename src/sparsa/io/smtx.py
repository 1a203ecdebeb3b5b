"""The `.smtx` files of the Deep Learning Matrix Collection: sizes, row pointers and column indices, a line each."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.errors import CoordinateError
from sparsa.io.contents import Entries, Request
from sparsa.io.formatting import format_rows
from sparsa.io.table import Column, load_strictly, parse_cell
from sparsa.io.text import Line, Text, counted


def _integers(text: Text, line: Line | None, count: int, singular: str, plural: str) -> NDArray[Any]:
    content = "" if line is None else line.content.replace(",", " ").strip()
    numbers = load_strictly([content], np.int64) if content and content.isascii() else None
    if numbers is None:
        words = enumerate(content.split(), 1)
        try:
            parsed = [parse_cell(word, Column(f"{singular} in field {place},", "integer")) for place, word in words]
        except ValueError as error:
            raise text.error(line, str(error)) from None
        numbers = np.array(parsed, np.int64)
    if len(numbers) != count:
        raise text.error(line, f"the header promises {counted(count, singular, plural)}, and there are {len(numbers)}")
    return numbers


def parse(text: Text, request: Request) -> Entries:
    """A file's pattern."""
    lines = itertools.chain(text.lines(), itertools.repeat(None))
    header = next(lines)
    if header is None or len(words := header.content.replace(",", " ").split()) != 3:
        raise text.error(header, "a .smtx file starts with three sizes: rows, columns, entries")
    rows, columns, count = text.sizes(header, words)
    text.read_promised(header, f"{counted(rows, 'row')} and {counted(count, 'entry', 'entries')}", rows + 1 + count)
    second, third, extra = itertools.islice(lines, 3)
    pointers = _integers(text, second, rows + 1, "row pointer", "row pointers")
    if pointers[0] != 0 or pointers[-1] != count:
        raise text.error(second, f"row pointers must run from 0 to {count}, not from {pointers[0]} to {pointers[-1]}")
    if (falls := pointers[1:] < pointers[:-1]).any():
        row = int(falls.argmax())
        raise text.error(second, f"row pointers decrease from {pointers[row]} to {pointers[row + 1]}, at row {row}")
    indices = _integers(text, third, count, "column index", "column indices")
    if third is not None and (outside := (indices < 0) | (indices >= columns)).any():
        place = int(outside.argmax())
        cause = f"the column index {indices[place]}, in field {place + 1}, is outside the shape {rows} x {columns}"
        raise CoordinateError(f"{text.place(third.start)}: {cause}")
    if extra is not None:
        raise text.error(extra, "a .smtx file has three lines, and this is a fourth")
    return Entries([np.repeat(np.arange(rows), np.diff(pointers)), indices], None, (rows, columns))


def serialize(entries: Entries) -> Iterator[bytes]:
    """The text of a matrix's pattern."""
    (rows, columns), (height, width) = entries.coordinates, entries.shape
    require_memory("the row pointers of a .smtx file", 16 * height, "a .mtx file needs none")
    if (rows[1:] < rows[:-1]).any() or ((rows[1:] == rows[:-1]) & (columns[1:] < columns[:-1])).any():
        columns = columns[np.lexsort((columns, rows))]
    yield f"{height}, {width}, {len(rows)}\n0 ".encode()
    yield from format_rows([np.cumsum(np.bincount(rows, minlength=height))], end=b" ")
    yield b"\n"
    yield from format_rows([columns], end=b" ")
    yield b"\n"
