"""A call of Sparsa's as a function of dense arrays alone, which is what PyTorch's recorders can follow.

Its derivatives and its batched form are further such functions, made by Sparsa's own transforms.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from sparsa import heuristics
from sparsa.array import interop
from sparsa.array.parameter_base import ParameterBase
from sparsa.array.tensor import Tensor
from sparsa.compiler.graph.extraction import depending_on
from sparsa.compiler.graph.format_changes import Convert
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.graph.views import View
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.compiler.notation.sizes import Size
from sparsa.dispatch.dispatcher import call, traced_for_backend
from sparsa.dispatch.programs import Programs, trace_call
from sparsa.errors import SparsaTypeError
from sparsa.ops.dense_indexing import as_array
from sparsa.storage.checksums import checksum
from sparsa.tracing.captures import TorchCapture
from sparsa.tracing.guard_evaluation import SIZE_OPERATIONS
from sparsa.tracing.guards import Guard, Observer
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.tracer import Tracer
from sparsa.transforms.jvp import jvp
from sparsa.transforms.vjp import vjp
from sparsa.transforms.vmap import vmap

# A function and its first, hashable arguments. It then takes the traced constants and arrays, and gives the
# arrays that it returns, and a note on how those make the caller's result.
Rule = tuple[Any, ...]

_SERIALS = itertools.count()
_OUTLINES: dict[Any, Outline] = {}


class Outline(NamedTuple):
    """What tracing an operation shows, without running it."""

    serial: int
    note: Any
    dtypes: list[np.dtype[Any]]
    # The results' shapes from the arrays', whose sizes may be symbols. A size that depends on values is None.
    shapes: Callable[[Sequence[Sequence[Any]]], list[list[Any]]]
    deciding: set[int]  # the arrays whose values may decide a pattern or a size
    guard: Guard | None
    captured: list[Any]


@dataclass(frozen=True)
class Operation:
    """`constants` are the operands that PyTorch does not see: patterns, NumPy's arrays and numbers."""

    rule: Rule
    constants: tuple[Any, ...]
    programs: Programs
    is_on_gpu: bool = False

    @interop.unrecorded()
    def run(self, arrays: Sequence[Any]) -> list[Any]:
        static = self.rule, len(self.constants)
        return list(call(_results, static, [*self.constants, *arrays], (), self.programs))

    @interop.unrecorded()
    def outline(self, arrays: Sequence[Any]) -> Outline:
        operands = [*self.constants, *arrays]
        key = self.rule, tuple(map(_kind, operands)), self.is_on_gpu
        known = _OUTLINES.pop(key, None)
        if known is None or (known.guard and not known.guard.holds()):
            known = _trace_outline(self.rule, len(self.constants), operands, self.is_on_gpu)
        _OUTLINES[key] = known
        if len(_OUTLINES) > heuristics.MOST_OUTLINES:
            del _OUTLINES[next(iter(_OUTLINES))]
        return known

    @interop.unrecorded()
    def stamp(self, arrays: Sequence[Any]) -> int:
        """It changes with anything that the results depend on and that PyTorch does not see."""
        outline = self.outline([interop.zeros_like(a) if interop.is_torch(a) else a for a in arrays])
        held = [_memory(value) for value in (*self.constants, *outline.captured)]
        return hash((outline.serial, *(checksum(array) for array in held if array is not None)))

    def pulled_back(self, count: int, wanted: tuple[int, ...]) -> Operation:
        """From `count` arrays, and a cotangent for each inexact result, to the gradients of the `wanted` arrays."""
        return replace(self, rule=(_pull_back, self.rule, count, wanted))

    def pushed_forward(self, count: int, moving: tuple[int, ...]) -> Operation:
        """From `count` arrays, and the tangents of the `moving` ones, to those of the inexact results."""
        return replace(self, rule=(_push_forward, self.rule, count, moving))

    def batched(self, axes: tuple[int | None, ...]) -> Operation:
        return replace(self, rule=(_batch, self.rule, axes))


def _kind(operand: Any) -> Any:
    if isinstance(operand, Tensor):
        return operand._pattern.identity, operand.format, operand.shape, operand.dtype, operand._values.has_values
    return (operand.shape, operand.dtype) if hasattr(operand, "shape") else (type(operand), operand)


def _memory(value: Any) -> Any:
    """An array that changes when the value is changed in place."""
    if isinstance(value, Tensor):
        if value._values.gpu is not None:
            return np.array(value._values.version)  # type: ignore[attr-defined]
        return None if value._values.is_constant else value._values.read(value._pattern)
    if isinstance(value, ParameterBase | torch.Tensor):
        return np.array(value._version)
    return value.data if interop.is_scipy(value) else value if isinstance(value, np.ndarray) else None


def _apply(rule: Rule, constants: Sequence[Any], arrays: Sequence[Any]) -> tuple[list[Any], Any]:
    trace = CURRENT.get()
    assert trace is not None
    results, note = rule[0](*rule[1:], [*map(trace.lift, constants)], [*map(trace.lift, arrays)])
    return [as_array(trace, trace.tensor_of(trace.lift(result))) for result in results], note


def _results(trace: Trace, rule: Rule, count: int, *operands: Tracer) -> list[Any]:
    return _apply(rule, operands[:count], operands[count:])[0]


def _trace_outline(rule: Rule, count: int, operands: Sequence[Any], is_on_gpu: bool) -> Outline:
    found: list[Any] = []

    def look(trace: Trace, rule: Rule, *traced: Any) -> None:
        given = [trace.tensor_of(array).operand for array in traced[count:]]
        found.extend((given, *_apply(rule, traced[:count], traced[count:])))

    if is_on_gpu:  # a trace for a named target takes operands from anywhere
        with traced_for_backend(look, (rule,), operands, (), "sm_80") as (traced, _):
            pass
    else:
        traced = trace_call(look, (rule,), operands, (), Observer(rule))
    (given, results, note), captures = found, traced.trace.captures
    if traced.written or any(node.writes for node in traced.trace.graph.nodes if not traced.trace.parameters):
        raise SparsaTypeError("PyTorch cannot record an operator of Sparsa's that works in place; return a new value")
    for capture in (capture for capture in captures if isinstance(capture, TorchCapture)):
        unpack_dual: Any = torch.autograd.forward_ad.unpack_dual
        if capture.is_learned or unpack_dual(capture.value).tangent is not None:
            raise interop.captured_while_recording()
    graph = traced.trace.graph
    places = {size.root: (number, axis) for number, array in enumerate(given) for axis, size in enumerate(array.shape)}
    rules = {size.root: (name, sides) for size, name, sides in graph.size_rules if name != "positions"}
    wanted, deciding = [result.sizes for result in results], _deciding(graph, given)
    structures = {operand.structure for _, operand in graph.inputs}
    fixed = {size.root for _, operand in graph.inputs for size in operand.shape}
    fixed |= {size.root for size, name, of in graph.size_rules if name == "positions" and of in structures}

    def length(size: Size, shapes: Sequence[Sequence[Any]]) -> Any:
        if size.root in places:
            return shapes[places[size.root][0]][places[size.root][1]]
        if size.root not in rules:
            return size.example if not deciding or size.root in fixed or size.constant is not None else None
        name, sides = rules[size.root]
        lengths = [length(side, shapes) for side in sides]  # type: ignore[union-attr]
        return None if any(own is None for own in lengths) else SIZE_OPERATIONS[name](*lengths)

    return Outline(
        next(_SERIALS),
        note,
        [result.dtype for result in results],
        lambda shapes: [[length(size, shapes) for size in sizes] for sizes in wanted],
        deciding,
        traced.guard,
        [*(capture.value for capture in captures), *traced.trace.parameters],
    )


def _deciding(graph: Graph, arrays: Sequence[Operand]) -> set[int]:
    """Plain kernels, views and conversions make patterns from patterns alone. Any other node may look at values."""
    nodes = graph.nodes
    plain = [node for node in nodes if type(node) is Compute or isinstance(node, View | Convert | BoundsCheck)]
    read = {operand for node in nodes if node not in plain for operand in node.operands}
    return {number for number, array in enumerate(arrays) if not read.isdisjoint(depending_on(nodes, [array]))}


def _of_some(
    rule: Rule, constants: Sequence[Any], arrays: Sequence[Any], chosen: Sequence[int], *new: Any
) -> list[Any]:
    """The inexact results, with the `chosen` arrays replaced."""
    replaced = dict(zip(chosen, new))
    results = _apply(rule, constants, [replaced.get(number, array) for number, array in enumerate(arrays)])[0]
    return [result for result in results if is_inexact(result.dtype)]


def _pull_back(
    rule: Rule, count: int, wanted: Sequence[int], constants: Sequence[Any], arrays: Sequence[Any]
) -> tuple[Any, None]:
    function = functools.partial(_of_some, rule, constants, arrays[:count], wanted)
    return vjp(function, *(arrays[number] for number in wanted))[1](list(arrays[count:])), None


def _push_forward(
    rule: Rule, count: int, moving: Sequence[int], constants: Sequence[Any], arrays: Sequence[Any]
) -> tuple[Any, None]:
    function = functools.partial(_of_some, rule, constants, arrays[:count], moving)
    return jvp(function, tuple(arrays[number] for number in moving), tuple(arrays[count:]))[1], None


def _batch(
    rule: Rule, axes: tuple[int | None, ...], constants: Sequence[Any], arrays: Sequence[Any]
) -> tuple[Any, None]:
    return vmap(lambda *slices: _apply(rule, constants, slices)[0], axes)(*arrays), None
