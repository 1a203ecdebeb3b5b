"""Recovers the range and the value of each loop variable from the provenance graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparsa.compiler.loop.loop_expressions import ZERO, Expression, as_index, ceiling_divide, maximum, minimum
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.provenance import Axis, Cut, Fusion, Positions, Variable


@dataclass(frozen=True)
class Range:
    """The values from the greatest of `lows` up to the least of `highs`.

    If there is a `window`, they all lie among that many values from `origin` on, which makes a tile.
    """

    lows: tuple[Expression, ...]
    highs: tuple[Expression, ...]
    origin: Expression = ZERO
    window: int | None = None
    whole: bool = False  # whether this is every value that the variable has
    filled: int = 0  # how many values from the origin on are known to be among them

    @property
    def low(self) -> Expression:
        return functools.reduce(maximum, self.lows)

    @property
    def high(self) -> Expression:
        return functools.reduce(minimum, self.highs)

    def shifted(self, amount: Expression) -> Range:
        lows, highs = (tuple(bound + amount for bound in bounds) for bounds in (self.lows, self.highs))
        return Range(lows, highs, self.origin + amount, self.window)

    def within(self, lows: Sequence[Expression] = (), highs: Sequence[Expression] = ()) -> Range:
        return (
            replace(self, lows=(*self.lows, *lows), highs=(*self.highs, *highs), whole=False) if lows or highs else self
        )

    def fills_window(self) -> list[Expression]:
        """The conditions under which the tile is full."""
        assert self.window is not None
        end = self.origin + self.window
        return [*(low <= self.origin for low in self.lows), *(end <= high for high in self.highs)]


class Ranges:
    def __init__(self, frame: Frame, stage: Stage) -> None:
        self.frame, self.stage, self.provenance = frame, stage, stage.provenance
        self.shape = [frame.size(index.extent) for index in stage.space.indices]

    def extent(self, variable: Variable, point: Point | None) -> Expression:
        """Without a point, a limit that holds at every point."""
        if isinstance(variable, Axis):
            return as_index(variable.coordinate.extent(self.shape))
        match self.provenance.maker[variable]:
            case Cut(whole, outer, _, size, parts):
                given = as_index(size or parts or 1)
                return (
                    given if (variable is outer) == (size is None) else ceiling_divide(self.extent(whole, point), given)
                )
            case Fusion(first, second):
                return self.extent(first, point) * self.extent(second, point)
            case Positions(_, _, access, depths) as relation:
                if point is None:
                    return self.frame.part(access.operand, self.stage.space.part).levels[depths[-1]].size
                start, stop = point.spans[relation][-1]
                return stop - start

    def layout(
        self, loops: Sequence[LoweredLoop], point: Point | None = None
    ) -> tuple[tuple[Variable, Expression], ...]:
        """The dimensions of a temporary that has an element for each point of these loops, or of their first slices."""
        lengths = {variable: length for variable, (_, length) in point.slices.items()} if point else {}
        spans = [(loop.span, lengths.get(loop.span, self.provenance.limit(loop.span))) for loop in loops if loop.span]
        return tuple((span, self.extent(span, None) if limit is None else as_index(limit)) for span, limit in spans)

    def of(self, variable: Variable, point: Point) -> Range:
        extent = self.extent(variable, point)
        match self.provenance.user.get(variable):
            case Cut(_, outer, inner, size):
                start = point.values[outer] * self.extent(inner, point)
                if inner in point.values:
                    value = start + point.values[inner]
                    return Range((value,), (value + 1, extent), value, 1)
                tile = self.of(inner, point).shifted(start)
                exact = self.provenance.exact_extent(variable)
                return tile if exact is not None and size and exact % size == 0 else tile.within(highs=[extent])
            case Fusion(first, second, fused):
                both, width = self.of(fused, point), self.extent(second, point)
                if both.whole:
                    return self._whole(variable, extent)
                if variable is first:
                    divisor = maximum(width, 1)
                    return Range((both.low // divisor,), (ceiling_divide(both.high, divisor), extent))
                start = point.values[first] * width
                return Range((ZERO, both.low - start), (extent, both.high - start))
        if variable in point.shares:
            low, high = point.shares[variable]
            return Range((low,), (high,))
        if variable in point.slices:
            start, length = point.slices[variable]
            return Range((start,), (start + length, extent), start, length)
        return self._whole(variable, extent)

    def _whole(self, variable: Variable, extent: Expression) -> Range:
        limit = self.provenance.limit(variable)
        return Range(
            (ZERO,), (minimum(extent, limit) if limit and self._is_cut(variable) else extent,), ZERO, limit, True
        )

    def _is_cut(self, variable: Variable) -> bool:
        """The inner piece of a split may be longer than the whole loop can be."""
        maker = self.provenance.maker.get(variable)
        return isinstance(maker, Cut) and variable is maker.inner and maker.size is not None

    def with_value(self, variable: Variable, value: Expression, point: Point) -> Point:
        """Binds a variable, and every variable made from it that follows."""
        values = dict(point.values)
        while True:
            values[variable] = value
            match self.provenance.user.get(variable):
                case Cut(_, outer, inner) if outer in values and inner not in values:
                    variable, value = inner, value - values[outer] * self.extent(inner, point)
                case Fusion(first, second, fused) if first in values and second in values and fused not in values:
                    variable, value = fused, values[first] * self.extent(second, point) + values[second]
                case _:
                    return replace(point, values=values)
