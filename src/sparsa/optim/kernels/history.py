"""What each past sparse step did to an idle row, kept so that any gap is crossed in constant time.

A step only logs its scalars. Before rows next catch up, the new steps are *tabulated*. The steps are cut into
blocks: `near[s]` is the product of the matrices from step `s` to the end of its block, or to now; and `far[b]`
is that from the end of block `b` to the start of the current one. Nothing is ever divided out of a product, so
factors that decay to nothing lose no accuracy.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sparsa.compiler.loop.loop_expressions import ZERO, Constant, Expression, as_index, cast, equal, select, unary
from sparsa.compiler.loop.types import FLOAT64
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.optim.kernels.table_rows import TableView, evaluator
from sparsa.optim.table_layout import SPARSE_STEPS, TABULATED

BLOCK = 256
_NEGLIGIBLE = 1e-150  # its square is not subnormal, which would be slow

Matrix = Mapping[tuple[int, int], Expression]


class History:
    def __init__(self, view: TableView) -> None:
        assert view.layout.idle_step is not None
        self.view, self.builder, self.idle_step = view, view.builder, view.layout.idle_step
        self.clock = view.data("clock")
        self._identity = {entry: Constant(FLOAT64, float(entry[0] == entry[1])) for entry in self.idle_step.entries}

    def _place(self, name: str, row: int, column: Expression) -> Expression:
        """Each array has a row for each quantity, so that consecutive steps make a vector."""
        return self.view.frame.buffers[self.view.table.array(name)].strides[0] * row + column

    def load(self, name: str, row: int, column: Expression) -> Expression:
        return self.builder.let(self.view.data(name)[self._place(name, row, column)], name)

    def matrix(self, name: str, column: Expression) -> Matrix:
        return {entry: self.load(name, row, column) for row, entry in enumerate(self.idle_step.entries)}

    def _store(self, name: str, column: Expression, values: Sequence[Expression]) -> None:
        data = self.view.data(name)
        for row, value in enumerate(values):
            self.builder.store(data, self._place(name, row, column), cast(value, data.type.element))

    def record(self, scalars: Sequence[Expression]) -> None:
        self._store("log", as_index(self.clock[SPARSE_STEPS]), scalars)
        self.view.set_clock(SPARSE_STEPS, self.clock[SPARSE_STEPS] + 1)

    def product(self, later: Matrix, earlier: Matrix) -> Matrix:
        def entry(row: int, column: int) -> Expression:
            terms = [
                later[row, via] * factor
                for (via, own), factor in earlier.items()
                if own == column and (row, via) in later
            ]
            return self.builder.let(sum(terms[1:], terms[0]) if terms else Constant(FLOAT64, 0))

        return {own: entry(*own) for own in self.idle_step.entries}

    def _extend(self, name: str, start: Expression, stop: Expression, later: Matrix) -> None:
        def extend(column: Expression, _: Point) -> None:
            values = self.product(later, self.matrix(name, column)).values()
            self._store(name, column, [select(unary("absolute", value) < _NEGLIGIBLE, 0, value) for value in values])

        shape = Shape(self.view.frame.target.lanes(FLOAT64.size))
        count(self.builder, Range((start,), (stop,)), shape, Point(), extend)

    def tabulate(self) -> None:
        builder, idle_step, identity = self.builder, self.idle_step, [*self._identity.values()]
        with builder.loop(self.clock[TABULATED], self.clock[SPARSE_STEPS], name="step") as step:
            logged = {scalar: self.load("log", row, step) for row, scalar in enumerate(idle_step.rule.scalars)}
            values = evaluator(self.view.frame, logged)
            self._store("coefficients", step, [*map(values.value, idle_step.coefficients)])
            with builder.when(equal(step, 0)):
                self._store("near", step, identity)
                self._store("far", step, identity)
            block = builder.let(step // BLOCK, "block")
            self._extend("near", block * BLOCK, step + 1, {at: values.value(v) for at, v in idle_step.matrix.items()})
            self._store("near", step + 1, identity)
            with builder.when(equal((step + 1) % BLOCK, 0)):
                self._extend("far", ZERO, block, self.matrix("near", block * BLOCK))
                self._store("far", block + 1, identity)
        self.view.set_clock(TABULATED, self.clock[SPARSE_STEPS])

    def beyond(self, block: Expression, current: Expression, recent: Matrix) -> Matrix:
        """The product from the end of a block to now. `recent` is that over the `current` block."""
        far = self.product(recent, self.matrix("far", block))
        return {entry: self.builder.let(select(block < current, far[entry], self._identity[entry])) for entry in far}
