"""A pattern as one int64 array, which Python writes and generated code reads.

The words are: the format's signature, the pattern's identity, the shape, and then for each part five
words a level and two addresses a permuted dimension.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa.backends.cpu.runtime.interpreter import data_address
from sparsa.compiler.formats.format import AnyFormat, Format, parts_of
from sparsa.compiler.formats.levels import LevelArrays, LevelView
from sparsa.compiler.loop.loop_expressions import ONE, Expression, as_index
from sparsa.compiler.loop.types import INDEX, Type, type_of

SIGNATURE, IDENTITY, SHAPE = range(3)
Orders = Mapping[int, tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]]


class PartView(NamedTuple):
    """One part of a pattern, as generated code sees it."""

    levels: tuple[LevelView, ...]
    orders: Mapping[int, tuple[Expression, Expression]]

    @property
    def value_count(self) -> Expression:
        return self.levels[-1].size if self.levels else ONE


@functools.lru_cache(maxsize=1024)
def signature(format: AnyFormat) -> int:
    """Tells sized formats apart, the same way in every process."""
    text = " + ".join(repr((part.coordinates, part.levels)) for part in parts_of(format))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


def _permuted_dimensions(format: Format) -> list[int]:
    return sorted({coordinate.base.dimension for coordinate in format.coordinates if coordinate.base.permuted})


def write_handle(
    format: AnyFormat, identity: int, shape: Sequence[int], parts: Iterable[tuple[Sequence[LevelArrays], Orders]]
) -> np.ndarray[Any, Any]:
    words = [signature(format), identity, *shape]
    for levels, orders in parts:
        for size, width, *arrays in levels:
            words += size, width
            for array in arrays:
                words.append(0 if array is None else data_address(array))
        for dimension in sorted(orders) if orders else ():
            words += map(data_address, orders[dimension])
    return np.array(words, np.int64)


def read_parts(
    read: Callable[[str, Type], Expression], format: AnyFormat, shape: Sequence[Expression]
) -> tuple[PartView, ...]:
    """`read` gives the next of the words that follow the shape, with a name and as a type."""
    views = []
    for part in parts_of(format):
        levels = tuple(
            LevelView(
                read(f"size{depth}", INDEX),
                read(f"width{depth}", INDEX),
                read(f"offsets{depth}", INDEX.pointer),
                read(f"lengths{depth}", INDEX.pointer),
                read(f"coordinates{depth}", type_of(level.index_dtype).pointer),
                as_index(coordinate.extent(shape)),
            )
            for depth, (coordinate, level) in enumerate(zip(part.coordinates, part.levels))
        )
        orders = {d: (read("order", INDEX.pointer), read("places", INDEX.pointer)) for d in _permuted_dimensions(part)}
        views.append(PartView(levels, orders))
    return tuple(views)
