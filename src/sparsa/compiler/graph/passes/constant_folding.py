"""Moves the work that depends only on constants into a program of its own, which runs once for them."""

from __future__ import annotations

from collections.abc import Collection

from sparsa.compiler.graph.format_changes import Convert
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.graph.passes.prelude import prelude_nodes
from sparsa.compiler.graph.views import viewed
from sparsa.compiler.notation.expressions import Access, Extent, Operand, subexpressions
from sparsa.compiler.notation.sizes import Size


def derived_constants(graph: Graph, arguments: Collection[Operand]) -> frozenset[Operand]:
    """The constant arguments, and what is computed from them alone. Never an output, which may be changed."""
    constants, sizes = set(arguments), {size.root for operand in arguments for size in operand.shape}
    outputs = set(viewed(graph, graph.outputs))
    for node in graph.nodes if arguments else ():
        if isinstance(node, Compute | Convert) and node.operands and constants.issuperset(node.operands):
            is_sized = all(size.constant is not None or size.root in sizes for size in _sizes_used(node))
            if is_sized and node.result not in outputs and not _looks_up(node):
                constants.add(node.result)
    return frozenset(constants)


def _sizes_used(node: Compute | Convert) -> list[Size]:
    if isinstance(node, Convert):
        return []
    parts = (part for side in (node.value, node.target) for part in subexpressions(side))
    named = [part.size for part in parts if isinstance(part, Extent)]
    return [*node.result.shape, *(index.extent for index in node.indices), *named]


def _looks_up(node: Compute | Convert) -> bool:
    """Ids are checked in the program proper, so nothing may use them before it."""
    if isinstance(node, Convert):
        return False
    parts = [part for side in (node.value, node.target) for part in subexpressions(side)]
    return any(isinstance(part, Access) and part.is_scatter for part in parts)


def split_off_constants(graph: Graph, arguments: Collection[Operand]) -> Graph | None:
    """Gives the program that runs once. Its outputs become further arguments of this graph."""
    constants = derived_constants(graph, arguments)
    early = [node for node in graph.nodes if isinstance(node, Compute | Convert) and node.result in constants]
    if not early:
        return None
    once, of_ids = graph.fork(), {result for node in prelude_nodes(graph) for result in node.results}
    graph.nodes = [node for node in graph.nodes if node not in early]
    needed = {*graph.reads(), *graph.measured}
    once.nodes, once.outputs = [*early], [node.result for node in early if node.result in needed]
    once.destinations, once.measured = {}, [operand for operand in graph.measured if operand in constants]
    graph.supplied += once.outputs
    graph.id_inputs += (operand for operand in once.outputs if operand in of_ids)
    for operand in once.outputs:
        graph.inputs.append((graph.argument_count, operand))
        graph.argument_count += 1 if operand.structure is None else 2
    return once
