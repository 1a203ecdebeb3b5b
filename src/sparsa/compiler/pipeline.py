"""The list of passes."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from sparsa.backends.cpu.executable import Executable
from sparsa.backends.cpu.runtime.counters import COUNTERS
from sparsa.backends.cpu.runtime.entry import load_entry
from sparsa.backends.cpu.runtime.linker import is_loaded
from sparsa.backends.cpu.runtime.settings import debug_level
from sparsa.backends.llvm.machine import host_target
from sparsa.backends.llvm.target import Target
from sparsa.compiler.boundary import Boundary
from sparsa.compiler.explanation import Explanation, debug_text
from sparsa.compiler.graph.graph_printer import fingerprint
from sparsa.compiler.graph.graph_verifier import verify
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.passes.apply_choices import apply_choices
from sparsa.compiler.graph.passes.constant_folding import split_off_constants
from sparsa.compiler.graph.passes.fusion import fuse
from sparsa.compiler.graph.passes.hypersparse import avoid_dense_temporaries
from sparsa.compiler.graph.passes.loop_invariants import rewrite_bodies
from sparsa.compiler.graph.passes.specialization import specialize_widths
from sparsa.compiler.graph.passes.split_conversions import split_conversions
from sparsa.compiler.graph.tasks import Task
from sparsa.compiler.graph.views import store_views
from sparsa.compiler.lower.entry_point import lower_program
from sparsa.compiler.planner import Call, Planner
from sparsa.compiler.records.record import Choice
from sparsa.compiler.row_fusion import plan_launches
from sparsa.storage.pattern import Pattern
from sparsa.storage.values import are_weights, is_constant_array


def optimise(graph: Graph) -> None:
    graph.drop_dead_nodes()
    rewrite_bodies(graph, optimise)
    fuse(graph)
    store_views(graph)


def plan_graph(planner: Planner, choices: Mapping[Task, Choice]) -> tuple[Graph, Graph | None]:
    """The planner's graph with these choices made, and the graph that runs once for its constants."""
    graph = planner.graph.fork()
    apply_choices(graph, choices)
    return graph, split_off_constants(graph, planner.constants)


def link(graph: Graph) -> Executable:
    """Compiles an optimised graph, or loads its code."""
    split_conversions(graph)
    verify(graph)
    key, boundary, target = fingerprint(graph), Boundary(graph), host_target()
    is_new = not is_loaded(key)
    entry, library = load_entry(
        key, lambda: lower_program(boundary.interface, plan_launches(boundary.nodes, graph.outputs, target), target)
    )
    if is_new:
        COUNTERS["compiles" if library.compiled else "cache_hits"] += 1
        if level := debug_level():
            print(debug_text(Explanation(graph, target), level), file=sys.stderr)
    return Executable(graph, boundary, entry)


def compile_graph(graph: Graph, specialises: bool = True) -> Executable:
    """With no regard to constants or tuning."""
    avoid_dense_temporaries(graph)
    optimise(graph)
    if specialises:
        specialize_widths(graph)
    return link(graph)


def start_planning(graph: Graph, flat: Sequence[Any], target: Target, remember: bool = True) -> Planner:
    """`flat` are the arguments that the graph was traced with."""
    avoid_dense_temporaries(graph)
    optimise(graph)
    values = {operand: flat[place + bool(operand.structure)] for place, operand in graph.inputs}
    constants = [operand for operand, value in values.items() if is_constant_array(value)]
    weights = [operand for operand in constants if are_weights(values[operand])]
    specialize_widths(graph, remember, constants, weights)
    return Planner(graph, constants, weights, target)


def explain_plan(planner: Planner, flat: Sequence[Any], patterns: Sequence[Pattern]) -> Explanation:
    graph, once = plan_graph(planner, planner.choose(Call(planner.graph, flat, patterns), counts=False))
    split_conversions(graph)
    tensors = (operand for _, operand in planner.graph.inputs if operand.structure is not None)
    plotted = [(operand.name, pattern) for operand, pattern in zip(tensors, patterns) if operand.is_sparse]
    return Explanation(graph, planner.target, once, plotted)
