"""Reads a file as blocks of checked rows, in bounded memory."""

import contextlib
import functools
import itertools
import re
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sparsa.compiler.formats.levels import Array
from sparsa.errors import SparsaValueError
from sparsa.io.contents import checked_cast
from sparsa.io.file_errors import AmbiguousFileError
from sparsa.io.libsvm.header import Choice, Header, split_header
from sparsa.io.libsvm.lines import NO_FIELD, NO_QUERY, parse_line
from sparsa.io.libsvm.tokenizer import Tokenizer, Tokens
from sparsa.io.memory import naming_memory_errors
from sparsa.io.read_ahead import mapped
from sparsa.io.row_buffers import Rows, index_dtype, sort_rows
from sparsa.io.scanner import PADDING, count_lines
from sparsa.io.streams import open_unpacked
from sparsa.io.text import counted, decoded, place, whole_lines

BLOCK_BYTES = 1 << 19
_EXACT_IN_FLOAT = 2**53
# A label and a bare id, on a line whose other features have values.
_TABBED_LABELS = re.compile(rb"^[ \t]*[^\s:,#]+\t+[0-9]+[ \t][^\n#:]*:", re.MULTILINE)


@dataclass(frozen=True)
class Request:
    """What to take from each line. Where labels are optional, a missing one is NaN."""

    dtype: np.dtype[Any]
    labels: Literal["one", "many", "optional"] = "one"
    queries: bool = False
    fields: bool = False
    header: Choice = "auto"
    bare_ids: bool = False


@dataclass(frozen=True)
class Block:
    """Rows with their ids as written."""

    rows: Rows
    least: int  # of the ids; 1 if there are none
    greatest: int  # -1 if there are none
    header: Header | None
    place_of_row: Callable[[int], str]

    def place_of_entry(self, entry: int) -> str:
        return self.place_of_row(_row_of(self.rows.offsets, entry))


def _row_of(offsets: Array, entry: int) -> int:
    return int(np.searchsorted(offsets, entry, "right")) - 1


def _labels(tokens: Tokens, request: Request, place_of_row: Callable[[int], str]) -> Array:
    if request.labels == "many":
        labels, bounds = tokens.labels.tolist(), itertools.pairwise([0, *tokens.label_ends.tolist()])
        return np.fromiter((tuple(labels[start:end]) for start, end in bounds), object, len(tokens.starts))
    counts = tokens.label_ends.copy()
    counts[1:] -= tokens.label_ends[:-1]
    if (wrong := counts > 1 if request.labels == "optional" else counts != 1).any():
        row = int(wrong.argmax())
        found = f"it has {counts[row]} labels" if counts[row] else "the label is missing"
        advice = "only multilabel=True allows that" if request.labels == "one" else "a classifier takes one"
        raise SparsaValueError(f"{place_of_row(row)}: {found}; {advice}")
    column = np.full(len(counts), np.nan)
    column[counts == 1] = tokens.labels
    return column


def _block(tokens: Tokens, request: Request, header: Header | None, place_of: Callable[[int], str]) -> Block:
    starts = tokens.starts.copy()

    def place_of_row(row: int) -> str:
        return place_of(int(starts[row]))

    labels, queries = _labels(tokens, request, place_of_row), tokens.queries.copy() if request.queries else None
    if queries is not None and (absent := queries == NO_QUERY).any():
        raise SparsaValueError(f"{place_of_row(int(absent.argmax()))}: it has no qid, which query_id=True needs")
    rows = Rows(np.concatenate([[0], tokens.entry_ends]), tokens.ids, tokens.values, labels, queries, tokens.fields)
    if rows.fields is not None and (absent := rows.fields == NO_FIELD).any():
        row = _row_of(rows.offsets, int(absent.argmax()))
        raise SparsaValueError(f"{place_of_row(row)}: fields=True needs each feature as field:id:value")
    if not tokens.is_ordered:
        rows = sort_rows(rows, sum_repeats=not request.fields)

    assert rows.values is not None
    values, lost = checked_cast(rows.values, request.dtype)
    is_integer = request.dtype.kind in "iu"
    if (lost := lost | (abs(rows.values) >= _EXACT_IN_FLOAT) if is_integer else lost).any():
        entry = int(lost.argmax())
        cause = f"the value {rows.values[entry]} of id {rows.ids[entry]} cannot be read into {request.dtype}"
        raise SparsaValueError(f"{place_of_row(_row_of(rows.offsets, entry))}: {cause}")
    least, greatest = int(rows.ids.min(initial=1)), int(rows.ids.max(initial=-1))
    fields = None if rows.fields is None else rows.fields.copy()
    owned = Rows(rows.offsets, rows.ids.astype(index_dtype(greatest)), values, labels, queries, fields)
    return Block(owned, least, greatest, header, place_of_row)


def _numbered(texts: Iterator[bytes]) -> Iterator[tuple[bytes, int]]:
    """At least one text, each with the number of its first line."""
    line = 1
    for text in itertools.chain([next(texts, b"\n" + PADDING)], texts):
        yield text, line
        line += count_lines(np.frombuffer(text, np.uint8))


def _check_bare_ids(text: bytes, request: Request, place_of: Callable[[int], str]) -> None:
    """Refuses ids with no value unless they are expected. A table, a row's weight or a cut-off line looks the same."""
    if request.labels == "many" and (found := _TABBED_LABELS.search(text)):
        cause = "numbers with tabs between them could be labels or ids; put commas between labels"
        raise SparsaValueError(f"{place_of(found.start())}: {cause}")
    if not request.bare_ids:
        line = next(line for line in re.finditer(rb".+", text) if (example := parse_line(line[0])) and example.bare)
        cause = "a number here is not id:value, so this may be a table, a row's weight or a line that was cut off"
        raise AmbiguousFileError(f"{place_of(line.start())}: {cause}; if an id alone means 1, pass bare_ids=True")


def _miscount(header: Header, request: Request, found: int | str) -> SparsaValueError:
    doubt = "; if this line is a row, pass bare_ids=True and header=False" if request.header == "auto" else ""
    promise = f"the header promises {counted(header.rows, 'row')}, and the file holds {found}"
    return SparsaValueError(f"{header.place}: {promise}{doubt}")


def read_blocks(name: str, request: Request, threads: int = 1) -> Generator[Block, None, None]:
    """The blocks of one file. There is at least one, which may have no rows."""
    own, rows = threading.local(), 0

    def parse(numbered: tuple[bytes, int]) -> Block:
        if not hasattr(own, "tokenizer"):
            own.tokenizer = Tokenizer(request.fields)
        place_of = functools.partial(place, name, numbered[0], first_line=numbered[1])
        tokens = own.tokenizer.read(numbered[0], place_of)
        if tokens.bare:
            _check_bare_ids(numbered[0], request, place_of)
        return _block(tokens, request, header, place_of)

    with naming_memory_errors(name), open_unpacked(name) as stream:
        texts = whole_lines(name, decoded(stream, BLOCK_BYTES), PADDING)
        header, texts = split_header(name, texts, request.header, request.bare_ids)
        with contextlib.closing(mapped(parse, _numbered(texts), threads)) as blocks:
            for block in blocks:
                rows += len(block.rows)
                if header is not None and rows > header.rows:
                    raise _miscount(header, request, "more")
                yield block
    if header is not None and rows < header.rows:
        raise _miscount(header, request, rows)
