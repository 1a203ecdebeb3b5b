"""The gradient of a table that is read by rows, as what each entry of the batch adds to its row.

Such contributions feed an optimizer's update directly, or are summed into a `row_sparse` tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from sparsa import heuristics
from sparsa.compiler.formats.format import as_format, dense_format
from sparsa.compiler.graph.gather_analysis import RowLookup, find_lookup, is_elementwise, value_at
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.grouping import group_by, sum_by_keys
from sparsa.compiler.graph.nodes import Compute, Graph, operands_in
from sparsa.compiler.graph.places import Places, coordinates, is_local, position_count
from sparsa.compiler.graph.views import View, concatenated, reshaped
from sparsa.compiler.notation.expressions import (
    Access,
    Apply,
    Expression,
    Index,
    Number,
    Operand,
    accesses,
    apply,
    evaluated,
    everywhere,
    free_indices,
    sparse_accesses,
    stride_of,
    substitute,
    total,
    unmasked,
)
from sparsa.compiler.notation.presence import masked, presence
from sparsa.compiler.notation.simplification import simplified
from sparsa.compiler.notation.sizes import constant_size
from sparsa.errors import SparsaTypeError


class WholeReadError(SparsaTypeError):
    """A table whose gradient was wanted by rows is also read whole."""

    def __init__(self, table: Operand, in_scan: bool = False) -> None:
        cause, cure = "is also read whole", "use sa.stop_gradient on the other use"
        if in_scan:
            cause = "is read inside sa.scan, while_loop or cond, where its gradient is dense"
            cure = "look its rows up before the scan, loop or branch"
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


class Contribution(NamedTuple):
    """What each entry of a lookup adds to its row's gradient, at the element `columns`."""

    lookup: RowLookup
    columns: tuple[Index, ...]
    term: Expression

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.lookup.operands, *operands_in(unmasked(self.term)))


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


def row_sparse_gradient(graph: Graph, table: Operand, terms: Sequence[RowTerm]) -> Operand:
    """Ordinary nodes, so it can be differentiated again. Several lookups are summed one by one, and then together."""
    columns, format = everywhere(table)[1:], as_format("row_sparse", 1)

    def summed(ids: Operand, place: Index, columns: Sequence[Index], term: Expression) -> Operand:
        return sum_by_keys(graph, group_by(graph, [ids], table.shape[:1]), format, place, columns, term)

    if not terms:
        place = Index("place", constant_size(0))
        return summed(define(graph, [place], place), place, columns, Number(table.dtype, 0))
    sums = []
    for lookup, own, term in contributions(graph, table, terms):
        places = Places(graph, lookup.indices, lookup.pattern)
        sums.append(summed(places.listed(lookup.id), places.place, own, places.at_place(term)))
    if len(sums) == 1:
        return sums[0]
    ids = concatenated(graph, [coordinates(graph, part, 0) for part in sums])
    rows = concatenated(
        graph, [reshaped(graph, part, [position_count(graph, part), *table.shape[1:]]) for part in sums]
    )
    place = Index("place", ids.shape[0])
    return summed(ids, place, columns, Access(rows, (place, *columns)))


def _contribution(graph: Graph, table: Operand, given: RowTerm, changing: Collection[Operand]) -> Contribution:
    row, lookup, columns, term, indices = given
    own = (*lookup.indices, *columns)
    if not lookup.has_places:  # a product with a sparse matrix, which can be summed by rows in any format
        assert isinstance(row, Index)
        value = total(tuple(index for index in indices if index not in (row, *columns)), term)
        return listed(define(graph, (row, *columns), value, format=as_format("row_sparse", 1 + len(columns))))
    aliases = _aliases(graph, changing)

    def is_safe(value: Expression) -> bool:
        """Whether it can be worked out from one entry, while other rows are being updated."""
        unsafe = (a for a in accesses(value) if a.operand in aliases and (a.operand, *a.subscripts[:1]) != (table, row))
        return is_local(value, lookup.pattern) and not any(unsafe)

    summed = tuple(index for index in indices if index not in own)
    if not summed and is_safe(term):
        # Arrays change only in an optimizer's step, which is never differentiated, so there any node may be inlined.
        computed = (node for node in graph.nodes if isinstance(node, Compute) and (changing or not _is_marker(node)))
        producers, term = {node.result: node for node in computed}, unmasked(term)
        while found := _next_to_inline(term, lookup, producers, is_safe):
            term = substitute(term, found)
        return Contribution(lookup, columns, term)
    if lookup.pattern:
        stored = define(graph, own, masked(lookup.pattern, total(summed, term)))
    else:
        stored = define(graph, own, total(summed, term), format=dense_format(range(len(own))))
    return Contribution(lookup, columns, Access(stored, own))


def _is_marker(node: Compute) -> bool:
    """Whether it may be the copy at which an enclosing `grad` collects a gradient, or one that stops a gradient."""
    return not node.differentiable or (
        isinstance(node.value, Access) and node.value.subscripts == node.target.subscripts
    )


def _next_to_inline(
    term: Expression, lookup: RowLookup, producers: dict[Operand, Compute], is_local: Callable[[Expression], bool]
) -> dict[Access, Expression]:
    """A copy costs nothing to redo; and what is as large as the gradient itself is not to be stored."""
    for access in accesses(term):
        if (producer := producers.get(access.operand)) is None or not is_elementwise(producer):
            continue
        if sparse_accesses(producer.value) and not access.operand.is_sparse:
            continue
        value = value_at(producer, access)
        parts = evaluated(simplified(_with_numbers(unmasked(producer.value), producers)))
        shifts = {s for part in parts if isinstance(part, Access) for s in part.subscripts if _is_shift(s)}
        work = sum(isinstance(part, Apply) and part not in shifts for part in parts)
        is_large = set(lookup.indices) <= set(free_indices(access))
        if (not work or (is_large and work <= heuristics.MOST_RECOMPUTED_OPERATIONS)) and is_local(value):
            return {access: unmasked(value)}
    return {}


def _with_numbers(value: Expression, producers: dict[Operand, Compute]) -> Expression:
    """With the number in place of an array that is filled with one, as a sum's cotangent is."""
    found = {}
    for access in accesses(value):
        element: Expression = access
        while isinstance(element, Access) and not element.operand.structure and element.operand in producers:
            element = producers[element.operand].value
        if isinstance(element, Number):
            found[access] = element
    return substitute(value, found)


def _is_shift(subscript: Expression) -> bool:
    """Whether it only moves an index, as the slices of a concatenation's cotangent do."""
    return [stride_of(subscript, index) for index in free_indices(subscript)] == [1]


def _aliases(graph: Graph, changing: Collection[Operand]) -> set[Operand]:
    """The arrays, and the views that would share their memory if every copy were fused away."""
    aliases, copies = set(changing), set(changing)
    for node in graph.nodes:
        if isinstance(node, View) and node.source in copies:
            aliases.add(node.result)
            copies.add(node.result)
        elif isinstance(node, Compute) and not copies.isdisjoint(node.operands) and is_elementwise(node):
            copies.add(node.result)
    return aliases
