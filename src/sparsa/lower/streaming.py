"""Decides when a result is written past the caches, where it would only push out operands that are read again."""

from collections.abc import Collection, Sequence

from sparsa.loop.expressions import FALSE, ZERO, Expression, cast, equal
from sparsa.loop.types import INDEX
from sparsa.lower.frame import Frame
from sparsa.lower.sweep import Sweep
from sparsa.notation.expressions import Operand, accesses
from sparsa.schedule.nest import Stage
from sparsa.schedule.plan import Plan
from sparsa.schedule.provenance import Cut

SHARED_CACHE_BYTES = 12 << 20  # what a kernel can count on, of a last-level cache that others use too


def footprint(frame: Frame, stages: Sequence[Stage], private: Collection[Operand]) -> Expression:
    """In bytes. A table of which ids pick a few rows does not count."""
    touched = (access for stage in stages for access in accesses(stage.value, stage.target) if not access.is_scatter)
    whole = (operand for operand in dict.fromkeys(access.operand for access in touched) if operand not in private)
    return sum((frame.slots(operand) * operand.dtype.itemsize for operand in whole), ZERO)


def streams(sweep: Sweep, plan: Plan, data: Expression) -> Expression:
    """The condition at run time. Streaming stores fault unless they are aligned."""
    frame, target = sweep.frame, plan.stage.target
    if not _writes_aligned_lines(sweep, plan):
        return FALSE
    size = frame.slots(target.operand) * target.dtype.itemsize
    is_huge = (frame.footprint > SHARED_CACHE_BYTES) & (size > SHARED_CACHE_BYTES // 3)
    return is_huge & equal(cast(data, INDEX) & frame.target.line_bytes - 1, 0)


def _writes_aligned_lines(sweep: Sweep, plan: Plan) -> bool:
    """Whether rows are whole cache lines, and every vector starts at a multiple of its size within one."""
    stage, target = plan.stage, plan.stage.target
    if target.operand.structure or not target.subscripts or not all(a.coordinate.is_plain for a in stage.space.axes):
        return False
    move, last = plan.moves[-1], target.indices[-1]
    if not move.vectorized or move.loop.parallel or move.axis is None or move.axes != stage.space.axes_of(last):
        return False
    lanes, width = sweep.shape(move).lanes, last.extent.constant or 1
    makers = [stage.provenance.maker.get(variable) for variable in stage.provenance.ancestry(move.loop.variable)[:-1]]
    return (
        not plan.walked_by(move)
        and all(isinstance(cut, Cut) and cut.size and cut.size % lanes == 0 for cut in makers)
        and width % lanes == 0
        and width * target.dtype.itemsize % sweep.frame.target.line_bytes == 0
    )
