"""Expands a stage's loops into moves, each of which becomes one loop of generated code.

A move either *counts* through a piece of a split, or *walks* an axis over the range that the pieces
around it leave. A fused loop is a move for each of its halves, so nothing divides per iteration.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from sparsa.compiler.schedule.flat import runs_flat
from sparsa.compiler.schedule.nest import Loop, Stage
from sparsa.compiler.schedule.provenance import Axis, Cut, Fusion, Positions, Provenance, Variable


@dataclass(frozen=True, eq=False)
class LoweredLoop:
    loop: Loop
    variable: Variable  # an axis that is walked, or a piece that is counted
    span: Variable | None  # the variable that numbers this move's iterations, if there is one
    axes: frozenset[Axis]  # the axes along which it moves
    positions: Positions | None = None  # the stored entries that it walks
    single: bool = False  # at most one iteration: all the pieces of its variable are known already
    is_flat: bool = False  # whether it counts through every stored value, and finds no coordinates
    is_first: bool = False  # of its loop
    is_last: bool = False
    is_marked: bool = False  # whether its loop's unrolling and vectorizing apply to it

    @property
    def axis(self) -> Axis | None:
        return self.variable if isinstance(self.variable, Axis) else None

    @property
    def vectorized(self) -> bool:
        return self.is_marked and self.loop.vectorized

    @property
    def unroll(self) -> int:
        return self.loop.unroll if self.is_marked else 1

    @property
    def opens_tasks(self) -> bool:
        return self.is_first and self.loop.parallel


def expand(stage: Stage) -> tuple[LoweredLoop, ...]:
    if runs_flat(stage):
        (loop,), axes = stage.loops, frozenset(stage.space.axes)
        return (
            LoweredLoop(
                loop, loop.variable, loop.variable, axes, is_flat=True, is_first=True, is_last=True, is_marked=True
            ),
        )
    known: set[Variable] = set()
    moves: list[LoweredLoop] = []
    for loop in stage.loops:
        own = list(_resolve(stage.provenance, known, loop, loop.variable, loop.variable))
        marked = max(number for number, move in enumerate(own) if not move.single)
        for number, move in enumerate(own):
            moves.append(
                replace(move, is_first=number == 0, is_last=number == len(own) - 1, is_marked=number == marked)
            )
    return tuple(moves)


def _resolve(
    provenance: Provenance, known: set[Variable], loop: Loop, variable: Variable, span: Variable | None
) -> Iterator[LoweredLoop]:
    """The moves that bind a variable whose range has become known. With no span, that range is one value."""
    known.add(variable)
    own = LoweredLoop(loop, variable, span, frozenset(provenance.axes(variable)), single=span is None)
    match provenance.maker.get(variable):
        case Cut(whole, outer, inner) if variable is inner and outer in known:
            yield from _resolve(provenance, known, loop, whole, span)
        case Cut(whole, _, inner) if variable is not inner and inner in known:
            yield own
            yield from _resolve(provenance, known, loop, whole, None)
        case Fusion(first, second):
            for half in first, second:
                yield from _resolve(provenance, known, loop, half, span and half)
        case Positions(coordinate) as relation:
            axes = provenance.axes(coordinate)
            for axis in axes:
                yield LoweredLoop(
                    loop, axis, span if axis is axes[-1] else None, frozenset({axis}), relation, span is None
                )
        case _:
            yield own
