"""Gathers the rows of an array that is not aligned to cache lines, with aligned loads.

NumPy does not align arrays, so where a vector is as long as a line, each load of a row would be split in two. Reading
whole lines instead, with the row's two ends blended into one vector, gives the row *rotated*. Lanes never meet in a
reduction over rows, so the totals come out rotated too, with the same bits, and are turned back once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from sparsa.compiler.loop.loop_expressions import (
    TRUE,
    Expression,
    Lane,
    Load,
    Operation,
    as_index,
    cast,
    equal,
    known,
    load_vector,
    not_equal,
    offset,
    product,
    select,
    splat,
)
from sparsa.compiler.loop.types import INDEX, INT32, UINT64, VOID
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.notation import expressions as notation
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.summation import most_iterations, sum_lengths

Given = Mapping[notation.Expression, Expression]
Add = Callable[[Point, Given], None]  # the term at a point to its total, with the values of some accesses given


def is_aligned(frame: Frame, operand: notation.Operand) -> bool:
    """Whether the program has allocated it."""
    return any(frame.buffers[operand].values is owned for owned in frame.owned)


def add_rotated(
    emitter: LoopEmitter, plan: Plan, point: Point, totals: Expression, copies: int, add: Add, plain: Callable[[], None]
) -> None:
    """Runs a sparse row's loop, and those inside it. `plain` does so for an aligned array, or an empty or long row."""
    frame, builder, access = emitter.frame, emitter.builder, plan.memory.rotated
    count = known(product(extent for _, extent in emitter.ranges.layout(plan.tile))) if access else None
    if access is None or count is None or point.ragged or is_aligned(frame, access.operand):
        plain()
        return
    data, (terms, *block, tile) = frame.buffers[access.operand].data, plan.loops[plan.inner :]
    additions = math.prod(int(most_iterations(plan, loop)) for loop in block if loop not in plan.tile)
    size, width = data.type.element.size, plan.stage.provenance.limit(tile.origin.variable) or 0
    address = cast(data, INDEX) & frame.target.line_bytes - 1
    shift = builder.let(address // size, "shift")
    is_rotated = not_equal(address, 0) & equal(address & size - 1, 0)
    start, stop = emitter.cursors.position_range(plan.iterators_of(terms)[0], point)
    longest = lengths.short // additions if (lengths := sum_lengths(plan)) else 2**62

    def add_term(inside: Point) -> None:
        place, lane = Evaluator(frame, emitter.cursors, inside).place(access)[1], inside.values[tile.origin.variable]
        lines = offset(data, -shift)  # a line never crosses a page, so all of it can be read
        value: Expression = Load(data.type.element, lines, place, TRUE)
        if isinstance(lane, Lane):  # the first vector
            value = select(cast(lane, INT32) < cast(shift, INT32), lines[place + width], value)
        add(inside, {access: builder.let(value, access.operand.name)})

    def rotated() -> None:
        builder.evaluate(Operation(VOID, "assume", (start < stop,)))
        emitter.run([terms, *block, tile], point, add_term)
        for first in range(0, copies * count, width):
            _turn_back(emitter, offset(totals, first), width, shift)

    builder.branch(is_rotated & (cast(stop - start - 1, UINT64) < longest), rotated, plain)


def _turn_back(emitter: LoopEmitter, totals: Expression, width: int, shift: Expression) -> None:
    builder, lanes = emitter.builder, emitter.frame.target.lanes(totals.type.element.size)
    places = builder.let(Operation(INT32.vector(lanes), "ramp", ()) + splat(cast(shift, INT32), lanes), "places")
    starts = [as_index(start) for start in range(0, width, lanes)]
    vectors = [builder.let(load_vector(totals, start, lanes), "rotated") for start in starts]
    for start, low, high in zip(starts, vectors, [*vectors[1:], vectors[0]]):
        builder.store_vector(totals, start, Operation(low.type, "permute", (low, high, places)))
