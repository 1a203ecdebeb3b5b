"""Checks on the order and marks of a stage's loops. Planning runs them, so lowering never has to refuse."""

from __future__ import annotations

from collections.abc import Sequence

from sparsa.errors import CompilerError, ScheduleError
from sparsa.notation.expressions import Access, Previous, evaluated, free_indices, stride_of, subexpressions
from sparsa.notation.presence import Presence, holds
from sparsa.schedule.moves import Move
from sparsa.schedule.nest import WHOLLY, Stage
from sparsa.schedule.provenance import Axis
from sparsa.schedule.space import Space, Track

MOST_COPIES = 256  # of the innermost body, made by unrolling


def names(axes: frozenset[Axis] | set[Axis]) -> str:
    return " and ".join(sorted(repr(axis.name) for axis in axes))


def walkers(space: Space, tracks: Sequence[Track], axis: Axis) -> list[Track]:
    """The sparse levels that a loop over this axis goes through, as opposed to searching afterwards."""
    on_axis = (track for track in tracks if space.is_walked(track, axis))
    found = [track for track in on_axis if axis not in space.axes_for(track.parent)]
    # A level with repeats cannot be merged. It leads, and the others are searched.
    return [track for track in found if not track.level.is_unique] or found


def is_driven_by(space: Space, formula: Presence, tracks: Sequence[Track]) -> bool:
    """Whether the formula is false wherever all of these levels are absent."""
    return not holds(formula, lambda access: not any(track in tracks for track in space.chain(access)))


def merges(stage: Stage, move: Move, formula: Presence) -> bool:
    if move.axis is None or move.positions:
        return False
    found = walkers(stage.space, stage.space.tracks(stage.walked), move.axis)
    return len(found) > 1 or (len(found) == 1 and not is_driven_by(stage.space, formula, found))


def gathered(stage: Stage, axis: Axis) -> list[Access]:
    """What a walk of a sparse level reads or writes by the coordinates that it finds."""
    space = stage.space
    found = walkers(space, space.tracks(stage.walked), axis)
    touched = [part for part in evaluated(stage.term) if isinstance(part, Access)] + [stage.target]
    return [a for a in touched if found and axis in space.axes_of(a) and space.chain(a)[-1:] != (found[0],)]


def has_repeats(stage: Stage, move: Move, own: bool = False) -> bool:
    """Whether the move may meet one coordinate several times, among the target's own entries or another's."""
    tracks = [t for t in stage.space.tracks(stage.walked) if (t in stage.own_tracks) == own and not t.level.is_unique]
    return any(stage.space.axis_at[track.coordinate] in move.axes for track in tracks)


def gains_by_runs(stage: Stage, track: Track) -> bool:
    """Whether a level has one slot for each repeat of the coordinate above, and a loop over those could be a row's."""
    parent, space = track.parent, stage.space
    if not (track.level.is_single and parent and not parent.level.is_unique and not parent.level.has_blanks):
        return False
    is_alone = all(track in space.chain(access) for access in stage.walked if access.operand.is_sparse)
    is_summed = space.axis_at.get(track.coordinate) not in space.axes_of(stage.target)
    return is_alone and parent.level.is_sorted and not stage.assembles and (is_summed or track in stage.own_tracks)


def carried_axes(stage: Stage) -> frozenset[Axis]:
    """The axes along which an element of the result depends on the one before."""
    return stage.space.axes_of(*(node for node in subexpressions(stage.value) if isinstance(node, Previous)))


def colliding_axes(stage: Stage) -> frozenset[Axis]:
    """The axes along which two steps may scatter to the same element of the target."""
    subscripts = stage.target.subscripts
    indices = (i for i in free_indices(*subscripts) if not any(stride_of(subscript, i) for subscript in subscripts))
    return stage.space.axes_of(*indices)


def check_order(stage: Stage, moves: Sequence[Move]) -> None:
    space, bound = stage.space, set[Axis]()
    tracks = space.tracks(stage.walked)
    if len({track.operand.structure for track in tracks if not track.level.is_unique}) > 1:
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
        for track in (track for track in tracks if space.is_walked(track, move.axis)):
            if missing := space.axes_for(track.parent) - bound - {move.axis}:
                raise ScheduleError(
                    f"{track.operand.name} stores {move.axis.name!r} in a {track.level.keyword} level under "
                    f"{names(missing)}, so its last loop must lie inside every loop over {names(missing)}. Split "
                    f"{move.axis.name!r} and move only the outer piece, or give {track.operand.name} a format that "
                    f"stores {move.axis.name!r} first."
                )
        bound.add(move.axis)


def check_marks(stage: Stage, moves: Sequence[Move], formulas: Sequence[Presence]) -> None:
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


def _check_vector(stage: Stage, move: Move, inside: Sequence[Move]) -> None:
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
