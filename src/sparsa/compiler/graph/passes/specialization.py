"""Specialises programs on feature widths, up to a handful of them."""

from __future__ import annotations

from collections.abc import Collection

from sparsa import heuristics
from sparsa.compiler.graph.fingerprint import fingerprint
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.notation.expressions import Access, Operand, accesses, outer_reductions
from sparsa.compiler.notation.presence import deciding_dimensions
from sparsa.compiler.notation.sizes import Size

_SEEN: dict[str, set[tuple[int, ...]]] = {}


def _ids(graph: Graph) -> set[Operand]:
    computed = (node for node in graph.all_nodes() if isinstance(node, Compute))
    subscripts = (s for node in computed for access in accesses(node.value, node.target) for s in access.subscripts)
    checked = (node.subscript for node in graph.all_nodes() if isinstance(node, BoundsCheck))
    return {access.operand for access in accesses(*subscripts, *checked)}


def _widths(graph: Graph) -> list[Size]:
    """A width is a size that is only ever a later dimension of arrays, and the innermost of one.

    Beside a sparse tensor, so is the last dimension in any layout, and a short middle one, such as attention's heads.

    The first dimension of a matrix, the sparse dimensions of a tensor and those of ids vary from call to call.
    """
    found: dict[Size, None] = {}
    counts_rows, first, heads = set(), set(), set()
    has_patterns = any(operand.is_sparse for _, operand in graph.inputs) or any(
        isinstance(node, Compute) and accesses(*node.target.subscripts) for node in graph.nodes
    )
    for _, operand in graph.inputs:
        if operand.structure is not None:
            counts_rows |= {operand.shape[dimension].root for dimension in deciding_dimensions(operand.format)}
        if len(operand.shape) > 1:
            first.add(operand.shape[0].root)
            innermost = operand.order[-1] if operand.structure is None else len(operand.shape) - 1
            found[operand.shape[innermost].root] = None
            if has_patterns:
                found.update((size.root, None) for size in operand.shape[1:] if size.example <= heuristics.MOST_HEADS)
                found[operand.shape[-1].root] = None
            heads |= {
                size.root for size in operand.shape[1:-1] if has_patterns and size.example <= heuristics.MOST_HEADS
            }
    counts_rows |= first - heads  # each head may have a row of weights
    counts_rows |= {size.root for operand in _ids(graph) for size in operand.shape}
    return [
        size
        for size in found
        if size not in counts_rows and size.constant is None and 0 < size.example <= heuristics.WIDEST_SPECIALIZED
    ]


def _is_batch_free(node: Compute, access: Access) -> bool:
    return len(node.target.subscripts) > 1 and set(access.subscripts).isdisjoint(node.target.subscripts[:-1])


def _weight_sizes(graph: Graph, constants: Collection[Operand], weights: Collection[Operand]) -> list[Size]:
    """Both dimensions of a layer's weights are widths: a constant matrix in a dense product, or one marked as such."""
    nodes = (node for node in graph.all_nodes() if isinstance(node, Compute) and outer_reductions(node.value))
    dense = (node for node in nodes if not any(operand.is_sparse for operand in node.operands))
    read = ((node, a) for node in dense for a in accesses(node.value) if len(a.subscripts) == 2 and not a.is_scatter)
    # One that has the result's rows is a batch.
    found = [*weights, *(a.operand for node, a in read if a.operand in constants and _is_batch_free(node, a))]
    return [size.root for operand in found for size in operand.shape if size.constant is None and size.example]


def specialize_widths(
    graph: Graph, remember: bool = True, constants: Collection[Operand] = (), weights: Collection[Operand] = ()
) -> None:
    if widths := list(dict.fromkeys([*_widths(graph), *_weight_sizes(graph, constants, weights)])):
        seen, values = _SEEN.setdefault(fingerprint(graph), set()), tuple(size.example for size in widths)
        if values in seen or len(seen) < heuristics.MOST_SPECIALIZATIONS:
            if remember:
                seen.add(values)
            for size in widths:
                size.specialize()
            _specialize_derived(graph)


def _specialize_derived(graph: Graph) -> None:
    """What follows from widths alone is one too, such as that of two arrays side by side."""
    for size, _, operands in graph.size_rules:
        if isinstance(operands, tuple) and size.example > 0 and all(part.constant is not None for part in operands):
            size.specialize()
