"""Online softmax (Milakov and Gimelshein, 2018): lets a band of tiles run a few tiles at a time, in one pass.

A sum of terms that are linear in `exp(x - max(x))` can start before the maximum is known, if it is rescaled whenever
the maximum rises. So each such total gets a *carry*: an array that holds the identity, and that the total starts from.
The graph means the same as before. Where row fusion keeps all of it in one kernel, that kernel takes a band in pieces,
and copies each total into its carry between them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparsa.compiler.formats.format import dense_format
from sparsa.compiler.graph.extraction import depending_on
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Compute, Graph, Node
from sparsa.compiler.notation.expressions import (
    Access,
    Apply,
    Cast,
    Expression,
    Index,
    Number,
    Operand,
    Reduce,
    accesses,
    apply,
    array_operand,
    cast,
    children,
    everywhere,
    outer_reductions,
    substitute,
    unmasked,
)
from sparsa.compiler.notation.monoids import MAX
from sparsa.compiler.notation.notation_printer import anonymous
from sparsa.compiler.notation.promotion import double_dtype, is_inexact
from sparsa.compiler.schedule.space import level_coordinates


def fold_online(graph: Graph, filled: Operand) -> None:
    """For a graph in tiles. `filled` tells, by band and row, whether a row has any entry."""
    for node in list(graph.nodes):
        if isinstance(node, Compute) and isinstance(node.value, Reduce) and node.value.monoid is MAX:
            if node.result.shape == filled.shape and (softmax := _Softmax(graph, node, filled)).match():
                softmax.rewrite()


def _operands_of(value: Expression, name: str) -> Sequence[Expression]:
    return value.operands if isinstance(value, Apply) and value.function.name == name else ()


def _at_entries(value: Expression) -> Expression:
    """A tile's element, without the test of its mask."""
    value = unmasked(value)
    return (_operands_of(value, "where") or (value, value))[1]


def _row_of(access: Access) -> tuple[Index, ...]:
    """Its band and its row in the band. Tiles have the row last, and totals second."""
    return access.indices[0], access.indices[-1 if access.operand.structure else 1]


def _fold_of(node: Compute) -> Reduce:
    (fold,) = outer_reductions(node.value)
    return fold


class _Softmax:
    """One maximum of each row, the exponentials that it shifts, and all that reads those."""

    def __init__(self, graph: Graph, peak: Compute, filled: Operand) -> None:
        self.graph, self.peak, self.filled = graph, peak, filled
        self.late = depending_on(graph.nodes, [peak.result])  # what is not known until a row ends
        self.members: list[Compute] = [peak]
        self.exponentials: set[Operand] = set()
        self.divisors: dict[Operand, Operand | None] = {}  # for each result that is linear in the exponentials
        self.quotients: dict[Expression, Expression] = {}  # each division by a normaliser, with its numerator
        self.copies: dict[Operand, Operand] = {}  # results that equal another once that division is put off

    def match(self) -> bool:
        """Whether the scores only reach exponentials, and those only sums along rows, of which one is a product."""
        computed = {node.result for node in self.graph.nodes if isinstance(node, Compute) and node.source}
        scores = computed.intersection(self.peak.operands)
        for node in self.graph.nodes:
            if node is self.peak or not any(o in scores or (o.structure and o in self.divisors) for o in node.operands):
                continue
            if isinstance(node, Compute) and self._is_exponential(node):
                self.exponentials.add(node.result)
                self.divisors[node.result] = None
            elif not (isinstance(node, Compute) and self._is_linear(node)):
                return False
            self.members.append(node)
        return any(node.pads for node in self.members)

    def _is_exponential(self, node: Compute) -> bool:
        powers = _operands_of(_at_entries(node.value), "exp") if node.source else ()
        if not (terms := powers and _operands_of(powers[0], "subtract")):
            return False
        (band, row), fold = self.peak.target.indices, _fold_of(self.peak)
        own, is_shifted = node.target.indices, terms[1] == Access(self.peak.result, _row_of(node.target))
        return is_shifted and anonymous(terms[0], own) == anonymous(_at_entries(fold.body), (band, *fold.indices, row))

    def _is_late(self, value: Expression) -> bool:
        return any(access.operand in self.late for access in accesses(value))

    def _linear_factor(self, value: Expression) -> Expression:
        """The innermost part that depends on the maximum, and in which the value is linear."""
        if isinstance(value, Cast) and is_inexact(value.dtype):
            return self._linear_factor(children(value)[0])
        parts = _operands_of(value, "multiply")
        if (chosen := _operands_of(value, "where")) and chosen[2] == Number(value.dtype, 0):
            parts = () if self._is_late(chosen[0]) else chosen[1:2]
        late = [part for part in parts if self._is_late(part)]
        return self._linear_factor(late[0]) if len(late) == 1 else value

    def _is_linear(self, node: Compute) -> bool:
        """Whether its entries, or the terms of its sums along rows, are linear in the exponentials."""
        folds = outer_reductions(node.value)
        is_row_sum = len(folds) == 1 and folds[0].is_sum and node.result.shape[:2] == self.filled.shape
        if bool(folds) if node.source else not is_row_sum:
            return False
        term = _at_entries(folds[0].body if folds else node.value)
        factor = self._linear_factor(term)
        linear, *below = _operands_of(factor, "divide") or (factor,)
        if not (isinstance(linear, Access) and linear.operand.structure and linear.operand in self.divisors):
            return False
        divisor = self.divisors[linear.operand]
        if below:
            if divisor or not (divisor := self._normaliser(below[0], _row_of(linear))):
                return False
            self.quotients[factor] = linear
            if node.source and factor is term:
                self.copies[node.result] = linear.operand
        self.divisors[node.result] = divisor
        return True

    def _normaliser(self, divisor: Expression, row: tuple[Index, ...]) -> Operand | None:
        """The row's sum of exponentials, if that is the divisor. It is at least one, so the division can be put off."""
        for node in self.members:
            if isinstance(node.value, Reduce) and divisor == Access(node.result, row):
                if isinstance(node.value.body, Access) and node.value.body.operand in self.exponentials:
                    return node.result
        return None

    def rewrite(self) -> None:
        """Moves the members to the place of the last one. Other readers of a row's totals come after them."""
        graph, nodes = self.graph, self.graph.nodes
        last = nodes.index(self.members[-1])
        earlier = nodes[: last + 1]
        graph.nodes, graph.known = [node for node in earlier if self.late.isdisjoint(node.results)], {}
        totals = {node: _running_total(node) for node in self.members[1:] if node.source is None}
        carries = {total: self._add_carry(total, 0) for total in totals.values()}
        scale = self._add_peak()
        for node in self.members[1:]:
            if node in totals:
                self._add_sum(node, totals[node], carries[totals[node]], scale)
            elif node.result not in self.copies:
                graph.nodes.append(replace(node, value=self._undivided(node.value)))
        ends: dict[Node, Node] = {node: self._finished(node, total) for node, total in totals.items()}
        late = (node for node in earlier if not self.late.isdisjoint(node.results))
        graph.nodes += [ends.get(node, node) for node in late if node in ends or node not in self.members]
        graph.nodes += nodes[last + 1 :]

    def _add_carry(self, total: Operand, identity: float) -> Operand:
        carry = replace(total, name=f"{total.name}.carry")
        start = _kernel(Access(carry, everywhere(carry)), Number(carry.dtype, identity))
        self.graph.nodes.append(replace(start, carries=total))
        return carry

    def _add_peak(self) -> Operand:
        """Adds the running maximum, and gives the factor by which its rise shrinks the totals so far."""
        peak, indices = self.peak, self.peak.target.indices
        before = Access(self._add_carry(peak.result, -math.inf), indices)
        self.graph.nodes.append(replace(peak, value=apply("maximum", before, peak.value)))
        rise = apply("subtract", _finite(before), _finite(peak.target))
        return define(self.graph, indices, apply("exp", rise), format=dense_format(range(2)))

    def _undivided(self, value: Expression) -> Expression:
        value = substitute(value, self.quotients)
        shifts = {a: _finite(a) for a in accesses(value) if a.operand is self.peak.result}
        copies = {a: replace(a, operand=self.copies[a.operand]) for a in accesses(value) if a.operand in self.copies}
        return substitute(value, {**shifts, **copies})

    def _add_sum(self, node: Compute, total: Operand, carry: Operand, scale: Operand) -> None:
        fold, indices = self._undivided(_fold_of(node)), node.target.indices
        earlier = apply("multiply", Access(carry, indices), cast(Access(scale, _row_of(node.target)), total.dtype))
        value = apply("add", earlier, cast(fold, total.dtype))
        self.graph.nodes.append(replace(node, target=Access(total, indices), value=value))

    def _finished(self, node: Compute, total: Operand) -> Compute:
        """The node's result, from its total. A row with no entries gives zero, and one of minus infinities NaN."""
        fold, row = _fold_of(node), _row_of(node.target)
        is_void = apply("equal", Access(self.peak.result, row), Number(self.peak.result.dtype, -math.inf))
        factor = apply("where", is_void, Number(fold.dtype, math.nan), Number(fold.dtype, 1))
        if divisor := self.divisors[node.result]:
            factor = apply("divide", factor, cast(Access(divisor, row), fold.dtype))
        factor = apply("where", Access(self.filled, row), factor, Number(fold.dtype, 0))
        value = apply("multiply", cast(Access(total, node.target.indices), fold.dtype), factor)
        return _kernel(node.target, substitute(node.value, {fold: value}))


def _running_total(node: Compute) -> Operand:
    """In double precision, so that a row of very many pieces is summed as well as a short one."""
    return array_operand(f"{node.result.name}.total", double_dtype(_fold_of(node).dtype), node.result.shape)


def _finite(peak: Expression) -> Expression:
    """A shift that gives zeros, and not NaN, while all entries so far are minus infinity."""
    return apply("maximum", peak, Number(peak.dtype, float(np.finfo(peak.dtype).min)))


def _kernel(target: Access, value: Expression) -> Compute:
    return Compute(target, value, target.indices, (tuple(level_coordinates(target, target.indices)),))
