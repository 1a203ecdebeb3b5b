"""Patterns: which entries a tensor stores, and where."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparsa.formats.format import AnyFormat, extended, parts_of, sized_for, transposed
from sparsa.formats.levels import LevelArrays
from sparsa.storage.handle import write_handle

_IDENTITIES = itertools.count()


@dataclass(frozen=True, eq=False)
class Part:
    """The index arrays of one format. `orders[d]` holds, for `permuted` dimension `d`, the index at each
    place and the place of each index, both int64."""

    levels: tuple[LevelArrays, ...]
    orders: Mapping[int, tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]] = field(default_factory=dict)

    @property
    def slots(self) -> int:
        return self.levels[-1].size if self.levels else 1


@dataclass(frozen=True, eq=False)
class Pattern:
    """Checked, sorted, read-only index arrays, with one `Part` for each part of the format.

    A value array has one slot for each position of the last level, part after part. Slots that are
    blank or outside the shape hold no entry, and kernels never read them.

    Patterns with the same `identity` share their index arrays, so a kernel walks them once for all.
    """

    format: AnyFormat
    shape: tuple[int, ...]
    parts: tuple[Part, ...]
    identity: int = field(default_factory=lambda: next(_IDENTITIES))

    @functools.cached_property
    def slots(self) -> int:
        return sum(part.slots for part in self.parts)

    @functools.cached_property
    def sized_format(self) -> AnyFormat:
        return sized_for(self.format, self.shape)

    @functools.cached_property
    def handle(self) -> np.ndarray[Any, Any]:
        """What generated code reads. It holds addresses, so it is valid only while this pattern lives."""
        parts = [(part.levels, part.orders) for part in self.parts]
        return write_handle(self.sized_format, self.identity, self.shape, parts)

    def transposed(self, axes: Sequence[int]) -> Pattern:
        numbers = {old: new for new, old in enumerate(axes)}
        parts = (Part(p.levels, {numbers[d]: order for d, order in p.orders.items()}) for p in self.parts)
        return Pattern(transposed(self.format, axes), tuple(self.shape[a] for a in axes), tuple(parts), self.identity)

    def extended(self, sizes: Sequence[int]) -> Pattern:
        """This pattern with more dimensions, each entry becoming a dense block."""
        (format,), (part,) = parts_of(self.format), self.parts
        counts = itertools.accumulate(sizes, lambda count, size: count * size, initial=part.slots)
        levels = (*part.levels, *(LevelArrays(count) for count in list(counts)[1:]))
        return Pattern(extended(format, len(sizes)), (*self.shape, *sizes), (Part(levels, part.orders),), self.identity)
