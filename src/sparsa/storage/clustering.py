"""Orders a matrix's rows and columns so that those with common neighbours lie together.

It is a maximum-adjacency search: the next node is the one with the most links to a window of those placed last. So the
search finishes a community before it leaves it, and grows compact patches in a mesh, in time linear in the entries. The
window and the queue are those of Gorder (Wei, Yu, Lu and Lin, SIGMOD 2016).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.compiler.formats.levels import Array, running_total
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import ZERO, Expression, Value, as_index, cast, equal, maximum, minimum
from sparsa.storage.sorting import sorting_order

Order = tuple[Array, Array]  # the index at each place, and the place of each index

# The words of a node's cell. The fourth is spare, so that no cell lies on two cache lines.
_PREVIOUS, _NEXT, _LINKS, _CELL = 0, 1, 2, 4
_PLACED = -1  # in place of a node's links


class _Queue:
    """The nodes that wait, in a ring for each number of links to the window. The rings' heads follow the nodes' cells.

    Of equals, the one that changed last comes first, which keeps the search local.
    """

    def __init__(self, builder: Builder, cells: Expression, nodes: Expression) -> None:
        self.builder, self.cells, self.nodes = builder, cells, nodes
        self.highest = builder.variable(0, "highest")  # no ring above it has a node
        with builder.loop(nodes, nodes + heuristics.MOST_CLUSTER_LINKS + 1) as head:
            self._join(head, head)
        with builder.loop(0, nodes) as number:
            self._push(nodes - 1 - number, ZERO)

    def _read(self, node: Expression, word: int) -> Expression:
        return self.builder.let(as_index(self.cells[node * _CELL + word]))

    def _write(self, node: Expression, word: int, value: Value) -> None:
        self.builder.store(self.cells, node * _CELL + word, cast(as_index(value), self.cells.type.element))

    def _join(self, first: Expression, second: Expression) -> None:
        self._write(first, _NEXT, second)
        self._write(second, _PREVIOUS, first)

    def _remove(self, node: Expression) -> None:
        self._join(self._read(node, _PREVIOUS), self._read(node, _NEXT))

    def _push(self, node: Expression, links: Expression) -> None:
        ring = self.builder.let(minimum(links, heuristics.MOST_CLUSTER_LINKS), "ring")
        self._write(node, _LINKS, links)
        self._join(node, self._read(self.nodes + ring, _NEXT))
        self._join(self.nodes + ring, node)
        self.builder.assign(self.highest, maximum(self.highest, ring))

    def add_links(self, node: Expression, change: int) -> None:
        with self.builder.when((links := self._read(node, _LINKS)) > _PLACED):
            self._remove(node)
            self._push(node, links + change)

    def pop(self) -> Expression:
        head = self.nodes + self.highest
        with self.builder.repeat(equal(as_index(self.cells[head * _CELL + _NEXT]), head)):
            self.builder.assign(self.highest, self.highest - 1)
        self._remove(node := self._read(head, _NEXT))
        self._write(node, _LINKS, _PLACED)
        return node


@Routine
def _search(
    builder: Builder, offsets: routine.Array, neighbours: routine.Array, cells: routine.Array, order: routine.Array
) -> None:
    queue = _Queue(builder, cells.data, order.length)

    def tell_neighbours(node: Expression, change: int) -> None:
        with builder.loop(offsets.data[node], offsets.data[node + 1]) as position:
            queue.add_links(builder.let(as_index(neighbours.data[position])), change)

    with builder.loop(0, order.length) as place:
        node = queue.pop()
        builder.store(order.data, place, cast(node, order.data.type.element))
        with builder.when(place >= heuristics.CLUSTER_WINDOW):
            tell_neighbours(builder.let(as_index(order.data[place - heuristics.CLUSTER_WINDOW])), -1)
        tell_neighbours(node, 1)


def _order_nodes(first: Array, second: Array, nodes: int) -> Array:
    """Links count both ways. If as many enter each node as leave it, they are taken to be listed so already."""
    cells = nodes + heuristics.MOST_CLUSTER_LINKS + 1
    dtype = np.dtype(np.int32 if max(cells, 2 * len(first)) < 2**31 else np.int64)
    require_memory(f"clustering {nodes} rows and columns", cells * (_CELL * dtype.itemsize + 32))
    degrees, entering = (np.bincount(ends, minlength=nodes) for ends in (first, second))
    if not np.array_equal(degrees, entering):
        first, second, degrees = np.concatenate([first, second]), np.concatenate([second, first]), degrees + entering
    by_node, neighbours, order = sorting_order([first], [nodes]), second.astype(dtype), np.empty(nodes, np.int64)
    neighbours = neighbours if by_node is None else neighbours[by_node]
    _search(running_total(degrees), neighbours, np.empty(cells * _CELL, dtype), order)
    return order


def with_places(order: Array) -> Order:
    places = np.empty(len(order), np.int64)
    places[order] = np.arange(len(order))
    return order, places


def clustered_order(
    indices: Sequence[Array], shape: Sequence[int], dimension: int, other: int, known: dict[Any, Any]
) -> Order:
    """The order of one dimension, by its links to another. `known` keeps both orders for these entries.

    A square matrix is a graph, whose rows and columns get the same order. Any other is a bipartite graph.
    """
    rows, columns = sorted((dimension, other))
    if (key := ("clustered", rows, columns)) not in known:
        if (height := shape[rows]) == shape[columns]:
            known[key] = (with_places(_order_nodes(indices[rows], indices[columns], height)),) * 2
        else:
            order = _order_nodes(indices[rows], indices[columns] + height, height + shape[columns])
            known[key] = with_places(order[order < height]), with_places(order[order >= height] - height)
    found: Order = known[key][dimension != rows]
    return found
