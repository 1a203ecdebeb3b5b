"""A program for calls that autograd records: its forward pass keeps what its backward pass would otherwise redo."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sparsa.array.dynamo import shielded
from sparsa.backends.cpu.adaptive import AnyExecutable, executable_for
from sparsa.backends.cpu.backend import CpuBackend
from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.graph.autodiff import active_operands, backpropagate
from sparsa.compiler.graph.copying import with_own_sizes
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.graph.passes.batch_loops import hoist_batches
from sparsa.compiler.graph.passes.residuals import Passes, split_passes
from sparsa.compiler.graph.views import set_outputs
from sparsa.compiler.notation.expressions import Operand, array_operand, outer_reductions
from sparsa.compiler.pipeline import start_planning
from sparsa.compiler.planner import Planner
from sparsa.errors import CompilerError, SparsaError
from sparsa.storage.pattern import Pattern, Stored
from sparsa.tracing.cotangents import in_form_of
from sparsa.tracing.trace import Trace

Kept = tuple[list[Any], list[Pattern], list[int]]  # a backward pass's flat arguments, patterns and sizes


class Training:
    """For the gradients of the operands numbered in `wanted`, from cotangents of the outputs numbered in `active`."""

    def __init__(self, joint: Planner, passes: Passes, wanted: tuple[int, ...], active: list[int], is_zero: list[bool]):
        self.wanted, self.active, self._is_zero = wanted, active, is_zero
        self._arguments, self._sizes = passes.arguments, passes.sizes
        self.forward, self._backward_graph = _planner_for(passes.forward, joint), passes.backward
        self._joint = joint
        self._backward: AnyExecutable | None = None

    def kept(self, flat: Sequence[Any], patterns: Sequence[Pattern], residuals: Sequence[Any]) -> Kept:
        arguments, patterns = [flat[place] for place in self._arguments], list(patterns)
        for residual in residuals:
            if type(residual) is Stored:
                arguments += residual.pattern.handle, residual.values
                patterns.append(residual.pattern)
            else:
                arguments.append(residual)
        return arguments, patterns, [source.read(flat) for source in self._sizes]

    def gradients(self, kept: Kept, cotangents: Sequence[Any]) -> list[Any]:
        """For each wanted operand an array, or its stored values, or None for zero."""
        arguments, patterns, sizes = kept
        if (results := self._run([*arguments, *cotangents, *sizes], patterns)) is None:
            raise CompilerError("a backward pass refused the operands that it was compiled for")
        found = (result.values if type(result) is Stored else result for result in results)
        return [None if is_zero else next(found) for is_zero in self._is_zero]

    def _backward_planner(self) -> Planner:
        return _planner_for(self._backward_graph, self._joint)

    def _run(self, flat: list[Any], patterns: list[Pattern]) -> Sequence[Any] | None:
        if self._backward is None:
            self._backward = shielded(lambda: executable_for(self._backward_planner(), patterns))()
        return self._backward.run(flat, patterns)


def _planner_for(graph: Graph, joint: Planner) -> Planner:
    if isinstance(joint.backend, CpuBackend):
        hoist_batches(graph)
    inputs = {operand for _, operand in graph.inputs}
    constants, weights = ([operand for operand in own if operand in inputs] for own in (joint.constants, joint.weights))
    return Planner(graph, constants, weights, joint.backend)


def _has_dear_temporaries(graph: Graph) -> bool:
    folds = (node for node in graph.nodes if isinstance(node, Compute) and outer_reductions(node.value))
    return any(node.result not in graph.outputs or node.target.is_scatter for node in folds)


def plan_training(
    source: Graph,
    places: Sequence[int],
    flat: Sequence[Any],
    patterns: Sequence[Pattern],
    wanted: tuple[int, ...],
    backend: Backend | None = None,
    kind: type[Training] = Training,
) -> Training | None:
    """`places` are the operands' among the flat arguments. None if the backward pass may as well start from those."""
    if any(output.structure for output in source.outputs) or any(node.writes for node in source.nodes):
        return None
    if source.destinations or not _has_dear_temporaries(source):
        return None
    graph = with_own_sizes(source)[0]
    tensors = (operand for _, operand in graph.inputs if operand.structure is not None)
    graph.examples = {operand.structure: pattern for operand, pattern in zip(tensors, patterns) if operand.structure}
    primals = [[operand for place, operand in graph.inputs if place == places[number]] for number in wanted]
    if any(len(own) != 1 for own in primals):  # a number has an operand for each dtype that it is used as
        return None
    inputs, results = [own[0] for own in primals], graph.outputs
    reached, seeds = active_operands(graph.nodes, inputs), dict[Operand, Operand]()
    active = [number for number, output in enumerate(results) if output in reached]
    for number in active:
        seeds[results[number]] = array_operand(f"cotangent{number}", results[number].dtype, results[number].shape)
        graph.inputs.append((graph.argument_count, seeds[results[number]]))
        graph.argument_count += 1
    try:
        found, trace = backpropagate(graph, 0, seeds, inputs), Trace(graph)
        gradients = [in_form_of(trace, part, operand) for part, operand in zip(found, inputs) if part]
    except SparsaError:  # it matters only if there is a backward pass, which raises it again
        return None
    set_outputs(graph, [*results, *gradients])
    graph.examples.clear()
    joint = start_planning(graph, [*flat, *[None] * len(seeds)], patterns, backend or CpuBackend(), is_joint=True)
    passes = split_passes(graph, len(results), list(seeds.values()), patterns)
    return passes and kind(joint, passes, wanted, active, [part is None for part in found])
