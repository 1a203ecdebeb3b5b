"""The dispatcher's way with a call under `torch.func`, forward mode, `torch.export` or `torch.jit.trace`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from sparsa.array import interop
from sparsa.array.tensor import Tensor
from sparsa.array.torch_values import TorchValues
from sparsa.compiler.formats.format import may_repeat
from sparsa.dispatch.dispatcher import call
from sparsa.dispatch.programs import Operator, Programs
from sparsa.errors import SparsaTypeError
from sparsa.ops.restructuring import is_looked_up
from sparsa.ops.sampling import on
from sparsa.torch import library
from sparsa.torch.recorded_operations import Operation
from sparsa.tracing import pytrees
from sparsa.tracing.trace import Trace
from sparsa.tracing.traced_entries import ones_on, stored_values_of, with_stored_values


def recorded_call(operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], programs: Programs) -> Any:
    """A sparse result has a real pattern, and values that the recorder follows."""
    kinds, constants, tensors = [], [], []
    for argument in arguments:
        if interop.is_sparse_torch(argument):
            raise SparsaTypeError(f"{interop.recorder()} cannot follow PyTorch's sparse tensors; pass an sa.Tensor")
        if isinstance(argument, Tensor) and type(argument._values) is TorchValues and argument._pattern.is_array:
            argument = argument.to_torch(copy=False)
        if isinstance(argument, Tensor) and type(argument._values) is TorchValues:
            kinds.append("sparse")
            constants.append(argument.pattern)
            tensors.append(argument._values.value_tensor())
        elif isinstance(argument, torch.SymInt):
            kinds.append("size")
            tensors.append(torch.empty(argument, 0))
        else:
            kinds.append("array" if isinstance(argument, torch.Tensor) else "constant")
            (tensors if isinstance(argument, torch.Tensor) else constants).append(argument)
    gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    operation = Operation((_values, operator, static, tuple(kinds)), tuple(constants), programs, gpu is not None)
    examples, is_graph = [*map(interop.zeros_like, tensors)], interop.recorder() in ("torch.export", "torch.jit.trace")
    shape, leaves = (outline := operation.outline(examples)).note
    if is_built := any(leaf and not leaf.is_looked_up for leaf in leaves):
        if any(is_graph or interop.is_batched(tensors[number]) for number in outline.deciding):
            raise SparsaTypeError(
                f"{interop.recorder()} cannot hold a pattern that depends on the values that it records or maps; "
                "build and use it in one sa.jit"
            )
        for number in outline.deciding:
            (examples[number],) = library.for_operation([tensors[number]])
    patterns = leaves
    if any(leaves):
        with interop.unrecorded():
            if gpu is not None:
                examples = [interop.as_torch(example).to(gpu) for example in examples]
            patterns = call(_patterns, (*operation.rule[1:], len(constants)), [*constants, *examples], (), programs)
    if is_built:  # the values are read on these patterns, whose sizes a transform then knows
        operation = replace(operation, constants=(*constants, *(p for p in patterns if p is not None)))
    if is_graph:
        # What was computed from the constants alone is fixed in the graph, so they are too.
        copies = (c.copy() if isinstance(c, Tensor | np.ndarray) else c for c in operation.constants)
        operation = replace(operation, constants=tuple(copies))
        results = iter(library.call(library.register(operation), tensors, None, torch.is_grad_enabled()))
    else:
        results = iter(library.transformable(operation, tensors))
    made = (
        next(results) if not leaf else Tensor._sharing(p._pattern, TorchValues(next(results))) if leaf.has_values else p
        for leaf, p in zip(leaves, patterns)
    )
    return pytrees.unflatten(shape, made)


class _Sparse(NamedTuple):
    has_values: bool
    is_looked_up: bool  # whether its pattern follows from the constants' alone


def _leaves(
    operator: Operator, static: Any, kinds: Sequence[str], trace: Trace, constants: Sequence[Any], arrays: Sequence[Any]
) -> tuple[pytrees.Shape, list[Any]]:
    constant, array, arguments, leaves = iter(constants), iter(arrays), [], list[Any]()
    for kind in kinds:
        value = next(constant if kind == "constant" else array)
        if kind == "sparse":
            value = with_stored_values(next(constant), value)
        arguments.append(value.shape[0] if kind == "size" else value)
    before = [getattr(argument, "operand", None) for argument in arguments]
    shape = pytrees.flatten(operator(trace, *static, *arguments), leaves)
    if any(getattr(argument, "operand", None) is not operand for argument, operand in zip(arguments, before)):
        raise SparsaTypeError("PyTorch cannot record an operator of Sparsa's that works in place; return a new value")
    return shape, [trace.tensor_of(trace.lift(leaf)) for leaf in leaves]


def _values(operator: Operator, static: Any, kinds: Sequence[str], constants: Any, arrays: Any) -> tuple[Any, Any]:
    trace, patterns = arrays[0]._trace, iter(constants[kinds.count("constant") + kinds.count("sparse") :])
    (shape, leaves), results = _leaves(operator, static, kinds, trace, constants, arrays), []
    for x in leaves:
        if x.is_sparse and (pattern := next(patterns, None)) is not None and not may_repeat(x.format):
            results += [stored_values_of(on(pattern, lambda x: x, x))] * (x.kind is not None)
        elif x.kind is not None or not x.is_sparse:
            results.append(stored_values_of(x) if x.is_sparse else x)
    notes = [_Sparse(x.kind is not None, is_looked_up(trace, x, ())) if x.is_sparse else None for x in leaves]
    return results, (shape, notes)


def _patterns(trace: Trace, operator: Operator, static: Any, kinds: Sequence[str], count: int, *operands: Any) -> Any:
    leaves = _leaves(operator, static, kinds, trace, operands[:count], operands[count:])[1]
    return [None if not x.is_sparse else x if x.kind is None else ones_on(trace, x) for x in leaves]
