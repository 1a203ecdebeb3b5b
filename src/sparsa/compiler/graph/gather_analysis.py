"""Finds which rows of a table an access gathers, and moves lookups in front of the work that is done row by row."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, replace

from sparsa import heuristics
from sparsa.compiler.formats.format import dense_format, parts_of
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Compute, Graph, operands_in
from sparsa.compiler.graph.places import Places, has_places
from sparsa.compiler.graph.views import Concatenate
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Apply,
    Expression,
    Index,
    Number,
    On,
    Operand,
    Previous,
    Reduce,
    accesses,
    apply,
    children,
    free_indices,
    outer_reductions,
    sparse_accesses,
    subexpressions,
    substitute,
)
from sparsa.compiler.notation.internal_functions import PADDED
from sparsa.compiler.notation.notation_printer import anonymous
from sparsa.compiler.notation.presence import (
    ALWAYS,
    Presence,
    atoms,
    both,
    deciding_depth,
    deciding_indices,
    masked,
    pattern_root,
    presence,
    requires,
)


@dataclass(frozen=True)
class RowLookup:
    """The row `id`, for each entry of a pattern, or else each point of the indices. A negative id is padding."""

    id: Expression
    indices: tuple[Index, ...]
    pattern: Access | None = None

    @property
    def key(self) -> Hashable:
        """Equal for lookups whose entries come in the same order, with the same ids."""
        return anonymous(self.id, self.indices), self.pattern and self.pattern.operand.structure

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(operands_in((self.id, self.pattern)))

    @property
    def has_places(self) -> bool:
        """As it does in every format that batches come in."""
        format = self.pattern and self.pattern.operand.format
        is_last = bool(self.indices) and self.id is self.indices[-1]  # so that the padding has a negative id
        return not format or (has_places(format, is_last) and deciding_depth(parts_of(format)[0]) == len(self.indices))

    def ids(self, graph: Graph) -> Operand:
        return Places(graph, self.indices, self.pattern).listed(self.id)


def find_lookup(access: Access, formula: Presence) -> RowLookup | None:
    """The rows that an access gathers, if it counts only where the formula holds. None if it may read any."""
    if not access.subscripts or access.operand.structure is not None:
        return None
    id = access.subscripts[0]
    places = free_indices(id)
    covering = (a for a in atoms(formula) if requires(formula, a) and places and {*places} <= {*deciding_indices(a)})
    pattern = next(map(pattern_root, covering), None)
    if isinstance(id, Index):
        return RowLookup(id, deciding_indices(pattern), pattern) if pattern else None
    if not accesses(id):
        return None
    if isinstance(id, Apply) and id.function is PADDED:
        id = apply("where", id.operands[1], Number(INDEX_DTYPE, -1), id.operands[0])
    sampled = RowLookup(id, deciding_indices(pattern), pattern) if pattern else None
    return sampled if sampled and sampled.has_places else RowLookup(id, tuple(places))


def reads_of(node: Compute) -> Iterator[tuple[Access, Presence]]:
    """Each access that is evaluated, with the formula for where it counts."""

    def within(expression: Expression, formula: Presence) -> Iterator[tuple[Access, Presence]]:
        if isinstance(expression, Access):
            yield expression, formula
        if isinstance(expression, Reduce):
            formula = both(formula, presence(expression.body))
        for child in (expression.value,) if isinstance(expression, On) else children(expression):
            yield from within(child, formula)

    for expression in node.value, *node.target.subscripts:
        yield from within(expression, both(node.source or ALWAYS, presence(node.value)))


def is_elementwise(node: Compute) -> bool:
    """Whether its value, at any subscripts, can stand for its result there."""
    folds = any(isinstance(part, Previous | Reduce) for part in subexpressions(node.value))
    return not (folds or node.target.is_scatter or node.assembles)


def value_at(producer: Compute, access: Access) -> Expression:
    return substitute(producer.value, dict(zip(producer.target.subscripts, access.subscripts)))


def hoist_lookups(graph: Graph, tables: Collection[Operand], start: int = 0, stopped: bool = False) -> list[Compute]:
    """Makes `f(table)[ids]` into `f(table[ids])`, if `f` works row by row. Gives the nodes of each such `f`.

    Only nodes from `start` on are changed. Those that stop a gradient count only if `stopped`.
    """
    derived: dict[Operand, Compute] = {}
    nodes, known = graph.nodes[start:], graph.known
    del graph.nodes[start:]

    def rewritten(node: Compute) -> Compute:
        for access, formula in reads_of(node):
            if access.operand in derived and (lookup := find_lookup(access, formula)):
                value = value_at(derived[access.operand], access)
                if outer_reductions(value):
                    if not lookup.has_places:
                        continue
                    value = stored(value, lookup)
                elif node.schedule is not None and not isinstance(value, Access):
                    continue
                return rewritten(replace(node, value=substitute(node.value, {access: value})))
        return node

    def stored(value: Expression, lookup: RowLookup) -> Access:
        indices, first = tuple(dict.fromkeys([*lookup.indices, *free_indices(value)])), len(graph.nodes)
        graph.known = {}  # what it holds may be made later than here
        if lookup.pattern:
            sampled = {r: replace(r, body=masked(lookup.pattern, r.body)) for r in outer_reductions(value)}
            result = define(graph, indices, masked(lookup.pattern, substitute(value, sampled)))
        else:
            result = define(graph, indices, value, format=dense_format(range(len(indices))))
        added = graph.nodes[first:]
        del graph.nodes[first:]
        for node in added:
            node = rewritten(node) if isinstance(node, Compute) else node
            graph.nodes.append(node)
        return Access(result, indices)

    for node in nodes:
        if isinstance(node, Concatenate) and node.axis and len(node.pieces) <= heuristics.MOST_JOINED_ARRAYS:
            if any(piece in tables or piece in derived for piece in node.pieces):
                node.as_compute(graph)
                node = graph.nodes.pop()
        if isinstance(node, Compute):
            node = rewritten(node)
            if (node.differentiable or stopped) and _works_by_rows(node, {*tables, *derived}):
                derived[node.result] = node
        graph.nodes.append(node)
    graph.known = known
    return list(derived.values())


def _works_by_rows(node: Compute, tables: Collection[Operand]) -> bool:
    if node.result.structure or node.target.is_scatter or sparse_accesses(node.value) or not node.target.subscripts:
        return False
    rows = {access.subscripts[:1] for access in accesses(node.value) if access.operand in tables}
    has_order = any(isinstance(part, Previous) for part in subexpressions(node.value))
    return node.target.subscripts[:1] in rows and not has_order and node.schedule is None
