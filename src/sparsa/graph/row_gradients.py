"""Gradients of tables in the `row_sparse` format.

A look-up is a product with a selection tensor that has a one at (id, place of the id). So its
gradient is an ordinary sparse-times-dense product, whose result stores just the rows that were named.
"""

from collections.abc import Sequence

import numpy as np

from sparsa.errors import SparsaTypeError
from sparsa.formats.format import compressed_format
from sparsa.formats.levels import Array
from sparsa.formats.parser import as_format
from sparsa.graph.conversion import decide_widths
from sparsa.graph.define import define
from sparsa.graph.nodes import Graph, Host
from sparsa.graph.views import densified
from sparsa.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Apply,
    Expression,
    Index,
    Number,
    Operand,
    Structure,
    apply,
    cast,
    free_indices,
    product_of,
    total,
)
from sparsa.notation.internal_functions import PADDED
from sparsa.notation.presence import atoms, deciding_indices, presence, requires
from sparsa.storage.entries import Entries
from sparsa.storage.packing import pack
from sparsa.storage.pattern import Stored


def row_sparse_contribution(graph: Graph, access: Access, term: Expression, indices: Sequence[Index]) -> Operand:
    table, formula = access.operand, presence(term)
    row, *others = access.subscripts or (None,)
    rest = tuple(index for index in others if isinstance(index, Index))
    is_picked = any(requires(formula, atom) and row in deciding_indices(atom) for atom in atoms(formula))
    if row is None or len({*rest, row}) <= len(others) or table.structure or (isinstance(row, Index) and not is_picked):
        raise SparsaTypeError(
            f"sparse=True needs a table that is only read by rows, through ids or a sparse matrix, and {table.name} "
            "is also read whole. Drop sparse=True, or use sa.stop_gradient on the other use."
        )
    if not isinstance(row, Index):
        selection = _selection(graph, row, table)
        row, term = selection.indices[0], product_of([cast(selection, term.dtype), term])
    own = (row, *rest)
    value = total(tuple(index for index in indices if index not in own), term)
    return define(graph, own, value, format=as_format("row_sparse", len(own)))


def _selection(graph: Graph, subscript: Expression, table: Operand) -> Access:
    if isinstance(subscript, Apply) and subscript.function is PADDED:
        subscript = apply("where", subscript.operands[1], Number(INDEX_DTYPE, -1), subscript.operands[0])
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

    graph.nodes.append(Host("sort the ids", (result,), (ids, table), select))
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

    graph.nodes.append(Host("no rows", (result,), (table,), make))
    return result
