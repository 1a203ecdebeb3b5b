"""Reductions whose meaning depends on how many terms are present: maxima, minima and means."""

from collections.abc import Sequence

import numpy as np

from sparsa.compiler.graph.contraction import flatten
from sparsa.compiler.graph.conversion_nodes import without_repeats
from sparsa.compiler.graph.graph_builder import store
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Expression,
    Extent,
    Index,
    Number,
    Reduce,
    apply,
    cast,
    outer_reductions,
    product_of,
    sparse_accesses,
    substitute,
)
from sparsa.compiler.notation.functions import FUNCTIONS
from sparsa.compiler.notation.presence import ALWAYS, masked, presence
from sparsa.errors import SparsaValueError

_FLOAT64 = np.dtype(np.float64)


def count_present(graph: Graph, indices: Sequence[Index], body: Expression, is_sparse: bool | None = None) -> Access:
    ones = masked(presence(body), Number(INDEX_DTYPE, 1))
    return store(graph, Reduce(FUNCTIONS["add"], tuple(indices), ones), is_sparse=is_sparse)


def count_all(indices: Sequence[Index]) -> Expression:
    """As a float, since the elements of a sparse tensor can outnumber the integers."""
    return product_of([Number(_FLOAT64, 1.0), *(cast(Extent(index.extent), _FLOAT64) for index in indices)])


def extreme(graph: Graph, name: str, indices: Sequence[Index], body: Expression, stored: bool) -> Expression:
    """`name` is maximum or minimum. An absent term counts as zero unless `stored`; no terms at all give zero."""
    FUNCTIONS[name].signature(body.dtype, body.dtype)
    is_empty = any(graph.is_at_most(index.extent, 0) for index in indices)
    if is_empty and not stored:
        raise SparsaValueError(f"the {name} over an axis of size zero has no value; stored=True makes it zero")
    zero, body = Number(body.dtype, 0), flatten(body)
    for inner in outer_reductions(body):  # first, because a sparse one changes where the body is present
        body = substitute(body, {inner: store(graph, inner, presence(body))})
    if presence(body) == ALWAYS:
        folded = Reduce(FUNCTIONS[name], tuple(indices), body)
        return apply("where", Number(np.dtype(bool), False), folded, zero) if is_empty else folded
    if not stored:
        body = substitute(body, {access: without_repeats(graph, access) for access in sparse_accesses(body)})
    folded, count = Reduce(FUNCTIONS[name], tuple(indices), body), count_present(graph, indices, body)
    if stored:
        return masked(presence(count), apply("where", apply("greater", count, Number(INDEX_DTYPE, 0)), folded, zero))
    is_full = apply("equal", cast(count, _FLOAT64), count_all(indices))
    return masked(presence(count), apply("where", is_full, folded, apply(name, folded, zero)))
