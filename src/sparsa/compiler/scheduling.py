"""Graph to Nest: gives each computation a schedule and a plan. Lowering then only emits what these say."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.boundary import Boundary
from sparsa.compiler.formats.format import Composite, parts_of
from sparsa.compiler.graph.nodes import Compute, ControlFlow, Graph, Node, Scan
from sparsa.compiler.graph.passes.carry_updates import with_updates_in_place
from sparsa.compiler.graph.passes.rolling import Rolled, roll
from sparsa.compiler.graph.passes.slicing import early_sizes, write_into_slices
from sparsa.compiler.graph.views import copy_into
from sparsa.compiler.notation.expressions import Access, Operand, cast, everywhere, sparse_accesses, substitute
from sparsa.compiler.notation.keep_functions import selection_of
from sparsa.compiler.notation.presence import masked, presence
from sparsa.compiler.notation.promotion import double_dtype
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.row_fusion import fuse_rows
from sparsa.compiler.schedule.nest import Loop, Stage
from sparsa.compiler.schedule.schedule import apply_steps
from sparsa.compiler.schedule.sequence import Nest, Scheduled
from sparsa.compiler.schedule.space import Space, level_coordinates, make_axis
from sparsa.compiler.schedule.stage_analysis import StageAnalysis
from sparsa.compiler.schedule.summation import scatters_single_values


@dataclass(frozen=True, eq=False)
class ScheduledFlow(Node):
    """A loop or a branch, with the steps of each of its bodies."""

    makes = ()

    node: ControlFlow
    bodies: Sequence[Sequence[Step]]

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        return self.node.operands

    @property
    def writes(self) -> tuple[Operand, ...]:
        return self.node.writes

    def describe(self) -> str:
        return self.node.describe()


Step = Nest | Node


def schedule_program(boundary: Boundary, graph: Graph, backend: Backend) -> list[Step]:
    nodes: Sequence[Node] = boundary.nodes
    given = [operand for _, operand in (*graph.inputs, *boundary.interface.received)]
    early, needed = early_sizes(graph, given), [*graph.outputs, *graph.measured]
    if backend.builds_patterns:
        nodes = roll(write_into_slices(nodes, needed, graph.destinations, early), graph)
    return _schedule_nodes(nodes, graph.outputs, backend, early)


def _schedule_nodes(
    nodes: Sequence[Node], outputs: Collection[Operand], backend: Backend, early: Collection[Size]
) -> list[Step]:
    steps: list[Step] = fuse_rows(_scheduled(nodes, backend, early), backend)
    last = {operand: step for step in steps for operand in step.operands} | dict.fromkeys(outputs)
    return [
        backend.plan_memory(step, [result for result in step.results if last.get(result, step) is step])
        if isinstance(step, Nest)
        else step
        for step in steps
    ]


def _scheduled(nodes: Sequence[Node], backend: Backend, early: Collection[Size]) -> Iterator[Scheduled | Node]:
    for node in nodes:
        backend.require(node)
        if isinstance(node, Compute):
            yield from schedule_computation(node, backend)
        elif isinstance(node, ControlFlow):
            lists = [body.nodes for body in node.bodies]
            if backend.builds_patterns and isinstance(node, Scan):
                lists = [with_updates_in_place(node)]
            bodies = [(own, body.outputs) for own, body in zip(lists, node.bodies)]
            if backend.builds_patterns and not isinstance(node, Rolled):
                bodies = [(write_into_slices(own, outputs, outputs, early), outputs) for own, outputs in bodies]
            yield ScheduledFlow(node, [_schedule_nodes(own, outputs, backend, early) for own, outputs in bodies])
        else:
            yield node


def schedule_computation(node: Compute, backend: Backend) -> Iterator[Scheduled]:
    stages = [initial_stage(node, part) for part in range(len(node.orders))]
    own = node.schedule
    schedules = tuple(backend.choose_schedule(StageAnalysis(s, backend.target)) if own is None else own for s in stages)
    plans = tuple(apply_steps(schedule, stage, backend.plan) for schedule, stage in zip(schedules, stages))
    pieces = None
    if node.result.strides != "packed" and any(p.needs_fill or p.scatters or p.privatised or p.rounds for p in plans):
        pieces = through_packed_array(node)
    elif any(map(scatters_single_values, plans)):
        pieces = in_double_precision(node, stages[0])
    if not pieces and any(plan.scatters for plan in plans) and has_epilogue(stages[0]):
        pieces = separate_epilogue(node, stages[0])
    if pieces:
        yield from (scheduled for piece in pieces for scheduled in schedule_computation(piece, backend))
    else:
        is_users, is_tuned = (own is not None and node.is_planned == planned for planned in (False, True))
        scheduled = Scheduled(stages[0], node.source, schedules, plans, is_users, is_tuned, node.carries)
        yield replace(scheduled, alone=backend.schedule_alone(node, scheduled)) if own is None else scheduled


def initial_stage(node: Compute, part: int = 0) -> Stage:
    order = node.orders[part]
    axes = tuple(make_axis(coordinate, order, node.indices) for coordinate in order)
    names = [axis.name for axis in axes]
    axes = tuple(replace(a, name=f"{a.name}_{n}x") if a.name in names[:n] else a for n, a in enumerate(axes))
    loops = tuple(Loop(axis.name, axis) for axis in axes)
    # A composite result follows each part's own order, so any other sparse operand is searched.
    led = node.result.structure if isinstance(node.result.format, Composite) else None
    return Stage(
        node.target, node.value, Space(node.indices, axes, part, led), loops, assembles=node.assembles, pads=node.pads
    )


def through_packed_array(node: Compute) -> list[Compute]:
    """A slice has gaps, so a kernel that clears or copies its result as a whole gets an array of its own."""
    packed, indices, copies = replace(node.result, strides="packed"), everywhere(node.result), Graph()
    copy_into(copies, node.result, indices, Access(packed, indices))
    (copy,) = copies.nodes
    assert isinstance(copy, Compute)
    return [replace(node, target=Access(packed, node.target.subscripts)), copy]


def has_epilogue(stage: Stage) -> bool:
    """A selection takes each total as its workspace is drained, and so has none."""
    assert stage.reduction is not None
    is_bare = stage.value in (stage.reduction, masked(presence(stage.value), stage.reduction))
    return not is_bare and selection_of(stage.value) is None


def separate_epilogue(node: Compute, stage: Stage) -> list[Compute]:
    """When partial results are folded into memory, whatever follows the reduction needs a pass of its own."""
    assert stage.reduction is not None
    total, indices = (
        Access(replace(node.result, dtype=stage.reduction.dtype), node.target.subscripts),
        node.target.indices,
    )
    orders = tuple(tuple(level_coordinates(total, indices, n)) for n in range(len(parts_of(total.operand.format))))
    first = replace(node, target=total, value=masked(node.source, stage.reduction) if node.source else stage.reduction)
    epilogue = substitute(node.value, {stage.reduction: total})
    # A mask may mention a summed index. The total has the same pattern, and does not.
    epilogue = substitute(epilogue, {a: total for a in sparse_accesses(epilogue) if not set(a.indices) <= set(indices)})
    return [first, Compute(node.target, epilogue, indices, orders, node.source)]


def in_double_precision(node: Compute, stage: Stage) -> list[Compute] | None:
    """The sum into a wider result, and then the pass that rounds it. None if there is no wider type."""
    reduction = stage.reduction
    if reduction is None or (wide := double_dtype(reduction.dtype)) == reduction.dtype:
        return None
    widened = replace(reduction, body=cast(reduction.body, wide))
    if not node.target.is_scatter:
        node = replace(node, value=substitute(node.value, {reduction: cast(widened, reduction.dtype)}))
        return separate_epilogue(node, initial_stage(node))
    total, indices = replace(node.result, dtype=wide), everywhere(node.result)
    order, rounded = level_coordinates(Access(total, indices), indices), cast(Access(total, indices), node.result.dtype)
    return [
        replace(node, target=Access(total, node.target.subscripts), value=widened),
        Compute(Access(node.result, indices), rounded, indices, (tuple(order),)),
    ]
