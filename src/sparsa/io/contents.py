"""What passes between a kind of file and a tensor: plain arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsa.array.tensor import Tensor
from sparsa.errors import CoordinateError, SparsaValueError
from sparsa.io.file_errors import AmbiguousFileError
from sparsa.io.table import Kind, Table
from sparsa.io.text import counted, quoted
from sparsa.storage.checks import LARGEST_SIZE


class Entries(NamedTuple):
    """Zero-based coordinates, one array for each dimension, in any order. No values means all ones."""

    coordinates: Sequence[NDArray[Any]]
    values: NDArray[Any] | None
    shape: tuple[int, ...]


class Request(NamedTuple):
    """The arguments of `read` that bear on how a file is parsed."""

    dtype: np.dtype[Any] | None = None
    index_base: tuple[int, ...] | None = None
    columns: tuple[int | str, ...] | None = None
    header: bool | None = None
    key: str | None = None
    bare_ids: bool | None = None

    @property
    def number_kind(self) -> Kind:
        """How to read values whose type the file does not declare."""
        if self.dtype is None or self.dtype.kind not in "iu":
            return "number" if self.dtype is None else "real"
        return "unsigned" if self.dtype == np.uint64 else "integer"

    def bases(self, name: str, rank: int, default: int) -> tuple[int, ...]:
        """The first index of each dimension."""
        bases = self.index_base or (default,)
        if len(bases) not in (1, rank):
            given = counted(len(bases), "number")
            raise SparsaValueError(f"{name}: the index base has {given}, and the file has {counted(rank, 'dimension')}")
        return bases * (rank // len(bases))


def chosen_key(name: str, request: Request, keys: Sequence[str], preferred: Sequence[str]) -> str:
    """Which of the matrices in a file to read: the one asked for, or else the only one that is `preferred` or there."""
    candidates = (preferred or keys) if request.key is None else [key for key in keys if key == request.key][:1]
    if len(candidates) == 1:
        return candidates[0]
    listed = ", ".join(map(quoted, (candidates or keys)[:10]))
    if request.key is not None:
        raise SparsaValueError(f"{name}: it has no matrix {request.key!r}, only {listed}")
    raise AmbiguousFileError(f'{name}: it holds the matrices {listed}; choose one, as in key="{candidates[0]}"')


def zero_based(
    table: Table,
    indices: Sequence[NDArray[Any]],
    names: Sequence[str],
    bases: Sequence[int],
    shape: Sequence[int] | None,
) -> tuple[int, ...]:
    """Checks a table's indices and shifts them in place. Returns the shape, or the least one that holds them."""
    sizes = []
    for column, name, base, size in zip(indices, names, bases, shape or [LARGEST_SIZE] * len(indices)):
        least, greatest = (int(column.min()), int(column.max())) if len(column) else (base, base - 1)
        if least < base or greatest - base >= size:
            row = int(np.argmax((column < base) | (column > size - 1 + base)))
            if column[row] < base:
                cause = f"is less than {base}, where this file's indices start"
            else:
                cause = f"is outside the shape {' x '.join(map(str, shape))}" if shape else "is too large"
            raise table.error(row, f"the {name} {column[row]} {cause}", CoordinateError)
        column -= base
        sizes.append(greatest - base + 1)
    return tuple(shape or sizes)


def first_repeated(rows: NDArray[Any], columns: NDArray[Any]) -> int | None:
    """The place of an entry whose coordinates are those of an earlier one."""
    order = np.lexsort((columns, rows))
    same = (np.diff(rows[order]) == 0) & (np.diff(columns[order]) == 0)
    return int(order[1:][same].min()) if same.any() else None


def first_mirrored(rows: NDArray[Any], columns: NDArray[Any]) -> int | None:
    """The place of an entry whose mirror image is listed too. In a symmetric file, it could count once or twice."""
    above = rows < columns
    if not (above.any() and (rows > columns).any()):
        return None
    low, high = np.minimum(rows, columns), np.maximum(rows, columns)
    order = np.lexsort((low, high))
    both = (np.diff(low[order]) == 0) & (np.diff(high[order]) == 0) & np.diff(above[order])
    return int(order[1:][both].min()) if both.any() else None


def with_mirror_images(entries: Entries, mirror: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray) -> Entries:
    """A square matrix's entries, and those off the diagonal once more across it, with their values `mirror`ed."""
    (rows, columns), values = entries.coordinates, entries.values
    off = rows != columns
    values = None if values is None else np.concatenate([values, mirror(values[off])])
    return Entries([np.concatenate([rows, columns[off]]), np.concatenate([columns, rows[off]])], values, entries.shape)


def shape_comment(shape: Sequence[int]) -> bytes:
    """The line that `Text.declared_shape` reads."""
    return f"# shape: {' '.join(map(str, shape))}\n".encode()


def has_values(tensor: Tensor) -> bool:
    """Whether a tensor stores values, or only a pattern."""
    return tensor._stored_values() is not None


def checked_cast(values: NDArray[Any], dtype: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """A copy of the values in another dtype, and which of them it cannot hold, rounding aside."""
    source = values if dtype.kind == "c" else values.real
    with np.errstate(all="ignore"):
        cast = source.astype(dtype)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            lost = (cast != source) | (source < limits.min) | (source.dtype.kind == "f" and source >= limits.max + 1.0)
        elif dtype.kind == "b":
            lost = cast != source
        elif (lost := np.isinf(cast)).any():
            lost &= np.isfinite(source)
    if values.dtype.kind == "c" and dtype.kind != "c":
        lost |= values.imag != 0
    return cast, lost
