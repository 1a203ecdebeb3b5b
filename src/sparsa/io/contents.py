"""What passes between a kind of file and a tensor: plain arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsa.errors import CoordinateError, SparsaValueError
from sparsa.frontend.tensor import Tensor
from sparsa.io.table import Kind, Table
from sparsa.io.text import counted
from sparsa.storage.checks import LARGEST_SIZE


class Entries(NamedTuple):
    """Zero-based coordinates, one array for each dimension, in any order. No values means all ones."""

    coordinates: Sequence[NDArray[Any]]
    values: NDArray[Any] | None
    shape: tuple[int, ...]


class Request(NamedTuple):
    """The arguments of `read` that bear on how text is parsed."""

    dtype: np.dtype[Any] | None = None
    index_base: tuple[int, ...] | None = None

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
            raise SparsaValueError(f"{name}: index_base has {given}, and the file has {counted(rank, 'dimension')}")
        return bases * (rank // len(bases))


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


def shape_comment(shape: Sequence[int]) -> bytes:
    """The line that `Text.declared_shape` reads."""
    return f"# shape: {' '.join(map(str, shape))}\n".encode()


def has_values(tensor: Tensor) -> bool:
    """Whether a tensor stores values, or only a pattern."""
    return tensor._slot_values() is not None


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
