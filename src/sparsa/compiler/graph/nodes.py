"""Graph: a whole program, as a list of nodes in the order that they run."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sparsa.compiler.formats.coordinates import Coordinate
from sparsa.compiler.formats.format import AnyFormat
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.scan_loop import Link
from sparsa.compiler.notation.expressions import Access, Expression, Index, Operand, Structure, accesses
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.storage.pattern import Pattern


@dataclass(frozen=True, eq=False)
class Compute:
    """`target = value`, which one band of loops can do: at most one reduction, and formats that agree.

    `orders` holds the axes in loop order, over `indices`; once, or once for each part of a composite.
    The target is dense, or shares the pattern of `source`, or else `assembles` a new one. If a dense
    target's subscripts are computed, the value is a reduction that folds into the places they give.
    """

    target: Access
    value: Expression
    indices: tuple[Index, ...]
    orders: tuple[tuple[Coordinate, ...], ...]
    source: Access | None = None
    schedule: Schedule | None = None
    differentiable: bool = True
    pads: bool = False  # whether a planned format stores zeros that the user's operand lacks, so a NaN must be reported
    is_planned: bool = False  # whether the schedule is the planner's and not the user's

    @property
    def result(self) -> Operand:
        return self.target.operand

    @property
    def results(self) -> tuple[Operand, ...]:
        return (self.result,)

    @property
    def assembles(self) -> bool:
        return self.result.structure is not None and self.source is None

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        read = accesses(self.value, *self.target.subscripts, *([self.source] if self.source else []))
        return tuple(dict.fromkeys(access.operand for access in read))


@dataclass(frozen=True, eq=False)
class Convert:
    """The same entries in another format. `format` is the result's as users see it."""

    result: Operand
    source: Operand
    format: AnyFormat

    @property
    def results(self) -> tuple[Operand, ...]:
        return (self.result,)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class View:
    """The source's packed values, seen in another shape or on another operand's pattern. Nothing runs."""

    result: Operand
    source: Operand

    @property
    def results(self) -> tuple[Operand, ...]:
        return (self.result,)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.source, self.result.pattern_owner[0]) if self.result.pattern_owner else (self.source,)


@dataclass(frozen=True, eq=False)
class BoundsCheck:
    """Fails unless a subscript lies in `range(size)` at every point of its indices."""

    subscript: Expression
    size: Size
    indices: tuple[Index, ...]
    results = ()

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(dict.fromkeys(access.operand for access in accesses(self.subscript)))


@dataclass(frozen=True, eq=False)
class HostCallback:
    """Work on patterns that Python does. No gradient passes through it.

    `run` takes each packed array as it is, and each tensor as a `Stored` without its values.
    It gives a contiguous array or a `Stored` for each result. One that `is_cached` keeps its results on its
    one operand's pattern, so for an argument's it is looked up before the call; any other is called back.
    One that `adopts` only takes over the arrays of a pattern that the program has built.
    """

    label: str
    results: tuple[Operand, ...]
    operands: tuple[Operand, ...]
    run: Callable[..., Sequence[Any]]
    is_cached: bool = False
    adopts: bool = False


Cotangents = Sequence[Operand | None]


@dataclass(frozen=True, eq=False)
class Scan:
    """A loop. Its body also reads operands from outside, and has the same sizes as the graph around it.

    The body's outputs are the next carries, then what is stacked; the results are the last carries, then
    the stacks. `backward` adds the nodes that map the results' cotangents to those of the wanted operands.
    """

    body: Graph
    carries: tuple[Link, ...]
    slices: tuple[Link, ...]
    results: tuple[Operand, ...]
    steps: Size
    reverse: bool
    backward: Callable[[Scan, Graph, Cotangents, Sequence[bool]], Cotangents]

    @functools.cached_property
    def borrowed(self) -> tuple[Operand, ...]:
        own = {link.inner for link in self.carries + self.slices}.union(*(node.results for node in self.body.nodes))
        return tuple(operand for operand in self.body.reads() if operand not in own)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*(link.outer for link in self.carries + self.slices), *self.borrowed)

    def pruned(self, needed: Collection[Operand]) -> Scan:
        """Without the stacks, carries and slices that the needed results do not depend on."""
        kept = {number for number, result in enumerate(self.results) if result in needed}
        kept.update(number for number, link in enumerate(self.carries) if link.stops)
        while True:
            body = self.body.fork()
            body.outputs = [body.outputs[number] for number in sorted(kept)]
            body.drop_dead_nodes()
            read = body.reads()
            if not (more := {number for number, link in enumerate(self.carries) if link.inner in read} - kept):
                break
            kept |= more
        return replace(
            self,
            body=body,
            carries=tuple(link for number, link in enumerate(self.carries) if number in kept),
            slices=tuple(link for link in self.slices if link.inner in read),
            results=tuple(self.results[number] for number in sorted(kept)),
        )


class CustomOp:
    """A step that writes its own Loop code. Subclasses are frozen dataclasses with `eq=False`.

    One that `writes` arguments in place is never dropped, and nothing is moved or fused across it.
    """

    @property
    def results(self) -> tuple[Operand, ...]:
        return ()

    @property
    def operands(self) -> tuple[Operand, ...]:
        """All that it reads or writes."""
        raise NotImplementedError

    @property
    def writes(self) -> tuple[Operand, ...]:
        return ()

    def describe(self, name: Callable[[Any], str]) -> str:
        """For `explain`, and as the key of its code. `name` gives the text for an operand, an index or a size."""
        raise NotImplementedError

    def lower(self, frame: Frame) -> None:
        """Does its work inside `frame.kernel()`, and gives each result a buffer of arrays from `frame.allocate`."""
        raise NotImplementedError

    def reading(self, original: Operand, copy: Operand) -> CustomOp | None:
        """The same step on the original of an exact copy, if it can do without the copy."""
        return None


Node = Compute | Convert | View | BoundsCheck | HostCallback | Scan | CustomOp


def writes_in_place(node: object) -> bool:
    if isinstance(node, Scan):
        return any(map(writes_in_place, node.body.nodes))
    return isinstance(node, CustomOp) and bool(node.writes)


class SizeRule(NamedTuple):
    """`size` is a function of two sizes; or with a structure, the positions at its last deciding level."""

    size: Size
    operation: str
    operands: tuple[Size, Size] | Structure


@dataclass(eq=False)
class Graph:
    """Each input comes with its place among the call's flat arguments, where a tensor with a pattern takes two.

    A result with a `destination` is written into that input. `limits` are the ranges that sizes must stay
    in for the decisions made while tracing to hold; `conditions` test the flat arguments for the decisions
    that depend on other numbers. `supplied` are the inputs that another program made, not the user. Their
    patterns may happen to be another input's, and their owners may be absent.
    """

    argument_count: int = 0
    inputs: list[tuple[int, Operand]] = field(default_factory=list)
    supplied: list[Operand] = field(default_factory=list)
    size_arguments: list[tuple[int, Size]] = field(default_factory=list)
    size_rules: list[SizeRule] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Operand] = field(default_factory=list)
    destinations: dict[Operand, Operand] = field(default_factory=dict)
    limits: list[tuple[Size, int, int]] = field(default_factory=list)
    conditions: list[Callable[[Sequence[Any]], bool]] = field(default_factory=list)
    measured: list[Operand] = field(default_factory=list)  # those that a size is read from
    examples: dict[Structure, Pattern] = field(default_factory=dict)  # the patterns in the traced call
    example_numbers: dict[int, Any] = field(default_factory=dict)  # and by their places, the numbers
    example_arguments: list[Any] | None = None  # while it is traced, unless it is a loop's body
    known: dict[Hashable, Any] = field(default_factory=dict)  # what was added before, so that it is not added twice
    _temporaries: itertools.count[int] = field(default_factory=itertools.count)

    def fork(self) -> Graph:
        """A graph with the same nodes, that can be extended or optimised without changing this one."""
        parts: dict[str, Any] = {
            name: copy.copy(part) if isinstance(part, list | dict) else part for name, part in vars(self).items()
        }
        return Graph(**parts)

    def nested(self, like: Graph | None = None) -> Graph:
        """A loop's body, empty or a fork of `like`. What it learns of sizes and numbers is recorded here."""
        return Graph(
            nodes=list(like.nodes) if like else [],
            outputs=list(like.outputs) if like else [],
            known=dict((like or self).known),
            size_rules=self.size_rules,
            limits=self.limits,
            conditions=self.conditions,
            measured=self.measured,
            examples=self.examples,
            _temporaries=self._temporaries,
        )

    def all_nodes(self) -> Iterator[Node]:
        """Each loop is followed by the nodes of its body."""
        for node in self.nodes:
            yield node
            if isinstance(node, Scan):
                yield from node.body.all_nodes()

    def reads(self) -> dict[Operand, None]:
        return dict.fromkeys([*(operand for node in self.nodes for operand in node.operands), *self.outputs])

    def fresh_name(self) -> str:
        return f"t{next(self._temporaries)}"

    def is_at_most(self, size: Size, limit: int) -> bool:
        """Decides on the traced call's size, and makes later calls that differ trace again."""
        is_small = size.example <= limit
        self.limits.append((size, -(2**63), limit) if is_small else (size, limit + 1, 2**63 - 1))
        return is_small

    def drop_dead_nodes(self) -> None:
        needed, kept = {*self.outputs, *self.measured}, []
        for node in reversed(self.nodes):
            if isinstance(node, BoundsCheck) or writes_in_place(node) or needed.intersection(node.results):
                node = node.pruned(needed) if isinstance(node, Scan) else node
                needed.update(node.operands)
                kept.append(node)
        self.nodes = kept[::-1]
