"""Formats: a coordinate map, and a level kind for each coordinate. Composites are sums of them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from sparsa.compiler.formats.composite_rules import Rule
from sparsa.compiler.formats.coordinates import Base, Clustered, Coordinate
from sparsa.compiler.formats.format_parser import Sum, describe
from sparsa.compiler.formats.levels import Dense, Level, Masked
from sparsa.compiler.formats.names import FAMILIES, FIXED_NAMES, family_levels
from sparsa.errors import SparsaTypeError, SparsaValueError


class _Layout:
    """What formats and composites have in common: they are immutable, and stand for their text."""

    __slots__ = ("_hash", "_key")
    _hash: int
    _key: tuple[Any, ...]

    @classmethod
    def _create(cls, **fields: object) -> Any:
        layout = object.__new__(cls)
        for name, value in fields.items():
            object.__setattr__(layout, name, value)
        return layout

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    @property
    def name(self) -> str | None:
        """The shorthand, such as "csr" or "bsr(4,2)", if there is one."""
        return _name_of(self)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if isinstance(other, str):
            try:
                other = parse_format(other)
            except SparsaValueError:
                return False
        if not isinstance(other, _Layout):
            return NotImplemented
        if self._hash != other._hash:
            return False
        return self._key == other._key or _belongs(self, other) or _belongs(other, self)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name or str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Format, (str(self),)


class Format(_Layout):
    """A map from a tensor's dimensions to storage levels.

    `dense`, `csf`, `coo` and `row_sparse` have no rank until they are given to a tensor, and equal their instance at
    every rank. A format also compares equal to its own text or name. `str` gives the full text.

    Parameters
    ----------
    spec
        A name such as "csr" or "bsr(4,2)", the text of a map, or a format. The text or name of a composite, such as
        "hyb", gives a `Composite`.

    Examples
    --------
    >>> print(sa.Format("csc"))
    (i, j) -> (j: dense, i: compressed)
    >>> sa.Format("(row, column) -> (row: dense, column: compressed)").name
    'csr'
    """

    __slots__ = ("_family", "coordinates", "levels")
    coordinates: tuple[Coordinate, ...]
    levels: tuple[Level, ...]
    _family: str | None

    def __new__(cls, spec: str | AnyFormat) -> Any:
        return parse_format(spec)

    @property
    def ndim(self) -> int:
        """The rank of the tensors that it stores."""
        if self._family:
            raise SparsaValueError(f"the format {self._family!r} has any rank, until it is given to a tensor")
        return len({coordinate.base for coordinate in self.coordinates})

    def __str__(self) -> str:
        if self._family:
            return self._family
        names = "ijklmnopqr"[: self.ndim] if self.ndim <= 10 else [f"i{number}" for number in range(self.ndim)]
        levels = (f"{c.text(names)}: {level}" for c, level in zip(self.coordinates, self.levels))
        return f"({', '.join(names)}) -> ({', '.join(levels)})"


class Composite(_Layout):
    """A sum of parts in different formats, with a rule that assigns each entry to one of them.

    Parameters
    ----------
    parts
        The formats of the parts; or with no `rule`, the text or name of a whole composite.
    rule
        "leading(n)" gives the first n entries of each row to the first part, and the rest to the second. "row_length(a,
        b, ...)" gives rows of at most a entries to the first part, those of at most b to the second, and so on; the
        longest go to the last. "blocks(rows, columns, fewest)" gives each block with so many entries to the first part,
        which may store it densely. All take `axis=` for the dimension that numbers the rows.

    Examples
    --------
    >>> sa.Composite(["ell", "csr"], "leading(4)").name
    'hyb(4)'
    """

    __slots__ = ("parts", "rule")
    parts: tuple[Format, ...]
    rule: Rule

    def __new__(cls, parts: str | Composite | Sequence[str | Format], rule: str | Rule | None = None) -> Composite:
        text = parts if isinstance(parts, str | _Layout) else " + ".join(map(str, parts))
        composite = parse_format(text if rule is None else f"{text} by {rule}")
        if not isinstance(composite, Composite):
            raise SparsaValueError(f"{str(text)!r} is one format; a composite has several parts and a rule")
        return composite

    @property
    def ndim(self) -> int:
        """The rank of the tensors that it stores."""
        return self.parts[0].ndim

    def __str__(self) -> str:
        return f"{' + '.join(map(str, self.parts))} by {self.rule}"


AnyFormat = Format | Composite


def parse_format(spec: object) -> AnyFormat:
    """A format from itself, its text or its name. The result may have no rank yet."""
    if isinstance(spec, Format | Composite):
        return spec
    if not isinstance(spec, str):
        raise SparsaTypeError(f"a format is a Format, a Composite, or its text or name, not {type(spec).__name__}")
    return _parse(spec)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> AnyFormat:
    if isinstance(description := describe(text), Sum):
        return make_composite((make_format(*part) for part in description.parts), description.rule)
    return family_format(description) if isinstance(description, str) else make_format(*description)


def as_format(spec: object, ndim: int) -> AnyFormat:
    """The concrete format that a `Format`, a `Composite`, text or a name gives to a tensor of this rank."""
    if family := family_of(format := parse_format(spec)):
        return _instance(family, ndim)
    if format.ndim != ndim:
        raise SparsaValueError(
            f"the format {format.name or format} has {format.ndim} dimensions, and the tensor has {ndim}; "
            f"{', '.join(FAMILIES)} fit any number"
        )
    return format


@functools.cache
def _instance(family: str, ndim: int) -> Format:
    return at_rank(family_format(family), ndim)


def _name_of(format: object) -> str | None:
    if isinstance(format, Format) and (family := family_of(format)):
        return family
    candidates = [*FIXED_NAMES, "dense", "csf", "coo", "row_sparse"]
    if isinstance(format, Composite):
        candidates += (f"{name}({','.join(map(str, format.rule.numbers))})" for name in ("hyb", "bucketed"))
    elif isinstance(format, Format) and len(format.coordinates) > 2:
        rows, columns = (coordinate.divisor for coordinate in format.coordinates[:2])
        candidates += f"bsr({rows},{columns})", f"nc{rows}n{columns}c", f"panels({rows})"
    return next((name for name in candidates if format == name), None)


def _belongs(format: _Layout, family: _Layout) -> bool:
    if not (isinstance(format, Format) and isinstance(family, Format) and family._family and not format._family):
        return False
    return format._key == at_rank(family, format.ndim)._key


def family_of(format: AnyFormat) -> str | None:
    """The name of a format that has no rank yet."""
    return format._family if isinstance(format, Format) else None


@functools.cache
def family_format(family: str) -> Format:
    format: Format = Format._create(
        coordinates=(), levels=(), _family=family, _key=(family,), _hash=hash(FAMILIES[family][0])
    )
    return format


def at_rank(format: Format, ndim: int) -> Format:
    """A family's instance. Any other format is returned as it is."""
    return plain_format(range(ndim), family_levels(format._family, ndim)) if format._family else format


@functools.lru_cache(maxsize=4096)
def _interned(coordinates: tuple[Coordinate, ...], levels: tuple[Level, ...]) -> Format:
    """Equal formats are mostly one object, which makes them quick to compare."""
    key = coordinates, levels
    in_order = coordinates == tuple(Coordinate(Base(dimension)) for dimension in range(len(levels)))
    # An instance of a family equals the family, so they must hash alike.
    in_family = in_order and any(levels == family_levels(family, len(levels)) for family in FAMILIES)
    code = hash(levels[0] if levels else Dense()) if in_family else hash(key)
    format: Format = Format._create(coordinates=coordinates, levels=levels, _family=None, _key=key, _hash=code)
    return format


def make_format(coordinates: Iterable[Coordinate], levels: Iterable[Level]) -> Format:
    return _interned(tuple(coordinates), tuple(levels))


def make_composite(parts: Iterable[Format], rule: Rule) -> Composite:
    key = tuple(parts), rule
    composite: Composite = Composite._create(parts=key[0], rule=rule, _key=key, _hash=hash(key))
    return composite


def plain_format(order: Sequence[int], levels: Iterable[Level]) -> Format:
    """The format that stores dimension `order[n]` at level `n`."""
    return make_format((Coordinate(Base(dimension)) for dimension in order), levels)


def dense_format(order: Sequence[int]) -> Format:
    return plain_format(order, [Dense()] * len(order))


def parts_of(format: AnyFormat) -> tuple[Format, ...]:
    """A composite's parts, or else the format alone."""
    return format.parts if isinstance(format, Composite) else (format,)


@functools.lru_cache(maxsize=1024)  # each new pattern asks
def is_dense(format: AnyFormat) -> bool:
    """Whether every entry within the shape is stored."""
    return not any(level.stores_coordinates for part in parts_of(format) for level in part.levels)


def is_plain(format: AnyFormat) -> bool:
    """Whether this is one format whose levels are just the dimensions, in some order."""
    return isinstance(format, Format) and all(coordinate.is_plain for coordinate in format.coordinates)


def may_repeat(format: AnyFormat) -> bool:
    return not all(level.is_unique for part in parts_of(format) for level in part.levels)


def keeps_repeats(format: AnyFormat) -> bool:
    """Whether packing gives each entry a position of its own: only singletons follow a non-unique level."""
    branching = ([level for level in part.levels if not level.is_single] for part in parts_of(format))
    return all(levels and not levels[-1].is_unique for levels in branching)


def stores_only_entries(format: AnyFormat) -> bool:
    """Whether any pattern can be held without storing zeros, as a trailing dense level would."""
    if isinstance(format, Composite) and not format.rule.leaves_holes:
        return True
    return all(part.levels and part.levels[-1].stores_coordinates for part in parts_of(format))


def is_masked(format: AnyFormat) -> bool:
    return Masked() in parts_of(format)[0].levels  # only the first part of a composite has blocks


@functools.lru_cache(maxsize=1024)
def clustered_dimensions(format: AnyFormat) -> frozenset[int]:
    """Of a matrix in one part, whose order a program can thus share."""
    bases = {coordinate.base for coordinate in format.coordinates} if isinstance(format, Format) else set()
    return frozenset(base.dimension for base in bases if isinstance(base, Clustered) and len(bases) == 2)


def is_carried(format: AnyFormat) -> bool:
    """Whether rows and columns are both clustered, so that a program keeps its arrays in their order."""
    return len(clustered_dimensions(format)) == 2


def in_places(coordinates: Iterable[Coordinate], dimension: int) -> tuple[Coordinate, ...]:
    """The same coordinates, where a permuted dimension's index is taken to be its place in that order."""
    return tuple(replace(c, base=Base(dimension)) if c.base.dimensions == (dimension,) else c for c in coordinates)


@functools.lru_cache(maxsize=1024)
def with_fill(format: AnyFormat) -> AnyFormat:
    """The format in which the holes of blocks are stored zeros. Users see this one, with a mask or without."""
    return (
        with_levels(format, lambda _, level: Dense() if level == Masked() else level) if is_masked(format) else format
    )


def conversion_target(source: AnyFormat | None, format: AnyFormat, fill: bool = False) -> AnyFormat:
    """What to build for a user who asks for a format: it gets a mask if its dense levels could add entries."""
    format = with_fill(format)
    if fill or is_dense(format) or stores_only_entries(format):
        return format
    if source and with_fill(source) == format:
        return source
    if isinstance(format, Composite):
        return make_composite((_with_mask(format.parts[0]), *format.parts[1:]), format.rule)
    if source and is_plain(source) and not is_dense(source) and _whole_dimensions(format) <= _whole_dimensions(source):
        return format
    return _with_mask(format)


def _with_mask(format: Format) -> Format:
    return make_format(format.coordinates, (*format.levels[:-1], Masked()))


def _whole_dimensions(format: AnyFormat) -> set[Coordinate]:
    """The coordinates of the dense levels at the end, all of whose values every stored row has."""
    pairs = reversed([*zip((part := parts_of(format)[0]).coordinates, part.levels)])
    return {coordinate for coordinate, _ in itertools.takewhile(lambda pair: pair[1] == Dense(), pairs)}


def with_levels(format: AnyFormat, change: Callable[[Coordinate, Level], Level]) -> AnyFormat:
    """The same maps, with each level changed."""
    parts = [make_format(part.coordinates, map(change, part.coordinates, part.levels)) for part in parts_of(format)]
    return make_composite(parts, format.rule) if isinstance(format, Composite) else parts[0]


def transposed(format: AnyFormat, axes: Sequence[int]) -> AnyFormat:
    """The format of the same storage after `transpose(axes)`."""
    numbers = {old: new for new, old in enumerate(axes)}
    parts = [make_format((c.renumbered(numbers) for c in part.coordinates), part.levels) for part in parts_of(format)]
    return make_composite(parts, format.rule.renumbered(numbers)) if isinstance(format, Composite) else parts[0]


def extended(format: Format, count: int) -> Format:
    """A format with `count` more dimensions, stored as dense levels after its own."""
    added = (Coordinate(Base(format.ndim + number)) for number in range(count))
    return make_format((*format.coordinates, *added), (*format.levels, *[Dense()] * count))


@functools.lru_cache(maxsize=1024)
def _sized_for_small(format: AnyFormat) -> AnyFormat:
    return with_levels(format, lambda _, level: level.sized_for(0))


def sized_for(format: AnyFormat, shape: Sequence[int]) -> AnyFormat:
    """The format with every index width decided: what kernels are compiled for."""
    if sum(shape) < 2**31:  # then so is every extent
        return _sized_for_small(format)
    return with_levels(format, lambda coordinate, level: level.sized_for(coordinate.extent(shape)))


def shape_fault(format: AnyFormat, shape: Sequence[int]) -> str | None:
    """Why a format's coordinates cannot count up to a shape, if they cannot."""
    for part in parts_of(format):
        for depth, (coordinate, level) in enumerate(zip(part.coordinates, part.levels)):
            if not coordinate.is_plain and coordinate.base.extent(shape) > 2**62:
                return f"the arithmetic of level {depth} would overflow 64 bits"
            extent = coordinate.extent(shape)
            if level.index and extent > (limit := 2 ** (level.index - (level.index_dtype.kind == "i"))):
                return f"level {depth} has {extent} coordinates, and index={level.index} holds {limit}"
    return None


def require_shape(format: AnyFormat, shape: Sequence[int]) -> None:
    if fault := shape_fault(format, shape):
        raise SparsaValueError(f"the format {format} cannot hold the shape {tuple(shape)}: {fault}")
