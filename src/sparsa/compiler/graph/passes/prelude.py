"""Splits off the work that depends only on ids, such as sorting them, so that its results can be kept between calls."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from sparsa.compiler.graph.callbacks import HostCallback
from sparsa.compiler.graph.extraction import Sizes, SizeSource, extract, needed_by, sizes_in
from sparsa.compiler.graph.grouping import Bags, Compress, GroupBy, Offsets
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.graph.nodes import Compute, Graph, Node
from sparsa.compiler.graph.places import Coordinates
from sparsa.compiler.graph.views import Concatenate, View, viewed
from sparsa.compiler.notation.expressions import Operand

_PURE = Compute, View, Concatenate, GroupBy, Compress, Offsets, Coordinates, BoundsCheck, Bags
# Their results are no arrays of their own, and cost next to nothing, so each program that needs one has the node.
REPEATED = View, Bags


@dataclass(frozen=True, eq=False)
class Prelude(HostCallback):
    """The `body` takes the inputs and the `sizes`. It runs before the call, unless it has run on equal ones before."""

    is_cached, label = True, "prelude"

    body: Graph
    sizes: tuple[SizeSource, ...]


def id_inputs_of(graph: Graph, operands: Iterable[Operand]) -> list[Operand] | None:
    """The inputs that these are computed from. None unless those are all integers, or only patterns are read."""
    nodes, operands = needed_by(graph.nodes, operands := list(operands)), set(operands)
    patterns = {node.pattern for node in nodes if isinstance(node, Coordinates)}
    operands.update(operand for node in nodes if not isinstance(node, Coordinates) for operand in node.operands)
    found = [operand for _, operand in graph.inputs if operand in operands or operand in patterns]
    are_ids = all(o.dtype.kind in "biu" and o.structure is None for o in found if o in operands)
    return found if are_ids and set(nodes) <= set(fixed_by(graph, found)) else None


def fixed_by(graph: Graph, inputs: Iterable[Operand]) -> list[Node]:
    """The nodes that depend on nothing but sizes, these arrays, and the patterns of these tensors."""
    patterns, sizes, found = set(inputs), Sizes(graph), list[Node]()
    known = {operand for operand in patterns if operand.structure is None or not operand.has_values}
    structures, bound = {operand.structure for operand in patterns}, set(sizes_in(list(patterns)))
    for node in graph.nodes:
        is_fixed = known.issuperset(node.operands) or (isinstance(node, Coordinates) and node.pattern in patterns)
        if not (isinstance(node, _PURE) and is_fixed) or (isinstance(node, Compute) and node.result.structure):
            continue
        own = structures | {result.structure for result in node.results}
        if all(sizes.derivation(size, bound, own) is not None for size in set(sizes_in(node))):
            found.append(node)
            known.update(node.results)
            structures = own
    return found


def prelude_nodes(graph: Graph) -> list[Node]:
    """Those that the ids decide, with what they need. What a user gets back is not among them: it may be changed."""
    if not graph.id_inputs:
        return []
    decided, outputs = set(graph.id_inputs), set(viewed(graph, set(graph.outputs) - set(graph.internal)))
    fixed, excluded = [], set[Operand]()
    for node in fixed_by(graph, graph.id_inputs):
        if excluded.intersection(node.operands) or any(r in outputs and r.has_values for r in node.results):
            excluded.update(node.results)
        else:
            fixed.append(node)
            decided.update(node.results if decided.intersection(node.operands) else ())
    needed = set(needed_by(fixed, (o for node in fixed if decided.intersection(node.operands) for o in node.operands)))
    return [node for node in fixed if node in needed or decided.intersection(node.operands)]


def split_off_prelude(graph: Graph) -> None:
    early = prelude_nodes(graph)
    if not any(isinstance(node, GroupBy) for node in early):
        return
    rest = graph.fork()
    rest.nodes = [node for node in graph.nodes if node not in early or isinstance(node, REPEATED)]
    rest.drop_dead_nodes()
    read = {*rest.reads(), *rest.measured}
    outputs = [r for node in early if not isinstance(node, REPEATED) for r in node.results if r in read]
    body = Graph(nodes=early, outputs=outputs)
    body.drop_dead_nodes()
    inputs = [operand for operand in dict.fromkeys(graph.id_inputs) if operand in body.reads()]
    if outputs and inputs and (found := extract(graph, inputs, body.nodes, outputs)):
        graph.nodes = [Prelude(tuple(outputs), tuple(inputs), *found), *rest.nodes]
