"""Lowers stages into kernels. No two threads update one element, so no float is ever added atomically."""

from __future__ import annotations

from collections.abc import Sequence

from sparsa import heuristics
from sparsa.backends.cuda.device_plan import Chunks, DevicePlan, Team
from sparsa.backends.cuda.launch_frame import ELEMENT_THREADS, DeviceFrame
from sparsa.backends.cuda.thread_mapping import SharedTemporaries, ThreadMappedEmitter, Units
from sparsa.backends.cuda.thread_reductions import DeviceAccumulator, across_lanes
from sparsa.compiler.loop import device
from sparsa.compiler.loop.compensated import double_precision
from sparsa.compiler.loop.loop_expressions import (
    ONE,
    Constant,
    Expression,
    as_index,
    cast,
    ceiling_divide,
    equal,
    maximum,
    minimum,
    offset,
)
from sparsa.compiler.loop.types import Type, arithmetic_type, type_of
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Ranges
from sparsa.compiler.lower.output.dense_output import Writer
from sparsa.compiler.lower.reduce import combine
from sparsa.compiler.notation.expressions import Reduce
from sparsa.compiler.schedule.nest import Stage


def fill(frame: DeviceFrame, stage: Stage) -> None:
    """Sets the whole result to what it is where the loops do not go."""
    frame.fill(frame.buffers[stage.target.operand].data, frame.value_count(stage.target.operand), _identity(stage))


def _identity(stage: Stage) -> Expression:
    element = type_of(stage.target.dtype)
    return cast(Constant(arithmetic_type(element), stage.reduction.identity.value if stage.reduction else 0), element)


def _carried_type(reduction: Reduce, data: Expression) -> Type:
    """For the totals of partial results, of which a sum may have any number."""
    return double_precision(data.type.element) if reduction.is_sum else data.type.element


def write(frame: DeviceFrame, plans: Sequence[DevicePlan]) -> None:
    """Several plans give their rows to the same groups, and each reads the earlier results only in its own row."""
    first, reduction = plans[0], plans[0].stage.reduction
    block = first.bound.get("block")
    blocks = Ranges(frame, first.stage).extent(block.span or block.variable, None) if block else ONE
    if first.privatised and reduction:
        _write_copies(frame, first, reduction, blocks)
    elif first.chunks and reduction:
        _write_chunks(frame, first, first.chunks, reduction, blocks)
    else:
        team = Team(first.team.groups, max(plan.team.lanes for plan in plans))
        with frame.launch("kernel", blocks, team.threads):
            units = Units(frame.builder, team)
            for plan in plans:
                if plan is not first:
                    units.synchronise("warp")
                with frame.builder.when(equal(units.lane, 0) | (plan.team == team)):
                    _Writer(frame, plan, units).run_all(frame.buffers[plan.stage.target.operand].data)


def _write_copies(frame: DeviceFrame, plan: DevicePlan, reduction: Reduce, blocks: Expression) -> None:
    """Each block folds into its own copy of the result. Then a warp for each element combines the copies."""
    builder, stage = frame.builder, plan.stage
    data, size = frame.buffers[stage.target.operand].data, frame.value_count(stage.target.operand)
    blocks = minimum(
        blocks,
        minimum(heuristics.GPU_MOST_COPIES, 1 + as_index(heuristics.GPU_MOST_COPIED_ELEMENTS) // maximum(size, 1)),
    )
    element = _carried_type(reduction, data)
    identity, copies = Constant(element, reduction.identity.value), frame.allocate(element, [blocks, size], "copies")
    frame.fill(copies, blocks * size, identity)
    with frame.launch("kernel", blocks, plan.team.threads):
        _Writer(frame, plan, Units(builder, plan.team)).run_all(offset(copies, device.BLOCK * size))
    team = Team(ELEMENT_THREADS // device.WARP, device.WARP)
    with frame.launch("combine", ceiling_divide(size, team.groups), team.threads):
        units = Units(builder, team)
        with builder.loop(device.BLOCK * team.groups + units.group, size, device.BLOCKS * team.groups) as place:
            part = builder.variable(identity, "part")
            with builder.loop(units.lane, blocks, team.lanes, "copy") as copy:
                builder.assign(part, combine(builder, reduction, part, copies[copy * size + place]))
            total = across_lanes(builder, reduction, part, team.lanes)
            with builder.when(equal(units.lane, 0)):
                total = combine(builder, reduction, cast(data[place], element), total)
                builder.store(data, place, cast(total, data.type.element))
    frame.release(copies)


def _write_chunks(frame: DeviceFrame, plan: DevicePlan, chunks: Chunks, reduction: Reduce, blocks: Expression) -> None:
    """The chunk in which a row begins writes it. Later chunks leave carries, which are then folded in, in order."""
    builder, stage = frame.builder, plan.stage
    ranges, cursors = Ranges(frame, stage), Cursors(frame, stage.space, stage.iterated)
    count, size = ranges.extent(chunks.cut.outer, None), ranges.extent(chunks.cut.inner, None)
    data, width = frame.buffers[stage.target.operand].data, frame.buffers[stage.target.operand].strides[0]
    carries = frame.allocate(data.type.element, [count, width], "carries")
    frame.fill(carries, count * width, _identity(stage))
    with frame.launch("kernel", blocks, plan.team.threads):
        _Writer(frame, plan, Units(builder, plan.team), carries).run_all(data)

    def start_of(position: Expression) -> Expression:
        return chunks.entries.level.first_position(cursors.view(chunks.entries), position)

    with frame.each("carry", count * width) as place:
        chunk, column = builder.let(place // width, "chunk"), builder.let(place % width, "column")
        first, last = cursors.position_range(chunks.rows, Point())
        position = builder.first_where(first, last, lambda position: start_of(position + 1) > chunk * size)
        with builder.when(position < last):
            with builder.when(equal(start_of(position) // size + 1, chunk)):
                element = builder.let(cursors.coordinate(chunks.rows, position, Point()) * width + column, "element")
                total = builder.variable(cast(data[element], _carried_type(reduction, data)), "total")
                with builder.loop(chunk, ceiling_divide(start_of(position + 1), size), name="later") as later:
                    carry = cast(carries[later * width + column], total.type)
                    builder.assign(total, combine(builder, reduction, total, carry))
                builder.store(data, element, cast(total, data.type.element))
    frame.release(carries)


class _Writer(Writer):
    def __init__(self, frame: DeviceFrame, plan: DevicePlan, units: Units, carries: Expression | None = None) -> None:
        super().__init__(frame, plan)
        self.device, self.units, self.carries = plan, units, carries
        self.emitter = ThreadMappedEmitter(
            self.emitter, {loop.origin.name: units.mappings[axis] for axis, loop in plan.bound.items()}
        )
        self.emitter.enter = SharedTemporaries(frame, plan, units)

    def run_all(self, data: Expression) -> None:
        self.emitter.run(self.plan.loops[: self.plan.inner], Point(), lambda point: self._compute(point, data))

    def _compute(self, point: Point, data: Expression) -> None:
        reduction, chunks = self.stage.reduction, self.device.chunks
        if reduction is None:
            self._deliver(point, data, None)
            return

        def deliver(inside: Point, total: Expression) -> None:
            if chunks is None or self.carries is None:
                self._deliver(inside, data, total)
                return
            start = chunks.entries.level.first_position(
                self.emitter.cursors.view(chunks.entries), inside.cursors[chunks.rows].position
            )
            shift = inside.values[chunks.cut.outer] - inside.indices[chunks.rows.coordinate.base.dimension]
            carry = offset(self.carries, shift * self.frame.buffers[self.stage.target.operand].strides[0])
            self.builder.branch(
                start < inside.windows[chunks.positions][-1][0],
                lambda: self._deliver(inside, carry, total),
                lambda: self._deliver(inside, data, total),
            )

        DeviceAccumulator(self.frame, self.device, reduction, self.units).run(point, deliver)
