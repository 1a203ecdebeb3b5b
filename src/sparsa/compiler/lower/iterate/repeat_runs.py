"""The loop over the runs of equal coordinates in a sorted level that has repeats."""

from collections.abc import Callable

from sparsa.compiler.loop.loop_expressions import (
    Constant,
    Expression,
    Load,
    Operation,
    as_index,
    equal,
    not_equal,
    splat,
    unary,
)
from sparsa.compiler.loop.types import BOOL, Type
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.ranges import Range

_COMPARED = 16  # coordinates at once, so that the end of a short run costs no mispredicted branch


def each_run(
    frame: Frame, coordinates: Expression, slots: Range, visit: Callable[[Expression, Expression], None]
) -> None:
    """`visit` takes a run's first slot, and how many more it has."""
    builder, vector = frame.builder, coordinates.type.element.vector(_COMPARED)
    slot, stop = builder.variable(slots.low, "slot"), builder.let(slots.high, "stop")
    with builder.repeat(slot < stop):
        first = builder.let(slot, "first")
        coordinate = builder.let(coordinates[first], "coordinate")
        builder.assign(slot, first + 1)
        with builder.repeat(slot < stop):
            builder.leave(not_equal(coordinates[slot], coordinate))
            with builder.when(slot + _COMPARED <= stop):
                ahead = Load(vector, coordinates, slot, Constant(BOOL.vector(_COMPARED), True))
                same = Operation(Type("uint", _COMPARED), "reinterpret", (equal(ahead, splat(coordinate, _COMPARED)),))
                builder.assign(slot, slot + as_index(unary("count_ones", same)) - 1)
            builder.assign(slot, slot + 1)
        visit(first, builder.let(slot - first - 1, "repeats"))
