"""Checks computed subscripts before any kernel uses them, so that hot loops need no checks and cannot fail."""

from dataclasses import dataclass, replace

from sparsa.backends.cpu.runtime.failures import BAD_ID, MOST_POSITIONS
from sparsa.compiler.formats.coordinates import Base, Coordinate
from sparsa.compiler.loop.loop_expressions import TRUE, ZERO, Expression, Load, as_index, cast, not_equal
from sparsa.compiler.loop.types import UINT64
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.notation import expressions as notation
from sparsa.compiler.notation.presence import ALWAYS
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.schedule.lowered_loops import expand
from sparsa.compiler.schedule.nest import Loop, Stage
from sparsa.compiler.schedule.space import Space, make_axis


@dataclass(frozen=True)
class RangeCheck:
    subscript: notation.Expression
    size: Size
    indices: tuple[notation.Index, ...]

    @property
    def reads(self) -> set[notation.Operand]:
        return {access.operand for access in notation.accesses(self.subscript)}


def check_range(frame: Frame, check: RangeCheck) -> None:
    """A vector pass says whether any id is bad. Only then does a second one find the first."""
    builder, indices = frame.builder, check.indices
    axes = tuple(make_axis(Coordinate(Base(number)), (), indices) for number in range(len(indices)))
    loops = tuple(Loop(axis.name, axis, vectorized=axis is axes[-1]) for axis in axes)
    nowhere = notation.Access(notation.array_operand("", check.subscript.dtype, ()), ())
    stage = Stage(nowhere, check.subscript, Space(indices, axes), loops)
    emitter, moves, size = LoopEmitter(frame, stage, stage.walked, ALWAYS), expand(stage), frame.size(check.size)
    lanes = emitter.shape(moves[-1]).lanes if moves else 1

    def id_at(point: Point) -> tuple[Expression, Expression]:
        id = builder.let(Evaluator(frame, emitter.cursors, point).subscript(check.subscript), "id")
        return id, cast(id, UINT64) >= cast(size, UINT64)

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
        emitter.run(moves, Point(), note)
        found = sum((bad[lane] for lane in range(lanes)), ZERO)
        with builder.when(not_equal(found, 0)):
            emitter.run([replace(move, is_marked=False) for move in moves], Point(), report)
