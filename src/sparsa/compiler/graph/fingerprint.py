"""A graph as the text under which its code is cached."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from sparsa.compiler.graph.callbacks import HostCallback
from sparsa.compiler.graph.nodes import Graph, Name, Node
from sparsa.compiler.notation.expressions import Expression, Index, Operand, Structure
from sparsa.compiler.notation.notation_printer import show
from sparsa.compiler.notation.sizes import Size


def fingerprint(graph: Graph, with_names: bool = True) -> str:
    """All that the generated code depends on. Graphs that differ only in example sizes have the same one."""
    return described(graph, with_names)[0]


def described(graph: Graph, with_names: bool) -> tuple[str, list[object]]:
    """The fingerprint, and the operands, indices, sizes and structures that it numbers."""
    numbers: dict[object, str] = {}
    lines: list[object] = [graph.argument_count]

    def name(thing: Any) -> str:
        thing = thing.root if isinstance(thing, Size) else thing
        if thing not in numbers:
            numbers[thing] = f"_{len(numbers)}"
            lines.append((numbers[thing], _describe(thing, name, with_names)))
        return numbers[thing]

    def text(value: Any) -> object:
        if isinstance(value, Operand | Size | Structure):
            return name(value)
        if isinstance(value, tuple | list):
            return [*map(text, value)]
        if isinstance(value, HostCallback):  # what Python does in it is no part of the code
            return type(value).__name__, text((value.results, value.operands, value.is_cached))
        if isinstance(value, Node):
            return type(value).__name__, [text(getattr(value, own.name)) for own in fields(value)]
        if isinstance(value, Graph):
            return text((value.nodes, value.outputs))
        return show(value, name) if isinstance(value, Expression) else str(value)

    parts = graph.inputs, graph.size_arguments, graph, graph.size_rules, graph.supplied, graph.limits
    ends = text((*parts, [*graph.destinations.items()]))
    return "\n".join(map(str, [*lines, ends])), list(numbers)


def _describe(thing: object, name: Name, with_names: bool) -> object:
    if isinstance(thing, Operand):
        kind = thing.dtype.name, str(thing.format), thing.has_values, thing.strides, thing.by_value
        owner = thing.pattern_owner and (name(thing.pattern_owner[0]), thing.pattern_owner[1])
        return (
            thing.name * with_names,
            kind,
            [*map(name, thing.shape)],
            thing.structure and name(thing.structure),
            owner,
        )
    if isinstance(thing, Index):
        return thing.name * with_names, name(thing.extent)
    return thing.constant if isinstance(thing, Size) else None
