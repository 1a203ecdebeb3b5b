"""Copies between layouts that disagree, a small matrix at a time, in place of gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sparsa.compiler.loop.register_transpose import transpose_runs
from sparsa.compiler.loop.vectorize import vectorize_block
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Body, Point
from sparsa.compiler.notation.expressions import Access
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.nest import WHOLLY
from sparsa.compiler.schedule.strides import is_strided, steps_by_one


def run_copy(
    emitter: LoopEmitter, moves: Sequence[LoweredLoop], point: Point, body: Body, touched: Sequence[Access]
) -> None:
    """Runs moves whose body writes each element once, and reads none that another iteration writes."""
    builder, space = emitter.builder, emitter.stage.space
    if len(moves) < 2 or not moves[-1].vectorized or not (lane := moves[-1].axis) or not (across := moves[-2].axis):
        emitter.run(moves, point, body)
        return
    unrolled = list(moves)
    if moves[-2].unroll == 1 and moves[-2].is_marked:
        if any(is_strided(space, access, lane) and steps_by_one(space, access, across) for access in touched):
            side, limit = emitter.shape(moves[-1]).lanes, emitter.stage.provenance.limit(moves[-2].loop.variable)
            unrolled[-2] = replace(
                moves[-2], loop=replace(moves[-2].loop, unroll=WHOLLY if limit and limit <= side else side)
            )

    def emit(inside: Point) -> None:
        with builder.capture(lambda block: builder.emit(*transpose_runs(vectorize_block(block)))):
            emitter.run(moves[-2:] if inside.ragged else unrolled[-2:], inside, body)

    if unrolled[-2].unroll == 1:
        emitter.run(moves, point, body)
    else:
        emitter.run(moves[:-2], point, lambda inside: emitter.by_fullness(unrolled[-2:], inside, emit))
