"""Runs the kernels between a sampled product and the products with it as dense tiles, with a bit mask for partial ones.

It is for a pattern that is a call's argument, and whose temporaries never leave the program, as in attention. Each
index of the pattern splits into a tile and a place in it. A temporary is zero wherever the pattern has no entry, so
products need no mask. A zero would still meet an infinity there, so those products report a NaN as the planner's do.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparsa.compiler.formats.format import dense_format, extended, parts_of
from sparsa.compiler.graph.callbacks import HostCallback
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Compute, Graph, Node, Scan
from sparsa.compiler.graph.passes.online_softmax import fold_online
from sparsa.compiler.graph.places import position_count
from sparsa.compiler.graph.views import View, copy_into, reshaped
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
    Reduce,
    Structure,
    accesses,
    apply,
    array_operand,
    cast,
    children,
    everywhere,
    factors_of,
    free_indices,
    map_children,
    outer_reductions,
    product_of,
    sparse_accesses,
    substitute,
    symbol,
    unmasked,
)
from sparsa.compiler.notation.internal_functions import WINDOW
from sparsa.compiler.notation.notation_printer import anonymous
from sparsa.compiler.notation.presence import deciding_indices, distinct_footprints, masked, presence, requires
from sparsa.compiler.notation.promotion import DType, is_inexact
from sparsa.compiler.notation.sizes import Size, constant_size
from sparsa.storage.pattern import Pattern, Stored
from sparsa.storage.tiles import SIDE, fills_tiles, tiles_of


@dataclass(frozen=True, eq=False)
class FindTiles(HostCallback):
    is_cached, label = True, "tiles"

    def run(self, *given: Stored) -> list[Any]:
        return [Stored(part, None) if isinstance(part, Pattern) else part for part in tiles_of(given[0].pattern)]


def tiled_tensor(graph: Graph, patterns: Sequence[Pattern]) -> tuple[Operand, int] | None:
    """The first argument that is best run in tiles, and the number of its pattern among a call's `patterns`."""
    tensors = [operand for _, operand in graph.inputs if operand.structure is not None]
    for number, (tensor, pattern) in enumerate(zip(tensors, patterns)):
        if tensor not in graph.supplied and _can_tile(graph, tensor) and fills_tiles(pattern):
            return tensor, number
    return None


def tiled_variant(graph: Graph, patterns: Sequence[Pattern]) -> tuple[Graph, int] | None:
    """The graph with its `tiled_tensor` in tiles, and the number of that pattern."""
    if (found := tiled_tensor(graph, patterns)) is None:
        return None
    variant = graph.fork()
    variant.nodes, variant.known = [], {}
    _Tiler(variant, _Pattern(variant, found[0])).rewrite(graph.nodes)
    variant.drop_dead_nodes()
    return variant, found[1]


def _is_real(dtype: DType) -> bool:
    return is_inexact(dtype) and dtype.kind != "c"


def _uses(node: Node, tensor: Operand) -> bool:
    used = [link.outer for link in node.carries + node.slices] if isinstance(node, Scan) else node.operands
    return any(operand.structure is tensor.structure for operand in (*used, *node.results))


def _can_tile(graph: Graph, tensor: Operand) -> bool:
    users = [node for node in graph.all_nodes() if _uses(node, tensor)]
    others = [*graph.outputs, *graph.measured, *(operand for _, operand in graph.inputs if operand is not tensor)]
    if len(tensor.shape) != 2 or any(operand.structure is tensor.structure for operand in others):
        return False
    samples = any(isinstance(node, Compute) and node.source and outer_reductions(node.value) for node in users)
    return (
        samples and not any(node.writes for node in graph.nodes) and all(_is_tileable(node, tensor) for node in users)
    )


def _is_tileable(node: Node, tensor: Operand) -> bool:
    """Whether it gives values on the pattern, or folds along its rows or its columns, and reads no other pattern."""
    if not isinstance(node, Compute) or node.schedule is not None or node.assembles or not _is_real(node.result.dtype):
        return False
    read, reductions = accesses(node.value, node.target), outer_reductions(node.value)
    sparse = [access for access in read if access.operand.structure]
    if node.target.is_scatter or any(access.operand.structure is not tensor.structure for access in sparse):
        return False
    if len(distinct_footprints(sparse)) != 1 or any(len(access.subscripts) != 2 for access in sparse):
        return False
    own, kept = set(sparse[0].indices), set(node.target.indices)
    if any(own <= set(free_indices(access)) for access in read if access not in sparse):
        return False  # its copy in tiles would be as large as the whole matrix
    if node.source:
        return not any(own & set(reduction.indices) for reduction in reductions)
    if len(reductions) != 1 or len(own & kept) != 1 or set(reductions[0].indices) != own - kept:
        return False
    body = reductions[0].body
    is_product = not any(own < set(free_indices(factor)) for factor in _factors(unmasked(body)))
    return requires(presence(body), sparse[0]) and (kept <= own or (reductions[0].is_sum and is_product))


def _factors(term: Expression) -> list[Expression]:
    """A product of 16-bit floats is summed in float32, so its factors are widened."""
    if isinstance(term, Cast) and _is_real((inner := children(term)[0]).dtype) and inner.dtype.itemsize == 2:
        return [cast(factor, term.dtype) for factor in factors_of(inner)]
    return factors_of(term)


class _Pattern:
    """The operands that `tiles_of` gives for a tensor's pattern, and its values in the tiles."""

    def __init__(self, graph: Graph, tensor: Operand) -> None:
        self.tensor, self.side, name = tensor, constant_size(SIDE), tensor.name
        rows, columns = (Size(-(-size.example // SIDE)) for size in tensor.shape)
        self.count, format = Size(rows.example), tensor.format
        self.tiles = Operand(f"{name}.tiles", np.dtype(np.float64), (rows, columns), format, Structure(), False)
        self.by_columns = replace(
            self.tiles, name=f"{name}.by_columns", shape=(columns, self.count), structure=Structure()
        )
        self.bands = array_operand(f"{name}.bands", INDEX_DTYPE, (self.count,))
        masks = array_operand(f"{name}.masks", np.dtype(np.uint16), (self.count, self.side))
        positions = array_operand(f"{name}.positions", INDEX_DTYPE, (self.count, self.side, self.side))
        self.filled = array_operand(f"{name}.filled", np.dtype(bool), (rows, self.side))
        found = self.tiles, self.by_columns, self.bands, masks, positions, self.filled
        graph.nodes.append(FindTiles(found, (tensor,)))
        self.masks, self.values = self._on_tiles(graph, masks), None
        if tensor.has_values:
            indices, stored = everywhere(positions), reshaped(graph, tensor, [position_count(graph, tensor)])
            self.values = self._on_tiles(graph, define(graph, indices, Access(stored, (Access(positions, indices),))))

    def _on_tiles(self, graph: Graph, array: Operand) -> Operand:
        within = array.shape[1:]
        shape, format = (*self.tiles.shape, *within), extended(parts_of(self.tiles.format)[0], len(within))
        result = Operand(
            array.name, array.dtype, shape, format, self.tiles.structure, pattern_owner=(self.tiles, (0, 1))
        )
        graph.nodes.append(View(result, array))
        return result

    def at_entries(self, place: Sequence[Index], value: Expression, otherwise: Expression) -> Expression:
        """The value where a place of a tile is an entry."""
        mask, word = Access(self.masks, tuple(place[:3])), np.dtype(np.int32)
        bit = apply("bitwise_and", cast(mask, word), apply("left_shift", Number(word, 1), cast(place[3], word)))
        return masked(mask, apply("where", apply("not_equal", bit, Number(word, 0)), value, otherwise))


def _copy_key(access: Access, split: Index, is_inner: bool) -> Hashable:
    return anonymous(access, [split]), is_inner


class _Tiler:
    """For one graph, or one loop's body. An index `i` of the pattern becomes the pair `split[i]`."""

    def __init__(self, graph: Graph, pattern: _Pattern) -> None:
        self.graph, self.pattern = graph, pattern
        self.sparse: dict[Operand, Operand] = {}
        self.dense: dict[Hashable, Operand] = {}  # copies in tiles, by `_copy_key`
        self.pending: dict[Operand, tuple[int, Operand]] = {}  # results that are only in tiles so far
        self.split: dict[Index, tuple[Index, Index]] = {}
        self.place: tuple[Index, ...] = ()

    def rewrite(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if isinstance(node, Compute) and _uses(node, self.pattern.tensor):
                self._add(node)
                continue
            self._join(node.operands)
            if isinstance(node, Scan):
                body = self.graph.nested(node.body)
                body.nodes, body.known = [], {}
                inner = _Tiler(body, self.pattern)
                inner.sparse = dict(self.sparse)
                inner.rewrite(node.body.nodes)
                node = replace(node, body=body)
            self.graph.nodes.append(node)
        self._join(self.graph.outputs)
        fold_online(self.graph, self.pattern.filled)

    def _join(self, operands: Sequence[Operand]) -> None:
        """Gives these results the shapes that their other readers expect."""
        for result in (operand for operand in operands if operand in self.pending):
            (axis, tiled), indices = self.pending.pop(result), everywhere(result)
            rows = reshaped(self.graph, tiled, [self.graph.product(tiled.shape[:2]), *tiled.shape[2:]])
            copy_into(self.graph, result, indices, Access(rows, (indices[axis], *indices[:axis], *indices[axis + 1 :])))

    def _tiled(self, access: Access, is_inner: bool) -> Expression:
        """If the place in a tile `is_inner`, it comes last, so that a vector holds a tile's rows."""
        self._join([inner.operand for inner in accesses(*access.subscripts)])
        free = free_indices(access)
        if (index := next((index for index in free if index in self.split), None)) is None:
            self._join([access.operand])
            return access
        (tile, place), others = self.split[index], [other for other in free if other is not index]
        is_inner = is_inner and place is self.place[-1] and bool(others)
        indices = (tile, *others, place) if is_inner else (tile, place, *others)
        if (key := _copy_key(access, index, is_inner)) not in self.dense:
            self._join([access.operand])
            whole, length = self._whole(index), Extent(index.extent)
            element = substitute(access, {index: Apply(INDEX_DTYPE, WINDOW, (whole, length))})
            if is_inner:  # a copy that only transposes goes by register tiles
                element = self._tiled(access, False)
            else:
                element = apply("where", apply("less", whole, length), element, Number(access.dtype, 0))
            self.dense[key] = define(self.graph, indices, element)
        return Access(self.dense[key], indices)

    def _whole(self, index: Index) -> Expression:
        tile, place = self.split[index]
        return apply("add", apply("multiply", tile, Number(INDEX_DTYPE, SIDE)), place)

    def _value(self, value: Expression, is_inner: bool = True) -> Expression:
        if isinstance(value, Index) and value in self.split:
            return self._whole(value)
        if not isinstance(value, Access):
            return map_children(value, lambda child: self._value(child, is_inner))
        if value.operand.structure is None:
            return self._tiled(value, is_inner)
        if not value.operand.has_values:
            return Number(value.dtype, 1)
        return Access(self.sparse.get(value.operand) or self.pattern.values or value.operand, self.place)

    def _stored(self, value: Expression, name: str | None = None) -> Operand:
        value = self.pattern.at_entries(self.place, self._value(value), Number(value.dtype, 0))
        return define(self.graph, self.place, value, name=name)

    def _add(self, node: Compute) -> None:
        graph, pattern, value = self.graph, self.pattern, unmasked(node.value)
        row, column = deciding_indices(sparse_accesses(node.target, node.value)[0])
        self.split = {
            index: (Index(index.name.upper(), tiles), Index(index.name, pattern.side))
            for index, tiles in zip((row, column), pattern.tiles.shape)
        }
        self.place = self.split[row][0], *self.split[column], self.split[row][1]
        if node.source:
            self.sparse[node.result] = self._stored(value, node.result.name)
            return
        (reduction,) = outer_reductions(value)
        kept = row if row in node.target.indices else column
        axis = node.target.indices.index(kept)
        others = [index for index in node.target.indices if index is not kept]
        fold = Reduce(reduction.monoid, self.split[column if kept is row else row], reduction.body)
        if others:
            fold = self._product(fold, {row, column}, kept is column)
        elif fold.is_sum and isinstance(fold.body, Access) and fold.body.operand in self.sparse:
            fold = replace(fold, body=self._value(fold.body))
        else:
            fold = replace(fold, body=pattern.at_entries(self.place, self._value(fold.body), fold.identity))
        around = substitute(value, {reduction: (total := symbol("total", reduction.dtype))})
        indices = [*self.split[kept], *others]
        value = substitute(self._value(around, False), {total: fold})
        tiled = define(graph, indices, value, name=node.result.name, format=dense_format(range(len(indices))))
        if others:
            last = graph.nodes[-1]
            assert isinstance(last, Compute)
            graph.nodes[-1] = replace(last, pads=True) if last.result is tiled else last
        else:
            self.dense[_copy_key(node.target, kept, False)] = tiled
        self.pending[node.result] = axis, tiled

    def _product(self, fold: Reduce, own: set[Index], is_by_columns: bool) -> Reduce:
        """A sum along the pattern's columns goes through its transpose, so that it too writes each row once."""
        factors = _factors(fold.body)
        entry = [factor for factor in factors if set(free_indices(factor)) <= own]
        weights = self.sparse.get(entry[0].operand) if len(entry) == 1 and isinstance(entry[0], Access) else None
        weights = weights or self._stored(product_of(entry or [Number(fold.dtype, 1)]))
        rows = self._value(product_of([f for f in factors if f not in entry] or [Number(fold.dtype, 1)]), False)
        if not is_by_columns:
            return replace(fold, body=apply("multiply", Access(weights, self.place), rows))
        (band, column, *within), pattern = self.place, self.pattern
        tile, listed = (
            Index("tile", pattern.count),
            reshaped(self.graph, weights, [pattern.count, pattern.side, pattern.side]),
        )
        term = apply(
            "multiply", Access(listed, (tile, *within)), substitute(rows, {band: Access(pattern.bands, (tile,))})
        )
        return Reduce(fold.monoid, (tile, within[1]), masked(Access(pattern.by_columns, (column, tile)), term))
