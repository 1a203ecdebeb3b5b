"""Copies, and views that see packed values in another shape or on a pattern."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparsa.compiler.formats.format import dense_format
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Backward, Compute, Graph, Node, names_of
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Apply,
    DType,
    Expression,
    Extent,
    Index,
    Number,
    Operand,
    apply,
    array_operand,
    cast,
    everywhere,
)
from sparsa.compiler.notation.internal_functions import WINDOW
from sparsa.compiler.notation.presence import masked, pattern_root
from sparsa.compiler.notation.promotion import promote
from sparsa.compiler.notation.sizes import Size, constant_size


@dataclass(frozen=True, eq=False)
class View(Node):
    """The source's packed values, seen in another shape or on another operand's pattern. Nothing runs."""

    result: Operand
    source: Operand

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        return (self.source, self.result.pattern_owner[0]) if self.result.pattern_owner else (self.source,)

    def pull_back(self, backward: Backward, cotangents: Sequence[Operand | None]) -> None:
        graph, result, given = backward.graph, self.result, cotangents[0] or self.result
        given = given if result.is_sparse else densified(graph, given)
        if result.structure is not None and (given.structure, given.format) != (result.structure, result.format):
            indices = everywhere(result)
            given = define(graph, indices, masked(Access(result, indices), Access(given, indices)))
        is_array = self.source.structure is None
        backward.add(
            self.source,
            reshaped(graph, given, self.source.shape) if is_array else on_pattern(graph, given, self.source),
        )

    def describe(self) -> str:
        return f"{self.result.name} = view({self.source.name})"


@dataclass(frozen=True, eq=False)
class Concatenate(Node):
    """Packed arrays of one dtype, end to end along an axis."""

    result: Operand
    pieces: tuple[Operand, ...]
    axis: int = 0

    def pull_back(self, backward: Backward, cotangents: Sequence[Operand | None]) -> None:
        given, axis = densified(backward.graph, cotangents[0] or self.result), self.axis
        for piece, start in zip(self.pieces, _ends(backward.graph, self.pieces[:-1], axis)):
            indices = everywhere(piece)
            place = *indices[:axis], apply("add", indices[axis], Extent(start)), *indices[axis + 1 :]
            backward.contribute(Access(piece, indices), Access(given, place), indices)

    def as_compute(self, graph: Graph) -> None:
        """Adds a node that makes the same result as one expression."""
        indices, ends = everywhere(self.result), _ends(graph, self.pieces, self.axis)
        copy_into(graph, self.result, indices, from_pieces(graph, self.pieces, ends, indices, self.axis))

    def describe(self) -> str:
        return f"{self.result.name} = concatenate({names_of(self.pieces)}{f', axis={self.axis}' * bool(self.axis)})"


def _ends(graph: Graph, pieces: Sequence[Operand], axis: int) -> list[Size]:
    """Zero, and then where each piece ends."""
    lengths = (piece.shape[axis] for piece in pieces)
    return [constant_size(0), *itertools.accumulate(lengths, functools.partial(graph.derived, "add"))]


def concatenated(graph: Graph, pieces: Sequence[Operand], axis: int = 0) -> Operand:
    if len(pieces) == 1:
        return pieces[0]
    dtype, shape = promote(*(piece.dtype for piece in pieces)), pieces[0].shape
    shape = *shape[:axis], _ends(graph, pieces, axis)[-1], *shape[axis + 1 :]
    result = array_operand(graph.fresh_name(), dtype, shape)
    graph.nodes.append(Concatenate(result, tuple(densified(graph, piece, dtype) for piece in pieces), axis))
    return result


def size_value(size: Size) -> Expression:
    return Extent(size) if size.constant is None else Number(INDEX_DTYPE, size.constant)


def from_pieces(
    graph: Graph,
    pieces: Sequence[Operand],
    ends: Sequence[Size],
    indices: Sequence[Index],
    axis: int,
    dtype: DType | None = None,
) -> Expression:
    """An element of a concatenation, which picks its piece. Subscripts are clamped, so every read is in range."""
    dtype = pieces[0].dtype if dtype is None else dtype
    value: Expression = Number(dtype, 0)
    for piece, start, stop in reversed(list(zip(pieces, ends, ends[1:]))):
        if not graph.is_at_most(length := piece.shape[axis], 0):
            shifted = apply("subtract", indices[axis], size_value(start))
            place: list[Expression] = [*indices]
            place[axis] = Apply(INDEX_DTYPE, WINDOW, (shifted, size_value(length)))
            is_within = apply("less", indices[axis], size_value(stop))
            value = apply("where", is_within, cast(Access(piece, tuple(place)), dtype), value)
    return value


def is_packed(operand: Operand) -> bool:
    """Whether it is a plain array in C order."""
    plain = operand.structure is None and not operand.by_value
    return plain and operand.strides == "packed" and operand.order == tuple(range(len(operand.shape)))


def densified(graph: Graph, operand: Operand, dtype: DType | None = None) -> Operand:
    """As a packed array, and in this dtype if one is given."""
    dtype, indices = operand.dtype if dtype is None else dtype, everywhere(operand)
    if is_packed(operand) and dtype == operand.dtype:
        return operand
    return define(graph, indices, cast(Access(operand, indices), dtype), format=dense_format(range(len(indices))))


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


def copy_into(graph: Graph, result: Operand, indices: tuple[Index, ...], element: Expression) -> None:
    """Makes a plain array that later nodes already read, as a copy of these elements."""
    known, graph.known = graph.known, {}
    define(graph, indices, element)
    graph.known, node = known, graph.nodes[-1]
    assert isinstance(node, Compute)
    graph.nodes[-1] = replace(node, target=Access(result, indices))


def set_outputs(graph: Graph, operands: Sequence[Operand]) -> None:
    """No output shares its memory with an argument or with another output."""
    graph.outputs = []
    for operand in operands:
        is_shared = operand in graph.outputs or any(operand is given for _, given in graph.inputs)
        graph.outputs.append(copy(graph, operand, name=graph.fresh_name()) if is_shared else operand)


def reshaped(graph: Graph, source: Operand, shape: Sequence[Size]) -> Operand:
    """The values of an array in C order, or the stored values of a tensor, as an array of this shape."""
    if source.structure is None:
        source = densified(graph, source)
    elif not source.has_values:
        source = copy(graph, source)
    result = array_operand(graph.fresh_name(), source.dtype, tuple(shape))
    graph.nodes.append(View(result, source))
    return result


def on_pattern(graph: Graph, stored: Operand, like: Operand, has_values: bool = True) -> Operand:
    """A tensor with the pattern of `like`, whose stored values are those of a packed array."""
    indices = everywhere(like)
    root = pattern_root(Access(like, indices))
    owner = root.operand, tuple(map(indices.index, root.indices))
    result = replace(
        like,
        name=graph.fresh_name(),
        dtype=stored.dtype if has_values else np.dtype(np.float64),
        has_values=has_values,
        pattern_owner=owner,
    )
    graph.nodes.append(View(result, stored))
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


def viewed(graph: Graph, operands: Iterable[Operand]) -> list[Operand]:
    """For each operand, the one whose memory it is."""
    sources: dict[Operand, Operand] = {}
    for node in graph.nodes:
        if isinstance(node, View):
            sources[node.result] = sources.get(node.source, node.source)
    return [sources.get(operand, operand) for operand in operands]


def store_views(graph: Graph) -> None:
    """An output must own its memory, so a view is copied unless it is the only output in what a kernel wrote."""
    written, sources = {node.result for node in graph.nodes if isinstance(node, Compute)}, viewed(graph, graph.outputs)
    for number, (output, source) in enumerate(zip(list(graph.outputs), sources)):
        is_sole = source in written and sources.count(source) == 1 and source not in graph.destinations
        if source is not output and not (is_sole and output.has_values):
            graph.outputs[number] = copy(graph, output)
