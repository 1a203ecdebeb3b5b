"""Builds patterns from coordinates by the native sort: the constructors on traced values, and any map of entries."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.array import constructors, generators, interop
from sparsa.array.constructors import Duplicates, optional_dtype
from sparsa.array.devices import any_on_gpu
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import DTypeLike, ShapeLike, TensorLike
from sparsa.compiler.formats.format import AnyFormat, may_repeat, parts_of
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.graph.grouping import bags, compress, group_by, sum_by_keys
from sparsa.compiler.graph.indirect import checked_subscript
from sparsa.compiler.graph.passes.prelude import id_inputs_of
from sparsa.compiler.graph.places import can_assemble, coordinates, has_places
from sparsa.compiler.graph.views import densified
from sparsa.compiler.notation.expressions import Index, Number, indices_for
from sparsa.compiler.notation.presence import deciding_depth
from sparsa.compiler.notation.sizes import Size
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaIndexError, SparsaValueError
from sparsa.ops import creation, dense_indexing
from sparsa.ops.restructuring import restructured_format
from sparsa.ops.splicing import repays_compiling
from sparsa.storage.checks import checked_shape
from sparsa.storage.sorting import is_sorted
from sparsa.storage.structure import default_format
from sparsa.tracing.number_tracers import NumberTracer, SizeTracer, derived_size
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.traced_entries import converted, level_coordinates_of, stored_values_of
from sparsa.tracing.tracer import TensorTracer, Tracer, misuse
from sparsa.transforms.jit import jit


def _trace_of(*arguments: Any) -> Trace | None:
    """The trace that is running, if any of the arguments, or of their items, is traced."""
    if (trace := CURRENT.get()) is None:
        return None
    items = itertools.chain(arguments, *(own for own in arguments if isinstance(own, list | tuple)))
    return trace if any(isinstance(item, Tracer) for item in items) or _are_on_gpu(*arguments) else None


def _are_on_gpu(*arguments: Any) -> bool:
    return any_on_gpu(own[0] if isinstance(own, list | tuple) and own else own for own in arguments)


@functools.cache
def _as_program(constructor: Callable[..., Any]) -> Any:
    """Arrays on a GPU stay there, so a program builds their pattern even outside a trace."""
    return jit(constructor)


def assembled(
    trace: Trace,
    keys: Sequence[Tracer],
    values: Tracer | None,
    shape: Sequence[Size],
    format: AnyFormat,
    are_distinct: bool = False,
) -> TensorTracer:
    """The keys are vectors of coordinates that lie in range. Repeats are summed, unless the format keeps them."""
    graph, order = trace.graph, [coordinate.base.dimension for coordinate in parts_of(format)[0].coordinates]
    packed = [densified(graph, trace.tensor_of(keys[dimension]).operand) for dimension in order]
    groups, place = (
        group_by(graph, packed, [shape[dimension] for dimension in order]),
        Index("place", packed[0].shape[0]),
    )
    if values is None and (are_distinct or may_repeat(format)):
        pattern = compress(graph, groups, format).pattern
        assert pattern is not None
        return TensorTracer(trace, pattern, None)
    term = Number(np.dtype(np.float64), 1) if values is None else values.at([place]).expression
    summed = sum_by_keys(graph, groups, format, place, (), term, are_distinct)
    return TensorTracer(trace, summed, None) if values is None else TensorTracer(trace, summed)


def listed(trace: Trace, x: Any) -> TensorTracer:
    """The same entries in a format whose positions are just those. A dense array has them all."""
    format = x.operand.format if x.is_sparse else None
    if format and has_places(format) and deciding_depth(parts_of(format)[0]) == x.ndim:
        return trace.tensor_of(x)
    wanted = default_format(x.ndim, bool(format and may_repeat(format)), dense_rows=False)
    if format:
        return trace.tensor_of(converted(trace, wanted, False, x))
    return trace.tensor_of(trace.define(indices := indices_for(x.sizes), x.at(indices), format=wanted))


def entry_coordinates(trace: Trace, x: TensorTracer) -> list[Any]:
    """A vector for each dimension of a `listed` tensor."""
    depths = [coordinate.base.dimension for coordinate in parts_of(x.operand.format)[0].coordinates]
    return [level_coordinates_of(trace, x, depths.index(dimension)).astype(np.int64) for dimension in range(x.ndim)]


def assembled_format(trace: Trace, sources: Sequence[TensorTracer], shape: Sequence[Size]) -> AnyFormat:
    """That of a restructured tensor. If sorting cannot give it, as with narrow indices, it is the default one."""
    format = restructured_format(trace, sources, shape)
    has_dense_rows = trace.graph.is_at_most(shape[0], heuristics.MOST_DENSE_ROWS)
    return format if can_assemble(format) else default_format(len(shape), may_repeat(format), has_dense_rows)


def can_map_entries(trace: Trace, sources: Sequence[Tracer]) -> bool:
    return trace.is_on_cpu and all(source.ndim for source in sources)


def map_entries(
    trace: Trace, sources: Sequence[Any], move: Callable[..., Sequence[Any]], shape: Sequence[Size]
) -> Tracer:
    """`move(number, *coordinates)` gives the new coordinates of one source's entries, and brings no two together."""
    format = assembled_format(trace, [*map(trace.tensor_of, sources)], shape)
    keys, sources = [], [listed(trace, source) for source in sources]
    for number, source in enumerate(sources):
        own = entry_coordinates(trace, source)
        keys.append([creation.full(own[0].shape, key, np.int64) for key in move(number, *own)])
    has_values = any(source.operand.has_values for source in sources)
    values = _joined(trace, [*map(stored_values_of, sources)]) if has_values else None
    return assembled(trace, [_joined(trace, own) for own in zip(*keys)], values, shape, format, are_distinct=True)


def _joined(trace: Trace, vectors: Sequence[Any]) -> Tracer:
    return vectors[0] if len(vectors) == 1 else dense_indexing.concatenate(trace, vectors, 0)


def _from_coordinates(
    trace: Trace, format: Any, keep: bool, dtype: Any, shape: Sequence[Any], keys: Sequence[Any], values: Any
) -> Tracer:
    graph, sizes = trace.graph, [trace.lift(size).as_size("each size in a shape") for size in shape]
    keys = [trace.tensor_of(trace.lift(key, "coords")) for key in keys]
    if len(keys) != len(sizes) or not keys:
        raise SparsaValueError(f"coords has {len(keys)} rows, and the shape has {len(sizes)} dimensions")
    values = None if values is None else trace.lift(values, "values")
    if dtype is not None:
        values = creation.ones(keys[0].shape, dtype) if values is None else values.astype(dtype)
    vectors = {f"coords[{axis}]": key for axis, key in enumerate(keys)} | ({} if values is None else {"values": values})
    for name, vector in vectors.items():
        if vector.ndim != 1 or vector.example_shape != keys[0].example_shape:
            raise SparsaValueError(
                f"{name} has shape {vector.example_shape}, and must be a vector as long as coords[0]"
            )
        vector.sizes[0].unify(keys[0].sizes[0])
    for axis, (key, size) in enumerate(zip(keys, sizes)):
        dense_indexing.require_ids(key, f"coords[{axis}]")
        checked_subscript(graph, key.at([Index("i", key.sizes[0])]).expression, size)
    wanted = constructors.coordinates_format(format, len(sizes), keep)
    built = wanted
    if not can_assemble(wanted) or may_repeat(wanted) != keep:
        built = default_format(len(sizes), keep, graph.is_at_most(sizes[0], heuristics.MOST_DENSE_ROWS))
    return converted(trace, wanted, False, assembled(trace, keys, values, sizes, built))


def _traced_from_coo(
    trace: Trace, keys: Sequence[Any], values: Any, shape: Any, format: Any, keep: bool, dtype: Any
) -> Any:
    keys = [trace.tensor_of(trace.lift(key, "coords")) for key in keys]
    result = _from_coordinates(trace, format, keep, dtype, [*shape] if np.iterable(shape) else [shape], keys, values)
    trace.graph.id_inputs += id_inputs_of(trace.graph, [key.operand for key in keys]) or ()
    return result


def _at_once(trace: Trace, format: Any, keep: bool, rank: int, *given: Tracer) -> Tracer:
    return _from_coordinates(trace, format, keep, None, given[:rank], given[rank : 2 * rank], (*given, None)[2 * rank])


def _natively(coords: Any, values: Any, shape: Any, format: Any, keep: bool) -> Tensor | None:
    """None for what is small, or unusual in any way. The constructor then converts it, or says what is wrong."""
    rows: Sequence[Any] = (
        coords if type(coords) in (tuple, list) or (type(coords) is np.ndarray and coords.ndim == 2) else ()
    )
    vectors = [*rows, *([] if values is None else [values])]
    if not (len(rows) and all(type(own) is np.ndarray and own.shape == (len(rows[0]),) for own in vectors)):
        return None
    sizes = checked_shape(shape)
    wanted = constructors.coordinates_format(format, len(sizes), keep)
    is_plain_case = len(rows) == len(sizes) and all(row.dtype.kind == "i" for row in rows)
    if not (is_plain_case and can_assemble(wanted) and may_repeat(wanted) == keep):
        return None
    if not repays_compiling("from_coo", len(rows[0])):
        return None
    try:
        result: Tensor = call(_at_once, (wanted, keep, len(sizes)), (*sizes, *vectors))
    except SparsaIndexError:
        return None
    if values is not None and values.dtype.kind not in "biu" and not result.values.all():
        if np.signbit(values.real[values == 0]).any():  # a sum starts from +0.0, so it would lose that sign
            return None
    if result.nnz < len(rows[0]):
        return result
    if values is None:
        return result.pattern
    stored = [rows[coordinate.base.dimension] for coordinate in parts_of(wanted)[0].coordinates]
    return result.with_values(values) if is_sorted([row[:64] for row in stored]) and is_sorted(stored) else result


@functools.wraps(constructors.from_coo)
def from_coo(
    coords: TensorLike | Sequence[TensorLike],
    values: TensorLike | None = None,
    *,
    shape: ShapeLike,
    format: str | AnyFormat | None = None,
    duplicates: Duplicates = "sum",
    dtype: DTypeLike | None = None,
) -> Any:
    if CURRENT.get() is None and _are_on_gpu(coords, values):
        return _as_program(from_coo)(coords, values, shape=shape, format=format, duplicates=duplicates, dtype=dtype)
    listed: Any = coords if interop.is_torch(coords) and CURRENT.get() else interop.from_dense_torch(coords)
    keep = constructors.keeps_duplicates(duplicates)
    if trace := _trace_of(coords, values, shape):
        if not isinstance(listed, list | tuple) and (listed := trace.lift(listed, "coords")).ndim != 2:
            raise SparsaValueError(f"coords must have shape (ndim, nnz), not {listed.example_shape}")
        rows = (
            listed
            if isinstance(listed, list | tuple)
            else [listed[axis] for axis in range(listed.sizes[0].specialize())]
        )
        return _traced_from_coo(trace, rows, values, shape, format, keep, optional_dtype(dtype))
    if dtype is None and (result := _natively(listed, values, shape, format, keep)) is not None:
        return result
    return constructors.from_coo(coords, values, shape=shape, format=format, duplicates=duplicates, dtype=dtype)


@functools.wraps(constructors.from_csr)
def from_csr(
    indptr: TensorLike,
    indices: TensorLike,
    values: TensorLike | None = None,
    *,
    shape: ShapeLike,
    duplicates: Duplicates = "sum",
    dtype: DTypeLike | None = None,
) -> Any:
    if not (trace := _trace_of(indptr, indices, values, shape)):
        build = _as_program(from_csr) if _are_on_gpu(indptr, indices, values) else constructors.from_csr
        return build(indptr, indices, values, shape=shape, duplicates=duplicates, dtype=dtype)
    sizes: list[Any] = list(shape) if np.iterable(shape) else []
    if len(sizes) != 2:
        raise SparsaValueError("shape must have 2 dimensions")
    offsets, columns = trace.lift(indptr, "indptr"), trace.lift(indices, "indices")
    dense_indexing.require_ids(offsets, "indptr", 1)
    dense_indexing.require_ids(columns, "indices", 1)
    graph, count = trace.graph, trace.lift(sizes[0]).as_size("each size in a shape")
    if offsets.sizes[0].example != count.example + 1:
        raise SparsaValueError(
            f"indptr has {offsets.sizes[0].example} entries, and the shape needs {count.example + 1}"
        )
    derived_size(trace, "add", count, 1).unify(offsets.sizes[0])
    pattern = bags(graph, dense_indexing.as_array(trace, offsets).operand, (count, columns.sizes[0]))
    rows, keep = TensorTracer(trace, coordinates(graph, pattern, 0)), constructors.keeps_duplicates(duplicates)
    return _traced_from_coo(trace, [rows, columns], values, sizes, None, keep, optional_dtype(dtype))


def _signed_size(number: Tracer) -> Size:
    if not (isinstance(number, NumberTracer) and number.is_integer):
        raise misuse("the length of a diagonal depends on a computed value", "Pass each offset as an integer.")
    return number.symbol()


@functools.wraps(generators.diags)
def diags(
    diagonals: TensorLike | Sequence[TensorLike],
    offsets: int | Sequence[int] | Array = 0,
    shape: ShapeLike | None = None,
    format: str | AnyFormat | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    if not (trace := _trace_of(diagonals, offsets, shape)):
        build = _as_program(diags) if _are_on_gpu(diagonals) else generators.diags
        return build(diagonals, offsets, shape, format, dtype)
    listed: Any = diagonals
    numbers: Any = offsets
    if not isinstance(numbers, list | tuple | range) and not getattr(numbers, "ndim", 0):
        is_nested = isinstance(listed, list | tuple) and len(listed) == 1 and getattr(listed[0], "ndim", 0) == 1
        listed, numbers = listed if is_nested else [listed], [numbers]
    if len(listed) != len(numbers) or not len(numbers):
        raise SparsaValueError(f"there are {len(numbers)} offsets, so diagonals must be a sequence of as many")
    given: list[Any] = [trace.lift(diagonal, "diagonals").reshape(-1) for diagonal in listed]
    numbers = [SizeTracer(trace, _signed_size(trace.lift(number))) for number in numbers]
    if any(one == other for one, other in itertools.combinations(numbers, 2)):
        raise SparsaValueError("offsets has a repeat")
    sizes: Any = [given[0].shape[0] + abs(numbers[0])] * 2 if shape is None else shape
    rows, values = [], []
    for number, (diagonal, offset) in enumerate(zip(given, numbers)):
        top, left = (0, offset) if offset >= 0 else (-offset, 0)
        if (length := min(sizes[0] - top, sizes[1] - left)) < 0:
            raise SparsaValueError(f"offsets[{number}] lies outside the shape")
        if diagonal.shape[0] != 1 and diagonal.shape[0] < length:
            raise SparsaValueError(f"diagonals[{number}] is shorter than its diagonal of the shape")
        rows.append(creation.arange(length) + top)
        values.append(creation.full((length,), diagonal if diagonal.shape[0] == 1 else diagonal[:length]))
    keys = [_joined(trace, own) for own in (rows, [row + offset for row, offset in zip(rows, numbers)])]
    return _from_coordinates(trace, format, False, optional_dtype(dtype), sizes, keys, _joined(trace, values))
