"""NumPy archives: those of `scipy.sparse.save_npz`, and those with an array of edges. Nothing is unpickled."""

import io
import math
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from sparsa.errors import CoordinateError, SparsaError, SparsaValueError
from sparsa.io.contents import Entries
from sparsa.io.text import quoted
from sparsa.runtime.settings import require_memory
from sparsa.storage.checks import LARGEST_SIZE

MAGIC = b"PK\x03\x04", b"PK\x05\x06"
_KINDS = {"iu": "integers", "biufc": "numbers", "SU": "text"}
_WEIGHTS = "weights", "edge_weights", "edge_weight"
_PER_NODE = "node_features", "node_labels"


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

        self.name = name
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(data))
        except Exception as error:  # what damage raises in `zipfile` is not documented, and of many classes
            cause = "the archive is cut off or damaged" if data.startswith(MAGIC) else "this is not a NumPy archive"
            raise self.error(f"{cause} ({error})") from None
        self.keys = [member.removesuffix(".npy") for member in self._zip.namelist() if member.endswith(".npy")]

    def error(self, cause: str) -> SparsaValueError:
        return SparsaValueError(f"{self.name}: {cause}")

    def array(self, key: str, kinds: str, rank: int | None = None) -> NDArray[Any]:
        if key not in self.keys:
            raise self.error(f"the archive has no array {key!r}")
        try:
            with self._zip.open(f"{key}.npy") as member:
                shape, dtype = array_header(member)
                if dtype.kind not in kinds:
                    found = "pickled objects, which are never loaded" if dtype.hasobject else dtype
                    raise self.error(f"the array {key!r} must hold {_KINDS[kinds]}, not {found}")
                if rank is not None and len(shape) != rank:
                    raise self.error(f"the array {key!r} must have rank {rank}, not the shape {shape}")
                require_memory(f"{self.name}: the array {key!r} of shape {shape}", math.prod(shape) * dtype.itemsize)
                member.seek(0)
                array = np.lib.format.read_array(member, allow_pickle=False)
        except SparsaError:
            raise
        except Exception as error:
            raise self.error(f"the array {key!r} is cut off or damaged ({error})") from None
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def indices(self, key: str, rank: int, least: int, end: int) -> NDArray[Any]:
        array = self.array(key, "iu", rank)
        if array.size and (int(array.min()) < least or int(array.max()) >= end):
            place = np.unravel_index(np.argmax((array < least) | (array >= end)), array.shape)
            cause = f"{key}[{', '.join(map(str, place))}] is {array[place]}, outside the range {least} to {end - 1}"
            raise CoordinateError(f"{self.name}: {cause}")
        return array if array.dtype == np.int32 else array.astype(np.int64, copy=False)


def _edges(archive: _Archive, key: str) -> Entries:
    size = next((len(np.atleast_1d(archive.array(k, "biufc"))) for k in _PER_NODE if k in archive.keys), None)
    edges = archive.indices(key, 2, 0, LARGEST_SIZE if size is None else size)
    # Two rows of three could as well be two weighted edges.
    if key == "edges" and (edges.shape[1] == 2 or edges.shape == (2, 3)):
        edges = edges.T
    if len(edges) != 2:
        raise archive.error(f"the array {key!r} must have the shape {'(n, 2)' if key == 'edges' else '(2, n)'}")
    weights = next((archive.array(k, "biufc", 1) for k in _WEIGHTS if k in archive.keys), None)
    if weights is not None and len(weights) != edges.shape[1]:
        raise archive.error(f"there are {edges.shape[1]} edges and {len(weights)} weights")
    size = int(edges.max(initial=-1)) + 1 if size is None else size
    return Entries(list(edges), weights, (size, size))


def _coordinates(archive: _Archive, shape: tuple[int, ...]) -> Entries:
    if "coords" in archive.keys:
        coordinates = list(archive.indices("coords", 2, 0, max(shape)))
    else:
        coordinates = [archive.indices(key, 1, 0, size) for key, size in zip(("row", "col"), (1, *shape)[-2:])]
        coordinates = coordinates[-len(shape) :]
    values = archive.array("data", "biufc", 1)
    if len(coordinates) != len(shape) or any(len(index) != len(values) for index in coordinates):
        raise archive.error(f"the coordinates do not match {len(values)} values in the shape {shape}")
    return Entries(coordinates, values, shape)


def _compressed(archive: _Archive, format: str, shape: tuple[int, ...]) -> tuple[NDArray[Any], ...]:
    values = archive.array("data", "biufc", 3 if format == "bsr" else 1)
    outer, inner = (1, *shape)[-2:][:: -1 if format == "csc" else 1]
    if format == "bsr":
        if 0 in values.shape[1:] or outer % values.shape[1] or inner % values.shape[2]:
            raise archive.error(f"blocks of the shape {values.shape[1:]} do not tile the shape {shape}")
        outer, inner = outer // values.shape[1], inner // values.shape[2]
    indices = archive.indices("indices", 1, 0, inner)
    pointers = archive.indices("indptr", 1, 0, len(indices) + 1)
    if len(values) != len(indices):
        raise archive.error(f"there are {len(indices)} indices and {len(values)} values")
    if len(pointers) != outer + 1 or pointers[0] != 0 or (pointers[1:] < pointers[:-1]).any():
        raise archive.error(f"indptr must be {outer + 1} numbers that start at 0 and never decrease")
    return values, indices, pointers


def parse(name: str, data: bytes) -> tuple[Any, str | None]:
    """A SciPy array or `Entries`, and for the latter the format that they were saved in, if any."""
    archive = _Archive(name, data)
    if "format" not in archive.keys:
        if key := next((key for key in ("edges", "edge_index") if key in archive.keys), None):
            return _edges(archive, key), None
        found = ", ".join(map(quoted, archive.keys[:10])) or "no arrays"
        raise archive.error(f"expected a SciPy sparse matrix or an 'edges' array; the archive holds {found}")
    format = archive.array("format", "SU", 0).tobytes().replace(b"\0", b"").decode(errors="replace")
    if format not in ("csr", "csc", "bsr", "dia", "coo"):
        raise archive.error(f"the format {quoted(format)} is not one of csr, csc, bsr, dia, coo")
    shape = tuple(archive.indices("shape", 1, 0, LARGEST_SIZE + 1).tolist())
    if len(shape) not in {"coo": range(1, 33), "csr": (1, 2)}.get(format, (2,)):
        raise archive.error(f"a {format} array cannot have the shape {shape}")
    if format == "coo":
        return _coordinates(archive, shape), format
    arrays: tuple[NDArray[Any], ...]
    if format == "dia":
        arrays = archive.array("data", "biufc", 2), archive.indices("offsets", 1, -LARGEST_SIZE, LARGEST_SIZE)
    else:
        arrays = _compressed(archive, format, shape)
    import scipy.sparse

    try:
        return getattr(scipy.sparse, f"{format}_array")(arrays, shape=shape), None
    except (ValueError, OverflowError) as error:
        raise archive.error(f"this is not a valid {format} array: {error}") from None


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
