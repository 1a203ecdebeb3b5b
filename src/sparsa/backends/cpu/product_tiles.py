"""The rule for dense products, after Goto and van de Geijn: a register tile, fed from a panel that fits the cache."""

from __future__ import annotations

from sparsa import heuristics
from sparsa.compiler.notation.expressions import Access
from sparsa.compiler.schedule.intrinsics import INTRINSICS, DotProduct
from sparsa.compiler.schedule.provenance import Axis
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.compiler.schedule.stage_analysis import StageAnalysis, names


def product_tiles(analysis: StageAnalysis) -> Schedule | None:
    if analysis.held or not analysis.reducing or len(analysis.free) + len(analysis.reducing) < len(analysis.axes):
        return None
    free = [axis for axis in analysis.result_order(analysis.free) if analysis.merit(axis) > -20]
    if not free:
        return None
    columns = free[-1]
    rows = next((axis for axis in reversed(free[:-1]) if reuses_every_load(analysis, axis, columns)), None)
    dot = analysis.choose("intrinsic", *_dot_products(analysis, columns, needs_layout=rows is None), None)
    return _tiles(analysis, rows, columns, dot) if rows or dot else None


def reuses_every_load(analysis: StageAnalysis, rows: Axis, columns: Axis) -> bool:
    kinds = {(analysis.uses(access, rows), analysis.uses(access, columns)) for access in analysis.inputs}
    return (True, True) not in kinds and (True, False) in kinds and (False, True) in kinds


def _dot_products(analysis: StageAnalysis, columns: Axis, needs_layout: bool) -> list[DotProduct]:
    """The intrinsics that fit, the likeliest first. With no rows to reuse it, packing an operand cannot pay."""
    stage, depth, found = analysis.stage, analysis.reducing[-1], {}
    for dot in INTRINSICS.values():
        if isinstance(dot, DotProduct) and dot.factors(stage) and (operands := dot.operands(stage, columns)):
            if all(isinstance(factor, Access) and analysis.uses(factor, depth) for factor in operands):
                is_ready = dot.is_laid_out(stage, operands.vector, [columns, depth])
                fits = (depth.extent or dot.depth) >= dot.depth and (columns.extent or dot.lanes) >= dot.lanes
                if fits and (is_ready or not needs_layout) and not stage.target.is_scatter:
                    found[dot] = not is_ready, (dot.depth == 4) != analysis.target.has_byte_dots
    return sorted(found, key=found.__getitem__)


def _tile_shape(analysis: StageAnalysis, rows: Axis | None, columns: Axis, dot: DotProduct | None) -> tuple[int, int]:
    registers, lanes = analysis.target.vector_registers, dot.lanes if dot else analysis.lanes
    each = -(-lanes // analysis.lanes)  # registers for one vector
    usual = max(1, (8 if rows is None else 2 if registers <= 16 else 4) // each)
    options = [vectors for vectors in (usual, 1, 2, 3, 4, 6, 8) if vectors * each <= registers // 2]
    if columns.extent is not None:  # a narrower result has one tile of just its width
        options = [
            min(vectors, max(columns.extent // lanes, 1) if dot else -(-columns.extent // lanes)) for vectors in options
        ]
    vectors = analysis.choose("vectors", *options)
    # Bytes that are widened on the way in take twice the registers.
    loaded = vectors * each * (2 if dot and dot.depth == 4 and not analysis.target.has_byte_dots else 1)
    shifted = bool(dot and analysis.target.has_only_signed_dots)
    tallest = (
        max(1, min(heuristics.MOST_TILE_ROWS, (registers - loaded - 2) // (vectors * each) - shifted)) if rows else 1
    )
    return analysis.choose("rows", tallest, *(height for height in (8, 4, 1) if height <= tallest)), vectors * lanes


def _tiles(analysis: StageAnalysis, rows: Axis | None, columns: Axis, dot: DotProduct | None) -> Schedule:
    stage, (*slower, depth) = analysis.stage, analysis.reducing
    height, width = _tile_shape(analysis, rows, columns, dot)
    n, k, steps = columns.name, depth.name, depth.name
    panels = [access for access in analysis.inputs if analysis.uses(access, columns) and analysis.uses(access, depth)]
    if dot:
        packed = [access for access in panels if not dot.is_laid_out(stage, access, [columns, depth])]
    elif all(analysis.steps_by_one(access, columns) for access in panels):
        is_blocked = all(access.operand.structure for access in panels)
        packed = panels if analysis.choose("pack", not is_blocked, False) else []
    else:
        packed = panels
    step_bytes = (
        width * (max(access.dtype.itemsize for access in panels) * dot.depth if dot else stage.term.dtype.itemsize)
        if panels
        else width
    )
    tiles = analysis.choose(
        "panel", max(1, analysis.target.cache_bytes // 2 // step_bytes // heuristics.PANEL_DEPTH), 1
    )
    schedule = (
        Schedule().split(n, f"{n}_tiles", f"{n}_lane", width).split(f"{n}_tiles", f"{n}_block", f"{n}_tile", tiles)
    )
    if dot:
        schedule, steps = schedule.split(k, f"{k}_steps", f"{k}_term", dot.depth), f"{k}_steps"
    block = height * heuristics.ROW_TILES_PER_BLOCK, width * tiles
    is_small = not dot and _has_few_blocks(analysis, rows, columns, block)
    shares_terms = is_small and analysis.choose("share terms", True, False)
    schedule = schedule.split(
        steps, f"{k}_block", f"{k}_step", heuristics.SHARED_PANEL_DEPTH if shares_terms else heuristics.PANEL_DEPTH
    )
    m_block = m_tile = m_row = list[str]()
    if rows:
        m = rows.name
        m_block, m_tile, m_row = [f"{m}_block"], [f"{m}_tile"], [f"{m}_row"]
        schedule = schedule.split(m, f"{m}_tiles", f"{m}_row", height)
        schedule = schedule.split(f"{m}_tiles", f"{m}_block", f"{m}_tile", heuristics.ROW_TILES_PER_BLOCK)
    blocks = [*names(axis for axis in analysis.result_order(analysis.free) if axis not in (rows, columns)), *m_block]
    outer = [*blocks, f"{n}_block", f"{k}_block"]
    schedule = schedule.reorder(
        *(*([outer[-1], *outer[:-1]] if shares_terms else outer), *m_tile, f"{n}_tile"),
        *(*names(slower), f"{k}_step", *m_row, f"{n}_lane", *([f"{k}_term"] if dot else [])),
    )
    # A factor that must be widened, or gathered, before it is broadcast is prepared once for all the columns.
    shared = [a for a in analysis.inputs if dot and a not in panels and not _can_broadcast(analysis, dot, a, depth)]
    parallel = f"{k}_block" if shares_terms else f"{n}_block"
    for name in reversed([] if shared or shares_terms else blocks):
        schedule, parallel = schedule.fuse(name, parallel, f"{name}_and_{parallel}"), f"{name}_and_{parallel}"
    for name in dict.fromkeys(access.operand.name for access in shared):
        schedule = schedule.cache(name, blocks[-1] if blocks else f"{k}_block")
    for name in dict.fromkeys(access.operand.name for access in packed):
        schedule = schedule.cache(name, f"{n}_block" if shares_terms else f"{k}_block")
    for name in m_row:
        schedule = schedule.unroll(name)
    return (schedule.tensorize(f"{n}_lane", dot.name) if dot else schedule.vectorize(f"{n}_lane")).parallel(parallel)


def _has_few_blocks(analysis: StageAnalysis, rows: Axis | None, columns: Axis, block: tuple[int, int]) -> bool:
    """Whether only its terms could keep the threads busy, as in the gradient of a layer's weights."""
    is_open = len(analysis.axes) == 3 and len(analysis.reducing) == 1 and analysis.reducing[0].extent is None
    if not (is_open and rows and rows.extent and columns.extent):
        return False
    return -(-rows.extent // block[0]) * -(-columns.extent // block[1]) <= heuristics.FEW_BLOCKS


def _can_broadcast(analysis: StageAnalysis, dot: DotProduct, access: Access, depth: Axis) -> bool:
    return dot.is_laid_out(analysis.stage, access, [depth]) and access.dtype.itemsize * dot.depth == 4
