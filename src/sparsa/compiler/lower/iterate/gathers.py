"""Decides at run time whether a sparse loop gathers a vector at a time, or goes one entry at a time."""

from collections.abc import Callable

from sparsa import heuristics
from sparsa.compiler.loop.loop_expressions import all_of
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.schedule.plan import Plan


def by_gathering(frame: Frame, plan: Plan, emit: Callable[[], None]) -> None:
    """A gather costs as much for one lane as for all, so it loses on rows of one entry or none."""
    if not plan.memory.gathered:
        emit()
        return
    cursors, iterator = Cursors(frame, plan.stage.space, plan.stage.iterated), plan.iterators_of(plan.loops[-1])[0]
    rows = cursors.view(iterator.parent).size if iterator.parent else 1
    sizes = (frame.value_count(access.operand) * access.dtype.itemsize for access in plan.memory.gathered)
    are_near = all_of(size < heuristics.MOST_GATHERED_BYTES for size in sizes)

    def one_by_one() -> None:
        frame.gathers = False
        emit()
        frame.gathers = True

    frame.builder.branch((cursors.view(iterator).size > rows) & are_near, emit, one_by_one)
