"""Folds the lanes of vectors. Several vectors share their shuffles, so that each costs about two."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Expression, shuffle


def fold_lanes(
    builder: Builder, vectors: Sequence[Expression], combine: Callable[[Expression, Expression], Expression]
) -> Expression:
    """Lane `n` of the result is the fold of vector `n`. The lanes are a power of two, and no fewer than the vectors."""
    lanes, distance = vectors[0].type.lanes, 1
    while len(vectors) > 1:  # each lane keeps one vector of a pair, and takes in its neighbour's lane of the same
        kept = [lane + lanes * bool(lane & distance) for lane in range(lanes)]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [
            builder.let(combine(shuffle(*pair, kept), shuffle(*pair, (lane ^ distance for lane in kept))))
            for pair in pairs
        ]
        distance *= 2
    total = builder.let(vectors[0])
    if total.type.is_integer:
        # LLVM's x86 rewrite of a sum of products of bytes adds up only as many lanes as the last step has.
        while lanes > distance:
            lanes //= 2
            total = builder.let(combine(total, shuffle(total, total, (n ^ lanes for n in range(total.type.lanes)))))
        return builder.let(shuffle(total, total, range(lanes)))
    while lanes > distance:
        lanes //= 2
        total = builder.let(combine(*(shuffle(total, total, range(start, start + lanes)) for start in (0, lanes))))
    return total
