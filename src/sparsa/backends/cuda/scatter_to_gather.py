"""Rewrites stages that would add to their result from many threads, so that each element has one that gathers it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sparsa.backends.cuda.merge_sort import Selection
from sparsa.compiler.formats.coordinates import Base, Coordinate
from sparsa.compiler.formats.format import Format, is_plain, make_format, may_repeat, sized_for, stores_only_entries
from sparsa.compiler.formats.levels import Compressed, Dense
from sparsa.compiler.graph.conversion_nodes import convert, in_order, storage_order
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.loop_order import Problem, arrange
from sparsa.compiler.graph.nodes import Compute, Graph, View
from sparsa.compiler.graph.views import densified
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Index,
    On,
    Operand,
    Reduce,
    Structure,
    array_operand,
    free_indices,
    outer_reductions,
    sparse_accesses,
    substitute,
)
from sparsa.compiler.notation.presence import deciding_depth, distinct_footprints, masked, presence, requires
from sparsa.compiler.notation.sizes import Size


def gather_results(graph: Graph) -> None:
    """A stage with the user's schedule stays as it is."""
    nodes, graph.nodes, graph.known = graph.nodes, [], {}
    for node in nodes:
        if isinstance(node, Compute) and node.schedule is None and node.result.structure is None:
            node = _by_sorted_ids(graph, node) if node.target.is_scatter else _by_result_rows(graph, node)
        graph.nodes.append(node)


def _leader(body: Expression) -> Access | None:
    """The one pattern that decides where a term is."""
    found = distinct_footprints(sparse_accesses(body))
    is_simple = len(found) == 1 and requires(presence(body), found[0]) and isinstance(found[0].operand.format, Format)
    return found[0] if is_simple and not found[0].is_scatter else None


def _by_result_rows(graph: Graph, node: Compute) -> Compute:
    """Converts an operand whose first level is not the result's rows. The pattern's conversion is made once."""
    reductions, own = outer_reductions(node.value), node.target.indices
    if not reductions or (leader := _leader(reductions[0].body)) is None:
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
    """Two deciding levels, with this index's first. Blocks and repeats are kept."""
    format = access.operand.format
    assert isinstance(format, Format)
    if deciding_depth(format) != 2 or any(c.base.other is not None or c.base.permuted for c in format.coordinates):
        return None
    top = sorted(format.coordinates[:2], key=lambda coordinate: access.indices[coordinate.base.dimension] is not row)
    levels = Dense(), Compressed(nonunique=may_repeat(format)), *format.levels[2:]
    return make_format((*top, *format.coordinates[2:]), levels)


def _by_sorted_ids(graph: Graph, node: Compute) -> Compute:
    """`T[ids[p],k] += e` stores each term, sorts the places `p` by id, and is then a sparse times dense product."""
    subscripts, reduction = node.target.subscripts, node.value
    columns = tuple(subscript for subscript in subscripts if isinstance(subscript, Index))
    computed = [number for number, subscript in enumerate(subscripts) if not isinstance(subscript, Index)]
    if len(computed) != 1 or len(set(columns)) < len(columns) or not isinstance(reduction, Reduce):
        return node
    id, body, places = subscripts[computed[0]], reduction.body, tuple(i for i in node.indices if i not in columns)
    leader = _leader(body)
    if not places or set(free_indices(id)) & set(columns) or (sparse_accesses(body) and leader is None):
        return node
    if leader and not (stores_only_entries(leader.operand.format) and set(leader.indices) <= set(places)):
        return node
    if leader and any(level.has_padding for level in leader.operand.format.levels):  # type: ignore[union-attr]
        return node
    ids = define(graph, places, masked(leader, id) if leader else id)
    terms = define(graph, (*places, *columns), body)
    if leader is None:
        ids, terms = densified(graph, ids), densified(graph, terms)
    row, place = Index("row", node.result.shape[computed[0]]), Index("place", Size(0))
    format = sized_for(Format("csr"), [2**62] * 2)
    selection = Operand("selection", np.dtype(np.float64), (row.extent, place.extent), format, Structure(), False)
    listed = array_operand(graph.fresh_name(), terms.dtype, tuple(index.extent for index in (place, *columns)))
    graph.nodes += Selection(selection, ids), View(listed, terms)
    value = Reduce(reduction.function, (place,), On(Access(selection, (row, place)), Access(listed, (place, *columns))))
    target = Access(node.result, tuple(subscript if isinstance(subscript, Index) else row for subscript in subscripts))
    indices = (row, place, *columns)
    return Compute(target, value, indices, (tuple(Coordinate(Base(number)) for number in range(len(indices))),))
