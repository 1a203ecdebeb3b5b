"""Copies between layouts that disagree, a small matrix at a time, in place of gathers and scatters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Constant, Expression
from sparsa.compiler.loop.register_transpose import transpose_runs
from sparsa.compiler.loop.vectorize import vectorize_block
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Body, Point
from sparsa.compiler.notation.expressions import Access
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.nest import WHOLLY
from sparsa.compiler.schedule.strides import is_strided, steps_by_one


def transposing(builder: Builder) -> AbstractContextManager[None]:
    """Runs of strided accesses in this block become transposes in registers."""
    return builder.capture(lambda block: builder.emit(*transpose_runs(vectorize_block(block))))


def run_copy(
    emitter: LoopEmitter, loops: Sequence[LoweredLoop], point: Point, body: Body, touched: Sequence[Access]
) -> None:
    """Runs loops whose body writes each element once, and reads none that another iteration writes."""
    builder, space = emitter.builder, emitter.stage.space
    if len(loops) < 2 or not loops[-1].vectorized or not (lane := loops[-1].axis) or not (across := loops[-2].axis):
        emitter.run(loops, point, body)
        return
    unrolled = list(loops)
    if loops[-2].unroll == 1 and loops[-2].is_marked:
        if any(is_strided(space, access, lane) and steps_by_one(space, access, across) for access in touched):
            side, limit = emitter.shape(loops[-1]).lanes, emitter.stage.provenance.limit(loops[-2].origin.variable)
            unrolled[-2] = replace(
                loops[-2], origin=replace(loops[-2].origin, unroll=WHOLLY if limit and limit <= side else side)
            )

    def emit(inside: Point) -> None:
        with transposing(builder):
            emitter.run(loops[-2:] if inside.ragged else unrolled[-2:], inside, body)

    if unrolled[-2].unroll == 1:
        emitter.run(loops, point, body)
    else:
        emitter.run(loops[:-2], point, lambda inside: emitter.by_fullness(unrolled[-2:], inside, emit))


@contextmanager
def whole_vectors(emitter: LoopEmitter, lane: LoweredLoop, point: Point, length: Expression) -> Iterator[Point]:
    """Emits a loop over the full vectors in the first `length` elements of a tile, and gives the point within it."""
    lanes = emitter.shape(lane).lanes
    with emitter.builder.loop(0, length, lanes) as first:
        inside = replace(point, slices={lane.origin.variable: (first, lanes)})
        vector = emitter.counted_range(lane, inside)
        assert vector
        yield inside.knowing(*(condition for condition in vector.fills_window() if not isinstance(condition, Constant)))


def copy_by_vectors(
    emitter: LoopEmitter, loops: Sequence[LoweredLoop], point: Point, body: Body, touched: Sequence[Access]
) -> None:
    """As `run_copy`, for one vector of the last loop's tile after another, so that only the last vector is partial."""
    builder, lane, space = emitter.builder, loops[-1], emitter.stage.space
    values, lanes = emitter.counted_range(lane, point), emitter.shape(lane).lanes
    assert values and lane.axis
    length = builder.let(values.high - values.origin, "length")
    whole = builder.let(length & -lanes, "whole")
    with whole_vectors(emitter, lane, point, whole) as vector:
        run_copy(emitter, loops, vector, body, touched)
    across = loops[-2] if len(loops) > 1 and loops[-2].is_marked else None
    if across and across.axis and any(is_strided(space, access, lane.axis) for access in touched):
        if any(steps_by_one(space, access, across.axis) for access in touched):  # masked gathers would be slow
            swapped = (replace(m, origin=replace(m.origin, vectorized=m is across, unroll=1)) for m in (lane, across))
            loops = [*loops[:-2], *swapped]
    with builder.when(whole < length):
        emitter.run(loops, replace(point, slices={lane.origin.variable: (whole, lanes)}, ragged=True), body)
