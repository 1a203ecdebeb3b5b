"""Row fusion: stages that share a row loop run block by block of rows, in one parallel region.

What only they read is kept in per-task temporaries that hold one block, so it never leaves the cache.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from contextlib import ExitStack

from sparsa import heuristics
from sparsa.backends.cpu.runtime.threads import count_tasks
from sparsa.compiler.loop.loop_expressions import Expression, maximum, minimum, offset
from sparsa.compiler.loop.types import type_of
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.output.dense_output import Writer
from sparsa.compiler.lower.partitioning import estimate_work, in_tasks
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.space import part_format


def write_by_rows(frame: Frame, plans: Sequence[Plan], private: Collection[Operand]) -> None:
    """The outermost loop of each plan is its parallel one, and runs over the rows of its target."""
    builder, writers = frame.builder, [Writer(frame, plan, plan.stage.target.operand in private) for plan in plans]
    leader = max(writers, key=lambda writer: bool(writer.emitter.cursors.iterators))
    row = leader.plan.loops[0]
    work = sum(
        (estimate_work(frame, plan) // len(plans) for plan in plans[1:]), estimate_work(frame, plans[0]) // len(plans)
    )
    tasks = count_tasks(
        work * len(plans), leader.emitter.ranges.extent(row.variable, None), heuristics.TASKS_PER_THREAD
    )

    entries = (math.prod(size.constant or 1 for size in operand.shape[2:]) for operand in private if operand.is_sparse)
    has_tiles = max(entries, default=1) >= heuristics.SMALL_BLOCK**2
    height = heuristics.FUSED_BLOCK_BANDS if has_tiles else heuristics.FUSED_BLOCK_ROWS

    def run_task(point: Point, task: Expression) -> None:
        low, high = point.shares[row.variable]
        with ExitStack() as stack:
            rooms = {}
            for operand in private:
                largest = builder.variable(0, "largest")
                with builder.loop(low, high, height) as first:
                    ends = (
                        _first_position(frame, operand, first),
                        _first_position(frame, operand, minimum(first + height, high)),
                    )
                    builder.assign(largest, maximum(largest, ends[1] - ends[0]))
                rooms[operand] = stack.enter_context(
                    frame.scratch(type_of(operand.dtype), [builder.let(largest)], operand.name)
                )
            with builder.loop(low, high, height, "block") as first:
                rows = first, builder.let(minimum(first + height, high), "last")
                for operand, room in rooms.items():
                    shifted = builder.let(offset(room, -_first_position(frame, operand, first)), operand.name)
                    frame.buffers[operand] = frame.buffers[operand]._replace(values=shifted)
                for writer in writers:
                    with frame.kernel(checks_status=False):
                        data = frame.buffers[writer.stage.target.operand].data
                        writer.run_from(0, Point(shares={writer.plan.loops[0].variable: rows}), data)

    in_tasks(leader.emitter, row, builder.let(tasks, "tasks"), Point(), run_task)


def _first_position(frame: Frame, operand: Operand, row: Expression) -> Expression:
    buffer = frame.buffers[operand]
    if operand.structure is None:
        return row * buffer.strides[0]
    for level, view in zip(part_format(operand, 0).levels[1:], buffer.parts[0].levels[1:]):
        row = level.first_position(view, row)
    return row
