"""From a file to a tensor."""

import io
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sparsa.array.constructors import asarray, from_coo, optional_dtype
from sparsa.array.tensor import Tensor
from sparsa.compiler.formats.format import AnyFormat
from sparsa.errors import SparsaError, SparsaTypeError, SparsaValueError
from sparsa.io import frostt, matlab, matrix_market, npz, smtx, tensor_toolbox
from sparsa.io.contents import Entries, Request, checked_cast, has_values
from sparsa.io.edges import edge_list, networkx
from sparsa.io.file_errors import LabelledRowsError
from sparsa.io.kinds import EXTENSIONS, KIND_NAMES, NOT_EDGE_LISTS, FileKind, FilePath, file_name, named_kind
from sparsa.io.libsvm.reader import read_libsvm
from sparsa.io.memory import naming_memory_errors, require_room
from sparsa.io.streams import open_unpacked, read_whole, split_name, stored_size
from sparsa.io.text import Text

_TEXT_PARSERS = {
    FileKind.MATRIX_MARKET: matrix_market.parse,
    FileKind.FROSTT: frostt.parse,
    FileKind.TENSOR_TOOLBOX: tensor_toolbox.parse,
    FileKind.SMTX: smtx.parse,
    FileKind.EDGE_LIST: edge_list.parse,
    FileKind.ADJACENCY_LIST: networkx.parse_adjacency,
}
_BINARY_PARSERS = {FileKind.NPZ: npz.parse, FileKind.MATLAB: matlab.parse}
_OPTIONS = {
    FileKind.FROSTT: ["index_base", "header"],
    FileKind.TENSOR_TOOLBOX: ["index_base"],
    FileKind.EDGE_LIST: ["index_base", "columns", "header"],
    FileKind.ADJACENCY_LIST: ["index_base"],
    FileKind.NPZ: ["key", "columns"],
    FileKind.MATLAB: ["key"],
    FileKind.LIBSVM: ["index_base", "header", "bare_ids"],
}
_LIBSVM_LINE = re.compile(r"(?:[-+.\d][^\s:]*+\s++)?(?:qid:\S++\s++)?(?:\d++:[-+.\d][-+.:\deE]*+\s*+)++")
# Past both of these, CSR's row pointers would take hundreds of megabytes and dwarf the entries.
_HYPERSPARSE_ROWS = 1 << 26
_HYPERSPARSE_ROWS_PER_ENTRY = 16


def read(
    path: FilePath,
    format: AnyFormat | str | None = None,
    dtype: DTypeLike | None = None,
    *,
    kind: str | None = None,
    columns: Sequence[int | str] | None = None,
    header: bool | None = None,
    index_base: int | Sequence[int] | None = None,
    key: str | None = None,
    bare_ids: bool = False,
) -> Tensor:
    """Reads a matrix or tensor from a file, plain or compressed.

    A file that could mean two things raises `sparsa.io.AmbiguousFileError`, which names the option that settles it.

    Parameters
    ----------
    path
        A `.mtx`, `.tns`, `.smtx`, `.npz`, `.mat` or `.adjlist` file, an edge list, or the features of a LIBSVM file.
    format
        By default the one saved in a `.npz` or `.mat` file, `dense` for an array, `csr` for other matrices (`dcsr` if
        their rows vastly outnumber their entries), and `csf` at other ranks.
    dtype
        By default the file's own. A file with no values gives a tensor with none, unless `dtype` is given. A value
        that `dtype` cannot hold, rounding aside, is an error.
    kind
        Overrules the extension: `"mtx"`, `"tns"`, `"smtx"`, `"npz"`, `"mat"`, `"edges"`, `"adjlist"` or `"libsvm"`.
    columns
        An edge list's source, target and perhaps weight, each by its name in the header or its number from 0. For
        the edges in a `.npz` file, `(0, 1)` and perhaps the name of the weights' array.
    header
        Whether the first line of an edge list, a `.tns` file or a LIBSVM file holds names or counts, and not data.
    index_base
        The first index, 0 or 1: one for all dimensions, or one for each. By default a graph's nodes start at 0, and
        a `.tns` file at 1 unless every mode holds a 0.
    key
        Which matrix of a `.mat` or `.npz` file to read.
    bare_ids
        As for `read_libsvm`.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("roads.csv").write_text("from,to,weight\\n0,1,0.5\\n1,0,2\\n")
    >>> sa.read("roads.csv").to_numpy()
    array([[0. , 0.5],
           [2. , 0. ]])
    """
    name, given = file_name(path), None if kind is None else named_kind(kind)
    if header is not None and not isinstance(header, bool | np.bool_):  # to pandas, header=0 means that there is one
        raise SparsaTypeError(f"header must be True, False or None, not {header!r}")
    options = _checked_columns(columns), None if header is None else bool(header), key, bool(bare_ids) or None
    request = Request(optional_dtype(dtype), _checked_bases(index_base), *options)
    with naming_memory_errors(name):
        contents, saved_format = _parse(name, given, request)
        contents, narrow = _widened(contents)
        wanted = narrow if request.dtype is None else request.dtype
        try:
            tensor = _assemble(contents, saved_format if format is None else format)
            return tensor if wanted is None else _cast(tensor, wanted)
        except SparsaError as error:
            raise type(error)(f"{name}: {error}") from None


def _checked_columns(columns: Any) -> tuple[int | str, ...] | None:
    if columns is None:
        return None
    wanted = f"columns must be the source, the target and perhaps the weight, by name or number from 0, not {columns!r}"
    chosen = columns.tolist() if isinstance(columns, np.ndarray) else columns
    if not isinstance(chosen, list | tuple | range) or not all(isinstance(c, str | int | np.integer) for c in chosen):
        raise SparsaTypeError(wanted)
    if len(chosen) not in (2, 3) or any(not isinstance(column, str) and column < 0 for column in chosen):
        raise SparsaValueError(wanted)
    return tuple(column if isinstance(column, str) else int(column) for column in chosen)


def _checked_bases(index_base: int | Sequence[int] | None) -> tuple[int, ...] | None:
    if index_base is None:
        return None
    bases = list(index_base) if isinstance(index_base, list | tuple) else np.ravel(index_base).tolist()
    if not bases or any(base not in (0, 1) for base in bases):
        raise SparsaValueError(f"index_base must be 0 or 1, or one of those for each dimension, not {index_base!r}")
    return tuple(map(int, bases))


def _parse(name: str, given: FileKind | None, request: Request) -> tuple[Any, str | None]:
    """A file's contents, and the format that it names."""
    extension = split_name(name)[0]
    kind = given or EXTENSIONS.get(extension)
    if kind is FileKind.LIBSVM:
        return _libsvm_features(name, _checked_options(name, kind, request)), None
    require_room(f"{name}: reading it", 2 * (stored_size(name) or 0))
    with open_unpacked(name) as stream:
        kind = given or _binary_kind(stream) or kind
        if kind in _BINARY_PARSERS:
            return _BINARY_PARSERS[kind](name, read_whole(name, stream), _checked_options(name, kind, request))
        text = Text(name, stream)
        kind = _text_kind(text, extension, given)
        try:
            return _TEXT_PARSERS[kind](text, _checked_options(name, kind, request)), None
        except SparsaValueError as error:
            if given or extension in EXTENSIONS or kind is not FileKind.EDGE_LIST:
                raise
            doubt = f'it was taken for an edge list; for another kind ({KIND_NAMES}), pass one as in kind="tns"'
            raise type(error)(f"{error}; {doubt}") from None


def _binary_kind(stream: io.BufferedReader) -> FileKind | None:
    start = stream.peek(32)
    return FileKind.NPZ if start.startswith(npz.MAGIC) else FileKind.MATLAB if start.startswith(matlab.MAGIC) else None


def _text_kind(text: Text, extension: str, given: FileKind | None) -> FileKind:
    """What a file says it is overrules its extension. Text under an unknown extension is an edge list."""
    if given in (None, FileKind.FROSTT, FileKind.TENSOR_TOOLBOX):
        if tensor_toolbox.has_banner(text):
            return FileKind.TENSOR_TOOLBOX
        if given is not None:
            return FileKind.FROSTT
    if given is not None:
        return given
    if matrix_market.BANNER.match(head := text.head()):
        return FileKind.MATRIX_MARKET
    if networkx.ADJACENCY_BANNER.match(head):
        return FileKind.ADJACENCY_LIST
    if extension in NOT_EDGE_LISTS:
        cause = f"{extension} names a format that is not read, unlike {', '.join(EXTENSIONS)}"
        raise text.ambiguity(None, f'{cause}; if this is an edge list all the same, pass kind="edges"')
    kind = EXTENSIONS.get(extension, FileKind.EDGE_LIST)
    for line in itertools.islice(text.lines(), 10 if kind is FileKind.EDGE_LIST else 0):
        if _LIBSVM_LINE.fullmatch(line.content):
            advice = 'read_libsvm gives its rows and labels; for the rows alone, pass kind="libsvm"'
            raise LabelledRowsError(
                f"{text.place(line.start)}: this holds id:value pairs, as a LIBSVM file does; {advice}"
            )
    return kind


def _checked_options(name: str, kind: FileKind, request: Request) -> Request:
    for option, value in request._asdict().items():
        if value is not None and option not in ("dtype", *_OPTIONS.get(kind, ())):
            raise SparsaValueError(f"{name}: {option}= does not apply to {kind.value}")
    return request


def _libsvm_features(name: str, request: Request) -> Any:
    return read_libsvm(
        name,
        zero_based="auto" if request.index_base is None else request.bases(name, 2, default=1)[1] == 0,
        multilabel=True,
        dtype=np.float64 if request.dtype is None else request.dtype,
        header="auto" if request.header is None else request.header,
        bare_ids=bool(request.bare_ids),
    )[0]


def _widened(contents: Any) -> tuple[Any, np.dtype[Any] | None]:
    """Entries of narrow integers as int64, in which repeats can be summed, and the dtype that they had."""
    values = contents.values if isinstance(contents, Entries) else None
    if values is None or values.dtype.kind not in "iu" or values.itemsize == 8:
        return contents, None
    return contents._replace(values=values.astype(np.int64)), values.dtype


def _assemble(contents: Any, format: AnyFormat | str | None) -> Tensor:
    if not isinstance(contents, Entries):
        return asarray(contents, format=format, copy=False)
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
