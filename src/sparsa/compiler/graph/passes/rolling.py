"""Loop rolling: independent steps that differ only in their arrays, sizes and offsets become one loop over those.

A model with many tables checks, looks up, groups and updates each in the same way. Each such *family* of steps is then
scheduled and compiled once, and threads share out its members.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from sparsa import heuristics
from sparsa.compiler.graph.fingerprint import described
from sparsa.compiler.graph.grouping import Bags, Compress, GroupBy
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.graph.nodes import Compute, ControlFlow, Graph, Node, names_of
from sparsa.compiler.graph.passes.slicing import Reserve
from sparsa.compiler.graph.places import Coordinates
from sparsa.compiler.graph.views import Concatenate, View
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Apply,
    Expression,
    Extent,
    Number,
    Operand,
    Structure,
    accesses,
    map_children,
)
from sparsa.compiler.notation.sizes import Size, constant_size

_ON_IDS = BoundsCheck, GroupBy, Compress, Bags, Coordinates, Concatenate


class Member(NamedTuple):
    """One turn of a loop: what stands for the body's operands, for its sizes, and for the results that leave it."""

    operands: tuple[Operand, ...]
    sizes: tuple[Size, ...]
    results: tuple[Operand, ...]


@dataclass(frozen=True, eq=False)
class Rolled(ControlFlow):
    """Runs its body once for each member, in any order or at once. `own` names the same things in the body."""

    body: Graph
    own: Member
    members: tuple[Member, ...]
    written: tuple[Operand, ...]

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(dict.fromkeys(operand for member in self.members for operand in member.operands))

    @functools.cached_property
    def results(self) -> tuple[Operand, ...]:
        return tuple(result for member in self.members for result in member.results)

    @property
    def writes(self) -> tuple[Operand, ...]:
        return self.written

    def describe(self) -> str:
        varying = (own for own in zip(*(m.operands + m.results for m in self.members)) if len(set(own)) > 1)
        return f"for each of {len(self.members)}, such as {names_of(dict.fromkeys(own[0] for own in varying))}:"


class _Step:
    """A node, with the steps that must run before it. Steps of one `level` do not depend on each other."""

    def __init__(self, node: Node, slices: Collection[Operand]) -> None:
        self.node, self.needs, self.level = node, list[_Step](), 0
        self.operands = (*node.operands, *(result for result in node.results if result in slices))
        self.offsets: list[Size] = []
        self.sizes: list[Size] = []
        self.key: Hashable = None
        if _is_fence(node):
            return
        self.sizes = [size.root for result in node.results for size in result.shape]
        if isinstance(node, View | Reserve):
            return

        holes: dict[Size, Size] = {}

        def hole_for(offset: Size) -> Size:
            holes[hole := Size(0)] = offset
            return hole

        blank, self.offsets = _with_offsets(node, hole_for), list(holes.values())
        text, things = described(Graph(nodes=[blank]), with_names=False)
        self.sizes = [thing for thing in things if isinstance(thing, Size) and thing not in holes]
        if not (isinstance(node, Compute) and (node.schedule is not None or node.result.structure)):
            bags = tuple(thing.is_bags for thing in things if isinstance(thing, Structure))
            self.key = text, bags, len(self.operands), *(operand for operand in node.operands if operand.by_value)


def _with_offsets(node: Node, change: Callable[[Size], Size | None]) -> Node:
    """Replaces the sizes and integers that a node computes with, other than strides, unless `change` gives None."""
    has_patterns = any(operand.structure for operand in node.operands)  # where a zero may decide what is absent

    def rewritten(part: Any, is_free: bool) -> Any:
        if isinstance(part, tuple):
            return tuple.__new__(type(part), [rewritten(item, is_free) for item in part])
        if isinstance(part, Extent) or (is_free and isinstance(part, Number) and part.dtype == INDEX_DTYPE):
            size = change(part.size if isinstance(part, Extent) else constant_size(int(part.value.real)))
            return part if size is None else Extent(size)
        if not isinstance(part, Expression):
            return part
        factors = part.operands if isinstance(part, Apply) and part.function.name == "multiply" else ()
        strides = [factor for factor in factors if isinstance(factor, Number)]
        is_free |= isinstance(part, Access)
        return map_children(part, lambda own: own if own in strides else rewritten(own, is_free))

    return replace(node, **{own.name: rewritten(getattr(node, own.name), not has_patterns) for own in fields(node)})


def _is_fence(node: Node) -> bool:
    """Nothing moves across a node that may run Python, or decide a size in a way that no rule shows."""
    if isinstance(node, Compute):
        return node.assembles or type(node) is not Compute
    return isinstance(node, ControlFlow) or not (node.writes or isinstance(node, (*_ON_IDS, View, Reserve)))


def _trusts_ids(node: Node) -> bool:
    """Whether it may rely on an earlier range check, to which no operand links it."""
    if not isinstance(node, Compute | BoundsCheck):
        return not isinstance(node, View | Reserve | Bags)
    read = accesses(node.value, node.target) if isinstance(node, Compute) else accesses(node.subscript)
    return any(accesses(*access.subscripts) for access in read)


def _steps(nodes: Sequence[Node], graph: Graph) -> list[_Step]:
    sources: dict[Size, set[Structure]] = collections.defaultdict(set)  # the patterns that each size is derived from
    for size, _, parts in graph.size_rules:
        sources[size.root] |= sources[parts[0].root] | sources[parts[1].root] if isinstance(parts, tuple) else {parts}
    slices = {slice for node in nodes if isinstance(node, Reserve) for slice in node.slices}
    makers: dict[Operand | Structure, _Step] = {}
    # Operands computed from no argument. Fusion may inline such ids, and then no subscript shows who needs their check.
    computed: set[Operand] = set()
    steps, since, checks, fence = list[_Step](), list[_Step](), list[_Step](), list[_Step]()
    for node in nodes:
        step = _Step(node, slices)
        step.key = step.key if graph.destinations.keys().isdisjoint(node.results) else None
        built = (structure for size in (*step.sizes, *step.offsets) for structure in sources[size.root])
        step.needs = [*fence, *(makers[own] for own in (*step.operands, *built) if own in makers)]
        if _is_fence(node) or (isinstance(node, BoundsCheck) and computed.issuperset(node.operands)):
            step.needs += since
            since, checks, fence = [], [], [step]
        else:
            step.needs += (other for other in since if _conflict(node, other.node))
            step.needs += checks if _trusts_ids(node) else ()
            since.append(step)
            checks += [step] * isinstance(node, BoundsCheck)
        step.level = 1 + max((other.level for other in step.needs), default=0)
        makers |= {r.structure: step for r in node.results if r.structure and r.structure not in makers}
        makers |= dict.fromkeys(node.results, step)
        computed.update(node.results if computed.issuperset(node.operands) else ())
        steps.append(step)
    return steps


def _conflict(one: Node, other: Node) -> bool:
    """Whether two nodes must keep their order because one writes in place.

    Any operand could be a view of what is written, so a writer passes only writers of other arrays.
    """
    if not (one.writes and other.writes):
        return bool(one.writes or other.writes)
    return not (set(one.writes).isdisjoint(other.operands) and set(other.writes).isdisjoint(one.operands))


Family = Sequence[_Step]


def _in_order(steps: Sequence[_Step]) -> Iterator[Family]:
    """Each family runs where its first member did, after whatever the other members need."""
    alike = collections.defaultdict[Hashable, list[_Step]](list)
    for step in steps:
        alike[(step.level, step.key) if step.key else step].append(step)
    families = {step: own if len(own) >= heuristics.FEWEST_ROLLED else [step] for own in alike.values() for step in own}
    places, done = {step: place for place, step in enumerate(steps)}, set[_Step]()
    pending = list(reversed(steps))
    while pending:
        if (step := pending.pop()) in done:
            continue
        if waiting := {other for member in families[step] for other in member.needs} - done:
            pending += step, *sorted(waiting, key=places.__getitem__, reverse=True)
        else:
            done.update(families[step])
            yield families[step]


def _rolled(families: Sequence[Family]) -> Rolled:
    """The families have a member for each turn. Only the last one's results leave the loop."""
    body, holes, offsets = Graph(), list[Size](), [list[Size]() for _ in families[0]]
    for family in families:
        columns = zip(*(step.offsets for step in family))

        def hole_for(_: Size) -> Size | None:
            column = next(columns)  # noqa: B023
            if column[0].constant is not None and all(size.constant == column[0].constant for size in column):
                return None
            for own, size in zip(offsets, column):
                own.append(size)
            holes.append(Size(column[0].example))
            return holes[-1]

        body.nodes.append(_with_offsets(family[0].node, hole_for))
    turns = list(zip(*families))
    read = [[operand for step in turn for operand in step.operands] for turn in turns]
    inner = {r for step in turns[0] for r in step.node.results if r not in step.operands}
    members = [
        Member(
            tuple(operand for operand, first in zip(operands, read[0]) if first not in inner),
            (*(size for step in turn for size in step.sizes), *own),
            turn[-1].node.results,
        )
        for turn, operands, own in zip(turns, read, offsets)
    ]
    body.outputs = list(members[0].results)
    sizes = *(size for step in turns[0] for size in step.sizes), *holes
    written = tuple(operand for family in families for step in family for operand in step.node.writes)
    return Rolled(body, members[0]._replace(sizes=sizes), tuple(members), written)


def _feeds(loop: Sequence[Family], family: Family, readers: dict[Operand, list[_Step | None]]) -> bool:
    """Whether each turn of a loop only prepares ids for one member of the family, and so can wait for it."""
    last, node = loop[-1], loop[-1][0].node
    is_on_ids = all(own.dtype.kind in "iu" and not own.structure for own in (*node.operands, *node.results))
    if len(last) != len(family) or node.is_needed or not is_on_ids or last[0].operands != node.operands:
        return False
    if any(r is not step for own, step in zip(last, family) for result in own.node.results for r in readers[result]):
        return False
    return len({*map(_sharing, zip(*loop, family))}) == 1


def _sharing(turn: Sequence[_Step]) -> tuple[int, ...]:
    """Which of these steps' operands and sizes are the same."""
    numbers: dict[object, int] = {}
    things = (thing for step in turn for thing in (*step.operands, *step.node.results, *step.sizes))
    return tuple(numbers.setdefault(thing, len(numbers)) for thing in things)


def roll(nodes: Sequence[Node], graph: Graph) -> Sequence[Node]:
    """Only a program with many checks, groupings, updates or pieces is rolled. Any other keeps its order."""
    kinds = collections.Counter(type(node) for node in nodes if node.writes or isinstance(node, _ON_IDS))
    if max(kinds.values(), default=0) < heuristics.FEWEST_ROLLED and not any(isinstance(n, Reserve) for n in nodes):
        return nodes
    steps, readers = _steps(nodes, graph), collections.defaultdict[Operand, list[_Step | None]](list)
    readers |= {output: [None] for output in (*graph.outputs, *graph.measured)}
    for step in steps:
        for operand in step.node.operands:
            readers[operand].append(step)
    loops: list[list[Family]] = []
    for family in _in_order(steps):
        feeding = next((loop for loop in loops if _feeds(loop, family, readers)), []) if family[1:] else []
        if feeding:
            loops.remove(feeding)
        loops.append([*feeding, family])
    return [_rolled(loop) if loop[0][1:] else loop[0][0].node for loop in loops]
