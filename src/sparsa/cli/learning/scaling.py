"""Brings any data to one scale, so that one learning rate suits it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

import sparsa as sa
from sparsa.cli.learning.examples import Examples
from sparsa.cli.learning.table_features import Layout
from sparsa.compiler.formats.levels import Array
from sparsa.io.row_buffers import Rows

_SAMPLED_CHUNKS = 256
_LARGEST_TABLE = 1 << 24  # past this id, divisors are searched for
_GREATEST_SIZE = 16  # times the greatest in the rows that a scale was fitted to
_GREATEST_SPREAD = 10  # times a numeric column's standard deviation in those rows


@sa.jit
def _standardized(values: Any, centres: Any, factors: Any) -> Any:
    scaled = (values - centres) * factors
    return sa.where(sa.isnan(scaled), 0, scaled)


@dataclass(frozen=True, eq=False)
class Scaling:
    """Divides the sorted features `ids` by their `divisors`, and multiplies all by `gain`. Drops new ids.

    A table's rows all have the same features, so there `centres` and `divisors` go by a feature's place in the row.
    """

    columns: int
    ids: Array
    divisors: Array
    gain: float
    centres: Array | None = None
    mean_weight: float = 1.0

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

    @staticmethod
    def of_table(examples: Examples, layout: Layout, scales: bool) -> "Scaling":
        """Standardizes each numeric column. An empty cell then counts as its column's mean."""
        width, numeric = layout.features, len(layout.roles.numeric)
        centres, divisors = np.zeros(width, np.float32), np.ones(width, np.float32)
        if scales:
            found = examples.moments(lambda rows: np.asarray(rows.values).reshape(-1, width)[:, :numeric])
            centres[:numeric], divisors[:numeric] = found
        return Scaling(layout.columns, np.arange(0), divisors, 1 / math.sqrt(width) if scales else 1.0, centres)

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
        if self.centres is not None:
            table = values.reshape(-1, len(self.centres))
            values = np.asarray(_standardized(table, self.centres, np.float32(self.gain) / self.divisors))
            return replace(rows, values=values.reshape(-1))
        if int(ids.max(initial=-1)) >= self.columns:
            is_known = ids < self.columns
            offsets, ids, values = np.concatenate([[0], is_known.cumsum()])[offsets], ids[is_known], values[is_known]
        if len(self.ids):
            values = values / self._divisors_of(ids)
        with np.errstate(over="ignore"):
            return Rows(offsets, ids, values * np.float32(self.gain), rows.labels)


class Drift:
    """Watches for values that have outgrown a scaling which was fitted to the first rows."""

    def __init__(self, scaling: Scaling, layout: Layout | None) -> None:
        self._gain, self._layout = scaling.gain, layout
        self._rows, self._squares = 0, np.zeros(())

    def is_too_far(self, scaled: Rows) -> bool:
        """Takes in the next rows. A table goes by all its rows so far, since a lone outlier would be one again."""
        assert scaled.values is not None
        if self._layout is None:
            return bool(max(scaled.values.max(initial=0), -scaled.values.min(initial=0)) > self._gain * _GREATEST_SIZE)
        numeric = scaled.values.reshape(-1, self._layout.features)[:, : len(self._layout.roles.numeric)]
        self._rows += len(scaled)
        self._squares = self._squares + np.einsum("ij,ij->j", numeric, numeric)
        return bool(self._squares.max(initial=0) > self._rows * (self._gain * _GREATEST_SPREAD) ** 2)


def _greatest(found: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """The distinct ids, and the greatest size of each."""
    ids, sizes = map(np.concatenate, zip(*found))
    distinct, places = np.unique(ids, return_inverse=True)
    greatest = np.zeros(len(distinct), np.float32)
    np.maximum.at(greatest, places, sizes)
    return distinct, greatest
