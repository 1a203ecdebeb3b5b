"""`softmax` and `log_softmax`, over stored entries."""

from __future__ import annotations

from sparsa import heuristics
from sparsa.array.type_aliases import ArrayResult, AxisLike, TensorLike
from sparsa.compiler.graph.folding import count_present
from sparsa.compiler.graph.graph_builder import store
from sparsa.compiler.graph.views import copy
from sparsa.compiler.notation.expressions import Access, Reduce, apply, cast, indices_for, total
from sparsa.compiler.notation.monoids import MAX
from sparsa.compiler.notation.presence import ALWAYS, Presence, masked, presence
from sparsa.compiler.notation.promotion import accumulator_dtype, mean_dtype
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError
from sparsa.ops.reductions import Axes, indices_at, optional_axes
from sparsa.tracing.terms import typed
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import Tracer


def softmax(x: TensorLike, axis: AxisLike | None = -1) -> ArrayResult:
    """The softmax over the stored entries along an axis. The result has the same pattern.

    Parameters
    ----------
    x
        Real values. An absent entry takes no part, as if it were minus infinity.
    axis
        The dimensions over which the result sums to one.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> sa.softmax(sa.asarray([[2.0, 0, 2], [0, 3, 0]], "csr")).to_numpy()
    array([[0.5, 0. , 0.5],
           [0. , 1. , 0. ]])
    """
    return call(_softmax, (optional_axes(axis), False), (x,), "x")


def log_softmax(x: TensorLike, axis: AxisLike | None = -1) -> ArrayResult:
    """The logarithm of `softmax` at each stored entry, computed without underflow.

    Parameters
    ----------
    x
        Real values. An absent entry takes no part, and stays absent.
    axis
        As for `softmax`.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> sa.log_softmax(sa.asarray([[2.0, 0, 2], [0, 3, 0]], "csr")).values.round(3)
    array([-0.693, -0.693,  0.   ])
    """
    return call(_softmax, (optional_axes(axis), True), (x,), "x")


def _softmax(trace: Trace, axes: Axes, takes_logarithm: bool, x: Tracer) -> Tracer:
    graph, indices = trace.graph, indices_for(x.sizes)
    over, element = indices_at(indices, axes), x.at(indices).expression
    if element.dtype.kind == "c":
        raise SparsaTypeError(f"softmax takes real values, not {element.dtype}")
    dtype = mean_dtype(element.dtype)
    element, stored = cast(element, accumulator_dtype(dtype)), presence(element)
    largest = Reduce(MAX, over, element)
    rows: Presence = ALWAYS
    if x.is_sparse:  # too many rows for a dense array of them are kept sparse
        extents = [index.extent for index in indices if index not in over]
        is_wide = not all(graph.is_at_most(extent, heuristics.MOST_DENSE_ROWS) for extent in extents)
        rows = presence(count_present(graph, over, element, is_wide or None))
    shift = store(graph, masked(rows, largest))  # it cancels, so no gradient need pass through it
    shifted = apply("subtract", element, Access(copy(graph, shift.operand, differentiable=False), shift.subscripts))
    weights = store(graph, masked(stored, apply("exp", shifted)))
    weight = store(graph, masked(rows, total(over, weights)))
    if takes_logarithm:
        value = apply("subtract", shifted, store(graph, masked(rows, apply("log", weight))))
    else:
        value = apply("divide", weights, weight)
    return trace.define(indices, typed(masked(stored, cast(value, dtype))))
