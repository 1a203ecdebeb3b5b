"""The gradient of a table that is read by rows, as what each entry of the batch adds to its row.

Such contributions feed an optimizer's update directly, or are summed into a `row_sparse` tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from sparsa.compiler.formats.format import as_format, dense_format
from sparsa.compiler.graph.conversion_nodes import decide_widths
from sparsa.compiler.graph.gather_analysis import find_lookup, is_elementwise, is_walkable, value_at
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Compute, Convert, Graph, View
from sparsa.compiler.graph.selections import no_rows, summed_by_rows
from sparsa.compiler.graph.table_nodes import RowSums, buckets_for
from sparsa.compiler.graph.views import everywhere
from sparsa.compiler.lower.training.group_by import Buckets
from sparsa.compiler.lower.training.row_lookups import Contribution, RowLookup, unmasked
from sparsa.compiler.notation.expressions import (
    Access,
    Apply,
    Expression,
    Index,
    Number,
    Operand,
    Structure,
    accesses,
    apply,
    evaluated,
    free_indices,
    outer_reductions,
    sparse_accesses,
    substitute,
    total,
)
from sparsa.compiler.notation.presence import footprint, masked, presence
from sparsa.compiler.notation.simplification import simplified
from sparsa.errors import SparsaTypeError

_MOST_RECOMPUTED_OPERATIONS = 12


class WholeReadError(SparsaTypeError):
    """A table whose gradient was wanted by rows is also read whole."""

    def __init__(self, table: Operand, in_scan: bool = False) -> None:
        cause = "is read inside sa.scan, where its gradient is dense" if in_scan else "is also read whole"
        cure = "look its rows up before the scan" if in_scan else "use sa.stop_gradient on the other use"
        super().__init__(
            f"sparse=True needs a table that is only read by rows, through ids or a sparse matrix, and {table.name} "
            f"{cause}. Drop sparse=True, or {cure}."
        )
        self.table = table

    def __reduce__(self) -> tuple[object, ...]:
        return SparsaTypeError, self.args


class RowTerm(NamedTuple):
    """The cotangent of `table[row, *columns]`, to be summed over the indices. `lookup` says which rows those are."""

    row: Expression
    lookup: RowLookup
    columns: tuple[Index, ...]
    term: Expression
    indices: tuple[Index, ...]


def row_term(access: Access, term: Expression, indices: Sequence[Index]) -> RowTerm:
    formula = presence(term)
    if (lookup := find_lookup(access, formula)) is None:
        raise WholeReadError(access.operand)
    columns: list[Index] = []
    for subscript, size in zip(access.subscripts[1:], access.operand.shape[1:]):
        if not isinstance(subscript, Index) or subscript in (*columns, *lookup.indices):
            column = Index("column", size)
            term = masked(formula, apply("where", apply("equal", column, subscript), term, Number(term.dtype, 0)))
            subscript = column
        columns.append(subscript)
    return RowTerm(access.subscripts[0], lookup, tuple(columns), term, tuple(dict.fromkeys([*indices, *columns])))


def listed(gradient: Operand) -> Contribution:
    """A stored gradient, dense or `row_sparse`."""
    access = Access(gradient, indices := everywhere(gradient))
    return Contribution(RowLookup(indices[0], indices[:1], access if gradient.is_sparse else None), indices[1:], access)


def contributions(
    graph: Graph, table: Operand, terms: Sequence[RowTerm], changing: Collection[Operand] = ()
) -> list[Contribution]:
    """One for each distinct lookup. None reads an array in `changing`, other than in the row that it is for."""
    merged: dict[Hashable, Contribution] = {}
    for term in terms:
        part = _contribution(graph, table, term, changing)
        if (first := merged.setdefault(part.lookup.key, part)) is not part:
            same = dict(zip((*part.lookup.indices, *part.columns), (*first.lookup.indices, *first.columns)))
            value = apply("add", first.term, substitute(part.term, same))
            merged[part.lookup.key] = Contribution(first.lookup, first.columns, value)
    return list(merged.values())


def grouped(graph: Graph, table: Operand, parts: Sequence[Contribution]) -> tuple[Buckets, tuple[Contribution, ...]]:
    """The buckets of these contributions, and the contributions in the order of their lookups."""
    buckets, by_key = (
        buckets_for(graph, [part.lookup for part in parts], table.shape[0]),
        {p.lookup.key: p for p in parts},
    )
    return buckets, tuple(by_key[lookup.key] for lookup in buckets.lookups)


def row_sparse_gradient(graph: Graph, table: Operand, terms: Sequence[RowTerm]) -> Operand:
    if not terms:
        return no_rows(graph, table)
    format = decide_widths(graph, as_format("row_sparse", len(table.shape)), table.shape)
    result = Operand(graph.fresh_name(), table.dtype, table.shape, format, Structure())
    buckets, parts = grouped(graph, table, contributions(graph, table, terms))
    # A closure would keep the operands of this graph in a copy of it.
    graph.nodes.append(RowSums(result, buckets, parts, functools.partial(_expanded, table, terms)))
    return result


def _expanded(table: Operand, terms: Sequence[RowTerm], graph: Graph) -> Operand:
    indices = everywhere(table)
    sums: list[Expression] = [Access(_ordinary_sum(graph, table, term), indices) for term in terms]
    return define(graph, indices, functools.reduce(functools.partial(apply, "add"), sums))


def expand_row_sums(graph: Graph, start: int) -> None:
    """Replaces each `RowSums` from `start` on with nodes that a gradient can pass through."""
    nodes, known = graph.nodes[start:], graph.known
    del graph.nodes[start:]
    for node in nodes:
        if isinstance(node, RowSums):
            graph.known = {}  # what it holds may be made later than here
            node = Convert(node.result, node.expand(graph), as_format("row_sparse", len(node.result.shape)))
        graph.nodes.append(node)
    graph.known = known


def _ordinary_sum(graph: Graph, table: Operand, term: RowTerm) -> Operand:
    return summed_by_rows(graph, table, term.lookup.id, term.columns, term.term, term.indices)


def _contribution(graph: Graph, table: Operand, given: RowTerm, changing: Collection[Operand]) -> Contribution:
    row, lookup, columns, term, indices = given
    if not is_walkable(lookup):
        return listed(_ordinary_sum(graph, table, given))
    aliases = _aliases(graph, changing)

    def is_local(value: Expression) -> bool:
        """Whether it can be worked out from one entry, while other rows are being updated."""
        is_aligned = all(lookup.pattern and footprint(a) == footprint(lookup.pattern) for a in sparse_accesses(value))
        unsafe = (a for a in accesses(value) if a.operand in aliases and (a.operand, *a.subscripts[:1]) != (table, row))
        is_plain = all(a.operand.is_sparse or not a.operand.structure for a in accesses(value))
        return is_aligned and is_plain and not any(unsafe) and not outer_reductions(value)

    own = (*lookup.indices, *columns)
    summed = tuple(index for index in indices if index not in own)
    if not summed and is_local(term):
        producers = {node.result: node for node in graph.nodes if isinstance(node, Compute) and is_elementwise(node)}
        term = unmasked(term)
        while found := _next_to_inline(term, lookup, producers, is_local):
            term = substitute(term, found)
        return Contribution(lookup, columns, simplified(term))
    if lookup.pattern:
        stored = define(graph, own, masked(lookup.pattern, total(summed, term)))
    else:
        stored = define(graph, own, total(summed, term), format=dense_format(range(len(own))))
    return Contribution(lookup, columns, Access(stored, own))


def _next_to_inline(
    term: Expression, lookup: RowLookup, producers: dict[Operand, Compute], is_local: Callable[[Expression], bool]
) -> dict[Access, Expression]:
    """A copy costs nothing to redo; and what is as large as the gradient itself is not to be stored."""
    for access in accesses(term):
        if (producer := producers.get(access.operand)) is None:
            continue
        if sparse_accesses(producer.value) and not access.operand.is_sparse:
            continue
        value = value_at(producer, access)
        work = sum(isinstance(part, Apply) for part in evaluated(simplified(unmasked(producer.value))))
        is_large = set(lookup.indices) <= set(free_indices(access))
        if (not work or (is_large and work <= _MOST_RECOMPUTED_OPERATIONS)) and is_local(value):
            return {access: unmasked(value)}
    return {}


def _aliases(graph: Graph, changing: Collection[Operand]) -> set[Operand]:
    """The arrays, and the views that would share their memory if every copy were fused away."""
    aliases, copies = set(changing), set(changing)
    for node in graph.nodes:
        if isinstance(node, View) and node.source in copies:
            aliases.add(node.result)
            copies.add(node.result)
        elif isinstance(node, Compute) and is_elementwise(node) and copies.intersection(node.operands):
            copies.add(node.result)
    return aliases
