"""Formats: a coordinate map, and a level kind for each coordinate."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from sparsa.formats.coordinates import Base, Coordinate
from sparsa.formats.levels import Compressed, Dense, Level


class Format:
    """A map from a tensor's dimensions to storage levels."""

    coordinates: tuple[Coordinate, ...]
    levels: tuple[Level, ...]

    @classmethod
    def _of(cls, coordinates: Iterable[Coordinate], levels: Iterable[Level]) -> Format:
        format = object.__new__(cls)
        format.coordinates, format.levels = tuple(coordinates), tuple(levels)
        return format

    @property
    def ndim(self) -> int:
        return len({coordinate.base for coordinate in self.coordinates})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and (self.coordinates, self.levels) == (other.coordinates, other.levels)

    def __hash__(self) -> int:
        return hash((self.coordinates, self.levels))

    def __str__(self) -> str:
        names = "ijklmnopqr"[: self.ndim]
        levels = (f"{c.text(names)}: {level}" for c, level in zip(self.coordinates, self.levels))
        return f"({', '.join(names)}) -> ({', '.join(levels)})"


AnyFormat = Format  # or a Composite


def make_format(coordinates: Iterable[Coordinate], levels: Iterable[Level]) -> Format:
    return Format._of(coordinates, levels)


def plain_format(order: Sequence[int], levels: Iterable[Level]) -> Format:
    """The format that stores dimension `order[n]` at level `n`."""
    return make_format((Coordinate(Base(dimension)) for dimension in order), levels)


def dense_format(order: Sequence[int]) -> Format:
    return plain_format(order, [Dense()] * len(order))


def compressed_format(order: Sequence[int]) -> Format:
    return plain_format(order, [Compressed()] * len(order))


def parts_of(format: AnyFormat) -> tuple[Format, ...]:
    """A composite's parts, or else the format alone."""
    return (format,)


def is_dense(format: AnyFormat) -> bool:
    """Whether every entry within the shape is stored."""
    return not any(level.stores_coordinates for part in parts_of(format) for level in part.levels)


def is_plain(format: AnyFormat) -> bool:
    """Whether this is one format whose levels are just the dimensions, in some order."""
    return parts_of(format) == (format,) and all(c.is_plain for c in parts_of(format)[0].coordinates)


def may_repeat(format: AnyFormat) -> bool:
    return not all(level.is_unique for part in parts_of(format) for level in part.levels)


def transposed(format: AnyFormat, axes: Sequence[int]) -> AnyFormat:
    """The format of the same storage after `transpose(axes)`."""
    numbers = {old: new for new, old in enumerate(axes)}
    return make_format((coordinate.renumbered(numbers) for coordinate in format.coordinates), format.levels)


def extended(format: Format, count: int) -> Format:
    """A format with `count` more dimensions, stored as dense levels after its own."""
    added = (Coordinate(Base(format.ndim + number)) for number in range(count))
    return make_format((*format.coordinates, *added), (*format.levels, *[Dense()] * count))


def sized_for(format: AnyFormat, shape: Sequence[int]) -> AnyFormat:
    """The format with every index width decided: what kernels are compiled for."""
    sized = (level.sized_for(c.extent(shape)) for c, level in zip(format.coordinates, format.levels))
    return make_format(format.coordinates, sized)
