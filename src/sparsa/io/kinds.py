"""The kinds of file, and the names that they go by."""

import enum
import os
import re

from sparsa.errors import SparsaTypeError, SparsaValueError

FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class FileKind(enum.Enum):
    """A kind of file. Its value is what messages call it."""

    MATRIX_MARKET = "a Matrix Market file"
    FROSTT = "a .tns file"
    SMTX = "a .smtx file"
    NPZ = "a .npz file"
    EDGE_LIST = "an edge list"
    ADJACENCY_LIST = "an adjacency list"
    TENSOR_TOOLBOX = "a Tensor Toolbox file"
    MATLAB = "a .mat file"
    LIBSVM = "a LIBSVM file"


WRITTEN = {
    **dict.fromkeys([".mtx", ".mm"], FileKind.MATRIX_MARKET),
    ".tns": FileKind.FROSTT,
    ".smtx": FileKind.SMTX,
    ".npz": FileKind.NPZ,
    **dict.fromkeys([".txt", ".csv", ".tsv", ".edges", ".edgelist", ".el", ".wel", ".dat"], FileKind.EDGE_LIST),
}
EXTENSIONS = {
    **WRITTEN,
    ".adjlist": FileKind.ADJACENCY_LIST,
    ".mat": FileKind.MATLAB,
    **dict.fromkeys([".libsvm", ".svm", ".svmlight", ".ffm"], FileKind.LIBSVM),
}
# Other formats whose lines could pass for edges: METIS's, point clouds, hypergraphs and dense matrices.
NOT_EDGE_LISTS = ".graph", ".metis", ".xyz", ".hgr", ".adj", ".matrix"
KIND_NAMES = "mtx, tns, smtx, npz, mat, edges, adjlist, libsvm"


def file_name(path: FilePath) -> str:
    """A path as text, with `~` expanded."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise SparsaTypeError(f"the first argument must be a file's path, not {type(path).__name__}")
    name = os.fsdecode(path)
    if not name or "\0" in name:
        raise SparsaValueError(f"{name!r} is not a valid path")
    return os.path.expanduser(name)


def named_kind(kind: str) -> FileKind:
    """The kind that a caller names: by an extension, with or without its dot, or as in "matrix market"."""
    word = re.sub(r"[\W_]", "", kind.lower()) if isinstance(kind, str) else None
    names = {member.name.lower().replace("_", ""): member for member in FileKind}
    if found := EXTENSIONS.get(f".{word}") or names.get(word or ""):
        return found
    raise (SparsaTypeError if word is None else SparsaValueError)(f"the kind must be one of {KIND_NAMES}, not {kind!r}")


def kind_to_write(name: str, extension: str) -> FileKind:
    """The kind that an extension stands for, if it can be written."""
    if extension not in WRITTEN:
        known = f"use one of {', '.join(WRITTEN)}, perhaps followed by .gz, .bz2 or .xz"
        raise SparsaValueError(f"{name}: its extension names no kind of file that can be written; {known}")
    return WRITTEN[extension]
