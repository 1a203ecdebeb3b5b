"""Brings whatever users pass as an operand to one of three forms: a number, a plain array or a tensor."""

from typing import Any

import numpy as np

from sparsa.formats.levels import Array
from sparsa.frontend import foreign
from sparsa.frontend.constructors import asarray
from sparsa.frontend.tensor import Tensor
from sparsa.storage.values import checked_dtype

NUMBER_TYPES = frozenset({bool, int, float, complex})


def normalised(value: Any, name: str) -> Tensor | Array | np.generic | bool | int | float | complex:
    """A 0-d array becomes a NumPy scalar. An array is copied only if kernels could not read it in place."""
    if type(value) in NUMBER_TYPES:
        return value  # type: ignore[no-any-return]
    if foreign.is_scipy(value) or foreign.is_sparse_torch(value):
        return asarray(value)
    if isinstance(value, Tensor):
        if not value._pattern.is_array:
            return value
        value = value._as_array()
    array = foreign.value_array(value, name)
    if not (array.dtype.isnative and array.flags.aligned) or any(stride % array.itemsize for stride in array.strides):
        array = np.array(array, checked_dtype(array.dtype))
    return array if array.ndim else array[()]
