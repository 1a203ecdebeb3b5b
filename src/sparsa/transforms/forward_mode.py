"""Forward-mode differentiation, from the gradient rules.

A backward pass is linear in its cotangents, so its own backward pass maps tangents forward. The first of the two is
traced on placeholders and never runs. Only loops have a rule of their own, since they need no history this way.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from sparsa.compiler.graph.autodiff import active_operands, backpropagate
from sparsa.compiler.graph.nodes import Graph, Link, Node, Scan
from sparsa.compiler.graph.views import copy, set_outputs
from sparsa.compiler.notation.expressions import Operand
from sparsa.transforms.scan_node import carried, fresh_like, on_pattern_of, sliced
from sparsa.transforms.tangents import placeholder

Tangents = dict[Operand, Operand]  # one that is missing is zero


class ImplicitLoop(Scan):
    """A loop whose gradient rule differentiates what it converges to, and not its steps. So does forward mode."""


def push_forward(graph: Graph, start: int, given: Mapping[Operand, Operand], outputs: Sequence[Operand]) -> Tangents:
    """The tangents of the outputs, through the nodes from `start` on."""
    nodes, tangents = graph.nodes[start:], dict(given)
    active, needed = active_operands(nodes, [*tangents]), set(outputs)
    crossing: dict[Node, set[Operand]] = {}  # for each loop that tangents pass through, what is needed from it on
    for node in reversed(nodes):
        if active.intersection(node.results) & needed:
            needed.update(node.operands)
            if isinstance(node, Scan) and not isinstance(node, ImplicitLoop):
                crossing[node] = {*outputs, *(o for later in nodes[nodes.index(node) :] for o in later.operands)}
    del graph.nodes[start:]
    for node in nodes:
        if isinstance(node, Scan) and node in crossing:
            _transpose_twice(graph, start, tangents, crossing[node] & active & needed)
            _through_loop(graph, node, tangents)
            start = len(graph.nodes)
        else:
            graph.nodes.append(node)
    _transpose_twice(graph, start, tangents, active.intersection(outputs))
    return tangents


def _transpose_twice(graph: Graph, start: int, tangents: Tangents, wanted: Collection[Operand]) -> None:
    """Adds the tangents of the wanted results of the nodes from `start` on."""
    nodes = graph.nodes[start:]
    inputs = [*dict.fromkeys(operand for node in nodes for operand in node.operands if operand in tangents)]
    cotangents = {result: placeholder(graph, result) for node in nodes for result in node.results if result in wanted}
    middle = len(graph.nodes)
    found = backpropagate(graph, start, cotangents, inputs)
    seeds = {copy(graph, part): tangents[operand] for operand, part in zip(inputs, found) if part is not None}
    for result, tangent in zip(cotangents, backpropagate(graph, middle, seeds, [*cotangents.values()])):
        if tangent is not None:
            tangents[result] = tangent


def _through_loop(graph: Graph, loop: Scan, tangents: Tangents) -> None:
    """Adds the same loop, which also carries, slices and stacks the tangents."""
    count, body = len(loop.carries), graph.nested(loop.body)
    sources = {operand for operand in loop.borrowed if operand in tangents}
    sources |= {link.inner for link in loop.carries + loop.slices if link.outer in tangents}
    while True:  # a carry may get its tangent from another
        active = active_operands(body.nodes, [*sources])
        if not (more := {link.inner for link, end in zip(loop.carries, body.outputs) if end in active} - sources):
            break
        sources |= more

    def tangent_of(link: Link) -> Operand:
        return on_pattern_of(graph, tangents.get(link.outer), link.outer)

    carries = {n: link for n, link in enumerate(loop.carries) if link.inner in sources}
    new_carries = {link.inner: carried(graph, tangent_of(link)) for link in carries.values()}
    new_slices = {link.inner: sliced(graph, tangent_of(link)) for link in loop.slices if link.inner in sources}
    given = {operand: tangents[operand] for operand in loop.borrowed if operand in tangents}
    given |= {primal: link.inner for primal, link in (new_carries | new_slices).items()}
    stacked = [n for n, output in enumerate(body.outputs) if n >= count and output in active]
    ends = [body.outputs[number] for number in (*carries, *stacked)]
    found = push_forward(body, 0, given, ends)
    added = [on_pattern_of(body, found.get(end), end) for end in ends]
    set_outputs(body, [*body.outputs[:count], *added[: len(carries)], *body.outputs[count:], *added[len(carries) :]])

    results = [fresh_like(graph, loop.results[number]) for number in (*carries, *stacked)]
    tangents.update(zip((loop.results[number] for number in (*carries, *stacked)), results))
    outputs = *loop.results[:count], *results[: len(carries)], *loop.results[count:], *results[len(carries) :]
    links = {"carries": (*loop.carries, *new_carries.values()), "slices": (*loop.slices, *new_slices.values())}
    graph.nodes.append(replace(loop, body=body, outputs=outputs, **links))  # type: ignore[arg-type]
