"""Decides what a CPU's kernel keeps private, prefetches, writes past the caches and realigns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparsa import heuristics
from sparsa.backends.llvm.target import Target
from sparsa.compiler.formats.levels import Compressed
from sparsa.compiler.graph.views import is_packed
from sparsa.compiler.notation.expressions import Access, Operand, children, subexpressions
from sparsa.compiler.schedule.legality import merges
from sparsa.compiler.schedule.memory_plan import MemoryPlan, PrefetchRule, Streaming
from sparsa.compiler.schedule.nest import WHOLLY, Prefetch
from sparsa.compiler.schedule.plan import Plan, vector_lanes
from sparsa.compiler.schedule.provenance import Cut
from sparsa.compiler.schedule.sequence import Nest, Realignment
from sparsa.compiler.schedule.space import LevelIterator, part_format


def plan_memory(nest: Nest, unread: Sequence[Operand], target: Target) -> Nest:
    has_row_runs = (r for r in unread if all(level.is_contiguous for level in part_format(r, 0).levels))
    private = tuple(has_row_runs) if len(nest.stages) > 1 else ()
    stages = (
        replace(
            stage,
            plans=tuple(replace(plan, memory=_plan(plan, target, stage.result in private)) for plan in stage.plans),
        )
        for stage in nest.stages
    )
    nest = Nest(tuple(stages), private)
    return nest if nest.plans[0].assembly else replace(nest, realigned=_realignments(nest, target))


def _plan(plan: Plan, target: Target, is_private: bool) -> MemoryPlan:
    loops = (loop for loop in plan.loops if loop.is_last and loop.axis)
    rules = tuple(
        _prefetch_rule(plan, prefetch, next(iter(plan.iterators_of(loop)), None), target)
        for loop in loops
        for prefetch in loop.origin.prefetches
    )
    return MemoryPlan(
        rules,
        has_plain_copy=bool(rules) and all(_has_short_rows(rule.prefetch.access.operand) for rule in rules),
        rotated=_rotated(plan, target),
        streaming=None if is_private or plan.assembly else _streaming(plan, target),
    )


def _prefetch_rule(plan: Plan, prefetch: Prefetch, level: LevelIterator | None, target: Target) -> PrefetchRule:
    caches = for_short_rows = heuristics.CACHES_TO_PREFETCH if level else heuristics.CACHES_TO_PREFETCH_IN_ORDER
    if prefetch.access.is_scatter:
        caches, for_short_rows = heuristics.CACHES_TO_PREFETCH, heuristics.CACHES_TO_PREFETCH_SINGLE_LINES
    elif level and plan.stage.target.operand.is_sparse:  # a dot product for each entry hides the prefetch's cost
        caches = for_short_rows = 1
    elif level and _has_short_rows(prefetch.access.operand):
        caches = for_short_rows = 2 * caches
    is_sampled = bool(level and not level.coordinate.base.permuted) and not prefetch.access.is_scatter
    sizes = caches * target.cache_bytes, for_short_rows * target.cache_bytes
    far = _far_distance(prefetch, target) if level and not plan.assembly else None
    return PrefetchRule(prefetch, level, *sizes, is_sampled, far)


def _memory_bound(target: Target) -> int:
    return int(target.shared_cache_bytes * heuristics.CACHES_TO_REACH_MEMORY)


def _far_distance(prefetch: Prefetch, target: Target) -> tuple[int, int] | None:
    """Main memory answers many times later than the shared cache, and the shorter the rows, the more of them pass."""
    times = heuristics.FAR_PREFETCH_ROW_BYTES // (_row_bytes(prefetch.access.operand) or 4 * target.line_bytes)
    distance = min(prefetch.distance * times, heuristics.FARTHEST_PREFETCH)
    return (_memory_bound(target), distance) if distance > prefetch.distance else None


def _row_bytes(operand: Operand) -> int:
    """Zero if that is not known."""
    return math.prod(operand.shape[dimension].constant or 0 for dimension in operand.order[1:]) * operand.dtype.itemsize


def _has_short_rows(operand: Operand) -> bool:
    return len(operand.shape) > 1 and 0 < _row_bytes(operand) <= heuristics.SHORT_ROW_BYTES


def _rotated(plan: Plan, target: Target) -> Access | None:
    """The one array of floats whose rows a sparse level gathers into a tile, if that is several whole lines."""
    stage, inner = plan.stage, plan.loops[plan.inner :]
    if not target.permutes_pairs or len(inner) < 2 or plan.intrinsic or plan.assembly or plan.temporaries or plan.runs:
        return None
    (terms, *block, tile), levels = inner, [type(iterator.level) for iterator in plan.iterators_of(inner[0])]
    is_row = levels == [Compressed] and terms.origin.variable is terms.axis and not merges(stage, terms, stage.formula)
    is_row &= terms not in plan.tile and all(loop.unroll == WHOLLY and not plan.iterators_of(loop) for loop in block)
    if not (is_row and tile in plan.tile and tile.vectorized and tile.axis and tile.axis.coordinate.is_plain):
        return None
    if plan.iterators_of(tile) or not all(loop.span and stage.provenance.limit(loop.span) for loop in block):
        return None
    cut, lanes = stage.provenance.maker.get(tile.origin.variable), target.lanes(stage.term.dtype.itemsize)
    width = cut.size if isinstance(cut, Cut) and cut.whole is tile.axis and cut.inner is tile.span else None
    if not width or width % lanes or (tile.axis.extent or 1) % width or not lanes < width <= 16 * lanes:
        return None
    along = stage.space.indices[tile.axis.coordinate.base.dimension]
    match [*{part for part in subexpressions(stage.term) if along in children(part)}]:
        case [Access(operand, (*_, last)) as access] if last is along and not access.is_scatter:
            is_rows = is_packed(operand) and operand.shape[-1].root is along.extent.root
            is_gathered = terms.axis in stage.space.axes_of(access) and sum(tile.axis in m.axes for m in inner) == 1
            return access if is_rows and is_gathered and operand.dtype == stage.term.dtype == np.float32 else None
    return None


def _streaming(plan: Plan, target: Target) -> Streaming | None:
    """A large result would only push operands that are read again out of the caches."""
    if plan.stage.target.operand.strides != "packed":
        return None
    touched = int(target.shared_cache_bytes * heuristics.SHARE_OF_SHARED_CACHE)
    if _writes_aligned_lines(plan, target):
        return None if plan.scatters else Streaming(touched // 3, touched)
    if (width := _gathered_width(plan, target)) is None:
        return None
    band = heuristics.BAND_BYTES // (width * plan.stage.target.dtype.itemsize), width
    return Streaming(touched // 3, _memory_bound(target), band)  # the further copy repays only a trip to memory


def _gathered_width(plan: Plan, target: Target) -> int | None:
    """The length of the result's rows, if tasks gather each from others and write it once."""
    result = plan.stage.target
    if result.operand.structure or len(result.subscripts) < 2 or plan.needs_fill or not plan.stage.reduction:
        return None
    first, width = plan.loops[0], math.prod(size.constant or 0 for size in result.operand.shape[1:])
    is_row_loop = first.opens_tasks and first.axis and first.origin.variable is first.axis
    is_row_loop = is_row_loop and first.axes == plan.stage.space.axes_of(result.indices[0])
    is_plain = all(axis.coordinate.is_plain for axis in first.axes) and not plan.iterators_of(first)
    fits = target.line_bytes < width * result.dtype.itemsize <= heuristics.BAND_BYTES
    return width if is_row_loop and is_plain and fits and any(map(plan.iterators_of, plan.loops)) else None


def _writes_aligned_lines(plan: Plan, target: Target) -> bool:
    """Whether rows are whole cache lines, and every vector starts at a multiple of its size within one."""
    stage, result = plan.stage, plan.stage.target
    if result.operand.structure or not result.subscripts or result.is_scatter:
        return False
    loop, last = plan.loops[-1], result.indices[-1]
    if not loop.vectorized or loop.origin.parallel or loop.axis is None or loop.axes != stage.space.axes_of(last):
        return False
    lanes, width = vector_lanes(stage, target), last.extent.constant or 1
    makers = [stage.provenance.maker.get(variable) for variable in stage.provenance.ancestry(loop.origin.variable)[:-1]]
    return (
        loop.axis.coordinate.is_plain
        and all(axis.coordinate.is_plain or axis.coordinate.base.permuted for axis in stage.space.axes)
        and not plan.iterators_of(loop)
        and all(isinstance(cut, Cut) and cut.size and cut.size % lanes == 0 for cut in makers)
        and width % lanes == 0
        and width * result.dtype.itemsize % target.line_bytes == 0
    )


def _realignments(nest: Nest, target: Target) -> tuple[Realignment, ...]:
    """The operands whose rows a sparse level gathers, and could be whole cache lines of numbers."""
    levels: dict[Operand, list[tuple[LevelIterator, int]]] = {}
    for plan in nest.plans:
        for rule in plan.memory.prefetches:
            operand = rule.prefetch.access.operand
            row = math.prod(operand.shape[dimension].constant or target.line_bytes for dimension in operand.order[1:])
            may_be_lines = operand.dtype.kind != "b" and row * operand.dtype.itemsize % target.line_bytes == 0
            if rule.level and operand.strides == "packed" and len(operand.shape) > 1 and may_be_lines:
                levels.setdefault(operand, []).append((rule.level, plan.stage.space.part))
    by_threads = len(nest.plans) == len(nest.stages) and all(
        plan.loops and plan.loops[0].opens_tasks for plan in nest.plans
    )
    return tuple(Realignment(o, tuple(own), by_threads) for o, own in levels.items() if o not in nest.results)
