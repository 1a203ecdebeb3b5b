"""NumPy archives of a SciPy matrix, of `adj_*` arrays or of edges. Nothing is unpickled."""

import contextlib
import functools
import io
import math
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from sparsa.errors import CoordinateError, SparsaError, SparsaValueError
from sparsa.io.contents import Entries, Request, chosen_key, first_repeated
from sparsa.io.edges import roles
from sparsa.io.file_errors import AmbiguousFileError
from sparsa.io.memory import require_room
from sparsa.io.text import quoted
from sparsa.storage.checks import LARGEST_SIZE

MAGIC = b"PK\x03\x04", b"PK\x05\x06"
_KINDS = {"iu": "integers", "biufc": "numbers", "SU": "text"}
_PER_NODE = "node_features", "node_labels"
_EDGES = "edges", "edge_index"
_NOT_WEIGHTS = re.compile(r"edges|edge_index|shape|num_.*|node.*|.*masks?")
_USUALLY_PER_NODE = "x", "y", "pos", "labels", "features", "batch"
_SAMPLE = 30
_MOST_COLUMNS = 1024  # of one array that can be named, so that a header cannot ask for a billion names
# Graph benchmarks keep several matrices in an archive, as in "adj_indptr" or "attr_matrix.indptr".
_PREFIXED = re.compile(r"((.+)[_.])(?:indptr|row)")
_COPIES = 2  # an array is held beside the tensor made of it


def array_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype of a `.npy` file, which is left at its first element."""
    is_first = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype


class _Archive:
    """An archive's arrays, each checked before it is allocated."""

    def __init__(self, name: str, data: bytes) -> None:
        import zipfile

        self.name, self._held = name, 0
        self._sizes: dict[str, int] = {}  # the bytes of each array that is to be read
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(data))
        except Exception as error:  # what damage raises in `zipfile` is not documented, and of many classes
            cause = "the archive is cut off or damaged" if data.startswith(MAGIC) else "this is not a NumPy archive"
            raise self.error(f"{cause} ({error})") from None
        self.keys = [member.removesuffix(".npy") for member in self._zip.namelist() if member.endswith(".npy")]

    def error(self, cause: str) -> SparsaValueError:
        return SparsaValueError(f"{self.name}: {cause}")

    @contextlib.contextmanager
    def _open(self, key: str) -> Iterator[IO[bytes]]:
        if key not in self.keys:
            raise self.error(f"the archive has no array {key!r}")
        try:
            with self._zip.open(f"{key}.npy") as member:
                yield member
        except (SparsaError, MemoryError):
            raise
        except Exception as error:
            raise self.error(f"the array {key!r} is cut off or damaged ({error})") from None

    def shape(self, key: str, kinds: str | None = None, rank: int | None = None) -> tuple[int, ...]:
        """An array's shape, without unpacking it. With `kinds`, the array is to be read, and must fit in memory."""
        with self._open(key) as member:
            shape, dtype = array_header(member)
        if kinds is not None and dtype.kind not in kinds:
            found = "pickled objects, which are never loaded" if dtype.hasobject else dtype
            raise self.error(f"the array {key!r} must hold {_KINDS[kinds]}, not {found}")
        if rank is not None and len(shape) != rank:
            raise self.error(f"the array {key!r} must have rank {rank}, not the shape {shape}")
        if kinds is not None:
            self._sizes[key] = math.prod(shape) * dtype.itemsize
            what = f"{self.name}: reading the array {key!r} of shape {shape}"
            require_room(what, _COPIES * sum(self._sizes.values()), held=self._held)
        return shape

    def holds_numbers(self, key: str) -> bool:
        with self._open(key) as member:
            return array_header(member)[1].kind in "biufc"

    def array(self, key: str, kinds: str, rank: int | None = None) -> NDArray[Any]:
        self.shape(key, kinds, rank)
        with self._open(key) as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
        self._held += array.nbytes
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def indices(self, key: str, rank: int, least: int, end: int) -> NDArray[Any]:
        array = self.array(key, "iu", rank)
        if array.size and (int(array.min()) < least or int(array.max()) >= end):
            place = np.unravel_index(np.argmax((array < least) | (array >= end)), array.shape)
            cause = f"{key}[{', '.join(map(str, place))}] is {array[place]}, outside the range {least} to {end - 1}"
            raise CoordinateError(f"{self.name}: {cause}")
        return array if array.dtype == np.int32 else array.astype(np.int64, copy=False)


def _declared_shape(archive: _Archive) -> tuple[int, ...] | None:
    for key in "shape", "num_nodes":
        if key in archive.keys and (shape := archive.shape(key)) in ((), (1,), (2,)):
            return tuple(np.resize(archive.indices(key, len(shape), 0, LARGEST_SIZE), 2).tolist())
    return next(((*archive.shape(key), 1)[:1] * 2 for key in _PER_NODE if key in archive.keys), None)


def _check_weights(archive: _Archive, count: int) -> None:
    """Refuses named weights that do not fit the edges or memory, before anything is unpacked."""
    for key in archive.keys:
        if roles.role(key) == "weight" and key != "data":  # "data" may be anything
            if (shape := archive.shape(key))[:1] != (count,) or len(shape) > 2:
                cause = f"there are {count} edges, and the weights {key!r} have the shape {shape}"
                raise archive.error(f"{cause}; to leave them out, pass columns=(0, 1)")
            archive.shape(key, "biufc")


def _edge_columns(archive: _Archive, count: int, nodes: int, request: Request) -> dict[str, tuple[str, int]]:
    """The array and column of everything that has a number for each edge, by names such as "w" and "edge_attr[1]"."""
    found: dict[str, tuple[str, int]] = {}
    for key in archive.keys:
        if key == request.key or _NOT_WEIGHTS.fullmatch(key) or (key in _USUALLY_PER_NODE and count == nodes):
            continue
        shape, is_weight = archive.shape(key), roles.role(key) == "weight"
        if shape[:1] == (count,) and len(shape) <= 2 and archive.holds_numbers(key):
            if (width := math.prod(shape[1:])) == 1 or is_weight or key.startswith("edge"):
                found |= {key if width == 1 else f"{key}[{n}]": (key, n) for n in range(min(width, _MOST_COLUMNS))}
    return found


def _weights(archive: _Archive, ends: list[NDArray[Any]], nodes: int, request: Request) -> NDArray[Any] | None:
    """The values of an archive's edges, chosen by the rules for an edge list's columns."""
    count = len(ends[0])
    places = _edge_columns(archive, count, nodes, request) if len(request.columns or ()) != 2 else {}
    names = list(places)
    load = functools.cache(lambda key: archive.array(key, "biufc"))

    def column(name: str) -> NDArray[Any]:
        key, number = places[name]
        return load(key) if load(key).ndim == 1 else np.ascontiguousarray(load(key)[:, number])

    if request.columns is not None:
        if set(request.columns[:2]) != {0, 1} or not set(request.columns[2:]) <= set(names):
            listed = ", ".join(map(quoted, names[:10])) or "none"
            raise archive.error(f"its nodes are columns 0 and 1, and the arrays that could be weights are {listed}")
        return column(str(request.columns[2])) if request.columns[2:] else None
    samples = {number: column(name)[:_SAMPLE].real.astype(float) for number, name in enumerate(names)}
    try:
        chosen = roles.weight(names, samples, ())
        if (doubt := roles.doubt_if_repeated(names, samples, chosen)) and first_repeated(*ends) is not None:
            raise roles.UnclearColumnsError(doubt)
    except roles.UnclearColumnsError as error:
        example = min(names, key=lambda name: roles.role(name) not in ("weight", "measure"))
        choices = f'columns=(0, 1, "{example}") with the name of the weights, or columns=(0, 1) for none'
        raise AmbiguousFileError(f"{archive.name}: {error}; pass {choices}") from None
    return column(names[chosen[0]]) if chosen else None


def _edges(archive: _Archive, key: str, request: Request) -> Entries:
    shape = archive.shape(key, "iu", 2)
    # Two rows of three could as well be two weighted edges.
    is_tall = key != "edge_index" and (shape[1] == 2 or shape == (2, 3))
    if shape[is_tall] != 2:
        raise archive.error(f"the array {key!r} must have the shape {'(2, n)' if key == 'edge_index' else '(n, 2)'}")
    if request.columns is None:
        _check_weights(archive, shape[not is_tall])
    declared = _declared_shape(archive)
    edges = archive.indices(key, 2, 0, max(declared or [LARGEST_SIZE]))
    ends = list(edges.T if is_tall else edges)
    has_features = "x" in archive.keys and len(archive.shape("x")) == 2  # PyTorch Geometric's, a row for each node
    shape = declared or (max(int(edges.max(initial=-1)) + 1, archive.shape("x")[0] if has_features else 0),) * 2
    values, step = _weights(archive, ends, shape[0], request), -1 if request.columns and request.columns[0] else 1
    return Entries(ends[::step], values, shape[::step])


def _coordinates(archive: _Archive, prefix: str, shape: tuple[int, ...]) -> Entries:
    [count] = archive.shape(f"{prefix}data", "biufc", 1)
    mismatch = archive.error(f"the coordinates do not match {count} values in the shape {shape}")
    if (key := f"{prefix}coords") in archive.keys:
        if archive.shape(key, "iu", 2) != (len(shape), count):
            raise mismatch
        coordinates = list(archive.indices(key, 2, 0, max(shape)))
    else:
        keys = [f"{prefix}row", f"{prefix}col"][-len(shape) :]
        if [archive.shape(key, "iu", 1) for key in keys] != [(count,)] * len(shape):
            raise mismatch
        coordinates = [archive.indices(key, 1, 0, size) for key, size in zip(keys, shape)]
    return Entries(coordinates, archive.array(f"{prefix}data", "biufc"), shape)


def _compressed(archive: _Archive, prefix: str, format: str, shape: tuple[int, ...]) -> tuple[NDArray[Any], ...]:
    data, indices, indptr = (prefix + key for key in ("data", "indices", "indptr"))
    count, *block = archive.shape(data, "biufc", 3 if format == "bsr" else 1)
    outer, inner = (1, *shape)[-2:][:: -1 if format == "csc" else 1]
    if block:
        if 0 in block or outer % block[0] or inner % block[1]:
            raise archive.error(f"blocks of the shape {tuple(block)} do not tile the shape {shape}")
        outer, inner = outer // block[0], inner // block[1]
    if (length := archive.shape(indices, "iu", 1)[0]) != count:
        raise archive.error(f"there are {length} indices and {count} values")
    bad_pointers = archive.error(f"{indptr} must be {outer + 1} numbers that start at 0 and never decrease")
    if archive.shape(indptr, "iu", 1) != (outer + 1,):
        raise bad_pointers
    pointers = archive.indices(indptr, 1, 0, count + 1)
    if pointers[0] != 0 or (pointers[1:] < pointers[:-1]).any():
        raise bad_pointers
    return archive.array(data, "biufc"), archive.indices(indices, 1, 0, inner), pointers


def _matrix(archive: _Archive, prefix: str) -> tuple[Any, str | None]:
    """The matrix whose arrays have SciPy's names after a prefix."""
    if (key := f"{prefix}format") in archive.keys:
        format = archive.array(key, "SU", 0).tobytes().replace(b"\0", b"").decode(errors="replace")
    else:
        format = "csr" if f"{prefix}indptr" in archive.keys else "coo"
    if format not in ("csr", "csc", "bsr", "dia", "coo"):
        raise archive.error(f"the format {quoted(format)} is not one of csr, csc, bsr, dia, coo")
    [rank] = archive.shape(f"{prefix}shape", "iu", 1)
    if rank not in {"coo": range(1, 33), "csr": (1, 2)}.get(format, (2,)):
        raise archive.error(f"a {format} array cannot have a shape of rank {rank}")
    shape = tuple(archive.indices(f"{prefix}shape", 1, 0, LARGEST_SIZE + 1).tolist())
    if format == "coo":
        return _coordinates(archive, prefix, shape), format
    arrays: tuple[NDArray[Any], ...]
    if format == "dia":
        offsets = archive.indices(f"{prefix}offsets", 1, -LARGEST_SIZE, LARGEST_SIZE)
        arrays = archive.array(f"{prefix}data", "biufc", 2), offsets
    else:
        arrays = _compressed(archive, prefix, format, shape)
    import scipy.sparse

    try:
        matrix = getattr(scipy.sparse, f"{format}_array")(arrays, shape=shape)
    except (ValueError, OverflowError) as error:
        raise archive.error(f"this is not a valid {format} array: {error}") from None
    if format == "dia" or matrix.dtype.kind not in "iu" or matrix.has_canonical_format:
        return matrix, None
    listed = matrix.tocoo()  # as entries, the sums of its repeats are checked for overflow
    format = "bsr({},{})".format(*matrix.blocksize) if format == "bsr" else format if rank == 2 else "csf"
    return Entries(listed.coords, listed.data, shape), format


def parse(name: str, data: bytes, request: Request) -> tuple[Any, str | None]:
    """A SciPy array or `Entries`, and for the latter the format that they were saved in, if any."""
    archive = _Archive(name, data)

    def matrix(prefix: str) -> tuple[Any, str | None]:
        if request.columns is not None:
            raise archive.error("columns= does not apply to an archive's matrices, only to its edges")
        return _matrix(archive, prefix)

    if "format" in archive.keys and request.key is None:
        return matrix("")
    matches = filter(None, map(_PREFIXED.fullmatch, archive.keys))
    prefixes = {match[2]: match[1] for match in matches if f"{match[1]}shape" in archive.keys}
    keys = [*prefixes, *(key for key in archive.keys if key in (*_EDGES, request.key))]
    if not keys:
        found = ", ".join(map(quoted, archive.keys[:10])) or "no arrays"
        raise archive.error(f"expected a SciPy sparse matrix, 'adj_*' arrays or 'edges'; the archive holds {found}")
    graphs = [key for key in keys if key in _EDGES or key.startswith("adj")]
    key = chosen_key(name, request, keys, graphs)
    return matrix(prefixes[key]) if key in prefixes else (_edges(archive, key, request), None)


def save(stream: IO[bytes], contents: Any) -> None:
    """Writes a SciPy array, or `Entries` with values, under the names that `scipy.sparse.load_npz` expects."""
    import zipfile

    arrays: dict[str, Any]
    if isinstance(contents, Entries):
        arrays = {"format": b"coo", "data": contents.values}
        is_matrix = len(contents.shape) == 2
        arrays |= dict(zip(("row", "col"), contents.coordinates)) if is_matrix else {"coords": contents.coordinates}
    else:
        keys = ("data", "offsets") if contents.format == "dia" else ("data", "indices", "indptr")
        arrays = {"format": contents.format.encode(), **{key: getattr(contents, key) for key in keys}}
    # A zip file is written with seeks, which a compressor or a pipe would not allow.
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for key, array in {**arrays, "shape": contents.shape, "_is_array": True}.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
    stream.write(buffer.getbuffer())
