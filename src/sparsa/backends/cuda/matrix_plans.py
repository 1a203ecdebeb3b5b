"""Matches three loops to the tensor cores' matrix product."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sparsa.compiler.formats.format import is_masked
from sparsa.compiler.loop.device import MATRIX_COLUMNS, MATRIX_DEPTH, MATRIX_ROWS
from sparsa.compiler.notation.expressions import Access, Cast, On, factors_of
from sparsa.compiler.notation.notation_printer import show
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.nest import MATRIX_PRODUCT, Stage
from sparsa.compiler.schedule.plan import Plan, Roles
from sparsa.compiler.schedule.provenance import Cut
from sparsa.errors import ScheduleError

_MOST_TOTALS, _DEEPEST = 1024, 64


class MatrixProduct(NamedTuple):
    """`totals[rows, columns] += left[rows, depth] * right[depth, columns]`, and those three extents."""

    left: Access
    right: Access
    rows: LoweredLoop
    columns: LoweredLoop
    depth: LoweredLoop
    shape: tuple[int, int, int]


def half_factors(stage: Stage) -> tuple[Access, Access] | None:
    """The two factors, if the stage sums products of float16s, or of bfloat16s, in float32."""
    term = stage.term
    while isinstance(term, On) or (isinstance(term, Cast) and term.dtype == np.float32):
        term = term.value
    found = [
        factor.value if isinstance(factor, Cast) and factor.dtype == np.float32 else factor
        for factor in factors_of(term)
    ]
    if stage.reduction is None or not stage.reduction.is_sum or stage.term.dtype != np.float32 or len(found) != 2:
        return None
    left, right = found
    if isinstance(left, Access) and isinstance(right, Access) and left.dtype == right.dtype:
        if any(is_masked(factor.operand.format) for factor in (left, right)):  # fragments are read whole
            return None
        if is_inexact(left.dtype) and left.dtype.itemsize == 2 and left.operand.has_values and right.operand.has_values:
            return left, right
    return None


def plan_matrix_product(plan: Plan, roles: Roles) -> tuple[Plan, MatrixProduct | None]:
    stage, space = plan.stage, plan.stage.space
    if not (loops := [lowered for lowered in plan.loops if lowered.origin.binding == MATRIX_PRODUCT]):
        return plan, None
    if (factors := half_factors(stage)) is None:
        raise ScheduleError(
            f"mma sums products of two float16 or two bfloat16 operands, and this is {show(stage.value)}. Use bind; or "
            "if blocks have holes, make them with asformat(format, fill=True)."
        )
    if any(loop.binding == "thread" or loop.temporaries for loop in stage.loops):
        raise ScheduleError(
            'mma uses all the threads of a warp and reads in place. Bind no "thread", and cache no input.'
        )
    inner = min(plan.inner, len(plan.loops) - 3)
    tile = tuple(lowered for lowered in plan.loops[inner:] if not roles.reduces(lowered))
    sparse = frozenset().union(
        *(space.axes_for(iterator) for iterator in space.iterators(stage.iterated) if iterator.is_sparse)
    )
    is_plain = all(axis.coordinate.base.other is None for axis in space.axes) and tuple(loops) == plan.loops[-3:]
    if (
        is_plain
        and len(loops) == 3
        and all(_is_tile(stage, lowered) and not lowered.axes & sparse for lowered in loops)
    ):
        for left, right in factors, factors[::-1]:
            uses = {
                (lowered.axes <= space.axes_of(left), lowered.axes <= space.axes_of(right)): lowered
                for lowered in loops
            }
            if uses.keys() != {(True, False), (False, True), (True, True)}:
                continue
            rows, columns, depth = uses[True, False], uses[False, True], uses[True, True]
            m, n, k = (
                stage.provenance.exact_extent(lowered.origin.variable) or 1 for lowered in (rows, columns, depth)
            )
            fits = not (m % MATRIX_ROWS or n % MATRIX_COLUMNS or k % MATRIX_DEPTH) and k <= _DEEPEST
            if fits and m * n <= _MOST_TOTALS and set(tile) == {rows, columns} and depth not in plan.rounds:
                if roles.can_tile(rows) and roles.can_tile(columns):
                    return replace(plan, inner=inner, tile=tile), MatrixProduct(
                        left, right, rows, columns, depth, (m, n, k)
                    )
    raise ScheduleError(
        f"mma replaces the three innermost loops, over dense axes or blocks: a multiple of {MATRIX_ROWS} rows and "
        f"of {MATRIX_COLUMNS} columns of the result, at most {_MOST_TOTALS} in all, and a multiple of {MATRIX_DEPTH} "
        f"terms, at most {_DEEPEST}. Split each once, and keep the result's other loops outside the reduction."
    )


def _is_tile(stage: Stage, loop: LoweredLoop) -> bool:
    maker = stage.provenance.maker.get(loop.origin.variable)
    is_piece = isinstance(maker, Cut) and maker.whole is loop.axis and maker.inner is loop.origin.variable
    return loop.axis is not None and not loop.single and (maker is None or is_piece)
