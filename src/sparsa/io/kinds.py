"""The kinds of file, and the names that they go by."""

import enum
import os

from sparsa.errors import SparsaTypeError, SparsaValueError

FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class FileKind(enum.Enum):
    """A kind of file. Its value is what messages call it."""

    MATRIX_MARKET = "a Matrix Market file"
    FROSTT = "a .tns file"
    SMTX = "a .smtx file"
    NPZ = "a .npz file"
    EDGE_LIST = "an edge list"


EXTENSIONS = {
    **dict.fromkeys([".mtx", ".mm"], FileKind.MATRIX_MARKET),
    ".tns": FileKind.FROSTT,
    ".smtx": FileKind.SMTX,
    ".npz": FileKind.NPZ,
    **dict.fromkeys([".txt", ".csv", ".tsv", ".edges", ".edgelist", ".el", ".wel", ".dat"], FileKind.EDGE_LIST),
}


def file_name(path: FilePath) -> str:
    """A path as text, with `~` expanded."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise SparsaTypeError(f"the first argument must be a file's path, not {type(path).__name__}")
    name = os.fsdecode(path)
    if not name or "\0" in name:
        raise SparsaValueError(f"{name!r} is not a valid path")
    return os.path.expanduser(name)


def kind_of(name: str, extension: str) -> FileKind:
    """The kind that an extension stands for."""
    if extension not in EXTENSIONS:
        known = f"use one of {', '.join(EXTENSIONS)}, perhaps followed by .gz, .bz2 or .xz"
        raise SparsaValueError(f"{name}: cannot tell the kind of file from its extension; {known}")
    return EXTENSIONS[extension]
