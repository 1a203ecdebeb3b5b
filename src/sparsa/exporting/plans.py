"""Plans: a stored program as entries that need no Python, each with the constants in the forms that its code reads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sparsa import heuristics
from sparsa.array.tensor import Tensor
from sparsa.backends.cpu.backend import CpuBackend
from sparsa.backends.llvm.target import Target
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.graph.passes.tiling import tiled_variant
from sparsa.compiler.graph.tasks import Task
from sparsa.compiler.pattern_recovery import Held, recover_pattern
from sparsa.compiler.pipeline import finish, link, optimize, plan_graph
from sparsa.compiler.planner import Call, Planner
from sparsa.compiler.records.record import Choice
from sparsa.compiler.scheduled_program import Program
from sparsa.dispatch.programs import TracedCall, trace_call
from sparsa.errors import CompilerError, SparsaTypeError
from sparsa.exporting.replay import StoredProgram, replay
from sparsa.storage.pattern import Stored


class NeedsPythonError(SparsaTypeError):
    """Its message says what for."""


class Plan(NamedTuple):
    """Its entry takes the inputs and then the `constants`. If it declines or its padding shows, the next is tried."""

    program: Program
    constants: list[Array | Stored]


def make_plans(stored: StoredProgram, example: Sequence[Any], target: Target) -> list[Plan]:
    """Those for the example's widths come first. Together they serve all that the program takes."""
    backend, names = CpuBackend(target), [own.name for own in stored.inputs]
    traced = trace_call(replay, (stored,), example, names)
    free = [size for _, operand in traced.trace.graph.inputs for size in operand.shape if size.constant is None]
    planner = traced.planner(backend, remember=False)
    graphs = [(traced, *pair) for pair in _variants(planner, traced)]
    if any(size.constant is not None for size in free):
        traced = trace_call(replay, (stored,), example, names)
        optimize(graph := traced.trace.graph, backend, specialize=lambda _: None)
        own = {operand: place for place, operand in planner.graph.inputs}
        same = [[dict(graph.inputs)[own[operand]] for operand in part] for part in (planner.constants, planner.weights)]
        planner = Planner(graph, same[0], same[1], backend)
        graphs += [(traced, *pair) for pair in _variants(planner, traced)]
    return [_plan(call, len(example), graph, once, backend) for call, graph, once in graphs]


def _pads(graph: Graph) -> bool:
    return any(isinstance(node, Compute) and node.pads for node in graph.all_nodes())


def _variants(planner: Planner, traced: TracedCall) -> Iterator[tuple[Graph, Graph | None]]:
    """Each graph, with the one that packs its constants. They are those that a jitted function would choose among."""
    call, pads = Call(planner.graph, traced.flat, traced.patterns), False
    for choices, least, most in _by_batch(planner, call):
        graph, once = plan_graph(planner, choices)
        if not (planner.has_choices or once) and (tiled := tiled_variant(graph, traced.patterns)):
            yield tiled[0], None
        if least or most:
            graph.limits.append((graph.product(_batch_sizes(planner)), least, most or 2**63 - 1))
        pads |= _pads(graph)
        yield graph, once
    if pads:
        yield plan_graph(planner, {})


def _batch_sizes(planner: Planner) -> list[Any]:
    """The sizes that vary in the first product with weights."""
    tasks = (task for task in planner.tasks if not planner.weights.isdisjoint(task.operands))
    varying = ([index.extent for index in task.node.indices if index.extent.constant is None] for task in tasks)
    return next(filter(None, varying), [])


def _by_batch(planner: Planner, call: Call) -> list[tuple[Mapping[Task, Choice], int, int | None]]:
    """Choices, each with the least and the largest batch that it serves."""
    if not _batch_sizes(planner):
        return [(planner.choose(call, counts=False) if planner.has_choices else {}, 0, None)]
    batches, found = heuristics.ESTIMATED_BATCHES, list[tuple[Mapping[Task, Choice], int, int | None]]()
    for batch, most in zip(batches, [*(math.isqrt(a * b) for a, b in itertools.pairwise(batches)), None]):
        choices = planner.choose(call, counts=False, batch=batch)
        least = found.pop()[1] if found and found[-1][0] == choices else (found[-1][2] or 0) + 1 if found else 0
        found.append((choices, least, most))
    return found


def _plan(traced: TracedCall, inputs: int, graph: Graph, once: Graph | None, backend: CpuBackend) -> Plan:
    constants = [Stored(v._pattern, v._values.stored) if isinstance(v, Tensor) else v for v in traced.values[inputs:]]
    if any(output.structure is not None for output in graph.outputs):
        raise NeedsPythonError("it gives a sparse tensor")
    if once is not None:
        if (packed := link(once, CpuBackend()).run(traced.flat, traced.patterns)) is None:
            raise CompilerError("a program refused the constants that it was compiled for")
        constants += packed
    program = finish(graph.fork(), backend)
    boundary, tensors = program.boundary, [operand for _, operand in graph.inputs if operand.structure is not None]
    if boundary.callbacks:
        raise NeedsPythonError(f"each call has a step in Python, {boundary.callbacks[-1].describe()}")
    patterns = [constant.pattern for constant in constants if isinstance(constant, Stored)]
    held: Held = dict(zip(reversed(tensors), reversed(patterns)))
    for lookup in boundary.lookups:
        if boundary.root(lookup.inputs[0]) not in held:
            raise NeedsPythonError(f"each new pattern has a step in Python, {lookup.describe()}")
        made = lookup.run(Stored(recover_pattern(lookup.inputs[0], None, held, boundary.origins), None))
        held.update((operand, own.pattern) for operand, own in zip(lookup.results, made) if operand.structure)
        constants += made
    if not boundary.hosted.isdisjoint(graph.outputs):
        raise NeedsPythonError("Python makes one of its results")
    return Plan(program, constants)
