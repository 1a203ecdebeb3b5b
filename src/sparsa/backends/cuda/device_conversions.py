"""Converts the patterns that a program builds by sorting their entries, so that they need not leave the GPU."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from sparsa.compiler.formats.format import keeps_repeats, may_repeat, parts_of
from sparsa.compiler.graph.format_changes import Convert, patterns_at_hand, storage_order
from sparsa.compiler.graph.grouping import compress, group_by
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.passes.split_conversions import PermuteValues
from sparsa.compiler.graph.places import Places, can_assemble, has_places
from sparsa.compiler.notation.expressions import Access, Structure, everywhere
from sparsa.compiler.notation.presence import pattern_root


def convert_by_sorting(graph: Graph, outer: Collection[Structure] = ()) -> None:
    """Python converts each pattern that it has only once. `outer` has those from around a loop's body."""
    at_hand = patterns_at_hand(graph, outer)
    graph.rewrite_nested(lambda body: convert_by_sorting(body, at_hand))
    nodes, graph.nodes, graph.known = graph.nodes, [], {}
    for node in nodes:
        if isinstance(node, Convert) and node.source.structure not in at_hand and _sorting_converts(node):
            node = _sorted(graph, node)
        graph.nodes.append(node)


def _sorting_converts(node: Convert) -> bool:
    is_listed = node.source.is_sparse and has_places(node.source.format)
    return is_listed and can_assemble(node.format) and keeps_repeats(node.format) == may_repeat(node.format)


def _sorted(graph: Graph, node: Convert) -> PermuteValues:
    source = Access(node.source, indices := everywhere(node.source))
    places = Places(graph, storage_order(source), pattern_root(source))
    levels = [indices[coordinate.base.dimension] for coordinate in parts_of(node.format)[0].coordinates]
    groups = group_by(graph, [*map(places.listed, levels)], [index.extent for index in levels])
    built = compress(graph, groups, node.format)
    if not may_repeat(node.source.format) and graph.nodes[-1] is built:  # so that nothing waits to count the entries
        graph.nodes[-1] = replace(built, members=None)
    assert built.pattern is not None
    table = (built.members if may_repeat(node.source.format) else None) or groups.order
    return PermuteValues(node.result, node.source, built.pattern, (table,) * node.result.has_values)
