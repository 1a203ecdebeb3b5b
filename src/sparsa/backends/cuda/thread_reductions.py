"""Reductions whose terms or totals are spread over threads. Parts are combined in a fixed order."""

from __future__ import annotations

from collections.abc import Sequence

from sparsa.backends.cuda.device_plan import DevicePlan
from sparsa.backends.cuda.tensor_cores import WarpProduct
from sparsa.backends.cuda.thread_mapping import SharedTemporaries, ThreadMappedEmitter, Units
from sparsa.compiler.loop import device
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import ZERO, Expression, ceiling_divide, equal, known
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.counted_loops import Shape
from sparsa.compiler.lower.iterate.point import Deliver, Point
from sparsa.compiler.lower.reduce import Accumulator, combine
from sparsa.compiler.notation.expressions import Reduce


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
            WarpProduct(self, self.device.matrix, self.units.lane).run(point, deliver)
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
