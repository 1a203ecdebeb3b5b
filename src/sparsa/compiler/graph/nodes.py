"""Graph: a whole program, as a list of nodes in the order that they run.

Each kind of node stands with its rules: `Compute`, `Scan` and `Cond` here, and the others in the files that add them.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

from sparsa.compiler.formats.coordinates import Coordinate
from sparsa.compiler.notation.expressions import Access, Expression, Index, Operand, Structure, accesses
from sparsa.compiler.notation.notation_printer import show
from sparsa.compiler.notation.sizes import Size, constant_size
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.storage.pattern import Pattern

Name = Callable[[Any], str]  # gives the text for an operand, an index or a size


class Backward(Protocol):
    """What a node's gradient rule may ask of the backward pass."""

    graph: Graph

    def wants(self, operand: Operand) -> bool: ...

    def add(self, operand: Operand, part: Operand) -> None:
        """Adds to an operand's cotangent."""

    def contribute(self, access: Access, term: Expression, indices: Sequence[Index]) -> None:
        """Adds a term to the cotangent of an element, at every point of the indices."""

    def through_expression(self, node: Compute, given: Operand) -> None: ...


def operands_in(value: object) -> Iterator[Operand]:
    if isinstance(value, Operand):
        yield value
    elif isinstance(value, tuple):
        yield from (operand for part in value for operand in operands_in(part))
    elif isinstance(value, Expression):
        yield from (access.operand for access in accesses(value))


@dataclass(frozen=True, eq=False)
class Node:
    """A step of a program. It is data: operands, expressions, sizes, options, and tuples of those.

    The fields that `makes` names hold its results, and every other operand in it is read. A node that `writes`
    arguments in place is never dropped, and nothing is moved or fused across it. Backends register its lowerings; those
    of a node from outside the compiler are in the module `lowered_in`.`<backend's name>`.
    """

    makes: ClassVar[tuple[str, ...]] = ("result",)
    lowered_in: ClassVar[str | None] = None
    skips_copies: ClassVar[bool] = True  # whether it may read the original in place of an exact copy

    @functools.cached_property
    def results(self) -> tuple[Operand, ...]:
        return tuple(operands_in(tuple(getattr(self, name) for name in self.makes)))

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        read = tuple(getattr(self, own.name) for own in fields(self) if own.name not in self.makes)
        return tuple(dict.fromkeys(operands_in(read)))

    @property
    def writes(self) -> tuple[Operand, ...]:
        return ()

    @property
    def is_needed(self) -> bool:
        """Whether it must run even if nothing reads its results."""
        return bool(self.writes)

    @property
    def passes_gradients(self) -> bool:
        return type(self).pull_back is not Node.pull_back

    def pull_back(self, backward: Backward, cotangents: Sequence[Operand | None]) -> None:
        """The gradient rule: from its results' cotangents, adds to those of its operands."""
        raise NotImplementedError

    def describe(self) -> str:
        """For `explain`."""
        raise NotImplementedError

    def reading(self, original: Operand, copy: Operand) -> Self:
        """The same step on the original of an exact copy."""

        def swapped(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple.__new__(type(value), map(swapped, value))
            return original if value is copy else value

        return replace(self, **{own.name: swapped(getattr(self, own.name)) for own in fields(self)})


def names_of(operands: Iterable[Operand]) -> str:
    return ", ".join(operand.name for operand in operands)


@dataclass(frozen=True, eq=False)
class Compute(Node):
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
    carries: Operand | None = None  # a later total, which replaces this result between the pieces of a row

    @property
    def result(self) -> Operand:
        return self.target.operand

    @property
    def assembles(self) -> bool:
        return self.result.structure is not None and self.source is None

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        read = accesses(self.value, *self.target.subscripts, *([self.source] if self.source else []))
        return tuple(dict.fromkeys(access.operand for access in read))

    @property
    def passes_gradients(self) -> bool:
        return self.differentiable

    def pull_back(self, backward: Backward, cotangents: Sequence[Operand | None]) -> None:
        backward.through_expression(self, cotangents[0] or self.result)

    def describe(self) -> str:
        return f"{show(self.target)} = {show(self.value, casts=False)}"


@dataclass(frozen=True, eq=False)
class ControlFlow(Node):
    """A node that runs graphs. These `bodies` also read operands from outside, and have the same sizes."""

    makes = ("outputs",)

    @property
    def bodies(self) -> tuple[Graph, ...]:
        raise NotImplementedError

    def with_bodies(self, bodies: Iterable[Graph]) -> Self:
        raise NotImplementedError

    @property
    def parameters(self) -> tuple[Operand, ...]:
        """The operands that it gives its bodies."""
        return ()

    @functools.cached_property
    def borrowed(self) -> tuple[Operand, ...]:
        own = set(self.parameters).union(*(node.results for body in self.bodies for node in body.nodes))
        return tuple(dict.fromkeys(operand for body in self.bodies for operand in body.reads() if operand not in own))

    @property
    def writes(self) -> tuple[Operand, ...]:
        return tuple(operand for body in self.bodies for node in body.nodes for operand in node.writes)

    def pruned(self, needed: Collection[Operand]) -> Self:
        """Without what the needed results do not depend on."""
        raise NotImplementedError


def _keeping(body: Graph, numbers: Iterable[int]) -> Graph:
    """A fork with only these outputs."""
    body = body.fork()
    body.outputs = [body.outputs[number] for number in numbers]
    body.drop_dead_nodes()
    return body


class Link(NamedTuple):
    """An operand of a loop's body, and the one outside that it starts as or is a slice of.

    Both are packed arrays, or else tensors with values, in a format that kernels append to. Such an `inner` has a
    structure of its own, since it has another pattern at each step.

    A carry that `stops` is one boolean. The loop ends before a step that would start with True.
    """

    outer: Operand
    inner: Operand
    stops: bool = False


@dataclass(frozen=True, eq=False)
class Scan(ControlFlow):
    """A loop. Each kind is a subclass, with its own gradient rule.

    The body's outputs are the next carries, then what is stacked; the results are the last carries, then the stacks.
    If a carry stops it, `steps` is no limit: it is the length of the stacks, which is known only afterwards.
    """

    body: Graph
    carries: tuple[Link, ...]
    slices: tuple[Link, ...]
    outputs: tuple[Operand, ...]
    steps: Size
    reverse: bool

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_bodies(self, bodies: Iterable[Graph]) -> Self:
        (body,) = bodies
        return replace(self, body=body)

    @property
    def parameters(self) -> tuple[Operand, ...]:
        return tuple(link.inner for link in self.carries + self.slices)

    @property
    def stop(self) -> Link | None:
        return next((link for link in self.carries if link.stops), None)

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        return (*(link.outer for link in self.carries + self.slices), *self.borrowed)

    def describe(self) -> str:
        carries = (f"{a.inner.name} from {a.outer.name} to {b.name}" for a, b in zip(self.carries, self.body.outputs))
        slices = (f"{link.inner.name} in {link.outer.name}" for link in self.slices)
        stacked = (f"stack {output.name}" for output in self.body.outputs[len(self.carries) :])
        ends = [f"until {link.inner.name}" for link in self.carries if link.stops] + ["reverse"] * self.reverse
        return f"{names_of(self.results)} = scan({', '.join([*carries, *slices, *stacked, *ends])})"

    def pruned(self, needed: Collection[Operand]) -> Self:
        kept = {number for number, result in enumerate(self.results) if result in needed}
        kept.update(number for number, link in enumerate(self.carries) if link.stops)
        while True:
            body = _keeping(self.body, sorted(kept))
            read = {*body.reads(), *body.measured}
            if not (more := {number for number, link in enumerate(self.carries) if link.inner in read} - kept):
                break
            kept |= more
        return replace(
            self,
            body=body,
            carries=tuple(link for number, link in enumerate(self.carries) if number in kept),
            slices=tuple(link for link in self.slices if link.inner in read),
            outputs=tuple(self.results[number] for number in sorted(kept)),
        )


@dataclass(frozen=True, eq=False)
class Cond(ControlFlow):
    """Gives the outputs of the first branch if the predicate, one boolean, holds, and else those of the second.

    They are packed arrays, or tensors like those of a `Link`. Such a result has a structure of its own.
    """

    predicate: Operand
    branches: tuple[Graph, ...]
    outputs: tuple[Operand, ...]

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.branches

    def with_bodies(self, bodies: Iterable[Graph]) -> Self:
        return replace(self, branches=tuple(bodies))

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        return (self.predicate, *self.borrowed)

    def describe(self) -> str:
        first, second = (f"({names_of(branch.outputs)})" for branch in self.branches)
        return f"{names_of(self.results)} = cond({first} if {self.predicate.name} else {second})"

    def pruned(self, needed: Collection[Operand]) -> Self:
        kept = [number for number, result in enumerate(self.results) if result in needed]
        branches = tuple(_keeping(branch, kept) for branch in self.branches)
        return replace(self, branches=branches, outputs=tuple(self.results[number] for number in kept))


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
    id_inputs: list[Operand] = field(default_factory=list)  # what follows from these alone is kept between calls
    internal: list[Operand] = field(default_factory=list)  # outputs that only another program reads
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
        """A node's body, empty or a fork of `like`. What it learns of sizes and numbers is recorded here."""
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
        """Each loop or branch is followed by the nodes of its bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies if isinstance(node, ControlFlow) else ():
                yield from body.all_nodes()

    def rewrite_nested(self, rewrite: Callable[[Graph], None]) -> None:
        """Applies a pass to a fork of each body that this graph's own nodes have."""
        for place, node in enumerate(self.nodes):
            if isinstance(node, ControlFlow):
                for body in (bodies := [*map(self.nested, node.bodies)]):
                    rewrite(body)
                self.nodes[place] = node.with_bodies(bodies)

    def reads(self) -> dict[Operand, None]:
        return dict.fromkeys([*(operand for node in self.nodes for operand in node.operands), *self.outputs])

    def fresh_name(self) -> str:
        return f"t{next(self._temporaries)}"

    def product(self, sizes: Sequence[Size]) -> Size:
        """The size that is the product of others."""
        total = sizes[0] if sizes else constant_size(1)
        for size in sizes[1:]:
            total = self.derived("multiply", total, size)
        return total

    def derived(self, operation: Literal["add", "multiply"], left: Size, right: Size) -> Size:
        """A sum or a product of sizes that only the compiler sees."""
        size = Size(left.example + right.example if operation == "add" else left.example * right.example)
        if left.constant is None or right.constant is None:
            self.size_rules.append(SizeRule(size, operation, (left, right)))
        else:
            size.specialize()
        return size

    def is_at_most(self, size: Size, limit: int) -> bool:
        """Decides on the traced call's size, and makes later calls that differ trace again."""
        if size.is_estimate:  # there may be no positions, and there is memory for all that there are
            return True
        is_small = size.example <= limit
        self.limits.append((size, -(2**63), limit) if is_small else (size, limit + 1, 2**63 - 1))
        return is_small

    def drop_dead_nodes(self) -> None:
        needed, kept = {*self.outputs, *self.measured}, []
        for node in reversed(self.nodes):
            if node.is_needed or needed.intersection(node.results):
                node = node.pruned(needed) if isinstance(node, ControlFlow) else node
                needed.update(node.operands)
                kept.append(node)
        self.nodes = kept[::-1]
