"""Sums one sparse row at a time in registers, for an accumulator that holds the totals of many rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from sparsa import heuristics
from sparsa.compiler.loop.loop_expressions import (
    ZERO,
    Constant,
    Expression,
    Load,
    Operation,
    as_index,
    cast,
    minimum,
    select,
    shuffle,
    splat,
)
from sparsa.compiler.loop.statements import Store
from sparsa.compiler.loop.types import BOOL, INT32, UINT8, Type
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Body, Cursor, Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.notation.expressions import Access
from sparsa.compiler.schedule.nest import WHOLLY
from sparsa.compiler.schedule.plan import Plan

Combine = Callable[[Expression, Expression], Expression]

_GROUP = 16  # bytes of a vector, within which a processor interleaves in one instruction


class RowSums:
    """Emits a plan's last two loops. All that the lanes read is packed, so they run past the result's end unmasked."""

    def __init__(self, emitter: LoopEmitter, plan: Plan, identity: Expression) -> None:
        self.emitter, self.builder, self.plan, self.identity = emitter, emitter.builder, plan, identity
        self.terms, self.lane = plan.loops[-2:]
        self.variable, self.lanes = self.lane.origin.variable, emitter.shape(self.lane).lanes
        self.tile = plan.stage.provenance.limit(self.variable) or 1

    def by_width(self, point: Point, body: Body) -> None:
        """A partial tile gets code for one element, for one vector, for two and so on, and is packed that narrowly."""
        values = self.emitter.counted_range(self.lane, point)
        assert values
        length = self.builder.let(values.high - values.origin, "length")

        def branch(width: int) -> None:
            def run() -> None:
                body(replace(point, slices={self.variable: (ZERO, min(width, self.tile))}))

            if width >= self.tile:
                run()
            else:  # a gathered dot takes as many instructions for a narrower vector
                wider = self.tile if self.plan.gathered_dot else max(2 * width, self.lanes)
                self.builder.branch(length <= width, run, lambda: branch(wider))

        branch(1)

    def add(self, point: Point, totals: Expression, start: Expression, combine: Combine) -> None:
        """Adds the row at this point to the totals from `start` on."""
        builder, (_, width) = self.builder, point.slices[self.variable]
        if self.plan.gathered_dot and width > 1:
            _GatheredDots(self.emitter, self.plan, point, width).add(totals, start)
            return
        # So few totals would each wait for their last addition, and a narrow tile has registers to spare.
        copies = max(self.terms.unroll, heuristics.TOTALS_IN_FLIGHT // max(-(-width // self.lanes), 2))
        sums, reduction = builder.local(self.identity.type, copies * width, "sums"), self.plan.stage.reduction
        assert reduction

        def each_lane(visit: Callable[[Expression], object]) -> None:
            values = Range((ZERO,), (as_index(width),), ZERO, width)
            count(builder, values, Shape(self.lanes, WHOLLY), Point(), lambda place, _: visit(place))

        def add_term(inside: Point) -> None:
            term = Evaluator(self.emitter.frame, self.emitter.cursors, inside).value(reduction.body)
            place = inside.copy % copies * width + inside.values[self.variable]
            builder.store(sums, place, combine(sums[place], term))

        def clear(place: Expression) -> None:
            for copy in range(copies):
                builder.store(sums, copy * width + place, self.identity)

        def flush(place: Expression) -> None:
            parts: list[Expression] = [sums[copy * width + place] for copy in range(copies)]
            while len(parts) > 1:
                parts = [*parts[2:], combine(parts[0], parts[1])]
            builder.store(totals, start + place, combine(totals[start + place], parts[0]))

        each_lane(clear)
        terms = replace(self.terms, origin=replace(self.terms.origin, unroll=copies))
        unmasked = replace(point, ragged=True, lengths={self.variable: (width, width)})
        self.emitter.run([terms, self.lane], unmasked, add_term)
        each_lane(flush)


class _GatheredDots:
    """Takes a row's entries four at a time. Their values are one word, and their four rows of bytes interleave."""

    def __init__(self, emitter: LoopEmitter, plan: Plan, point: Point, width: int) -> None:
        terms, lane = plan.loops[-2:]
        assert plan.gathered_dot and terms.axis and lane.axis
        operands, values = plan.gathered_dot.operands(plan.stage, lane.axis), emitter.counted_range(lane, point)
        assert operands and values and isinstance(operands.broadcast, Access)
        self.emitter, self.builder, self.axis, self.depth = (
            emitter,
            emitter.builder,
            terms.axis,
            plan.gathered_dot.depth,
        )
        self.point, self.shared = emitter.at(lane.axis, values.origin, point), operands.broadcast
        self.packed, (self.iterator,) = point.temporaries[operands.vector], plan.iterators_of(terms)
        self.width, self.run = width, math.gcd(width, emitter.frame.target.vector_bytes)  # bytes of one load
        self.sums, self.total = self.builder.local(INT32, width, "sums"), INT32.vector(self.run // self.depth)

    def add(self, totals: Expression, first_total: Expression) -> None:
        builder, depth = self.builder, self.depth
        for offset in range(0, self.width, self.total.lanes):
            self._store(self.sums, as_index(offset), Constant(self.total, 0))
        start, stop = self.emitter.cursors.position_range(self.iterator, self.point)
        with builder.when(start < stop):
            last = builder.let(start + (stop - start - 1 & -depth), "last")
            with builder.loop(start, last, depth) as first:
                entries = [self._entry(first + number) for number in range(depth)]
                pointer, place = self._value_place(entries[0])
                self._step(entries, Operation(INT32, "reinterpret", (_vector(pointer, place, depth),)))
            # The last one to four entries take no branch, which would be mispredicted. Repeats count as zero.
            entries = [self._entry(builder.let(minimum(last + number, stop - 1))) for number in range(depth)]
            word: Expression = Constant(INT32, 0)
            for number, entry in enumerate(entries):
                pointer, place = self._value_place(entry)
                byte = builder.let(cast(cast(pointer[place], UINT8), INT32))
                word |= select(last + number < stop, byte, 0) << 8 * number
            self._step(entries, word)
        for offset in range(0, self.width, self.run):
            more = self._in_order([_vector(self.sums, as_index(p), self.total.lanes) for p in self._places(offset)])
            self._store(totals, first_total + offset, _vector(totals, first_total + offset, self.run) + more)

    def _entry(self, position: Expression) -> Point:
        coordinate = self.builder.let(self.emitter.cursors.coordinate(self.iterator, position, self.point))
        return self.emitter.at(self.axis, coordinate, self.point.with_cursors({self.iterator: Cursor(position)}))

    def _value_place(self, entry: Point) -> tuple[Expression, Expression]:
        return Evaluator(self.emitter.frame, self.emitter.cursors, entry).place(self.shared)

    def _places(self, offset: int) -> range:
        return range(offset, offset + self.run, self.total.lanes)

    def _store(self, pointer: Expression, place: Expression, vector: Expression) -> None:
        self.builder.emit(Store(pointer, place, vector, Constant(BOOL.vector(vector.type.lanes), True)))

    def _step(self, entries: Sequence[Point], word: Expression) -> None:
        builder, packed = self.builder, self.packed
        bytes_type: Type = self._value_place(entries[0])[0].type.element.vector(self.run)
        values = builder.let(Operation(bytes_type, "reinterpret", (splat(builder.let(word), self.total.lanes),)))
        for offset in range(0, self.width, self.run):
            a, b, c, d = (
                builder.let(_vector(packed.data, e.offset_in(packed.layout) + offset, self.run)) for e in entries
            )
            pairs = zip(self._interleaved(a, b, 1), self._interleaved(c, d, 1))
            quads = (quad for pair in pairs for quad in self._interleaved(*pair, 2))
            for place, quad in zip(map(as_index, self._places(offset)), quads):
                factors = sorted((quad, values), key=lambda factor: factor.type.is_signed)
                total = _vector(self.sums, place, self.total.lanes)
                self._store(self.sums, place, Operation(self.total, "dot", (total, *factors)))

    def _interleaved(self, first: Expression, second: Expression, unit: int) -> list[Expression]:
        """The low halves of each group, by turns of so many bytes; and then the high halves."""
        half = [
            side + start + byte
            for start in range(0, _GROUP // 2, unit)
            for side in (0, self.run)
            for byte in range(unit)
        ]
        return [
            self.builder.let(
                shuffle(first, second, (group + n for group in range(low, self.run, _GROUP) for n in half))
            )
            for low in (0, _GROUP // 2)
        ]

    def _in_order(self, sums: Sequence[Expression]) -> Expression:
        """Each of the four vectors has a quarter of each group's totals."""
        lanes, quarter = self.total.lanes, _GROUP // self.depth
        low, high = (self.builder.let(shuffle(sums[n], sums[n + 1], range(2 * lanes))) for n in (0, 2))
        order = (n % _GROUP // quarter * lanes + n // _GROUP * quarter + n % quarter for n in range(self.run))
        return shuffle(low, high, order)


def _vector(pointer: Expression, place: Expression, lanes: int) -> Expression:
    return Load(pointer.type.element.vector(lanes), pointer, place, Constant(BOOL.vector(lanes), True))
