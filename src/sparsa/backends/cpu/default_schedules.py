"""Default schedules, and their variations, from rules that read a stage's accesses, formats and target.

The rules choose the axis to vectorize along, by which accesses it steps through one element at a time,
and then arrange tiles, packing, prefetching and threads around that choice. Wherever a rule could go
another way it says so with `choose`, and those ways are what the tuner tries.
"""

from __future__ import annotations

import math

from sparsa import heuristics
from sparsa.backends.cpu.entry_tiles import entry_tiles
from sparsa.backends.cpu.panel_tiles import panel_tiles
from sparsa.backends.cpu.product_tiles import product_tiles
from sparsa.backends.cpu.row_tiles import row_tiles
from sparsa.backends.llvm.target import Target
from sparsa.compiler.formats.levels import Compressed
from sparsa.compiler.schedule.flat import flat_access
from sparsa.compiler.schedule.legality import carried_axes, gains_by_runs, gathered, level_iterators
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.provenance import Axis
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.compiler.schedule.several_entries import GROUP
from sparsa.compiler.schedule.space import level_coordinates, part_format
from sparsa.compiler.schedule.stage_analysis import StageAnalysis, names


def flat_schedule(stage: Stage, target: Target) -> Schedule | None:
    """For a stage that shares its row loop with no other. Rows of a known, ample width gain nothing by it."""
    axes, access = stage.space.axes, flat_access(stage)
    if access is None or len(axes) < 2:
        return None
    if not access.operand.is_sparse and (axes[-1].extent or 0) >= 4 * StageAnalysis(stage, target).lanes:
        return None
    schedule, name = Schedule(), axes[0].name
    for axis in axes[1:]:
        schedule, name = schedule.fuse(name, axis.name, f"{name}_and_{axis.name}"), f"{name}_and_{axis.name}"
    if access.operand.is_sparse:
        schedule, name = schedule.pos(name, "entry", access.operand.name), "entry"
    return (schedule.unroll(name, 4) if stage.reduction else schedule).vectorize(name).parallel(name)


def choose_schedule(analysis: StageAnalysis) -> Schedule:
    if not analysis.axes:
        return Schedule()
    if analysis.stage.assembles:
        return _assembly(analysis)
    if schedule := product_tiles(analysis) or entry_tiles(analysis) or panel_tiles(analysis):
        return schedule
    vector = max(reversed(analysis.movable), key=analysis.merit, default=None)
    if vector is None or analysis.merit(vector) <= -10:
        return _plain_order(analysis, None)
    if schedule := _across_short_rows(analysis) or _along_recurrence(analysis):
        return schedule
    if _can_repeat(analysis) and analysis.choose("one by one", False, True):
        return _one_by_one(analysis)
    long = [a for a in analysis.movable if a in analysis.free and a not in analysis.blocks and analysis.merit(a) > -10]
    if analysis.held and vector in analysis.blocks and long:  # a block's few elements would leave most lanes idle
        long.sort(key=analysis.merit, reverse=True)
        stays = (
            vector.coordinate.is_plain and vector in analysis.free and analysis.merit(long[0]) < analysis.merit(vector)
        )
        vector = analysis.choose("axis", *[vector] * stays, *long, vector)
    elif analysis.held and analysis.reducing and not any(axis in analysis.free for axis in analysis.blocks):
        vector = analysis.choose(
            "axis", vector, *(a for a in analysis.movable if a in analysis.free and analysis.merit(a) > -10)
        )
    elif analysis.held and vector in analysis.reducing:  # beside a block's rows, a long dense axis may yet be best
        vector = analysis.choose(
            "axis", vector, *(a for a in analysis.movable if a not in analysis.blocks and a in analysis.free)
        )
    if vector in analysis.free and analysis.reducing and (schedule := row_tiles(analysis, vector)):
        return schedule
    return _transposing(analysis, vector) or _plain_order(analysis, vector)


def _assembly(analysis: StageAnalysis) -> Schedule:
    stage, axes = analysis.stage, analysis.axes
    compressed = [level.stores_coordinates for level in part_format(stage.target.operand, 0).levels]
    stored = [analysis.space.axis_at[c] for c in level_coordinates(stage.target, analysis.space.indices)]
    schedule = (
        Schedule().parallel(axes[0].name)
        if axes[0] is stored[0] and analysis.choose("threads", True, False)
        else Schedule()
    )
    ends = max(depth for depth, is_compressed in enumerate(compressed) if is_compressed) + 1
    in_block = axes[:ends] == stored[:ends]
    return schedule.vectorize(axes[-1].name) if in_block and axes[-1] in analysis.movable else schedule


def _across_short_rows(analysis: StageAnalysis) -> Schedule | None:
    """Where the rows of dense matrices would leave half of a vector idle, each lane takes a row."""
    stage, lanes = analysis.stage, analysis.lanes
    if analysis.iterators or analysis.held or len(analysis.axes) != 2 or stage.target.is_scatter:
        return None
    short, rows = sorted(analysis.axes, key=lambda axis: axis.extent or 2**62)
    if not (short.extent and 1 < short.extent <= lanes // 2) or (rows.extent or 2**62) < 4 * lanes:
        return None
    for access in (*analysis.inputs, stage.target):
        is_packed = (
            access.operand.strides == "packed" and analysis.steps_by_one(access, short) and not access.is_scatter
        )
        if analysis.is_strided(access, rows) and not is_packed:
            return None
    tiles, lane = f"{rows.name}_tile", f"{rows.name}_lane"
    schedule = Schedule().split(rows.name, tiles, lane, lanes).reorder(tiles, short.name, lane)
    return schedule.unroll(short.name).vectorize(lane).parallel(tiles)


def _along_recurrence(analysis: StageAnalysis) -> Schedule | None:
    """Where each element waits for its neighbour in memory, a few rows advance together, and no lane gathers."""
    target, carried = analysis.stage.target, carried_axes(analysis.stage)
    if analysis.iterators or len(carried) != 1 or not analysis.steps_by_one(target, along := next(iter(carried))):
        return None
    *others, rows = analysis.result_order(analysis.movable)
    tiles, row = f"{rows.name}_tile", f"{rows.name}_row"
    schedule, shared = Schedule().split(rows.name, tiles, row, 4).reorder(*names(others), tiles, along.name, row), tiles
    for axis in reversed(others):
        schedule, shared = schedule.fuse(axis.name, shared, f"{axis.name}_and_{shared}"), f"{axis.name}_and_{shared}"
    return schedule.unroll(row).parallel(shared)


def _transposing(analysis: StageAnalysis, vector: Axis) -> Schedule | None:
    """Elementwise work on arrays whose layouts disagree goes by square tiles, which are transposed in registers."""
    if analysis.stage.reduction or analysis.held or analysis.stage.target.is_scatter:
        return None
    strided = [access for access in (*analysis.inputs, analysis.stage.target) if analysis.is_strided(access, vector)]
    across = next((axis for axis in analysis.axes for access in strided if analysis.steps_by_one(access, axis)), None)
    if across is None or across is vector or analysis.merit(across) <= -10:
        return None
    side, schedule = analysis.choose("side", min(analysis.lanes, 8), min(analysis.lanes, 16)), Schedule()
    for axis in vector, across:
        schedule = schedule.split(axis.name, f"{axis.name}_tile", f"{axis.name}_lane", side)
    order = [a.name + "_tile" * (a in (vector, across)) for a in analysis.result_order(analysis.axes)]
    schedule = schedule.reorder(*order, f"{across.name}_lane", f"{vector.name}_lane").fuse(order[0], order[1], "tiles")
    return schedule.unroll(f"{across.name}_lane").vectorize(f"{vector.name}_lane").parallel("tiles")


def _plain_order(analysis: StageAnalysis, vector: Axis | None) -> Schedule:
    """One vectorized loop inside the others: elementwise work, dot products, and sparse loops with nothing dense."""
    others = analysis.result_order(axis for axis in analysis.movable if axis is not vector)
    if vector is None and not analysis.held:
        order = others
    else:
        # A small block within a row that is scattered to, such as a few heads, is added while that row is at hand.
        gathering = next(
            (n for n, a in enumerate(others) if a not in (*analysis.free, *analysis.reducing)), len(others)
        )
        within = [axis for axis in others[gathering:] if axis in analysis.blocks]
        outer = [axis for axis in others if axis in analysis.free and axis not in within and not analysis.iterators]
        order = [*outer, *analysis.held, *(axis for axis in others if axis not in outer), *([vector] if vector else [])]
    schedule = Schedule() if order == analysis.axes else Schedule().reorder(*names(order))
    innermost, rows, shared = order[-1], order[0].name, _shared_axis(analysis, order)
    if vector:
        schedule, rows = _pack_strided(analysis, schedule, order)
        schedule = analysis.prefetch(
            schedule.vectorize(vector.name), vector, rows=rows if rows != order[0].name else None
        )
        vectors = None if vector.extent is None else -(-vector.extent // analysis.lanes)
        if _samples_dots(analysis, order) and analysis.choose("entries", GROUP, 1) > 1:
            schedule = schedule.unroll(order[-2].name, GROUP)
        elif vector in analysis.reducing and (vectors is None or vectors >= 4):
            usual = 4 if vectors is None or vectors >= 32 else 2 if vectors >= 8 else 1
            if (copies := analysis.choose("unroll", usual, 1, 2, 4)) > 1:
                schedule = schedule.unroll(vector.name, copies)
        schedule = analysis.unroll_blocks(schedule, order[1:-1], vectors or 4)
        if _has_dots_side_by_side(analysis, order, shared):
            schedule = schedule.cache(analysis.stage.target.operand.name, order[-3].name if len(order) > 3 else rows)
    elif innermost in analysis.movable or innermost in analysis.blocks:
        schedule = analysis.unroll_blocks(schedule, order[1:])
        schedule = schedule if innermost in analysis.held else analysis.prefetch(schedule, innermost)
    elif analysis.iterates_alone(innermost):
        if across_rows := _across_rows(analysis, schedule, order):
            return across_rows
        schedule = _sparse_innermost(analysis, schedule, innermost)
    if shared is None or not analysis.choose("threads", True, False):
        return schedule
    return schedule.parallel(rows if shared is order[0] else shared.name)


def _shared_axis(analysis: StageAnalysis, order: list[Axis]) -> Axis | None:
    """The loop that threads share: the outermost that runs more than once, unless its steps meet in the result."""
    shared = next((axis for axis in order if axis not in carried_axes(analysis.stage) and axis.extent != 1), None)
    if shared is None or (shared is not order[0] and order[0].extent != 1):
        return None
    if (
        shared not in analysis.reducing
        or len(order) < 3
        or order[1] not in analysis.free
        or analysis.is_iterated(order[0])
    ):
        return shared
    if not analysis.is_iterated(order[1]):
        return analysis.choose("shared", order[1], shared)  # within each panel of columns, the rows are independent
    # A thread either searches for its own rows of the result, or needs a copy of them all. Wide rows repay a search.
    row_bytes = (
        math.prod(axis.extent or heuristics.WIDE_ROW_BYTES for axis in order[2:]) * analysis.stage.term.dtype.itemsize
    )
    is_wide = (
        row_bytes >= heuristics.WIDE_ROW_BYTES and analysis.iterates_alone(order[1]) and order[2] in analysis.movable
    )
    return analysis.choose("shared", order[1] if is_wide else shared, order[1], shared)


def _samples_dots(analysis: StageAnalysis, order: list[Axis]) -> bool:
    """Whether each entry of a row of the result is one dot product of a known length, as in an SDDMM."""
    stage, own = analysis.stage, analysis.stage.own_iterators
    if len(order) < 2 or analysis.reducing != order[-1:] or not (own and stage.reduction and stage.reduction.is_sum):
        return False
    is_row = type(own[-1].level) is Compressed and own[-1].coordinate == order[-2].coordinate
    is_short = 0 < (order[-1].extent or 0) <= heuristics.WIDEST_SPECIALIZED and stage.reduction.dtype.kind == "f"
    return is_row and is_short and len(own) > 1 and tuple(analysis.iterators) == own


def _has_dots_side_by_side(analysis: StageAnalysis, order: list[Axis], shared: Axis | None) -> bool:
    """Whether a few short dot products, such as those of heads, fill neighbouring elements. They are held together."""
    if len(order) < 3 or analysis.reducing != order[-1:] or analysis.stage.shares_target or not order[-1].extent:
        return False
    if shared in order[-2:]:  # no temporary may enclose the parallel loop
        return False
    heads, target = order[-2], analysis.stage.target
    is_small = heads in analysis.blocks and heads in analysis.movable and (heads.extent or 0) * order[-1].extent <= 256
    return is_small and heads.extent != 1 and not target.is_scatter and analysis.steps_by_one(target, heads)


def _pack_strided(analysis: StageAnalysis, schedule: Schedule, order: list[Axis]) -> tuple[Schedule, str]:
    """What each entry would gather is packed: once for each row, or once for all. Also gives the row loop's name."""
    rows, vector = order[0], order[-1]
    if analysis.held[:1] != [rows] or len(analysis.held) < 2 or vector.extent == 1 or not vector.coordinate.is_plain:
        return schedule, rows.name
    plain = (access for access in analysis.inputs if access.operand.structure is None and not access.is_scatter)
    strided = [access for access in plain if analysis.is_strided(access, vector)]
    names_read = [access.operand.name for access in analysis.inputs]
    strided = [access for access in strided if names_read.count(access.operand.name) == 1]
    if not all(axis.coordinate.is_plain for axis in analysis.held) or not all(
        t.level.is_unique for t in analysis.iterators
    ):
        return schedule, rows.name
    whole = [access for access in strided if not analysis.uses(access, rows)]
    by_row = [access for access in strided if analysis.space.axes_of(access).isdisjoint(analysis.held[1:])]
    name = f"{rows.name}_rest" if whole else rows.name
    if whole:
        schedule = schedule.divide(rows.name, f"{rows.name}_all", name, 1)
    for access in dict.fromkeys([*whole, *by_row]):
        schedule = schedule.cache(access.operand.name, f"{rows.name}_all" if access in whole else name)
    return schedule, name


def _can_repeat(analysis: StageAnalysis) -> bool:
    is_matrix = len(analysis.held) == 2 and analysis.held[0] in analysis.free and analysis.held[1] in analysis.reducing
    return (
        is_matrix
        and analysis.iterates_alone(analysis.held[1])
        and all(axis in analysis.free for axis in analysis.movable)
    )


def _one_by_one(analysis: StageAnalysis) -> Schedule:
    """Dense axes that are too short to fill a vector go outside, and the sparse operand is iterated for each."""
    schedule, (rows, entries) = Schedule().reorder(*names([*analysis.movable, *analysis.held])), analysis.held
    return _across_rows(analysis, schedule, analysis.held) or _sparse_innermost(analysis, schedule, entries).parallel(
        rows.name
    )


def _across_rows(analysis: StageAnalysis, schedule: Schedule, order: list[Axis]) -> Schedule | None:
    """Where the rows of a slice interleave, each lane of a vector takes a row."""
    (iterator,) = level_iterators(analysis.space, analysis.iterators, order[-1])
    rows = getattr(iterator.level, "slice", None)
    if not rows or len(order) != 2 or order[0] not in analysis.free or order[1] not in analysis.reducing:
        return None
    if analysis.is_iterated(order[0]) or not analysis.choose("across rows", analysis.target.masked_memory, True, False):
        return None
    name = order[0].name
    return (
        schedule.split(name, f"{name}_slice", f"{name}_lane", rows).vectorize(f"{name}_lane").parallel(f"{name}_slice")
    )


def _sparse_innermost(analysis: StageAnalysis, schedule: Schedule, axis: Axis) -> Schedule:
    (iterator,) = level_iterators(analysis.space, analysis.iterators, axis)
    if iterator.level.is_single and not gains_by_runs(analysis.stage, iterator):
        return schedule
    if axis in analysis.reducing and not analysis.inputs and analysis.stage.term.dtype.kind in "iu":
        return schedule  # it only counts, which LLVM turns into a subtraction
    if axis in analysis.reducing:
        is_cheap = not gathered(analysis.stage, axis)
        if analysis.choose("gather", iterator.level.is_contiguous and is_cheap, iterator.level.is_contiguous, False):
            return schedule.vectorize(axis.name)
    elif iterator in analysis.stage.own_iterators:
        return schedule.vectorize(axis.name) if iterator.level.is_contiguous else schedule
    elif not analysis.reducing:
        return schedule
    return schedule if (copies := analysis.choose("unroll", 4, 1, 2, 8)) == 1 else schedule.unroll(axis.name, copies)
