"""Calls an operator: finds the program compiled for these arguments, or traces and compiles one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa.codegen.machine import find_target, host_target
from sparsa.codegen.target import Target
from sparsa.driver.adaptive import Adaptive
from sparsa.driver.compile import explain_plan, link, start_planning
from sparsa.driver.executable import Executable
from sparsa.driver.explanation import Explanation
from sparsa.driver.planner import Planner
from sparsa.errors import CompilerError
from sparsa.frontend import foreign, trees
from sparsa.frontend.arithmetic import OPERATORS
from sparsa.frontend.captures import Captured, find_captured
from sparsa.frontend.devices import any_on_gpu
from sparsa.frontend.dynamo import shielded
from sparsa.frontend.holders import Holder, spread
from sparsa.frontend.nesting import within_the_stack
from sparsa.frontend.operands import NUMBER_TYPES, normalised
from sparsa.frontend.tensor import Tensor
from sparsa.frontend.traced import Traced
from sparsa.frontend.tracing import CURRENT, Trace
from sparsa.frontend.tracked import TrackedTensor
from sparsa.graph.constants import derived_constants
from sparsa.graph.nodes import Graph
from sparsa.graph.views import set_outputs
from sparsa.runtime.counters import COUNTERS
from sparsa.storage.pattern import Pattern, Stored
from sparsa.storage.values import is_constant_array

# Takes the trace, then the static arguments, then the traced ones. It gives a traced value, or a tree of them.
Operator = Callable[..., Any]


class Program(NamedTuple):
    is_direct: bool  # whether the executable's entry, if it has one, takes the arguments and gives the result
    executable: Executable | Adaptive
    tasks: frozenset[str]
    captured: Sequence[Any]
    shape: trees.Shape
    adopting: Sequence[bool]
    gives_arrays: bool

    def run(self, flat: list[Any], patterns: list[Pattern]) -> tuple[Any] | None:
        if self.captured:
            flat, patterns = list(flat), list(patterns)
            for value in self.captured:
                add_value(value, flat, patterns)
        results = self.executable.run(flat, patterns)
        if results is None:
            return None
        leaves = iter(results) if self.gives_arrays else map(_as_result, results, self.adopting)
        return (trees.unflatten(self.shape, leaves),)


class Programs(dict[Hashable, list[Program]]):
    """The programs for each operator and kind of arguments. Tuning finds every such table."""

    def __init__(self, plain: Operator | None = None) -> None:
        """A caller of the `plain` operator may try the `latest` entry before it comes to `call`."""
        self.plain = plain
        _TABLES[id(self)] = self
        self.captures: dict[Hashable, Captured] = {}  # the operators that run as others, with further arguments
        self.latest: Callable[..., Any] | None = None  # the last entry that took plain arrays and gave one


_TABLES: weakref.WeakValueDictionary[int, Programs] = weakref.WeakValueDictionary()
_PROGRAMS = Programs()
_ndarray = np.ndarray


def forget_programs(tasks: Collection[str]) -> None:
    """Makes the programs that have any of these tasks look for their records again."""
    for table in list(_TABLES.values()):
        table.latest = None
        for key, programs in list(table.items()):
            table[key] = [program for program in programs if program.tasks.isdisjoint(tasks)]


def add_value(value: Any, flat: list[Any], patterns: list[Pattern]) -> None:
    """Appends an array, a number or a tensor as an entry takes it."""
    if isinstance(value, Tensor):
        patterns.append(value._pattern)
        flat += value._pattern.handle, value._slot_values()
    elif isinstance(value, Stored):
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
        elif kind is Tensor and (not argument._pattern.is_array or argument._values.slots is None):
            pattern, values = argument._pattern, argument._values
            patterns.append(pattern)
            flat += pattern.handle, values.slots if values.entries is None else values.refreshed(pattern)
            if values.adopts:
                key = key, "adopts", len(flat)
            elif values.is_constant:
                key = key, "constant", len(flat)
        elif kind is Tensor and argument._values.is_constant and argument._pattern.shape:
            flat.append(argument._as_array())
            key = key, "constant", len(flat)
        elif kind in NUMBER_TYPES:
            flat.append(argument)
            key = key, kind, len(flat)
        elif isinstance(argument, np.generic) and (argument.dtype.kind in "biufc" or kind.__name__ == "bfloat16"):
            flat.append(argument.item())
            key = key, kind, len(flat)
        else:
            return _call_normalised(operator, static, arguments, names, programs)
    for program in programs.get(key, ()):
        executable = program.executable
        if program.is_direct and (entry := executable.entry):
            if (result := entry(*flat)) is not None:
                if executable.lender is not None:
                    return Tensor._of(patterns[executable.lender], result[-1])
                if (
                    operator is programs.plain
                    and key[0] is operator
                    and not patterns
                    and type(executable) is Executable
                ):
                    programs.latest = entry
                return result
            if type(executable) is Executable:
                continue
        if (result := program.run(flat, patterns)) is not None:
            return result[0]

    if captured := programs.captures.get((operator, static)):
        return call(captured, static, [*arguments, *captured.tensors], names, programs)
    plain = _normalised(arguments, names)
    if any(type(old) is _ndarray and new is not old for old, new in zip(arguments, plain)):
        return call(operator, static, _keeping_constants(arguments, plain), names, programs)
    traced = shielded(trace_call)(operator, static, plain, names)
    if captured := find_captured(operator, static, traced.trace):
        programs.captures[operator, static] = captured
        return call(operator, static, arguments, names, programs)
    program = shielded(_compile)(traced)
    if (result := program.run(flat, patterns)) is None:
        raise CompilerError("a program refused the arguments that it was compiled for")
    programs.setdefault(key, []).append(program)
    return result[0]


def named(arguments: Sequence[Any], names: Sequence[str]) -> list[tuple[str, Any]]:
    return [(names[n] if n < len(names) else f"operand{n}", argument) for n, argument in enumerate(arguments)]


def _normalised(arguments: Sequence[Any], names: Sequence[str]) -> list[Any]:
    return [normalised(argument, name) for name, argument in named(arguments, names)]


def _keeping_constants(arguments: Sequence[Any], plain: Sequence[Any]) -> list[Any]:
    """A dense constant stays a tensor, by which `call` knows it."""
    return [old if type(old) is Tensor and is_constant_array(new) else new for old, new in zip(arguments, plain)]


def _call_normalised(
    operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str], programs: Programs
) -> Any:
    if any_on_gpu(arguments):
        from sparsa.frontend.device_calls import call_on_device  # which `import sparsa` should not wait for

        return call_on_device(operator, static, arguments, names, programs)
    for argument in arguments:
        if type(argument) is TrackedTensor or foreign.is_torch(argument):
            return OPERATORS["call_on_torch"](operator, static, arguments, names, programs)
    for argument in arguments:
        if isinstance(argument, Holder):
            return call(*spread(operator, static, arguments, names), programs)
        if isinstance(argument, Traced):
            Trace().lift(argument)  # raises: its trace has ended
    return call(operator, static, _keeping_constants(arguments, _normalised(arguments, names)), names, programs)


def _as_result(result: Any, adopts: bool) -> Any:
    if type(result) is not Stored:
        return result
    tensor = Tensor._of(*result)
    tensor._values.adopts = adopts and result.values is not None
    return tensor


class TracedCall(NamedTuple):
    """A trace with its outputs set; what the operator returned; and the arguments, as an entry takes them."""

    trace: Trace
    shape: trees.Shape
    leaves: list[Any]
    flat: list[Any]
    patterns: list[Pattern]

    def planner(self, target: Target, remember: bool = True) -> Planner:
        return start_planning(self.trace.graph, self.flat, target, remember)


@within_the_stack()
def trace_call(
    operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str]
) -> TracedCall:
    leaves: list[Any] = []
    operator, static, arguments, names = spread(operator, static, arguments, names)
    with Trace(Graph(example_arguments=[])).active() as trace:
        traced = [trace.argument(name, normalised(argument, name)) for name, argument in named(arguments, names)]
        shape = trees.flatten(operator(trace, *static, *traced), leaves)
        set_outputs(trace.graph, [trace.tensor_of(leaf).operand for leaf in leaves])
        trace.catch_up_tables(trace.graph.outputs)
    call = TracedCall(trace, shape, leaves, [], [])
    for value in trace.graph.example_arguments or ():
        add_value(value, call.flat, call.patterns)
    trace.graph.example_arguments = None  # a program must not keep its first call alive
    trace.graph.examples.clear()
    return call


@within_the_stack()
def _compile(traced: TracedCall) -> Program:
    planner, captured = traced.planner(host_target()), traced.trace.captured
    if not planner.has_choices:
        COUNTERS["tuned_misses"] += len(planner.tasks)
    is_fixed = not planner.has_choices and len(derived_constants(planner.graph, planner.constants)) == len(
        planner.constants
    )
    adopting = [getattr(leaf, "kind", 0) is None for leaf in traced.leaves]
    is_direct = trees.is_leaf(traced.shape) and not (captured or any(adopting))
    executable, tasks = link(planner.graph) if is_fixed else Adaptive(planner), frozenset(t.key for t in planner.tasks)
    gives_arrays = all(output.structure is None for output in planner.graph.outputs)
    return Program(is_direct, executable, tasks, captured, traced.shape, adopting, gives_arrays)


def explain_call(
    operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str], target: str | None
) -> Explanation:
    if str(target).startswith("sm_") or any_on_gpu(arguments):
        from sparsa.frontend.device_calls import explain_for_device

        return explain_for_device(operator, static, arguments, names, target)
    traced = trace_call(operator, static, arguments, names)
    return explain_plan(traced.planner(find_target(target), remember=False), traced.flat, traced.patterns)
