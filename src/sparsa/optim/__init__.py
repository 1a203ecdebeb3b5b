"""Optimizers whose row-sparse steps give the dense rule's numbers."""

from sparsa.optim.builtin import FTRL, SGD, Adagrad, Adam, AdamW, RowWiseAdagrad
from sparsa.optim.checkpoints import read_metadata
from sparsa.optim.combined import combine
from sparsa.optim.gradients import accumulate, clip_by_norm, clip_by_value, global_norm
from sparsa.optim.optimizer import Optimizer
from sparsa.optim.rule_tracing import PerRow

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Optimizer",
    "PerRow",
    "RowWiseAdagrad",
    "accumulate",
    "clip_by_norm",
    "clip_by_value",
    "combine",
    "global_norm",
    "read_metadata",
]
