"""Matches three loops to the tensor cores' matrix product."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sparsa.compiler.formats.format import is_masked
from sparsa.compiler.loop.device import MATRIX_COLUMNS, MATRIX_DEPTH, MATRIX_ROWS
from sparsa.compiler.notation.expressions import Access, Apply, Cast, Expression, On, sparse_accesses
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

    left: Expression
    right: Expression
    rows: LoweredLoop
    columns: LoweredLoop
    depth: LoweredLoop
    shape: tuple[int, int, int]


def matrix_factors(stage: Stage) -> tuple[Expression, Expression] | None:
    """The two factors, if the stage sums products in float32. They lack the casts that only widen them."""
    term = stage.term
    while isinstance(term, On) or (isinstance(term, Cast) and _widens(term)):
        term = term.value
    if stage.reduction is None or not stage.reduction.is_sum or stage.term.dtype != np.float32:
        return None
    if not (isinstance(term, Apply) and term.function.name == "multiply"):
        return None
    left, right = (own.value if isinstance(own, Cast) and _widens(own) else own for own in term.operands)
    return left, right


def _widens(cast: Cast) -> bool:
    return cast.dtype == np.float32 and is_inexact(cast.value.dtype) and cast.value.dtype.itemsize == 2


def is_half(factor: Expression) -> bool:
    """Whether 16 bits hold it exactly. The result of arithmetic on such floats is not rounded until it is stored."""
    if isinstance(factor, On):
        return is_half(factor.value)
    return isinstance(factor, Access | Cast) and is_inexact(factor.dtype) and factor.dtype.itemsize == 2


def are_halves(left: Expression, right: Expression) -> bool:
    """Whether one instruction multiplies them as they are. Others go as pieces of TensorFloat-32."""
    return is_half(left) and is_half(right) and left.dtype == right.dtype


def with_holes(stage: Stage) -> list[Access]:
    return [access for access in sparse_accesses(stage.term) if is_masked(access.operand.format)]


def plan_matrix_product(plan: Plan, roles: Roles) -> tuple[Plan, MatrixProduct | None]:
    stage, space = plan.stage, plan.stage.space
    if not (loops := [lowered for lowered in plan.loops if lowered.origin.binding == MATRIX_PRODUCT]):
        return plan, None
    if (factors := matrix_factors(stage)) is None:
        raise ScheduleError(
            f"mma sums products of two factors in float32, float16 or bfloat16, and this is {show(stage.value)}. "
            "Use bind."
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
            # Holes are zeros in a factor, or else are skipped as the result is written.
            across = (own.operand for own in with_holes(stage) if rows.axes | columns.axes <= space.axes_of(own))
            fits &= all(operand.structure is stage.target.operand.structure for operand in across)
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
