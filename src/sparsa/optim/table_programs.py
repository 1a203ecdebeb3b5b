"""The programs by which a parameter catches its rows up and reads them."""

from __future__ import annotations

from collections.abc import Sequence

from sparsa.compiler.graph.views import densified
from sparsa.compiler.notation.expressions import array_operand
from sparsa.ops.lookups import take
from sparsa.optim.table_layout import Layout, Table
from sparsa.optim.table_nodes import CatchUp, ReadRows, Rows
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import TensorTracer


def _table(layout: Layout, arrays: Sequence[TensorTracer]) -> Table:
    return Table(arrays[0].operand, layout, tuple(array.operand for array in arrays[1:]))


def settle(trace: Trace, layout: Layout, initializes: bool, *arrays: TensorTracer) -> None:
    trace.graph.nodes.append(CatchUp(_table(layout, arrays), None, initializes))


def touch(trace: Trace, value: TensorTracer, rows: TensorTracer) -> None:
    """A read catches its rows up, even if nothing is made of it."""
    take(value.reshape(1) if not value.ndim else value, rows)


def read(
    trace: Trace, layout: Layout, numbers: Sequence[int], rows: TensorTracer, *arrays: TensorTracer
) -> list[TensorTracer]:
    table, results = _table(layout, arrays), {}
    for number in numbers:
        is_per_row = layout.rule and layout.rule.variables[number].per_row
        dtype = layout.rule.dtype if layout.rule and number else table.weight.dtype
        shape = rows.sizes + (() if is_per_row else table.weight.shape[1:])
        results[number] = array_operand(trace.graph.fresh_name(), dtype, shape)
    trace.graph.nodes.append(
        ReadRows(table, Rows(densified(trace.graph, rows.operand)), tuple(results), tuple(results.values()))
    )
    return [TensorTracer(trace, result) for result in results.values()]
