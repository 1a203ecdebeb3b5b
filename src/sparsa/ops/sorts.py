"""`sort`, `argsort`, `top_k`, `unique` and `nonzero`: the native sort and `keep`, and look-ups by what they give."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from sparsa.array.type_aliases import ArrayResult, TensorLike
from sparsa.compiler.graph.format_changes import without_repeats
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.indirect import scatter
from sparsa.compiler.graph.ordering import sorting_order
from sparsa.compiler.graph.places import coordinates
from sparsa.compiler.graph.views import concatenated, reshaped
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Apply,
    Expression,
    Extent,
    Index,
    Number,
    Operand,
    Previous,
    apply,
    cast,
    everywhere,
    indices_for,
)
from sparsa.compiler.notation.internal_functions import WINDOW
from sparsa.compiler.notation.keep_functions import Selection
from sparsa.compiler.notation.presence import masked, presence
from sparsa.compiler.notation.sizes import constant_size
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaValueError
from sparsa.ops.dense_indexing import as_array
from sparsa.ops.keeping import largest, selected
from sparsa.storage.checks import checked_integer
from sparsa.storage.structure import checked_axis
from sparsa.tracing.number_tracers import derived_size
from sparsa.tracing.terms import typed
from sparsa.tracing.trace import Trace
from sparsa.tracing.traced_entries import level_coordinates_of, values_of
from sparsa.tracing.tracer import TensorTracer, Tracer

_ZERO, _ONE = Number(INDEX_DTYPE, 0), Number(INDEX_DTYPE, 1)
_WIDEST_SLICE = 64  # elements that `unique` compares along an axis, each of which has its own code


def sort(
    x: TensorLike,
    axis: SupportsIndex | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> ArrayResult:
    """The elements in order along an axis. NaN counts as largest, and an absent entry as zero.

    Parameters
    ----------
    x
        A dense or sparse array.
    axis
        The dimension to sort along, or None for all the elements in one.
    kind, stable
        Make no difference: equal elements always stay in their order.
    descending
        Whether the largest comes first.

    Returns
    -------
    ndarray
        Dense, even if `x` is sparse. To sort the stored entries, give `x.values`.

    Examples
    --------
    >>> sa.sort(np.array([[3, 1, 2], [0, -1, 5]]))
    array([[ 1,  2,  3],
           [-1,  0,  5]])
    """
    return call(_sort, (_optional_axis(axis), bool(descending), False), (x,), ("x",))


def argsort(
    x: TensorLike,
    axis: SupportsIndex | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> ArrayResult:
    """The indices that put the elements in order along an axis. NaN counts as largest, and an absent entry as zero.

    Parameters
    ----------
    x
        A dense or sparse array.
    axis
        The dimension to sort along, or None for all the elements in one.
    kind, stable
        Make no difference: equal elements always stay in their order.
    descending
        Whether the largest comes first.

    Returns
    -------
    ndarray
        Dense, of int64.

    Examples
    --------
    >>> sa.argsort(np.array([3, 1, 2, 1]))
    array([1, 3, 2, 0])
    """
    return call(_sort, (_optional_axis(axis), bool(descending), True), (x,), ("x",))


def top_k(x: TensorLike, k: SupportsIndex, axis: SupportsIndex = -1) -> tuple[ArrayResult, ArrayResult]:
    """The `k` largest elements along an axis, largest first. Of equals the first comes first, and NaN is largest.

    Parameters
    ----------
    x
        A dense or sparse array. An absent entry counts as zero; `keep_top` looks only at stored ones.
    k
        How many to take, up to the length of the axis.
    axis
        The dimension to take them along.

    Returns
    -------
    values, indices : ndarray
        Dense, with `k` elements along the axis. The indices are int64.

    Examples
    --------
    >>> sa.top_k(np.array([1.0, 7, 3, 7]), 3)
    (array([7., 7., 3.]), array([1, 3, 2]))
    """
    return call(_top_k, (checked_integer(axis, "axis"),), (x, k), ("x", "k"))  # type: ignore[no-any-return]


def unique(
    x: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: SupportsIndex | None = None,
    *,
    equal_nan: bool = True,
) -> ArrayResult | tuple[ArrayResult, ...]:
    """The distinct elements, in order. An absent entry counts as zero.

    Parameters
    ----------
    x
        A dense or sparse array. A sparse one is made dense for `return_index`, `return_inverse` or `axis`.
    return_index
        Whether to give where each first occurs.
    return_inverse
        Whether to give, for each element of `x`, its number among the distinct ones.
    return_counts
        Whether to give how often each occurs.
    axis
        The dimension whose slices are compared, each of at most 64 elements. By default, single elements are.
    equal_nan
        Whether single elements that are NaN count as one.

    Returns
    -------
    ndarray, or tuple of ndarray
        The distinct elements, and then whatever else was asked for, as int64.

    Examples
    --------
    >>> sa.unique(np.array([30, 10, 30, 20]), return_inverse=True)
    (array([10, 20, 30]), array([2, 0, 2, 1]))
    """
    wanted = bool(return_index), bool(return_inverse), bool(return_counts)
    return call(_unique, (wanted, _optional_axis(axis), bool(equal_nan)), (x,), ("x",))


def nonzero(x: TensorLike) -> tuple[ArrayResult, ...]:
    """The coordinates of the elements that are not zero, in C order. Stored zeros are left out.

    Parameters
    ----------
    x
        A dense or sparse array.

    Returns
    -------
    tuple of ndarray
        A vector of int64 for each dimension.

    Examples
    --------
    >>> sa.nonzero(sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csc"))
    (array([0, 0, 1]), array([0, 2, 1]))
    """
    return call(_nonzero, (), (x,), ("x",))  # type: ignore[no-any-return]


def _optional_axis(axis: Any) -> int | None:
    return None if axis is None else checked_integer(axis, "axis")


def _array(trace: Trace, x: Tracer, is_flat: bool) -> Operand:
    operand = as_array(trace, x).operand
    return reshaped(trace.graph, operand, [trace.graph.product(x.sizes)]) if is_flat and x.ndim != 1 else operand


def _with(indices: Sequence[Index], axis: int, subscript: Expression) -> tuple[Any, ...]:
    return (*indices[:axis], subscript, *indices[axis + 1 :])


def _sort(trace: Trace, axis: int | None, descending: bool, gives_order: bool, x: Tracer) -> Tracer:
    array = _array(trace, x, axis is None)
    indices, axis = everywhere(array), checked_axis(axis or 0, len(array.shape))
    rows_first = sorted(indices, key=lambda index: index is indices[axis])
    order = sorting_order(trace.graph, rows_first, [Access(array, indices)], descending)
    return trace.define(indices, typed(order if gives_order else Access(array, _with(indices, axis, order))))


def _top_k(trace: Trace, axis: int, x: Tracer, k: Tracer) -> tuple[Tracer, Tracer]:
    graph, axis, count = trace.graph, checked_axis(axis, x.ndim), k.as_size("k")
    if graph.is_at_most(derived_size(trace, "subtract", x.sizes[axis], count), -1):
        raise SparsaValueError(f"k is {count.example}, and axis {axis} has only {x.example_shape[axis]} elements")
    kept, shape = largest(trace, axis, True, x, k).operand, [*x.sizes[:axis], *x.sizes[axis + 1 :], count]
    values, places = (reshaped(graph, array, shape) for array in (kept, coordinates(graph, kept, x.ndim - 1)))
    *outer, along = indices = indices_for(shape)
    at = (*outer, sorting_order(graph, indices, [Access(values, indices)], descending=True))
    result = (*outer[:axis], along, *outer[axis:])
    found = Access(values, at), cast(Access(places, at), INDEX_DTYPE)
    return trace.define(result, typed(found[0])), trace.define(result, typed(found[1]))


def _nonzero(trace: Trace, x: Tracer) -> tuple[Tracer, ...]:
    if not x.ndim:
        raise SparsaValueError("nonzero needs an array with at least one dimension")
    indices = indices_for(x.sizes)
    kept = _where(trace, indices, x.at(indices).expression)
    return tuple(level_coordinates_of(trace, kept, depth).astype(np.int64) for depth in range(x.ndim))


def _where(trace: Trace, indices: Sequence[Index], condition: Expression) -> TensorTracer:
    """The pattern of the places at which a condition holds, in C order."""
    true = masked(presence(condition), Number(np.dtype(bool), True))
    return selected(trace, indices, Selection(true, cast(condition, true.dtype)), indices)


def _unique(trace: Trace, wanted: tuple[bool, bool, bool], axis: int | None, equal_nan: bool, x: Tracer) -> Any:
    """Each run of equal elements in sorted order is a *group*."""
    graph, absent = trace.graph, None
    if x.is_sparse and axis is None and not any(wanted[:2]) and not any(graph.is_at_most(s, 0) for s in x.sizes):
        array, absent = _entries_and_zero(trace, trace.tensor_of(x))
        if wanted[2] and not all(graph.is_at_most(size, 2 ** (62 // x.ndim)) for size in x.sizes):
            if math.prod(size.specialize() for size in x.sizes) >= 2**63:
                raise SparsaValueError(f"the zeros of shape {x.example_shape} are too many to count; give x.values")
    else:
        array = _array(trace, x, axis is None)
    along = checked_axis(axis or 0, len(array.shape))
    others = [size.specialize() for number, size in enumerate(array.shape) if number != along]
    if math.prod(others) > _WIDEST_SLICE:
        raise SparsaValueError(f"unique compares slices of at most {_WIDEST_SLICE} elements, not {math.prod(others)}")
    columns = [[Number(INDEX_DTYPE, at) for at in column] for column in itertools.product(*map(range, others))]
    place = Index("place", array.shape[along])

    def elements(at: Expression) -> list[Expression]:
        return [Access(array, (*column[:along], at, *column[along:])) for column in columns] or [_ZERO]

    order = define(graph, [place], sorting_order(graph, [place], elements(place)))
    is_first = apply("equal", place, _ZERO)
    for one, before in zip(elements(Access(order, (place,))), elements(Access(order, (_shifted(place, -1),)))):
        differs = apply("not_equal", one, before)
        if equal_nan and not others:  # NaN is sorted last
            differs = apply("logical_and", differs, apply("logical_not", apply("isnan", before)))
        is_first = Access(define(graph, [place], apply("logical_or", is_first, differs)), (place,))
    starts = level_coordinates_of(trace, _where(trace, [place], is_first), 0).operand

    group, indices = Index("group", starts.shape[0]), everywhere(array)
    start = cast(Access(starts, (group,)), INDEX_DTYPE)
    first = Access(order, (start,))
    results = [define(graph, _with(indices, along, group), Access(array, _with(indices, along, first)))]
    if wanted[0]:
        results.append(define(graph, [group], first))
    if wanted[1]:
        counted = define(graph, [place], apply("add", Previous(INDEX_DTYPE, place), cast(is_first, INDEX_DTYPE)))
        number = apply("subtract", Access(counted, (place,)), _ONE)
        inverse = scatter(graph, [place.extent], [Access(order, (place,))], [place], number)
        results.append(reshaped(graph, inverse, x.sizes) if axis is None else inverse)
    if wanted[2]:
        is_last = apply("equal", apply("add", group, _ONE), Extent(group.extent))
        stop = apply("where", is_last, Extent(place.extent), Access(starts, (_shifted(group, 1),)))
        count = apply("subtract", stop, start)
        if absent is not None:  # the last element stands for them all, and ends its group
            last = apply("add", Access(order, (apply("subtract", stop, _ONE),)), _ONE)
            more = apply("where", apply("equal", last, Extent(place.extent)), apply("subtract", absent, _ONE), _ZERO)
            count = apply("add", count, more)
        results.append(define(graph, [group], count))
    traced = tuple(TensorTracer(trace, result) for result in results)
    return traced if any(wanted) else traced[0]


def _shifted(index: Index, step: int) -> Expression:
    """A neighbour, or the index itself at an end."""
    return Apply(INDEX_DTYPE, WINDOW, (apply("add", index, Number(INDEX_DTYPE, step)), Extent(index.extent)))


def _entries_and_zero(trace: Trace, x: TensorTracer) -> tuple[Operand, Expression]:
    """The values, followed by a zero if any entry is absent and otherwise by a repeat; and how many are absent."""
    graph, indices = trace.graph, indices_for(x.sizes)
    summed = TensorTracer(trace, without_repeats(graph, Access(x.operand, indices)).operand)
    values = _array(trace, values_of(trace, summed), True)
    joined = concatenated(graph, [values, define(graph, [Index("unit", constant_size(1))], Number(values.dtype, 0))])
    stored, (place,) = Extent(values.shape[0]), everywhere(joined)
    sizes: list[Expression] = [Extent(size) for size in x.sizes]
    multiply = functools.partial(apply, "multiply")
    is_full = apply("equal", functools.reduce(multiply, (cast(size, np.dtype(float)) for size in sizes)), stored)
    source = apply("where", apply("logical_and", is_full, apply("equal", place, stored)), _ZERO, place)
    return define(graph, [place], Access(joined, (source,))), apply(
        "subtract", functools.reduce(multiply, sizes), stored
    )
