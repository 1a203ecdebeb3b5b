"""Gives each row of a table to a group of a GPU's threads, which sums the row's entries in their order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from sparsa import heuristics
from sparsa.backends.cuda.device_plan import power_of_two_from
from sparsa.backends.cuda.launch_frame import DeviceFrame
from sparsa.compiler.loop import device
from sparsa.compiler.loop.compensated import double_precision
from sparsa.compiler.loop.loop_expressions import (
    ZERO,
    Constant,
    Expression,
    Symbol,
    as_index,
    cast,
    ceiling_divide,
    equal,
    known,
    maximum,
    minimum,
    not_equal,
)
from sparsa.compiler.loop.types import Type
from sparsa.compiler.notation.expressions import Operand
from sparsa.optim.kernels.table_rows import Column, Columns, Row
from sparsa.optim.kernels.update import entry_term, in_lookup
from sparsa.optim.table_layout import Table
from sparsa.optim.table_nodes import EntryTerm, Rows


class GroupColumns(Columns):
    """A row goes to a group of `threads`, which take its elements in turn."""

    frame: DeviceFrame

    def __init__(self, frame: DeviceFrame, operand: Operand, element: Type) -> None:
        super().__init__(frame, operand, element)
        self.threads = min(power_of_two_from(known(self.width) or device.WARP), device.WARP)
        self.lane, self._groups = device.THREAD & self.threads - 1, heuristics.GPU_THREADS // self.threads

    @contextmanager
    def launch(self, name: str, rows: Expression) -> Iterator[None]:
        """It runs even if there are no rows."""
        with self.frame.launch(name, maximum(ceiling_divide(rows, self._groups), 1), heuristics.GPU_THREADS):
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


class Entries:
    """Those of grouped rows."""

    def __init__(self, frame: DeviceFrame, table: Table, rows: Rows) -> None:
        assert rows.order is not None
        self.frame, self.builder, self.extent = frame, frame.builder, frame.size(table.weight.shape[0])
        self.ids, self._order, self.count = (
            frame.buffers[rows.ids].data,
            frame.buffers[rows.order].data,
            frame.value_count(rows.ids),
        )

    def id(self, entry: Expression) -> Expression:
        return self.builder.let(as_index(self.ids[entry]), "id")

    def term(self, parts: Sequence[EntryTerm], row: Row, entry: Expression, at: Column, type: Type) -> Expression:
        builder, value = self.builder, self.builder.variable(Constant(type, 0), "term")

        def evaluate(part: EntryTerm, place: Expression) -> None:
            builder.assign(value, cast(entry_term(self.frame, part, row, place)(at), type))

        in_lookup(self.frame, parts, builder.let(as_index(self._order[entry]), "place"), evaluate)
        return value


class Gradients:
    """A popular row would keep one group busy for long, so the entries are cut into chunks.

    A first kernel sums what each chunk adds to the row of its first entry. A row then takes those sums as they are.
    """

    def __init__(self, entries: Entries, columns: GroupColumns, parts: Sequence[EntryTerm], chunk: int) -> None:
        self.entries, self.columns, self.parts, self.chunk = entries, columns, parts, chunk
        frame, builder = entries.frame, entries.builder
        self._chunks = ceiling_divide(entries.count, chunk)
        self.sums = frame.allocate(columns.element, [self._chunks, columns.width], "sums")
        with columns.launch("chunks", self._chunks), columns.places(self._chunks) as number:
            row = self.row(number * chunk)

            def store(at: Column) -> None:
                builder.store(self.sums, number * columns.width + at.flat, self._sum(row, row.place + chunk, at))

            with builder.when(row.id < entries.extent):
                columns.each(store)

    def row(self, entry: Expression) -> Row:
        return Row(self.entries.id(entry), entry)

    def _sum(self, row: Row, stop: Expression, at: Column) -> Symbol:
        entries, builder, element = self.entries, self.entries.builder, self.columns.element
        total = builder.variable(Constant(element, 0), "total")
        with builder.loop(row.place, minimum(stop, entries.count), name="entry") as entry:
            builder.leave(not_equal(entries.id(entry), row.id))
            builder.assign(total, total + entries.term(self.parts, row, entry, at, element))
        return total

    def of(self, row: Row, at: Column) -> Expression:
        """`row` is at the entry that opens it."""
        builder = self.entries.builder
        first = builder.let(ceiling_divide(row.place, self.chunk), "first")
        element, wide = self.columns.element, double_precision(self.columns.element)  # there may be many chunks
        total = builder.variable(cast(self._sum(row, first * self.chunk, at), wide), "total")
        with builder.loop(first, self._chunks, name="chunk") as number:
            builder.leave(not_equal(self.entries.id(number * self.chunk), row.id))
            builder.assign(total, total + cast(self.sums[number * self.columns.width + at.flat], wide))
        return builder.let(cast(total, element), "gradient")
