"""Expands a stage's scheduled loops into lowered loops, each of which becomes one loop of generated code.

A lowered loop either *counts* through a piece of a split, or *iterates* over an axis, within the range that the pieces
around it leave. A fused loop becomes one for each of its halves, so nothing divides at each iteration.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from sparsa.compiler.schedule.flat import runs_flat
from sparsa.compiler.schedule.nest import Loop, Stage
from sparsa.compiler.schedule.provenance import Axis, Cut, Fusion, Positions, Provenance, Variable


@dataclass(frozen=True, eq=False)
class LoweredLoop:
    origin: Loop  # the scheduled loop that it is all or part of
    variable: Variable  # an axis that is iterated, or a piece that is counted
    span: Variable | None  # the variable that numbers this loop's iterations, if there is one
    axes: frozenset[Axis]  # the axes along which it moves
    positions: Positions | None = None  # the stored entries that it iterates over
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
        return self.is_marked and self.origin.vectorized

    @property
    def unroll(self) -> int:
        return self.origin.unroll if self.is_marked else 1

    @property
    def opens_tasks(self) -> bool:
        return self.is_first and self.origin.parallel


def expand(stage: Stage) -> tuple[LoweredLoop, ...]:
    if runs_flat(stage):
        (loop,), axes = stage.loops, frozenset(stage.space.axes)
        return (
            LoweredLoop(
                loop, loop.variable, loop.variable, axes, is_flat=True, is_first=True, is_last=True, is_marked=True
            ),
        )
    known: set[Variable] = set()
    loops: list[LoweredLoop] = []
    for loop in stage.loops:
        own = list(_resolve(stage.provenance, known, loop, loop.variable, loop.variable))
        marked = max(number for number, lowered in enumerate(own) if not lowered.single)
        for number, lowered in enumerate(own):
            loops.append(
                replace(lowered, is_first=number == 0, is_last=number == len(own) - 1, is_marked=number == marked)
            )
    return tuple(loops)


def _resolve(
    provenance: Provenance, known: set[Variable], loop: Loop, variable: Variable, span: Variable | None
) -> Iterator[LoweredLoop]:
    """The loops that bind a variable whose range has become known. With no span, that range is one value."""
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
