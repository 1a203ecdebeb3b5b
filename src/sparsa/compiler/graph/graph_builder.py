"""Adds an index expression to a graph, as nodes that one band of loops each can compute."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparsa.compiler.formats.format import (
    AnyFormat,
    Composite,
    as_format,
    conversion_target,
    dense_format,
    is_dense,
    may_repeat,
    sized_for,
)
from sparsa.compiler.graph import result_formats
from sparsa.compiler.graph.contraction import flatten, hoist, order_contraction
from sparsa.compiler.graph.format_changes import convert, decide_widths
from sparsa.compiler.graph.loop_order import Problem, arrange
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Index,
    Number,
    Operand,
    Reduce,
    Structure,
    array_operand,
    cast,
    free_indices,
    outer_reductions,
    sparse_accesses,
    substitute,
)
from sparsa.compiler.notation.monoids import SUM
from sparsa.compiler.notation.notation_printer import anonymous, public_format
from sparsa.compiler.notation.presence import (
    ALWAYS,
    Presence,
    atoms,
    both,
    deciding_indices,
    distinct_footprints,
    footprint,
    masked,
    pattern_root,
    presence,
    requires,
)
from sparsa.compiler.notation.promotion import accumulator_dtype
from sparsa.compiler.notation.sizes import constant_size
from sparsa.compiler.schedule.schedule import Schedule

_TRUE = Number(np.dtype(bool), True)


def define(
    graph: Graph,
    indices: Sequence[Index],
    value: Expression,
    *,
    name: str | None = None,
    format: AnyFormat | None = None,
    schedule: Schedule | None = None,
) -> Operand:
    """The tensor whose element at `indices` is `value`. The schedule is for its main kernel."""
    indices, name = tuple(indices), name or graph.fresh_name()
    value, plain = flatten(value), dense_format(range(len(indices)))
    is_sparse: bool | None
    if not indices or (format is not None and is_dense(format)):
        is_sparse = False
    elif isinstance(value, Reduce):
        is_sparse = format is not None or result_formats.has_sparse_result(value)
    else:
        is_sparse = True if format is not None else None
    direct = None if result_formats.would_fill(format, value, indices) else format
    result = _Definition(graph, indices, name, direct, schedule).add(value, is_sparse)
    if format is None or (format == plain and result.structure is None):
        return result
    is_built = any(isinstance(node, Compute) and node.result is result and node.assembles for node in graph.nodes)
    if (
        is_built
        and result_formats.is_buildable(direct)
        and result.format == sized_for(format, [s.example for s in result.shape])
    ):
        return result
    wanted = conversion_target(public_format(result), format)
    return result if result.is_sparse and wanted == public_format(result) else convert(graph, result, wanted)


def define_sparse(
    graph: Graph, indices: Sequence[Index], value: Expression, name: str, format: AnyFormat, schedule: Schedule | None
) -> Operand:
    """As `define`, for a result with a pattern. The format only guides one that is built, and nothing is converted."""
    return _Definition(graph, tuple(indices), name, format, schedule).add(flatten(value), True)


def store(graph: Graph, value: Expression, within: Presence = ALWAYS, is_sparse: bool | None = None) -> Access:
    """Computes a subexpression into a temporary; only at the entries of an operand, if `within` needs that one."""
    indices = tuple(free_indices(value))
    mask = _mask_of(within, indices)
    if is_sparse is None and isinstance(value, Reduce):
        is_sparse = result_formats.is_sparse_sum(value)
    if mask and not is_sparse and len(deciding_indices(mask)) > 1:
        value, is_sparse = masked(mask, value), True
    return Access(_Definition(graph, indices, graph.fresh_name(), None, None).add(value, is_sparse), indices)


def add_kernel(
    graph: Graph, indices: Sequence[Index], value: Expression, source: Access | None, builds: bool = False
) -> Operand:
    """As `define`, for a value that one band of loops can compute as it stands, such as that of a `Compute`."""
    return _Definition(graph, tuple(indices), graph.fresh_name(), None, None)._add_node(value, source, builds)


def _mask_of(formula: Presence, indices: Sequence[Index]) -> Access | None:
    """An operand that the formula needs, and that these indices are enough to address."""
    return next((a for a in atoms(formula) if requires(formula, a) and set(a.indices) <= set(indices)), None)


class _Definition:
    def __init__(
        self, graph: Graph, indices: tuple[Index, ...], name: str, format: AnyFormat | None, schedule: Schedule | None
    ) -> None:
        self.graph, self.indices, self.name, self.format, self.schedule = graph, indices, name, format, schedule

    def add(self, value: Expression, is_sparse: bool | None) -> Operand:
        """With `is_sparse` None, the result is sparse if the value can be absent."""
        is_whole = isinstance(value, Reduce)
        value = self._simplify_sums(value)
        if is_sparse and isinstance(value, Reduce) and (value.is_sum or presence(value.body) != ALWAYS):
            return self._add_sparse_sum(value)
        for reduction in outer_reductions(value):
            if result_formats.is_sparse_sum(reduction) and not (is_whole and reduction == value):
                value = substitute(value, {reduction: store(self.graph, reduction)})
        formula = presence(value)
        if is_sparse is False or (formula == ALWAYS and not is_sparse):
            return self._add_dense(value)
        if formula == ALWAYS and outer_reductions(value):
            value = Access(self._add_dense(value), self.indices)
            self.schedule = None
        source = result_formats.pattern_source(formula, self.indices)
        if source is None and outer_reductions(value):
            source = self._pattern_of(formula)
            value = masked(source, value)
        return self._add_node(self._keep_one_reduction(value, source), source, builds=source is None)

    def _simplify_sums(self, value: Expression) -> Expression:
        """Leaves reductions with none inside them, each in the cheapest order and the accumulator's type."""
        for original in outer_reductions(value):
            reduction = original
            for inner in outer_reductions(reduction.body):
                body = reduction.body
                reduction = replace(reduction, body=substitute(body, {inner: store(self.graph, inner, presence(body))}))
            if self.schedule is None:
                reduction = order_contraction(self.graph, reduction, self._store_partial_sum)
            value = substitute(value, {original: hoist(self.graph, reduction) if reduction.indices else reduction.body})
        return value

    def _store_partial_sum(self, partial: Reduce) -> Access:
        """It stays sparse wherever its operands are, so that what is absent still meets no later factor."""
        decided = {index for access in atoms(presence(partial.body)) for index in deciding_indices(access)}
        widened = replace(partial, body=cast(partial.body, accumulator_dtype(partial.dtype)))
        free = tuple(free_indices(partial))
        if not decided or decided & set(free):
            return store(self.graph, widened, is_sparse=bool(decided))
        indices = (Index("unit", constant_size(1)), *free)  # a sparse dimension that says whether anything was summed
        return Access(define(self.graph, indices, widened, format=as_format("row_sparse", len(indices))), indices)

    def _pattern_of(self, formula: Presence, summed: tuple[Index, ...] = ()) -> Access:
        mark = masked(formula, _TRUE)
        definition = _Definition(self.graph, self.indices, self.graph.fresh_name(), self.format, None)
        value = Reduce(SUM, summed, mark) if summed else mark
        return Access(definition._add_node(value, None, builds=True), self.indices)

    def _add_sparse_sum(self, reduction: Reduce) -> Operand:
        formula = presence(reduction.body)
        source = result_formats.pattern_source(formula, self.indices)
        sparse = distinct_footprints(sparse_accesses(reduction))
        if source is None and len(sparse) == 1 and may_repeat(sparse[0].operand.format):
            source = self._pattern_of(formula, reduction.indices)  # so that each repeat still counts by itself
        if source is not None:
            return self._add_node(masked(source, reduction), source)
        wide = accumulator_dtype(reduction.dtype)
        result = self._add_node(replace(reduction, body=cast(reduction.body, wide)), None, builds=True)
        total = Access(result, self.indices)
        self.schedule = None
        return result if wide == reduction.dtype else self._add_node(cast(total, reduction.dtype), total)

    def _add_dense(self, value: Expression) -> Operand:
        value = self._keep_one_reduction(value, None)
        formula = presence(value)
        sparse = distinct_footprints(sparse_accesses(value))
        if not outer_reductions(value) and len(sparse) == 1 and requires(formula, sparse[0]):
            if may_repeat(sparse[0].operand.format) or isinstance(sparse[0].operand.format, Composite):
                value = Reduce(SUM, (), value)  # several entries may land on one element
        return self._add_node(value, None)

    def _keep_one_reduction(self, value: Expression, source: Access | None) -> Expression:
        """A reduction stays in the kernel if it is not broadcast, and only the result's own pattern lies outside it."""
        reductions = outer_reductions(value)
        own = footprint(source) if source else None
        spanned = set(source.indices) if source else set()
        main = next((r for r in reductions if set(free_indices(r)) | spanned >= set(self.indices)), None)
        if main and source and not set(free_indices(main)) >= set(self.indices) and not sparse_accesses(main):
            main = None
        for reduction in reductions:
            if reduction is not main:
                value = substitute(value, {reduction: store(self.graph, reduction, presence(value))})
        if main and any(footprint(a) != own for a in sparse_accesses(substitute(value, {main: main.identity}))):
            free = tuple(free_indices(main))
            mask = source if source and set(source.indices) <= set(free) else None
            inner = _Definition(self.graph, free, self.graph.fresh_name(), None, self.schedule)
            if mask or (source is None and (mask := _mask_of(presence(value), free))):
                total = inner.add(masked(mask, main), True)
            else:
                total = inner.add(main, False)
            value, self.schedule = substitute(value, {main: Access(total, free)}), None
        return value

    def _add_node(self, value: Expression, source: Access | None, builds: bool = False) -> Operand:
        """Gives the earlier result if the same thing has been computed before."""
        if self.schedule is not None:
            return self._add_new_node(value, source, builds)
        key = anonymous(value, self.indices), source and anonymous(source, self.indices), builds and str(self.format)
        if key not in self.graph.known:
            self.graph.known[key] = self._add_new_node(value, source, builds)
        result: Operand = self.graph.known[key]
        return result

    def _add_new_node(self, value: Expression, source: Access | None, builds: bool) -> Operand:
        graph, indices, dtype = self.graph, self.indices, value.dtype
        source = source and pattern_root(source)
        reduction = next(iter(outer_reductions(value)), None)
        if reduction and reduction.dtype != (wide := accumulator_dtype(reduction.dtype)):
            widened = replace(reduction, body=cast(reduction.body, wide))
            value, reduction = substitute(value, {reduction: cast(widened, reduction.dtype)}), widened
        numbered = (*indices, *(reduction.indices if reduction else ()))
        formula = both(source or ALWAYS, presence(reduction.body if reduction else value))
        built = result_formats.built_indices(formula, indices, self.format) if builds else None
        problem = Problem(numbered, indices, value, formula, source, built, self.schedule is not None)
        value, orders = arrange(graph, problem)
        shape = tuple(index.extent for index in indices)
        if source is not None:
            format = result_formats.shared_format(source.operand.format, source.indices, indices)
            is_whole = set(source.indices) <= set(indices)
            owner = (source.operand, tuple(map(indices.index, source.indices))) if is_whole else None
            result = Operand(self.name, dtype, shape, format, source.operand.structure, pattern_owner=owner)
        elif built is not None:
            format = result_formats.built_format(value, indices, numbered, orders[0], built, self.format)
            result = Operand(self.name, dtype, shape, decide_widths(graph, format, shape), Structure())
        else:
            result = array_operand(self.name, dtype, shape)
        graph.nodes.append(Compute(Access(result, indices), value, numbered, orders, source, self.schedule))
        return result
