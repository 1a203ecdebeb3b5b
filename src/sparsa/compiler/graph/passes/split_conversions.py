"""Splits each conversion in two: Python converts the pattern, once, and the program moves the values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparsa.compiler.formats.format import AnyFormat, keeps_repeats, may_repeat
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.graph.callbacks import HostCallback
from sparsa.compiler.graph.format_changes import Convert
from sparsa.compiler.graph.nodes import Compute, Graph, Node
from sparsa.compiler.graph.passes.loop_invariants import rewrite_bodies
from sparsa.compiler.graph.views import densified, pattern_of
from sparsa.compiler.notation.expressions import INDEX_DTYPE, Access, On, Operand, array_operand
from sparsa.compiler.notation.notation_printer import format_name
from sparsa.compiler.notation.sizes import Size
from sparsa.storage.conversion import conversion, convert_cached, dense_pattern
from sparsa.storage.pattern import Pattern, Stored
from sparsa.storage.permutation import ValuePermutation


@dataclass(frozen=True, eq=False)
class PermuteValues(Node):
    """Gives each position of `pattern` the source's value that `tables[0]` names, or zero where that is negative.

    If repeats are summed, two more tables give the start and the stop of each position's run in the first.
    """

    result: Operand
    source: Operand
    pattern: Operand
    tables: tuple[Operand, ...]

    def describe(self) -> str:
        return f"{self.result.name} = convert({self.source.name}, {format_name(self.result)})"


@dataclass(frozen=True, eq=False)
class Pack(HostCallback):
    """Converts an array, which has no pattern to keep the work on."""

    format: AnyFormat

    @property
    def label(self) -> str:
        return f"convert to {format_name(self.outputs[0])}"

    def run(self, *given: Array) -> list[Stored]:
        return [Stored(*convert_cached(dense_pattern(given[0].shape), given[0].reshape(-1), self.format))]


@dataclass(frozen=True, eq=False)
class ConvertPattern(HostCallback):
    """Gives the pattern in another format, and the tables for `PermuteValues`."""

    is_cached, label = True, "convert the pattern"

    format: AnyFormat

    def run(self, *given: Stored) -> list[Any]:
        pattern, key = given[0].pattern, (self.format, len(self.outputs) - 1)
        found: list[Any] | None = pattern.derived.get(key)
        if found is None:
            found = _convert(*key, self.outputs[0].dtype.itemsize, pattern)
            if found[0].pattern is not pattern:  # which would make a cycle
                found = pattern.derived.setdefault(key, found)
        return found


class InvertConversion(ConvertPattern):
    """Gives the table for moving values back: for each of the pattern's positions, that of its entry in the format."""

    label = "invert the conversion"

    def run(self, *given: Stored) -> list[Any]:
        pattern, key = given[0].pattern, (self.label, self.format)
        if key not in pattern.derived:
            permutation = conversion(pattern, self.format)
            sources, runs = _sources(pattern, permutation), permutation.runs
            places = np.arange(len(sources))
            places = places if runs is None else np.repeat(places[: len(runs)], np.diff(runs, append=len(sources)))
            table = np.full(pattern.value_count, -1, np.int64)
            table[sources] = places if permutation.targets is None else permutation.targets[places]
            pattern.derived[key] = [table]
        return list(pattern.derived[key])


def is_conversion(node: Node) -> bool:
    if isinstance(node, Compute):  # the planner's copy of an array into another order
        return node.is_planned and node.schedule is None and isinstance(node.value, Access)
    return isinstance(node, Convert | PermuteValues | Pack)


def split_conversions(graph: Graph, lookups: dict[Hashable, HostCallback] | None = None) -> None:
    """Operands that share a pattern share the work on it, also across loops."""
    shared = {} if lookups is None else lookups
    nodes, graph.nodes, graph.known = graph.nodes, [], {}
    conversions: list[Convert] = []
    for node in nodes:
        if isinstance(node, Convert):
            _split(graph, node, shared)
            conversions.append(node)
        elif not (isinstance(node, Compute) and _moves_back(graph, node, conversions)):
            graph.nodes.append(node)
    rewrite_bodies(graph, lambda body: split_conversions(body, shared))


def _split(graph: Graph, node: Convert, lookups: dict[Hashable, HostCallback]) -> None:
    source, result = node.source, node.result
    if source.structure is None:
        graph.nodes.append(Pack((result,), (densified(graph, source),), node.format))
        return
    read = pattern_of(graph, source)
    if (key := (read, node.format, result.structure, result.has_values)) not in lookups:
        pattern = replace(result, name=graph.fresh_name(), has_values=False)
        count = (3 if may_repeat(source.format) and not keeps_repeats(node.format) else 1) * result.has_values
        tables = (array_operand(graph.fresh_name(), INDEX_DTYPE, (Size(0),)) for _ in range(count))
        lookups[key] = ConvertPattern((pattern, *tables), (read,), node.format)
    if lookups[key] not in graph.nodes:
        graph.nodes.append(lookups[key])
    pattern, *made = lookups[key].results
    graph.nodes.append(PermuteValues(result, source, pattern, tuple(made)))


def _moves_back(graph: Graph, node: Compute, conversions: Sequence[Convert]) -> bool:
    """Adds a permutation in the node's place, if it only reads a converted pattern's values at the original's entries.

    The gradient of a conversion does so, and as a kernel it would search for each entry.
    """
    match node.value:
        case On(Access() as mask, Access() as read) if node.source and node.schedule is None:
            if not mask.subscripts == read.subscripts == node.source.subscripts == node.target.subscripts:
                return False
        case _:
            return False
    if node.result in graph.destinations or not (read.operand.has_values and read.dtype == node.result.dtype):
        return False

    def are_alike(one: Operand, *others: Operand) -> bool:
        return len({(own.structure, own.format, *(size.root for size in own.shape)) for own in (one, *others)}) == 1

    for own in conversions:
        if own.source.is_sparse and own.result.is_sparse and not may_repeat(own.result.format):
            if are_alike(own.source, mask.operand, node.result) and are_alike(own.result, read.operand):
                table = array_operand(graph.fresh_name(), INDEX_DTYPE, (Size(0),))
                pattern = pattern_of(graph, own.source)
                graph.nodes.append(InvertConversion((table,), (pattern,), own.format))
                graph.nodes.append(PermuteValues(node.result, read.operand, pattern, (table,)))
                return True
    return False


def _sources(pattern: Pattern, permutation: ValuePermutation) -> Array:
    if isinstance(sources := permutation.sources, np.ndarray):
        return np.ascontiguousarray(sources, np.int64)
    return np.arange(pattern.value_count)[sources or slice(None)].copy()


def _convert(format: AnyFormat, tables: int, value_bytes: int, pattern: Pattern) -> list[Any]:
    permutation = conversion(pattern, format, value_bytes + 8 * tables)
    new, runs, targets = permutation.pattern, permutation.runs, permutation.targets
    if not tables:
        return [Stored(new, None)]
    sources = _sources(pattern, permutation)

    def spread(table: Array, padding: int) -> Array:
        if targets is None:
            return np.ascontiguousarray(table, np.int64)
        stored = np.full(new.value_count, padding, np.int64)
        stored[targets] = table
        return stored

    if tables == 1:
        return [Stored(new, None), spread(sources, -1)]
    bounds = np.arange(len(sources) + 1) if runs is None else np.append(runs, len(sources))
    return [Stored(new, None), sources, spread(bounds[:-1], 0), spread(bounds[1:], 0)]
