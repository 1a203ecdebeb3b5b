"""Recovers a graph from gathers and scatters on ids, so that each scatter becomes an SpMM over sorted edges.

An *edge dimension* is one along which a scatter by one id sums what is gathered by another. The temporaries along it
are renumbered in the order of the first scatter's id. A scatter by that id then sums consecutive edges, and one by any
other id goes through a second order, which is the transpose. Only ids decide those orders, so they belong to the
prelude.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.grouping import group_by, sorted_bags
from sparsa.compiler.graph.indirect import scatter
from sparsa.compiler.graph.loop_order import Problem, arrange
from sparsa.compiler.graph.nodes import Compute, Graph, operands_in
from sparsa.compiler.graph.passes.batch_loops import leading_batch
from sparsa.compiler.graph.passes.prelude import fixed_by, id_inputs_of
from sparsa.compiler.graph.passes.scatter_grouping import leading_pattern
from sparsa.compiler.graph.places import Places, has_places, is_local
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Cast,
    Expression,
    Index,
    Operand,
    Previous,
    Reduce,
    accesses,
    cast,
    free_indices,
    map_children,
    outer_reductions,
    subexpressions,
    substitute,
)
from sparsa.compiler.notation.notation_printer import anonymous
from sparsa.compiler.notation.presence import deciding_indices, masked, pattern_root, presence
from sparsa.compiler.notation.sizes import Size


class Scatter(NamedTuple):
    """`node` folds a term into the row `id` of its result, which lies along `axis`, for each `edge`."""

    node: Compute
    edge: Index
    id: Expression
    axis: int
    term: Expression

    @property
    def key(self) -> Hashable:
        return anonymous(self.id, [self.edge])

    @property
    def rows(self) -> Size:
        return self.node.result.shape[self.axis]


def row_bytes(node: Compute, axis: int) -> int:
    others = (size for number, size in enumerate(node.result.shape) if number != axis)
    return math.prod(size.constant or heuristics.USUAL_ROW_ELEMENTS for size in others) * node.result.dtype.itemsize


def sort_edges(graph: Graph, transposes: bool) -> set[Operand]:
    """Gives the sorted copies that it made, which fusion must leave stored.

    If it `transposes`, scatters along one pattern share its transpose. A pattern in tiles has one of its own.
    """
    graph.known, copies = {}, set[Operand]()
    for extent in dict.fromkeys(own.edge.extent.root for own in _scatters(graph)):
        _sort_dimension(graph, extent, copies)
    if transposes:
        _transpose_patterns(graph, copies)
    return copies


def _edge_index(node: object, extent: Size) -> Index | None:
    """A node's one index along the edges, if its points can be visited in any order."""
    if (
        not isinstance(node, Compute)
        or node.schedule is not None
        or any(o.structure for o in (node.result, *node.operands))
    ):
        return None
    found = [index for index in node.indices if index.extent.root is extent.root]
    has_order = any(isinstance(part, Previous) for part in subexpressions(node.value))
    return found[0] if len(found) == 1 and not has_order else None


def _as_scatter(node: object) -> Scatter | None:
    if not (isinstance(node, Compute) and isinstance(node.value, Reduce)):
        return None
    subscripts = node.target.subscripts
    computed = [axis for axis, subscript in enumerate(subscripts) if not isinstance(subscript, Index)]
    if len(computed) != 1 or len(set(subscripts)) < len(subscripts) or not accesses(id := subscripts[computed[0]]):
        return None
    edge, *others = *free_indices(id), None
    is_plain = edge and others == [None] and edge not in subscripts and _edge_index(node, edge.extent)
    return Scatter(node, edge, id, computed[0], node.value.body) if edge and is_plain else None


def _scatters(graph: Graph) -> Iterator[Scatter]:
    return filter(None, map(_as_scatter, graph.nodes))


def _lookups(expression: Expression, edge: Index) -> list[Expression]:
    """The subscripts that are read from arrays along the edges."""
    subscripts = (subscript for access in accesses(expression) for subscript in access.subscripts)
    return [subscript for subscript in subscripts if free_indices(subscript) == [edge] and accesses(subscript)]


def _sort_dimension(graph: Graph, extent: Size, copies: set[Operand]) -> None:
    scatters = [own for own in _scatters(graph) if own.edge.extent.root is extent.root]
    joins = any(anonymous(id, [own.edge]) != own.key for own in scatters for id in _lookups(own.term, own.edge))
    if not joins or sum(row_bytes(own.node, own.axis) for own in scatters) < heuristics.ROW_BYTES_TO_SORT_EDGES:
        return
    ids = [own.id for own in scatters] + [id for own in scatters for id in _lookups(own.term, own.edge)]
    if not (inputs := id_inputs_of(graph, operands_in(tuple(ids)))):
        return
    graph.id_inputs += inputs
    early = fixed_by(graph, inputs)
    static = {*inputs, *(result for node in early for result in node.results)}
    later, graph.nodes = [node for node in graph.nodes if node not in early], early
    stay = {*graph.outputs, *(operand for node in later if not isinstance(node, Compute) for operand in node.operands)}
    stay.update(o for node in later if isinstance(node, Compute) and node.schedule is not None for o in node.operands)
    first = _Order(graph, static, copies, scatters[0])
    for node in later:
        edge, own = _edge_index(node, extent), _as_scatter(node)
        if not isinstance(node, Compute):
            graph.nodes.append(node)
        elif own and own.edge is edge:
            own = own._replace(id=first.moved(own.id, edge, own.rows), term=first.moved(own.term, edge))
            is_first = own.id == first.id_at(edge)
            graph.nodes.append(first.summed(own) if is_first else _transposed(graph, static, copies, own))
        elif edge and not node.target.is_scatter and first.gains(node, edge, stay):
            graph.nodes.append(replace(node, value=first.moved(node.value, edge)))
            if edge in node.target.subscripts:
                first.renumbered[node.result] = node.target.subscripts.index(edge)
        else:
            target = Access(node.result, tuple(map(first.found, node.target.subscripts)))
            graph.nodes.append(replace(node, target=target, value=first.found(node.value)))


def _transposed(graph: Graph, static: set[Operand], copies: set[Operand], own: Scatter) -> Compute:
    order = _Order(graph, static, copies, own)
    return order.summed(own._replace(term=order.moved(own.term, own.edge)))


class _Order:
    """The edges, sorted by one scatter's id. The `static` operands depend on ids alone.

    An operand is `renumbered` if it is stored in this order along the dimension given.
    """

    def __init__(self, graph: Graph, static: set[Operand], copies: set[Operand], by: Scatter) -> None:
        self.graph, self.static, self.copies, self.key = graph, static, copies, by.key
        self.renumbered: dict[Operand, int] = {}
        # Later calls whose results for these ids are not equally long are traced again.
        self.rows: Size = graph.known.setdefault(("rows", self.key, by.rows.example), by.rows)
        self.rows.unify(by.rows)
        self.groups = group_by(graph, [Places(graph, [by.edge], None).listed(by.id)], [self.rows])
        static.update(self.groups.results)

    def _stored(self, edge: Index, value: Expression, bound: Size | None = None) -> Expression:
        """A vector of the value. One that is a subscript below `bound` is stored narrow."""
        is_narrow = bound is not None and self.graph.is_at_most(bound, 2**31 - 1)
        stored = define(self.graph, [edge], cast(value, np.dtype(np.int32)) if is_narrow else value)
        self.copies.add(stored)
        if self.static.issuperset(operands_in(value)):
            self.static.add(stored)
        return cast(Access(stored, (edge,)), value.dtype)

    def id_at(self, edge: Index) -> Expression:
        return cast(Access(self.groups.sorted_keys[0], (edge,)), INDEX_DTYPE)

    def _place_of(self, edge: Index) -> Expression:
        return self._stored(edge, Access(self.groups.order, (edge,)), edge.extent)

    def gains(self, node: Compute, edge: Index, stay: Collection[Operand]) -> bool:
        """Whether it should run in this order. A product of arrays that came along the edges should not."""
        if edge in node.target.subscripts and node.result in stay:
            return False
        is_gathering = edge in node.target.subscripts and bool(_lookups(node.value, edge))
        return is_gathering or any(operand in self.renumbered for operand in node.operands)

    def moved(self, value: Expression, edge: Index, bound: Size | None = None) -> Expression:
        """The value for the edge that comes at the place `edge` in this order."""
        if value is edge:
            return self._place_of(edge)
        if all(part is not edge for part in subexpressions(value)):
            return self.found(value)
        read = set(operands_in(value))
        if free_indices(value) == [edge] and read and not outer_reductions(value) and read.isdisjoint(self.renumbered):
            if anonymous(value, [edge]) == self.key:
                return self.id_at(edge)
            element = value.value if isinstance(value, Cast) else value
            is_element = isinstance(element, Access) and not accesses(*element.subscripts)
            if is_element or read <= self.static:
                listed = value if is_element else self._stored(edge, value, bound)
                return self._stored(edge, substitute(listed, {edge: Access(self.groups.order, (edge,))}), bound)
        if not isinstance(value, Access):
            return map_children(value, lambda child: self.moved(child, edge))
        subscripts = [*value.subscripts]
        for axis, (subscript, size) in enumerate(zip(subscripts, value.operand.shape)):
            if self.renumbered.get(value.operand) != axis:
                subscripts[axis] = self.moved(subscript, edge, size)
            elif subscript is not edge:
                subscripts[axis] = self._rank(self.moved(subscript, edge, size))
        return Access(value.operand, tuple(subscripts))

    def found(self, value: Expression) -> Expression:
        """The same value, for a reader that numbers the edges as they came."""
        value = map_children(value, self.found)
        if not isinstance(value, Access) or (axis := self.renumbered.get(value.operand)) is None:
            return value
        subscripts = value.subscripts
        return Access(value.operand, (*subscripts[:axis], self._rank(subscripts[axis]), *subscripts[axis + 1 :]))

    def _rank(self, place: Expression) -> Expression:
        if (key := ("rank", self.groups)) not in self.graph.known:
            edge = Index("edge", self.groups.order.shape[0])
            self.graph.known[key] = scatter(self.graph, [edge.extent], [self._place_of(edge)], [edge], edge)
            self.static.add(self.graph.known[key])
        return Access(self.graph.known[key], (place,))

    def summed(self, own: Scatter) -> Compute:
        """The scatter, whose term is in this order, as a fold over the consecutive edges of each row."""
        node, row = own.node, Index("row", self.rows)
        (reduction,) = outer_reductions(node.value)
        if own.rows.root is not self.rows.root:
            if own.rows.example != self.rows.example:
                return _transposed(self.graph, self.static, self.copies, own)
            self.rows.unify(own.rows)
        kept = [row if axis == own.axis else s for axis, s in enumerate(node.target.subscripts)]
        target = Access(node.result, tuple(kept))
        folded = (own.edge, *(index for index in node.indices if index not in (own.edge, *kept)))
        term = substitute(own.term, {self.id_at(own.edge): row})
        term = masked(Access(sorted_bags(self.graph, self.groups), (row, own.edge)), term)
        value = substitute(node.value, {reduction: Reduce(reduction.monoid, folded, term)})
        indices = (*target.indices, *folded)
        value, orders = arrange(self.graph, Problem(indices, target.indices, value, presence(term)))
        return Compute(target, value, indices, orders)


def _across_rows(node: object) -> Access | None:
    """The pattern of a dense result whose rows are that pattern's columns, as in `A.T @ X`."""
    if not isinstance(node, Compute) or node.schedule is not None or node.result.structure or node.target.is_scatter:
        return None
    if not isinstance(node.value, Reduce) or not (pattern := leading_pattern(node.value.body)):
        return None
    deciding, is_listed = deciding_indices(pattern), has_places(pattern.operand.format)
    if not (is_listed and len(deciding) == 2 and is_local(node.value.body, pattern)):
        return None
    return pattern_root(pattern) if deciding[0] in node.value.indices and deciding[1] in node.target.indices else None


def _transpose_patterns(graph: Graph, copies: set[Operand]) -> None:
    """Several wide scatters along one pattern repay its transpose, even if the pattern never comes again."""
    across = {node: pattern for node in graph.nodes if isinstance(node, Compute) and (pattern := _across_rows(node))}
    batched = {
        node.results[0].structure for node in graph.nodes if leading_batch(node)
    }  # whose loops are yet to be hoisted
    across = {node: pattern for node, pattern in across.items() if pattern.operand.structure not in batched}
    traffic, nodes = dict[Operand, list[int]](), graph.nodes
    for node, pattern in across.items():
        axis = node.target.indices.index(deciding_indices(pattern)[1])
        traffic.setdefault(pattern.operand, []).append(row_bytes(node, axis))
    graph.nodes = []
    for step in nodes:
        if isinstance(step, Compute) and step in across and _repays(traffic[across[step].operand]):
            step = _by_columns(graph, copies, step, across[step]) or step
        graph.nodes.append(step)


def _repays(rows: Sequence[int]) -> bool:
    return len(rows) > 1 and sum(rows) >= heuristics.ROW_BYTES_TO_TRANSPOSE


def _by_columns(graph: Graph, copies: set[Operand], node: Compute, pattern: Access) -> Compute | None:
    assert isinstance(node.value, Reduce)
    places = Places(graph, (deciding := deciding_indices(pattern)), pattern)
    id = places.at_place(deciding[1])
    if (inputs := id_inputs_of(graph, operands_in(id))) is None:
        return None
    graph.id_inputs += inputs
    term, axis = places.at_place(node.value.body), node.target.indices.index(deciding[1])
    static = {result for early in fixed_by(graph, inputs) for result in early.results}
    listed = replace(node, indices=tuple(index for index in node.indices if index not in deciding))
    return _transposed(graph, static, copies, Scatter(listed, places.place, id, axis, term))
