"""The list of passes, which is the same for every backend.

optimize   keep hypersparse temporaries sparse; fuse; specialize on widths; hoist batches; sort edges; group scatters
plan       apply the tuned formats and schedules; carry clustered orders; split off the work on constants
finish     split conversions into work on patterns and on values; verify
`Program`  schedule each stage; fuse rows; plan memory; lower to Loop
link       split off the work on ids alone; compile, or find the code in a cache
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sparsa.backends.cpu.runtime.settings import debug_level
from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.explanation import Explanation, debug_text
from sparsa.compiler.formats.format import is_plain
from sparsa.compiler.graph.graph_verifier import verify
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.passes.apply_choices import apply_choices
from sparsa.compiler.graph.passes.batch_loops import hoist_batches
from sparsa.compiler.graph.passes.constant_folding import split_off_constants
from sparsa.compiler.graph.passes.edge_sorting import sort_edges
from sparsa.compiler.graph.passes.fusion import fuse
from sparsa.compiler.graph.passes.hypersparse import avoid_dense_temporaries
from sparsa.compiler.graph.passes.loop_invariants import rewrite_bodies
from sparsa.compiler.graph.passes.prelude import prelude_nodes, split_off_prelude
from sparsa.compiler.graph.passes.renumbering import carry_orders
from sparsa.compiler.graph.passes.scatter_grouping import group_scatters
from sparsa.compiler.graph.passes.specialization import specialize_widths
from sparsa.compiler.graph.passes.split_conversions import split_conversions
from sparsa.compiler.graph.passes.tiling import tiled_tensor, tiled_variant
from sparsa.compiler.graph.tasks import Task
from sparsa.compiler.graph.views import store_views
from sparsa.compiler.planner import Call, Planner
from sparsa.compiler.records.record import Choice
from sparsa.compiler.scheduled_program import Program
from sparsa.storage.pattern import Pattern
from sparsa.storage.values import are_weights, is_constant_array

_SHOWN: set[tuple[str, str]] = set()  # the programs that SPARSA_DEBUG has printed


def _fuse(graph: Graph) -> None:
    graph.drop_dead_nodes()
    rewrite_bodies(graph, _fuse)
    fuse(graph)
    store_views(graph)


def optimize(
    graph: Graph,
    backend: Backend,
    specialize: Callable[[Graph], None] = specialize_widths,
    is_joint: bool = False,
    patterns: Sequence[Pattern] = (),
) -> None:
    """A joint graph has a forward and a backward pass, which no loop may join. `patterns` are the first call's."""
    if backend.builds_patterns:
        avoid_dense_temporaries(graph)
    _fuse(graph)
    specialize(graph)
    if backend.builds_patterns and not is_joint:
        hoist_batches(graph)
    if backend.builds_patterns and (copies := sort_edges(graph, transposes=not tiled_tensor(graph, patterns))):
        fuse(graph, {*copies, *(result for node in prelude_nodes(graph) for result in node.results)})
    group_scatters(graph, backend.scatters_directly)
    backend.prepare(graph)


def start_planning(
    graph: Graph,
    flat: Sequence[Any],
    patterns: Sequence[Pattern],
    backend: Backend,
    remember: bool = True,
    is_joint: bool = False,
) -> Planner:
    """`flat` are the arguments that the graph was traced with."""
    values = {operand: flat[place + bool(operand.structure)] for place, operand in graph.inputs}
    constants = [operand for operand, value in values.items() if is_constant_array(value)]
    weights = [operand for operand in constants if are_weights(values[operand])]
    optimize(graph, backend, lambda fused: specialize_widths(fused, remember, constants, weights), is_joint, patterns)
    # Weights in a format of blocks or panels have been packed already.
    return Planner(graph, constants, [operand for operand in weights if is_plain(operand.format)], backend)


def plan_graph(planner: Planner, choices: Mapping[Task, Choice]) -> tuple[Graph, Graph | None]:
    """The planner's graph with these choices made, and the graph that runs once for its constants."""
    graph = planner.graph.fork()
    apply_choices(graph, choices)
    if planner.backend.builds_patterns:
        carry_orders(graph)
    return graph, split_off_constants(graph, planner.constants)


def finish(graph: Graph, backend: Backend) -> Program:
    split_conversions(graph)
    verify(graph)
    return Program(graph, backend)


def link(graph: Graph, backend: Backend) -> Any:
    """The backend's executable for an optimized graph."""
    if backend.builds_patterns:
        split_off_prelude(graph)
    executable = backend.load(program := finish(graph, backend))
    if (level := debug_level()) and (key := (backend.processor, program.key)) not in _SHOWN:
        _SHOWN.add(key)
        print(debug_text(Explanation(program), level), file=sys.stderr)
    return executable


def explain_plan(planner: Planner, flat: Sequence[Any], patterns: Sequence[Pattern]) -> Explanation:
    graph, once = plan_graph(planner, planner.choose(Call(planner.graph, flat, patterns), counts=False))
    if not (planner.has_choices or once) and planner.backend.builds_patterns:
        graph = (tiled_variant(graph, patterns) or (graph,))[0]
    tensors = (operand for _, operand in planner.graph.inputs if operand.structure is not None)
    plotted = [(operand.name, pattern) for operand, pattern in zip(tensors, patterns) if operand.is_sparse]
    return Explanation(finish(graph, planner.backend), once, plotted)
