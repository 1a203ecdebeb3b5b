"""Run-time decisions about the dense operands whose rows a loop picks, and which it may prefetch.

They are branches, so one kernel serves every size and pattern.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from sparsa.loop.expressions import FALSE, NULL, Expression, as_index, cast, equal, not_equal, select, unary
from sparsa.loop.types import INDEX
from sparsa.lower.cursors import Cursors
from sparsa.lower.frame import Frame
from sparsa.lower.tasks import for_each_element
from sparsa.notation.expressions import Operand
from sparsa.runtime.failures import is_null
from sparsa.schedule.legality import walkers
from sparsa.schedule.plan import Plan
from sparsa.schedule.space import Track

ALWAYS_PREFETCH = False  # lets small inputs reach the prefetching code, for checking it
_CACHES_TO_OUTGROW = 2
_CACHES_TO_OUTGROW_FOR_SHORT_ROWS = 16  # out-of-order execution alone keeps enough single lines in flight
_CACHES_TO_OUTGROW_IN_ORDER = 8
_SAMPLES, _SAMPLE_GAP = 16, 8
_READS_TO_REALIGN = 32  # of each row


@contextmanager
def picked_operands(frame: Frame, plan: Plan, written: Collection[Operand] = ()) -> Iterator[None]:
    builder, stage = frame.builder, plan.stage
    cursors, before = Cursors(frame, stage.space, stage.walked), dict(frame.buffers)
    copies = []
    for move in plan.moves:
        for wanted in move.loop.prefetches if move.is_last and move.axis else ():
            assert move.axis is not None
            operand, tracks = wanted.access.operand, walkers(stage.space, cursors.tracks, move.axis)
            size = builder.let(frame.slots(operand) * operand.dtype.itemsize, "bytes")
            row = frame.size(operand.shape[operand.order[-1]]) * operand.dtype.itemsize
            caches = select(row > frame.target.line_bytes, _CACHES_TO_OUTGROW, _CACHES_TO_OUTGROW_FOR_SHORT_ROWS)
            caches = caches if tracks or wanted.access.is_scatter else as_index(_CACHES_TO_OUTGROW_IN_ORDER)
            is_worth = builder.variable(size > caches * frame.target.cache_bytes, "prefetches")
            if tracks:
                with builder.when(is_worth & (not wanted.access.is_scatter)):
                    builder.assign(is_worth, _jumps_far(frame, cursors, tracks[0], row))
                is_input = operand not in (stage.target.operand, *written) and frame.buffers[operand] is before[operand]
                if is_input and operand.strides == "packed" and len(operand.shape) > 1:
                    copies.append(_realign(frame, operand, cursors.view(tracks[0]).size * row, size, row))
            frame.prefetching[wanted] = builder.let(is_worth | ALWAYS_PREFETCH, "prefetches")
    yield
    frame.buffers.update({operand: before[operand] for operand in before if operand not in written})
    for copy in copies:
        frame.status.release(copy)


def _jumps_far(frame: Frame, cursors: Cursors, track: Track, row: Expression) -> Expression:
    """Samples the pattern. In a banded one, the rows are in the cache already and prefetches only cost."""
    builder, view = frame.builder, cursors.view(track)
    far, is_far = builder.variable(0, "far"), builder.variable(FALSE, "is_far")
    with builder.when(view.size > _SAMPLE_GAP):
        with builder.loop(0, _SAMPLES) as sample:
            place = builder.let((view.size - _SAMPLE_GAP) // _SAMPLES * sample, "place")
            jump = as_index(view.coordinates[place + _SAMPLE_GAP]) - as_index(view.coordinates[place])
            builder.assign(far, far + as_index(unary("absolute", jump) * row > frame.target.cache_bytes // 2))
        builder.assign(is_far, far * 4 >= _SAMPLES)
    return is_far


def _realign(frame: Frame, operand: Operand, read: Expression, size: Expression, row: Expression) -> Expression:
    """Copies an operand whose rows straddle cache lines to where they do not, if each is read many times."""
    builder, buffer, line = frame.builder, frame.buffers[operand], frame.target.line_bytes
    element, count = buffer.data.type.element, frame.slots(operand)
    would_gain = equal(row & line - 1, 0) & not_equal(cast(buffer.data, INDEX) & line - 1, 0)
    copy = builder.variable(cast(NULL, buffer.data.type), "aligned")
    with builder.when(would_gain & (read > _READS_TO_REALIGN * size) & (size < 32 * frame.target.cache_bytes)):
        room = frame.status.allocate(element, [count], "aligned")
        with builder.when(~is_null(room)):
            for_each_element(frame, element, count, lambda place: builder.store(room, place, buffer.data[place]))
        builder.assign(copy, room)
    frame.buffers[operand] = buffer._replace(values=builder.let(select(is_null(copy), buffer.data, copy), operand.name))
    return builder.let(copy, "aligned")
