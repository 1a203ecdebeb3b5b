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
    frame: Frame, coordinates: Expression, positions: Range, visit: Callable[[Expression, Expression], None]
) -> None:
    """`visit` takes a run's first position, and how many more it has."""
    builder, vector = frame.builder, coordinates.type.element.vector(_COMPARED)
    position, stop = builder.variable(positions.low, "position"), builder.let(positions.high, "stop")
    with builder.repeat(position < stop):
        first = builder.let(position, "first")
        coordinate = builder.let(coordinates[first], "coordinate")
        builder.assign(position, first + 1)
        with builder.repeat(position < stop):
            builder.leave(not_equal(coordinates[position], coordinate))
            with builder.when(position + _COMPARED <= stop):
                ahead = Load(vector, coordinates, position, Constant(BOOL.vector(_COMPARED), True))
                same = Operation(Type("uint", _COMPARED), "reinterpret", (equal(ahead, splat(coordinate, _COMPARED)),))
                builder.assign(position, position + as_index(unary("count_ones", same)) - 1)
            builder.assign(position, position + 1)
        visit(first, builder.let(position - first - 1, "repeats"))
