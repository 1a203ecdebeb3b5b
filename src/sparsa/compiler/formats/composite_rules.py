"""The rules by which a composite partitions its entries."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from sparsa.compiler.formats.coordinates import Base, Coordinate
from sparsa.compiler.formats.levels import Array, ranges

RULES: dict[str, type[Rule]] = {}  # every subclass, by its keyword


@dataclass(frozen=True)
class Rule:
    """Written `keyword(numbers, axis=0)`. A *row* is the entries that share an index along `axis`."""

    keyword: ClassVar[str]

    numbers: tuple[int, ...] = ()
    axis: int = 0

    def __init_subclass__(cls) -> None:
        RULES[cls.keyword] = cls

    def complaint(self, parts: int, ndim: int) -> str | None:
        """Why the numbers do not suit this rule and so many parts of this rank, if they do not."""
        raise NotImplementedError

    def partition(self, rows: int, lengths: Array, indices: list[Array]) -> Array:
        """The part of each entry. Entries are sorted by their `indices`, of which the first is the row.

        `lengths` has the entry count of each of the `rows` that is not empty.
        """
        raise NotImplementedError

    def block_of(self, part: int) -> set[Coordinate]:
        """The digits within the blocks that go to this part whole, and that it may thus store densely."""
        return set()

    @property
    def leaves_holes(self) -> bool:
        """Whether such a block may lack some entries."""
        return False

    def renumbered(self, numbers: Mapping[int, int]) -> Rule:
        return replace(self, axis=numbers[self.axis])

    def __str__(self) -> str:
        arguments = [*map(str, self.numbers), *([f"axis={self.axis}"] if self.axis else [])]
        return f"{self.keyword}({', '.join(arguments)})" if arguments else self.keyword


@dataclass(frozen=True)
class Leading(Rule):
    """The first so many entries of each row, and the rest.

    With no number, the width is the greatest that a third of the rows fill, as in Bell and Garland's HYB.
    """

    keyword = "leading"

    def complaint(self, parts: int, ndim: int) -> str | None:
        if len(self.numbers) > 1:
            return "leading takes one number, the width"
        return None if parts == 2 else f"leading makes 2 parts, not {parts}"

    def partition(self, rows: int, lengths: Array, indices: list[Array]) -> Array:
        third = -(-rows // 3)
        width = self.numbers[0] if self.numbers else np.sort(lengths)[-third] if third <= len(lengths) else 0
        return (ranges(np.zeros_like(lengths), lengths) >= width).astype(np.int64)


@dataclass(frozen=True)
class RowLength(Rule):
    """Each row goes whole to the first part whose number it does not exceed, or else to the last."""

    keyword = "row_length"

    def complaint(self, parts: int, ndim: int) -> str | None:
        if not self.numbers or any(low >= high for low, high in itertools.pairwise(self.numbers)):
            return "row_length takes increasing lengths, as in row_length(4, 16)"
        wanted = len(self.numbers) + 1
        return None if parts == wanted else f"{self} makes {wanted} parts, not {parts}"

    def partition(self, rows: int, lengths: Array, indices: list[Array]) -> Array:
        return np.repeat(np.searchsorted(self.numbers, lengths), lengths)


@dataclass(frozen=True)
class Blocks(Rule):
    """The aligned blocks of so many rows and columns that have at least so many entries, and the rest.

    With no third number, a block must be full.
    """

    keyword = "blocks"

    def complaint(self, parts: int, ndim: int) -> str | None:
        if len(self.numbers) not in (2, 3) or not all(self.numbers):
            return "blocks takes a block's rows and columns, and perhaps its fewest entries, as in blocks(4, 4, 12)"
        if self.fewest > self.numbers[0] * self.numbers[1]:
            return f"a block of {self.numbers[0]} x {self.numbers[1]} never has {self.fewest} entries"
        if ndim != 2:
            return f"blocks cuts up a matrix, and the parts have {ndim} dimensions"
        return None if parts == 2 else f"blocks makes 2 parts, not {parts}"

    @property
    def fewest(self) -> int:
        return self.numbers[2] if len(self.numbers) > 2 else self.numbers[0] * self.numbers[1]

    @property
    def leaves_holes(self) -> bool:
        return self.fewest < self.numbers[0] * self.numbers[1]

    def block_of(self, part: int) -> set[Coordinate]:
        sides = zip((self.axis, 1 - self.axis), self.numbers)
        return {Coordinate(Base(dimension), 1, side) for dimension, side in sides if side > 1 and part == 0}

    def partition(self, rows: int, lengths: Array, indices: list[Array]) -> Array:
        bands, columns = (index // side for index, side in zip(indices, self.numbers))
        order = np.argsort(columns, kind="stable")  # which leaves each block's entries together
        starts = np.flatnonzero(np.diff(bands[order], prepend=-1) | np.diff(columns[order], prepend=-1))
        counts, parts = np.diff(starts, append=len(order)), np.empty(len(order), np.int64)
        parts[order] = np.repeat(counts < self.fewest, counts)
        return parts
