"""Brings whatever users pass as an operand to one of three forms: a number, a plain array or a tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.constructors import asarray
from sparsa.array.tensor import Tensor
from sparsa.compiler.formats.levels import Array
from sparsa.errors import SparsaTypeError
from sparsa.storage.pattern import Pattern, Stored
from sparsa.storage.values import checked_dtype

NUMBER_TYPES = frozenset({bool, int, float, complex})


def normalised(value: Any, name: str) -> Tensor | Array | np.generic | bool | int | float | complex:
    """A 0-d array becomes a NumPy scalar. An array is copied only if kernels could not read it in place."""
    if type(value) in NUMBER_TYPES:
        return value  # type: ignore[no-any-return]
    if interop.is_scipy(value) or interop.is_sparse_torch(value):
        return asarray(value, copy=False)
    if isinstance(value, Tensor):
        if not value._pattern.is_array or not value._values.has_values:  # an array would have a dtype of its own
            return value
        value = value._as_array()
    try:
        array = interop.value_array(value, name)
    except SparsaTypeError:
        if hasattr(value, "__array__") or isinstance(value, Sequence):
            raise
        raise SparsaTypeError(
            f"{name} is of type {type(value).__name__}, not an array, a tensor or a number. A jitted function also "
            "takes and returns tuples, lists and dicts of those, and takes anything hashable at static_argnums."
        ) from None
    if not array.dtype.isnative or any(stride % array.itemsize for stride in array.strides):
        array = np.array(array, checked_dtype(array.dtype))
    return array if array.ndim else array[()]


def add_value(value: Any, flat: list[Any], patterns: list[Pattern]) -> None:
    """Appends a normalised operand as an entry takes it."""
    if isinstance(value, Tensor):
        patterns.append(value._pattern)
        flat += value._pattern.handle, value._values.read(value._pattern)
    elif isinstance(value, Stored):
        patterns.append(value.pattern)
        flat += value.pattern.handle, value.values
    else:
        flat.append(value.item() if isinstance(value, np.generic) else value)
