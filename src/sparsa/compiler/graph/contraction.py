"""Sums of products: gathers each into one sum, and decides which parts to compute first."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from sparsa import heuristics
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.expressions import (
    Access,
    Cast,
    Expression,
    Index,
    Number,
    Reduce,
    cast,
    factors_of,
    free_indices,
    map_children,
    outer_reductions,
    product_of,
    sparse_accesses,
)
from sparsa.compiler.notation.monoids import SUM
from sparsa.compiler.notation.presence import fold, footprint, presence
from sparsa.compiler.notation.promotion import is_inexact, promote


def flatten(expression: Expression) -> Expression:
    """Moves each sum outside the products around it, so that an absent entry meets no factor at all."""
    expression = map_children(expression, flatten)
    indices, factors = _split(expression)
    if not indices or (len(factors) == 1 and not isinstance(expression, Reduce)):
        return expression
    return Reduce(SUM, tuple(indices), product_of(factors))


def _split(expression: Expression) -> tuple[list[Index], list[Expression]]:
    if isinstance(expression, Reduce) and expression.is_sum:
        indices, factors = _split(expression.body)
        return [*expression.indices, *indices], factors
    if isinstance(expression, Cast) and expression.value.dtype.kind != "b":
        indices, factors = _split(expression.value)
        if indices and promote(expression.dtype, expression.value.dtype) == expression.dtype:
            return indices, [cast(factor, expression.dtype) for factor in factors]
    if len(operands := factors_of(expression)) > 1:
        parts = [_split(operand) for operand in operands]
        return [index for part in parts for index in part[0]], [factor for part in parts for factor in part[1]]
    return [], [expression]


def _has_terms(graph: Graph, reduction: Reduce) -> bool:
    """An empty sum is zero. An infinite factor that was moved out of it would make it NaN."""
    return not (is_inexact(reduction.dtype) and any(graph.is_at_most(index.extent, 0) for index in reduction.indices))


def hoist(graph: Graph, reduction: Reduce) -> Expression:
    """Takes the factors that do not vary out of a dense sum. A sparse one keeps them, in case it is empty."""
    factors = factors_of(reduction.body)
    inside = [factor for factor in factors if set(free_indices(factor)) & set(reduction.indices)]
    if not reduction.is_sum or not inside or sparse_accesses(*inside):
        return reduction
    outside = [factor for factor in factors if factor not in inside]
    if not all(isinstance(f, Number) and cmath.isfinite(f.value) for f in outside) and not _has_terms(graph, reduction):
        return reduction
    return product_of([*outside, replace(reduction, body=product_of(inside))])


class _Factor(NamedTuple):
    indices: frozenset[Index]
    density: float
    members: frozenset[int]  # the numbers of the original factors that it stands for


class _Step(NamedTuple):
    members: frozenset[int]
    summed: frozenset[Index]


def order_contraction(graph: Graph, reduction: Reduce, store: Callable[[Reduce], Access]) -> Reduce:
    """Eliminates indices in the cheapest order. `store` computes a partial sum into a temporary."""
    originals = factors_of(reduction.body)
    if (
        not reduction.is_sum
        or sum(bool(free_indices(factor)) for factor in originals) < 2
        or outer_reductions(reduction.body)
    ):
        return reduction
    seen: set[object] = set()
    factors = [_Factor(frozenset(free_indices(f)), _density(f, seen), frozenset({n})) for n, f in enumerate(originals)]
    held = {frozenset({number}): factor for number, factor in enumerate(originals)}
    left = list(reduction.indices)
    steps = _search(factors, left)[1]
    for step in steps if steps and _has_terms(graph, reduction) else ():
        group = [held.pop(members) for members in list(held) if members <= step.members]
        summed = tuple(index for index in left if index in step.summed)
        partial = Reduce(reduction.monoid, summed, product_of(group))
        stored = store(partial)
        held[step.members] = cast(stored, reduction.dtype)
        added = [index for index in stored.indices if index not in free_indices(partial)]
        left = [*added, *(index for index in left if index not in step.summed)]
    return Reduce(reduction.monoid, tuple(left), product_of(list(held.values())))


def _density(factor: Expression, seen: set[object]) -> float:
    def of(access: Access) -> float:
        is_new = footprint(access) not in seen
        seen.add(footprint(access))
        return access.operand.structure.density if is_new and access.operand.structure else 1.0

    return fold(presence(factor), of, lambda a, b: a * b, lambda a, b: min(1.0, a + b), 1.0)


def _volume(indices: frozenset[Index]) -> float:
    return math.prod(
        float(index.extent.constant or max(index.extent.example, heuristics.LEAST_PLANNED_EXTENT)) for index in indices
    )


def _terms(factors: Sequence[_Factor]) -> float:
    indices = frozenset[Index]().union(*(factor.indices for factor in factors))
    return _volume(indices) * math.prod(factor.density for factor in factors)


def _cost(factors: Sequence[_Factor]) -> float:
    is_dense_product = len(factors) == 2 and all(factor.density == 1 for factor in factors)
    return _terms(factors) * (heuristics.DENSE_PRODUCT_DISCOUNT if is_dense_product else 1)


def _search(factors: Sequence[_Factor], summed: Sequence[Index]) -> tuple[float, list[_Step]]:
    options = []
    for index in summed:
        reach = frozenset[Index]().union(*(factor.indices for factor in factors if index in factor.indices))
        # A sparse factor that adds no index comes along as a mask.
        group = [f for f in factors if index in f.indices or (f.density < 1 and f.indices and f.indices <= reach)]
        rest = [factor for factor in factors if factor not in group]
        if not group or not any(factor.indices - reach or factor.indices & set(summed) for factor in rest):
            continue
        gone = frozenset(i for i in summed if i in reach and not any(i in factor.indices for factor in rest))
        volume = _volume(reach - gone)
        is_sparse = sum(factor.density < 1 for factor in group) > 1
        size = min(volume, _terms(group) * (heuristics.SHARE_OF_NEW_ENTRIES if is_sparse else 1))
        density = min(size / volume, 0.999) if any(factor.density < 1 for factor in group) else 1.0
        members = frozenset[int]().union(*(factor.members for factor in group))
        options.append(
            (
                _cost(group) + heuristics.STORE_COST * size,
                [*rest, _Factor(reach - gone, density, members)],
                _Step(members, gone),
            )
        )
    options.sort(key=lambda option: option[0])
    best: tuple[float, list[_Step]] = _cost(factors), []
    for cost, remaining, step in options if len(summed) <= heuristics.MOST_SEARCHED_INDICES else options[:1]:
        later, steps = _search(remaining, [index for index in summed if index not in step.summed])
        if cost + later < best[0] * (1 if best[1] else 0.7):
            best = cost + later, [step, *steps]
    return best
