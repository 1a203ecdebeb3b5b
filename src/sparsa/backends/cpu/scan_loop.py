"""Lowers a loop over a run of kernels. Steps allocate nothing whose size is known beforehand.

Each carry has two buffers that take turns, slices are read in place, and stacked outputs are written in place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sparsa import heuristics
from sparsa.backends.cpu.runtime.calling_convention import Caller
from sparsa.backends.cpu.runtime.failures import UNEVEN_STACK, is_null
from sparsa.compiler.graph.nodes import Scan
from sparsa.compiler.loop.loop_expressions import (
    Constant,
    Expression,
    Symbol,
    as_index,
    call,
    equal,
    minimum,
    not_equal,
    offset,
    product,
    select,
)
from sparsa.compiler.loop.types import ADDRESS, type_of
from sparsa.compiler.lower.binding import Binder
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.notation.expressions import Operand

_MANY = 1 << 30  # counts are capped at this, so that their product cannot overflow


class Temporary(NamedTuple):
    """A result of the body, which lives from launch `first` to launch `last`."""

    operand: Operand
    shape: tuple[Expression, ...]
    first: int
    last: int


def repeat(
    caller: Caller,
    binder: Binder,
    loop: Scan,
    temporaries: Sequence[Temporary],
    work: Expression,
    run_step: Callable[[], None],
) -> None:
    """`work` is about how many elements a step touches."""
    frame, outputs = binder.frame, loop.body.outputs
    builder, count, steps = frame.builder, len(loop.carries), frame.size(loop.steps)
    buffers, places = dict(frame.buffers), dict(frame.places)
    reserved = _reserve(frame, temporaries)
    turns = [[_allocate(frame, link.outer) for _ in range(2)] for link in loop.carries]
    stacks = [_Stack(binder, *pair) for pair in zip(loop.results[count:], outputs[count:])]
    caller.leave_if_failed()
    work = builder.let(minimum(work, _MANY), "work")
    caller.detach_for(minimum(steps, _MANY) * (work + 16))
    for link, (first, _) in zip(loop.carries, turns):
        _copy(frame, first, frame.buffers[link.outer].data, link.outer)

    def turn(pair: Sequence[Expression], step: Expression) -> Expression:
        return builder.let(select(equal(step & 1, 0), *pair), "carry")

    period = builder.let(select(work < heuristics.SMALL_STEP, heuristics.SMALL_STEPS_BETWEEN_SIGNALS - 1, 0), "period")
    taken = builder.variable(0, "taken")
    with builder.loop(0, steps, name="step") as step, binder.size_scope():
        for link, pair in zip(loop.carries, turns):
            if link.stops:
                builder.leave(not_equal(as_index(turn(pair, step)[0]), 0))
        builder.assign(taken, step + 1)
        with builder.when(equal(step & period, 0)):
            caller.poll()
        row = builder.let(steps - 1 - step if loop.reverse else step, "row")
        for link, pair, output in zip(loop.carries, turns, outputs):
            frame.buffers[link.inner] = Buffer(turn(pair, step), frame.packed_strides(link.outer))
            frame.places[output] = turn(pair, step + 1)
        for link in loop.slices:
            data, strides = frame.buffers[link.outer].data, frame.packed_strides(link.outer)
            frame.buffers[link.inner] = Buffer(builder.let(offset(data, row * strides[0]), "slice"), strides[1:])
        for stack in stacks:
            stack.before_step(row)
        outside = list(frame.owned)
        run_step()
        for stack in stacks:
            stack.after_step(step, row, steps)
        for buffer in [buffer for buffer in frame.owned if not any(buffer is other for other in outside)]:
            frame.release(buffer)
        builder.leave(~frame.status.ok)

    frame.buffers, frame.places = buffers, places
    for result, pair in zip(loop.results, turns):
        last, other = turn(pair, taken), turn(pair, taken + 1)
        frame.status.release(other)
        frame.owned = [last, *(buffer for buffer in frame.owned if not any(buffer is own for own in pair))]
        frame.buffers[result] = Buffer(last, frame.packed_strides(result))
    for buffer in reserved:
        frame.release(buffer)
    for stack in stacks:
        stack.finish()


def _allocate(frame: Frame, operand: Operand) -> Expression:
    return frame.allocate(type_of(operand.dtype), frame.shape(operand), operand.name)


def _copy(frame: Frame, target: Expression, source: Expression, like: Operand) -> None:
    frame.builder.evaluate(call("memcpy", ADDRESS, target, source, frame.value_count(like) * like.dtype.itemsize))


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
    """A stacked output. If a step works out its shape, from a pattern, the first step allocates it."""

    def __init__(self, binder: Binder, result: Operand, output: Operand) -> None:
        frame = binder.frame
        self.binder, self.frame, self.result, self.output = binder, frame, result, output
        self.late = {size: frame.builder.variable(0, "size") for size in output.shape if not frame.knows(size)}
        if self.late:
            self.data: Expression = frame.builder.variable(Constant(type_of(result.dtype).pointer, 0), result.name)
            frame.owned.append(self.data)
        else:
            self.data = _allocate(frame, result)

    def _slice(self, row: Expression) -> Expression:
        return self.frame.builder.let(offset(self.data, row * product(self.frame.shape(self.output))), "stacked")

    def before_step(self, row: Expression) -> None:
        if not self.late:
            self.frame.places[self.output] = self._slice(row)

    def after_step(self, step: Expression, row: Expression, steps: Expression) -> None:
        frame, builder = self.frame, self.frame.builder
        if not self.late:
            return
        with builder.when(equal(step, 0)):
            self._make_room([steps, *frame.shape(self.output)])
            for size, variable in self.late.items():
                builder.assign(variable, frame.size(size))
        for size, variable in self.late.items():
            with builder.when(~equal(variable, frame.size(size))):
                frame.status.fail(UNEVEN_STACK, variable, frame.size(size))
        self.binder.leave_if_failed()
        _copy(frame, self._slice(row), frame.buffers[self.output].data, self.output)

    def _make_room(self, shape: Sequence[Expression]) -> None:
        assert isinstance(self.data, Symbol)
        self.frame.builder.assign(self.data, self.frame.status.allocate(self.data.type.element, shape, "stack"))

    def finish(self) -> None:
        frame = self.frame
        if self.late:
            with frame.builder.when(is_null(self.data)):  # there were no steps
                self._make_room([])
            self.binder.leave_if_failed()
        for size, variable in self.late.items():
            self.binder.bind_size(size, frame.builder.let(variable, "size"))
        frame.buffers[self.result] = Buffer(self.data, frame.packed_strides(self.result))
