"""Lowers loops and branches over runs of kernels, for any backend.

A loop's steps allocate nothing whose size is known beforehand. A dense carry has two buffers that take turns, or
one that is updated. Slices are read, and stacks written, in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from sparsa import heuristics
from sparsa.backends.cpu.runtime.calling_convention import Caller
from sparsa.backends.cpu.runtime.failures import UNEVEN_STACK
from sparsa.compiler.graph.nodes import Cond, Link, Scan
from sparsa.compiler.graph.passes.carry_updates import Overwrite
from sparsa.compiler.graph.passes.slicing import Reserve
from sparsa.compiler.graph.views import View
from sparsa.compiler.loop.loop_expressions import (
    ZERO,
    Expression,
    as_index,
    equal,
    minimum,
    not_equal,
    select,
)
from sparsa.compiler.loop.types import type_of
from sparsa.compiler.lower.binding import Binder
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.lower.slots import GrowingStack, Slot, hand_over, read_slice
from sparsa.compiler.lower.step_emitter import result_layout
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.schedule.sequence import Nest
from sparsa.compiler.scheduling import Step

_ENDLESS = 1 << 62
_MANY = 1 << 30  # counts are capped at this, so that their product cannot overflow


class Temporary(NamedTuple):
    """A result of the body, which lives from launch `first` to launch `last`."""

    operand: Operand
    shape: tuple[Expression, ...]
    first: int
    last: int


def repeat(
    binder: Binder,
    loop: Scan,
    body: Sequence[Step],
    run_step: Callable[[], None],
    caller: Caller | None = None,
    work: Expression = ZERO,
) -> None:
    """Native code polls its `caller` for signals, as often as suits the `work`: about the elements of a step."""
    frame, outputs = binder.frame, loop.body.outputs
    builder, count = frame.builder, len(loop.carries)
    steps = as_index(_ENDLESS) if loop.stop else frame.size(loop.steps)
    places = dict(frame.places)
    updates = [step.target for step in body if isinstance(step, Overwrite)]
    placed = {*outputs, *updates, *(piece for step in body if isinstance(step, Reserve) for piece in step.slices)}
    reserved = _reserve(frame, [own for own in _temporaries(frame, body) if own.operand not in placed])
    ends = dict(zip(loop.carries, outputs))
    slots = {link: Slot(frame, link.outer) for link in ends if link.outer.is_sparse}
    turns = {
        link: [_allocate(frame, link.outer) for _ in range(1 if end in updates else 2)]
        for link, end in ends.items()
        if link not in slots
    }
    hand_over(frame, [*slots.values()], [link.outer for link in slots], list(frame.owned))
    stacks = [_Stack(binder, loop, *pair) for pair in zip(loop.results[count:], outputs[count:])]
    binder.leave_if_failed()
    work = builder.let(_MANY if slots else minimum(work, _MANY), "work")  # a pattern may grow to any size
    if caller:
        caller.detach_for(minimum(steps, _MANY) * (work + 16))
    for link, (first, *_) in turns.items():
        _copy(frame, first, frame.buffers[link.outer].data, link.outer)

    def turn(link: Link, step: Expression) -> Expression:
        return builder.let(select(equal(step & 1, 0), turns[link][0], turns[link][-1]), "carry")

    period = builder.let(select(work < heuristics.SMALL_STEP, heuristics.SMALL_STEPS_BETWEEN_SIGNALS - 1, 0), "period")
    taken = builder.variable(0, "taken")
    with builder.loop(0, steps, name="step") as step:
        if loop.stop:
            builder.leave(not_equal(as_index(turn(loop.stop, step)[0]), 0))
        builder.assign(taken, step + 1)
        if caller:
            with builder.when(equal(step & period, 0)):
                caller.poll()
        with _scope(binder) as outside:
            row = builder.let(steps - 1 - step if loop.reverse else step, "row")
            for link in turns:
                frame.buffers[link.inner] = Buffer(turn(link, step), frame.packed_strides(link.outer))
                frame.places[ends[link]] = turn(link, step + 1)
            for link, slot in slots.items():
                slot.read(link.inner)
            for link in loop.slices:
                read_slice(frame, link.outer, row, link.inner)
            for stack in stacks:
                stack.before_step(row)
            binder.derive_sizes(after_work=False)
            run_step()
            for stack in stacks:
                stack.after_step(step)
            hand_over(frame, [*slots.values()], [ends[link] for link in slots], outside)
        builder.leave(~frame.status.ok)

    frame.places = places
    for link, result in zip(loop.carries, loop.results):
        if link in slots:
            slots[link].read(result, takes=True)
            continue
        last = turn(link, taken)
        if len(turns[link]) > 1:
            frame.status.release(turn(link, taken + 1))
        frame.owned = [last, *(buffer for buffer in frame.owned if not any(buffer is own for own in turns[link]))]
        frame.buffers[result] = Buffer(last, frame.packed_strides(result))
    for buffer in reserved:
        frame.release(buffer)
    if loop.stop and stacks:
        binder.bind_size(loop.steps, builder.let(taken, "steps"))
    for stack in stacks:
        stack.finish()


def branch(binder: Binder, node: Cond, run_branch: Callable[[int], None]) -> None:
    frame, builder = binder.frame, binder.frame.builder
    binder.leave_if_failed()
    slots = [Slot(frame, result) for result in node.results]
    late = {size: builder.variable(0, "size") for r in node.results for size in r.shape if not frame.knows(size)}

    def run(number: int) -> None:
        with _scope(binder) as outside:
            run_branch(number)
            hand_over(frame, slots, node.branches[number].outputs, outside)
            for size, variable in late.items():
                builder.assign(variable, frame.size(size))

    builder.branch(not_equal(as_index(frame.buffers[node.predicate].data[0]), 0), lambda: run(0), lambda: run(1))
    for size, variable in late.items():
        binder.bind_size(size, builder.let(variable, "size"))
    for slot, result in zip(slots, node.results):
        slot.read(result, takes=True)


@contextmanager
def _scope(binder: Binder) -> Iterator[list[Expression]]:
    """What a block allocates is released at its end, and what it learns is forgotten. Gives what was owned before."""
    frame = binder.frame
    buffers, outside = dict(frame.buffers), list(frame.owned)
    with binder.size_scope():
        yield outside
    for buffer in [buffer for buffer in frame.owned if not any(buffer is other for other in outside)]:
        frame.release(buffer)
    frame.buffers = buffers


def _allocate(frame: Frame, operand: Operand) -> Expression:
    return frame.allocate(type_of(operand.dtype), frame.shape(operand), operand.name)


def _copy(frame: Frame, target: Expression, source: Expression, like: Operand) -> None:
    frame.builder.copy_bytes(target, source, frame.value_count(like) * like.dtype.itemsize)


def _temporaries(frame: Frame, steps: Sequence[Step]) -> Iterator[Temporary]:
    """The results of a loop's body whose sizes are known before the loop."""
    last: dict[Operand, int] = {}
    for number, step in reversed(list(enumerate(steps))):
        until = last.get(step.result, number) if isinstance(step, View) else number
        last.update({operand: max(until, last.get(operand, 0)) for operand in step.operands})
    for number, step in enumerate(steps):
        for stage in step.stages if isinstance(step, Nest) else ():
            operand, is_shared = stage.result, stage.source and stage.source.operand in frame.buffers
            if (operand.structure is None or is_shared) and frame.knows(*operand.shape):
                if isinstance(step, Nest) and operand not in step.private:
                    yield Temporary(operand, result_layout(frame, stage)[1], number, last.get(operand, number))


def _reserve(frame: Frame, temporaries: Sequence[Temporary]) -> list[Expression]:
    """Temporaries of one type and shape share a buffer, unless they live at the same time."""
    users: list[Temporary] = []
    reserved: list[Expression] = []
    for new in temporaries:
        kind = new.operand.dtype, new.shape
        free = next(
            (n for n, old in enumerate(users) if old.last < new.first and (old.operand.dtype, old.shape) == kind), None
        )
        if free is None:
            free = len(users)
            users.append(new)
            reserved.append(frame.allocate(type_of(new.operand.dtype), new.shape, new.operand.name))
        users[free], frame.places[new.operand] = new, reserved[free]
    return reserved


class _Stack:
    """A stacked output. It is written in place, or else grows, if only the steps can tell its size."""

    def __init__(self, binder: Binder, loop: Scan, result: Operand, output: Operand) -> None:
        frame = binder.frame
        self.binder, self.frame, self.loop, self.result, self.output = binder, frame, loop, result, output
        self.late = {size: frame.builder.variable(0, "size") for size in output.shape if not frame.knows(size)}
        self.growing = GrowingStack(frame, result) if self.late or loop.stop or output.is_sparse else None
        if not self.growing:
            frame.allocate_array(result)

    def before_step(self, row: Expression) -> None:
        if not self.growing:
            read_slice(self.frame, self.result, row, self.output)
            self.frame.places[self.output] = self.frame.buffers.pop(self.output).data

    def after_step(self, step: Expression) -> None:
        frame, builder = self.frame, self.frame.builder
        for size, variable in self.late.items():
            with builder.when((step > 0) & ~equal(variable, frame.size(size))):
                frame.status.fail(UNEVEN_STACK, variable, frame.size(size))
            builder.assign(variable, frame.size(size))
        if self.growing:
            self.growing.append(self.output)

    def finish(self) -> None:
        frame, result = self.frame, self.result
        if not self.growing:
            return
        self.binder.leave_if_failed()
        for size, variable in self.late.items():
            self.binder.bind_size(size, frame.builder.let(variable, "size"))
        self.growing.read(result, takes=True)
        if self.loop.reverse:  # it has grown in the order of the steps
            turned, steps = GrowingStack(frame, result), frame.size(self.loop.steps)
            with frame.builder.loop(0, steps, name="row") as row, _scope(self.binder):
                read_slice(frame, result, steps - 1 - row, self.output)
                turned.append(self.output)
            for array in frame.buffers[result].arrays:
                if any(array is own for own in frame.owned):
                    frame.release(array)
            turned.read(result, takes=True)
