"""Reductions along axes. Each is a row of the table in `compiler/notation/monoids.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa.array.constructors import optional_dtype
from sparsa.array.type_aliases import ArrayResult, AxisLike, DTypeLike, TensorLike
from sparsa.compiler.graph import folding
from sparsa.compiler.graph.graph_builder import store
from sparsa.compiler.notation.expressions import (
    DType,
    Index,
    indices_for,
)
from sparsa.compiler.notation.monoids import REDUCTIONS
from sparsa.compiler.notation.sizes import constant_size
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops import ufuncs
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
    initial: TensorLike | None = None,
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
    initial
        One more term. So it is the result where there are no others.

    Returns
    -------
    ndarray or Tensor
        A matrix's row and column sums are dense. A sum over every axis is a NumPy scalar.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.sum(A, axis=1)
    array([3., 3.])
    """
    return reduce("sum", x, axis, keepdims, stored, dtype, initial)


def mean(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    dtype: DTypeLike | None = None,
    initial: TensorLike | None = None,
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
    initial
        The result where there are no terms. With `stored`, it is zero by default.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.mean(A, axis=1, stored=True)
    array([1.5, 3. ])
    """
    return reduce("mean", x, axis, keepdims, stored, dtype, initial)


def max(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    initial: TensorLike | None = None,
) -> ArrayResult:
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
        If True, only stored entries count, and an empty row gives `initial`, or zero. Otherwise absent entries count
        as zero.
    initial
        One more term. So it is the result where there are no others.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.max(A, axis=1)
    array([2., 3.])
    """
    return reduce("max", x, axis, keepdims, stored, initial=initial)


def min(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    initial: TensorLike | None = None,
) -> ArrayResult:
    """The minimum over an axis, several, or all. Tied minima share the gradient evenly.

    Parameters
    ----------
    x, axis, keepdims, stored
        As for `max`.
    initial
        One more term. So it is the result where there are no others.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.min(A, axis=1), sa.min(A, axis=1, stored=True)
    (array([0., 0.]), array([1., 3.]))
    """
    return reduce("min", x, axis, keepdims, stored, initial=initial)


def argmax(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    initial: TensorLike | None = None,
) -> ArrayResult:
    """The position of the first maximum, or of the first NaN. Several axes count as one, flattened.

    Parameters
    ----------
    x, axis, keepdims, stored
        As for `max`.
    initial
        The result where there are no terms. With `stored`, it is zero by default.

    Returns
    -------
    ndarray or Tensor
        Of int64. Unless `stored`, it may be the position of an absent entry.

    Examples
    --------
    >>> A = sa.asarray([[-1.0, 0, -2], [0, 3, 3]], "csr")
    >>> sa.argmax(A, axis=1), sa.argmax(A, axis=1, stored=True)
    (array([1, 1]), array([0, 1]))
    """
    return reduce("argmax", x, axis, keepdims, stored, initial=initial)


def argmin(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    initial: TensorLike | None = None,
) -> ArrayResult:
    """As `argmax`, for the minimum.

    Parameters
    ----------
    x, axis, keepdims, stored
        As for `max`.
    initial
        The result where there are no terms. With `stored`, it is zero by default.

    Returns
    -------
    ndarray or Tensor
        Of int64.

    Examples
    --------
    >>> A = sa.asarray([[2.0, 0, 1], [0, 0, 0]], "csr")
    >>> sa.argmin(A, axis=1, stored=True, initial=-1)
    array([ 2, -1])
    """
    return reduce("argmin", x, axis, keepdims, stored, initial=initial)


def prod(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    dtype: DTypeLike | None = None,
    initial: TensorLike | None = None,
) -> ArrayResult:
    """The product over an axis, several, or all.

    Parameters
    ----------
    x, axis, keepdims, stored
        As for `max`.
    dtype
        The type that `x` is cast to, and the result's.
    initial
        One more factor. With `stored`, an empty row gives zero without it.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.prod(A, axis=1), sa.prod(A, axis=1, stored=True)
    (array([0., 0.]), array([2., 3.]))
    """
    return reduce("prod", x, axis, keepdims, stored, dtype=dtype, initial=initial)


def any(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    initial: TensorLike | None = None,
) -> ArrayResult:
    """Whether any element is non-zero, over an axis, several, or all.

    Parameters
    ----------
    x, axis, keepdims, stored
        As for `max`.
    initial
        The result where there are no terms. With `stored`, it is zero by default.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.any(A > 2, axis=1)
    array([False,  True])
    """
    return reduce("any", x, axis, keepdims, stored, initial=initial)


def all(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    initial: TensorLike | None = None,
) -> ArrayResult:
    """Whether every element is non-zero, over an axis, several, or all.

    Parameters
    ----------
    x, axis, keepdims, stored
        As for `max`.
    initial
        The result where there are no terms. With `stored`, it is False by default.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.all(A > 2, axis=1), sa.all(A > 2, axis=1, stored=True)
    (array([False, False]), array([False,  True]))
    """
    return reduce("all", x, axis, keepdims, stored, initial=initial)


def count_nonzero(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    initial: TensorLike | None = None,
) -> ArrayResult:
    """How many elements are non-zero, over an axis, several, or all. Unlike `nnz`, it leaves out stored zeros.

    Parameters
    ----------
    x, axis, keepdims, stored
        As for `max`.
    initial
        The result where there are no terms. With `stored`, it is zero by default.

    Returns
    -------
    ndarray or Tensor
        Of int64.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.count_nonzero(A, axis=1)
    array([2, 1])
    """
    return reduce("count_nonzero", x, axis, keepdims, stored, initial=initial)


def var(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    dtype: DTypeLike | None = None,
    ddof: TensorLike = 0,
    initial: TensorLike | None = None,
) -> ArrayResult:
    """The variance over an axis, several, or all. It sums squared deviations from the mean, so nothing cancels.

    Parameters
    ----------
    x, axis, keepdims, stored
        As for `max`.
    dtype
        The type that `x` is cast to, and the result's.
    ddof
        The divisor is the number of terms less this.
    initial
        The result where there are no terms. With `stored`, it is zero by default.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.var(A, axis=0), sa.var(A, axis=1, stored=True)
    (array([0.25, 2.25, 1.  ]), array([0.25, 0.  ]))
    """
    return reduce("var", x, axis, keepdims, stored, dtype=dtype, ddof=ddof, initial=initial)


def std(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    dtype: DTypeLike | None = None,
    ddof: TensorLike = 0,
    initial: TensorLike | None = None,
) -> ArrayResult:
    """The standard deviation, which is the square root of `var`. Its gradient at zero is zero.

    Parameters
    ----------
    x, axis, keepdims, stored
        As for `max`.
    dtype
        The type that `x` is cast to, and the result's.
    ddof
        The divisor is the number of terms less this.
    initial
        The result where there are no terms. With `stored`, it is zero by default.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.std(A, axis=0)
    array([0.5, 1.5, 1. ])
    """
    return reduce("std", x, axis, keepdims, stored, dtype=dtype, ddof=ddof, initial=initial)


def logsumexp(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    initial: TensorLike | None = None,
) -> ArrayResult:
    """log(sum(exp(x))) over an axis, several, or all, without overflow.

    Parameters
    ----------
    x, axis, keepdims, stored
        As for `max`.
    initial
        The result where there are no terms. With `stored`, it is zero by default.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1000.0, 0, 1000], [0, 3, 0]], "csr")
    >>> sa.logsumexp(A, axis=1, stored=True).round(3)
    array([1000.693,    3.   ])
    """
    return reduce("logsumexp", x, axis, keepdims, stored, initial=initial)


def nansum(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    dtype: DTypeLike | None = None,
    initial: TensorLike | None = None,
) -> ArrayResult:
    """As `sum`, with NaN counted as zero.

    Parameters
    ----------
    x, axis, keepdims, stored
        As for `sum`.
    dtype
        The type that `x` is cast to, and the result's.
    initial
        One more term. So it is the result where there are no others.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, np.nan], [0, -3, 0]], "csr")
    >>> sa.nansum(A, axis=1)
    array([ 1., -3.])
    """
    return reduce("nansum", x, axis, keepdims, stored, dtype=dtype, initial=initial)


def nanmax(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    initial: TensorLike | None = None,
) -> ArrayResult:
    """As `max`, with NaN left out. It gives NaN only where every term is NaN.

    Parameters
    ----------
    x, axis, keepdims, stored
        As for `max`.
    initial
        One more term. So it is the result where there are no others.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, np.nan], [0, -3, 0]], "csr")
    >>> sa.nanmax(A, axis=1)
    array([1., 0.])
    """
    return reduce("nanmax", x, axis, keepdims, stored, initial=initial)


def nanmin(
    x: TensorLike,
    axis: AxisLike | None = None,
    keepdims: bool = False,
    stored: bool = False,
    *,
    initial: TensorLike | None = None,
) -> ArrayResult:
    """As `min`, with NaN left out. It gives NaN only where every term is NaN.

    Parameters
    ----------
    x, axis, keepdims, stored
        As for `max`.
    initial
        One more term. So it is the result where there are no others.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, np.nan], [0, -3, 0]], "csr")
    >>> sa.nanmin(A, axis=1, stored=True)
    array([ 1., -3.])
    """
    return reduce("nanmin", x, axis, keepdims, stored, initial=initial)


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


def _flag(value: Any, name: str) -> bool:
    """In NumPy this place holds a dtype or `out`, which must not pass for True."""
    if value is None or isinstance(value, bool | np.bool_) or (type(value) is int and value in (0, 1)):
        return bool(value)
    raise SparsaTypeError(f"{name} must be True or False, not {value!r}; NumPy's other arguments go by name, as dtype=")


def reduce(
    kind: str,
    x: Any,
    axis: Any = None,
    keepdims: Any = False,
    stored: Any = False,
    dtype: Any = None,
    initial: Any = None,
    ddof: Any = 0,
) -> Any:
    """Any row of the table of reductions, along axes."""
    keepdims = keepdims if type(keepdims) is bool else _flag(keepdims, "keepdims")
    stored = (stored if type(stored) is bool else _flag(stored, "stored")) and kind != "sum"
    if dtype is None and initial is None and type(ddof) is int and not ddof:
        return call(_reduce, (kind, optional_axes(axis), keepdims, stored, None, ()), (x,), "x")
    numbers = optional_numbers(initial, ddof)
    static = kind, optional_axes(axis), keepdims, stored, optional_dtype(dtype), tuple(numbers)
    return call(_reduce, static, (x, *numbers.values()), ("x", *numbers))


def optional_numbers(initial: Any, ddof: Any) -> dict[str, Any]:
    """Those that are given, which a program takes by value."""
    numbers = {} if initial is None else {"initial": initial}
    return numbers if type(ddof) is int and not ddof else {**numbers, "ddof": ddof}


def single_numbers(names: Sequence[str], numbers: Sequence[Tracer]) -> dict[str, folding.Typed]:
    for name, number in zip(names, numbers):
        if number.ndim:
            raise SparsaValueError(f"{name} must be a single number, not an array of shape {number.example_shape}")
    return {name: number.at(()).as_type for name, number in zip(names, numbers)}


def optional_axes(axis: Any) -> Axes:
    if type(axis) is int:
        return (axis,)
    return None if axis is None else tuple(checked_integer(a, "axis") for a in (axis if np.iterable(axis) else (axis,)))


def indices_at(indices: Sequence[Index], axes: Axes) -> tuple[Index, ...]:
    numbers = range(len(indices)) if axes is None else [checked_axis(axis, len(indices)) for axis in axes]
    if len(set(numbers)) < len(numbers):
        raise SparsaValueError(f"the axes {axes} name a dimension twice")
    return tuple(indices[number] for number in sorted(numbers))


def _reduce(
    trace: Trace,
    kind: str,
    axes: Axes,
    keepdims: bool,
    stored: bool,
    dtype: DType | None,
    names: tuple[str, ...],
    x: Tracer,
    *numbers: Tracer,
) -> Tracer:
    if kind == "nansum" and dtype is not None:  # a cast could turn NaN into a number
        x = ufuncs.where(ufuncs.isnan(x), False, x)
    graph, indices = trace.graph, indices_for(x.sizes)
    x = x if dtype is None else with_dtype(trace, dtype, x)
    over, element = indices_at(indices, axes), x.at(indices).expression
    value = folding.Axes(graph, over, stored).reduce(REDUCTIONS[kind], element, None, **single_numbers(names, numbers))
    kept = [Index(i.name, constant_size(1)) if i in over else i for i in indices if keepdims or i not in over]
    if len(kept) > len(indices) - len(over):
        value = store(graph, value)
    result = trace.define(kept, typed(value))
    return result if dtype is None else with_dtype(trace, dtype, result)
