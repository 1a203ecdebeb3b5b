"""Runs pieces of a program by themselves, on the values that they see in a real call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sparsa.array.operands import add_value
from sparsa.autotune.measuring import OnBackend
from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.graph.format_changes import Convert
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.graph.nodes import Compute, ControlFlow, Graph, Node, Scan
from sparsa.compiler.graph.views import View, store_views
from sparsa.compiler.notation.expressions import Extent, Operand, subexpressions
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.pipeline import link
from sparsa.errors import CompilerError
from sparsa.storage.pattern import Pattern, Stored

Values = dict[Operand, Any]


def without_updates(graph: Graph) -> Graph:
    """A fork that changes no argument. What an update would have read is returned instead."""
    graph, lost = graph.fork(), set[Operand]()
    made = {node.result for node in graph.nodes if isinstance(node, Compute)}
    nodes, graph.nodes, graph.destinations = graph.nodes, [], {}
    for node in nodes:
        if node.writes or not lost.isdisjoint(node.operands):
            lost.update(node.results)
            graph.outputs += (operand for operand in node.operands if operand in made)
        else:
            graph.nodes.append(node)
    graph.outputs = [output for output in dict.fromkeys(graph.outputs) if output not in lost]
    graph.measured = [operand for operand in graph.measured if operand not in lost]
    return graph


def bound(graph: Graph, flat: Sequence[Any], patterns: Sequence[Pattern], backend: Backend) -> OnBackend:
    """A call of the compiled graph, which gives its outputs."""
    store_views(graph)
    executable = link(graph, backend)

    def run() -> Any:
        if (results := executable.run(flat, patterns)) is None:
            raise CompilerError("a piece of a program refused the values that it was made for")
        return results

    return OnBackend(run, backend)


def _sizes_of(node: Node) -> Iterator[Size]:
    yield from (size for result in node.results for size in result.shape)
    if isinstance(node, Compute | BoundsCheck):
        sides = (node.value, node.target) if isinstance(node, Compute) else (node.subscript, Extent(node.size))
        yield from (index.extent for index in node.indices)
        yield from (part.size for side in sides for part in subexpressions(side) if isinstance(part, Extent))


def isolated(
    nodes: Sequence[Node], outputs: Sequence[Operand], values: Mapping[Operand, Any], backend: Backend
) -> OnBackend:
    """Some nodes as a program of their own, whose arguments are what they read."""
    graph, flat, patterns = Graph(nodes=list(nodes), outputs=list(outputs)), list[Any](), list[Pattern]()
    made = {result for node in nodes for result in node.results}
    for operand in (operand for operand in graph.reads() if operand not in made):
        graph.inputs.append((len(flat), operand))
        graph.supplied.append(operand)
        add_value(values[operand], flat, patterns)
    given = {size.root for _, operand in graph.inputs for size in operand.shape}
    for size in dict.fromkeys(size.root for node in nodes for size in _sizes_of(node)):
        if size.constant is None and size not in given:
            graph.size_arguments.append((len(flat), size))
            flat.append(size.example)
    graph.argument_count = len(flat)
    return bound(graph, flat, patterns, backend)


def operand_values(graph: Graph, flat: Sequence[Any], patterns: Sequence[Pattern], backend: Backend) -> Values:
    """What each kernel reads; in a loop, at the first step. The graph has no updates, and its ids are good."""
    remaining = iter(patterns)
    values: Values = {
        operand: flat[place] if operand.structure is None else Stored(next(remaining), flat[place + 1])
        for place, operand in graph.inputs
    }

    def run_whole(outputs: Sequence[Operand]) -> Any:
        (fork := graph.fork()).outputs = list(outputs)
        fork.drop_dead_nodes()
        return bound(fork, flat, patterns, backend)()

    _evaluate(graph, values, run_whole, backend)
    return values


def _evaluate(graph: Graph, values: Values, run: Callable[[Sequence[Operand]], Any], backend: Backend) -> None:
    read = (operand for node in graph.nodes if isinstance(node, Compute | ControlFlow) for operand in node.operands)
    if wanted := [operand for operand in dict.fromkeys(read) if operand not in values]:
        for operand, value in zip(wanted, run(wanted)):
            values[operand] = (
                value if operand.has_values or not isinstance(value, Stored) else value._replace(values=None)
            )
    for flow in (node for node in graph.nodes if isinstance(node, ControlFlow)):
        if isinstance(flow, Scan):
            sequences = [values[link.outer] for link in flow.slices]
            if not (flow.steps.example and all(isinstance(own, np.ndarray) and len(own) for own in sequences)):
                continue
            values.update((link.inner, values[link.outer]) for link in flow.carries)
            values.update((link.inner, np.array(own[-flow.reverse])) for link, own in zip(flow.slices, sequences))
        # A check may fail in work that the call would not have reached.
        plain = BoundsCheck | View | Convert if isinstance(flow, Scan) and not flow.stop else View | Convert
        for body in flow.bodies:
            # The sizes of a pattern that the body builds or carries are not known out here.
            if not any(given.structure for given in flow.parameters) and all(
                isinstance(n, plain) or (isinstance(n, Compute) and not n.assembles) for n in body.nodes
            ):
                _evaluate(body, values, functools.partial(_run_nodes, body.nodes, values, backend), backend)


def _run_nodes(nodes: Sequence[Node], values: Values, backend: Backend, outputs: Sequence[Operand]) -> Any:
    return isolated(nodes, outputs, values, backend)()
