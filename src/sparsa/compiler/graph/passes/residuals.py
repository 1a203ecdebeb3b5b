"""Cuts a graph that gives results and their gradients into a forward and a backward program.

The graph has been fused as a whole, so it stores only what is dear to compute again: reductions, such as a row's sum of
exponentials, and what is read often. Those of the forward pass that the backward pass reads are its *residuals*.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from sparsa.compiler.graph.callbacks import HostCallback
from sparsa.compiler.graph.extraction import SizeSource, depending_on, extract, needed_by
from sparsa.compiler.graph.nodes import Compute, Graph, Node
from sparsa.compiler.graph.passes.batch_loops import leading_batch
from sparsa.compiler.graph.passes.prelude import REPEATED, prelude_nodes
from sparsa.compiler.graph.passes.tiling import tiled_tensor
from sparsa.compiler.graph.places import Coordinates
from sparsa.compiler.graph.views import View, copy, viewed
from sparsa.compiler.notation.expressions import Operand, accesses, outer_reductions
from sparsa.storage.pattern import Pattern


class Passes(NamedTuple):
    """`forward` gives its results and then the residuals.

    `backward` takes the forward `arguments` at these places, the residuals, the cotangents and then the `sizes`.
    """

    forward: Graph
    backward: Graph
    arguments: list[int]
    sizes: tuple[SizeSource, ...]


def split_passes(
    graph: Graph, result_count: int, cotangents: Sequence[Operand], patterns: Sequence[Pattern]
) -> Passes | None:
    """The graph's outputs are so many results, and then the gradients. None if there is nothing to keep."""
    results, gradients = graph.outputs[:result_count], graph.outputs[result_count:]
    dependent = depending_on(graph.nodes, cotangents)
    later = {node for node in graph.nodes if dependent.intersection(node.operands)}
    checks = [node for node in graph.nodes if node.is_needed and node not in later]
    prelude = prelude_nodes(graph)
    wanted = [*results, *(operand for node in (*checks, *prelude) for operand in node.operands)]
    early = {*needed_by(graph.nodes, wanted), *checks, *prelude}
    kept = {r for node in early if node in prelude or _is_worth_keeping(node) for r in node.results}
    kept -= {result for node in early if isinstance(node, REPEATED) for result in node.results}
    if batches := [node for node in early if leading_batch(node)]:  # a value for each entry and each head is too much
        kept -= {
            r for r in kept if any(r.structure is node.results[0].structure for node in batches) and len(r.shape) > 2
        }
    if tiled := tiled_tensor(graph, patterns):  # values in tiles never leave a program
        kept -= {result for result in kept if result.structure is tiled[0].structure}
    back = needed_by(graph.nodes, [*gradients, *graph.measured, *(o for n in later for o in n.operands)], kept)
    back = _recomputing_late([node for node in graph.nodes if node in later or node in back], later)
    read, made = Graph(nodes=back, outputs=gradients).reads(), {result for node in back for result in node.results}
    residuals = [operand for operand in read if operand in kept and operand not in made]
    inputs = [(place, operand) for place, operand in graph.inputs if operand in read or operand.structure]
    inputs = [(place, operand) for place, operand in inputs if operand not in cotangents]
    if not residuals or any(isinstance(node, Compute) and node.assembles for node in early):
        return None
    if not (found := extract(graph, [*(operand for _, operand in inputs), *residuals, *cotangents], back, gradients)):
        return None
    backward, sizes = found
    backward.supplied, backward.measured = residuals, list(graph.measured)

    forward = graph.fork()
    forward.nodes = [node for node in graph.nodes if node in early or set(node.results) & set(graph.measured)]
    forward.inputs = [(place, operand) for place, operand in graph.inputs if operand not in cotangents]
    forward.argument_count -= len(cotangents)
    # The caller may change a result in place, so one that the backward pass reads is given as a copy.
    shared = zip(results, viewed(graph, results))
    own = [copy(forward, result, name=graph.fresh_name()) if base in residuals else result for result, base in shared]
    forward.outputs, forward.internal = [*own, *residuals], residuals
    places = [at for place, operand in inputs for at in range(place, place + (2 if operand.structure else 1))]
    return Passes(forward, backward, places, sizes)


def _recomputing_late(nodes: Sequence[Node], later: Container[Node]) -> list[Node]:
    """The forward pass's kernels run again just before their first reader, so one layer is held at a time."""
    ordered: list[Node] = []
    waiting: list[Node] = []
    for node in nodes:
        if isinstance(node, Compute | View) and node not in later and not node.results[0].structure:
            waiting.append(node)
            continue
        needed = needed_by(waiting, node.operands)
        ordered, waiting = [*ordered, *needed, node], [other for other in waiting if other not in needed]
    return ordered + waiting


def _is_worth_keeping(node: Node) -> bool:
    """Elementwise work on what is gathered gives a value for each edge, which would outweigh all else that is kept.

    Work on patterns is looked up again, or has to be done again to give the pattern.
    """
    if isinstance(node, Compute):
        gathers = any(accesses(*access.subscripts) for access in accesses(node.value))
        return not gathers or bool(outer_reductions(node.value)) or len(node.result.shape) < 2
    return not isinstance(node, HostCallback | Coordinates) and all(r.structure is None for r in node.results)
