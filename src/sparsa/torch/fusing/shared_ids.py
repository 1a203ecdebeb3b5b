"""Common subexpressions among a graph's ids, so that layers that each add self-loops share one pattern."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from sparsa.torch.fusing.fx_nodes import Examples, may_have_effects, name_of, overwritten, spelling

_REPEATABLE = {"arange", "contiguous", "getitem", "repeat", "unsqueeze", "view"}
_REPEATABLE |= {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "invert"}


def _holds_ids(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex())


def _may_change_ids(node: Node, examples: Examples) -> bool:
    """The output does, since the caller may write to one of two results that have become the same tensor."""
    if targets := overwritten(node, examples):
        return any(map(_holds_ids, targets))
    return may_have_effects(node, examples) and any(_holds_ids(examples[other]) for other in node.all_input_nodes)


def share_ids(graph: Graph, examples: Examples) -> None:
    """Drops each step on ids that repeats an earlier one, unless anything may write to ids."""
    if any(_may_change_ids(node, examples) for node in graph.nodes):
        return
    known: dict[str, Node] = {}
    for node in list(graph.nodes):
        tensors = [own for own in map(examples.get, (node, *node.all_input_nodes)) if isinstance(own, torch.Tensor)]
        if spelling(node) and name_of(node) in _REPEATABLE and _holds_ids(examples[node]):
            first = known.setdefault(str((name_of(node), node.args, node.kwargs)), node)
            if first is not node and all(map(_holds_ids, tensors)):
                node.replace_all_uses_with(first)
                graph.erase_node(node)
