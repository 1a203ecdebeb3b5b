"""Batching: runs nodes on a whole batch at once, by giving their index expressions one more index.

The nodes themselves stay, with zeros for the items' values. The patterns that they build are those that all the items
share, so masks and sizes go on naming them. The others are dead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sparsa.compiler.formats.format import Format, extended, may_repeat, stores_only_entries
from sparsa.compiler.graph.callbacks import HostCallback
from sparsa.compiler.graph.format_changes import Convert
from sparsa.compiler.graph.graph_builder import add_kernel, define
from sparsa.compiler.graph.indirect import BoundsCheck, scatter
from sparsa.compiler.graph.nodes import Compute, Graph, Node
from sparsa.compiler.graph.places import Coordinates, EntryValues
from sparsa.compiler.graph.views import Concatenate, View, copy, copy_into, densified, on_pattern, reshaped
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Index,
    Number,
    On,
    Operand,
    Reduce,
    accesses,
    array_operand,
    evaluated,
    everywhere,
    map_children,
)
from sparsa.compiler.notation.presence import ALWAYS, masked, pattern_root, presence


class NoBatchingRule(Exception):
    """The items must take turns."""


class Batched(NamedTuple):
    """All the items of an operand, along an axis. Sparse ones share a pattern, unless they are `ragged`.

    Those that share one have the last axis, as a dense level after all the others.
    """

    operand: Operand
    axis: int
    is_ragged: bool = False

    def at(self, subscripts: Sequence[Expression], item: Expression) -> Access:
        return Access(self.operand, inserted(subscripts, self.axis, item))

    def moved(self, graph: Graph, axis: int) -> Operand:
        if axis == self.axis:
            return self.operand
        indices = [*everywhere(self.operand)]
        item = indices.pop(self.axis)
        return define(graph, inserted(indices, axis, item), self.at(indices, item))


def inserted(items: Sequence[Any], place: int, item: Any) -> tuple[Any, ...]:
    return *items[:place], item, *items[place:]


def on_shared_pattern(graph: Graph, values: Operand, like: Operand, item: Index) -> Batched:
    """`values` has a row for each of the stored values of `like`, and a column for each item."""
    indices = everywhere(like)
    shape = define(graph, (*indices, item), masked(Access(like, indices), Number(like.dtype, 0)))
    if not (isinstance(like.format, Format) and shape.format == extended(like.format, 1)):
        raise NoBatchingRule
    return Batched(on_pattern(graph, values, shape), len(indices))


@dataclass
class Batch:
    """`item` runs over the batch. `mapped` has the operands that differ from item to item."""

    graph: Graph
    item: Index
    mapped: dict[Operand, Batched] = field(default_factory=dict)

    def add(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if not self._varies(node):
                self.graph.nodes.append(node)
            elif type(node) in RULES:
                found = zip(node.results, RULES[type(node)](self, node))
                self.mapped.update({result: own for result, own in found if own})
            else:
                raise NoBatchingRule

    def whole(self, operand: Operand) -> Operand:
        """All its items along a last axis, even if they are the same."""
        if operand in self.mapped:
            return self.mapped[operand].moved(self.graph, len(operand.shape))
        return define(self.graph, (*(indices := everywhere(operand)), self.item), Access(operand, indices))

    def add_zeros(self, array: Operand) -> None:
        copy_into(self.graph, array, everywhere(array), Number(array.dtype, 0))

    def blank(self, value: Expression) -> Expression:
        """The same expression with zeros for the items' values."""
        if isinstance(value, On):
            is_ragged = any(self.is_ragged(access.operand) for access in accesses(value.mask))
            return self.blank(value.value) if is_ragged else On(value.mask, self.blank(value.value))
        if isinstance(value, Access) and any(access.operand in self.mapped for access in accesses(value)):
            return masked(ALWAYS if self.is_ragged(value.operand) else presence(value), Number(value.dtype, 0))
        return map_children(value, self.blank)

    def is_ragged(self, operand: Operand) -> bool:
        return operand in self.mapped and self.mapped[operand].is_ragged

    def _varies(self, node: Node) -> bool:
        read: Sequence[Operand] = node.operands
        if isinstance(node, Compute):
            parts = (part for value in (node.value, *node.target.subscripts) for part in evaluated(value))
            read = [part.operand for part in parts if isinstance(part, Access)]
        elif isinstance(node, View):
            read = [node.source] if node.result.has_values else []
        elif isinstance(node, Coordinates | HostCallback):  # which read no tensor's values
            read = [operand for operand in read if not operand.is_sparse]
        return any(operand in self.mapped for operand in read) or any(map(self.is_ragged, node.operands))

    def lifted(self, value: Expression, is_mask: bool = False) -> Expression:
        """The same expression for the `item`."""
        if isinstance(value, On):
            return On(self.lifted(value.mask, True), self.lifted(value.value, is_mask))
        value = map_children(value, lambda child: self.lifted(child, is_mask))
        if isinstance(value, Access) and (self.is_ragged(value.operand) if is_mask else value.operand in self.mapped):
            own = self.mapped[value.operand].at(value.subscripts, self.item)
            return pattern_root(own) if is_mask else own
        return value

    def axis_for(self, node: Compute) -> int:
        """The items stay next to each other in memory where they are so in what the node reads."""
        read = (self.mapped[a.operand] for a in accesses(node.value) if a.subscripts and a.operand in self.mapped)
        is_last = any(own.axis == len(own.operand.shape) - 1 for own in read)
        return len(node.result.shape) if is_last else 0


def _compute(batch: Batch, node: Compute) -> list[Batched]:
    if node.schedule is not None:
        raise NoBatchingRule
    graph, item, value, axis = batch.graph, batch.item, batch.lifted(node.value), batch.axis_for(node)
    source, is_ragged = node.source, False
    if node.result.structure is None:
        batch.add_zeros(node.result)
    if node.target.is_scatter:
        assert isinstance(value, Reduce)
        subscripts = inserted([*map(batch.lifted, node.target.subscripts)], axis, item)
        shape = inserted(node.result.shape, axis, item.extent)
        result = scatter(
            graph, shape, subscripts, inserted(node.indices, axis and len(node.indices), item), value.body, value.monoid
        )
    else:
        if source is not None and batch.is_ragged(source.operand):
            source, axis, is_ragged = batch.mapped[source.operand].at(source.subscripts, item), 0, True
        elif node.assembles and any(map(batch.is_ragged, node.operands)):
            axis, is_ragged = 0, True
        elif node.result.structure is not None:
            source, axis = source or node.target, len(node.result.shape)
            if not isinstance(node.result.format, Format):
                raise NoBatchingRule
            graph.nodes.append(replace(node, value=batch.blank(node.value)))
            value = masked(source, value) if node.assembles else value
        indices = inserted(node.target.indices, axis, item)
        result = add_kernel(graph, indices, value, source, builds=is_ragged and source is None)
    return [Batched(result if node.differentiable else copy(graph, result, False), axis, is_ragged)]


def _view(batch: Batch, node: View) -> list[Batched]:
    if any(map(batch.is_ragged, node.operands)):
        raise NoBatchingRule
    graph, source, result, size = batch.graph, batch.mapped[node.source], node.result, batch.item.extent
    last = len(node.source.shape)
    graph.nodes.append(node)
    if node.source.structure is not None:
        if not (isinstance(node.source.format, Format) and source.operand.format == extended(node.source.format, 1)):
            raise NoBatchingRule
    elif result.structure is None and not (last and source.axis == last):
        return [Batched(reshaped(graph, source.moved(graph, 0), (size, *result.shape)), 0)]
    values = source.moved(graph, last)
    if result.structure is None:
        return [Batched(reshaped(graph, values, (*result.shape, size)), len(result.shape))]
    return [on_shared_pattern(graph, values if values.structure else densified(graph, values), result, batch.item)]


def _convert(batch: Batch, node: Convert) -> list[Batched]:
    source, result = batch.mapped[node.source], node.result
    if source.is_ragged and stores_only_entries(node.format):
        return [source]  # each kernel converts what it cannot read as it is
    batch.graph.nodes.append(node)
    if not (result.is_sparse or node.source.is_sparse):
        return [source]
    keeps_entries = node.source.is_sparse and result.is_sparse and not may_repeat(node.source.format)
    if source.is_ragged or not (keeps_entries and isinstance(result.format, Format)):
        raise NoBatchingRule
    indices = everywhere(result)
    value = masked(Access(result, indices), source.at(indices, batch.item))
    return [Batched(define(batch.graph, (*indices, batch.item), value), len(indices))]


def _concatenate(batch: Batch, node: Concatenate) -> list[Batched]:
    graph, shape = batch.graph, node.result.shape
    pieces = tuple(densified(graph, batch.whole(piece)) for piece in node.pieces)
    result = array_operand(graph.fresh_name(), node.result.dtype, (*shape, batch.item.extent))
    batch.add_zeros(node.result)
    graph.nodes.append(Concatenate(result, pieces, node.axis))
    return [Batched(result, len(shape))]


def _bounds_check(batch: Batch, node: BoundsCheck) -> list[Batched]:
    batch.graph.nodes.append(replace(node, subscript=batch.lifted(node.subscript), indices=(batch.item, *node.indices)))
    return []


# A rule adds the nodes for the whole batch, and gives those of its results that vary. Classes match exactly.
RULES: dict[type[Node], Callable[[Batch, Any], Sequence[Batched | None]]] = {
    Compute: _compute,
    View: _view,
    EntryValues: _view,
    Concatenate: _concatenate,
    Convert: _convert,
    BoundsCheck: _bounds_check,
}
