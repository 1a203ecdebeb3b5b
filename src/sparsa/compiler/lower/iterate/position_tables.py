"""Intersections of one row with many others, as in a masked product.

A task notes the position of each of that row's coordinates in a table. Each other row is then iterated alone, with a
look-up for each entry in place of a merge. The table is never cleared: another row's positions lie outside this one's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from sparsa import heuristics
from sparsa.compiler.loop.loop_expressions import ZERO, Expression, as_index, cast, not_equal, select
from sparsa.compiler.loop.types import INT32, UINT64
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.lower.iterate.point import Cursor, Point, PositionTable
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.schedule.plan import Plan


@contextmanager
def with_position_table(cursors: Cursors, plan: Plan, point: Point) -> Iterator[Point]:
    """The point at which a task starts, with its table if the plan has a use for one."""
    if plan.tabled is None:
        yield point
        return
    frame, builder, (tabled, iterated) = cursors.frame, cursors.builder, plan.tabled
    view = cursors.view(tabled)
    fits = builder.let(
        (view.extent <= cursors.view(iterated).size + heuristics.AFFORDABLE_TABLE) & (view.size < 2**31), "fits"
    )
    length = builder.let(select(fits, view.extent, 0), "length")
    with frame.scratch(INT32, [length], "positions") as positions:
        shape = Shape(frame.target.lanes(INT32.size))
        count(builder, Range((ZERO,), (length,)), shape, Point(), lambda place, _: builder.store(positions, place, -1))
        yield replace(point, table=PositionTable(tabled, iterated, positions, fits, builder.variable(-1, "parent")))


def intersect(
    cursors: Cursors, point: Point, iteration: Callable[[Expression, Point], object], merge: Callable[[], None]
) -> None:
    """Visits the coordinates that the table's two levels share; or calls `merge`, where that is faster."""
    assert point.table is not None
    builder, (tabled, iterated, positions, fits, noted) = cursors.builder, point.table
    (first, last), (start, stop) = cursors.position_range(tabled, point), cursors.position_range(iterated, point)

    def look_up() -> None:
        parent = point.cursors[tabled.parent].position
        with builder.when(not_equal(noted, parent)):
            builder.assign(noted, parent)
            with builder.loop(first, last) as position:
                builder.store(positions, cursors.coordinate(tabled, position, point), cast(position, INT32))
        with builder.loop(start, stop) as position:
            coordinate = builder.let(cursors.coordinate(iterated, position, point), "coordinate")
            found = builder.let(as_index(positions[coordinate]), "found")
            with builder.when(cast(found - first, UINT64) < cast(last - first, UINT64)):
                iteration(coordinate, point.with_cursors({tabled: Cursor(found), iterated: Cursor(position)}))

    builder.branch(fits & (stop - start < (last - first) * heuristics.TIMES_LONGER_TO_GALLOP), look_up, merge)
