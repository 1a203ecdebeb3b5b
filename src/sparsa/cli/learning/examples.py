"""Parses files once, and keeps their rows for every epoch: in memory, and past a budget in a temporary file."""

import contextlib
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np

from sparsa.compiler.formats.levels import Array
from sparsa.io.file_errors import file_error
from sparsa.io.file_shards import seeded
from sparsa.io.row_buffers import Rows, cut_batches, index_dtype

_CHUNK_ROWS = 1024  # it decides a run's order, so model files depend on it


def in_chunks(runs: Iterable[Rows], size: int | None = None) -> Iterator[Rows]:
    """The rows in order, `size` at a time. A chunk that lies within one run is a view of it."""
    size, held, count = size or _CHUNK_ROWS, [], 0
    for run in runs:
        start = 0
        while start < len(run):
            stop = min(len(run), start + size - count)
            held.append(run.span(start, stop))
            count, start = count + stop - start, stop
            if count == size:
                yield Rows.joined(held)
                held, count = [], 0
    if held:
        yield Rows.joined(held)


class Examples:
    """Chunks of rows that can be read in any order, which is what mixes a large file that is sorted by label."""

    def __init__(self, memory: float, folder: str) -> None:
        self.rows = self.entries = self.columns = self.checksum = 0
        self.marks: list[tuple[int, int]] = []  # the rows and the checksum after each chunk
        self.keeps = True  # if not, further chunks are only counted
        self._budget, self._folder, self._bytes = memory * 2**20, folder, 0
        self._chunks: list[Rows | tuple[int, int, int, np.dtype[Any], bool]] = []
        self._file: IO[bytes] | None = None

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # a full disk has been reported already
                self._file.close()

    def add(self, chunk: Rows) -> Rows:
        assert chunk.values is not None
        greatest = int(chunk.ids.max(initial=-1))
        ids = chunk.ids.astype(index_dtype(greatest), copy=False)
        arrays = [chunk.offsets, chunk.labels, ids, chunk.values, *([] if chunk.weights is None else [chunk.weights])]
        for array in arrays:
            self.checksum = zlib.crc32(array.data, self.checksum)
        self.rows, self.entries = self.rows + len(chunk), self.entries + len(ids)
        self.marks.append((self.rows, self.checksum))
        self.columns = max(self.columns, greatest + 1)
        self._bytes += sum(array.nbytes for array in arrays)
        chunk = replace(chunk, ids=ids)
        if self.keeps and len(chunk) and self._bytes <= self._budget:
            self._chunks.append(chunk.copy())  # a view would keep its whole run
        elif self.keeps and len(chunk):
            self._chunks.append((self._spill(arrays), len(chunk), len(ids), ids.dtype, chunk.weights is not None))
        return chunk

    def _spill(self, arrays: Sequence[Array]) -> int:
        try:
            # It has no name, so not even a killed process leaves it behind.
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            start = self._file.seek(0, os.SEEK_END)
            self._file.writelines(array.data for array in arrays)
            self._file.flush()
        except OSError as error:
            raise file_error("keep the examples that do not fit --memory in", self._folder, error) from None
        return start

    def _chunk(self, number: int) -> Rows:
        if isinstance(chunk := self._chunks[number], Rows):
            return chunk
        assert self._file is not None
        start, rows, entries, id_dtype, has_weights = chunk
        self._file.seek(start)
        layout = (np.int64, rows + 1), (np.float64, rows), (id_dtype, entries), (np.float32, entries)
        read = self._file.read
        offsets, labels, ids, values = (
            np.frombuffer(read(count * np.dtype(kind).itemsize), kind) for kind, count in layout
        )
        weights = np.frombuffer(read(4 * rows), np.float32) if has_weights else None
        return Rows(offsets, ids, values, labels, weights=weights)

    def chunks(self, most: int | None = None) -> Iterator[Rows]:
        """The rows in the files' order, or an even sample of about `most` chunks."""
        stride = 1 if most is None else max(1, len(self._chunks) // most)
        return map(self._chunk, range(0, len(self._chunks), stride))

    def moments(self, numbers: Callable[[Rows], Any]) -> tuple[Array, Array]:
        """The mean and standard deviation of each column of `numbers`, without its NaNs. A deviation of 0 is 1."""
        count, mean, squares = np.zeros(()), np.zeros(()), np.zeros(())
        for chunk in self.chunks():  # by Chan's update, since a sum of squares would lose the spread of a large mean
            values = np.asarray(numbers(chunk), np.float64)
            added = np.count_nonzero(~np.isnan(values), axis=0)
            own = np.nansum(values, axis=0) / np.maximum(added, 1)
            share = added / np.maximum(count + added, 1)
            squares = squares + np.nansum(np.square(values - own), axis=0) + np.square(own - mean) * count * share
            count, mean = count + added, mean + (own - mean) * share
        spread = np.sqrt(squares / np.maximum(count, 1))
        return mean, np.where(spread > 1e-14 * abs(mean), spread, 1.0)

    def shuffled(
        self, prepare: Callable[[Rows], Rows], batch_size: int, seeds: tuple[int, ...], skip: int
    ) -> Iterator[Rows]:
        """One epoch's batches: chunks in a random order, mixed in a window as large as the budget."""
        random, window = seeded(*seeds), max(1, int(self.rows * min(1, self._budget / self._bytes)))
        order = random.permutation(len(self._chunks)).tolist()
        return cut_batches((prepare(self._chunk(number)) for number in order), batch_size, window, random, skip)
