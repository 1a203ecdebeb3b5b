"""Works out, before any code is emitted, how a stage writes its result and fills its temporaries."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sparsa.backends.llvm.target import Target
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
from sparsa.compiler.schedule.intrinsics import LARGEST_TILE, DotProduct
from sparsa.compiler.schedule.legality import (
    check_marks,
    check_order,
    gains_by_runs,
    has_repeats,
    is_driven_by,
    walkers,
)
from sparsa.compiler.schedule.lowered_loops import LoweredLoop, expand
from sparsa.compiler.schedule.memory_plan import MemoryPlan
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.provenance import Axis, Cut, Fusion
from sparsa.compiler.schedule.space import LevelIterator
from sparsa.errors import ScheduleError


@dataclass(frozen=True)
class Temporary:
    """An expression's values over some inner moves, laid out in their order."""

    expression: Expression
    moves: tuple[LoweredLoop, ...]
    walked: tuple[Access, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """The moves from `inner` on run into an accumulator, which has an element for each point of `tile`.

    If the stage `scatters`, the result is first set to the identity, and each accumulator is folded
    into it. Otherwise each element is written once, or once for each iteration of the `rounds`.
    """

    stage: Stage
    moves: tuple[LoweredLoop, ...]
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
        return self.moves[-2].loop.intrinsic if len(self.moves) > 1 else None

    @functools.cached_property
    def overrunning(self) -> LoweredLoop | None:
        """The tile's vector loop, if all that it reads is packed already. It can then run past its end, unmasked."""
        stage, move = self.stage, next((move for move in self.tile if move.vectorized), None)
        cut = move and stage.provenance.maker.get(move.loop.variable)
        if not (move and isinstance(cut, Cut) and cut.whole is move.axis and cut.size and cut.inner is move.span):
            return None
        if (
            any(m in self.temporaries for m in self.moves[self.inner :])
            or sum(m.axes == move.axes for m in self.tile) > 1
        ):
            return None
        held = (temporary.expression for own in self.temporaries.values() for temporary in own)
        rest = substitute(stage.term, {e: Number(e.dtype, 0) for e in held if not sparse_accesses(e)})
        is_plain = move.axis is not None and move.axis.coordinate.is_plain
        others = [rest, *(a for a in stage.walked if a.operand.structure and a is not stage.target)]
        is_alone = not move.axes & stage.space.axes_of(*others) and stage.target.operand.structure is None
        return move if is_plain and is_alone else None

    @functools.cached_property
    def runs(self) -> list[LoweredLoop]:
        """The moves that take all the repeats of a coordinate in one step, so that the level below is a real loop."""
        stage, runs = self.stage, []
        whole = (move for move in self.moves if move.loop.variable is move.axis and move not in self.tile)
        walking = {iterator: move for move in whole for iterator in self.walked_by(move)}
        for iterator, below in () if self.temporaries or stage.is_bound else walking.items():
            above = walking.get(iterator.parent) if iterator.parent and gains_by_runs(stage, iterator) else None
            if above and above in self.moves[: self.inner] and above.unroll == 1:
                runs += [] if above.vectorized or below.opens_tasks else [above]
        return runs

    @functools.cached_property
    def ranged(self) -> LoweredLoop | None:
        """A parallel walk that scatters from within other loops. Each task runs those, for its own coordinates."""
        move = next((move for move in self.moves[1:] if move.opens_tasks), None)
        if not (move and move.loop.variable is move.axis and self.scatters) or self.privatised or self.stage.is_bound:
            return None
        found = self.walked_by(move)
        is_packed_outside = any(outer in self.temporaries for outer in self.moves[: self.moves.index(move)])
        return move if len(found) == 1 and found[0].level.is_sorted and not is_packed_outside else None

    @functools.cached_property
    def tabled(self) -> tuple[LevelIterator, LevelIterator] | None:
        """Two levels whose intersection is wanted, where the first keeps its row while the other's keeps changing."""
        stage, space = self.stage, self.stage.space
        for move in () if any(move.opens_tasks for move in self.moves[1:]) else self.moves[1:]:
            pair = sorted(self.walked_by(move), key=lambda iterator: len(space.axes_for(iterator) - self.moves[0].axes))
            if len(pair) != 2 or move.loop.variable is not move.axis:
                continue
            fixed, changing = (space.axes_for(iterator.parent) for iterator in pair)
            is_plain = all(iterator.level.is_contiguous and iterator.level.is_sorted for iterator in pair)
            is_intersection = all(is_driven_by(space, stage.formula, [iterator]) for iterator in pair)
            if is_plain and is_intersection and fixed <= self.moves[0].axes and not changing <= fixed:
                return pair[0], pair[1]
        return None

    @functools.cached_property
    def panels(self) -> LoweredLoop | None:
        """A loop over panels of a summed index, each of which reaches the whole result. The first can overwrite it."""
        stage, space, roles = self.stage, self.stage.space, Roles(self.stage)
        if not self.scatters or self.privatised or stage.is_bound or stage.assembles or stage.shares_target:
            return None
        outer = self.moves[: self.inner]
        others = [move for move in outer if not roles.covers(move)]
        if len(others) != 1 or stage.target.is_scatter or stage.target.operand.structure:
            return None
        (move,), known = others, frozenset().union(*(move.axes for move in outer))
        skips = any(
            iterator.is_sparse and space.axes_for(iterator) <= known for iterator in space.iterators(stage.walked)
        )
        skips |= any(axis.coordinate.base.other is not None for axis in space.axes)
        is_panel = move.axis is move.loop.variable and move.axis.coordinate.divisor > 1 and roles.reduces(move)
        return move if is_panel and not skips and not move.vectorized else None

    def walked_by(self, move: LoweredLoop) -> list[LevelIterator]:
        return walkers(self.stage.space, self.stage.space.iterators(self.stage.walked), move.axis) if move.axis else []

    @property
    def needs_fill(self) -> bool:
        """Whether the loops leave some elements of the result to be set beforehand."""
        stage = self.stage
        if stage.reduction:
            return self.scatters
        own = footprint(stage.target) if stage.target.operand.is_sparse else None
        return not holds(presence(stage.value), lambda access: footprint(access) == own)


class Roles:
    """What each move means for the target."""

    def __init__(self, stage: Stage) -> None:
        self.stage, space = stage, stage.space
        plain = {space.indices.index(s) for s in stage.target.subscripts if isinstance(s, Index)}
        self.addressing = space.axes_of(stage.target)
        self.free = frozenset(axis for axis in space.axes if set(axis.coordinate.base.dimensions) <= plain)

    def is_free(self, move: LoweredLoop) -> bool:
        """Whether different values of its variable reach different elements."""
        return move.axes <= self.free

    def reduces(self, move: LoweredLoop) -> bool:
        return not move.axes & self.addressing

    def walks_target(self, move: LoweredLoop) -> bool:
        relations = self.stage.provenance.positions(move.variable) + ([move.positions] if move.positions else [])
        return all(self.stage.space.chain(r.access)[r.depths[-1]] in self.stage.own_iterators for r in relations)

    def covers(self, move: LoweredLoop) -> bool:
        """Whether it reaches every element exactly once."""
        return self.is_free(move) and self.walks_target(move) and not (move.axis and has_repeats(self.stage, move))

    def can_tile(self, move: LoweredLoop) -> bool:
        """Whether it can be run again by itself, to write an accumulator out."""
        provenance = self.stage.provenance
        if any(isinstance(provenance.maker.get(v), Fusion) for v in provenance.ancestry(move.loop.variable)):
            return False
        repeats = has_repeats(self.stage, move, own=True) and not provenance.positions(move.loop.variable)
        return self.is_free(move) and self.walks_target(move) and not repeats

    def is_private(self, move: LoweredLoop) -> bool:
        """Whether tasks that share its loop out never write the same element."""
        provenance, variable = self.stage.provenance, move.loop.variable
        if not set(provenance.axes(variable)) <= self.free:
            return False
        whole = replace(move, axes=frozenset(provenance.axes(variable)))
        return not (provenance.positions(variable) and has_repeats(self.stage, whole))


def make_plan(stage: Stage) -> Plan:
    moves, roles = expand(stage), Roles(stage)
    check_order(stage, moves)
    assembly = plan_assembly(stage, moves) if stage.assembles else None
    inner = _place_accumulator(stage, moves, roles, assembly)
    for intrinsic in (loop.intrinsic for loop in stage.loops if loop.intrinsic):
        intrinsic.check(stage, moves)
        if assembly or moves[-2].loop.parallel or not roles.can_tile(moves[-2]):
            raise ScheduleError(f"{intrinsic.name} adds to a plain run of the result, in one thread. Use vectorize.")
        inner = min(inner, len(moves) - 2)
    others = [move for move in moves[:inner] if not roles.covers(move)]
    privatised = any(move.opens_tasks and not roles.is_private(move) for move in moves)
    keeps_precision = stage.reduction is not None and stage.reduction.dtype == stage.target.dtype
    in_rounds = keeps_precision and all(
        not m.axis and m.variable is m.loop.variable and roles.reduces(m) for m in others
    )
    scatters = stage.reduction is not None and (
        stage.assembles
        or stage.target.is_scatter
        or privatised
        or stage.shares_target
        or bool(others and not in_rounds)
    )
    outer_formula = stage.coverage if stage.reduction and not scatters else stage.formula
    check_marks(stage, moves, [outer_formula] * inner + [stage.formula] * (len(moves) - inner))
    return Plan(
        stage,
        moves,
        inner,
        tile=tuple(move for move in moves[inner:] if not roles.reduces(move)),
        rounds=tuple(others) if stage.reduction and not scatters else (),
        scatters=scatters,
        privatised=privatised,
        temporaries={
            move: tuple(_plan_temporary(stage, moves, number + 1, expression) for expression in move.loop.temporaries)
            for number, move in enumerate(moves)
            if move.is_last and move.loop.temporaries
        },
        assembly=assembly,
    )


def _place_accumulator(stage: Stage, moves: Sequence[LoweredLoop], roles: Roles, assembly: Assembly | None) -> int:
    """As far out as a small, constant tile allows, or where the schedule asks."""
    earliest = max((number for number, move in enumerate(moves) if move.opens_tasks), default=0)
    if assembly:
        earliest = len(moves) - len(assembly.block)
    asked = [number + 1 for number, move in enumerate(moves) if move.is_last and move.loop.accumulates]
    if asked:
        _check_accumulator(stage, moves, roles, asked[-1], earliest)
        return asked[-1]
    place = len(moves)
    elements = 1.0
    for number in range(len(moves) - 1, earliest - 1, -1) if stage.reduction else ():
        move = moves[number]
        if roles.reduces(move):
            place = number
            continue
        limit = stage.provenance.limit(move.span) if move.span else 1
        elements *= math.inf if limit is None else max(limit, 1)
        if not roles.can_tile(move) or elements > LARGEST_TILE or move.opens_tasks:
            break
    return place


def _check_accumulator(stage: Stage, moves: Sequence[LoweredLoop], roles: Roles, place: int, earliest: int) -> None:
    name = stage.target.operand.name
    if stage.reduction is None:
        raise ScheduleError(f"{name} is not a reduction, so each element is written once already. Cache an input.")
    if place < earliest or any(move.opens_tasks for move in moves[place:]):
        raise ScheduleError(
            f"a temporary for {name} cannot enclose a parallel loop, or those that build its pattern. Move it in."
        )
    for move in moves[place:]:
        if not roles.reduces(move) and not roles.can_tile(move):
            raise ScheduleError(
                f"{move.loop.name!r} does not run over a plain range of {name}'s elements, so no temporary can be "
                f"laid out along it. Cache {name} at {move.loop.name!r} or further in."
            )


def _plan_temporary(stage: Stage, moves: Sequence[LoweredLoop], start: int, expression: Expression) -> Temporary:
    space, provenance = stage.space, stage.provenance
    walked: list[Access] = accesses(expression)
    chosen: list[LoweredLoop] = []
    while True:  # a fused or position loop can only be run with all that it was made from
        needed: set[Axis] = set(space.axes_of(expression))
        for move in chosen:
            needed |= set(provenance.axes(move.loop.variable))
            for relation in provenance.positions(move.loop.variable):
                needed |= space.axes_for(space.chain(relation.access)[relation.depths[-1]])
                walked += [relation.access] * (relation.access not in walked)
        grown = [move for move in moves[start:] if needed & set(provenance.axes(move.loop.variable))]
        if grown == chosen:
            break
        chosen = grown
    iterators = space.iterators(walked)
    for move in chosen:
        for iterator in walkers(space, iterators, move.axis) if move.axis and not move.positions else ():
            if not iterator.level.is_unique:
                raise ScheduleError(
                    f"a coordinate of {iterator.operand.name} may repeat along {move.loop.name!r}, so a temporary for "
                    f"{show(expression, casts=False)} has no place for each entry. Take pos of that loop first."
                )
    return Temporary(expression, tuple(chosen), tuple(walked))


def vector_lanes(stage: Stage, target: Target) -> int:
    """Of a vectorized loop that gathers nothing."""
    widest = max((access.dtype.itemsize for access in stage.walked if access.subscripts), default=1)
    return min(target.lanes(accumulator_dtype(stage.term.dtype).itemsize), 2 * target.lanes(widest))
