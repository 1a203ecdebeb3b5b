"""Fills the temporaries that `cache` and `precompute` attach to loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparsa.backends.cpu.runtime.threads import count_tasks
from sparsa.compiler.loop.loop_expressions import FALSE, ZERO, Expression, all_of, cast, not_equal, product
from sparsa.compiler.loop.types import Type, arithmetic_type, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Body, Packed, Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.lower.output.layout_copies import copy_by_vectors, run_copy
from sparsa.compiler.lower.partitioning import in_tasks
from sparsa.compiler.notation.expressions import Access, Index
from sparsa.compiler.notation.presence import presence
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.plan import Plan, Temporary
from sparsa.compiler.schedule.strides import is_strided


@dataclass(frozen=True)
class Temporaries:
    """The `enter` of a stage's main loop emitters."""

    frame: Frame
    plan: Plan

    def __call__(self, loop: LoweredLoop, point: Point, body: Body) -> None:
        self._fill_all(self.plan.temporaries.get(loop, ()), loop, point, body)

    def _fill_all(self, pending: Sequence[Temporary], at: LoweredLoop, point: Point, body: Body) -> None:
        if not pending:
            body(point)
            return
        temporary, frame = pending[0], self.frame
        emitter = LoopEmitter(frame, self.plan.stage, temporary.iterated, presence(temporary.expression))
        layout = emitter.ranges.layout(temporary.loops, point)
        element, extents = self._element(temporary), [extent for _, extent in layout]
        with frame.scratch(element, extents, "packed") as data:

            def store(inside: Point) -> None:
                value = Evaluator(frame, emitter.cursors, inside).value(temporary.expression)
                frame.builder.store(data, inside.offset_in(layout), cast(value, element))

            def fill(start: Point, task: Expression | None = None) -> None:
                copy = copy_by_vectors if self._is_transposed(temporary, loops) else run_copy
                copy(emitter, loops, start, store, temporary.iterated)

            self._clear_if_overrun(emitter, temporary, Packed(data, layout), point)

            loops = self._reading_order(temporary)
            threads_are_idle = any(loop.opens_tasks for loop in self.plan.loops[self.plan.loops.index(at) + 1 :])
            if threads_are_idle and loops and loops[0].is_first:
                work: Expression = product(extents)
                tasks = frame.builder.let(count_tasks(work, work, 1), "tasks")
                in_tasks(emitter, loops[0], tasks, point, fill)
            else:
                fill(point)
            filled = replace(point, temporaries={**point.temporaries, temporary.expression: Packed(data, layout)})
            self._fill_all(pending[1:], at, filled, body)

    def _is_transposed(self, temporary: Temporary, loops: Sequence[LoweredLoop]) -> bool:
        """Whether sums by rows, whose tiles are often partial, read along an axis that is strided in memory."""
        lane, space = self.plan.loops[-1], self.plan.stage.space
        if not (self.plan.sums_by_rows and lane.axis and len(loops) > 1 and loops[-1] is lane):
            return False
        return any(is_strided(space, access, lane.axis) for access in temporary.iterated)

    def _element(self, temporary: Temporary) -> Type:
        """A factor that a dot product broadcasts is widened here, once, and not at each use."""
        stage, dot, lane = self.plan.stage, self.plan.intrinsic, self.plan.loops[-2:][0]
        if dot and not lane.axes & stage.space.axes_of(temporary.expression):
            if dtype := (dot.factors(stage) or {}).get(temporary.expression):
                return type_of(dtype)
        return arithmetic_type(type_of(temporary.expression.dtype))

    def _clear_if_overrun(self, emitter: LoopEmitter, temporary: Temporary, packed: Packed, point: Point) -> None:
        """A dot product reads whole runs of terms, and a tile may read whole vectors, even where the last is short."""
        plan, builder, is_short, (data, layout) = self.plan, self.frame.builder, FALSE, packed
        shape = Shape(self.frame.target.lanes(data.type.element.size))

        def clear(start: Expression, size: Expression) -> None:
            count(builder, Range((ZERO,), (size,)), shape, Point(), lambda n, _: builder.store(data, start + n, 0))

        def clear_if_partial(row: Point) -> None:
            values = emitter.counted_range(temporary.loops[-1], row)
            assert values
            with builder.when(~all_of(values.fills_window())):
                clear(row.offset_in(layout[:-1]) * layout[-1][1], layout[-1][1])

        for loop in plan.overrunning, plan.loops[-1] if plan.intrinsic else None:
            if loop and loop.axis:
                _, length = point.slices.get(
                    loop.origin.variable, (0, plan.stage.provenance.limit(loop.origin.variable))
                )
                is_short |= not_equal(emitter.ranges.shape[loop.axis.coordinate.base.dimension] % (length or 1), 0)
        with builder.when(is_short):
            if not plan.intrinsic and plan.overrunning in temporary.loops[-1:]:  # a panel may be far from full
                emitter.run(temporary.loops[:-1], point, clear_if_partial)
            else:
                clear(ZERO, product(extent for _, extent in layout))

    def _reading_order(self, temporary: Temporary) -> Sequence[LoweredLoop]:
        """A plain array is read in its own storage order, as far as the vectorized loop allows."""
        access, space = temporary.expression, self.plan.stage.space
        loops = temporary.loops
        is_plain_array = (
            isinstance(access, Access) and len(temporary.iterated) == 1 and access.operand.structure is None
        )
        if not is_plain_array or not all(loop.is_first and loop.is_last and len(loop.axes) == 1 for loop in loops):
            return loops
        assert isinstance(access, Access)
        stored = [access.subscripts[dimension] for dimension in access.operand.order]
        if not all(isinstance(subscript, Index) for subscript in stored):
            return loops

        def depth(loop: LoweredLoop) -> tuple[bool, bool, int]:
            level = next(n for n, index in enumerate(stored) if loop.axes <= space.axes_of(index))
            return loop.vectorized, bool(self.plan.intrinsic) and loop is self.plan.loops[-1], level

        return sorted(loops, key=depth)
