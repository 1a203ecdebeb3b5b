"""The rule for a sparse matrix that is stored in panels of its columns, times a dense one.

A task packs one tile of the dense rows that a panel names, where they stay in the nearest cache, and runs a block of
the sparse rows over them. It holds the block's totals until the last panel, and so writes each once, with its epilogue.
"""

from __future__ import annotations

from sparsa import heuristics
from sparsa.compiler.formats.levels import Compressed
from sparsa.compiler.schedule.intrinsics import GATHERED_DOT
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.compiler.schedule.stage_analysis import StageAnalysis


def panel_tiles(analysis: StageAnalysis) -> Schedule | None:
    stage, target = analysis.stage, analysis.target
    if len(analysis.held) != 3 or len(analysis.movable) != 1 or stage.own_iterators or stage.shares_target:
        return None
    (panels, rows, terms), (vector,) = analysis.held, analysis.movable
    levels = [type(iterator.level) for iterator in analysis.iterators if iterator.is_sparse]
    if analysis.reducing != [panels, terms] or analysis.free != [a for a in analysis.axes if a in (rows, vector)]:
        return None
    if levels != [Compressed] or not analysis.iterates_alone(terms) or analysis.is_iterated(panels):
        return None
    read = [access for access in analysis.inputs if analysis.uses(access, vector)]
    is_plain = rows.coordinate.is_plain and vector.coordinate.is_plain and not stage.target.is_scatter
    is_shared = all(a.operand.structure is None and not (a.is_scatter or analysis.uses(a, rows)) for a in read)
    if not (is_plain and is_shared and read and 0 < (terms.coordinate.modulus or 0) <= heuristics.LONGEST_PANEL):
        return None
    turns = analysis.is_strided(stage.target, vector)
    has_dot = target.has_mixed_dots and GATHERED_DOT.fits(stage, terms, vector)
    # Otherwise each panel adds to the result itself, which spares a very sparse matrix the packing for each block.
    pays = turns or has_dot or bool(rows.extent and panels.extent) or stage.value is not stage.reduction
    if not analysis.choose("hold", pays, True, False):
        return None
    usual = heuristics.TRANSPOSED_PANEL_ROWS if turns else heuristics.PANEL_ROWS
    height = analysis.choose("block", usual, usual // 2, 2 * usual)
    if rows.extent:  # an even number of equal blocks, each of whole vectors
        blocks = 2 * -(-rows.extent // (2 * height))
        height = -(-rows.extent // (blocks * analysis.lanes)) * analysis.lanes
    width = analysis.choose("tile", *(vectors * analysis.lanes for vectors in (4, 8)))
    block, row, tile, lane = f"{rows.name}_block", f"{rows.name}_row", f"{vector.name}_tile", f"{vector.name}_lane"
    schedule = Schedule().split(rows.name, block, row, height).split(vector.name, tile, lane, width)
    schedule = schedule.reorder(block, tile, panels.name, row, terms.name, lane).fuse(block, tile, "tiles")
    for name in dict.fromkeys(access.operand.name for access in read):
        schedule = schedule.cache(name, panels.name)
    schedule = schedule.cache(stage.target.operand.name, "tiles").parallel("tiles")
    if has_dot:
        return schedule.tensorize(terms.name, GATHERED_DOT.name)
    copies = analysis.choose("unroll", 1, 2)
    return (schedule if copies == 1 else schedule.unroll(terms.name, copies)).vectorize(lane)
