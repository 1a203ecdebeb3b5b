"""Checks on the order and marks of a stage's loops. Planning runs them, so lowering never has to refuse."""

from __future__ import annotations

from collections.abc import Sequence

from sparsa.compiler.notation.expressions import Access, Previous, evaluated, free_indices, stride_of, subexpressions
from sparsa.compiler.notation.presence import Presence, holds
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.nest import WHOLLY, Stage
from sparsa.compiler.schedule.provenance import Axis
from sparsa.compiler.schedule.space import LevelIterator, Space
from sparsa.errors import CompilerError, ScheduleError

MOST_COPIES = 256  # of the innermost body, made by unrolling


def names(axes: frozenset[Axis] | set[Axis]) -> str:
    return " and ".join(sorted(repr(axis.name) for axis in axes))


def walkers(space: Space, iterators: Sequence[LevelIterator], axis: Axis) -> list[LevelIterator]:
    """The sparse levels that a loop over this axis goes through, as opposed to searching afterwards."""
    on_axis = (iterator for iterator in iterators if space.is_walked(iterator, axis))
    found = [iterator for iterator in on_axis if axis not in space.axes_for(iterator.parent)]
    # A level with repeats cannot be merged. It leads, and the others are searched.
    return [iterator for iterator in found if not iterator.level.is_unique] or found


def is_driven_by(space: Space, formula: Presence, iterators: Sequence[LevelIterator]) -> bool:
    """Whether the formula is false wherever all of these levels are absent."""
    return not holds(formula, lambda access: not any(iterator in iterators for iterator in space.chain(access)))


def merges(stage: Stage, move: LoweredLoop, formula: Presence) -> bool:
    if move.axis is None or move.positions:
        return False
    found = walkers(stage.space, stage.space.iterators(stage.walked), move.axis)
    return len(found) > 1 or (len(found) == 1 and not is_driven_by(stage.space, formula, found))


def gathered(stage: Stage, axis: Axis) -> list[Access]:
    """What a walk of a sparse level reads or writes by the coordinates that it finds."""
    space = stage.space
    found = walkers(space, space.iterators(stage.walked), axis)
    touched = [part for part in evaluated(stage.term) if isinstance(part, Access)] + [stage.target]
    return [a for a in touched if found and axis in space.axes_of(a) and space.chain(a)[-1:] != (found[0],)]


def has_repeats(stage: Stage, move: LoweredLoop, own: bool = False) -> bool:
    """Whether the move may meet one coordinate several times, among the target's own entries or another's."""
    iterators = [
        t for t in stage.space.iterators(stage.walked) if (t in stage.own_iterators) == own and not t.level.is_unique
    ]
    return any(stage.space.axis_at[iterator.coordinate] in move.axes for iterator in iterators)


def gains_by_runs(stage: Stage, iterator: LevelIterator) -> bool:
    """Whether a level has one slot for each repeat of the coordinate above, and a loop over those could be a row's."""
    parent, space = iterator.parent, stage.space
    if not (iterator.level.is_single and parent and not parent.level.is_unique and not parent.level.has_padding):
        return False
    is_alone = all(iterator in space.chain(access) for access in stage.walked if access.operand.is_sparse)
    is_summed = space.axis_at.get(iterator.coordinate) not in space.axes_of(stage.target)
    return (
        is_alone and parent.level.is_sorted and not stage.assembles and (is_summed or iterator in stage.own_iterators)
    )


def carried_axes(stage: Stage) -> frozenset[Axis]:
    """The axes along which an element of the result depends on the one before."""
    return stage.space.axes_of(*(node for node in subexpressions(stage.value) if isinstance(node, Previous)))


def colliding_axes(stage: Stage) -> frozenset[Axis]:
    """The axes along which two steps may scatter to the same element of the target."""
    subscripts = stage.target.subscripts
    indices = (i for i in free_indices(*subscripts) if not any(stride_of(subscript, i) for subscript in subscripts))
    return stage.space.axes_of(*indices)


def check_order(stage: Stage, moves: Sequence[LoweredLoop]) -> None:
    space, bound = stage.space, set[Axis]()
    iterators = space.iterators(stage.walked)
    if len({iterator.operand.structure for iterator in iterators if not iterator.level.is_unique}) > 1:
        raise CompilerError("two patterns with repeats meet in one stage")
    for move in moves:
        for relation in stage.provenance.positions(move.loop.variable) if move.is_first else ():
            if missing := space.axes_for(space.chain(relation.access)[relation.depths[0]].parent) - bound:
                raise ScheduleError(
                    f"{move.loop.name!r} counts the entries of {relation.access.operand.name} under {names(missing)}, "
                    f"so it must lie inside every loop over {names(missing)}. To count across them, fuse first and "
                    "take pos of the fused loop."
                )
        if move.axis is None:
            continue
        for iterator in (iterator for iterator in iterators if space.is_walked(iterator, move.axis)):
            if missing := space.axes_for(iterator.parent) - bound - {move.axis}:
                raise ScheduleError(
                    f"{iterator.operand.name} stores {move.axis.name!r} in a {iterator.level.keyword} level under "
                    f"{names(missing)}, so its last loop must lie inside every loop over {names(missing)}. Split "
                    f"{move.axis.name!r} and move only the outer piece, or give {iterator.operand.name} a format that "
                    f"stores {move.axis.name!r} first."
                )
        bound.add(move.axis)


def check_marks(stage: Stage, moves: Sequence[LoweredLoop], formulas: Sequence[Presence]) -> None:
    """`formulas` gives the one that drives each move."""
    parallel = [loop.name for loop in stage.loops if loop.parallel]
    if len(parallel) > 1:
        raise ScheduleError(f"only one loop can be parallel. Fuse {parallel[0]!r} and {parallel[1]!r} first.")
    copies = 1
    for move, formula in zip(moves, formulas):
        name = move.loop.name
        if (move.vectorized or move.unroll != 1) and merges(stage, move, formula):
            operands = dict.fromkeys(access.operand.name for access in stage.walked if access.operand.is_sparse)
            raise ScheduleError(
                f"{name!r} merges the coordinates of {' and '.join(operands)}, so each iteration depends on the "
                "last. Unroll or vectorize a loop over a dense dimension instead."
            )
        if move.vectorized:
            _check_vector(stage, move, moves[moves.index(move) + 1 :])
        limit = stage.provenance.limit(move.span) if move.span else None
        if move.unroll == WHOLLY and limit is None:
            raise ScheduleError(
                f"the extent of {name!r} is not a constant. Give unroll a factor, or split or bound {name!r} first."
            )
        copies *= -(-(limit or 1) // (16 if move.vectorized else 1)) if move.unroll == WHOLLY else move.unroll
        if copies > MOST_COPIES:
            raise ScheduleError(
                f"unrolling {name!r} would copy the body over {MOST_COPIES} times. Use a smaller factor."
            )


def _check_vector(stage: Stage, move: LoweredLoop, inside: Sequence[LoweredLoop]) -> None:
    name, target, own = move.loop.name, stage.target, stage.space.axes_of(stage.target)
    is_reduction = move.axes <= own and not stage.assembles and not any(inner.axes & own for inner in inside)
    is_plain = all(m.loop is not move.loop and not (m.loop.vectorized or m.loop.parallel) for m in inside)
    has_temporaries = any(m.loop.temporaries or m.loop.accumulates or m.loop.prefetches for m in inside)
    if (
        (inside and not (is_reduction and is_plain))
        or has_temporaries
        or move.loop.temporaries
        or move.loop.accumulates
    ):
        raise ScheduleError(
            f"{name!r} is vectorized, so no temporary can lie inside it, and no loops but those of a reduction for "
            "each lane. Reorder it to be innermost; of a split, vectorize the inner piece."
        )
    if move.axes & colliding_axes(stage) or (move.axes & stage.space.axes_of(target) and has_repeats(stage, move)):
        raise ScheduleError(
            f"an id or coordinate may repeat along {name!r}, so two lanes could update one element of "
            f"{target.operand.name}. Unroll {name!r} instead."
        )
