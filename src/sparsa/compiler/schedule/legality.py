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


def level_iterators(space: Space, iterators: Sequence[LevelIterator], axis: Axis) -> list[LevelIterator]:
    """The sparse levels that a loop over this axis goes through, as opposed to searching afterwards."""
    on_axis = (iterator for iterator in iterators if space.is_iterated(iterator, axis))
    found = [iterator for iterator in on_axis if axis not in space.axes_for(iterator.parent)]
    # A level with repeats cannot be merged. It leads, and the others are searched.
    return [iterator for iterator in found if not iterator.level.is_unique] or found


def is_driven_by(space: Space, formula: Presence, iterators: Sequence[LevelIterator]) -> bool:
    """Whether the formula is false wherever all of these levels are absent."""
    return not holds(formula, lambda access: not any(iterator in iterators for iterator in space.chain(access)))


def merges(stage: Stage, loop: LoweredLoop, formula: Presence) -> bool:
    if loop.axis is None or loop.positions:
        return False
    found = level_iterators(stage.space, stage.space.iterators(stage.iterated), loop.axis)
    return len(found) > 1 or (len(found) == 1 and not is_driven_by(stage.space, formula, found))


def gathered(stage: Stage, axis: Axis) -> list[Access]:
    """What a loop over a sparse level reads or writes by the coordinates that it finds."""
    space = stage.space
    found = level_iterators(space, space.iterators(stage.iterated), axis)
    touched = [part for part in evaluated(stage.term) if isinstance(part, Access)] + [stage.target]
    return [a for a in touched if found and axis in space.axes_of(a) and space.chain(a)[-1:] != (found[0],)]


def has_repeats(stage: Stage, loop: LoweredLoop, own: bool = False) -> bool:
    """Whether the loop may meet one coordinate several times, among the target's own entries or another's."""
    iterators = [
        t for t in stage.space.iterators(stage.iterated) if (t in stage.own_iterators) == own and not t.level.is_unique
    ]
    return any(stage.space.axis_at[iterator.coordinate] in loop.axes for iterator in iterators)


def paired_level(stage: Stage, axis: Axis) -> LevelIterator | None:
    """The singleton level under the distinct coordinates of this axis, which gives each of them one partner."""
    for iterator in stage.space.iterators(stage.iterated):
        if iterator.level.is_single and (parent := iterator.parent) and parent.level.is_unique:
            if not parent.level.is_single and stage.space.axis_at.get(parent.coordinate) is axis:
                return iterator
    return None


def gains_by_runs(stage: Stage, iterator: LevelIterator) -> bool:
    """Whether a level has a position for each repeat of the coordinate above, so that its loop could be a row's."""
    parent, space = iterator.parent, stage.space
    if not (iterator.level.is_single and parent and not parent.level.is_unique and not parent.level.has_padding):
        return False
    is_alone = all(iterator in space.chain(access) for access in stage.iterated if access.operand.is_sparse)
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


def check_order(stage: Stage, loops: Sequence[LoweredLoop]) -> None:
    space, bound = stage.space, set[Axis]()
    iterators = space.iterators(stage.iterated)
    if len({iterator.operand.structure for iterator in iterators if not iterator.level.is_unique}) > 1:
        raise CompilerError("two patterns with repeats meet in one stage")
    for loop in loops:
        for relation in stage.provenance.positions(loop.origin.variable) if loop.is_first else ():
            if missing := space.axes_for(space.chain(relation.access)[relation.depths[0]].parent) - bound:
                raise ScheduleError(
                    f"{loop.origin.name!r} counts the entries of {relation.access.operand.name} "
                    f"under {names(missing)}, "
                    f"so it must lie inside every loop over {names(missing)}. To count across them, fuse first and "
                    "take pos of the fused loop."
                )
        if loop.axis is None:
            continue
        for iterator in (iterator for iterator in iterators if space.is_iterated(iterator, loop.axis)):
            if missing := space.axes_for(iterator.parent) - bound - {loop.axis}:
                raise ScheduleError(
                    f"{iterator.operand.name} stores {loop.axis.name!r} in a {iterator.level.keyword} level under "
                    f"{names(missing)}, so its last loop must lie inside every loop over {names(missing)}. Split "
                    f"{loop.axis.name!r} and move only the outer piece, or give {iterator.operand.name} a format that "
                    f"stores {loop.axis.name!r} first."
                )
        bound.add(loop.axis)


def check_marks(stage: Stage, loops: Sequence[LoweredLoop], formulas: Sequence[Presence]) -> None:
    """`formulas` gives the one that drives each loop."""
    parallel = [loop.name for loop in stage.loops if loop.parallel]
    if len(parallel) > 1:
        raise ScheduleError(f"only one loop can be parallel. Fuse {parallel[0]!r} and {parallel[1]!r} first.")
    copies = 1
    for lowered, formula in zip(loops, formulas):
        name = lowered.origin.name
        if (lowered.vectorized or lowered.unroll != 1) and merges(stage, lowered, formula):
            operands = dict.fromkeys(access.operand.name for access in stage.iterated if access.operand.is_sparse)
            raise ScheduleError(
                f"{name!r} merges the coordinates of {' and '.join(operands)}, so each iteration depends on the "
                "last. Unroll or vectorize a loop over a dense dimension instead."
            )
        if lowered.vectorized:
            _check_vector(stage, lowered, loops[loops.index(lowered) + 1 :])
        limit = stage.provenance.limit(lowered.span) if lowered.span else None
        if lowered.unroll == WHOLLY and limit is None:
            raise ScheduleError(
                f"the extent of {name!r} is not a constant. Give unroll a factor, or split or bound {name!r} first."
            )
        copies *= -(-(limit or 1) // (16 if lowered.vectorized else 1)) if lowered.unroll == WHOLLY else lowered.unroll
        if copies > MOST_COPIES:
            raise ScheduleError(
                f"unrolling {name!r} would copy the body over {MOST_COPIES} times. Use a smaller factor."
            )


def _check_vector(stage: Stage, loop: LoweredLoop, inside: Sequence[LoweredLoop]) -> None:
    name, target, own = loop.origin.name, stage.target, stage.space.axes_of(stage.target)
    is_reduction = loop.axes <= own and not stage.assembles and not any(inner.axes & own for inner in inside)
    is_plain = all(m.origin is not loop.origin and not (m.origin.vectorized or m.origin.parallel) for m in inside)
    has_temporaries = any(m.origin.temporaries or m.origin.accumulates or m.origin.prefetches for m in inside)
    if (
        (inside and not (is_reduction and is_plain))
        or has_temporaries
        or loop.origin.temporaries
        or loop.origin.accumulates
    ):
        raise ScheduleError(
            f"{name!r} is vectorized, so no temporary can lie inside it, and no loops but those of a reduction for "
            "each lane. Reorder it to be innermost; of a split, vectorize the inner piece."
        )
    if loop.axes & colliding_axes(stage) or (loop.axes & stage.space.axes_of(target) and has_repeats(stage, loop)):
        raise ScheduleError(
            f"an id or coordinate may repeat along {name!r}, so two lanes could update one element of "
            f"{target.operand.name}. Unroll {name!r} instead."
        )
