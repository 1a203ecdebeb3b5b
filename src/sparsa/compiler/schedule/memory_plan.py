"""How a plan moves memory. Each rule gives the sizes at which it applies, which a kernel tests at run time."""

from __future__ import annotations

from typing import NamedTuple

from sparsa.backends.cpu.runtime.settings import describe_bytes
from sparsa.compiler.notation.expressions import Access
from sparsa.compiler.schedule.nest import Prefetch
from sparsa.compiler.schedule.space import LevelIterator


class PrefetchRule(NamedTuple):
    """A prefetch is issued if its operand is over `least_bytes`, or over `least_for_short_rows` if a row is a line at
    most.

    `level` is the sparse one that its loop iterates over. If that `is_sampled`, a banded pattern gets no prefetches.
    If the kernel touches over `far[0]` bytes, the distance is `far[1]`.
    """

    prefetch: Prefetch
    level: LevelIterator | None
    least_bytes: int
    least_for_short_rows: int
    is_sampled: bool
    far: tuple[int, int] | None = None

    def __str__(self) -> str:
        band = " and the pattern is no band" * self.is_sampled
        far = f"; {self.far[1]} ahead among over {describe_bytes(self.far[0])}" if self.far else ""
        return f"if it is over {describe_bytes(self.least_bytes)}{band}{far}"


class Streaming(NamedTuple):
    """The result is written past the caches, if it is over `least_bytes` and its kernel touches over `least_touched`.

    Rows that are not whole cache lines are first put together in bands, of so many rows and elements.
    """

    least_bytes: int
    least_touched: int
    band: tuple[int, int] | None = None

    def __str__(self) -> str:
        bands = f" in bands of {self.band[0]} rows" if self.band else ""
        return f"streamed past the caches{bands}, if it is over {describe_bytes(self.least_bytes)}"


class MemoryPlan(NamedTuple):
    prefetches: tuple[PrefetchRule, ...] = ()
    has_plain_copy: bool = False  # of the loops, with no prefetches, since around a short body even their test shows
    streaming: Streaming | None = None
    rotated: Access | None = None  # whose rows are read as whole cache lines, if it is not aligned to them
