"""`Keep`: a computation that builds its result's pattern from the values that it computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparsa.compiler.formats.coordinates import Base, Coordinate
from sparsa.compiler.formats.format import Format, is_plain, may_repeat, plain_format
from sparsa.compiler.formats.levels import Compressed, Dense
from sparsa.compiler.graph import result_formats
from sparsa.compiler.graph.format_changes import Convert, convert, decide_widths, in_order, storage_order
from sparsa.compiler.graph.nodes import Backward, Compute, Graph, Node
from sparsa.compiler.graph.views import densified
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Index,
    On,
    Operand,
    Structure,
    accesses,
    sparse_accesses,
    substitute,
)
from sparsa.compiler.notation.keep_functions import Selection, selection_of
from sparsa.compiler.notation.notation_printer import anonymous, public_format
from sparsa.compiler.notation.presence import ALWAYS, presence


@dataclass(frozen=True, eq=False)
class Keep(Compute):
    """Its value is a selection. Its result's last level is compressed, and so are all below the first such."""

    @property
    def selection(self) -> Selection:
        selection = selection_of(self.value)
        assert selection is not None
        return selection

    def pull_back(self, backward: Backward, cotangents: Sequence[Operand | None]) -> None:
        """A pattern that was built just to be selected from is left unread, so that it need never be stored."""
        value, given = self.selection.value, cotangents[0] or self.result
        if isinstance(value, Access) and given.structure is self.result.structure:
            maker = maker_of(backward.graph.nodes, value.operand)
            if maker and maker.assembles and not isinstance(maker, Keep) and backward.wants(maker.result):
                backward.add(maker.result, given)
                return
        backward.through_expression(replace(self, value=On(self.target, value)), given)


def maker_of(nodes: Sequence[Node], operand: Operand) -> Compute | None:
    """The computation whose entries an operand has, perhaps in another order."""
    maker = next((node for node in reversed(nodes) if operand in node.results), None)
    if isinstance(maker, Convert) and _is_searchable(operand) and _is_searchable(maker.source):
        return maker_of(nodes, maker.source)
    return maker if isinstance(maker, Compute) else None


def _is_searchable(operand: Operand) -> bool:
    format = operand.format
    return operand.is_sparse and isinstance(format, Format) and is_plain(format) and not may_repeat(format)


def following(
    graph: Graph, value: Expression, indices: Sequence[Index], order: Sequence[Index]
) -> tuple[Expression, tuple[Coordinate, ...]]:
    """The value with its tensors converted so that loops in this order can merge them, and those loops' axes."""
    converted = {}
    for access in accesses(value):
        operand = access.operand
        if operand.is_sparse:
            if not (_is_searchable(operand) and storage_order(access) == [i for i in order if i in access.indices]):
                converted[access] = in_order(graph, access, order)
        elif operand.structure is not None:
            converted[access] = Access(densified(graph, operand), access.subscripts)
    return substitute(value, converted), tuple(Coordinate(Base(indices.index(index))) for index in order)


def keep(graph: Graph, indices: Sequence[Index], selection: Selection, order: Sequence[Index]) -> Operand:
    """The tensor of the selected entries, stored in this order of its indices."""
    indices, wanted = tuple(indices), None
    if selection.takes_absent or presence(selection.expression) == ALWAYS:  # every row is visited
        wanted = plain_format([*map(indices.index, order)], [*[Dense()] * (len(order) - 1), Compressed()])
    if wanted and selection.takes_absent:
        others = [access for access in sparse_accesses(selection.value) if public_format(access.operand) != wanted]
        converted = {access: Access(convert(graph, access.operand, wanted), indices) for access in others}
        selection = selection._replace(value=substitute(selection.value, converted))
    if (key := (anonymous(selection.expression, indices), *map(indices.index, order))) not in graph.known:
        value, axes = following(graph, selection.expression, indices, order)
        shape = tuple(index.extent for index in indices)
        format = result_formats.built_format(value, indices, indices, axes, indices, wanted)
        result = Operand(graph.fresh_name(), value.dtype, shape, decide_widths(graph, format, shape), Structure())
        graph.nodes.append(Keep(Access(result, indices), value, indices, (axes,)))
        graph.known[key] = result
    kept: Operand = graph.known[key]
    return kept
