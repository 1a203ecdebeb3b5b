"""What was done to each layer or operator, and why."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch

from sparsa.errors import SparsaValueError

ATTRIBUTE = "_sparsa_decisions"


@dataclass
class Decision:
    """What was done with one layer or operator, and why.

    Parameters
    ----------
    name
        A layer's path in the model, or an operator's name.
    action
        "fused", "sparse", "int8", "float16", or "kept" for what PyTorch runs.
    reason
        Why, in words.
    """

    name: str
    action: Literal["fused", "sparse", "int8", "float16", "kept"]
    reason: str


class Report(tuple[Decision, ...]):
    """A sequence of decisions that prints as a table."""

    def __repr__(self) -> str:
        width = max((len(decision.name) for decision in self), default=0)
        return "\n".join(f"{d.name:{width}}  {d.action:6}  {d.reason}" for d in self) or "nothing to report"


COMPILED: collections.deque[Decision] = collections.deque(maxlen=10_000)


def report(module: torch.nn.Module | None = None) -> Report:
    """What `optimize` or the `torch.compile` backend did with each layer or operator, and why.

    Parameters
    ----------
    module
        One that `optimize` gave. Without it, the report covers the graphs that the backend has compiled so far.

    Returns
    -------
    Report

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> model = st.optimize(torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.ones(1, 4), seconds=0)
    >>> [(decision.name, decision.action) for decision in st.report(model)]
    [('0', 'kept')]
    """
    decisions: Iterable[Decision] | None = COMPILED if module is None else getattr(module, ATTRIBUTE, None)
    if decisions is None:
        raise SparsaValueError("this module is not one that optimize gave; for torch.compile, call report() alone")
    return Report(decisions)
