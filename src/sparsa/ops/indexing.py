"""`x[key]`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa.array import interop, sparse_interop
from sparsa.array.devices import gpu_of
from sparsa.array.tensor import Tensor
from sparsa.compiler.formats.format import is_dense
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.notation.expressions import indices_for
from sparsa.compiler.notation.sizes import constant_size
from sparsa.ops import dense_indexing, sparse_indexing, splicing, ufuncs
from sparsa.ops.creation import arange
from sparsa.ops.in_place import as_view
from sparsa.ops.placement import is_captured
from sparsa.ops.restructuring import is_looked_up, restructure
from sparsa.ops.segments import segment_sum
from sparsa.storage import selection
from sparsa.tracing.number_tracers import NumberTracer
from sparsa.tracing.terms import literal
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.traced_entries import stored_values_of, with_stored_values
from sparsa.tracing.tracer import TensorTracer, Tracer
from sparsa.transforms.jit import run_traced


def getitem(x: Any, key: Any) -> Any:
    items = key if isinstance(key, tuple) else (key,)
    trace, is_on_gpu = CURRENT.get(), gpu_of(x) is not None
    if not trace and is_on_gpu:
        return _on_gpu(x, items) if not isinstance(x, Tensor) or is_dense(x.format) else run_traced(lambda t: t[key], x)
    if trace and is_captured(x) and any(map(_is_mask, items)):
        return _select_by_mask(trace, x, items)
    if isinstance(x, Tensor) and not (is_on_gpu or is_captured(x) or any(isinstance(item, Tracer) for item in items)):
        return _in_python(x, items)
    x = (trace or Trace()).lift(x)
    if not all(_is_mark(item) or isinstance(item, slice | int | np.integer | NumberTracer) for item in items):
        x._trace.root.is_row_major &= all(_is_mark(item) or isinstance(item, slice) for item in items[1:])
        return _traced(x, key)
    # Only some slices of some formats share a sparse tensor's values.
    return as_view(x, _Slicing(items), None if x.is_sparse else functools.partial(_with_slice, items))


class _Slicing:
    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items

    def __call__(self, x: Tracer) -> Any:
        return _traced(x, self.items)


def is_view_at(view: TensorTracer, x: Tracer, key: Any) -> bool:
    """Whether it was made as `x[key]`, from this very key."""
    if view.alias is None or view.alias.base is not x or not isinstance(view.alias.read, _Slicing):
        return False
    items = key if isinstance(key, tuple) else (key,)
    return len(items) == len(view.alias.read.items) and all(a is b for a, b in zip(items, view.alias.read.items))


def _with_slice(items: Sequence[Any], x: Any, new: Any) -> Any:
    """`x` with a slice replaced. The same slice of its elements' numbers says which of the new ones each becomes."""
    places = _traced(arange(x.size).reshape(x.shape), items).reshape(-1)
    sources = segment_sum(arange(1, places.shape[0] + 1), places, x.size).reshape(x.shape)
    if x._trace.graph.is_at_most(places.sizes[0], 0):
        return x
    return ufuncs.where(sources > 0, new.reshape(-1)[ufuncs.maximum(sources - 1, 0)], x)


def _is_mark(part: Any) -> bool:
    """Whether this part of a key has no value."""
    return part is None or part is Ellipsis


def _is_mask(item: Any) -> bool:
    return interop.is_scipy(item) or isinstance(item, Tensor) or getattr(item, "dtype", None) == np.dtype(bool)


def _plain_item(item: Any) -> Any:
    if interop.is_scipy(item):
        item = Tensor._of(*sparse_interop.from_scipy(item, None))
    if not isinstance(item, Tensor):
        return interop.from_dense_torch(item)
    if is_dense(item.format):
        return item.to_numpy()
    if (values := item._stored_values()) is None or values.dtype != bool:
        raise selection.BadIndexError(f"a sparse index must be a mask of booleans, not of {item.dtype}")
    return selection.sparse_mask(item._pattern, values)


def _is_major_range(x: Tensor, items: Sequence[Any]) -> bool:
    """Whether the key takes whole rows of a `csr` matrix, or whole columns of a `csc` one."""
    if x.format not in (sparse_interop.CSR, sparse_interop.CSC):
        return False
    major, minor = (*items, slice(None), slice(None))[:2][:: 1 if x.format == sparse_interop.CSR else -1]
    return isinstance(major, int | np.integer | slice) and sparse_indexing.is_whole(minor)


def _in_python(x: Tensor, given: Sequence[Any]) -> Any:
    items, is_tracked = tuple(map(_plain_item, given)), x._tracked_values() is not None
    chosen = selection.parse_key(items, x.shape)
    if not is_dense(x.format):
        if (spliced := splicing.selected(x, chosen)) is not None:
            return spliced
        result = x._moved(selection.select(x._pattern, chosen), may_share=_is_major_range(x, items))
        return result if result.ndim else result.to_torch() if is_tracked else result.to_numpy()[()]
    key = tuple(itertools.chain(*(item.indices if isinstance(item, selection.Mask) else (item,) for item in items)))
    if not is_tracked:
        return x.to_numpy()[key]
    places = np.array(np.arange(x.size).reshape(x.shape)[key])  # PyTorch has no negative steps
    return x.to_torch(copy=False).reshape(-1)[interop.to_dense_torch(places)]


def _on_gpu(array: Any, items: Sequence[Any]) -> Any:
    """Part of a dense array. Places and bounds are arguments, or each row or batch would be compiled for."""

    def numbers_in(item: Any) -> list[Any]:
        if isinstance(item, slice):
            return [item.start, item.stop]
        return [item] if isinstance(item, int | np.integer) and item >= 0 else []  # an id cannot count from the end

    def rebuilt(item: Any, numbers: list[Any]) -> Any:
        if isinstance(item, slice):
            return slice(numbers[0], numbers[1], item.step)
        return numbers[0] if numbers else item

    return run_traced(lambda array, given: array[tuple(map(rebuilt, items, given))], array, [*map(numbers_in, items)])


def _traced(x: Tracer, key: Any) -> Any:
    trace, items = x._trace, dense_indexing.expanded_key(key, x.ndim)
    if not x.is_sparse or all(_is_mark(item) or sparse_indexing.is_whole(item) for item in items):
        return dense_indexing.getitem(trace, x, key)
    if (spliced := _spliced(x, items := sparse_indexing.with_ids_for_masks(trace, x, items))) is not None:
        return spliced
    # The same key on a dense placeholder, which is never computed, gives the shape and checks the ids.
    indices = indices_for(x.sizes)
    sizes = dense_indexing.getitem(trace, trace.define(indices, literal(0)), tuple(items)).sizes
    parts = [
        part for item in items for part in ((item.start, item.stop, item.step) if isinstance(item, slice) else (item,))
    ]
    arguments = [trace.lift(part) for part in parts if not _is_mark(part)]
    if not is_looked_up(trace, tensor := trace.tensor_of(x), arguments):
        padded = [*items, *[None] * (not sizes)]
        if (result := sparse_indexing.selected(trace, tensor, padded, sizes or [constant_size(1)])) is not None:
            return result if sizes else result.sum().astype(x.dtype)
    marks = [part if _is_mark(part) else "value" for part in parts]  # a program must not keep the trace alive
    are_slices = [isinstance(item, slice) for item in items]

    select = functools.partial(_select, tuple(marks), tuple(are_slices), bool(sizes))
    result = restructure(trace, "select", select, [x], sizes or [constant_size(1)], arguments)
    return result if sizes else result.sum().astype(x.dtype)


def _spliced(x: Any, items: Sequence[Any]) -> Tracer | None:
    """None unless the key chooses rows and columns apart, of a matrix that has one of them compressed."""
    trace = x._trace
    if not (trace.is_on_cpu and splicing.can_splice([x])) or any(map(_is_mark, items)):
        return None
    given = {axis: trace.lift(item, "ids") for axis, item in enumerate(items) if not isinstance(item, slice)}
    shapes = [own.example_shape for own in given.values()]
    is_outer = (
        len(given) == 2 and len(shapes[0]) == 2 and shapes[0][1] == 1 and shapes[1][:-1] in ((), (1,)) and shapes[1]
    )
    if not (is_outer or [*map(len, shapes)] in ([], [1])) or any(own.is_sparse for own in given.values()):
        return None
    bounds = (part for item in items if isinstance(item, slice) for part in (item.start, item.stop, item.step))
    if not given and is_looked_up(trace, x, [trace.lift(part) for part in bounds if part is not None]):
        return None
    axes = tuple(axis for axis, item in enumerate(items) if axis in given or not sparse_indexing.is_whole(item))
    if axes != (int(x.format == sparse_interop.CSC),) and not splicing.can_take_columns(trace, x):
        return None
    for axis, own in given.items():
        for size in own.sizes[1:] if axis == 0 else own.sizes[:-1]:
            size.specialize()
        dense_indexing.require_ids(own, "ids")
    ids = (given[axis].reshape(-1) if axis in given else arange(x.shape[axis])[items[axis]] for axis in axes)
    return splicing.take(trace, axes, False, x, *ids)


def _select(marks: Sequence[Any], are_slices: Sequence[bool], has_sizes: bool, tensor: Tensor, *values: Array) -> Any:
    given = iter(value if value.ndim else value.item() for value in values)
    filled = iter([mark if _is_mark(mark) else next(given) for mark in marks])
    key = tuple(slice(*(next(filled) for _ in range(3))) if is_slice else next(filled) for is_slice in are_slices)
    return tensor[key if has_sizes else (*key, None)]


def _select_by_mask(trace: Trace, tensor: Tensor, items: Sequence[Any]) -> Any:
    """A captured tensor at a captured mask. The values are read at each call, and a changed mask traces again."""

    def parse() -> selection.Selection:
        return selection.parse_key([*map(_plain_item, items)], tensor.shape)

    chosen = parse()
    permutation = selection.select(tensor._pattern, chosen)
    numbers = permutation.apply(np.arange(1, tensor._pattern.value_count + 1))  # which leaves zero in padding
    assert numbers is not None

    def is_unchanged(flat: Sequence[Any]) -> bool:
        selectors = zip(parse().selectors, chosen.selectors)
        return all(isinstance(new, range) or np.array_equal(new, old) for new, old in selectors)

    trace.graph.conditions.append(is_unchanged)
    stored = stored_values_of(trace.tensor_of(tensor))[np.maximum(numbers - 1, 0)]
    values = ufuncs.where(numbers > 0, stored, tensor.dtype.type(0))
    return with_stored_values(trace.tensor_of(Tensor._of(permutation.pattern, None)), values)
