"""A rough model of a kernel's time. It orders the tuner's candidates, and chooses where nothing was measured."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from sparsa import heuristics
from sparsa.backends.llvm.target import Target
from sparsa.compiler.formats.coordinates import Base, Clustered
from sparsa.compiler.notation.expressions import Access, Apply, Cast, Structure, evaluated
from sparsa.compiler.notation.promotion import accumulator_dtype
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.nest import WHOLLY
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.provenance import Axis, Cut, Fusion, Variable
from sparsa.compiler.schedule.space import LevelIterator, part_format
from sparsa.compiler.schedule.strides import is_strided
from sparsa.storage.profile import Profile

CYCLE = 3e-10  # seconds
_LINE_CYCLES = 0.5, 1.9, 4.0  # to load a line from the nearest cache, from the core's own, and from beyond
_UNALIGNED = 1.5
_UNPREFETCHED = 2.0  # for rows that are gathered from beyond the core's own cache
_ROW_CYCLES, _SORTED_ROW_CYCLES = 9.0, 4.0  # to start and leave a loop whose length is not known
_CLUSTERED_GROUP_CYCLES = 50.0  # likewise for a group of a panel, whose lengths repeat only in a given order
_LATENCY = 4.0
_LAUNCH_CYCLES = 3000.0


def conversion_estimate(stored: float, itemsize: int, is_native: bool) -> float:
    """The seconds to move this many values."""
    return CYCLE * (_LAUNCH_CYCLES + stored * (0.1 * itemsize if is_native else 4))


def kernel_estimate(
    plan: Plan, sizes: Sequence[int], profiles: Mapping[Structure, Profile], target: Target, threads: int
) -> float:
    """In seconds. `sizes` are those of the stage's indices."""
    return CYCLE * _Model(plan, sizes, profiles, target).cycles(threads)


def count_copies(plan: Plan, target: Target) -> int:
    """About how many times the innermost body stands in the code."""
    lanes, copies = target.lanes(accumulator_dtype(plan.stage.term.dtype).itemsize), 1
    for loop in plan.loops[: -1 if plan.intrinsic else None]:
        limit = (plan.stage.provenance.limit(loop.span) if loop.span else None) or 1
        copies *= -(-limit // lanes) if loop.vectorized else loop.unroll or limit
        if loop.unroll == WHOLLY and any(not iterator.level.is_sorted for iterator in plan.stage.space.known_iterators):
            copies *= 2 ** (limit - 1)
    return copies


class _Model:
    def __init__(self, plan: Plan, sizes: Sequence[int], profiles: Mapping[Structure, Profile], target: Target) -> None:
        self.plan, self.stage, self.space, self.loops = plan, plan.stage, plan.stage.space, plan.loops
        self.sizes, self.profiles, self.target = sizes, profiles, target
        self.iterated = {loop: plan.iterators_of(loop) for loop in plan.loops}
        self.lanes = target.lanes(accumulator_dtype(self.stage.term.dtype).itemsize)
        self.vector = next((loop for loop in self.loops if loop.vectorized), None)
        self.trips = {loop: self._trips(loop) for loop in self.loops}

    def _extent(self, variable: Variable) -> float:
        match self.stage.provenance.maker.get(variable):
            case Cut(whole, outer, _, size, parts):
                length = max(self._extent(whole), 1)
                count = math.ceil(length / size) if size else min(parts or 1, length)
                return count if variable is outer else length / count
            case Fusion(first, second):
                return self._extent(first) * self._extent(second)
        return variable.coordinate.extent(self.sizes) if isinstance(variable, Axis) else 1

    def _positions(self, iterator: LevelIterator | None) -> float:
        if iterator is None:
            return 1
        operand = iterator.operand
        if operand.is_sparse and operand.structure and operand.structure in self.profiles:
            profile, format = self.profiles[operand.structure], part_format(operand, self.space.part)
            if format.ndim == len(profile.shape):
                return max(1, profile.level_sizes(format)[iterator.depth])
        extent = max(1, iterator.coordinate.extent(self.sizes))
        return float(self._positions(iterator.parent) * (min(extent, 10) if iterator.is_sparse else extent))

    def _trips(self, loop: LoweredLoop) -> float:
        if iterated := self.iterated[loop]:
            trips = sum(self._positions(iterator) / self._positions(iterator.parent) for iterator in iterated)
        else:
            trips = self._extent(loop.span) if loop.span else 1
        if self.plan.intrinsic and loop is self.loops[-1]:
            return 1
        if loop is self.plan.overrunning:
            is_narrowed = self.plan.sums_by_rows and not self.plan.gathered_dot
            trips = trips if is_narrowed else self.stage.provenance.limit(loop.origin.variable) or trips
        return math.ceil(trips / self.lanes) if loop.vectorized else trips

    def _points(self, loops: Sequence[LoweredLoop]) -> float:
        return math.prod(self.trips[loop] for loop in loops)

    def cycles(self, threads: int) -> float:
        plan, points = self.plan, self._points(self.loops)
        parts = evaluated(self.stage.term)
        converts = (isinstance(part, Cast) and not plan.intrinsic and self.loops[-1] is self.vector for part in parts)
        operations: float = max(1, sum(isinstance(part, Apply) for part in parts) + any(converts))
        operations *= plan.intrinsic.depth**1.3 if plan.intrinsic and not self.target.has_byte_dots else 1
        if plan.gathered_dot:  # with the interleaving, a dot product of four entries takes three instructions
            operations = 0.75 if self.target.has_byte_dots else 2
        held = [loop for loop in plan.tile if loop.vectorized or loop.unroll == WHOLLY]
        totals = self._points(held) * max((m.unroll or 1 for m in self.loops if m not in plan.tile), default=1)
        if plan.sums_by_rows:  # a narrow tile is summed in several copies
            totals = max(totals, min(4 * totals, heuristics.TOTALS_IN_FLIGHT))
        latency = _LATENCY / max(1, min(totals, 8)) if self.stage.reduction else 0
        loads = sum(self._loads(part) for part in parts if isinstance(part, Access) and part.subscripts)
        lesser, greater = sorted([points * max(operations / 2, latency), loads])  # they never overlap fully
        work = greater + lesser / 3 + self._loops() + self._stores() + self._packing()
        place = next((number for number, loop in enumerate(self.loops) if loop.opens_tasks), None)
        if place is None:
            return work
        if plan.ranged:
            return min(work, work / threads + _LAUNCH_CYCLES + 2 * _ROW_CYCLES * self._points(self.loops[:place]))
        tasks = max(1, self._extent(self.loops[place].origin.variable))
        share = math.ceil(tasks / threads) / tasks
        if self.vector and self.loops[place].axes == self.vector.axes and self.loops[place] is not self.vector:
            work += self._stores() / 2  # threads that write neighbouring lines prefetch each other's
        return min(work, work * share + _LAUNCH_CYCLES * self._points(self.loops[:place]))

    def _loops(self) -> float:
        orders = {type(axis.coordinate.base) for axis in self.space.axes if axis.coordinate.base.permuted}
        row_cycles = _SORTED_ROW_CYCLES if Base in orders else _ROW_CYCLES
        cycles = 0.0
        for number, loop in enumerate(self.loops):
            if loop.unroll != WHOLLY and (iterated := self.iterated[loop]):
                entries, steps = self._points(self.loops[:number]), self.trips[loop]
                groups = (
                    1 if iterated[0].level.is_sorted else min(steps, 2 ** self._extent(self.loops[number + 1].variable))
                )
                each = _CLUSTERED_GROUP_CYCLES if groups > 1 and Clustered in orders else row_cycles
                cycles += entries * (groups * each + steps * 0.3)
                coordinate_bytes = entries * steps * iterated[0].level.index_dtype.itemsize
                cycles += self._streamed(
                    coordinate_bytes * (self.lanes if self.vector in self.loops[: number + 1] else 1)
                )
        return cycles

    def _streamed(self, size: float) -> float:
        return size / self.target.line_bytes * _LINE_CYCLES[1 + (size > self.target.cache_bytes // 4)]

    def _loads(self, access: Access) -> float:
        axes = self.space.axes_of(access)
        used = [lowered for lowered in self.loops if lowered.axes & axes]
        if not used:
            return 0
        above = [m for m in self.loops[: self.loops.index(used[-1]) + 1] if m in used or m.unroll != WHOLLY]
        count = self._points(above)
        is_packed = any(access in loop.temporaries for loop in self.stage.loops)
        vector = self.vector if self.vector in used else None
        each = access.dtype.itemsize * (self.plan.intrinsic.depth if self.plan.intrinsic else 1)
        if access.operand.is_sparse:
            return (
                count * 0.5 + self._streamed(count * each * (self.lanes if vector else 1)) * access.operand.has_values
            )
        factor = _UNALIGNED if vector and not (is_packed or access.operand.structure) else 1.0
        gathers = self.vector is not None and any(map(self.iterated.get, self.loops[self.loops.index(self.vector) :]))
        if (
            vector
            and vector.axis
            and not (is_packed or self.plan.intrinsic)
            and is_strided(self.space, access, vector.axis)
        ):
            factor = self.lanes
        elif gathers and any(map(self.iterated.get, used)):
            factor = self.lanes * 2.0
        # What is read between one use and the next decides which cache it comes from.
        again = max((self.loops.index(m) for m in above if m not in used and self.trips[m] > 1), default=-1)
        between = [lowered for lowered in used if self.loops.index(lowered) > again]
        size = access.dtype.itemsize * math.prod(self._extent(lowered.span) for lowered in between if lowered.span)
        nearest = self.target.nearest_cache_bytes + 1024  # a tile of just its size still mostly hits
        line = _LINE_CYCLES[(size > nearest) + (size > self.target.cache_bytes * 0.75)]
        if gatherers := [
            t.operand.structure for m in between for t in self.iterated[m] if t.operand.structure in self.profiles
        ]:
            assert gatherers[0] is not None
            profile = self.profiles[gatherers[0]]
            row = access.dtype.itemsize * math.prod(
                self._extent(m.span) for m in between if m.span and not self.iterated[m]
            )
            is_prefetched = any(own.access == access for loop in self.stage.loops for own in loop.prefetches)
            if vector and not is_prefetched and size > heuristics.CACHES_TO_PREFETCH * self.target.cache_bytes:
                line *= _UNPREFETCHED
            near = min(size, row * profile.columns_nearby)
            for room, cycles in (self.target.cache_bytes * 0.75, _LINE_CYCLES[1]), (nearest, _LINE_CYCLES[0]):
                line -= max(0, line - cycles) * max(profile.reuse * room / max(near, room), room / max(size, room))
        elif not vector:
            line = _LINE_CYCLES[0]
        return count * line * factor / (dot.depth if vector and (dot := self.plan.gathered_dot) else 1)

    def _stores(self) -> float:
        plan, target = self.plan, self.stage.target
        count = self._points(self.loops[: plan.inner]) * self._points(plan.tile)
        if self.vector and self.vector.axis and is_strided(self.space, target, self.vector.axis):
            is_full = self._extent(self.vector.origin.variable) == self.stage.provenance.limit(
                self.vector.origin.variable
            )
            is_transposed = len(plan.tile) > 1 and is_full and not plan.scatters
            count *= 1.5 if plan.sums_by_rows else 5 if is_transposed else self.lanes
        flushes = self._points(self.loops[:-2]) * self.trips[self.loops[-1]] if plan.sums_by_rows else 0
        return count * (1 + self._line(target) * (2.5 if plan.scatters else 1)) + flushes * _LINE_CYCLES[1]

    def _line(self, access: Access) -> float:
        """The cycles for a line of an array that is gone through whole."""
        size = access.dtype.itemsize * math.prod(map(self._extent, self.space.axes_of(access)))
        return _LINE_CYCLES[1 + (size > 2 * self.target.cache_bytes)]

    def _packing(self) -> float:
        return sum(
            self._points(self.loops[: self.loops.index(loop) + 1])
            * math.prod(self._extent(inner.span) for inner in temporary.loops if inner.span)
            * max(1 + 3 * self._line(access) for access in temporary.iterated)
            / (self.lanes if any(inner.vectorized for inner in temporary.loops) else 4)
            for loop, temporaries in self.plan.temporaries.items()
            for temporary in temporaries
            if temporary.iterated
        )
