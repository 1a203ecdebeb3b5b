"""The level kinds. Each says, as Loop code, where its entries are.

A level maps each position of its parent to a run of *slots*, sorted by coordinate. A slot has a
*position*, which indexes the level's coordinates and is the parent of the next level.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sparsa.loop.expressions import Expression, as_index

INDEX_DTYPES: dict[int, np.dtype[Any]] = {
    8: np.dtype(np.uint8),
    16: np.dtype(np.uint16),
    32: np.dtype(np.int32),
    64: np.dtype(np.int64),
}


class LevelArrays(NamedTuple):
    """One level of one tensor. Offsets and lengths are int64."""

    size: int  # how many positions it has
    width: int = 0
    offsets: np.ndarray[Any, Any] | None = None
    lengths: np.ndarray[Any, Any] | None = None
    coordinates: np.ndarray[Any, Any] | None = None


class LevelView(NamedTuple):
    """`LevelArrays` as generated code sees them, and the number of possible coordinates."""

    size: Expression
    width: Expression
    offsets: Expression
    lengths: Expression
    coordinates: Expression
    extent: Expression


@dataclass(frozen=True)
class Level:
    keyword: ClassVar[str]
    stores_coordinates: ClassVar[bool] = True

    index: int | None = None  # the bits of a coordinate; by default 32, or 64 if the extent needs them

    @property
    def is_unique(self) -> bool:
        """Whether a coordinate appears at most once under a parent."""
        return True

    @property
    def is_contiguous(self) -> bool:
        """Whether slots are positions, and those of consecutive parents follow each other."""
        return True

    @property
    def index_dtype(self) -> np.dtype[Any]:
        return INDEX_DTYPES[self.index or 32]

    def sized_for(self, extent: int) -> Level:
        """This level with its index width decided."""
        if self.index or not self.stores_coordinates:
            return self
        return replace(self, index=32 if extent < 2**31 else 64)

    def options(self) -> list[str]:
        return [f"index={self.index}"] if self.index else []

    def __str__(self) -> str:
        options = self.options()
        return f"{self.keyword}({', '.join(options)})" if options else self.keyword

    def first_slot(self, view: LevelView, parent: Expression) -> Expression:
        """Where a parent's slots start. A contiguous level also answers for the parent after the last."""
        raise NotImplementedError

    def end_slot(self, view: LevelView, parent: Expression) -> Expression:
        return self.first_slot(view, parent + 1)

    def position(self, parent: Expression, slot: Expression) -> Expression:
        return slot

    def coordinate(self, view: LevelView, parent: Expression, slot: Expression) -> Expression:
        return as_index(view.coordinates[self.position(parent, slot)])


@dataclass(frozen=True)
class Dense(Level):
    """Every coordinate, and no arrays."""

    keyword = "dense"
    stores_coordinates = False

    def first_slot(self, view: LevelView, parent: Expression) -> Expression:
        return parent * view.extent

    def end_slot(self, view: LevelView, parent: Expression) -> Expression:
        return self.first_slot(view, parent) + view.extent

    def coordinate(self, view: LevelView, parent: Expression, slot: Expression) -> Expression:
        return slot - self.first_slot(view, parent)


@dataclass(frozen=True)
class Compressed(Level):
    """Parent `p` has `coordinates[offsets[p]:offsets[p + 1]]`."""

    keyword = "compressed"
    nonunique: bool = False

    @property
    def is_unique(self) -> bool:
        return not self.nonunique

    def options(self) -> list[str]:
        return ["nonunique"] * self.nonunique + super().options()

    def first_slot(self, view: LevelView, parent: Expression) -> Expression:
        return as_index(view.offsets[parent])


@dataclass(frozen=True)
class Singleton(Level):
    """Parent `p` has exactly `coordinates[p]`."""

    keyword = "singleton"

    def first_slot(self, view: LevelView, parent: Expression) -> Expression:
        return parent


@dataclass(frozen=True)
class Fixed(Level):
    """Every parent has `width` slots. The first `lengths[p]` are used, and the rest hold -1.

    With a `slice`, each so many parents share a width and interleave: slice `s` has the slots from
    `offsets[s]` to `offsets[s + 1]`, and a slot has one position for each of its parents.
    Coordinates may repeat, as they do in a padded batch of ids.
    """

    keyword = "fixed"
    slice: int | None = None

    @property
    def is_unique(self) -> bool:
        return False

    @property
    def is_contiguous(self) -> bool:
        return self.slice is None

    def options(self) -> list[str]:
        return ([f"slice={self.slice}"] if self.slice else []) + super().options()

    def first_slot(self, view: LevelView, parent: Expression) -> Expression:
        return parent * view.width if self.slice is None else as_index(view.offsets[parent // self.slice])

    def end_slot(self, view: LevelView, parent: Expression) -> Expression:
        return self.first_slot(view, parent) + as_index(view.lengths[parent])

    def position(self, parent: Expression, slot: Expression) -> Expression:
        return slot if self.slice is None else slot * self.slice + parent % self.slice


LEVEL_KINDS: dict[str, type[Level]] = {kind.keyword: kind for kind in (Dense, Compressed, Singleton, Fixed)}
