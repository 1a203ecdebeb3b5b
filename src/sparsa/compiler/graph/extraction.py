"""Makes a graph of its own out of some nodes of another.

It takes the sizes that its operands do not show as numbers.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from sparsa.compiler.graph.nodes import Graph, Node, SizeRule
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Extent,
    Index,
    Operand,
    Reduce,
    Structure,
    subexpressions,
)
from sparsa.compiler.notation.sizes import Size
from sparsa.storage.handle import SHAPE


class SizeSource(NamedTuple):
    """A flat argument of the whole graph: a number, or else an array or a pattern's handle, with an axis."""

    place: int
    axis: int | None = None
    is_handle: bool = False

    def read(self, flat: Sequence[Any]) -> int:
        if self.axis is None:
            return int(flat[self.place])
        size: int = flat[self.place].item(SHAPE + self.axis) if self.is_handle else flat[self.place].shape[self.axis]
        return size


def sizes_in(value: object) -> Iterator[Size]:
    if isinstance(value, Size):
        yield value.root
    elif isinstance(value, Operand):
        yield from sizes_in(value.shape)
    elif isinstance(value, tuple | list):
        yield from (size for part in value for size in sizes_in(part))
    elif isinstance(value, Node):
        yield from sizes_in([getattr(value, own.name) for own in fields(value)])
    elif isinstance(value, Graph):
        yield from sizes_in(value.nodes)
    elif isinstance(value, Expression):
        for part in subexpressions(value):
            if isinstance(part, Index | Extent):
                yield (part.extent if isinstance(part, Index) else part.size).root
            elif isinstance(part, Access | Reduce):
                yield from sizes_in(part.operand if isinstance(part, Access) else part.indices)


class Sizes:
    """Where a graph's sizes come from."""

    def __init__(self, graph: Graph) -> None:
        self.sources = {size.root: SizeSource(place) for place, size in graph.size_arguments}
        for place, operand in graph.inputs:
            for axis, size in enumerate(operand.shape):
                self.sources.setdefault(size.root, SizeSource(place, axis, operand.structure is not None))
        self._rules: dict[Size, list[SizeRule]] = {}
        for rule in graph.size_rules:
            self._rules.setdefault(rule.size.root, []).append(rule)

    def derivation(
        self, size: Size, bound: Collection[Size], structures: Collection[Structure | None], within: Sequence[Size] = ()
    ) -> list[SizeRule | Size] | None:
        """The rules that give a size, after the sizes that have to be read from arguments. None if nothing does."""
        if size.constant is not None or size.root in bound:
            return []
        if size.root in self.sources:
            return [size.root]
        for rule in self._rules.get(size.root, ()) if size.root not in within else ():
            if isinstance(rule.operands, Structure):
                if rule.operands in structures:
                    return [rule]
                continue
            left, right = (self.derivation(side, bound, structures, [*within, size.root]) for side in rule.operands)
            if left is not None and right is not None:
                return [*left, *right, rule]
        return None


def needed_by(nodes: Sequence[Node], outputs: Iterable[Operand], given: Collection[Operand] = ()) -> list[Node]:
    """The nodes that the outputs depend on, other than through the `given` operands."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if any(result in needed and result not in given for result in node.results):
            needed.update(node.operands)
            kept.append(node)
    return kept[::-1]


def depending_on(nodes: Sequence[Node], operands: Iterable[Operand]) -> set[Operand]:
    """The operands, and all that the nodes compute from any of them."""
    dependent = set(operands)
    for node in nodes:
        if not dependent.isdisjoint(node.operands):
            dependent.update(node.results)
    return dependent


def extract(
    graph: Graph, inputs: Sequence[Operand], nodes: Sequence[Node], outputs: Sequence[Operand]
) -> tuple[Graph, tuple[SizeSource, ...]] | None:
    """The new graph takes the inputs, and then the sizes from these sources. None if a size is out of its reach."""
    part, sizes, sources = (
        Graph(nodes=list(nodes), outputs=list(outputs), _temporaries=graph._temporaries),
        Sizes(graph),
        [],
    )
    for operand in inputs:
        part.inputs.append((part.argument_count, operand))
        part.argument_count += 1 if operand.structure is None else 2
    bound = set(sizes_in(list(inputs)))
    structures = {operand.structure for operand in (*inputs, *(result for node in nodes for result in node.results))}
    for size in dict.fromkeys(sizes_in(list(nodes))):
        if (steps := sizes.derivation(size, bound, structures)) is None:
            return None
        for step in dict.fromkeys(steps):
            if isinstance(step, Size):
                part.size_arguments.append((part.argument_count, step))
                part.argument_count += 1
                sources.append(sizes.sources[step])
            else:
                part.size_rules.append(step)
            bound.add(step if isinstance(step, Size) else step.size.root)
    return part, tuple(sources)
