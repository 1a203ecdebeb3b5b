"""Copies a dense operand to aligned memory, if a sparse level gathers each of its rows many times.

NumPy does not align arrays to cache lines, so each row lies on one more line than it needs, and every gather fetches
that line too. An operand that fits the shared cache needs far more gathers: its copy must cross from core to core.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sparsa import heuristics
from sparsa.backends.cpu.runtime.failures import is_null
from sparsa.compiler.loop.loop_expressions import NULL, ZERO, Expression, cast, equal, not_equal, select
from sparsa.compiler.loop.types import INDEX
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.partitioning import for_each_element
from sparsa.compiler.lower.rotated_rows import is_aligned
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.schedule.sequence import Realignment


@contextmanager
def realigned(frame: Frame, planned: Sequence[Realignment]) -> Iterator[None]:
    planned = [own for own in planned if not is_aligned(frame, own.operand)]
    originals = {operand: frame.buffers[operand] for operand, _ in planned}
    copies = [_copy(frame, operand, sum((frame.level(*level).size for level in own), ZERO)) for operand, own in planned]
    yield
    frame.buffers.update(originals)
    for copy in copies:
        frame.status.release(copy)


def _copy(frame: Frame, operand: Operand, gathers: Expression) -> Expression:
    """Null if it would not pay."""
    builder, buffer, line = frame.builder, frame.buffers[operand], frame.target.line_bytes
    element, count = buffer.data.type.element, builder.let(frame.value_count(operand), "count")
    size, row = count * element.size, buffer.strides[operand.order[0]] * element.size
    straddles = equal(row & line - 1, 0) & not_equal(cast(buffer.data, INDEX) & line - 1, 0)
    copy = builder.variable(cast(NULL, buffer.data.type), "aligned")
    is_large = builder.let(
        size > int(frame.target.shared_cache_bytes * heuristics.CACHES_TO_REALIGN_EAGERLY), "is_large"
    )
    pays = (
        gathers * line
        > select(is_large, heuristics.GATHERS_TO_REALIGN_A_LINE, heuristics.GATHERS_TO_REALIGN_A_CACHED_LINE) * size
    )
    with builder.when(straddles & pays & (size <= heuristics.MOST_REALIGNED_BYTES)):
        room = frame.status.allocate(element, [count], "aligned")

        def move(at: Expression) -> None:
            store = functools.partial(builder.store, room, at, builder.let(buffer.data[at]))
            builder.branch(is_large, lambda: store(streams=True), store)

        with builder.when(~is_null(room)):
            for_each_element(frame, element, count, move)
        builder.assign(copy, room)
    frame.buffers[operand] = buffer._replace(values=builder.let(select(is_null(copy), buffer.data, copy), operand.name))
    return builder.let(copy, "aligned")
