"""Lets the producers of a concatenation's pieces write straight into its slices."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from sparsa import heuristics
from sparsa.compiler.graph.nodes import Compute, Graph, Node, names_of
from sparsa.compiler.graph.views import Concatenate, View, copy_into, is_packed
from sparsa.compiler.notation.expressions import Access, Operand, everywhere
from sparsa.compiler.notation.sizes import Size


@dataclass(frozen=True, eq=False)
class Reserve(Node):
    """Allocates an array, whose `slices` along an axis later kernels have as their results."""

    makes = ("whole", "slices")

    whole: Operand
    slices: tuple[Operand, ...]
    axis: int

    def describe(self) -> str:
        return f"{names_of(self.slices)} = slices of {self.whole.name} along axis {self.axis}"


@dataclass(frozen=True, eq=False)
class Joined(View):
    """A reserved array, once its `slices` have been written."""

    slices: tuple[Operand, ...]

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        return self.source, *self.slices

    def describe(self) -> str:
        return f"{self.result.name} is complete"


def early_sizes(graph: Graph, given: Sequence[Operand]) -> set[Size]:
    """The roots of the sizes that are known before any kernel runs. `given` are the arrays and tensors passed in."""
    sizes = {size.root for operand in given for size in operand.shape} | {size.root for _, size in graph.size_arguments}
    structures = {operand.structure for operand in given}
    for size, _, parts in graph.size_rules:
        if _are_among(parts, sizes) if isinstance(parts, tuple) else parts in structures:
            sizes.add(size.root)
    return sizes


def _are_among(sizes: Sequence[Size], known: Collection[Size]) -> bool:
    return all(size.constant is not None or size.root in known for size in sizes)


def write_into_slices(
    nodes: Sequence[Node], outputs: Collection[Operand], placed: Collection[Operand], early: Collection[Size]
) -> list[Node]:
    """A piece that something else reads, or that no kernel makes, is copied. So is a result that is `placed` in memory.

    An array is allocated ahead of its producers only if its sizes are `early`.
    """
    found = (node for node in nodes if isinstance(node, Concatenate))
    joins = [node for node in found if node.axis or len(node.pieces) > heuristics.FEW_JOINED_ARRAYS]
    if not joins:
        return list(nodes)
    readers = collections.Counter([*outputs, *(operand for node in nodes for operand in node.operands)])
    places = {node.results[0]: place for place, node in enumerate(nodes) if _may_have_gaps(node)}
    runs: dict[Node, list[Node]] = {node: [node] for node in nodes}
    for join in joins:
        whole, copies, first = replace(join.result), Graph(), len(nodes)
        slices = tuple(replace(piece, strides="unit" if join.axis else "packed") for piece in join.pieces)
        is_early = _are_among([*whole.shape, *(piece.shape[join.axis] for piece in join.pieces)], early)
        for piece, slice in zip(join.pieces, slices):
            if is_early and piece in places and readers[piece] == join.pieces.count(piece) == 1:
                producer, first = nodes[places[piece]], min(first, places[piece])
                assert isinstance(producer, Compute)
                runs[producer] = [replace(producer, target=Access(slice, producer.target.subscripts))]
            else:
                copy_into(copies, slice, indices := everywhere(piece), Access(piece, indices))
        runs[join] = [*copies.nodes, Joined(join.result, whole, slices)]
        runs[nodes[first] if first < len(nodes) else join].insert(0, Reserve(whole, slices, join.axis))
    return _without_copies([node for run in runs.values() for node in run], outputs, placed)


def _may_have_gaps(node: Node) -> bool:
    """Whether its result can be a slice. A schedule that was given may count on a packed one."""
    return isinstance(node, Compute) and node.schedule is None and not node.target.is_scatter


def _without_copies(nodes: list[Node], outputs: Collection[Operand], placed: Collection[Operand]) -> list[Node]:
    """The first exact copy of a joined array takes over its memory."""
    wholes: dict[Operand, Operand] = {}
    taken: set[Operand] = set()
    slices = {slice for node in nodes if isinstance(node, Reserve) for slice in node.slices}
    for place, node in enumerate(nodes):
        if isinstance(node, Joined) and node.result not in outputs:
            wholes[node.result] = node.result
        elif isinstance(node, View) and node.source in wholes:
            wholes[node.result] = wholes[node.source]
        elif isinstance(node, Compute) and isinstance(value := node.value, Access) and value.operand in wholes:
            is_exact = value.subscripts == node.target.subscripts and is_packed(node.result)
            is_whole = all(a.root is b.root for a, b in zip(node.result.shape, value.operand.shape))
            is_free = wholes[value.operand] not in taken and node.result not in placed and node.result not in slices
            if is_exact and is_whole and is_free:
                taken.add(wholes[value.operand])
                nodes[place] = View(node.result, value.operand)
    return nodes
