"""Groups the entries that look up the same row of a table, by sorting them, and sums them in their order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from sparsa.backends.cuda.gpu_plan import USUAL_THREADS, power_of_two_from
from sparsa.backends.cuda.launch_frame import DeviceFrame, Fetch
from sparsa.backends.cuda.merge_sort import sort
from sparsa.compiler.formats.levels import LevelView
from sparsa.compiler.graph.table_nodes import RowSums
from sparsa.compiler.loop import device
from sparsa.compiler.loop.compensated import double_precision
from sparsa.compiler.loop.loop_expressions import (
    NULL,
    ONE,
    ZERO,
    Constant,
    Expression,
    Load,
    Symbol,
    cast,
    ceiling_divide,
    equal,
    known,
    maximum,
    minimum,
    not_equal,
    select,
)
from sparsa.compiler.loop.types import INDEX, Type, arithmetic_type, type_of
from sparsa.compiler.lower.frame import Buffer
from sparsa.compiler.lower.training.group_by import Buckets, Row
from sparsa.compiler.lower.training.row_lookups import Contribution, Walk
from sparsa.compiler.lower.training.table_layout import Column, Columns
from sparsa.compiler.lower.training.update import entry_term
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.schedule.space import part_format
from sparsa.storage.handle import PartView

ENTRIES_IN_A_CHUNK = 64
_NO_ROW = -1


class GroupColumns(Columns):
    """A row goes to a group of `threads`, which take its elements in turn."""

    frame: DeviceFrame

    def __init__(self, frame: DeviceFrame, operand: Operand, element: Type) -> None:
        super().__init__(frame, operand, element)
        self.threads = min(power_of_two_from(known(self.width) or device.WARP), device.WARP)
        self.lane, self._groups = device.THREAD & self.threads - 1, USUAL_THREADS // self.threads

    @contextmanager
    def launch(self, name: str, rows: Expression) -> Iterator[None]:
        """It runs even if there are no rows."""
        with self.frame.launch(name, maximum(ceiling_divide(rows, self._groups), 1), USUAL_THREADS):
            yield

    @contextmanager
    def places(self, rows: Expression) -> Iterator[Expression]:
        first = device.BLOCK * self._groups + (device.THREAD >> self.threads.bit_length() - 1)
        with self.builder.loop(first, rows, device.BLOCKS * self._groups, "place") as place:
            yield place

    def each(self, body: Callable[[Column], object], lanes: int | None = None) -> None:
        with self.builder.loop(self.lane, self.width, self.threads, "column") as flat:
            indices, rest = list[Expression](), flat
            for extent in self.extents[:0:-1]:
                indices.insert(0, self.builder.let(rest % extent, "index"))
                rest = self.builder.let(rest // extent, "rest")
            body(Column((rest, *indices)[: len(self.extents)], flat, ZERO))

    def synchronise(self) -> None:
        if self.threads > 1:
            self.builder.evaluate(device.group_barrier(self.threads))

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For what the group's threads have all read, and one of them writes."""
        self.synchronise()
        with self.builder.when(equal(self.lane, 0)):
            yield


def _spans(frame: DeviceFrame, buckets: Buckets) -> Iterator[tuple[Walk, Expression, Expression]]:
    """The slots of all the lookups are numbered end to end."""
    start: Expression = ZERO
    for lookup in buckets.lookups:
        walk = Walk(frame, lookup)
        yield walk, start, start + walk.slots
        start += walk.slots


def sort_lookups(frame: DeviceFrame, buckets: Buckets) -> None:
    """There is one bucket, in order of id. `places` number its entries' slots, and `starts` has each slot's run."""
    builder, spans = frame.builder, list(_spans(frame, buckets))
    count = frame.sizes[buckets.ids.shape[0].root] = spans[-1][2]
    runs = frame.allocate(INDEX, [count], "runs")

    def id_in(walk: Walk, slot: Expression, place: Expression, id: Symbol) -> None:
        run = builder.first_where(0, walk.runs, lambda run: walk.end_position(run) > slot)
        with builder.when(run < walk.runs), builder.when(walk.first_position(run) <= slot):  # or the slot is padding
            builder.store(runs, place, run)
            builder.assign(id, walk.id_at(run, slot))

    def id_at(place: Expression) -> Expression:
        id = builder.variable(_NO_ROW, "id")
        for walk, start, stop in spans:
            with builder.when((start <= place) & (place < stop)):
                id_in(walk, builder.let(place - start, "slot"), place, id)
        return id

    frame.buffers.update(zip(buckets.operands, map(Buffer, (*sort(frame, count, id_at), runs))))


class Entries:
    """Those of sorted lookups."""

    def __init__(self, frame: DeviceFrame, buckets: Buckets) -> None:
        self.frame, self.builder, self.buckets = frame, frame.builder, buckets
        self.ids, self._places, self._runs = (frame.buffers[operand].data for operand in buckets.operands)
        self.count = frame.size(buckets.ids.shape[0])

    def opens_row(self, entry: Expression) -> Expression:
        before = Load(INDEX, self.ids, entry - 1, entry > 0)
        return (self.ids[entry] >= 0) & (equal(entry, 0) | not_equal(before, self.ids[entry]))

    def term(self, parts: Sequence[Contribution], row: Row, entry: Expression, at: Column, type: Type) -> Expression:
        builder = self.builder
        place, value = builder.let(self._places[entry], "place"), builder.variable(Constant(type, 0), "term")
        run = builder.let(self._runs[place], "run")
        for part, (_, start, stop) in zip(parts, _spans(self.frame, self.buckets)):
            with builder.when((start <= place) & (place < stop) | (len(parts) == 1)):
                term = entry_term(self.frame, part, row, run, builder.let(place - start, "slot"))
                builder.assign(value, cast(term(at), type))
        return value


class Gradients:
    """A popular row would keep one group busy for long, so the entries are cut into chunks.

    A first kernel sums what each chunk adds to the row of its first entry. A row then takes those sums as they are.
    """

    def __init__(self, entries: Entries, columns: GroupColumns, parts: Sequence[Contribution], chunk: int) -> None:
        self.entries, self.columns, self.parts, self.chunk = entries, columns, parts, chunk
        frame, builder = entries.frame, entries.builder
        self._chunks = ceiling_divide(entries.count, chunk)
        self.sums = frame.allocate(columns.element, [self._chunks, columns.width], "sums")
        with columns.launch("chunks", self._chunks), columns.places(self._chunks) as number:
            row = self.row(number * chunk)

            def store(at: Column) -> None:
                builder.store(self.sums, number * columns.width + at.flat, self._sum(row, row.place + chunk, at))

            with builder.when(row.id >= 0):
                columns.each(store)

    def row(self, entry: Expression) -> Row:
        return Row(self.entries.builder.let(self.entries.ids[entry], "id"), entry, lambda visit: None)

    def _sum(self, row: Row, stop: Expression, at: Column) -> Symbol:
        entries, builder, element = self.entries, self.entries.builder, self.columns.element
        total = builder.variable(Constant(element, 0), "total")
        with builder.loop(row.place, minimum(stop, entries.count), name="entry") as entry:
            builder.leave(not_equal(entries.ids[entry], row.id))
            builder.assign(total, total + entries.term(self.parts, row, entry, at, element))
        return total

    def of(self, row: Row, at: Column) -> Expression:
        """`row` is at the entry that opens it."""
        builder = self.entries.builder
        first = builder.let(ceiling_divide(row.place, self.chunk), "first")
        element, wide = self.columns.element, double_precision(self.columns.element)  # there may be many chunks
        total = builder.variable(cast(self._sum(row, first * self.chunk, at), wide), "total")
        with builder.loop(first, self._chunks, name="chunk") as number:
            builder.leave(not_equal(self.entries.ids[number * self.chunk], row.id))
            builder.assign(total, total + cast(self.sums[number * self.columns.width + at.flat], wide))
        return builder.let(cast(total, element), "gradient")


def sum_rows(frame: DeviceFrame, node: RowSums) -> None:
    """It waits to learn how many rows there are. Sorting again brings the entries that open them to the front."""
    builder, result, entries = frame.builder, node.result, Entries(frame, node.buckets)
    element, shape = type_of(result.dtype), frame.shape(result)
    _, openers = sort(frame, entries.count, lambda entry: select(entries.opens_row(entry), ZERO, ONE))
    offsets, count = frame.allocate(INDEX, [2], "offsets"), Symbol(INDEX, "rows")
    with frame.launch("count", ONE, 1):
        builder.store(offsets, 0, 0)
        builder.store(
            offsets, 1, builder.first_where(0, entries.count, lambda at: ~entries.opens_row(builder.let(openers[at])))
        )
    frame.steps.append(Fetch(count, offsets, 1))
    coordinates = frame.allocate(type_of(part_format(result, 0).levels[0].index_dtype), [count], "coordinates")
    values = frame.allocate(element, [count, *shape[1:]], result.name)
    columns = GroupColumns(frame, result, arithmetic_type(element))
    gradients = Gradients(entries, columns, node.parts, ENTRIES_IN_A_CHUNK)
    with columns.launch("rows", count), columns.places(count) as place:
        row = gradients.row(builder.let(openers[place], "entry"))
        with builder.when(equal(columns.lane, 0)):
            builder.store(coordinates, place, cast(row.id, coordinates.type.element))
        columns.each(
            lambda at: builder.store(values, place * columns.width + at.flat, cast(gradients.of(row, at), element))
        )
    frame.release(gradients.sums)
    levels = [LevelView(count, ZERO, offsets, NULL, coordinates, shape[0])]
    for extent in shape[1:]:
        levels.append(LevelView(levels[-1].size * extent, ZERO, NULL, NULL, NULL, extent))
    frame.buffers[result] = Buffer(values, (), (PartView(tuple(levels), {}),))
