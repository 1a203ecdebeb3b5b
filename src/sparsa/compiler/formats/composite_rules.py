"""The rules by which a composite partitions its entries."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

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

    def complaint(self, parts: int) -> str | None:
        """Why the numbers do not suit this rule and so many parts, if they do not."""
        raise NotImplementedError

    def partition(self, rows: int, lengths: Array, others: list[Array]) -> Array:
        """The part of each entry. Entries come row by row, sorted by their indices along the `others` axes.

        `lengths` has the entry count of each of the `rows` that is not empty.
        """
        raise NotImplementedError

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

    def complaint(self, parts: int) -> str | None:
        if len(self.numbers) > 1:
            return "leading takes one number, the width"
        return None if parts == 2 else f"leading deals to 2 parts, not {parts}"

    def partition(self, rows: int, lengths: Array, others: list[Array]) -> Array:
        third = -(-rows // 3)
        width = self.numbers[0] if self.numbers else np.sort(lengths)[-third] if third <= len(lengths) else 0
        return (ranges(np.zeros_like(lengths), lengths) >= width).astype(np.int64)


@dataclass(frozen=True)
class RowLength(Rule):
    """Each row goes whole to the first part whose number it does not exceed, or else to the last."""

    keyword = "row_length"

    def complaint(self, parts: int) -> str | None:
        if not self.numbers or any(low >= high for low, high in itertools.pairwise(self.numbers)):
            return "row_length takes increasing lengths, as in row_length(4, 16)"
        wanted = len(self.numbers) + 1
        return None if parts == wanted else f"{self} deals to {wanted} parts, not {parts}"

    def partition(self, rows: int, lengths: Array, others: list[Array]) -> Array:
        return np.repeat(np.searchsorted(self.numbers, lengths), lengths)
