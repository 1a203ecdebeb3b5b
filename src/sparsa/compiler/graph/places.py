"""Numbers the entries of a pattern, or the points of some indices, by one index: their *place*.

An expression over them then reads only plain arrays, so it can be evaluated at the places in any order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparsa.compiler.formats.format import AnyFormat, Format, is_plain, parts_of
from sparsa.compiler.formats.levels import Compressed, Dense, Fixed, Singleton
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Graph, Node, SizeRule
from sparsa.compiler.graph.views import View, is_packed, reshaped
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Apply,
    Cast,
    Expression,
    Extent,
    Index,
    Number,
    Operand,
    accesses,
    apply,
    array_operand,
    cast,
    free_indices,
    outer_reductions,
    sparse_accesses,
    substitute,
    unmasked,
)
from sparsa.compiler.notation.internal_functions import QUOTIENT
from sparsa.compiler.notation.notation_printer import anonymous
from sparsa.compiler.notation.presence import deciding_depth, deciding_indices, footprint
from sparsa.compiler.notation.sizes import Size


@dataclass(frozen=True, eq=False)
class Coordinates(Node):
    """For each position of a pattern's last sparse level, its coordinate at the level `depth`."""

    result: Operand
    pattern: Operand
    depth: int

    def describe(self) -> str:
        return f"{self.result.name} = coordinates of {self.pattern.name} at level {self.depth}"


class EntryValues(View):
    """A tensor's values, with a row for each place. A step in place may read it, so a copy under it must stay one."""

    skips_copies = False


def has_places(format: AnyFormat, may_be_padded: bool = False) -> bool:
    """Whether the positions of its last sparse level are its entries, row after row.

    If it `may_be_padded`, that level can also have positions whose coordinate is negative.
    """
    if not (isinstance(format, Format) and is_plain(format)):
        return False
    *upper, last = format.levels
    is_padded = may_be_padded and isinstance(last, Fixed) and last.is_contiguous and last.index_dtype.kind == "i"
    exact = upper if is_padded else format.levels
    return all(level.is_contiguous and level.is_sorted and not level.has_padding for level in exact)


def can_assemble(format: AnyFormat) -> bool:
    """Whether sorted keys give its levels as they are."""
    if not (isinstance(format, Format) and is_plain(format) and format.levels):
        return False
    first, *others = format.levels
    is_listed = all(type(level) in (Compressed, Singleton) and level.index is None for level in others)
    return is_listed and first.index is None and (type(first) is Compressed or (first == Dense() and bool(others)))


def position_count(graph: Graph, operand: Operand, example: int | None = None) -> Size:
    """Of the last level that decides which entries are stored."""
    assert operand.structure is not None
    if operand.structure.is_bags:
        return operand.shape[-1]
    if (key := ("places", operand.structure)) not in graph.known:
        known = graph.examples.get(operand.structure)
        graph.known[key] = Size(
            known.value_count if known else operand.shape[0].example if example is None else example
        )
        graph.size_rules.append(SizeRule(graph.known[key], "positions", operand.structure))
    size: Size = graph.known[key]
    return size


def coordinates(graph: Graph, operand: Operand, depth: int) -> Operand:
    if (key := ("coordinates", operand.structure, depth)) not in graph.known:
        (format,) = parts_of(operand.format)
        level, extent = format.levels[depth], operand.shape[format.coordinates[depth].base.dimension]
        dtype = (
            level.index_dtype
            if level.stores_coordinates
            else np.dtype("i4" if graph.is_at_most(extent, 2**31 - 1) else "i8")
        )
        graph.known[key] = array_operand(f"{operand.name}.level{depth}", dtype, (position_count(graph, operand),))
        graph.nodes.append(Coordinates(graph.known[key], operand, depth))
    result: Operand = graph.known[key]
    return result


class Places:
    """`indices` start with the pattern's deciding ones, if there is a pattern. `place` runs over all their points."""

    def __init__(self, graph: Graph, indices: Sequence[Index], pattern: Access | None) -> None:
        self.graph, self.indices, self.pattern = graph, tuple(indices), pattern
        self._deciding = deciding_indices(pattern) if pattern else ()
        sizes = [position_count(graph, pattern.operand)] if pattern else []
        sizes += (index.extent for index in self.indices[len(self._deciding) :])
        if (key := ("points", *(size.root for size in sizes))) not in graph.known:
            graph.known[key] = graph.product(sizes)
        self.place = Index("place", graph.known[key])
        self._digits: list[Expression] = [self.place]
        for size in reversed(sizes[1:]):
            whole = Apply(INDEX_DTYPE, QUOTIENT, (self._digits[0], Extent(size)))
            self._digits[:1] = whole, apply("subtract", self._digits[0], apply("multiply", whole, Extent(size)))

    def _index(self, index: Index) -> Expression:
        number = self.indices.index(index)
        if self.pattern is None or number >= len(self._deciding):
            return self._digits[number - len(self.indices)]
        operand = self.pattern.operand
        if number == len(operand.shape) - 1 and operand.structure and operand.structure.is_bags:
            return self._digits[0]
        return cast(Access(coordinates(self.graph, operand, number), (self._digits[0],)), INDEX_DTYPE)

    def _element(self, access: Access) -> Expression:
        operand, format = access.operand, parts_of(access.operand.format)[0]
        if not operand.has_values:
            return Number(operand.dtype, 1)
        block = [coordinate.base.dimension for coordinate in format.coordinates[deciding_depth(format) :]]
        if (key := ("entry values", operand)) not in self.graph.known:
            shape = position_count(self.graph, operand), *(operand.shape[dimension] for dimension in block)
            self.graph.known[key] = array_operand(operand.name, operand.dtype, shape)
            self.graph.nodes.append(EntryValues(self.graph.known[key], operand))
        return Access(self.graph.known[key], (self._digits[0], *(access.subscripts[dimension] for dimension in block)))

    def at_place(self, expression: Expression) -> Expression:
        """The expression must be one that `is_local` accepts."""
        expression = unmasked(expression)
        expression = substitute(expression, {access: self._element(access) for access in sparse_accesses(expression)})
        return substitute(expression, {i: self._index(i) for i in free_indices(expression) if i in self.indices})

    def listed(self, id: Expression) -> Operand:
        """A packed vector of the id at each place. It is the array that the id is read from, wherever that can be."""
        graph = self.graph
        if (
            key := ("listed", anonymous(id, self.indices), self.pattern and self.pattern.operand.structure)
        ) not in graph.known:
            array = _whole_array(id, self.indices) if self.pattern is None else None
            if array is None:
                value = self.at_place(id)
                array = _whole_array(value, [self.place]) or define(graph, [self.place], value)
            graph.known[key] = array if len(array.shape) == 1 else reshaped(graph, array, [self.place.extent])
        ids: Operand = graph.known[key]
        return ids


def _whole_array(id: Expression, indices: Sequence[Index]) -> Operand | None:
    id = id.value if isinstance(id, Cast) and id.value.dtype.kind in "iu" and id.dtype == INDEX_DTYPE else id
    if not (isinstance(id, Access) and id.subscripts == tuple(indices) and is_packed(id.operand)):
        return None
    # An index may run over only the start of an array, as over sorted places short of the padding.
    sizes = [(index.extent, size) for index, size in zip(indices, id.operand.shape)]
    is_whole = all(a.root is b.root or (a.constant is not None and a.constant == b.constant) for a, b in sizes)
    return id.operand if is_whole else None


def is_local(value: Expression, pattern: Access | None) -> bool:
    """Whether it can be worked out from one entry of the pattern, with no search."""
    tensors = (access for access in accesses(value) if access.operand.structure)
    is_aligned = all(pattern and a.operand.is_sparse and footprint(a) == footprint(pattern) for a in tensors)
    return is_aligned and not outer_reductions(value)
