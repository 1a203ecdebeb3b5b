"""Which maps, and which orders of levels, make a format."""

from collections.abc import Iterator, Sequence, Set

from sparsa.compiler.formats.coordinates import Base, Coordinate, solve_indices
from sparsa.compiler.formats.levels import Compressed, Grouped, Level, Masked

_MOST = Grouped.MOST_MEMBERS

Fault = tuple[int | None, str]  # the level at fault, if it is one level, and the cause


def format_faults(names: Sequence[str], coordinates: Sequence[Coordinate], levels: Sequence[Level]) -> Iterator[Fault]:
    bases = list(dict.fromkeys(coordinate.base for coordinate in coordinates))
    for base in bases:
        yield from _digit_faults(names, base, coordinates)
    depths = {base: [coordinate.base for coordinate in coordinates].index(base) for base in bases}
    permuted = {base.dimension: base for base in bases if base.permuted}
    for base in bases:
        for dimension in (d for d in base.dimensions if permuted.get(d, base) != base):
            yield depths[base], f"{names[dimension]} is permuted, so it cannot also be stored as {base.text(names)}"
    solved = solve_indices(dict.fromkeys(bases, 0), [1] * len(names), lambda _, value: value)
    for dimension, name in enumerate(names):
        if not any(dimension in base.dimensions for base in bases):
            yield None, f"no level stores {name}"
        elif dimension not in solved:
            yield None, f"{name} cannot be recovered; store one side of each sum or difference, as in (j - i, j)"
    if len(bases) > len(names):
        yield depths[bases[-1]], f"{len(names)} dimensions are stored as {len(bases)} quantities, so one is redundant"
    for depth, level in enumerate(levels):
        above = levels[depth - 1] if depth else None
        if level.is_single and (above is None or (above.is_unique and not above.is_single)):
            yield depth, "singleton holds one coordinate a parent, so it must follow compressed(nonunique) or fixed"
        if isinstance(level, Grouped) and not _suits_groups(coordinates[depth + 1 :], levels[depth + 1 :]):
            yield depth, f"grouped must be followed by one last level, such as i % 4: compressed, of 2 to {_MOST} rows"
        if isinstance(level, Masked) and not any(earlier.stores_coordinates for earlier in levels[:depth]):
            yield depth, "masked marks the entries of a sparse level's blocks, so it must lie under one"
        if level.stores_coordinates and any(isinstance(earlier, Masked) for earlier in levels[:depth]):
            yield depth, "only dense levels can follow a masked one"
        if level.stores_coordinates and not all(earlier.is_contiguous for earlier in levels[:depth]):
            yield depth, "only dense levels can follow a sliced one"


def _suits_groups(coordinates: Sequence[Coordinate], levels: Sequence[Level]) -> bool:
    is_one_level = len(levels) == 1 and isinstance(levels[0], Compressed) and levels[0].is_unique
    return is_one_level and (coordinates[0].modulus or _MOST + 1) <= _MOST


def _digit_faults(names: Sequence[str], base: Base, coordinates: Sequence[Coordinate]) -> Iterator[Fault]:
    """The digits of a base must be a complete mixed-radix numeral."""
    digits = sorted((c.divisor, depth, c) for depth, c in enumerate(coordinates) if c.base == base)
    covered: int | None = 1  # the lower digits determine the base modulo this; None once they determine all of it
    for divisor, depth, digit in digits:
        if covered is None or divisor < covered or divisor % covered:
            yield depth, f"{digit.text(names)} overlaps another level's share of {base.text(names)}"
            return
        if divisor > covered:
            yield depth, f"no level stores {Coordinate(base, covered, divisor // covered).text(names)}"
            return
        covered = digit.modulus and divisor * digit.modulus
    if covered is not None:
        yield digits[-1][1], f"no level stores {Coordinate(base, covered).text(names)}"


def part_fault(coordinates: Sequence[Coordinate], levels: Sequence[Level], block: Set[Coordinate]) -> str | None:
    """Why a format cannot be part of a composite: stored zeros would overlap the other parts' entries.

    They would not in the digits of a `block` that the rule gives to this part whole.
    """
    sparse = [level.stores_coordinates for level in levels]
    is_upright = all(coordinate.base.other is None for coordinate in coordinates)
    if block and is_upright and set(coordinates[-len(block) :]) == block and not any(sparse[-len(block) :]):
        sparse = sparse[: -len(block)]
    if any(sparse) and sparse == sorted(sparse):
        return None
    return "parts must not overlap, so each needs a sparse level, and no dense level under one but the rule's blocks"
