"""Iteration spaces: a stage's indices, the axes that cover them, and the storage levels on those axes."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from sparsa.compiler.formats.coordinates import Base, Coordinate
from sparsa.compiler.formats.format import Format, parts_of
from sparsa.compiler.formats.levels import Level
from sparsa.compiler.notation.expressions import Access, Expression, Index, Operand, Structure, free_indices
from sparsa.compiler.schedule.provenance import Axis


@dataclass(frozen=True, eq=False)
class LevelIterator:
    """One storage level as a stage iterates over it. Accesses that reach it the same way share the level iterator."""

    parent: LevelIterator | None
    level: Level
    coordinate: Coordinate  # over the stage's indices
    operand: Operand  # one of those that have this level
    depth: int

    @property
    def is_sparse(self) -> bool:
        return self.level.stores_coordinates


def part_format(operand: Operand, part: int) -> Format:
    """A composite is computed with one part at a time."""
    parts = parts_of(operand.format)
    return parts[part if len(parts) > 1 else 0]


def level_coordinates(access: Access, indices: Sequence[Index], part: int = 0) -> list[Coordinate]:
    """The coordinate of each of an operand's levels, over the given indices."""
    numbers = [indices.index(index) for index in access.indices]
    return [coordinate.renumbered(numbers) for coordinate in part_format(access.operand, part).coordinates]


def make_axis(coordinate: Coordinate, siblings: Iterable[Coordinate], indices: Sequence[Index]) -> Axis:
    """Digits are named `i_0`, `i_1` and so on from the most significant, and a difference `j_minus_i`."""
    base = coordinate.base
    name = f"_{'plus' if base.sign > 0 else 'minus'}_".join(indices[number].name for number in base.dimensions)
    divisors = sorted((other.divisor for other in siblings if other.base == base), reverse=True)
    if len(divisors) > 1:
        name = f"{name}_{divisors.index(coordinate.divisor)}"
    shape = [index.extent.constant for index in indices]
    is_known = coordinate.modulus or all(shape[number] is not None for number in base.dimensions)
    return Axis(name, coordinate, coordinate.extent(shape) if is_known else None)


@dataclass(frozen=True, eq=False)
class Space:
    indices: tuple[Index, ...]
    axes: tuple[Axis, ...]  # in storage order
    part: int = 0
    leader: Structure | None = None  # if given, the levels of every other structure are searched
    _iterators: dict[Hashable, LevelIterator] = field(default_factory=dict, repr=False)
    _chains: dict[Access, tuple[LevelIterator, ...]] = field(default_factory=dict, repr=False)

    @functools.cached_property
    def axis_at(self) -> dict[Coordinate, Axis]:
        return {axis.coordinate: axis for axis in self.axes}

    def is_iterated(self, iterator: LevelIterator, axis: Axis) -> bool:
        """Whether this is a sparse level that loops over the axis must reach in storage order."""
        return (
            iterator.is_sparse
            and iterator.coordinate == axis.coordinate
            and self.leader in (None, iterator.operand.structure)
        )

    def digits(self, base: Base) -> frozenset[Axis]:
        return frozenset(axis for axis in self.axes if axis.coordinate.base == base)

    @functools.cached_property
    def _sources(self) -> dict[int, frozenset[Axis]]:
        bases = list(dict.fromkeys(axis.coordinate.base for axis in self.axes))
        sources = {base.dimension: self.digits(base) for base in bases if base.other is None}
        for _ in bases:
            for base in bases:
                solved = [number for number in base.dimensions if number in sources]
                if len(base.dimensions) == 2 and len(solved) == 1:
                    (missing,) = set(base.dimensions) - set(solved)
                    sources[missing] = self.digits(base) | sources[solved[0]]
        return sources

    def axes_of(self, *expressions: Expression) -> frozenset[Axis]:
        """The axes that must be known to evaluate these expressions."""
        numbers = (self.indices.index(index) for index in free_indices(*expressions))
        return frozenset(axis for number in numbers for axis in self._sources[number])

    def axes_for(self, iterator: LevelIterator | None) -> frozenset[Axis]:
        """The axes that must be known to find a position on this level iterator."""
        if iterator is None:
            return frozenset()
        if iterator.coordinate in self.axis_at:
            return self.axes_for(iterator.parent) | {self.axis_at[iterator.coordinate]}
        return self.axes_for(iterator.parent) | self.axes_of(
            *(self.indices[n] for n in iterator.coordinate.base.dimensions)
        )

    def chain(self, access: Access) -> tuple[LevelIterator, ...]:
        """An access's level iterators from the top level down. A plain array has none."""
        operand = access.operand
        if operand.structure is None:
            return ()
        if access not in self._chains:
            chain: list[LevelIterator] = []
            levels = part_format(operand, self.part).levels
            for depth, coordinate in enumerate(level_coordinates(access, self.indices, self.part)):
                parent = chain[-1] if chain else None
                iterator = LevelIterator(parent, levels[depth], coordinate, operand, depth)
                chain.append(self._iterators.setdefault((operand.structure, parent, coordinate), iterator))
            self._chains[access] = tuple(chain)
        return self._chains[access]

    def iterators(self, found: Iterable[Access]) -> tuple[LevelIterator, ...]:
        """The level iterators of these accesses, parents first."""
        return tuple(dict.fromkeys(iterator for access in found for iterator in self.chain(access)))

    @property
    def known_iterators(self) -> tuple[LevelIterator, ...]:
        """The level iterators of every access that has been asked about."""
        return tuple(self._iterators.values())
