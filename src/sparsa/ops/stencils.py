"""Stencils: rewrites computed subscripts on sparse operands, such as `V[x+a-1, c]`, into ordinary expressions.

The *grid* indices, such as `x`, become one index over the *cells* of a domain: the entries of a mask, or the points at
which the expression is present. The other indices in such subscripts, such as `a`, form the *window*. A neighbour map
gives the operand's position for each cell and each place of the window, and its values are read by that position.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.compiler.formats.format import (
    dense_format,
    may_repeat,
    parts_of,
    plain_format,
)
from sparsa.compiler.formats.levels import Compressed, Dense, Level
from sparsa.compiler.graph.cells import Cells, Read, unknowns_of
from sparsa.compiler.graph.contraction import flatten
from sparsa.compiler.graph.format_changes import convert
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.places import has_places
from sparsa.compiler.graph.result_formats import shared_format
from sparsa.compiler.graph.views import View, reshaped, set_outputs
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Apply,
    Cast,
    Expression,
    Index,
    Number,
    On,
    Operand,
    Reduce,
    accesses,
    apply,
    cast,
    factors_of,
    free_indices,
    map_children,
    product_of,
    sparse_accesses,
    subexpressions,
    substitute,
    total,
)
from sparsa.compiler.notation.notation_printer import show
from sparsa.compiler.notation.presence import (
    ALWAYS,
    Both,
    Either,
    Presence,
    atoms,
    both,
    deciding_dimensions,
    either,
    fold,
    holds,
    masked,
    pattern_root,
    presence,
)
from sparsa.compiler.notation.sizes import constant_size
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.transforms.cond import add_cond

_TRUE = Number(np.dtype(bool), True)

Fold = Callable[[Expression], Expression]


def checked_shift(name: str, subscript: Expression) -> Expression:
    """A computed subscript of a sparse operand. It needs no check of its range, since outside the shape is absent."""
    if subscript.dtype.kind not in "iu":
        raise SparsaTypeError(f"the subscripts of {name} must be integers, not {subscript.dtype}")
    if sparse_accesses(subscript) or (free_indices(subscript) and not unknowns_of(subscript)):
        raise SparsaValueError(
            f"{name} is sparse, so its subscripts must be index names, or affine as in {name}[2*x + a - 1]; "
            f"{show(subscript, casts=False)} is not. To look up rows, index it first"
        )
    return cast(subscript, INDEX_DTYPE)


def _is_shifted(access: Access) -> bool:
    return access.operand.is_sparse and not all(isinstance(subscript, Index) for subscript in access.subscripts)


def has_shifts(expression: Expression) -> bool:
    return any(map(_is_shifted, accesses(expression)))


def resolved(
    graph: Graph, expression: Expression, order: Sequence[Index] = (), masks: Sequence[Access] = ()
) -> Expression:
    """The same expression with only index names on sparse operands, wherever all the `masks` are present.

    Tensors that this makes have their dimensions in the given `order`.
    """
    if not has_shifts(expression):
        return expression
    return _resolved(graph, flatten(_with_own_masks(expression)), order, masks)


def folded(
    graph: Graph, indices: Sequence[Index], body: Expression, fold: Fold, masks: Sequence[Access] = ()
) -> Expression | None:
    """`fold(body)`, at the cells where any term is present. It counts absent terms as zero, and vanishes on zeros.

    None unless the indices are a window of the body's.
    """
    body = flatten(_with_own_masks(body))
    stencil = _Stencil(graph, total(tuple(indices), body), masks, is_sum=False)
    return stencil.tensor((), lambda: fold(stencil.value(body, indices))) if stencil.is_possible else None


def sampled(graph: Graph, element: Expression, mask: Expression) -> Expression:
    """An element that matters only where the mask is present. If it is a stencil's, that is worked out just there."""
    if not (isinstance(element, Access) and isinstance(mask, Access) and mask.operand.is_sparse):
        return element
    indices, expression = graph.known.get(("stencil", element.operand), ((), None))
    if expression is None or element.operand.structure is mask.operand.structure:
        return element
    if any(node.writes for node in graph.nodes):  # its operands may have changed since
        return element
    return resolved(graph, substitute(expression, dict(zip(indices, element.subscripts))), element.indices, [mask])


def whole_tensor(expression: Expression, indices: Sequence[Index]) -> Operand | None:
    """The tensor that `resolved` made, if that is all of the expression, and so needs no copy."""
    is_whole = isinstance(expression, Access) and expression.subscripts == tuple(indices)
    return expression.operand if is_whole and isinstance(expression, Access) else None


def _with_own_masks(expression: Expression) -> Expression:
    """Masks name the operands that first had their patterns, which may lack the channels of those that are read."""
    expression = map_children(expression, _with_own_masks)
    if not isinstance(expression, On):
        return expression
    own = {pattern_root(access): access for access in sparse_accesses(expression.value)}
    return On(substitute(expression.mask, own), expression.value)


def _resolved(graph: Graph, expression: Expression, order: Sequence[Index], masks: Sequence[Access]) -> Expression:
    """Each largest part that has one grid becomes a tensor. A single access always does."""
    if not has_shifts(expression):
        return expression
    if (stencil := _Stencil(graph, expression, masks)).is_possible:
        return stencil.tensor(order, lambda: stencil.value(expression))
    if not isinstance(expression, Reduce):
        masks = [*masks, *_masks_of(expression)]
        return map_children(expression, lambda child: _resolved(graph, child, order, masks))
    if expression.is_sum and (product := _with_factors_outside(expression)) != expression:
        parts, masks = factors_of(product), [*masks, *_masks_of(product)]
        return product_of([_resolved(graph, part, order, masks) for part in parts])
    # Factor by factor, since their product may be far larger. What a mask adds would be terms of any other fold.
    masks = [*masks, *_masks_of(expression.body)] if expression.is_sum else ()
    parts = [_resolved(graph, factor, (), masks) for factor in factors_of(expression.body)]
    return replace(expression, body=product_of(parts))


def _masks_of(expression: Expression) -> list[Access]:
    formula = presence(expression)
    return [atom for atom in atoms(formula) if not _is_shifted(atom) and _requires(formula, atom)]


def _requires(formula: Presence, atom: Access) -> bool:
    return not holds(formula, lambda other: other != atom)


def _with_factors_outside(reduction: Reduce) -> Expression:
    factors = factors_of(reduction.body)
    inside = [factor for factor in factors if set(free_indices(factor)) & set(reduction.indices)]
    outside = [factor for factor in factors if factor not in inside]
    return product_of([*outside, replace(reduction, body=product_of(inside))]) if inside else reduction


def _without_sums(expression: Expression) -> Expression:
    if isinstance(expression, Reduce) and expression.is_sum:
        return _without_sums(expression.body)
    return map_children(expression, _without_sums)


class _Context(NamedTuple):
    """Where a part of an expression stands. `driven` has the element of each access that drives a sum around it."""

    scope: frozenset[Index]
    needs: Presence  # what must hold for the part to matter
    driven: Mapping[Access, Expression]

    def within(self, *formulas: Presence) -> _Context:
        return self._replace(needs=both(self.needs, *formulas))


class _Stencil:
    """An expression over the cells of one grid."""

    def __init__(self, graph: Graph, expression: Expression, masks: Sequence[Access], is_sum: bool = True) -> None:
        self.graph, self.expression, self.free = graph, expression, free_indices(expression)
        shifted = [access for access in accesses(expression) if _is_shifted(access)]
        self.computed = [s for access in shifted for s in access.subscripts if not isinstance(s, Index)]
        deciding = (access.subscripts[d] for access in shifted for d in deciding_dimensions(access.operand.format))
        solved = dict.fromkeys(index for subscript in (*deciding, *self.computed) for index in unknowns_of(subscript))
        self.grid = [index for index in solved if index in self.free] or [Index("unit", constant_size(1))]
        self.located = {*self.grid, *free_indices(*self.computed)}
        self.atoms = [a for a in sparse_accesses(expression) if a in shifted or set(a.subscripts) & set(self.grid)]
        self.masks = [mask for mask in masks if set(mask.subscripts) & set(self.grid)]
        self.formula = both(*self.masks, self._presence(expression))
        self.is_possible = self._has_short_windows() and self._covers(self.formula) and self._reads_rows(is_sum)

    def _presence(self, expression: Expression) -> Presence:
        """Over the accesses on the grid. A sum is present where any of its terms is."""
        always: Presence = ALWAYS
        formula = presence(_without_sums(expression))
        return fold(formula, lambda atom: atom if atom in self.atoms else always, both, either, always)

    def _cell_dimensions(self, access: Access) -> list[int]:
        """In the order of their storage."""
        coordinates, deciding = (
            parts_of(access.operand.format)[0].coordinates,
            deciding_dimensions(access.operand.format),
        )
        located = self.located if access in self.atoms else self.grid
        return [
            dimension
            for dimension in dict.fromkeys(d for c in coordinates for d in sorted(c.base.dimensions))
            if not isinstance(subscript := access.subscripts[dimension], Index)
            or subscript in (located if dimension in deciding else self.grid)
        ]

    def _window(self, access: Access) -> tuple[Index, ...]:
        cells = (access.subscripts[dimension] for dimension in self._cell_dimensions(access))
        return tuple(index for index in free_indices(*cells) if index not in self.grid)

    def _has_short_windows(self) -> bool:
        """Whether no sum runs along the grid: over a subscript's main index, or a long one that a pattern drives."""
        read = accesses(self.expression)
        driven = {a.subscripts[d] for a in read for d in deciding_dimensions(a.operand.format)}
        spanned = {subscript for access in read if not access.operand.is_sparse for subscript in access.subscripts}
        for unknowns in filter(None, map(unknowns_of, self.computed)):
            main = max(unknowns, key=lambda i: (i in self.free or i in driven, i not in spanned, i.extent.example))
            summed = (index for index in unknowns if index in driven and index not in self.free)
            if main not in self.free or not all(map(self._is_short, summed)):
                return False
        return True

    def _is_short(self, index: Index) -> bool:
        return self.graph.is_at_most(index.extent, heuristics.SMALL_BLOCK)

    def _covers(self, formula: Presence) -> bool:
        """Whether patterns say where there is work along all of the grid."""
        wanted = set(self.grid) & set(self.free)
        return not holds(formula, lambda atom: not wanted <= set(free_indices(atom)))

    def _driver(self, reduction: Reduce) -> Access | None:
        """The factor with channels whose neighbours this sum runs over, as in a convolution."""
        formula = self._presence(reduction.body)
        for atom in atoms(formula):
            window, has_channels = self._window(atom), len(self._cell_dimensions(atom)) < len(atom.subscripts)
            if has_channels and window and set(window) <= set(reduction.indices) and _requires(formula, atom):
                return atom if atom in sparse_accesses(_without_reductions(reduction.body)) else None
        return None

    def _reads_rows(self, is_sum: bool) -> bool:
        """Whether it only sums, and finds a dense row at each cell, but for what drives a sum."""
        reductions = [part for part in subexpressions(self.expression) if isinstance(part, Reduce)]
        rest = self.expression
        for reduction in (own for own in reductions if set(accesses(own)) & set(self.atoms)):
            if not reduction.is_sum:
                return False
            if (is_sum or reduction is not self.expression) and (driver := self._driver(reduction)):
                if not driver.is_scatter or len(set(driver.subscripts)) == len(driver.subscripts):
                    rest = substitute(rest, {reduction: substitute(reduction, {driver: Number(driver.dtype, 1)})})
        others = (atom for atom in accesses(rest) if atom in self.atoms)
        return all(set(deciding_dimensions(a.operand.format)) <= set(self._cell_dimensions(a)) for a in others)

    def _read(self, access: Access) -> Read:
        """Converts the operand, unless its cells are the sorted positions of a compressed level."""
        operand, cells = access.operand, self._cell_dimensions(access)
        format, deciding = parts_of(operand.format)[0], deciding_dimensions(operand.format)
        stored = [coordinate.base.dimension for coordinate in format.coordinates]
        is_listed = has_places(operand.format) and all(type(level) in (Dense, Compressed) for level in format.levels)
        is_ready = is_listed and not may_repeat(format) and stored[: len(cells)] == cells
        if not (is_ready and format.levels[len(cells) - 1].stores_coordinates):
            others = sorted(set(range(len(operand.shape))) - set(cells), key=lambda d: (d not in deciding, d))
            stored = [*cells, *others]
            levels: list[Level] = [Compressed() if d in cells or d in deciding else Dense() for d in stored]
            if len(stored) == len(cells) == 2 and self.graph.is_at_most(
                operand.shape[stored[0]], heuristics.MOST_DENSE_ROWS
            ):
                levels[0] = Dense()
            operand = convert(self.graph, operand, plain_format(stored, levels))
        subscripts: list[Any] = [access.subscripts[dimension] for dimension in stored]
        on_grid, channels = tuple(subscripts[: len(cells)]), tuple(subscripts[len(cells) :])
        return Read(Access(operand, access.subscripts), on_grid, channels, self._window(access))

    def _sampled(self, formula: Presence) -> Presence:
        """Beside a mask, a sum of shifted terms counts as present, so that the result has the mask's pattern."""
        if isinstance(formula, Access):
            return formula
        terms = [self._sampled(term) for term in formula.terms]
        if isinstance(formula, Either):
            return either(*terms)
        if not any(isinstance(term, Access) and self._is_mask(term) for term in terms):
            return both(*terms)
        return both(*(term for term in terms if not self._is_shifted_sum(term)))

    def _is_shifted_sum(self, formula: Presence) -> bool:
        is_sum = bool(self._window(formula)) if isinstance(formula, Access) else True
        return is_sum and any(map(_is_shifted, atoms(formula)))

    def _is_mask(self, atom: Access) -> bool:
        cells = self.reads[atom].cells
        return len(cells) == len(self.grid) and set(cells) == set(self.grid)

    def _is_implied(self, atom: Access) -> bool:
        """Whether the domain has only cells where it is present, at some place of its window."""
        return not holds(self.formula, lambda other: self.reads[other].footprint != self.reads[atom].footprint)

    def tensor(self, order: Sequence[Index], value: Callable[[], Expression]) -> Expression:
        """The expression as a tensor on the domain. `value` gives it at a cell, once there are cells."""
        graph = self.graph
        self.reads = {atom: self._read(atom) for atom in (*self.masks, *self.atoms)}
        for index in {index for read in self.reads.values() for index in read.window}:
            if self._is_short(index):
                index.extent.specialize()
        self.formula = self._sampled(self.formula)
        mask = next((atom for atom in atoms(self.formula) if self._is_whole_mask(atom)), None)
        self.cells = Cells(graph, self.grid, self.reads, self.formula, mask)
        place, at_cell = len(graph.nodes), value()
        indices = tuple(dict.fromkeys([*(i for i in order if i in self.free), *self.cells.grid, *self.free]))
        owner = self.cells.owner(indices)
        format = shared_format(owner.operand.format, owner.indices, indices)
        stored = [indices[coordinate.base.dimension] for coordinate in parts_of(format)[0].coordinates]
        own = self.cells.cell, *stored[len(self.grid) :]
        values = define(graph, own, at_cell, format=dense_format(range(len(own))))
        self.cells.insert(place)
        result = Operand(
            graph.fresh_name(),
            values.dtype,
            tuple(index.extent for index in indices),
            format,
            owner.operand.structure,
            pattern_owner=(owner.operand, tuple(map(indices.index, owner.indices))),
        )
        graph.nodes.append(View(result, values))
        element: Expression = Access(result, indices)
        if mask in self.atoms and mask != self.reads[mask].access and not may_repeat(mask.operand.format):
            is_whole = set(mask.indices) == set(indices)
            element = masked(mask, element) if is_whole else element  # back in the mask's own format
        return total(tuple(index for index in self.grid if index not in self.free), element)

    def _is_whole_mask(self, atom: Access) -> bool:
        """Whether the domain is just this operand's cells."""
        read = self.reads[atom]
        is_enough = holds(self.formula, lambda other: self.reads[other].footprint == read.footprint)
        return self._is_mask(atom) and not read.sparse_channels and is_enough and self._is_implied(atom)

    def value(self, expression: Expression, summed: Sequence[Index] = ()) -> Expression:
        """At a cell, where what is absent reads as zero."""
        return self._value(expression, _Context(frozenset({*self.free, *summed}), ALWAYS, {}))

    def _is_on_grid(self, expression: Expression) -> bool:
        return not set(accesses(expression)).isdisjoint(self.atoms)

    def _value(self, expression: Expression, context: _Context) -> Expression:
        if isinstance(expression, Index):
            return self.cells.coordinate(expression) if expression in self.grid else expression
        if isinstance(expression, Access):
            return self._element(expression, context)
        if isinstance(expression, Reduce) and self._is_on_grid(expression):
            product = _with_factors_outside(expression)
            return self._sum(expression, context) if product == expression else self._product(product, context)
        if isinstance(expression, On) and self._is_on_grid(expression.mask):
            if (formula := self._presence(expression)) == self._presence(expression.value):
                return self._value(expression.value, context)
            return self._where(formula, self._value(expression.value, context.within(formula)), context)
        if len(factors_of(expression)) > 1 and self._is_on_grid(expression):
            return self._product(expression, context)
        if isinstance(expression, Apply) and expression.function.absence in ("any", "first"):
            inner = context.within(formula := self._presence(expression))
            return self._where(formula, map_children(expression, lambda child: self._value(child, inner)), context)
        return map_children(expression, lambda child: self._value(child, context))

    def _element(self, access: Access, context: _Context) -> Expression:
        """Zero beside an absent factor, so that no gradient reaches it there, whatever the derivatives on the way."""
        if access in context.driven:
            element = context.driven[access]
        elif access in self.atoms:
            element = self.cells.element(self.reads[access])
        else:
            inner = context._replace(needs=ALWAYS)
            element = map_children(access, lambda subscript: self._value(subscript, inner))
        if access.dtype.kind != "f" or not access.operand.has_values or sparse_accesses(element):
            return element
        return self._where(context.needs, element, context, [access] if access in self.atoms else [])

    def _product(self, product: Expression, context: _Context) -> Expression:
        """An absent factor makes it zero, even if another is not finite."""
        factors, values = factors_of(product), list[Expression]()
        formulas = [*map(self._presence, factors)]
        for number, factor in enumerate(factors):
            if not (_is_ones(factor) and self._is_on_grid(factor)):
                values.append(self._value(factor, context.within(*formulas[:number], *formulas[number + 1 :])))
        value = product_of(values) if values else Number(product.dtype, 1)
        varying = [own for own in values if not (isinstance(own, Number) and np.isfinite(own.value))]
        are_ones = (own for own, factor in zip(formulas, factors) if _is_ones(factor))
        return self._where(both(*(formulas if len(varying) > 1 else are_ones)), value, context)

    def _sum(self, reduction: Reduce, context: _Context) -> Expression:
        """With channels, it runs over the pairs of neighbours, a place of the window at a time."""
        context = _Context(context.scope.union(reduction.indices), ALWAYS, context.driven)
        if context.driven or (driver := self._driver(reduction)) is None:
            return replace(reduction, body=self._value(reduction.body, context))
        pair, position, element = self.cells.pairs(read := self.reads[driver])
        body = self._value(reduction.body, context._replace(driven={driver: element}))
        indices = position, *reduction.indices
        own = tuple(index for index in free_indices(self.cells.cell, body) if index not in indices)

        def total_in(graph: Graph, rows: Operand) -> Operand:
            term = substitute(body, {element: Access(rows, element.subscripts)})
            terms = replace(reduction, indices=indices, body=masked(both(pair, presence(term)), term))
            return define(graph, own, terms, format=dense_format(range(len(own))))

        graph, rows = self.graph, element.operand
        if len(read.sparse_channels) != 1 or not graph.is_at_most(rows.shape[1], heuristics.WIDEST_SPECIALIZED):
            return Access(total_in(graph, rows), own)
        # Features in `coo` or `csf` mostly have all their channels, and are then dense rows in all but name.
        are_full, full, ragged = define(graph, (), self.cells.are_full(read)), graph.nested(), graph.nested()
        set_outputs(full, [total_in(full, reshaped(full, rows, rows.shape))])
        set_outputs(ragged, [total_in(ragged, rows)])
        return Access(add_cond(graph, are_full, [full, ragged])[0], own)

    def _where(
        self, formula: Presence, value: Expression, context: _Context, present: Sequence[Access] = ()
    ) -> Expression:
        flag = self._flag(formula, context.scope, [*present, *context.driven])
        return value if flag == _TRUE else apply("where", flag, value, Number(value.dtype, 0))

    def _flag(self, formula: Presence, scope: frozenset[Index], present: Sequence[Access]) -> Expression:
        """Whether the formula holds at a cell, given that some accesses are present."""

        def is_known(atom: Access) -> bool:
            read = self.reads[atom]
            is_implied = scope.isdisjoint(read.window) and self._is_implied(atom)
            return is_implied or any(self.reads[other].footprint == read.footprint for other in present)

        if holds(formula, is_known):
            return _TRUE
        if isinstance(formula, Access):
            return self.cells.is_present(self.reads[formula], scope)
        flags: dict[Expression, None] = {}
        for term in sorted(formula.terms, key=lambda term: not isinstance(term, Access)):
            flags[self._flag(term, scope, present)] = None
            present = [*present, term] if isinstance(formula, Both) and isinstance(term, Access) else present
        name = "logical_and" if isinstance(formula, Both) else "logical_or"
        return functools.reduce(functools.partial(apply, name), (flag for flag in flags if flag != _TRUE))


def _is_ones(factor: Expression) -> bool:
    if isinstance(factor, Cast):
        return _is_ones(factor.value)
    return isinstance(factor, Access) and not factor.operand.has_values


def _without_reductions(expression: Expression) -> Expression:
    return expression.identity if isinstance(expression, Reduce) else map_children(expression, _without_reductions)
