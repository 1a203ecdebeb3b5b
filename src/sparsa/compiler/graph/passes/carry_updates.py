"""Makes a loop update a dense carry in place where only some sparse tensors' entries change it.

`where(frontier, depth, levels)` and `visited | frontier` then cost what the frontier holds, and not a pass over all.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparsa.compiler.graph.nodes import Compute, Node, Scan
from sparsa.compiler.graph.views import View, is_packed
from sparsa.compiler.notation.expressions import (
    Access,
    Apply,
    Expression,
    On,
    Operand,
    Previous,
    Reduce,
    accesses,
    subexpressions,
)
from sparsa.compiler.notation.presence import ALWAYS, Presence, either, masked, presence

_ZERO_IS_NEUTRAL = frozenset({"add", "logical_or", "logical_xor", "bitwise_or", "bitwise_xor"})


@dataclass(frozen=True, eq=False)
class Overwrite(Node):
    """The next computation writes its `target` into the memory of `old`, which stays wherever its value is absent."""

    makes = ()

    old: Operand
    target: Operand

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        return (self.old,)

    @property
    def writes(self) -> tuple[Operand, ...]:
        return (self.old,)

    def describe(self) -> str:
        return f"{self.target.name} overwrites {self.old.name}"


def with_updates_in_place(loop: Scan) -> list[Node]:
    """The nodes of its body."""
    nodes = list(loop.body.nodes)
    for link, end in zip(loop.carries, () if loop.writes else loop.body.outputs):
        nodes = _updating(nodes, link.inner, end, loop.body.outputs) or nodes
    return nodes


def _updating(nodes: list[Node], first: Operand, last: Operand, outputs: Sequence[Operand]) -> list[Node] | None:
    """With `last` made from `first` by updates in place. None if it is not, or an old value is read too late."""
    if last is first:
        return nodes
    node = next((node for node in nodes if isinstance(node, Compute) and node.result is last), None)
    if node is None or node.schedule is not None or node.target.is_scatter or not is_packed(last):
        return None
    if any(isinstance(part, Reduce | Previous) for part in subexpressions(node.value)):
        return None
    for old in (access for access in accesses(node.value) if access.subscripts == node.target.subscripts):
        changes = _changes(node.value, old) if is_packed(old.operand) and old.operand not in outputs else None
        if changes is None or changes == either():
            continue
        aliases = {old.operand}
        for view in (other for other in nodes if isinstance(other, View)):
            aliases.update(view.results if view.source in aliases else ())
        if aliases.intersection(outputs) or any(a.operand in aliases and a != old for a in accesses(node.value)):
            continue
        # It waits for the other readers of the old value, unless a reader of the new, or an update, comes first.
        place = max(place for place, other in enumerate(nodes) if aliases.intersection(other.operands))
        before = [other for other in nodes[: place + 1] if other is not node]
        if not any(last in other.operands or other.writes for other in before[nodes.index(node) :]):
            update = Overwrite(old.operand, last), replace(node, value=masked(changes, node.value))
            if updated := _updating([*before, *update, *nodes[place + 1 :]], first, old.operand, outputs):
                return updated
    return None


def _changes(value: Expression, old: Access) -> Presence | None:
    """Where a value may differ from the old element. None if that is anywhere."""
    ways: list[tuple[Expression, Expression]] = []  # the value is the first wherever the second is absent
    match value:
        case Access() if value == old:
            return either()
        case On(mask, inner) if presence(mask) == ALWAYS:
            return _changes(inner, old)
        case Apply(_, function, (condition, _, otherwise)) if function.name == "where":
            ways = [(otherwise, condition)]
        case Apply(_, function, (left, right)) if function.name in _ZERO_IS_NEUTRAL or function.name == "subtract":
            ways = [(left, right), (right, left)][: 1 if function.name == "subtract" else 2]
    for kept, sparse in ways:
        if presence(sparse) != ALWAYS and (changes := _changes(kept, old)) is not None:
            return either(changes, presence(sparse))
    return None
