"""Copies a dense operand to aligned memory, if a sparse level gathers each of its rows many times.

NumPy does not align arrays to cache lines, so each row lies on one more line than it needs, and every gather fetches
that line too. An operand that fits the shared cache needs far more gathers: its copy must cross from core to core.
"""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from sparsa.backends.cpu.runtime.failures import is_null
from sparsa.compiler.loop.loop_expressions import NULL, Expression, cast, equal, not_equal, select
from sparsa.compiler.loop.types import INDEX
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.partitioning import for_each_element
from sparsa.compiler.lower.prefetch_policy import prefetches
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.schedule.plan import Plan

LARGE_BYTES, _MOST_BYTES = 32 << 20, 256 << 20
_GATHERS_FOR_EACH_LINE = 2  # a gather saves one line, and the copy moves each line twice
_PICKS_FOR_EACH_CACHED_LINE, _PICKS_FOR_EACH_ROW = 24, 40


@contextmanager
def realigned(frame: Frame, plans: Sequence[Plan], written: Collection[Operand]) -> Iterator[None]:
    gathers = _picks(frame, plans)
    originals = {operand: frame.buffers[operand] for operand in gathers if operand not in written}
    copies = [_copy(frame, operand, gathers[operand]) for operand in originals]
    yield
    frame.buffers.update(originals)
    for copy in copies:
        frame.status.release(copy)


def _picks(frame: Frame, plans: Sequence[Plan]) -> dict[Operand, Expression]:
    """How many rows are gathered from each operand. The loops that gather are those that may prefetch."""
    gathers: dict[Operand, Expression] = {}
    for wanted, level in (found for plan in plans for found in prefetches(frame, plan)):
        operand = wanted.access.operand
        if level and operand.strides == "packed" and len(operand.shape) > 1 and _may_be_lines(frame, operand):
            gathers[operand] = level.size + gathers.get(operand, 0)
    return gathers


def _may_be_lines(frame: Frame, operand: Operand) -> bool:
    """Whether its rows could be whole lines of numbers."""
    sizes = [operand.shape[dimension].constant or frame.target.line_bytes for dimension in operand.order[1:]]
    return operand.dtype.kind != "b" and math.prod(sizes) * operand.dtype.itemsize % frame.target.line_bytes == 0


def _copy(frame: Frame, operand: Operand, gathers: Expression) -> Expression:
    """Null if it would not pay."""
    builder, buffer, line = frame.builder, frame.buffers[operand], frame.target.line_bytes
    element, count = buffer.data.type.element, builder.let(frame.slots(operand), "count")
    size, row = count * element.size, buffer.strides[operand.order[0]] * element.size
    straddles = equal(row & line - 1, 0) & not_equal(cast(buffer.data, INDEX) & line - 1, 0)
    copy = builder.variable(cast(NULL, buffer.data.type), "aligned")
    is_large = builder.let(size > LARGE_BYTES, "is_large")
    pays = gathers * line > select(is_large, _GATHERS_FOR_EACH_LINE, _PICKS_FOR_EACH_CACHED_LINE) * size
    if frame.target.splits_slowly:  # then a gather saves a load for each of its lines
        pays |= gathers * row > _PICKS_FOR_EACH_ROW * size
    with builder.when(straddles & pays & (size <= _MOST_BYTES)):
        room = frame.status.allocate(element, [count], "aligned")

        def move(at: Expression) -> None:
            store = functools.partial(builder.store, room, at, builder.let(buffer.data[at]))
            builder.branch(is_large, lambda: store(streams=True), store)

        with builder.when(~is_null(room)):
            for_each_element(frame, element, count, move)
        builder.assign(copy, room)
    frame.buffers[operand] = buffer._replace(values=builder.let(select(is_null(copy), buffer.data, copy), operand.name))
    return builder.let(copy, "aligned")
