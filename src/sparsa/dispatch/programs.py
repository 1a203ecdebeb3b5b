"""A compiled function: how a call is traced and compiled, and the tables in which later calls find the result."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.array.operands import NUMBER_TYPES, add_value, normalised
from sparsa.array.parameter_base import ParameterBase, TableLayout
from sparsa.array.tensor import Tensor
from sparsa.backends.cpu.adaptive import executable_for
from sparsa.backends.cpu.backend import CpuBackend
from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.views import set_outputs
from sparsa.compiler.pipeline import start_planning
from sparsa.compiler.planner import Planner
from sparsa.dispatch.training import plan_training
from sparsa.storage.pattern import Pattern, Stored
from sparsa.tracing import pytrees
from sparsa.tracing.captures import Capture
from sparsa.tracing.guards import Guard, Observer
from sparsa.tracing.nesting import within_the_stack
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import TensorTracer, Tracer

# Takes the trace, then the static arguments, then the traced ones. It gives a traced value, or a tree of them.
Operator = Callable[..., Any]


def named(arguments: Sequence[Any], names: Sequence[str]) -> list[tuple[str, Any]]:
    return [(names[n] if n < len(names) else f"operand{n}", argument) for n, argument in enumerate(arguments)]


def flat_places(values: Sequence[Any]) -> list[int]:
    """Where each value starts among a program's flat arguments, of which a tensor takes two."""
    return [0, *itertools.accumulate(2 if isinstance(value, Tensor) else 1 for value in values)][:-1]


def spread(
    operator: Any, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str]
) -> tuple[Any, tuple[Any, ...], Sequence[Any], Sequence[str]]:
    """The same call on plain arrays: each parameter's weights in its place, and its other arrays at the end."""
    held = [(place, argument) for place, argument in enumerate(arguments) if isinstance(argument, ParameterBase)]
    if not held:
        return operator, static, arguments, names
    plain = list(arguments)
    for place, holder in held:
        plain[place] = holder._weights
        plain += holder._arrays
    layouts = tuple([(place, holder._layout, holder._is_scalar) for place, holder in held])
    return _on_tables, (operator, static, len(arguments), layouts), plain, names


def _on_tables(
    trace: Trace,
    operator: Any,
    static: tuple[Any, ...],
    count: int,
    layouts: Sequence[tuple[int, TableLayout, bool]],
    *traced: Tracer,
) -> Any:
    arguments, arrays = list(traced[:count]), iter(traced[count:])
    for place, layout, is_scalar in layouts:
        arguments[place] = trace.add_table(arguments[place], layout, arrays, is_scalar).value
    return operator(trace, *static, *arguments)


class TracedCall:
    """A finished trace of `operator(trace, *static, *arguments)`.

    The graph's outputs are the leaves of what it returned, and then the new values of the arguments at `written`,
    which it changed in place. `source` is that graph before any pass, or else why it has no backward pass.
    """

    @within_the_stack()
    def __init__(
        self, trace: Trace, operator: Operator, static: tuple[Any, ...], arguments: Sequence[tuple[str, Any]]
    ) -> None:
        self.trace, graph, leaves = trace, trace.graph, list[Any]()
        with trace.active():
            with trace.untaped():
                traced = [trace.argument(name, value) for name, value in arguments]
            before = {n: value.operand for n, value in enumerate(traced) if isinstance(value, TensorTracer)}
            self.shape = pytrees.flatten(operator(trace, *static, *traced), leaves)
            self.written = [n for n, operand in before.items() if trace.tensor_of(traced[n]).operand is not operand]
            outputs = [trace.tensor_of(leaf) for leaf in (*leaves, *(traced[n] for n in self.written))]
            set_outputs(graph, [output.operand for output in outputs])
            is_step = any(node.writes for node in graph.nodes)
            trace.catch_up_tables(graph.outputs)
        self.guard, self.adopting = trace.finish(), [output.kind is None for output in outputs]
        self.made = trace.tape.close() if trace.tape else []
        self.values, graph.example_arguments = graph.example_arguments or [], None
        graph.examples.clear()  # a program must not keep its first call alive
        self.source: Graph | str = graph.fork()
        if is_step:
            self.source = "an optimizer's step has no gradient; pass it the detach() of each PyTorch tensor"
        elif trace.has_no_grad_block:
            self.source = "the backward pass cannot follow torch.no_grad() in a traced function; use sa.stop_gradient"
        self.flat, self.patterns = list[Any](), list[Pattern]()
        for value in self.values:
            add_value(value, self.flat, self.patterns)

    def planner(self, backend: Backend, remember: bool = True) -> Planner:
        return start_planning(self.trace.graph, self.flat, self.patterns, backend, remember)


def trace_call(
    operator: Operator,
    static: tuple[Any, ...],
    arguments: Sequence[Any],
    names: Sequence[str],
    observer: Observer | None = None,
) -> TracedCall:
    operator, static, arguments, names = spread(operator, static, arguments, names)
    trace = Trace(Graph(example_arguments=[]), observer or Observer((operator, static)))
    return TracedCall(trace, operator, static, [(name, normalised(a, name)) for name, a in named(arguments, names)])


class Outside(NamedTuple):
    """How a program depends on more than its arguments' values, and what it changes."""

    guard: Guard | None
    captures: Sequence[Capture]
    tape: Any
    parameters: Sequence[Any]
    written: Sequence[int]
    has_users_code: bool

    @staticmethod
    def of(traced: TracedCall) -> Outside:
        trace = traced.trace
        tape = trace.tape if trace.tape and trace.tape.operations else None
        has_users_code = trace.observer is not None and trace.observer.references.has_users_code
        return Outside(traced.guard, trace.captures, tape, trace.parameters, traced.written, has_users_code)

    def replayed(self) -> Sequence[Any] | None:
        """The tape's tensors for this call. None if the program no longer applies."""
        made: Sequence[Any] | None = self.tape.replay() if self.tape else ()
        if made is None and self.guard:
            self.guard.is_broken = True
        return made


class Program:
    """If it `is_direct`, its executable's entry takes the arguments and then the `extras`, and gives the result."""

    @within_the_stack()
    def __init__(self, traced: TracedCall, wanted: tuple[int, ...] = ()) -> None:
        """`wanted` numbers the operands whose gradients autograd is likely to ask for."""
        self.outside, self.training = Outside.of(traced), None
        if wanted and isinstance(traced.source, Graph) and not traced.written:
            places = flat_places(traced.values)
            self.training = plan_training(traced.source, places, traced.flat, traced.patterns, wanted)
        planner = self.training.forward if self.training else traced.planner(CpuBackend())
        self.executable = executable_for(planner, traced.patterns)
        self.tasks = frozenset(task.key for task in planner.tasks)
        self.guard, self.shape, self.source = traced.guard, traced.shape, traced.source
        self._adopting, self.output_count = traced.adopting, len(traced.adopting)
        self._gives_arrays = all(output.structure is None for output in planner.graph.outputs) or bool(self.training)
        outputs = enumerate(planner.graph.outputs[: self.output_count])
        self.scalars = [number for number, output in outputs if not output.shape and output.structure is None]
        captures = self.outside.captures
        self.extras = [c.value for c in captures if type(c) is Capture and type(c.value) in (np.ndarray, *NUMBER_TYPES)]
        is_plain = len(self.extras) == len(captures) and not (self.outside.tape or traced.written or self.training)
        self.is_direct = is_plain and pytrees.is_leaf(traced.shape) and not any(traced.adopting)
        self.backward: Any = None  # what the autograd bridge derives from `source`

    def run(self, flat: Sequence[Any], patterns: Sequence[Pattern]) -> Sequence[Any] | None:
        """The outputs and any residuals, from the arguments and the captures. None if it is for other kinds of them."""
        results = self.executable.run(flat, patterns)
        return results if results is None or self._gives_arrays else [*map(_as_result, results, self._adopting)]

    def guarded(self, entry: Callable[..., Any]) -> Callable[..., Any]:
        """Its direct entry, as a function of the arguments alone."""
        if self.scalars:
            gives_array = entry

            def entry(*arguments: Any) -> Any:
                return None if (result := gives_array(*arguments)) is None else result[()]

        if self.guard is None and not self.extras:
            return entry
        holds, extras = self.guard.holds if self.guard else lambda: True, self.extras
        return lambda *arguments: entry(*arguments, *extras) if holds() else None


def _as_result(result: Any, adopts: bool) -> Any:
    if type(result) is not Stored:
        return result
    tensor = Tensor._of(*result)
    tensor._values.adopts = adopts and result.values is not None
    return tensor


class Programs(dict[Hashable, list[Any]]):
    """The programs for each operator and kind of arguments. Tuning finds every such table."""

    def __init__(self, plain: Operator | None = None) -> None:
        """A caller of the `plain` operator may try the `latest` entry before it comes to `call`."""
        self.plain = plain
        self.latest: Callable[..., Any] | None = None  # the last entry that took plain arrays and gave one
        self._numbers: set[Any] = set()  # the literals of the traces that no outside change caused
        _TABLES[id(self)] = self

    def observer(self, key: Hashable, root: Any) -> Observer:
        """For the trace that follows a miss. It drops the programs whose guards will not hold again."""
        known = self.get(key, [])
        failing = [program for program in known if program.guard and not program.guard.holds()]
        if not failing:
            return Observer(root, self._numbers)
        kept = [program for program in failing if program.guard.may_hold_again()][: heuristics.MOST_SET_ASIDE]
        self[key], self.latest = [program for program in known if program in kept or program not in failing], None
        return Observer(root, self._numbers, is_retrace=True)

    def add(self, key: Hashable, program: Any) -> None:
        """The newest guard is the likeliest to hold."""
        self[key] = [program, *self.get(key, ())] if program.guard else [*self.get(key, ()), program]


_TABLES: weakref.WeakValueDictionary[int, Programs] = weakref.WeakValueDictionary()


def forget_programs(tasks: Collection[str]) -> None:
    """Makes the programs that have any of these tasks look for their records again."""
    for table in list(_TABLES.values()):
        table.latest = None
        for key, programs in list(table.items()):
            table[key] = [program for program in programs if program.tasks.isdisjoint(tasks)]
