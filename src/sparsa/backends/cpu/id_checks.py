"""Checks ids and offsets before any kernel relies on them, so that hot loops need no checks and cannot fail."""

from __future__ import annotations

from dataclasses import replace

from sparsa.backends.cpu.runtime.failures import BAD_ID, BAD_OFFSETS, MOST_POSITIONS, NOT_CONVERGED
from sparsa.compiler.formats.coordinates import Base, Coordinate
from sparsa.compiler.graph.assertions import Assert
from sparsa.compiler.graph.grouping import Bags
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.loop.loop_expressions import (
    TRUE,
    ZERO,
    Expression,
    Load,
    as_index,
    equal,
    not_equal,
    product,
    reinterpret,
    select,
)
from sparsa.compiler.loop.types import INDEX
from sparsa.compiler.lower.built_patterns import allocate_bags
from sparsa.compiler.lower.evaluation import Evaluator, checked_id
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.notation import expressions as notation
from sparsa.compiler.notation.presence import ALWAYS
from sparsa.compiler.schedule.lowered_loops import expand
from sparsa.compiler.schedule.nest import Loop, Stage
from sparsa.compiler.schedule.space import Space, make_axis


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
        seen = Load(ZERO.type, bad, ZERO if point.way is None else point.way, TRUE, padded=True)
        builder.store(bad, seen.index, seen | as_index(id_at(point)[1]), padded=True)

    def report(point: Point) -> None:
        id, is_bad = id_at(point)
        with builder.when(is_bad):
            position = [point.values[axis] for axis in axes[:MOST_POSITIONS]]
            is_unsigned = any(part.dtype == "uint64" for part in notation.children(check.subscript)[:1])
            frame.status.fail(BAD_ID, id, int(is_unsigned), size, len(position), *position)
            builder.finish()

    with frame.kernel():
        bad = builder.local(ZERO.type, lanes, "bad")
        with builder.lanes(lanes) as lane:
            builder.store(bad, lane, 0)
        emitter.run(lowered_loops, Point(), note)
        found = sum((bad[lane] for lane in range(lanes)), ZERO)
        with builder.when(not_equal(found, 0)):
            emitter.run([replace(loop, is_marked=False) for loop in lowered_loops], Point(), report)


def check_offsets(frame: Frame, node: Bags) -> None:
    builder, given, (*extents, count) = frame.builder, frame.buffers[node.offsets], frame.shape(node.result)
    offsets, bags = allocate_bags(frame, node), product(extents)
    with frame.kernel():
        before = builder.variable(0, "before")
        with builder.loop(0, bags + 1) as bag:
            offset = builder.let(as_index(given.data[bag * given.strides[0]]), "offset")
            is_bad = (offset < before) | (offset > select(equal(bag, 0), 0, count))
            with builder.when(is_bad | (equal(bag, bags) & not_equal(offset, count))):
                frame.status.fail(BAD_OFFSETS, bag, offset, before, count, int(node.offsets.dtype.kind == "u"))
                builder.finish()
            builder.store(offsets, bag, offset)
            builder.assign(before, offset)


def check_convergence(frame: Frame, node: Assert) -> None:
    builder, result = frame.builder, frame.allocate_array(node.result)
    with frame.kernel():
        gives_up = builder.let(frame.buffers[node.gives_up].data[0])
        builder.store(result, 0, gives_up)
        with builder.when(not_equal(as_index(gives_up), 0)):
            counts = (as_index(frame.buffers[count].data[0]) for count in node.counts)
            norms = (reinterpret(frame.buffers[norm].data[0], INDEX) for norm in node.norms)
            frame.status.fail(NOT_CONVERGED, *counts, *norms)
