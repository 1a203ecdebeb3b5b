"""Brings any data to one scale, so that one learning rate suits it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sparsa.cli.learning.examples import Examples
from sparsa.compiler.formats.levels import Array
from sparsa.io.row_buffers import Rows

_SAMPLED_CHUNKS = 256
_LARGEST_TABLE = 1 << 24  # past this id, divisors are searched for


@dataclass(frozen=True, eq=False)
class Scaling:
    """Divides the sorted features `ids` by their `divisors`, and multiplies all by `gain`. Drops new ids."""

    columns: int
    ids: Array
    divisors: Array
    gain: float

    @staticmethod
    def none(columns: int) -> "Scaling":
        return Scaling(columns, np.zeros(0, np.int64), np.zeros(0, np.float32), 1.0)

    @staticmethod
    def fitted(examples: Examples, columns: int) -> "Scaling":
        """Shrinks each feature that leaves [-1, 1] into it, and then gives the rows a mean square length of one."""
        found = [(np.zeros(0, np.int64), np.zeros(0, np.float32))]
        pending = 0
        for chunk in examples.chunks():
            assert chunk.values is not None
            is_large = abs(chunk.values) > 1
            found.append((chunk.ids[is_large], abs(chunk.values[is_large])))
            if (pending := pending + len(found[-1][0]) + 1) > max(1 << 18, len(found[0][0])):
                found, pending = [_greatest(found)], 0
        shrinking, squares, rows = Scaling(columns, *_greatest(found), 1.0), 0.0, 0
        for chunk in map(shrinking.apply, examples.chunks(_SAMPLED_CHUNKS)):
            assert chunk.values is not None
            squares, rows = squares + float(np.square(chunk.values, dtype=np.float64).sum()), rows + len(chunk)
        return replace(shrinking, gain=min(math.sqrt(rows / squares), 1e30) if squares else 1.0)

    @cached_property
    def _table(self) -> Array:
        table = np.ones(int(self.ids[-1]) + 2, np.float32)
        table[self.ids] = self.divisors
        return table

    def _divisors_of(self, ids: Array) -> Array:
        if self.ids[-1] < _LARGEST_TABLE:
            return self._table.take(ids, mode="clip")
        places = np.minimum(self.ids.searchsorted(ids), len(self.ids) - 1)
        return np.where(self.ids[places] == ids, self.divisors[places], np.float32(1))

    def apply(self, rows: Rows) -> Rows:
        offsets, ids, values = rows.offsets, rows.ids, rows.values
        assert values is not None
        if int(ids.max(initial=-1)) >= self.columns:
            is_known = ids < self.columns
            offsets, ids, values = np.concatenate([[0], is_known.cumsum()])[offsets], ids[is_known], values[is_known]
        if len(self.ids):
            values = values / self._divisors_of(ids)
        with np.errstate(over="ignore"):
            return Rows(offsets, ids, values * np.float32(self.gain), rows.labels)


def _greatest(found: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """The distinct ids, and the greatest size of each."""
    ids, sizes = map(np.concatenate, zip(*found))
    distinct, places = np.unique(ids, return_inverse=True)
    greatest = np.zeros(len(distinct), np.float32)
    np.maximum.at(greatest, places, sizes)
    return distinct, greatest
