"""What `tensorize` can put in place of a loop nest. To add an intrinsic, subclass `Intrinsic` and list it below."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.compiler.notation.expressions import Access, Cast, DType, Expression, Index, accesses, factors_of
from sparsa.compiler.notation.notation_printer import show
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.nest import WHOLLY, Loop, Stage
from sparsa.compiler.schedule.provenance import Axis, Cut
from sparsa.compiler.schedule.space import part_format
from sparsa.errors import ScheduleError


@dataclass(frozen=True)
class Intrinsic:
    """`definition` is what it computes, on any processor."""

    name: str
    definition: str

    def mark(self, stage: Stage, nest: Sequence[Loop]) -> list[Loop]:
        """The innermost loops, marked to run as this intrinsic."""
        raise NotImplementedError


@dataclass(frozen=True)
class RegisterTile(Intrinsic):
    """Every loop is unrolled but the last, which runs by vectors, so that the totals stay in registers."""

    def mark(self, stage: Stage, nest: Sequence[Loop]) -> list[Loop]:
        if not (stage.reduction and is_inexact(stage.reduction.dtype)):
            raise ScheduleError(
                f"{self.name} folds floats, and {show(stage.value)} does not. Use unroll and vectorize."
            )
        limits = [stage.provenance.limit(loop.variable) for loop in nest]
        if None in limits:
            name = nest[limits.index(None)].name
            raise ScheduleError(f"the extent of {name!r} is not a constant. Split it, and keep the inner piece inside.")
        own = stage.space.axes_of(stage.target)
        size = math.prod(n or 1 for n, loop in zip(limits, nest) if own & set(stage.provenance.axes(loop.variable)))
        if size > heuristics.LARGEST_TILE:
            raise ScheduleError(
                f"a tile of {size} totals cannot stay in registers. Split to at most {heuristics.LARGEST_TILE}."
            )
        return [*(replace(loop, unroll=WHOLLY) for loop in nest[:-1]), replace(nest[-1], vectorized=True)]


class DotOperands(NamedTuple):
    vector: Expression  # it has a run of `depth` elements for each lane
    broadcast: Expression


@dataclass(frozen=True)
class IntegerDot(Intrinsic):
    """Each of `lanes` totals takes `depth` terms at once. Either factor may be the one that all lanes share.

    The factors are converted to `dtypes`, in either order, which must lose nothing.
    """

    depth: int
    dtypes: tuple[str, str]
    lanes: int = 16

    def factors(self, stage: Stage) -> dict[Expression, DType] | None:
        """The two factors, each with the dtype that it is read as; None if the stage is not such a product."""
        found = [factor.value for factor in factors_of(stage.term) if isinstance(factor, Cast)]
        is_sum = stage.reduction is not None and stage.reduction.is_sum and stage.term.dtype == np.int32
        if is_sum and len(set(found)) == len(factors_of(stage.term)) == 2:
            for dtypes in self.dtypes, self.dtypes[::-1]:
                if all(f.dtype.kind in "iu" and np.can_cast(f.dtype, dtype) for f, dtype in zip(found, dtypes)):
                    return dict(zip(found, map(np.dtype, dtypes)))
        return None

    def operands(self, stage: Stage, lane: Axis) -> DotOperands | None:
        first, second = sorted(self.factors(stage) or (), key=lambda factor: lane not in stage.space.axes_of(factor))
        is_split = lane in stage.space.axes_of(first) and lane not in stage.space.axes_of(second)
        return DotOperands(first, second) if is_split else None

    def require_factors(self, stage: Stage) -> None:
        if self.factors(stage) is None:
            raise ScheduleError(
                f"{self.name} computes {self.definition}, and this is {show(stage.value)}. Use vectorize instead."
            )


@dataclass(frozen=True)
class DotProduct(IntegerDot):
    """A loop over the totals around one over the terms, which lie side by side in memory."""

    def mark(self, stage: Stage, nest: Sequence[Loop]) -> list[Loop]:
        if len(nest) != 2:
            raise ScheduleError(self._loop_fault())
        return [replace(nest[0], vectorized=True, intrinsic=self), replace(nest[1], unroll=WHOLLY)]

    def _loop_fault(self) -> str:
        return (
            f"{self.name} replaces the two innermost loops: a multiple of {self.lanes} of the result's elements, "
            f"around {self.depth} terms of the sum. Split each once, and reorder the inner pieces to be last."
        )

    def check(self, stage: Stage, loops: Sequence[LoweredLoop]) -> None:
        self.require_factors(stage)
        if len(loops) < 2 or loops[-2].origin.intrinsic is not self:
            raise ScheduleError(self._loop_fault())
        (lane, width), (depth, terms) = (self._whole_tile(stage, lowered) for lowered in loops[-2:])
        own, operands = stage.space.axes_of(stage.target), self.operands(stage, lane)
        if width % self.lanes or terms != self.depth or lane not in own or depth in own or operands is None:
            raise ScheduleError(self._loop_fault())
        held = {expression for loop in stage.loops for expression in loop.temporaries}
        for factor, axes in (operands.vector, (lane, depth)), (operands.broadcast, (depth,)):
            name = show(factor, casts=False)
            iterators = [iterator for iterator in stage.space.iterators(accesses(factor)) if iterator.is_sparse]
            if any(factor in held or stage.space.axes_for(iterator) & {lane, depth} for iterator in iterators):
                raise ScheduleError(
                    f"{self.name} reads {name} in place, by dense blocks such as bsr(1,{self.depth})'s."
                )
            if depth not in stage.space.axes_of(factor):
                raise ScheduleError(self._loop_fault())
            if factor not in held and not self.is_laid_out(stage, factor, axes):
                raise ScheduleError(
                    f"{self.name} reads {name} in runs of {self.depth} terms, lane after lane, and it is not stored "
                    f"so. Cache it, or use a format such as nc{self.lanes}n{self.depth}c."
                )

    def _whole_tile(self, stage: Stage, loop: LoweredLoop) -> tuple[Axis, int]:
        """The axis of a loop whose tiles start at multiples of their length, and that length."""
        axis, maker = loop.axis, stage.provenance.maker.get(loop.origin.variable)
        if axis and not loop.single and axis.coordinate.divisor == 1 and not axis.coordinate.base.permuted:
            is_piece = isinstance(maker, Cut) and maker.whole is axis and maker.inner is loop.origin.variable
            length = maker.size if is_piece and isinstance(maker, Cut) else None if maker else axis.extent
            if length and axis.coordinate.base.other is None and (axis.coordinate.modulus or 0) % length == 0:
                if stage.provenance.limit(loop.origin.variable) == length:
                    return axis, length
        raise ScheduleError(self._loop_fault())

    def is_laid_out(self, stage: Stage, factor: Expression, axes: Sequence[Axis]) -> bool:
        """Whether the elements along these axes, the terms last, follow each other in memory."""
        if not isinstance(factor, Access):
            return False
        operand = factor.operand
        indices = [stage.space.indices[axis.coordinate.base.dimension] for axis in axes]
        if operand.structure is None:
            *others, last = (factor.subscripts[dimension] for dimension in operand.order)
            is_alone = isinstance(last, Index) and not set(axes) & stage.space.axes_of(*others)
            return operand.strides != "any" and is_alone and indices == [last]
        last_levels = part_format(operand, stage.space.part).coordinates[-len(axes) :]
        if [factor.subscripts[c.base.dimension] for c in last_levels] != indices or factor.is_scatter:
            return False
        if any(c.divisor > 1 or c.base.permuted or c.base.other is not None for c in last_levels):
            return False
        if len(axes) == 1:
            return (last_levels[0].modulus or 1) % self.depth == 0
        return (last_levels[0].modulus or 1) % self.lanes == 0 and last_levels[1].modulus == self.depth


@dataclass(frozen=True)
class GatheredDot(IntegerDot):
    """A loop over a sparse row around one over the totals. The rows that its entries name interleave in registers.

    No zero is stored or multiplied, so unlike a format of blocks it gains on any pattern.
    """

    def mark(self, stage: Stage, nest: Sequence[Loop]) -> list[Loop]:
        if len(nest) != 2:
            raise ScheduleError(self.loop_fault())
        return [replace(nest[0], intrinsic=self), replace(nest[1], vectorized=True)]

    def loop_fault(self) -> str:
        return (
            f"{self.name} replaces the two innermost loops: one factor's last, compressed level, around a multiple of "
            f"{self.lanes} of the result's elements. Split those off, cache the other factor further out, and neither "
            "unroll nor prefetch."
        )

    def fits(self, stage: Stage, terms: Axis, lane: Axis) -> bool:
        """Whether a sparse factor's values lie side by side along the terms, and a plain array's along the lanes."""
        match self.factors(stage) and self.operands(stage, lane):
            case DotOperands(Access() as rows, Access() as shared) if shared.operand.is_sparse:
                is_last = stage.space.chain(shared)[-1].coordinate == terms.coordinate
                return is_last and shared.operand.has_values and rows.operand.structure is None
        return False

    def check(self, stage: Stage, loops: Sequence[LoweredLoop]) -> None:
        self.require_factors(stage)
        if len(loops) < 2 or loops[-2].origin.intrinsic is not self or loops[-2].unroll != 1:
            raise ScheduleError(self.loop_fault())
        terms, lane, width = loops[-2].axis, loops[-1].axis, stage.provenance.limit(loops[-1].origin.variable)
        if not (terms and lane and width and width % self.lanes == 0 and self.fits(stage, terms, lane)):
            raise ScheduleError(self.loop_fault())


GATHERED_DOT = GatheredDot(
    "gathered_dot", "C[n] += int32(A[c]) * int32(B[c,n]) of uint8 and int8, with A sparse", 4, ("uint8", "int8")
)
INTRINSICS: dict[str, Intrinsic] = {
    intrinsic.name: intrinsic
    for intrinsic in (
        RegisterTile("register_tile", "C[m,n] += A[m] * B[n], or any other fold of floats"),
        DotProduct("dot_uint8_int8", "C[n] += int32(A[c]) * int32(B[n,c]) of uint8 and int8", 4, ("uint8", "int8")),
        DotProduct("dot_int16", "C[n] += int32(A[c]) * int32(B[n,c]) of integers that fit int16", 2, ("int16",) * 2),
        GATHERED_DOT,
    )
}
