"""FROSTT's `.tns` files: on each line an entry's indices, then its value."""

import warnings
from collections.abc import Iterator

import numpy as np

from sparsa.io.contents import Entries, Request, shape_comment, zero_based
from sparsa.io.errors import AmbiguousFileWarning
from sparsa.io.formatting import format_rows
from sparsa.io.table import Column, Table
from sparsa.io.text import Text, counted

_LARGEST_RANK = 32


def parse(text: Text, request: Request) -> Entries:
    """A file's entries. Its indices start at one, unless one of them is zero."""
    first = next(text.lines(), None)
    start = len(text.data) if first is None else first.start
    shape = text.declared_shape(start)
    if shape is not None:
        rank = len(shape)
    elif first is not None:
        rank = len(first.content.split()) - 1
    else:
        raise text.error(None, "the file holds no entries, and no comment such as '# shape: 3 4 5'")
    if not 1 <= rank <= _LARGEST_RANK:
        found = counted(rank + 1, "field")
        raise text.error(
            first, f"expected 1 to {_LARGEST_RANK} indices and a value, with spaces between; found {found}"
        )
    names = [f"mode-{mode + 1} index" for mode in range(rank)]
    table = Table(text, start, [*(Column(name, "integer") for name in names), Column("value", request.number_kind)])
    *indices, values = table.read()
    has_zero = [bool((index == 0).any()) for index in indices]
    bases = request.bases(text.name, rank, default=int(not any(has_zero)))
    is_ambiguous = request.index_base is None and shape is None and any(has_zero) and not all(has_zero)
    shape = zero_based(table, indices, names, bases, shape)
    if is_ambiguous:
        each = tuple(int(not zero) for zero in has_zero)
        message = (
            f"{text.name}: only some modes use the index 0, and all were read as starting there; give an index base "
            f"of 0 to confirm that, or of {each} to start the other modes at 1"
        )
        warnings.warn(message, AmbiguousFileWarning, stacklevel=4)
    return Entries(indices, values, shape)


def serialize(entries: Entries) -> Iterator[bytes]:
    """The text of a tensor. The shape goes in a comment, which FROSTT's readers skip."""
    indices = [np.add(index, 1, dtype=np.int64) for index in entries.coordinates]
    yield shape_comment(entries.shape)
    yield from format_rows([*indices, np.ones(len(indices[0]), np.int8) if entries.values is None else entries.values])
