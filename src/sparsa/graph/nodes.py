"""Graph: a whole program, as a list of nodes in the order that they run."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from sparsa.formats.coordinates import Coordinate
from sparsa.formats.format import AnyFormat
from sparsa.notation.expressions import Access, Expression, Index, Operand, accesses
from sparsa.notation.sizes import Size
from sparsa.schedule.schedule import Schedule


@dataclass(frozen=True, eq=False)
class Compute:
    """`target = value`, which one band of loops can do: at most one reduction, and formats that agree.

    `orders` holds the axes in loop order, over `indices`; once, or once for each part of a composite.
    The target is dense, or shares the pattern of `source`, or else `assembles` a new one.
    """

    target: Access
    value: Expression
    indices: tuple[Index, ...]
    orders: tuple[tuple[Coordinate, ...], ...]
    source: Access | None = None
    schedule: Schedule | None = None

    @property
    def result(self) -> Operand:
        return self.target.operand

    @property
    def assembles(self) -> bool:
        return self.result.structure is not None and self.source is None

    @property
    def operands(self) -> list[Operand]:
        read = accesses(self.value, *self.target.subscripts, *([self.source] if self.source else []))
        return list(dict.fromkeys(access.operand for access in read))


@dataclass(frozen=True, eq=False)
class Convert:
    """The same entries in another format. `format` is the result's as users see it."""

    result: Operand
    source: Operand
    format: AnyFormat

    @property
    def operands(self) -> list[Operand]:
        return [self.source]


Node = Compute | Convert


@dataclass(eq=False)
class Graph:
    """Each input comes with its place among the call's flat arguments, where a tensor with a pattern takes two.

    A result with a `destination` is written into that input. `limits` are the ranges that sizes must stay
    in for the decisions made while tracing to hold.
    """

    argument_count: int = 0
    inputs: list[tuple[int, Operand]] = field(default_factory=list)
    size_arguments: list[tuple[int, Size]] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Operand] = field(default_factory=list)
    destinations: dict[Operand, Operand] = field(default_factory=dict)
    limits: list[tuple[Size, int, int]] = field(default_factory=list)
    _temporaries: itertools.count[int] = field(default_factory=itertools.count)

    def fresh_name(self) -> str:
        return f"t{next(self._temporaries)}"

    def is_at_most(self, size: Size, limit: int) -> bool:
        """Decides on the traced call's size, and makes later calls that differ trace again."""
        is_small = size.example <= limit
        self.limits.append((size, 0, limit) if is_small else (size, limit + 1, 2**63 - 1))
        return is_small

    def without_dead_nodes(self) -> list[Node]:
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.result in needed:
                needed.update(node.operands)
                kept.append(node)
        return kept[::-1]
