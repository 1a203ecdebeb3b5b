"""What is known at one place in a loop nest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sparsa.compiler.loop.loop_expressions import TRUE, ZERO, Expression, Symbol
from sparsa.compiler.notation import expressions as notation
from sparsa.compiler.schedule.provenance import Positions, Variable
from sparsa.compiler.schedule.space import LevelIterator


class Cursor(NamedTuple):
    """A position on a level iterator. It means nothing where the entry is not present."""

    position: Expression
    present: Expression = TRUE
    repeats: Expression = ZERO  # how many of the following positions have the same coordinate, and are taken with it


class Packed(NamedTuple):
    """A temporary, laid out along some loop variables with these extents."""

    data: Expression
    layout: tuple[tuple[Variable, Expression], ...]


class PositionTable(NamedTuple):
    """If it `fits`, `positions` gives the `tabled` level's position for each coordinate that it has under `parent`."""

    tabled: LevelIterator
    iterated: LevelIterator
    positions: Expression
    fits: Expression
    parent: Symbol


Interval = tuple[Expression, Expression]


@dataclass(frozen=True)
class Point:
    values: Mapping[Variable, Expression] = field(default_factory=dict)
    indices: Mapping[int, Expression] = field(default_factory=dict)  # by their numbers in the stage's space
    cursors: Mapping[LevelIterator | None, Cursor] = field(default_factory=lambda: {None: Cursor(ZERO)})
    shares: Mapping[Variable, Interval] = field(default_factory=dict)  # of a loop, for the task at hand
    spans: Mapping[Positions, tuple[Interval, ...]] = field(default_factory=dict)  # all the positions, level by level
    windows: Mapping[Positions, tuple[Interval, ...]] = field(default_factory=dict)  # those being iterated now
    temporaries: Mapping[notation.Expression, Packed] = field(default_factory=dict)
    # For a level under a grouped one: the coordinates that it holds, and the position of the first.
    members: Mapping[LevelIterator, tuple[tuple[int, ...], Expression]] = field(default_factory=dict)
    table: PositionTable | None = None
    facts: frozenset[Expression] = frozenset()  # conditions that hold
    failures: tuple[frozenset[Expression], ...] = ()  # sets of conditions, of each of which at least one does not hold
    ragged: bool = False  # whether this is the code for a partial tile
    lengths: Mapping[Variable, tuple[int, int]] = field(default_factory=dict)  # the least and most, in such a tile
    slices: Mapping[Variable, tuple[Expression, int]] = field(default_factory=dict)  # of a tile: the start and length
    copy: int = 0  # of the nearest loop that is unrolled by a factor
    way: Expression | None = None  # which of an innermost reduction's accumulators to use

    def knowing(self, *facts: Expression) -> Point:
        return replace(self, facts=self.facts.union(facts))

    def simplified(self, condition: Expression) -> Expression:
        return TRUE if condition in self.facts else condition

    def with_cursors(self, cursors: Mapping[LevelIterator, Cursor]) -> Point:
        return replace(self, cursors={**self.cursors, **cursors})  # type: ignore[dict-item]

    def offset_in(self, layout: tuple[tuple[Variable, Expression], ...]) -> Expression:
        offset: Expression = ZERO
        for variable, extent in layout:
            offset = offset * extent + self.values[variable]
        return offset


Body = Callable[[Point], object]
# Receives a reduction's value at a point where the target's element is known.
Deliver = Callable[[Point, Expression], None]
