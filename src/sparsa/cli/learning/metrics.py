"""Loss, accuracy and AUC over any number of rows, in bounded memory."""

import math
from typing import NamedTuple

import numpy as np

from sparsa.compiler.formats.levels import Array

_MOST_DISTINCT = 1 << 20


class Quality(NamedTuple):
    loss: float
    accuracy: float
    auc: float  # NaN unless both classes occur


class Tally:
    """Counts each class at each distinct score. Past a million of those, the scores' last bits are dropped."""

    def __init__(self) -> None:
        self.rows = self._correct = self._pending_rows = self._dropped_bits = 0
        self._loss = 0.0
        self._keys: Array = np.zeros(0, np.int32)
        self._totals: Array = np.zeros(0)
        self._positives: Array = np.zeros(0)
        self._pending: list[tuple[Array, Array]] = []

    def add(self, scores: Array, targets: Array) -> None:
        """Takes float32 logits, and targets of 0 and 1."""
        is_positive = targets > 0
        self.rows += len(scores)
        self._correct += int(np.count_nonzero((scores > 0) == is_positive))
        with np.errstate(invalid="ignore"):
            self._loss += float(np.logaddexp(0, np.where(is_positive, -scores, scores), dtype=np.float64).sum())
        magnitudes = abs(scores).view(np.int32)  # as integers, they are in the same order
        self._pending.append((np.where(scores < 0, -magnitudes, magnitudes), is_positive))
        self._pending_rows += len(scores)
        if self._pending_rows >= _MOST_DISTINCT:
            self._merge()

    def _merge(self) -> None:
        keys = np.concatenate([self._keys, *(keys >> self._dropped_bits for keys, _ in self._pending)])
        totals = np.concatenate([self._totals, np.ones(self._pending_rows)])
        positives = np.concatenate([self._positives, *(is_positive for _, is_positive in self._pending)])
        self._pending, self._pending_rows = [], 0
        while True:
            keys, places = np.unique(keys, return_inverse=True)
            totals, positives = np.bincount(places, totals), np.bincount(places, positives)
            if len(keys) <= _MOST_DISTINCT:
                break
            keys, self._dropped_bits = keys >> 2, self._dropped_bits + 2
        self._keys, self._totals, self._positives = keys, totals, positives

    def quality(self) -> Quality:
        """Needs at least one row. Tied scores count half."""
        self._merge()
        negatives = self._totals - self._positives
        pairs = float(self._positives.sum() * negatives.sum())
        ordered = float((self._positives * (negatives.cumsum() - negatives / 2)).sum())
        return Quality(self._loss / self.rows, self._correct / self.rows, ordered / pairs if pairs else math.nan)
