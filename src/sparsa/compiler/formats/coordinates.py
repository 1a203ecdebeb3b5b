"""Coordinate maps: how a level's coordinate follows from a tensor's indices, and back.

The arithmetic works alike on integers, NumPy arrays and Loop expressions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparsa.compiler.loop.digits import divide_index
from sparsa.compiler.loop.loop_expressions import Expression, maximum

Lookup = Callable[[int, Any], Any]  # (dimension, value) -> the value through that dimension's permutation


@dataclass(frozen=True)
class Base:
    """What a coordinate is cut from: a dimension, a reordering of one, or the sum or difference of two.

    A difference is shifted so that its least value is zero.
    """

    dimension: int
    other: int | None = None
    sign: int = 1
    permuted: bool = False
    window: int | None = None  # if given, a permuted index only moves among so many neighbours

    def __post_init__(self) -> None:
        if self.other is not None and self.sign > 0 and self.other < self.dimension:
            first, second = self.other, self.dimension
            object.__setattr__(self, "dimension", first)
            object.__setattr__(self, "other", second)

    @property
    def dimensions(self) -> tuple[int, ...]:
        return (self.dimension,) if self.other is None else (self.dimension, self.other)

    def shift(self, shape: Sequence[Any]) -> Any:
        return shape[self.other] - 1 if self.other is not None and self.sign < 0 else 0

    def extent(self, shape: Sequence[Any]) -> Any:
        if self.other is None:
            return shape[self.dimension]
        span = shape[self.dimension] + shape[self.other] - 1
        return maximum(span, 0) if isinstance(span, Expression) else max(span, 0)

    def value(self, indices: Sequence[Any] | Mapping[int, Any], shape: Sequence[Any], place_of: Lookup) -> Any:
        index = indices[self.dimension]
        if self.other is None:
            return place_of(self.dimension, index) if self.permuted else index
        return index + self.sign * indices[self.other] + self.shift(shape)

    def renumbered(self, numbers: Sequence[int] | Mapping[int, int]) -> Base:
        dimension, other = numbers[self.dimension], None if self.other is None else numbers[self.other]
        is_same = (dimension, other) == (self.dimension, self.other)
        return self if is_same else replace(self, dimension=dimension, other=other)

    def text(self, names: Sequence[str]) -> str:
        name = names[self.dimension]
        if self.other is None:
            return f"permuted({name}{f', window={self.window}' * bool(self.window)})" if self.permuted else name
        return f"{name} {'+' if self.sign > 0 else '-'} {names[self.other]}"


@dataclass(frozen=True)
class Clustered(Base):
    """A dimension that is permuted so that indices with common neighbours lie together, and not by entry count."""

    permuted: bool = True

    def text(self, names: Sequence[str]) -> str:
        return f"clustered({names[self.dimension]})"


@dataclass(frozen=True)
class Coordinate:
    """One digit of a base: `base // divisor % modulus`. The leading digit has no modulus."""

    base: Base
    divisor: int = 1
    modulus: int | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the coordinate is just one of the tensor's indices."""
        return self == Coordinate(Base(self.base.dimension))

    def extent(self, shape: Sequence[Any]) -> Any:
        return self.modulus or (self.base.extent(shape) + self.divisor - 1) // self.divisor

    def digit(self, base_value: Any) -> Any:
        if isinstance(base_value, Expression):
            whole = divide_index(base_value, self.divisor)[0]
            return whole if self.modulus is None else divide_index(whole, self.modulus)[1]
        quotient = base_value if self.divisor == 1 else base_value // self.divisor
        return quotient if self.modulus is None else quotient % self.modulus

    def renumbered(self, numbers: Sequence[int] | Mapping[int, int]) -> Coordinate:
        return self if (base := self.base.renumbered(numbers)) is self.base else replace(self, base=base)

    def text(self, names: Sequence[str]) -> str:
        text = self.base.text(names)
        if self.base.other is not None and (self.divisor > 1 or self.modulus):
            text = f"({text})"
        if self.divisor > 1:
            text = f"{text} // {self.divisor}"
        return text if self.modulus is None else f"{text} % {self.modulus}"


def join_digits(digits: Mapping[Coordinate, Any]) -> dict[Base, Any]:
    """The value of each base, from the values of its digits."""
    bases: dict[Base, Any] = {}
    for coordinate, digit in digits.items():
        term = digit if coordinate.divisor == 1 else digit * coordinate.divisor
        bases[coordinate.base] = bases[coordinate.base] + term if coordinate.base in bases else term
    return bases


def solve_indices(bases: Mapping[Base, Any], shape: Sequence[Any], index_at: Lookup) -> dict[int, Any]:
    """Every index that the given bases determine. One from a sum or difference may lie outside the shape."""
    indices = {
        base.dimension: index_at(base.dimension, value) if base.permuted else value
        for base, value in bases.items()
        if base.other is None
    }
    for _ in bases:
        for base, value in bases.items():
            if base.other is None or (base.dimension in indices) == (base.other in indices):
                continue
            if base.other in indices:
                indices[base.dimension] = value - base.shift(shape) - base.sign * indices[base.other]
            else:
                indices[base.other] = base.sign * (value - base.shift(shape) - indices[base.dimension])
    return indices
