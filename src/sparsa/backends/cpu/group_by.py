"""Groups ids on a CPU: sorts them, builds levels from the sorted keys, and lists a pattern's coordinates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from sparsa.backends.cpu.runtime.threads import count_tasks, even_share
from sparsa.compiler.formats.levels import Dense, LevelView
from sparsa.compiler.graph.grouping import Compress, GroupBy, Offsets
from sparsa.compiler.graph.places import Coordinates
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    NULL,
    Expression,
    Symbol,
    as_index,
    cast,
    equal,
    maximum,
    minimum,
    not_equal,
    select,
)
from sparsa.compiler.loop.types import INDEX
from sparsa.compiler.lower.built_patterns import Expansion, dense_level, set_levels, sparse_level
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.schedule.space import part_format
from sparsa.storage.radix_sort import scratch_words, sort_places

_LANES = 16


def sort(frame: Frame, node: GroupBy) -> None:
    count, extents = frame.size(node.order.shape[0]), [*map(frame.size, node.extents)]
    order, *sorted_keys = map(frame.allocate_array, node.results)
    scratch, keys = frame.allocate(INDEX, [scratch_words(count)], "scratch"), [frame.buffers[k].data for k in node.keys]
    with frame.builder.when(frame.status.ok):
        sort_places(frame.builder, keys, extents, count, order, sorted_keys, scratch, frame.may_share)
    frame.release(scratch)


def expand(frame: Frame, node: Coordinates) -> None:
    if (level := Expansion(frame, node)).is_ready:
        return
    with frame.each("parent", level.view.size) as position:
        builder, coordinate = frame.builder, frame.builder.let(level.coordinate(position), "coordinate")
        start, stop = (builder.let(level.first_place(at), "place") for at in (position, position + 1))
        end = builder.let(stop - (stop - start & _LANES - 1), "end")
        with builder.loop(start, end, _LANES) as first, builder.lanes(_LANES) as lane:
            builder.store(level.values, first + lane, coordinate)
        with builder.loop(end, stop) as place:
            builder.store(level.values, place, coordinate)


def find_offsets(frame: Frame, node: Offsets) -> None:
    """Each task searches for its first id, and then follows the keys."""
    builder, keys = frame.builder, frame.buffers[node.sorted_keys].data
    offsets = builder.let(cast(frame.allocate_array(node.result), INDEX.pointer), "offsets")
    count, ids = frame.value_count(node.sorted_keys), frame.value_count(node.result)
    with frame.kernel(), builder.parallel(tasks := builder.let(count_tasks(count + 8 * ids, ids, 1))) as task:
        first, last = (builder.let(even_share(ids, number, tasks), "cut") for number in (task, task + 1))
        start, stop = (builder.first_where(0, count, lambda at: as_index(keys[at]) >= id) for id in (first, last))  # noqa: B023
        with builder.loop(first, last) as id:
            builder.store(offsets, id, stop)
        with builder.loop(start, stop) as step:  # backwards, so that a run's first place is written last
            place = builder.let(stop - 1 - (step - start), "place")
            builder.store(offsets, as_index(keys[place]), place)
        least = builder.variable(stop, "least")
        with builder.loop(first, last) as step:
            id = builder.let(last - 1 - (step - first), "id")
            builder.assign(least, minimum(least, offsets[id]))
            builder.store(offsets, id, least)


class SortedKeys:
    """The `count` of sorted keys that are not padding. Tasks take whole runs of equal keys."""

    def __init__(self, frame: Frame, keys: Operand, extent: Expression) -> None:
        self.builder, self.keys, count = frame.builder, frame.buffers[keys].data, frame.builder.variable(0, "count")
        with self.builder.when(frame.status.ok):
            self.builder.assign(
                count, self.builder.first_where(0, frame.value_count(keys), lambda at: self.key(at) >= extent)
            )
        self.count = self.builder.let(count, "count")

    def key(self, at: Expression) -> Expression:
        return self.builder.let(as_index(self.keys[at]), "key")

    def cut(self, task: Expression, tasks: Expression) -> Expression:
        builder = self.builder
        cut = builder.variable(even_share(self.count, task, tasks), "cut")
        with builder.when(cut > 0):
            before = self.key(cut - 1)
            builder.assign(cut, builder.first_where(cut, self.count, lambda at: self.key(at) > before))
        return builder.let(cut, "cut")


def compress(frame: Frame, node: Compress) -> None:
    _Compression(frame, node).emit()


class _Compression:
    """Each task counts its distinct keys, and after a scan writes them. Its loops have no branch on the keys.

    The `counted` levels have a position for each distinct prefix of the keys. From `listed` on, each entry is one.
    """

    def __init__(self, frame: Frame, node: Compress) -> None:
        self.frame, self.builder, self.node, pattern = frame, frame.builder, node, node.pattern
        self.levels = part_format(pattern, 0).levels if pattern else (Dense(),)
        self.extents = [frame.size(extent) for extent in node.extents]
        self.keys = [frame.buffers[keys].data for keys in node.sorted_keys]
        self.listed = next((depth for depth, level in enumerate(self.levels) if not level.is_unique), len(self.levels))
        self.counted = [depth for depth in range(self.listed) if self.levels[depth].stores_coordinates]
        self.sorted = SortedKeys(frame, node.sorted_keys[0], self.extents[0])
        self.tasks = self.builder.let(
            count_tasks(self.sorted.count * 2 * len(self.keys), self.sorted.count, 1), "tasks"
        )
        self.starts = frame.allocate(INDEX, [self.tasks + 1, len(self.levels)], "starts")

    def emit(self) -> None:
        frame, builder, node, count = self.frame, self.builder, self.node, self.sorted.count
        sizes, views = self._count(), [dense_level(self.extents[0])] * (not self.levels[0].stores_coordinates)
        for depth in range(len(views), self.listed + 1):
            offsets = frame.allocate(INDEX, [views[-1].size + 1 if views else 2], "offsets")
            if depth in self.counted:
                coordinates = frame.allocate(self.keys[depth].type.element, [sizes[depth]], "coordinates")
                views.append(sparse_level(sizes[depth], offsets, coordinates, self.extents[depth]))
            elif node.members:
                views.append(
                    sparse_level(count, offsets, frame.buffers[node.order].data, frame.value_count(node.order))
                )
            else:
                views.append(sparse_level(count, offsets, self.keys[depth], self.extents[depth]))
        with frame.kernel():
            for view in views[not self.levels[0].stores_coordinates :]:
                builder.store(view.offsets, 0, 0)
            if self.levels[0].stores_coordinates:
                builder.store(views[0].offsets, 1, views[0].size)
            if self.listed:
                with builder.parallel(self.tasks) as task:
                    self._fill(task, views)
        frame.release(self.starts)
        if node.members:
            set_levels(frame, node.members, dense_level(views[-2].size), views.pop())
        singles = (
            sparse_level(count, NULL, *rest) for rest in zip(self.keys[len(views) :], self.extents[len(views) :])
        )
        if node.pattern:
            set_levels(frame, node.pattern, *views, *singles)

    def _start(self, task: Expression, depth: int) -> Expression:
        return task * len(self.levels) + depth

    @contextmanager
    def _entries(
        self, task: Expression, counters: Mapping[int, Symbol]
    ) -> Iterator[tuple[Expression, list[Expression]]]:
        """Gives each of a task's entries and its keys, once the counters have taken it in."""
        builder, is_new = self.builder, FALSE
        before = [builder.variable(-1, "before") for _ in range(max(counters, default=-1) + 1)]
        with builder.loop(self.sorted.cut(task, self.tasks), self.sorted.cut(task + 1, self.tasks)) as entry:
            keys = [builder.let(as_index(own[entry]), "key") for own in self.keys[: self.listed]]
            for depth, last in enumerate(before):
                is_new = builder.let(is_new | not_equal(keys[depth], last), "is_new")
                builder.assign(last, keys[depth])
                if depth in counters:
                    builder.assign(counters[depth], counters[depth] + as_index(is_new))
            yield entry, keys

    def _count(self) -> dict[int, Expression]:
        """The size of each counted level. It leaves where each task starts in it."""
        builder, sizes = self.builder, {depth: self.builder.variable(0, "size") for depth in self.counted}
        if not sizes:
            return {}
        with self.frame.kernel(), builder.parallel(self.tasks) as task:
            counters = {depth: builder.variable(0, "distinct") for depth in self.counted}
            with self._entries(task, counters):
                pass
            for depth, counter in counters.items():
                builder.store(self.starts, self._start(task, depth), counter)
        with builder.when(self.frame.status.ok), builder.loop(0, self.tasks) as task:
            for depth, size in sizes.items():
                counted = builder.let(self.starts[self._start(task, depth)])
                builder.store(self.starts, self._start(task, depth), size)
                builder.assign(size, size + counted)
        return {depth: builder.let(size, "size") for depth, size in sizes.items()}

    def _fill(self, task: Expression, views: Sequence[LevelView]) -> None:
        """Each entry writes where its parent ends so far. Rows with no entries then take the end of the row before."""
        builder, counters = (
            self.builder,
            {d: self.builder.variable(self.starts[self._start(task, d)]) for d in self.counted},
        )
        has_rows, ends = not self.levels[0].stores_coordinates, views[1].offsets
        if has_rows:
            rows = self._first_row(task) + 1, self._first_row(task + 1) + 1
            end = builder.variable(counters[1] if 1 in counters else self.sorted.cut(task, self.tasks), "end")
            with builder.loop(*rows) as row:
                builder.store(ends, row, 0)
        with self._entries(task, counters) as (entry, keys):
            for depth, key in enumerate(keys):
                position = counters[depth] - 1 if depth in counters else key
                if depth in counters:
                    builder.store(views[depth].coordinates, position, cast(key, self.keys[depth].type.element))
                builder.store(views[depth + 1].offsets, position + 1, counters.get(depth + 1, entry + 1))
        if has_rows:
            with builder.loop(*rows) as row:
                builder.assign(end, maximum(end, ends[row]))
                builder.store(ends, row, end)

    def _first_row(self, task: Expression) -> Expression:
        builder, cut = self.builder, self.sorted.cut(task, self.tasks)
        row = builder.variable(select(equal(task, 0), 0, self.extents[0]), "row")
        with builder.when((task > 0) & (cut < self.sorted.count)):
            builder.assign(row, self.sorted.key(cut))
        return builder.let(row, "row")
