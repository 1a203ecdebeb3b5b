"""Stacking, triangles, transposes and reshapes. Dense arrays in give a dense array out."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.formats.format import is_dense
from sparsa.formats.levels import Array
from sparsa.frontend import foreign
from sparsa.frontend.constructors import asarray
from sparsa.frontend.tensor import Tensor
from sparsa.storage import structure
from sparsa.storage.checks import checked_integer


def _operand(x: Any) -> Tensor | Array:
    """A sparse tensor, or a NumPy array."""
    if isinstance(x, Tensor):
        return x.to_numpy() if is_dense(x.format) else x
    return asarray(x) if foreign.is_scipy(x) or foreign.is_sparse_torch(x) else foreign.value_array(x, "the array")


def _dense_result(array: Array, *operands: Any) -> Any:
    return foreign.to_dense_torch(array) if any(map(foreign.is_torch, operands)) else array


def transpose(x: Any, axes: Any = None) -> Any:
    """The dimensions in the order `axes`, by default reversed. Nothing is copied."""
    operand = _operand(x)
    result = operand.transpose(structure.checked_axes(axes, operand.ndim))
    return result if isinstance(result, Tensor) else _dense_result(result, x)


def reshape(x: Any, shape: Any) -> Any:
    """The same elements in another shape, in C order. One size may be -1."""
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
    operand, diagonal = _operand(x), checked_integer(k, "k")
    if operand.ndim < 2:
        raise SparsaValueError(f"a triangle needs at least 2 dimensions, and the shape is {operand.shape}")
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


def _join(arrays: list[Any], axis: Any, new_axis: bool) -> Any:
    operands = [_operand(array) for array in arrays]
    first = operands[0].shape
    axis = structure.checked_axis(axis, len(first) + new_axis)
    for number, operand in enumerate(operands):
        differing = {dimension for dimension, sizes in enumerate(zip(first, operand.shape)) if sizes[0] != sizes[1]}
        if operand.ndim != len(first) or differing - (set() if new_axis else {axis}):
            rule = "must be the same" if new_axis else f"may differ only along axis {axis}"
            raise SparsaValueError(f"array {number} has shape {operand.shape} and array 0 has {first}; they {rule}")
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
