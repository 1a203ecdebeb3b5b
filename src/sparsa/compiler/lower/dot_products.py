"""Lowers the two innermost loops of a stage as dot-product instructions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from sparsa.compiler.loop.loop_expressions import (
    TRUE,
    ZERO,
    Constant,
    Expression,
    Load,
    Operation,
    all_of,
    cast,
    equal,
    load_padded,
    reinterpret,
    select,
    splat,
)
from sparsa.compiler.loop.statements import Store
from sparsa.compiler.loop.types import BOOL, INT32, Type, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.notation import expressions as notation
from sparsa.compiler.schedule.intrinsics import DotProduct
from sparsa.compiler.schedule.plan import Plan

_INT8 = Type("int", 8)


class Dots:
    """Adds to the totals of a tile, which `place_of` numbers.

    Lanes past the result's end hold anything, since they are never written out. Terms past the end of the sum
    must have a zero factor: a temporary is padded with zeros, and otherwise the broadcast factor is masked.

    A processor that only multiplies signed bytes gets `u - 128` for the unsigned factor. What that leaves out
    depends on the signed factor alone, so it is summed once for all the totals that share that factor.
    """

    def __init__(self, emitter: LoopEmitter, plan: Plan, intrinsic: DotProduct) -> None:
        stage, (self.lane, self.depth) = plan.stage, plan.loops[-2:]
        assert self.lane.axis and self.depth.axis
        operands, dtypes = intrinsic.operands(stage, self.lane.axis), intrinsic.factors(stage)
        assert operands and dtypes
        self.emitter, self.builder, self.intrinsic, self.operands, self.dtypes = (
            emitter,
            emitter.builder,
            intrinsic,
            operands,
            dtypes,
        )
        self.total = INT32.vector(intrinsic.lanes)
        self.is_whole = equal(emitter.ranges.shape[self.depth.axis.coordinate.base.dimension] % intrinsic.depth, 0)
        held = {expression for loop in stage.loops for expression in loop.temporaries}
        is_padded = isinstance(operands.broadcast, notation.Access) and operands.broadcast.operand.structure is not None
        if operands.broadcast in held or (is_padded and operands.vector in held):
            self.is_whole = TRUE
        unsigned = [factor for factor, dtype in dtypes.items() if dtype.kind == "u"]
        self.shifts = bool(unsigned) and emitter.frame.target.has_only_signed_dots
        signed_axes = stage.space.axes_of(*(factor for factor in operands if factor not in unsigned))
        self.sharing = [lowered.span for lowered in plan.tile if lowered.span and not lowered.axes & signed_axes]

    def add(
        self, point: Point, totals: Expression, excesses: Expression, place_of: Callable[[Point], Expression]
    ) -> None:
        builder, emitter = self.builder, self.emitter
        lanes, terms = (emitter.counted_range(loop, point) for loop in (self.lane, self.depth))
        assert lanes and terms and lanes.window and self.lane.axis and self.depth.axis
        is_full = all_of(map(point.simplified, lanes.fills_window()))
        count = None if point.simplified(self.is_whole) == TRUE else terms.high - terms.origin
        for first in range(0, lanes.window, self.intrinsic.lanes):
            with builder.when(is_full | (lanes.origin + first < lanes.high)) as reachable:
                if reachable:
                    corner = emitter.at(
                        self.depth.axis, terms.origin, emitter.at(self.lane.axis, lanes.origin + first, point)
                    )
                    factors = self._vector(corner), self._broadcast(corner, count)
                    self._add(corner, factors, totals, excesses, place_of)

    def _add(
        self,
        point: Point,
        factors: tuple[Expression, Expression],
        totals: Expression,
        excesses: Expression,
        place_of: Callable[[Point], Expression],
    ) -> None:
        left, right = sorted(factors, key=lambda factor: factor.type.is_signed)
        if self.shifts:
            left = reinterpret(left ^ 128, _INT8)
            with self.builder.when(all_of(equal(point.values[span], 0) for span in self.sharing)):
                self._accumulate(excesses, place_of(point), Constant(left.type, -128), right)
        self._accumulate(totals, place_of(point), left, right)

    def _accumulate(self, totals: Expression, place: Expression, left: Expression, right: Expression) -> None:
        everywhere = Constant(BOOL.vector(self.total.lanes), True)
        total = Operation(self.total, "dot", (Load(self.total, totals, place, everywhere), left, right))
        self.builder.emit(Store(totals, place, total, everywhere))

    def corrected(
        self, point: Point, total: Expression, excesses: Expression, place_of: Callable[[Point], Expression]
    ) -> Expression:
        if not self.shifts:
            return total
        first = replace(point, values={**point.values, **dict.fromkeys(self.sharing, ZERO)})
        return total - load_padded(excesses, place_of(first))

    def _load(self, factor: notation.Expression, point: Point, length: int, count: Expression | None) -> Expression:
        mask: Expression = Constant(BOOL.vector(length), True)
        if count is not None:
            mask = Operation(INT32.vector(length), "ramp", ()) < splat(cast(count, INT32), length)
        if packed := point.temporaries.get(factor):
            pointer, place = packed.data, point.offset_in(packed.layout)
        else:
            assert isinstance(factor, notation.Access)
            cursors = self.emitter.cursors
            for iterator in cursors.space.chain(factor)[-1:]:
                mask = iterator.level.holds_entry(cursors.view(iterator), point.cursors[iterator].position, mask)
            if not factor.operand.has_values:
                return select(mask, Constant(type_of(self.dtypes[factor]).vector(length), 1), 0)
            pointer, place = Evaluator(self.emitter.frame, cursors, point).place(factor)
        loaded = Load(pointer.type.element.vector(length), pointer, place, mask)
        return self.builder.let(cast(loaded, type_of(self.dtypes[factor])), "factor")

    def _vector(self, point: Point) -> Expression:
        return self._load(self.operands.vector, point, self.intrinsic.lanes * self.intrinsic.depth, None)

    def _broadcast(self, point: Point, count: Expression | None) -> Expression:
        """The terms fill one 32-bit word, which a processor can load straight into every lane."""
        terms = self._load(self.operands.broadcast, point, self.intrinsic.depth, count)
        words = splat(Operation(INT32, "reinterpret", (terms,)), self.intrinsic.lanes)
        return self.builder.let(
            Operation(terms.type.vector(words.type.lanes * terms.type.lanes), "reinterpret", (words,))
        )
