"""Removes the dense temporaries along a dimension that is so long that only sparse operands have it.

The sums of a matrix's rows are dense, as users see them. Within a program they are kept sparse instead, and the
elementwise work on them moves into its readers, which need it only at their own entries.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparsa import heuristics
from sparsa.compiler.formats.format import parts_of
from sparsa.compiler.graph.folding import count_all, count_present
from sparsa.compiler.graph.format_changes import without_repeats
from sparsa.compiler.graph.graph_builder import store
from sparsa.compiler.graph.loop_order import Problem, arrange
from sparsa.compiler.graph.nodes import Compute, Graph, Node
from sparsa.compiler.graph.passes.fusion import is_manageable
from sparsa.compiler.graph.views import View
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Expression,
    Index,
    Number,
    Operand,
    Previous,
    Reduce,
    accesses,
    apply,
    cast,
    everywhere,
    free_indices,
    map_children,
    outer_reductions,
    sparse_accesses,
    subexpressions,
    substitute,
    total,
)
from sparsa.compiler.notation.presence import ALWAYS, both, deciding_indices, either, holds, masked, presence
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.notation.symbolic import evaluate_rule

_TRUE, _FIRST = Number(np.dtype(bool), True), Number(INDEX_DTYPE, 0)


class _NeedsDenseError(Exception):
    """The program is left as it was, and so is refused when it runs if a temporary cannot fit."""


def avoid_dense_temporaries(graph: Graph) -> None:
    graph.drop_dead_nodes()
    graph.rewrite_nested(avoid_dense_temporaries)
    if not (long := _long_sizes(graph)):
        return
    trial = graph.fork()
    trial.nodes, trial.known = [], {}
    rewriter = _Rewriter(trial, long)
    try:
        for node in graph.nodes:
            rewriter.add(node)
    except _NeedsDenseError:
        return
    graph.nodes, graph.known = trial.nodes, {}
    graph.limits += trial.limits[len(graph.limits) :]


def _long_sizes(graph: Graph) -> set[Size]:
    """Those of temporaries that no other array, and no dense level, spans."""
    made = (node.results[0] for node in graph.nodes if isinstance(node, View | Compute) and not _is_scatter(node))
    temporaries = dict.fromkeys(operand for operand in made if operand.structure is None)
    outputs, spanned, compressed = set(graph.outputs), set[Size](), set[Size]()
    for operand in graph.reads():
        for part in parts_of(operand.format) if operand not in temporaries or operand in outputs else ():
            for coordinate, level in zip(part.coordinates, part.levels):
                sizes = (operand.shape[dimension].root for dimension in coordinate.base.dimensions)
                (compressed if level.stores_coordinates or coordinate.modulus else spanned).update(sizes)
    shapes = (
        tuple(size.root for size in operand.shape if size.root in compressed - spanned) for operand in temporaries
    )
    long = set[Size]()
    for shape in dict.fromkeys(shapes):
        if not all(graph.is_at_most(size, round(heuristics.MOST_DENSE_ROWS ** (1 / len(shape)))) for size in shape):
            long.update(shape)
    return long


def _is_scatter(node: Node) -> bool:
    """One whose only computed subscripts are zeros on dimensions of size one is a plain reduction."""
    if not isinstance(node, Compute):
        return False
    subscripts = (s for s, size in zip(node.target.subscripts, node.result.shape) if (s, size.constant) != (_FIRST, 1))
    return Access(node.result, tuple(subscripts)).is_scatter


def _is_recurrence(node: Compute) -> bool:
    return any(isinstance(part, Previous) for part in subexpressions(node.value))


class _Rewriter:
    def __init__(self, graph: Graph, long: set[Size]) -> None:
        self.graph, self.long = graph, long
        self.formulas: dict[Operand, tuple[Sequence[Index | None], Expression]] = {}  # for the arrays that are gone

    def add(self, node: Node) -> None:
        is_gone = any(r.structure is None and self.long & {size.root for size in r.shape} for r in node.results)
        if not is_gone and self.formulas.keys().isdisjoint(node.operands):
            self.graph.nodes.append(node)
        elif isinstance(node, View) and node.source in self.formulas and is_gone:
            self._add_view(node)
        elif not isinstance(node, Compute) or node.schedule is not None or _is_recurrence(node):
            raise _NeedsDenseError
        elif is_gone:
            value, own = (
                self._inlined(node.value),
                tuple(s if isinstance(s, Index) else None for s in node.target.subscripts),
            )
            if isinstance(value, Reduce):  # a scatter does not name the indices that it sums over
                value = replace(value, indices=tuple(index for index in node.indices if index not in own))
            self.formulas[node.result] = own, self._squeezed(self._without_reductions(value))
        else:
            self._add_reader(node)

    def _add_view(self, node: View) -> None:
        """Only one that adds or drops dimensions of size one."""
        own = everywhere(node.result)
        left = [index for index in own if index.extent.constant != 1]
        if [index.extent.root for index in left] != [size.root for size in node.source.shape if size.constant != 1]:
            raise _NeedsDenseError
        subscripts = tuple(_FIRST if size.constant == 1 else left.pop(0) for size in node.source.shape)
        self.formulas[node.result] = own, self._inlined(Access(node.source, subscripts))

    def _squeezed(self, value: Expression) -> Expression:
        """A reader may ask for place zero of a dimension of size one, and sparse operands take only indices."""
        for access in sparse_accesses(value):
            units = tuple(index for index in access.indices if index.extent.constant == 1)
            if 0 < len(units) < len(access.indices):
                value = substitute(value, {access: store(self.graph, total(units, access), is_sparse=True)})
        return value

    def _inlined(self, expression: Expression) -> Expression:
        if not (isinstance(expression, Access) and expression.operand in self.formulas):
            return map_children(expression, self._inlined)
        indices, formula = self.formulas[expression.operand]
        formula = substitute(formula, dict(zip(indices, map(self._inlined, expression.subscripts))))
        is_large = not is_manageable(formula, heuristics.LARGEST_HYPERSPARSE_EXPRESSION)
        if is_large or any(not isinstance(s, Index) for a in sparse_accesses(formula) for s in a.subscripts):
            raise _NeedsDenseError
        return masked(ALWAYS, formula)

    def _is_driven(self, body: Expression, indices: Sequence[Index]) -> bool:
        """Whether sparse levels say where there is work along each of these indices that is long."""
        long = (index for index in indices if index.extent.root in self.long)
        return not any(holds(presence(body), lambda a: index not in deciding_indices(a)) for index in long)  # noqa: B023

    def _without_reductions(self, value: Expression) -> Expression:
        return substitute(value, {reduction: self._reduced(reduction) for reduction in outer_reductions(value)})

    def _reduced(self, reduction: Reduce) -> Expression:
        graph, body, free = self.graph, reduction.body, free_indices(reduction)
        if not self._is_driven(body, reduction.indices):
            return self._with_absent_terms(reduction)
        if not any(index.extent.root in self.long for index in free):
            return store(graph, reduction, is_sparse=False)
        if not self._is_driven(body, free):
            if any(index.extent.constant != 1 for index in reduction.indices):
                raise _NeedsDenseError
            if set(reduction.indices) & {index for access in sparse_accesses(body) for index in access.indices}:
                raise _NeedsDenseError
            return masked(ALWAYS, substitute(body, dict.fromkeys(reduction.indices, _FIRST)))
        if reduction.is_sum:
            return masked(ALWAYS, without_repeats(graph, store(graph, reduction, is_sparse=True)))
        rows = presence(without_repeats(graph, count_present(graph, reduction.indices, body, is_sparse=True)))
        has_terms = masked(ALWAYS, masked(rows, _TRUE))
        return apply("where", has_terms, store(graph, masked(rows, reduction)), reduction.identity)

    def _with_absent_terms(self, reduction: Reduce) -> Expression:
        """The terms at which something is stored are folded. All the others are equal, so they are counted."""
        graph, body, over = self.graph, reduction.body, reduction.indices
        stored, other = either(*sparse_accesses(body)), _where_absent(body)
        if set(free_indices(other)) & set(over) or any(i.extent.root in self.long for i in free_indices(reduction)):
            raise _NeedsDenseError
        folded: Expression = reduction.identity
        count = count_all(over)
        if sparse_accesses(body):
            if not self._is_driven(body := masked(stored, body), over):
                raise _NeedsDenseError
            folded = store(graph, replace(reduction, body=body), is_sparse=False)
            count = apply("subtract", count, count_present(graph, over, body, is_sparse=False))
        others = cast(evaluate_rule(reduction.monoid.repeated, other, count), other.dtype)
        whole = cast(apply(reduction.monoid.combine.name, folded, others), reduction.dtype)
        return apply("where", apply("greater", count, Number(count.dtype, 0)), whole, folded)

    def _add_reader(self, node: Compute) -> None:
        value, source, target = self._inlined(node.value), node.source, node.target
        reduction, indices = next(iter(outer_reductions(value)), None), node.indices
        if any(access.operand in self.formulas for access in accesses(*target.subscripts)):
            raise _NeedsDenseError
        if reduction and not target.is_scatter:
            (original,) = outer_reductions(node.value)
            epilogue = accesses(substitute(node.value, {original: original.identity}))
            if not self._is_driven(reduction.body, reduction.indices):
                value, reduction = substitute(value, {reduction: self._with_absent_terms(reduction)}), None
            elif any(access.operand in self.formulas for access in epilogue):  # no epilogue may search
                folded = store(self.graph, masked(source or ALWAYS, reduction))
                value, reduction = substitute(value, {reduction: folded}), None
            indices = indices if reduction else target.indices
        formula = both(source or ALWAYS, presence(reduction.body if reduction else value))
        if not self._is_driven(masked(formula, _TRUE), indices):
            raise _NeedsDenseError
        plain = tuple(subscript for subscript in target.subscripts if isinstance(subscript, Index))
        built = deciding_indices(target) if node.assembles else None
        value, orders = arrange(self.graph, Problem(indices, plain, value, formula, source, built))
        if node.assembles and orders != node.orders:
            raise _NeedsDenseError
        self.graph.nodes.append(replace(node, value=value, indices=indices, orders=orders))


def _where_absent(expression: Expression) -> Expression:
    """Its value where every sparse operand is absent."""
    if not holds(presence(expression), lambda _: False):
        return Number(expression.dtype, 0)
    return map_children(expression, _where_absent)
