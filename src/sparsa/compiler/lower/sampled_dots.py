"""Lowers an SDDMM's dot products a few entries at a time, which share their row's loads and one fold."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sparsa import heuristics
from sparsa.compiler.loop.folds import fold_lanes
from sparsa.compiler.loop.loop_expressions import (
    ZERO,
    Expression,
    Value,
    as_index,
    cast,
    equal,
    load_padded,
    load_vector,
)
from sparsa.compiler.loop.types import INDEX, arithmetic_type, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Deliver, Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.notation.expressions import Access, evaluated
from sparsa.compiler.schedule.legality import gathered
from sparsa.compiler.schedule.plan import Plan, vector_lanes
from sparsa.compiler.schedule.several_entries import GROUP
from sparsa.compiler.schedule.strides import steps_by_one

Visit = Callable[[Expression, Expression, Expression], None]  # takes a term's index, its vector's number and its lane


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
        self.is_in_line = self.width <= heuristics.MOST_VECTORS_OF_A_DOT * self.lanes

    def count(self, positions: Range, point: Point, _: object) -> None:
        builder, group = self.builder, min(GROUP, self.lanes)
        start, stop, shift = builder.let(positions.low, "start"), builder.let(positions.high, "stop"), self._shift()
        rest = builder.let(start + (stop - start & -group), "rest")
        with builder.when(start < stop):
            held = self._hold_row(point, shift)
            for size, low, high in (group, start, rest), (1, rest, stop):
                with builder.loop(low, high, size) as first:
                    entries = [self.emitter.at_entry(self.entries, first + n, point, True) for n in range(size)]
                    totals, folded = builder.local(self.type, size, "dots"), self._dots(entries, shift, held)
                    builder.store_vector(totals, ZERO, folded)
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

    def _each_vector(self, shift: Expression | None, visit: Visit) -> None:
        builder, lanes, whole = self.builder, self.lanes, self.width // self.lanes

        def vector(number: Value, first: Value, start: Value = 0, stop: Value | None = None) -> None:
            with builder.lanes(lanes, start, stop) as lane:
                visit(first + lane, as_index(number), lane)

        origin, begin = (ZERO, 0) if shift is None else (-shift, 1)
        if shift is not None:
            vector(0, origin, start=shift)
        for number in range(begin, whole) if self.is_in_line else ():
            vector(number, origin + number * lanes)
        if not self.is_in_line:
            with builder.loop(begin, whole) as counter:
                vector(counter, origin + counter * lanes)
        if shift is not None:  # even with no lane in use, a load would fetch the line after an aligned row
            vector(whole, origin + (whole - as_index(equal(shift, 0))) * lanes, stop=shift)
        elif self.width % lanes:
            vector(whole, whole * lanes, stop=self.width % lanes)

    def _hold_row(self, point: Point, shift: Expression | None) -> dict[Access, Expression]:
        """Loads what all the entries of a row read, into registers."""
        emitter, space, lanes = self.emitter, self.stage.space, self.lanes
        shared = {self.axis, *(axis for axis in space.axes if axis in point.values)}
        read = (part for part in evaluated(self.stage.term) if isinstance(part, Access) and not part.is_scatter)
        held: dict[Access, Expression] = {
            access: self.builder.local(
                arithmetic_type(type_of(access.dtype)), (self.width // lanes + 1) * lanes, access.operand.name
            )
            for access in read
            if self.is_in_line and {self.axis} <= space.axes_of(access) <= shared
        }

        def load(term: Expression, number: Expression, lane: Expression) -> None:
            for access, row in held.items():
                value = Evaluator(emitter.frame, emitter.cursors, emitter.at(self.axis, term, point)).value(access)
                self.builder.store(row, number * lanes + lane, value, padded=True)

        self._each_vector(shift, load)
        return held

    def _dots(
        self, entries: Sequence[Point], shift: Expression | None, held: Mapping[Access, Expression]
    ) -> Expression:
        builder, lanes, emitter = self.builder, self.lanes, self.emitter
        totals = [builder.local(self.type, lanes, "totals") for _ in entries]
        with builder.lanes(lanes) as lane:
            for own in totals:
                builder.store(own, lane, 0)

        def add(term: Expression, number: Expression, lane: Expression) -> None:
            given: dict[Any, Expression] = {a: load_padded(row, number * lanes + lane) for a, row in held.items()}
            for entry, own in zip(entries, totals):
                evaluator = Evaluator(emitter.frame, emitter.cursors, emitter.at(self.axis, term, entry), given)
                builder.store(own, lane, load_padded(own, lane) + evaluator.value(self.stage.term), padded=True)

        self._each_vector(shift, add)
        vectors = [builder.let(load_vector(own, ZERO, lanes)) for own in totals]
        return fold_lanes(builder, vectors, operator.add)
