"""Steps tables at the end of a backward pass, straight from their lookups' cotangents, with no stored gradient."""

from __future__ import annotations

import weakref
from typing import Any

import torch

import sparsa as sa
from sparsa.torch.lookup_autograd import pulled
from sparsa.torch.maxima import with_gradient_of
from sparsa.torch.optim import Optimizer


def _loss(table: Any, lookups: list[tuple[Any, ...]]) -> Any:
    """Only its gradient is wanted, so the bags are not summed again."""
    return with_gradient_of(sa.zeros((), table.dtype), sum(pulled(table, *lookup) for lookup in lookups))


class _Steps:
    """What one backward pass owes. A table that it reaches twice still takes one step."""

    def __init__(self) -> None:
        self.lookups: dict[torch.Tensor, tuple[Optimizer, list[tuple[Any, ...]]]] = {}

    def __call__(self) -> None:
        for table, (optimizer, lookups) in self.lookups.items():
            optimizer._descend(table, _loss, lookups)


_BY_PASS: weakref.WeakValueDictionary[int, _Steps] = weakref.WeakValueDictionary()  # each is held by its pass


def defer_step(optimizer: Optimizer, table: torch.Tensor, node: Any, lookup: tuple[Any, ...]) -> bool:
    """Whether it took a lookup's gradient, which it does where the pass would have added that to `table.grad`."""
    try:
        if not torch._C._will_engine_execute_node(node.next_functions[0][0]):
            return False
    except RuntimeError:  # `torch.autograd.grad` asks for the table's gradient
        return False
    if (steps := _BY_PASS.get(number := torch._C._current_graph_task_id())) is None:
        steps = _BY_PASS[number] = _Steps()
        torch.autograd.Variable._execution_engine.queue_callback(steps)
    steps.lookups.setdefault(table, (optimizer, []))[1].append(lookup)
    return True
