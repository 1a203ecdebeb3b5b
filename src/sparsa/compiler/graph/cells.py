"""The operands that stand for a stencil's cells and their neighbours in a graph."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.compiler.formats.coordinates import Base, Coordinate
from sparsa.compiler.formats.format import (
    AnyFormat,
    make_format,
    parts_of,
    plain_format,
)
from sparsa.compiler.formats.levels import Compressed, Dense, Level, Singleton
from sparsa.compiler.graph.format_changes import decide_widths
from sparsa.compiler.graph.graph_builder import define, store
from sparsa.compiler.graph.neighbour_maps import FindNeighbours, ListRows, Question, Wanted
from sparsa.compiler.graph.nodes import Graph, SizeRule
from sparsa.compiler.graph.views import concatenated, densified, on_pattern, pattern_of, reshaped
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Apply,
    Cast,
    DType,
    Expression,
    Extent,
    Index,
    Number,
    Operand,
    Structure,
    apply,
    array_operand,
    cast,
    free_indices,
    indices_for,
    product_of,
    total,
)
from sparsa.compiler.notation.presence import (
    Both,
    Presence,
    atoms,
    deciding_dimensions,
    masked,
    pattern_root,
)
from sparsa.compiler.notation.sizes import Size, constant_size
from sparsa.storage.neighbours import POSITION_DTYPE, Formula, Probe, Subscript

_BOOL, _FLOAT64 = np.dtype(bool), np.dtype(np.float64)
_DIVISIONS = "floor_divide", "remainder"
_ARITHMETIC = "add", "subtract", "multiply", "negative", "positive", *_DIVISIONS


def _is_linear(subscript: Expression, index: Index) -> bool:
    if subscript is index or index not in free_indices(subscript):
        return True
    if not isinstance(subscript, Apply) or subscript.function.name not in set(_ARITHMETIC) - set(_DIVISIONS):
        return False
    if subscript.function.name == "multiply" and all(map(free_indices, subscript.operands)):
        return False
    return all(_is_linear(operand, index) for operand in subscript.operands)


def unknowns_of(subscript: Expression) -> list[Index]:
    """The indices that follow from a subscript's value: it is linear in them, or such a quotient or remainder."""
    if isinstance(subscript, Apply) and subscript.function.name in _DIVISIONS:
        subscript = subscript if free_indices(subscript.operands[1]) else subscript.operands[0]
    return [index for index in free_indices(subscript) if _is_linear(subscript, index)]


def _estimate() -> Size:
    return Size(int(heuristics.TYPICAL_ROWS), is_estimate=True)


def _count(graph: Graph, operand: Operand) -> Size:
    """The positions at its last sparse level. Tracing cannot tell how many, if the program makes the pattern."""
    assert operand.structure is not None
    if (key := ("cells", operand.structure)) not in graph.known:
        graph.known[key] = _estimate()
        graph.size_rules.append(SizeRule(graph.known[key], "positions", operand.structure))
    size: Size = graph.known[key]
    return size


class Read(NamedTuple):
    """An access whose first levels are its `cells`, which the neighbour map finds. The `channels` lie under them."""

    access: Access
    cells: tuple[Expression, ...]
    channels: tuple[Index, ...]
    window: tuple[Index, ...]

    @property
    def footprint(self) -> Hashable:
        return self.access.operand.structure, self.cells

    @property
    def sparse_channels(self) -> tuple[Index, ...]:
        return self.channels[: len(deciding_dimensions(self.access.operand.format)) - len(self.cells)]


class Cells:
    """The operands that `FindNeighbours` makes for one stencil, each as it is first asked for."""

    def __init__(
        self, graph: Graph, grid: list[Index], reads: dict[Access, Read], formula: Presence, mask: Access | None
    ) -> None:
        self.graph, self.mask, first = graph, mask and reads[mask], reads[mask or atoms(formula)[0]]
        mains = (max(own, key=lambda index: index.extent.example) for s in first.cells if (own := unknowns_of(s)))
        self.grid = list(dict.fromkeys([*(index for index in mains if index in grid), *grid]))
        self.indices = list(dict.fromkeys([*self.grid, *(index for read in reads.values() for index in read.window)]))
        self.sources: list[Operand] = []
        self.arrays: list[Operand] = []
        self.probes: list[Probe] = []
        self.made: dict[Wanted, Operand] = {}
        self.numbers = {read.footprint: self._probe(read) for read in (first, *reads.values())}
        self.extents = self._extents()
        self.formula: Formula | None = None
        if self.mask:
            self.domain = self.mask.access
        else:
            self.formula = self._formula(formula, reads)
            self.domain = self._new_domain(first)
        self.cell = Index("cell", _count(graph, self.domain.operand))

    def _formula(self, formula: Presence, reads: dict[Access, Read]) -> Formula:
        if isinstance(formula, Access):
            return self.numbers[reads[formula].footprint]
        return "all" if isinstance(formula, Both) else "any", *(self._formula(term, reads) for term in formula.terms)

    def _probe(self, read: Read) -> int:
        """Each is numbered once, and those before it keep their numbers."""
        operand, number = read.access.operand, self.indices.index
        if operand.structure not in [source.structure for source in self.sources]:
            self.sources.append(self._bare(operand))
        source = [source.structure for source in self.sources].index(operand.structure)
        unknowns = tuple(tuple(map(number, unknowns_of(subscript))) for subscript in read.cells)
        probe = Probe(source, tuple(map(self._subscript, read.cells)), unknowns, tuple(map(number, read.window)))
        self.probes += [probe] * (probe not in self.probes)
        return self.probes.index(probe)

    def _bare(self, operand: Operand) -> Operand:
        """Its pattern with no values, so that what is found is the same for all the items of a batch."""
        root = pattern_of(self.graph, operand)
        return on_pattern(self.graph, root, root, has_values=False) if root.has_values else root

    def _subscript(self, subscript: Expression) -> Subscript:
        """What is not plain arithmetic, such as an argument or a table of offsets, the program computes."""
        match subscript:
            case Index():
                return "index", self.indices.index(subscript)
            case Number(_, value):
                return "number", int(value.real)
            case Apply(dtype, function, operands) if function.name in _ARITHMETIC and dtype == INDEX_DTYPE:
                return function.name, *map(self._subscript, operands)
            case Cast(_, Number() as number):
                return self._subscript(number)
        own = free_indices(subscript)
        array = densified(self.graph, define(self.graph, own, cast(subscript, INDEX_DTYPE)))
        self.arrays += [array] * (array not in self.arrays)
        return "array", self.arrays.index(array), *map(self.indices.index, own)

    def _extents(self) -> Operand:
        (number,) = own = indices_for([constant_size(len(self.indices))])
        value: Expression = Extent(self.indices[0].extent)
        for place, index in enumerate(self.indices[1:], 1):
            value = apply("where", apply("equal", number, Number(INDEX_DTYPE, place)), Extent(index.extent), value)
        return define(self.graph, own, value)

    def _new_domain(self, first: Read) -> Access:
        """It has dense rows if the first operand has as many."""
        operand, shape = first.access.operand, tuple(index.extent for index in self.grid)
        format, levels = parts_of(operand.format)[0], list[Level]([Compressed()] * len(shape))
        rows = operand.shape[format.coordinates[0].base.dimension]
        if len(shape) > 1 and not format.levels[0].stores_coordinates:
            is_affordable = rows.root is shape[0].root or self.graph.is_at_most(shape[0], heuristics.MOST_DENSE_ROWS)
            levels[0] = Dense() if is_affordable else Compressed()
        wanted = Wanted("domain", format=plain_format(range(len(shape)), levels))
        assert wanted.format is not None and operand.structure is not None
        structures = (source.structure for source in self.sources)
        key = "domain", self.formula, *self.probes, *structures, *self.arrays, self.extents, wanted
        structure = self.graph.known.setdefault(key, Structure(operand.structure.density))
        sized = decide_widths(self.graph, wanted.format, shape)
        self.made[wanted] = Operand(self.graph.fresh_name(), _FLOAT64, shape, sized, structure, False)
        return Access(self.made[wanted], tuple(self.grid))

    def owner(self, indices: Sequence[Index]) -> Access:
        """An access that has the domain's pattern, and no other indices than these."""
        root = pattern_root(self.domain)
        if not (others := tuple(index for index in root.indices if index not in indices)) and not root.is_scatter:
            return root
        own = tuple(index if index in self.grid else replace(index) for index in root.indices)
        others = tuple(index for index in own if index not in self.grid)
        return store(self.graph, total(others, masked(Access(root.operand, own), Number(_BOOL, True))), is_sparse=True)

    def insert(self, place: int) -> None:
        """Adds the node, before those that read its results."""
        if self.made:
            question = Question(tuple(self.probes), self.formula, len(self.grid), tuple(self.made))
            inputs = *self.sources, self.extents, *self.arrays
            self.graph.nodes.insert(
                place, FindNeighbours(tuple(self.made.values()), inputs, len(self.sources), question)
            )

    def _array(self, wanted: Wanted, dtype: DType, window: Sequence[Index] = ()) -> Access:
        own = *window, self.cell
        array = array_operand(f"{self.graph.fresh_name()}.{wanted.kind}", dtype, tuple(index.extent for index in own))
        return Access(self.made.setdefault(wanted, array), own)

    def coordinate(self, index: Index) -> Expression:
        return self._array(Wanted("coordinates", self.grid.index(index)), INDEX_DTYPE)

    def _position(self, read: Read) -> Expression:
        return cast(
            self._array(Wanted("table", self.numbers[read.footprint]), POSITION_DTYPE, read.window), INDEX_DTYPE
        )

    def is_present(self, read: Read, scope: Collection[Index]) -> Expression:
        """At this place of its window; or outside the sum over that, at any."""
        if set(read.window) <= set(scope):
            return apply("less", self._position(read), Extent(_count(self.graph, read.access.operand)))
        return self._array(Wanted("reached", self.numbers[read.footprint]), _BOOL)

    def rows(self, read: Read) -> Operand:
        """The operand's values, with a row for each cell."""
        graph, operand = self.graph, read.access.operand
        if (key := ("rows of cells", operand, len(read.cells))) not in graph.known:
            dense = (channel.extent for channel in read.channels[len(read.sparse_channels) :])
            rows = reshaped(graph, operand, [_count(self.graph, read.access.operand), *dense])
            graph.known[key] = on_pattern(graph, rows, self._row_pattern(read)) if read.sparse_channels else rows
        found: Operand = graph.known[key]
        return found

    def are_full(self, read: Read) -> Expression:
        """Whether every cell has all of its sparse channels."""
        sizes = self.rows(read).shape[0], *(channel.extent for channel in read.sparse_channels)
        return apply("equal", Extent(_count(self.graph, read.access.operand)), product_of([*map(Extent, sizes)]))

    def _row_pattern(self, read: Read) -> Operand:
        operand, depth = read.access.operand, len(read.cells)
        shape = _estimate(), *(channel.extent for channel in read.channels)
        format = plain_format(range(len(shape)), [Dense(), *parts_of(operand.format)[0].levels[depth:]])
        rows = Operand(self.graph.fresh_name(), _FLOAT64, shape, format, Structure(0.5), False)
        self.graph.nodes.append(ListRows((rows,), (self._bare(operand),), depth))
        return rows

    def element(self, read: Read) -> Expression:
        """An absent one is read from a row of zeros, after the last."""
        graph, operand = self.graph, read.access.operand
        if self.mask and read.footprint == self.mask.footprint:
            return (
                Access(self.rows(read), (self.cell, *read.channels)) if operand.has_values else Number(operand.dtype, 1)
            )
        if not operand.has_values:
            return cast(self.is_present(read, read.window), operand.dtype)
        if (key := ("padded rows", rows := self.rows(read))) not in graph.known:
            zeros = define(graph, indices_for([constant_size(1), *rows.shape[1:]]), Number(rows.dtype, 0))
            graph.known[key] = concatenated(graph, [rows, zeros])
        return Access(graph.known[key], (self._position(read), *read.channels))

    def pairs(self, read: Read) -> tuple[Access, Index, Access]:
        """The pattern of the neighbours that are present, the index of their positions, and the element there."""
        rows, rank, block = self.rows(read), len(read.window), heuristics.NEIGHBOUR_BLOCK
        position = Index("neighbour", rows.shape[0])
        own = *read.window, self.cell, position
        window = (Coordinate(Base(dimension)) for dimension in range(rank))
        coordinates = (
            Coordinate(Base(rank), block),
            *window,
            Coordinate(Base(rank), 1, block),
            Coordinate(Base(rank + 1)),
        )
        format: AnyFormat = make_format(coordinates, [*[Dense()] * (rank + 1), Compressed(32), Singleton(32)])
        shape = tuple(index.extent for index in own)
        # A cell has at most one neighbour at each place of the window, so no partial sum over either saves work.
        density = heuristics.SHARE_OF_NEW_ENTRIES / position.extent.example
        pattern = Operand("neighbours", _FLOAT64, shape, format, Structure(density), False)
        pattern = self.made.setdefault(Wanted("pairs", self.numbers[read.footprint], format), pattern)
        return Access(pattern, own), position, Access(rows, (position, *read.channels))
