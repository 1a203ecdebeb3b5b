"""Decides where a long sum of floats is cut into blocks.

The error of a running total grows with its number of additions. So no total takes more than a block of them before
it is flushed into a compensated sum, whose error does not grow. A sum that ends within its first block is not touched.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sparsa.compiler.notation.expressions import Access, Index, evaluated, free_indices, sparse_accesses
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.compiler.schedule.legality import colliding_axes, has_repeats
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.nest import WHOLLY
from sparsa.compiler.schedule.plan import Plan, Roles

BLOCK = 64  # additions; so many equal float32 terms are off by at most 1.3e-6
DOUBLE_BLOCK = 1024  # and so many float64 terms by 4e-14
# A matrix product spends so little on each addition that flushes would show, so it runs this far without any.
LONGEST_SHORT_PRODUCT = 2048
ROUNDS = 32  # of an outer loop, each of which adds a whole partial sum to the result


class Lengths(NamedTuple):
    """A sum of at most `short` additions is left whole. A longer one is flushed after each `block`."""

    short: int
    block: int


class InnerCut(NamedTuple):
    """The loop of an accumulator that runs in blocks. Each of its iterations adds to a total `additions` times.

    If it `is_nested`, the same totals go through it several times, so a block can span its runs.
    """

    loop: LoweredLoop
    additions: int
    is_nested: bool


class ScatteredRows(NamedTuple):
    """The loops from `start` on add once to each element of a row, which is the `dimensions` that are stored last.

    `order` holds the places in storage of the other dimensions, in the order that the loops reach them.
    """

    start: int
    dimensions: int
    order: tuple[int, ...]


def sum_lengths(plan: Plan) -> Lengths | None:
    """None unless the stage sums floats."""
    reduction, space = plan.stage.reduction, plan.stage.space
    if reduction is None or not reduction.is_sum or not is_inexact(reduction.dtype):
        return None
    is_double = reduction.dtype.itemsize == (16 if reduction.dtype.kind == "c" else 8)
    block, kept = DOUBLE_BLOCK if is_double else BLOCK, space.axes_of(plan.stage.target)
    reads = [
        space.axes_of(part) for part in evaluated(reduction.body) if isinstance(part, Access) and not part.is_scatter
    ]
    spans = {axes & kept for axes in reads if axes - kept and axes & kept}
    is_matrix_product = any(not one <= other and not other <= one for one in spans for other in spans)
    # A GPU cuts a sparse row into chunks, each of which would pass for short.
    is_cut = plan.stage.is_bound and bool(sparse_accesses(reduction))
    return Lengths(max(block, LONGEST_SHORT_PRODUCT) if is_matrix_product and not is_cut else block, block)


def most_iterations(plan: Plan, loop: LoweredLoop) -> float:
    iterated = plan.iterators_of(loop)
    follows_runs = any(iterator.parent in plan.iterators_of(run) for iterator in iterated for run in plan.runs)
    if loop.single or (iterated and all(iterator.level.is_single for iterator in iterated) and not follows_runs):
        return 1
    limit = plan.stage.provenance.limit(loop.span) if loop.span else None
    may_repeat = loop.span is loop.axis and not all(iterator.level.is_unique for iterator in iterated)
    return math.inf if limit is None or may_repeat else limit


def summed_loops(plan: Plan) -> list[LoweredLoop]:
    """Those whose every iteration adds to the accumulator. A row that is summed in registers adds once."""
    return [loop for loop in plan.loops[plan.inner : -2 if plan.sums_by_rows else None] if loop not in plan.tile]


def inner_cut(plan: Plan, lengths: Lengths, totals_of: Callable[[LoweredLoop], int]) -> InnerCut | None:
    """The innermost loop that could outrun a block. `totals_of` gives how many totals a loop spreads its terms over."""
    summed, additions = summed_loops(plan), 1.0
    in_all = [most_iterations(plan, loop) / totals_of(loop) for loop in (*repeating_loops(plan), *summed)]
    if math.prod(in_all) <= lengths.short:
        return None
    for loop in reversed(summed):
        own = max(1.0, most_iterations(plan, loop) / totals_of(loop))
        around = plan.loops[plan.loops.index(summed[0]) : plan.loops.index(loop)]
        if additions * own > 2 * lengths.block and loop.unroll != WHOLLY and not any(m.vectorized for m in around):
            is_nested = any(most_iterations(plan, outer) > 1 or outer in plan.tile for outer in around)
            is_grouped = not all(iterator.level.is_sorted for iterator in plan.iterators_of(loop))
            return InnerCut(loop, math.ceil(min(additions, lengths.block)), is_nested or is_grouped)
        additions *= own
    return None


def repeating_loops(plan: Plan) -> list[LoweredLoop]:
    """The loops around the accumulator whose iterations may add to the same element of the result."""
    stage, roles = plan.stage, Roles(plan.stage)
    others = [loop for loop in plan.loops[: plan.inner] if not roles.covers(loop) and loop not in plan.runs]
    computed = [subscript for subscript in stage.target.subscripts if not isinstance(subscript, Index)]
    overlaps = len(free_indices(*computed)) > len(computed)  # as windows do, in `Y[i + k]`
    return [
        loop
        for loop in others
        if overlaps
        or roles.reduces(loop)
        or not loop.axes <= roles.addressing - colliding_axes(stage)
        or not roles.iterates_target(loop)
        or (loop.axis and has_repeats(stage, loop))
    ]


def repeats_often(plan: Plan) -> bool:
    return math.prod(most_iterations(plan, loop) for loop in repeating_loops(plan)) > ROUNDS


def outer_cut(plan: Plan) -> LoweredLoop | None:
    """A loop around the accumulator, each iteration of which adds to all the elements that the loops inside reach."""
    repeating, roles = [loop for loop in repeating_loops(plan) if most_iterations(plan, loop) > 1], Roles(plan.stage)
    if len(repeating) != 1 or plan.ranged:
        return None
    (loop,), place = repeating, plan.loops.index(repeating[0])
    inside = plan.loops[place + 1 : plan.inner]
    is_counted = roles.reduces(loop) and loop.variable is loop.origin.variable and not plan.iterators_of(loop)
    is_whole = all(roles.covers(m) and {*plan.iterators_of(m)} <= {*plan.stage.own_iterators} for m in inside)
    has_copies = plan.privatised and any(other.opens_tasks for other in inside)
    in_lanes = any(other.vectorized for other in plan.loops[: place + 1])
    return loop if is_counted and is_whole and not has_copies and not in_lanes else None


def scattered_rows(plan: Plan) -> ScatteredRows | None:
    """None if the additions to each element have to be counted by themselves."""
    target, space, roles = plan.stage.target, plan.stage.space, Roles(plan.stage)
    subscripts = [target.subscripts[d] for d in target.operand.order] if target.operand.structure is None else []
    for dimensions in range(len(subscripts), 0, -1):
        own, gathering = space.axes_of(*subscripts[-dimensions:]), space.axes_of(*subscripts[:-dimensions])
        start = next(number for number, loop in enumerate((*plan.loops, None)) if loop is None or loop.axes & own)
        inside = plan.loops[start:]
        is_row = start <= plan.inner and all(roles.covers(loop) for loop in plan.loops[start : plan.inner])
        is_row &= not any(loop.axes & gathering or loop.opens_tasks for loop in inside)
        if is_row and not any(loop.axes & own and plan.iterators_of(loop) for loop in inside):
            reached = [
                max((n for n, m in enumerate(plan.loops) if m.axes & space.axes_of(s)), default=0)
                for s in subscripts[:-dimensions]
            ]
            return ScatteredRows(start, dimensions, tuple(sorted(range(len(reached)), key=reached.__getitem__)))
    return None


def scatters_single_values(plan: Plan) -> bool:
    """Whether terms go to the result one by one. Counting them would take half as long again as adding them."""
    if (
        not (sum_lengths(plan) and plan.scatters and repeats_often(plan))
        or plan.assembly
        or plan.tiles_pairs
        or plan.stage.is_bound
        or outer_cut(plan)
    ):
        return False
    operand, rows = plan.stage.target.operand, scattered_rows(plan)
    return rows is None or all(operand.shape[d].constant == 1 for d in operand.order[-rows.dimensions :])


def scattered_tile(plan: Plan) -> Sequence[LoweredLoop] | None:
    """If a sparse level picks which of the accumulator's totals a term goes to: the loops along a row of them."""
    loops, summed = plan.loops[plan.inner :], summed_loops(plan)
    later = loops[loops.index(summed[-1]) + 1 :] if summed and not plan.sums_by_rows else ()
    gathering = [n for n, loop in enumerate(later) if plan.iterators_of(loop) and most_iterations(plan, loop) > BLOCK]
    return later[gathering[-1] + 1 :] if gathering else None
