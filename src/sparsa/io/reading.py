"""From a file to a tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sparsa.errors import SparsaError, SparsaValueError
from sparsa.formats.format import AnyFormat
from sparsa.frontend.constructors import asarray, from_coo, optional_dtype
from sparsa.frontend.tensor import Tensor
from sparsa.io import edge_list, frostt, matrix_market, npz, smtx
from sparsa.io.contents import Entries, Request, checked_cast, has_values
from sparsa.io.kinds import FileKind, FilePath, file_name, kind_of
from sparsa.io.streams import read_bytes, split_name
from sparsa.io.text import Text

_PARSERS = {
    FileKind.MATRIX_MARKET: matrix_market.parse,
    FileKind.FROSTT: frostt.parse,
    FileKind.SMTX: smtx.parse,
    FileKind.EDGE_LIST: edge_list.parse,
}
# Past both of these, CSR's row pointers would take hundreds of megabytes and dwarf the entries.
_HYPERSPARSE_ROWS = 1 << 26
_HYPERSPARSE_ROWS_PER_ENTRY = 16


def read(
    path: FilePath,
    format: AnyFormat | str | None = None,
    dtype: DTypeLike | None = None,
    *,
    index_base: int | Sequence[int] | None = None,
) -> Tensor:
    """Reads a `.mtx`, `.tns`, `.smtx` or `.npz` file or an edge list, plain or compressed.

    `format` defaults to the one saved in a `.npz` file, to `dense` for a Matrix Market array, to `csr` for
    other matrices (`dcsr` if their rows vastly outnumber their entries), and to `csf` at other ranks.

    `dtype` defaults to the file's own. A file with no values gives a tensor with none, unless `dtype` is
    given. A value that `dtype` cannot hold, rounding aside, is an error.

    `index_base` is the first index, 0 or 1, of a `.tns` file or an edge list: one for all dimensions, or one
    for each. By default an edge list starts at 0, and a `.tns` file at 1 unless it holds a 0.
    """
    name = file_name(path)
    request = Request(optional_dtype(dtype), _checked_bases(index_base))
    contents, saved_format = _parse(name, request)
    contents, narrow = _widened(contents)
    wanted = narrow if request.dtype is None else request.dtype
    try:
        tensor = _assemble(contents, saved_format if format is None else format)
        return tensor if wanted is None else _cast(tensor, wanted)
    except SparsaError as error:
        raise type(error)(f"{name}: {error}") from None


def _checked_bases(index_base: int | Sequence[int] | None) -> tuple[int, ...] | None:
    if index_base is None:
        return None
    bases = list(index_base) if isinstance(index_base, list | tuple) else np.ravel(index_base).tolist()
    if not bases or any(base not in (0, 1) for base in bases):
        raise SparsaValueError(f"index_base must be 0 or 1, or one of those for each dimension, not {index_base!r}")
    return tuple(map(int, bases))


def _parse(name: str, request: Request) -> tuple[Any, str | None]:
    """A file's contents, and the format that it names. What the file says it is overrules its extension."""
    data, extension = read_bytes(name), split_name(name)[0]
    if extension == ".npz" or data.startswith(npz.MAGIC):
        _refuse_base(name, FileKind.NPZ, request)
        return npz.parse(name, data)
    text = Text(name, data)
    del data
    if matrix_market.BANNER.match(text.data):
        kind = FileKind.MATRIX_MARKET
    else:
        kind = kind_of(name, extension) if extension else FileKind.EDGE_LIST
    _refuse_base(name, kind, request)
    return _PARSERS[kind](text, request), None


def _refuse_base(name: str, kind: FileKind, request: Request) -> None:
    if request.index_base is not None and kind not in (FileKind.FROSTT, FileKind.EDGE_LIST):
        raise SparsaValueError(f"{name}: an index base is for .tns files and edge lists; {kind.value} fixes its own")


def _widened(contents: Any) -> tuple[Any, np.dtype[Any] | None]:
    """Entries of narrow integers as int64, in which repeats can be summed, and the dtype that they had."""
    values = contents.values if isinstance(contents, Entries) else None
    if values is None or values.dtype.kind not in "iu" or values.itemsize == 8:
        return contents, None
    return contents._replace(values=values.astype(np.int64)), values.dtype


def _assemble(contents: Any, format: AnyFormat | str | None) -> Tensor:
    if not isinstance(contents, Entries):
        return asarray(contents, format=format)
    coordinates, values, shape = contents
    enough_rows = max(_HYPERSPARSE_ROWS, _HYPERSPARSE_ROWS_PER_ENTRY * len(coordinates[0]))
    if format is None and len(shape) == 2 and shape[0] > enough_rows:
        format = "dcsr"
    if values is not None and values.dtype in (np.int64, np.uint64):
        _check_sums(coordinates, values)
    return from_coo(coordinates, values, shape=shape, format=format)


def _check_sums(indices: Sequence[NDArray[Any]], values: NDArray[Any]) -> None:
    """Refuses repeated entries whose integer sum would wrap around."""
    limits = np.iinfo(values.dtype)
    if np.abs(values, dtype=np.float64).sum() < limits.max / 2:
        return
    coordinates = np.stack(indices)
    order = np.lexsort(coordinates)
    starts = np.flatnonzero(np.r_[True, np.diff(coordinates[:, order]).any(axis=0)])
    wrapped, rounded = np.add.reduceat(values[order], starts), np.add.reduceat(values[order].astype(float), starts)
    if (wrong := abs(wrapped - rounded) > 2.0**63).any():
        place = tuple(coordinates[:, order[starts[wrong.argmax()]]].tolist())
        raise SparsaValueError(f"the sum of the entries at {place} does not fit in {values.dtype}")


def _cast(tensor: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if not has_values(tensor):
        return tensor.astype(dtype)
    if tensor.dtype == dtype:
        return tensor
    values = tensor.values
    cast, lost = checked_cast(values, dtype)
    if lost.any():
        entry = int(lost.argmax())
        place = tuple(tensor.coords[:, entry].tolist())
        raise SparsaValueError(f"the value {values[entry]} at {place} cannot be held in {dtype}")
    return tensor.with_values(cast)
