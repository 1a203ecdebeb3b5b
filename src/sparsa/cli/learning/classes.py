"""Which labels are positive."""

from dataclasses import dataclass

import numpy as np

from sparsa.compiler.formats.levels import Array
from sparsa.errors import SparsaValueError
from sparsa.io.libsvm.blocks import Block

_USUAL_NEGATIVES = -1.0, 0.0


def label_text(label: float) -> str:
    return repr(label).removesuffix(".0")


@dataclass(frozen=True)
class Classes:
    """With no `negative` label, all but the positive one are negative."""

    positive: float
    negative: float | None

    def targets(self, labels: Array) -> Array:
        return np.asarray(labels == self.positive, np.float32)

    def stranger(self, block: Block) -> str | None:
        """Describes the first label that is of neither class. A test file may write 0 for -1, or -1 for 0."""
        labels = block.rows.labels
        if self.negative is None:
            is_known = ~np.isnan(labels)
        else:
            is_usual = self.positive == 1 and self.negative in _USUAL_NEGATIVES
            is_known = np.isin(labels, [self.positive, self.negative, *_USUAL_NEGATIVES * is_usual])
        if is_known.all():
            return None
        row = int(is_known.argmin())
        if np.isnan(labels[row]) or self.negative is None:
            return f"{block.place_of_row(row)}: it has no label"
        known = f"{label_text(self.negative)} nor {label_text(self.positive)}"
        return f"{block.place_of_row(row)}: the label {label_text(float(labels[row]))} is neither {known}"


class Census:
    """Finds the two classes of the training files."""

    def __init__(self, positive: float | None) -> None:
        self._positive = positive
        self._seen: set[float] = set()

    def observe(self, block: Block) -> None:
        labels = block.rows.labels
        if (is_missing := np.isnan(labels)).any():
            raise SparsaValueError(f"{block.place_of_row(int(is_missing.argmax()))}: the label is missing")
        for row in np.sort(np.unique(labels, return_index=True)[1]).tolist():
            if len(self._seen) < 3 or labels[row] == self._positive:
                self._seen.add(float(labels[row]))
            if self._positive is None and len(self._seen) > 2:
                found = ", ".join(map(label_text, sorted(self._seen)))
                advice = "a model has two classes; --positive LABEL sets one label against the rest"
                raise SparsaValueError(f"{block.place_of_row(row)}: the labels so far are {found}, but {advice}")

    def classes(self) -> Classes:
        if not self._seen:
            raise SparsaValueError("the training files hold no examples")
        positive = max(self._seen) if self._positive is None else self._positive
        if positive not in self._seen:
            raise SparsaValueError(f"no example has the label {label_text(positive)} that --positive names")
        if not (others := self._seen - {positive}):
            raise SparsaValueError(f"every example has the label {label_text(positive)}; training needs two classes")
        return Classes(positive, others.pop() if len(others) == 1 else None)
