"""Reductions whose terms or totals are spread over threads. Parts are combined in a fixed order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sparsa.backends.cuda.device_plan import DevicePlan
from sparsa.backends.cuda.matrix_plans import MatrixProduct
from sparsa.backends.cuda.thread_mapping import SharedTemporaries, ThreadMappedEmitter, Units, map_onto
from sparsa.compiler.loop import device
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.device import MATRIX_COLUMNS, MATRIX_DEPTH, MATRIX_ROWS
from sparsa.compiler.loop.loop_expressions import ZERO, Constant, Expression, Load, ceiling_divide, equal, known, splat
from sparsa.compiler.loop.statements import Store
from sparsa.compiler.loop.types import BOOL, FLOAT32, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.counted_loops import Shape
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Body, Point
from sparsa.compiler.lower.reduce import Accumulator, Deliver, combine
from sparsa.compiler.notation.expressions import Access, Reduce
from sparsa.compiler.schedule.lowered_loops import LoweredLoop


def across_lanes(builder: Builder, reduction: Reduce, total: Expression, lanes: int) -> Expression:
    """A butterfly of shuffles, after which the group's first thread has its total."""
    for step in reversed(range(lanes.bit_length() - 1)):
        total = builder.let(total, "total")
        total = combine(builder, reduction, total, device.exchange(total, 1 << step, lanes))
    return builder.let(total, "total")


class DeviceAccumulator(Accumulator):
    """A thread holds only its own turns of a bound loop of the tile."""

    def __init__(self, frame: Frame, plan: DevicePlan, reduction: Reduce, units: Units) -> None:
        super().__init__(frame, plan, reduction)
        self.device, self.units = plan, units
        mappings = {loop.origin.name: units.mappings[axis] for axis, loop in plan.bound.items()}
        self.emitter, self.writer = (
            ThreadMappedEmitter(self.emitter, mappings),
            ThreadMappedEmitter(self.writer, mappings),
        )
        self.emitter.enter = SharedTemporaries(frame, plan, units)
        mapped = {loop.span: units.mappings[axis] for axis, loop in plan.bound.items()}
        self.layout = tuple(
            (mapped[span].turn, ceiling_divide(extent, mapped[span].units)) if span in mapped else (span, extent)
            for span, extent in self.layout
        )

    def run(self, point: Point, deliver: Deliver) -> None:
        if self.device.matrix:
            self._multiply_matrices(self.device.matrix, point, deliver)
        else:
            super().run(point, lambda inside, total: self._gather(inside, total, deliver))

    def _rows_to_fold_together(self) -> None:
        """A thread's totals are combined with those of others before any is written."""

    def _clear(self, totals: Expression, extents: Sequence[Expression]) -> None:
        lanes = self.innermost.lanes
        self.innermost = Shape(lanes if (known(extents[-1]) or 1) % lanes == 0 or self.row > 1 else 1)
        super()._clear(totals, extents)

    def _gather(self, point: Point, total: Expression, deliver: Deliver) -> None:
        builder, plan, units, reduction = self.builder, self.device, self.units, self.reduction
        is_first = equal(units.lane if plan.shares_terms("thread") else ZERO, 0)
        if plan.shares_terms("thread"):
            total = across_lanes(builder, reduction, total, units.team.lanes)
        if plan.shares_terms("warp") and units.team.groups > 1:
            parts = builder.local(self.type, units.team.groups, "parts", shared=True)
            units.synchronise("block")
            with builder.when(is_first):
                builder.store(parts, units.group, total)
            units.synchronise("block")
            with builder.when(is_first & equal(units.group, 0)):
                whole = builder.variable(parts[0], "total")
                with builder.loop(1, units.team.groups) as group:
                    builder.assign(whole, combine(builder, reduction, whole, parts[group]))
                deliver(point, builder.let(whole, "total"))
        else:
            with builder.when(is_first):
                deliver(point, total)

    def _multiply_matrices(self, matrix: MatrixProduct, point: Point, deliver: Deliver) -> None:
        builder, (rows, columns, depth), lane = self.builder, matrix.shape, self.units.lane
        tiles = [(m, n) for m in range(0, rows, MATRIX_ROWS) for n in range(0, columns, MATRIX_COLUMNS)]
        totals = builder.local(FLOAT32, 4 * len(tiles), "totals")
        whole = Constant(BOOL.vector(4), True)
        fragments = [Load(FLOAT32.vector(4), totals, ZERO + 4 * number, whole) for number in range(len(tiles))]
        for fragment in fragments:
            builder.emit(Store(totals, fragment.index, splat(self.identity, 4), whole))

        def add(inside: Point) -> None:
            for k in range(0, depth, MATRIX_DEPTH):
                lefts = {
                    m: self._fragment("left", matrix.left, {matrix.rows: m, matrix.depth: k}, inside)
                    for m in range(0, rows, MATRIX_ROWS)
                }
                rights = {
                    n: self._fragment("right", matrix.right, {matrix.depth: k, matrix.columns: n}, inside)
                    for n in range(0, columns, MATRIX_COLUMNS)
                }
                for (m, n), fragment in zip(tiles, fragments):
                    builder.emit(
                        Store(totals, fragment.index, device.matrix_product(lefts[m], rights[n], fragment), whole)
                    )

        self.emitter.run(self.loops[:-3], point, add)
        for (m, n), fragment in zip(tiles, fragments):
            for number, (row, column) in enumerate(device.fragment_places(lane, "totals")):
                total = totals[fragment.index + number]
                places = {matrix.rows: m + row, matrix.columns: n + column}
                self._at(self.writer, places, point, lambda inside: deliver(inside, total))  # noqa: B023

    def _fragment(self, side: str, access: Access, corner: dict[LoweredLoop, int], point: Point) -> Expression:
        """Elements beyond the operand's shape are zeros."""
        builder, stored, places = self.builder, type_of(access.dtype), device.fragment_places(self.units.lane, side)
        emitter = LoopEmitter(self.frame, self.plan.stage, self.plan.stage.iterated, self.emitter.formula)
        elements = builder.local(stored, len(places), side)
        for number, place in enumerate(places):

            def load(inside: Point, number: int = number) -> None:
                pointer, index = Evaluator(self.frame, emitter.cursors, inside).place(access)
                builder.store(elements, number, pointer[index])

            builder.store(elements, number, 0)
            self._at(emitter, {loop: start + at for (loop, start), at in zip(corner.items(), place)}, point, load)
        return builder.let(
            Load(stored.vector(len(places)), elements, ZERO, Constant(BOOL.vector(len(places)), True)), side
        )

    def _at(self, emitter: LoopEmitter, places: dict[LoweredLoop, Expression], point: Point, body: Body) -> None:
        """Runs the body at one iteration of each loop, if that exists: as if there were a unit for every iteration."""
        extent = self.plan.stage.provenance.exact_extent
        mappings = {
            loop.origin.name: map_onto(place, extent(loop.origin.variable) or 1) for loop, place in places.items()
        }
        ThreadMappedEmitter(emitter, mappings).run(
            [loop for loop in self.loops if loop in places], replace(point, temporaries={}), body
        )
