"""A whole model as a function of arrays, in Sparsa's operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import sparsa as sa
from sparsa.array.interop import from_dense_torch
from sparsa.array.type_aliases import PyTree
from sparsa.errors import SparsaTypeError
from sparsa.torch.capturing.arrangements import Arranged
from sparsa.torch.capturing.aten_rules import translate
from sparsa.torch.capturing.captured_graph import Captured
from sparsa.torch.capturing.graph_parts import Part, needed_nodes
from sparsa.torch.capturing.model_weights import Source, find_matrices
from sparsa.torch.capturing.outlines import Outliner, filled
from sparsa.torch.capturing.size_formulas import TracedSizes
from sparsa.torch.fusing.fx_values import UnsupportedError
from sparsa.torch.optimizing import checked_call, plain_copy
from sparsa.tracing.trace import CURRENT
from sparsa.tracing.tracer import Tracer


def as_function(
    model: nn.Module, example_inputs: PyTree, quantize: str | None = None
) -> tuple[Callable[..., PyTree], tuple[Any, ...], list[str]]:
    """A function for `jit` to trace, an example of its arguments, and their names.

    It takes an array for each tensor in `example_inputs`, and holds a copy of the weights as they are now. Its program
    declines the sizes for which the model would have done something else. In the example, no size that may vary is 1.
    """
    call = tree_map_only(torch.Tensor, torch.Tensor.detach, checked_call(model, example_inputs, quantize))
    refusal = f"this {type(model).__name__} cannot be captured as a whole"
    try:
        with torch.inference_mode(False), torch.no_grad():
            if (module := plain_copy(model))._forward_hooks or module._forward_pre_hooks:
                raise UnsupportedError("it has a hook")
            captured = Captured(module, call)
            if captured.outcome[0] != captured.outline:
                raise UnsupportedError("it changes an argument")
            matrices = find_matrices(captured, quantize, {})
            part = Part(needed_nodes(captured, matrices), dict.fromkeys(captured.outputs, False), (), matrices)
            packed = {node: matrix.packed().given for node, matrix in part.packed.items()}
            sources = {node: Source(captured.places[node]) for node in part.inputs if node in captured.places}
            weights = {node: sa.constant(own.array().reshape(own.tensor().shape)) for node, own in sources.items()}
    except UnsupportedError as cause:
        raise SparsaTypeError(f"{refusal}: {cause}") from cause

    def function(*arrays: Any) -> PyTree:
        if (trace := CURRENT.get()) is None:
            return compiled(*arrays)
        symbols = {symbol: arrays[number].sizes[axis] for symbol, (number, axis) in captured.symbols.items()}
        sizes, given = TracedSizes(trace, symbols, {}), {**dict(zip(captured.inputs, arrays)), **weights}
        for guard in captured.guards:
            sizes.require(guard)
        for symbol, size in symbols.items():
            trace.graph.is_at_most(size, int(symbol not in captured.may_be_one))
        values = {node: Arranged.plain(sizes, array, node.meta["shape"]) for node, array in given.items()}
        products = {node: functools.partial(matrices[node].product, own) for node, own in packed.items()}
        try:
            translate(part.nodes, values, sizes, products)
        except UnsupportedError as cause:
            raise SparsaTypeError(f"{refusal}: {cause}") from cause
        tensors, objects = [*arrays, *(values[node].logical for node in captured.outputs)], dict[int, Any]()
        filled(captured.outline, tensors, objects)
        return _as_tree(filled(captured.outcome[1], tensors, objects))

    compiled, names = sa.jit(function), []
    for name, value in zip(captured.names, (*call[0], *call[1].values())):
        (outliner := Outliner()).outline(value)
        names += [
            f"{name}{number}" if len(outliner.tensors) > 1 else str(name) for number in range(len(outliner.tensors))
        ]
    return function, tuple(np.array(from_dense_torch(tensor)) for tensor in captured.traced_example), names


def _as_tree(value: Any) -> PyTree:
    """An object, such as a cache, becomes a dict of its attributes that have arrays."""
    if isinstance(value, Tracer | int | float | None):
        return value
    if isinstance(value, tuple | list):
        items = [*map(_as_tree, value)]
        return type(value)(*items) if hasattr(value, "_fields") else items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        return {key: _as_tree(item) for key, item in value.items()}
    attributes = {} if isinstance(value, type) or callable(value) else getattr(value, "__dict__", {})
    trees = {name: _as_tree(item) for name, item in attributes.items()}
    return {name: tree for name, tree in trees.items() if not isinstance(tree, int | float | None)} or None
