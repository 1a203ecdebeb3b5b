"""Groups ids on a GPU: sorts them, builds levels from the sorted keys, and lists a pattern's coordinates."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from sparsa.backends.cuda.launch_frame import DeviceFrame
from sparsa.backends.cuda.merge_sort import merge_sort
from sparsa.backends.cuda.prefix_sums import prefix_sums
from sparsa.compiler.formats.levels import Dense, LevelView
from sparsa.compiler.graph.grouping import Compress, GroupBy
from sparsa.compiler.graph.places import Coordinates
from sparsa.compiler.loop.loop_expressions import (
    NULL,
    ONE,
    Expression,
    Load,
    all_of,
    as_index,
    cast,
    equal,
    minimum,
    select,
)
from sparsa.compiler.loop.types import INDEX
from sparsa.compiler.lower.built_patterns import Expansion, dense_level, set_levels, sparse_level
from sparsa.compiler.schedule.space import part_format


def sort(frame: DeviceFrame, node: GroupBy) -> None:
    builder, count, extent = frame.builder, frame.value_count(node.order), frame.size(node.extents[0])

    def key_at(number: int, place: Expression) -> Expression:
        key = builder.let(as_index(frame.buffers[node.keys[number]].data[place]), "key")
        return key if number else select(key < 0, extent, minimum(key, extent))

    order, *sorted_keys = map(frame.allocate_array, node.results)
    keys = [functools.partial(key_at, number) for number in range(len(node.keys))]
    with merge_sort(frame, count, keys) as (*columns, places), frame.each("sorted", count) as at:
        for target, source in *zip(sorted_keys, columns), (order, places):
            builder.store(target, at, cast(source[at], target.type.element))


def expand(frame: DeviceFrame, node: Coordinates) -> None:
    if not (level := Expansion(frame, node)).is_ready:
        with frame.each("coordinates", frame.value_count(node.result)) as place:
            position = frame.builder.first_where(0, level.view.size, lambda at: level.first_place(at + 1) > place)
            frame.builder.store(level.values, place, level.coordinate(position))


def compress(frame: DeviceFrame, node: Compress) -> None:
    _Compression(frame, node).emit()


class _Compression:
    """Each position of a level searches the sorted keys for its first entry.

    A level with a position for each distinct prefix of the keys has `ranks`: how many of those have begun by each
    entry. Python waits to learn its size. From the level `listed` on, each entry is a position, so nothing waits; and
    that level's size counts any padding too. Without members, the keys are taken to be distinct, or to stay apart.
    """

    def __init__(self, frame: DeviceFrame, node: Compress) -> None:
        self.frame, self.builder, self.node, self.count = frame, frame.builder, node, frame.value_count(node.order)
        self.levels = part_format(node.pattern, 0).levels if node.pattern else (Dense(),)
        self.extents = [frame.size(extent) for extent in node.extents]
        self.keys = [frame.buffers[keys].data for keys in node.sorted_keys]
        last = len(self.levels) - (node.members is None)
        self.listed = next((depth for depth, level in enumerate(self.levels) if not level.is_unique), last)
        self.ranks: dict[int, Expression] = {}

    def emit(self) -> None:
        frame, node, count, listed = self.frame, self.node, self.count, self.listed
        views: list[LevelView] = []
        for depth, level in enumerate(self.levels[:listed]):
            views.append(self._distinct(depth, views) if level.stores_coordinates else dense_level(self.extents[0]))
        offsets = self._offsets(listed, views)
        if node.members:
            places = sparse_level(count, offsets, frame.buffers[node.order].data, count)
            set_levels(frame, node.members, dense_level(views[-1].size), places)
        for depth in range(listed, len(self.levels)):
            views.append(
                sparse_level(count, offsets if depth == listed else NULL, self.keys[depth], self.extents[depth])
            )
        if node.pattern:
            set_levels(frame, node.pattern, *views)
        for ranks in self.ranks.values():
            frame.release(ranks)

    def _distinct(self, depth: int, above: Sequence[LevelView]) -> LevelView:
        frame, keys = self.frame, self.keys[: depth + 1]
        self.ranks[depth] = frame.allocate(INDEX, [self.count], "ranks")
        prefix_sums(frame, self.ranks[depth], self.count, lambda at: as_index(opens_group(keys, self.extents[0], at)))
        size = self.builder.let(self._positions_before(depth, self.count), "size")
        coordinates = frame.allocate(keys[-1].type.element, [size], "coordinates")
        with frame.each("distinct", size) as position:
            self.builder.store(coordinates, position, keys[-1][self._first_entry(depth, position)])
        return sparse_level(size, self._offsets(depth, above), coordinates, self.extents[depth])

    def _offsets(self, depth: int, above: Sequence[LevelView]) -> Expression:
        parents = above[-1].size if above else ONE
        offsets = self.frame.allocate(INDEX, [parents + 1], "offsets")
        with self.frame.each("bounds", parents + 1) as parent:
            self.builder.store(offsets, parent, self._positions_before(depth, self._first_entry(depth - 1, parent)))
        return offsets

    def _positions_before(self, depth: int, entry: Expression) -> Expression:
        return Load(INDEX, self.ranks[depth], entry - 1, entry > 0) if depth in self.ranks else entry

    def _first_entry(self, depth: int, position: Expression) -> Expression:
        """Past the level's end, it is where the padding starts. Above the first level there is one position."""

        def is_reached(entry: Expression) -> Expression:
            key = self.builder.let(as_index(self.keys[0][entry]), "key")
            if depth in self.ranks:
                return (self.ranks[depth][entry] > position) | (key >= self.extents[0])
            return key >= (position * self.extents[0] if depth < 0 else position)

        return self.builder.first_where(0, self.count, is_reached)


def opens_group(keys: Sequence[Expression], extent: Expression, at: Expression) -> Expression:
    """Whether the sorted keys at a place are the first with their values, and no padding."""
    is_repeat = all_of(equal(Load(own.type.element, own, at - 1, at > 0), own[at]) for own in keys)
    return (as_index(keys[0][at]) < extent) & (equal(at, 0) | ~is_repeat)
