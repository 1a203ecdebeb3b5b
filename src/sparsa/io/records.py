"""`stream_records`: binary records of one width, whose ids are padded with -1."""

import contextlib
import io
import itertools
import math
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sparsa.array.constructors import optional_dtype
from sparsa.compiler.formats.levels import Array
from sparsa.errors import CoordinateError, SparsaTypeError, SparsaValueError
from sparsa.io.contents import checked_cast
from sparsa.io.file_shards import Batches, FilePaths, Stream
from sparsa.io.memory import require_room
from sparsa.io.npz import array_header
from sparsa.io.read_ahead import prefetched
from sparsa.io.row_buffers import BAGS, Rows, index_dtype, sort_rows
from sparsa.io.streams import read_pieces
from sparsa.io.text import counted

BLOCK_BYTES = 1 << 19
_COPIES_OF_A_RECORD = 4
_NPY_MAGIC = b"\x93NUMPY"
_EXAMPLE = '[("label", "<f4"), ("ids", "<i4", 300)]'


def stream_records(
    paths: FilePaths,
    batch_size: int,
    *,
    n_features: int,
    record: DTypeLike | None = None,
    shuffle_buffer: int = 0,
    seed: int = 0,
    skip: int = 0,
    dtype: DTypeLike = "float32",
) -> Batches:
    """Yields `(X, y)` batches from files of fixed-width binary records, plain or compressed.

    Ids start at 0, and -1 is padding, anywhere in a record. Repeated ids stay apart, in a non-unique level.

    Parameters
    ----------
    paths, batch_size, n_features, shuffle_buffer, seed, skip
        As for `stream_libsvm`.
    record
        A structured dtype such as `[("label", "<f4"), ("ids", "<i4", 300)]`. It may also have `values`, one for each
        id, and other fields, which are skipped. A `.npy` file of such records needs no `record`.
    dtype
        The type of the values in `X`. If the records have no `values`, `X` stores none.

    Returns
    -------
    generator
        Of `(X, y)` batches, where `y` is float64.

    Examples
    --------
    >>> record = [("label", "<f4"), ("ids", "<i4", 3)]
    >>> np.array([(1, [2, 0, -1]), (0, [1, -1, -1])], record).tofile("clicks.bin")
    >>> [(X, y)] = sa.stream_records("clicks.bin", 256, n_features=3, record=record)
    >>> X.to_numpy().tolist(), y.tolist()
    ([[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]], [1.0, 0.0])
    """
    stream = Stream.checked(paths, batch_size, n_features, shuffle_buffer, seed, skip)
    layout, value_dtype = None if record is None else _checked_layout(record, "record"), optional_dtype(dtype)
    has_values: dict[bool, str] = {}

    def read(name: str) -> Generator[Rows, None, None]:
        with contextlib.closing(read_pieces(name, BLOCK_BYTES)) as pieces:
            for first, records in _blocks(name, pieces, layout):
                rows = _rows(name, first, records, stream.columns, value_dtype or np.dtype(np.float32))
                has_values.setdefault(rows.values is not None, name)
                if len(has_values) > 1:
                    raise SparsaValueError(f"{has_values[True]} has values, and {has_values[False]} has none")
                yield rows

    return prefetched(lambda producer: stream.batches(producer, read, BAGS))


def _checked_layout(record: Any, what: str) -> np.dtype[Any]:
    try:
        layout: np.dtype[Any] = np.dtype(record)
    except (TypeError, ValueError):
        layout = np.dtype(object)
    names = layout.names or ()
    if layout.hasobject or "label" not in names or "ids" not in names:
        raise SparsaTypeError(f"{what} must be a structured dtype such as {_EXAMPLE}, not {record}")
    ids = layout["ids"]
    if ids.base.kind not in "iu" or ids.ndim != 1:
        raise SparsaTypeError(f"the ids of {what} must be a row of integers, not {ids}")
    for name, shape in ("label", ()), ("values", ids.shape):
        if name in names and (layout[name].base.kind not in "biuf" or layout[name].shape != shape):
            raise SparsaTypeError(f"the {name} of {what} must be real and of shape {shape}, not {layout[name]}")
    return layout


def _npy_header(name: str, start: bytes) -> tuple[np.dtype[Any], int, int]:
    """The layout of a `.npy` file's records, their number, and where they start."""
    file = io.BytesIO(start)
    try:
        shape, found = array_header(file)
    except Exception as error:  # NumPy lets through whatever parsing the header as Python raises
        raise SparsaValueError(f"{name}: its .npy header is damaged ({error})") from None
    return _checked_layout(found, f"{name}'s dtype"), math.prod(shape), file.tell()


def _blocks(name: str, pieces: Iterator[bytes], layout: np.dtype[Any] | None) -> Iterator[tuple[int, Array]]:
    """Runs of whole records, each with the number of its first."""
    first, promised, count, held = next(pieces, b""), None, 0, b""
    if first.startswith(_NPY_MAGIC):
        found, promised, start = _npy_header(name, first)
        if layout is not None and layout != found:
            raise SparsaValueError(f"{name}: its records are {found}, but record is {layout}")
        layout, first = found, first[start:]
    if layout is None:
        raise SparsaValueError(f"{name}: this is not a .npy file, so it needs a record, such as {_EXAMPLE}")
    require_room(f"{name}: reading one of its records", _COPIES_OF_A_RECORD * layout.itemsize)
    for piece in itertools.chain([first], pieces):
        held += piece
        if whole := len(held) // layout.itemsize:
            if promised is not None and count + whole > promised:
                raise SparsaValueError(f"{name}: the header promises {counted(promised, 'record')}, and more follow")
            yield count, np.frombuffer(held, layout, whole)
            count, held = count + whole, held[whole * layout.itemsize :]
    if held:
        cause = f"it has {len(held)} of {layout.itemsize} bytes; the file is cut off, or its records are not {layout}"
        raise SparsaValueError(f"{name}, record {count + 1}: {cause}")
    if promised not in (None, count):
        raise SparsaValueError(f"{name}: the header promises {counted(promised or 0, 'record')}, and {count} follow")


def _rows(name: str, first: int, records: Array, columns: int, dtype: np.dtype[Any]) -> Rows:
    written = records["ids"]
    # In an unsigned field, -1 is written as all ones.
    is_used = written != (-1 if written.dtype.kind == "i" else np.iinfo(written.dtype).max)
    offsets, ids = np.concatenate([[0], np.count_nonzero(is_used, axis=1).cumsum()]), written[is_used]

    def place(entry: int) -> str:
        return f"{name}, record {first + np.searchsorted(offsets, entry, 'right')}"

    if len(ids) and (int(ids.min()) < 0 or int(ids.max()) >= columns):
        entry = int(((ids < 0) | (ids >= columns)).argmax())
        cause = "is negative, and only -1 is padding" if ids[entry] < 0 else f"is past n_features={columns}"
        raise CoordinateError(f"{place(entry)}: the id {ids[entry]} {cause}")
    labels = records["label"].astype(np.float64)
    if "values" not in (records.dtype.names or ()):
        # Nothing has to follow the ids, so NumPy's vector sort will do. As an unsigned number, padding sorts last.
        signed = written.astype(index_dtype(columns), order="C")
        signed[~is_used] = -1
        signed.view(f"u{signed.itemsize}").sort(axis=1)
        return Rows(offsets, signed[signed >= 0], None, labels)
    given = records["values"][is_used]
    values, lost = checked_cast(given, dtype)
    if lost.any():
        entry = int(lost.argmax())
        raise SparsaValueError(f"{place(entry)}: the value {given[entry]} cannot be held in {dtype}")
    return sort_rows(Rows(offsets, ids.astype(np.int64), values, labels), sum_repeats=False)
