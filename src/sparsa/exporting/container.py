"""An exported file's outer form: a header, a description in JSON, and the arrays that the description points to."""

from __future__ import annotations

import hashlib
import json
import os
import struct
from typing import Any

import numpy as np

from sparsa.compiler.formats.levels import Array
from sparsa.errors import SparsaValueError
from sparsa.exporting.schema import VERSION, count, dtype_named, require
from sparsa.io.file_errors import file_error
from sparsa.io.streams import open_atomic, stored_size
from sparsa.storage.values import aligned_empty
from sparsa.system.virtual_memory import map_contents

_MAGIC = b"\x89SPARSA\n"
_FIELDS = struct.Struct("<8sQQQ")  # the magic, the version, and the lengths of the description and of the file
_HEADER_BYTES = _FIELDS.size + 32  # then a SHA-256 digest of all the other bytes
ALIGNMENT = 64


class ArrayWriter:
    """Lays arrays end to end, each on a cache line. Equal contents are stored once."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self.length = 0
        self._offsets: dict[bytes, int] = {}

    def add(self, array: Array) -> dict[str, Any]:
        """The reference to its elements, in row-major order."""
        contents = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if (digest := hashlib.sha256(contents.data).digest()) not in self._offsets:
            self._offsets[digest] = self.length
            self.pieces += contents.data, bytes(padding := -contents.size % ALIGNMENT)
            self.length += contents.size + padding
        return {"dtype": array.dtype.name, "count": array.size, "offset": self._offsets[digest]}

    def reader(self) -> ArrayReader:
        """For a copy of the arrays so far."""
        data = aligned_empty(self.length, np.dtype(np.uint8))
        np.concatenate([np.empty(0, np.uint8), *(np.frombuffer(piece, np.uint8) for piece in self.pieces)], out=data)
        return ArrayReader(data)


class ArrayReader:
    def __init__(self, data: Array) -> None:
        self._data = data

    def __call__(self, reference: Any) -> Array:
        """A read-only view of the file."""
        dtype, offset = dtype_named(reference["dtype"]), count(reference["offset"])
        end = offset + count(reference["count"]) * dtype.itemsize
        require(offset % ALIGNMENT == 0 and end <= len(self._data), "an array lies outside the file")
        return self._data[offset:end].view(dtype)


def write_container(name: str, description: Any, arrays: ArrayWriter) -> None:
    text = json.dumps(description, separators=(",", ":"), allow_nan=False).encode()
    pieces = [text, bytes(padding := -len(text) % ALIGNMENT), *arrays.pieces]
    fields = _FIELDS.pack(_MAGIC, VERSION, len(text), _HEADER_BYTES + len(text) + padding + arrays.length)
    digest = hashlib.sha256(fields)
    for piece in pieces:
        digest.update(piece)
    with open_atomic(name) as file:
        for piece in fields, digest.digest(), *pieces:
            file.write(piece)


def _mapped(name: str) -> memoryview:
    if stored_size(name) is None:
        raise SparsaValueError(f"{name} is not a regular file, so it cannot be mapped")
    try:
        with open(name, "rb") as file:
            return map_contents(file, os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise file_error("read", name, error) from None


def read_container(name: str) -> tuple[bytes, ArrayReader]:
    """The description's text and the arrays, once the whole file has been checked against its digest."""
    contents = _mapped(name)
    if not _MAGIC.startswith(bytes(contents[: len(_MAGIC)])):
        raise SparsaValueError(f"{name} was not written by sa.export")
    if len(contents) < _HEADER_BYTES:
        raise SparsaValueError(f"{name} is cut off: it has only {len(contents)} bytes")
    _, version, text_length, length = _FIELDS.unpack(contents[: _FIELDS.size])
    if version > VERSION:
        raise SparsaValueError(
            f"{name} is from a later release, or damaged: it has version {version} of the format, and this release "
            f"reads up to version {VERSION}"
        )
    if len(contents) < length:
        raise SparsaValueError(f"{name} is cut off: it has {len(contents)} bytes of {length}")
    digest = hashlib.sha256(contents[: _FIELDS.size])
    digest.update(contents[_HEADER_BYTES:])
    if not version or len(contents) > length or digest.digest() != contents[_FIELDS.size : _HEADER_BYTES]:
        raise SparsaValueError(f"{name} is damaged: its contents do not match its checksum")
    end = _HEADER_BYTES + text_length
    return bytes(contents[_HEADER_BYTES:end]), ArrayReader(np.frombuffer(contents, np.uint8)[end + -end % ALIGNMENT :])
