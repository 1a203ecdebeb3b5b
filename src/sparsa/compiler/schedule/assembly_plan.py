"""Plans how a stage builds its result's pattern: level by level, in order, by appending."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.provenance import Axis, Cut, Provenance
from sparsa.compiler.schedule.space import level_coordinates, part_format
from sparsa.errors import ScheduleError


@dataclass(frozen=True)
class Assembly:
    """The result has dense levels, then compressed ones, then dense ones again.

    `levels` holds the loops that give the coordinates of each level up to the last compressed one.
    If a reduction encloses that level, its loops include the reduction's, and fill a workspace.
    The `block` loops compute what is stored under one of its coordinates.
    """

    axes: tuple[Axis, ...]
    levels: tuple[tuple[LoweredLoop, ...], ...]
    block: tuple[LoweredLoop, ...]
    has_workspace: bool


def _ascends(provenance: Provenance, loops: Sequence[LoweredLoop]) -> bool:
    """Whether, for each split, all of its outer piece is counted before any of its inner piece."""
    ancestries = [provenance.ancestry(loop.variable) for loop in loops]
    for cut in (relation for relation in provenance.relations if isinstance(relation, Cut)):
        is_inner = [cut.inner in own for own in ancestries if (cut.inner in own) != (cut.outer in own)]
        if is_inner != sorted(is_inner):
            return False
    return not any(loop.single for loop in loops)


def plan_assembly(stage: Stage, loops: Sequence[LoweredLoop]) -> Assembly:
    name, format = stage.target.operand.name, part_format(stage.target.operand, 0)
    axes = tuple(stage.space.axis_at[c] for c in level_coordinates(stage.target, stage.space.indices))
    last = max(depth for depth, level in enumerate(format.levels) if level.stores_coordinates)
    rest, levels = list(loops), []
    has_workspace = False
    for depth, axis in enumerate(axes[: last + 1]):
        end = next(number for number, loop in enumerate(rest) if loop.variable is axis) + 1
        in_order = all(loop.axes == {axis} for loop in rest[:end]) and _ascends(stage.provenance, rest[:end])
        if not in_order and depth == len(axes) - 1 and not any(loop.axes & set(axes[:depth]) for loop in rest):
            has_workspace, end = True, len(rest)
        elif not in_order:
            order = ", ".join(repr(axis.name) for axis in axes[: last + 1])
            raise ScheduleError(
                f"the pattern of {name} is built in storage order, so the loops over {order} must come first, in that "
                "order, with the outer piece of a split before the inner. Or ask for format='dense'."
            )
        levels.append(tuple(rest[:end]))
        rest = rest[end:]
    for loop in loops:
        if loop.vectorized and loop not in rest:
            raise ScheduleError(
                f"{loop.origin.name!r} adds entries to {name} one by one. Vectorize a loop under its sparse levels."
            )
        alone = stage.provenance.axes(loop.origin.variable) == axes[:1]
        if loop.opens_tasks and not (loop is loops[0] and alone and not (has_workspace and last == 0)):
            raise ScheduleError(
                f"each task builds a separate run of the pattern of {name}, so only an outermost loop over "
                f"{axes[0].name!r} alone can be parallel. Or ask for format='dense'."
            )
    return Assembly(axes, tuple(levels), tuple(rest), has_workspace)
