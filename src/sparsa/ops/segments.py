"""Reductions of the rows that share an id. Each is a scatter by a monoid, so all of them fuse and differentiate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, SupportsIndex

from sparsa.array.type_aliases import ArrayResult, TensorLike
from sparsa.compiler.graph.folding import Groups, without_gradient
from sparsa.compiler.graph.indirect import checked_subscript, scatter
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Expression,
    Index,
    Number,
    apply,
    cast,
    indices_for,
    substitute,
)
from sparsa.compiler.notation.monoids import MAX, REDUCTIONS, SUM, Monoid
from sparsa.compiler.notation.promotion import accumulator_dtype, mean_dtype
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops.dense_indexing import as_array, require_ids
from sparsa.ops.reductions import optional_numbers, single_numbers
from sparsa.tracing.terms import typed
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import TensorTracer, Tracer

_SEGMENT_NAMES = "data", "segment_ids", "n"


def segment_sum(data: TensorLike, segment_ids: TensorLike, n: SupportsIndex) -> ArrayResult:
    """A scatter-add: row `s` of the result is the sum of the rows of `data` whose id is `s`.

    Parameters
    ----------
    data
        An array whose shape begins with that of `segment_ids`.
    segment_ids
        Integers in `range(n)`. They need not be sorted.
    n
        The number of segments.

    Returns
    -------
    ndarray
        A row for each segment. An empty segment gives zero.

    Examples
    --------
    >>> sa.segment_sum(np.array([1.0, 2, 3]), np.array([2, 0, 2]), 3)
    array([2., 0., 4.])
    """
    return segment_reduce("sum", data, segment_ids, n)


def segment_mean(data: TensorLike, segment_ids: TensorLike, n: SupportsIndex) -> ArrayResult:
    """As `segment_sum`, for the mean. An empty segment gives zero.

    Parameters
    ----------
    data, segment_ids
        The rows, and the segment of each, as for `segment_sum`.
    n
        The number of segments.

    Returns
    -------
    ndarray
        A row for each segment.

    Examples
    --------
    >>> sa.segment_mean(np.array([1.0, 2, 3]), np.array([2, 0, 2]), 3)
    array([2., 0., 2.])
    """
    return segment_reduce("mean", data, segment_ids, n)


def segment_max(
    data: TensorLike, segment_ids: TensorLike, n: SupportsIndex, *, initial: TensorLike | None = None
) -> ArrayResult:
    """As `segment_sum`, for the maximum. An empty segment gives `initial`, or zero.

    Parameters
    ----------
    data, segment_ids
        The rows, and the segment of each, as for `segment_sum`.
    n
        The number of segments.
    initial
        One more term of each segment. So it is the result for an empty one.

    Returns
    -------
    ndarray
        A row for each segment.

    Examples
    --------
    >>> sa.segment_max(np.array([1.0, 2, 3]), np.array([2, 0, 2]), 3)
    array([2., 0., 3.])
    """
    return segment_reduce("max", data, segment_ids, n, initial=initial)


def segment_min(
    data: TensorLike, segment_ids: TensorLike, n: SupportsIndex, *, initial: TensorLike | None = None
) -> ArrayResult:
    """As `segment_sum`, for the minimum. An empty segment gives `initial`, or zero.

    Parameters
    ----------
    data, segment_ids
        The rows, and the segment of each, as for `segment_sum`.
    n
        The number of segments.
    initial
        One more term of each segment. So it is the result for an empty one.

    Returns
    -------
    ndarray
        A row for each segment.

    Examples
    --------
    >>> sa.segment_min(np.array([1.0, 2, 3]), np.array([2, 0, 2]), 3)
    array([2., 0., 1.])
    """
    return segment_reduce("min", data, segment_ids, n, initial=initial)


def segment_prod(
    data: TensorLike, segment_ids: TensorLike, n: SupportsIndex, *, initial: TensorLike | None = None
) -> ArrayResult:
    """As `segment_sum`, for the product. An empty segment gives `initial`, or zero.

    Parameters
    ----------
    data, segment_ids
        The rows, and the segment of each, as for `segment_sum`.
    n
        The number of segments.
    initial
        One more term of each segment. So it is the result for an empty one.

    Returns
    -------
    ndarray
        A row for each segment.

    Examples
    --------
    >>> sa.segment_prod(np.array([1.0, 2, 3]), np.array([2, 0, 2]), 3, initial=1)
    array([2., 1., 3.])
    """
    return segment_reduce("prod", data, segment_ids, n, initial=initial)


def segment_std(data: TensorLike, segment_ids: TensorLike, n: SupportsIndex, *, ddof: TensorLike = 0) -> ArrayResult:
    """As `segment_sum`, for the standard deviation. An empty segment gives zero.

    Parameters
    ----------
    data, segment_ids
        The rows, and the segment of each, as for `segment_sum`.
    n
        The number of segments.
    ddof
        The divisor is the number of terms less this.

    Returns
    -------
    ndarray
        A row for each segment.

    Examples
    --------
    >>> sa.segment_std(np.array([1.0, 2, 3]), np.array([2, 0, 2]), 3)
    array([0., 0., 1.])
    """
    return segment_reduce("std", data, segment_ids, n, ddof=ddof)


def segment_softmax(data: TensorLike, segment_ids: TensorLike, n: SupportsIndex) -> ArrayResult:
    """The softmax over the rows that share a segment, as in attention over the edges into a node.

    Parameters
    ----------
    data, segment_ids
        The rows, and the segment of each, as for `segment_sum`.
    n
        The number of segments.

    Returns
    -------
    ndarray
        In the shape of `data`. The rows of each segment sum to one.

    Examples
    --------
    >>> sa.segment_softmax(np.array([3.0, 2, 3]), np.array([2, 0, 2]), 3)
    array([0.5, 1. , 0.5])
    """
    return call(_segment_softmax, (), (data, segment_ids, n), _SEGMENT_NAMES)


def segment_reduce(kind: str, data: Any, segment_ids: Any, n: Any, initial: Any = None, ddof: Any = 0) -> Any:
    """Any row of the table of reductions that takes no positions, by segment."""
    if initial is None and type(ddof) is int and not ddof:
        return call(_segment, (kind, ()), (data, segment_ids, n), _SEGMENT_NAMES)
    numbers = optional_numbers(initial, ddof)
    return call(
        _segment, (kind, tuple(numbers)), (data, segment_ids, n, *numbers.values()), (*_SEGMENT_NAMES, *numbers)
    )


@dataclass
class _Segments(Groups):
    """The terms at the `places` whose id is the same. `segment` is the result's index."""

    graph: Graph
    id: Expression
    segment: Index
    places: tuple[Index, ...]
    width: tuple[Index, ...]

    def _scattered(self, monoid: Monoid, term: Expression, width: tuple[Index, ...]) -> Access:
        shape = [index.extent for index in (self.segment, *width)]
        folded = scatter(self.graph, shape, [self.id, *width], [*self.places, *width], term, monoid)
        return Access(folded, (self.segment, *width))

    def fold(self, monoid: Monoid, term: Expression) -> Expression:
        return self._scattered(monoid, term, self.width)

    def for_terms(self, total: Expression) -> Expression:
        return substitute(total, {self.segment: self.id})

    def count(self) -> Expression:
        return self._scattered(SUM, Number(INDEX_DTYPE, 1), ())


def _segments(trace: Trace, data: Tracer, ids: Tracer, n: Tracer) -> _Segments:
    require_ids(ids, "segment_ids")
    if data.example_shape[: ids.ndim] != ids.example_shape:
        raise SparsaValueError(
            f"segment_ids has shape {ids.example_shape}, which must begin data's, {data.example_shape}"
        )
    graph, size, indices = trace.graph, n.as_size("n"), indices_for(data.sizes)
    places, width = indices[: ids.ndim], indices[ids.ndim :]
    id = checked_subscript(graph, ids.broadcast_at(places).expression, size)
    return _Segments(graph, id, Index("segment", size), places, width)


def _segment(
    trace: Trace, kind: str, names: tuple[str, ...], data: Tracer, ids: Tracer, n: Tracer, *numbers: Tracer
) -> Any:
    reduction, segments = REDUCTIONS[kind], _segments(trace, data, ids, n)
    element = (data if reduction.is_linear else as_array(trace, data)).at(segments.places + segments.width).expression
    dtype = element.dtype if kind in ("sum", "prod") and element.dtype.itemsize >= 4 else None  # an int32 stays one
    value = segments.reduce(reduction, element, dtype, **single_numbers(names, numbers))
    own = segments.segment, *segments.width
    return TensorTracer(trace, value.operand) if isinstance(value, Access) else trace.define(own, typed(value))


def _segment_softmax(trace: Trace, data: Tracer, ids: Tracer, n: Tracer) -> Any:
    segments = _segments(trace, data, ids, n)
    indices, dtype = segments.places + segments.width, mean_dtype(data.dtype)
    if dtype.kind == "c":
        raise SparsaTypeError(f"segment_softmax takes real values, not {dtype}")
    x = cast(as_array(trace, data).at(indices).expression, accumulator_dtype(dtype))
    shift = segments.for_terms(without_gradient(segments.fold(MAX, x)))  # it cancels
    weights = trace.define(indices, typed(apply("exp", apply("subtract", x, shift)))).at(indices).expression
    share = apply("divide", weights, segments.for_terms(segments.fold(SUM, weights)))
    return trace.define(indices, typed(cast(share, dtype)))
