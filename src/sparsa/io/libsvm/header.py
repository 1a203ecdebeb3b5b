"""Count headers. `3185 500 983` may be one, or a label and two ids with no values."""

import itertools
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from sparsa.errors import SparsaValueError
from sparsa.io.libsvm.tokenizer import Tokenizer
from sparsa.io.scanner import PADDING
from sparsa.io.text import place

Choice = bool | Literal["auto"]
_SAMPLE_BYTES = 1 << 14
_CONTENT = re.compile(rb"^[ \t]*+[^\s#][^\n]*+\n", re.MULTILINE)
_COUNTS = re.compile(rb"\s*+(\d{1,18})[ \t]++(\d{1,18})(?:[ \t]++(\d{1,18}))?[ \t]*+(?:#.*)?\n")


class Header(NamedTuple):
    rows: int
    features: int
    labels: int | None
    place: str


def _describes(header: Header, sample: bytes, is_whole: bool) -> bool:
    """Whether the counts are a header, to judge by the lines that follow."""
    try:
        tokens = Tokenizer().read(sample + PADDING, str)
    except SparsaValueError:
        return False  # reading the file will say where
    rows = len(tokens.starts)
    if len(tokens.ids) and not tokens.bare:
        return header.rows > 1 or (is_whole and rows == header.rows)
    if header.labels is None or not 0 < rows <= header.rows or (is_whole and rows != header.rows):
        return False
    greatest_label = tokens.labels.max(initial=0)
    return bool(header.rows - 1 > greatest_label <= header.labels and tokens.ids.max(initial=0) <= header.features)


def split_header(name: str, texts: Iterator[bytes], choice: Choice) -> tuple[Header | None, Iterator[bytes]]:
    """A file's header, and its runs of lines with a blank line in the header's place."""
    if choice is False:
        return None, texts
    head, line = b"", None
    for text in texts:
        head += text.removesuffix(PADDING)
        line = line or _CONTENT.search(head, len(head) + len(PADDING) - len(text))
        if line and (len(head) > line.end() + _SAMPLE_BYTES or not _COUNTS.fullmatch(line[0])):
            break
    header = None
    if line and (counts := _COUNTS.fullmatch(line[0])):
        labels = None if counts[3] is None else int(counts[3])
        header = Header(int(counts[1]), int(counts[2]), labels, place(name, head, line.start()))
        end = head.find(b"\n", line.end() + _SAMPLE_BYTES) + 1
        if choice is True or _describes(header, b"\n" + head[line.end() : end or None], is_whole=not end):
            head = head[: line.start()] + head[line.end() - 1 :]
        else:
            header = None
    elif choice is True:
        where = place(name, head, line.start()) if line else name
        raise SparsaValueError(f"{where}: expected a header with the numbers of rows and features, and perhaps labels")
    return header, itertools.chain([head + PADDING] if head else [], texts)
