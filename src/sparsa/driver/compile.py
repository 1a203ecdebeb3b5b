"""The list of passes."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from sparsa.codegen.machine import host_target
from sparsa.codegen.target import Target
from sparsa.driver.boundary import Boundary
from sparsa.driver.executable import Executable
from sparsa.driver.explanation import Explanation, debug_text
from sparsa.driver.kernels import plan_launches
from sparsa.driver.planner import Call, Planner
from sparsa.driver.widths import specialise_widths
from sparsa.graph.choices import apply_choices
from sparsa.graph.constants import split_off_constants
from sparsa.graph.fusion import fuse
from sparsa.graph.hypersparse import avoid_dense_temporaries
from sparsa.graph.loops import rewrite_bodies
from sparsa.graph.moves import split_conversions
from sparsa.graph.nodes import Graph
from sparsa.graph.printer import fingerprint
from sparsa.graph.tasks import Task
from sparsa.graph.verify import verify
from sparsa.graph.views import store_views
from sparsa.lower.program import lower_program
from sparsa.records.record import Choice
from sparsa.runtime.counters import COUNTERS
from sparsa.runtime.entry import load_entry
from sparsa.runtime.linker import is_loaded
from sparsa.runtime.settings import debug_level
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
        specialise_widths(graph)
    return link(graph)


def start_planning(graph: Graph, flat: Sequence[Any], target: Target, remember: bool = True) -> Planner:
    """`flat` are the arguments that the graph was traced with."""
    avoid_dense_temporaries(graph)
    optimise(graph)
    values = {operand: flat[place + bool(operand.structure)] for place, operand in graph.inputs}
    constants = [operand for operand, value in values.items() if is_constant_array(value)]
    weights = [operand for operand in constants if are_weights(values[operand])]
    specialise_widths(graph, remember, constants, weights)
    return Planner(graph, constants, weights, target)


def explain_plan(planner: Planner, flat: Sequence[Any], patterns: Sequence[Pattern]) -> Explanation:
    graph, once = plan_graph(planner, planner.choose(Call(planner.graph, flat, patterns), counts=False))
    split_conversions(graph)
    tensors = (operand for _, operand in planner.graph.inputs if operand.structure is not None)
    plotted = [(operand.name, pattern) for operand, pattern in zip(tensors, patterns) if operand.is_sparse]
    return Explanation(graph, planner.target, once, plotted)
