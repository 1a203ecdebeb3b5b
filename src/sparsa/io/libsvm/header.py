"""Count headers. `3185 500 983` is one, unless bare ids let it be a label and two features."""

import itertools
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from sparsa.errors import SparsaValueError
from sparsa.io.file_errors import AmbiguousFileError
from sparsa.io.libsvm.tokenizer import Tokenizer
from sparsa.io.memory import require_room
from sparsa.io.scanner import PADDING
from sparsa.io.text import place

Choice = bool | Literal["auto"]
_SAMPLE_BYTES = 1 << 14
_BYTES_TO_TOKENIZE_A_BYTE = 40
_CONTENT = re.compile(rb"^[ \t]*+[^\s#][^\n]*+\n", re.MULTILINE)
_COUNTS = re.compile(rb"\s*+(\d{1,18})[ \t]++(\d{1,18})(?:[ \t]++\d{1,18})?[ \t]*+(?:#.*)?\n")


class Header(NamedTuple):
    rows: int
    features: int
    place: str


def _could_describe(header: Header, sample: bytes, is_whole: bool) -> bool:
    """Whether the lines that follow agree with the counts. A first number of 0 or 1 is taken for a label."""
    try:
        tokens = Tokenizer().read(sample + PADDING, str)
    except SparsaValueError:
        return False  # reading the file will say where
    rows = len(tokens.starts)
    if header.rows <= 1 or tokens.ids.max(initial=0) > header.features:
        return False
    # Above lines whose features all have values, counts that promise too many rows may head a file that was cut off.
    may_be_cut = len(tokens.ids) > 0 and not tokens.bare
    return rows == header.rows or (rows < header.rows and (may_be_cut or not is_whole))


def split_header(
    name: str, texts: Iterator[bytes], choice: Choice, bare_ids: bool
) -> tuple[Header | None, Iterator[bytes]]:
    """A file's header, and its runs of lines with a blank line in the header's place."""
    if choice is False:
        return None, texts
    head, line = bytearray(), None
    for text in texts:
        head += memoryview(text)[: -len(PADDING)]
        line = _CONTENT.search(head, line.start() if line else len(head) + len(PADDING) - len(text))
        if line and (len(head) > line.end() + _SAMPLE_BYTES or not _COUNTS.fullmatch(line[0])):
            break
        require_room(f"{name}: reading the comments at its top", _BYTES_TO_TOKENIZE_A_BYTE * len(head))
    header = None
    if line and (counts := _COUNTS.fullmatch(line[0])):
        header = Header(int(counts[1]), int(counts[2]), place(name, head, line.start()))
        end = head.find(b"\n", line.end() + _SAMPLE_BYTES) + 1
        if choice is True or (header.rows and not bare_ids):
            del head[line.start() : line.end() - 1]
        elif _could_describe(header, b"\n" + head[line.end() : end or None], is_whole=not end):
            choices = "header=True if it counts the rows and features, or header=False if it is a row"
            raise AmbiguousFileError(f"{header.place}: this line could be a header; pass {choices}")
        else:
            header = None
    elif choice is True:
        where = place(name, head, line.start()) if line else name
        raise SparsaValueError(f"{where}: expected a header with the numbers of rows and features, and perhaps labels")
    return header, itertools.chain([b"".join([head, PADDING])] if head else [], texts)
