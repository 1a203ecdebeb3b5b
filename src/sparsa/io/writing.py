"""From a tensor to a file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsa.array.constructors import detached
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import TensorLike
from sparsa.compiler.formats.format import is_dense
from sparsa.errors import SparsaValueError
from sparsa.io import frostt, matrix_market, npz, smtx
from sparsa.io.contents import Entries, has_values
from sparsa.io.edges import edge_list
from sparsa.io.kinds import FileKind, FilePath, file_name, kind_to_write
from sparsa.io.streams import open_atomic, split_name

_RANKS = {
    FileKind.MATRIX_MARKET: range(1, 3),
    FileKind.FROSTT: range(1, 33),
    FileKind.SMTX: range(2, 3),
    FileKind.NPZ: range(1, 33),
    FileKind.EDGE_LIST: range(2, 3),
}
_DELIMITERS = {".csv": b",", ".tsv": b"\t"}


def write(path: FilePath, x: TensorLike) -> None:
    """Writes a tensor, NumPy array or SciPy matrix in the kind of file that the extension names.

    Reading it gives the same shape and values, bit for bit. If the write fails, a file that was there stays whole.

    Parameters
    ----------
    path
        A `.mtx`, `.tns`, `.smtx` or `.npz` file, or an edge list such as `.csv`. A further `.gz`, `.bz2` or `.xz`
        compresses it.
    x
        What to write.

    Raises
    ------
    ValueError
        If that kind of file cannot hold the tensor's rank or values.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.write("a.mtx.gz", A)
    >>> sa.read("a.mtx.gz")
    Tensor(shape=(2, 3), nnz=3, dtype=float64, format='csr')
    """
    name = file_name(path)
    extension, compression = split_name(name)
    kind = kind_to_write(name, extension)
    tensor = detached(x)
    _check_fit(name, kind, tensor)
    with open_atomic(name, compression) as stream:
        if kind is FileKind.NPZ:
            npz.save(stream, _for_archive(tensor))
        else:
            for block in _serialize(kind, extension, tensor):
                stream.write(block)


def _check_fit(name: str, kind: FileKind, tensor: Tensor) -> None:
    if tensor.ndim not in _RANKS[kind]:
        advice = "use .tns or .npz" if tensor.ndim else "give it a dimension"
        raise SparsaValueError(f"{name}: {kind.value} cannot hold a tensor of rank {tensor.ndim}; {advice}")
    if not has_values(tensor):
        return
    if kind is FileKind.SMTX and not np.all(_entries(tensor).values == 1):
        advice = "use .mtx or .npz, or write only the pattern (x.pattern, or --pattern on the command line)"
        raise SparsaValueError(f"{name}: {kind.value} holds no values, and these are not all ones; {advice}")
    if tensor.dtype.kind == "c" and kind in (FileKind.FROSTT, FileKind.EDGE_LIST):
        advice = "use .mtx or .npz" if tensor.ndim <= 2 else "use .npz"
        raise SparsaValueError(f"{name}: {kind.value} cannot hold complex values; {advice}")


def _entries(tensor: Tensor) -> Entries:
    """The stored entries, or those of a dense tensor that are not zero."""
    if is_dense(tensor.format):
        array = tensor.to_numpy()
        coordinates = np.nonzero(array)
        return Entries(coordinates, array[coordinates], tensor.shape)
    return Entries(list(tensor.coords), tensor.values if has_values(tensor) else None, tensor.shape)


def _serialize(kind: FileKind, extension: str, tensor: Tensor) -> Iterator[bytes]:
    if kind is FileKind.MATRIX_MARKET:
        return matrix_market.serialize(tensor.to_numpy() if is_dense(tensor.format) else _entries(tensor))
    if kind is FileKind.EDGE_LIST:
        return edge_list.serialize(_entries(tensor), _DELIMITERS.get(extension, b" "), has_header=extension == ".csv")
    return (frostt.serialize if kind is FileKind.FROSTT else smtx.serialize)(_entries(tensor))


def _for_archive(tensor: Tensor) -> Any:
    """A SciPy array if SciPy has the tensor's format, and otherwise its entries."""
    if has_values(tensor) and tensor.dtype.itemsize == 2 and tensor.dtype.kind not in "iu":
        tensor = tensor.astype(np.float32)  # SciPy has no 16-bit floats
    if tensor.ndim == 2 and (tensor._pattern.format.name or "").startswith(("csr", "csc", "bsr", "dia")):
        matrix = tensor.to_scipy()
        if matrix.format != "coo":
            return matrix
    entries = _entries(tensor)
    ones: NDArray[Any] = np.ones(len(entries.coordinates[0]), tensor.dtype)
    return entries._replace(values=ones) if entries.values is None else entries
