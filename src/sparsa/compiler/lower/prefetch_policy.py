"""Decides at run time whether to prefetch the dense operands whose rows a loop gathers.

Each decision is a branch, so one kernel serves every size and pattern.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator

from sparsa.backends.llvm.target import Target
from sparsa.compiler.formats.levels import LevelView
from sparsa.compiler.loop.loop_expressions import FALSE, Expression, Value, as_index, select, unary
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.schedule.nest import Prefetch
from sparsa.compiler.schedule.plan import Plan

ALWAYS_PREFETCH = False  # lets small inputs reach the prefetching code, for checking it
_CACHES_TO_OUTGROW = 2
_CACHES_TO_OUTGROW_FOR_SHORT_ROWS = 16  # out-of-order execution alone keeps enough single lines in flight
_CACHES_TO_OUTGROW_IN_ORDER = 8
_SHORT_ROW = 128  # bytes
_SAMPLES, _SAMPLE_GAP = 16, 251  # far enough apart that the entries of one long, sorted row do not pass for a band


def prefetches(frame: Frame, plan: Plan) -> Iterator[tuple[Prefetch, LevelView | None]]:
    """Each with the sparse level that its loop walks, if there is one."""
    cursors = Cursors(frame, plan.stage.space, plan.stage.walked)
    for move in plan.moves:
        if move.is_last and move.axis:
            level = next(map(cursors.view, plan.walked_by(move)), None)
            yield from ((wanted, level) for wanted in move.loop.prefetches)


def is_never_prefetched(size: int, target: Target) -> bool:
    """Whether an operand of so many bytes is too small, whatever its pattern."""
    return size <= _CACHES_TO_OUTGROW * target.cache_bytes


def decide_prefetching(frame: Frame, plan: Plan) -> None:
    builder = frame.builder
    for wanted, level in prefetches(frame, plan):
        operand = wanted.access.operand
        row = frame.size(operand.shape[operand.order[-1]]) * operand.dtype.itemsize
        caches: Value = _CACHES_TO_OUTGROW if level else _CACHES_TO_OUTGROW_IN_ORDER
        if level and _has_short_rows(operand):
            caches = 2 * _CACHES_TO_OUTGROW
        if wanted.access.is_scatter:
            caches = select(row > frame.target.line_bytes, _CACHES_TO_OUTGROW, _CACHES_TO_OUTGROW_FOR_SHORT_ROWS)
        is_large = frame.slots(operand) * operand.dtype.itemsize > caches * frame.target.cache_bytes
        is_worth = builder.variable(is_large, "prefetches")
        if level and not wanted.access.is_scatter:
            with builder.when(is_worth):
                builder.assign(is_worth, _jumps_far(frame, level, row))
        frame.prefetching[wanted] = builder.let(is_worth | ALWAYS_PREFETCH, "prefetches")


def _has_short_rows(operand: Operand) -> bool:
    length = math.prod(operand.shape[dimension].constant or 0 for dimension in operand.order[1:])
    return len(operand.shape) > 1 and 0 < length * operand.dtype.itemsize <= _SHORT_ROW


def by_prefetching(frame: Frame, plan: Plan, emit: Callable[[Expression], None], other: Expression = FALSE) -> None:
    """Around a short body, even the test for a prefetch shows. Such loops get a second copy that has none.

    `emit` is given the `other` condition that the body tests, which is false in that copy too.
    """
    decided = {wanted: frame.prefetching[wanted] for wanted, _ in prefetches(frame, plan)}
    if not decided or not all(_has_short_rows(wanted.access.operand) for wanted in decided):
        emit(other)
        return

    def without() -> None:
        frame.prefetching.update(dict.fromkeys(decided, FALSE))
        emit(FALSE)
        frame.prefetching.update(decided)

    frame.builder.branch(functools.reduce(operator.or_, decided.values(), other), lambda: emit(other), without)


def _jumps_far(frame: Frame, view: LevelView, row: Expression) -> Expression:
    """Samples the pattern. In a banded one, the rows are in the cache already and prefetches only cost."""
    builder = frame.builder
    far, is_far = builder.variable(0, "far"), builder.variable(FALSE, "is_far")
    with builder.when(view.size > _SAMPLE_GAP):
        with builder.loop(0, _SAMPLES) as sample:
            place = builder.let((view.size - _SAMPLE_GAP) // _SAMPLES * sample, "place")
            jump = as_index(view.coordinates[place + _SAMPLE_GAP]) - as_index(view.coordinates[place])
            builder.assign(far, far + as_index(unary("absolute", jump) * row > frame.target.cache_bytes // 2))
        builder.assign(is_far, far * 4 >= _SAMPLES)
    return is_far
