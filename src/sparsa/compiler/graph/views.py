"""Copies, and views that see packed values in another shape or on a pattern."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparsa.compiler.formats.format import dense_format
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Compute, Graph, View
from sparsa.compiler.notation.expressions import Access, Index, Operand, array_operand
from sparsa.compiler.notation.presence import masked, pattern_root
from sparsa.compiler.notation.sizes import Size

_LETTERS = "ijklmnpqrsuvwxyz"


def indices_for(sizes: Sequence[Size]) -> tuple[Index, ...]:
    return tuple(Index(_LETTERS[number % len(_LETTERS)], size) for number, size in enumerate(sizes))


def everywhere(operand: Operand) -> tuple[Index, ...]:
    return indices_for(operand.shape)


def is_packed(operand: Operand) -> bool:
    """Whether it is a plain array in C order."""
    plain = operand.structure is None and not operand.by_value
    return plain and operand.strides == "packed" and operand.order == tuple(range(len(operand.shape)))


def densified(graph: Graph, operand: Operand) -> Operand:
    if is_packed(operand):
        return operand
    indices = everywhere(operand)
    return define(graph, indices, Access(operand, indices), format=dense_format(range(len(indices))))


def copy(graph: Graph, operand: Operand, differentiable: bool = True, name: str | None = None) -> Operand:
    """A copy that is distinct from every other. Fusion removes it unless it is an output."""
    indices, known = everywhere(operand), graph.known
    graph.known = {}
    result = define(graph, indices, Access(operand, indices), name=name or operand.name)
    graph.known = known
    node = graph.nodes[-1]
    assert isinstance(node, Compute)
    graph.nodes[-1] = replace(node, differentiable=differentiable)
    return result


def set_outputs(graph: Graph, operands: Sequence[Operand]) -> None:
    """No output shares its memory with an argument or with another output."""
    graph.outputs = []
    for operand in operands:
        is_shared = operand in graph.outputs or any(operand is given for _, given in graph.inputs)
        graph.outputs.append(copy(graph, operand, name=graph.fresh_name()) if is_shared else operand)


def reshaped(graph: Graph, source: Operand, shape: Sequence[Size]) -> Operand:
    """The values of an array in C order, or the slots of a tensor, as an array of this shape."""
    if source.structure is None:
        source = densified(graph, source)
    elif not source.has_values:
        source = copy(graph, source)
    result = array_operand(graph.fresh_name(), source.dtype, tuple(shape))
    graph.nodes.append(View(result, source))
    return result


def on_pattern(graph: Graph, slots: Operand, like: Operand, has_values: bool = True) -> Operand:
    """A tensor with the pattern of `like`, whose slots are those of a packed array."""
    indices = everywhere(like)
    root = pattern_root(Access(like, indices))
    owner = root.operand, tuple(map(indices.index, root.indices))
    result = replace(
        like,
        name=graph.fresh_name(),
        dtype=slots.dtype if has_values else np.dtype(np.float64),
        has_values=has_values,
        pattern_owner=owner,
    )
    graph.nodes.append(View(result, slots))
    return result


def pattern_of(graph: Graph, operand: Operand) -> Operand:
    """An operand with the same pattern, which does not wait for these values or keep them alive."""
    root = pattern_root(Access(operand, indices := everywhere(operand)))
    if operand in graph.supplied and all(root.operand is not given for _, given in graph.inputs):
        return operand
    if root.subscripts == indices:
        return root.operand
    if (key := ("pattern", operand.pattern_owner, *(size.root for size in operand.shape))) not in graph.known:
        graph.known[key] = on_pattern(graph, root.operand, operand, has_values=False)
    bare: Operand = graph.known[key]
    return bare


def view_like(graph: Graph, cotangent: Operand, viewed: Operand, source: Operand) -> Operand:
    """Undoes a view: the cotangent of `viewed`, in the form of its source."""
    if viewed.structure is not None and (cotangent.structure, cotangent.format) != (viewed.structure, viewed.format):
        indices = everywhere(viewed)
        cotangent = define(graph, indices, masked(Access(viewed, indices), Access(cotangent, indices)))
    return (
        reshaped(graph, cotangent, source.shape) if source.structure is None else on_pattern(graph, cotangent, source)
    )


def store_views(graph: Graph) -> None:
    """An output must own its memory, so a view is copied."""
    views = {node.result for node in graph.nodes if isinstance(node, View)}
    graph.outputs = [copy(graph, output) if output in views else output for output in graph.outputs]
