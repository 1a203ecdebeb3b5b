"""Intersections of one row with many others, as in a masked product.

A task notes the slot of each of that row's coordinates in a table. Each other row is then walked alone, with a
look-up for each entry in place of a merge. The table is never cleared: another row's slots lie outside this one's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from sparsa.compiler.loop.loop_expressions import ZERO, Expression, as_index, cast, not_equal, select
from sparsa.compiler.loop.types import INT32, UINT64
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.lower.iterate.point import Cursor, Point, PositionTable
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.schedule.plan import Plan

_ALWAYS_AFFORDABLE = 4096  # coordinates; past this, clearing a table must cost less than reading the entries
_MOST_TIMES_LONGER = 16  # than the tabled row; galloping through a longer one is faster


@contextmanager
def with_position_table(cursors: Cursors, plan: Plan, point: Point) -> Iterator[Point]:
    """The point at which a task starts, with its table if the plan has a use for one."""
    if plan.tabled is None:
        yield point
        return
    frame, builder, (tabled, walked) = cursors.frame, cursors.builder, plan.tabled
    view = cursors.view(tabled)
    fits = builder.let((view.extent <= cursors.view(walked).size + _ALWAYS_AFFORDABLE) & (view.size < 2**31), "fits")
    length = builder.let(select(fits, view.extent, 0), "length")
    with frame.scratch(INT32, [length], "slots") as slots:
        shape = Shape(frame.target.lanes(INT32.size))
        count(builder, Range((ZERO,), (length,)), shape, Point(), lambda place, _: builder.store(slots, place, -1))
        yield replace(point, table=PositionTable(tabled, walked, slots, fits, builder.variable(-1, "parent")))


def intersect(
    cursors: Cursors, point: Point, iteration: Callable[[Expression, Point], object], merge: Callable[[], None]
) -> None:
    """Visits the coordinates that the table's two levels share; or calls `merge`, where that is faster."""
    assert point.table is not None
    builder, (tabled, walked, slots, fits, noted) = cursors.builder, point.table
    (first, last), (start, stop) = cursors.slots(tabled, point), cursors.slots(walked, point)

    def look_up() -> None:
        parent = point.cursors[tabled.parent].position
        with builder.when(not_equal(noted, parent)):
            builder.assign(noted, parent)
            with builder.loop(first, last) as slot:
                builder.store(slots, cursors.coordinate(tabled, slot, point), cast(slot, INT32))
        with builder.loop(start, stop) as slot:
            coordinate = builder.let(cursors.coordinate(walked, slot, point), "coordinate")
            found = builder.let(as_index(slots[coordinate]), "found")
            with builder.when(cast(found - first, UINT64) < cast(last - first, UINT64)):
                iteration(coordinate, point.with_cursors({tabled: Cursor(found), walked: Cursor(slot)}))

    builder.branch(fits & (stop - start < (last - first) * _MOST_TIMES_LONGER), look_up, merge)
