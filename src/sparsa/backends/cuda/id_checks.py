"""Checks ids and offsets on the device, before any kernel relies on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sparsa.backends.cpu.runtime.failures import BAD_ID, BAD_OFFSETS, MOST_POSITIONS, STATUS_WORDS
from sparsa.backends.cuda.launch_frame import SOUND, Check, DeviceFrame
from sparsa.compiler.graph.grouping import Bags
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.loop import device
from sparsa.compiler.loop.loop_expressions import (
    ONE,
    Expression,
    Load,
    Value,
    as_index,
    equal,
    not_equal,
    product,
    select,
)
from sparsa.compiler.loop.types import INDEX
from sparsa.compiler.lower.built_patterns import allocate_bags
from sparsa.compiler.lower.evaluation import Evaluator, checked_id
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.notation.expressions import children
from sparsa.compiler.schedule.space import Space

# For a place: whether it is at fault, and the cause and details to report if so.
Inspection = Callable[[Expression], tuple[Expression, Sequence[Value]]]


def _check(frame: DeviceFrame, count: Expression, inspect: Inspection) -> None:
    """The first faulty place is the one reported, whichever thread finds its own first."""
    builder, status = frame.builder, frame.allocate(INDEX, [STATUS_WORDS], "status")
    frame.fill(status, as_index(STATUS_WORDS), SOUND)
    with frame.each("check", count) as place:
        with builder.when(inspect(place)[0]):
            builder.evaluate(device.atomic_minimum(status, place))

    def report() -> None:
        with frame.launch("report", ONE, 1):
            for number, word in enumerate(inspect(builder.let(status[0], "first"))[1]):
                builder.store(status, 1 + number, word)

    frame.steps.append(Check(status, frame.recorded(report)))
    frame.release(status)


def check_range(frame: DeviceFrame, node: BoundsCheck) -> None:
    builder, size, cursors = frame.builder, frame.size(node.size), Cursors(frame, Space(node.indices, ()), ())
    is_unsigned = any(part.dtype == "uint64" for part in children(node.subscript)[:1])

    def inspect(place: Expression) -> tuple[Expression, Sequence[Value]]:
        position = []
        for extent in cursors.shape[:0:-1]:
            position.append(builder.let(place % extent, "index"))
            place = builder.let(place // extent, "rest")
        position = [place, *position[::-1]][: len(node.indices)]
        id, is_bad = checked_id(Evaluator(frame, cursors, Point(indices=dict(enumerate(position)))), node)
        position = position[:MOST_POSITIONS]
        return is_bad, [BAD_ID, id, int(is_unsigned), size, len(position), *position]

    _check(frame, product(cursors.shape), inspect)


def check_offsets(frame: DeviceFrame, node: Bags) -> None:
    """Kernels iterate over a widened copy."""
    builder, given, (bags, count) = frame.builder, frame.buffers[node.offsets], frame.shape(node.result)
    offsets = allocate_bags(frame, node)

    def inspect(bag: Expression) -> tuple[Expression, Sequence[Value]]:
        offset = builder.let(as_index(given.data[bag * given.strides[0]]), "offset")
        before = builder.let(as_index(Load(given.data.type.element, given.data, (bag - 1) * given.strides[0], bag > 0)))
        builder.store(offsets, bag, offset)
        is_bad = (
            (offset < before) | (offset > select(equal(bag, 0), 0, count)) | equal(bag, bags) & not_equal(offset, count)
        )
        return is_bad, [BAD_OFFSETS, bag, offset, before, count, int(node.offsets.dtype.kind == "u")]

    _check(frame, bags + 1, inspect)
