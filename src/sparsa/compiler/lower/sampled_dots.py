"""Lowers an SDDMM's dot products a few entries at a time, which share their row's loads and one fold."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from sparsa import heuristics
from sparsa.compiler.loop.folds import fold_lanes
from sparsa.compiler.loop.loop_expressions import TRUE, ZERO, Constant, Expression, Load, Value, as_index, cast, equal
from sparsa.compiler.loop.statements import Store
from sparsa.compiler.loop.types import BOOL, INDEX, arithmetic_type, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Deliver, Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.schedule.legality import gathered
from sparsa.compiler.schedule.plan import Plan, vector_lanes
from sparsa.compiler.schedule.several_entries import GROUP
from sparsa.compiler.schedule.strides import steps_by_one


class SampledDots:
    """Emits a plan's last two loops.

    NumPy does not align arrays, so each vector of a gathered row may straddle two cache lines. Such a row is read by
    aligned vectors, with one more for its end. That only rotates the totals among the lanes, and `fold_lanes` gives
    the same bits for every rotation.
    """

    def __init__(self, emitter: LoopEmitter, plan: Plan, deliver: Deliver) -> None:
        (self.entries, terms), stage = plan.loops[-2:], plan.stage
        assert terms.axis and terms.axis.extent
        self.emitter, self.builder, self.stage, self.deliver = emitter, emitter.builder, stage, deliver
        self.axis, self.width, self.type = terms.axis, terms.axis.extent, arithmetic_type(type_of(stage.term.dtype))
        self.lanes = min(vector_lanes(stage, emitter.frame.target), 1 << (self.width - 1).bit_length())

    def count(self, positions: Range, point: Point, _: object) -> None:
        builder, group = self.builder, min(GROUP, self.lanes)
        start, stop, shift = builder.let(positions.low, "start"), builder.let(positions.high, "stop"), self._shift()
        rest = builder.let(start + (stop - start & -group), "rest")
        for size, low, high in (group, start, rest), (1, rest, stop):
            with builder.loop(low, high, size) as first:
                entries = [self.emitter.at_entry(self.entries, first + n, point, prefetches=True) for n in range(size)]
                totals, folded = builder.local(self.type, size, "dots"), self._dots(entries, shift)
                builder.emit(Store(totals, ZERO, folded, Constant(BOOL.vector(size), True)))
                with builder.lanes(size) as lane:
                    self.deliver(self.emitter.at_entry(self.entries, first + lane, point), totals[lane])

    def _shift(self) -> Expression | None:
        """How many elements after an aligned vector's start every gathered row begins. None if that does not pay."""
        frame, space, lanes = self.emitter.frame, self.stage.space, self.lanes
        is_wide = self.width % lanes == 0 and self.width >= heuristics.VECTORS_TO_ALIGN * lanes
        assert self.entries.axis
        for access in gathered(self.stage, self.entries.axis) if is_wide and frame.target.masked_memory else ():
            is_packed = access.operand.structure is None and access.operand.strides == "packed"
            if is_packed and access.dtype.itemsize == self.type.size and steps_by_one(space, access, self.axis):
                address = cast(frame.buffers[access.operand].data, INDEX)
                return self.builder.let(address >> self.type.size.bit_length() - 1 & lanes - 1, "shift")
        return None

    def _dots(self, entries: Sequence[Point], shift: Expression | None) -> Expression:
        builder, lanes, emitter = self.builder, self.lanes, self.emitter
        totals, whole = [builder.local(self.type, lanes, "totals") for _ in entries], self.width // lanes * lanes
        with builder.lanes(lanes) as lane:
            for own in totals:
                builder.store(own, lane, 0)

        def add(first: Value, start: Value = 0, stop: Value | None = None) -> None:
            with builder.lanes(lanes, start, stop) as lane:
                for entry, own in zip(entries, totals):
                    inside = emitter.at(self.axis, first + lane, entry)
                    term = Evaluator(emitter.frame, emitter.cursors, inside).value(self.stage.term)
                    builder.store(own, lane, Load(self.type, own, lane, TRUE, padded=True) + term, padded=True)

        origin, begin = (ZERO, 0) if shift is None else (-shift, lanes)
        if shift is not None:
            add(origin, start=shift)
        if whole <= heuristics.MOST_VECTORS_OF_A_DOT * lanes:
            for first in range(begin, whole, lanes):
                add(origin + first)
        else:
            with builder.loop(begin, whole, lanes) as place:
                add(origin + place)
        if shift is not None:  # even with no lane in use, a load would fetch the line after an aligned row
            add(origin + whole - lanes * as_index(equal(shift, 0)), stop=shift)
        elif whole < self.width:
            add(whole, stop=self.width - whole)
        everywhere = Constant(BOOL.vector(lanes), True)
        vectors = [builder.let(Load(self.type.vector(lanes), own, ZERO, everywhere)) for own in totals]
        return fold_lanes(builder, vectors, operator.add)
