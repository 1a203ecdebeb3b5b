"""`read_libsvm` and `stream_libsvm`."""

import contextlib
from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sparsa.array.constructors import optional_dtype
from sparsa.backends.cpu.runtime.settings import thread_count
from sparsa.compiler.formats.format import Format
from sparsa.errors import SparsaValueError
from sparsa.io.file_errors import AmbiguousFileError
from sparsa.io.file_shards import Batches, FilePaths, Stream, checked_count
from sparsa.io.kinds import FilePath, file_name
from sparsa.io.libsvm.blocks import Request, read_blocks
from sparsa.io.libsvm.header import Choice
from sparsa.io.libsvm.numbering import Numbering
from sparsa.io.memory import naming_memory_errors, require_room
from sparsa.io.read_ahead import Producer, prefetched
from sparsa.io.row_buffers import BAGS, CSR, Rows
from sparsa.io.streams import stored_size


def read_libsvm(
    path: FilePath,
    *,
    n_features: int | None = None,
    zero_based: Choice = "auto",
    multilabel: bool = False,
    dtype: DTypeLike = "float32",
    query_id: bool = False,
    fields: bool = False,
    header: Choice = "auto",
    bare_ids: bool = False,
) -> tuple[Any, ...]:
    """Reads a LIBSVM, SVMlight or libffm file, plain or compressed, as `(X, y)`.

    Parameters
    ----------
    path
        The file.
    n_features
        The number of columns. By default that of a count header, or else the least that holds every id.
    zero_based
        Whether ids start at 0. With "auto" they do if any id is 0, and start at 1 if any is `n_features`; otherwise at
        1, or at 0 under a count header.
    multilabel
        Whether a row may have several labels, or none.
    dtype
        The type of the values in `X`.
    query_id
        Adds an array of each row's qid to the result.
    fields
        Adds an array of each entry's libffm field, in the order of `X.values`. A row's repeated ids then stay apart, in
        a non-unique level.
    header
        Whether the first line holds the numbers of rows, features and labels.
    bare_ids
        If True, an id that has no value means 1. Otherwise it is an error.

    Returns
    -------
    X : Tensor
        A `csr` matrix, in which a row's repeated ids are summed.
    y : ndarray or list of tuple
        The labels as written: a float64 array, or with `multilabel` a tuple for each row.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("clicks.svm").write_text("+1 1:0.5 3:2\\n-1 2:1\\n")
    >>> X, y = sa.read_libsvm("clicks.svm")
    >>> X.to_numpy().tolist(), y.tolist()
    ([[0.5, 0.0, 2.0], [0.0, 1.0, 0.0]], [1.0, -1.0])
    """
    name, request = file_name(path), _request(dtype, multilabel, query_id, fields, header, bare_ids)
    numbering = Numbering(None if n_features is None else checked_count(n_features, "n_features", 0), _base(zero_based))
    runs, greatest, size = [], -1, 0
    with contextlib.closing(read_blocks(name, request, thread_count())) as blocks:
        for block in blocks:
            numbering.observe(block)
            runs.append(block.rows)
            greatest, size = max(greatest, block.greatest), size + block.rows.nbytes
            require_room(f"{name}: reading it", 2 * size, "use stream_libsvm", held=size)
    base = numbering.customary_base()
    columns = max(0, greatest + 1 - base) if numbering.columns is None else numbering.columns
    with naming_memory_errors(name):
        return _from_zero(Rows.joined(runs), base).as_batch(columns, _format(request))


def stream_libsvm(
    paths: FilePaths,
    batch_size: int,
    *,
    n_features: int,
    zero_based: Choice = "auto",
    shuffle_buffer: int = 0,
    seed: int = 0,
    skip: int = 0,
    multilabel: bool = False,
    dtype: DTypeLike = "float32",
    query_id: bool = False,
    fields: bool = False,
    header: Choice = "auto",
    bare_ids: bool = False,
) -> Batches:
    """Yields one pass over some files, in batches such as `read_libsvm` gives. Only the last may be short.

    Memory stays bounded. A background thread reads ahead, and ends when the generator is exhausted, closed or dropped.

    Parameters
    ----------
    paths
        A path, a pattern such as "day-*.svm.gz", or a list of those.
    batch_size
        The number of rows in a batch.
    n_features
        The number of columns.
    zero_based
        Whether ids start at 0, in all the files. "auto" first reads on until it meets id 0 or the id `n_features`. If
        there is neither, one file is read as `read_libsvm` would, and several are refused as ambiguous.
    shuffle_buffer
        If positive, the files come in a random order, and rows are mixed in a window of that many.
    seed
        The same seed gives the same batches.
    skip
        Leaves out the first so many batches, to resume a pass.
    multilabel, dtype, query_id, fields, header, bare_ids
        As for `read_libsvm`.

    Returns
    -------
    generator
        Of `(X, y)` batches, with the arrays that `query_id` and `fields` add.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("day-1.svm").write_text("1 0:1 7:2\\n" * 5)
    >>> [X.shape for X, y in sa.stream_libsvm("day-*.svm", 2, n_features=10)]
    [(2, 10), (2, 10), (1, 10)]
    """
    stream = Stream.checked(paths, batch_size, n_features, shuffle_buffer, seed, skip)
    request = _request(dtype, multilabel, query_id, fields, header, bare_ids)
    numbering = Numbering(stream.columns, _base(zero_based))
    if numbering.base is None and (pipe := next((name for name in stream.names if stored_size(name) is None), None)):
        raise SparsaValueError(f"{pipe}: a pipe cannot be read twice to find its index base; pass zero_based")

    def read(name: str) -> Generator[Rows, None, None]:
        with contextlib.closing(read_blocks(name, request)) as blocks:
            for block in blocks:
                numbering.observe(block)
                yield _from_zero(block.rows, numbering.customary_base())

    def produce(producer: Producer) -> Generator[tuple[tuple[Any, ...], int], None, None]:
        _find_base(stream.names, request, numbering, producer)
        yield from stream.batches(producer, read, _format(request))

    return prefetched(produce)


def _find_base(names: list[str], request: Request, numbering: Numbering, producer: Producer) -> None:
    has_ids = False
    for name in names if numbering.base is None else ():
        with contextlib.closing(producer.watched(read_blocks(name, request))) as blocks:
            for block in blocks:
                numbering.observe(block)
                if numbering.base is not None:
                    return
                has_ids |= block.greatest >= 0
    if has_ids and len(set(names)) > 1 and not numbering.has_header:
        raise AmbiguousFileError(
            f"the index base of {names[0]} and the other shards is ambiguous: none holds the id 0, nor the id "
            f"{numbering.columns} that is n_features; pass zero_based=False if their ids start at 1, or else True"
        )
    numbering.base = numbering.customary_base()


def _from_zero(rows: Rows, base: int) -> Rows:
    if base:
        np.subtract(rows.ids, 1, out=rows.ids)
    return rows


def _format(request: Request) -> Format:
    return BAGS if request.fields else CSR


def _checked_choice(value: Any, name: str) -> Choice:
    if isinstance(value, str) and value == "auto":
        return "auto"
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise SparsaValueError(f'{name} must be True, False or "auto", not {value!r}')
    return bool(value)


def _base(zero_based: Any) -> int | None:
    choice = _checked_choice(zero_based, "zero_based")
    return None if choice == "auto" else int(not choice)


def _request(dtype: DTypeLike, multilabel: bool, query_id: bool, fields: bool, header: Any, bare_ids: bool) -> Request:
    checked = optional_dtype("float32" if dtype is None else dtype)
    assert checked is not None
    choice = "auto" if header is None else _checked_choice(header, "header")
    labels: Any = "many" if multilabel else "one"
    return Request(checked, labels, bool(query_id), bool(fields), choice, bool(bare_ids))
