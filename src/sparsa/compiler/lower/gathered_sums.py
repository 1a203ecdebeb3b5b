"""Vector code for sums over sparse rows whose terms read single values, as in an SpMV.

Entry `n` of a row goes to total `n % 4`, exactly as in the unrolled scalar loop. So the bits of a result depend neither
on which of these ways a row takes, nor on whether the processor's gathers are used.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sparsa import heuristics
from sparsa.compiler.loop.folds import Combine, fold_halves
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    TRUE,
    ZERO,
    Constant,
    Expression,
    Operation,
    as_index,
    cast,
    equal,
    load_padded,
    load_vector,
    minimum,
    not_equal,
)
from sparsa.compiler.loop.types import BOOL, INT32, VOID, arithmetic_type, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.iterate.counted_loops import Iteration
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Cursor, Deliver, Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.schedule.legality import gathered
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.several_entries import GROUP


@dataclass(frozen=True)
class GatheredSums:
    emitter: LoopEmitter
    plan: Plan
    combine: Combine

    def _term(self, point: Point, given: Mapping[Any, Expression] | None = None) -> Expression:
        return Evaluator(self.emitter.frame, self.emitter.cursors, point, given).value(self.plan.stage.term)

    def add_groups(self, totals: Expression, positions: Range, point: Point) -> Range | None:
        """Adds the first entries of a row to its totals. Gives those that it leaves to the scalar loop, if any."""
        builder, gathers = self.emitter.builder, self.emitter.frame.gathers
        start, stop = builder.variable(positions.low, "start"), builder.let(positions.high, "stop")
        with builder.when(TRUE if gathers else stop - start >= heuristics.SHORTEST_VECTOR_ROW):
            # The totals are copied, or LLVM would keep them in a vector in the scalar loop too.
            sums = builder.local(totals.type.element, GROUP, "sums")
            for way in range(GROUP):
                builder.store(sums, way, totals[way])
            if gathers:
                self._by_gathers(sums, start, stop, point)
            else:
                builder.assign(start, self._by_loads(sums, start, stop, point))
            for way in range(GROUP):
                builder.store(totals, way, sums[way])
        if gathers:
            return None
        builder.evaluate(Operation(VOID, "assume", ((start < stop) | (positions.low >= stop),)))
        return Range((builder.let(start, "start"),), (stop,))

    def _by_gathers(self, sums: Expression, start: Expression, stop: Expression, point: Point) -> None:
        """Two masked groups make a step, so most rows end after one, with no branch to mispredict."""
        builder = self.emitter.builder
        with builder.loop(start, stop, 2 * GROUP) as step:
            for first in step, step + GROUP:
                with builder.lanes(GROUP, 0, minimum(stop - first, GROUP)) as lane:
                    term = self._term(self.emitter.at_entry(self.plan.loops[-1], first + lane, point))
                    total = load_padded(sums, lane)
                    builder.store(sums, lane, self.combine(total, term), padded=True)

    def _by_loads(self, sums: Expression, start: Expression, stop: Expression, point: Point) -> Expression:
        """Gives where it stopped, which leaves one to four entries."""
        emitter, builder, loop = self.emitter, self.emitter.builder, self.plan.loops[-1]
        assert loop.axis
        rest = builder.let(start + (stop - start - 1 & -GROUP), "rest")
        with builder.loop(start, rest, GROUP) as first:
            read = {
                access: builder.local(arithmetic_type(type_of(access.dtype)), GROUP, access.operand.name)
                for access in gathered(self.plan.stage, loop.axis)
            }
            for way in range(GROUP):
                entry = emitter.at_entry(loop, first + way, point, prefetches=True)
                for access, values in read.items():
                    builder.store(values, way, Evaluator(emitter.frame, emitter.cursors, entry).value(access))
            with builder.lanes(GROUP) as lane:
                term = self._term(
                    emitter.at_entry(loop, first + lane, point), {a: own[lane] for a, own in read.items()}
                )
                builder.store(sums, lane, self.combine(sums[lane], term))
        return rest

    def count_rows(self, deliver: Deliver, rows: Range, point: Point, iteration: Iteration) -> None:
        """Takes the rows in slices. In a slice of diagonals each lane takes a row, and nothing is gathered.

        Each slice that is none doubles the rows that then go untested, so other patterns hardly pay for the tests.
        """
        builder, target = self.emitter.builder, self.emitter.frame.target
        height = min(target.lanes(self.plan.stage.term.dtype.itemsize), heuristics.DIAGONAL_ROWS)
        if not target.masked_memory:
            self.emitter.iterate(self.plan.loops[0], rows, point, iteration)
            return
        reached, stop = builder.variable(rows.low, "reached"), builder.let(rows.high, "stop")
        skipped = builder.variable(height // 2, "skipped")
        with builder.repeat(reached < stop):
            with builder.repeat(reached + height <= stop):
                first = builder.let(reached, "slice")
                builder.leave(~self._are_diagonals(first, height))
                self._along_diagonals(first, height, point, deliver)
                builder.assign(reached, first + height)
                builder.assign(skipped, height // 2)
            last = builder.let(minimum(reached + skipped, stop), "last")
            with builder.loop(reached, last) as row:
                iteration(row, point)
            builder.assign(reached, last)
            builder.assign(skipped, minimum(2 * skipped, heuristics.MOST_UNTESTED_ROWS))

    def _are_diagonals(self, first: Expression, height: int) -> Expression:
        """Whether each row of a slice is the one before, moved by one column. Most slices fail the first test."""
        builder, view = self.emitter.builder, self.emitter.cursors.view(self.plan.iterators_of(self.plan.loops[1])[0])
        offsets, columns, found = view.offsets, view.coordinates, builder.variable(FALSE, "are_diagonals")
        start, stop = builder.let(offsets[first], "start"), builder.let(offsets[first + height], "stop")
        start, stop = as_index(start), as_index(stop)
        length = builder.let(as_index(offsets[first + 1]) - start, "length")
        with builder.when(equal(stop - start, length * height) & (length > 0) & (length <= heuristics.MOST_DIAGONALS)):
            last = builder.let(stop - length, "last")
            with builder.when(equal(as_index(columns[last]) - as_index(columns[start]), height - 1)):
                wide = columns.type.element if columns.type.element.size >= INT32.size else INT32
                lanes = max(self.emitter.frame.target.lanes(wide.size), height)
                faults = builder.local(BOOL, lanes, "faults")
                with builder.lanes(lanes) as lane:
                    builder.store(faults, lane, False)

                def note(lane: Expression, is_wrong: Expression) -> None:
                    builder.store(faults, lane, load_padded(faults, lane) | is_wrong, padded=True)

                with builder.lanes(lanes, 0, height) as lane:
                    note(lane, not_equal(as_index(offsets[first + lane + 1]) - as_index(offsets[first + lane]), length))
                with builder.loop(start, last, lanes) as at, builder.lanes(lanes, 0, last - at) as lane:
                    note(lane, not_equal(cast(columns[at + lane + length], wide) - cast(columns[at + lane], wide), 1))
                builder.assign(found, ~Operation(BOOL, "any", (load_vector(faults, ZERO, lanes),)))
        return found

    def _along_diagonals(self, first: Expression, height: int, point: Point, deliver: Deliver) -> None:
        emitter, builder, (rows, terms) = self.emitter, self.emitter.builder, self.plan.loops
        (level,), reduction = self.plan.iterators_of(terms), self.plan.stage.reduction
        assert rows.axis and terms.axis and reduction
        start, stop = emitter.cursors.position_range(level, emitter.at(rows.axis, first, point))
        length = builder.let(stop - start, "length")
        identity = Constant(arithmetic_type(type_of(reduction.dtype)), reduction.identity.value)
        with builder.lanes(height) as lane:
            row = emitter.at(rows.axis, first + lane, point)
            totals = [builder.variable(identity, "total") for _ in range(GROUP)]
            with builder.loop(start, stop) as position:
                column = builder.let(emitter.cursors.coordinate(level, position, row), "column")
                entry = emitter.at(
                    terms.axis, column + lane, row.with_cursors({level: Cursor(position + lane * length)})
                )
                added = builder.let(self.combine(totals[0], self._term(entry)))
                for total, later in zip(totals, [*totals[1:], added]):  # their fold is the same for any rotation
                    builder.assign(total, later)
            deliver(row, fold_halves(totals, self.combine))
