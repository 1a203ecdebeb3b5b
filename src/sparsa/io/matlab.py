"""MATLAB's `.mat` files, up to version 7, as `scipy.io.loadmat` reads them.

That reader trusts the types and sizes in a file, and crashes on wrong ones. So a file is first unpacked here, within
the sizes that it declares, and the nesting of its elements is checked.
"""

import io
import math
import struct
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from sparsa.errors import SparsaError, SparsaValueError
from sparsa.io.contents import Request, chosen_key
from sparsa.io.memory import require_room

MAGIC = b"MATLAB 5.0 MAT-file", b"MATLAB 7.3 MAT-file"
_HEADER_BYTES = 128
_HDF5_VERSION = 2
_MATRIX, _COMPRESSED = 14, 15  # types of element
_PLAIN_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
_CELL, _STRUCT, _OBJECT, _SPARSE, _FUNCTION, _OPAQUE = 1, 2, 3, 5, 16, 17  # classes of matrix
_IS_COMPLEX = 1 << 11
_MOST_DEPTH = _MOST_DIMENSIONS = 32
_COPIES = 3  # the unpacked bytes, SciPy's arrays and the tensor


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    """The type and contents of each element in a run of them."""
    offset = 0
    while offset < len(data):
        type, size = struct.unpack_from(f"{order}II", data, offset)
        if type >> 16:  # a small element keeps its size beside its type, and its contents in the tag
            type, size, start, end = type & 0xFFFF, type >> 16, offset + 4, offset + 8
        else:
            start, end = offset + 8, offset + 8 + size + (0 if type == _COMPRESSED else -size % 8)
        if start + size > min(end, len(data)):
            raise ValueError("an element is longer than what holds it")
        yield type, data[start : start + size]
        offset = end


def _check_matrix(data: memoryview, order: str, depth: int = 0) -> None:
    """A matrix holds its flags, sizes and name, and then either arrays of numbers or other matrices."""
    if not (parts := list(_elements(data, order))):
        return
    flags, _ = struct.unpack(f"{order}II", parts[0][1])
    kind, types = flags & 0xFF, {type for type, _ in parts}
    sizes = [1, 1] if kind == _OPAQUE else np.frombuffer(parts[1][1], f"{order}u4").tolist()
    is_sound = 2 <= len(sizes) <= _MOST_DIMENSIONS and (kind == _SPARSE or math.prod(sizes) <= len(data))
    if kind in (_CELL, _STRUCT, _OBJECT, _FUNCTION, _OPAQUE):
        is_sound &= depth < _MOST_DEPTH and types <= {*_PLAIN_TYPES, _MATRIX}
    else:
        arrays = (3 if kind == _SPARSE else 1) + bool(flags & _IS_COMPLEX)
        is_sound &= len(parts) == 3 + arrays and types <= _PLAIN_TYPES
    if not is_sound:
        raise ValueError("a variable's parts do not suit its class")
    for type, part in parts:
        if type == _MATRIX:
            _check_matrix(part, order, depth + 1)


def _unpacked(name: str, data: bytes) -> bytes:
    """The same version 5 file with no compression, once each variable is checked."""
    order = "<" if data[_HEADER_BYTES - 2 : _HEADER_BYTES] == b"IM" else ">"
    variables = list(_elements(memoryview(data)[_HEADER_BYTES:], order))
    sizes = [
        struct.unpack(f"{order}II", zlib.decompressobj().decompress(body[:4096], 8))[1]
        if type == _COMPRESSED
        else len(body)
        for type, body in variables
    ]
    require_room(f"{name}: unpacking and reading it", _COPIES * sum(sizes))
    parts: list[bytes | memoryview] = [data[:_HEADER_BYTES]]
    for (type, body), size in zip(variables, sizes):
        if type == _COMPRESSED:
            stream = zlib.decompressobj()
            body = memoryview(stream.decompress(body, 8 + size + 1))[8:]
            if len(body) != size or not stream.eof:
                raise ValueError(f"a variable does not unpack to the {size} bytes that its header promises")
        _check_matrix(body, order)
        parts += [struct.pack(f"{order}II", _MATRIX, size), body]
    return b"".join(parts)


def _matrices(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A variable if it holds numbers, or such fields of a struct under names such as `Problem.A`."""
    if type(value) is np.ndarray and value.dtype.names and value.size == 1:  # subclasses hold objects and functions
        for field in value.dtype.names:
            yield from _matrices(f"{key}.{field}", value.flat[0][field])
    elif hasattr(value, "dtype") and value.dtype.kind in "biufc":
        yield key, value


def _load(data: bytes, **options: Any) -> dict[str, Any]:
    """The arrays of numbers in a checked file, by name."""
    import scipy.io

    variables = scipy.io.loadmat(io.BytesIO(data), spmatrix=False, **options)
    found = dict(pair for key in variables if not key.startswith("__") for pair in _matrices(key, variables[key]))
    for matrix in found.values():
        if getattr(matrix, "format", None) == "csc":
            matrix.check_format()
    return found


def _as_its_class(data: bytes, key: str, matrix: Any) -> Any:
    """MATLAB saves doubles that are whole numbers as the narrowest integers that hold them. This undoes that."""
    if matrix.dtype.kind not in "iu":
        return matrix
    if not isinstance(matrix, np.ndarray):
        import scipy.io

        is_logical = (key, matrix.shape, "logical") in scipy.io.whosmat(io.BytesIO(data))
        return matrix if matrix.dtype.itemsize == 8 else matrix.astype(bool if is_logical else np.float64)
    # `mat_dtype` also discards imaginary parts, so it cannot be used from the start.
    with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
        return _load(data, mat_dtype=True, variable_names=key.split(".")[:1])[key]


def parse(name: str, data: bytes, request: Request) -> tuple[Any, None]:
    """A SciPy or NumPy array: the variable asked for, or else the only sparse one, or the only one."""
    import scipy.io

    try:
        version = scipy.io.matlab.matfile_version(io.BytesIO(data))[0]
        if version == _HDF5_VERSION:
            raise SparsaValueError(f"{name}: a version 7.3 file is HDF5, which is not read; save it again with -v7")
        data = _unpacked(name, data) if version else data  # version 4 has no compression, and is read in Python
        if not (found := _load(data)):
            raise SparsaValueError(f"{name}: it holds no array of numbers")
        sparse = [key for key, value in found.items() if not isinstance(value, np.ndarray)]
        # The SuiteSparse Matrix Collection keeps the pattern of stored zeros beside the matrix.
        preferred = ["Problem.A"] if "Problem.A" in found else sparse or [key for key in found if found[key].size != 1]
        key = chosen_key(name, request, list(found), preferred)
        matrix = _as_its_class(data, key, found[key])
    except (SparsaError, MemoryError):
        raise
    except Exception as error:  # what damage raises in `loadmat` is not documented, and of many classes
        raise SparsaValueError(f"{name}: this is not a MATLAB file, or it is cut off or damaged ({error})") from None
    return matrix.astype(matrix.dtype.newbyteorder("="), copy=False), None
