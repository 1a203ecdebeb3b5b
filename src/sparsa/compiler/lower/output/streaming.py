"""Writes a result past the caches, where its plan says so."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from sparsa.compiler.loop.loop_expressions import FALSE, ZERO, Expression, cast, equal, maximum, minimum, offset, select
from sparsa.compiler.loop.types import INDEX
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.notation.expressions import Operand, accesses
from sparsa.compiler.schedule.memory_plan import Streaming
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.plan import Plan

Run = Callable[[Point, Expression], None]  # the loops from a point on, which write to this array


def footprint(frame: Frame, stages: Sequence[Stage], private: Collection[Operand]) -> Expression:
    """In bytes. A table of which ids gather a few rows does not count."""
    touched = (access for stage in stages for access in accesses(stage.value, stage.target) if not access.is_scatter)
    whole = (operand for operand in dict.fromkeys(access.operand for access in touched) if operand not in private)
    return sum((frame.value_count(operand) * operand.dtype.itemsize for operand in whole), ZERO)


def streams(frame: Frame, plan: Plan, data: Expression) -> Expression:
    """The condition under which the innermost stores themselves stream."""
    streaming = plan.memory.streaming
    return _pays(frame, plan, streaming, data) if streaming and not streaming.band else FALSE


def _pays(frame: Frame, plan: Plan, streaming: Streaming, data: Expression) -> Expression:
    """Streaming stores fault unless they are aligned."""
    size = frame.value_count(plan.stage.target.operand) * plan.stage.target.dtype.itemsize
    is_huge = (frame.footprint > streaming.least_touched) & (size > streaming.least_bytes)
    return is_huge & equal(cast(data, INDEX) & frame.target.line_bytes - 1, 0)


def in_bands(frame: Frame, plan: Plan, point: Point, data: Expression, run: Run) -> None:
    """Runs a task. Rows that are not whole lines can be streamed once a band of them has been put together."""
    if not (streaming := plan.memory.streaming) or not streaming.band:
        run(point, data)
        return
    builder, element, row = frame.builder, data.type.element, plan.loops[0].variable
    (low, high), (height, width) = point.shares[row], streaming.band
    band, pays = (
        builder.local(element, height * width, "band"),
        builder.let(_pays(frame, plan, streaming, data), "streams"),
    )
    step = builder.let(select(pays, height, maximum(high - low, 1)), "step")
    with builder.loop(low, high, step, "band") as first:
        last = builder.let(minimum(first + step, high), "last")
        place = builder.let(select(pays, offset(band, -first * width), data), "place")
        run(replace(point, shares={row: (first, last)}), place)
        with builder.when(pays):
            _stream(frame, place, data, first * width, last * width)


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
