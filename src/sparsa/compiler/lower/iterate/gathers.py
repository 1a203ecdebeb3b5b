"""Decides whether a sparse loop counts on the processor's masked gathers. No bit of a result depends on that."""

from collections.abc import Callable

from sparsa import heuristics
from sparsa.backends.cpu.runtime.probes import gathers_fast
from sparsa.compiler.loop.loop_expressions import all_of
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.schedule.legality import gathered
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.several_entries import are_words, grouped_terms


def by_gathering(frame: Frame, plan: Plan, emit: Callable[[], None]) -> None:
    """A gather costs as much for one lane as for all, so it loses on rows of one entry or none."""
    is_elementwise = bool(plan.loops) and plan.loops[-1].vectorized and not plan.stage.reduction
    axis = plan.loops[-1].axis if is_elementwise or grouped_terms(plan) else None
    read = gathered(plan.stage, axis) if axis else []
    if not (read and are_words(read) and gathers_fast(frame.target)):
        emit()
        return
    cursors, iterator = Cursors(frame, plan.stage.space, plan.stage.iterated), plan.iterators_of(plan.loops[-1])[0]
    rows = cursors.view(iterator.parent).size if iterator.parent else 1
    sizes = (frame.value_count(access.operand) * access.dtype.itemsize for access in read)
    are_near = all_of(size < heuristics.MOST_GATHERED_BYTES for size in sizes)

    def with_gathers() -> None:
        frame.gathers = True
        emit()
        frame.gathers = False

    frame.builder.branch((cursors.view(iterator).size > rows) & are_near, with_gathers, emit)
