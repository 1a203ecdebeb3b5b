"""Reverse-mode differentiation of index expressions. It adds ordinary nodes, so it can be applied again.

Each access contributes the cotangent that reaches it, summed over the indices that it lacks. A sparse
operand's contribution is masked to its pattern.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparsa.compiler.formats.format import Format, dense_format
from sparsa.compiler.graph.graph_builder import define, store
from sparsa.compiler.graph.indirect import scatter
from sparsa.compiler.graph.nodes import Compute, ControlFlow, Graph, Node
from sparsa.compiler.graph.result_formats import pattern_source
from sparsa.compiler.graph.row_gradients import RowTerm, WholeReadError, row_term
from sparsa.compiler.graph.views import densified
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Apply,
    Cast,
    Expression,
    Extent,
    Index,
    Number,
    On,
    Operand,
    Previous,
    Reduce,
    accesses,
    apply,
    cast,
    everywhere,
    free_indices,
    sparse_accesses,
    subexpressions,
    substitute,
    total,
)
from sparsa.compiler.notation.internal_functions import WINDOW
from sparsa.compiler.notation.monoids import Monoid
from sparsa.compiler.notation.presence import ALWAYS, both, masked, presence
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.compiler.notation.symbolic import Symbolic, evaluate_rule, pull_back
from sparsa.errors import SparsaTypeError

_MOST_ADDED = 32  # cotangents in one expression, whose depth the passes' recursion must bear


def backpropagate(
    graph: Graph,
    start: int,
    seeds: Mapping[Operand, Operand],
    inputs: Sequence[Operand],
    by_rows: Mapping[Operand, list[RowTerm]] | None = None,
) -> list[Operand | None]:
    """Each input's cotangent, through the nodes from `start` on; None if it is zero.

    An input in `by_rows` gets none: what reaches each read of its rows is appended to its list instead.
    """
    nodes = graph.nodes[start:]
    backward = _Backward(graph, active_operands(nodes, inputs), by_rows or {})
    for result, seed in seeds.items():
        backward.parts.setdefault(result, []).append(seed)
    for node in reversed(nodes):
        backward.visit(node)
    return [backward.cotangent(operand) for operand in inputs]


def active_operands(nodes: Sequence[Node], inputs: Sequence[Operand]) -> set[Operand]:
    """The inputs, and the results that pass a gradient to them."""
    active = set(inputs)
    for node in nodes:
        if node.passes_gradients and active.intersection(node.operands):
            active.update(r for r in node.results if is_inexact(r.dtype) and r.has_values)
    return active


class _Backward:
    def __init__(self, graph: Graph, active: set[Operand], by_rows: Mapping[Operand, list[RowTerm]]) -> None:
        self.graph, self.active, self.by_rows = graph, active, by_rows
        self.parts: dict[Operand, list[Operand]] = {}

    def cotangent(self, operand: Operand) -> Operand | None:
        parts = self.parts.get(operand)
        if not parts or operand not in self.active:
            return None
        if operand.dtype.kind == "c":
            raise SparsaTypeError("gradients do not pass through complex values; use real and imaginary parts")
        while len(parts) > 1:
            indices = everywhere(operand)
            value = _added([Access(part, indices) for part in parts[:_MOST_ADDED]])
            stays_sparse = operand.is_sparse or pattern_source(presence(value), indices)
            parts[:_MOST_ADDED] = [define(self.graph, indices, value, format=None if stays_sparse else _dense(indices))]
        return parts[0]

    def wants(self, operand: Operand) -> bool:
        return operand in self.active

    def add(self, operand: Operand, part: Operand) -> None:
        self.parts.setdefault(operand, []).append(part)

    def visit(self, node: Node) -> None:
        if not any(given := [self.cotangent(result) for result in node.results]):
            return
        if not isinstance(node, Compute) and (table := next((o for o in node.operands if o in self.by_rows), None)):
            raise WholeReadError(table, in_scan=isinstance(node, ControlFlow))
        node.pull_back(self, given)

    def through_expression(self, node: Compute, given: Operand) -> None:
        value, target = node.value, node.target
        running = next((part for part in subexpressions(value) if isinstance(part, Previous)), None)
        if target.is_scatter or running:
            given = densified(self.graph, given)
        seed = (
            self._sum_from_end(Access(given, target.subscripts), running)
            if running
            else Access(given, target.subscripts)
        )
        if target.is_scatter:
            assert isinstance(value, Reduce)
            self._through_reduction(value, seed, node.indices, node)
            return
        reached: dict[Expression, list[Expression]] = {}
        for leaf, cotangent in self._pull(value, seed):
            reached.setdefault(leaf, []).append(substitute(cotangent, {_core(value): target}))
        for leaf, cotangents in reached.items():
            cotangent = _added(cotangents)
            if isinstance(leaf, Reduce):
                self._through_reduction(leaf, _stored(self.graph, cotangent), node.indices, node)
            else:
                assert isinstance(leaf, Access)
                self.contribute(leaf, cotangent, target.indices)

    def _sum_from_end(self, given: Access, running: Previous) -> Access:
        """The transpose of a running sum is a running sum from the other end."""
        indices, along = given.indices, running.index
        mirrored = apply("subtract", apply("subtract", Extent(along.extent), Number(INDEX_DTYPE, 1)), along)
        backwards = tuple(mirrored if index is along else index for index in indices)
        return Access(define(self.graph, indices, apply("add", running, Access(given.operand, backwards))), backwards)

    def _through_reduction(self, reduction: Reduce, seed: Expression, indices: Sequence[Index], node: Compute) -> None:
        body, graph = reduction.body, self.graph
        if rule := reduction.monoid.derivative:
            subscripts = node.target.subscripts
            mask = node.target if node.result.is_sparse else ALWAYS  # the source's subscripts may name a folded index

            def fold(monoid: Monoid, value: Any) -> Symbolic:
                term = masked(presence(body), cast(value.expression, reduction.dtype))
                if node.target.is_scatter:
                    return Symbolic(
                        Access(scatter(graph, node.result.shape, subscripts, indices, term, monoid), subscripts)
                    )
                return Symbolic(
                    store(graph, masked(mask, Reduce(monoid, reduction.indices, term) if reduction.indices else term))
                )

            is_result = node.target.is_scatter or _core(node.value) == reduction
            result = node.target if is_result else store(graph, masked(mask, reduction))
            seed = masked(both(presence(body), presence(seed)), evaluate_rule(rule, seed, result, body, fold))
        reached: dict[Expression, list[Expression]] = {}
        for leaf, cotangent in self._pull(body, seed):
            reached.setdefault(leaf, []).append(cotangent)
        for leaf, cotangents in reached.items():
            assert isinstance(leaf, Access)
            self.contribute(leaf, _added(cotangents), indices)

    def _pull(self, expression: Expression, cotangent: Expression) -> Iterator[tuple[Expression, Expression]]:
        """The active accesses and reductions in an expression, each with the cotangent that reaches it."""
        if not is_inexact(expression.dtype) or not any(a.operand in self.active for a in accesses(expression)):
            return
        if expression.dtype.kind == "c":
            raise SparsaTypeError("gradients do not pass through complex values; use real and imaginary parts")
        match expression:
            case Access(operand) if operand not in self.active:
                return
            case Access() | Reduce():
                yield expression, cotangent
            case Cast(_, inner):
                yield from self._pull(inner, cast(cotangent, inner.dtype))
            case On(_, inner):
                yield from self._pull(inner, _within(expression, cotangent))
            case Apply(_, function, operands):
                for inner, part in zip(operands, pull_back(expression, cotangent)):
                    if part is not None:
                        # What is absent contributes nothing, even where a derivative is infinite.
                        part = _within(expression, part) if function.absence in ("any", "first") else part
                        yield from self._pull(inner, _within(cotangent, part))

    def contribute(self, access: Access, term: Expression, indices: Sequence[Index]) -> None:
        graph, operand = self.graph, access.operand
        if operand not in self.active:
            return
        term = cast(term, operand.dtype)
        if operand in self.by_rows:
            self.by_rows[operand].append(row_term(access, term, indices))
            return
        if operand.is_sparse and access.is_scatter:  # a diagonal: its cotangent is zero at the other entries
            own = tuple(i if access.indices.index(i) == n else replace(i) for n, i in enumerate(access.indices))
            for index, twin in zip(access.indices, own):
                if twin is not index:
                    term = apply("where", apply("equal", index, twin), term, Number(term.dtype, 0))
            access = Access(operand, own)
        access, term, indices = _through_windows(access, term, indices)
        if operand.structure is None:  # a broadcast reads the one element of a dimension, and its transpose is a sum
            pairs = zip(access.subscripts, operand.shape)
            subscripts = [
                Index("unit", size) if isinstance(s, Number) and size.constant == 1 else s for s, size in pairs
            ]
            if not (whole := Access(operand, tuple(subscripts))).is_scatter:
                access = whole
        if access.is_scatter:
            self.add(operand, scatter(graph, operand.shape, access.subscripts, indices, term))
            return
        own, summed = access.indices, tuple(index for index in indices if index not in access.indices)
        if not sparse_accesses(term) and not operand.is_sparse:
            units = {index: Number(INDEX_DTYPE, 0) for index in summed if index.extent.constant == 1}
            term, summed = substitute(term, units), tuple(index for index in summed if index not in units)
        if operand.is_sparse:
            self.add(operand, define(graph, own, masked(access, total(summed, term))))
        else:
            # The cotangent of a dense temporary that is only sampled stays on the sampling pattern.
            is_sampled = not summed and set(free_indices(term)) == set(own) and pattern_source(presence(term), own)
            self.add(operand, define(graph, own, total(summed, term), format=None if is_sampled else _dense(own)))


def _through_windows(
    access: Access, term: Expression, indices: Sequence[Index]
) -> tuple[Access, Expression, Sequence[Index]]:
    """Nothing reaches an operand from outside its window, so its part of the cotangent is read, and not scattered."""
    for dimension, subscript in enumerate(access.subscripts):
        match subscript:
            case Apply(_, function, (Apply(_, shift, (Index() as index, start)), extent)) if function is WINDOW:
                others = access.subscripts[:dimension] + access.subscripts[dimension + 1 :]
                is_free = shift.name == "subtract" and index not in free_indices(start, *others)
                size = access.operand.shape[dimension]
                is_whole = extent in (Extent(size), Number(INDEX_DTYPE, size.constant or 0))
                if is_free and is_whole and not any(a.operand.structure for a in accesses(term)):
                    own = Index(index.name, size)
                    access = Access(access.operand, (*others[:dimension], own, *others[dimension:]))
                    term = substitute(term, {index: apply("add", own, start)})
                    indices = [own if other is index else other for other in indices]
    return access, term, indices


def _added(terms: Sequence[Expression]) -> Expression:
    return functools.reduce(lambda left, right: apply("add", left, right), terms)


def _stored(graph: Graph, value: Expression) -> Expression:
    return value if isinstance(value, Access) else store(graph, value)


def _dense(indices: Sequence[Index]) -> Format:
    return dense_format(range(len(indices)))


def _core(value: Expression) -> Expression:
    """What a node's result equals wherever it is stored."""
    return _core(value.value) if isinstance(value, On) else value


def _within(outer: Expression, value: Expression) -> Expression:
    """The value, made absent wherever `outer` is."""
    formula = both(presence(outer), presence(value))
    return value if formula == presence(value) else masked(formula, value)
