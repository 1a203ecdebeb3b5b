"""A Nest: the sequence of scheduled stages that one kernel runs, under a loop over rows that they share."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from sparsa.compiler.notation.expressions import Access, Index, Operand, Structure, accesses
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.compiler.schedule.space import LevelIterator, part_format


@dataclass(frozen=True, eq=False)
class Scheduled:
    """What writes one result: a schedule and its plan, or one of each for every part of a composite.

    `initial` is the first part's stage before its schedule, and `source` owns the result's pattern. The nests in
    `alone` are a better form of it, if it shares no row loop.
    """

    initial: Stage
    source: Access | None
    schedules: tuple[Schedule, ...]
    plans: tuple[Plan, ...]
    is_users: bool = False  # whether the schedule is
    is_tuned: bool = False
    carries: Operand | None = None  # as in `Compute`
    alone: tuple[Nest, ...] = ()

    @property
    def result(self) -> Operand:
        return self.initial.target.operand

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        read = accesses(self.initial.value, *self.initial.target.subscripts, *([self.source] if self.source else []))
        return tuple(dict.fromkeys(access.operand for access in read))

    @property
    def structures(self) -> set[Structure]:
        return {operand.structure for operand in self.operands if operand.structure}


class Realignment(NamedTuple):
    """An operand that is first copied to aligned memory, if these levels gather each of its rows often enough."""

    operand: Operand
    levels: tuple[tuple[LevelIterator, int], ...]  # each with the part of its composite
    by_threads: bool  # whether each task can start by making its own copy


@dataclass(frozen=True, eq=False)
class Nest:
    """Several stages take turns on each block of rows. The `private` results are held for one block only.

    On a GPU, the `alternative` nests run in its place if rows would share the work badly. The `cause` is the pattern
    that may have a very long row, or the summed index that may far outnumber the rows.
    """

    stages: tuple[Scheduled, ...]
    private: tuple[Operand, ...] = ()
    realigned: tuple[Realignment, ...] = ()
    alternative: tuple[Nest, ...] = ()
    cause: Structure | Index | None = None

    @property
    def plans(self) -> list[Plan]:
        return [plan for stage in self.stages for plan in stage.plans]

    @property
    def results(self) -> tuple[Operand, ...]:
        return tuple(stage.result for stage in self.stages)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(operand for stage in self.stages for operand in stage.operands)

    @functools.cached_property
    def online(self) -> tuple[Scheduled, ...]:
        """The stages that run for each piece of a row. There are none unless all that outlives a piece is carried."""
        carries = {stage.carries: stage.result for stage in self.stages if stage.carries}
        places = [place for place, stage in enumerate(self.stages) if stage.structures]
        if not (
            carries and places and set(carries) <= set(self.results) and set(carries.values()) <= set(self.private)
        ):
            return ()
        stages = tuple(stage for stage in self.stages[places[0] : places[-1] + 1] if not stage.carries)
        is_closed = all(s.result in (self.private if s.source else carries) for s in stages if s.structures)
        return stages if is_closed and len(set().union(*(stage.structures for stage in stages))) == 1 else ()


def row_dimension(operand: Operand) -> int | None:
    """Only dense rows count: going through a compressed level block by block could cost far more than its entries."""
    format = part_format(operand, 0)
    has_rows = format.levels and format.coordinates[0].is_plain and not format.levels[0].stores_coordinates
    return format.coordinates[0].base.dimension if has_rows else None
