"""Operators on ids. Each is a few lines on indirect indexing, so all of them fuse and differentiate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np

from sparsa.array.type_aliases import ArrayResult, TensorLike
from sparsa.compiler.formats.format import as_format
from sparsa.compiler.graph.folding import Groups, count_all
from sparsa.compiler.graph.graph_builder import store
from sparsa.compiler.graph.grouping import bags
from sparsa.compiler.graph.indirect import checked_subscript
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Apply,
    Expression,
    Index,
    Number,
    Reduce,
    apply,
    cast,
    indices_for,
)
from sparsa.compiler.notation.internal_functions import PADDED
from sparsa.compiler.notation.monoids import REDUCTIONS, Monoid
from sparsa.compiler.notation.presence import ALWAYS, Presence, masked
from sparsa.compiler.notation.promotion import mean_dtype
from sparsa.compiler.notation.sizes import constant_size
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops import ufuncs
from sparsa.ops.creation import arange
from sparsa.ops.dense_indexing import as_array, require_ids
from sparsa.storage.checks import checked_integer
from sparsa.storage.structure import checked_axis
from sparsa.tracing.number_tracers import SizeTracer, derived_size
from sparsa.tracing.terms import Term, apply_terms, typed
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import Tracer


def take(x: TensorLike, ids: TensorLike, axis: int = 0) -> ArrayResult:
    """Gathers the slices of `x` at `ids` along an axis.

    Parameters
    ----------
    x
        The array to read.
    ids
        Integers in any shape, each in `range(x.shape[axis])`.
    axis
        The dimension that `ids` index.

    Returns
    -------
    ndarray or Tensor
        It has the shape of `x`, with that of `ids` in place of `axis`.

    Raises
    ------
    IndexError
        If an id is negative or too large.

    Examples
    --------
    >>> table = np.array([[1.0, 2], [3, 4], [5, 6]])
    >>> sa.take(table, np.array([2, 0]))
    array([[5., 6.],
           [1., 2.]])
    """
    return call(_take, (checked_integer(axis, "axis"),), (x, ids), ("x", "ids"))


def _take(trace: Trace, axis: int, x: Tracer, ids: Tracer) -> Any:
    require_ids(ids, "ids")
    return x[(*[slice(None)] * checked_axis(axis, x.ndim), trace.tensor_of(ids))]


def embedding_bag(
    table: TensorLike,
    ids: TensorLike,
    offsets: TensorLike | None = None,
    *,
    mode: str = "sum",
    weights: TensorLike | None = None,
    padding_id: SupportsIndex | None = None,
) -> ArrayResult:
    """The sum, mean or maximum of the table's rows in each bag of ids. An empty bag gives zeros.

    Parameters
    ----------
    table
        A dense array with a row for each id.
    ids
        A vector of integers; or without `offsets`, a matrix with a row for each bag.
    offsets
        Bag `b` is `ids[offsets[b]:offsets[b + 1]]`, so there is one more offset than there are bags.
    mode
        "sum", "mean" or "max".
    weights
        In the shape of `ids`. Each scales the row that its id looks up.
    padding_id
        Ids equal to it are left out, and not counted.

    Returns
    -------
    ndarray
        A row for each bag.

    Raises
    ------
    IndexError
        If an id other than the padding is negative or too large.

    Examples
    --------
    >>> table = np.array([[1.0, 2], [3, 4], [5, 6]])
    >>> sa.embedding_bag(table, np.array([0, 2, 1]), np.array([0, 2, 3]))
    array([[6., 8.],
           [3., 4.]])
    """
    if mode not in ("sum", "mean", "max"):
        raise SparsaValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    return pool_bags(table, ids, mode, offsets=offsets, weights=weights, padding_id=padding_id)


def pool_bags(table: Any, ids: Any, mode: str, **optional: Any) -> Any:
    """`embedding_bag`. With a number of `blocks` of equally many bags, bag `b` of block `t` goes to `result[b, t]`."""
    given = {name: value for name, value in optional.items() if value is not None}
    return call(_embedding_bag, (mode, tuple(given)), (table, ids, *given.values()), ("table", "ids", *given))


def _embedding_bag(
    trace: Trace, mode: str, names: tuple[str, ...], table: Tracer, ids: Tracer, *rest: Tracer
) -> Tracer:
    graph, given = trace.graph, dict(zip(names, rest))
    require_ids(ids, "ids", 1 if "offsets" in given else 2)
    if table.is_sparse or not table.ndim:
        raise SparsaTypeError("the table must be a dense array with a row for each id")
    places, width = indices_for(ids.sizes), tuple(Index(f"k{n}", size) for n, size in enumerate(table.sizes[1:]))
    pattern = _bags(trace, given["offsets"], places[0], given.get("blocks")) if "offsets" in given else None
    (*bag, member), within = (pattern.indices, pattern) if pattern else (places, ALWAYS)
    id, is_padding = cast(ids.at(places).expression, INDEX_DTYPE), None
    if "padding_id" in given:
        require_ids(given["padding_id"], "padding_id", 0)
        is_padding = apply("equal", id, given["padding_id"].at(()).as_type(INDEX_DTYPE))
    term = typed(row_element(as_array(trace, table), id, is_padding, width))
    if "weights" in given:
        if given["weights"].example_shape != ids.example_shape:
            raise SparsaValueError(
                f"weights has shape {given['weights'].example_shape}, and ids has {ids.example_shape}"
            )
        weight = given["weights"].broadcast_at(places)
        term = apply_terms("multiply", [weight if is_padding is None else _zero_at(is_padding, weight), term])
    value = _Members(graph, member, within, is_padding).reduce(REDUCTIONS[mode], term.expression)
    return trace.define([*reversed(bag), *width], typed(value), format=as_format("dense", len(bag) + len(width)))


def _zero_at(is_padding: Expression, weight: Term) -> Term:
    """Otherwise a NaN in the padding's weight, or in the row zero that it reads, would reach the other's gradient."""
    return Term(weight.kind, lambda dtype: apply("where", is_padding, Number(dtype, 0), weight.as_type(dtype)))


def row_element(table: Tracer, id: Expression, is_padding: Expression | None, width: Sequence[Index]) -> Expression:
    """An element of the row at a checked id. Where the id is padding it is arbitrary, and the caller masks it."""
    graph, rows = table._trace.graph, table.sizes[0]
    if is_padding is not None:
        id = Apply(INDEX_DTYPE, PADDED, (id, is_padding))
        if graph.is_at_most(rows, 0):  # there is no row zero to read
            checked_subscript(graph, id, constant_size(0))
            return Number(table.dtype, 0)
    return table.at([checked_subscript(graph, id, rows), *width]).expression


@dataclass
class _Members(Groups):
    """The ids of each bag, without the padding."""

    graph: Graph
    member: Index
    within: Presence
    is_padding: Expression | None

    def fold(self, monoid: Monoid, term: Expression) -> Expression:
        nothing = Number(term.dtype, monoid.identity(term.dtype))
        term = term if self.is_padding is None else apply("where", self.is_padding, nothing, term)
        return Reduce(monoid, (self.member,), masked(self.within, term))

    def kept(self, total: Expression) -> Expression:
        return store(self.graph, total)

    def count(self) -> Expression:
        is_full = self.within == ALWAYS and self.is_padding is None
        return count_all([self.member]) if is_full else store(self.graph, super().count())


def _bags(trace: Trace, offsets: Tracer, place: Index, blocks: Tracer | None = None) -> Access:
    """The pattern that has an entry at (bag, place), or at (block, bag, place), for each place of an id."""
    require_ids(offsets, "offsets", 1)
    if trace.graph.is_at_most(offsets.sizes[0], 0):
        raise SparsaValueError("offsets has one more entry than there are bags, so it cannot be empty")
    count, indices = derived_size(trace, "subtract", offsets.sizes[0], 1), [place]
    if blocks is not None:
        indices.insert(0, Index("block", blocks.as_size("blocks")))
        count = derived_size(trace, "floor_divide", count, indices[0].extent)
    indices.insert(-1, Index("bag", count))
    shape = tuple(index.extent for index in indices)
    return Access(bags(trace.graph, as_array(trace, offsets).operand, shape), tuple(indices))


def upsample(x: TensorLike, scale: SupportsIndex | Sequence[SupportsIndex], mode: str = "nearest") -> ArrayResult:
    """Enlarges the last two dimensions by an integer factor, or a pair of them, as PyTorch's `interpolate` does.

    Parameters
    ----------
    x
        A dense array of at least two dimensions.
    scale
        The factor for both dimensions, or one for each.
    mode
        "nearest", or "bilinear", which takes pixels' centres to lie at half-integers.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> sa.upsample(np.array([[1.0, 2]]), 2)
    array([[1., 1., 2., 2.],
           [1., 1., 2., 2.]])
    """
    if mode not in ("nearest", "bilinear"):
        raise SparsaValueError(f"mode must be 'nearest' or 'bilinear', not {mode!r}")
    factors = scale if isinstance(scale, tuple | list) and len(scale) == 2 else (scale, scale)
    return call(_upsample, (mode,), (x, *factors), ("x", "scale", "scale"))


def _upsample(trace: Trace, mode: str, x: Any, *factors: Any) -> Any:
    if x.ndim < 2 or x.is_sparse:
        raise SparsaValueError(
            f"upsample takes a dense array of at least 2 dimensions, not one of shape {x.example_shape}"
        )
    for axis, factor in zip((-2, -1), factors):
        if trace.graph.is_at_most(size := factor.as_size("scale"), 0):
            raise SparsaValueError("scale must be at least 1")
        factor = SizeTracer(trace, size)  # a narrow integer would wrap
        places, last = arange(x.shape[axis] * factor), x.shape[axis] - 1
        if mode == "nearest":
            x = take(x, places // factor, axis)
            continue
        centres = ufuncs.maximum((places + 0.5) / factor - 0.5, 0)
        below = centres.astype(np.int64)
        share = (centres - below).astype(mean_dtype(x.dtype))[(..., *[None] * (-1 - axis))]
        x = take(x, below, axis) * (1 - share) + take(x, ufuncs.minimum(below + 1, last), axis) * share
    return x
