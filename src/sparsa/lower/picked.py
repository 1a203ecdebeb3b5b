"""Decides at run time whether to prefetch the dense operands whose rows a loop picks.

Each decision is a branch, so one kernel serves every size and pattern.
"""

from sparsa.loop.expressions import FALSE, Expression, Value, as_index, select, unary
from sparsa.lower.cursors import Cursors
from sparsa.lower.frame import Frame
from sparsa.schedule.legality import walkers
from sparsa.schedule.plan import Plan
from sparsa.schedule.space import Track

ALWAYS_PREFETCH = False  # lets small inputs reach the prefetching code, for checking it
_CACHES_TO_OUTGROW = 2
_CACHES_TO_OUTGROW_FOR_SHORT_ROWS = 16  # out-of-order execution alone keeps enough single lines in flight
_CACHES_TO_OUTGROW_IN_ORDER = 8
_SAMPLES, _SAMPLE_GAP = 16, 251  # far enough apart that the entries of one long, sorted row do not pass for a band


def decide_prefetching(frame: Frame, plan: Plan) -> None:
    builder, stage = frame.builder, plan.stage
    cursors = Cursors(frame, stage.space, stage.walked)
    for move in plan.moves:
        for wanted in move.loop.prefetches if move.is_last and move.axis else ():
            assert move.axis is not None
            operand, tracks = wanted.access.operand, walkers(stage.space, cursors.tracks, move.axis)
            row = frame.size(operand.shape[operand.order[-1]]) * operand.dtype.itemsize
            caches: Value = _CACHES_TO_OUTGROW if tracks else _CACHES_TO_OUTGROW_IN_ORDER
            if wanted.access.is_scatter:
                caches = select(row > frame.target.line_bytes, _CACHES_TO_OUTGROW, _CACHES_TO_OUTGROW_FOR_SHORT_ROWS)
            is_large = frame.slots(operand) * operand.dtype.itemsize > caches * frame.target.cache_bytes
            is_worth = builder.variable(is_large, "prefetches")
            if tracks and not wanted.access.is_scatter:
                with builder.when(is_worth):
                    builder.assign(is_worth, _jumps_far(frame, cursors, tracks[0], row))
            frame.prefetching[wanted] = builder.let(is_worth | ALWAYS_PREFETCH, "prefetches")


def _jumps_far(frame: Frame, cursors: Cursors, track: Track, row: Expression) -> Expression:
    """Samples the pattern. In a banded one, the rows are in the cache already and prefetches only cost."""
    builder, view = frame.builder, cursors.view(track)
    far, is_far = builder.variable(0, "far"), builder.variable(FALSE, "is_far")
    with builder.when(view.size > _SAMPLE_GAP):
        with builder.loop(0, _SAMPLES) as sample:
            place = builder.let((view.size - _SAMPLE_GAP) // _SAMPLES * sample, "place")
            jump = as_index(view.coordinates[place + _SAMPLE_GAP]) - as_index(view.coordinates[place])
            builder.assign(far, far + as_index(unary("absolute", jump) * row > frame.target.cache_bytes // 2))
        builder.assign(is_far, far * 4 >= _SAMPLES)
    return is_far
