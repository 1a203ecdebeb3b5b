"""Chooses a kernel's axes and their order, and converts the sparse operands that cannot follow it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from sparsa import heuristics
from sparsa.compiler.formats.coordinates import Base, Coordinate, solve_indices
from sparsa.compiler.formats.format import Composite, dense_format, is_masked, is_plain, may_repeat, parts_of
from sparsa.compiler.graph.format_changes import convert, in_order, storage_order
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Index,
    accesses,
    free_indices,
    sparse_accesses,
    substitute,
)
from sparsa.compiler.notation.presence import (
    Presence,
    atoms,
    deciding_depth,
    deciding_indices,
    footprint,
    holds,
    requires,
)
from sparsa.compiler.schedule.space import Space, level_coordinates, make_axis, part_format


@dataclass(frozen=True)
class Problem:
    """`formula` says where the loops have work. The result shares the pattern of `source`, which stays as it is.

    If the result's pattern is built, `built` holds the indices that get its compressed levels and those above.
    """

    indices: tuple[Index, ...]
    result: tuple[Index, ...]
    value: Expression
    formula: Presence
    source: Access | None = None
    built: tuple[Index, ...] | None = None
    has_schedule: bool = False  # the user's, which counts on the order that the formats alone give

    def is_source(self, access: Access) -> bool:
        return self.source is not None and footprint(access) == footprint(self.source)

    def plain(self, index: Index) -> Coordinate:
        return Coordinate(Base(self.indices.index(index)))

    def deciding(self, access: Access, part: int = 0) -> list[Coordinate]:
        depth = deciding_depth(part_format(access.operand, part))
        return level_coordinates(access, self.indices, part)[:depth]


def arrange(graph: Graph, problem: Problem) -> tuple[Expression, tuple[tuple[Coordinate, ...], ...]]:
    """The value with its operands converted where they must be, and the loop order for each part."""
    sparse = sparse_accesses(problem.value)
    leaders = [access for access in sparse if not problem.is_source(access) and _may_lead(problem, access, sparse)]
    kept = [access for access in sparse if problem.is_source(access) or access in leaders or _is_simple(access)]
    if not _maps_agree(problem, kept):
        kept = [access for access in kept if problem.is_source(access) or is_plain(access.operand.format)]
    if problem.source and isinstance(problem.source.operand.format, Composite):
        return _arrange_for_composite(graph, problem, problem.source, sparse)
    parts = max((len(parts_of(access.operand.format)) for access in kept), default=1)
    orders, converted = [], {}
    for part in range(parts):
        order, strays = _choose_order(problem, sparse, kept, part)
        orders.append(order)
        space = _space(problem, order, part)
        known_at = {i: max(map(space.axes.index, space.axes_of(i))) for i in problem.indices}
        by_completion = sorted(problem.indices, key=lambda i: (known_at[i], problem.plain(i) not in order))
        for access in strays:
            are_twins = all(
                (a.operand.format, a.subscripts) == (access.operand.format, access.subscripts) for a in leaders
            )
            keeps = access in leaders and may_repeat(access.operand.format) and are_twins
            # Only a level that has a loop of its own can hold repeats.
            has_loop = [problem.plain(index) in order for index in by_completion if index in access.indices]
            if keeps and has_loop[-1]:
                converted[access] = in_order(graph, access, by_completion, "anywhere" if all(has_loop) else "last")
            else:
                converted[access] = in_order(graph, access, by_completion)
    for access in accesses(problem.value):
        operand = access.operand
        if not operand.is_sparse and any(c.base.permuted for c in parts_of(operand.format)[0].coordinates):
            converted[access] = Access(
                convert(graph, operand, dense_format(range(len(operand.shape)))), access.subscripts
            )
    return substitute(problem.value, converted), tuple(orders)


def _searches_repeats(space: Space, access: Access) -> bool:
    """Whether a level that may repeat would be searched, since the loops follow another operand's map."""
    return any(
        not iterator.level.is_unique and iterator.coordinate not in space.axis_at for iterator in space.chain(access)
    )


def _arrange_for_composite(
    graph: Graph, problem: Problem, source: Access, sparse: Sequence[Access]
) -> tuple[Expression, tuple[tuple[Coordinate, ...], ...]]:
    """The parts may each have their own order, so any other operand is searched, in a plain format."""
    own = [access for access in sparse if problem.is_source(access)]
    others = [a for a in accesses(problem.value) if a.operand.structure and a not in own]
    converted = {
        a: in_order(graph, a, storage_order(a)) for a in others if not (_is_simple(a) and is_plain(a.operand.format))
    }
    orders = (_choose_order(problem, own, own, part)[0] for part in range(len(parts_of(source.operand.format))))
    return substitute(problem.value, converted), tuple(orders)


def _is_simple(access: Access) -> bool:
    """Whether it can be merged and searched: one format, no repeats or holes, and no blocks over a repeated index."""
    format = access.operand.format
    is_distinct = len(set(access.indices)) == len(access.indices)
    is_irregular = isinstance(format, Composite) or may_repeat(format) or is_masked(format)
    return not is_irregular and (is_distinct or is_plain(format))


def _may_lead(problem: Problem, access: Access, sparse: Sequence[Access]) -> bool:
    """Any format can be iterated if it alone decides where there is work."""
    alone = all(footprint(other) == footprint(access) or problem.is_source(other) for other in sparse)
    if problem.source and (may_repeat(problem.source.operand.format) or isinstance(access.operand.format, Composite)):
        return False
    is_distinct = len(set(access.indices)) == len(access.indices)
    return alone and is_distinct and problem.built is None and requires(problem.formula, access)


def _maps_agree(problem: Problem, kept: Sequence[Access]) -> bool:
    cuts: dict[int, set[object]] = {}
    for access in kept:
        coordinates = problem.deciding(access)
        owner = footprint(access) if any(c.base.permuted for c in coordinates) else None
        for number in {number for c in coordinates for number in c.base.dimensions}:
            cuts.setdefault(number, set()).add(
                (owner, frozenset(c for c in coordinates if number in c.base.dimensions))
            )
    is_mapped = not all(is_plain(access.operand.format) for access in kept)
    if is_mapped and problem.built is not None:
        return has_one_layout(problem, kept)
    return all(len(ways) == 1 for ways in cuts.values())


def has_one_layout(problem: Problem, sparse: Sequence[Access]) -> bool:
    """Whether all operands are elementwise in one format, which a new pattern can then be built in."""
    first = sparse[0]
    format = part_format(first.operand, 0)
    kinds = "".join("c" if level.stores_coordinates else "d" for level in format.levels).strip("d")
    return (
        sparse == sparse_accesses(problem.value)
        and set(first.indices) == set(problem.result) == set(problem.indices)
        and all(level.is_appendable for level in format.levels)
        and "d" not in kinds
        and not any(coordinate.base.permuted for coordinate in format.coordinates)
        and all(_layout(problem, access) == _layout(problem, first) for access in sparse)
    )


def _layout(problem: Problem, access: Access) -> object:
    levels = part_format(access.operand, 0).levels
    return level_coordinates(access, problem.indices), [*map(type, levels)]


def _space(problem: Problem, order: Sequence[Coordinate], part: int) -> Space:
    return Space(problem.indices, tuple(make_axis(c, order, problem.indices) for c in order), part)


def _axes(
    problem: Problem, sparse: Sequence[Access], kept: Sequence[Access], part: int
) -> tuple[list[Coordinate], list[Coordinate]]:
    """The axes in order of first appearance, and those of them on which sparse levels depend."""
    mapped = [access for access in kept if not is_plain(access.operand.format)]
    lead = [*([problem.source] if problem.source else []), *mapped]
    chosen = list(dict.fromkeys(coordinate for access in lead for coordinate in problem.deciding(access, part)))
    appearing: list[Coordinate] = []
    for access in accesses(problem.value):
        if access in kept:
            appearing += level_coordinates(access, problem.indices, part)
        elif access.operand.structure is None:
            appearing += map(problem.plain, free_indices(*(access.subscripts[d] for d in access.operand.order)))
        else:
            appearing += map(problem.plain, storage_order(access))
    appearing += map(problem.plain, problem.indices)

    # Along a diagonal either index will do. Running over the result's keeps its elements in registers.
    in_result = {problem.plain(index) for index in problem.result}
    for coordinate in sorted(dict.fromkeys(appearing), key=lambda c: c not in in_result):
        solved = solve_indices({c.base: 0 for c in chosen}, [1] * len(problem.indices), lambda _, place: place)
        if coordinate.is_plain and coordinate.base.dimension not in solved:
            chosen.append(coordinate)
    axes = [coordinate for coordinate in dict.fromkeys([*appearing, *chosen]) if coordinate in chosen]
    space = _space(problem, axes, part)
    bound = set(space.axes_of(*(problem.built or ())))
    for access in sparse:
        if access in kept:
            bound |= space.axes_for(next(iterator for iterator in reversed(space.chain(access)) if iterator.is_sparse))
        else:
            bound |= space.axes_of(access)
    return axes, [axis.coordinate for axis in space.axes if axis in bound]


def _choose_order(
    problem: Problem, sparse: Sequence[Access], kept: Sequence[Access], part: int
) -> tuple[tuple[Coordinate, ...], list[Access]]:
    axes, bound = _axes(problem, sparse, kept, part)
    space = _space(problem, axes, part)
    before = {
        access: [
            ({axis.coordinate for axis in space.axes_for(iterator.parent)}, iterator.coordinate)
            for iterator in space.chain(access)
            if iterator.is_sparse and iterator.coordinate in bound
        ]
        for access in kept
    }
    iterable = [access for access in kept if not _searches_repeats(space, access)]

    def strays(order: Sequence[Coordinate]) -> list[Access]:
        def follows(access: Access) -> bool:
            return all(order.index(above) <= order.index(level) for aboves, level in before[access] for above in aboves)

        return [access for access in sparse if access not in iterable or not follows(access)]

    def is_feasible(order: Sequence[Coordinate]) -> bool:
        if any(problem.is_source(a) or (a in kept and not is_plain(a.operand.format)) for a in strays(order)):
            return False
        if problem.built is None or not all(coordinate.is_plain for coordinate in order):
            return True
        # A reduction may enclose the last level only, and only if nothing dense lies under that.
        ahead = len(problem.built) - (len(problem.built) == len(problem.result) < len(problem.indices))
        return all(coordinate in map(problem.plain, problem.built) for coordinate in order[:ahead])

    own = [[c for c in level_coordinates(a, problem.indices, part) if c in bound] for a in kept]
    seeds = [*own, [c for c in map(problem.plain, problem.built or ()) if c in bound], []]
    if problem.source:
        seeds.insert(0, [c for c in level_coordinates(problem.source, problem.indices, part) if c in bound])
    candidates = [tuple(dict.fromkeys([*seed, *itertools.chain(*own), *bound])) for seed in seeds]
    if len(bound) <= heuristics.MOST_PERMUTED_AXES and (len(sparse) > 1 or problem.built is not None):
        candidates += itertools.permutations(candidates[0])
    feasible = [order for order in dict.fromkeys(candidates) if is_feasible(order)]
    if not feasible:  # the maps agree, but ask for opposite orders
        return _choose_order(
            problem, sparse, [a for a in kept if problem.is_source(a) or is_plain(a.operand.format)], part
        )
    if problem.built is not None and len(problem.result) == 1 and not problem.has_schedule:
        # A sparse vector leads, and so costs what it touches.
        vectors = [a.indices[0] for a in sparse if len(a.indices) == 1 and requires(problem.formula, a)]
        summed = [problem.plain(index) for index in vectors if index not in problem.result]
        feasible = [order for order in feasible if order[0] in summed] or feasible
    best = min(feasible, key=lambda order: _cost(problem, order, strays(order)))
    if problem.built is not None:
        return (*best, *(coordinate for coordinate in axes if coordinate not in bound)), strays(best)
    placed = iter(best)
    return tuple(next(placed) if coordinate in bound else coordinate for coordinate in axes), strays(best)


def _cost(problem: Problem, order: Sequence[Coordinate], strays: Sequence[Access]) -> float:
    """An axis is short if the work vanishes outside levels that lie under some earlier axis."""
    cost = sum(
        heuristics.CONVERSION_COST
        * heuristics.TYPICAL_ROWS
        * heuristics.TYPICAL_ROW_LENGTH ** (len(access.indices) - 1)
        for access in strays
    )
    numbers = {a: {problem.indices.index(i) for i in deciding_indices(a)} for a in atoms(problem.formula)}
    points, seen = 1.0, set[int]()
    for coordinate in order:
        here = set(coordinate.base.dimensions)
        narrowing = {access for access, own in numbers.items() if own & here and own & seen}
        points *= (
            heuristics.TYPICAL_ROWS
            if holds(problem.formula, lambda access: access not in narrowing)  # noqa: B023
            else heuristics.TYPICAL_ROW_LENGTH
        )
        cost += points
        seen |= here
    return cost
