"""Loss, accuracy, AUC and errors over any number of rows, in bounded memory."""

import math
from typing import NamedTuple

import numpy as np

from sparsa.compiler.formats.levels import Array

_MOST_DISTINCT = 1 << 20
_MOST_PENDING = 1 << 17  # rows; sorting them takes several times the memory that they do


class Quality(NamedTuple):
    loss: float
    accuracy: float
    auc: float  # NaN unless both classes occur

    def __str__(self) -> str:
        auc = "undefined for one class" if math.isnan(self.auc) else f"{self.auc:.4f}"
        return f"loss {self.loss:.4f}, accuracy {self.accuracy:.2%}, AUC {auc}"


class _Means:
    """Weighted means of two figures that each row has."""

    def __init__(self) -> None:
        self.rows, self._sums = 0, np.zeros(3)

    def _count(self, first: Array, second: Array, weights: Array | None) -> Array:
        weights = np.ones(len(first)) if weights is None else weights.astype(np.float64)
        self.rows += len(first)
        with np.errstate(invalid="ignore"):
            self._sums += (first * weights).sum(), (second * weights).sum(), weights.sum()
        return weights

    def _means(self) -> list[float]:
        return [total / self._sums[2] if self._sums[2] else math.nan for total in self._sums[:2].tolist()]


class ClassTally(_Means):
    def add(self, scores: Array, targets: Array, weights: Array | None = None) -> None:
        """Takes a row of logits and a one-hot row of targets for each example."""
        with np.errstate(invalid="ignore"):
            losses = np.logaddexp.reduce(scores, axis=1, dtype=np.float64) - (scores * targets).sum(axis=1)
        self._count(losses, targets[np.arange(len(scores)), scores.argmax(axis=1)], weights)

    def quality(self) -> str:
        return "loss {:.4f}, accuracy {:.2%}".format(*self._means())


class ErrorTally(_Means):
    """Scores and targets come in multiples of `unit`."""

    def __init__(self, unit: float) -> None:
        super().__init__()
        self._unit = unit

    def add(self, scores: Array, targets: Array, weights: Array | None = None) -> None:
        errors = (scores.astype(np.float64) - targets) * self._unit
        self._count(errors * errors, abs(errors), weights)

    def quality(self) -> str:
        squared, absolute = self._means()
        return f"loss {squared:.5g}, RMSE {math.sqrt(squared):.5g}, MAE {absolute:.5g}"


class Tally(_Means):
    """Counts each class at each distinct score. Past a million of those, the scores' last bits are dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._pending_rows = self._dropped_bits = 0
        self._keys: Array = np.zeros(0, np.int32)
        self._totals: Array = np.zeros(0)
        self._positives: Array = np.zeros(0)
        self._pending: list[tuple[Array, Array, Array]] = []

    def add(self, scores: Array, targets: Array, weights: Array | None = None) -> None:
        """Takes float32 logits, and targets of 0 and 1."""
        is_positive = targets > 0
        with np.errstate(invalid="ignore"):
            losses = np.logaddexp(0, np.where(is_positive, -scores, scores), dtype=np.float64)
        weights = self._count(losses, (scores > 0) == is_positive, weights)
        magnitudes = abs(scores).view(np.int32)  # as integers, they are in the same order
        self._pending.append((np.where(scores < 0, -magnitudes, magnitudes), weights, is_positive))
        self._pending_rows += len(scores)
        if self._pending_rows >= _MOST_PENDING:
            self._merge()

    def _merge(self) -> None:
        """Adds the pending rows to the counts, which stay sorted by their keys."""
        if not self._pending:
            return
        keys, weights, is_positive = map(np.concatenate, zip(*self._pending))
        self._pending, self._pending_rows = [], 0
        keys, groups = np.unique(keys >> self._dropped_bits, return_inverse=True)
        places = self._keys.searchsorted(keys)
        is_new = places == self._keys.searchsorted(keys, "right")
        self._keys = np.insert(self._keys, places[is_new], keys[is_new])
        self._totals = np.insert(self._totals, places[is_new], 0)
        self._positives = np.insert(self._positives, places[is_new], 0)
        places = self._keys.searchsorted(keys)
        self._totals[places] += np.bincount(groups, weights)
        self._positives[places] += np.bincount(groups, weights * is_positive)
        while len(self._keys) > _MOST_DISTINCT:
            keys, self._dropped_bits = self._keys >> 2, self._dropped_bits + 2
            starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
            self._keys, self._totals = keys[starts], np.add.reduceat(self._totals, starts)
            self._positives = np.add.reduceat(self._positives, starts)

    def quality(self) -> Quality:
        """Needs at least one row. Tied scores count half."""
        self._merge()
        negatives = self._totals - self._positives
        pairs = float(self._positives.sum() * negatives.sum())
        ordered, tied = (float(np.einsum("i,i", self._positives, own)) for own in (negatives.cumsum(), negatives))
        loss, accuracy = self._means()
        return Quality(loss, accuracy, (ordered - tied / 2) / pairs if pairs else math.nan)
