"""Indexing, reshaping and joining under a trace. On dense values they are index expressions, which fuse."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.array import interop
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.indirect import checked_subscript
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.graph.views import View, concatenated, densified, from_pieces, is_packed, reshaped, size_value
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    DType,
    Expression,
    Index,
    Number,
    Operand,
    accesses,
    apply,
    free_indices,
    indices_for,
    substitute,
)
from sparsa.compiler.notation.promotion import promote
from sparsa.compiler.notation.sizes import Size, constant_size
from sparsa.errors import SparsaIndexError, SparsaTypeError, SparsaValueError
from sparsa.storage.checks import checked_integer
from sparsa.storage.structure import checked_axes
from sparsa.tracing.number_tracers import LiteralTracer, NumberTracer, derived_size
from sparsa.tracing.terms import Term, apply_terms, kinds_of, literal, typed
from sparsa.tracing.trace import Trace, broadcast
from sparsa.tracing.tracer import TensorTracer, Tracer, misuse

_ZERO = Number(INDEX_DTYPE, 0)


def as_array(trace: Trace, x: Tracer) -> TensorTracer:
    """A plain array, which unlike a tensor in a blocked dense format takes any subscripts."""
    tensor = trace.tensor_of(x)
    return TensorTracer(trace, densified(trace.graph, tensor.operand), tensor.kind) if tensor.has_pattern else tensor


def transpose(trace: Trace, x: Tracer, axes: Any) -> Tracer:
    indices = indices_for(x.sizes)
    return trace.define([indices[axis] for axis in checked_axes(axes, x.ndim)], x.at(indices))


def resolved_sizes(trace: Trace, x: Tracer, shape: Any) -> list[Size]:
    wanted = [trace.lift(size) for size in (shape if np.iterable(shape) else (shape,))]
    sizes = [
        None if isinstance(s, LiteralTracer) and s.example == -1 else s.as_size("each size in a shape") for s in wanted
    ]
    multiply = functools.partial(derived_size, trace, "multiply")
    count, given = (functools.reduce(multiply, filter(None, side), constant_size(1)) for side in (x.sizes, sizes))
    if sizes.count(None) == 1 and not trace.graph.is_at_most(given, 0):
        # Rows that are only split or merged keep their count, by which later steps know them to be the same rows.
        keeps_rows = (
            sizes[0] is None and len(sizes) > 1 < x.ndim and x.sizes[0].example * given.example == count.example
        )
        rest = x.sizes[0] if keeps_rows else derived_size(trace, "floor_divide", count, given)
        sizes[sizes.index(None)] = rest
        given = multiply(given, rest)
    if None in sizes or given.example != count.example:
        raise SparsaValueError(
            f"cannot reshape {x.example_shape} into {tuple(size.example if size else -1 for size in sizes)}"
        )
    given.unify(count)
    return [size for size in sizes if size]


def reshape(trace: Trace, x: Tracer, shape: Any) -> Tracer:
    """A view needs its source stored, so what can be said with subscripts is."""
    sizes, array = resolved_sizes(trace, x, shape), as_array(trace, x)
    old, new = ([size for size in own if size.constant != 1] for own in (array.sizes, sizes))
    indices = indices_for(sizes)
    if len(old) == len(new) and all(_is_same(*pair) for pair in zip(old, new)):
        kept = (index for index in indices if index.extent.constant != 1)
        element = Access(array.operand, tuple(_ZERO if size.constant == 1 else next(kept) for size in array.sizes))
    elif sizes and (gather := _gathered_rows(trace.graph, array.operand)) and sizes[0].root is array.sizes[0].root:
        table, id = gather.value.operand, substitute(gather.value.subscripts[0], {gather.row: indices[0]})
        element = Access(reshaped(trace.graph, table, [table.shape[0], *sizes[1:]]), (id, *indices[1:]))
    else:
        return TensorTracer(trace, reshaped(trace.graph, array.operand, sizes), x.kind)
    return TensorTracer(trace, define(trace.graph, indices, element), x.kind)


def _is_same(one: Size, other: Size) -> bool:
    return one.root is other.root or (one.constant is not None and one.constant == other.constant)


class _Gather(NamedTuple):
    value: Access
    row: Index


def _gathered_rows(graph: Graph, array: Operand) -> _Gather | None:
    """How an array was made, if that is as `table[ids]` from a table that the program computes."""
    made = {node.result: node for node in graph.nodes if isinstance(node, Compute | View)}
    node = made.get(array)
    if not (isinstance(node, Compute) and node.differentiable and isinstance(value := node.value, Access)):
        return None
    if not (array.shape and value.subscripts and value.operand in made and is_packed(value.operand)):
        return None
    row, *columns = node.target.subscripts
    is_lookup = bool(accesses(value.subscripts[0])) and free_indices(value.subscripts[0]) == [row]
    is_whole = [*value.subscripts[1:]] == columns and all(map(_is_same, value.operand.shape[1:], array.shape[1:]))
    return _Gather(value, node.target.indices[0]) if is_lookup and is_whole else None


def triangle(trace: Trace, x: Tracer, k: Tracer, lower: bool) -> Tracer:
    indices = indices_for(x.sizes)
    offset = typed(apply("subtract", indices[-1], indices[-2]))
    inside = apply_terms("less_equal" if lower else "greater_equal", [offset, k.at(())])
    element = x.at(indices).expression
    return trace.define(indices, typed(apply("where", inside.expression, element, Number(element.dtype, 0))))


def slice_range(trace: Trace, item: slice, size: Size) -> tuple[Size, int, Size]:
    """The first place that a slice takes from an axis, its step, and how many places it takes."""
    step = 1 if item.step is None else checked_integer(item.step, "a slice's step")
    if not step:
        raise SparsaValueError("a slice's step cannot be zero")
    if item.start is None and item.stop is None and step == 1:
        return constant_size(0), 1, size
    derive = functools.partial(derived_size, trace)
    low, high = (constant_size(0), size) if step > 0 else (constant_size(-1), derive("subtract", size, 1))

    def clamped(bound: Any, default: Size) -> Size:
        if bound is None:
            return default
        number = trace.lift(bound)
        if not (isinstance(number, NumberTracer) and number.is_integer):
            raise misuse("this slices by a computed value", "Use sa.take with start + sa.arange(length).")
        place = derive("add", size, number.symbol()) if trace.graph.is_at_most(number.symbol(), -1) else number.symbol()
        return derive("maximum", derive("minimum", place, high), low)

    start, stop = clamped(item.start, low if step > 0 else high), clamped(item.stop, high if step > 0 else low)
    reach = derive("subtract", *((stop, start) if step > 0 else (start, stop)))
    return start, step, derive("floor_divide", derive("add", derive("maximum", reach, 0), abs(step) - 1), abs(step))


def _slice(trace: Trace, item: slice, size: Size) -> tuple[Index, Expression]:
    start, step, count = slice_range(trace, item, size)
    index = Index("i", count)
    if item.start is None and item.stop is None and step == 1:
        return index, index
    return index, apply("add", size_value(start), apply("multiply", Number(INDEX_DTYPE, step), index))


def _position(trace: Trace, item: LiteralTracer, size: Size, axis: int) -> Expression:
    place = item.__index__()
    if trace.graph.is_at_most(size, max(place, -place - 1)):
        raise SparsaIndexError(f"index {place} is out of range for axis {axis}, of size {size.example}")
    return size_value(derived_size(trace, "add", size, place) if place < 0 else constant_size(place))


def _dimensions_used(item: Any) -> int:
    if str(interop.numpy_dtype(getattr(item, "dtype", None))) == "bool":
        return int(item.ndim)
    return int(item is not None and item is not Ellipsis)


def expanded_key(key: Any, rank: int) -> list[Any]:
    """With a slice for each dimension that the key leaves out.

    A `...` between two items stays if it stands for nothing, since ids on either side of it are not adjacent.
    """
    items = list(key) if isinstance(key, tuple) else [key]
    used = sum(map(_dimensions_used, items))
    gaps = [place for place, item in enumerate(items) if item is Ellipsis]
    if used > rank or len(gaps) > 1:
        raise SparsaIndexError(
            f"too many indices for {rank} dimensions" if used > rank else "an index has at most one ..."
        )
    place = gaps[0] if gaps else len(items)
    if used == rank and 0 < place < len(items) - 1:
        return items
    return [*items[:place], *[slice(None)] * (rank - used), *items[place + 1 :]]


def require_ids(ids: Tracer, name: str, rank: int | None = None) -> None:
    if ids.dtype.kind not in "iu" or ids.is_sparse:
        raise SparsaTypeError(f"{name} must be dense integers, not {'sparse ' * ids.is_sparse}{ids.dtype}")
    if rank is not None and ids.ndim != rank:
        raise SparsaValueError(f"{name} must have {rank} dimension(s) here, and its shape is {ids.example_shape}")


def getitem(trace: Trace, x: Tracer, key: Any) -> Tracer:
    """As NumPy, except that a negative id is an error."""
    items: list[Any] = [
        i if i is None or i is Ellipsis or isinstance(i, slice) else trace.lift(i, "ids")
        for i in expanded_key(key, x.ndim)
    ]
    selectors = [place for place, item in enumerate(items) if isinstance(item, Tracer)]
    for ids in (items[place] for place in selectors):
        if ids.dtype == bool and ids.ndim:
            raise misuse("the size of this result depends on a mask", "Use sa.where, or pass the mask's indices.")
        require_ids(ids, "ids")
    looked_up, terms = broadcast([items[place] for place in selectors]) if selectors else ((), [])
    indices: list[Index] = []
    subscripts: list[Expression] = []
    is_adjacent = selectors == list(range(selectors[0], selectors[-1] + 1)) if selectors else True
    for place, item in enumerate(items):
        if selectors and place == (selectors[0] if is_adjacent else 0):
            indices += looked_up
        if item is Ellipsis:
            continue
        size = x.sizes[len(subscripts)] if item is not None else constant_size(1)
        if item is None:
            indices.append(Index("new", size))
        elif isinstance(item, slice):
            index, subscript = _slice(trace, item, size)
            indices.append(index)
            subscripts.append(subscript)
        elif isinstance(item, LiteralTracer):
            subscripts.append(_position(trace, item, size, len(subscripts)))
        else:
            subscripts.append(checked_subscript(trace.graph, terms[selectors.index(place)].expression, size))
    return trace.define(indices, (x if x.is_sparse else as_array(trace, x)).at(subscripts))


def _are_patterns(pieces: Sequence[Tracer]) -> bool:
    return all(piece.kind is None for piece in pieces)


def _joined_dtype(pieces: Sequence[Tracer]) -> DType:
    return promote(*kinds_of([Term(piece.kind, literal(0).as_type) for piece in pieces]))


def _are_many(trace: Trace, pieces: Sequence[Tracer]) -> bool:
    """A few pieces make one expression, which fuses with its neighbours. More are stored side by side."""
    return len(pieces) > (heuristics.FEW_JOINED_ARRAYS if trace.is_on_cpu else heuristics.MOST_JOINED_ARRAYS)


def _joined(trace: Trace, pieces: Sequence[Tracer], arrays: Sequence[Operand], axis: int) -> Operand:
    dtype = _joined_dtype(pieces)
    return concatenated(trace.graph, [densified(trace.graph, array, dtype) for array in arrays], axis)


def _as_result(trace: Trace, pieces: Sequence[Tracer], joined: Operand) -> Tracer:
    """A copy, since only a kernel can write a loop's carry or an `out`. Where none is needed, none is made."""
    indices = indices_for(joined.shape)
    return trace.define(indices, typed(Access(joined, indices), adopts=_are_patterns(pieces)))


def concatenate(trace: Trace, pieces: Sequence[Tracer], axis: int) -> Tracer:
    first, arrays = pieces[0], [as_array(trace, piece).operand for piece in pieces]
    for piece in pieces:
        for dimension, (size, other) in enumerate(zip(piece.sizes, first.sizes)):
            if dimension != axis:
                size.unify(other)
    if _are_many(trace, pieces):
        return _as_result(trace, pieces, _joined(trace, pieces, arrays, axis))
    ends = [constant_size(0)]
    for piece in pieces:
        ends.append(derived_size(trace, "add", piece.sizes[axis], ends[-1]))
    indices = indices_for([*first.sizes[:axis], ends[-1], *first.sizes[axis + 1 :]])
    value = from_pieces(trace.graph, arrays, ends, indices, axis, _joined_dtype(pieces))
    return trace.define(indices, typed(value, adopts=_are_patterns(pieces)))


def _stack_many(trace: Trace, pieces: Sequence[Tracer], axis: int) -> Tracer:
    """A concatenation along the dimension that follows the new one has the same elements in the same order."""
    graph, sizes, arrays = trace.graph, pieces[0].sizes, [as_array(trace, piece).operand for piece in pieces]
    for array in arrays:
        for size, other in zip(array.shape, sizes):
            size.unify(other)
    if axis == len(sizes):
        arrays = [reshaped(graph, array, [*sizes, constant_size(1)]) for array in arrays]
    shape = *sizes[:axis], constant_size(len(pieces)), *sizes[axis:]
    return _as_result(trace, pieces, reshaped(graph, _joined(trace, pieces, arrays, axis), shape))


def stack(trace: Trace, pieces: Sequence[Tracer], axis: int) -> Tracer:
    if _are_many(trace, pieces):
        return _stack_many(trace, pieces, axis)
    inner, terms = broadcast(pieces)
    dtype, which = promote(*kinds_of(terms)), Index("which", constant_size(len(pieces)))
    value = terms[-1].as_type(dtype)
    for number in reversed(range(len(pieces) - 1)):
        value = apply(
            "where", apply("equal", which, Number(np.dtype(np.int64), number)), terms[number].as_type(dtype), value
        )
    return trace.define([*inner[:axis], which, *inner[axis:]], typed(value, adopts=_are_patterns(pieces)))
