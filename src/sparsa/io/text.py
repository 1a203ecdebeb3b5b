"""A text file's contents as UTF-8, and errors that point at its lines."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparsa.errors import SparsaValueError
from sparsa.io.file_errors import AmbiguousFileError
from sparsa.io.memory import require_room
from sparsa.storage.checks import LARGEST_SIZE

_PIECE_BYTES = 1 << 20
_BYTES_TO_PARSE_A_BYTE = 16  # of one line, whose words become Python objects
_BYTES_TO_PARSE_A_LINE = 48  # two int64 columns, and the copies that joining and sorting them take
_BYTES_OF_A_LONG_NUMBER = 32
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


def decoded(
    stream: io.BufferedReader, size: int, encoding: str | None = None, errors: str = "replace"
) -> Iterator[bytes]:
    """Text, by default in UTF-8, -16 or -32, as UTF-8 with `\\n` line ends, read `size` bytes at a time."""
    encoding = encoding or json.detect_encoding(stream.peek(4))
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), translate=True)
    while piece := stream.read(size):
        # Decoding would leave such a piece as it is, and add a tenth to the time of reading LIBSVM text.
        is_plain = encoding == "utf-8" and piece.isascii() and b"\r" not in piece and decoder.getstate() == (b"", 0)
        if piece := piece if is_plain else decoder.decode(piece).encode():
            yield piece
    if piece := decoder.decode(b"", final=True).encode():
        yield piece


def _check_long_line(name: str, length: int, last_piece: bytes) -> None:
    if b"\0" * 64 in last_piece:
        raise SparsaValueError(f"{name}: this is not a text file")
    require_room(f"{name}: reading one of its lines", _BYTES_TO_PARSE_A_BYTE * length)


def whole_lines(name: str, pieces: Iterator[bytes], padding: bytes) -> Iterator[bytes]:
    """Cuts decoded text into runs of whole lines. Each ends in `\\n` and then `padding`."""
    held: list[bytes] = []
    for piece in pieces:
        if cut := piece.rfind(b"\n") + 1:
            yield b"".join([*held, memoryview(piece)[:cut], padding])
            held = [piece[cut:]]
        else:
            held.append(piece)
            _check_long_line(name, len(held) * len(piece), piece)
    if last := b"".join(held):
        yield last + b"\n" + padding


def place(name: str, data: bytes | bytearray, offset: int, first_line: int = 1) -> str:
    """Names a file, and gives the number and text of the line at `offset`."""
    start = data.rfind(b"\n", 0, offset) + 1
    content = data[start : start + 1000].partition(b"\n")[0].decode(errors="replace")
    number = data.count(b"\n", 0, start) + first_line
    return f"{name}, line {number} ({quoted(content)})"


class Text:
    """A file as UTF-8 bytes with `\\n` line ends.

    `data` grows on demand, so that a header is checked before the rest is unpacked: `lines` reads as far as it is
    asked to, and `read_rest` to the end.
    """

    def __init__(self, name: str, stream: io.BufferedReader) -> None:
        self.name, self.data = name, bytearray()
        self._pieces = decoded(stream, _PIECE_BYTES)
        self._lines = 0
        self._lines_end = 0  # the offset past the last line that is known to be whole

    def _read_piece(self) -> bytes:
        """Appends the next piece to `data`, and returns it. It is empty at the end of the file."""
        piece = next(self._pieces, b"")
        self.data += piece
        if not piece:
            self._lines_end = len(self.data)
        elif cut := piece.rfind(b"\n") + 1:
            self._lines_end = len(self.data) - len(piece) + cut
            self._lines += int(np.count_nonzero(np.frombuffer(piece, np.uint8) == ord("\n")))
        else:
            _check_long_line(self.name, len(self.data) - self._lines_end, piece)
        need = 2 * len(self.data) + _BYTES_TO_PARSE_A_LINE * self._lines
        require_room(f"{self.name}: unpacking and reading its first {self._lines:,} lines", need, held=len(self.data))
        return piece

    def lines(self, start: int = 0) -> Iterator[Line]:
        """The lines with content, from the offset `start` on. For headers: tables are read in bulk."""
        while True:
            end = self._lines_end
            if match := _CONTENT.search(self.data, start, end):
                start = match.end()
                yield Line(match.start(), start, uncommented(match[1]).decode().strip())
            elif self._read_piece() or self._lines_end > end:
                start = max(start, end)
            else:
                return

    def head(self) -> bytes:
        """The comments and blank lines at the top, and the first line with content."""
        first = next(self.lines(), None)
        return bytes(self.data[: None if first is None else first.end])

    def read_rest(self) -> None:
        """Reads to the end of the file."""
        while self._read_piece():
            pass

    def read_promised(self, header: Line, promise: str, numbers: int) -> None:
        """As `read_rest`, where a header promises so many numbers. It stops soon after the file proves to hold more."""
        require_room(f"{self.place(header.start)}: the {promise} promised", 8 * numbers)
        words = 0
        while piece := self._read_piece():
            # Counting words is slow, so it starts only where the promised ones would have ended.
            if (start := len(self.data) - len(piece)) > header.end + _BYTES_OF_A_LONG_NUMBER * numbers:
                line_start = self.data.rfind(b"\n", 0, start) + 1
                is_in_comment = any(self.data.find(mark, line_start, start) >= 0 for mark in b"#%")
                words += len(uncommented(b"#" * is_in_comment + piece).split()) - 1  # a word may span two pieces
                if words > numbers:
                    raise self.error(header, f"the header promises {promise}, and the file holds many more")

    def place(self, offset: int, lines_after: int = 0) -> str:
        """Names the file and a line: the one at `offset`, or one further down."""
        if lines_after:
            newlines = np.flatnonzero(np.frombuffer(self.data, np.uint8, offset=offset) == ord("\n"))
            offset += int(newlines[lines_after - 1]) + 1
        return place(self.name, self.data, offset)

    def error(self, line: Line | None, cause: str) -> SparsaValueError:
        """An error about one line, or about the whole file."""
        return SparsaValueError(f"{self.name if line is None else self.place(line.start)}: {cause}")

    def ambiguity(self, line: Line | None, cause: str) -> AmbiguousFileError:
        """As `error`, for a file that could mean two things. `cause` names the option that settles it."""
        return AmbiguousFileError(*self.error(line, cause).args)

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
