"""The loops of `Substitute`, for any backend. The rows take turns; the right-hand side's columns are independent."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sparsa.compiler.graph.substitution import Substitute
from sparsa.compiler.loop.loop_expressions import Expression, as_index, equal, known, offset, typed
from sparsa.compiler.loop.types import type_of
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.notation.functions import FUNCTIONS


class Sweep:
    """Turns the columns from `first` to `last` of the right-hand side into the solution's, in place.

    A stored row of the matrix is either a row of the system, which gathers, or else a column, which scatters.
    `fail` takes the row at which the diagonal is zero.
    """

    def __init__(
        self, frame: Frame, node: Substitute, first: Expression, last: Expression, fail: Callable[[Expression], None]
    ) -> None:
        self.fail = fail
        self.frame, self.builder, self.node, self.first, self.last = frame, frame.builder, node, first, last
        by_columns, matrix = bool(node.matrix.order[0]), frame.buffers[node.matrix]
        self.is_lower, self.scatters = node.is_lower != by_columns, node.is_transposed != by_columns
        self.values, self.level = matrix.data, matrix.parts[0].levels[1] if node.matrix.is_sparse else None
        self.size = frame.size(node.b.shape[0])

    def run(self) -> None:
        builder, node = self.builder, self.node
        with builder.loop(0, self.size, name="step") as step:
            i = builder.let(step if self.is_lower != self.scatters else self.size - 1 - step, "row")
            start, stop, diagonal = self._triangle(i)
            own = self._row(i)
            if self.scatters:
                self._divide(i, own, diagonal)
            if len(node.b.shape) == 1:  # the row's own element stays in a register
                held = builder.variable(own[0], "x")
                with self._entries(i, start, stop) as (value, other):
                    if self.scatters:
                        builder.store(other, 0, other[0] - self._apply("multiply", value, held))
                    else:
                        builder.assign(held, held - self._apply("multiply", value, other[0]))
                builder.store(own, 0, held)
            else:
                with self._entries(i, start, stop) as (value, other), self._columns() as k:
                    target, source = (other, own) if self.scatters else (own, other)
                    builder.store(target, k, target[k] - self._apply("multiply", value, source[k]))
            if not self.scatters:
                self._divide(i, own, diagonal)

    def _apply(self, name: str, *operands: Expression) -> Expression:
        return FUNCTIONS[name].emit(self.builder, *map(self.builder.let, operands))

    def _row(self, i: Expression) -> Expression:
        x = self.frame.buffers[self.node.result]
        return self.builder.let(offset(x.data, i * x.strides[0]), "x")

    def _triangle(self, i: Expression) -> tuple[Expression, Expression, Expression]:
        """The positions of a row's entries in the strict triangle, and its diagonal. A search starts outside them."""
        builder, level = self.builder, self.level
        if level is None:
            start = builder.let(i * self.size, "start")
            ends = (start, start + i) if self.is_lower else (start + i + 1, start + self.size)
            return *ends, self.values[start + i]
        start, stop = (builder.variable(as_index(level.offsets[row]), "end") for row in (i, i + 1))
        diagonal = builder.variable(typed(0, type_of(self.node.b.dtype)), "diagonal")
        with builder.repeat(start < stop):
            position = builder.let(stop - 1 if self.is_lower else start, "position")
            j = builder.let(as_index(level.coordinates[position]), "column")
            builder.leave(j < i if self.is_lower else j > i)
            builder.assign(*((stop, position) if self.is_lower else (start, position + 1)))
            with builder.when(equal(j, i)):
                builder.assign(diagonal, self.values[position])
                builder.leave()
        return start, stop, diagonal

    @contextmanager
    def _entries(self, i: Expression, start: Expression, stop: Expression) -> Iterator[tuple[Expression, Expression]]:
        """Each value, and the row of the solution at its coordinate. The nearest, which is the newest, comes last."""
        with self.builder.loop(0, stop - start, name="entry") as entry:
            position = self.builder.let(start + entry if self.is_lower else stop - 1 - entry, "position")
            j = position - i * self.size if self.level is None else as_index(self.level.coordinates[position])
            yield self.builder.let(self.values[position], "value"), self._row(j)

    @contextmanager
    def _columns(self) -> Iterator[Expression]:
        builder, dtype = self.builder, self.node.b.dtype
        if known(self.last - self.first) == 1 or dtype.kind == "c":
            with builder.loop(self.first, self.last, name="k") as k:
                yield k
            return
        lanes = self.frame.target.vector_bytes // dtype.itemsize
        with builder.loop(self.first, self.last, lanes, "k") as k, builder.lanes(lanes, 0, self.last - k) as lane:
            yield k + lane

    def _divide(self, i: Expression, own: Expression, diagonal: Expression) -> None:
        if self.node.has_unit_diagonal:
            return
        builder, diagonal = self.builder, self.builder.let(diagonal, "diagonal")
        with builder.when(self._apply("equal", diagonal, typed(0, diagonal.type))):
            self.fail(i)
            builder.leave()
        with self._columns() as k:
            builder.store(own, k, self._apply("divide", own[k], diagonal))
