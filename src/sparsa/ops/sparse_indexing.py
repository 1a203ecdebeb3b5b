"""Selects from a traced sparse tensor of any rank and format, natively: entries get new coordinates, and are sorted."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.array import interop
from sparsa.compiler.formats.format import AnyFormat, as_format
from sparsa.compiler.graph.grouping import compress, group_by
from sparsa.compiler.graph.views import densified
from sparsa.compiler.notation.sizes import Size
from sparsa.errors import SparsaIndexError
from sparsa.ops import creation, splicing, ufuncs
from sparsa.ops.assembling import assembled, assembled_format, entry_coordinates, listed
from sparsa.ops.dense_indexing import concatenate, slice_range
from sparsa.ops.segments import segment_sum
from sparsa.tracing.number_tracers import SizeTracer
from sparsa.tracing.trace import Trace
from sparsa.tracing.traced_entries import level_coordinates_of, stored_values_of
from sparsa.tracing.tracer import TensorTracer, Tracer


def selected(trace: Trace, x: TensorTracer, items: Sequence[Any], sizes: Sequence[Size]) -> Tracer | None:
    """`x[items]`, whose `sizes` are known and whose ids are checked. `items` is an `expanded_key`.

    It gives None on a GPU, and for a key that has masks.
    """
    items = [item if item is None or item is ... or isinstance(item, slice) else trace.lift(item) for item in items]
    keyed = [item for item in items if item is not None and item is not ...]
    arrays = {axis: item for axis, item in enumerate(keyed) if isinstance(item, Tracer) and item.ndim}
    if not trace.is_on_cpu or any(item.dtype == bool or item.is_sparse for item in keyed if isinstance(item, Tracer)):
        return None
    entries, shape = _Entries(trace, listed(trace, x)), np.broadcast_shapes(*(a.example_shape for a in arrays.values()))
    for axis in sorted(arrays, key=lambda axis: -math.prod(arrays[axis].example_shape)):
        entries.match(axis, arrays[axis], shape)
    keys: list[Any] = []
    old, tests, axes = entries.coordinates, entries.tests, iter(range(x.ndim))
    for item in (item for item in items if item is not ...):
        if item is None:
            keys.append(creation.zeros(old[0].shape, np.int64))
        elif is_whole(item):
            keys.append(old[next(axes)])
        elif isinstance(item, slice):
            start, step, count = slice_range(trace, item, x.sizes[axis := next(axes)])
            distance = old[axis] - SizeTracer(trace, start)
            keys.append(distance // step)
            tests.append((distance % step == 0) & (keys[-1] >= 0) & (keys[-1] < SizeTracer(trace, count)))
        elif (axis := next(axes)) not in arrays:
            tests.append(old[axis] == creation.arange(x.shape[axis])[item])
    if arrays:  # as in NumPy, their dimensions come first unless the arrays and integers stand side by side
        at = [number for number, item in enumerate(items) if isinstance(item, Tracer)]
        place = sum(item is not ... for item in items[: at[0]]) if at[-1] - at[0] == len(at) - 1 else 0
        keys[place:place] = (entries.places[dimension] for dimension in range(-len(shape), 0))
    for test in tests:  # a key outside its extent drops the entry
        keys = [ufuncs.where(test, key, -1) for key in keys]
    result = assembled(trace, keys, entries.values, sizes, assembled_format(trace, [x], sizes), are_distinct=True)
    return TensorTracer(trace, result.operand, x.kind)


class _Entries:
    """A tensor's entries, each listed once for every place in a key's arrays of ids that may choose it."""

    def __init__(self, trace: Trace, source: TensorTracer) -> None:
        self.trace, self.sizes = trace, source.sizes
        self.coordinates: list[Any] = entry_coordinates(trace, source)
        self.values: Any = stored_values_of(source) if source.operand.has_values else None
        self.places: dict[int, Any] = {}  # along each dimension of the broadcast arrays, counted from the end
        self.tests: list[Any] = []  # an entry is chosen if it passes them all

    def match(self, axis: int, ids: Any, shape: Sequence[int]) -> None:
        """The ids are broadcast to `shape`, which is never built: `x[rows[:, None], columns]` costs what it holds."""
        dimensions = range(-ids.ndim, 0)
        spanned = [dimension for dimension in dimensions if ids.example_shape[dimension] == shape[dimension]]
        if set(spanned) <= set(self.places):
            id = ids[tuple(self.places[dimension] if dimension in spanned else 0 for dimension in dimensions)]
            self.tests.append(self.coordinates[axis] == id)
            return
        turns, chosen = _entries_at(self.trace, self.coordinates[axis], self.sizes[axis], ids.reshape(-1))
        self.coordinates, self.tests = ([old[chosen] for old in vectors] for vectors in (self.coordinates, self.tests))
        self.values = None if self.values is None else self.values[chosen]
        self.places = {dimension: place[chosen] for dimension, place in self.places.items()}
        for dimension in reversed(spanned):
            turns, place = divmod(turns, ids.shape[dimension]) if dimension != spanned[0] else (None, turns)
            if self.places.setdefault(dimension, place) is not place:
                self.tests.append(self.places[dimension] == place)


def with_ids_for_masks(trace: Trace, x: Tracer, items: Sequence[Any]) -> list[Any]:
    """Each vector of booleans becomes the places at which it holds."""
    result, axis = [], 0
    for given in items:
        item = np.zeros(0, np.int64) if isinstance(given, list) and not given else given
        item = trace.lift(item, "ids") if isinstance(item, list) or interop.is_torch(item) else item
        is_mask = getattr(item, "dtype", None) == np.dtype(bool)
        if trace.is_on_cpu and is_mask and item.ndim == 1:
            if (mask := trace.lift(item, "mask")).example_shape != x.example_shape[axis : axis + 1]:
                raise SparsaIndexError(
                    f"a mask of shape {mask.example_shape} cannot index axis {axis} of {x.example_shape}"
                )
            mask.sizes[0].unify(x.sizes[axis])
            item = splicing.places_where(trace, mask)
        axis += item.ndim if is_mask else item is not None and item is not ...
        result.append(item)
    return result


def is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is None and item.stop is None and item.step is None


def _entries_at(trace: Trace, coordinates: Any, extent: Size, ids: Any) -> tuple[Any, Any]:
    """For each entry whose coordinate is one of the ids, and each time that it is: the id's number and the entry's."""
    if not trace.graph.is_at_most(extent, heuristics.MOST_DENSE_ROWS):  # too long for a table, so ids become ranks
        both, count = concatenate(trace, [coordinates, ids.astype(np.int64)], 0), coordinates.shape[0]
        distinct = _members(trace, both, extent, as_format("row_sparse", 1))
        ranks = segment_sum(*_pairs(trace, distinct), both.shape[0])
        coordinates, ids = ranks[creation.arange(count)], ranks[creation.arange(ids.shape[0]) + count]
        extent = distinct.sizes[0]
    return _pairs(trace, trace.tensor_of(splicing.take(trace, (0,), False, _members(trace, coordinates, extent), ids)))


def _members(trace: Trace, keys: Tracer, extent: Size, format: AnyFormat | None = None) -> TensorTracer:
    """A row of places for each id, or with a format, for each id that occurs."""
    packed = densified(trace.graph, trace.tensor_of(keys).operand)
    members = compress(trace.graph, group_by(trace.graph, [packed], [extent]), format).members
    assert members is not None
    return TensorTracer(trace, members, None)


def _pairs(trace: Trace, matrix: TensorTracer) -> tuple[Any, Any]:
    rows, columns = (level_coordinates_of(trace, matrix, depth).astype(np.int64) for depth in range(2))
    return rows, columns
