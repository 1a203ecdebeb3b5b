"""The passes that count and fill a pattern which depends on values. Both compute every candidate's value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from sparsa import heuristics
from sparsa.compiler.loop.loop_expressions import (
    ONE,
    TRUE,
    Constant,
    Expression,
    as_index,
    cast,
    minimum,
    offset,
    reinterpret,
)
from sparsa.compiler.loop.types import FLOAT64, INDEX, arithmetic_type, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.output.append import Counting, Filling
from sparsa.compiler.lower.output.largest import Heap, Largest, Shortlist
from sparsa.compiler.notation import expressions as notation
from sparsa.compiler.notation.presence import ALWAYS, presence

# Takes an entry's coordinate and value, and whether it meets the condition.
Offer = Callable[[Expression, Expression, Expression], None]


class _Selecting(Counting):
    has_totals = True

    def _row(self, point: Point) -> None:
        with self.builder.when(self._may_keep()):
            if self._workspace:
                self._sum_row(self._workspace, point)
            self._select(point)

    def _may_keep(self) -> Expression:
        raise NotImplementedError

    def _select(self, point: Point) -> None:
        raise NotImplementedError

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
    """Each task asks for room for one more entry, since filling writes an entry before it knows whether to keep it.

    It also sums the values. Were they unused, a condition might fuse their last product, and round unlike in filling.
    """

    @contextmanager
    def _in_task(self, point: Point) -> Iterator[Point]:
        self._sum = self.builder.variable(Constant(FLOAT64, 0), "sum")
        with super()._in_task(point) as start:
            yield start
        self._append(self.last, as_index(0))
        self.ledger.write(self.task, self.ledger.least, reinterpret(self._sum, INDEX))

    def _may_keep(self) -> Expression:
        return self.frame.status.ok

    def _select(self, point: Point) -> None:
        builder, counter, found = self.builder, self.counters[self.last], self.builder.variable(0, "found")

        def note(coordinate: Expression, value: Expression, is_kept: Expression) -> None:
            builder.assign(found, found + as_index(is_kept))
            if value.type.kind == "float":
                builder.assign(self._sum, self._sum + cast(value, FLOAT64))

        self._candidates(point, note)
        builder.assign(counter, counter + self.selected(found))
        self.fail_if_too_large(counter)


class FillingSelected(_Selecting, Filling):
    """A task stays within its room, even if another thread has changed the values since they were counted."""

    @contextmanager
    def _in_task(self, point: Point) -> Iterator[Point]:
        self._end = self._first(self.last) + self.ledger.read(self.task, self.ledger.counts[self.last])
        with super()._in_task(point) as start:
            yield start

    def _may_keep(self) -> Expression:
        return (self.counters[self.last] < self._end) & (self.selected(ONE) > 0)

    def _select(self, point: Point) -> None:
        assert self.selection is not None
        builder, counter, coordinates = self.builder, self.counters[self.last], self._views[self.last].coordinates
        takes_absent = self.selection.takes_absent

        def append(coordinate: Expression, value: Expression, is_kept: Expression) -> None:
            """With no branch, which a condition on values would often mispredict."""
            position = builder.let(minimum(counter, self._end - 1), "position")
            builder.store(coordinates, position, cast(coordinate, coordinates.type.element))
            builder.store(self._data, position, cast(value, self._data.type.element))
            builder.assign(counter, counter + as_index(is_kept))

        def keep_largest(kind: type[Largest]) -> None:
            limit = builder.let(minimum(k, self._end - counter), "limit")
            largest = kind(self.frame, offset(coordinates, counter), offset(self._data, counter), limit)
            if takes_absent:
                self._with_absent(point, largest)
            else:
                self._candidates(point, largest.offer)
            builder.assign(counter, counter + largest.finish(came_in_order=not self._workspace))

        if self.selection.k is None:
            self._candidates(point, append, in_order=True)
            builder.assign(counter, minimum(counter, self._end))
        else:
            k = self.frame.size(self.selection.k)
            builder.branch(2 * k <= heuristics.SHORTLIST, lambda: keep_largest(Shortlist), lambda: keep_largest(Heap))

    def _with_absent(self, point: Point, largest: Largest) -> None:
        """Offers a row's entries, and zeros for as many of its first absent ones as could be kept."""
        builder = self.builder
        reached, left = builder.variable(0, "reached"), builder.variable(largest.limit, "zeros_left")

        def offer_zeros(stop: Expression) -> None:
            count = builder.let(minimum(stop - reached, left), "count")
            with builder.loop(reached, reached + count) as coordinate:
                largest.offer(coordinate, Constant(largest.type, 0))
            builder.assign(left, left - count)
            builder.assign(reached, stop + 1)

        def offer(coordinate: Expression, value: Expression, is_kept: Expression) -> None:
            with builder.when(is_kept):
                offer_zeros(coordinate)
                largest.offer(coordinate, value)

        self._candidates(point, offer, in_order=True)
        offer_zeros(self.extents[self.last])
