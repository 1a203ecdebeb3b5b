"""Turns a row of the table of reductions into folds over some groups of terms: along axes, by segment, or by bag."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from sparsa.compiler.graph.contraction import flatten
from sparsa.compiler.graph.format_changes import without_repeats
from sparsa.compiler.graph.graph_builder import store
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    DType,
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
from sparsa.compiler.notation.monoids import COUNT, MAX, MIN, SUM, Monoid, Reduction, own_total
from sparsa.compiler.notation.presence import ALWAYS, Presence, masked, presence
from sparsa.compiler.notation.promotion import accumulator_dtype
from sparsa.compiler.notation.symbolic import evaluate_rule
from sparsa.errors import SparsaValueError

_FLOAT64 = np.dtype(np.float64)


def count_present(graph: Graph, indices: Sequence[Index], body: Expression, is_sparse: bool | None = None) -> Access:
    ones = masked(presence(body), Number(INDEX_DTYPE, 1))
    return store(graph, Reduce(SUM, tuple(indices), ones), is_sparse=is_sparse)


def count_all(indices: Sequence[Index]) -> Expression:
    """As a float, since the elements of a sparse tensor can outnumber the integers."""
    return product_of([Number(_FLOAT64, 1.0), *(cast(Extent(index.extent), _FLOAT64) for index in indices)])


class Groups:
    """How terms are grouped. Unless it is overridden, only stored terms count, and an empty group gives zero."""

    def fold(self, monoid: Monoid, term: Expression) -> Expression:
        """Each group's total."""
        raise NotImplementedError

    def for_terms(self, total: Expression) -> Expression:
        """A group's total, as its terms read it."""
        raise NotImplementedError

    def count(self) -> Expression:
        return self.fold(SUM, Number(INDEX_DTYPE, 1))

    def total(
        self, reduction: Reduction, monoid: Monoid, term: Callable[[Expression], Expression], x: Expression
    ) -> Expression:
        return self.fold(monoid, term(x))

    def divisor(self) -> Expression:
        count = self.count()
        return apply("maximum", count, Number(count.dtype, 1))

    def finished(self, reduction: Reduction, value: Expression) -> Expression:
        if all(monoid is SUM for monoid, _ in reduction.state):
            return value
        count = self.count()
        return apply("where", apply("greater", count, Number(count.dtype, 0)), value, Number(value.dtype, 0))

    def reduce(self, reduction: Reduction, x: Expression, dtype: DType | None = None) -> Expression:
        dtype = reduction.dtype(x.dtype) if dtype is None else dtype
        # A total that is its own result is widened by its kernel.
        x, totals = cast(x, dtype if reduction.finish is own_total else accumulator_dtype(dtype)), list[Expression]()
        for monoid, rule in reduction.state:
            if rule is None:
                totals.append(cast(self.divisor(), x.dtype))
                continue
            earlier = [*map(self.for_terms, totals)]
            monoid.combine.signature(
                *[evaluate_rule(rule, x, *earlier).dtype] * 2
            )  # which refuses a type that it lacks
            totals.append(self.total(reduction, monoid, lambda x: evaluate_rule(rule, x, *earlier), x))  # noqa: B023
        value = self.finished(reduction, evaluate_rule(reduction.finish, *totals))
        return (
            cast(value, dtype) if value.dtype == accumulator_dtype(dtype) else value
        )  # a norm of complex terms is real


class Axes(Groups):
    """The terms along some indices. An absent one counts as zero, unless only the `stored` ones count."""

    def __init__(self, graph: Graph, indices: Sequence[Index], stored: bool) -> None:
        self.graph, self.indices, self.stored = graph, tuple(indices), stored
        self._present: Presence = ALWAYS  # where there are terms
        self._rows: Expression | None = None  # what has the pattern of the groups that have any

    def fold(self, monoid: Monoid, term: Expression) -> Expression:
        return Reduce(monoid, self.indices, term) if self.indices or monoid is not SUM else term

    def for_terms(self, total: Expression) -> Expression:
        return masked(ALWAYS, store(self.graph, total))

    def count(self) -> Expression:
        if self._present == ALWAYS:
            return count_all(self.indices)
        self._rows = count_present(self.graph, self.indices, masked(self._present, Number(INDEX_DTYPE, 1)))
        return self._rows

    def divisor(self) -> Expression:
        return super().divisor() if self.stored else count_all(self.indices)

    def _is_empty(self) -> bool:
        return any(self.graph.is_at_most(index.extent, 0) for index in self.indices)

    def total(
        self, reduction: Reduction, monoid: Monoid, term: Callable[[Expression], Expression], x: Expression
    ) -> Expression:
        own = term(x)
        if monoid is SUM and presence(own) == self._present:  # an absent entry would add nothing
            if reduction.is_linear:
                return self.fold(monoid, own)
            self._rows = store(self.graph, self.fold(monoid, own))
            return self._rows
        folded = self.fold(monoid, own if presence(own) == self._present else masked(self._present, own))
        if self.stored or self._present == ALWAYS:
            return folded
        count, everything = cast(self.count(), _FLOAT64), count_all(self.indices)
        zero = term(Number(x.dtype, 0))
        others = cast(evaluate_rule(monoid.repeated, zero, apply("subtract", everything, count)), own.dtype)
        return apply("where", apply("equal", count, everything), folded, apply(monoid.combine.name, folded, others))

    def finished(self, reduction: Reduction, value: Expression) -> Expression:
        if self.stored and (self._present != ALWAYS or self._is_empty()):
            value = super().finished(reduction, value)
        if reduction.is_linear or self._rows is None:
            return value
        return masked(presence(self._rows) if self.stored or reduction.vanishes else ALWAYS, value)

    def reduce(self, reduction: Reduction, x: Expression, dtype: DType | None = None) -> Expression:
        graph, monoids = self.graph, [monoid for monoid, _ in reduction.state]
        if not self.stored and (extreme := next((m for m in monoids if m in (MAX, MIN)), None)) and self._is_empty():
            name = extreme.combine.name
            raise SparsaValueError(f"the {name} over an axis of size zero has no value; stored=True makes it zero")
        if not self.stored and COUNT in reduction.state and self._is_empty():
            # Everywhere, though dividing a sparse sum would leave its absent entries at zero.
            result = reduction.dtype(x.dtype)
            return Number(result, complex(np.nan, np.nan) if result.kind == "c" else np.nan)
        if not reduction.is_linear:
            x = flatten(x)
            for inner in outer_reductions(x):  # first, because a sparse one changes where the terms are present
                x = substitute(x, {inner: store(graph, inner, presence(x))})
            if not self.stored:
                x = substitute(x, {access: without_repeats(graph, access) for access in sparse_accesses(x)})
        self._present = presence(x)
        return super().reduce(reduction, x, dtype)
