"""Gives a graph's tasks the schedules that tuning chose for them on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from sparsa.backends.cuda.gpu_plan import plan_device
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.tasks import Task, letter
from sparsa.compiler.planner import Call
from sparsa.compiler.records.log import read_log
from sparsa.compiler.row_fusion import initial_stage
from sparsa.compiler.schedule.schedule import Schedule, apply_steps, with_operand_names
from sparsa.errors import ScheduleError

Choose = Callable[[Task], Schedule | None]  # which calls the operands by their letters; None for the default


def recorded_schedule(call: Call, processor: str, task: Task) -> Schedule | None:
    """The fastest in the nearest record, and of those the latest."""
    if not (records := [record for record in read_log().by_task.get(task.key, ()) if record.processor == processor]):
        return None
    situation, fixed = call.situation(task, 1), [index.extent.constant is not None for index in task.node.indices]
    near = {record: gap for record in records[::-1] if (gap := record.distance(situation, fixed)) is not None}
    options = min(near, key=near.__getitem__).options if near else ()
    return min(options, key=lambda option: option.seconds).choice.schedule if options else None


def apply_choice(graph: Graph, task: Task, schedule: Schedule | None) -> bool:
    """A schedule that this release does not accept is passed over."""
    if schedule is None:
        return False
    schedule = with_operand_names(schedule, {letter(n): operand.name for n, operand in enumerate(task.operands)})
    try:
        apply_steps(schedule, initial_stage(task.node), plan_device)
    except ScheduleError:
        return False
    graph.nodes[graph.nodes.index(task.original)] = replace(task.node, schedule=schedule, is_planned=True)
    return True
