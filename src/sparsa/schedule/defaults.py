"""Default schedules, and their variations, from rules that read a stage's accesses, formats and target.

The rules pick the axis to vectorize along, by which accesses it steps through one element at a time,
and then arrange tiles, packing, prefetching and threads around that choice. Wherever a rule could go
another way it says so with `choose`, and those ways are what the tuner tries.
"""

from __future__ import annotations

import math

from sparsa.codegen.target import Target
from sparsa.schedule.flat import flat_access
from sparsa.schedule.legality import carried_axes, gains_by_runs, gathered, walkers
from sparsa.schedule.nest import Stage
from sparsa.schedule.product_tiles import product_tiles
from sparsa.schedule.provenance import Axis
from sparsa.schedule.row_tiles import row_tiles
from sparsa.schedule.schedule import Schedule
from sparsa.schedule.space import level_coordinates, part_format
from sparsa.schedule.traits import Picks, Traits, names

_WIDE_ROW = 192  # bytes


def default_schedule(stage: Stage, target: Target) -> Schedule:
    return _schedule(Traits(stage, target))


def flat_schedule(stage: Stage, target: Target) -> Schedule | None:
    """For a stage that shares its row loop with no other. Rows of a known, ample width gain nothing by it."""
    axes, access = stage.space.axes, flat_access(stage)
    if access is None or len(axes) < 2:
        return None
    if not access.operand.is_sparse and (axes[-1].extent or 0) >= 4 * Traits(stage, target).lanes:
        return None
    schedule, name = Schedule(), axes[0].name
    for axis in axes[1:]:
        schedule, name = schedule.fuse(name, axis.name, f"{name}_and_{axis.name}"), f"{name}_and_{axis.name}"
    if access.operand.is_sparse:
        schedule, name = schedule.pos(name, "entry", access.operand.name), "entry"
    return (schedule.unroll(name, 4) if stage.reduction else schedule).vectorize(name).parallel(name)


def varied_schedule(traits: Traits, picks: Picks) -> tuple[Schedule, list[Picks]]:
    """The schedule for these picks, which may be illegal; and the picks that differ from them in one choice."""
    traits.picks, traits.offered, traits.taken = picks, {}, {}
    schedule, traits.picks = _schedule(traits), traits.taken
    return schedule, [{**traits.picks, name: other} for name, others in traits.offered.items() for other in others]


def _schedule(traits: Traits) -> Schedule:
    if not traits.axes:
        return Schedule()
    if traits.stage.assembles:
        return _assembly(traits)
    if schedule := product_tiles(traits):
        return schedule
    vector = max(reversed(traits.movable), key=traits.merit, default=None)
    if vector is None or traits.merit(vector) <= -10:
        return _plain_order(traits, None)
    if schedule := _across_short_rows(traits) or _along_recurrence(traits):
        return schedule
    if _can_repeat(traits) and traits.choose("one by one", False, True):
        return _one_by_one(traits)
    long = [a for a in traits.movable if a in traits.free and a not in traits.blocks and traits.merit(a) > -10]
    if traits.held and vector in traits.blocks and long:  # a block's few elements would leave most lanes idle
        long.sort(key=traits.merit, reverse=True)
        stays = vector.coordinate.is_plain and vector in traits.free and traits.merit(long[0]) < traits.merit(vector)
        vector = traits.choose("axis", *[vector] * stays, *long, vector)
    elif traits.held and traits.reducing and not any(axis in traits.free for axis in traits.blocks):
        vector = traits.choose(
            "axis", vector, *(a for a in traits.movable if a in traits.free and traits.merit(a) > -10)
        )
    elif traits.held and vector in traits.reducing:  # beside a block's rows, a long dense axis may yet be best
        vector = traits.choose(
            "axis", vector, *(a for a in traits.movable if a not in traits.blocks and a in traits.free)
        )
    if vector in traits.free and traits.reducing and (schedule := row_tiles(traits, vector)):
        return schedule
    return _transposing(traits, vector) or _plain_order(traits, vector)


def _assembly(traits: Traits) -> Schedule:
    stage, axes = traits.stage, traits.axes
    compressed = [level.stores_coordinates for level in part_format(stage.target.operand, 0).levels]
    stored = [traits.space.axis_at[c] for c in level_coordinates(stage.target, traits.space.indices)]
    schedule = (
        Schedule().parallel(axes[0].name)
        if axes[0] is stored[0] and traits.choose("threads", True, False)
        else Schedule()
    )
    ends = max(depth for depth, is_compressed in enumerate(compressed) if is_compressed) + 1
    in_block = axes[:ends] == stored[:ends]
    return schedule.vectorize(axes[-1].name) if in_block and axes[-1] in traits.movable else schedule


def _across_short_rows(traits: Traits) -> Schedule | None:
    """Where the rows of dense matrices would leave half of a vector idle, each lane takes a row."""
    stage, lanes = traits.stage, traits.lanes
    if traits.tracks or traits.held or len(traits.axes) != 2 or stage.target.is_scatter:
        return None
    short, rows = sorted(traits.axes, key=lambda axis: axis.extent or 2**62)
    if not (short.extent and 1 < short.extent <= lanes // 2) or (rows.extent or 2**62) < 4 * lanes:
        return None
    for access in (*traits.inputs, stage.target):
        is_packed = access.operand.strides == "packed" and traits.steps_by_one(access, short) and not access.is_scatter
        if traits.is_strided(access, rows) and not is_packed:
            return None
    tiles, lane = f"{rows.name}_tile", f"{rows.name}_lane"
    schedule = Schedule().split(rows.name, tiles, lane, lanes).reorder(tiles, short.name, lane)
    return schedule.unroll(short.name).vectorize(lane).parallel(tiles)


def _along_recurrence(traits: Traits) -> Schedule | None:
    """Where each element waits for its neighbour in memory, a few rows advance together, and no lane gathers."""
    target, carried = traits.stage.target, carried_axes(traits.stage)
    if traits.tracks or len(carried) != 1 or not traits.steps_by_one(target, along := next(iter(carried))):
        return None
    *others, rows = traits.result_order(traits.movable)
    tiles, row = f"{rows.name}_tile", f"{rows.name}_row"
    schedule, shared = Schedule().split(rows.name, tiles, row, 4).reorder(*names(others), tiles, along.name, row), tiles
    for axis in reversed(others):
        schedule, shared = schedule.fuse(axis.name, shared, f"{axis.name}_and_{shared}"), f"{axis.name}_and_{shared}"
    return schedule.unroll(row).parallel(shared)


def _transposing(traits: Traits, vector: Axis) -> Schedule | None:
    """Elementwise work on arrays whose layouts disagree goes by square tiles, which are transposed in registers."""
    if traits.stage.reduction or traits.held or traits.stage.target.is_scatter:
        return None
    strided = [access for access in (*traits.inputs, traits.stage.target) if traits.is_strided(access, vector)]
    across = next((axis for axis in traits.axes for access in strided if traits.steps_by_one(access, axis)), None)
    if across is None or across is vector or traits.merit(across) <= -10:
        return None
    side, schedule = traits.choose("side", min(traits.lanes, 8), min(traits.lanes, 16)), Schedule()
    for axis in vector, across:
        schedule = schedule.split(axis.name, f"{axis.name}_tile", f"{axis.name}_lane", side)
    order = [a.name + "_tile" * (a in (vector, across)) for a in traits.result_order(traits.axes)]
    schedule = schedule.reorder(*order, f"{across.name}_lane", f"{vector.name}_lane").fuse(order[0], order[1], "tiles")
    return schedule.unroll(f"{across.name}_lane").vectorize(f"{vector.name}_lane").parallel("tiles")


def _plain_order(traits: Traits, vector: Axis | None) -> Schedule:
    """One vectorized loop inside the others: elementwise work, dot products, and walks with nothing dense."""
    others = traits.result_order(axis for axis in traits.movable if axis is not vector)
    if vector is None and not traits.held:
        order = others
    else:
        # A small block within a row that is scattered to, such as a few heads, is added while that row is at hand.
        picking = next((n for n, a in enumerate(others) if a not in (*traits.free, *traits.reducing)), len(others))
        within = [axis for axis in others[picking:] if axis in traits.blocks]
        outer = [axis for axis in others if axis in traits.free and axis not in within and not traits.tracks]
        order = [*outer, *traits.held, *(axis for axis in others if axis not in outer), *([vector] if vector else [])]
    schedule = Schedule() if order == traits.axes else Schedule().reorder(*names(order))
    innermost, rows, shared = order[-1], order[0].name, _shared_axis(traits, order)
    if vector:
        schedule, rows = _pack_strided(traits, schedule, order)
        schedule = traits.prefetch(
            schedule.vectorize(vector.name), vector, rows=rows if rows != order[0].name else None
        )
        vectors = None if vector.extent is None else -(-vector.extent // traits.lanes)
        if vector in traits.reducing and (vectors is None or vectors >= 4):
            usual = 4 if vectors is None or vectors >= 32 else 2 if vectors >= 8 else 1
            if (copies := traits.choose("unroll", usual, 1, 2, 4)) > 1:
                schedule = schedule.unroll(vector.name, copies)
        schedule = traits.unroll_blocks(schedule, order[1:-1], vectors or 4)
        if _has_dots_side_by_side(traits, order, shared):
            schedule = schedule.cache(traits.stage.target.operand.name, order[-3].name if len(order) > 3 else rows)
    elif innermost in traits.movable or innermost in traits.blocks:
        schedule = traits.unroll_blocks(schedule, order[1:])
        schedule = schedule if innermost in traits.held else traits.prefetch(schedule, innermost)
    elif traits.walks_alone(innermost):
        if across_rows := _across_rows(traits, schedule, order):
            return across_rows
        schedule = _sparse_innermost(traits, schedule, innermost)
    if shared is None or not traits.choose("threads", True, False):
        return schedule
    return schedule.parallel(rows if shared is order[0] else shared.name)


def _shared_axis(traits: Traits, order: list[Axis]) -> Axis | None:
    """The loop that threads share: the outermost that runs more than once, unless its steps meet in the result."""
    shared = next((axis for axis in order if axis not in carried_axes(traits.stage) and axis.extent != 1), None)
    if shared is None or (shared is not order[0] and order[0].extent != 1):
        return None
    if shared not in traits.reducing or len(order) < 3 or order[1] not in traits.free or traits.is_walked(order[0]):
        return shared
    if not traits.is_walked(order[1]):
        return traits.choose("shared", order[1], shared)  # within each panel of columns, the rows are independent
    # A thread either searches for its own rows of the result, or needs a copy of them all. Wide rows repay a search.
    row_bytes = math.prod(axis.extent or _WIDE_ROW for axis in order[2:]) * traits.stage.term.dtype.itemsize
    is_wide = row_bytes >= _WIDE_ROW and traits.walks_alone(order[1]) and order[2] in traits.movable
    return traits.choose("shared", order[1] if is_wide else shared, order[1], shared)


def _has_dots_side_by_side(traits: Traits, order: list[Axis], shared: Axis | None) -> bool:
    """Whether a few short dot products, such as those of heads, fill neighbouring elements. They are held together."""
    if len(order) < 3 or traits.reducing != order[-1:] or traits.stage.shares_target or not order[-1].extent:
        return False
    if shared in order[-2:]:  # no temporary may enclose the parallel loop
        return False
    heads, target = order[-2], traits.stage.target
    is_small = heads in traits.blocks and heads in traits.movable and (heads.extent or 0) * order[-1].extent <= 256
    return is_small and heads.extent != 1 and not target.is_scatter and traits.steps_by_one(target, heads)


def _pack_strided(traits: Traits, schedule: Schedule, order: list[Axis]) -> tuple[Schedule, str]:
    """What each entry would gather is packed: once for each row, or once for all. Also gives the row loop's name."""
    rows, vector = order[0], order[-1]
    if traits.held[:1] != [rows] or len(traits.held) < 2 or vector.extent == 1 or not vector.coordinate.is_plain:
        return schedule, rows.name
    plain = (access for access in traits.inputs if access.operand.structure is None and not access.is_scatter)
    strided = [access for access in plain if traits.is_strided(access, vector)]
    names_read = [access.operand.name for access in traits.inputs]
    strided = [access for access in strided if names_read.count(access.operand.name) == 1]
    if not all(axis.coordinate.is_plain for axis in traits.held) or not all(t.level.is_unique for t in traits.tracks):
        return schedule, rows.name
    whole = [access for access in strided if not traits.uses(access, rows)]
    by_row = [access for access in strided if traits.space.axes_of(access).isdisjoint(traits.held[1:])]
    name = f"{rows.name}_rest" if whole else rows.name
    if whole:
        schedule = schedule.divide(rows.name, f"{rows.name}_all", name, 1)
    for access in dict.fromkeys([*whole, *by_row]):
        schedule = schedule.cache(access.operand.name, f"{rows.name}_all" if access in whole else name)
    return schedule, name


def _can_repeat(traits: Traits) -> bool:
    is_matrix = len(traits.held) == 2 and traits.held[0] in traits.free and traits.held[1] in traits.reducing
    return is_matrix and traits.walks_alone(traits.held[1]) and all(axis in traits.free for axis in traits.movable)


def _one_by_one(traits: Traits) -> Schedule:
    """Dense axes that are too short to fill a vector go outside, and the sparse operand is walked for each."""
    schedule, (rows, entries) = Schedule().reorder(*names([*traits.movable, *traits.held])), traits.held
    return _across_rows(traits, schedule, traits.held) or _sparse_innermost(traits, schedule, entries).parallel(
        rows.name
    )


def _across_rows(traits: Traits, schedule: Schedule, order: list[Axis]) -> Schedule | None:
    """Where the rows of a slice interleave, each lane of a vector takes a row."""
    (track,) = walkers(traits.space, traits.tracks, order[-1])
    rows = getattr(track.level, "slice", None)
    if not rows or len(order) != 2 or order[0] not in traits.free or order[1] not in traits.reducing:
        return None
    if traits.is_walked(order[0]) or not traits.choose("across rows", traits.target.masked_memory, True, False):
        return None
    name = order[0].name
    return (
        schedule.split(name, f"{name}_slice", f"{name}_lane", rows).vectorize(f"{name}_lane").parallel(f"{name}_slice")
    )


def _sparse_innermost(traits: Traits, schedule: Schedule, axis: Axis) -> Schedule:
    (track,) = walkers(traits.space, traits.tracks, axis)
    if track.level.is_single and not gains_by_runs(traits.stage, track):
        return schedule
    if axis in traits.reducing and not traits.inputs and traits.stage.term.dtype.kind in "iu":
        return schedule  # it only counts, which LLVM turns into a subtraction
    if axis in traits.reducing:
        is_cheap = traits.target.gathers_fast(access.dtype for access in gathered(traits.stage, axis))
        if traits.choose("gather", track.level.is_contiguous and is_cheap, track.level.is_contiguous, False):
            return schedule.vectorize(axis.name)
    elif track in traits.stage.own_tracks:
        return schedule.vectorize(axis.name) if track.level.is_contiguous else schedule
    elif not traits.reducing:
        return schedule
    return schedule if (copies := traits.choose("unroll", 4, 1, 2, 8)) == 1 else schedule.unroll(axis.name, copies)
