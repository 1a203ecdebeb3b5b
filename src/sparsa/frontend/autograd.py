"""Calls on PyTorch tensors: they pass in and out without a copy, and PyTorch records a generated backward pass.

Only the operands are kept for that pass. It traces the operator again and differentiates it, so it computes again
just those intermediate values that it needs. It is itself such a call, which gives higher derivatives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa.errors import SparsaTypeError
from sparsa.frontend import foreign, trees
from sparsa.frontend.arithmetic import OPERATORS
from sparsa.frontend.constructors import asarray
from sparsa.frontend.dispatch import Operator, Programs, call, named
from sparsa.frontend.entries import slots_of, with_slots
from sparsa.frontend.gradients import in_form_of, watched
from sparsa.frontend.jit import run_traced
from sparsa.frontend.operands import normalised
from sparsa.frontend.tensor import Tensor
from sparsa.frontend.traced import Traced, TracedTensor
from sparsa.frontend.tracing import Trace
from sparsa.frontend.tracked import TrackedTensor, tracked
from sparsa.graph.autodiff import backpropagate
from sparsa.graph.nodes import writes_in_place
from sparsa.notation.promotion import is_inexact
from sparsa.storage.pattern import Pattern

_ndarray = np.ndarray


def call_on_torch(
    operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str], programs: Programs
) -> Any:
    """As `call`, when some argument is a PyTorch tensor or a tracked one."""
    torch, plain, requires_grad = foreign.torch(), [], False
    if recorder := foreign.recorder():
        raise SparsaTypeError(f"{recorder} cannot follow Sparsa's operators; backward() and torch.compile can")
    for number, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            if argument.requires_grad:
                requires_grad, argument = True, argument.detach()
            try:
                argument = argument.numpy()
            except (TypeError, RuntimeError):  # sparse, bfloat16, lazily conjugated, or on another device
                argument = normalised(argument, named(arguments, names)[number][0])
        elif type(argument) is TrackedTensor:
            requires_grad, argument = True, argument.detach()
        plain.append(argument)
    captures, result = programs.captures, None
    if not (captures and (operator, static) in captures):
        result = call(operator, static, plain, names, programs)  # which may be the first to find some
    if captures and (captured := captures.get((operator, static))):
        return call(captured, static, [*arguments, *captured.tensors], names, programs)
    if requires_grad and torch.is_grad_enabled():
        return _record(operator, static, arguments, names, programs, result)
    if type(result) is _ndarray:
        return foreign.to_dense_torch(result)
    return result if type(result) is Tensor else trees.tree_map(_as_torch, result)


def _as_torch(leaf: Any) -> Any:
    return foreign.to_dense_torch(leaf) if type(leaf) is _ndarray else leaf


class _Step(NamedTuple):
    """A recorded call. PyTorch keeps the tensors among its operands, and checks that they have not changed."""

    operator: Operator
    static: tuple[Any, ...]
    programs: Programs
    names: Sequence[str]
    arguments: list[Any]  # for a tensor that PyTorch keeps: its pattern, or None if it is dense
    places: list[int]  # of those tensors
    outputs: list[tuple[int, Pattern | None]]  # each float result's place among the leaves, and its pattern

    def backward(self, saved: Sequence[Any], needed: Sequence[bool], cotangents: Sequence[Any]) -> list[Any]:
        arguments, seeded = list(self.arguments), []
        for place, tensor in zip(self.places, saved):
            arguments[place] = tensor if arguments[place] is None else tracked(arguments[place], tensor)
        for (place, pattern), cotangent in zip(self.outputs, cotangents):
            if cotangent is not None:
                seeded.append(place)
                dense = cotangent.to_dense().contiguous()
                arguments.append(dense if pattern is None else tracked(pattern, dense))
        wanted = tuple([place for place, is_needed in zip(self.places, needed) if is_needed])
        static = self.operator, self.static, wanted, tuple(seeded)
        found = iter(call(_pull_back, static, arguments, self.names, self.programs) if seeded else ())
        return [_flat(next(found, None)) if is_needed else None for is_needed in needed]


def _flat(value: Any) -> Any:
    """What stands for a value in PyTorch's graph."""
    if type(value) is TrackedTensor:
        return value._source
    return _as_torch(value._slot_values() if isinstance(value, Tensor) else value)


@functools.cache
def _function() -> Any:
    def forward(context: Any, step: _Step, results: list[Any], *operands: Any) -> tuple[Any, ...]:
        context.step = step
        context.save_for_backward(*operands)
        context.set_materialize_grads(False)
        return tuple(results)

    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, None, *context.step.backward(context.saved_tensors, context.needs_input_grad[2:], cotangents)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Sparsa", (foreign.torch().autograd.Function,), methods)


def _record(
    operator: Operator,
    static: tuple[Any, ...],
    arguments: Sequence[Any],
    names: Sequence[str],
    programs: Programs,
    result: Any,
) -> Any:
    """Attaches a result that has been computed to PyTorch's graph."""
    step, operands = _Step(operator, static, programs, names, list(arguments), [], []), []
    for place, argument in enumerate(arguments):
        if foreign.is_sparse_torch(argument):
            argument = step.arguments[place] = asarray(argument)
        if type(argument) is TrackedTensor:
            argument = argument._as_operand()
        if type(argument) is TrackedTensor or foreign.is_torch(argument):
            step.arguments[place] = argument._pattern if type(argument) is TrackedTensor else None
            step.places.append(place)
            operands.append(_flat(argument))
    leaves: list[Any] = []
    shape = trees.flatten(result, leaves)
    for place, leaf in enumerate(leaves):
        if is_inexact(leaf.dtype) and (type(leaf) is _ndarray or leaf._slot_values() is not None):
            step.outputs.append((place, None if type(leaf) is _ndarray else leaf._pattern))
    if step.outputs:
        recorded = _function().apply(step, [_flat(leaves[place]) for place, _ in step.outputs], *operands)
        for (place, pattern), values in zip(step.outputs, recorded):
            leaves[place] = values if pattern is None else tracked(pattern, values)
    return trees.unflatten(shape, map(_as_torch, leaves))


def _pull_back(
    trace: Trace,
    operator: Operator,
    static: tuple[Any, ...],
    wanted: Sequence[int],
    seeded: Sequence[int],
    *traced: Traced,
) -> list[TracedTensor | None]:
    """The gradients of the arguments at `wanted`, from the cotangents of the results at `seeded`, which come last."""
    graph, arguments, cotangents = trace.graph, list(traced[: -len(seeded)]), traced[-len(seeded) :]
    inputs = [watched(trace, arguments[place]) for place in wanted]
    for place, copy in zip(wanted, inputs):
        arguments[place] = copy
    start, leaves = len(graph.nodes), list[Any]()
    trees.flatten(operator(trace, *static, *arguments), leaves)
    if any(map(writes_in_place, graph.nodes[start:])):
        raise SparsaTypeError("an optimizer's step has no gradient; pass it the detach() of each PyTorch tensor")
    seeds = {}
    for place, given in zip(seeded, cotangents):
        result, seed = watched(trace, leaves[place]), trace.tensor_of(given)
        if result.is_sparse and seed.operand.structure is not result.operand.structure:
            seed = with_slots(result, slots_of(seed))
        for size, other in zip(result.sizes, seed.sizes):
            size.join(other)
        seeds[result.operand] = seed.operand
    operands = [copy.operand for copy in inputs]
    return [
        TracedTensor(trace, in_form_of(trace, found, operand)) if found else None
        for found, operand in zip(backpropagate(graph, start, seeds, operands), operands)
    ]


def replay(function: Callable[..., Any], operands: Sequence[Any], *options: Any) -> Any:
    """`function(*operands, *options)` as a traced call, for operators that otherwise only move values in Python."""
    options = tuple(tuple(option) if type(option) is list else option for option in options)
    try:
        hash(options)
    except TypeError:
        return run_traced(lambda *traced: function(*traced, *options), *operands)
    return call(_replayed, (function, options), operands)


def _replayed(trace: Trace, function: Callable[..., Any], options: Sequence[Any], *operands: Traced) -> Any:
    return function(*operands, *options)


OPERATORS["call_on_torch"] = call_on_torch
