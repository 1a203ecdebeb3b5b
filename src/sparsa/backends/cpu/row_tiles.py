"""The rule for a reduction with a dense axis in its result: a run of that axis stays in registers."""

from __future__ import annotations

import math

from sparsa import heuristics
from sparsa.backends.cpu.product_tiles import reuses_every_load
from sparsa.compiler.notation.expressions import Access
from sparsa.compiler.notation.presence import deciding_indices
from sparsa.compiler.schedule.intrinsics import INTRINSICS, DotProduct
from sparsa.compiler.schedule.provenance import Axis
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.compiler.schedule.stage_analysis import StageAnalysis, names


def row_tiles(analysis: StageAnalysis, vector: Axis) -> Schedule | None:
    """None if the innermost loops scatter, so that there is nothing to hold."""
    stage, name = analysis.stage, vector.name
    others = [*analysis.held, *analysis.result_order(axis for axis in analysis.movable if axis is not vector)]
    if schedule := _large_blocks(analysis, vector, others):
        return schedule
    blocks = [axis for axis in others if axis in analysis.blocks and axis in analysis.free]
    if not analysis.held:  # a result that fits the registers is held whole, so that a long sum reads each row once
        is_small = math.prod(axis.extent or 2**31 for axis in analysis.free) <= 8 * analysis.lanes
        is_long = any(axis.extent is None or axis.extent > heuristics.LARGEST_TILE for axis in analysis.reducing)
        blocks = blocks if is_small and is_long else []
        others = [*(axis for axis in others if axis not in blocks), *blocks]
    outer = [axis for axis in others if axis not in blocks and _is_outer(analysis, axis)]
    inner = [axis for axis in others if axis not in outer]
    scatters = any(axis not in analysis.reducing and axis not in blocks for axis in inner)
    dot = _dot_product(analysis, vector, inner)
    read = [a for a in analysis.inputs if a.operand.structure is None and analysis.uses(a, vector)]
    packed = [access for access in read if dot or analysis.is_strided(access, vector)] if analysis.held else []
    turns = bool(analysis.held) and analysis.is_strided(stage.target, vector)
    if scatters and not (packed or turns):
        return None
    reused = [access for access in read if not any(analysis.uses(access, a) for a in outer if a in analysis.free)]
    is_long = any(
        vector in analysis.space.axes_of(*deciding_indices(a)) for a in analysis.inputs if a.operand.is_sparse
    )
    # With the tiles outermost, each slice of an operand is reused by all the rows, and can be packed first.
    tiles_first = (
        bool(packed)
        or scatters
        or bool(analysis.held and reused and not is_long and analysis.choose("tiles first", False, True))
    )
    if tiles_first and not packed and analysis.choose("pack", not scatters, False):
        packed = reused
    rows = math.prod(axis.extent or 1 for axis in blocks)
    if is_long and not vector.extent:
        # Each step of the reduction reads another long run, such as a diagonal. Memory streams only long pieces.
        tile, tiles = analysis.choose("run", heuristics.STREAMED_TILE, 4 * analysis.lanes, 8 * analysis.lanes), None
    else:
        tile, tiles = _tile_width(analysis, vector, rows, dot.lanes if dot else analysis.lanes, narrow=tiles_first)
    tile_outer, tile_inner = f"{name}_tile", f"{name}_lane"
    schedule, loops = Schedule().split(name, tile_outer, tile_inner, tile), names(outer)
    inside = [*names(inner[:-1]), tile_inner, inner[-1].name] if dot else [*names(inner), tile_inner]
    holder = tile_outer if scatters and all(a in analysis.reducing or a in analysis.free for a in others) else None
    if tiles_first and turns and not scatters and not blocks and outer and _can_turn(analysis, outer[-1]):
        # Several rows are held and then written together, so that they can be transposed in registers.
        holder = f"{loops[-1]}_tile"
        schedule = schedule.split(loops[-1], holder, f"{loops[-1]}_row", min(analysis.lanes, tile, 8))
        loops, inside = [*loops[:-1], holder], [f"{loops[-1]}_row", *inside]
    shared = next((loop for loop, axis in zip(loops, outer) if axis in analysis.free), None)
    if tiles_first:
        schedule, shared = _tiles_first(
            analysis, schedule, vector, [*loops, *inside], None if scatters else shared, packed, tile
        )
        holder = f"{holder}_rest" if shared == f"{holder}_part" else holder
    else:
        schedule = analysis.prefetch(schedule.reorder(*loops, tile_outer, *inside), vector)
        shared = shared or (tile_outer if tiles != 1 else inner[0].name)
        if tiles is not None and 1 < tiles <= 4 and (vector.extent or 0) % tile and shared != tile_outer:
            schedule = schedule.unroll(tile_outer)  # so that the last, shorter tile has constant masks
    if tiles_first and not packed and not scatters:
        schedule = analysis.prefetch(schedule, vector, tile)
    if holder and not (stage.own_iterators or stage.shares_target):
        schedule = schedule.cache(stage.target.operand.name, holder)
    schedule = schedule.tensorize(tile_inner, dot.name) if dot else schedule.vectorize(tile_inner)
    schedule = analysis.unroll_blocks(schedule, inner[:-1] if dot else inner, tile // analysis.lanes or 1)
    totals = rows * -(-tile // analysis.lanes)
    if (
        inner
        and totals <= 4
        and not (dot or scatters)
        and analysis.iterates_alone(inner[0])
        and set(inner[1:]) <= set(analysis.movable)
    ):
        # So few totals would each wait for their last addition. Operands are packed for long rows, which repay more.
        usual = 4 if totals == 1 else 2 if packed and totals == 2 else 1
        if (copies := analysis.choose("unroll", usual, 1, 2, *[4] * (totals <= 2))) > 1:
            schedule = schedule.unroll(inner[0].name, copies)
    return schedule.parallel(shared)


def _large_blocks(analysis: StageAnalysis, vector: Axis, others: list[Axis]) -> Schedule | None:
    """A dense block is a small dense product. If it is too tall to hold whole, a few of its rows share each load."""
    inside = [axis for axis in others if axis in analysis.movable and axis.extent]
    if all(axis.coordinate.is_plain for axis in inside):  # the rows of a tile share loads, and heads do not
        inside = [axis for axis in inside if axis in analysis.reducing or reuses_every_load(analysis, axis, vector)]
    else:
        inside = [axis for axis in inside if not axis.coordinate.is_plain]
    rows = next(
        (axis for axis in inside if axis in analysis.free and (axis.extent or 0) >= 2 * heuristics.BLOCK_TILE_ROWS),
        None,
    )
    terms = [axis for axis in others if axis in analysis.reducing]
    outer = [axis for axis in others if axis is not rows and axis not in terms]
    if rows is None or not analysis.held or analysis.held[0] not in analysis.free or not vector.coordinate.is_plain:
        return None
    is_product = any(axis in terms and (axis.extent or 0) > heuristics.BLOCK_TILE_ROWS for axis in inside)
    is_in_order = all(axis in analysis.free and _is_outer(analysis, axis) for axis in outer)
    is_in_order &= not any(_is_outer(analysis, axis) for axis in terms)
    is_strided = any(analysis.is_strided(access, vector) for access in (*analysis.inputs, analysis.stage.target))
    if (
        not (is_product and is_in_order)
        or is_strided
        or (analysis.stage.own_iterators and not rows.coordinate.is_plain)
    ):
        return None
    height = analysis.choose("rows", heuristics.BLOCK_TILE_ROWS, 2, 8)
    width = _tile_width(analysis, vector, height, analysis.lanes, narrow=False)[0]
    bands, row, tiles, lane = f"{rows.name}_band", f"{rows.name}_row", f"{vector.name}_tile", f"{vector.name}_lane"
    schedule = Schedule().split(rows.name, bands, row, height).split(vector.name, tiles, lane, width)
    schedule = schedule.reorder(*names(outer), tiles, bands, *names(terms), row, lane)
    return schedule.unroll(row).vectorize(lane).parallel(outer[0].name)


def _is_outer(analysis: StageAnalysis, axis: Axis) -> bool:
    """Whether the tile is written within its loop. A dense summed axis above the result's cuts it into panels."""
    if axis in analysis.movable:
        return axis not in analysis.reducing
    place = analysis.held.index(axis)
    if any(earlier in analysis.reducing and analysis.is_iterated(earlier) for earlier in analysis.held[: place + 1]):
        return False
    later = analysis.held[place:]
    rows = next((number for number, a in enumerate(later) if a not in analysis.reducing), None)
    if not any(earlier in analysis.reducing for earlier in analysis.held[: place + 1]):
        return True
    return rows is not None and any(a in analysis.reducing for a in later[rows:])


def _can_turn(analysis: StageAnalysis, axis: Axis) -> bool:
    is_dense = axis in analysis.free and not analysis.is_iterated(axis)
    return is_dense and analysis.steps_by_one(analysis.stage.target, axis) and not analysis.stage.shares_target


def _dot_product(analysis: StageAnalysis, vector: Axis, inner: list[Axis]) -> DotProduct | None:
    """The intrinsic whose terms are the last, dense level of a sparse operand, if there is one."""
    last = inner[-1] if analysis.held and inner else None
    if last is None or last not in analysis.movable or last not in analysis.reducing or not vector.coordinate.is_plain:
        return None
    for dot in INTRINSICS.values():
        if isinstance(dot, DotProduct) and dot.depth == last.coordinate.modulus and dot.factors(analysis.stage):
            operands = dot.operands(analysis.stage, vector)
            if operands and isinstance(operands.vector, Access) and operands.vector.operand.structure is None:
                if analysis.uses(operands.vector, last) and dot.is_laid_out(analysis.stage, operands.broadcast, [last]):
                    return dot if (vector.extent or dot.lanes) >= dot.lanes else None
    return None


def _tiles_first(
    analysis: StageAnalysis,
    schedule: Schedule,
    vector: Axis,
    loops: list[str],
    rows: str | None,
    packed: list[Access],
    tile: int,
) -> tuple[Schedule, str]:
    """Threads share the rows of one packed slice; or each packs its own, for its tiles or for its part of the rows.

    Its own is packed a panel at a time, if there are panels, and so is still in the nearest cache when it is read.
    """
    tiles = f"{vector.name}_tile"
    schedule, panels = schedule.reorder(tiles, *loops), loops[: loops.index(rows)] if rows else []
    has_parts = packed and rows and analysis.threads > 1
    usual = (
        rows if rows and (vector.extent is not None or analysis.is_strided(analysis.stage.target, vector)) else tiles
    )
    if has_parts and usual == rows and vector.extent:  # a slice that another core packed is slow to reach
        usual = "parts"
    shared = analysis.choose("shared", usual, tiles, rows or tiles, *(["parts"] if has_parts else []))
    if shared == "parts" and rows:
        shared = f"{rows}_part"
        schedule = schedule.divide(rows, shared, f"{rows}_rest", analysis.threads).reorder(shared, tiles, *panels)
    at = panels[-1] if panels and shared != rows else tiles
    for operand in dict.fromkeys(access.operand.name for access in packed):
        schedule = schedule.cache(operand, at)
    return schedule, shared


def _tile_width(analysis: StageAnalysis, vector: Axis, rows: int, lanes: int, narrow: bool) -> tuple[int, int | None]:
    """The width of a register tile, and how many there are if that is known."""
    most = max(1, (analysis.target.vector_registers - 3) // rows * analysis.lanes // lanes)
    usual = 1 << min(most, 8 if not narrow else 2 if vector.extent is None else 4).bit_length() - 1
    others = [vectors * lanes for vectors in (1, 2, 4, 8, 16) if vectors <= min(most, 16 if vector.extent else 4)]
    if vector.extent is None:
        return analysis.choose(
            "tile", usual * lanes, *others, *([lanes // 2] if lanes == analysis.lanes > 2 else [])
        ), None
    vectors = max(1, -(-vector.extent // lanes))
    tiles = -(-vectors // (usual if narrow or (vectors > most and vectors % usual == 0) else most))
    tile = analysis.choose(
        "tile", -(-vectors // tiles) * lanes, *(width for width in others if width <= vectors * lanes)
    )
    return tile, max(1, -(-vector.extent // tile))
