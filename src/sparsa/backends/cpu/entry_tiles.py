"""The rule for a list of pairs, such as a stencil's neighbours, each of which is a row of a small dense product."""

from __future__ import annotations

from sparsa.backends.cpu.product_tiles import reuses_every_load
from sparsa.compiler.schedule.legality import paired_level
from sparsa.compiler.schedule.provenance import Axis
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.compiler.schedule.stage_analysis import StageAnalysis, names


def entry_tiles(analysis: StageAnalysis) -> Schedule | None:
    """The register tile has several pairs as its rows, or else the pairs are the terms of its sum."""
    if len(analysis.held) < 3 or not analysis.reducing or analysis.stage.target.operand.structure:
        return None
    *outer, entries, partner = analysis.held
    if not (analysis.iterates_alone(entries) and (paired := paired_level(analysis.stage, entries))):
        return None
    free = analysis.result_order(axis for axis in analysis.movable if axis in analysis.free)
    terms = [axis for axis in analysis.movable if axis in analysis.reducing]
    if not free or analysis.stage.target.is_scatter:
        return None
    columns, loops = free[-1], names(outer)
    height, width = _shape(analysis, columns)
    tiles, lane = f"{columns.name}_tile", f"{columns.name}_lane"
    pair, tile, row = (f"{partner.name}_{part}" for part in ("pair", "tile", "row"))
    cached: list[tuple[str, str]] = []
    if entries in analysis.reducing and partner in analysis.reducing:
        rows = next((axis for axis in reversed(free[:-1]) if reuses_every_load(analysis, axis, columns)), None)
        if rows is None:
            return None
        tile, row = f"{rows.name}_tile", f"{rows.name}_row"
        schedule = Schedule().split(rows.name, tile, row, _even(rows.extent, height))
        others = names(axis for axis in free[:-1] if axis is not rows)
        order = [*others, tile, tiles, entries.name, partner.name, *names(terms), row]
    else:
        panels = [access for access in analysis.inputs if analysis.uses(access, columns)]
        if not terms or any(analysis.uses(access, axis) for access in panels for axis in (entries, partner)):
            return None
        schedule = Schedule().pos(entries.name, pair, paired.operand.name).split(pair, tile, row, height)
        order = [tile, *names(free[:-1]), tiles, *names(terms), row, partner.name]
        cached = [(analysis.stage.target.operand.name, tiles), *((a.operand.name, loops[-1]) for a in panels)]
    schedule = schedule.split(columns.name, tiles, lane, width).reorder(*loops, *order, lane)
    for name, loop in dict.fromkeys(cached):
        schedule = schedule.cache(name, loop)
    return schedule.unroll(row).vectorize(lane).parallel(outer[0].name)


def _shape(analysis: StageAnalysis, columns: Axis) -> tuple[int, int]:
    """Each row has an address of its own, so a tile is no taller than there are registers for those."""
    registers, lanes = analysis.target.vector_registers, analysis.lanes
    vectors = min(-(-(columns.extent or 2**31) // lanes), analysis.choose("vectors", 2, 1, 3, 4))
    tallest = min(8, (registers - vectors - 1) // vectors)
    return analysis.choose("rows", tallest, min(4, tallest)), vectors * lanes


def _even(extent: int | None, height: int) -> int:
    """The least height that needs no more tiles."""
    return height if not extent else -(-extent // -(-extent // height))
