"""FROSTT's `.tns` files: on each line an entry's indices, then its value."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsa.io.contents import Entries, Request, shape_comment, zero_based
from sparsa.io.edges import roles
from sparsa.io.edges.preamble import comments_as_wide
from sparsa.io.formatting import format_rows
from sparsa.io.table import Column, Table
from sparsa.io.text import Line, Text, counted

LARGEST_RANK = 32


class Header(NamedTuple):
    """What a file says before its entries. `promise` is the line that counts them, and their number."""

    start: int
    shape: tuple[int, ...] | None = None
    promise: tuple[Line, int] | None = None
    names: Sequence[str] = ()


def _names_in_comment(text: Text, request: Request, first: Line) -> Sequence[str]:
    """The names in a comment above the first line, if they put the value or the indices out of their usual places."""
    for line, names in comments_as_wide(text, first):
        indices, value, is_sure = roles.tensor_columns(names)
        if (*indices, value) == tuple(range(len(names))):
            continue
        if is_sure or request.header:
            return names
        if request.header is None and (value is None or names[value].lower() != "data"):  # "data" is common in prose
            choices = "header=True if it does, or header=False if the value comes last"
            raise text.ambiguity(line, f"this comment may name the columns; pass {choices}")
    return ()


def _read_header(text: Text, request: Request) -> Header:
    """A shape comment, or a line with the rank and perhaps the number of entries, and then a line of sizes.

    With `header=True`, the first line holds names, or the sizes and perhaps the number of entries.
    """
    lines = list(itertools.islice(text.lines(), 3))
    words = [line.content.split() for line in lines]
    widths = [len(line) for line in words]
    # Entries all have one width, so lines of these widths cannot be entries.
    if len(lines) == 3 and widths[0] <= 2 and words[0][:1] == [str(widths[1])] and widths[2] == widths[1] + 1:
        count = (lines[0], text.sizes(lines[0], words[0])[1]) if widths[0] == 2 else None
        return Header(lines[2].start, tuple(text.sizes(lines[1], words[1])), count)
    start = lines[0].start if lines else len(text.data)
    if not (request.header and lines):
        return Header(start, text.declared_shape(start))
    if not "".join(words[0][:1]).isdecimal():
        return Header(lines[0].end + 1, text.declared_shape(start), names=words[0])
    sizes = text.sizes(lines[0], words[0])
    if widths[1:2] == widths[:1]:
        return Header(lines[1].start, tuple(sizes[:-1]), (lines[0], sizes[-1]))
    return Header(lines[0].end + 1, tuple(sizes))


def _could_be_sizes(line: Line, indices: Sequence[NDArray[Any]]) -> bool:
    """Whether the first entry could be the shape of the others, and their number."""
    words = line.content.split()
    is_count = len(indices[0]) > 2 and words[-1] == str(len(indices[0]) - 1)
    return is_count and all(word.isdecimal() for word in words) and all(index[0] == index.max() for index in indices)


def read_entries(text: Text, request: Request, header: Header) -> Entries:
    """The entries that follow a header. Indices start at one, unless every mode holds a zero."""
    first = next(text.lines(header.start), None)
    if first is not None and len(header.names) == len(first.content.split()) > 1:
        modes, value, _ = roles.tensor_columns(header.names)
        if header.shape is not None and len(header.shape) != len(modes):
            raise text.error(None, f"its header names {counted(len(modes), 'index', 'indices')}, unlike its shape")
    elif header.shape is not None:
        modes, value = tuple(range(len(header.shape))), len(header.shape)
    elif first is not None:
        value = len(first.content.split()) - 1
        modes = tuple(range(value))
    else:
        raise text.error(None, "the file holds no entries, and no comment such as '# shape: 3 4 5'")
    rank = len(modes)
    if not 1 <= rank <= LARGEST_RANK:
        found = counted(rank + 1, "field")
        raise text.error(first, f"expected 1 to {LARGEST_RANK} indices and a value, with spaces between; found {found}")
    names = [f"mode-{mode + 1} index" for mode in range(rank)]
    columns = [Column("value", request.number_kind)] * (rank + (value is not None))
    for number, name in zip(modes, names):
        columns[number] = Column(name, "integer")
    table = Table(text, header.start, columns)
    arrays = table.read() if header.promise is None else table.read_promised(*header.promise)
    indices, values = [arrays[number] for number in modes], None if value is None else arrays[value]
    if request.header is None and header.shape is None and first is not None and _could_be_sizes(first, indices):
        choices = "header=True if it holds the sizes and the number of entries, or header=False if it is an entry"
        raise text.ambiguity(first, f"this line could be a header; pass {choices}")
    has_zero = [bool((index == 0).any()) for index in indices]
    bases = request.bases(text.name, rank, default=int(not any(has_zero)))
    if request.index_base is None and any(has_zero) and not all(has_zero):
        each = tuple(int(not zero) for zero in has_zero)
        choices = f"index_base=0 if all start at 0, or index_base={each} if the others start at 1"
        raise text.ambiguity(None, f"only some modes use the index 0; pass {choices}")
    return Entries(indices, values, zero_based(table, indices, names, bases, header.shape))


def parse(text: Text, request: Request) -> Entries:
    """A file's entries."""
    plain = _read_header(text, request._replace(header=None))
    first = next(text.lines(plain.start), None)
    if (
        first is not None
        and first.content[:1] in "+-.0123456789"
        and (names := _names_in_comment(text, request, first))
    ):
        # The comment is the header, so `header=True` says nothing of the first line.
        return read_entries(
            text, request._replace(header=None) if request.header else request, plain._replace(names=names)
        )
    return read_entries(text, request, _read_header(text, request))


def serialize(entries: Entries) -> Iterator[bytes]:
    """The text of a tensor. The shape goes in a comment, which FROSTT's readers skip."""
    indices = [np.add(index, 1, dtype=np.int64) for index in entries.coordinates]
    yield shape_comment(entries.shape)
    yield from format_rows([*indices, np.ones(len(indices[0]), np.int8) if entries.values is None else entries.values])
