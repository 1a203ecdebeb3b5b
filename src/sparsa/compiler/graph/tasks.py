"""Tuning tasks: a graph's kernels as logical computations, whatever the user's variables are called."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.notation.expressions import (
    Access,
    Index,
    Operand,
    Previous,
    outer_reductions,
    subexpressions,
    substitute,
)
from sparsa.compiler.notation.notation_printer import format_name, show

_INDEX_LETTERS = "ijklmnpqrsuvw"


def letter(number: int) -> str:
    """What a record calls an operand. The result is number zero."""
    return "Y" if not number else "ABCDEFGHIJKLMNOPQRSTUVWX"[number - 1] if number <= 24 else f"T{number}"


def with_index_names(node: Compute, names: list[str]) -> Compute:
    new: dict[Any, Any] = {index: replace(index, name=name) for index, name in zip(node.indices, names)}
    new |= {
        part: replace(part, index=new[part.index]) for part in subexpressions(node.value) if isinstance(part, Previous)
    }
    value = substitute(node.value, new)
    for reduction in outer_reductions(value):
        value = substitute(value, {reduction: replace(reduction, indices=tuple(new[i] for i in reduction.indices))})
    target, source = (
        a and Access(a.operand, tuple(substitute(s, new) for s in a.subscripts)) for a in (node.target, node.source)
    )
    indices = tuple(new[index] for index in node.indices)
    return replace(node, target=target or node.target, source=source, value=value, indices=indices)


@dataclass(frozen=True, eq=False)
class Task:
    """One node of a graph, before any format or schedule is chosen for it."""

    original: Compute
    constants: Collection[Operand]

    @functools.cached_property
    def node(self) -> Compute:
        """With the names of indices that its schedules use."""
        count = len(self.original.indices)
        return with_index_names(self.original, [*_INDEX_LETTERS, *(f"i{number}x" for number in range(count))])

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        return (self.original.result, *self.original.operands)

    @functools.cached_property
    def key(self) -> str:
        """Stored records are found by this text, so it must stay as it is from release to release."""

        def name(thing: Any) -> str:
            if isinstance(thing, Operand):
                return letter(self.operands.index(thing))
            return thing.name if isinstance(thing, Index) else "size"

        structures = [operand.structure for operand in self.operands]
        parts = [f"{show(self.node.target, name)} = {show(self.node.value, name)}"]
        for number, operand in enumerate(self.operands):
            words = [name(operand), str(operand.dtype) if operand.has_values else "ones"]
            words += [format_name(operand)] if operand.shape else []
            words += ["strided"] * (operand.strides != "packed")
            if operand.structure and (first := structures.index(operand.structure)) < number:
                words.append(f"on the pattern of {letter(first)}")
            parts.append(" ".join(words))
        return "; ".join(parts)


def find_tasks(graph: Graph, constants: Collection[Operand]) -> list[Task]:
    """A kernel that has the user's schedule, or that runs only once, is left alone."""
    nodes = (node for node in graph.all_nodes() if isinstance(node, Compute))
    return [Task(n, constants) for n in nodes if n.indices and n.schedule is None and n.result not in constants]
