"""Passes over the bodies of loops."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from sparsa.compiler.graph.callbacks import HostCallback
from sparsa.compiler.graph.nodes import Compute, Graph, Node, Scan
from sparsa.compiler.graph.views import View, copy
from sparsa.compiler.notation.expressions import Operand, outer_reductions, sparse_accesses


def rewrite_bodies(graph: Graph, rewrite: Callable[[Graph], None]) -> None:
    """Applies a pass to each loop's body, and then moves what is the same at every step to before the loop."""
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if isinstance(node, Scan):
            body, count = graph.nested(node.body), len(node.body.outputs)
            body.outputs += _invariant_reductions(node)  # so that they are not fused into work that varies
            rewrite(body)
            del body.outputs[count:]
            _store_outputs(body)
            node = replace(node, body=body)
            _hoist(graph, node)
        graph.nodes.append(node)


def _invariant_reductions(loop: Scan) -> Iterator[Operand]:
    """A dense product may be far larger than the pattern that samples it, so beside one it is left to fuse."""
    varying = {link.inner for link in loop.carries + loop.slices}
    samples = any(isinstance(node, Compute) and node.source for node in loop.body.nodes)
    for node in loop.body.nodes:
        if not varying.isdisjoint(node.operands):
            varying.update(node.results)
        elif isinstance(node, Compute) and outer_reductions(node.value):
            if not samples or len(node.result.shape) < 2 or sparse_accesses(node.value):
                yield node.result


def _store_outputs(body: Graph) -> None:
    """A kernel writes each output straight to where the loop wants it."""
    written = {node.result for node in body.nodes if isinstance(node, Compute)}
    body.outputs = [output if output in written else copy(body, output) for output in body.outputs]


def _hoist(graph: Graph, loop: Scan) -> None:
    body = loop.body
    varying = {*(link.inner for link in loop.carries + loop.slices)}
    made = {
        result for node in graph.nodes for result in node.results
    }  # a backward loop repeats the forward one's nodes
    nodes, body.nodes = body.nodes, []
    is_tied = any(node.writes for node in nodes)
    for node in nodes:
        stays = not varying.isdisjoint(node.operands) or not set(node.results).isdisjoint(body.outputs)
        if not (stays or _is_about_patterns(node)):
            # Any later node may use a size that only the loop finds. A check must not fail if no step runs.
            is_tied = is_tied or not varying.isdisjoint(body.measured)
            stays = is_tied = is_tied or (not isinstance(node, Compute | View) and graph.is_at_most(loop.steps, 0))
        if stays:
            body.nodes.append(node)
            varying.update(node.results)
        elif not (node.results and made.issuperset(node.results)):
            graph.nodes.append(node)
            made.update(node.results)


def _is_about_patterns(node: Node) -> bool:
    return (isinstance(node, HostCallback) and node.is_cached) or (
        isinstance(node, View) and not node.result.has_values
    )
