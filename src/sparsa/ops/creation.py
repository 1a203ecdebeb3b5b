"""Dense arrays made from numbers, and `dropout`."""

from __future__ import annotations

from typing import SupportsFloat, SupportsIndex

import numpy as np

from sparsa.array.constructors import optional_dtype
from sparsa.array.type_aliases import ArrayResult, DTypeLike, ShapeLike, TensorLike
from sparsa.compiler.notation.expressions import DType, Number, apply, cast, indices_for
from sparsa.compiler.notation.internal_functions import random_word
from sparsa.compiler.notation.presence import ALWAYS, masked, presence
from sparsa.compiler.notation.promotion import mean_dtype, promote
from sparsa.compiler.notation.sizes import Size
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.tracing.number_tracers import LiteralTracer, NumberTracer, decide, derived_size
from sparsa.tracing.terms import Term, apply_terms, literal, typed
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import Tracer

_FLOAT64 = np.dtype(np.float64)


def full(shape: ShapeLike, value: TensorLike, dtype: DTypeLike | None = None) -> ArrayResult:
    """An array filled with one value, or with an array broadcast to the shape. New sizes compile nothing.

    Parameters
    ----------
    shape
        The size of each dimension.
    value
        A number, or an array that broadcasts to `shape`.
    dtype
        By default that of `value`.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> sa.full(3, 0.5)
    array([0.5, 0.5, 0.5])
    """
    sizes = tuple(shape) if np.iterable(shape) else (shape,)
    return call(_full, (optional_dtype(dtype),), (value, *sizes), ("value",))


def zeros(shape: ShapeLike, dtype: DTypeLike = np.float64) -> ArrayResult:
    """An array of zeros.

    Parameters
    ----------
    shape
        The size of each dimension. Under `jit`, sizes may be traced.
    dtype
        The type of the elements.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> sa.zeros(3)
    array([0., 0., 0.])
    """
    return full(shape, 0, dtype)


def ones(shape: ShapeLike, dtype: DTypeLike = np.float64) -> ArrayResult:
    """An array of ones.

    Parameters
    ----------
    shape
        The size of each dimension. Under `jit`, sizes may be traced.
    dtype
        The type of the elements.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> sa.ones(3)
    array([1., 1., 1.])
    """
    return full(shape, 1, dtype)


def _full(trace: Trace, dtype: DType | None, value: Tracer, *shape: Tracer) -> Tracer:
    indices = indices_for([size.as_size("each size in shape") for size in shape])
    trailing = indices[len(indices) - value.ndim :] if value.ndim <= len(indices) else ()
    if len(trailing) != value.ndim or any(
        n not in (1, i.extent.example) for n, i in zip(value.example_shape, trailing)
    ):
        raise SparsaValueError(
            f"a value of shape {value.example_shape} cannot fill {tuple(i.extent.example for i in indices)}"
        )
    term = value.broadcast_at(trailing)
    dtype = dtype or term.expression.dtype
    element = (
        term.as_type(dtype)
        if isinstance(term.kind, type) and term.kind is not complex
        else cast(term.expression, dtype)
    )
    return trace.define(indices, typed(masked(ALWAYS, element)))


def arange(start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None) -> ArrayResult:
    """Evenly spaced values, as in NumPy. Under `jit`, integer arguments may change between calls.

    Parameters
    ----------
    start
        The first value; or without `stop`, the end of a range that starts at zero.
    stop
        The end, which is left out.
    step
        The spacing. If any argument is traced, all three must be integers.
    dtype
        By default it follows from the arguments.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> sa.arange(1, 7, 2)
    array([1, 3, 5])
    """
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = start, stop, step
    if all(isinstance(bound, Tracer) or np.asarray(bound).dtype.kind in "iu" for bound in bounds):
        return call(_arange, (optional_dtype(dtype), True), bounds, ("start", "stop", "step"))
    if any(isinstance(bound, Tracer) for bound in bounds):
        raise SparsaTypeError("a traced arange takes integers; scale sa.arange(n) instead")
    if not step:
        raise SparsaValueError("step cannot be zero")
    if not np.isfinite((stop - start) / step):
        raise SparsaValueError(f"arange needs finite bounds, not {start} to {stop} by {step}")
    count = max(0, int(np.ceil((stop - start) / step)))
    return call(_arange, (optional_dtype(dtype), False), (start, count, step), ("start", "count", "step"))


def _arange(trace: Trace, dtype: DType | None, has_stop: bool, start: Tracer, stop: Tracer, step: Tracer) -> Tracer:
    count = _count(trace, start, stop, step) if has_stop else stop.as_size("the length")
    (index,) = indices_for([count])
    place = Term(int, typed(index).as_type)
    is_plain = all(isinstance(n, LiteralTracer) and n.example == plain for n, plain in ((start, 0), (step, 1)))
    value = place if is_plain else apply_terms("add", [start.at(()), apply_terms("multiply", [place, step.at(())])])
    return trace.define([index], typed(cast(value.expression, dtype or promote(value.kind or float))))


def _count(trace: Trace, *bounds: Tracer) -> Size:
    for bound in bounds:
        if not (isinstance(bound, NumberTracer) and bound.is_integer):
            bound.as_size("each argument of arange")  # raises, with the cause
    start, stop, step = (bound.symbol() for bound in bounds if isinstance(bound, NumberTracer))
    if trace.graph.is_at_most(step, 0):
        if not trace.graph.is_at_most(step, -1):
            raise SparsaValueError("step cannot be zero")
        start, stop, step = stop, start, derived_size(trace, "subtract", 0, step)
    reach = derived_size(trace, "maximum", derived_size(trace, "subtract", stop, start), 0)
    return derived_size(
        trace, "floor_divide", derived_size(trace, "add", reach, derived_size(trace, "subtract", step, 1)), step
    )


def dropout(x: TensorLike, rate: SupportsFloat, seed: SupportsIndex) -> ArrayResult:
    """Zeroes each stored entry with probability `rate`, and scales the others by `1 / (1 - rate)`.

    The choice depends on `seed` and the entry's coordinates alone, so the backward pass makes it again and no mask is
    stored.

    Parameters
    ----------
    x
        A dense or sparse array.
    rate
        A probability, from 0 to 1.
    seed
        Use another for each step and each layer.

    Returns
    -------
    ndarray or Tensor
        It has the pattern of `x`: a dropped entry is a stored zero.

    Examples
    --------
    >>> dropped = sa.dropout(sa.eye(100), 0.5, seed=0)
    >>> dropped.nnz, np.unique(dropped.values)
    (100, array([0., 2.]))
    """
    return call(_dropout, (), (x, rate, seed), ("x", "rate", "seed"))


def _judge_rate(rate: float | None) -> bool:
    """Whether it is in range. None is a rate that the program computes."""
    return rate is None or 0 <= rate <= 1


def _dropout(trace: Trace, x: Tracer, rate: Tracer, seed: Tracer) -> Tracer:
    if seed.ndim or seed.dtype.kind not in "iu" or rate.ndim:
        raise SparsaTypeError(
            f"rate must be one number and seed one integer, not {seed.dtype} of shape {seed.example_shape}"
        )
    if rate.dtype.kind == "c" or not decide(trace, _judge_rate, rate):
        raise SparsaValueError(f"rate must be a number from 0 to 1, not {getattr(rate, 'example', rate)!r}")
    indices = indices_for(x.sizes)
    element = x.at(indices).expression
    dtype, chance = mean_dtype(element.dtype), typed(cast(rate.at(()).expression, _FLOAT64))
    threshold = cast(apply_terms("multiply", [chance, literal(2.0**24)]).expression, np.dtype(np.uint32))
    word = apply("right_shift", random_word(seed.at(()).expression, *indices), Number(np.dtype(np.uint32), 8))
    share, one = apply_terms("subtract", [literal(1), chance]).expression, Number(_FLOAT64, 1)
    # Where nothing is kept, an infinite scale would turn the gradient's zeros into NaN.
    scale = cast(apply("reciprocal", apply("where", apply("equal", share, Number(_FLOAT64, 0)), one, share)), dtype)
    kept = apply(
        "where",
        apply("greater_equal", word, threshold),
        apply("multiply", cast(element, dtype), scale),
        Number(dtype, 0),
    )
    return trace.define(indices, typed(masked(presence(element), kept), x.kind is None))
