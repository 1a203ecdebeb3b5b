"""Parses files once, and keeps their rows for every epoch: in memory, and past a budget in a temporary file."""

import contextlib
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np

from sparsa.backends.cpu.runtime.settings import thread_count
from sparsa.cli.inputs import Reading
from sparsa.compiler.formats.levels import Array
from sparsa.errors import SparsaValueError
from sparsa.io.file_errors import file_error
from sparsa.io.file_shards import seeded
from sparsa.io.libsvm.blocks import Block, Request, read_blocks
from sparsa.io.libsvm.header import Choice
from sparsa.io.row_buffers import Rows, cut_batches, index_dtype, sort_rows

# These two decide a run's order and a model's columns, so model files depend on them.
_CHUNK_ROWS = 1024
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def read_rows(
    names: Iterable[str], reading: Reading, hash_bits: int | None, inspect: Callable[[Block], object]
) -> Generator[Rows, None, None]:
    """The rows of some files, with NaN for a missing label. Ids stay as written, so no index base is guessed."""
    header: Choice = "auto" if reading.header is None else reading.header
    request = Request(np.dtype(np.float32), "optional", header=header, bare_ids=reading.bare_ids)
    for name in names:
        with contextlib.closing(read_blocks(name, request, thread_count())) as blocks:
            for block in blocks:
                rows = block.rows
                assert rows.values is not None
                if not (is_finite := np.isfinite(rows.values)).all():
                    entry = int(is_finite.argmin())
                    cause = f"the value of id {rows.ids[entry]} is {rows.values[entry]}, and a model needs finite ones"
                    raise SparsaValueError(f"{block.place_of_entry(entry)}: {cause}")
                inspect(block)
                yield rows if hash_bits is None else _hashed(rows, hash_bits)


def _hashed(rows: Rows, bits: int) -> Rows:
    ids = rows.ids.astype(np.uint64) * _GOLDEN_RATIO >> np.uint64(64 - bits)
    return sort_rows(replace(rows, ids=ids.view(np.int64)), sum_repeats=True)


class Examples:
    """Chunks of rows that can be read in any order, which is what mixes a large file that is sorted by label."""

    def __init__(self, memory: float, folder: str) -> None:
        self.rows = self.entries = self.columns = self.checksum = 0
        self._budget, self._folder, self._bytes = memory * 2**20, folder, 0
        self._chunks: list[Rows | tuple[int, int, int, np.dtype[Any]]] = []
        self._file: IO[bytes] | None = None

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # a full disk has been reported already
                self._file.close()

    def fill(self, runs: Iterable[Rows]) -> None:
        for chunk in cut_batches(runs, _CHUNK_ROWS, 0, seeded(0)):
            assert chunk.values is not None
            greatest = int(chunk.ids.max(initial=-1))
            ids = chunk.ids.astype(index_dtype(greatest), copy=False)
            arrays = chunk.offsets, chunk.labels, ids, chunk.values
            for array in arrays:
                self.checksum = zlib.crc32(array.data, self.checksum)
            self.rows, self.entries = self.rows + len(chunk), self.entries + len(ids)
            self.columns = max(self.columns, greatest + 1)
            self._bytes += sum(array.nbytes for array in arrays)
            if self._bytes <= self._budget:
                self._chunks.append(replace(chunk, ids=ids))
            else:
                self._chunks.append((self._spill(arrays), len(chunk), len(ids), ids.dtype))

    def _spill(self, arrays: Sequence[Array]) -> int:
        try:
            # It has no name, so not even a killed process leaves it behind.
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            start = self._file.tell()
            self._file.writelines(array.data for array in arrays)
            self._file.flush()
        except OSError as error:
            raise file_error("keep the examples that do not fit --memory in", self._folder, error) from None
        return start

    def _chunk(self, number: int) -> Rows:
        if isinstance(chunk := self._chunks[number], Rows):
            return chunk
        assert self._file is not None
        start, rows, entries, id_dtype = chunk
        self._file.seek(start)
        layout = (np.int64, rows + 1), (np.float64, rows), (id_dtype, entries), (np.float32, entries)
        read = self._file.read
        offsets, labels, ids, values = (
            np.frombuffer(read(count * np.dtype(kind).itemsize), kind) for kind, count in layout
        )
        return Rows(offsets, ids, values, labels)

    def chunks(self, most: int | None = None) -> Iterator[Rows]:
        """The rows in the files' order, or an even sample of about `most` chunks."""
        stride = 1 if most is None else max(1, len(self._chunks) // most)
        return map(self._chunk, range(0, len(self._chunks), stride))

    def shuffled(
        self, prepare: Callable[[Rows], Rows], batch_size: int, seeds: tuple[int, ...], skip: int
    ) -> Iterator[Rows]:
        """One epoch's batches: chunks in a random order, mixed in a window as large as the budget."""
        random, window = seeded(*seeds), max(1, int(self.rows * min(1, self._budget / self._bytes)))
        order = random.permutation(len(self._chunks)).tolist()
        return cut_batches((prepare(self._chunk(number)) for number in order), batch_size, window, random, skip)
