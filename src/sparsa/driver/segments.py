"""Cuts a graph into runs of kernels that are one native call each.

A run ends where Python must act: at a conversion or other host step, and after a kernel that builds a pattern.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sparsa.driver.kernels import NativeNode
from sparsa.graph.nodes import Compute, Convert, Graph, Host, Native, Node, View
from sparsa.lower.program import Interface
from sparsa.notation.expressions import Operand, Structure


@dataclass(frozen=True)
class Segment:
    nodes: Sequence[NativeNode]
    interface: Interface


Step = Segment | Convert | Host


def cut_into_segments(graph: Graph) -> list[Step]:
    runs = _runs(_with_early_host_steps(graph.nodes))
    views = {node.result: node for node in graph.nodes if isinstance(node, View)}
    runs = [_with_views(run, views) if isinstance(run, list) else run for run in runs]
    if not isinstance(next((run for run in runs if not _converts_tensor(run)), None), list):
        runs.insert(0, [])  # only checks the arguments, before Python relies on them
    ruled = {rule.operands for rule in graph.size_rules if isinstance(rule.operands, Structure)}
    steps: list[Step] = []
    sizing: list[Operand] = []  # what earlier steps made that later sizes are read from
    for number, run in enumerate(runs):
        nodes = run if isinstance(run, list) else [run]
        later = [node for step in runs[number + 1 :] for node in (step if isinstance(step, list) else [step])]
        roots = [
            r
            for node in nodes
            for r in node.results
            if isinstance(node, Host) or (r.structure in ruled and not r.lender)
        ]
        roots = [root for root in roots if root not in views]
        steps.append(Segment(run, _interface(graph, run, later, sizing, roots)) if isinstance(run, list) else run)
        sizing += roots
    return steps


def _converts_tensor(step: object) -> bool:
    return isinstance(step, Convert) and step.source.structure is not None


def _with_early_host_steps(nodes: Sequence[Node]) -> list[Node]:
    """A conversion of an argument need not interrupt the kernels."""
    made: set[Operand] = set()
    early, late = [], []
    for node in nodes:
        if isinstance(node, Convert) and node.source not in made and node.source.structure:
            early.append(node)
        else:
            late.append(node)
            made.update(node.results)
    return [*early, *late]


def _runs(nodes: Sequence[Node]) -> list[list[NativeNode] | Convert | Host]:
    runs: list[list[NativeNode] | Convert | Host] = []
    is_open = False
    for node in nodes:
        if isinstance(node, Convert | Host):
            runs.append(node)
            is_open = False
        elif not isinstance(node, View):
            if is_open and isinstance(runs[-1], list):
                runs[-1].append(node)
            else:
                runs.append([node])
            is_open = not (isinstance(node, Compute) and node.assembles)
    return runs


def _with_views(run: Sequence[NativeNode], views: dict[Operand, View]) -> list[NativeNode]:
    """A view costs nothing, so each run takes the ones that it reads for itself."""
    nodes: list[NativeNode] = []

    def add(node: NativeNode) -> None:
        for operand in node.operands:
            if operand in views and views[operand] not in nodes:
                add(views[operand])
        nodes.append(node)

    for node in run:
        add(node)
    return nodes


def _interface(
    graph: Graph, run: Sequence[NativeNode], later: Sequence[Node], sizing: Sequence[Operand], roots: Sequence[Operand]
) -> Interface:
    made = [result for node in run for result in node.results]
    given = {operand for _, operand in graph.inputs}
    received: list[tuple[int, Operand]] = []
    place = graph.argument_count
    for operand in dict.fromkeys([*sizing, *(operand for node in run for operand in node.operands)]):
        if operand not in made and operand not in given:
            received.append((place, operand))
            place += 1 if operand.structure is None else 2
    needed = {*graph.outputs, *roots, *(operand for node in later for operand in node.operands)}
    outputs = [r for node in run if not isinstance(node, View) for r in node.results if r in needed]
    written = {operand for node in run if isinstance(node, Native) for operand in node.writes}
    sizes = graph.size_arguments, graph.size_rules, graph.limits
    return Interface(place, graph.inputs, received, *sizes, graph.destinations, outputs, written)
