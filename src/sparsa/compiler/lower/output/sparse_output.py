"""Lowers a stage that builds its result's pattern: measure, scan, fill, close up.

Each task first bounds its entries by the lengths of the rows that it will read. A scan over the tasks gives
every one its starting place, they all fill, and what they wrote is moved together into arrays of the right size.
If the bounds would take too much memory, the tasks count their entries instead, and nothing has to move.
"""

from __future__ import annotations

from collections.abc import Mapping

from sparsa import heuristics
from sparsa.backends.cpu.runtime import allocator
from sparsa.compiler.formats.format import is_plain
from sparsa.compiler.formats.levels import LevelView
from sparsa.compiler.loop.loop_expressions import NULL, ONE, TRUE, ZERO, Expression, as_index, minimum
from sparsa.compiler.loop.types import INDEX, type_of
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.lower.iterate.ranges import Ranges
from sparsa.compiler.lower.output.append import Bounding, Counting, Filling, Layout
from sparsa.compiler.lower.output.compaction import Ledger, close_up
from sparsa.compiler.lower.output.selecting import CountingSelected, FillingSelected
from sparsa.compiler.lower.partitioning import choose_task_count
from sparsa.compiler.lower.prefetch import check_prefetch_rules
from sparsa.compiler.notation.expressions import Access, Operand
from sparsa.compiler.notation.keep_functions import selection_of
from sparsa.compiler.notation.presence import Both, Either
from sparsa.compiler.schedule.assembly_plan import Assembly
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.space import part_format
from sparsa.storage.handle import PartView


def assemble(frame: Frame, plan: Plan, assembly: Assembly) -> None:
    """Allocates and fills the target, and gives it its buffer."""
    builder, operand = frame.builder, plan.stage.target.operand
    levels, ranges = part_format(operand, 0).levels, Ranges(frame, plan.stage)
    compressed = [depth for depth, level in enumerate(levels) if level.stores_coordinates]
    entry_bytes = operand.dtype.itemsize + levels[compressed[-1]].index_dtype.itemsize
    layout = Layout(assembly, [ranges.extent(axis, None) for axis in assembly.axes], compressed, entry_bytes)
    if (selection := selection_of(plan.stage.value)) is None:
        _refuse_huge_broadcasts(frame, plan)
    is_one_row = selection and selection.k and len(levels) == 1  # whose entries all compete with each other
    ledger = Ledger(frame, ONE if is_one_row else choose_task_count(frame, plan), compressed)
    counting, filling = (CountingSelected, FillingSelected) if selection else (Counting, Filling)

    bounding, must_count = Bounding(frame, plan, layout, ledger), TRUE
    if bounding.is_bounded:
        with frame.kernel():
            bounding.run()
        bounding.fail_if_too_large(ledger.total(ledger.least))
        affordable = minimum(allocator.LIMIT >> 4, heuristics.MOST_BOUNDED_BYTES) // entry_bytes
        must_count = ledger.total(ledger.counts[compressed[-1]]) > affordable
    with builder.when(must_count), frame.kernel():
        counting(frame, plan, layout, ledger).run()

    room = _allocate(frame, operand, layout, ledger.scan(ledger.starts))
    with frame.kernel():
        check_prefetch_rules(frame, plan)
        filling(frame, plan, layout, ledger, room).run()
    frame.buffers[operand] = close_up(frame, ledger, room, may_have_gaps=bounding.is_bounded or bool(selection))
    frame.release(ledger.table)


def _allocate(frame: Frame, operand: Operand, layout: Layout, totals: Mapping[int, Expression]) -> Buffer:
    # The values come first: they are the largest array, and so the likeliest to be refused.
    last = layout.compressed[-1]
    values = frame.allocate(type_of(operand.dtype), [totals[last], *layout.extents[last + 1 :]], operand.name)
    views, parents = [], as_index(1)
    for depth, (level, extent) in enumerate(zip(part_format(operand, 0).levels, layout.extents)):
        size = frame.builder.let(totals[depth] if depth in totals else parents * extent, "size")
        offsets = frame.allocate(INDEX, [parents + 1], "offsets") if depth in totals else NULL
        coordinates = frame.allocate(type_of(level.index_dtype), [size], "coordinates") if depth in totals else NULL
        views.append(LevelView(size, ZERO, offsets, NULL, coordinates, extent))
        parents = size
    return Buffer(values, (), (PartView(tuple(views), {}),))


def _refuse_huge_broadcasts(frame: Frame, plan: Plan) -> None:
    """An outer product or a broadcast has a size that is known without counting, which could take years."""
    stage, formula = plan.stage, plan.stage.formula
    for term in () if stage.reduction else formula.terms if isinstance(formula, Either) else (formula,):
        factors = term.terms if isinstance(term, Both) else (term,)
        operands = [f for f in factors if isinstance(f, Access) and is_plain(f.operand.format)]
        used = [index for access in operands for index in access.indices]
        spread = [frame.size(index.extent) for index in stage.target.indices if index not in used]
        if len(operands) == len(factors) and len(set(used)) == len(used) and len(operands) + len(spread) > 1:
            least = [*(frame.value_count(access.operand) for access in operands), *spread]
            frame.release(frame.allocate(type_of(stage.target.dtype), least, "least"))
