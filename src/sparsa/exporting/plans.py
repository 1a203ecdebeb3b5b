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
from sparsa.compiler.candidates import Candidates
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.graph.passes.tiling import tiled_variant
from sparsa.compiler.graph.tasks import Task
from sparsa.compiler.pattern_recovery import Held, recover_pattern
from sparsa.compiler.pipeline import finish, link, optimize, plan_graph
from sparsa.compiler.planner import Call, Planner
from sparsa.compiler.records.record import Choice
from sparsa.compiler.scheduled_program import Program
from sparsa.dispatch.programs import TracedCall, flat_places, trace_call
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
        optimize(graph := traced.trace.graph, backend, specialize=lambda _: None, patterns=traced.patterns)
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
    """Choices, each with the least and the largest batch that it serves. All pack the weights as the largest's do."""
    if not _batch_sizes(planner):
        return [(planner.choose(call, counts=False) if planner.has_choices else {}, 0, None)]
    batches, found = heuristics.ESTIMATED_BATCHES, list[tuple[Mapping[Task, Choice], int, int | None]]()
    largest = planner.choose(call, counts=False, batch=batches[-1])
    for batch, most in zip(batches, [*(math.isqrt(a * b) for a, b in itertools.pairwise(batches)), None]):
        choices = largest if most is None else _on_the_same_forms(planner, call, batch, largest)
        least = found.pop()[1] if found and found[-1][0] == choices else (found[-1][2] or 0) + 1 if found else 0
        found.append((choices, least, most))
    return found


def _on_the_same_forms(planner: Planner, call: Call, batch: int, chosen: Mapping[Task, Choice]) -> dict[Task, Choice]:
    """The choices for another batch, among those that need no further copy of a constant. What was tuned stays."""
    options = {}
    for task, choice in (item for item in chosen.items() if not planner.records[item[0]]):
        sizes = [batch if index.extent.constant is None else index.extent.constant for index in task.node.indices]
        candidates = Candidates(task, sizes, call.patterns(task), planner.backend)
        packing = tuple(item for item in choice.layout if task.operands[item[0]] in task.constants)
        starts = [*filter(None, (candidates.make(layout, {}) for layout in dict.fromkeys((packing, choice.layout))))]
        varied = ([own, *(candidates.make(own.choice.layout, knobs) for knobs in own.nearby)] for own in starts)
        options[task] = [min((c.option for c in group if c), key=lambda option: option.seconds) for group in varied]
    options = {task: own for task, own in options.items() if own}
    return {task: choice for task, choice in chosen.items() if task not in options} | planner.choose_among(options)


def _without_unread_constants(graph: Graph, end: int) -> Graph:
    """A fork, in which those that are left follow the inputs. The inputs' places are those before `end`."""
    graph = graph.fork()
    read, given, graph.argument_count = {*graph.reads(), *graph.measured}, graph.inputs, end
    graph.inputs = [(place, operand) for place, operand in given if place < end]
    for operand in (operand for place, operand in given if place >= end and operand in read):
        graph.inputs.append((graph.argument_count, operand))
        graph.argument_count += 1 if operand.structure is None else 2
    return graph


def _plan(traced: TracedCall, inputs: int, graph: Graph, once: Graph | None, backend: CpuBackend) -> Plan:
    if any(output.structure is not None for output in graph.outputs):
        raise NeedsPythonError("it gives a sparse tensor")
    places = [*flat_places(traced.values), len(traced.flat)]
    given = (Stored(own._pattern, own._values.stored) if isinstance(own, Tensor) else own for own in traced.values)
    at, end = dict(zip(places, given)), places[inputs]
    values = {operand: at[place] for place, operand in graph.inputs if place in at}
    if once is not None:
        if (made := link(once, CpuBackend()).run(traced.flat, traced.patterns)) is None:
            raise CompilerError("a program refused the constants that it was compiled for")
        values |= zip(once.outputs, made)
    graph = _without_unread_constants(graph, end)
    constants = [values[operand] for place, operand in graph.inputs if place >= end]
    program = finish(graph, backend)
    if (boundary := program.boundary).callbacks:
        raise NeedsPythonError(f"each call has a step in Python, {boundary.callbacks[-1].describe()}")
    held: Held = {own: values[own].pattern for place, own in graph.inputs if place >= end and own.structure}
    for lookup in boundary.lookups:
        if boundary.root(lookup.inputs[0]) not in held:
            raise NeedsPythonError(f"each new pattern has a step in Python, {lookup.describe()}")
        made = lookup.run(Stored(recover_pattern(lookup.inputs[0], None, held, boundary.origins), None))
        held.update((operand, own.pattern) for operand, own in zip(lookup.results, made) if operand.structure)
        constants += made
    if not boundary.hosted.isdisjoint(graph.outputs):
        raise NeedsPythonError("Python makes one of its results")
    return Plan(program, constants)
