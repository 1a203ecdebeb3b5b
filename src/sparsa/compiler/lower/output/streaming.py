"""Decides when a result is written past the caches, where it would only push out operands that are read again."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from sparsa.compiler.loop.loop_expressions import FALSE, ZERO, Expression, cast, equal, maximum, minimum, offset, select
from sparsa.compiler.loop.types import INDEX
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.notation.expressions import Operand, accesses
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.provenance import Cut

SHARED_CACHE_BYTES = 12 << 20  # what a kernel can count on, of a last-level cache that others use too
_BAND_BYTES = 8192

Run = Callable[[Point, Expression], None]  # the loops from a point on, which write to this array


def footprint(frame: Frame, stages: Sequence[Stage], private: Collection[Operand]) -> Expression:
    """In bytes. A table of which ids gather a few rows does not count."""
    touched = (access for stage in stages for access in accesses(stage.value, stage.target) if not access.is_scatter)
    whole = (operand for operand in dict.fromkeys(access.operand for access in touched) if operand not in private)
    return sum((frame.slots(operand) * operand.dtype.itemsize for operand in whole), ZERO)


def streams(emitter: LoopEmitter, plan: Plan, data: Expression) -> Expression:
    """The condition at run time. Streaming stores fault unless they are aligned."""
    return _pays(emitter.frame, plan, data) if not plan.scatters and _writes_aligned_lines(emitter, plan) else FALSE


def _pays(frame: Frame, plan: Plan, data: Expression) -> Expression:
    size = frame.slots(plan.stage.target.operand) * plan.stage.target.dtype.itemsize
    is_huge = (frame.footprint > SHARED_CACHE_BYTES) & (size > SHARED_CACHE_BYTES // 3)
    return is_huge & equal(cast(data, INDEX) & frame.target.line_bytes - 1, 0)


def in_bands(emitter: LoopEmitter, plan: Plan, point: Point, data: Expression, run: Run) -> None:
    """Runs a task. Rows that are not whole lines can be streamed once a band of them has been put together."""
    if (width := _ragged_width(emitter, plan)) is None:
        run(point, data)
        return
    builder, element, row = emitter.builder, data.type.element, plan.moves[0].variable
    (low, high), height = point.shares[row], _BAND_BYTES // (width * element.size)
    band, pays = (
        builder.local(element, height * width, "band"),
        builder.let(_pays(emitter.frame, plan, data), "streams"),
    )
    step = builder.let(select(pays, height, maximum(high - low, 1)), "step")
    with builder.loop(low, high, step, "band") as first:
        last = builder.let(minimum(first + step, high), "last")
        place = builder.let(select(pays, offset(band, -first * width), data), "place")
        run(replace(point, shares={row: (first, last)}), place)
        with builder.when(pays):
            _stream(emitter.frame, place, data, first * width, last * width)


def _stream(frame: Frame, source: Expression, data: Expression, start: Expression, stop: Expression) -> None:
    """The lines at either end are shared with other bands, so they are written in the usual way."""
    builder, size = frame.builder, data.type.element.size
    line, lanes = frame.target.line_bytes // size, frame.target.lanes(size)
    head = builder.let(minimum(start + line - 1 & -line, stop), "head")
    tail = builder.let(maximum(stop & -line, head), "tail")
    with builder.loop(head, tail, lanes) as at, builder.lanes(lanes) as lane:
        builder.store(data, at + lane, source[at + lane], streams=True)
    for begin, end in (start, head), (tail, stop):
        with builder.loop(begin, end, lanes) as at, builder.lanes(lanes, 0, minimum(end - at, lanes)) as lane:
            builder.store(data, at + lane, source[at + lane])


def _ragged_width(emitter: LoopEmitter, plan: Plan) -> int | None:
    """The length of the result's rows, if tasks gather each from others, write it once, and cannot stream it."""
    target = plan.stage.target
    if target.operand.structure or len(target.subscripts) < 2 or plan.needs_fill or not plan.stage.reduction:
        return None
    first, width = plan.moves[0], math.prod(size.constant or 0 for size in target.operand.shape[1:])
    is_row_loop = first.opens_tasks and first.axis and first.loop.variable is first.axis
    is_row_loop = is_row_loop and first.axes == plan.stage.space.axes_of(target.indices[0])
    is_plain = all(axis.coordinate.is_plain for axis in first.axes) and not plan.walked_by(first)
    fits = emitter.frame.target.line_bytes < width * target.dtype.itemsize <= _BAND_BYTES
    gathers = any(map(plan.walked_by, plan.moves))
    return width if is_row_loop and is_plain and fits and gathers and not _writes_aligned_lines(emitter, plan) else None


def _writes_aligned_lines(emitter: LoopEmitter, plan: Plan) -> bool:
    """Whether rows are whole cache lines, and every vector starts at a multiple of its size within one."""
    stage, target = plan.stage, plan.stage.target
    if target.operand.structure or not target.subscripts or not all(a.coordinate.is_plain for a in stage.space.axes):
        return False
    move, last = plan.moves[-1], target.indices[-1]
    if not move.vectorized or move.loop.parallel or move.axis is None or move.axes != stage.space.axes_of(last):
        return False
    lanes, width = emitter.shape(move).lanes, last.extent.constant or 1
    makers = [stage.provenance.maker.get(variable) for variable in stage.provenance.ancestry(move.loop.variable)[:-1]]
    return (
        not plan.walked_by(move)
        and all(isinstance(cut, Cut) and cut.size and cut.size % lanes == 0 for cut in makers)
        and width % lanes == 0
        and width * target.dtype.itemsize % emitter.frame.target.line_bytes == 0
    )
