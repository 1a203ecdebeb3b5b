"""Turns a run of nodes into scheduled kernels, and groups those that share a row loop."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from sparsa.backends.llvm.target import Target
from sparsa.compiler.formats.format import Composite, parts_of
from sparsa.compiler.graph.graph_printer import format_node
from sparsa.compiler.graph.nodes import (
    BoundsCheck,
    Compute,
    Convert,
    CustomOp,
    HostCallback,
    Node,
    Scan,
    View,
    writes_in_place,
)
from sparsa.compiler.graph.views import everywhere
from sparsa.compiler.lower.bounds_checks import RangeCheck
from sparsa.compiler.lower.entry_point import Alias, Custom, Kernel, Launch, Result
from sparsa.compiler.lower.exports import Callback
from sparsa.compiler.lower.scan_loop import Repeat
from sparsa.compiler.notation.expressions import Access, Index, Operand, accesses, cast, sparse_accesses, substitute
from sparsa.compiler.notation.presence import masked, presence
from sparsa.compiler.notation.promotion import double_dtype
from sparsa.compiler.schedule.defaults import default_schedule, flat_schedule
from sparsa.compiler.schedule.nest import Loop, Stage
from sparsa.compiler.schedule.schedule import apply_schedule
from sparsa.compiler.schedule.space import Space, level_coordinates, make_axis, part_format
from sparsa.compiler.schedule.summation import scatters_single_values

_MOST_FUSED = 32  # stages in one kernel; the blocks of more would not stay in the cache together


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


def plan_launches(nodes: Sequence[Node], outputs: Collection[Operand], target: Target) -> list[Launch]:
    launches: list[Launch] = []
    group: list[Result] = []
    for step in _scheduled(nodes, target):
        made = {result.operand for result in group}
        waits = made & step.reads or (isinstance(step, Custom | Repeat) and step.is_ordered)
        if isinstance(step, Result) and 0 < len(group) < _MOST_FUSED and _joins(group, step):
            group.append(step)
        elif not waits and not (isinstance(step, Result) and _row_index(step) and not _is_open(group)):
            launches.append(Kernel((step,)) if isinstance(step, Result) else step)  # it can run before the group
        else:
            launches += [Kernel(tuple(group))] * bool(group)
            # A new pattern is never held back, since later sizes may come from it.
            group = [step] if isinstance(step, Result) and not step.plans[0].assembly else []
            launches += [] if group else [Kernel((step,)) if isinstance(step, Result) else step]
    launches += [Kernel(tuple(group))] * bool(group)
    last = {operand: launch for launch in launches for operand in launch.reads} | dict.fromkeys(outputs)
    return [_finished(launch, last) if isinstance(launch, Kernel) else launch for launch in launches]


def _is_open(group: Sequence[Result]) -> bool:
    """Whether a group holds values on a pattern, which are worth keeping it open for."""
    return any(result.source and _row_index(result) for result in group)


def _scheduled(
    nodes: Sequence[Node], target: Target
) -> Iterator[Result | Alias | RangeCheck | Custom | Callback | Repeat]:
    for node in nodes:
        assert not isinstance(node, Convert)
        if isinstance(node, CustomOp):
            yield Custom(format_node(node), node.lower, set(node.operands), writes_in_place(node))
        elif isinstance(node, HostCallback):
            yield Callback(format_node(node), node.results, node.operands, node.adopts)
        elif isinstance(node, Scan):
            launches, ends = (
                plan_launches(node.body.nodes, node.body.outputs, target),
                (node.body.outputs, node.results),
            )
            links = node.carries, node.slices, node.borrowed
            yield Repeat(format_node(node), launches, *links, *ends, node.steps, node.reverse, writes_in_place(node))
        elif isinstance(node, View):
            yield Alias(node.result, node.source)
        elif isinstance(node, BoundsCheck):
            yield RangeCheck(node.subscript, node.size, node.indices)
        else:
            stages = [initial_stage(node, part) for part in range(len(node.orders))]
            schedules = tuple(default_schedule(s, target) if node.schedule is None else node.schedule for s in stages)
            plans = tuple(map(apply_schedule, schedules, stages))
            if any(map(scatters_single_values, plans)) and (widened := in_double_precision(node, stages[0])):
                yield from _scheduled(widened, target)
            elif any(plan.scatters for plan in plans) and has_epilogue(stages[0]):
                yield from _scheduled(separate_epilogue(node, stages[0]), target)
            else:
                flat = flat_schedule(stages[0], target) if node.schedule is None else None
                alone = Result((apply_schedule(flat, stages[0]),), (flat,), node.source, True) if flat else None
                yield Result(plans, schedules, node.source, node.schedule is None or node.is_planned, alone)


def has_epilogue(stage: Stage) -> bool:
    assert stage.reduction is not None
    return stage.value not in (stage.reduction, masked(presence(stage.value), stage.reduction))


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


def row_dimension(operand: Operand) -> int | None:
    """Only dense rows count: going through a compressed level block by block could cost far more than its entries."""
    format = part_format(operand, 0)
    has_rows = format.levels and format.coordinates[0].is_plain and not format.levels[0].stores_coordinates
    return format.coordinates[0].base.dimension if has_rows else None


def _row_index(result: Result) -> Index | None:
    """The index of the result's rows, if its outermost loop shares them out and writes each exactly once."""
    plan, dimension = result.plans[0], row_dimension(result.operand)
    if len(result.plans) > 1 or not result.is_default or plan.assembly or plan.needs_fill or dimension is None:
        return None
    first, row = plan.moves[0], plan.stage.target.indices[dimension]
    is_row_loop = (
        first.opens_tasks and first.loop.variable is first.axis and first.axes == plan.stage.space.axes_of(row)
    )
    # A loop over permuted rows would reach a block of other rows than its neighbours do.
    return row if is_row_loop and first.axis and first.axis.coordinate.is_plain else None


def _joins(group: Sequence[Result], result: Result) -> bool:
    """Whether a result reads the group's, and only in its own row."""
    row, first_row = _row_index(result), _row_index(group[0])
    if row is None or first_row is None or row.extent.root is not first_row.extent.root:
        return False
    made = {member.operand for member in group}
    reads = [access for access in accesses(result.plans[0].stage.value) if access.operand in made]
    is_aligned = all(access.subscripts[row_dimension(access.operand) or 0] is row for access in reads)
    shares_pattern = any(
        member.source and result.source and member.source.operand is result.source.operand for member in group
    )
    return is_aligned and (bool(reads) or shares_pattern)


def _finished(kernel: Kernel, last_readers: Mapping[Operand, Launch | None]) -> Kernel:
    if len(kernel.results) == 1:
        return Kernel((kernel.results[0].alone or kernel.results[0],))

    def has_row_runs(operand: Operand) -> bool:
        return all(level.is_contiguous for level in part_format(operand, 0).levels)

    private = (result.operand for result in kernel.results if last_readers.get(result.operand, kernel) is kernel)
    return replace(kernel, private=tuple(filter(has_row_runs, private)))
