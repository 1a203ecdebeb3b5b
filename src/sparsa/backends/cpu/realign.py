"""Copies a dense operand to aligned memory, if a sparse level gathers each of its rows many times.

NumPy does not align arrays to cache lines, so each row lies on one more line than it needs, and every gather fetches
that line too. An operand in main memory is copied once. One that fits the shared cache is copied by each thread for
itself, since lines that another core has just written can take longer to fetch than the whole kernel.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sparsa import heuristics
from sparsa.backends.cpu.runtime.failures import is_null
from sparsa.backends.cpu.runtime.threads import team_size
from sparsa.compiler.loop.loop_expressions import NULL, ZERO, Expression, cast, equal, not_equal, select
from sparsa.compiler.loop.types import INDEX
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.partitioning import for_each_element
from sparsa.compiler.lower.rotated_rows import is_aligned
from sparsa.compiler.schedule.sequence import Realignment


@contextmanager
def realigned(frame: Frame, planned: Sequence[Realignment]) -> Iterator[None]:
    planned = [own for own in planned if not is_aligned(frame, own.operand)]
    originals = {own.operand: frame.buffers[own.operand] for own in planned}
    rooms = [_make_room(frame, own) for own in planned]
    yield
    frame.buffers.update(originals)
    frame.rooms_for_copies.clear()
    for room in rooms:
        frame.status.release(room)


def _make_room(frame: Frame, planned: Realignment) -> Expression:
    """Allocates the copies, and fills a shared one. Null if they would not pay."""
    operand, builder, line = planned.operand, frame.builder, frame.target.line_bytes
    buffer, gathers = frame.buffers[operand], sum((frame.level(*level).size for level in planned.levels), ZERO)
    element, count = buffer.data.type.element, builder.let(frame.value_count(operand), "count")
    size, row = count * element.size, buffer.strides[operand.order[0]] * element.size
    straddles = equal(row & line - 1, 0) & not_equal(cast(buffer.data, INDEX) & line - 1, 0)
    cached = int(frame.target.shared_cache_bytes * heuristics.CACHES_TO_REALIGN_EAGERLY)
    is_shared, null = builder.let(size > cached, "is_shared"), cast(NULL, buffer.data.type)
    copies = builder.let(select(is_shared, 1, team_size()), "copies")
    least = select(is_shared, heuristics.GATHERS_TO_REALIGN_A_LINE, heuristics.GATHERS_TO_REALIGN_A_CACHED_LINE)
    pays = (gathers * line > least * size * copies) & (size * copies <= heuristics.MOST_REALIGNED_BYTES)
    aligned = builder.variable(null, "aligned")
    with builder.when(straddles & pays & (is_shared | planned.by_threads)):
        builder.assign(aligned, frame.status.allocate(element, [copies, count], "aligned"))
    room = builder.let(aligned, "aligned")
    is_filled = builder.let(is_shared & ~is_null(room), "is_filled")
    with builder.when(is_filled):
        for_each_element(frame, element, count, lambda at: builder.store(room, at, buffer.data[at], streams=True))
    frame.buffers[operand] = buffer._replace(values=builder.let(select(is_filled, room, buffer.data), operand.name))
    if planned.by_threads:
        frame.rooms_for_copies[operand] = builder.let(select(is_shared, null, room), "room")
    return room
