"""The rule for a sparse matrix whose blocks of rows are stored in panels of columns, times a dense one.

A task packs one tile of the dense rows that a panel names, where they stay in the nearest cache, and runs the block's
sparse rows over them. It holds the block's totals until the last panel, and so writes each once, with its epilogue.
"""

from __future__ import annotations

from sparsa import heuristics
from sparsa.compiler.formats.coordinates import Base
from sparsa.compiler.formats.levels import Compressed
from sparsa.compiler.schedule.intrinsics import GATHERED_DOT
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.compiler.schedule.stage_analysis import StageAnalysis, names


def panel_tiles(analysis: StageAnalysis) -> Schedule | None:
    if not _is_in_panels(analysis):
        return None
    stage, (blocks, panels, rows, terms), (vector,) = analysis.stage, analysis.held, analysis.movable
    read = [access for access in analysis.inputs if analysis.uses(access, vector)]
    if not read or any(a.operand.structure or a.is_scatter or analysis.uses(a, rows) for a in read):
        return None
    tile, lane = f"{vector.name}_tile", f"{vector.name}_lane"
    width = analysis.choose("vectors", 4, 8) * analysis.lanes
    schedule = Schedule().split(vector.name, tile, lane, width)
    schedule = schedule.reorder(blocks.name, tile, *names([panels, rows, terms]), lane).fuse(blocks.name, tile, "tiles")
    for name in dict.fromkeys(access.operand.name for access in read):
        schedule = schedule.cache(name, panels.name)
    schedule = schedule.cache(stage.target.operand.name, "tiles").parallel("tiles")
    is_whole = min(width, vector.extent or width) % GATHERED_DOT.lanes == 0
    if is_whole and analysis.target.has_mixed_dots and GATHERED_DOT.fits(stage, terms, vector):
        return schedule.tensorize(terms.name, GATHERED_DOT.name)
    return schedule.vectorize(lane)


def _is_in_panels(analysis: StageAnalysis) -> bool:
    """Whether it sums along j of (i // a, j // b, i % a, j % b: compressed), with one more dense axis."""
    stage = analysis.stage
    if len(analysis.held) != 4 or len(analysis.movable) != 1 or stage.target.is_scatter or stage.own_iterators:
        return False
    (blocks, panels, rows, terms), (vector,) = analysis.held, analysis.movable
    levels = [type(iterator.level) for iterator in analysis.iterators if iterator.is_sparse]
    if stage.shares_target or levels != [Compressed] or not analysis.iterates_alone(terms):
        return False
    are_digits = all(
        high.base == low.base == Base(low.base.dimension) and 0 < (low.modulus or 0) <= heuristics.LONGEST_PANEL
        for high, low in ((blocks.coordinate, rows.coordinate), (panels.coordinate, terms.coordinate))
    )
    return are_digits and vector.coordinate.is_plain and analysis.reducing == [panels, terms]
