"""`keep` and `keep_top`, whose results' patterns depend on values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import SupportsIndex

import numpy as np

from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import TensorLike
from sparsa.compiler.formats.format import may_repeat
from sparsa.compiler.graph import keep_node
from sparsa.compiler.graph.format_changes import storage_order
from sparsa.compiler.graph.graph_builder import store
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.graph.passes.fusion import is_manageable
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Index,
    Number,
    Previous,
    Reduce,
    apply,
    cast,
    indices_for,
    map_children,
    sparse_accesses,
    subexpressions,
    substitute,
)
from sparsa.compiler.notation.keep_functions import Selection
from sparsa.compiler.notation.presence import ALWAYS, footprint, masked
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.storage.checks import checked_integer
from sparsa.storage.structure import checked_axis
from sparsa.tracing.terms import typed
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import TensorTracer, Tracer


def keep(x: TensorLike, condition: TensorLike) -> Tensor:
    """The entries at which a condition holds. Under `jit`, those that it drops from a product are never stored.

    Parameters
    ----------
    x
        A sparse tensor, or a dense array, all of whose elements are entries.
    condition
        Dense or sparse, and broadcastable to the shape of `x`. It holds where it is not zero, and not absent.

    Returns
    -------
    Tensor
        Sparse, with the shape of `x`. Only the entries that it has pass a gradient back.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.keep(A, A > 1).values
    array([2., 3.])
    """
    return call(_keep, (), (x, condition), ("x", "condition"))  # type: ignore[no-any-return]


def keep_top(x: TensorLike, k: SupportsIndex, axis: SupportsIndex = -1) -> Tensor:
    """The `k` largest stored entries along an axis. Under `jit`, the rest of a sparse product is never stored.

    Parameters
    ----------
    x
        A sparse tensor, or a dense array, all of whose elements are entries.
    k
        The most entries that each row keeps. Of equal values the first are kept, and NaN counts as largest.
    axis
        The dimension that the rows lie along.

    Returns
    -------
    Tensor
        Sparse, with the shape of `x`. Only the entries that it has pass a gradient back.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, -3, 0]], "csr")
    >>> sa.keep_top(A, 1).to_numpy()
    array([[ 0.,  0.,  2.],
           [ 0., -3.,  0.]])
    """
    return call(largest, (checked_integer(axis, "axis"), False), (x, k), ("x", "k"))  # type: ignore[no-any-return]


def _keep(trace: Trace, x: Tracer, condition: Tracer) -> TensorTracer:
    shapes, indices = (condition.example_shape, x.example_shape), indices_for(x.sizes)
    if not x.ndim:
        raise SparsaValueError("keep needs a tensor with at least one dimension")
    if condition.ndim > x.ndim or any(own not in (1, size) for own, size in zip(shapes[0][::-1], shapes[1][::-1])):
        raise SparsaValueError(f"a condition of shape {shapes[0]} cannot be broadcast to the shape {shapes[1]}")
    value = x.at(indices).expression
    holds = condition.broadcast_at(indices[x.ndim - condition.ndim :]).expression
    if isinstance(holds, Reduce):  # a sparse tensor of one element is broadcast as its sum
        holds = store(trace.graph, holds)
    holds = cast(holds, np.dtype(bool))
    if isinstance(value, Access) and may_repeat(value.operand.format):
        if any(footprint(access) == footprint(value) for access in sparse_accesses(holds)):  # each repeat has its own
            passed = trace.define(indices, typed(masked(value, apply("where", holds, value, Number(value.dtype, 0)))))
            value = Access(passed.operand, indices)
    return selected(trace, indices, Selection(value, _undensified(trace.graph, holds)), adopts=x.kind is None)


def largest(trace: Trace, axis: int, takes_absent: bool, x: Tracer, k: Tracer) -> TensorTracer:
    indices = indices_for(x.sizes)
    along = indices[checked_axis(axis, x.ndim)]
    if x.dtype.kind == "c":
        raise SparsaTypeError("complex numbers have no largest; select by abs(x) or by the real part")
    selection = Selection(x.at(indices).expression, None, k.as_size("k"), takes_absent and x.is_sparse)
    order = indices if takes_absent else _stored_order(selection.value, indices)
    return selected(trace, indices, selection, sorted(order, key=lambda index: index is along), x.kind is None)


def selected(
    trace: Trace, indices: Sequence[Index], selection: Selection, order: Sequence[Index] = (), adopts: bool = False
) -> TensorTracer:
    """By default, the result is stored in the order of the value that is selected from."""
    result = keep_node.keep(trace.graph, indices, selection, order or _stored_order(selection.value, indices))
    return TensorTracer(trace, result, None if adopts else result.dtype)


def _stored_order(value: Expression, indices: Sequence[Index]) -> Sequence[Index]:
    return next(map(storage_order, sparse_accesses(value)), indices)


def _undensified(graph: Graph, condition: Expression) -> Expression:
    """With the formula in place of each dense array that is made of sparse ones, as `A >= 0` and `~visited` are."""
    if not isinstance(condition, Access):
        return map_children(condition, lambda child: _undensified(graph, child))
    maker = None if condition.operand.structure else keep_node.maker_of(graph.nodes, condition.operand)
    if maker is None or not _is_elementwise(maker) or any(n.writes for n in graph.nodes[graph.nodes.index(maker) :]):
        return condition
    formula = _undensified(graph, substitute(maker.value, dict(zip(maker.target.indices, condition.subscripts))))
    sparse = sparse_accesses(formula)
    is_direct = all(isinstance(subscript, Index) for access in sparse for subscript in access.subscripts)
    return masked(ALWAYS, formula) if sparse and is_direct and is_manageable(formula) else condition


def _is_elementwise(node: Compute) -> bool:
    has_order = any(isinstance(part, Reduce | Previous) for part in subexpressions(node.value))
    return not (has_order or node.target.is_scatter) and node.schedule is None
