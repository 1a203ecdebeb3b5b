"""What was done to each layer or operator, and why."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from sparsa.errors import SparsaValueError

ATTRIBUTE = "_sparsa_decisions"


@dataclass
class Decision:
    """`name` is a layer's path in the model, or an operator's name. What is "kept" is run by PyTorch."""

    name: str
    action: Literal["fused", "sparse", "int8", "kept"]
    reason: str


class Report(tuple[Decision, ...]):
    """A sequence of decisions that prints as a table."""

    def __repr__(self) -> str:
        width = max((len(decision.name) for decision in self), default=0)
        return "\n".join(f"{d.name:{width}}  {d.action:6}  {d.reason}" for d in self) or "nothing to report"


COMPILED: collections.deque[Decision] = collections.deque(maxlen=10_000)


def report(module: Any = None) -> Report:
    """The decisions behind a module that `optimize` gave. Without one, those of the `torch.compile` backend so far."""
    decisions: Iterable[Decision] | None = COMPILED if module is None else getattr(module, ATTRIBUTE, None)
    if decisions is None:
        raise SparsaValueError("this module is not one that optimize gave; for torch.compile, call report() alone")
    return Report(decisions)
