"""Shares loops among threads: how much work a stage is, and where to cut it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from sparsa import heuristics
from sparsa.backends.cpu.runtime.failures import is_null
from sparsa.backends.cpu.runtime.threads import count_tasks, even_share
from sparsa.compiler.loop.loop_expressions import (
    ZERO,
    Constant,
    Expression,
    Value,
    as_index,
    cast,
    ceiling_divide,
    equal,
    known,
    maximum,
    minimum,
    offset,
    product,
    select,
)
from sparsa.compiler.loop.types import FLOAT64, INDEX, Type, arithmetic_type, type_of
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.loop_emitter import LoopEmitter
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Range, Ranges
from sparsa.compiler.notation.expressions import Apply, subexpressions
from sparsa.compiler.notation.presence import atoms, distinct_footprints, requires
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.provenance import Axis, Cut
from sparsa.compiler.schedule.space import LevelIterator

_MOST_WORK = 2.0**62


def _real(value: Value) -> Expression:
    return cast(as_index(value), FLOAT64)


def estimate_work(frame: Frame, plan: Plan) -> Expression:
    """About how many cycles the whole stage takes, assuming that patterns are independent."""
    stage, space = plan.stage, plan.stage.space
    ranges, sparse = Ranges(frame, stage), distinct_footprints(atoms(stage.formula))
    volume: Expression = Constant(FLOAT64, 1)
    for extent in ranges.shape:
        volume *= _real(extent)
    entries: Expression = Constant(FLOAT64, 0)
    union: Expression = entries
    for access in sparse:
        positions, full = _real(frame.part(access.operand, space.part).value_count), _real(1)
        for index in dict.fromkeys(access.indices):
            full *= _real(maximum(frame.size(index.extent), 1))
        entries += positions
        if requires(stage.formula, access):
            volume *= positions / full
        else:
            union += positions / full
    if not all(requires(stage.formula, access) for access in sparse):
        volume *= minimum(union, 1.0)
    operations = 1 + sum(isinstance(node, Apply) for node in subexpressions(stage.term))
    lanes = frame.target.lanes(arithmetic_type(type_of(stage.term.dtype)).size)
    is_vector = any(loop.vectorized for loop in plan.loops)
    lanes *= plan.intrinsic.depth if plan.intrinsic else 1
    cycles = heuristics.MERGE_CYCLES if len(sparse) > 1 else operations / 2 / (lanes if is_vector else 1)
    written = ZERO if stage.assembles else frame.value_count(stage.target.operand)
    total = volume * cycles + entries * 2.0 + _real(written) * (2 / lanes)
    return frame.builder.let(cast(minimum(total, _MOST_WORK), INDEX), "work")


def choose_task_count(frame: Frame, plan: Plan) -> Expression:
    """How many tasks the stage's parallel loop is cut into, each time that it runs."""
    place = next((number for number, loop in enumerate(plan.loops) if loop.opens_tasks), None)
    if place is None:
        return as_index(1)
    ranges, work = Ranges(frame, plan.stage), estimate_work(frame, plan)
    launches = product(extent for _, extent in ranges.layout(plan.loops[:place]))
    limit, per_thread = ranges.extent(plan.loops[place].origin.variable, None), heuristics.TASKS_PER_THREAD
    if plan.privatised:  # each further task costs a copy of the result, to clear and to combine
        limit, per_thread = minimum(limit, 1 + work // (frame.value_count(plan.stage.target.operand) + 1)), 1
    elif plan.assembly and plan.assembly.has_workspace:  # and here, a workspace to clear
        per_thread //= 2
    elif plan.ranged:  # and here, a search under every parent
        limit, per_thread, launches = (
            minimum(limit, 1 + work // (heuristics.SEARCH_CYCLES * launches + 1)),
            1,
            as_index(1),
        )
    return share_work(frame, work // maximum(launches, 1), limit, per_thread)


def share_work(frame: Frame, work: Expression, limit: Expression, per_thread: Value) -> Expression:
    """How many tasks a nest gets. If each copies an operand for itself, a thread has only one."""
    for room in frame.rooms_for_copies.values():
        per_thread = select(is_null(room), as_index(per_thread), 1)
    return frame.builder.let(count_tasks(work, limit, per_thread), "tasks")


@contextmanager
def _reading_own_copies(frame: Frame, task: Expression) -> Iterator[None]:
    builder, originals = frame.builder, {operand: frame.buffers[operand] for operand in frame.rooms_for_copies}
    for operand, buffer in originals.items():
        room, size = frame.rooms_for_copies[operand], frame.value_count(operand)
        copy = builder.let(select(is_null(room), buffer.data, offset(room, task * size)), operand.name)
        with builder.when(~is_null(room)):
            builder.copy_bytes(copy, buffer.data, size * copy.type.element.size)
        frame.buffers[operand] = buffer._replace(values=copy)
    yield
    frame.buffers.update(originals)


def in_tasks(
    emitter: LoopEmitter, loop: LoweredLoop, tasks: Expression, point: Point, body: Callable[[Point, Expression], None]
) -> None:
    """Runs the body once for each task, with the parallel loop limited to that task's share."""
    builder, variable = emitter.builder, loop.origin.variable
    point = emitter.with_spans(loop, point)
    extent = builder.let(emitter.ranges.extent(variable, point), "extent")
    cut = emitter.stage.provenance.maker.get(variable)
    axis, size = (cut.whole, cut.size) if isinstance(cut, Cut) and variable is cut.outer else (variable, 1)
    chain = _heaviest_chain(emitter, axis, point) if isinstance(axis, Axis) and size else []
    with builder.parallel(tasks) as task, _reading_own_copies(emitter.frame, task):
        if chain and size:
            cuts = (_balanced_cut(emitter, chain, point, extent * size, number, tasks) for number in (task, task + 1))
            low, high = (builder.let(ceiling_divide(cut, size), "cut") for cut in cuts)
        else:
            low, high = (builder.let(even_share(extent, number, tasks), "cut") for number in (task, task + 1))
        body(replace(point, shares={**point.shares, variable: (low, high)}), task)


def in_ranges(emitter: LoopEmitter, plan: Plan, tasks: Expression, body: Callable[[Point, Expression], None]) -> None:
    """As `in_tasks`, but around all the loops. Each range of coordinates holds as many of a sample of the entries."""
    assert plan.ranged is not None
    builder, axis, view = emitter.builder, plan.ranged.variable, emitter.cursors.view(plan.iterators_of(plan.ranged)[0])
    extent = emitter.ranges.extent(axis, None)

    def cut(task: Expression) -> Expression:
        def is_reached(coordinate: Expression) -> Expression:
            below = builder.variable(0, "below")
            with builder.loop(0, heuristics.PARTITION_SAMPLES) as sample:
                found = view.coordinates[even_share(view.size, sample, as_index(heuristics.PARTITION_SAMPLES))]
                builder.assign(below, below + as_index(as_index(found) < coordinate))
            return below * tasks >= task * heuristics.PARTITION_SAMPLES

        place = builder.variable(select(equal(task, 0), 0, extent), "cut")
        with builder.when((task > 0) & (task < tasks) & (view.size > 0)):
            builder.assign(place, builder.first_where(0, extent, is_reached))
        return builder.let(place, "cut")

    with builder.parallel(tasks) as task:
        body(Point(shares={axis: (cut(task), cut(task + 1))}), task)


def _heaviest_chain(emitter: LoopEmitter, axis: Axis, point: Point) -> Sequence[LevelIterator]:
    """The levels of a sparse operand from the one on this axis, whose parent is known, to its last sparse one."""
    for access in atoms(emitter.stage.formula):
        chain = [iterator for iterator in emitter.stage.space.chain(access) if iterator not in point.cursors]
        while chain and not chain[-1].is_sparse:
            chain.pop()
        if chain and chain[0].coordinate == axis.coordinate and chain[0].level.is_sorted:
            is_known = all(iterator in emitter.cursors.iterators for iterator in chain)
            if is_known and all(iterator.level.is_contiguous for iterator in chain[: max(len(chain) - 1, 1)]):
                return chain
    return []


def _balanced_cut(
    emitter: LoopEmitter,
    chain: Sequence[LevelIterator],
    point: Point,
    extent: Expression,
    task: Expression,
    tasks: Expression,
) -> Expression:
    """The coordinate at which a task starts, so that tasks get equal numbers of entries."""
    builder, cursors = emitter.builder, emitter.cursors

    def weight_before(place: Expression) -> Expression:
        position = place
        for iterator in chain[1:]:
            position = iterator.level.positions_before(cursors.view(iterator), position)
        return position + heuristics.ROW_WEIGHT * place

    cut = builder.variable(select(equal(task, 0), 0, extent), "cut")
    with builder.when((task > 0) & (task < tasks) & point.cursors[chain[0].parent].present):
        start, stop = cursors.position_range(chain[0], point)
        least = builder.let(weight_before(start), "least")
        wanted = builder.let(least + even_share(builder.let(weight_before(stop) - least), task, tasks), "wanted")
        place = builder.first_where(start, stop, lambda place: weight_before(place) >= wanted)
        with builder.when(place < stop):
            builder.assign(cut, cursors.coordinate(chain[0], place, point))
    return builder.let(cut, "cut")


def is_one_vector(frame: Frame, element: Type, size: Expression) -> bool:
    return (length := known(size)) is not None and length <= frame.target.lanes(element.size)


def for_each_element(frame: Frame, element: Type, size: Expression, body: Callable[[Expression], None]) -> None:
    """A vectorized, parallel pass over a flat buffer. Every vector starts at a multiple of its length."""
    builder, lanes = frame.builder, frame.target.lanes(element.size)
    size = builder.let(size, "size")
    if is_one_vector(frame, element, size):
        count(builder, Range((ZERO,), (size,)), Shape(lanes), Point(), lambda place, _: body(place))
        return
    tasks = builder.let(count_tasks(size // lanes, size, 1), "tasks")
    with builder.parallel(tasks) as task:
        low, high = (even_share(ceiling_divide(size, lanes), number, tasks) * lanes for number in (task, task + 1))
        count(builder, Range((low,), (high, size)), Shape(lanes), Point(), lambda place, _: body(place))
