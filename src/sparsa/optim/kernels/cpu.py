"""Steps, catches up and reads the rows of a table on a CPU. A row's gradient is summed in registers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from sparsa import heuristics
from sparsa.backends.cpu.group_by import SortedKeys
from sparsa.backends.cpu.program import LOWERINGS
from sparsa.backends.cpu.runtime.forking import without_forks
from sparsa.backends.cpu.runtime.threads import atomic, count_tasks, even_share, wait_until_zero
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    TRUE,
    ZERO,
    Expression,
    as_index,
    cast,
    known,
    maximum,
    minimum,
    not_equal,
    product,
)
from sparsa.compiler.loop.types import INDEX, INT64
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.counted_loops import Shape, count
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.lower.long_sums import SecondLevel, Totals
from sparsa.compiler.notation.expressions import Apply, accesses, free_indices
from sparsa.compiler.notation.internal_functions import QUOTIENT
from sparsa.compiler.schedule.summation import BLOCK
from sparsa.optim.kernels.catch_up import Catcher, store_results
from sparsa.optim.kernels.history import History
from sparsa.optim.kernels.table_rows import Columns, Row, TableView, evaluator
from sparsa.optim.kernels.update import Gradient, Stepper, entry_term, in_lookup
from sparsa.optim.table_layout import LAZY_INIT_LOCK, LOCK, SETTLED, STEPS
from sparsa.optim.table_nodes import CatchUp, EntryTerm, ReadRows, Rows, Update

InTask = Callable[[ExitStack], Callable[[Row], None]]  # sets a task up, and gives the body for each of its rows


def _update(frame: Frame, node: Update) -> None:
    with frame.kernel():
        view, rows, parts = TableView(frame, node.table), node.rows, node.parts
        stepper = Stepper(view, rows)
        is_direct = not (rows and rows.order) and not stepper.reductions

        def in_task(stack: ExitStack) -> Callable[[Row], None]:
            if is_direct:
                return lambda row: stepper.step(row, entry_term(frame, parts[0], row, row.place))
            sum_row = _gradient_summer(view.columns, parts, stack)
            return lambda row: stepper.step(row, sum_row(row))

        cycles = view.columns.width * len(stepper.rule.variables) // 4 + (heuristics.ROW_STEP_CYCLES if rows else 1)
        is_flat = is_direct and view.columns.lanes == 1 and view.layout.state_columns(1)[-1] <= 1  # or it would gather
        lanes = frame.target.lanes(view.element.size) if is_flat else 1
        _each_row(view, rows, cycles, in_task, lanes, parts)
        if stepper.sparse_steps:
            History(view).record(stepper.scalars)
        view.set_clock(STEPS, view.data("clock")[STEPS] + 1)


def _gradient_summer(columns: Columns, parts: Sequence[EntryTerm], stack: ExitStack) -> Callable[[Row], Gradient]:
    """For one task: a function that sums a row's gradient into an array."""
    frame, builder, total = columns.frame, columns.builder, columns.scratch(stack, "gradient")
    memory = stack.enter_context(SecondLevel.memory_for(frame, columns.element, columns.width, columns.lanes))
    totals = Totals(frame, total, columns.width, lambda f: columns.each(lambda at: f(at.flat, at.flat)), columns.lanes)

    def sum_row(row: Row) -> Gradient:
        level = SecondLevel(totals, memory, BLOCK)

        def add(part: EntryTerm, place: Expression) -> None:
            level.make_room(1)
            term = entry_term(frame, part, row, place)
            columns.each(lambda at: builder.store(total, at.flat, total[at.flat] + cast(term(at), columns.element)))

        columns.each(lambda at: builder.store(total, at.flat, 0))
        row.entries(lambda place: in_lookup(frame, parts, place, add))
        level.finish()
        return lambda at: total[at.flat]

    return sum_row


def _catch_up(frame: Frame, node: CatchUp) -> None:
    """A pass over all rows writes only what changes, so that untouched memory stays untouched."""
    builder, view = frame.builder, TableView(frame, node.table)
    with frame.kernel(), _locked(view):
        catcher = _tabulated(view)

        def in_task(stack: ExitStack) -> Callable[[Row], None]:
            advance = catcher.for_task(stack)
            return lambda row: catcher.bring_up(row.id, advance, node.rows is None, node.initializes)

        with builder.when((catcher.settled < catcher.now) | (view.layout.is_lazy and node.initializes)):
            _each_row(view, node.rows, catcher.cycles, in_task)
        if view.layout.idle_step and node.rows is None:
            view.set_clock(SETTLED, cast(catcher.now, INT64))


def _read_rows(frame: Frame, node: ReadRows) -> None:
    view = TableView(frame, node.table)
    for result in node.results:
        frame.allocate_array(result)
    with frame.kernel(), _locked(view):
        catcher = _tabulated(view)

        def in_task(stack: ExitStack) -> Callable[[Row], None]:
            advance = catcher.for_task(stack)
            return lambda row: advance(row.id, *catcher.start(row.id), store_results(view, node, row))

        _each_row(view, node.rows, catcher.cycles, in_task)


@contextmanager
def _locked(view: TableView) -> Iterator[None]:
    """Threads may read one table at once, and a row must not be caught up twice. Initializing twice does no harm."""
    if view.layout.idle_step is None and not view.layout.is_lazy:
        yield
        return
    words, word = (view.data("clock"), LOCK) if view.layout.idle_step else (view.data("lazy_init"), LAZY_INIT_LOCK)
    with without_forks(view.builder):
        wait_until_zero(view.builder, atomic("exchange", cast(words, INDEX.pointer), word, 1))
        yield
        view.builder.evaluate(atomic("exchange", cast(words, INDEX.pointer), word, 0))


def _tabulated(view: TableView) -> Catcher:
    if view.layout.idle_step is not None:
        with view.frame.kernel(checks_status=False):
            History(view).tabulate()
    return Catcher(view)


def _each_row(
    view: TableView,
    rows: Rows | None,
    cycles: Expression,
    in_task: InTask,
    lanes: int = 1,
    parts: Sequence[EntryTerm] = (),
) -> None:
    """`cycles` is the work for one entry. All the rows may go `lanes` at a time."""
    frame, builder, extent = view.frame, view.builder, view.frame.size(view.table.weight.shape[0])
    keys = SortedKeys(frame, rows.ids, extent) if rows and rows.order else None
    total = builder.let(keys.count if keys else frame.value_count(rows.ids) if rows else extent, "entries")
    tasks = builder.let(count_tasks(total * cycles, total, heuristics.TASKS_PER_THREAD), "tasks")
    with builder.parallel(tasks) as task, ExitStack() as stack:
        body, lines = in_task(stack), _lines_of_row(view)

        def id_at(entry: Expression) -> Expression:
            return builder.let(as_index(frame.buffers[rows.ids].data[entry]), "id") if rows else entry

        rows_ahead = max(4, heuristics.LINES_IN_FLIGHT // len(lines))
        wanted = _entries_in(builder, rows_ahead, id_at, total) if keys else as_index(rows_ahead)
        distance = builder.let(minimum(wanted, heuristics.ELEMENTS_AHEAD), "distance")

        def look_ahead(entry: Expression) -> Expression:
            ahead = builder.let(minimum(entry + distance, total - 1), "ahead")
            id = id_at(ahead)
            for data, pitch, element in lines if rows else ():
                builder.prefetch(data, id * pitch + element)
            return ahead

        def visit_alone(place: Expression, _: Point) -> None:
            look_ahead(place)
            body(Row(id_at(place), place, lambda visit: visit(place)))

        if not (keys and rows and rows.order):
            start, stop = (builder.let(even_share(total, number, tasks), "cut") for number in (task, task + 1))
            count(builder, Range((start,), (stop,)), Shape(1 if rows else lanes), Point(), visit_alone)
            return
        order, entry, stop = (
            frame.buffers[rows.order].data,
            builder.variable(keys.cut(task, tasks)),
            keys.cut(task + 1, tasks),
        )
        with builder.repeat(entry < stop):
            first, id = builder.let(entry, "first"), id_at(entry)

            def visit_entries(visit: Callable[[Expression], None]) -> None:
                with builder.repeat():
                    stages = {True: look_ahead(entry), False: minimum(entry + (distance >> 1), total - 1)}
                    for of_subscripts, ahead in stages.items() if parts else ():
                        prefetch = functools.partial(_prefetch_term, frame, of_subscripts)
                        in_lookup(frame, parts, builder.let(as_index(order[ahead])), prefetch)
                    visit(builder.let(as_index(order[entry]), "place"))
                    builder.assign(entry, entry + 1)
                    builder.leave(entry >= stop)
                    builder.leave(not_equal(id_at(entry), id))

            if not parts:
                visit_entries(lambda place: None)
            body(Row(id, first, visit_entries))


def _entries_in(
    builder: Builder, rows: int, id_at: Callable[[Expression], Expression], total: Expression
) -> Expression:
    """About how many of the `total` sorted entries so many rows have, from a sample of neighbours."""
    samples, changes = heuristics.REPEAT_SAMPLES, builder.variable(0, "changes")
    with builder.when(total > samples), builder.loop(0, samples) as sample:
        entry = builder.let((total - 1) // samples * sample, "entry")
        builder.assign(changes, changes + as_index(not_equal(id_at(entry), id_at(entry + 1))))
    return as_index(rows * samples) // maximum(changes, 1)


def _lines_of_row(view: TableView) -> list[tuple[Expression, Expression, int]]:
    """For each cache line of a row and of its state: the array, its pitch, and an element in that line."""
    buffer, line, lines = view.frame.buffers[view.table.weight], view.frame.target.line_bytes, []
    arrays = [(buffer.data, buffer.strides[0], view.columns.width, False)]
    if known(view.pitch) != 0:
        arrays.append((view.data("state"), view.pitch, view.pitch, True))
    for data, pitch, length, is_aligned in arrays:
        size = data.type.element.size
        reach = min(known(length) or 2 * line // size, heuristics.MOST_LINES_OF_A_TABLE_ROW * line // size)
        straddles = reach > 1 and not (is_aligned and math.gcd(reach * size, line) in (line, reach * size))
        lines += [(data, pitch, at) for at in dict.fromkeys([*range(0, reach, line // size), *[reach - 1] * straddles])]
    return lines


def _prefetch_term(frame: Frame, of_subscripts: bool, part: EntryTerm, place: Expression) -> None:
    """Asks for what the term reads for this entry alone. Entries come by id, so those reads are scattered.

    The reads `of_subscripts`, such as an entry's bag, are asked for first, and the others once those have arrived.
    """
    subscripts = accesses(*(subscript for access in accesses(part.term) for subscript in access.subscripts))
    for access in (access for access in accesses(part.term) if (access in subscripts) == of_subscripts):
        used, per_line = free_indices(*access.subscripts), frame.target.line_bytes // access.dtype.itemsize
        reach = known(product(frame.size(index.extent) for index in part.columns if index in used)) or 1
        shared = (s for s in access.subscripts if accesses(s) or (isinstance(s, Apply) and s.function is QUOTIENT))
        own = {*access.subscripts}.difference(shared if reach < per_line else ())  # a bag's narrow row stays cached
        inner = accesses(*access.subscripts)
        if part.place not in free_indices(*own) or part.row in used:
            continue
        if not set(part.columns).isdisjoint(free_indices(*inner)):  # there may be no column to read them at
            continue
        size = frame.value_count(access.operand) * access.dtype.itemsize
        with frame.builder.when(size > frame.target.cache_bytes // 4 if inner else TRUE):
            values = evaluator(frame, {}, {part.place: place} | dict.fromkeys(part.columns, ZERO))
            (data, first), reach = values.place(access), min(reach, heuristics.MOST_LINES_OF_A_TABLE_ROW * per_line)
            for element in dict.fromkeys([*range(0, reach, per_line), reach - 1]):
                frame.builder.prefetch(data, first + element)


LOWERINGS.register(Update, _update)
LOWERINGS.register(CatchUp, _catch_up)
LOWERINGS.register(ReadRows, _read_rows)
