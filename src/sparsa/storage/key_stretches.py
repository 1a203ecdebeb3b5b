"""Finds stretches of keys that can be sorted apart, since none has a key below those of the one before.

The ids of stacked tables are such, and so are the edges of a batch of graphs.
"""

from __future__ import annotations

import functools

from sparsa import heuristics
from sparsa.backends.cpu.runtime.threads import even_share
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    Expression,
    Symbol,
    as_index,
    ceiling_divide,
    maximum,
    minimum,
    select,
)
from sparsa.compiler.loop.types import INDEX

_LANES, _SAMPLES, _MOST_CHUNKS = 8, 8, 1024


class Stretches:
    """If they `are_found`, stretch `s` of `count` runs between two `cuts`, with keys from `bounds[s]` to the next.

    The `longest` is then no more than one task's even share.
    """

    def __init__(
        self, builder: Builder, keys: Expression, length: Expression, extent: Expression, tasks: Expression
    ) -> None:
        self.builder, self.keys, self.length = builder, keys, length
        self.cuts, self.bounds = (builder.local(INDEX, _MOST_CHUNKS + 1, name) for name in ("cuts", "bounds"))
        count, longest = builder.variable(0, "stretches"), builder.variable(0, "longest")
        are_found = builder.variable(FALSE, "are_found")
        with builder.when(length >= 2 * heuristics.SHORTEST_STRETCH):
            first, last = builder.variable(0, "first"), builder.variable(extent, "last")
            with builder.loop(0, _SAMPLES) as at:
                builder.assign(first, maximum(first, self._key(at)))
                builder.assign(last, minimum(last, self._key(length - 1 - at)))
            with builder.when(first < last):  # which keys in no order hardly ever pass
                self._cut(count, longest, tasks)
                is_inside = (self.bounds[0] >= 0) & (self.bounds[count] < extent)  # or there is padding to move last
                builder.assign(are_found, is_inside & (count > 1) & (longest * tasks <= length))
        self.count, self.are_found = builder.let(count, "stretches"), builder.let(are_found, "are_found")
        self.longest = builder.let(longest, "longest")

    def _key(self, at: Expression) -> Expression:
        return self.builder.let(as_index(self.keys[at]), "key")

    def _cut(self, count: Symbol, longest: Symbol, tasks: Expression) -> None:
        """Only the chunks whose neighbours' extremes allow a cut are searched."""
        builder, length = self.builder, self.length
        size = builder.let(maximum(heuristics.SHORTEST_STRETCH // 4, ceiling_divide(length, _MOST_CHUNKS)), "size")
        chunks = builder.let(ceiling_divide(length, size), "chunks")
        lows, highs = (builder.local(INDEX, _MOST_CHUNKS, name) for name in ("lows", "highs"))
        with builder.parallel(tasks) as task:
            with builder.loop(even_share(chunks, task, tasks), even_share(chunks, task + 1, tasks)) as chunk:
                low, high = self._extremes(builder.let(chunk * size), builder.let(minimum(chunk * size + size, length)))
                builder.store(lows, chunk, low)
                builder.store(highs, chunk, high)
        with builder.loop(1, chunks) as step:  # from here on, the least key from each chunk to the end
            builder.store(lows, chunks - 1 - step, minimum(lows[chunks - 1 - step], lows[chunks - step]))
        top = builder.variable(lows[0], "top")
        builder.store(self.cuts, 0, 0)
        builder.store(self.bounds, 0, lows[0])

        def close(cut: Expression, bound: Expression) -> None:
            builder.assign(longest, maximum(longest, cut - self.cuts[count]))
            builder.assign(count, count + 1)
            builder.store(self.cuts, count, cut)
            builder.store(self.bounds, count, bound)

        with builder.loop(0, chunks - 1) as chunk:
            start, after = builder.let(chunk * size, "start"), builder.let(lows[chunk + 1], "after")
            with builder.when((top <= after) & (start - self.cuts[count] >= heuristics.SHORTEST_STRETCH)):
                cut, before, seen = builder.variable(start, "cut"), builder.variable(top), builder.variable(top)
                with builder.loop(start, start + size) as at:  # a key below one before the cut moves the cut past it
                    is_below = builder.let((key := self._key(at)) < before, "is_below")
                    builder.assign(seen, maximum(seen, key))
                    builder.assign(cut, select(is_below, at + 1, cut))
                    builder.assign(before, select(is_below, seen, before))
                with builder.when(before <= after):
                    close(cut, before)
            builder.assign(top, maximum(top, highs[chunk]))
        close(length, maximum(top, highs[chunks - 1]))

    def _extremes(self, start: Expression, stop: Expression) -> tuple[Expression, Expression]:
        """The last vector may reach back before `start`, which only makes them more cautious."""
        builder, first = self.builder, self._key(start)
        folds = {fold: builder.local(INDEX, _LANES, "extremes") for fold in (minimum, maximum)}
        with builder.lanes(_LANES) as lane:
            for parts in folds.values():
                builder.store(parts, lane, first)
        with builder.loop(start, stop, _LANES) as step:
            at = builder.let(minimum(step, stop - _LANES), "at")
            with builder.lanes(_LANES) as lane:
                key = self._key(at + lane)
                for fold, parts in folds.items():
                    builder.store(parts, lane, fold(parts[lane], key))
        low, high = (functools.reduce(fold, (as_index(own[n]) for n in range(_LANES))) for fold, own in folds.items())
        return low, high
