"""What the scheduling rules read off a stage, and the choices that they leave open."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from sparsa import heuristics
from sparsa.backends.llvm.target import Target
from sparsa.compiler.notation.expressions import Access, Index, accesses, evaluated
from sparsa.compiler.notation.promotion import accumulator_dtype
from sparsa.compiler.schedule import strides
from sparsa.compiler.schedule.legality import carried_axes, colliding_axes, is_driven_by, level_iterators
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.provenance import Axis
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.compiler.schedule.space import level_coordinates, part_format

T = TypeVar("T")
Knobs = Mapping[str, object]

FINE_CHOICES = "prefetch", "unroll"  # which seldom change the time by much, so the tuner leaves them for last


def names(axes: Iterable[Axis]) -> list[str]:
    return [axis.name for axis in axes]


class StageAnalysis:
    """`knobs` answers the rules' choices by name. One that it lacks, or answers amiss, takes its default."""

    def __init__(self, stage: Stage, target: Target, threads: int = 1) -> None:
        self.stage, self.space, self.target, self.threads = stage, stage.space, target, threads
        self.knobs: Knobs = {}
        self.offered: dict[str, list[object]] = {}  # the answers that each choice so far did not take
        self.taken: dict[str, object] = {}  # the knobs that made a difference
        self.axes = list(self.space.axes)
        self.iterators = self.space.iterators(stage.iterated)
        self.inputs = [part for part in evaluated(stage.term) if isinstance(part, Access) and part.subscripts]
        self.lanes = target.lanes(accumulator_dtype(stage.term.dtype).itemsize)
        plain = {self.space.indices.index(s) for s in stage.target.subscripts if isinstance(s, Index)}
        self.free = [axis for axis in self.axes if set(axis.coordinate.base.dimensions) <= plain]
        self.reducing = [axis for axis in self.axes if axis not in self.space.axes_of(stage.target)]
        # Storage fixes the order of sparse levels and of those above them. The other axes can go anywhere.
        held = set(carried_axes(stage)).union(*(self.space.axes_for(t) for t in self.iterators if t.is_sparse))
        if stage.assembles:
            levels = part_format(stage.target.operand, 0).levels
            last = max(depth for depth, level in enumerate(levels) if level.stores_coordinates)
            held |= {self.space.axis_at[c] for c in level_coordinates(stage.target, self.space.indices)[: last + 1]}
        self.held = [axis for axis in self.axes if axis in held]
        self.movable = [axis for axis in self.axes if axis not in held]
        members = [
            iterator.coordinate
            for iterator in self.iterators
            if iterator.parent and not iterator.parent.level.is_sorted
        ]
        # Small dense blocks, and the levels whose coordinates a grouped one knows: their loops can be unrolled whole.
        self.blocks = [
            axis
            for axis in self.axes
            if (axis in self.movable or axis.coordinate in members)
            and axis.extent
            and axis.extent <= heuristics.SMALL_BLOCK
        ]

    def choose(self, name: str, default: T, *others: T) -> T:
        options = {getattr(option, "name", option): option for option in (default, *others)}
        chosen = options.get(self.knobs[name], default) if name in self.knobs else default
        self.offered[name] = [label for label, option in options.items() if option != chosen]
        if chosen != default:
            self.taken[name] = self.knobs[name]
        return chosen

    def vary(self, rules: Callable[[StageAnalysis], Schedule], knobs: Knobs) -> tuple[Schedule, list[Knobs]]:
        """The schedule for these knobs, which may be illegal; and the knobs that differ from them in one choice."""
        self.knobs, self.offered, self.taken = knobs, {}, {}
        schedule, self.knobs = rules(self), self.taken
        return schedule, [{**self.knobs, name: other} for name, others in self.offered.items() for other in others]

    def uses(self, access: Access, axis: Axis) -> bool:
        return axis in self.space.axes_of(access)

    def steps_by_one(self, access: Access, axis: Axis) -> bool:
        return strides.steps_by_one(self.space, access, axis)

    def is_strided(self, access: Access, axis: Axis) -> bool:
        return strides.is_strided(self.space, access, axis)

    def merit(self, axis: Axis) -> float:
        """How well an axis vectorizes. A very short one leaves most lanes idle."""
        weighted = [(access, 2) for access in self.inputs] + [(self.stage.target, 1 if self.reducing else 3)]
        score = sum(weight * (-1 if self.is_strided(a, axis) else 1) for a, weight in weighted if self.uses(a, axis))
        is_short = axis.extent is not None and axis.extent <= max(1, self.lanes // 8)
        return -20 if is_short or axis in colliding_axes(self.stage) else max(score, -9)

    def result_order(self, axes: Iterable[Axis]) -> list[Axis]:
        """Axes in the order that the target stores them, and then the others."""
        target = self.stage.target
        stored = [target.subscripts[d] for d in target.operand.order] if target.operand.structure is None else []
        return sorted(
            axes, key=lambda a: next((n for n, s in enumerate(stored) if a in self.space.axes_of(s)), len(stored))
        )

    def is_iterated(self, axis: Axis) -> bool:
        return bool(level_iterators(self.space, self.iterators, axis))

    def iterates_alone(self, axis: Axis) -> bool:
        found = level_iterators(self.space, self.iterators, axis)
        return len(found) == 1 and is_driven_by(self.space, self.stage.formula, found)

    def unroll_blocks(self, schedule: Schedule, axes: Sequence[Axis], copies: int = 1) -> Schedule:
        """Unrolls small blocks, such as those of a blocked format, from the inside out."""
        for axis in reversed(axes):
            copies *= axis.extent or 1
            if axis not in self.blocks or copies > heuristics.MOST_UNROLLED:
                break
            if axis in self.movable or self.iterates_alone(axis):
                schedule = schedule.unroll(axis.name)
        return schedule

    def prefetch(self, schedule: Schedule, inner: Axis, width: int | None = None, rows: str | None = None) -> Schedule:
        """Rows that a sparse level or an id gathers from a dense operand defeat the hardware's prefetcher.

        `rows` is the name of the outermost held loop, if a step has changed it.
        """
        ids = [s for access in self.inputs for s in access.subscripts if any(a.subscripts for a in accesses(s))]
        looking_up = [axis for axis in self.movable if axis in self.space.axes_of(*ids) and axis is not inner]
        iterating = [axis for axis in self.held if self.iterates_alone(axis) and axis not in self.blocks]
        gatherer = next(reversed([*iterating, *looking_up]), None)
        row = max(1, width or inner.extent or 64) * self.stage.term.dtype.itemsize
        gathered_rows = [a for a in self.inputs if gatherer and a.operand.structure is None and self.uses(a, gatherer)]
        gathered_rows = [a for a in gathered_rows if gatherer not in looking_up or a.is_scatter]
        usual = heuristics.ELEMENTS_AHEAD if row < 16 else max(8, min(32, heuristics.PREFETCH_BYTES // row))
        if gatherer in self.space.axes_of(*ids):  # a table lies in main memory, and most of a batch's ids repeat
            usual = max(usual, min(heuristics.ELEMENTS_AHEAD, heuristics.LOOKUP_BYTES // row))
        if gatherer is None or not gathered_rows or not (distance := self.choose("prefetch", usual, 0, usual // 2)):
            return schedule
        # A few values for each id, such as its heads' weights, are as far apart as its rows are.
        fetched = (
            a
            for a in gathered_rows
            if self.steps_by_one(a, inner) or (a.is_scatter and len(a.subscripts) > 1 and not self.uses(a, inner))
        )
        for name in dict.fromkeys(access.operand.name for access in fetched):
            schedule = schedule.prefetch(name, gatherer.name, distance)
        # Among so many scattered reads, the hardware also falls behind on the rows that are read in order.
        for access in self.inputs if self.held and self.held[0] is not gatherer else ():
            is_streamed = (
                access not in gathered_rows and access.operand.structure is None and self.uses(access, self.held[0])
            )
            if is_streamed and self.steps_by_one(access, inner):
                schedule = schedule.prefetch(access.operand.name, rows or self.held[0].name, heuristics.ROWS_AHEAD)
        return schedule
