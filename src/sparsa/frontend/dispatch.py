"""Calls an operator: finds the program compiled for these arguments, or traces and compiles one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa.codegen.machine import find_target
from sparsa.driver.compile import compile_graph, explain_graph
from sparsa.driver.executable import Executable
from sparsa.driver.explanation import Explanation
from sparsa.errors import CompilerError
from sparsa.frontend import foreign, trees
from sparsa.frontend.operands import NUMBER_TYPES, normalised
from sparsa.frontend.tensor import Tensor
from sparsa.frontend.traced import Traced
from sparsa.frontend.tracing import CURRENT, Trace
from sparsa.graph.nodes import Graph
from sparsa.graph.views import set_outputs
from sparsa.storage.pattern import Pattern, Stored

# Takes the trace, then the static arguments, then the traced ones. It gives a traced value, or a tree of them.
Operator = Callable[..., Any]


class Program(NamedTuple):
    entry: Callable[..., Any] | None  # if one native call on the arguments gives the result
    executable: Executable
    captured: Sequence[Any]
    shape: trees.Shape
    adopting: Sequence[bool]

    def run(self, flat: list[Any], patterns: list[Pattern]) -> tuple[Any] | None:
        if self.captured:
            flat, patterns = list(flat), list(patterns)
            for value in self.captured:
                add_value(value, flat, patterns)
        results = self.executable.run(flat, patterns)
        if results is None:
            return None
        leaves = map(_as_result, results, self.adopting)
        return (next(leaves) if trees.is_leaf(self.shape) else trees.unflatten(self.shape, leaves),)


Programs = dict[Hashable, list[Program]]
_PROGRAMS: Programs = {}
_ndarray = np.ndarray


def add_value(value: Any, flat: list[Any], patterns: list[Pattern]) -> None:
    """Appends an array, a number or a tensor as an entry takes it."""
    if isinstance(value, Tensor):
        value = Stored(value._pattern, value._slot_values())
    if isinstance(value, Stored):
        patterns.append(value.pattern)
        flat += value.pattern.handle, value.values
    else:
        flat.append(value)


def call(
    operator: Operator,
    static: tuple[Any, ...],
    arguments: Sequence[Any],
    names: Sequence[str] = (),
    programs: Programs = _PROGRAMS,
) -> Any:
    """`static` must be hashable. `names` are the arguments' in messages and in schedules."""
    if (trace := CURRENT.get()) is not None:
        return operator(trace, *static, *(trace.lift(argument, name) for name, argument in named(arguments, names)))
    # This is the warm path. The entries check all that the key leaves out.
    key: Any = operator, static
    flat: list[Any] = []
    patterns: list[Pattern] = []
    for argument in arguments:
        kind = type(argument)
        if kind is _ndarray and argument.ndim:
            flat.append(argument)
        elif kind is Tensor and not argument._pattern.is_array:
            pattern, values = argument._pattern, argument._values
            patterns.append(pattern)
            flat += pattern.handle, values.slots if values.entries is None else values.refreshed(pattern)
            if values.adopts:
                key = key, "adopts", len(flat)
        elif kind in NUMBER_TYPES:
            flat.append(argument)
            key = key, kind, len(flat)
        elif isinstance(argument, np.generic) and (argument.dtype.kind in "biufc" or kind.__name__ == "bfloat16"):
            flat.append(argument.item())
            key = key, kind, len(flat)
        else:
            return _call_normalised(operator, static, arguments, names, programs)
    for program in programs.get(key, ()):
        if entry := program.entry:
            if (result := entry(*flat)) is not None:
                lender = program.executable.lender
                return result if lender is None else Tensor._of(patterns[lender], result[-1])
        elif (result := program.run(flat, patterns)) is not None:
            return result[0]

    plain = _normalised(arguments, names)
    if any(type(old) is _ndarray and new is not old for old, new in zip(arguments, plain)):
        return call(operator, static, plain, names, programs)
    program = _compile(operator, static, plain, names)
    if (result := program.run(flat, patterns)) is None:
        raise CompilerError("a program refused the arguments that it was compiled for")
    programs.setdefault(key, []).append(program)
    return result[0]


def named(arguments: Sequence[Any], names: Sequence[str]) -> list[tuple[str, Any]]:
    return [(names[n] if n < len(names) else f"operand{n}", argument) for n, argument in enumerate(arguments)]


def _normalised(arguments: Sequence[Any], names: Sequence[str]) -> list[Any]:
    return [normalised(argument, name) for name, argument in named(arguments, names)]


def _call_normalised(
    operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str], programs: Programs
) -> Any:
    for argument in arguments:
        if isinstance(argument, Traced):
            Trace().lift(argument)  # raises: its trace has ended
    result = call(operator, static, _normalised(arguments, names), names, programs)
    if not any(map(foreign.is_torch, arguments)):
        return result
    return trees.tree_map(lambda leaf: foreign.to_dense_torch(leaf) if type(leaf) is _ndarray else leaf, result)


def _as_result(result: Any, adopts: bool) -> Any:
    if type(result) is not Stored:
        return result
    tensor = Tensor._of(*result)
    tensor._values.adopts = adopts and result.values is not None
    return tensor


def trace_call(
    operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str]
) -> tuple[Trace, trees.Shape, list[Any]]:
    """The trace with its outputs set, and the shape and the leaves of what the operator returned."""
    leaves: list[Any] = []
    with Trace(Graph(example_arguments=[])).active() as trace:
        traced = [trace.argument(name, normalised(argument, name)) for name, argument in named(arguments, names)]
        shape = trees.flatten(operator(trace, *static, *traced), leaves)
        set_outputs(trace.graph, [trace.tensor_of(leaf).operand for leaf in leaves])
    trace.graph.example_arguments, trace.graph.examples = None, {}  # a program must not keep its first call alive
    return trace, shape, leaves


def _compile(operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str]) -> Program:
    trace, shape, leaves = trace_call(operator, static, arguments, names)
    executable = compile_graph(trace.graph)
    adopting = [getattr(leaf, "kind", 0) is None for leaf in leaves]
    entry = executable.entry if trees.is_leaf(shape) and not (trace.captured or any(adopting)) else None
    return Program(entry, executable, trace.captured, shape, adopting)


def explain_call(
    operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str], target: str | None
) -> Explanation:
    return explain_graph(trace_call(operator, static, arguments, names)[0].graph, find_target(target))
