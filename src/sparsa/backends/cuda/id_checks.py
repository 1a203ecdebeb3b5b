"""The nodes that can fail on a GPU: checks of ids, offsets and convergence, and substitution. Python waits for each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from sparsa.backends.cpu.runtime.failures import (
    BAD_ID,
    BAD_OFFSETS,
    MOST_POSITIONS,
    NOT_CONVERGED,
    SINGULAR,
    STATUS_WORDS,
)
from sparsa.backends.cuda.launch_frame import DeviceFrame
from sparsa.compiler.graph.assertions import Assert
from sparsa.compiler.graph.grouping import Bags
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.graph.substitution import Substitute
from sparsa.compiler.loop import device
from sparsa.compiler.loop.loop_expressions import (
    ONE,
    Expression,
    Load,
    Value,
    as_index,
    cast,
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
from sparsa.compiler.lower.sweeps import Sweep
from sparsa.compiler.notation.expressions import children
from sparsa.compiler.schedule.space import Space

_SOUND = 2**63 - 1

# For a place: whether it is at fault, and the cause and details to report if so.
Inspection = Callable[[Expression], tuple[Expression, Sequence[Value]]]


@contextmanager
def first_fault(frame: DeviceFrame, report: Callable[[Expression], None]) -> Iterator[Callable[[Expression], None]]:
    """The block's kernels note faulty places. Python then waits, and reports the least, whichever was found first."""
    builder, least = frame.builder, frame.allocate(INDEX, [1], "least")
    frame.fill(least, ONE, _SOUND)
    yield lambda place: builder.evaluate(device.atomic_minimum(least, place))
    with builder.when(not_equal(first := builder.let(least[0], "first"), _SOUND)):
        report(first)
    frame.release(least)


def _check(frame: DeviceFrame, count: Expression, inspect: Inspection) -> None:
    def report(place: Expression) -> None:
        status = frame.allocate(INDEX, [STATUS_WORDS], "status")
        with frame.launch("report", ONE, 1):
            for number, word in enumerate(words := inspect(place)[1]):
                frame.builder.store(status, number, word)
        frame.status.fail(*(status[number] for number in range(len(words))))
        frame.disown(status)

    with first_fault(frame, report) as note, frame.each("check", count) as place:
        with frame.builder.when(inspect(place)[0]):
            note(place)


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
    builder, given, (*extents, count) = frame.builder, frame.buffers[node.offsets], frame.shape(node.result)
    offsets, bags = allocate_bags(frame, node), product(extents)

    def inspect(bag: Expression) -> tuple[Expression, Sequence[Value]]:
        offset = builder.let(as_index(given.data[bag * given.strides[0]]), "offset")
        before = builder.let(as_index(Load(given.data.type.element, given.data, (bag - 1) * given.strides[0], bag > 0)))
        builder.store(offsets, bag, offset)
        is_bad = (
            (offset < before) | (offset > select(equal(bag, 0), 0, count)) | equal(bag, bags) & not_equal(offset, count)
        )
        return is_bad, [BAD_OFFSETS, bag, offset, before, count, int(node.offsets.dtype.kind == "u")]

    _check(frame, bags + 1, inspect)


def check_convergence(frame: DeviceFrame, node: Assert) -> None:
    flag, *details = (frame.buffers[operand].data for operand in (node.gives_up, *node.counts, *node.norms))
    with frame.builder.when(flag[0]):
        frame.status.fail(NOT_CONVERGED, *(cast(detail, INDEX.pointer)[0] for detail in details))
    frame.copy(frame.allocate_array(node.result), flag, ONE)


def substitute(frame: DeviceFrame, node: Substitute) -> None:
    """A thread takes a column of the right-hand side, through all the rows."""
    frame.copy(frame.allocate_array(node.result), frame.buffers[node.b].data, frame.value_count(node.b))
    with first_fault(frame, lambda row: frame.status.fail(SINGULAR, row)) as note:
        with frame.each("substitute", product(frame.shape(node.b)[1:])) as column:
            Sweep(frame, node, column, column + 1, note).run()
