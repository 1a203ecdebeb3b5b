"""Turns Compute nodes into scheduled kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sparsa.codegen.target import Target
from sparsa.formats.format import parts_of
from sparsa.graph.nodes import Compute
from sparsa.lower.program import Kernel
from sparsa.notation.expressions import Access, sparse_accesses, substitute
from sparsa.notation.presence import masked, presence
from sparsa.schedule.defaults import default_schedule
from sparsa.schedule.nest import Loop, Stage
from sparsa.schedule.schedule import Schedule, apply_schedule
from sparsa.schedule.space import Space, level_coordinates, make_axis


def initial_stage(node: Compute, part: int = 0) -> Stage:
    order = node.orders[part]
    axes = tuple(make_axis(coordinate, order, node.indices) for coordinate in order)
    names = [axis.name for axis in axes]
    axes = tuple(replace(a, name=f"{a.name}{n}") if a.name in names[:n] else a for n, a in enumerate(axes))
    loops = tuple(Loop(axis.name, axis) for axis in axes)
    return Stage(node.target, node.value, Space(node.indices, axes, part), loops, assembles=node.assembles)


def schedule_nodes(nodes: Sequence[Compute], target: Target) -> Iterator[tuple[list[Schedule], Kernel]]:
    """Each kernel, with the schedule of each of its stages."""
    for node in nodes:
        stages = [initial_stage(node, part) for part in range(len(node.orders))]
        schedules = [default_schedule(stage, target) if node.schedule is None else node.schedule for stage in stages]
        plans = tuple(map(apply_schedule, schedules, stages))
        if any(plan.scatters for plan in plans) and _has_finish(stages[0]):
            yield from schedule_nodes(_separate_finish(node, stages[0]), target)
        else:
            yield schedules, Kernel(plans, node.source)


def _has_finish(stage: Stage) -> bool:
    assert stage.reduction is not None
    return stage.value not in (stage.reduction, masked(presence(stage.value), stage.reduction))


def _separate_finish(node: Compute, stage: Stage) -> list[Compute]:
    """When partial results are folded into memory, whatever follows the reduction needs a pass of its own."""
    assert stage.reduction is not None
    total = Access(replace(node.result, dtype=stage.reduction.dtype), node.target.subscripts)
    indices = node.target.indices
    orders = tuple(
        tuple(level_coordinates(total, indices, part)) for part in range(len(parts_of(total.operand.format)))
    )
    first = replace(node, target=total, value=masked(node.source, stage.reduction) if node.source else stage.reduction)
    finish = substitute(node.value, {stage.reduction: total})
    # A mask may mention a summed index. The total has the same pattern, and does not.
    finish = substitute(finish, {a: total for a in sparse_accesses(finish) if not set(a.indices) <= set(indices)})
    return [first, Compute(node.target, finish, indices, orders, node.source)]
