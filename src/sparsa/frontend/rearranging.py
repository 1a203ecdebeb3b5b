"""Stacking, triangles, transposes and reshapes. Dense arrays in give a dense array out."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.formats.format import is_dense
from sparsa.formats.levels import Array
from sparsa.frontend import foreign, indexing
from sparsa.frontend.arithmetic import OPERATORS
from sparsa.frontend.autograd import replay
from sparsa.frontend.constructors import asarray
from sparsa.frontend.devices import gpu_of
from sparsa.frontend.holders import Holder
from sparsa.frontend.repatterning import repattern
from sparsa.frontend.tensor import Tensor
from sparsa.frontend.terms import literal
from sparsa.frontend.traced import Traced
from sparsa.frontend.traced_numbers import TracedSize, derived_size
from sparsa.frontend.tracing import CURRENT, Trace
from sparsa.frontend.tracked import wants_gradient
from sparsa.graph.views import indices_for
from sparsa.notation.sizes import constant_size
from sparsa.storage import structure
from sparsa.storage.checks import checked_integer


def _operand(x: Any) -> Tensor | Array:
    """A sparse tensor, or a NumPy array."""
    if isinstance(x, Tensor):
        return x.to_numpy() if is_dense(x.format) else x
    return asarray(x) if foreign.is_scipy(x) or foreign.is_sparse_torch(x) else foreign.value_array(x, "the array")


def _is_replayed(x: Any) -> bool:
    """Whether NumPy cannot do the work: PyTorch wants a gradient, or the values are on a GPU."""
    return wants_gradient(x) or gpu_of(x) is not None


def _dense_result(array: Array, *operands: Any) -> Any:
    return foreign.to_dense_torch(array) if any(map(foreign.is_torch, operands)) else array


def transpose(x: Any, axes: Any = None) -> Any:
    """The dimensions in the order `axes`, by default reversed. Nothing is copied."""
    if (trace := CURRENT.get()) and isinstance(x, Traced | Holder):
        return indexing.transpose(trace, trace.lift(x), axes)
    if _is_replayed(x):
        return replay(transpose, [x], axes)
    operand = _operand(x)
    result = operand.transpose(structure.checked_axes(axes, operand.ndim))
    return result if isinstance(result, Tensor) else _dense_result(result, x)


def reshape(x: Any, shape: Any) -> Any:
    """The same elements in another shape, in C order. One size may be -1."""
    if trace := CURRENT.get():
        if not (x := trace.lift(x)).is_sparse:
            return indexing.reshape(trace, x, shape)
        sizes = indexing.resolved_sizes(trace, x, shape)
        numbers = [TracedSize(trace, size) for size in sizes]
        return repattern(trace, "reshape", lambda tensor, *new: tensor.reshape(*map(int, new)), [x], sizes, numbers)
    if _is_replayed(x):
        return replay(reshape, [x], shape)
    operand = _operand(x)
    result = operand.reshape(structure.resolved_shape(shape, operand.shape))
    return result if isinstance(result, Tensor) else _dense_result(result, x)


def tril(x: Any, k: Any = 0) -> Any:
    """The entries on and below diagonal `k` of the last two dimensions."""
    return _triangle(x, k, lower=True)


def triu(x: Any, k: Any = 0) -> Any:
    """The entries on and above diagonal `k` of the last two dimensions."""
    return _triangle(x, k, lower=False)


def _triangle(x: Any, k: Any, lower: bool) -> Any:
    trace = CURRENT.get()
    if not trace and _is_replayed(x):
        return replay(_triangle, [x], k, lower)
    operand = trace.lift(x) if trace else _operand(x)
    if operand.ndim < 2:
        raise SparsaValueError(f"a triangle needs at least 2 dimensions, and the shape is {operand.shape}")
    if trace and isinstance(operand, Traced):
        if (k := trace.lift(k)).ndim or k.dtype.kind not in "iu":
            raise SparsaTypeError(f"k must be an integer, not {k.dtype} of shape {k.example_shape}")
        if not operand.is_sparse:
            return indexing.triangle(trace, operand, k, lower)
        return repattern(
            trace, "triangle", lambda tensor, k: _triangle(tensor, k, lower), [operand], operand.sizes, [k]
        )
    diagonal = checked_integer(k, "k")
    diagonal = max(-operand.shape[-2], min(diagonal, operand.shape[-1]))
    if isinstance(operand, Tensor):
        return operand._moved(structure.triangle(operand._pattern, diagonal, lower))
    return _dense_result(np.tril(operand, diagonal) if lower else np.triu(operand, diagonal), x)


def concatenate(arrays: Iterable[Any], axis: Any = 0) -> Any:
    """Joins arrays along an axis, or flattened if it is None.

    The result is sparse if any of them is, and then stores every element of the dense ones.
    """
    arrays = _listed(arrays)
    if axis is None:
        arrays, axis = [reshape(array, -1) for array in arrays], 0
    return _join(arrays, axis, new_axis=False)


def stack(arrays: Iterable[Any], axis: Any = 0) -> Any:
    """Joins arrays of one shape along a new axis.

    The result is sparse if any of them is, and then stores every element of the dense ones.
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
    if not trace and any(map(_is_replayed, arrays)):
        return replay(_join_each, arrays, axis, new_axis)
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
    movement = structure.join([tensor._pattern for tensor in tensors], axis, new_axis)
    given = [tensor._slot_values() for tensor in tensors]
    dtypes = [values.dtype for values in given if values is not None]
    if not dtypes:
        return Tensor._of(movement.pattern, movement.apply(None))
    try:
        dtype = np.result_type(*dtypes)
    except TypeError:
        raise SparsaTypeError(f"{', '.join(map(str, dtypes))} have no common type; use astype") from None
    pieces = [np.ones(t._pattern.slots, dtype) if values is None else values for t, values in zip(tensors, given)]
    return Tensor._of(movement.pattern, movement.apply(np.concatenate(pieces, dtype=dtype)))


def _join_traced(trace: Trace, pieces: list[Traced], axis: int, new_axis: bool) -> Traced:
    if not any(piece.is_sparse for piece in pieces):
        return (indexing.stack if new_axis else indexing.concatenate)(trace, pieces, axis)
    sizes = list(pieces[0].sizes)
    if new_axis:
        sizes.insert(axis, constant_size(len(pieces)))
    else:
        sizes[axis] = functools.reduce(functools.partial(derived_size, trace, "add"), (p.sizes[axis] for p in pieces))
    return repattern(trace, "join", lambda *tensors: _join(list(tensors), axis, new_axis), pieces, sizes)


def _is_mark(part: Any) -> bool:
    """Whether this part of a key has no value."""
    return part is None or part is Ellipsis


def _getitem(x: Traced, key: Any) -> Traced:
    trace = CURRENT.get() or Trace()
    x, items = trace.lift(x), indexing.expanded_key(key, x.ndim)
    if not x.is_sparse or all(_is_mark(item) or (isinstance(item, slice) and item == slice(None)) for item in items):
        return indexing.getitem(trace, x, key)
    # The same key on a dense stand-in, which is never computed, gives the shape and checks the ids.
    indices = indices_for(x.sizes)
    sizes = indexing.getitem(trace, trace.define(indices, literal(0)), key).sizes
    parts = [
        part for item in items for part in ((item.start, item.stop, item.step) if isinstance(item, slice) else (item,))
    ]
    arguments = [trace.lift(part) for part in parts if not _is_mark(part)]

    def select(tensor: Tensor, *values: Array) -> Any:
        given = iter(value if value.ndim else value.item() for value in values)
        filled = iter([part if _is_mark(part) else next(given) for part in parts])
        key = tuple(
            slice(*(next(filled) for _ in range(3))) if isinstance(item, slice) else next(filled) for item in items
        )
        return tensor[key if sizes else (*key, None)]

    result = repattern(trace, "select", select, [x], sizes or [constant_size(1)], arguments)
    return result if sizes else result.sum()


OPERATORS.update(transpose=transpose, reshape=reshape, getitem=_getitem)
