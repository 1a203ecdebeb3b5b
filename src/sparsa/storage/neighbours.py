"""Neighbour maps: for each cell of a domain, the positions that computed subscripts reach in sparse patterns.

A *cell* is a position of some leading levels of a pattern. Time and memory follow the cells, and never the shape.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.backends.cpu.runtime.threads import count_tasks, even_share
from sparsa.compiler.formats.format import AnyFormat, as_format, parts_of, plain_format
from sparsa.compiler.formats.levels import Array, LevelArrays
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    Expression,
    all_of,
    as_index,
    cast,
    ceiling_divide,
    equal,
    minimum,
    select,
)
from sparsa.errors import SparsaValueError
from sparsa.storage.entries import Entries, unpack
from sparsa.storage.packing import pack
from sparsa.storage.pattern import Pattern, frozen_part

POSITION_DTYPE = np.dtype(np.int32)

# ("index", n), ("number", value), ("array", n, *indices), or the name of a NumPy function and then its operands.
Subscript = tuple[Any, ...]
# The number of a probe, or "all" or "any" and then formulas.
Formula = int | tuple[Any, ...]
Points = dict[int, Array]  # by the number of an index, its value at each point


class Probe(NamedTuple):
    """An access to the cells of pattern number `source`, with a subscript for each of their levels.

    Each subscript can be solved for any of its `unknowns`. The `window` holds the indices that the domain lacks.
    """

    source: int
    subscripts: tuple[Subscript, ...]
    unknowns: tuple[tuple[int, ...], ...]
    window: tuple[int, ...]


def indices_in(subscript: Subscript) -> set[int]:
    kind, *parts = subscript
    if kind in ("index", "number", "array"):
        return set(parts[1:] if kind != "index" else parts)
    return set[int]().union(*map(indices_in, parts))


def cells_of(pattern: Pattern, depth: int) -> tuple[Array, ...]:
    """The coordinates of the positions at this depth, level by level. The format is plain, and has no padding."""
    (format,), (part,) = parts_of(pattern.format), pattern.parts
    shape = [coordinate.extent(pattern.shape) for coordinate in format.coordinates[:depth]]
    return unpack(plain_format(range(depth), format.levels[:depth]), shape, part.levels[:depth], {}).indices


def rows_of(pattern: Pattern, depth: int, format: AnyFormat) -> Pattern:
    """The levels below this depth, under one dense level with a row for each cell."""
    (own,), levels = parts_of(pattern.format), pattern.parts[0].levels
    shape = levels[depth - 1].size, *(coordinate.extent(pattern.shape) for coordinate in own.coordinates[depth:])
    return Pattern(format, shape, (frozen_part([LevelArrays(shape[0]), *levels[depth:]]),))


@Routine
def _search(builder: Builder, found: routine.Array, *coordinates: routine.Array) -> None:
    """Finds points among sorted cells, or else gives the count of cells. The cells' coordinates come first.

    Each search gallops from where the last one ended, so points that are shifted cells cost as much as a merge.
    """
    cells, points = coordinates[: len(coordinates) // 2], coordinates[len(coordinates) // 2 :]
    count, tasks = (
        cells[0].length,
        builder.let(count_tasks(found.length * heuristics.SEARCH_CYCLES, found.length, 1), "tasks"),
    )
    with builder.parallel(tasks) as task:
        low = builder.variable(0, "low")
        with builder.loop(even_share(found.length, task, tasks), even_share(found.length, task + 1, tasks)) as number:
            point = [builder.let(own.data[number], "coordinate") for own in points]

            def is_before(cell: Expression) -> Expression:
                before = FALSE
                for own, wanted in reversed(list(zip(cells, point))):
                    before = (own.data[cell] < wanted) | (equal(own.data[cell], wanted) & before)
                return before

            with builder.when(low > 0), builder.when(~is_before(low - 1)):
                builder.assign(low, 0)
            step = builder.variable(1, "step")
            with builder.repeat(low + step <= count):
                builder.leave(~is_before(low + step - 1))
                builder.assign(low, low + step)
                builder.assign(step, step * 2)
            stop = builder.let(minimum(low + step - 1, count), "stop")
            builder.assign(low, builder.first_where(low, stop, lambda cell: ~is_before(cell)))
            cell = builder.let(minimum(low, count - 1), "cell")
            is_found = all_of(equal(own.data[cell], wanted) for own, wanted in zip(cells, point))
            builder.store(found.data, number, cast(select(is_found, cell, count), found.data.type.element))


@Routine
def _list_pairs(
    builder: Builder,
    table: routine.Array,
    places: Expression,
    count: Expression,
    block: Expression,
    absent: Expression,
    offsets: routine.Array,
    members: routine.Array,
    positions: routine.Array,
) -> None:
    """Each pair is written whether it is present or not, which spares a branch, so the lists have one to spare."""
    end, element = builder.variable(0, "end"), members.data.type.element
    with builder.loop(0, ceiling_divide(count, block)) as number, builder.loop(0, places) as place:
        with builder.loop(0, minimum(block, count - number * block)) as member:
            position = builder.let(table.data[place * count + number * block + member], "position")
            builder.store(members.data, end, cast(member, element))
            builder.store(positions.data, end, position)
            builder.assign(end, end + as_index(as_index(position) < absent))
        builder.store(offsets.data, number * places + place + 1, cast(end, offsets.data.type.element))


class Neighbourhood:
    """Indices are numbered, those of the domain first. `extents` holds their lengths."""

    def __init__(
        self, probes: Sequence[Probe], patterns: Sequence[Pattern], extents: Sequence[int], arrays: Sequence[Array]
    ) -> None:
        self.probes, self.patterns, self.extents, self.arrays = probes, patterns, extents, arrays
        self._cells = functools.cache(lambda source, depth: cells_of(patterns[source], depth))

    def cells(self, probe: Probe) -> tuple[Array, ...]:
        cells = self._cells(probe.source, len(probe.subscripts))
        if len(cells[0]) > np.iinfo(POSITION_DTYPE).max:
            raise SparsaValueError(f"a stencil takes at most 2**31 - 1 cells, not {len(cells[0]):,}")
        return cells

    def _value(self, subscript: Subscript, points: Mapping[int, Any]) -> Any:
        kind, *parts = subscript
        if kind == "array":
            return self.arrays[parts[0]][tuple(points[index] for index in parts[1:])]
        if kind in ("index", "number"):
            return points[parts[0]] if kind == "index" else parts[0]
        with np.errstate(all="ignore"):
            return getattr(np, kind)(*(self._value(part, points) for part in parts), dtype=np.int64)

    def table(self, probe: Probe, domain: Sequence[Array]) -> Array:
        """For each place of the window and each cell of the domain, a position; if absent, the count of cells."""
        cells, window, count = self.cells(probe), [self.extents[index] for index in probe.window], len(domain[0])
        places, step = math.prod(window), max(1, heuristics.PROBES_AT_ONCE // max(count, 1))
        require_memory(f"the neighbours of {count:,} cells in a window of {places:,}", 4 * places * count)
        table = np.zeros((places, count), POSITION_DTYPE)
        for start in range(0, places if count and len(cells[0]) else 0, step):
            rows = table[start : start + step]
            offsets = np.unravel_index(np.arange(start, start + len(rows))[:, None], window) if window else ()
            points = {**dict(enumerate(domain)), **dict(zip(probe.window, offsets))}
            wanted = (np.broadcast_to(self._value(subscript, points), rows.shape) for subscript in probe.subscripts)
            _search(rows.reshape(-1), *cells, *(np.ascontiguousarray(own, np.int64).reshape(-1) for own in wanted))
        return table.reshape(*window, count)

    def reached(self, probe: Probe, table: Array) -> Array:
        """For each cell of the domain, whether anything in its window is present."""
        return np.asarray((table < len(self.cells(probe)[0])).any(axis=tuple(range(table.ndim - 1))))

    def pairs(self, probe: Probe, table: Array, format: AnyFormat) -> Pattern:
        """A table's present places, as a pattern over the window, the domain and the positions.

        Its levels are the domain's blocks, the window, the cells within a block, and their one position each.
        """
        (own,), (*window, count), absent = parts_of(format), table.shape, len(self.cells(probe)[0])
        block, places = own.coordinates[0].divisor, math.prod(window)
        blocks, size = -(-count // block), int(np.count_nonzero(table < absent))
        offsets, (members, positions) = np.zeros(blocks * places + 1, np.int64), np.empty((2, size + 1), POSITION_DTYPE)
        _list_pairs(table.reshape(-1), places, count, block, absent, offsets, members, positions)
        levels = [LevelArrays(size) for size in itertools.accumulate(window, operator.mul, initial=blocks)]
        levels += LevelArrays(size, 0, offsets, None, members[:size]), LevelArrays(size, coordinates=positions[:size])
        return Pattern(format, (*window, count, absent), (frozen_part(levels),))

    def domain(self, formula: Formula, rank: int, format: AnyFormat) -> Pattern:
        """The points at which the formula holds, as a pattern in a format that stores the indices in order."""
        shape, found = tuple(self.extents[:rank]), list(self._candidates(formula, rank, ()))
        points = tuple(np.concatenate([own[index] for own in found]) for index in range(rank))
        entries = Entries(points, None, len(points[0]))
        entries = pack(entries, shape, as_format("csf", rank), sum_repeats=True).pattern.entries()
        if not self._is_exact(formula):
            entries = entries.select(self._holds(formula, entries.indices))
        return pack(entries, shape, format, distinct=True).pattern

    def _is_exact(self, formula: Formula) -> bool:
        """Whether it holds at all of its candidates."""
        return isinstance(formula, int) or (formula[0] == "any" and all(map(self._is_exact, formula[1:])))

    def _holds(self, formula: Formula, points: Sequence[Array]) -> Array:
        if isinstance(formula, int):
            return self.reached(self.probes[formula], self.table(self.probes[formula], points))
        join = np.logical_and if formula[0] == "all" else np.logical_or
        return functools.reduce(join, (self._holds(term, points) for term in formula[1:]))

    def _cost(self, formula: Formula, rank: int) -> float:
        """About how many candidates it has."""
        if not isinstance(formula, int):
            costs = [self._cost(term, rank) for term in formula[1:]]
            return min(costs) if formula[0] == "all" else sum(costs)
        probe = self.probes[formula]
        solved = {max(own, key=self.extents.__getitem__) for own in probe.unknowns if own}
        named = set[int]().union(*map(indices_in, probe.subscripts))
        others = (index for index in (*range(rank), *probe.window) if index not in solved)
        # Another factor may spare the enumeration of an index that a subscript names, but not of any other.
        return len(self.cells(probe)[0]) * math.prod(self.extents[i] ** (0.99 if i in named else 1.0) for i in others)

    def _candidates(self, formula: Formula, rank: int, factors: Sequence[Probe]) -> Iterator[Points]:
        """Points among which are all those where the formula holds. The `factors` are present at those too."""
        if isinstance(formula, int):
            yield self._solve(self.probes[formula], rank, factors)
        elif formula[0] == "any":
            yield from (points for term in formula[1:] for points in self._candidates(term, rank, factors))
        else:
            factors = [*factors, *(self.probes[term] for term in formula[1:] if isinstance(term, int))]
            yield from self._candidates(min(formula[1:], key=lambda term: self._cost(term, rank)), rank, factors)

    def _solve(self, probe: Probe, rank: int, factors: Sequence[Probe]) -> Points:
        """The values of the indices at which the subscripts name a cell. Those that none determines are enumerated."""
        points = {-1 - level: own for level, own in enumerate(self.cells(probe))}  # the cell that each point names
        while missing := [index for index in (*range(rank), *probe.window) if index not in points]:
            for level, subscript in enumerate(probe.subscripts):
                unknown = indices_in(subscript) - points.keys()
                if len(unknown) == 1 and (index := unknown.pop()) in probe.unknowns[level]:
                    if (solved := self._solve_for(index, subscript, level, points)) is not None:
                        points = solved
                        break
            else:
                points = _product(points, self._enumerated(missing, probe, factors))
        checks = (self._value(subscript, points) == points[-1 - n] for n, subscript in enumerate(probe.subscripts))
        return _selected(points, functools.reduce(np.logical_and, checks))

    def _enumerated(self, missing: Sequence[int], probe: Probe, factors: Sequence[Probe]) -> Points:
        """The cells of a factor that names some missing indices, or else the whole range of the shortest."""
        for factor in factors:
            named = [subscript[1] if subscript[0] == "index" else -1 for subscript in factor.subscripts]
            if factor is not probe and set(named) < set(missing):
                return dict(zip(named, self.cells(factor)))
        index = min(missing, key=self.extents.__getitem__)
        require_memory(f"a stencil over an index of length {self.extents[index]:,}", 8 * self.extents[index])
        return {index: np.arange(self.extents[index])}

    def _solve_for(self, index: int, subscript: Subscript, level: int, points: Points) -> Points | None:
        """The subscript is linear in the index, or the quotient or remainder of what is. None if its slope is zero."""
        is_divided = subscript[0] in ("floor_divide", "remainder")
        linear, extent = subscript[1] if is_divided else subscript, self.extents[index]
        if not (len(points[-1]) and extent):
            return {**_selected(points, np.zeros(len(points[-1]), bool)), index: np.zeros(0, np.int64)}
        first = {other: own[:1] for other, own in points.items()}
        slope = int(np.ravel(self._value(linear, {**first, index: 1}) - self._value(linear, {**first, index: 0}))[0])
        divisor = int(self._value(subscript[2], {})) if is_divided else 1
        if slope == 0 or divisor <= 0:
            return None
        if subscript[0] == "remainder":
            ends = [self._value(linear, {**points, index: end}) for end in (0, extent - 1)]
            least, most = min(map(np.min, ends)) // divisor, max(map(np.max, ends)) // divisor
            points = _product(points, {index: np.arange(least, most + 1) * divisor})
            wanted = points[-1 - level] + points[index]
        elif is_divided:
            points = _product(points, {index: np.arange(divisor)})
            wanted = points[-1 - level] * divisor + points[index]
        else:
            wanted = points[-1 - level]
        values = wanted - self._value(linear, {**points, index: 0})
        values, is_whole = (values, True) if slope == 1 else (values // slope, values % slope == 0)
        return _selected({**points, index: values}, is_whole & (values >= 0) & (values < extent))


def _selected(points: Points, chosen: Array) -> Points:
    return points if chosen.all() else {index: values[chosen] for index, values in points.items()}


def _product(points: Points, others: Points) -> Points:
    """Each point with each of the others."""
    count, times = (len(next(iter(own.values()))) for own in (points, others))
    require_memory(f"a stencil that reaches {count * times:,} places", 8 * count * times * (len(points) + len(others)))
    repeated = {index: np.repeat(values, count) for index, values in others.items()}
    return {**{index: np.tile(values, times) for index, values in points.items()}, **repeated}
