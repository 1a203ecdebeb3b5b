"""Turns a row of the table of reductions into folds over some groups of terms: along axes, by segment, or by bag."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from sparsa.compiler.graph.contraction import flatten
from sparsa.compiler.graph.format_changes import in_order, storage_order, without_repeats
from sparsa.compiler.graph.graph_builder import define, store
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.places import has_places, position_count
from sparsa.compiler.graph.result_formats import has_sparse_result
from sparsa.compiler.graph.views import on_pattern
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Apply,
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
from sparsa.compiler.notation.internal_functions import SURROGATE
from sparsa.compiler.notation.monoids import ANY, COUNT, MAX, MIN, SUM, Monoid, Reduction, Total, own_total
from sparsa.compiler.notation.presence import ALWAYS, Presence, deciding_indices, masked, presence
from sparsa.compiler.notation.promotion import accumulator_dtype, is_inexact
from sparsa.compiler.notation.symbolic import evaluate_rule
from sparsa.errors import SparsaValueError

_FLOAT64 = np.dtype(np.float64)

Typed = Callable[[DType], Expression]  # gives a number in the type that is asked for
Rule = Callable[[Expression, Callable[[], Expression]], Expression]  # a total's term, from a value and its position


def count_present(graph: Graph, indices: Sequence[Index], body: Expression, is_sparse: bool | None = None) -> Access:
    ones = masked(presence(body), Number(INDEX_DTYPE, 1))
    return store(graph, Reduce(SUM, tuple(indices), ones), is_sparse=is_sparse)


def count_all(indices: Sequence[Index]) -> Expression:
    """As a float, since the elements of a sparse tensor can outnumber the integers."""
    return product_of([Number(_FLOAT64, 1.0), *(cast(Extent(index.extent), _FLOAT64) for index in indices)])


def without_gradient(value: Expression) -> Expression:
    return Apply(value.dtype, SURROGATE, (value, Number(value.dtype, 0)))


def _saturated(number: Typed, dtype: DType) -> Expression:
    """Beside integers, an infinity stands for the largest or the least."""
    value = number(dtype)
    for monoid, infinity in ((MIN, math.inf), (MAX, -math.inf)) if dtype.kind in "iu" else ():
        is_infinite = apply("equal", number(_FLOAT64), Number(_FLOAT64, infinity))
        value = apply("where", is_infinite, Number(dtype, monoid.identity(dtype)), value)
    return value


def _is_zero_if_empty(monoid: Monoid) -> bool:
    return monoid in (SUM, ANY)


class Groups:
    """How terms are grouped. Unless it is overridden, only stored terms count, and an empty group gives zero."""

    def fold(self, monoid: Monoid, term: Expression) -> Expression:
        """Each group's total."""
        raise NotImplementedError

    def kept(self, total: Expression) -> Expression:
        """A group's total, computed once for all that read it."""
        return total

    def for_terms(self, total: Expression) -> Expression:
        """A total that is kept, as the group's terms read it."""
        return total

    def count(self) -> Expression:
        return self.fold(SUM, Number(INDEX_DTYPE, 1))

    def position(self) -> Expression:
        """Of a term in its group."""
        raise NotImplementedError

    def total(self, reduction: Reduction, part: Total, term: Rule, x: Expression) -> Expression:
        return self.fold(part.monoid, term(x, self.position))

    def divisor(self) -> Expression:
        count = self.count()
        return apply("maximum", count, Number(count.dtype, 1))

    def unless_empty(self, value: Expression, otherwise: Expression) -> Expression:
        count = self.count()
        return apply("where", apply("greater", count, Number(count.dtype, 0)), value, otherwise)

    def reduce(
        self,
        reduction: Reduction,
        x: Expression,
        dtype: DType | None = None,
        initial: Typed | None = None,
        **options: Typed,
    ) -> Expression:
        dtype = reduction.dtype(x.dtype) if dtype is None else dtype
        reduction = reduction if is_inexact(dtype) else reduction.exact or reduction
        # A total that is its own result is widened by its kernel.
        x, totals = cast(x, dtype if reduction.finish is own_total else accumulator_dtype(dtype)), list[Expression]()
        is_term, read = bool(initial and reduction.takes_initial), 0
        for part in reduction.state:
            if part.term is None:
                totals.append(cast(self.divisor(), x.dtype))
                continue
            totals[read:], read = map(self.kept, totals[read:]), len(totals)
            term = functools.partial(_term, part, [*map(self.for_terms, totals)])
            part.monoid.combine.signature(*[term(x, self.position).dtype] * 2)  # which refuses a type that it lacks
            total = self.total(reduction, part, term, x)
            if initial and is_term:
                first = _term(part, totals, cast(_saturated(initial, dtype), x.dtype), self.position)
                total = apply(part.monoid.combine.name, total, first)
            totals.append(without_gradient(total) if part.cancels else total)
        value = evaluate_rule(reduction.finish, *totals, *(option(x.dtype) for option in options.values()))
        if not is_term and (initial or options or not all(_is_zero_if_empty(part.monoid) for part in reduction.state)):
            value = self.unless_empty(value, initial(value.dtype) if initial else Number(value.dtype, 0))
        # A norm of complex terms is real, and a position is an integer.
        return cast(value, dtype) if value.dtype == accumulator_dtype(dtype) else value


def _term(part: Total, earlier: Sequence[Expression], x: Expression, position: Callable[[], Expression]) -> Expression:
    assert part.term is not None
    term = evaluate_rule(part.term, x, *([position()] if part.locates else []), *earlier)
    return term if part.dtype is None else cast(term, part.dtype)


class Axes(Groups):
    """The terms along some indices. An absent one counts as zero, unless only the `stored` ones count."""

    def __init__(self, graph: Graph, indices: Sequence[Index], stored: bool) -> None:
        self.graph, self.indices, self.stored = graph, tuple(indices), stored
        self._present: Presence = ALWAYS  # where there are terms
        self._rows: Expression | None = None  # what has the pattern of the groups that have any

    def fold(self, monoid: Monoid, term: Expression) -> Expression:
        return Reduce(monoid, self.indices, term) if self.indices or not _is_zero_if_empty(monoid) else term

    def kept(self, total: Expression) -> Expression:
        return masked(ALWAYS, total if isinstance(total, Access) else store(self.graph, total))

    def count(self) -> Expression:
        if self._present == ALWAYS:
            return count_all(self.indices)
        self._rows = count_present(self.graph, self.indices, masked(self._present, Number(INDEX_DTYPE, 1)))
        return self._rows

    def position(self) -> Expression:
        """In the flattened axes."""
        if len(self.indices) < 2:
            return self.indices[0] if self.indices else Number(INDEX_DTYPE, 0)
        sizes = [index.extent for index in self.indices]
        if not all(self.graph.is_at_most(size, 2 ** (63 // len(sizes)) - 1) for size in sizes):
            if (count := math.prod(size.example for size in sizes)) >= 2**63:
                raise SparsaValueError(f"a position among {count:.3g} elements does not fit in 64 bits; give an axis")
            for size in sizes:
                size.specialize()
        position: Expression = self.indices[0]
        for index in self.indices[1:]:
            position = apply("add", apply("multiply", position, Extent(index.extent)), index)
        return position

    def _first_absent(self, x: Expression) -> Expression:
        """It is the number of entries whose position is their rank in the group, since those come before any gap."""
        graph = self.graph
        entries = x if isinstance(x, Access) and not x.is_scatter else store(graph, x, is_sparse=True)
        order = [*(index for index in storage_order(entries) if index not in self.indices), *self.indices]
        format = entries.operand.format
        is_listed = has_places(format) and len(deciding_indices(entries)) == len(order)
        if not (is_listed and storage_order(entries) == order):
            bare = on_pattern(graph, entries.operand, entries.operand, has_values=False)
            entries = in_order(graph, Access(bare, entries.subscripts), order)
        place = Index("place", position_count(graph, entries.operand))
        places = Access(on_pattern(graph, define(graph, [place], place), entries.operand), entries.subscripts)
        rank = apply("subtract", places, store(graph, self.fold(MIN, places)))
        is_early = masked(places, cast(apply("equal", rank, self.position()), INDEX_DTYPE))
        return masked(ALWAYS, store(graph, self.fold(SUM, is_early)))

    def divisor(self) -> Expression:
        return super().divisor() if self.stored else count_all(self.indices)

    def _is_empty(self) -> bool:
        return any(self.graph.is_at_most(index.extent, 0) for index in self.indices)

    def total(self, reduction: Reduction, part: Total, term: Rule, x: Expression) -> Expression:
        own, monoid = term(x, self.position), part.monoid
        if _is_zero_if_empty(monoid) and presence(own) == self._present:  # an absent entry would add nothing
            folded = self.fold(monoid, own)
            if reduction.is_linear:
                return folded
            is_sparse = has_sparse_result(folded) if isinstance(folded, Reduce) else None
            self._rows = store(self.graph, folded, is_sparse=is_sparse)
            return self._rows
        folded = self.fold(monoid, own if presence(own) == self._present else masked(self._present, own))
        if self.stored or self._present == ALWAYS:
            return folded
        count, everything = cast(self.count(), _FLOAT64), count_all(self.indices)
        zero = term(Number(x.dtype, 0), lambda: self._first_absent(x))
        others = cast(evaluate_rule(monoid.repeated, zero, apply("subtract", everything, count)), own.dtype)
        combined = apply(monoid.combine.name, folded, others)
        if monoid in (MAX, MIN) and is_inexact(own.dtype) and own.dtype.kind != "c":
            combined = self._sharing_ties(combined, folded, own, others, apply("subtract", everything, count))
        return apply("where", apply("equal", count, everything), folded, combined)

    def _sharing_ties(
        self, extreme: Expression, folded: Expression, own: Expression, zero: Expression, absent: Expression
    ) -> Expression:
        """The stored terms that tie with the absent ones get only their share of the gradient."""
        is_tied = masked(self._present, cast(apply("equal", own, zero), _FLOAT64))
        ties = masked(ALWAYS, store(self.graph, self.fold(SUM, is_tied)))
        share = apply("divide", ties, apply("maximum", apply("add", ties, absent), Number(_FLOAT64, 1)))
        weight = apply("where", apply("equal", extreme, zero), cast(share, own.dtype), Number(own.dtype, 1))
        return Apply(extreme.dtype, SURROGATE, (extreme, apply("multiply", folded, without_gradient(weight))))

    def unless_empty(self, value: Expression, otherwise: Expression) -> Expression:
        may_be_empty = self.stored and (self._present != ALWAYS or self._is_empty())
        return super().unless_empty(value, otherwise) if may_be_empty else value

    def reduce(
        self,
        reduction: Reduction,
        x: Expression,
        dtype: DType | None = None,
        initial: Typed | None = None,
        **options: Typed,
    ) -> Expression:
        graph, has_default = self.graph, self.stored or initial is not None
        if reduction.needs_terms and not has_default and self._is_empty():
            name = reduction.state[0].monoid.combine.name
            raise SparsaValueError(
                f"cannot apply the {name} to an empty matrix, or over an axis of size zero; give initial=, or "
                "stored=True to make it zero"
            )
        if not reduction.is_linear:
            x = flatten(x)
            for inner in outer_reductions(x):  # first, because a sparse one changes where the terms are present
                x = substitute(x, {inner: store(graph, inner, presence(x))})
            if not self.stored:
                x = substitute(x, {access: without_repeats(graph, access) for access in sparse_accesses(x)})
        self._present = presence(x)
        value = super().reduce(reduction, x, dtype, initial, **options)
        if initial and not reduction.takes_initial and self._is_empty():
            return initial(value.dtype)
        if COUNT in reduction.state and not has_default and self._is_empty():
            # Everywhere, though dividing a sparse sum would leave its absent entries at zero.
            return Number(value.dtype, complex(np.nan, np.nan) if value.dtype.kind == "c" else np.nan)
        if reduction.is_linear or self._rows is None:
            return value
        vanishes = reduction.vanishes and not options
        vanishes = vanishes and (_is_zero_if_empty(reduction.state[0].monoid) or not self._is_empty())
        return masked(presence(self._rows) if (self.stored or vanishes) and not initial else ALWAYS, value)
