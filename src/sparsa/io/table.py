"""Reads columns of numbers from text, strictly and in bulk.

NumPy's C tokenizer reads the text a block at a time. It rejects what SciPy's reader lets through, such as
`1.5x` or an extra column. Only a block that it cannot read goes through Python, to name the line at fault.
"""

import contextlib
import io
import itertools
import re
import threading
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sparsa.errors import SparsaValueError
from sparsa.io.text import COMMENT_MARK, Line, Text, counted, quoted, uncommented
from sparsa.system.forks import hold_across_forks

# A "number" column is int64 if all of it is written as integers, and otherwise float64.
Kind = Literal["integer", "unsigned", "real", "number", "ignored"]
Columns = list[NDArray[Any]]
DTYPES: dict[Kind, str] = {"integer": "i8", "unsigned": "u8", "real": "f8", "number": "i8", "ignored": "S1"}

_BLOCK_BYTES = 1 << 20
_EXACT_IN_FLOAT = 2**53
_COMMENT_LINE = re.compile(rb'^[ \t"]*+' + COMMENT_MARK + rb"[^\n]*", re.MULTILINE)
# Inside quotes, the characters that end a cell are hidden behind control characters.
_SPECIAL, _HIDDEN = b"#%,;| \t", bytes(range(0x10, 0x17))
_FORTRAN_EXPONENTS = bytes.maketrans(b"dD", b"ee")
_NUMBER = re.compile(r"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:[ed][+-]?\d++)?|inf|infinity|nan)", re.IGNORECASE | re.ASCII)
_NUMPY_TRUNCATES = np.lib.NumpyVersion(np.__version__) < "2.3.0"
_FILTERS_LOCK = threading.RLock()  # the filters of warnings are shared by all threads
hold_across_forks(_FILTERS_LOCK)


class Column(NamedTuple):
    """What a column holds, and what errors call it."""

    name: str
    kind: Kind


class Dialect(NamedTuple):
    """How cells are written. With no delimiter, any run of spaces and tabs separates them."""

    delimiter: str | None = None
    has_quotes: bool = False
    has_decimal_comma: bool = False
    rewrite: Callable[[bytes], bytes] | None = None  # turns a block's lines into rows of cells, one for one


PLAIN = Dialect()


def is_number(word: str) -> bool:
    """Whether a cell is a number in C's or Fortran's notation."""
    return _NUMBER.fullmatch(word) is not None


def line_blocks(data: bytearray, start: int) -> Iterator[tuple[int, bytes]]:
    """Cuts the bytes from `start` on into blocks of whole lines, each with its offset."""
    while start < len(data):
        end = data.find(b"\n", start + _BLOCK_BYTES) + 1 or len(data)
        yield start, bytes(data[start:end])
        start = end


def load_strictly(lines: Iterable[Any], dtype: DTypeLike, delimiter: str | None = None) -> NDArray[Any] | None:
    """What NumPy's tokenizer reads, or None if a cell does not suit its type."""
    with contextlib.suppress(ValueError), contextlib.ExitStack() as stack:
        if _NUMPY_TRUNCATES:  # it takes 2.5 for the integer 2, with only a warning that is hidden by default
            stack.enter_context(_FILTERS_LOCK)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("error", r"loadtxt\(\): Parsing an integer via a float", DeprecationWarning)
        return np.loadtxt(lines, dtype, None, delimiter, ndmin=1, encoding="latin-1")
    return None


def _hint(word: str) -> str:
    """What may keep a cell that looks like a number from being one."""
    if odd := [letter for letter in word if not letter.isascii() and not letter.isalpha()]:
        return f"; it holds the character U+{ord(odd[0]):04X} {unicodedata.name(odd[0], '')}".rstrip()
    return "; write numbers with a decimal point and no separators" if re.fullmatch(r"[-+\d,._' ]+", word) else ""


def parse_cell(word: str, column: Column) -> int | float:
    """One cell's value, exactly. The `ValueError` says what is wrong with it."""
    if not word:
        raise ValueError(f"the {column.name} is missing")
    if not is_number(word):
        wanted = "a whole number" if column.kind in ("integer", "unsigned") else "a number"
        raise ValueError(f"the {column.name} {quoted(word)} is not {wanted}{_hint(word)}")
    plain = word.lower().replace("d", "e")
    if column.kind == "real":
        return float(plain)
    limits = np.iinfo(DTYPES[column.kind])
    if column.kind == "number":
        is_integer = re.fullmatch(r"[+-]?\d{1,19}", word) and limits.min <= int(word) <= limits.max
        return int(word) if is_integer else float(plain)
    try:
        value = Decimal(plain)
    except InvalidOperation:
        value = Decimal("nan")
    if not value.is_finite() or value != value.to_integral_value():
        raise ValueError(f"the {column.name} {quoted(word)} is not a whole number")
    if not limits.min <= value <= limits.max:
        raise ValueError(f"the {column.name} {quoted(word)} does not fit in {limits.dtype}")
    return int(value)


@dataclass(frozen=True)
class Table:
    """The rest of a file, from the line at the offset `start`, as rows with the same columns."""

    text: Text
    start: int
    columns: Sequence[Column]
    dialect: Dialect = PLAIN

    def read(self) -> Columns:
        """One array for each column."""
        self.text.read_rest()
        dtypes = [DTYPES[column.kind] for column in self.columns]
        parts = [[np.empty(0, dtype) for dtype in dtypes]]
        for offset, block in line_blocks(self.text.data, self.start):
            block = self._uncommented(offset, block)
            arrays = self._load(block, dtypes) or self._load_untidy(block, dtypes) or self._parse(offset, block)
            dtypes = [np.promote_types(dtype, array.dtype).str for dtype, array in zip(dtypes, arrays)]
            parts.append(arrays)
        return [np.concatenate(column) for column in zip(*parts)]

    def read_promised(self, header: Line, count: int, fast: Callable[[], Columns | None] = lambda: None) -> Columns:
        """As `read`, where a header gives the number of rows. `fast` is tried first, and may decline with None."""
        promise = counted(count, "entry", "entries")
        self.text.read_promised(header, promise, count * len(self.columns))
        arrays = fast() or self.read()
        if (found := len(arrays[0])) < count:
            raise self.text.error(header, f"the header promises {promise}, and the file ends after {found}")
        if found > count:
            raise self.error(count, f"the header promises {promise}, and the file holds {found}")
        return arrays

    def error(self, row: int, cause: str, kind: type[SparsaValueError] = SparsaValueError) -> SparsaValueError:
        """An error about the line that holds a row."""
        lines = (
            (offset, number)
            for offset, block in line_blocks(self.text.data, self.start)
            for number, line in enumerate(self._tidied(self._uncommented(offset, block)).split(b"\n"))
            if line.decode("latin-1").strip()
        )
        return kind(f"{self.text.place(*next(itertools.islice(lines, row, None), (self.start, 0)))}: {cause}")

    def _uncommented(self, offset: int, block: bytes) -> bytes:
        """A block without its comments and quotes. This and `_tidied` keep every line in its place."""
        if self.dialect.rewrite is not None:
            block = self.dialect.rewrite(block)
        if self.dialect.has_quotes and b'"' in block:
            block = self._unquoted(offset, _COMMENT_LINE.sub(b"", block) if b"#" in block or b"%" in block else block)
        block = uncommented(block)
        return block.replace(b",", b".") if self.dialect.has_decimal_comma else block

    def _unquoted(self, offset: int, block: bytes) -> bytes:
        codes = np.frombuffer(block + b"\n", np.uint8).copy()
        inside = np.logical_xor.accumulate(codes == ord('"'))
        if (open_ends := inside & (codes == ord("\n"))).any():
            place = self.text.place(offset, block.count(b"\n", 0, int(open_ends.argmax())))
            raise SparsaValueError(f"{place}: a quote is not closed")
        for special in ("#%" + (self.dialect.delimiter or " \t")).encode():
            codes[inside & (codes == special)] = _HIDDEN[_SPECIAL.index(special)]
        return codes[:-1].tobytes().replace(b'"', b"")

    def _tidied(self, block: bytes) -> bytes:
        """A block without the empty rows and trailing empty cells that spreadsheets leave."""
        if self.dialect.delimiter is None:
            return block
        padding = b" \t" + self.dialect.delimiter.encode()
        return b"\n".join(map(bytes.rstrip, block.split(b"\n"), itertools.repeat(padding)))

    def _load(self, block: bytes, dtypes: Sequence[str]) -> Columns | None:
        row = np.dtype([(str(number), dtype) for number, dtype in enumerate(dtypes)])
        if not block or block.isspace():
            return [np.empty(0, dtype) for dtype in dtypes]
        if not re.search(rb"[!-~]", block):  # NumPy takes more bytes for spaces, and warns if it finds no row
            return None
        rows = load_strictly(io.BytesIO(block), row, self.dialect.delimiter)
        return None if rows is None else [rows[str(number)] for number in range(len(dtypes))]

    def _load_untidy(self, block: bytes, dtypes: Sequence[str]) -> Columns | None:
        block = self._tidied(block).translate(_FORTRAN_EXPONENTS)
        widened = ["f8" if column.kind == "number" else dtype for column, dtype in zip(self.columns, dtypes)]
        if arrays := self._load(block, dtypes) or self._load(block, widened):
            return arrays
        # `numpy.savetxt` and spreadsheets write integers as floats.
        arrays = self._load(block, ["S1" if column.kind == "ignored" else "f8" for column in self.columns])
        if arrays is None:
            return None
        for number, (column, array) in enumerate(zip(self.columns, arrays)):
            if column.kind == "number" and np.any(abs(array) >= _EXACT_IN_FLOAT) and np.dtype(dtypes[number]) != "f8":
                return None
            if column.kind in ("integer", "unsigned"):
                least = 0 if column.kind == "unsigned" else 1 - _EXACT_IN_FLOAT
                if not np.all((array >= least) & (array < _EXACT_IN_FLOAT) & (array == np.floor(array))):
                    return None
                arrays[number] = array.astype(dtypes[number])
        return arrays

    def _parse(self, offset: int, block: bytes) -> Columns:
        values: list[list[int | float]] = [[] for _ in self.columns]
        revealed = str.maketrans(_HIDDEN.decode(), _SPECIAL.decode())
        for number, line in enumerate(block.decode().split("\n")):
            cells = [cell.translate(revealed).strip() for cell in line.split(self.dialect.delimiter)]
            if not any(cells):
                continue
            while len(cells) > len(self.columns) and not cells[-1]:
                cells.pop()
            try:
                if len(cells) != len(self.columns) and not self._lacks_only_ignored(len(cells)):
                    names = ", ".join(column.name for column in self.columns[:8])
                    raise ValueError(f"expected {counted(len(self.columns), 'field')} ({names}), found {len(cells)}")
                for column, cell, parsed in zip(self.columns, cells, values):
                    if column.kind != "ignored":
                        parsed.append(parse_cell(cell, column))
            except ValueError as error:
                is_last = not self.text.data.endswith(b"\n") and offset + len(block) >= len(self.text.data)
                is_cut = is_last and number == block.count(b"\n") and len(cells) < len(self.columns)
                hint = "; the file ends there, and may be truncated" if is_cut else ""
                raise SparsaValueError(f"{self.text.place(offset, number)}: {error}{hint}") from None
        dtypes = ["f8" if float in map(type, parsed) else DTYPES[c.kind] for c, parsed in zip(self.columns, values)]
        return [np.array(parsed, dtype) for parsed, dtype in zip(values, dtypes)]

    def _lacks_only_ignored(self, count: int) -> bool:
        is_ignored = [column.kind == "ignored" for column in self.columns]
        # With no delimiter, an empty cell shifts those after it. That is harmless only if none of them is read.
        first = count if self.dialect.delimiter else min(count, [*is_ignored, True].index(True))
        return count < len(is_ignored) and all(is_ignored[first:])
