"""Rewrites stages that would add to their result from many threads, so that each element has one that gathers it."""

from __future__ import annotations

from dataclasses import replace

from sparsa.backends.cuda.prefix_sums import as_prefix_sums
from sparsa.compiler.formats.format import Format, is_plain, make_format, may_repeat
from sparsa.compiler.formats.levels import Compressed, Dense
from sparsa.compiler.graph.format_changes import convert, in_order, storage_order
from sparsa.compiler.graph.loop_order import Problem, arrange
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.graph.passes.loop_invariants import rewrite_bodies
from sparsa.compiler.graph.passes.scatter_grouping import leading_pattern
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Index,
    outer_reductions,
    sparse_accesses,
    substitute,
)
from sparsa.compiler.notation.presence import presence


def gather_results(graph: Graph) -> None:
    """A stage with the user's schedule stays as it is."""
    rewrite_bodies(graph, gather_results)
    nodes, graph.nodes, graph.known = graph.nodes, [], {}
    for node in nodes:
        if isinstance(node, Compute) and node.schedule is None and node.result.structure is None:
            node = node if node.target.is_scatter else as_prefix_sums(graph, _by_result_rows(graph, node))
        graph.nodes.append(node)


def _by_result_rows(graph: Graph, node: Compute) -> Compute:
    """Converts an operand whose first level is not the result's rows. The pattern's conversion is made once."""
    reductions, own = outer_reductions(node.value), node.target.indices
    if not reductions or (leader := leading_pattern(reductions[0].body)) is None:
        return node
    format, stored = leader.operand.format, storage_order(leader)
    assert isinstance(format, Format)
    is_listed = may_repeat(format) and not format.levels[0].is_unique
    if set(stored).isdisjoint(own) or (stored[0] in own and not is_listed):
        return node
    moved: dict[Expression, Expression] = {}
    for access in sparse_accesses(node.value):
        order = sorted(storage_order(access), key=lambda index: index not in own)
        if is_plain(format) and not may_repeat(format):
            moved[access] = in_order(graph, access, order)
        elif (turned := _turned(access, order[0])) is not None:
            moved[access] = Access(convert(graph, access.operand, turned), access.subscripts)
        else:
            return node
    value = substitute(node.value, moved)
    value, orders = arrange(graph, Problem(node.indices, own, value, presence(outer_reductions(value)[0].body)))
    return replace(node, value=value, orders=orders)


def _turned(access: Access, row: Index) -> Format | None:
    """Two levels above any blocks, with this index's first. Blocks and repeats are kept."""
    format = access.operand.format
    assert isinstance(format, Format)
    is_skewed = any(own.base.other is not None or own.base.permuted for own in format.coordinates)
    if is_skewed or [level.stores_coordinates for level in format.levels[1:]] != [
        True,
        *[False] * (len(format.levels) - 2),
    ]:
        return None
    top = sorted(format.coordinates[:2], key=lambda coordinate: access.indices[coordinate.base.dimension] is not row)
    levels = Dense(), Compressed(nonunique=may_repeat(format)), *format.levels[2:]
    return make_format((*top, *format.coordinates[2:]), levels)
