"""Builds a sparse product only at the entries that its one reader keeps, as in `M * (A @ B)`."""

from __future__ import annotations

from dataclasses import replace

from sparsa.compiler.formats.format import is_plain
from sparsa.compiler.graph.loop_order import Problem, arrange
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.notation.expressions import Access, Reduce, accesses, outer_reductions, substitute
from sparsa.compiler.notation.presence import atoms, both, deciding_indices, masked, presence, requires


def with_mask(graph: Graph, product: Compute) -> Compute | None:
    """None if there is no such mask, or if the product's loops could not follow it as they are."""
    value, target = product.value, product.target
    if not isinstance(value, Reduce) or not is_plain(product.result.format) or not (mask := _mask(graph, product)):
        return None
    narrowed, scratch = replace(value, body=masked(both(mask, presence(value.body)), value.body)), Graph()
    problem = Problem(
        product.indices, target.indices, narrowed, presence(narrowed.body), None, deciding_indices(target)
    )
    orders = arrange(scratch, problem)[1]
    return replace(product, value=narrowed) if orders == product.orders and not scratch.nodes else None


def _mask(graph: Graph, product: Compute) -> Access | None:
    """An earlier operand, over the product's own indices, without which its reader has no work."""
    result, place = product.result, graph.nodes.index(product)
    readers = [node for node in graph.nodes if result in node.operands]
    is_shown = any(operand.structure is result.structure for operand in (*graph.outputs, *graph.measured))
    if len(readers) != 1 or not isinstance(reader := readers[0], Compute):
        return None
    if is_shown or reader.result.structure is result.structure:
        return None
    reduction = next(iter(outer_reductions(reader.value)), None)
    epilogue = [substitute(reader.value, {reduction: reduction.identity})] if reduction else []
    uses = [access for access in accesses(reader.value, *reader.target.subscripts) if access.operand is result]
    if len(uses) != 1 or uses[0] in accesses(*epilogue, *reader.target.subscripts):
        return None
    formula, own = presence(reduction.body if reduction else reader.value), dict(zip(uses[0].indices, product.indices))
    later = {operand for node in graph.nodes[place:] for operand in node.results}
    for access in atoms(formula):
        is_alike = len(own) == len(uses[0].indices) == len(access.indices) and set(access.indices) == set(own)
        if is_alike and access.operand not in later and is_plain(access.operand.format) and requires(formula, access):
            return Access(access.operand, tuple(own[index] for index in access.indices))
    return None
