"""The hook on a parameter's reads: puts a catch-up of just the rows that are read in front of the readers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sparsa.compiler.formats.format import as_format
from sparsa.compiler.graph.extraction import depending_on
from sparsa.compiler.graph.gather_analysis import RowLookup, find_lookup, hoist_lookups, reads_of
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.grouping import GroupBy
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.graph.nodes import Compute, Graph, Node, operands_in
from sparsa.compiler.notation.expressions import Access, Index, Number, Operand, total
from sparsa.compiler.notation.presence import masked
from sparsa.optim.table_layout import SPARSE_STEPS, Table
from sparsa.optim.table_nodes import CatchUp, grouped_rows
from sparsa.tracing.trace import Trace, TracedTable


def may_lag(trace: Trace, table: Table, whole: bool) -> bool:
    """Whether its rows have to be brought up to date before some of them are read, or the `whole`.

    A parameter that is read whole needs no code for that until a sparse step has left some row idle.
    """
    if table.layout.is_lazy or table.layout.idle_step is None or not whole:
        return table.layout.is_lazy or table.layout.idle_step is not None
    place, clock = trace.example_of(table.array("clock"))
    if not clock[SPARSE_STEPS]:
        trace.graph.conditions.append(lambda flat: not flat[place][SPARSE_STEPS])
    return bool(clock[SPARSE_STEPS])


def catch_up_reads(trace: Trace, traced: Sequence[TracedTable], outputs: Sequence[Operand]) -> None:
    """`outputs` are what is needed of the graph so far, in which nothing may be changed in place yet."""
    graph, tables = trace.graph, [Table(*own.parts) for own in traced]
    for producer in reversed(hoist_lookups(graph, [table.weight for table in tables], stopped=True)):
        if producer.result not in outputs and not any(producer.result in node.operands for node in graph.nodes):
            graph.nodes.remove(producer)
    reads = {table: _reads(graph.nodes, table.weight, outputs) for table in tables if may_lag(trace, table, False)}
    reads = {table: found for table, found in reads.items() if may_lag(trace, table, whole=found is None)}
    if not reads:
        graph.known = {}
        return
    dependent = depending_on(graph.nodes, (table.weight for table in reads))
    lookups = [lookup for found in reads.values() for _, lookup in found or ()]
    early = _early_nodes(graph.nodes, dependent, {operand for lookup in lookups for operand in lookup.operands})
    later, graph.nodes = [node for node in graph.nodes if node not in early], early
    made = {result for node in later for result in node.results}
    graph.known = {
        key: value for key, value in graph.known.items() if _is_for_grouping(key) and not _makes(value) & made
    }

    def grouped(table: Table, lookups: Sequence[RowLookup]) -> list[CatchUp]:
        if not lookups:
            return []
        return [CatchUp(table, grouped_rows(graph, table, [_with_places(graph, own) for own in lookups]))]

    first: list[CatchUp] = []  # they follow all the groupings, so that alike ones can become one loop
    for table, found in reads.items():
        first += [CatchUp(table, None)] * (found is None)
        first += grouped(table, [lookup for _, lookup in found or () if dependent.isdisjoint(lookup.operands)])
    graph.nodes += first
    for node in later:
        for table, found in reads.items():  # ids that are computed from a table have to wait for it
            waiting = [p for reader, p in found or () if reader is node and not dependent.isdisjoint(p.operands)]
            graph.nodes.extend(grouped(table, waiting))
        graph.nodes.append(node)


def _is_for_grouping(key: object) -> bool:
    """A sparse gradient has grouped the same ids already."""
    return isinstance(key, tuple) and key[0] in ("listed", "group by", "table length")


def _makes(known: object) -> set[Operand]:
    return set(known.results if isinstance(known, GroupBy) else operands_in(known))


def _reads(nodes: Sequence[Node], table: Operand, outputs: Sequence[Operand]) -> list[tuple[Node, RowLookup]] | None:
    """None if the table is read whole."""
    found: list[tuple[Node, RowLookup]] = []
    for node in nodes:
        if table not in node.operands:
            continue
        if not isinstance(node, Compute):
            return None
        for access, formula in reads_of(node):
            if access.operand is table:
                if (lookup := find_lookup(access, formula)) is None:
                    return None
                found.append((node, lookup))
    return None if table in outputs else found


def _early_nodes(nodes: Sequence[Node], dependent: set[Operand], needed: set[Operand]) -> list[Node]:
    """What the lookups need, and the checks: a bad id is then found before any row is touched."""
    early = []
    for node in reversed(nodes):
        is_wanted = isinstance(node, BoundsCheck | GroupBy) or needed.intersection(node.results)
        if is_wanted and dependent.isdisjoint(node.operands):
            early.append(node)
        if is_wanted:
            needed.update(node.operands)
    return early[::-1]


def _with_places(graph: Graph, lookup: RowLookup) -> RowLookup:
    """For a pattern in any other format, the rows that it has entries in are worked out first."""
    if lookup.has_places:
        return lookup
    assert lookup.pattern is not None and isinstance(lookup.id, Index)
    others = tuple(index for index in dict.fromkeys(lookup.pattern.indices) if index is not lookup.id)
    marks = total(others, masked(lookup.pattern, Number(np.dtype(np.float32), 1)))
    rows = define(graph, [lookup.id], marks, format=as_format("row_sparse", 1))
    return RowLookup(lookup.id, (lookup.id,), Access(rows, (lookup.id,)))


Trace.before_table_reads = staticmethod(catch_up_reads)
