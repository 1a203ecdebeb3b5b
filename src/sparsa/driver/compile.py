"""The list of passes."""

from __future__ import annotations

import functools
import sys

from sparsa.codegen.machine import host_target
from sparsa.codegen.target import Target
from sparsa.driver.executable import Executable, NativeStep
from sparsa.driver.explanation import Explanation, debug_text
from sparsa.driver.kernels import plan_launches
from sparsa.driver.segments import Segment, cut_into_segments
from sparsa.driver.widths import specialise_widths
from sparsa.graph.fusion import fuse
from sparsa.graph.nodes import Convert, Graph, Host
from sparsa.graph.printer import fingerprint
from sparsa.graph.verify import verify
from sparsa.graph.views import store_views
from sparsa.loop.statements import Module
from sparsa.lower.program import lower_program
from sparsa.runtime.counters import COUNTERS
from sparsa.runtime.entry import load_entry
from sparsa.runtime.linker import is_loaded
from sparsa.runtime.settings import debug_level


def _lower(segment: Segment, target: Target) -> Module:
    return lower_program(segment.interface, plan_launches(segment.nodes, segment.interface.outputs, target), target)


def _optimize(graph: Graph) -> None:
    graph.drop_dead_nodes()
    fuse(graph)
    store_views(graph)
    verify(graph)


def compile_graph(graph: Graph, specialises: bool = True) -> Executable:
    _optimize(graph)
    if specialises:
        specialise_widths(graph)
    key, outcomes = fingerprint(graph), set[str]()
    steps: list[NativeStep | Convert | Host] = []
    for number, step in enumerate(cut_into_segments(graph)):
        if isinstance(step, Segment):
            is_new = not is_loaded(f"{number} {key}")
            entry, library = load_entry(f"{number} {key}", functools.partial(_lower, step, host_target()))
            outcomes |= {"compiles" if library.compiled else "cache_hits"} if is_new else set()
            steps.append(NativeStep(step, entry))
        else:
            steps.append(step)
    if outcomes:
        COUNTERS[max(outcomes)] += 1  # a program counts once, as compiled if any of it was
        if level := debug_level():
            print(debug_text(_explain(graph, host_target()), level), file=sys.stderr)
    return Executable(graph, steps)


def explain_graph(graph: Graph, target: Target) -> Explanation:
    _optimize(graph)
    specialise_widths(graph, remember=False)
    return _explain(graph, target)


def _explain(graph: Graph, target: Target) -> Explanation:
    return Explanation(graph, cut_into_segments(graph), target)
