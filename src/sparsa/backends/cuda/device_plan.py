"""Decides whether a stage's bindings are free of races, and how its threads cooperate. Lowering never refuses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from sparsa import heuristics
from sparsa.backends.cuda.matrix_plans import MatrixProduct, plan_matrix_product
from sparsa.compiler.loop.device import MOST_SHARED_BYTES, MOST_THREADS, WARP
from sparsa.compiler.notation.notation_printer import show
from sparsa.compiler.notation.promotion import accumulator_dtype
from sparsa.compiler.schedule.legality import carried_axes, has_repeats, level_iterators, merges
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.nest import GPU_AXES, MATRIX_PRODUCT, Stage
from sparsa.compiler.schedule.plan import Plan, Roles, Temporary, make_plan
from sparsa.compiler.schedule.provenance import Cut, Fusion, Positions
from sparsa.compiler.schedule.space import LevelIterator
from sparsa.errors import ScheduleError

_MOST_THREADS_IN_GROUPS = 256  # so that each may have all 255 registers
_MOST_PRIVATE_ELEMENTS = 1024


class Team(NamedTuple):
    """A block is `groups` of `lanes` threads. "warp" maps a loop onto the groups, and "thread" onto their lanes."""

    groups: int
    lanes: int

    @property
    def threads(self) -> int:
        return self.groups * self.lanes


class Chunks(NamedTuple):
    """Runs of entries that cut across the rows of the result. What a run adds to a row begun earlier is kept apart."""

    cut: Cut
    positions: Positions
    rows: LevelIterator
    entries: LevelIterator


@dataclass(frozen=True, eq=False)
class DevicePlan(Plan):
    team: Team
    bound: dict[str, LoweredLoop]  # by GPU axis
    chunks: Chunks | None
    matrix: MatrixProduct | None

    def is_inside(self, loop: LoweredLoop, axis: str) -> bool:
        """Whether a loop is the one that is bound to this axis, or lies within it."""
        return axis in self.bound and self.loops.index(loop) >= self.loops.index(self.bound[axis])

    def shares_terms(self, axis: str) -> bool:
        """Whether the units along this axis each accumulate a part of the same totals."""
        return self.bound.get(axis) in self.loops[self.inner :] and self.bound[axis] not in self.tile

    def scope(self, at: LoweredLoop) -> str:
        """The GPU axis each of whose units has its own temporaries at this loop."""
        if self.is_inside(at, "warp" if self.team.lanes == 1 and "warp" in self.bound else "thread"):
            return "thread"
        return "warp" if self.is_inside(at, "warp") else "block"


def plan_device(stage: Stage) -> DevicePlan:
    _check_marks(stage)
    plan, roles = make_plan(stage), Roles(stage)
    chunks, block = _find_chunks(stage, roles), _bound_loops(plan).get("block")
    if block and not _is_private(stage, roles, block) and not _is_chunk(stage, chunks, block) and stage.reduction:
        loops = tuple(replace(loop, parallel=loop is block.origin) for loop in stage.loops)
        plan = make_plan(stage := replace(stage, loops=loops))
    plan, matrix = plan_matrix_product(plan, roles)
    bound = _bound_loops(plan)
    if not any(_is_chunk(stage, chunks, lowered) for lowered in bound.values()):
        chunks = None
    shared = {own.name: getattr(plan, own.name) for own in fields(plan)}
    device = DevicePlan(**shared, team=_team(stage, roles, bound, matrix), bound=bound, chunks=chunks, matrix=matrix)
    for lowered in (lowered for lowered in plan.loops if lowered.is_marked and lowered.origin.binding):
        _check_mapping(plan, lowered)
        _check_ownership(device, roles, lowered)
    _check_memory(device)
    return device


def _bound_loops(plan: Plan) -> dict[str, LoweredLoop]:
    return {str(loop.origin.binding): loop for loop in plan.loops if loop.is_marked and loop.origin.binding in GPU_AXES}


def _check_marks(stage: Stage) -> None:
    for loop in stage.loops:
        if loop.parallel or loop.prefetches or loop.intrinsic:
            raise ScheduleError(
                f"{loop.name!r} is parallel, prefetches or is a dot product of integers, and those are for CPUs. "
                "On a GPU, use bind and cache."
            )
        if loop.binding and (loop.vectorized or loop.unroll != 1):
            raise ScheduleError(
                f"{loop.name!r} goes to {loop.binding!r}, so it cannot be vectorized or unrolled too. Split it first."
            )
    order = [GPU_AXES.index(loop.binding) for loop in stage.loops if loop.binding in GPU_AXES]
    if order != sorted(set(order)):
        raise ScheduleError('at most one loop is bound to each of "block", "warp" and "thread", from the outermost in.')
    vector = next((number for number, loop in enumerate(stage.loops) if loop.vectorized), len(stage.loops))
    if inside := next((loop for loop in stage.loops[vector:] if loop.binding), None):
        raise ScheduleError(f"{inside.name!r} lies inside a vectorized loop. Reorder that one to be innermost.")


def power_of_two_from(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()


def _team(stage: Stage, roles: Roles, bound: dict[str, LoweredLoop], matrix: MatrixProduct | None) -> Team:
    warp, thread = (
        stage.provenance.exact_extent(bound[axis].origin.variable) or 0 if axis in bound else None
        for axis in GPU_AXES[1:]
    )
    if thread is None:
        lanes = WARP if matrix else 1
    elif warp is None and not roles.reduces(bound["thread"]):
        lanes = min(thread or heuristics.GPU_THREADS, MOST_THREADS)
    else:
        lanes = min(power_of_two_from(thread or WARP), WARP)
    return Team(
        1 if warp is None else min(warp or heuristics.GPU_THREADS // lanes, _MOST_THREADS_IN_GROUPS // lanes), lanes
    )


def _is_private(stage: Stage, roles: Roles, loop: LoweredLoop) -> bool:
    """Whether no two of its iterations touch one element of the result."""
    counts_entries = loop.axis is not None or bool(stage.provenance.positions(loop.variable))
    return (
        roles.is_free(loop)
        and not (counts_entries and has_repeats(stage, loop))
        and not loop.axes & carried_axes(stage)
    )


def _is_steady(stage: Stage, loop: LoweredLoop) -> bool:
    """Whether an element goes to the same unit each time that the loop runs."""
    provenance, space = stage.provenance, stage.space
    makers = (provenance.maker.get(variable) for variable in provenance.ancestry(loop.origin.variable))
    is_iterated = loop.axis is not None and bool(level_iterators(space, space.iterators(stage.iterated), loop.axis))
    is_skewed = any(axis.coordinate.base.other is not None for axis in space.axes)
    return not (is_iterated or is_skewed or any(isinstance(maker, Fusion | Positions) for maker in makers))


def _find_chunks(stage: Stage, roles: Roles) -> Chunks | None:
    provenance, target, variables = stage.provenance, stage.target, [loop.variable for loop in stage.loops]
    for cut in provenance.relations:
        if not isinstance(cut, Cut) or cut.inner not in variables or target.operand.structure or target.is_scatter:
            continue
        positions, later = provenance.maker.get(cut.whole), variables[variables.index(cut.inner) :]
        if isinstance(positions, Positions) and positions.depths == range(2) and target.subscripts:
            rows, entries = stage.space.chain(positions.access)[:2]
            row, column = (stage.space.axis_at[iterator.coordinate] for iterator in (rows, entries))
            is_row = rows.level.is_unique and rows.level.is_sorted and rows.coordinate.is_plain
            if is_row and stage.space.axes_of(target.subscripts[0]) == {row} and column not in roles.addressing:
                if not any(cut.outer in provenance.ancestry(variable) for variable in later):
                    return Chunks(cut, positions, rows, entries)
    return None


def _is_chunk(stage: Stage, chunks: Chunks | None, loop: LoweredLoop) -> bool:
    return chunks is not None and chunks.cut.outer in stage.provenance.ancestry(loop.origin.variable)


def _check_mapping(plan: Plan, loop: LoweredLoop) -> None:
    stage, name = plan.stage, loop.origin.name
    is_outer = loop in plan.loops[: plan.inner] and stage.reduction and not plan.scatters
    found = level_iterators(stage.space, stage.space.iterators(stage.iterated), loop.axis) if loop.axis else []
    if merges(stage, loop, stage.coverage if is_outer else stage.formula) or (
        found and not loop.positions and loop in plan.tile
    ):
        raise ScheduleError(
            f"{name!r} finds each coordinate from the one before, so threads cannot share its iterations. "
            "Take pos of it, or split it and bind the outer piece."
        )
    if any(
        not level.is_sorted for iterator in found for level in (iterator.level, (iterator.parent or iterator).level)
    ):
        raise ScheduleError(f"{name!r} runs over a grouped level, which threads cannot share. Bind another loop.")


def _check_ownership(device: DevicePlan, roles: Roles, loop: LoweredLoop) -> None:
    """Each element of the result, or of a block's copy of it, must have one thread that updates it."""
    plan, stage, name, axis = device, device.stage, loop.origin.name, str(loop.origin.binding)
    result, earlier = stage.target.operand.name, plan.loops[: min(plan.loops.index(loop), plan.inner)]
    if (loop.opens_tasks or (axis == "block" and loop.origin.parallel)) and plan.privatised:
        return
    if _is_chunk(stage, device.chunks, loop):
        if all(_is_chunk(stage, device.chunks, m) or _is_private(stage, roles, m) for m in earlier):
            return
    elif axis != "block" and loop in plan.loops[plan.inner :] and loop not in plan.tile:
        is_tiled = device.matrix or ("thread" in device.bound and not device.shares_terms("thread"))
        if axis == "warp" and is_tiled:
            raise ScheduleError(
                f"warps can share the terms along {name!r} only if their threads share terms too. "
                'Bind it to "block" instead.'
            )
        if axis == "thread" and device.team.lanes > WARP:
            raise ScheduleError(f"{name!r} is combined by shuffles, within one warp. Split it to {WARP} iterations.")
        return
    elif _is_private(stage, roles, loop) and (axis != "block" or loop not in plan.tile):
        if _is_steady(stage, loop) or all(m.single or _is_private(stage, roles, m) for m in earlier):
            return
    raise ScheduleError(
        f"two {'thread' if axis == MATRIX_PRODUCT else axis}s along {name!r} could update one element of {result}. "
        f"Bind loops over the elements of {result}, and keep the reduction inside them."
    )


def temporary_size(stage: Stage, loops: Sequence[LoweredLoop]) -> int:
    limits = [stage.provenance.limit(loop.span) for loop in loops if loop.span]
    if None in limits:
        name = [loop for loop in loops if loop.span][limits.index(None)].origin.name
        raise ScheduleError(f"on a GPU a temporary has a constant size, and {name!r} does not. Split or bound it.")
    return math.prod(limit or 1 for limit in limits)


def _check_memory(device: DevicePlan) -> None:
    plan, stage, team = device, device.stage, device.team
    if temporary_size(stage, plan.tile) > _MOST_PRIVATE_ELEMENTS * (1 if not device.bound else WARP):
        raise ScheduleError(f"the totals for {stage.target.operand.name} cannot stay in registers. Use smaller tiles.")
    shared = 64 * team.groups * device.shares_terms("warp")
    for at, temporaries in plan.temporaries.items():
        if "block" in device.bound and not device.is_inside(at, "block"):
            raise ScheduleError(f"blocks share no memory, so no temporary can lie outside them, at {at.origin.name!r}.")
        for temporary in temporaries:
            size = temporary_size(stage, temporary.loops)
            if (scope := device.scope(at)) != "thread":
                _check_filling(stage, temporary)
                itemsize = accumulator_dtype(temporary.expression.dtype).itemsize
                shared += -(-size * itemsize // 16) * 16 * (team.groups if scope == "warp" else 1)
            elif size > _MOST_PRIVATE_ELEMENTS:
                raise ScheduleError(
                    f"each thread would hold {size} elements at {at.origin.name!r}, and the limit is "
                    f"{_MOST_PRIVATE_ELEMENTS}. Use smaller tiles, or cache outside the bound loops."
                )
    if shared > MOST_SHARED_BYTES:
        raise ScheduleError(
            f"a block would need {shared} bytes of shared memory, and the device's limit is {MOST_SHARED_BYTES}. "
            "Use smaller tiles."
        )


def _check_filling(stage: Stage, temporary: Temporary) -> None:
    iterators = stage.space.iterators(temporary.iterated)
    for loop in temporary.loops:
        found = level_iterators(stage.space, iterators, loop.axis) if loop.axis else []
        if found and not (loop.positions and all(t.level.is_sorted and (t.parent or t).level.is_sorted for t in found)):
            raise ScheduleError(
                f"threads fill the temporary for {show(temporary.expression, casts=False)} together, so they must be "
                f"able to count along {loop.origin.name!r}. Take pos of it first."
            )
