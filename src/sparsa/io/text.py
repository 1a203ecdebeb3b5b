"""A text file's contents in one encoding, and errors that point at its lines."""

import codecs
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparsa.errors import SparsaValueError
from sparsa.runtime.settings import require_memory
from sparsa.storage.checks import LARGEST_SIZE

_END_OF_FILE = b"\x1a"  # the mark of DOS programs
_BYTES_TO_PARSE_A_BYTE = 16
# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_TYPOGRAPHY = {"\ufeff": "", "\u200b": "", "\u00a0": " ", "\u2212": "-", "\u201c": '"', "\u201d": '"'}
# A spreadsheet's error value is a bad cell. Taken for a comment, it would silently drop its row.
ERROR_VALUES = b"N/A", b"DIV/0!", b"REF!", b"VALUE!", b"NAME?", b"NUM!", b"NULL!"
COMMENT_MARK = rb"[#%](?!" + b"|".join(map(re.escape, ERROR_VALUES)) + b")"
# A mark must follow a space or delimiter, or the cells "50%" and "1.#INF" would be read as 50 and 1.
_COMMENT = re.compile(COMMENT_MARK + rb"(?<![^\s,;|].)[^\n]*")
_CONTENT = re.compile(rb"^[^\S\n]*+(?!" + COMMENT_MARK + rb")(\S[^\n]*)", re.MULTILINE)
_SHAPE = re.compile(rb"^[^\S\n]*+[#%]++[ \t]*+shape[ \t]*+[:=]([\d \t,;x()\[\]]*+)$", re.MULTILINE | re.IGNORECASE)


class Line(NamedTuple):
    """A line that is neither blank nor a comment. `start` and `end` are byte offsets."""

    start: int
    end: int
    content: str  # without its indent and trailing comment


def counted(count: int, singular: str, plural: str = "") -> str:
    """A count and its noun, as in "1 entry" and "2 entries"."""
    return f"{count} {singular if count == 1 else plural or singular + 's'}"


def quoted(text: str) -> str:
    """A piece of a file, short and printable enough for a one-line message."""
    text = text.strip().replace("\t", " ")
    return repr(text if len(text) <= 60 else text[:57] + "...")


def uncommented(lines: bytes) -> bytes:
    """The same lines without their comments."""
    return _COMMENT.sub(b"", lines) if b"#" in lines or b"%" in lines else lines


def _encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows by the zero byte beside each ASCII character.
    if re.match(rb"(?:[^\0]\0){3}", data):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(?:\0[^\0]){3}", data) else None


def _as_utf8(name: str, pieces: Iterator[bytes]) -> Iterator[bytes]:
    piece = next(pieces, b"")
    if (encoding := _encoding(piece)) is None:
        yield piece
        yield from pieces
        return
    try:
        for text in codecs.iterdecode(itertools.chain([piece], pieces), encoding):
            yield text.encode()
    except UnicodeError as error:
        raise SparsaValueError(f"{name}: its text is damaged or cut off ({error})") from None


def _plain(data: bytes) -> bytes:
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not data.isascii():
        for typeset, plain in _TYPOGRAPHY.items():
            data = data.replace(typeset.encode(), plain.encode())
    return data


def whole_lines(name: str, pieces: Iterator[bytes], padding: bytes) -> Iterator[bytes]:
    """Cuts a stream into runs of whole lines, as `Text` would hold them. Each ends in `\\n` and then `padding`."""
    held: list[bytes | memoryview] = []
    for piece in _as_utf8(name, pieces):
        # A last `\r` may be half of a line end.
        if cut := piece.rfind(b"\n") + 1 or piece.rstrip(b"\r").rfind(b"\r") + 1:
            end = b"" if piece[cut - 1] == ord("\n") else b"\n"
            yield _plain(b"".join([*held, memoryview(piece)[:cut], end, padding]))
            held = [piece[cut:]]
        else:
            held.append(piece)
            if len(held) > 2 and b"\0" * 64 in piece:
                raise SparsaValueError(f"{name}: this is not a text file")
            require_memory(f"{name}: reading one of its lines", _BYTES_TO_PARSE_A_BYTE * len(held) * len(piece))
    if last := b"".join(held).removesuffix(_END_OF_FILE):
        yield _plain(last + b"\n" + padding)


def place(name: str, data: bytes, offset: int, first_line: int = 1) -> str:
    """Names a file, and gives the number and text of the line at `offset`."""
    start = data.rfind(b"\n", 0, offset) + 1
    content = data[start : start + 1000].partition(b"\n")[0].decode(errors="replace")
    number = data.count(b"\n", 0, start) + first_line
    return f"{name}, line {number} ({quoted(content)})"


class Text:
    """A file as UTF-8 bytes with `\\n` line ends. Comments may hold any bytes, since nothing decodes them."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self.data = _plain(b"".join(_as_utf8(name, iter([data])))).removesuffix(_END_OF_FILE)

    def lines(self, start: int = 0) -> Iterator[Line]:
        """The lines with content, from the offset `start` on. For headers: tables are read in bulk."""
        for match in _CONTENT.finditer(self.data, start):
            yield Line(match.start(), match.end(), uncommented(match[1]).decode(errors="replace").strip())

    def place(self, offset: int, lines_after: int = 0) -> str:
        """Names the file and a line: the one at `offset`, or one further down."""
        if lines_after:
            newlines = np.flatnonzero(np.frombuffer(self.data, np.uint8, offset=offset) == ord("\n"))
            offset += int(newlines[lines_after - 1]) + 1
        return place(self.name, self.data, offset)

    def error(self, line: Line | None, cause: str) -> SparsaValueError:
        """An error about one line, or about the whole file."""
        return SparsaValueError(f"{self.name if line is None else self.place(line.start)}: {cause}")

    def sizes(self, line: Line, words: list[str]) -> list[int]:
        """The words of a header line as counts."""
        for word in words:
            if not re.fullmatch(r"\+?[0-9]+", word):
                raise self.error(line, f"a size must be a whole number that is not negative, not {quoted(word)}")
            if len(word) > 40 or int(word) > LARGEST_SIZE:
                raise self.error(line, f"the size {quoted(word)} does not fit in 64 bits")
        return [int(word) for word in words]

    def declared_shape(self, end: int) -> tuple[int, ...] | None:
        """The shape in a comment such as `# shape: 3 4 5`, if there is one before the offset `end`."""
        match = _SHAPE.search(self.data, 0, end)
        if match is None:
            return None
        return tuple(self.sizes(Line(*match.span(), ""), re.findall(r"\d+", match[1].decode()))) or None
