"""Decides at run time whether a walk that could gather a vector at a time should go one entry at a time instead."""

from collections.abc import Callable

from sparsa.compiler.loop.loop_expressions import all_of
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.schedule.legality import gathered
from sparsa.compiler.schedule.plan import Plan

_MOST_BYTES = 64 << 20  # beyond which each lane misses the page tables too, and scalar loads overlap better


def by_gathering(frame: Frame, plan: Plan, emit: Callable[[], None]) -> None:
    """A gather costs as much for one lane as for all, so it loses on rows of one entry or none."""
    move = plan.moves[-1] if plan.moves else None
    accesses = gathered(plan.stage, move.axis) if move and move.axis and move.vectorized else []
    if not (move and accesses and frame.target.gathers_fast(access.dtype for access in accesses)):
        emit()
        return
    cursors, iterator = Cursors(frame, plan.stage.space, plan.stage.walked), plan.walked_by(move)[0]
    rows = cursors.view(iterator.parent).size if iterator.parent else 1
    are_near = all_of(frame.slots(access.operand) * access.dtype.itemsize < _MOST_BYTES for access in accesses)

    def one_by_one() -> None:
        frame.gathers = False
        emit()
        frame.gathers = True

    frame.builder.branch((cursors.view(iterator).size > rows) & are_near, emit, one_by_one)
