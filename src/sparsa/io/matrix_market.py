"""Matrix Market files: matrices and vectors, as coordinates or arrays, with every field and symmetry."""

import io
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsa.io.contents import Entries, Request, first_mirrored, with_mirror_images, zero_based
from sparsa.io.formatting import format_rows
from sparsa.io.table import Column, Table, line_blocks
from sparsa.io.text import Line, Text, counted, quoted

# Blank lines and other comments may come before the banner.
BANNER = re.compile(rb"(?:[^\S\n]*+(?:[#%][^\n]*+)?\n)*?([^\S\n]*+%*+[ \t]*+MatrixMarket\b([^\n]*+))", re.IGNORECASE)
_FIELDS = {
    "real": [Column("value", "real")],
    "double": [Column("value", "real")],
    "integer": [Column("value", "integer")],
    "unsigned-integer": [Column("value", "unsigned")],
    "complex": [Column("real part", "real"), Column("imaginary part", "real")],
    "pattern": [],
}
_CHOICES = {
    "object": ("matrix", "vector"),
    "layout": ("coordinate", "array"),
    "field": tuple(_FIELDS),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}
_BYTES_WORTH_SCIPY = 1 << 22
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789E\t", b"000000000e ")
_PLAIN_CELLS = {"integer": rb"-?0{1,18}", "real": rb"-?(?:0++\.?0*+|\.0++)(?:e[+-]?0{1,3})?", "unsigned": rb"0{1,18}"}


class _Header(NamedTuple):
    layout: str
    field: str
    symmetry: str
    shape: tuple[int, ...]
    entries: int
    size_line: Line


def _read_banner(text: Text) -> tuple[Line, list[str]]:
    match = BANNER.match(text.head())
    if match is None:
        example = "%%MatrixMarket matrix coordinate real general"
        raise text.error(next(text.lines(), None), f"a Matrix Market file starts with a banner such as '{example}'")
    line = Line(*match.span(1), "")
    words = re.split(rb"[#%]", match[2])[0].decode().lower().split()
    if len(words) != len(_CHOICES):
        raise text.error(line, f"the banner needs 4 words ({', '.join(_CHOICES)}), and has {len(words)}")
    for word, (role, choices) in zip(words, _CHOICES.items()):
        if word not in choices:
            raise text.error(line, f"the {role} {quoted(word)} is not one of {', '.join(choices)}")
    if words[1:3] == ["array", "pattern"]:
        raise text.error(line, "an array lists only values, so its field cannot be pattern")
    if words[2:] == ["unsigned-integer", "skew-symmetric"]:
        raise text.error(line, "unsigned values cannot be skew-symmetric")
    return line, words


def _read_header(text: Text) -> _Header:
    banner, (kind, layout, field, symmetry) = _read_banner(text)
    names = (["rows", "columns"] if kind == "matrix" else ["length"]) + ["entries"] * (layout == "coordinate")
    line = next(text.lines(banner.end), None)
    if line is None:
        raise text.error(None, f"the file ends before its size line ({', '.join(names)})")
    if len(words := line.content.split()) != len(names):
        raise text.error(line, f"expected {counted(len(names), 'size')} ({', '.join(names)}), found {len(words)}")
    sizes = text.sizes(line, words)
    shape = tuple(sizes[: 2 if kind == "matrix" else 1])
    if symmetry != "general" and shape != (shape[0], shape[0]):
        raise text.error(line, f"only a square matrix can be {symmetry}")
    if layout == "coordinate":
        count = sizes[-1]
    elif symmetry == "general":
        count = math.prod(shape)
    else:
        count = shape[0] * (shape[0] + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    return _Header(layout, field, symmetry, shape, count, line)


def _read_with_scipy(table: Table, header: _Header) -> list[NDArray[Any]] | None:
    """The columns of a large, tidy file, by SciPy's threaded reader; None for any other file.

    That reader takes `1.5x` for 1.5, skips extra columns and can crash on stray bytes, so it sees only lines
    known to be well formed. With all digits alike a file has few distinct lines, which are quick to check.
    """
    data, start = table.text.data, table.start
    if header.layout != "coordinate" or len(header.shape) != 2 or len(data) < _BYTES_WORTH_SCIPY:
        return None
    if 4 * header.entries > len(data):  # it allocates whatever the header promises
        return None
    plain = re.compile(rb" *+(?:" + rb" ++".join(_PLAIN_CELLS[column.kind] for column in table.columns) + rb" *+)?")
    checked: set[bytes] = set()
    for _, block in line_blocks(data, start):
        forms = set(block.translate(_DIGITS_AS_ZEROS).split(b"\n")) - checked
        if not all(map(plain.fullmatch, forms)):
            return None
        checked |= forms
    import scipy.io

    field = "real" if header.field == "double" else header.field
    lead = f"%%MatrixMarket matrix coordinate {field} general\n{header.shape[0]} {header.shape[1]} {header.entries}\n"
    try:
        matrix = scipy.io.mmread(io.BytesIO(b"".join([lead.encode(), memoryview(data)[start:], b"\n"])), spmatrix=False)
    except (ValueError, OverflowError):
        return None
    values = [matrix.data.real, matrix.data.imag] if field == "complex" else [matrix.data][: len(_FIELDS[field])]
    return [*(index + 1 for index in matrix.coords), *values]


def _mirrored(values: NDArray[Any], symmetry: str) -> NDArray[Any]:
    return -values if symmetry == "skew-symmetric" else values.conj() if symmetry == "hermitian" else values


def _check_negation(table: Table, symmetry: str, values: Any) -> None:
    if symmetry == "skew-symmetric" and values.dtype == np.int64 and (wrong := values == np.iinfo(np.int64).min).any():
        raise table.error(int(wrong.argmax()), "the negative of this value does not fit in int64")


def _dense(table: Table, header: _Header, values: NDArray[Any]) -> NDArray[Any]:
    if header.symmetry == "general":
        if math.prod(max(size, 1) for size in header.shape) > 2**56:
            raise table.text.error(header.size_line, "this shape is too large for an array")
        return np.ascontiguousarray(values.reshape(header.shape, order="F"))
    columns, rows = np.triu_indices(header.shape[0], int(header.symmetry == "skew-symmetric"))
    _check_negation(table, header.symmetry, values)
    array = np.zeros(header.shape, values.dtype)
    array[columns, rows] = _mirrored(values, header.symmetry)
    array[rows, columns] = values
    return array


def _sparse(table: Table, header: _Header, indices: list[NDArray[Any]], values: NDArray[Any] | None) -> Entries:
    zero_based(table, indices, [column.name for column in table.columns], [1] * len(indices), header.shape)
    if header.symmetry == "general":
        return Entries(indices, values, header.shape)
    rows, columns = indices
    if values is None and header.symmetry == "skew-symmetric":
        values = np.ones(len(rows))
    _check_negation(table, header.symmetry, values)
    if (row := first_mirrored(rows, columns)) is not None:
        cause = f"a {header.symmetry} file lists one triangle, but this entry's mirror image is listed too"
        raise table.error(row, f"{cause}; if it lists both, write 'general' in the banner")
    return with_mirror_images(Entries(indices, values, header.shape), lambda off: _mirrored(off, header.symmetry))


def parse(text: Text, request: Request) -> Entries | NDArray[Any]:
    """A coordinate file's entries, or an array file's array."""
    header = _read_header(text)
    names = [] if header.layout == "array" else ["row", "column"] if len(header.shape) == 2 else ["index"]
    columns = [Column(name, "integer") for name in names] + _FIELDS[header.field]
    table = Table(text, header.size_line.end + 1, columns)
    arrays = table.read_promised(header.size_line, header.entries, lambda: _read_with_scipy(table, header))
    values = None if header.field == "pattern" else arrays[len(names)]
    if header.field == "complex":
        values = np.column_stack(arrays[-2:]).view(np.complex128)[:, 0]
    is_vector = header.shape[1:] == (1,) and text.declared_shape(header.size_line.start) == header.shape[:1]
    if header.layout == "array" and values is not None:
        array = _dense(table, header, values)
        return array[:, 0] if is_vector else array
    entries = _sparse(table, header, arrays[: len(names)], values)
    return Entries(entries.coordinates[:1], entries.values, header.shape[:1]) if is_vector else entries


def serialize(contents: Entries | NDArray[Any]) -> Iterator[bytes]:
    """The text of a matrix. A vector becomes one column and a shape comment, since SciPy refuses `vector` files."""
    is_vector = len(contents.shape) == 1
    sizes = [*contents.shape, 1][:2]
    if isinstance(contents, Entries):
        layout, values = "coordinate", contents.values
        columns = [np.add(index, 1, dtype=np.int64) for index in contents.coordinates]
        columns += [np.ones(len(columns[0]), np.int8)] if is_vector else []
        sizes.append(len(columns[0]))
    else:
        layout, values, columns = "array", contents.ravel(order="F"), []
    if values is None:
        field = "pattern"
    elif values.dtype.kind == "c":
        field, columns = "complex", [*columns, values.real, values.imag]
    else:
        field, columns = "integer" if values.dtype.kind in "biu" else "real", [*columns, values]
        if values.dtype == np.uint64 and values.max(initial=0) >= 2**63:
            field = "unsigned-integer"
    yield f"%%MatrixMarket matrix {layout} {field} general\n".encode()
    if is_vector:
        yield f"% shape: {sizes[0]}\n".encode()
    yield f"{' '.join(map(str, sizes))}\n".encode()
    yield from format_rows(columns)
