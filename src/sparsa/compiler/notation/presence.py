"""Where an expression is present: *and* for products, *or* for sums, over its sparse accesses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from sparsa.compiler.formats.format import AnyFormat, Format, parts_of
from sparsa.compiler.formats.levels import Dense
from sparsa.compiler.notation.expressions import Access, Apply, Cast, Expression, Index, Number, On
from sparsa.compiler.notation.functions import FUNCTIONS

T = TypeVar("T")


@dataclass(frozen=True)
class Both:
    terms: tuple[Presence, ...]


@dataclass(frozen=True)
class Either:
    terms: tuple[Presence, ...]


Presence = Access | Both | Either
ALWAYS = Both(())


def both(*terms: Presence) -> Presence:
    flat = tuple(dict.fromkeys(t for term in terms for t in (term.terms if isinstance(term, Both) else (term,))))
    return flat[0] if len(flat) == 1 else Both(flat)


def either(*terms: Presence) -> Presence:
    flat = tuple(dict.fromkeys(t for term in terms for t in (term.terms if isinstance(term, Either) else (term,))))
    return ALWAYS if ALWAYS in flat else flat[0] if len(flat) == 1 else Either(flat)


def presence(expression: Expression) -> Presence:
    """A reduction counts as present everywhere, like the dense array that it stands for."""
    match expression:
        case Access(operand) if operand.is_sparse:
            return expression
        case Cast(_, inner) | On(inner, _):
            return presence(inner)
        case Apply(_, function, operands) if function.absence != "never":
            terms = [presence(operand) for operand in operands]
            if function.absence == "where":
                return either(both(terms[0], terms[1]), terms[2])
            if function.absence == "first":
                return terms[0]
            return both(*terms) if function.absence == "any" else either(*terms)
    return ALWAYS


def fold(
    formula: Presence, atom: Callable[[Access], T], conjoin: Callable[[T, T], T], disjoin: Callable[[T, T], T], true: T
) -> T:
    if isinstance(formula, Access):
        return atom(formula)
    terms = [fold(term, atom, conjoin, disjoin, true) for term in formula.terms]
    return functools.reduce(conjoin if isinstance(formula, Both) else disjoin, terms) if terms else true


def holds(formula: Presence, is_present: Callable[[Access], bool]) -> bool:
    return fold(formula, is_present, lambda a, b: a and b, lambda a, b: a or b, True)


def atoms(formula: Presence) -> list[Access]:
    if isinstance(formula, Access):
        return [formula]
    return list(dict.fromkeys(atom for term in formula.terms for atom in atoms(term)))


def deciding_depth(format: Format) -> int:
    """How many levels presence depends on: all but the plain, dense ones at the end."""
    depth = len(format.levels)
    while depth and format.coordinates[depth - 1].is_plain and format.levels[depth - 1] == Dense():
        depth -= 1
    return depth


@functools.lru_cache(maxsize=1024)
def deciding_dimensions(format: AnyFormat) -> tuple[int, ...]:
    """The dimensions that each deciding level is made from, in storage order."""
    coordinates = (c for part in parts_of(format) for c in part.coordinates[: deciding_depth(part)])
    return tuple(dimension for coordinate in coordinates for dimension in coordinate.base.dimensions)


def deciding_indices(access: Access) -> tuple[Index, ...]:
    return tuple(dict.fromkeys(access.indices[dimension] for dimension in deciding_dimensions(access.operand.format)))


def footprint(access: Access) -> Hashable:
    """Equal for accesses that are present at exactly the same places, whatever the data."""
    return access.operand.structure, tuple(access.indices[d] for d in deciding_dimensions(access.operand.format))


def requires(formula: Presence, access: Access) -> bool:
    """Whether the formula is false wherever this access is absent."""
    return not holds(formula, lambda other: footprint(other) != footprint(access))


def follows(formula: Presence, access: Access) -> bool:
    """Whether the formula is true exactly where this access is present."""
    return requires(formula, access) and holds(formula, lambda other: footprint(other) == footprint(access))


def distinct_footprints(found: Iterable[Access]) -> list[Access]:
    first: dict[Hashable, Access] = {}
    for access in found:
        first.setdefault(footprint(access), access)
    return list(first.values())


def pattern_root(access: Access) -> Access:
    """An access to the operand that first had this pattern. Masks name it, so that they keep no values alive."""
    if access.operand.pattern_owner is None:
        return access
    owner, dimensions = access.operand.pattern_owner
    return Access(owner, tuple(access.subscripts[dimension] for dimension in dimensions))


def rooted(formula: Presence) -> Presence:
    """The same formula over the operands that first had each pattern, with repeats dropped."""
    if isinstance(formula, Access):
        return pattern_root(formula)
    return (both if isinstance(formula, Both) else either)(*map(rooted, formula.terms))


def masked(formula: Presence, value: Expression) -> Expression:
    """`value` where the formula holds, and absent elsewhere."""

    def joined(name: str) -> Callable[[Expression, Expression], Expression]:
        return lambda left, right: Apply(np.dtype(bool), FUNCTIONS[name], (left, right))

    if formula == ALWAYS:
        return value if presence(value) == ALWAYS else On(Number(np.dtype(bool), True), value)
    mask: Expression = fold(rooted(formula), lambda atom: atom, joined("logical_and"), joined("logical_or"), value)
    return value if isinstance(value, On) and value.mask == mask else On(mask, value)
