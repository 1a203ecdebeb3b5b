"""Groups ids on a GPU: sorts them, builds levels from the sorted keys, and lists a pattern's coordinates."""

from __future__ import annotations

from sparsa.backends.cuda.launch_frame import DeviceFrame, Fetch
from sparsa.backends.cuda.merge_sort import merge_sort
from sparsa.compiler.graph.grouping import Compress, GroupBy
from sparsa.compiler.graph.places import Coordinates
from sparsa.compiler.loop.loop_expressions import (
    ONE,
    ZERO,
    Expression,
    Load,
    Symbol,
    as_index,
    cast,
    equal,
    minimum,
    not_equal,
    select,
)
from sparsa.compiler.loop.types import INDEX
from sparsa.compiler.lower.built_patterns import Expansion, dense_level, set_levels, sparse_level
from sparsa.compiler.notation.expressions import Operand


def sort(frame: DeviceFrame, node: GroupBy) -> None:
    builder, count, extent = frame.builder, frame.value_count(node.order), frame.size(node.extents[0])

    def key_at(place: Expression) -> Expression:
        key = builder.let(as_index(frame.buffers[node.keys[0]].data[place]), "key")
        return select(key < 0, extent, minimum(key, extent))

    order, sorted_keys = map(frame.allocate_array, node.results)
    with merge_sort(frame, count, key_at) as (keys, places), frame.each("sorted", count) as at:
        for target, source in (sorted_keys, keys), (order, places):
            builder.store(target, at, cast(source[at], target.type.element))


def expand(frame: DeviceFrame, node: Coordinates) -> None:
    if not (level := Expansion(frame, node)).is_ready:
        with frame.each("coordinates", frame.value_count(node.result)) as place:
            position = frame.builder.first_where(0, level.view.size, lambda at: level.first_place(at + 1) > place)
            frame.builder.store(level.values, place, level.coordinate(position))


def compress(frame: DeviceFrame, node: Compress) -> None:
    """The members' level counts the padding too, since only the device knows how much there is."""
    assert node.members is not None
    builder, keys, count = frame.builder, frame.buffers[node.sorted_keys[0]].data, frame.value_count(node.order)
    extent = frame.size(node.extents[0])
    groups, ids = _distinct(frame, node.pattern, keys, count, extent) if node.pattern else (extent, None)
    offsets = frame.allocate(INDEX, [groups + 1], "offsets")
    with frame.each("bounds", groups + 1) as group:
        id = builder.variable(group if ids is None else extent, "id")
        if ids is not None:
            with builder.when(group < groups):
                builder.assign(id, as_index(ids[group]))
        builder.store(offsets, group, builder.first_where(0, count, lambda at: as_index(keys[at]) >= id))
    set_levels(
        frame, node.members, dense_level(groups), sparse_level(count, offsets, frame.buffers[node.order].data, count)
    )


def _distinct(
    frame: DeviceFrame, pattern: Operand, keys: Expression, count: Expression, extent: Expression
) -> tuple[Expression, Expression]:
    """It waits to learn how many distinct keys there are. Sorting again brings the first of each to the front."""
    builder, offsets, groups = frame.builder, frame.allocate(INDEX, [2], "offsets"), Symbol(INDEX, "groups")
    with merge_sort(frame, count, lambda at: select(opens_group(keys, extent, at), ZERO, ONE)) as (repeats, places):
        with frame.launch("count", ONE, 1):
            builder.store(offsets, 0, 0)
            builder.store(offsets, 1, builder.first_where(0, count, lambda at: repeats[at] > 0))
        frame.steps.append(Fetch(groups, offsets, 1))
        ids = frame.allocate(keys.type.element, [groups], "coordinates")
        with frame.each("distinct", groups) as group:
            builder.store(ids, group, keys[places[group]])
    set_levels(frame, pattern, sparse_level(groups, offsets, ids, extent))
    return groups, ids


def opens_group(keys: Expression, extent: Expression, at: Expression) -> Expression:
    """Whether a sorted key is the first of its value, and no padding."""
    before = Load(keys.type.element, keys, at - 1, at > 0)
    return (as_index(keys[at]) < extent) & (equal(at, 0) | not_equal(before, keys[at]))
