"""Moves batch dimensions out of the loops over a pattern, into a loop around all the kernels that share them.

A sparse temporary keeps its dense dimensions innermost. If the arrays that it is made from keep them outermost, as
attention's do with their batch and heads, each entry would read one row from every head. One head at a time reads far
less.
"""

from __future__ import annotations

from collections.abc import Sequence

from sparsa.compiler.formats.format import dense_format
from sparsa.compiler.graph.extraction import depending_on
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Compute, Graph, Link, Node, Scan
from sparsa.compiler.graph.passes.fusion import fuse
from sparsa.compiler.graph.views import View, copy_into, densified, is_packed, reshaped, set_outputs
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Index,
    Operand,
    Previous,
    accesses,
    array_operand,
    everywhere,
    map_children,
    subexpressions,
)
from sparsa.compiler.notation.presence import deciding_indices
from sparsa.compiler.notation.sizes import Size


def leading_batch(node: Node) -> tuple[Size, ...]:
    """The dense dimensions of a sparse result with which an array that it reads begins, before that array's rows."""
    if not isinstance(node, Compute) or node.source is None or node.schedule is not None:
        return ()
    deciding = deciding_indices(node.source)
    for access in (access for access in accesses(node.value) if not (access.operand.structure or access.is_scatter)):
        stored = [access.indices[dimension] for dimension in access.operand.order]
        count = next((number for number, index in enumerate(stored[:-1]) if index in deciding), 0)
        if count and set(stored[:count]) <= set(node.target.indices):
            return tuple(index.extent.root for index in stored[:count])
    return ()


def hoist_batches(graph: Graph) -> None:
    tried = set[Node]()
    while first := next((node for node in graph.nodes if node not in tried and leading_batch(node)), None):
        tried.add(first)
        batch = leading_batch(first)
        for count in range(len(batch), 0, -1):
            if members := _members(graph, first, batch[:count]):
                _hoist(graph, members, batch[:count])
                break


def _axes(operand: Operand, batch: Sequence[Size]) -> list[int]:
    """Its dimensions that are the batch's, in the batch's order."""
    return [axis for size in batch for axis, own in enumerate(operand.shape) if own.root is size]


def _is_batched(node: Node, batch: Sequence[Size]) -> bool:
    """Whether it does the same to each item of the batch, and each operand has all of those dimensions or none."""
    if not isinstance(node, Compute) or node.schedule is not None or node.assembles or node.target.is_scatter:
        return False
    own = [node.target.indices[axis] for axis in _axes(node.result, batch)]
    if [index.extent.root for index in own] != [*batch] or len(set(batch)) < len(batch):
        return False
    for access in accesses(node.value):
        if (axes := _axes(access.operand, batch)) and [access.subscripts[axis] for axis in axes] != own:
            return False
    rest = _without(node.value, batch, {})
    return not any(isinstance(part, Previous) or part in own for part in subexpressions(rest))


def _without(value: Expression, batch: Sequence[Size], items: dict[Operand, Operand]) -> Expression:
    if isinstance(value, Access) and (axes := _axes(value.operand, batch)):
        kept = tuple(subscript for axis, subscript in enumerate(value.subscripts) if axis not in axes)
        value = Access(items.get(value.operand, value.operand), kept)
    return map_children(value, lambda child: _without(child, batch, items))


def _members(graph: Graph, first: Node, batch: Sequence[Size]) -> list[Compute] | None:
    """The nodes that sparse temporaries tie to the first, and those between them. None if they cannot make a loop."""
    tied, members = set(first.results), list[Compute]()
    while True:
        found = [node for node in graph.nodes if tied.intersection((*node.operands, *node.results))]
        after = depending_on(graph.nodes, (result for node in found for result in node.results))
        before = {operand for node in found for operand in node.operands}
        for node in reversed(graph.nodes):
            before.update(node.operands if before.intersection(node.results) else ())
        between = {n for n in graph.nodes if after.intersection(n.operands) and before.intersection(n.results)}
        found = [node for node in graph.nodes if node in between or node in found]
        batched = [node for node in found if isinstance(node, Compute) and _is_batched(node, batch)]
        if len(batched) < len(found):
            return None
        if batched == members:
            break
        members = batched
        tied |= {o for node in members for o in (node.result, *node.operands) if o.structure and _axes(o, batch)}
    is_closed = tied <= {node.result for node in members} and tied.isdisjoint([*graph.outputs, *graph.measured])
    return (
        members
        if is_closed and not any(node.writes for node in graph.nodes[: graph.nodes.index(members[-1])])
        else None
    )


def _batch_first(operand: Operand, batch: Sequence[Size]) -> tuple[tuple[Index, ...], list[Index]]:
    """Indices for its dimensions, and the same with the batch's first."""
    indices, axes = everywhere(operand), _axes(operand, batch)
    return indices, [*(indices[axis] for axis in axes), *(i for axis, i in enumerate(indices) if axis not in axes)]


def _hoist(graph: Graph, members: Sequence[Compute], batch: Sequence[Size]) -> None:
    """What reads the members' results moves behind the loop."""
    made = {node.result for node in members}
    behind, dependent = list[Node](), set(made)
    for number, node in enumerate(graph.nodes):
        if node not in members and (dependent.intersection(node.operands) or number > graph.nodes.index(members[-1])):
            behind.append(node)
            dependent.update(node.results)
    graph.nodes, graph.known = [node for node in graph.nodes if node not in members and node not in behind], {}
    steps, items, slices = graph.product(batch), dict[Operand, Operand](), []
    for operand in dict.fromkeys(o for node in members for o in node.operands if o not in made and _axes(o, batch)):
        indices, moved = _batch_first(operand, batch)
        whole = operand if moved == [*indices] else define(graph, moved, Access(operand, indices))
        items[operand] = array_operand(operand.name, operand.dtype, whole.shape[len(batch) :])
        slices.append(Link(reshaped(graph, densified(graph, whole), [steps, *items[operand].shape]), items[operand]))
    body = graph.nested()
    body.known = {}
    for node in members:
        own = [index for index in node.target.indices if index.extent.root not in batch]
        format = None if node.source else dense_format(range(len(own)))
        items[node.result] = define(body, own, _without(node.value, batch, items), name=node.result.name, format=format)
    read = {*graph.outputs, *(operand for node in behind for operand in node.operands)}
    results = [node.result for node in members if node.result in read]
    set_outputs(body, [items[result] for result in results])
    fuse(body)
    stacks = [array_operand(graph.fresh_name(), result.dtype, (steps, *items[result].shape)) for result in results]
    graph.nodes.append(Scan(body, (), tuple(slices), tuple(stacks), steps, False))
    for result, stack in zip(results, stacks):
        indices, moved = _batch_first(result, batch)
        if moved == [*indices] and is_packed(result):
            graph.nodes.append(View(result, stack))
            continue
        copy_into(graph, result, indices, Access(reshaped(graph, stack, [i.extent for i in moved]), tuple(moved)))
    graph.nodes += behind
