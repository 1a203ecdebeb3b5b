"""Maxima with PyTorch's gradients at ties, for traced functions. Sparsa's own maxima share a gradient evenly."""

from __future__ import annotations

from typing import Any

import numpy as np

import sparsa as sa
from sparsa.compiler.notation.expressions import Apply
from sparsa.compiler.notation.internal_functions import SURROGATE
from sparsa.dispatch.dispatcher import call
from sparsa.tracing.terms import typed
from sparsa.tracing.trace import Trace, broadcast
from sparsa.tracing.tracer import Tracer


def with_gradient_of(value: Any, surrogate: Any) -> Any:
    """The value, whose cotangent goes to the surrogate instead."""
    return call(_with_gradient_of, (), (value, surrogate))


def _with_gradient_of(trace: Trace, value: Tracer, surrogate: Tracer) -> Tracer:
    indices, terms = broadcast((value, surrogate))
    operands = tuple(term.as_type(value.dtype) for term in terms)
    return trace.define(indices, typed(Apply(value.dtype, SURROGATE, operands)))


def _bag_numbers(ids: Any, offsets: Any) -> Any:
    """The bag of each id, in the order of the flattened ids."""
    if offsets is None:
        return sa.full(ids.shape, sa.arange(ids.shape[0])[:, None]).reshape(-1)
    ends = offsets[1:]
    return sa.cumsum(sa.segment_sum(sa.ones(ends.shape, np.int64), ends, ids.shape[0] + 1))[:-1]


def _ranks(ids: Any) -> Any:
    """A column that falls from the number of ids to one, so that the earliest id has the largest rank."""
    count = ids.reshape(-1).shape[0]
    return (count - sa.arange(count))[:, None]


def find_winners(largest: Any, table: Any, weights: Any, ids: Any, offsets: Any, padding: Any) -> Any:
    """For each bag and column, the rank of the first id that attains the `largest` value; zero if there is none."""
    bags, flat = _bag_numbers(ids, offsets), ids.reshape(-1).astype(np.int64)
    rows = sa.take(table, flat) if padding is None else sa.embedding_bag(table, flat[:, None], padding_id=padding)
    rows = rows if weights is None else rows * weights.reshape(-1)[:, None]
    attains = rows == sa.take(largest, bags)
    attains = attains if padding is None else attains & (flat != padding)[:, None]
    return sa.segment_max(sa.where(attains, _ranks(ids), 0), bags, largest.shape[0])


def gather_winners(winners: Any, table: Any, weights: Any, ids: Any, offsets: Any, padding: Any) -> Any:
    """Each bag's maximum, as a function of its winners alone."""
    bags, weights = _bag_numbers(ids, offsets), None if weights is None else weights.reshape(-1)[:, None]
    # Unlike `take`, bags of one id leave the padding out of a row-sparse gradient.
    rows = sa.embedding_bag(table, ids.reshape(-1)[:, None], weights=weights, padding_id=padding)
    return sa.segment_sum(sa.where(sa.take(winners, bags) == _ranks(ids), rows, 0), bags, winners.shape[0])
