"""Row fusion: stages that share a row loop run block by block of rows, in one parallel region.

What only they read is kept in per-task temporaries that hold one block, so it never leaves the cache. Online stages
take each row in pieces, so their temporaries stay small however long a row is.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from sparsa import heuristics
from sparsa.compiler.loop.loop_expressions import Expression, as_index, maximum, minimum, offset, product
from sparsa.compiler.loop.types import type_of
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.output.dense_output import Writer
from sparsa.compiler.lower.partitioning import estimate_work, in_tasks, share_work
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.schedule.sequence import Nest
from sparsa.compiler.schedule.space import part_format


def write_by_rows(frame: Frame, nest: Nest) -> None:
    """The outermost loop of each plan is its parallel one, and runs over the rows of its target."""
    builder, plans, private = frame.builder, nest.plans, nest.private
    writers = [Writer(frame, plan, plan.stage.target.operand in private) for plan in plans]
    leader = max(writers, key=lambda writer: bool(writer.emitter.cursors.iterators))
    row = leader.plan.loops[0]
    work = sum(
        (estimate_work(frame, plan) // len(plans) for plan in plans[1:]), estimate_work(frame, plans[0]) // len(plans)
    )
    rows = leader.emitter.ranges.extent(row.variable, None)
    tasks = share_work(frame, work * len(plans), rows, heuristics.TASKS_PER_THREAD)

    entries = (math.prod(size.constant or 1 for size in operand.shape[2:]) for operand in private if operand.is_sparse)
    has_tiles = max(entries, default=1) >= heuristics.SMALL_BLOCK**2
    height = 1 if nest.online else heuristics.FUSED_BLOCK_BANDS if has_tiles else heuristics.FUSED_BLOCK_ROWS

    def run_task(point: Point, task: Expression) -> None:
        low, high = point.shares[row.variable]
        with ExitStack() as stack:
            rooms = {}
            for operand in private:
                if nest.online and operand.structure:
                    size = product([heuristics.ONLINE_TILES, *frame.shape(operand)[2:]])
                else:
                    size = _largest_block(frame, operand, low, high, height)
                rooms[operand] = stack.enter_context(frame.scratch(type_of(operand.dtype), [size], operand.name))
            with builder.loop(low, high, height, "block") as first:
                block = _Block(frame, rooms, first, builder.let(minimum(first + height, high), "last"))
                if nest.online:
                    block.run_online(nest, writers)
                else:
                    block.run(writers)

    in_tasks(leader.emitter, row, tasks, Point(), run_task)


class _Block(NamedTuple):
    """The rows from `first` up to `last`. The `rooms` hold their part of each private result."""

    frame: Frame
    rooms: Mapping[Operand, Expression]
    first: Expression
    last: Expression

    def run(self, writers: Iterable[Writer]) -> None:
        frame = self.frame
        for operand, room in self.rooms.items():
            shifted = frame.builder.let(offset(room, -_first_position(frame, operand, self.first)), operand.name)
            frame.buffers[operand] = frame.buffers[operand]._replace(values=shifted)
        for writer in writers:
            with frame.kernel(checks_status=False):
                rows = {writer.plan.loops[0].variable: (self.first, self.last)}
                writer.run_from(0, Point(shares=rows), frame.buffers[writer.stage.target.operand].data)

    def run_online(self, nest: Nest, writers: Sequence[Writer]) -> None:
        """For one row. Its online stages are shown offsets by which it has only the entries of one piece."""
        frame, builder, stages = self.frame, self.frame.builder, dict(zip(nest.stages, writers))
        after = nest.stages[nest.stages.index(nest.online[-1]) + 1 :]
        self.run(writer for stage, writer in stages.items() if stage not in (*nest.online, *after))
        whole = {o: frame.buffers[o] for o in (*nest.operands, *nest.results) if o.structure}
        offsets = frame.part(next(iter(whole)), 0).levels[1].offsets
        start, stop = (builder.let(as_index(offsets[row])) for row in (self.first, self.last))
        bounds = builder.local(offsets.type.element, 2, "piece")
        with builder.loop(start, maximum(stop, start + 1), heuristics.ONLINE_TILES, "piece") as piece:
            with builder.when(piece > start):
                for carry in (stage for stage in nest.stages if stage.carries):
                    self._copy_row(carry.result, carry.carries or carry.result)
            builder.store(bounds, 0, piece)
            builder.store(bounds, 1, minimum(piece + heuristics.ONLINE_TILES, stop))
            shown = builder.let(offset(bounds, -self.first), "offsets")
            for operand, buffer in whole.items():
                rows, entries, *within = buffer.parts[0].levels
                part = buffer.parts[0]._replace(levels=(rows, entries._replace(offsets=shown), *within))
                frame.buffers[operand] = buffer._replace(parts=(part,))
            self.run(stages[stage] for stage in nest.online)
        frame.buffers.update(whole)
        self.run(stages[stage] for stage in after)

    def _copy_row(self, target: Operand, source: Operand) -> None:
        buffers = [self.frame.buffers[operand] for operand in (target, source)]
        into, out_of = (offset(buffer.data, self.first * buffer.strides[0]) for buffer in buffers)
        self.frame.builder.copy_bytes(into, out_of, buffers[0].strides[0] * target.dtype.itemsize)


def _largest_block(frame: Frame, operand: Operand, low: Expression, high: Expression, height: int) -> Expression:
    builder = frame.builder
    largest = builder.variable(0, "largest")
    with builder.loop(low, high, height) as first:
        start, stop = (_first_position(frame, operand, row) for row in (first, minimum(first + height, high)))
        builder.assign(largest, maximum(largest, stop - start))
    return builder.let(largest)


def _first_position(frame: Frame, operand: Operand, row: Expression) -> Expression:
    buffer = frame.buffers[operand]
    if operand.structure is None:
        return row * buffer.strides[0]
    for level, view in zip(part_format(operand, 0).levels[1:], buffer.parts[0].levels[1:]):
        row = level.first_position(view, row)
    return row
