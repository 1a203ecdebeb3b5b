"""Sums one sparse row at a time in registers, for an accumulator that holds the totals of many rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from sparsa import heuristics
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.folds import Combine, fold_lanes
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    TRUE,
    ZERO,
    Constant,
    Expression,
    Load,
    Operation,
    as_index,
    cast,
    equal,
    known,
    load_padded,
    load_vector,
    maximum,
    minimum,
    rarely,
    select,
    shuffle,
    splat,
)
from sparsa.compiler.loop.types import FLOAT32, INT32, UINT8, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Body, Cursor, Deliver, Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.lower.output.layout_copies import copy_by_vectors, transposing, whole_vectors
from sparsa.compiler.notation.expressions import Access, accesses
from sparsa.compiler.schedule.nest import WHOLLY
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.strides import is_strided, steps_by_one
from sparsa.compiler.schedule.summation import BLOCK

# Gives each part of a row's sums, with its place, to the function that it is called with.
Sums = Callable[[Callable[[Expression, Expression], None]], None]

_GROUP = 16  # bytes of a vector, within which a processor interleaves in one instruction


class RowSums:
    """Emits a plan's last two loops, and hands over the `totals`, which have an element for each point of its tile.

    All that the lanes read is packed, so they run past the result's end unmasked.
    """

    def __init__(
        self, emitter: LoopEmitter, writer: LoopEmitter, plan: Plan, totals: Expression, combine: Combine
    ) -> None:
        assert plan.stage.reduction
        self.emitter, self.writer, self.builder, self.plan = emitter, writer, emitter.builder, plan
        self.totals, self.combine, self.reduction = totals, combine, plan.stage.reduction
        self.identity = Constant(totals.type.element, self.reduction.identity.value)
        self.terms, self.lane = plan.loops[-2:]
        self.variable, self.lanes = self.lane.origin.variable, emitter.shape(self.lane).lanes
        self.tile, self.layout = plan.stage.provenance.limit(self.variable) or 1, emitter.ranges.layout(plan.tile)

    def run(
        self, point: Point, clear: Callable[[], None], each_row: Callable[[Point, Body], None], deliver: Deliver
    ) -> None:
        """`each_row` runs the loops around the last two.

        Where every panel visits every row, the first one sets the totals, and the last delivers each row at once. That
        spares two passes over the totals, and the misses on the result overlap with the next row's sums.
        """
        builder, target, outside = self.builder, self.plan.stage.target, replace(point, temporaries={})
        values, panels = self.emitter.counted_range(self.lane, point), self._panels(point)
        assert values and self.lane.axis
        length, is_early = builder.let(values.high - values.origin, "length"), FALSE
        if panels and not is_strided(self.plan.stage.space, target, self.lane.axis) and self.tile >= self.lanes:
            has_no_flush = (panels.high > 0) & (panels.high <= BLOCK)
            is_early = builder.let(has_no_flush & equal(length & self.lanes - 1, 0), "is_early")

        def add(row: Point) -> None:
            start, is_first, is_done = builder.let(row.offset_in(self.layout[:-1]) * self.tile, "start"), FALSE, FALSE
            if panels:
                panel = row.values[self.plan.loops[-4].variable]
                is_first = builder.let(equal(panel, 0), "is_first")
                if row.slices[self.variable][1] >= self.lanes:
                    is_done = builder.let(is_early & equal(panel + 1, panels.high), "is_done")
            # The first row's totals are free once it is done, and they stay in the nearest cache.
            self._flush(self._sum(row), start, builder.let(select(is_done, ZERO, start), "end"), is_first)
            with builder.when(is_done) as may_be_done:
                if may_be_done:
                    self._deliver_row(row, outside, length, deliver)

        with builder.when(panels.high <= 0 if panels else TRUE):
            clear()
        self._by_width(point, length, lambda inside: each_row(inside, add))
        if self._is_turned():
            self._deliver_turned(outside, values.origin, length, deliver)
            return
        with builder.when(~is_early):
            copy_by_vectors(
                self.writer,
                self.plan.tile,
                outside,
                lambda inside: deliver(inside, self._total(inside.offset_in(self.layout))),
                [target],
            )

    def _has_plain_rows(self) -> bool:
        """Whether the tile is just a whole axis of rows and the lanes, and no sparse level lets the loops skip any."""
        iterators, (rows, *lanes) = {*self.emitter.cursors.iterators, *self.writer.cursors.iterators}, self.plan.tile
        is_dense = all(own in self.plan.iterators_of(self.terms) for own in iterators if own.is_sparse)
        return is_dense and lanes == [self.lane] and rows.origin.variable is rows.axis

    def _is_turned(self) -> bool:
        """Whether the result lies with the rows side by side, and not the lanes."""
        space, target, rows = self.plan.stage.space, self.plan.stage.target, self.plan.tile[0]
        if not (self._has_plain_rows() and rows.axis and self.lane.axis):
            return False
        return is_strided(space, target, self.lane.axis) and steps_by_one(space, target, rows.axis)

    def _deliver_turned(self, outside: Point, origin: Expression, length: Expression, deliver: Deliver) -> None:
        """A band of rows is transposed into a small buffer, from which each lane is written as one long run."""
        builder, writer, lanes, band = self.builder, self.writer, self.lanes, heuristics.TURNED_BAND_ROWS
        across, along, rows = self.plan.tile[0].axis, self.lane.axis, writer.counted_range(self.plan.tile[0], outside)
        assert across and along and rows
        turned, stop = builder.local(self.identity.type, lanes * band, "turned"), builder.let(rows.high, "stop")
        with builder.loop(0, length, lanes) as first_lane, builder.loop(rows.low, stop, band) as top:
            bottom = builder.let(minimum(top + band, stop), "bottom")
            with builder.loop(top, bottom, lanes) as first, transposing(builder):
                for number in range(lanes):
                    start = builder.let(minimum(first + number, stop - 1) * self.tile + first_lane, "start")
                    with builder.lanes(lanes) as lane:
                        builder.store(turned, lane * band + first - top + number, self._total(start + lane))
            with builder.loop(0, minimum(length - first_lane, lanes)) as lane:

                def write(row: Expression, point: Point) -> None:
                    total = load_padded(turned, lane * band + row - top)
                    deliver(writer.at(across, row, point), total)

                point = writer.at(along, origin + first_lane + lane, outside)
                count(builder, Range((top,), (bottom,)), Shape(lanes), point, write)

    def _panels(self, point: Point) -> Range | None:
        """Their range, if each of them visits every row."""
        panels, *rest = self.plan.loops[self.plan.inner : -2] or (self.terms,)
        if not (self._has_plain_rows() and rest == [self.plan.tile[0]] and panels.origin.variable is panels.axis):
            return None
        values = self.emitter.counted_range(panels, point)
        return values if values and known(values.low) == 0 else None

    def _by_width(self, point: Point, length: Expression, body: Body) -> None:
        """A partial tile gets code for one element, for one vector, for two and so on, and is packed that narrowly."""

        def branch(width: int) -> None:
            def run() -> None:
                body(replace(point, slices={self.variable: (ZERO, min(width, self.tile))}))

            if width >= self.tile:
                run()
            else:  # a gathered dot takes as many instructions for a narrower vector
                wider = self.tile if self.plan.gathered_dot else max(2 * width, self.lanes)
                self.builder.branch(length <= width, run, lambda: branch(wider))

        branch(1)

    def _total(self, place: Expression) -> Expression:
        return load_padded(self.totals, place)

    def _deliver_row(self, row: Point, outside: Point, length: Expression, deliver: Deliver) -> None:
        axis = self.plan.tile[0].axis
        assert axis
        point = self.writer.at(axis, row.values[axis], outside)
        with whole_vectors(self.writer, self.lane, point, length) as vector:
            self.writer.run([self.lane], vector, lambda lane: deliver(lane, self._total(lane.values[self.variable])))

    def _flush(self, sums: Sums, start: Expression, end: Expression, is_first: Expression) -> None:
        """Adds a row's sums to the totals at `start`, and stores them at `end`."""

        def store(place: Expression, value: Expression) -> None:
            self.builder.store_vector(self.totals, end + place, value)

        def add(place: Expression, value: Expression) -> None:
            store(place, self.combine(load_vector(self.totals, start + place, value.type.lanes), value))

        self.builder.branch(is_first, lambda: sums(store), lambda: sums(add))

    def _sum(self, point: Point) -> Sums:
        builder, (_, width) = self.builder, point.slices[self.variable]
        if self.plan.gathered_dot and width > 1:
            return _GatheredDots(self.emitter, self.plan, point, width).sum()
        if width == 1 and self._fits_registers(point):
            total = self._sum_along_entries(point)
            return lambda receive: receive(ZERO, total)
        # So few totals would each wait for their last addition, and a narrow tile has registers to spare.
        copies = max(self.terms.unroll, heuristics.TOTALS_IN_FLIGHT // max(-(-width // self.lanes), 2))
        sums = builder.local(self.identity.type, copies * width, "sums")

        def each_lane(visit: Callable[[Expression], object]) -> None:
            values = Range((ZERO,), (as_index(width),), ZERO, width)
            count(builder, values, Shape(self.lanes, WHOLLY), Point(), lambda place, _: visit(place))

        def add_term(inside: Point) -> None:
            term = Evaluator(self.emitter.frame, self.emitter.cursors, inside).value(self.reduction.body)
            place = inside.copy % copies * width + inside.values[self.variable]
            builder.store(sums, place, self.combine(sums[place], term))

        def clear(place: Expression) -> None:
            for copy in range(copies):
                builder.store(sums, copy * width + place, self.identity)

        def fold(place: Expression) -> None:
            parts: list[Expression] = [sums[copy * width + place] for copy in range(copies)]
            while len(parts) > 1:
                parts = [*parts[2:], self.combine(parts[0], parts[1])]
            builder.store(sums, place, parts[0])

        each_lane(clear)
        terms = replace(self.terms, origin=replace(self.terms.origin, unroll=copies))
        unmasked = replace(point, ragged=True, lengths={self.variable: (width, width)})
        self.emitter.run([terms, self.lane], unmasked, add_term)
        each_lane(fold)
        return lambda receive: each_lane(lambda place: receive(place, sums[place]))

    def _fits_registers(self, point: Point) -> bool:
        """Whether all that the entries gather is one packed panel of floats, which a few permutes can look through."""
        target, space = self.emitter.frame.target, self.plan.stage.space
        if not (target.permutes_pairs and self.reduction.is_sum and self.identity.type == FLOAT32):
            return False
        (iterator,), gathered = self.plan.iterators_of(self.terms), [*point.temporaries.items()]
        read = [access for access in accesses(self.reduction.body) if self.terms.axes & space.axes_of(access)]
        if len(gathered) != 1 or len(read) != 2 or gathered[0][0] not in read or self.lanes != target.lanes(4):
            return False
        data, layout = gathered[0][1]
        is_panel = [variable for variable, _ in layout] == [self.terms.axis, self.variable]
        size = known(layout[0][1]) or 0
        is_last = any(space.chain(access)[-1] is iterator for access in read if access.operand.is_sparse)
        fits = size.bit_count() == 1 and 2 * self.lanes <= size <= heuristics.MOST_PERMUTED_VECTORS * self.lanes
        return is_panel and is_last and fits and data.type.element == FLOAT32

    def _sum_along_entries(self, point: Point) -> Expression:
        """For a single dense column, each lane takes an entry."""
        builder, emitter, lanes = self.builder, self.emitter, self.lanes
        (iterator,), ((access, packed),) = self.plan.iterators_of(self.terms), point.temporaries.items()
        column = emitter.counted_range(self.lane, point)
        assert column and self.lane.axis and self.terms.axis
        point = emitter.at(self.lane.axis, column.origin, point)
        sums, gathered = (builder.local(FLOAT32, lanes, name) for name in ("sums", "gathered"))
        table = [load_vector(packed.data, as_index(n), lanes) for n in range(0, known(packed.layout[0][1]) or 0, lanes)]
        builder.store_vector(sums, ZERO, Constant(FLOAT32.vector(lanes), 0))
        start, stop = emitter.cursors.position_range(iterator, point)
        with builder.loop(start, stop, lanes) as first:
            left, coordinates = builder.let(minimum(stop - first, lanes)), emitter.cursors.view(iterator).coordinates
            mask = Operation(INT32.vector(lanes), "ramp", ()) < splat(cast(left, INT32), lanes)
            places = cast(Load(coordinates.type.element.vector(lanes), coordinates, first, mask), INT32)
            builder.store_vector(gathered, ZERO, _looked_up(builder, table, builder.let(places, "places")))
            with builder.lanes(lanes, 0, left) as lane:
                entry = point.with_cursors({iterator: Cursor(first + lane)})
                entry = emitter.at(self.terms.axis, emitter.cursors.coordinate(iterator, first + lane, point), entry)
                given = {access: load_padded(gathered, lane)}
                term = Evaluator(emitter.frame, emitter.cursors, entry, given).value(self.reduction.body)
                builder.store(sums, lane, load_padded(sums, lane) + term, padded=True)
        return fold_lanes(builder, [load_vector(sums, ZERO, lanes)], self.combine)


def _looked_up(builder: Builder, table: Sequence[Expression], places: Expression) -> Expression:
    """The elements at these places of a table that lies in a power of two of vectors."""
    if len(table) == 2:
        return builder.let(Operation(table[0].type, "permute", (*table, places)))
    half = len(table) // 2
    low, high = (_looked_up(builder, part, places) for part in (table[:half], table[half:]))
    return builder.let(select(equal(places & half * places.type.lanes, 0), low, high))


class _GatheredDots:
    """Takes a row's entries four at a time. Their values are one word, and their four rows of bytes interleave."""

    def __init__(self, emitter: LoopEmitter, plan: Plan, point: Point, width: int) -> None:
        terms, lane = plan.loops[-2:]
        assert plan.gathered_dot and terms.axis and lane.axis
        operands, values = plan.gathered_dot.operands(plan.stage, lane.axis), emitter.counted_range(lane, point)
        assert operands and values and isinstance(operands.broadcast, Access)
        self.emitter, self.builder, self.axis, self.depth = (
            emitter,
            emitter.builder,
            terms.axis,
            plan.gathered_dot.depth,
        )
        self.point, self.shared = emitter.at(lane.axis, values.origin, point), operands.broadcast
        self.packed, (self.iterator,) = point.temporaries[operands.vector], plan.iterators_of(terms)
        self.width, self.run = width, math.gcd(width, emitter.frame.target.vector_bytes)  # bytes of one load
        self.sums, self.total = self.builder.local(INT32, width, "sums"), INT32.vector(self.run // self.depth)

    def sum(self) -> Sums:
        builder, depth = self.builder, self.depth
        for offset in range(0, self.width, self.total.lanes):
            builder.store_vector(self.sums, offset, Constant(self.total, 0))
        start, stop = self.emitter.cursors.position_range(self.iterator, self.point)
        with builder.when(start < stop):
            last = builder.let(start + (stop - start - 1 & -depth), "last")
            with builder.loop(start, last, depth) as first:
                self._step(*self._whole_group(first))
            # The last one to four entries take no branch, which would be mispredicted. They end a group that starts
            # among earlier ones, whose values count as zero.
            group = [builder.variable(0, "coordinate") for _ in range(depth)], builder.variable(Constant(INT32, 0))

            def read(coordinates: Sequence[Expression], word: Expression) -> None:
                for variable, value in zip((*group[0], group[1]), (*coordinates, word)):
                    builder.assign(variable, value)

            builder.branch(
                rarely(stop < depth),
                lambda: read(*self._first_group(stop)),
                lambda: read(*self._whole_group(builder.let(stop - depth))),
            )
            self._step(group[0], group[1] & Constant(INT32, -1) << cast(8 * (last + depth - stop), INT32))
        runs = {
            offset: self._in_order(
                [load_vector(self.sums, as_index(p), self.total.lanes) for p in self._places(offset)]
            )
            for offset in range(0, self.width, self.run)
        }

        def give(receive: Callable[[Expression, Expression], None]) -> None:
            for offset, run in runs.items():
                receive(as_index(offset), run)

        return give

    def _whole_group(self, first: Expression) -> tuple[list[Expression], Expression]:
        """The coordinates of four entries, and their values as one word."""
        word = Operation(INT32, "reinterpret", (load_vector(*self._value_place(first), self.depth),))
        return [self._coordinate(first + number) for number in range(self.depth)], word

    def _first_group(self, stop: Expression) -> tuple[list[Expression], Expression]:
        """One that would start before the first entry of all, which it repeats."""
        positions = [self.builder.let(maximum(stop - self.depth + number, 0)) for number in range(self.depth)]
        word: Expression = Constant(INT32, 0)
        for number, (pointer, place) in enumerate(map(self._value_place, positions)):
            word |= cast(cast(pointer[place], UINT8), INT32) << 8 * number
        return [*map(self._coordinate, positions)], word

    def _coordinate(self, position: Expression) -> Expression:
        return self.builder.let(self.emitter.cursors.coordinate(self.iterator, position, self.point))

    def _value_place(self, position: Expression) -> tuple[Expression, Expression]:
        entry = self.point.with_cursors({self.iterator: Cursor(position)})
        return Evaluator(self.emitter.frame, self.emitter.cursors, entry).place(self.shared)

    def _places(self, offset: int) -> range:
        return range(offset, offset + self.run, self.total.lanes)

    def _step(self, coordinates: Sequence[Expression], word: Expression) -> None:
        builder, packed = self.builder, self.packed
        entries = [self.emitter.at(self.axis, builder.let(coordinate), self.point) for coordinate in coordinates]
        bytes_type = type_of(self.shared.dtype).vector(self.run)
        values = builder.let(Operation(bytes_type, "reinterpret", (splat(builder.let(word), self.total.lanes),)))
        for offset in range(0, self.width, self.run):
            a, b, c, d = (
                builder.let(load_vector(packed.data, e.offset_in(packed.layout) + offset, self.run)) for e in entries
            )
            pairs = zip(self._interleaved(a, b, 1), self._interleaved(c, d, 1))
            quads = (quad for pair in pairs for quad in self._interleaved(*pair, 2))
            for place, quad in zip(map(as_index, self._places(offset)), quads):
                factors = sorted((quad, values), key=lambda factor: factor.type.is_signed)
                total = load_vector(self.sums, place, self.total.lanes)
                builder.store_vector(self.sums, place, Operation(self.total, "dot", (total, *factors)))

    def _interleaved(self, first: Expression, second: Expression, unit: int) -> list[Expression]:
        """The low halves of each group, by turns of so many bytes; and then the high halves."""
        half = [
            side + start + byte
            for start in range(0, _GROUP // 2, unit)
            for side in (0, self.run)
            for byte in range(unit)
        ]
        return [
            self.builder.let(
                shuffle(first, second, (group + n for group in range(low, self.run, _GROUP) for n in half))
            )
            for low in (0, _GROUP // 2)
        ]

    def _in_order(self, sums: Sequence[Expression]) -> Expression:
        """Each of the four vectors has a quarter of each group's totals."""
        lanes, quarter = self.total.lanes, _GROUP // self.depth
        low, high = (self.builder.let(shuffle(sums[n], sums[n + 1], range(2 * lanes))) for n in (0, 2))
        order = (n % _GROUP // quarter * lanes + n // _GROUP * quarter + n % quarter for n in range(self.run))
        return self.builder.let(shuffle(low, high, order))
