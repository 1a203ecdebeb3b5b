"""Reductions, `cumsum`, `softmax` and `norm`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from sparsa import heuristics
from sparsa.array.constructors import optional_dtype
from sparsa.array.type_aliases import ArrayResult, AxisLike, DTypeLike, TensorLike
from sparsa.compiler.formats.format import dense_format
from sparsa.compiler.graph import folding
from sparsa.compiler.graph.folding import count_present
from sparsa.compiler.graph.graph_builder import store
from sparsa.compiler.graph.views import copy
from sparsa.compiler.notation.expressions import (
    Access,
    Index,
    Previous,
    Reduce,
    apply,
    cast,
    indices_for,
    total,
)
from sparsa.compiler.notation.monoids import MAX, REDUCTIONS
from sparsa.compiler.notation.presence import ALWAYS, masked, presence
from sparsa.compiler.notation.promotion import accumulator_dtype, double_dtype, mean_dtype, sum_dtype
from sparsa.compiler.notation.sizes import constant_size
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops.structural import reshape
from sparsa.storage.checks import checked_integer
from sparsa.storage.structure import checked_axis
from sparsa.tracing.terms import typed
from sparsa.tracing.trace import Trace
from sparsa.tracing.traced_entries import with_dtype
from sparsa.tracing.tracer import Tracer

Axes = tuple[int, ...] | None


def sum(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> ArrayResult:
    """The sum over an axis, several, or all. Absent entries add nothing.

    Parameters
    ----------
    x
        A dense or sparse array.
    axis
        The dimensions to reduce; by default all.
    keepdims
        Whether they stay in the result, with size one.
    stored
        Makes no difference to a sum. The other reductions take it too.
    dtype
        The type that `x` is cast to, and the result's.

    Returns
    -------
    ndarray or Tensor
        A matrix's row and column sums are dense. A sum over every axis is a 0-d array.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.sum(A, axis=1)
    array([3., 3.])
    """
    return reduce("sum", x, axis, keepdims, stored, dtype)


def mean(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> ArrayResult:
    """The mean over an axis, several, or all.

    Parameters
    ----------
    x
        A dense or sparse array.
    axis
        The dimensions to reduce; by default all.
    keepdims
        Whether they stay in the result, with size one.
    stored
        If True, only stored entries count, and the mean of none is zero. Otherwise absent entries count as zero.
    dtype
        The type that `x` is cast to, and the result's.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.mean(A, axis=1, stored=True)
    array([1.5, 3. ])
    """
    return reduce("mean", x, axis, keepdims, stored, dtype)


def max(x: TensorLike, axis: AxisLike | None = None, keepdims: bool = False, stored: bool = False) -> ArrayResult:
    """The maximum over an axis, several, or all. Tied maxima share the gradient evenly.

    Parameters
    ----------
    x
        A dense or sparse array.
    axis
        The dimensions to reduce; by default all.
    keepdims
        Whether they stay in the result, with size one.
    stored
        If True, only stored entries count, and an empty row gives zero. Otherwise absent entries count as zero.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.max(A, axis=1)
    array([2., 3.])
    """
    return reduce("max", x, axis, keepdims, stored)


def min(x: TensorLike, axis: AxisLike | None = None, keepdims: bool = False, stored: bool = False) -> ArrayResult:
    """The minimum over an axis, several, or all. Tied minima share the gradient evenly.

    Parameters
    ----------
    x
        A dense or sparse array.
    axis
        The dimensions to reduce; by default all.
    keepdims
        Whether they stay in the result, with size one.
    stored
        If True, only stored entries count, and an empty row gives zero. Otherwise absent entries count as zero.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.min(A, axis=1), sa.min(A, axis=1, stored=True)
    (array([0., 0.]), array([1., 3.]))
    """
    return reduce("min", x, axis, keepdims, stored)


def norm(x: TensorLike, axis: AxisLike | None = None, keepdims: bool = False) -> ArrayResult:
    """The Euclidean norm over an axis, several, or all (for a matrix, the Frobenius norm).

    Parameters
    ----------
    x
        A dense or sparse array.
    axis
        The dimensions to reduce; by default all. Unlike NumPy's `norm`, this one takes no order.
    keepdims
        Whether they stay in the result, with size one.

    Returns
    -------
    ndarray or Tensor
        Real numbers. The gradient at zero is zero.

    Examples
    --------
    >>> sa.norm(sa.asarray([[3.0, 0, 4], [0, 2, 0]], "csr"), axis=1)
    array([5., 2.])
    """
    if type(keepdims) is int:
        raise SparsaTypeError(
            f"keepdims must be True or False, not {keepdims}; unlike NumPy's, this norm takes no order"
        )
    return reduce("norm", x, axis, keepdims, False)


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
    return call(_softmax, (_axes(axis), False), (x,), "x")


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
    return call(_softmax, (_axes(axis), True), (x,), "x")


def cumsum(x: TensorLike, axis: SupportsIndex | None = None) -> ArrayResult:
    """Running sums along an axis, or over the flattened array, as in NumPy. The result is dense.

    Parameters
    ----------
    x
        A dense or sparse array.
    axis
        The dimension to run along; by default the flattened array.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.cumsum(A, axis=1)
    array([[1., 1., 3.],
           [0., 3., 3.]])
    """
    if axis is None:
        x, axis = reshape(x, -1), 0
    return call(_cumsum, (checked_integer(axis, "axis"),), (x,), "x")


def _flag(value: Any, name: str) -> bool:
    """In NumPy this place holds a dtype or `out`, which must not pass for True."""
    if value is None or isinstance(value, bool | np.bool_) or (type(value) is int and value in (0, 1)):
        return bool(value)
    raise SparsaTypeError(f"{name} must be True or False, not {value!r}; NumPy's other arguments go by name, as dtype=")


def reduce(kind: str, x: Any, axis: Any = None, keepdims: Any = False, stored: Any = False, dtype: Any = None) -> Any:
    """Any row of the table of reductions, along axes."""
    keepdims = keepdims if type(keepdims) is bool else _flag(keepdims, "keepdims")
    stored = (stored if type(stored) is bool else _flag(stored, "stored")) and kind != "sum"
    if dtype is None:
        return call(_reduce, (kind, _axes(axis), keepdims, stored), (x,), "x")
    return call(_reduce_in, (optional_dtype(dtype), kind, _axes(axis), keepdims, stored), (x,), "x")


def _reduce_in(trace: Trace, dtype: Any, kind: str, axes: Axes, keepdims: bool, stored: bool, x: Tracer) -> Tracer:
    return with_dtype(trace, dtype, _reduce(trace, kind, axes, keepdims, stored, with_dtype(trace, dtype, x)))


def _axes(axis: Any) -> Axes:
    if type(axis) is int:
        return (axis,)
    return None if axis is None else tuple(checked_integer(a, "axis") for a in (axis if np.iterable(axis) else (axis,)))


def _chosen(indices: Sequence[Index], axes: Axes) -> tuple[Index, ...]:
    numbers = range(len(indices)) if axes is None else [checked_axis(axis, len(indices)) for axis in axes]
    if len(set(numbers)) < len(numbers):
        raise SparsaValueError(f"the axes {axes} name a dimension twice")
    return tuple(indices[number] for number in sorted(numbers))


def _reduce(trace: Trace, kind: str, axes: Axes, keepdims: bool, stored: bool, x: Tracer) -> Tracer:
    graph, indices = trace.graph, indices_for(x.sizes)
    over, element = _chosen(indices, axes), x.at(indices).expression
    value = folding.Axes(graph, over, stored).reduce(REDUCTIONS[kind], element)
    kept = [Index(i.name, constant_size(1)) if i in over else i for i in indices if keepdims or i not in over]
    if len(kept) > len(indices) - len(over):
        value = store(graph, value)
    return trace.define(kept, typed(value))


def _softmax(trace: Trace, axes: Axes, takes_logarithm: bool, x: Tracer) -> Tracer:
    graph, indices = trace.graph, indices_for(x.sizes)
    over, element = _chosen(indices, axes), x.at(indices).expression
    if element.dtype.kind == "c":
        raise SparsaTypeError(f"softmax takes real values, not {element.dtype}")
    dtype = mean_dtype(element.dtype)
    element, stored = cast(element, accumulator_dtype(dtype)), presence(element)
    largest = Reduce(MAX, over, element)
    is_wide = [
        not graph.is_at_most(index.extent, heuristics.MOST_DENSE_ROWS)
        for index in indices
        if index not in over and x.is_sparse
    ]
    rows = presence(count_present(graph, over, element, any(is_wide) or None)) if x.is_sparse else ALWAYS
    shift = store(graph, masked(rows, largest))  # it cancels, so no gradient need pass through it
    shifted = apply("subtract", element, Access(copy(graph, shift.operand, differentiable=False), shift.subscripts))
    weights = store(graph, masked(stored, apply("exp", shifted)))
    weight = store(graph, masked(rows, total(over, weights)))
    if takes_logarithm:
        value = apply("subtract", shifted, store(graph, masked(rows, apply("log", weight))))
    else:
        value = apply("divide", weights, weight)
    return trace.define(indices, typed(masked(stored, cast(value, dtype))))


def _cumsum(trace: Trace, axis: int, x: Tracer) -> Tracer:
    indices = indices_for(x.sizes)
    along, element = indices[checked_axis(axis, x.ndim)], x.at(indices).expression
    dtype = sum_dtype(element.dtype)
    wide, dense = double_dtype(dtype), dense_format(range(x.ndim))  # a running sum cannot be cut into blocks
    if x.has_pattern:
        element = Access(trace.define(indices, typed(element), format=dense).operand, indices)
    sums = trace.define(indices, typed(apply("add", Previous(wide, along), cast(element, wide))))
    return sums if wide == dtype else trace.define(indices, typed(cast(Access(sums.operand, indices), dtype)))
