"""Schedules a graph's nodes for a GPU, and joins the stages whose rows one group of threads can run in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparsa.backends.cuda.default_schedules import Scheduled, balanced_schedule, default_schedule, shared_terms_schedule
from sparsa.backends.cuda.gpu_plan import DevicePlan, plan_device
from sparsa.backends.cuda.merge_sort import Selection
from sparsa.backends.llvm.target import Target
from sparsa.compiler.graph.bags import Bags
from sparsa.compiler.graph.graph_printer import format_node
from sparsa.compiler.graph.nodes import BoundsCheck, Compute, HostCallback, Node, Scan, View
from sparsa.compiler.graph.passes.split_conversions import PermuteValues
from sparsa.compiler.graph.table_nodes import CatchUp, PartitionIds, ReadRows, RowSums, Update
from sparsa.compiler.lower.entry_point import Result
from sparsa.compiler.notation.expressions import Index, Operand, Structure, accesses
from sparsa.compiler.row_fusion import has_epilogue, initial_stage, row_dimension, separate_epilogue
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.provenance import Cut
from sparsa.compiler.schedule.schedule import Schedule, apply_steps
from sparsa.errors import ScheduleError


class Staged(NamedTuple):
    """A node's schedule and plan; one of each for every part of a composite."""

    node: Compute
    schedules: tuple[Schedule, ...]
    plans: tuple[DevicePlan, ...]

    @property
    def result(self) -> Result:
        return Result(tuple(plan.plan for plan in self.plans), self.schedules, self.node.source, not self.node.schedule)


@dataclass(frozen=True, eq=False)
class Kernel:
    """The `alternative` kernels run in its place if rows would share the work badly.

    The `cause` is the pattern that may have a very long row, or the summed index that may far outnumber the rows.
    """

    stages: tuple[Staged, ...]
    alternative: tuple[Kernel, ...] = ()
    cause: Structure | Index | None = None

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(operand for stage in self.stages for operand in stage.node.operands)


Unscheduled = (
    View | BoundsCheck | Bags | PermuteValues | Selection | PartitionIds | RowSums | Update | CatchUp | ReadRows
)
Work = Kernel | Unscheduled


def plan_kernels(nodes: Sequence[Node], measured: set[Structure | None], target: Target) -> list[Work]:
    """Python knows the lengths of the rows of the `measured` patterns."""
    planned: list[Work] = []
    for node in nodes:
        if isinstance(node, Compute) and not node.assembles:
            for stage in _staged(node, target):
                last = planned[-1] if planned else None
                if isinstance(last, Kernel) and (joined := _joined(last, stage, target)):
                    planned[-1] = joined
                else:
                    planned.append(_with_alternative(stage, measured, target))
        elif isinstance(node, Unscheduled):
            planned.append(node)
        else:
            raise ScheduleError(f'{format_node(node)} has no GPU schedule: {_reason(node)}. Run it after to("cpu").')
    return planned


def _reason(node: Node) -> str:
    if isinstance(node, Compute):
        return "it builds a new pattern"
    if isinstance(node, HostCallback):
        return "Python would have to read values that are on the device"
    return "scan runs only on a CPU" if isinstance(node, Scan) else "it runs only on a CPU"


def _staged(node: Compute, target: Target) -> Iterator[Staged]:
    stages = [initial_stage(node, part) for part in range(len(node.orders))]
    schedules, plans = zip(
        *(
            default_schedule(stage, target)
            if node.schedule is None
            else (node.schedule, apply_steps(node.schedule, stage, plan_device))
            for stage in stages
        )
    )
    if any(plan.plan.scatters for plan in plans) and has_epilogue(stages[0]):
        for piece in separate_epilogue(node, stages[0]):
            yield from _staged(piece, target)
    else:
        yield Staged(node, schedules, plans)


def _with_alternative(stage: Staged, measured: set[Structure | None], target: Target) -> Kernel:
    first = stage.plans[0].plan.stage
    iterators = [iterator for iterator in first.space.iterators(first.walked) if iterator.is_sparse]
    terms = [
        n
        for n, axis in enumerate(first.space.axes)
        if axis not in first.space.axes_of(first.target) and not axis.extent
    ]
    if _row(stage) and len(iterators) == 1 and (iterators[0].depth, iterators[0].level.keyword) == (1, "compressed"):
        if (structure := iterators[0].operand.structure) in measured:
            return Kernel((stage,), _rescheduled(stage.node, lambda s: balanced_schedule(s, target), target), structure)
    elif _row(stage) and terms and not iterators:
        other = _rescheduled(stage.node, lambda s: shared_terms_schedule(s, target, s.space.axes[terms[0]]), target)
        return Kernel((stage,), other, first.space.indices[first.space.axes[terms[0]].coordinate.base.dimension])
    return Kernel((stage,))


def _rescheduled(node: Compute, rule: Callable[[Stage], Scheduled | None], target: Target) -> tuple[Kernel, ...]:
    stage = initial_stage(node)
    found, rest = rule(stage), list[Compute]()
    if found and found[1].plan.scatters and has_epilogue(stage):
        node, *rest = separate_epilogue(node, stage)
        found = rule(initial_stage(node))
    if found is None:
        return ()
    later = (staged for piece in rest for staged in _staged(piece, target))
    return tuple(Kernel((staged,)) for staged in (Staged(node, found[:1], found[1:]), *later))


def _row(stage: Staged) -> Index | None:
    """The index of the result's rows, if the default schedule gives each to one group, which writes all of it."""
    device, node = stage.plans[0], stage.node
    plan, dimension = device.plan, row_dimension(node.result)
    if len(stage.plans) > 1 or node.schedule is not None or plan.needs_fill or device.matrix or dimension is None:
        return None
    row, cut = node.target.indices[dimension], plan.stage.provenance.maker.get(plan.moves[0].variable)
    is_mapped = [device.bound.get(axis) for axis in ("block", "warp")] == list(plan.moves[:2])
    is_row = isinstance(cut, Cut) and {cut.whole} == plan.stage.space.axes_of(row)
    return row if is_mapped and is_row and all(axis.coordinate.is_plain for axis in plan.moves[0].axes) else None


def _joined(kernel: Kernel, stage: Staged, target: Target) -> Kernel | None:
    """Work on one pattern is joined, as long as each stage reads the earlier ones only in its own row."""
    stages, row, first = (*kernel.stages, stage), _row(stage), _row(kernel.stages[0])
    if row is None or first is None or row.extent.root is not first.extent.root:
        return None
    made = {member.node.result for member in kernel.stages}
    reads = [access for access in accesses(stage.node.value) if access.operand in made]
    patterns = [{operand.structure for operand in member.node.operands if operand.is_sparse} for member in stages]
    if not set.intersection(*patterns) or any(a.subscripts[row_dimension(a.operand) or 0] is not row for a in reads):
        return None
    lanes = max(member.plans[0].team.lanes for member in stages)
    again = [default_schedule(initial_stage(member.node), target, lanes) for member in stages]
    stages = tuple(Staged(member.node, found[:1], found[1:]) for member, found in zip(stages, again))
    teams = {plan.team for _, plan in again}
    agree = len({team.groups for team in teams}) == 1 and {team.lanes for team in teams} <= {1, lanes}
    is_idle = any(plan.team.lanes < lanes and plan.plan.temporaries for _, plan in again)
    return Kernel(stages) if reads and agree and not is_idle and all(map(_row, stages)) else None
