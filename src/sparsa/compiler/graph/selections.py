"""Gradients of tables as ordinary nodes, which take any format and can be differentiated again.

A look-up is a product with a selection tensor that has a one at (id, place of the id). So its
gradient is an ordinary sparse-times-dense product, whose result stores just the rows that were named.
"""

from collections.abc import Sequence

import numpy as np

from sparsa.compiler.formats.format import as_format, compressed_format
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.graph.conversion_nodes import decide_widths
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Graph, HostCallback
from sparsa.compiler.graph.views import densified
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Index,
    Operand,
    Structure,
    cast,
    free_indices,
    product_of,
    total,
)
from sparsa.storage.entries import Entries
from sparsa.storage.packing import pack
from sparsa.storage.pattern import Stored


def summed_by_rows(
    graph: Graph, table: Operand, id: Expression, columns: Sequence[Index], term: Expression, indices: Sequence[Index]
) -> Operand:
    """The `row_sparse` sum of a term over the indices, into row `id` unless that is negative."""
    if not isinstance(id, Index):
        selection = _selection(graph, id, table)
        id, term = selection.indices[0], product_of([cast(selection, term.dtype), term])
    own = (id, *columns)
    value = total(tuple(index for index in indices if index not in own), term)
    return define(graph, own, value, format=as_format("row_sparse", len(own)))


def _selection(graph: Graph, subscript: Expression, table: Operand) -> Access:
    places = tuple(free_indices(subscript))
    ids = densified(graph, define(graph, places, subscript))
    indices = (Index("row", table.shape[0]), *places)
    shape, format = tuple(index.extent for index in indices), compressed_format(range(len(indices)))
    result = Operand("selection", np.dtype(np.float64), shape, decide_widths(graph, format, shape), Structure(), False)

    def select(ids: Array, table: Array) -> list[Stored]:
        kept = np.flatnonzero(ids >= 0)
        entries = Entries(
            (ids.reshape(-1)[kept], *(np.unravel_index(kept, ids.shape) if ids.ndim else ())), None, len(kept)
        )
        return [Stored(pack(entries, (len(table), *ids.shape), format, distinct=True).pattern, None)]

    graph.nodes.append(HostCallback("sort the ids", (result,), (ids, table), select))
    return Access(result, indices)


def no_rows(graph: Graph, table: Operand) -> Operand:
    """The gradient of a table that was not used."""
    format = as_format("row_sparse", len(table.shape))
    result = Operand(
        graph.fresh_name(), table.dtype, table.shape, decide_widths(graph, format, table.shape), Structure()
    )

    def make(table: Array) -> list[Stored]:
        nothing = Entries(tuple(np.zeros(0, np.int64) for _ in table.shape), None, 0)
        return [Stored(pack(nothing, table.shape, format, distinct=True).pattern, np.zeros(0, table.dtype))]

    graph.nodes.append(HostCallback("no rows", (result,), (table,), make))
    return result
