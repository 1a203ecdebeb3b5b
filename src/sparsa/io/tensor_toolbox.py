"""What the Tensor Toolbox's `export_data` writes: a type, a rank, sizes, and then a tensor's entries or values."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsa.io import frostt
from sparsa.io.contents import Entries, Request
from sparsa.io.table import Column, Table
from sparsa.io.text import Text, counted

_UNREAD = {
    "ktensor": "a ktensor is a list of factors; export its full tensor instead",
    "matrix": "MATLAB lists a matrix by columns and pyttb by rows; export it as a tensor, which both list alike",
}


def has_banner(text: Text) -> bool:
    """Whether a file starts with a type and a rank."""
    words = (line.content.lower() for line in text.lines())
    return next(words, "") in ("sptensor", "tensor", *_UNREAD) and next(words, "").isdecimal()


def parse(text: Text, request: Request) -> Entries | NDArray[Any]:
    """The entries of an `sptensor`, or the array of a `tensor`."""
    type = next(text.lines()).content.lower()
    length = 4 if type == "sptensor" else 3
    lines = list(itertools.islice(text.lines(), length))
    if type in _UNREAD:
        raise text.error(lines[0], _UNREAD[type])
    if len(lines) < length:
        raise text.error(None, "the file ends inside its header")
    [rank] = text.sizes(lines[1], [lines[1].content])
    shape = tuple(text.sizes(lines[2], lines[2].content.split()))
    if len(shape) != rank:
        raise text.error(lines[2], f"expected {counted(rank, 'size')}, found {len(shape)}")
    if not 1 <= rank <= frostt.LARGEST_RANK:
        raise text.error(lines[1], f"the rank must be from 1 to {frostt.LARGEST_RANK}")
    if type == "sptensor":
        [count] = text.sizes(lines[3], [lines[3].content])
        return frostt.read_entries(text, request, frostt.Header(lines[3].end + 1, shape, (lines[3], count)))
    if math.prod(max(size, 1) for size in shape) > 2**56:
        raise text.error(lines[2], "this shape is too large for an array")
    table = Table(text, lines[2].end + 1, [Column("value", request.number_kind)])
    [values] = table.read_promised(lines[2], math.prod(shape))
    return np.ascontiguousarray(values.reshape(shape, order="F"))
