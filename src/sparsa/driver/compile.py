"""The list of passes."""

from __future__ import annotations

import sys

from sparsa.codegen.machine import host_target
from sparsa.codegen.target import Target
from sparsa.driver.boundary import Boundary
from sparsa.driver.executable import Executable
from sparsa.driver.explanation import Explanation, debug_text
from sparsa.driver.kernels import plan_launches
from sparsa.driver.widths import specialise_widths
from sparsa.graph.fusion import fuse
from sparsa.graph.loops import rewrite_bodies
from sparsa.graph.moves import split_conversions
from sparsa.graph.nodes import Graph
from sparsa.graph.printer import fingerprint
from sparsa.graph.verify import verify
from sparsa.graph.views import store_views
from sparsa.lower.program import lower_program
from sparsa.runtime.counters import COUNTERS
from sparsa.runtime.entry import load_entry
from sparsa.runtime.linker import is_loaded
from sparsa.runtime.settings import debug_level


def optimise(graph: Graph) -> None:
    graph.drop_dead_nodes()
    rewrite_bodies(graph, optimise)
    fuse(graph)
    store_views(graph)


def compile_graph(graph: Graph, specialises: bool = True) -> Executable:
    optimise(graph)
    if specialises:
        specialise_widths(graph)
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


def explain_graph(graph: Graph, target: Target) -> Explanation:
    optimise(graph)
    specialise_widths(graph, remember=False)
    split_conversions(graph)
    return Explanation(graph, target)
