"""Cuts a graph into runs of kernels that are one native call each.

A run ends where Python must make a `Pattern`: at a conversion, and after a kernel that builds one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sparsa.graph.nodes import Compute, Convert, Graph, Node
from sparsa.lower.program import Interface
from sparsa.notation.expressions import Operand


@dataclass(frozen=True)
class Segment:
    nodes: Sequence[Compute]
    interface: Interface


def cut_into_segments(graph: Graph) -> list[Segment | Convert]:
    steps: list[Segment | Convert] = []
    run: list[Compute] = []
    for number, node in enumerate(graph.nodes):
        later = graph.nodes[number + 1 :]
        if isinstance(node, Convert):
            steps.append(node)
            continue
        run.append(node)
        if node.assembles or not later or isinstance(later[0], Convert):
            steps.append(Segment(run, _interface(graph, run, later)))
            run = []
    return steps


def _interface(graph: Graph, run: Sequence[Compute], later: Sequence[Node]) -> Interface:
    made = [node.result for node in run]
    given = {operand for _, operand in graph.inputs}
    received: list[tuple[int, Operand]] = []
    place = graph.argument_count
    for operand in dict.fromkeys(operand for node in run for operand in node.operands):
        if operand not in made and operand not in given:
            received.append((place, operand))
            place += 1 if operand.structure is None else 2
    needed = {*graph.outputs, *(operand for node in later for operand in node.operands)}
    outputs = [operand for operand in made if operand in needed]
    return Interface(place, graph.inputs, received, graph.size_arguments, graph.limits, graph.destinations, outputs)
