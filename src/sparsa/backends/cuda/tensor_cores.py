"""Emits a warp's tile of a product on the tensor cores.

Two 16-bit floats are multiplied as they are. Any other factor is the sum of two TensorFloat-32 pieces, which hold 22 of
its 24 bits, after Ootomo and Yokota's "Recovering single precision accuracy from Tensor Cores" (2022).
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sparsa.backends.cuda.matrix_plans import MatrixProduct, are_halves, is_half, with_holes
from sparsa.backends.cuda.thread_mapping import ThreadMappedEmitter, map_onto
from sparsa.compiler.loop import device
from sparsa.compiler.loop.arithmetic import is_nan
from sparsa.compiler.loop.device import MATRIX_COLUMNS, MATRIX_DEPTH, MATRIX_ROWS
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    ZERO,
    Constant,
    Expression,
    Load,
    as_index,
    cast,
    rarely,
    reinterpret,
    select,
    shuffle,
)
from sparsa.compiler.loop.statements import Store
from sparsa.compiler.loop.types import BOOL, FLOAT32, UINT32, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Body, Deliver, Point
from sparsa.compiler.lower.reduce import Accumulator
from sparsa.compiler.notation import expressions as notation
from sparsa.compiler.notation.presence import presence
from sparsa.compiler.schedule.lowered_loops import LoweredLoop

Places = Mapping[LoweredLoop, Expression]
_WHOLE, _ZEROS = Constant(BOOL.vector(4), True), Constant(FLOAT32.vector(4), 0)
_DROPPED_BITS = 13  # of a float32, in TensorFloat-32


class WarpProduct:
    """It takes the place of an accumulator's own loops. `lane` is the thread's in its warp."""

    def __init__(self, accumulator: Accumulator, matrix: MatrixProduct, lane: Expression) -> None:
        self.frame, self.builder, self.stage = accumulator.frame, accumulator.builder, accumulator.plan.stage
        self.accumulator, self.matrix, self.lane = accumulator, matrix, lane
        self.side_trip = LoopEmitter(self.frame, self.stage, self.stage.iterated, self.stage.formula)
        self.are_halves = are_halves(matrix.left, matrix.right)

    def run(self, point: Point, deliver: Deliver) -> None:
        builder, matrix, (rows, columns, depth) = self.builder, self.matrix, self.matrix.shape
        count = rows // MATRIX_ROWS * (columns // MATRIX_COLUMNS) * 4
        totals = builder.local(FLOAT32, count, "totals")
        fragments = [Load(_ZEROS.type, totals, as_index(first), _WHOLE) for first in range(0, count, 4)]
        for fragment in fragments:
            builder.emit(Store(totals, fragment.index, _ZEROS, _WHOLE))

        def add(inside: Point) -> None:
            for k in range(0, depth, MATRIX_DEPTH):
                lefts = [
                    self._pieces("left", matrix.left, {matrix.rows: m, matrix.depth: k}, inside)
                    for m in range(0, rows, MATRIX_ROWS)
                ]
                rights = [
                    self._pieces("right", matrix.right, {matrix.depth: k, matrix.columns: n}, inside)
                    for n in range(0, columns, MATRIX_COLUMNS)
                ]
                for factors, fragment in zip(itertools.product(lefts, rights), fragments):
                    builder.emit(Store(totals, fragment.index, self._added(*factors, fragment), _WHOLE))

        def hand_over() -> None:
            for number in range(count):
                self._deliver(self._place(as_index(number)), point, totals[number], deliver)

        def recompute() -> None:
            with builder.loop(0, count, name="number") as number:
                places = self._place(number)
                self._deliver(places, point, self._term_by_term(places, point), deliver)

        self.accumulator.emitter.run(self.accumulator.loops[:-3], point, add)
        # An infinity makes NaN with a hole's zero, and with its own second piece.
        in_doubt = range(0 if self.are_halves and not with_holes(self.stage) else count)
        builder.branch(
            rarely(functools.reduce(operator.or_, (is_nan(totals[n]) for n in in_doubt), FALSE)), recompute, hand_over
        )

    def _added(self, lefts: Sequence[Expression], rights: Sequence[Expression], totals: Expression) -> Expression:
        """The tensor cores round towards zero, so the pieces' products are added to the totals outside them."""
        if self.are_halves:
            return device.matrix_product(lefts[0], rights[0], totals)
        part: Expression = _ZEROS
        for left, right in *((low, rights[0]) for low in lefts[1:]), *((lefts[0], own) for own in rights[::-1]):
            # The instruction takes 8 terms. Its terms t and t + 4 are the fragments' 2t and 2t + 1, on both sides.
            for half in 0, 1:
                of_left = shuffle(left, left, (4 * half + number for number in (0, 2, 1, 3)))
                of_right = shuffle(right, right, (2 * half, 2 * half + 1))
                part = self.builder.let(device.matrix_product(of_left, of_right, part), "part")
        return totals + part

    def _pieces(
        self, side: str, factor: notation.Expression, corner: Mapping[LoweredLoop, int], point: Point
    ) -> list[Expression]:
        """The thread's fragment of a factor, or its high and low pieces. It is zero in holes, and beyond the shape."""
        builder, places = self.builder, device.fragment_places(self.lane, side)
        type = type_of(factor.dtype) if self.are_halves else FLOAT32
        elements = builder.local(type, len(places), side)
        for number, place in enumerate(places):

            def load(inside: Point, number: int = number) -> None:
                builder.store(elements, number, cast(self._element(factor, inside), type))

            builder.store(elements, number, 0)
            self._at(
                self.side_trip, {loop: first + at for (loop, first), at in zip(corner.items(), place)}, point, load
            )
        whole = builder.let(
            Load(type.vector(len(places)), elements, ZERO, Constant(BOOL.vector(len(places)), True)), side
        )
        if is_half(factor):
            return [whole]
        rounded = reinterpret(whole, UINT32) + 2 ** (_DROPPED_BITS - 1) >> _DROPPED_BITS << _DROPPED_BITS
        high = builder.let(reinterpret(rounded, FLOAT32), "high")
        return [high, builder.let(whole - high, "low")]

    def _element(self, factor: notation.Expression, point: Point) -> Expression:
        evaluator = Evaluator(self.frame, self.side_trip.cursors, point)
        is_present = self.side_trip.cursors.holds(presence(self.stage.term), point)
        if isinstance(factor, notation.Access) and factor.operand.has_values:  # so that it is not widened and narrowed
            return Load(type_of(factor.dtype), *evaluator.place(factor), is_present)
        return select(is_present, evaluator.value(factor), 0)

    def _place(self, number: Expression) -> Places:
        """Of the thread's total that has this number."""
        tile, across = number // 4, self.matrix.shape[1] // MATRIX_COLUMNS
        row, column = device.total_place(self.lane, number % 4)
        return {
            self.matrix.rows: tile // across * MATRIX_ROWS + row,
            self.matrix.columns: tile % across * MATRIX_COLUMNS + column,
        }

    def _term_by_term(self, places: Places, point: Point) -> Expression:
        total = self.builder.variable(Constant(FLOAT32, 0), "total")

        def add(inside: Point) -> None:
            self.builder.assign(
                total, total + Evaluator(self.frame, self.side_trip.cursors, inside).value(self.stage.term)
            )

        self._at(self.side_trip, places, point, add, self.accumulator.loops)
        return total

    def _deliver(self, places: Places, point: Point, total: Expression, deliver: Deliver) -> None:
        self._at(self.accumulator.writer, places, point, lambda inside: deliver(inside, total))

    def _at(
        self, emitter: LoopEmitter, places: Places, point: Point, body: Body, loops: Sequence[LoweredLoop] = ()
    ) -> None:
        """Runs the body at one iteration of each loop, if that exists: as if there were a unit for every iteration.

        If `loops` are given, the others among them run whole.
        """
        extent = self.stage.provenance.exact_extent
        mappings = {
            loop.origin.name: map_onto(place, extent(loop.origin.variable) or 1) for loop, place in places.items()
        }
        loops = loops or [loop for loop in self.accumulator.loops if loop in places]
        ThreadMappedEmitter(emitter, mappings).run(loops, replace(point, temporaries={}), body)
