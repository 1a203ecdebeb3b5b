"""Selects from a traced sparse tensor of any rank and format, natively: entries get new coordinates, and are sorted."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.compiler.graph.grouping import compress, group_by
from sparsa.compiler.graph.views import densified
from sparsa.compiler.notation.sizes import Size
from sparsa.errors import SparsaIndexError
from sparsa.ops import creation, splicing, ufuncs
from sparsa.ops.assembling import assembled, can_assemble, entry_coordinates, listed
from sparsa.ops.lookups import segment_sum
from sparsa.ops.restructuring import restructured_format
from sparsa.tracing.trace import Trace
from sparsa.tracing.traced_entries import level_coordinates_of, stored_values_of
from sparsa.tracing.tracer import TensorTracer, Tracer


def selected(trace: Trace, x: TensorTracer, items: Sequence[Any], sizes: Sequence[Size]) -> Tracer | None:
    """`x[items]`, whose `sizes` are known and whose ids are checked. There is an item for each axis, and any Nones.

    It gives None for a key with arrays of several shapes, or for an axis too long to have a table.
    """
    items = [item if item is None or item is ... or isinstance(item, slice) else trace.lift(item) for item in items]
    keyed = [item for item in items if item is not None and item is not ...]
    arrays = [item for item in keyed if isinstance(item, Tracer) and item.ndim]
    format = restructured_format(trace, [x], sizes)
    if not (trace.is_on_cpu and can_assemble(format)) or any(array.is_sparse for array in arrays):
        return None
    if any(item.dtype == bool for item in keyed if isinstance(item, Tracer)):
        return None
    chosen = [axis for axis, item in enumerate(keyed) if not is_whole(item)]
    if len({array.example_shape for array in arrays}) > 1 or not all(
        trace.graph.is_at_most(x.sizes[axis], heuristics.MOST_DENSE_ROWS) for axis in chosen
    ):
        return None
    source = listed(trace, x)
    old: list[Any] = entry_coordinates(trace, source)
    values: Any = stored_values_of(source) if source.operand.has_values else None
    if arrays:  # an id may come several times, so the entries under it are listed again for each
        first = next(axis for axis, item in enumerate(keyed) if item is arrays[0])
        turns, places = _entries_at(trace, old[first], x.sizes[first], arrays[0].reshape(-1))
        old, values = [coordinate[places] for coordinate in old], None if values is None else values[places]
    keys: list[Any] = []
    tests, axes = [], iter(range(x.ndim))
    for item in (item for item in items if item is not ...):
        if item is None:
            keys.append(creation.zeros(old[0].shape, np.int64))
        elif is_whole(item):
            keys.append(old[next(axes)])
        elif isinstance(item, slice):
            ids = creation.arange(x.shape[axis := next(axes)])[item]
            keys.append(segment_sum(creation.arange(1, ids.shape[0] + 1), ids, x.shape[axis])[old[axis]] - 1)
            tests.append(keys[-1] >= 0)
        else:
            axis = next(axes)
            tests.append(old[axis] == (item.reshape(-1)[turns] if item.ndim else creation.arange(x.shape[axis])[item]))
    if arrays:  # as in NumPy, their dimensions come first unless the arrays and integers stand side by side
        at = [number for number, item in enumerate(items) if isinstance(item, Tracer)]
        digits: list[Any] = []
        for length in arrays[0].shape[:0:-1]:
            turns, digits = turns // length, [turns % length, *digits]
        place = at[0] if at[-1] - at[0] == len(at) - 1 else 0
        keys[place:place] = turns, *digits
    for test in tests:  # a key outside its extent drops the entry
        keys = [ufuncs.where(test, key, -1) for key in keys]
    result = assembled(trace, keys, values, sizes, format, are_distinct=True)
    return TensorTracer(trace, result.operand, x.kind)


def with_ids_for_masks(trace: Trace, x: Tracer, items: Sequence[Any]) -> list[Any]:
    """Each vector of booleans becomes the places at which it holds."""
    result, axes = [], iter(range(x.ndim))
    for item in items:
        axis = -1 if item is None or item is ... else next(axes)
        if trace.is_on_cpu and getattr(item, "dtype", None) == np.dtype(bool) and item.ndim == 1:
            if (mask := trace.lift(item, "mask")).example_shape != x.example_shape[axis : axis + 1]:
                raise SparsaIndexError(
                    f"a mask of shape {mask.example_shape} cannot index axis {axis} of {x.example_shape}"
                )
            mask.sizes[0].unify(x.sizes[axis])
            item = splicing.places_where(trace, mask)
        result.append(item)
    return result


def is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is None and item.stop is None and item.step is None


def _entries_at(trace: Trace, coordinates: Tracer, extent: Size, ids: Tracer) -> tuple[Any, Any]:
    """For each entry whose coordinate is one of the ids, and each time that it is: the id's number and the entry's."""
    keys = densified(trace.graph, trace.tensor_of(coordinates).operand)
    members = compress(trace.graph, group_by(trace.graph, [keys], [extent])).members
    assert members is not None
    rows = trace.tensor_of(splicing.take(trace, (0,), False, TensorTracer(trace, members, None), ids))
    turns, places = (level_coordinates_of(trace, rows, depth).astype(np.int64) for depth in range(2))
    return turns, places
