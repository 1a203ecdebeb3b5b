"""Runs of training examples as plain arrays, and how they are cut into batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from sparsa.array.tensor import Tensor
from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.compiler.formats.format import Format
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Expression, as_index, cast, offset
from sparsa.compiler.loop.types import INT64
from sparsa.storage.checks import LARGEST_SIZE
from sparsa.storage.compressed_rows import pack_rows, rows_pattern

CSR: Format = Format("csr")
BAGS: Format = Format("(i, j) -> (i: dense, j: compressed(nonunique))")


@Routine
def _chosen_offsets(
    builder: Builder, offsets: routine.Array, chosen: routine.Array, result: routine.Array
) -> Expression:
    total = builder.variable(0, "total")
    with builder.loop(0, chosen.length) as place:
        builder.store(result.data, place, cast(total, INT64))
        row = builder.let(as_index(chosen.data[place]))
        builder.assign(total, total + as_index(offsets.data[row + 1] - offsets.data[row]))
    builder.store(result.data, chosen.length, cast(total, INT64))
    return total


@Routine
def _copy_rows(
    builder: Builder,
    offsets: routine.Array,
    chosen: routine.Array,
    item_bytes: Expression,
    source: routine.Array,
    target: routine.Array,
) -> None:
    written = builder.variable(0, "written")
    with builder.loop(0, chosen.length) as place:
        row = builder.let(as_index(chosen.data[place]))
        start, end = (builder.let(as_index(offsets.data[row + side]) * item_bytes) for side in (0, 1))
        builder.copy_bytes(offset(target.data, written), offset(source.data, start), end - start)
        builder.assign(written, written + end - start)


def index_dtype(columns: int) -> type[np.signedinteger[Any]]:
    """The type of a pattern's coordinates."""
    return np.int32 if columns < 2**31 else np.int64


@dataclass(frozen=True, eq=False)
class Rows:
    """Examples in compressed rows, each sorted by id. `ids`, `values` and `fields` go by entry, the rest by row."""

    offsets: Array
    ids: Array
    values: Array | None
    labels: Array
    queries: Array | None = None
    fields: Array | None = None
    weights: Array | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def _arrays(self) -> list[Any]:
        return [self.offsets, self.ids, self.values, self.labels, self.queries, self.fields, self.weights]

    @property
    def nbytes(self) -> int:
        return sum([array.nbytes for array in self._arrays if array is not None])

    def copy(self) -> Rows:
        arrays: list[Any] = [None if array is None else array.copy() for array in self._arrays]
        return Rows(*arrays)

    @staticmethod
    def joined(runs: Sequence[Rows]) -> Rows:
        """One or more runs, end to end."""
        if len(runs) == 1:
            return runs[0]
        require_memory(f"holding {sum(map(len, runs)):,} rows", 2 * sum(run.nbytes for run in runs))
        starts = np.array([0, *itertools.accumulate([len(run.ids) for run in runs])])
        offsets = np.concatenate([starts[:1], *(run.offsets[1:] + start for run, start in zip(runs, starts))])
        _, *columns = zip(*[run._arrays for run in runs])
        joined: list[Any] = [None if column[0] is None else np.concatenate(column) for column in columns]
        return Rows(offsets, *joined)

    def take(self, chosen: Array) -> Rows:
        """A copy of some rows, by their int64 numbers."""
        labels, offsets = self.labels[chosen], np.empty(len(chosen) + 1, np.int64)
        count = _chosen_offsets(self.offsets, chosen, offsets)

        def entries(source: Array | None) -> Any:
            if source is None:
                return None
            target = np.empty(count, source.dtype)
            _copy_rows(self.offsets, chosen, source.itemsize, source.view(np.uint8), target.view(np.uint8))
            return target

        queries, weights = (None if array is None else array[chosen] for array in (self.queries, self.weights))
        return Rows(offsets, entries(self.ids), entries(self.values), labels, queries, entries(self.fields), weights)

    def span(self, start: int, stop: int) -> Rows:
        """A view of some neighbouring rows."""
        offsets = self.offsets[start : stop + 1]
        parts = slice(offsets[0], offsets[-1]), slice(start, stop)
        arrays = (
            (self.ids, 0),
            (self.values, 0),
            (self.labels, 1),
            (self.queries, 1),
            (self.fields, 0),
            (self.weights, 1),
        )
        views: list[Any] = [None if array is None else array[parts[by_row]] for array, by_row in arrays]
        return Rows(offsets - offsets[0], *views)

    def matrix(self, columns: int, format: Format = CSR) -> Tensor:
        """Checks nothing: the ids are in range, and repeat only if the format allows. The tensor takes the arrays."""
        ids = self.ids.astype(index_dtype(columns), copy=False)
        return Tensor._of(rows_pattern(format, (len(self), columns), self.offsets, ids), self.values)

    def as_batch(self, columns: int, format: Format = CSR) -> tuple[Any, ...]:
        """What a reader gives: `X` and `y`, and then the queries and the fields if they were kept."""
        labels = self.labels.tolist() if self.labels.dtype == object else self.labels
        extras = (array for array in (self.queries, self.fields) if array is not None)
        return self.matrix(columns, format), labels, *extras


def sort_rows(rows: Rows, sum_repeats: bool) -> Rows:
    """Sorts each row by its ids, which are int64 and not negative. Repeats keep their order, or are summed."""
    # A shape cannot hold the id 2^63 - 1, so the ids are counted from the least. Only both ends together do not fit.
    least, greatest = int(rows.ids.min(initial=LARGEST_SIZE)), int(rows.ids.max(initial=0))
    if not len(rows.ids) or greatest - least == LARGEST_SIZE:
        return rows
    shape, format = (len(rows), greatest - least + 1), CSR if sum_repeats else BAGS
    movement = pack_rows(rows.offsets, rows.ids - least, shape, format, ("offsets", "ids"), sum_repeats)
    level = movement.pattern.parts[0].levels[1]
    assert level.offsets is not None and level.coordinates is not None
    values, fields = (None if array is None else movement.apply(array) for array in (rows.values, rows.fields))
    return replace(rows, offsets=level.offsets, ids=level.coordinates + np.int64(least), values=values, fields=fields)


class _Cuttable(Protocol):
    def __len__(self) -> int: ...

    def take(self, chosen: Array) -> Self: ...

    @staticmethod
    def joined(runs: Any) -> Any: ...


Run = TypeVar("Run", bound=_Cuttable)


def cut_batches(
    runs: Iterable[Run], batch_size: int, shuffle_buffer: int, random: np.random.RandomState, skip: int = 0
) -> Iterator[Run]:
    """Batches from the `skip`-th on. They do not depend on where one run ends and the next starts.

    To shuffle, a window of rows is permuted, half of it goes out, and the next rows take its place.
    """
    window = shuffle_buffer + batch_size
    leaving = max(1, window // 2 // batch_size) * batch_size

    def batches(pool: Run, order: Array) -> Iterator[Run]:
        nonlocal skip
        starts = range(0, len(order), batch_size)
        skipped, skip = min(skip, len(starts)), max(0, skip - len(starts))
        for start in starts[skipped:]:
            yield pool.take(order[start : start + batch_size])

    def shuffled(order: Array) -> Array:
        return random.permutation(order) if shuffle_buffer else order

    held: list[Run] = []
    count = 0
    for run in runs:
        held.append(run)
        count += len(run)
        if count >= window:
            pool, held, waiting, used = run.joined(held), [], np.arange(0), 0
            while (end := used + window - len(waiting)) <= count:
                order = shuffled(np.concatenate([waiting, np.arange(used, end)]))
                yield from batches(pool, order[:leaving])
                waiting, used = order[leaving:], end
            held = [pool.take(np.concatenate([waiting, np.arange(used, count)]))]
            count = len(held[0])
            del pool
    if count:
        pool, held = held[0].joined(held), []
        yield from batches(pool, shuffled(np.arange(count)))
