"""Emits one counted loop: plain, unrolled, or a vector at a time with a masked tail."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from sparsa import heuristics
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    TRUE,
    ZERO,
    Expression,
    Value,
    all_of,
    as_index,
    known,
    maximum,
    minimum,
)
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.schedule.nest import WHOLLY

Iteration = Callable[[Expression, Point], object]


@dataclass(frozen=True)
class Shape:
    """How a loop is emitted. With a `scalar_tail`, the iterations left over run one by one.

    A loop that `exits` may end after any of its unrolled copies, and so leaves none over. One that `ends_masked`
    masks its last vector even if that is full, which spares rows of varied lengths a mispredicted branch.
    """

    lanes: int = 1
    unroll: int = 1
    scalar_tail: bool = False
    exits: bool = False
    ends_masked: bool = False

    @property
    def has_tail(self) -> bool:
        """Whether some iterations run alone, outside the copies and lanes."""
        return self.ways > 1 and (self.lanes == 1 or self.scalar_tail) and not self.exits

    @property
    def ways(self) -> int:
        """How many separate accumulators the copies and lanes can use."""
        return self.lanes * (self.unroll or 1)


def count(builder: Builder, values: Range, shape: Shape, point: Point, iteration: Iteration) -> None:
    _Counter(builder, shape, point, iteration).emit(values)


@dataclass(frozen=True)
class _Counter:
    builder: Builder
    shape: Shape
    point: Point
    iteration: Iteration

    def emit(self, values: Range) -> None:
        shape, window = self.shape, values.window
        in_line = (
            shape.unroll == WHOLLY or (window or 0) <= (shape.lanes > 1) * heuristics.MOST_VECTORS_IN_LINE * shape.lanes
        )
        if window is not None and (in_line or window == 1):
            self.tile(values, window)
        elif shape.ways == 1:
            self.one_by_one(values.low, values.high)
        elif shape.exits:
            with self.builder.loop(values.low, stop := self.builder.let(values.high, "stop"), shape.ways) as first:
                self.ladder(first, 0, stop)
        elif shape.ends_masked and shape.ways == shape.lanes:
            self.full_then_masked(values)
        else:
            self.strips(values)

    def one_by_one(self, start: Expression, stop: Expression) -> None:
        if known(stop - start) == 1:
            self.iteration(start, self.point)
            return
        with self.builder.loop(start, stop) as value:
            self.iteration(value, self.point)

    def piece(self, first: Expression, copy: int, width: int, start: Value = 0, stop: Value | None = None) -> None:
        """The iterations from `first + start` to `first + stop`, as one vector."""
        way = copy % (self.shape.unroll or 1) * self.shape.lanes
        if self.shape.lanes == 1:
            self.iteration(first, replace(self.point, way=as_index(way)))
            return
        with self.builder.lanes(width, start, stop) as lane:
            self.iteration(first + lane, replace(self.point, way=lane + way))

    def ladder(self, first: Expression, copy: int, stop: Expression) -> None:
        """A row's end is mispredicted once. A second loop, for what is left over, would be mispredicted again."""
        replace(self, point=replace(self.point, copy=copy)).piece(first + copy, copy, 1)
        if copy + 1 < self.shape.ways:
            left = self.builder.let(stop - first, "left")  # the same for all copies, so each test is one instruction
            self.builder.branch(left > copy + 1, lambda: self.ladder(first, copy + 1, stop), self.builder.leave)

    def tile(self, values: Range, window: int) -> None:
        """Straight-line code, whose constant offsets let accumulators live in registers."""
        lanes, builder = self.shape.lanes, self.builder
        offsets = list(enumerate(range(0, window, lanes)))

        def full() -> None:
            for copy, offset in offsets:
                self.piece(values.origin + offset, copy, min(lanes, window - offset))

        def partial() -> None:
            first, last = (
                builder.let(values.low - values.origin, "first"),
                builder.let(values.high - values.origin, "last"),
            )
            for copy, offset in offsets:
                width = min(lanes, window - offset)
                start, stop = maximum(first - offset, 0), minimum(last - offset, width)
                if offset + width <= values.filled:
                    start, stop = ZERO, as_index(width)
                with builder.when(start < stop) as reachable:
                    if reachable and known(start) == 0 and (exact := known(stop)):
                        self.piece(values.origin + offset, copy, exact)
                    elif reachable:
                        self.piece(values.origin + offset, copy, width, start, stop)

        is_full = all_of(map(self.point.simplified, values.fills_window()))
        if is_full != TRUE and (self.point.ragged or window == 1):
            partial()
        else:
            builder.branch(is_full, full, partial)

    def full_then_masked(self, values: Range) -> None:
        builder, lanes = self.builder, self.shape.lanes
        start, stop = builder.let(values.low, "start"), builder.let(values.high, "stop")
        with builder.when(start < stop):
            last = builder.let(start + (stop - start - 1 & -lanes), "last")
            with builder.loop(start, last, lanes) as first:
                self.piece(first, 0, lanes)
            self.piece(last, 0, lanes, 0, stop - last)

    def strips(self, values: Range) -> None:
        builder, lanes, ways = self.builder, self.shape.lanes, self.shape.ways
        start = builder.let(values.low, "start")
        stop = builder.let(maximum(start, values.high), "stop")
        for copies in dict.fromkeys([ways // lanes, 1] if lanes > 1 else [ways]):
            step = copies * lanes
            end = builder.let(
                stop - (stop - start) % step if step & step - 1 else stop - (stop - start & step - 1), "end"
            )
            with builder.loop(start, end, step) as first:
                for copy in range(copies):
                    point = self.point if lanes > 1 else replace(self.point, copy=copy)
                    replace(self, point=point).piece(first + copy * lanes, copy, lanes)
            start = end
        if self.shape.has_tail:
            replace(self, point=replace(self.point, way=None)).one_by_one(start, stop)
        elif (rest := known(stop - start)) is None:
            with builder.when(start < stop):
                self.piece(start, 0, lanes, 0, stop - start)
        elif rest:
            self.piece(start, 0, rest)
