"""Joins the parts of a new pattern that tasks wrote apart, into arrays with nothing to spare."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

from sparsa.compiler.loop.loop_expressions import FALSE, ONE, Expression, equal, not_equal, offset, select
from sparsa.compiler.loop.types import INDEX
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.storage.handle import PartView


class Ledger:
    """A table with a row for each task. These attributes number its columns, some for each compressed level:

    - `counts`: how many coordinates the task adds, or before it has run, a bound on that;
    - `starts`: where it writes them, and `places`: where they belong in the end;
    - `least`: a number of entries that it is sure to reach, and `most`: one that it cannot pass, before any selection;
    - `first_parent` to `end_parent`: the dense parents whose offsets it wrote, after a gap from `gap_parent`.
    """

    def __init__(self, frame: Frame, tasks: Expression, compressed: Sequence[int]) -> None:
        self.frame, self.builder, self.tasks, self.compressed = frame, frame.builder, tasks, compressed
        columns = itertools.count()
        self.counts, self.starts, self.places = ({depth: next(columns) for depth in compressed} for _ in range(3))
        self.least, self.most, self.gap_parent, self.first_parent, self.end_parent = itertools.islice(columns, 5)
        self._width = next(columns)
        self.table = frame.allocate(INDEX, [tasks, self._width], "ledger")

    def read(self, task: Expression, column: int) -> Expression:
        return self.builder.let(self.table[task * self._width + column], "noted")

    def write(self, task: Expression, column: int, value: Expression) -> None:
        self.builder.store(self.table, task * self._width + column, value)

    def total(self, column: int, before_each: int | None = None) -> Expression:
        """The sum of a column, or zero after a failure. Another column may receive the sums so far."""
        total = self.builder.variable(0, "total")
        with self.builder.when(self.frame.status.ok), self.builder.loop(0, self.tasks) as task:
            if before_each is not None:
                self.write(task, before_each, total)
            self.builder.assign(total, total + self.read(task, column))
        return self.builder.let(total, "total")

    def scan(self, columns: Mapping[int, int]) -> dict[int, Expression]:
        """Lays the tasks' counts end to end. Notes where each begins, and gives each level's total."""
        return {depth: self.total(self.counts[depth], column) for depth, column in columns.items()}


def close_up(frame: Frame, ledger: Ledger, room: Buffer, may_have_gaps: bool) -> Buffer:
    """The finished result. Nothing moves if the tasks filled all of their `room`."""
    builder, first, last = frame.builder, ledger.compressed[0], ledger.compressed[-1]
    views, totals = list(room.parts[0].levels), ledger.scan(ledger.places)
    has_gaps = FALSE
    for depth, total in totals.items() if may_have_gaps else ():
        has_gaps = builder.let(has_gaps | not_equal(total, views[depth].size), "has_gaps")
    spares: dict[Expression, Expression] = {}

    def fitted(array: Expression, length: Expression) -> Expression:
        """An array for the result, whose contents are in its spare if they have gaps."""
        if not may_have_gaps:
            return array
        fresh = frame.allocate(array.type.element, [select(has_gaps, length, 0)], "fitted")
        kept, spare = (builder.let(select(has_gaps, *pair), "array") for pair in ((fresh, array), (array, fresh)))
        frame.owned = [*(other for other in frame.owned if other is not array and other is not fresh), kept, spare]
        spares[kept] = spare
        return kept

    values = fitted(room.data, totals[last])
    for depth, total in totals.items():
        view = views[depth]
        offsets = view.offsets if depth == first else fitted(view.offsets, totals[depth - 1] + 1)
        views[depth] = view._replace(size=total, offsets=offsets, coordinates=fitted(view.coordinates, total))

    def move(task: Expression) -> None:
        sizes, starts, places = (
            {depth: ledger.read(task, column) for depth, column in columns.items()}
            for columns in (ledger.counts, ledger.starts, ledger.places)
        )
        for depth, array in (last, values), *((depth, views[depth].coordinates) for depth in totals):
            ends = offset(array, places[depth]), offset(spares[array], starts[depth])
            size = sizes[depth] * array.type.element.size
            builder.copy_bytes(*ends, size)

        def shift(depth: int, source: Expression, start: Expression, place: Expression, length: Expression) -> None:
            amount = places[depth] - starts[depth]
            _set_offsets(
                frame, views[depth].offsets, place, place + length, lambda at: source[at - place + start] + amount
            )

        for depth in ledger.compressed[1:]:
            shift(depth, spares[views[depth].offsets], starts[depth - 1], places[depth - 1], sizes[depth - 1])
        low, high = ledger.read(task, ledger.first_parent), ledger.read(task, ledger.end_parent)
        shift(first, views[first].offsets, low, low, high - low)

    with frame.kernel():
        for depth in totals:
            builder.store(views[depth].offsets, 0, 0)
        offsets, closed = views[first].offsets, _find_skipped_parents(ledger)
        _set_offsets(frame, offsets, closed, views[first - 1].size if first else ONE, lambda _: totals[first])
        with builder.parallel(ledger.tasks) as task:
            low, high = ledger.read(task, ledger.gap_parent), ledger.read(task, ledger.first_parent)
            place = ledger.read(task, ledger.places[first])
            _set_offsets(frame, offsets, low, high, lambda _: place)
            if may_have_gaps:
                with builder.when(has_gaps):
                    move(task)
    for spare in spares.values():
        frame.release(spare)
    return Buffer(values, (), (PartView(tuple(views), {}),))


def _find_skipped_parents(ledger: Ledger) -> Expression:
    """Notes the dense parents that lie between each task's and those before. Gives the end of the last task's."""
    builder = ledger.builder
    closed = builder.variable(0, "closed")
    with builder.loop(0, ledger.tasks) as task:
        ledger.write(task, ledger.gap_parent, closed)
        with builder.when(equal(ledger.read(task, ledger.end_parent), -1)):
            for column in ledger.first_parent, ledger.end_parent:
                ledger.write(task, column, closed)
        builder.assign(closed, ledger.read(task, ledger.end_parent))
    return builder.let(closed, "closed")


def _set_offsets(
    frame: Frame, offsets: Expression, low: Expression, high: Expression, value: Callable[[Expression], Expression]
) -> None:
    """Sets the offsets that end these parents, each from its own place in the array."""
    places, shape = Range((low + 1,), (high + 1,)), Shape(frame.target.lanes(INDEX.size), scalar_tail=True)
    count(frame.builder, places, shape, Point(), lambda place, _: frame.builder.store(offsets, place, value(place)))
