"""Selects and joins compressed rows on a CPU: counts each new row's entries, and then copies them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sparsa import heuristics
from sparsa.backends.cpu.runtime.threads import count_tasks, even_share
from sparsa.compiler.formats.levels import LevelView
from sparsa.compiler.graph.splices import Splice
from sparsa.compiler.loop.loop_expressions import ZERO, Expression, as_index, cast, maximum, minimum, offset, select
from sparsa.compiler.loop.types import INDEX, type_of
from sparsa.compiler.lower.built_patterns import dense_level, sparse_level
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.schedule.space import part_format
from sparsa.storage.handle import PartView
from sparsa.storage.radix_sort import bit_length, insertion_sort, sort_bucket

_LANES = 8
_Span = tuple[Expression, Expression]


class _Piece(NamedTuple):
    """Its entries' positions count from `first`, and its columns from `shift`."""

    rows: Expression
    level: LevelView
    values: Expression | None
    first: Expression
    shift: Expression


def splice(frame: Frame, node: Splice) -> None:
    _Splicing(frame, node).emit()


class _Splicing:
    def __init__(self, frame: Frame, node: Splice) -> None:
        self.frame, self.builder, self.node, self.pieces = frame, frame.builder, node, list[_Piece]()
        first, shift, format = ZERO, ZERO, part_format(node.result, 0)
        for piece in node.pieces:
            top, level = frame.part(piece, 0).levels
            self.pieces.append(_Piece(top.size, level, frame.buffers[piece].values, first, shift))
            first, shift = first + level.size, shift + level.extent if node.is_side_by_side else shift
        self.rows, self.extent = (as_index(own.extent(frame.shape(node.result))) for own in format.coordinates)
        self.is_in_turn = not (node.is_side_by_side or node.rows or node.columns)
        self.offsets = frame.allocate(INDEX, [self.rows + 1], "offsets")
        self.longest = self.builder.local(INDEX, 1, "longest")
        self._count()
        self.count = self._once_counted(self.offsets, self.rows)
        self.coordinates = frame.allocate(type_of(format.levels[1].index_dtype), [self.count], "coordinates")
        has_values = node.result.has_values
        self.values = frame.allocate(type_of(node.result.dtype), [self.count], "values") if has_values else None

    def emit(self) -> None:
        if self.is_in_turn:
            for piece in self.pieces:
                with self.frame.shares(piece.level.size, 1) as (start, stop):
                    self._copy(piece, (start, stop), self.builder.let(piece.first + start), None)
        elif self.node.columns:
            self._fill_and_sort()
        else:
            self._fill()
        levels = dense_level(self.rows), sparse_level(self.count, self.offsets, self.coordinates, self.extent)
        self.frame.buffers[self.node.result] = Buffer(self.values, (), (PartView(levels, {}),))

    def _once_counted(self, array: Expression, place: Expression) -> Expression:
        value = self.builder.variable(0, "count")
        with self.builder.when(self.frame.status.ok):
            self.builder.assign(value, array[place])
        return self.builder.let(value, "count")

    def _span(self, piece: _Piece, row: Expression) -> _Span:
        old = self.builder.let(as_index(self.frame.buffers[self.node.rows].data[row])) if self.node.rows else row
        start, stop = (self.builder.let(as_index(piece.level.offsets[at]), "position") for at in (old, old + 1))
        return start, stop

    def _new_columns(self, position: Expression) -> _Span:
        assert self.node.columns is not None
        offsets = self.frame.part(self.node.columns, 0).levels[1].offsets
        column = self.builder.let(as_index(self.pieces[0].level.coordinates[position]), "column")
        return self.builder.let(as_index(offsets[column])), self.builder.let(as_index(offsets[column + 1]))

    def _count(self) -> None:
        frame, builder, offsets = self.frame, self.builder, self.offsets
        if self.is_in_turn:
            for piece, top in zip(self.pieces, itertools.accumulate((own.rows for own in self.pieces), initial=ZERO)):
                with frame.each("row", piece.rows + 1) as row:
                    builder.store(offsets, top + row, piece.first + as_index(piece.level.offsets[row]))
            return
        with frame.shares(self.rows, 32 if self.node.columns else 2) as rows, builder.loop(*rows) as row:
            spans = [self._span(piece, row) for piece in self.pieces]
            length = builder.variable(0 if self.node.columns else sum((stop - start for start, stop in spans), ZERO))
            if self.node.columns:
                with builder.loop(*spans[0]) as position:
                    start, stop = self._new_columns(position)
                    builder.assign(length, length + stop - start)
            builder.store(offsets, row + 1, length)
        with frame.kernel():
            total, longest = builder.variable(0, "total"), builder.variable(0, "longest")
            builder.store(offsets, 0, 0)
            with builder.loop(1, self.rows + 1) as row:
                builder.assign(longest, maximum(longest, offsets[row]))
                builder.assign(total, total + offsets[row])
                builder.store(offsets, row, total)
            builder.store(self.longest, 0, longest)

    @contextmanager
    def _shared_rows(self, cycles: int) -> Iterator[_Span]:
        """Each task's rows, which have about equally many entries."""
        builder = self.builder
        with self.frame.kernel():
            work = builder.let(self.count + heuristics.ROW_WEIGHT * self.rows, "work")
            with builder.parallel(tasks := builder.let(count_tasks(work * cycles, self.rows, 4), "tasks")) as task:

                def cut(share: Expression) -> Expression:
                    return builder.first_where(
                        0, self.rows, lambda r: self.offsets[r] + heuristics.ROW_WEIGHT * r >= share
                    )

                yield (
                    cut(builder.let(even_share(work, task, tasks))),
                    cut(builder.let(even_share(work, task + 1, tasks))),
                )

    def _fill(self) -> None:
        builder = self.builder
        with self._shared_rows(1) as (first, last):
            end = builder.let(self.offsets[last], "end")
            with builder.loop(first, last, name="row") as row:
                if self.node.rows:
                    piece, ahead = self.pieces[0], builder.let(minimum(row + heuristics.SPLICED_ROWS_AHEAD, last - 1))
                    for array in filter(lambda own: own is not None, (piece.level.coordinates, piece.values)):
                        builder.prefetch(array, self._span(piece, ahead)[0])  # type: ignore[arg-type]
                target = builder.let(self.offsets[row], "target")
                for piece in self.pieces:
                    start, stop = self._span(piece, row)
                    self._copy(piece, (start, stop), target, end)
                    target = builder.let(target + stop - start, "target")

    def _move(self, piece: _Piece, source: Expression, target: Expression, column: Expression) -> None:
        self.builder.store(self.coordinates, target, cast(column, self.coordinates.type.element))
        if self.values is not None:
            value = piece.first + source if self.node.holds_positions or piece.values is None else piece.values[source]
            self.builder.store(self.values, target, cast(value, self.values.type.element))

    def _copy(self, piece: _Piece, span: _Span, target: Expression, end: Expression | None) -> None:
        """Before the `end` of a task's share, a short row's last vector may spill over what is yet to be written."""
        builder, (start, stop), narrow = self.builder, span, self.coordinates.type.element

        def move(source: Expression) -> None:
            self._move(
                piece, source, source + gap, cast(piece.level.coordinates[source], narrow) + cast(piece.shift, narrow)
            )

        gap, whole = builder.let(target - start, "gap"), builder.variable(stop - (stop - start & _LANES - 1), "whole")
        if end is not None:
            with builder.when(stop + _LANES <= minimum(piece.level.size, end - gap)):
                builder.assign(whole, stop)
        with builder.loop(start, whole, _LANES) as first, builder.lanes(_LANES) as lane:
            move(first + lane)
        with builder.loop(whole, stop) as source:
            move(source)

    def _fill_and_sort(self) -> None:
        """A word holds an entry's new column, above its place in the old row."""
        assert self.node.columns is not None
        frame, builder, (piece,) = self.frame, self.builder, self.pieces
        columns, longest = (
            frame.part(self.node.columns, 0).levels[1].coordinates,
            self._once_counted(self.longest, ZERO),
        )
        low_bit, bits = (builder.let(bit_length(size), "bits") for size in (piece.level.extent, self.extent))
        with self._shared_rows(16) as rows, frame.scratch(INDEX, [2 * longest], "words") as words:
            counts, spare = builder.local(INDEX, 1 << heuristics.MOST_DIGIT_BITS, "counts"), offset(words, longest)
            with builder.loop(*rows, name="row") as row:
                (start, stop), target = self._span(piece, row), builder.let(self.offsets[row], "target")
                length, filled = builder.let(self.offsets[row + 1] - target, "length"), builder.variable(0, "filled")
                is_long = builder.let(length > heuristics.LONGEST_INSERTION_SORT, "is_long")
                listed = builder.let(offset(words, select(is_long, longest, 0)), "listed")
                with builder.loop(start, stop) as position, builder.loop(*self._new_columns(position)) as member:
                    builder.store(listed, filled, as_index(columns[member]) << low_bit | position - start)
                    builder.assign(filled, filled + 1)
                builder.branch(
                    is_long,
                    lambda: sort_bucket(builder, spare, words, ZERO, length, low_bit, bits, counts),
                    lambda: insertion_sort(builder, words, ZERO, length, low_bit, length * length),
                )
                with builder.loop(0, length) as place:
                    word = builder.let(words[place], "word")
                    self._move(piece, start + (word & (as_index(1) << low_bit) - 1), target + place, word >> low_bit)
