"""Linear models and factorization machines, written with the public interface."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

import sparsa as sa
from sparsa.cli.learning.examples import in_chunks
from sparsa.cli.learning.model_settings import Kind, Rule, Settings
from sparsa.cli.learning.objectives import Objective
from sparsa.cli.learning.scaling import Scaling
from sparsa.cli.learning.table_features import Layout
from sparsa.compiler.formats.levels import Array
from sparsa.io.row_buffers import Rows

_FACTOR_SPREAD = 0.01
_MOMENTUM = 0.9


def _logits(X: Any, bias: Any, weights: Any, factors: Any = None) -> Any:
    logits = X @ weights + bias
    if factors is None:
        return logits
    # Rendle's identity: the sum over pairs of features is half of the square of a sum, less the sum of squares.
    sums = X @ factors
    return logits + 0.5 * sa.sum(sums * sums - (X * X) @ (factors * factors), axis=1)


def _optimizer(settings: Settings, bias: Any, tables: list[Any], rows: int, divisor: int) -> Any:
    """The penalties are on the mean loss, and spare the bias."""
    if settings.optimizer == Rule.FTRL:
        penalized = {"params": tables, "l1": settings.l1 * rows, "l2": settings.l2 * rows}
        return sa.optim.FTRL([{"params": [bias]}, penalized], settings.lr, lazy=True)
    groups = [{"params": [bias], "weight_decay": 0.0}, {"params": tables, "weight_decay": settings.l2}]
    if settings.optimizer == Rule.ADAGRAD:
        return sa.optim.Adagrad(groups, settings.lr, initial_accumulator_value=settings.prior / divisor**2, lazy=True)
    if settings.optimizer == Rule.ADAMW:
        return sa.optim.AdamW(groups, settings.lr)
    return sa.optim.SGD(groups, settings.lr, momentum=_MOMENTUM)


class Model:
    """Parameters, and the optimizer that holds their state. `rows` is the size of the training set."""

    def __init__(
        self, settings: Settings, objective: Objective, scaling: Scaling, layout: Layout | None, rows: int
    ) -> None:
        self.settings, self.objective, self.scaling, self.layout, self.rows = settings, objective, scaling, layout, rows
        bias = sa.Parameter(np.zeros(objective.shape or 1, np.float32))
        tables = [sa.Parameter.zeros((scaling.columns, *objective.shape))]
        if settings.model == Kind.FACTORIZATION_MACHINE:
            tables.append(sa.Parameter.normal((scaling.columns, settings.factors), _FACTOR_SPREAD, settings.seed))
        self._parameters = [bias, *tables]
        # A fixed divisor weighs the rows of a short last batch like all others. FTRL's rule is stated for sums.
        self._divisor = 1 if settings.optimizer == Rule.FTRL else min(settings.batch_size, rows)
        self.optimizer = _optimizer(settings, bias, tables, rows, self._divisor)
        self._step, self._logits = self.optimizer.minimize(self._loss), sa.jit(_logits)

    def _loss(self, *arguments: Any) -> Any:
        *parameters, X, targets, weights, factor = arguments
        losses = self.objective.loss(_logits(X, *parameters), targets)
        return sa.sum(losses if weights is None else losses * weights) * factor

    def start_epoch(self, epoch: int) -> None:
        """The rate falls, so that the weights settle. It ignores the epochs still to come, so a run can be extended."""
        if self.settings.optimizer != Rule.FTRL:  # whose weights are a function of the rate
            self.optimizer.lr = self.settings.lr / math.sqrt(1 + epoch)

    def learn(self, batch: Rows) -> float:
        """Takes one step on rows that are scaled already. Returns the sum of their losses before it."""
        X, targets = batch.matrix(self.scaling.columns), self.objective.targets(batch.labels)
        loss = self._step(X, targets, batch.weights, 1 / self._divisor / self.scaling.mean_weight)
        return float(loss) * self._divisor * self.objective.loss_unit

    def scores(self, rows: Rows) -> Array:
        """The logit of each row, or one for each class."""
        return np.asarray(self._logits(self.scaling.apply(rows).matrix(self.scaling.columns), *self._parameters))

    def quality(self, chunks: Iterable[Rows]) -> str:
        tally = self.objective.tally()
        for rows in in_chunks(chunks):
            tally.add(self.scores(rows), self.objective.targets(rows.labels), rows.weights)
        return str(tally.quality())
