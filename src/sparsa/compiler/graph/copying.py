"""Copies graphs and parts of them, so that what was traced once can be used on other operands or sizes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sparsa.compiler.graph.nodes import Graph, Node
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.sizes import Size


class Copier:
    """Copies whatever holds one of the `replaced` objects, or a size if it `renews_sizes`. The rest is shared.

    The copy of a loop's body becomes part of the graph `into`, if there is one.
    """

    def __init__(
        self, replaced: Iterable[tuple[Any, Any]] = (), into: Graph | None = None, renews_sizes: bool = False
    ) -> None:
        self._copies = {id(old): new for old, new in replaced}
        self._into, self._renews_sizes = into, renews_sizes
        self.sizes: list[Size] = []

    def __call__(self, part: Any) -> Any:
        if id(part) not in self._copies:
            self._copies[id(part)] = self._rebuilt(part)
        return self._copies[id(part)]

    def add(self, nodes: Iterable[Node]) -> None:
        """Adds copies to the graph. Their results are other operands, even if nothing in them changes."""
        assert self._into is not None
        for node in nodes:
            self._copies.update({id(result): dataclasses.replace(self(result)) for result in node.results})
            self._into.nodes.append(self(node))

    def _rebuilt(self, part: Any) -> Any:
        if isinstance(part, Size):
            if not self._renews_sizes:
                return part
            self.sizes.append(size := Size(part.example, part.constant is not None))
            if part.root is not part:
                self(part.root).unify(size)
            return size
        if isinstance(part, Graph) and self._into is not None:
            body = self._into.nested()
            body.nodes, body.outputs = self(part.nodes), self(part.outputs)
            return body
        if isinstance(part, list | set | frozenset):
            return type(part)(map(self, part))
        if isinstance(part, dict):
            return {self(key): self(value) for key, value in part.items()}
        if isinstance(part, functools.partial):
            return functools.partial(part.func, *map(self, part.args), **{k: self(v) for k, v in part.keywords.items()})
        if isinstance(part, tuple):
            items = [*map(self, part)]
            return part if all(new is old for new, old in zip(items, part)) else tuple.__new__(type(part), items)
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            fields = {field.name: self(getattr(part, field.name)) for field in dataclasses.fields(part)}
            if any(value is not getattr(part, name) for name, value in fields.items()):
                part = object.__new__(type(part))
                part.__dict__.update(fields)  # most nodes are frozen
        return part


def with_own_sizes(graph: Graph) -> tuple[Graph, list[Size]]:
    """A copy that can be extended and specialised for another call, and all its sizes."""
    copier = Copier(renews_sizes=True)
    return copier(graph), copier.sizes


class Subgraph(NamedTuple):
    """A traced function: the nodes that lead from some inputs to some outputs. They may read other operands too."""

    inputs: tuple[Operand, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Operand, ...]

    @staticmethod
    def between(inputs: Sequence[Operand], nodes: Sequence[Node], outputs: Sequence[Operand]) -> Subgraph:
        """Of these nodes, those that depend on the inputs and that the outputs need."""
        reached, graph = set(inputs), Graph(outputs=list(outputs))
        for node in nodes:
            if not reached.isdisjoint(node.operands):
                reached.update(node.results)
                graph.nodes.append(node)
        graph.drop_dead_nodes()
        return Subgraph(tuple(inputs), tuple(graph.nodes), tuple(outputs))

    @property
    def borrowed(self) -> list[Operand]:
        """What it reads or gives, without being given or making it."""
        own = set(self.inputs).union(*(node.results for node in self.nodes))
        read = Graph(nodes=list(self.nodes), outputs=list(self.outputs)).reads()
        return [operand for operand in read if operand not in own]

    def inline(self, graph: Graph, given: Sequence[Operand]) -> list[Operand]:
        """Adds the nodes again, on operands that are laid out as the inputs are, and gives the outputs."""
        copier = Copier(zip(self.inputs, given, strict=True), graph)
        copier.add(self.nodes)
        return [*map(copier, self.outputs)]
