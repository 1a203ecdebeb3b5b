"""Folds the lanes of vectors. Several vectors share their shuffles, so that each costs about two."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Expression, shuffle

Combine = Callable[[Expression, Expression], Expression]


def fold_halves(parts: Sequence[Expression], combine: Combine) -> Expression:
    """Folds each part with the one that lies half of them further on, until one is left."""
    while half := len(parts) // 2:
        parts = [*map(combine, parts[:half], parts[half:]), *parts[2 * half :]]
    return parts[0]


def fold_lanes(builder: Builder, vectors: Sequence[Expression], combine: Combine) -> Expression:
    """Lane `n` of the result is the fold of vector `n`. The lanes are a power of two, and no fewer than the vectors.

    Each vector's halves are folded first, then its quarters. So rotating its lanes does not change a bit of a sum.
    """
    lanes = distance = vectors[0].type.lanes
    places = [0]
    while len(vectors) > 1:  # each lane keeps one vector of a pair, and takes in a distant lane of the same
        distance //= 2
        kept = [lane + lanes * bool(lane & distance) for lane in range(lanes)]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [
            builder.let(combine(shuffle(*pair, kept), shuffle(*pair, (lane ^ distance for lane in kept))))
            for pair in pairs
        ]
        places += [place + distance for place in places]
    total = builder.let(vectors[0])
    while distance := distance // 2:
        # LLVM's x86 rewrite of a sum of products of bytes adds up only as many lanes as the last step has.
        if len(places) > 1 or total.type.is_integer:
            sides = total, shuffle(total, total, (lane ^ distance for lane in range(lanes)))
        else:
            sides = shuffle(total, total, range(distance)), shuffle(total, total, range(distance, 2 * distance))
        total = builder.let(combine(*sides))
    return total if total.type.lanes == 1 else builder.let(shuffle(total, total, places))
