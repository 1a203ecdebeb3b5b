"""Stacking, triangles, transposes and reshapes. Dense arrays in give a dense array out."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from sparsa import heuristics
from sparsa.array import interop, sparse_interop
from sparsa.array.constructors import asarray
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import ArrayResult, ShapeLike, TensorLike
from sparsa.compiler.formats.format import is_dense
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.graph.views import is_packed
from sparsa.compiler.notation.sizes import constant_size
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops import dense_indexing, splicing
from sparsa.ops.assembling import can_map_entries, map_entries
from sparsa.ops.in_place import as_view
from sparsa.ops.placement import as_program, needs_program
from sparsa.ops.restructuring import is_looked_up, restructure, structural
from sparsa.storage import structure
from sparsa.storage.checks import checked_integer
from sparsa.tracing.number_tracers import SizeTracer, derived_size
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.tracer import TensorTracer, Tracer


def _operand(x: Any) -> Tensor | Array:
    """A sparse tensor, or a NumPy array."""
    if isinstance(x, Tensor):
        return x.to_numpy() if is_dense(x.format) else x
    return asarray(x) if interop.is_scipy(x) or interop.is_sparse_torch(x) else interop.value_array(x, "the array")


def _dense_result(array: Array, *operands: Any) -> Any:
    return interop.to_dense_torch(array) if any(map(interop.is_torch, operands)) else array


def relabelled(x: Tensor, axes: Any) -> Tensor:
    """A tensor's transpose, which is the same values under another pattern."""
    return Tensor._sharing(x._pattern.transposed(structure.checked_axes(axes, x.ndim)), x._values)


def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> ArrayResult:
    """The dimensions in the order `axes`, by default reversed. Nothing is copied.

    Parameters
    ----------
    x
        A dense or sparse array.
    axes
        A permutation of the dimensions.

    Returns
    -------
    ndarray or Tensor
        A sparse result has the same storage under another format, so `csr` becomes `csc`.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.transpose(A)
    Tensor(shape=(3, 2), nnz=3, dtype=float64, format='csc')
    """
    if isinstance(x, Tensor) and not is_dense(x.format):
        return relabelled(x, axes)
    if (trace := CURRENT.get()) and needs_program(x):
        order = structure.checked_axes(axes, (x := trace.lift(x)).ndim)
        back, trace.root.is_row_major = np.argsort(order).tolist(), False
        return as_view(
            x,
            lambda x: dense_indexing.transpose(trace, x, order),
            lambda _, y: dense_indexing.transpose(trace, y, back),
        )
    if needs_program(x):
        return as_program(transpose, [x], axes)
    operand = _operand(x)
    result = operand.transpose(structure.checked_axes(axes, operand.ndim))
    return result if isinstance(result, Tensor) else _dense_result(result, x)


def reshape(x: TensorLike, shape: ShapeLike) -> ArrayResult:
    """The same elements in another shape, in C order.

    Parameters
    ----------
    x
        A dense or sparse array.
    shape
        The new sizes. One may be -1, and is then inferred.

    Returns
    -------
    ndarray or Tensor
        Sparse if `x` is.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.reshape(A, (3, -1)).to_numpy()
    array([[1., 0.],
           [2., 0.],
           [3., 0.]])
    """
    if trace := CURRENT.get():
        is_fixed = isinstance(x, Tensor) and not needs_program(x) and not any(map(_is_traced, _sizes_in(shape)))
        if not is_fixed:
            return _reshape_traced(trace, trace.lift(x), shape)
    elif needs_program(x):
        return as_program(reshape, [x], shape)
    operand = _operand(x)
    sizes = structure.resolved_shape(shape, operand.shape)
    if isinstance(operand, Tensor):
        is_usual = (
            operand.format == sparse_interop.CSR
            and sizes != operand.shape
            and len(sizes) > 0
            and sizes[0] <= heuristics.MOST_DENSE_ROWS
        )
        if is_usual and splicing.repays_compiling("reshape", operand.nnz):
            return call(_reshape_to, (), (operand, *sizes))
        return operand._moved(structure.reshape(operand._pattern, sizes))
    return _dense_result(operand.reshape(sizes), x)


def _reshape_to(trace: Trace, x: Tracer, *shape: Tracer) -> Any:
    return _reshape_traced(trace, x, shape)


def _sizes_in(shape: Any) -> Iterable[Any]:
    return shape if isinstance(shape, tuple | list) else (shape,)


def _is_traced(value: Any) -> bool:
    return isinstance(value, Tracer)


def _reshaped(tensor: Tensor, *sizes: Array) -> Any:
    return tensor.reshape(*map(int, sizes))


def _fits_an_index(trace: Trace, x: Tracer) -> bool:
    return all(trace.graph.is_at_most(size, 2 ** (62 // x.ndim)) for size in x.sizes)


def _renumbered(coordinates: Sequence[Any], old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    """The coordinates in a new shape of the same places in C order."""
    place, digits = coordinates[0], []
    for coordinate, size in zip(coordinates[1:], old[1:]):
        place = place * size + coordinate
    for size in reversed(new[1:]):
        digits.append(place % size)
        place = place // size
    return [place, *reversed(digits)]


def _reshape_traced(trace: Trace, x: Tracer, shape: Any) -> Any:
    if not x.is_sparse:
        # NumPy shares the memory of a row-major array, and copies most others.
        is_shared = isinstance(x, TensorTracer) and is_packed(x.operand) and trace.root.is_row_major and not x.alias
        write = (lambda base, new: dense_indexing.reshape(trace, new, base.shape)) if is_shared else None
        return as_view(x, lambda array: dense_indexing.reshape(trace, array, shape), write)
    sizes = dense_indexing.resolved_sizes(trace, x, shape)
    numbers = [SizeTracer(trace, size) for size in sizes]
    tensor = trace.tensor_of(x)
    is_fixed = is_looked_up(trace, tensor, [trace.lift(size) for size in _sizes_in(shape)])
    if sizes and not is_fixed and can_map_entries(trace, [x]) and _fits_an_index(trace, x):
        return map_entries(trace, [x], lambda _, *own: _renumbered(own, x.shape, numbers), sizes)
    return restructure(trace, "reshape", _reshaped, [x], sizes, numbers)


def tril(x: TensorLike, k: SupportsIndex = 0) -> ArrayResult:
    """The entries on and below diagonal `k` of the last two dimensions.

    Parameters
    ----------
    x
        A dense or sparse array of at least two dimensions.
    k
        0 is the main diagonal, and positive ones lie above it.

    Returns
    -------
    ndarray or Tensor
        Sparse if `x` is.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.tril(A).to_numpy()
    array([[1., 0., 0.],
           [0., 3., 0.]])
    """
    return _triangle(x, k, lower=True)


def triu(x: TensorLike, k: SupportsIndex = 0) -> ArrayResult:
    """The entries on and above diagonal `k` of the last two dimensions.

    Parameters
    ----------
    x
        A dense or sparse array of at least two dimensions.
    k
        0 is the main diagonal, and positive ones lie above it.

    Returns
    -------
    ndarray or Tensor
        Sparse if `x` is.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.triu(A, 1).to_numpy()
    array([[0., 0., 2.],
           [0., 0., 0.]])
    """
    return _triangle(x, k, lower=False)


_sparse_triangle = structural(structure.triangle)


def _triangle(x: Any, k: Any, lower: bool) -> Any:
    trace = CURRENT.get()
    if not trace and needs_program(x):
        return as_program(_triangle, [x], k, lower)
    operand = trace.lift(x) if trace else _operand(x)
    if operand.ndim < 2:
        raise SparsaValueError(f"a triangle needs at least 2 dimensions, and the shape is {operand.shape}")
    if trace and isinstance(operand, Tracer):
        if (k := trace.lift(k)).ndim or k.dtype.kind not in "iu":
            raise SparsaTypeError(f"k must be an integer, not {k.dtype} of shape {k.example_shape}")
        is_sparse = operand.is_sparse
        return _sparse_triangle(operand, k, lower) if is_sparse else dense_indexing.triangle(trace, operand, k, lower)
    diagonal = max(-operand.shape[-2], min(checked_integer(k, "k"), operand.shape[-1]))
    if isinstance(operand, Tensor):
        return _sparse_triangle(operand, diagonal, lower)
    return _dense_result(np.tril(operand, diagonal) if lower else np.triu(operand, diagonal), x)


def concatenate(arrays: Iterable[TensorLike], axis: SupportsIndex | None = 0) -> ArrayResult:
    """Joins arrays along an axis, or flattened if it is None.

    Parameters
    ----------
    arrays
        Dense or sparse arrays, whose shapes differ only along `axis`.
    axis
        The dimension to join along.

    Returns
    -------
    ndarray or Tensor
        Sparse if any of the arrays is, and it then stores every element of the dense ones.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.concatenate([A, A])
    Tensor(shape=(4, 3), nnz=6, dtype=float64, format='csr')
    """
    arrays = _listed(arrays)
    if axis is None:
        arrays, axis = [reshape(array, -1) for array in arrays], 0
    return _join(arrays, axis, new_axis=False)


def stack(arrays: Iterable[TensorLike], axis: SupportsIndex = 0) -> ArrayResult:
    """Joins arrays of one shape along a new axis.

    Parameters
    ----------
    arrays
        Dense or sparse arrays.
    axis
        The place of the new dimension in the result.

    Returns
    -------
    ndarray or Tensor
        Sparse if any of the arrays is, and it then stores every element of the dense ones.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.stack([A, A])
    Tensor(shape=(2, 2, 3), nnz=6, dtype=float64, format='csf')
    """
    return _join(_listed(arrays), axis, new_axis=True)


def _listed(arrays: Iterable[Any]) -> list[Any]:
    if not np.iterable(arrays):
        raise SparsaTypeError(f"expected a sequence of arrays to join, not {type(arrays).__name__}")
    if not (listed := list(arrays)):
        raise SparsaValueError("there must be at least one array to join")
    return listed


def _join_each(*arguments: Any) -> Any:
    return _join(list(arguments[:-2]), *arguments[-2:])


def _join(arrays: list[Any], axis: Any, new_axis: bool) -> Any:
    trace = CURRENT.get()
    if not trace and any(map(needs_program, arrays)):
        return as_program(_join_each, arrays, axis, new_axis)
    operands: list[Any] = [trace.lift(array) if trace else _operand(array) for array in arrays]
    shapes = [operand.example_shape if trace else operand.shape for operand in operands]
    first = shapes[0]
    axis = structure.checked_axis(axis, len(first) + new_axis)
    for number, shape in enumerate(shapes):
        differing = {dimension for dimension, sizes in enumerate(zip(first, shape)) if sizes[0] != sizes[1]}
        if len(shape) != len(first) or differing - (set() if new_axis else {axis}):
            rule = "must be the same" if new_axis else f"may differ only along axis {axis}"
            raise SparsaValueError(f"array {number} has shape {shape} and array 0 has {first}; they {rule}")
    if trace:
        return _join_traced(trace, operands, axis, new_axis)
    dense = [operand for operand in operands if not isinstance(operand, Tensor)]
    if len(dense) == len(operands):
        return _dense_result(np.stack(dense, axis) if new_axis else np.concatenate(dense, axis), *arrays)
    tensors = [asarray(operand) for operand in operands]
    is_usual = not dense and splicing.can_splice(tensors) and len({tensor.dtype for tensor in tensors}) == 1
    if is_usual and splicing.repays_compiling(f"join {new_axis}", sum(tensor.nnz for tensor in tensors)):
        if new_axis:
            return as_program(_join_each, tensors, axis, new_axis)
        if sum(shape[axis] for shape in shapes) <= heuristics.MOST_DENSE_ROWS:
            return call(splicing.join, (axis, True), tensors)
    permutation = structure.join([tensor._pattern for tensor in tensors], axis, new_axis)
    given = [tensor._stored_values() for tensor in tensors]
    dtypes = [values.dtype for values in given if values is not None]
    if not dtypes:
        return Tensor._of(permutation.pattern, permutation.apply(None))
    try:
        dtype = np.result_type(*dtypes)
    except TypeError:
        raise SparsaTypeError(f"{', '.join(map(str, dtypes))} have no common type; use astype") from None
    pieces = [np.ones(t._pattern.value_count, dtype) if values is None else values for t, values in zip(tensors, given)]
    return Tensor._of(permutation.pattern, permutation.apply(np.concatenate(pieces, dtype=dtype)))


def _joined(axis: int, new_axis: bool, *tensors: Tensor) -> Any:
    return _join(list(tensors), axis, new_axis)


def _placing(pieces: Sequence[Any], axis: int, new_axis: bool) -> Callable[..., list[Any]]:
    """Gives the coordinates in the whole of one piece's entries."""
    for piece, dimension in itertools.product(pieces, range(pieces[0].ndim)):
        if new_axis or dimension != axis:
            piece.sizes[dimension].unify(pieces[0].sizes[dimension])

    def place(number: int, *own: Any) -> list[Any]:
        if new_axis:
            return [*own[:axis], number, *own[axis:]]
        return [*own[:axis], own[axis] + sum(piece.shape[axis] for piece in pieces[:number]), *own[axis + 1 :]]

    return place


def _join_traced(trace: Trace, pieces: list[Tracer], axis: int, new_axis: bool) -> Tracer:
    if not any(piece.is_sparse for piece in pieces):
        return (dense_indexing.stack if new_axis else dense_indexing.concatenate)(trace, pieces, axis)
    sizes = list(pieces[0].sizes)
    if new_axis:
        sizes.insert(axis, constant_size(len(pieces)))
    else:
        sizes[axis] = functools.reduce(functools.partial(derived_size, trace, "add"), (p.sizes[axis] for p in pieces))
    if trace.is_on_cpu and not new_axis and splicing.can_splice(pieces):
        if trace.graph.is_at_most(sizes[axis], heuristics.MOST_DENSE_ROWS):
            return splicing.join(trace, axis, False, *pieces)
    tensors = [*map(trace.tensor_of, pieces)]
    if can_map_entries(trace, pieces):
        return map_entries(trace, pieces, _placing(tensors, axis, new_axis), sizes)
    return restructure(trace, "join", functools.partial(_joined, axis, new_axis), pieces, sizes)
