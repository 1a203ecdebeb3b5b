"""Rewrites stages that would add to their result from many threads, so that each element has one that gathers it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sparsa.backends.cuda.prefix_sums import as_prefix_sums
from sparsa.compiler.formats.format import Format, is_plain, make_format, may_repeat
from sparsa.compiler.formats.levels import Compressed, Dense
from sparsa.compiler.graph.format_changes import convert, in_order, storage_order
from sparsa.compiler.graph.loop_order import Problem, arrange
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.graph.passes.loop_invariants import rewrite_bodies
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
    """Converts operands whose first level is not the result's rows. An argument's pattern is converted only once."""
    own, read = node.target.indices, sparse_accesses(node.value)
    if not outer_reductions(node.value) or any(access.is_scatter for access in read):
        return node
    moved: dict[Expression, Expression] = {
        access: _turned(graph, access, sorted(storage_order(access), key=lambda index: index not in own))
        for access in read
        if _would_scatter(access, own)
    }
    if not moved:
        return node
    value = substitute(node.value, moved)
    value, orders = arrange(graph, Problem(node.indices, own, value, presence(outer_reductions(value)[0].body)))
    return replace(node, value=value, orders=orders)


def _would_scatter(access: Access, own: Sequence[Index]) -> bool:
    format, stored = access.operand.format, storage_order(access)
    is_listed = isinstance(format, Format) and not format.levels[0].is_unique
    return not set(stored).isdisjoint(own) and (stored[0] not in own or is_listed)


def _turned(graph: Graph, access: Access, order: Sequence[Index]) -> Access:
    """With the first index's level first. Repeats are kept, and so are the blocks below two levels."""
    format = access.operand.format
    repeats = may_repeat(format)
    if not isinstance(format, Format) or (is_plain(format) and not repeats) or not _is_matrix_of_blocks(format):
        return in_order(graph, access, order, "last" if repeats else None)
    top = sorted(
        format.coordinates[:2], key=lambda coordinate: access.indices[coordinate.base.dimension] is not order[0]
    )
    turned = make_format((*top, *format.coordinates[2:]), (Dense(), Compressed(nonunique=repeats), *format.levels[2:]))
    return Access(convert(graph, access.operand, turned), access.subscripts)


def _is_matrix_of_blocks(format: Format) -> bool:
    """The blocks may be single elements."""
    is_skewed = any(own.base.other is not None or own.base.permuted for own in format.coordinates)
    sparse = [depth for depth, level in enumerate(format.levels) if level.stores_coordinates]
    return not is_skewed and sparse[-1:] == [1]
