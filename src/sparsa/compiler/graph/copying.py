"""Copies a graph with sizes of its own, so that it can be extended and specialised for another call."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.sizes import Size


def with_own_sizes(graph: Graph) -> tuple[Graph, list[Size]]:
    """The copy, and all its sizes. Whatever holds no size is shared with the original."""
    copies: dict[int, Any] = {}
    sizes: list[Size] = []

    def copied(part: Any) -> Any:
        if id(part) not in copies:
            copies[id(part)] = rebuilt(part)
        return copies[id(part)]

    def rebuilt(part: Any) -> Any:
        if isinstance(part, Size):
            sizes.append(size := Size(part.example, part.constant is not None))
            if part.root is not part:
                copied(part.root).unify(size)
            return size
        if isinstance(part, list | set | frozenset):
            return type(part)(map(copied, part))
        if isinstance(part, dict):
            return {copied(key): copied(value) for key, value in part.items()}
        if isinstance(part, functools.partial):
            return functools.partial(part.func, *map(copied, part.args), **copied(part.keywords))
        if isinstance(part, tuple):
            items = [*map(copied, part)]
            return part if all(new is old for new, old in zip(items, part)) else tuple.__new__(type(part), items)
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            fields = {field.name: copied(getattr(part, field.name)) for field in dataclasses.fields(part)}
            if any(value is not getattr(part, name) for name, value in fields.items()):
                part = object.__new__(type(part))
                part.__dict__.update(fields)  # most nodes are frozen
        return part

    return copied(graph), sizes
