"""The passes that count and fill a pattern which depends on values. Both compute every candidate's value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from sparsa.compiler.loop.loop_expressions import TRUE, Constant, Expression, as_index, cast, minimum, offset
from sparsa.compiler.loop.types import arithmetic_type, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.output.append import Counting, Filling
from sparsa.compiler.lower.output.heap import Heap
from sparsa.compiler.notation import expressions as notation
from sparsa.compiler.notation.presence import ALWAYS, presence

# Takes an entry's coordinate and value, and whether it meets the condition.
Offer = Callable[[Expression, Expression, Expression], None]


class _Selecting(Counting):
    has_totals = True

    def _candidates(self, point: Point, offer: Offer, in_order: bool = False) -> None:
        """Offers each entry of a row. A workspace sorts only those that meet the condition, and only if asked."""
        stage, workspace, reduction = self.stage, self._workspace, self.stage.reduction
        if not (workspace and reduction):
            self.emitter.run(
                self.loops, point, lambda at: offer(at.values[self.axis], *self._evaluate(self.emitter.cursors, at, {}))
            )
            return
        epilogue = notation.accesses(notation.substitute(stage.value, {reduction: reduction.identity}))
        reader, stored = LoopEmitter(self.frame, stage, epilogue, ALWAYS), type_of(reduction.dtype)
        row = reader.cursors.settle(point)

        def evaluate(coordinate: Expression, total: Expression) -> tuple[Expression, Expression]:
            rounded = self.builder.let(cast(total, arithmetic_type(stored)), "total")
            return self._evaluate(reader.cursors, reader.at(self.axis, coordinate, row), {reduction: rounded})

        self._sum_row(workspace, point)
        if in_order:
            kept = workspace.filtered(lambda *entry: evaluate(*entry)[1])
            kept.drain(lambda coordinate, total: offer(coordinate, evaluate(coordinate, total)[0], TRUE))
        else:
            workspace.drain_unsorted(lambda coordinate, total: offer(coordinate, *evaluate(coordinate, total)))

    def _evaluate(
        self, cursors: Cursors, point: Point, given: Mapping[notation.Expression, Expression]
    ) -> tuple[Expression, Expression]:
        """An entry's value, rounded as it will be stored, and whether it meets the condition."""
        assert self.selection is not None
        evaluator, (value, condition, *_) = Evaluator(self.frame, cursors, point, given), self.selection
        is_kept = cursors.holds(presence(value), point) & (evaluator.value(condition) if condition else TRUE)
        computed = evaluator.value(value)
        return self.builder.let(cast(cast(computed, type_of(value.dtype)), computed.type)), self.builder.let(is_kept)


class CountingSelected(_Selecting):
    """Each task asks for room for one more entry, since filling writes an entry before it knows whether to keep it."""

    @contextmanager
    def _in_task(self, point: Point) -> Iterator[Point]:
        with super()._in_task(point) as start:
            yield start
        self._append(self.last, as_index(0))

    def _row(self, point: Point) -> None:
        builder, counter, found = self.builder, self.counters[self.last], self.builder.variable(0, "found")
        with builder.when(self.frame.status.ok):
            self._candidates(point, lambda _, value, is_kept: builder.assign(found, found + as_index(is_kept)))
            builder.assign(counter, counter + self.selected(found))
            self.fail_if_too_large(counter)


class FillingSelected(_Selecting, Filling):
    def _row(self, point: Point) -> None:
        assert self.selection is not None
        builder, counter, coordinates = self.builder, self.counters[self.last], self._views[self.last].coordinates
        if self.selection.k is None:

            def append(coordinate: Expression, value: Expression, is_kept: Expression) -> None:
                """With no branch, which a condition on values would often mispredict."""
                builder.store(coordinates, counter, cast(coordinate, coordinates.type.element))
                builder.store(self._data, counter, cast(value, self._data.type.element))
                builder.assign(counter, counter + as_index(is_kept))

            self._candidates(point, append, in_order=True)
            return
        with builder.when((limit := self.frame.size(self.selection.k)) > 0):
            heap = Heap(builder, offset(coordinates, counter), offset(self._data, counter), limit)
            if self.selection.takes_absent:
                self._with_absent(point, heap)
            else:
                self._candidates(point, lambda *entry: self._offer(heap, *entry))
            with builder.when(TRUE if self._workspace else heap.is_heap):
                heap.sort()
            builder.assign(counter, counter + heap.size)

    def _offer(self, heap: Heap, coordinate: Expression, value: Expression, is_kept: Expression) -> None:
        with self.builder.when(is_kept):
            heap.offer(coordinate, value)

    def _with_absent(self, point: Point, heap: Heap) -> None:
        """Offers a row's entries, and zeros for as many of its first absent ones as could be kept."""
        builder = self.builder
        reached, left = builder.variable(0, "reached"), builder.variable(heap.limit, "zeros_left")

        def offer_zeros(stop: Expression) -> None:
            count = builder.let(minimum(stop - reached, left), "count")
            with builder.loop(reached, reached + count) as coordinate:
                heap.offer(coordinate, Constant(heap.type, 0))
            builder.assign(left, left - count)
            builder.assign(reached, stop + 1)

        def offer(coordinate: Expression, value: Expression, is_kept: Expression) -> None:
            offer_zeros(coordinate)
            heap.offer(coordinate, value)

        self._candidates(point, offer)
        offer_zeros(self.extents[self.last])
