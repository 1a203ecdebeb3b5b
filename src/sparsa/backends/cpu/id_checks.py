"""Checks ids and offsets before any kernel relies on them, so that hot loops need no checks and cannot fail."""

from __future__ import annotations

from dataclasses import replace

from sparsa.backends.cpu.runtime.failures import BAD_ID, BAD_OFFSETS, MOST_POSITIONS, NOT_CONVERGED
from sparsa.compiler.formats.coordinates import Base, Coordinate
from sparsa.compiler.graph.assertions import Assert
from sparsa.compiler.graph.grouping import Bags
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.graph.views import is_packed
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    ZERO,
    Expression,
    as_index,
    equal,
    load_padded,
    maximum,
    not_equal,
    product,
    reinterpret,
    select,
)
from sparsa.compiler.loop.types import INDEX
from sparsa.compiler.lower.built_patterns import allocate_bags
from sparsa.compiler.lower.evaluation import Evaluator, checked_id
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.notation import expressions as notation
from sparsa.compiler.notation.presence import ALWAYS
from sparsa.compiler.schedule.lowered_loops import expand
from sparsa.compiler.schedule.nest import Loop, Stage
from sparsa.compiler.schedule.space import Space, make_axis


class _Flags:
    """For each lane of a vector loop, whether a condition has held in it."""

    def __init__(self, builder: Builder, lanes: int) -> None:
        self.builder, self.lanes, self.flags = builder, lanes, builder.local(INDEX, lanes, "bad")
        with builder.lanes(lanes) as lane:
            builder.store(self.flags, lane, 0)

    def note(self, point: Point, condition: Expression) -> None:
        seen = load_padded(self.flags, ZERO if point.way is None else point.way)
        self.builder.store(self.flags, seen.index, seen | as_index(condition), padded=True)

    def any(self) -> Expression:
        return not_equal(sum((self.flags[lane] for lane in range(self.lanes)), ZERO), 0)


def check_range(frame: Frame, check: BoundsCheck) -> None:
    """A vector pass says whether any id is bad. Only then does a second one find the first."""
    builder, indices = frame.builder, check.indices
    axes = tuple(make_axis(Coordinate(Base(number)), (), indices) for number in range(len(indices)))
    loops = tuple(Loop(axis.name, axis, vectorized=axis is axes[-1]) for axis in axes)
    nowhere = notation.Access(notation.array_operand("", check.subscript.dtype, ()), ())
    stage = Stage(nowhere, check.subscript, Space(indices, axes), loops)
    emitter, lowered_loops, size = (
        LoopEmitter(frame, stage, stage.iterated, ALWAYS),
        expand(stage),
        frame.size(check.size),
    )
    lanes = emitter.shape(lowered_loops[-1]).lanes if lowered_loops else 1

    def id_at(point: Point) -> tuple[Expression, Expression]:
        return checked_id(Evaluator(frame, emitter.cursors, point), check)

    def note(point: Point) -> None:
        bad.note(point, id_at(point)[1])

    def report(point: Point) -> None:
        id, is_bad = id_at(point)
        with builder.when(is_bad):
            position = [point.values[axis] for axis in axes[:MOST_POSITIONS]]
            is_unsigned = any(part.dtype == "uint64" for part in notation.children(check.subscript)[:1])
            frame.status.fail(BAD_ID, id, int(is_unsigned), size, len(position), *position)
            builder.finish()

    with frame.kernel():
        bad = _Flags(builder, lanes)
        if _reads_end_to_end(frame, check):
            points = Range((ZERO,), (builder.let(product(frame.size(index.extent) for index in indices), "points"),))
            first = dict.fromkeys(range(last := len(indices) - 1), ZERO)
            count(builder, points, Shape(lanes), Point(), lambda at, p: note(replace(p, indices=first | {last: at})))
        else:
            emitter.run(lowered_loops, Point(), note)
        with builder.when(bad.any()):
            emitter.run([replace(loop, is_marked=False) for loop in lowered_loops], Point(), report)


def _reads_end_to_end(frame: Frame, check: BoundsCheck) -> bool:
    """Whether the ids come from whole packed arrays alone. One loop can then run on past the ends of short rows."""
    arrays = [access for access in notation.accesses(check.subscript) if access.subscripts]
    rest = notation.substitute(check.subscript, {access: notation.Number(access.dtype, 0) for access in arrays})
    whole = check.indices, [frame.size(index.extent) for index in check.indices]
    is_whole = all(is_packed(a.operand) and (a.subscripts, [*frame.shape(a.operand)]) == whole for a in arrays)
    return len(check.indices) > 1 and is_whole and not notation.free_indices(rest)


def check_offsets(frame: Frame, node: Bags) -> None:
    builder, given, (*extents, ids) = frame.builder, frame.buffers[node.offsets], frame.shape(node.result)
    offsets, bags = allocate_bags(frame, node), product(extents)
    lanes = frame.target.lanes(INDEX.size)

    def copy(bag: Expression, _: Point) -> None:
        builder.store(offsets, bag, as_index(given.data[bag * given.strides[0]]))

    with frame.kernel():
        count(builder, Range((ZERO,), (bags + 1,)), Shape(lanes), Point(), copy)
        falls = _Flags(builder, lanes)
        each = Range((ZERO,), (bags,))
        count(builder, each, Shape(lanes), Point(), lambda bag, at: falls.note(at, offsets[bag + 1] < offsets[bag]))
        with builder.when(falls.any() | not_equal(offsets[0], 0) | not_equal(offsets[bags], ids)):
            with builder.loop(0, bags + 1) as bag:
                offset, before = builder.let(offsets[bag], "offset"), select(bag > 0, offsets[maximum(bag - 1, 0)], 0)
                is_bad = (offset < before) | (offset > select(equal(bag, 0), 0, ids))
                with builder.when(is_bad | (equal(bag, bags) & not_equal(offset, ids))):
                    frame.status.fail(BAD_OFFSETS, bag, offset, before, ids, int(node.offsets.dtype.kind == "u"))
                    builder.finish()


def check_convergence(frame: Frame, node: Assert) -> None:
    builder, result = frame.builder, frame.allocate_array(node.result)
    with frame.kernel():
        gives_up = builder.let(frame.buffers[node.gives_up].data[0])
        builder.store(result, 0, gives_up)
        with builder.when(not_equal(as_index(gives_up), 0)):
            counts = (as_index(frame.buffers[count].data[0]) for count in node.counts)
            norms = (reinterpret(frame.buffers[norm].data[0], INDEX) for norm in node.norms)
            frame.status.fail(NOT_CONVERGED, *counts, *norms)
