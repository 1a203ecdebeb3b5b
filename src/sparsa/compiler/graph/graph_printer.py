"""Graph as text: for people, and as the key under which its code is cached."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sparsa.compiler.formats.format import AnyFormat, with_levels
from sparsa.compiler.graph.nodes import BoundsCheck, Compute, CustomOp, Graph, HostCallback, Node, Scan, View
from sparsa.compiler.notation.expressions import Index, Operand
from sparsa.compiler.notation.notation_printer import show
from sparsa.compiler.notation.sizes import Size


def public_format(operand: Operand) -> AnyFormat:
    """The format, without the index widths that are the default."""
    return with_levels(operand.format, lambda _, level: replace(level, index=None) if level.index == 32 else level)


def format_name(operand: Operand) -> str:
    return public_format(operand).name or str(public_format(operand))


def format_operand(operand: Operand) -> str:
    if operand.by_value:
        return f"{operand.name}: {operand.dtype}, by value"
    shape = " x ".join("?" if size.constant is None else str(size.constant) for size in operand.shape) or "0-d"
    notes = [] if operand.strides == "packed" else ["strided"]
    return ", ".join(
        [f"{operand.name}: {operand.dtype if operand.has_values else 'ones'}", shape, format_name(operand), *notes]
    )


def _listed(operands: Sequence[Operand]) -> str:
    return ", ".join(operand.name for operand in operands)


def format_node(node: Node) -> str:
    if isinstance(node, Compute):
        return f"{show(node.target)} = {show(node.value, casts=False)}"
    if isinstance(node, BoundsCheck):
        return f"check the range of {show(node.subscript, casts=False)}"
    if isinstance(node, HostCallback):
        return f"{_listed(node.results)} = {node.label}({_listed(node.operands)})"
    if isinstance(node, Scan):
        carries = (f"{a.inner.name} from {a.outer.name} to {b.name}" for a, b in zip(node.carries, node.body.outputs))
        slices = (f"{link.inner.name} in {link.outer.name}" for link in node.slices)
        stacked = (f"stack {output.name}" for output in node.body.outputs[len(node.carries) :])
        ends = [f"until {link.inner.name}" for link in node.carries if link.stops] + ["reverse"] * node.reverse
        return f"{_listed(node.results)} = scan({', '.join([*carries, *slices, *stacked, *ends])})"
    if isinstance(node, CustomOp):
        return node.describe(lambda thing: str(thing.constant or "?") if isinstance(thing, Size) else thing.name)
    if isinstance(node, View):
        return f"{node.result.name} = view({node.source.name})"
    return f"{node.result.name} = convert({node.source.name}, {format_name(node.result)})"


def fingerprint(graph: Graph) -> str:
    """All that the generated code depends on. Graphs that differ only in example sizes have the same one."""
    numbers: dict[object, str] = {}
    lines: list[object] = [graph.argument_count]

    def name(thing: Any) -> str:
        thing = thing.root if isinstance(thing, Size) else thing
        if thing not in numbers:
            numbers[thing] = f"_{len(numbers)}"
            lines.append((numbers[thing], _describe(thing, name)))
        return numbers[thing]

    lines += [(place, name(thing)) for place, thing in [*graph.inputs, *graph.size_arguments]]
    for node in graph.all_nodes():
        if isinstance(node, Compute):
            texts = [show(part, name) for part in (node.target, node.value, node.source) if part]
            lines.append((texts, [*map(name, node.indices)], node.orders, node.schedule, node.pads, node.is_planned))
            lines.append(node.result.pattern_owner and name(node.result.pattern_owner[0]))
        elif isinstance(node, BoundsCheck):
            lines.append((show(node.subscript, name), name(node.size), [*map(name, node.indices)]))
        else:
            lines.append((type(node).__name__, [*map(name, node.results)], [*map(name, node.operands)]))
        if isinstance(node, CustomOp):
            lines.append((node.describe(name), [*map(name, node.writes)]))
        elif isinstance(node, HostCallback):
            lines.append((node.is_cached, node.adopts))
        elif isinstance(node, Scan):
            inner = [*(link.inner for link in node.carries + node.slices), *node.body.outputs]
            lines.append((len(node.carries), len(node.body.nodes), [*map(name, inner)], name(node.steps), node.reverse))
            lines.append([link.stops for link in node.carries])
    for size, operation, operands in graph.size_rules:
        lines.append((name(size), operation, [*map(name, operands if isinstance(operands, tuple) else [operands])]))
    lines += [*map(name, graph.supplied)], [*map(name, graph.outputs)]
    lines.append([(name(result), name(place)) for result, place in graph.destinations.items()])
    lines.append([(name(size), low, high) for size, low, high in graph.limits])
    return "\n".join(map(str, lines))


def _describe(thing: object, name: Callable[[Any], str]) -> object:
    if isinstance(thing, Operand):
        kind = thing.dtype.name, str(thing.format), thing.has_values, thing.strides, thing.by_value
        return (
            thing.name,
            kind,
            [*map(name, thing.shape)],
            thing.structure and name(thing.structure),
            (thing.pattern_owner or ())[1:],
        )
    if isinstance(thing, Index):
        return thing.name, name(thing.extent)
    return thing.constant if isinstance(thing, Size) else None
