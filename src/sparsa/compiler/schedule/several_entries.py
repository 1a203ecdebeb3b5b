"""Decides where a loop over a sparse row that is unrolled by four takes its entries together, in a vector's lanes."""

from __future__ import annotations

from collections.abc import Iterable

from sparsa import heuristics
from sparsa.compiler.formats.levels import Compressed, Dense
from sparsa.compiler.notation.expressions import Access
from sparsa.compiler.schedule.legality import gathered, is_driven_by
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.plan import Plan

GROUP = 4  # entries


def are_words(accesses: Iterable[Access]) -> bool:
    """Whether each is of a type that processors can gather."""
    return all(access.dtype.kind in "iuf" and access.dtype.itemsize in (4, 8) for access in accesses)


def _is_whole(plan: Plan, loop: LoweredLoop) -> bool:
    return loop.origin.variable is loop.axis and loop not in plan.temporaries and not loop.origin.intrinsic


def _takes_groups(plan: Plan, loop: LoweredLoop) -> bool:
    """Whether it alone iterates over the last level of the stage's one pattern, so that every entry is present."""
    stage, found = plan.stage, plan.iterators_of(loop)
    if loop.unroll != GROUP or stage.is_bound or stage.assembles or not stage.reduction or not _is_whole(plan, loop):
        return False
    if [type(iterator.level) for iterator in found] != [Compressed] or not is_driven_by(
        stage.space, stage.formula, found
    ):
        return False
    is_alone = all([*stage.space.chain(access)[-1:]] in ([], found) for access in stage.iterated)
    return is_alone and not loop.opens_tasks and not any(m.vectorized for m in plan.loops[: plan.loops.index(loop) + 1])


def grouped_dots(plan: Plan) -> LoweredLoop | None:
    """The loop over a result's entries, if each is a dot product of a known length, as in an SDDMM."""
    if len(plan.loops) < 2 or plan.inner != len(plan.loops) - 1 or plan.scatters or plan.rounds or plan.tile:
        return None
    (entries, terms), reduction = plan.loops[-2:], plan.stage.reduction
    is_dot = reduction and reduction.is_sum and reduction.dtype.kind == "f" and _is_whole(plan, terms)
    if not (is_dot and terms.axis and terms.vectorized and terms.axis.coordinate.is_plain) or plan.iterators_of(terms):
        return None
    is_short = 0 < (terms.axis.extent or 0) <= heuristics.WIDEST_SPECIALIZED and terms.unroll == 1
    return entries if is_short and _takes_groups(plan, entries) else None


def grouped_terms(plan: Plan) -> LoweredLoop | None:
    """The loop over a row's terms, if each reads single values by its coordinate, as in an SpMV."""
    stage, loop = plan.stage, plan.loops[-1] if len(plan.loops) > plan.inner else None
    if not (loop and loop.axis and stage.reduction and _takes_groups(plan, loop)) or plan.tile or plan.temporaries:
        return None
    read, dtype = gathered(stage, loop.axis), stage.reduction.dtype
    is_plain = dtype.kind in "iuf" and dtype.itemsize >= 4 and stage.reduction.monoid.terminal is None
    return loop if is_plain and read and are_words(read) else None


def diagonal_rows(plan: Plan) -> LoweredLoop | None:
    """The row loop around such terms, if it is a matrix's. Rows whose entries lie on diagonals can share a vector."""
    if len(plan.loops) != 2 or not (terms := grouped_terms(plan)) or plan.scatters or plan.rounds or plan.inner != 1:
        return None
    rows, parent = plan.loops[0], plan.iterators_of(terms)[0].parent
    is_matrix = parent and type(parent.level) is Dense and parent.parent is None
    is_plain = all(axis.coordinate.is_plain for axis in plan.stage.space.axes) and _is_whole(plan, rows)
    return rows if is_matrix and is_plain and rows.unroll == 1 and not rows.origin.prefetches else None
