"""Row fusion: joins the stages that can share a loop over rows into one Nest, for any backend."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from sparsa import heuristics
from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.graph.nodes import Node
from sparsa.compiler.notation.expressions import Index, accesses
from sparsa.compiler.schedule.sequence import Nest, Scheduled, row_dimension

T = TypeVar("T", bound=Node)


def fuse_rows(steps: Iterable[Scheduled | T], backend: Backend) -> list[Nest | T]:
    """A step that does not depend on the open group runs before it, so that the group can go on growing."""
    fused: list[Nest | T] = []
    group: Sequence[Scheduled] = ()
    for step in steps:
        if group and isinstance(step, Scheduled) and (joined := _joined(group, step, backend)):
            group = joined
            continue
        waits = any(member.result in step.operands for member in group) or (isinstance(step, Node) and step.writes)
        if waits or (isinstance(step, Scheduled) and row_index(step, backend) and not _is_open(group, backend)):
            fused += _nests(group)
            group = ()
            # A new pattern is never held back, since later sizes may come from it.
            if isinstance(step, Scheduled) and not step.initial.assembles:
                group = (step,)
                continue
        fused += _nests((step,)) if isinstance(step, Scheduled) else (step,)
    return [*fused, *_nests(group)]


def _nests(group: Sequence[Scheduled]) -> Sequence[Nest]:
    return group[0].alone if len(group) == 1 and group[0].alone else [Nest(tuple(group))] * bool(group)


def _is_open(group: Sequence[Scheduled], backend: Backend) -> bool:
    """Whether a group holds values on a pattern, which are worth keeping it open for."""
    return any(member.source and row_index(member, backend) for member in group) and not _ends_online_fold(group)


def _ends_online_fold(group: Sequence[Scheduled]) -> bool:
    """Whether it has carries, and every total that they carry. Any further work on a pattern needs whole rows."""
    carried = {member.carries for member in group if member.carries}
    return bool(carried) and carried <= {member.result for member in group}


def row_index(stage: Scheduled, backend: Backend) -> Index | None:
    """The index of the result's rows, if the outermost loop shares them out and writes each exactly once."""
    plan, dimension = stage.plans[0], row_dimension(stage.result)
    if len(stage.plans) > 1 or stage.is_users or plan.assembly or plan.needs_fill or dimension is None:
        return None
    row, axis = plan.stage.target.indices[dimension], backend.shared_axis(plan)
    # A loop over permuted rows would reach a block of other rows than its neighbours do.
    return row if axis and {axis} == plan.stage.space.axes_of(row) and axis.coordinate.is_plain else None


def _joined(group: Sequence[Scheduled], stage: Scheduled, backend: Backend) -> Sequence[Scheduled] | None:
    """The longer group, if the stage reads its results or shares its pattern, and reads them only in its own row."""
    row, first_row = row_index(stage, backend), row_index(group[0], backend)
    if row is None or first_row is None or row.extent.root is not first_row.extent.root:
        return None
    made = {member.result for member in group}
    reads = [
        access for access in accesses(stage.initial.value, *stage.initial.target.subscripts) if access.operand in made
    ]
    is_aligned = all(access.subscripts[row_dimension(access.operand) or 0] is row for access in reads)
    shares_pattern = any(m.source and stage.source and m.source.operand is stage.source.operand for m in group)
    if (stage.structures or stage.carries) and _ends_online_fold(group):
        return None
    if is_aligned and (reads or shares_pattern or stage.carries) and len(group) < heuristics.MOST_FUSED_STAGES:
        return backend.share_rows([*group, stage])
    return None
