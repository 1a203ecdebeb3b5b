"""Works out, before any code is emitted, how a stage writes its result and fills its temporaries."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sparsa import heuristics
from sparsa.backends.llvm.target import Target
from sparsa.compiler.formats.levels import Compressed
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Index,
    Number,
    accesses,
    sparse_accesses,
    substitute,
)
from sparsa.compiler.notation.notation_printer import show
from sparsa.compiler.notation.presence import footprint, holds, presence
from sparsa.compiler.notation.promotion import accumulator_dtype
from sparsa.compiler.schedule.assembly_plan import Assembly, plan_assembly
from sparsa.compiler.schedule.intrinsics import DotProduct, GatheredDot
from sparsa.compiler.schedule.legality import (
    check_marks,
    check_order,
    gains_by_runs,
    has_repeats,
    is_driven_by,
    level_iterators,
    paired_level,
)
from sparsa.compiler.schedule.lowered_loops import LoweredLoop, expand
from sparsa.compiler.schedule.memory_plan import MemoryPlan
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.provenance import Axis, Cut, Fusion
from sparsa.compiler.schedule.space import LevelIterator
from sparsa.errors import ScheduleError


@dataclass(frozen=True)
class Temporary:
    """An expression's values over some inner loops, laid out in their order."""

    expression: Expression
    loops: tuple[LoweredLoop, ...]
    iterated: tuple[Access, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """The loops from `inner` on run into an accumulator, which has an element for each point of `tile`.

    If the stage `scatters`, the result is first set to the identity, and each accumulator is folded
    into it. Otherwise each element is written once, or once for each iteration of the `rounds`.
    """

    stage: Stage
    loops: tuple[LoweredLoop, ...]
    inner: int
    tile: tuple[LoweredLoop, ...]
    rounds: tuple[LoweredLoop, ...]
    scatters: bool
    privatised: bool  # whether each task folds into its own copy of the result
    temporaries: dict[LoweredLoop, tuple[Temporary, ...]]
    assembly: Assembly | None
    memory: MemoryPlan = field(default=MemoryPlan(), kw_only=True)

    @property
    def intrinsic(self) -> DotProduct | None:
        intrinsic = self.loops[-2].origin.intrinsic if len(self.loops) > 1 else None
        return intrinsic if isinstance(intrinsic, DotProduct) else None

    @property
    def gathered_dot(self) -> GatheredDot | None:
        intrinsic = self.loops[-2].origin.intrinsic if len(self.loops) > 1 else None
        return intrinsic if isinstance(intrinsic, GatheredDot) else None

    @functools.cached_property
    def sums_by_rows(self) -> bool:
        """Whether the last two loops sum a sparse row in registers, and add that to an accumulator of many rows."""
        if len(self.loops) - self.inner < 2 or self.stage.is_bound or self.assembly or self.intrinsic:
            return False
        *outer, terms, lane = self.loops[self.inner :]
        levels = [type(iterator.level) for iterator in self.iterators_of(terms)]
        if terms in self.tile or terms.origin.variable is not terms.axis or levels != [Compressed] or not terms.axis:
            return False
        if not is_driven_by(self.stage.space, self.stage.formula, self.iterators_of(terms)):
            return False
        is_panel = (terms.axis.coordinate.modulus or math.inf) <= heuristics.LONGEST_PANEL
        has_panels = is_panel and any(loop not in self.tile for loop in outer) and outer[-1] in self.tile
        is_plain = all(loop.unroll == 1 for loop in outer) and not any(
            loop.origin.prefetches or (loop in self.temporaries and loop not in outer) for loop in (*outer, terms, lane)
        )
        return (has_panels or bool(self.gathered_dot)) and is_plain and lane is self._packed_vector

    @property
    def tiles_pairs(self) -> bool:
        """Whether the accumulator has a row for each of some pairs, which are iterated again to write it out."""
        return any(loop.positions and Roles(self.stage).is_of_pairs(loop) for loop in self.tile)

    @functools.cached_property
    def overrunning(self) -> LoweredLoop | None:
        """The tile's vector loop, if all that it reads is packed already. It can then run past its end, unmasked."""
        is_packed_within = any(loop in self.temporaries for loop in self.loops[self.inner :])
        return None if is_packed_within and not self.sums_by_rows else self._packed_vector

    @functools.cached_property
    def _packed_vector(self) -> LoweredLoop | None:
        stage, loop = self.stage, next((loop for loop in self.tile if loop.vectorized), None)
        cut = loop and stage.provenance.maker.get(loop.origin.variable)
        if not (loop and isinstance(cut, Cut) and cut.whole is loop.axis and cut.size and cut.inner is loop.span):
            return None
        if sum(m.axes == loop.axes for m in self.tile) > 1:
            return None
        held = (temporary.expression for own in self.temporaries.values() for temporary in own)
        rest = substitute(stage.term, {e: Number(e.dtype, 0) for e in held if not sparse_accesses(e)})
        is_plain = loop.axis is not None and loop.axis.coordinate.is_plain
        others = [rest, *(a for a in stage.iterated if a.operand.structure and a is not stage.target)]
        is_alone = not loop.axes & stage.space.axes_of(*others) and stage.target.operand.structure is None
        return loop if is_plain and is_alone else None

    @functools.cached_property
    def runs(self) -> list[LoweredLoop]:
        """The loops that take all the repeats of a coordinate in one step, so that the level below is a real loop."""
        stage, runs = self.stage, []
        whole = (loop for loop in self.loops if loop.origin.variable is loop.axis and loop not in self.tile)
        iterating = {iterator: loop for loop in whole for iterator in self.iterators_of(loop)}
        for iterator, below in () if self.temporaries or stage.is_bound else iterating.items():
            above = iterating.get(iterator.parent) if iterator.parent and gains_by_runs(stage, iterator) else None
            if above and above in self.loops[: self.inner] and above.unroll == 1:
                runs += [] if above.vectorized or below.opens_tasks else [above]
        return runs

    @functools.cached_property
    def ranged(self) -> LoweredLoop | None:
        """A parallel sparse loop that scatters from within other loops.

        Each task runs those, for its own coordinates.
        """
        loop = next((loop for loop in self.loops[1:] if loop.opens_tasks), None)
        if not (loop and loop.origin.variable is loop.axis and self.scatters) or self.privatised or self.stage.is_bound:
            return None
        found = self.iterators_of(loop)
        is_packed_outside = any(outer in self.temporaries for outer in self.loops[: self.loops.index(loop)])
        return loop if len(found) == 1 and found[0].level.is_sorted and not is_packed_outside else None

    @functools.cached_property
    def tabled(self) -> tuple[LevelIterator, LevelIterator] | None:
        """Two levels whose intersection is wanted, where the first keeps its row while the other's keeps changing."""
        stage, space = self.stage, self.stage.space
        for loop in () if any(loop.opens_tasks for loop in self.loops[1:]) else self.loops[1:]:
            pair = sorted(
                self.iterators_of(loop), key=lambda iterator: len(space.axes_for(iterator) - self.loops[0].axes)
            )
            if len(pair) != 2 or loop.origin.variable is not loop.axis:
                continue
            fixed, changing = (space.axes_for(iterator.parent) for iterator in pair)
            is_plain = all(iterator.level.is_contiguous and iterator.level.is_sorted for iterator in pair)
            is_intersection = all(is_driven_by(space, stage.formula, [iterator]) for iterator in pair)
            if is_plain and is_intersection and fixed <= self.loops[0].axes and not changing <= fixed:
                return pair[0], pair[1]
        return None

    @functools.cached_property
    def panels(self) -> LoweredLoop | None:
        """A loop over panels of a summed index, each of which reaches the whole result. The first can overwrite it."""
        stage, space, roles = self.stage, self.stage.space, Roles(self.stage)
        if not self.scatters or self.privatised or stage.is_bound or stage.assembles or stage.shares_target:
            return None
        outer = self.loops[: self.inner]
        others = [loop for loop in outer if not roles.covers(loop)]
        if len(others) != 1 or stage.target.is_scatter or stage.target.operand.structure:
            return None
        (loop,), known = others, frozenset().union(*(loop.axes for loop in outer))
        skips = any(
            iterator.is_sparse and space.axes_for(iterator) <= known for iterator in space.iterators(stage.iterated)
        )
        skips |= any(axis.coordinate.base.other is not None for axis in space.axes)
        is_panel = loop.axis is loop.origin.variable and loop.axis.coordinate.divisor > 1 and roles.reduces(loop)
        return loop if is_panel and not skips and not loop.vectorized else None

    def iterators_of(self, loop: LoweredLoop) -> list[LevelIterator]:
        return (
            level_iterators(self.stage.space, self.stage.space.iterators(self.stage.iterated), loop.axis)
            if loop.axis
            else []
        )

    @property
    def needs_fill(self) -> bool:
        """Whether the loops leave some elements of the result to be set beforehand."""
        stage = self.stage
        if stage.reduction:
            return self.scatters
        own = footprint(stage.target) if stage.target.operand.is_sparse else None
        return not holds(presence(stage.value), lambda access: footprint(access) == own)


class Roles:
    """What each loop means for the target."""

    def __init__(self, stage: Stage) -> None:
        self.stage, space = stage, stage.space
        plain = {space.indices.index(s) for s in stage.target.subscripts if isinstance(s, Index)}
        self.addressing = space.axes_of(stage.target)
        self.free = frozenset(axis for axis in space.axes if set(axis.coordinate.base.dimensions) <= plain)

    def is_free(self, loop: LoweredLoop) -> bool:
        """Whether different values of its variable reach different elements."""
        return loop.axes <= self.free

    def reduces(self, loop: LoweredLoop) -> bool:
        return not loop.axes & self.addressing

    def iterates_target(self, loop: LoweredLoop) -> bool:
        relations = self.stage.provenance.positions(loop.variable) + ([loop.positions] if loop.positions else [])
        return all(self.stage.space.chain(r.access)[r.depths[-1]] in self.stage.own_iterators for r in relations)

    def covers(self, loop: LoweredLoop) -> bool:
        """Whether it reaches every element exactly once."""
        return self.is_free(loop) and self.iterates_target(loop) and not (loop.axis and has_repeats(self.stage, loop))

    def can_tile(self, loop: LoweredLoop) -> bool:
        """Whether it can be run again by itself, to write an accumulator out."""
        provenance = self.stage.provenance
        if any(isinstance(provenance.maker.get(v), Fusion) for v in provenance.ancestry(loop.origin.variable)):
            return False
        repeats = has_repeats(self.stage, loop, own=True) and not provenance.positions(loop.origin.variable)
        return self.is_free(loop) and self.iterates_target(loop) and not repeats

    def is_of_pairs(self, loop: LoweredLoop) -> bool:
        """Whether it runs over the positions of pairs that address the target, or finds the partner that does."""
        for axis in self.stage.space.axes:
            if paired := paired_level(self.stage, axis):
                partner = self.stage.space.axis_at[paired.coordinate]
                if loop.axis is axis and loop.positions and self.addressing & {axis, partner}:
                    return True
                if loop.axis is partner and partner in self.addressing:
                    return True
        return False

    def is_private(self, loop: LoweredLoop) -> bool:
        """Whether tasks that share its loop out never write the same element."""
        provenance, variable = self.stage.provenance, loop.origin.variable
        if not set(provenance.axes(variable)) <= self.free:
            return False
        whole = replace(loop, axes=frozenset(provenance.axes(variable)))
        return not (provenance.positions(variable) and has_repeats(self.stage, whole))


def make_plan(stage: Stage) -> Plan:
    loops, roles = expand(stage), Roles(stage)
    check_order(stage, loops)
    assembly = plan_assembly(stage, loops) if stage.assembles else None
    inner = _place_accumulator(stage, loops, roles, assembly)
    for intrinsic in (loop.intrinsic for loop in stage.loops if loop.intrinsic):
        intrinsic.check(stage, loops)
        lane = loops[-1 if isinstance(intrinsic, GatheredDot) else -2]
        if assembly or lane.origin.parallel or loops[-2].origin.parallel or not roles.can_tile(lane):
            raise ScheduleError(f"{intrinsic.name} adds to a plain run of the result, in one thread. Use vectorize.")
        inner = min(inner, len(loops) - 2)
    pairs = [lowered for lowered in loops[inner:] if roles.is_of_pairs(lowered) and lowered.positions]
    if pairs:  # a partner takes no dimension of the tile
        loops = tuple(replace(m, span=None) if roles.is_of_pairs(m) and m not in pairs else m for m in loops)
    others = [lowered for lowered in loops[:inner] if not roles.covers(lowered)]
    privatised = any(lowered.opens_tasks and not roles.is_private(lowered) for lowered in loops)
    keeps_precision = stage.reduction is not None and stage.reduction.dtype == stage.target.dtype
    in_rounds = keeps_precision and all(
        not m.axis and m.variable is m.origin.variable and roles.reduces(m) for m in others
    )
    scatters = stage.reduction is not None and (
        stage.assembles
        or stage.target.is_scatter
        or privatised
        or stage.shares_target
        or bool(pairs)
        or bool(others and not in_rounds)
    )
    outer_formula = stage.coverage if stage.reduction and not scatters else stage.formula
    check_marks(stage, loops, [outer_formula] * inner + [stage.formula] * (len(loops) - inner))
    plan = Plan(
        stage,
        loops,
        inner,
        tile=tuple(lowered for lowered in loops[inner:] if lowered in pairs or not roles.reduces(lowered)),
        rounds=tuple(others) if stage.reduction and not scatters else (),
        scatters=scatters,
        privatised=privatised,
        temporaries={
            lowered: tuple(
                _plan_temporary(stage, loops, number + 1, expression) for expression in lowered.origin.temporaries
            )
            for number, lowered in enumerate(loops)
            if lowered.is_last and lowered.origin.temporaries
        },
        assembly=assembly,
    )
    if plan.gathered_dot and not plan.sums_by_rows:
        raise ScheduleError(plan.gathered_dot.loop_fault())
    return plan


def _place_accumulator(stage: Stage, loops: Sequence[LoweredLoop], roles: Roles, assembly: Assembly | None) -> int:
    """As far out as a small, constant tile allows, or where the schedule asks."""
    earliest = max((number for number, loop in enumerate(loops) if loop.opens_tasks), default=0)
    if assembly:
        earliest = len(loops) - len(assembly.block)
    asked = [number + 1 for number, loop in enumerate(loops) if loop.is_last and loop.origin.accumulates]
    if asked:
        _check_accumulator(stage, loops, roles, asked[-1], earliest)
        return asked[-1]
    place = len(loops)
    elements = 1.0
    for number in range(len(loops) - 1, earliest - 1, -1) if stage.reduction else ():
        loop = loops[number]
        if roles.reduces(loop):
            place = number
            continue
        limit = stage.provenance.limit(loop.span) if loop.span else 1
        elements *= math.inf if limit is None else max(limit, 1)
        if not roles.can_tile(loop) or elements > heuristics.LARGEST_TILE or loop.opens_tasks:
            break
    return place


def _check_accumulator(stage: Stage, loops: Sequence[LoweredLoop], roles: Roles, place: int, earliest: int) -> None:
    name = stage.target.operand.name
    if stage.reduction is None:
        raise ScheduleError(f"{name} is not a reduction, so each element is written once already. Cache an input.")
    if place < earliest or any(loop.opens_tasks for loop in loops[place:]):
        raise ScheduleError(
            f"a temporary for {name} cannot enclose a parallel loop, or those that build its pattern. Move it in."
        )
    has_pairs = any(roles.is_of_pairs(loop) and loop.positions for loop in loops[place:])
    for loop in loops[place:]:
        if not (roles.reduces(loop) or roles.can_tile(loop) or (has_pairs and roles.is_of_pairs(loop))):
            raise ScheduleError(
                f"{loop.origin.name!r} does not run over a plain range of {name}'s elements, so no temporary can be "
                f"laid out along it. Cache {name} at {loop.origin.name!r} or further in."
            )


def _plan_temporary(stage: Stage, loops: Sequence[LoweredLoop], start: int, expression: Expression) -> Temporary:
    space, provenance = stage.space, stage.provenance
    iterated: list[Access] = accesses(expression)
    chosen: list[LoweredLoop] = []
    while True:  # a fused or position loop can only be run with all that it was made from
        needed: set[Axis] = set(space.axes_of(expression))
        for loop in chosen:
            needed |= set(provenance.axes(loop.origin.variable))
            for relation in provenance.positions(loop.origin.variable):
                needed |= space.axes_for(space.chain(relation.access)[relation.depths[-1]])
                iterated += [relation.access] * (relation.access not in iterated)
        grown = [loop for loop in loops[start:] if needed & set(provenance.axes(loop.origin.variable))]
        if grown == chosen:
            break
        chosen = grown
    iterators = space.iterators(iterated)
    for loop in chosen:
        for iterator in level_iterators(space, iterators, loop.axis) if loop.axis and not loop.positions else ():
            if not iterator.level.is_unique:
                raise ScheduleError(
                    f"a coordinate of {iterator.operand.name} may repeat along {loop.origin.name!r}, "
                    "so a temporary for "
                    f"{show(expression, casts=False)} has no place for each entry. Take pos of that loop first."
                )
    return Temporary(expression, tuple(chosen), tuple(iterated))


def vector_lanes(stage: Stage, target: Target) -> int:
    """Of a vectorized loop that gathers nothing."""
    widest = max((access.dtype.itemsize for access in stage.iterated if access.subscripts), default=1)
    return min(target.lanes(accumulator_dtype(stage.term.dtype).itemsize), 2 * target.lanes(widest))
