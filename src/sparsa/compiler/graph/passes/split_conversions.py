"""Splits each conversion in two: Python converts the pattern, once, and the program moves the values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparsa.backends.cpu.runtime.threads import count_tasks
from sparsa.compiler.formats.format import AnyFormat, keeps_repeats, may_repeat
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.graph.graph_printer import format_name
from sparsa.compiler.graph.nodes import Compute, Convert, CustomOp, Graph, HostCallback, Node
from sparsa.compiler.graph.passes.loop_invariants import rewrite_bodies
from sparsa.compiler.graph.views import densified, pattern_of
from sparsa.compiler.loop.compensated import double_precision
from sparsa.compiler.loop.loop_expressions import TRUE, Constant, Expression, Load, as_index, cast, select
from sparsa.compiler.loop.types import BOOL, arithmetic_type, type_of
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.lower.partitioning import even_share
from sparsa.compiler.notation.expressions import INDEX_DTYPE, Access, Operand, array_operand
from sparsa.compiler.notation.sizes import Size
from sparsa.storage.conversion import conversion, convert_cached, dense_pattern
from sparsa.storage.pattern import Pattern, Stored

_PACKING = "convert to"


@dataclass(frozen=True, eq=False)
class PermuteValues(CustomOp):
    """Gives each slot of `pattern` the source's value that `tables[0]` names, or zero where that is negative.

    If repeats are summed, two more tables give the start and the stop of each slot's run in the first.
    """

    result: Operand
    source: Operand
    pattern: Operand
    tables: tuple[Operand, ...]

    @property
    def results(self) -> tuple[Operand, ...]:
        return (self.result,)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.source, self.pattern, *self.tables)

    def describe(self, name: Callable[[Any], str]) -> str:
        return f"{name(self.result)} = convert({name(self.source)}, {format_name(self.result)})"

    def lower(self, frame: Frame) -> None:
        parts, slots, stored = frame.buffers[self.pattern].parts, frame.slots(self.pattern), type_of(self.result.dtype)
        values = frame.allocate(stored, [slots], self.result.name) if self.result.has_values else None
        frame.buffers[self.result] = Buffer(values, (), parts)
        if values is None:
            return
        builder = frame.builder

        def move(place: Expression) -> None:
            builder.store(values, place, self.value_at(frame, place))

        with frame.kernel():
            size = builder.let(slots, "size")
            tasks = builder.let(count_tasks(size * 4, size, 1), "tasks")
            with builder.parallel(tasks) as task:
                with builder.loop(even_share(size, task, tasks), even_share(size, task + 1, tasks)) as place:
                    move(place)

    def value_at(self, frame: Frame, place: Expression) -> Expression:
        builder, stored, old = frame.builder, type_of(self.result.dtype), frame.buffers[self.source].values
        sources, *runs = (frame.buffers[table].data for table in self.tables)
        wide = double_precision(stored) if runs else arithmetic_type(stored)

        def element(slot: Expression, is_stored: Expression) -> Expression:
            return (
                select(is_stored, Constant(wide, 1), 0)
                if old is None
                else cast(Load(stored, old, slot, is_stored), wide)
            )

        if not runs:
            slot = builder.let(as_index(sources[place]), "slot")
            return cast(element(slot, slot >= 0), stored)
        total = builder.variable(Constant(wide, 0), "total")
        with builder.loop(runs[0][place], runs[1][place]) as member:
            term = element(as_index(sources[member]), TRUE)
            builder.assign(total, total | term if wide == BOOL else total + term)
        return cast(total, stored)


def is_conversion(node: Node) -> bool:
    if isinstance(node, Compute):  # the planner's copy of an array into another order
        return node.is_planned and node.schedule is None and isinstance(node.value, Access)
    return isinstance(node, Convert | PermuteValues) or (
        isinstance(node, HostCallback) and node.label.startswith(_PACKING)
    )


def split_conversions(graph: Graph, lookups: dict[Hashable, HostCallback] | None = None) -> None:
    """Operands that share a pattern share the work on it, also across loops."""
    shared = {} if lookups is None else lookups
    nodes, graph.nodes, graph.known = graph.nodes, [], {}
    for node in nodes:
        if isinstance(node, Convert):
            _split(graph, node, shared)
        else:
            graph.nodes.append(node)
    rewrite_bodies(graph, lambda body: split_conversions(body, shared))


def _split(graph: Graph, node: Convert, lookups: dict[Hashable, HostCallback]) -> None:
    source, result = node.source, node.result
    if source.structure is None:  # there is no pattern to keep the work on
        array, pack = densified(graph, source), functools.partial(_pack, node.format)
        graph.nodes.append(HostCallback(f"{_PACKING} {format_name(result)}", (result,), (array,), pack))
        return
    read = pattern_of(graph, source)
    if (key := (read, node.format, result.structure, result.has_values)) not in lookups:
        pattern = replace(result, name=graph.fresh_name(), has_values=False)
        count = (3 if may_repeat(source.format) and not keeps_repeats(node.format) else 1) * result.has_values
        tables = (array_operand(graph.fresh_name(), INDEX_DTYPE, (Size(0),)) for _ in range(count))
        run = functools.partial(_look_up, (node.format, count), result.dtype.itemsize)
        lookups[key] = HostCallback("convert the pattern", (pattern, *tables), (read,), run, is_cached=True)
    if lookups[key] not in graph.nodes:
        graph.nodes.append(lookups[key])
    pattern, *made = lookups[key].results
    graph.nodes.append(PermuteValues(result, source, pattern, tuple(made)))


def _pack(format: AnyFormat, array: Array) -> list[Stored]:
    return [Stored(*convert_cached(dense_pattern(array.shape), array.reshape(-1), format))]


def _look_up(key: tuple[AnyFormat, int], value_bytes: int, source: Stored) -> list[Any]:
    pattern = source.pattern
    if (found := pattern.derived.get(key)) is None:
        found = _convert(*key, value_bytes, pattern)
        if found[0].pattern is not pattern:  # which would make a cycle
            found = pattern.derived.setdefault(key, found)
    return found


def _convert(format: AnyFormat, tables: int, value_bytes: int, pattern: Pattern) -> list[Any]:
    permutation = conversion(pattern, format, value_bytes + 8 * tables)
    new, sources, runs, targets = permutation.pattern, permutation.sources, permutation.runs, permutation.targets
    if not tables:
        return [Stored(new, None)]
    if not isinstance(sources, np.ndarray):
        sources = np.arange(pattern.slots)[sources or slice(None)]
    sources = np.ascontiguousarray(sources, np.int64)

    def spread(table: Array, padding: int) -> Array:
        if targets is None:
            return np.ascontiguousarray(table, np.int64)
        slots = np.full(new.slots, padding, np.int64)
        slots[targets] = table
        return slots

    if tables == 1:
        return [Stored(new, None), spread(sources, -1)]
    bounds = np.arange(len(sources) + 1) if runs is None else np.append(runs, len(sources))
    return [Stored(new, None), sources, spread(bounds[:-1], 0), spread(bounds[1:], 0)]
