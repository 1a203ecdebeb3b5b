"""Emits loops that are mapped onto blocks, groups and threads, and the temporaries that those share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sparsa import heuristics
from sparsa.backends.cuda.device_plan import DevicePlan, Team, temporary_size
from sparsa.compiler.loop import device
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    ONE,
    TRUE,
    ZERO,
    Expression,
    all_of,
    as_index,
    cast,
    equal,
    known,
    offset,
)
from sparsa.compiler.loop.types import UINT32, arithmetic_type, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.counted_loops import Iteration
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Body, Packed, Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.lower.temporaries import Temporaries
from sparsa.compiler.notation.presence import presence
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.plan import Temporary
from sparsa.compiler.schedule.provenance import Variable


class ThreadMapping(NamedTuple):
    """This is `unit` of so many `units`. `turn` numbers the iterations that it gets."""

    unit: Expression
    units: Expression
    turn: Variable


def map_onto(unit: Expression, units: Expression | int) -> ThreadMapping:
    return ThreadMapping(unit, as_index(units), Variable("turn"))


class Units:
    """Where a thread stands in its team."""

    def __init__(self, builder: Builder, team: Team) -> None:
        self.builder, self.team, thread = builder, team, cast(device.THREAD, UINT32)
        self.lane = builder.let(as_index(thread % team.lanes), "thread") if team.lanes > 1 else ZERO
        self.group = builder.let(as_index(thread // team.lanes), "warp") if team.groups > 1 else ZERO
        self.mappings = {
            "block": map_onto(builder.let(device.BLOCK, "block"), device.BLOCKS),
            "warp": map_onto(self.group, team.groups),
            "thread": map_onto(self.lane, team.lanes),
        }

    def synchronise(self, scope: str) -> None:
        """With the other threads of its "block", or of its "warp"."""
        if scope == "block" or self.team.lanes > device.WARP:
            self.builder.evaluate(device.barrier())
        elif self.team.lanes > 1:
            self.builder.evaluate(device.group_barrier(self.team.lanes))


class ThreadMappedEmitter(LoopEmitter):
    """`mappings` says, by their names, which loops are mapped onto threads."""

    def __init__(self, like: LoopEmitter, mappings: Mapping[str, ThreadMapping]) -> None:
        vars(self).update(vars(like))
        self.mappings, self.in_runs = mappings, ()

    def sharers(self, loop: LoweredLoop) -> Expression:
        return self.mappings[loop.origin.name].units if loop.is_marked and loop.origin.name in self.mappings else ONE

    def iterate(self, loop: LoweredLoop, values: Range, point: Point, iteration: Iteration) -> None:
        if not loop.is_marked or loop.origin.name not in self.mappings:
            super().iterate(loop, values, point, iteration)
            return
        unit, units, turn = self.mappings[loop.origin.name]
        origin, step = values.low if values.window is None else values.origin, known(units)
        lows = [] if values.window is None else [low for low in values.lows if (low <= origin) != TRUE]

        def visit(value: Expression, number: Expression, highs: Sequence[Expression]) -> None:
            with self.builder.when(all_of([*(low <= value for low in lows), *(value < high for high in highs)])):
                iteration(value, replace(point, values={**point.values, turn: number}))

        if values.window is not None and step and values.window <= heuristics.GPU_MOST_TURNS_IN_LINE * step:
            for first in range(0, values.window, step):
                highs = [high for high in values.highs if (origin + first + step <= high) != TRUE]
                visit(origin + first + unit, as_index(first // step), highs)
            return
        with self.builder.loop(unit, values.high - origin, units, loop.origin.name) as place:
            visit(origin + place, place // units, ())


@dataclass(frozen=True)
class SharedTemporaries:
    """The `enter` of a stage's main loop emitters. The threads that will read a temporary fill it together."""

    frame: Frame
    device: DevicePlan
    units: Units

    def __call__(self, loop: LoweredLoop, point: Point, body: Body) -> None:
        temporaries, scope = self.device.temporaries.get(loop, ()), self.device.scope(loop)
        if scope == "thread" or not temporaries:
            Temporaries(self.frame, self.device)(loop, point, body)
            return
        self.units.synchronise(scope)  # others may still be reading the last iteration's
        for temporary in temporaries:
            packed = self._fill(temporary, scope, point)
            point = replace(point, temporaries={**point.temporaries, temporary.expression: packed})
            self.units.synchronise(scope)
        body(point)

    def _fill(self, temporary: Temporary, scope: str, point: Point) -> Packed:
        frame, builder, stage, units = self.frame, self.frame.builder, self.device.stage, self.units
        element = arithmetic_type(type_of(temporary.expression.dtype))
        lanes = frame.target.lanes(element.size)
        size = -(-temporary_size(stage, temporary.loops) // lanes) * lanes
        data: Expression = builder.local(element, size * (units.team.groups if scope == "warp" else 1), "packed", True)
        data = offset(data, units.group * size) if scope == "warp" else data
        everyone = units.mappings["thread"] if scope == "warp" else map_onto(device.THREAD, units.team.threads)
        loops = [loop for loop in temporary.loops if loop.is_marked]
        names = [loop.origin.name for loop in loops if not loop.vectorized or len(loops) == 1]
        mappings = dict.fromkeys(names[-1:], everyone)
        if scope == "block" and len(names) > 1 and units.team.groups > 1:
            mappings = {names[0]: units.mappings["warp"], names[-1]: units.mappings["thread"]}
        emitter = ThreadMappedEmitter(
            LoopEmitter(frame, stage, temporary.iterated, presence(temporary.expression)), mappings
        )
        layout = emitter.ranges.layout(temporary.loops)

        def store(inside: Point) -> None:
            value = Evaluator(frame, emitter.cursors, inside).value(temporary.expression)
            builder.store(data, inside.offset_in(layout), cast(value, element))

        with builder.when(TRUE if mappings else equal(everyone.unit, 0)):
            emitter.run(temporary.loops, point, store)
        return Packed(data, layout)
