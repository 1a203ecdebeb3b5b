"""What a model makes of its labels: two classes, many, or a quantity. Each has its loss, its metrics and its output."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import sparsa as sa
from sparsa.cli.learning.examples import Examples
from sparsa.cli.learning.metrics import ClassTally, ErrorTally, Tally
from sparsa.cli.learning.model_settings import Loss, Output
from sparsa.compiler.formats.levels import Array
from sparsa.errors import SparsaValueError
from sparsa.io.libsvm.blocks import Block

_USUAL_NEGATIVES = -1.0, 0.0
_MOST_CLASSES = 4096  # more distinct labels than this are probably a quantity


def label_text(label: float) -> str:
    return repr(label).removesuffix(".0")


def _lines(numbers: Array) -> str:
    line = " ".join(["%.9g"] * math.prod(numbers.shape[1:])) + "\n"
    return line * len(numbers) % tuple(numbers.reshape(-1).tolist())


def _stranger(block: Block, is_known: Array, complaint: str = "") -> str | None:
    if is_known.all():
        return None
    label = float(block.rows.labels[row := int(is_known.argmin())])
    cause = f"the label {label_text(label)} is {complaint}" if math.isfinite(label) else "it has no label"
    return f"{block.place_of_row(row)}: {cause}"


@dataclass(frozen=True)
class Classes:
    """With no `negative` label, all but the positive one are negative."""

    positive: float
    negative: float | None
    shape = ()  # of one row's scores
    loss_unit = 1.0  # what a `loss` of one is reported as

    def __str__(self) -> str:
        return f"the positive label is {label_text(self.positive)}"

    def targets(self, labels: Array) -> Array:
        return np.asarray(labels == self.positive, np.float32)

    def loss(self, scores: Any, targets: Any) -> Any:
        return sa.softplus(scores) - targets * scores

    def tally(self) -> Tally:
        return Tally()

    def stranger(self, block: Block) -> str | None:
        """Describes the first label that is of neither class. A test file may write 0 for -1, or -1 for 0."""
        if self.negative is None:
            return _stranger(block, ~np.isnan(block.rows.labels))
        is_usual = self.positive == 1 and self.negative in _USUAL_NEGATIVES
        is_known = np.isin(block.rows.labels, [self.positive, self.negative, *_USUAL_NEGATIVES * is_usual])
        return _stranger(block, is_known, f"neither {label_text(self.negative)} nor {label_text(self.positive)}")

    def lines(self, scores: Array, what: Output | None) -> str:
        if what == Output.LABEL:
            # Where several labels were negative, none of them stands for the rest.
            negative = "other" if self.negative is None else label_text(self.negative)
            return "".join(np.where(scores > 0, f"{label_text(self.positive)}\n", f"{negative}\n").tolist())
        with np.errstate(over="ignore"):
            return _lines(scores if what == Output.SCORE else 1 / (1 + np.exp(-scores.astype(np.float64))))


@dataclass(frozen=True)
class ManyClasses:
    """A score for each of the rising `labels`."""

    labels: list[float]
    loss_unit = 1.0

    def __str__(self) -> str:
        return f"there are {len(self.labels)} classes, {label_text(self.labels[0])} to {label_text(self.labels[-1])}"

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.labels),)

    def targets(self, labels: Array) -> Array:
        return np.asarray(labels[:, None] == self.labels, np.float32)

    def loss(self, scores: Any, targets: Any) -> Any:
        return -sa.sum(targets * sa.log_softmax(scores), axis=1)

    def tally(self) -> ClassTally:
        return ClassTally()

    def stranger(self, block: Block) -> str | None:
        return _stranger(block, np.isin(block.rows.labels, self.labels), "of no class that training met")

    def lines(self, scores: Array, what: Output | None) -> str:
        if what == Output.LABEL:
            return "".join(f"{label_text(self.labels[place])}\n" for place in scores.argmax(axis=1).tolist())
        return _lines(scores if what == Output.SCORE else np.asarray(sa.softmax(scores.astype(np.float64))))


@dataclass(frozen=True)
class Quantity:
    """It is learned in standard deviations from its mean, so that one learning rate suits any unit."""

    mean: float
    spread: float
    shape = ()

    def __str__(self) -> str:
        return "the label is a quantity"

    @property
    def loss_unit(self) -> float:
        return 2 * self.spread * self.spread

    def targets(self, labels: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray((labels - self.mean) / self.spread, np.float32)

    def loss(self, scores: Any, targets: Any) -> Any:
        return 0.5 * sa.square(scores - targets)

    def tally(self) -> ErrorTally:
        return ErrorTally(self.spread)

    def stranger(self, block: Block) -> str | None:
        return _stranger(block, np.isfinite(block.rows.labels))

    def lines(self, scores: Array, what: Output | None) -> str:
        return _lines(scores.astype(np.float64) * self.spread + self.mean)


Objective = Classes | ManyClasses | Quantity
OBJECTIVES: dict[Loss, type[Objective]] = {Loss.LOGISTIC: Classes, Loss.SOFTMAX: ManyClasses, Loss.SQUARED: Quantity}


class Census:
    """Finds the classes of the training files."""

    def __init__(self, loss: Loss, positive: float | None) -> None:
        self._loss, self._positive = loss, positive
        self.seen: set[float] = set()

    def observe(self, block: Block) -> None:
        labels = block.rows.labels
        if not (is_finite := np.isfinite(labels)).all():
            row = int(is_finite.argmin())
            cause = "missing" if np.isnan(labels[row]) else "infinite"
            raise SparsaValueError(f"{block.place_of_row(row)}: the label is {cause}")
        if self._loss == Loss.SQUARED or np.isin(labels, [*self.seen]).all():
            return
        for row in np.sort(np.unique(labels, return_index=True)[1]).tolist():
            if self._loss == Loss.SOFTMAX or len(self.seen) < 3 or labels[row] == self._positive:
                self.seen.add(float(labels[row]))
            if len(self.seen) > _MOST_CLASSES:
                cause = f"there are more than {_MOST_CLASSES:,} classes; --loss squared learns a quantity"
                raise SparsaValueError(f"{block.place_of_row(row)}: {cause}")
            if self._loss == Loss.LOGISTIC and self._positive is None and len(self.seen) > 2:
                found = ", ".join(map(label_text, sorted(self.seen)))
                advice = "use --loss softmax for more, --loss squared for a quantity, or --positive LABEL for one label"
                cause = f"the labels so far are {found}, but the logistic loss has two classes; {advice}"
                raise SparsaValueError(f"{block.place_of_row(row)}: {cause}")

    @property
    def is_enough(self) -> bool:
        """Whether the labels so far make an objective."""
        return self._loss == Loss.SQUARED or (len(self.seen) > 1 and self._positive in (None, *self.seen))

    def objective(self, examples: Examples) -> Objective:
        if not examples.rows:
            raise SparsaValueError("the training files hold no examples")
        if self._loss == Loss.SQUARED:
            mean, spread = examples.moments(lambda rows: rows.labels)
            return Quantity(float(mean), float(spread))
        positive = max(self.seen) if self._positive is None else self._positive
        if positive not in self.seen:
            raise SparsaValueError(f"no example has the label {label_text(positive)} that --positive names")
        if not (others := self.seen - {positive}):
            raise SparsaValueError(f"every example has the label {label_text(positive)}; training needs two classes")
        if self._loss == Loss.SOFTMAX:
            return ManyClasses(sorted(self.seen))
        return Classes(positive, others.pop() if len(others) == 1 else None)
