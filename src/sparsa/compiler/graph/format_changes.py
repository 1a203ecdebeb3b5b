"""Adds conversions to a graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from sparsa import heuristics
from sparsa.compiler.formats.format import (
    AnyFormat,
    Format,
    at_rank,
    family_format,
    is_masked,
    keeps_repeats,
    may_repeat,
    parts_of,
    plain_format,
    sized_for,
    stores_only_entries,
)
from sparsa.compiler.formats.levels import Compressed, Dense
from sparsa.compiler.graph.callbacks import HostCallback
from sparsa.compiler.graph.nodes import Backward, Graph, Node
from sparsa.compiler.notation.expressions import Access, Index, Operand, Structure, everywhere
from sparsa.compiler.notation.notation_printer import format_name, public_format
from sparsa.compiler.notation.sizes import Size


@dataclass(frozen=True, eq=False)
class Convert(Node):
    """The same entries in another format. `format` is the result's as users see it."""

    result: Operand
    source: Operand
    format: AnyFormat

    def pull_back(self, backward: Backward, cotangents: Sequence[Operand | None]) -> None:
        indices = everywhere(self.source)
        backward.contribute(Access(self.source, indices), Access(cotangents[0] or self.result, indices), indices)

    def describe(self) -> str:
        return f"{self.result.name} = convert({self.source.name}, {format_name(self.result)})"


def decide_widths(graph: Graph, format: AnyFormat, shape: Sequence[Size]) -> AnyFormat:
    """The sized format, with limits that keep later calls on the same side of each choice of index width."""
    for part in parts_of(format):
        for coordinate, level in zip(part.coordinates, part.levels):
            if level.stores_coordinates and level.index is None and not coordinate.modulus:
                dimensions = coordinate.base.dimensions
                for dimension in dimensions:
                    graph.is_at_most(shape[dimension], min((2**31 - 1) * coordinate.divisor // len(dimensions), 2**62))
    return sized_for(format, [size.example for size in shape])


def convert(graph: Graph, source: Operand, format: AnyFormat, name: str | None = None) -> Operand:
    """Asking twice gives the same operand, and converting back gives the original."""
    maker = next((node for node in graph.nodes if isinstance(node, Convert) and node.result is source), None)
    if maker and _keeps_entries(maker) and name is None:
        source = maker.source
        if format == public_format(source):
            return source
    for node in graph.nodes:
        if isinstance(node, Convert) and node.source is source and node.format == format:
            return node.result
    stays_ones = stores_only_entries(format) and (keeps_repeats(format) or not may_repeat(source.format))
    # Operands that share a pattern share its conversion too, so they are still iterated together.
    structure = Structure(source.structure.density if source.structure else 1.0)
    structure = graph.known.setdefault(("converted", source.structure or source, source.format, format), structure)
    result = Operand(
        name or source.name,  # a schedule can go on calling it by the user's name
        source.dtype,
        source.shape,
        decide_widths(graph, format, source.shape),
        structure,
        has_values=source.has_values or not stays_ones,
    )
    graph.nodes.append(Convert(result, source, format))
    return result


def patterns_at_hand(graph: Graph, given: Iterable[Structure] = ()) -> set[Structure]:
    """Those that Python has before a call: the arguments', the `given` ones, and what it keeps for each of those."""
    found = {*given, *(operand.structure for _, operand in graph.inputs if operand.structure)}
    for node in graph.nodes:
        is_cached = isinstance(node, Convert) or (isinstance(node, HostCallback) and node.is_cached)
        if is_cached and node.operands[0].structure in found:
            found.update(result.structure for result in node.results if result.structure)
    return found


def _keeps_entries(node: Convert) -> bool:
    source = node.source
    is_exact = stores_only_entries(node.format) or is_masked(node.format)
    return source.is_sparse and is_exact and not may_repeat(source.format)


def in_order(
    graph: Graph, access: Access, indices: Sequence[Index], repeats: Literal["anywhere", "last"] | None = None
) -> Access:
    """An access to the same entries, stored in plain levels that follow this order of the indices.

    `repeats` says at which levels a coordinate may come twice. Without it, repeated entries are summed.
    """
    operand = access.operand
    order = sorted(range(len(operand.shape)), key=lambda dimension: indices.index(access.indices[dimension]))
    if repeats == "anywhere":
        format: Format = plain_format(order, at_rank(family_format("coo"), len(order)).levels)
    elif repeats == "last":
        format = plain_format(order, [*[Compressed()] * (len(order) - 1), Compressed(nonunique=True)])
    else:
        has_rows = len(order) == 2 and graph.is_at_most(operand.shape[order[0]], heuristics.MOST_DENSE_ROWS)
        format = plain_format(order, [Dense() if has_rows else Compressed(), *[Compressed()] * (len(order) - 1)])
    return Access(convert(graph, operand, format), access.subscripts)


def storage_order(access: Access) -> list[Index]:
    coordinates = parts_of(access.operand.format)[0].coordinates
    dimensions = (dimension for coordinate in coordinates for dimension in sorted(coordinate.base.dimensions))
    return list(dict.fromkeys(access.indices[dimension] for dimension in dimensions))


def without_repeats(graph: Graph, access: Access) -> Access:
    """An access in which repeated coordinates have been summed."""
    return in_order(graph, access, storage_order(access)) if may_repeat(access.operand.format) else access
