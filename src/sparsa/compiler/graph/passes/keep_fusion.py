"""Moves the work that feeds a selection into it, so that only the entries that it keeps are ever stored."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

from sparsa.compiler.formats.format import Format, is_plain, may_repeat, parts_of
from sparsa.compiler.graph.format_changes import Convert, storage_order
from sparsa.compiler.graph.keep_node import Keep, following, maker_of
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Index,
    On,
    Operand,
    apply,
    map_children,
    outer_reductions,
    sparse_accesses,
    substitute,
)
from sparsa.compiler.notation.keep_functions import Selection
from sparsa.compiler.notation.presence import ALWAYS, masked, presence, requires


def fuse_selections(graph: Graph, kept: Collection[Operand], is_manageable: Callable[[Expression], bool]) -> None:
    """The `kept` results stay stored."""
    for node in [node for node in graph.nodes if isinstance(node, Keep)]:
        while not outer_reductions(node.value):
            found = ((a, _private_maker(graph, node, a, kept)) for a in sparse_accesses(node.value))
            fused = (_absorbed(graph, node, access, maker, is_manageable) for access, maker in found if maker)
            if (larger := next(filter(None, fused), None)) is None:
                break
            node = larger


def _private_maker(graph: Graph, node: Keep, access: Access, kept: Collection[Operand]) -> Compute | None:
    """The computation of an operand that the node reads at each of its entries, if nothing else needs that."""
    maker, nodes = maker_of(graph.nodes, access.operand), graph.nodes
    if maker is None or maker.schedule is not None or access.is_scatter or set(access.indices) != set(node.indices):
        return None
    format, between = maker.result.format, nodes[nodes.index(maker) + 1 : nodes.index(node)]
    if not (isinstance(format, Format) and is_plain(format) and format.levels[-1].stores_coordinates):
        return None
    if may_repeat(format) or maker.target.is_scatter or any(other.writes for other in between):
        return None
    conversions = [other for other in between if isinstance(other, Convert) and other.source is maker.result]
    private = {maker.result, *(conversion.result for conversion in conversions)}
    read = [operand for other in nodes if other is not node and other not in conversions for operand in other.operands]
    is_shared = private.intersection([*read, *graph.outputs, *graph.measured, *kept])
    return None if is_shared or sum(a.operand in private for a in sparse_accesses(node.value)) > 1 else maker


def _absorbed(
    graph: Graph, node: Keep, access: Access, maker: Compute, is_manageable: Callable[[Expression], bool]
) -> Keep | None:
    """Puts the fused node in the other's place. A reduction must enclose the last level, to fill a workspace."""
    made, own = maker.selection if isinstance(maker, Keep) else Selection(maker.value), node.selection
    *outer, last = (node.indices[axis.base.dimension] for axis in node.orders[0])
    summed = [
        index for axis in maker.orders[0] if (index := maker.indices[axis.base.dimension]) not in maker.target.indices
    ]
    has_reduction = bool(outer_reductions(maker.value))
    if made.k is not None or not all(axis.is_plain for axis in maker.orders[0]):
        return None
    if has_reduction and not (maker.assembles and summed and maker.orders[0][-1].base.dimension < len(node.indices)):
        return None
    if (has_reduction or made.condition is not None) and not requires(presence(node.value), access):
        return None

    renamed = dict(zip(maker.target.indices, access.indices))
    element = substitute(masked(maker.source, made.value) if maker.source else made.value, renamed)
    conditions = [substitute(made.condition, renamed)] if made.condition else []
    conditions += [substitute(own.condition, {access: element})] if own.condition else []
    condition = functools.reduce(functools.partial(apply, "logical_and"), conditions) if conditions else None
    value = own._replace(value=substitute(own.value, {access: element}), condition=condition).expression
    if not is_manageable(value := _without_idle_masks(value)):
        return None

    place, indices = graph.nodes.index(node), (*node.indices, *summed)
    graph.nodes, later = graph.nodes[:place], graph.nodes[place + 1 :]
    value, axes = following(graph, value, indices, (*outer, *summed, last))
    skips_rows = any(_skips_rows(read, outer) for read in sparse_accesses(value))
    fused = None if own.takes_absent and skips_rows else replace(node, value=value, indices=indices, orders=(axes,))
    graph.nodes += [fused or node, *later]
    graph.drop_dead_nodes()
    return fused


def _skips_rows(access: Access, outer: Collection[Index]) -> bool:
    levels = zip(storage_order(access), parts_of(access.operand.format)[0].levels)
    return any(level.stores_coordinates for index, level in levels if index in outer)


def _without_idle_masks(expression: Expression) -> Expression:
    """A mask that names a reduction always holds, and would repeat all of it."""
    if isinstance(expression, On) and presence(expression.mask) == ALWAYS:
        return masked(ALWAYS, _without_idle_masks(expression.value))
    return map_children(expression, _without_idle_masks)
