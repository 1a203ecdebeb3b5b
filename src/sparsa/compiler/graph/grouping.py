"""`GroupBy`: from ids to a pattern and a permutation. It stands behind scatters, sparse gradients and sparse steps.

Entries are numbered by their *places* in the arrays of ids. `GroupBy` sorts the places, and `Compress` turns the sorted
ids into levels. A sum by id is then an ordinary SpMM, with the pattern that lists the places of each group.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparsa.compiler.formats.format import (
    AnyFormat,
    as_format,
    dense_format,
    extended,
    may_repeat,
    parts_of,
    plain_format,
)
from sparsa.compiler.formats.levels import Compressed, Dense
from sparsa.compiler.graph.format_changes import decide_widths
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Graph, Node, names_of
from sparsa.compiler.graph.places import position_count
from sparsa.compiler.graph.views import View
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    DType,
    Expression,
    Index,
    Operand,
    Reduce,
    Structure,
    array_operand,
    cast,
    substitute,
)
from sparsa.compiler.notation.monoids import SUM, Monoid
from sparsa.compiler.notation.presence import masked
from sparsa.compiler.notation.sizes import Size, constant_size

_MEMBERS = plain_format([0, 1], [Dense(), Compressed(64)])


@dataclass(frozen=True, eq=False)
class GroupBy(Node):
    """A stable sort of places by their `keys`, the first most significant. `order` gets the places.

    A first key outside its extent marks padding. Such places come last, with the extent as their first sorted key.
    """

    makes = ("order", "sorted_keys")

    order: Operand
    sorted_keys: tuple[Operand, ...]
    keys: tuple[Operand, ...]
    extents: tuple[Size, ...]

    def describe(self) -> str:
        return f"{names_of(self.results)} = group by {names_of(self.keys)}"


@dataclass(frozen=True, eq=False)
class Compress(Node):
    """Builds the `pattern` that has a level for each sorted key, without the padding.

    Its first level may be dense. If it keeps repeats, its positions are those of the keys. If not, `members` is the
    `csr` pattern that has a row for each of its positions, with the places of the keys that are equal there.
    """

    makes = ("pattern", "members")

    pattern: Operand | None  # none if the groups are just the rows of one dense level
    members: Operand | None
    sorted_keys: tuple[Operand, ...]
    extents: tuple[Size, ...]
    order: Operand

    def describe(self) -> str:
        return f"{names_of(self.results)} = compress {names_of(self.sorted_keys)}"


@dataclass(frozen=True, eq=False)
class Offsets(Node):
    """For each id from zero to the extent, where its run starts among sorted keys."""

    result: Operand
    sorted_keys: Operand

    def describe(self) -> str:
        return f"{self.result.name} = offsets of the runs in {self.sorted_keys.name}"


@dataclass(frozen=True, eq=False)
class Bags(Node):
    """Groups that offsets mark out already, as a pattern with an entry at (bag, place) for each place.

    It checks the offsets while it widens them, so kernels iterate over a copy that no other thread can change.
    """

    result: Operand
    offsets: Operand

    def describe(self) -> str:
        return f"{self.result.name} = check the offsets in {self.offsets.name}"


def _index_dtype(graph: Graph, extent: Size) -> DType:
    """That of a level's coordinates, so that the level can be the very array."""
    return parts_of(decide_widths(graph, as_format("row_sparse", 1), [extent]))[0].levels[0].index_dtype


def group_by(graph: Graph, keys: Sequence[Operand], extents: Sequence[Size]) -> GroupBy:
    """The keys are packed vectors of integers. Whoever groups the same keys shares one sort."""
    if (key := ("group by", *keys, *(extent.root for extent in extents))) not in graph.known:
        name, count = graph.fresh_name(), keys[0].shape[0]
        dtypes = (_index_dtype(graph, extent) for extent in extents)
        sorted_keys = (array_operand(f"{name}.key{number}", dtype, (count,)) for number, dtype in enumerate(dtypes))
        order = array_operand(f"{name}.order", INDEX_DTYPE, (count,))
        graph.known[key] = GroupBy(order, tuple(sorted_keys), tuple(keys), tuple(extents))
        graph.nodes.append(graph.known[key])
    node: GroupBy = graph.known[key]
    return node


def compress(graph: Graph, groups: GroupBy, format: AnyFormat | None = None) -> Compress:
    """`format` is the pattern's, with its levels in the order of the keys. Without one, every id has a group."""
    if (key := ("compress", groups, format)) not in graph.known:
        name, places = graph.fresh_name(), groups.order.shape[0]
        pattern, members, count = None, None, groups.extents[0]
        if format is not None:
            order = [coordinate.base.dimension for coordinate in parts_of(format)[0].coordinates]
            shape = [groups.extents[order.index(dimension)] for dimension in range(len(order))]
            density = min(0.5, max(places.example, 1) / max(math.prod(size.example for size in shape), 1))
            sized = decide_widths(graph, format, shape)
            pattern = Operand(name, np.dtype(np.float64), tuple(shape), sized, Structure(density), False)
            count = position_count(graph, pattern, places.example)
        if format is None or not may_repeat(format):
            members = Operand(f"{name}.members", np.dtype(np.float64), (count, places), _MEMBERS, Structure(), False)
        graph.known[key] = Compress(pattern, members, groups.sorted_keys, groups.extents, groups.order)
        graph.nodes.append(graph.known[key])
    node: Compress = graph.known[key]
    return node


def bags(graph: Graph, offsets: Operand, shape: tuple[Size, ...]) -> Operand:
    """The last dimension is that of the places. The bags may have two, whose product is their number."""
    if (key := ("bags", offsets, *(size.root for size in shape[1:]))) not in graph.known:
        levels = "csr" if len(shape) == 2 else "(i, j, k) -> (i: dense, j: dense, k: compressed)"
        format = decide_widths(graph, as_format(levels, len(shape)), shape)
        graph.known[key] = Operand("bags", np.dtype(np.float64), shape, format, Structure(is_bags=True), False)
        graph.nodes.append(Bags(graph.known[key], offsets))
    pattern: Operand = graph.known[key]
    return pattern


def sorted_bags(graph: Graph, groups: GroupBy) -> Operand:
    """The pattern with a row for each id, and an entry for each sorted place that has it. There is no padding."""
    if (key := ("offsets", groups)) not in graph.known:
        length = graph.derived("add", groups.extents[0], constant_size(1))
        graph.known[key] = array_operand(f"{groups.order.name}.offsets", INDEX_DTYPE, (length,))
        graph.nodes.append(Offsets(graph.known[key], groups.sorted_keys[0]))
    return bags(graph, graph.known[key], (groups.extents[0], groups.order.shape[0]))


def fold_groups(members: Operand, place: Index, term: Expression, monoid: Monoid = SUM) -> tuple[Index, Reduce]:
    """The index of the groups, and the fold of a term over the places of each."""
    group = Index("group", members.shape[0])
    return group, Reduce(monoid, (place,), masked(Access(members, (group, place)), term))


def sum_by_keys(
    graph: Graph,
    groups: GroupBy,
    format: AnyFormat,
    place: Index,
    columns: Sequence[Index],
    term: Expression,
    are_distinct: bool = False,
) -> Operand:
    """The tensor that has an entry for each distinct key, or for each place if the format keeps repeats.

    The entry holds the sum of the term over its places, as a dense block along the columns.
    """
    built = compress(graph, groups, format)
    assert built.pattern is not None
    if built.members is None or are_distinct:
        group = Index("entry", position_count(graph, built.pattern))
        value = substitute(term, {place: cast(Access(groups.order, (group,)), INDEX_DTYPE)})
    else:
        group, value = fold_groups(built.members, place, term)
    values = define(graph, (group, *columns), value, format=dense_format(range(1 + len(columns))))
    owner, rank = built.pattern, len(built.pattern.shape)
    shape = (*owner.shape, *(column.extent for column in columns))
    sized = extended(parts_of(owner.format)[0], len(columns))
    result = Operand(
        graph.fresh_name(), values.dtype, shape, sized, owner.structure, pattern_owner=(owner, (*range(rank),))
    )
    graph.nodes.append(View(result, values))
    return result
