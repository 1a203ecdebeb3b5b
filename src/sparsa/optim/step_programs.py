"""The programs of a step: from given gradients, or from a loss, with its forward and backward passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from sparsa.compiler.formats.format import as_format
from sparsa.compiler.graph.autodiff import backpropagate
from sparsa.compiler.graph.format_changes import convert
from sparsa.compiler.graph.gather_analysis import hoist_lookups
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.row_gradients import (
    Contribution,
    RowTerm,
    WholeReadError,
    contributions,
    listed,
    row_sparse_gradient,
)
from sparsa.compiler.graph.views import View, copy
from sparsa.compiler.notation.expressions import Number, Operand
from sparsa.compiler.notation.notation_printer import public_format
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops.dense_indexing import as_array
from sparsa.optim.catch_up_reads import may_lag
from sparsa.optim.gradients import clip_by_norm
from sparsa.optim.sharing import sharing_inputs
from sparsa.optim.table_layout import Layout, Table
from sparsa.optim.table_nodes import CatchUp, EntryTerm, Rows, TableNode, Update, grouped_rows
from sparsa.tracing import pytrees
from sparsa.tracing.cotangents import in_form_of
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import TensorTracer, Tracer
from sparsa.transforms.grad import scalar_loss


class Member(NamedTuple):
    """What a program needs to know of one parameter. Its arguments are the weights, then what the layout names."""

    layout: Layout
    is_scalar: bool
    obstacle: str | None


class _Traced(NamedTuple):
    table: Table
    value: TensorTracer


def _tables(trace: Trace, members: Sequence[Member], arguments: Iterator[Tracer]) -> list[_Traced]:
    added = (trace.add_table(next(arguments), member.layout, arguments, member.is_scalar) for member in members)
    return [_Traced(Table(*parts), value) for parts, value in added]


def _require_catch_up(member: Member) -> None:
    if member.obstacle and member.layout.rule:
        raise SparsaValueError(
            f"{member.layout.rule.label} with these options cannot take an exact row-sparse step: {member.obstacle}. "
            "Use AdamW, whose weight decay is decoupled, or lazy=True, which leaves the other rows still."
        )


def _update_from(trace: Trace, table: Table, gradient: Operand, catches_up: bool) -> list[TableNode]:
    """The caller adds the nodes, after what the other tables need, so that alike ones can become one loop."""
    graph, part = trace.graph, listed(gradient)
    rows = Rows(part.lookup.ids(graph)) if gradient.is_sparse else None
    is_behind = catches_up and may_lag(trace, table, whole=rows is None)
    return [*[CatchUp(table, rows)] * is_behind, Update(table, rows, (EntryTerm.of(graph, table, part),))]


def _update_by_rows(graph: Graph, table: Table, parts: Sequence[Contribution]) -> Update:
    rows = grouped_rows(graph, table, [part.lookup for part in parts])
    return Update(table, rows, tuple(EntryTerm.of(graph, table, part) for part in parts))


def _unshared(graph: Graph, operand: Operand) -> Operand:
    """A view or an argument may be a parameter's own memory, which is about to change."""
    is_view = any(isinstance(node, View) and node.result is operand for node in graph.nodes)
    return copy(graph, operand) if is_view or any(operand is given for _, given in graph.inputs) else operand


def from_gradients(trace: Trace, members: Sequence[Member], numbers: Sequence[int], *given: Tracer) -> None:
    """The gradients follow the members' arguments. `numbers` are the members' places in the optimizer."""
    graph, arguments = trace.graph, iter(given)
    tables = _tables(trace, members, arguments)
    inputs = list(arguments)
    sharing = sharing_inputs(graph, [table for table, _ in tables], [table.weight for table, _ in tables])
    gradients = [
        copy(graph, gradient) if isinstance(source, TensorTracer) and source.operand in sharing else gradient
        for source, gradient in zip(inputs, map(_checked_gradient, numbers, members, tables, inputs))
    ]
    steps = [_update_from(trace, table, gradient, catches_up=True) for (table, _), gradient in zip(tables, gradients)]
    graph.nodes += (node for own in steps for node in own)
    trace.forget_tables()


def _checked_gradient(number: int, member: Member, traced: _Traced, gradient: Tracer) -> Operand:
    trace: Trace = gradient._trace
    table, value = traced
    if gradient.example_shape != value.example_shape:
        raise SparsaValueError(
            f"gradient {number} has shape {gradient.example_shape}, and its parameter has {value.example_shape}"
        )
    if gradient.dtype.kind in "bc" or not (is_inexact(gradient.dtype) or gradient.dtype.kind in "iu"):
        raise SparsaTypeError(f"gradient {number} must hold real numbers, not {gradient.dtype}")
    for size, other in zip(gradient.sizes, value.sizes):
        size.unify(other)
    if not gradient.is_sparse:
        array = as_array(trace, gradient)
        return trace.tensor_of(array.reshape(1) if member.is_scalar else array).operand
    _require_catch_up(member)
    operand, format = trace.tensor_of(gradient).operand, as_format("row_sparse", len(table.weight.shape))
    return operand if public_format(operand) == format else convert(trace.graph, operand, format)


def from_loss(
    trace: Trace,
    loss: Callable[..., Any],
    members: Sequence[Member],
    shape: pytrees.Shape,
    has_aux: bool,
    clips: bool,
    *given: Tracer,
) -> Any:
    """The members' arguments are followed by the largest norm, if it `clips`, and then by the batch."""
    graph, arguments = trace.graph, iter(given)
    tables = _tables(trace, members, arguments)
    max_norm = next(arguments) if clips else None
    batch, keywords = pytrees.unflatten(shape, arguments)
    returned = loss(*(value for _, value in tables), *batch, **keywords)
    weights = [table.weight for table, _ in tables]
    dense, sparse = _differentiate(trace, scalar_loss(trace, returned, has_aux).operand, weights)
    for member, weight in zip(members, weights):
        if weight in sparse:
            _require_catch_up(member)
    if max_norm is not None:  # the norm has to be known before any row moves, so these gradients are stored
        found = dense | {weight: row_sparse_gradient(graph, weight, terms) for weight, terms in sparse.items()}
        clipped = clip_by_norm([TensorTracer(trace, gradient) for gradient in found.values()], max_norm)
        dense, sparse = {weight: gradient.operand for weight, gradient in zip(found, clipped)}, {}
    changing = {*sparse, *sharing_inputs(graph, [table for table, _ in tables], list(sparse))}
    parts = {weight: contributions(graph, weight, terms, changing) for weight, terms in sparse.items()}
    stored = {weight: _unshared(graph, gradient) for weight, gradient in dense.items()}
    leaves: list[Any] = []
    result_shape = pytrees.flatten(returned, leaves)
    results = [trace.tensor_of(leaf).operand for leaf in leaves]
    results = [copy(graph, r) if r in results[:n] else _unshared(graph, r) for n, r in enumerate(results)]
    read = (operand for own in parts.values() for part in own for operand in part.operands if operand not in weights)
    trace.catch_up_tables([*results, *stored.values(), *read])
    # A table's gradient may read a dense parameter, so the tables go first.
    updates: list[TableNode] = [_update_by_rows(graph, t, parts[t.weight]) for t, _ in tables if t.weight in parts]
    for table, _ in tables:
        if table.weight in stored:
            updates += _update_from(trace, table, stored[table.weight], catches_up=False)
    graph.nodes += updates
    return pytrees.unflatten(result_shape, (TensorTracer(trace, result) for result in results))


def _differentiate(
    trace: Trace, loss: Operand, weights: Sequence[Operand]
) -> tuple[dict[Operand, Operand], dict[Operand, list[RowTerm]]]:
    """The dense gradients, and the terms of those parameters that are only read by rows. An unused one has neither."""
    graph, by_rows = trace.graph, list(weights)
    hoist_lookups(graph, weights)
    seed = define(graph, (), Number(loss.dtype, 1.0))
    nodes, known = graph.nodes, graph.known
    while True:
        graph.nodes, graph.known = list(nodes), dict(known)
        terms = {weight: list[RowTerm]() for weight in by_rows}
        try:
            found = backpropagate(graph, 0, {loss: seed}, weights, terms)
        except WholeReadError as error:
            by_rows.remove(error.table)
        else:
            dense = {weight: in_form_of(trace, part, weight) for weight, part in zip(weights, found) if part}
            return dense, {weight: own for weight, own in terms.items() if own}
