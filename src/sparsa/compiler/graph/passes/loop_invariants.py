"""Passes over the bodies of loops, and over branches."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from sparsa.compiler.graph.callbacks import HostCallback
from sparsa.compiler.graph.extraction import sizes_in
from sparsa.compiler.graph.format_changes import Convert
from sparsa.compiler.graph.nodes import Compute, Cond, ControlFlow, Graph, Node, Scan
from sparsa.compiler.graph.views import View, copy
from sparsa.compiler.notation.expressions import Operand, outer_reductions, sparse_accesses


def rewrite_bodies(graph: Graph, rewrite: Callable[[Graph], None]) -> None:
    """Applies a pass to each body, and then moves what is the same at every step to before the loop.

    Only work on patterns leaves a branch, since that is done once for all calls.
    """
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if isinstance(node, Scan):
            body, count = graph.nested(node.body), len(node.body.outputs)
            body.outputs += _invariant_reductions(node)  # so that they are not fused into work that varies
            rewrite(body)
            del body.outputs[count:]
            _store_outputs(body)
            node = _hoist(graph, replace(node, body=body))
        elif isinstance(node, Cond):
            node = node.with_bodies(map(graph.nested, node.branches))
            for branch in node.branches:
                rewrite(branch)
                _add_new(graph, _take_invariants(node, branch, lambda _: False))
        graph.nodes.append(node)


def _invariant_reductions(loop: Scan) -> Iterator[Operand]:
    """A dense product may be far larger than the pattern that samples it, so beside one it is left to fuse."""
    varying = set(loop.parameters)
    samples = any(isinstance(node, Compute) and node.source for node in loop.body.nodes)
    for node in loop.body.nodes:
        if not varying.isdisjoint(node.operands):
            varying.update(node.results)
        elif isinstance(node, Compute) and outer_reductions(node.value):
            if not samples or len(node.result.shape) < 2 or sparse_accesses(node.value):
                yield node.result


def _store_outputs(body: Graph) -> None:
    """A kernel writes each dense output straight to where the loop wants it."""
    written = {node.result for node in body.nodes if isinstance(node, Compute)}
    body.outputs = [output if output in written or output.is_sparse else copy(body, output) for output in body.outputs]


def _hoist(graph: Graph, loop: Scan) -> Node:
    """A check must not fail if no step runs. So before a loop with a condition, it stands in a branch on that."""
    is_counted = loop.stop is None and loop.steps.root not in sizes_in([*graph.measured])

    def may_move(node: Node) -> bool:
        return not _may_fail(node) or bool(loop.stop) or (is_counted and not graph.is_at_most(loop.steps, 0))

    moved = _take_invariants(loop, loop.body, may_move)
    first_check = next((place for place, node in enumerate(moved) if _may_fail(node)), len(moved))
    if loop.stop is None or first_check == len(moved):
        _add_new(graph, moved)
        return loop
    _add_new(graph, moved[:first_check])
    skipped, entered = graph.nested(), graph.nested()
    if len(loop.results) > len(loop.carries):  # the branch that skips it has no stacks to give
        loop.body.nodes[:0] = moved[first_check:]
        return loop
    skipped.outputs = [link.outer for link in loop.carries]
    entered.nodes, entered.outputs = [*moved[first_check:], loop], list(loop.results)
    branch = Cond(loop.stop.outer, (skipped, entered), loop.results)
    _add_new(graph, _take_invariants(branch, entered, lambda _: False))
    return branch


def _take_invariants(flow: ControlFlow, body: Graph, may_move: Callable[[Node], bool]) -> list[Node]:
    """Takes out of a body the nodes that could run before it: the work on patterns, and what else `may_move`."""
    varying, moved = set(flow.parameters), []
    nodes, body.nodes = body.nodes, []
    is_tied = any(node.writes for node in nodes)
    for node in nodes:
        stays = not varying.isdisjoint(node.operands) or not set(node.results).isdisjoint(body.outputs)
        stays |= isinstance(node, Compute) and node.carries is not None
        if not (stays or _is_about_patterns(node)):
            # It may use a size that only the body finds, or ids whose check has stayed.
            is_unsized = not varying.isdisjoint(body.measured) and not _is_sized_by_operands(node)
            stays = is_tied = is_tied or (is_unsized and _may_fail(node)) or (not is_unsized and not may_move(node))
            stays |= is_unsized
        if stays:
            body.nodes.append(node)
            varying.update(node.results)
        else:
            moved.append(node)
    return moved


def _add_new(graph: Graph, nodes: list[Node]) -> None:
    """A backward loop repeats the forward one's nodes."""
    made = {result for node in graph.nodes for result in node.results}
    for node in nodes:
        if not (node.results and made.issuperset(node.results)):
            graph.nodes.append(node)
            made.update(node.results)


def _is_sized_by_operands(node: Node) -> bool:
    return {size for size in sizes_in(node) if size.constant is None} <= set(sizes_in(node.operands))


def _may_fail(node: Node) -> bool:
    return not (isinstance(node, Compute | View | Convert) or _is_about_patterns(node))


def _is_about_patterns(node: Node) -> bool:
    return (isinstance(node, HostCallback) and node.is_cached) or (
        isinstance(node, View) and not node.result.has_values
    )
