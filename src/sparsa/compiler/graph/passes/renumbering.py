"""Carries a clustered matrix's order through a program, so that it is applied once at each end.

A kernel on a clustered matrix looks each index up in the order. Where one kernel's result reaches another, the arrays
between them are instead *renumbered*: they are stored in that order, the matrix is seen as a plain one over the places,
and nothing is looked up. Dense kernels in between, and the carries of loops, follow along. Each original is still made,
by a copy that is dropped unless something reads it. The first array is copied into the order, since a look-up for each
entry would cost more, and the last kernel writes each row to its given place.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sparsa.compiler.formats.coordinates import Base, Coordinate
from sparsa.compiler.formats.format import clustered_dimensions, in_places, is_carried, make_format, parts_of
from sparsa.compiler.graph.format_changes import Convert
from sparsa.compiler.graph.nodes import Compute, Graph, Node, Scan
from sparsa.compiler.graph.views import View
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Expression,
    Index,
    Operand,
    Structure,
    accesses,
    array_operand,
    everywhere,
    subexpressions,
    substitute,
)

Dimension = tuple[Operand, int]


@dataclass(frozen=True, eq=False)
class OrderOf(View):
    """The source's order along a permuted dimension: the index at each place, or if it `is_inverse`, the reverse."""

    dimension: int
    is_inverse: bool

    def describe(self) -> str:
        return f"{self.result.name} = {'places' if self.is_inverse else 'order'}({self.source.name}, {self.dimension})"


@dataclass(frozen=True, eq=False)
class OverPlaces(View):
    """The source's own arrays, in the format that they have if the indices along a dimension are its places."""

    dimension: int

    def describe(self) -> str:
        return f"{self.result.name} = renumber({self.source.name}, {self.dimension})"


class _Numbering(NamedTuple):
    order: Operand
    places: Operand


class _Renumbered(NamedTuple):
    array: Operand
    numbering: _Numbering


def carry_orders(graph: Graph) -> None:
    if any(is_carried(operand.format) for node in graph.all_nodes() for operand in node.operands):
        wanted = _Wanted(graph)
        scope, nodes, graph.nodes = _Scope(graph, wanted, None), graph.nodes, []
        for _, operand in graph.inputs:
            scope.find_numberings(operand, operand)
        scope.add_all(nodes)
        graph.drop_dead_nodes()


def _along(node: Compute, index: Index) -> list[Dimension]:
    return [(a.operand, a.subscripts.index(index)) for a in accesses(node.value) if index in a.subscripts]


def _free_of_order(node: Node) -> list[Index]:
    """The indices that can count places: each only subscripts whole arrays, and at most one clustered pattern."""
    if type(node) is not Compute or node.result.structure or node.target.is_scatter:
        return []
    parts = list(subexpressions(node.value))

    def is_free(index: Index) -> bool:
        read = [part for part in parts if isinstance(part, Access) and index in part.subscripts]
        tensors = {(a.operand.structure, a.operand.format, a.subscripts) for a in read if a.operand.structure}
        return (
            sum(part is index for part in parts) == len(read)
            and not any(access.is_scatter for access in read)
            and all(operand.shape[axis].root is index.extent.root for operand, axis in _along(node, index))
            and len(tensors) <= 1
            and all(subscripts.index(index) in clustered_dimensions(format) for _, format, subscripts in tensors)
        )

    return [*filter(is_free, node.indices)]


def _is_followed(node: Node) -> bool:
    return isinstance(node, Scan) and not node.writes


class _Wanted:
    """The arrays that some reader would take renumbered, and that are not needed whole in the given order anyway."""

    def __init__(self, graph: Graph) -> None:
        self._dimensions: set[Dimension] = set()
        self._as_given = {*graph.outputs, *graph.measured}
        self._visit(graph.nodes)

    def __contains__(self, dimension: Dimension) -> bool:
        return dimension in self._dimensions and dimension[0] not in self._as_given

    def allows(self, node: Compute, index: Index) -> bool:
        return index not in node.target.subscripts or (node.result, node.target.subscripts.index(index)) in self

    def _visit(self, nodes: Sequence[Node]) -> None:
        for node in reversed(nodes):
            if isinstance(node, Compute):
                indices = [index for index in _free_of_order(node) if self.allows(node, index)]
                self._dimensions.update(dimension for index in indices for dimension in _along(node, index))
            elif isinstance(node, Scan) and _is_followed(node):
                carried, stacked = node.body.outputs[: len(node.carries)], node.body.outputs[len(node.carries) :]
                self._as_given.update(stacked, (link.outer for link in node.slices))
                self._dimensions.update(_dimensions_of([*carried, *(link.outer for link in node.carries)]))
                self._visit(node.body.nodes)
            else:
                self._as_given.update(node.operands)


def _dimensions_of(operands: Iterable[Operand]) -> list[Dimension]:
    return [(operand, axis) for operand in operands for axis in range(len(operand.shape))]


class _Scope:
    """Rewrites a program, or a loop's body. What a body needs of an outer operand is made before the loop."""

    def __init__(self, graph: Graph, wanted: _Wanted, outer: _Scope | None) -> None:
        self.graph, self.wanted, self.outer = graph, wanted, outer
        self.own: set[Operand] = set()
        self.renumbered: dict[Dimension, _Renumbered] = {}
        self.views: dict[Dimension, Operand] = {}
        self.numberings: dict[Hashable, _Numbering] = outer.numberings if outer else {}
        self.structures: dict[Hashable, Structure] = outer.structures if outer else {}

    def add_all(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.own.update(node.results)
            if isinstance(node, Compute):
                self._add_kernel(node)
            elif isinstance(node, Scan) and _is_followed(node):
                self._add_loop(node)
            else:
                self.graph.nodes.append(node)
            if node.writes:
                self.renumbered.clear()
            for result in () if self.outer else node.results:
                is_converted = isinstance(node, Convert) and not clustered_dimensions(node.source.format)
                self.find_numberings(result, node.operands[0] if is_converted else result)

    def find_numberings(self, tensor: Operand, origin: Operand) -> None:
        """Tensors that are clustered from one `origin` have the same orders, and a square one's two are equal."""
        for dimension in sorted(clustered_dimensions(tensor.format)):
            size, sizes = tensor.shape[dimension], [own.root for own in tensor.shape]
            shared = origin.structure or origin, origin.format, *sizes, sizes.index(size.root)
            if (key := (tensor.structure, tensor.format, dimension)) in self.numberings:
                continue
            if shared not in self.numberings:
                arrays = [array_operand(name, INDEX_DTYPE, (size,)) for name in ("order", "places")]
                self.graph.nodes += (OrderOf(array, tensor, dimension, array is arrays[1]) for array in arrays)
                self.numberings[shared] = _Numbering(*arrays)
            self.numberings[key] = self.numberings[shared]

    def _scope_of(self, operand: Operand) -> _Scope:
        return self if self.outer is None or operand in self.own else self.outer._scope_of(operand)

    def _found(self, dimension: Dimension) -> _Renumbered | None:
        return self._scope_of(dimension[0]).renumbered.get(dimension)

    def _new_array(self, dimension: Dimension, numbering: _Numbering) -> Operand:
        self.own.add(array := replace(dimension[0], strides="packed"))
        self.renumbered[dimension] = _Renumbered(array, numbering)
        return array

    def _in_order(self, dimension: Dimension, numbering: _Numbering) -> Operand:
        if (found := self._found(dimension)) and found.numbering == numbering:
            return found.array
        scope = self._scope_of(dimension[0])
        array = scope._new_array(dimension, numbering)
        scope.graph.nodes.append(_gather(array, *dimension, numbering.order))
        return array

    def _over_places(self, dimension: Dimension) -> Operand:
        (tensor, axis), scope = dimension, self._scope_of(dimension[0])
        if dimension not in scope.views:
            (format,) = parts_of(tensor.format)
            scope.views[dimension] = view = replace(
                tensor,
                format=make_format(in_places(format.coordinates, axis), format.levels),
                structure=self.structures.setdefault((tensor.structure, format, axis), Structure()),
                pattern_owner=(tensor, (0, 1)),
            )
            scope.own.add(view)
            scope.graph.nodes.append(OverPlaces(view, tensor, axis))
        return scope.views[dimension]

    def _numbering(self, node: Compute, index: Index) -> _Numbering | None:
        """A sparse kernel starts an order, and a dense one only follows it."""
        along = _along(node, index)
        for tensor, axis in (dimension for dimension in along if dimension[0].structure):
            return self.numberings.get((tensor.structure, tensor.format, axis))
        return next((found.numbering for found in map(self._found, along) if found), None)

    def _add_kernel(self, original: Compute) -> None:
        node, copies = original, list[Node]()
        for index in _free_of_order(original):
            if not self.wanted.allows(original, index) or not (numbering := self._numbering(original, index)):
                continue
            moved: dict[Expression, Expression] = {}
            for access in (access for access in accesses(node.value) if index in access.subscripts):
                dimension = access.operand, access.subscripts.index(index)
                is_tensor = access.operand.structure is not None
                operand = self._over_places(dimension) if is_tensor else self._in_order(dimension, numbering)
                moved[access] = Access(operand, access.subscripts)
            target = node.target
            if index in target.subscripts:
                axis = target.subscripts.index(index)
                target = Access(self._new_array((node.result, axis), numbering), target.subscripts)
                copies.insert(0, _gather(node.result, target.operand, axis, numbering.places))
            orders = tuple(in_places(order, node.indices.index(index)) for order in node.orders)
            node = replace(node, target=target, value=substitute(node.value, moved), orders=orders)
        self.graph.nodes += node, *copies

    def _add_loop(self, loop: Scan) -> None:
        """A carry is renumbered if the body leaves it so, which may in turn renumber other carries."""
        carried: dict[int, tuple[int, _Numbering]] = {}
        while True:
            inner, carries = _Scope(self.graph.nested(), self.wanted, self), list(loop.carries)
            inner.own.update(loop.parameters)
            for number, (axis, numbering) in carried.items():
                link, array = carries[number], inner._new_array((carries[number].inner, axis), numbering)
                inner.graph.nodes.append(_gather(link.inner, array, axis, numbering.places))
                carries[number] = link._replace(outer=self._in_order((link.outer, axis), numbering), inner=array)
            inner.add_all(loop.body.nodes)
            more = {
                number: (axis, found.numbering)
                for number, output in enumerate(loop.body.outputs[: len(carries)])
                for axis in range(len(output.shape))
                if number not in carried and (found := inner.renumbered.get((output, axis)))
            }
            if not more:
                break
            carried |= more
        inner.graph.outputs, results, copies = list(loop.body.outputs), list(loop.outputs), []
        for number, (axis, numbering) in carried.items():
            inner.graph.outputs[number] = inner._in_order((loop.body.outputs[number], axis), numbering)
            results[number] = self._new_array((loop.outputs[number], axis), numbering)
            copies.append(_gather(loop.outputs[number], results[number], axis, numbering.places))
        self.graph.nodes += replace(loop, body=inner.graph, carries=tuple(carries), outputs=tuple(results)), *copies


def _gather(result: Operand, source: Operand, axis: int, table: Operand) -> Compute:
    """A copy, in which the subscripts along an axis go through a table."""
    indices = everywhere(result)
    subscripts = tuple(Access(table, (index,)) if index is indices[axis] else index for index in indices)
    order = tuple(Coordinate(Base(dimension)) for dimension in result.order)
    return Compute(Access(result, indices), Access(source, subscripts), indices, (order,), is_planned=True)
