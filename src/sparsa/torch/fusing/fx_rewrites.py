"""Rewrites of Dynamo's graph that free a tensor from uses that need only its shape, so that it need not be stored."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from sparsa.torch.fusing.fx_nodes import arguments_of, name_of, spelling

_QUERIES = "size", "getattr", "numel", "getitem", "add", "sub", "mul", "floordiv", "Size"
_OPERATIONS = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}


def example_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def dropout_mask(shape: Sequence[int], dtype: torch.dtype, p: float) -> torch.Tensor:
    """What PyTorch's dropout multiplies by, from the same random numbers."""
    return torch.empty(shape, dtype=dtype).bernoulli_(1 - p).div_(1 - p)


class _Sizes:
    """Computes sizes from the graph's symbolic arguments."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        given = ((node, example_of(node)) for node in graph.nodes if node.op == "placeholder")
        self._symbols = {value.node.expr: node for node, value in given if isinstance(value, torch.SymInt)}

    def call(self, function: Any, *arguments: Any) -> Node:
        node = self.graph.call_function(function, arguments)
        node.meta["example_value"] = function(*map_arg(arguments, example_of))
        return node

    def _formula(self, formula: Any) -> Node | int:
        if formula.is_Integer or formula in self._symbols:
            return int(formula) if formula.is_Integer else self._symbols[formula]
        operation = functools.partial(self.call, _OPERATIONS[type(formula).__name__])
        return functools.reduce(operation, map(self._formula, formula.args))

    def of(self, size: int | torch.SymInt) -> Node | int:
        """Raises `KeyError` for one that depends on a tensor's contents."""
        return size if isinstance(size, int) else self._formula(size.node.expr)


def rewrite(graph: Graph) -> set[Node]:
    """Gives the new nodes that PyTorch must run, which change nothing but its random state."""
    sizes, masks = _Sizes(graph), set[Node]()
    for node in list(graph.nodes):
        value = example_of(node)
        if spelling(node) is None:
            continue
        try:
            with graph.inserting_before(node):
                if name_of(node) in _QUERIES and isinstance(value, torch.Size):
                    new: Any = sizes.call(torch.Size, [*map(sizes.of, value)])
                elif name_of(node) in _QUERIES and isinstance(value, torch.SymInt):
                    new = sizes.of(value)
                elif node.target is torch.nn.functional.dropout and _is_plain_dropout(**arguments_of(node)):
                    given = arguments_of(node)
                    mask = graph.call_function(
                        dropout_mask, ([*map(sizes.of, value.shape)], value.dtype, given.get("p", 0.5))
                    )
                    new = graph.call_function(operator.mul, (given["input"], mask))
                    mask.meta, new.meta = {"example_value": value.detach()}, node.meta
                    masks.add(mask)
                else:
                    continue
        except KeyError:
            continue
        _replace(node, new)
    return masks


def _replace(node: Node, new: Node | int) -> None:
    for user in list(node.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda old: new if old is node else old)
    node.graph.erase_node(node)


def _is_plain_dropout(input: Node, p: Any = 0.5, training: Any = True, inplace: bool = False) -> bool:
    x = example_of(input)
    if training is not True or inplace or x.device.type != "cpu" or x.layout != torch.strided or x.is_nested:
        return False
    return bool(x.dtype in (torch.float32, torch.float64) and x.is_contiguous() and 0 < example_of(p) < 1)
