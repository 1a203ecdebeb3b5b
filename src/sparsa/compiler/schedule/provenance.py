"""The provenance graph: how each loop variable was made from others.

Its roots are *axes*, the coordinates of the operands' storage levels. Its leaves are the loops.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from sparsa.compiler.formats.coordinates import Coordinate
from sparsa.compiler.notation.expressions import Access


@dataclass(frozen=True, eq=False)
class Variable:
    name: str


@dataclass(frozen=True, eq=False)
class Axis(Variable):
    """A coordinate over the stage's indices. `extent` is given if it is known at compile time."""

    coordinate: Coordinate
    extent: int | None


@dataclass(frozen=True)
class Cut:
    """`whole = outer * size + inner`. Either `size` is given, or `parts`, the extent of `outer`."""

    whole: Variable
    outer: Variable
    inner: Variable
    size: int | None = None
    parts: int | None = None


@dataclass(frozen=True)
class Fusion:
    """`fused = first * extent(second) + second`."""

    first: Variable
    second: Variable
    fused: Variable


@dataclass(frozen=True)
class Positions:
    """`position` counts an operand's stored entries along `coordinate`, which covers these of its levels."""

    coordinate: Variable
    position: Variable
    access: Access
    depths: range


Relation = Cut | Fusion | Positions


def _ends(relation: Relation) -> tuple[tuple[Variable, ...], tuple[Variable, ...]]:
    match relation:
        case Cut(whole, outer, inner):
            return (whole,), (outer, inner)
        case Fusion(first, second, fused):
            return (first, second), (fused,)
        case Positions(coordinate, position):
            return (coordinate,), (position,)


@dataclass(frozen=True)
class Provenance:
    relations: tuple[Relation, ...] = ()
    bounds: tuple[tuple[Variable, int], ...] = ()  # promised upper limits, which the kernel checks

    @functools.cached_property
    def maker(self) -> dict[Variable, Relation]:
        return {child: relation for relation in self.relations for child in _ends(relation)[1]}

    @functools.cached_property
    def user(self) -> dict[Variable, Relation]:
        return {parent: relation for relation in self.relations for parent in _ends(relation)[0]}

    def with_relation(self, relation: Relation) -> Provenance:
        return Provenance((*self.relations, relation), self.bounds)

    def ancestry(self, variable: Variable) -> list[Variable]:
        """A variable and all that it was made from."""
        parents = _ends(self.maker[variable])[0] if variable in self.maker else ()
        return [variable, *(ancestor for parent in parents for ancestor in self.ancestry(parent))]

    def axes(self, variable: Variable) -> tuple[Axis, ...]:
        return tuple(dict.fromkeys(root for root in self.ancestry(variable) if isinstance(root, Axis)))

    def positions(self, variable: Variable) -> list[Positions]:
        makers = (self.maker.get(ancestor) for ancestor in self.ancestry(variable))
        return [maker for maker in makers if isinstance(maker, Positions)]

    def exact_extent(self, variable: Variable) -> int | None:
        """The extent, if it is a compile-time constant."""
        if isinstance(variable, Axis):
            return variable.extent
        match self.maker[variable]:
            case Cut(whole, outer, _, size, parts):
                given = size or parts or 1
                if (variable is outer) == (size is None):
                    return given
                extent = self.exact_extent(whole)
                return None if extent is None else -(-extent // given)
            case Fusion(first, second):
                left, right = self.exact_extent(first), self.exact_extent(second)
                return None if left is None or right is None else left * right
        return None

    def limit(self, variable: Variable) -> int | None:
        """A compile-time constant that the extent never exceeds."""
        limits = [self.exact_extent(variable), *(bound for bounded, bound in self.bounds if bounded is variable)]
        maker = self.maker.get(variable)
        if isinstance(maker, Cut) and (whole := self.limit(maker.whole)) is not None:
            if variable is maker.inner:
                # A constant extent may be longer than its limit, and it is the extent that `divide` divides.
                limits.append(whole if self.exact_extent(maker.whole) else -(-whole // (maker.parts or 1)))
            elif maker.size:
                limits.append(-(-whole // maker.size))
        return min((limit for limit in limits if limit is not None), default=None)
