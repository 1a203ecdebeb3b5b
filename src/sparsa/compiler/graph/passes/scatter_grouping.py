"""Turns a scatter by id into an SpMM: `GroupBy` sorts the ids, and each row of the result gathers its own terms."""

from __future__ import annotations

from collections.abc import Callable

from sparsa.compiler.formats.coordinates import Base, Coordinate
from sparsa.compiler.formats.format import Format, dense_format
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.grouping import compress, fold_groups, group_by
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.graph.places import Places, has_places, is_local
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Index,
    Reduce,
    accesses,
    free_indices,
    sparse_accesses,
)
from sparsa.compiler.notation.presence import deciding_indices, distinct_footprints, pattern_root, presence, requires


def group_scatters(graph: Graph, stays: Callable[[Compute], bool]) -> None:
    """One with the user's schedule, or with several computed subscripts, is left alone, like one that `stays`."""
    graph.known = {}
    graph.rewrite_nested(lambda body: group_scatters(body, stays))
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if isinstance(node, Compute) and node.target.is_scatter and node.schedule is None and not stays(node):
            node = _grouped(graph, node) or node
        graph.nodes.append(node)


def _grouped(graph: Graph, node: Compute) -> Compute | None:
    subscripts, reduction = node.target.subscripts, node.value
    columns = tuple(subscript for subscript in subscripts if isinstance(subscript, Index))
    computed = [number for number, subscript in enumerate(subscripts) if not isinstance(subscript, Index)]
    if len(computed) != 1 or len(set(columns)) < len(columns) or not isinstance(reduction, Reduce):
        return None
    id, term, indices = subscripts[computed[0]], reduction.body, [i for i in node.indices if i not in columns]
    if not indices or not accesses(id) or set(free_indices(id)) & set(columns):
        return None
    if pattern := leading_pattern(term):
        deciding = deciding_indices(pattern)
        if not (has_places(pattern.operand.format) and set(deciding) <= set(indices)):
            return None
        pattern, indices = pattern_root(pattern), [*dict.fromkeys([*deciding, *indices])]
    elif sparse_accesses(term):
        return None
    if not is_local(term, pattern):
        own = (*indices, *columns)
        term = Access(define(graph, own, term, format=None if pattern else dense_format(range(len(own)))), own)
    places = Places(graph, indices, pattern)
    members = compress(graph, group_by(graph, [places.listed(id)], [node.result.shape[computed[0]]])).members
    assert members is not None
    row, value = fold_groups(members, places.place, places.at_place(term), reduction.monoid)
    target = Access(node.result, tuple(subscript if isinstance(subscript, Index) else row for subscript in subscripts))
    loops = (row, places.place, *columns)
    return Compute(target, value, loops, (tuple(Coordinate(Base(number)) for number in range(len(loops))),))


def leading_pattern(body: Expression) -> Access | None:
    """The one pattern that decides where a term is."""
    found = distinct_footprints(sparse_accesses(body))
    is_simple = len(found) == 1 and requires(presence(body), found[0]) and isinstance(found[0].operand.format, Format)
    return found[0] if is_simple and not found[0].is_scatter else None
