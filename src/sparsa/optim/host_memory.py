"""Where a parameter's weights, and so its optimizer's state, lie by default. `DeviceMemory` is the other place."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.parameter_base import ParameterBase
from sparsa.compiler.formats.levels import Array
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.storage.pages import Pages


class HostMemory:
    name = "cpu"

    def shared_weights(self, array: Any) -> Any:
        """A view of the caller's array that steps can write to."""
        if isinstance(array, ParameterBase) or interop.is_scipy(array) or interop.is_sparse_torch(array):
            raise SparsaTypeError(f"a Parameter is made from a dense array, not from a {type(array).__name__}")
        weights = interop.value_array(array.detach() if interop.is_torch(array) else array, "a parameter")
        is_overlapped = any(stride == 0 and size > 1 for stride, size in zip(weights.strides, weights.shape))
        steps_by_elements = not any(stride % weights.itemsize for stride in weights.strides)
        if (is_overlapped and weights.size) or not (steps_by_elements and weights.dtype.isnative):
            raise SparsaValueError(
                "a Parameter shares its array, which must be in native byte order and not broadcast, and must step by "
                "whole elements; copy it"
            )
        return weights

    def placed(self, array: Array) -> Any:
        """The array where the weights are."""
        return array

    def words(self, array: Array) -> Array:
        """The array, as one that programs on the weights take and that stays in Python's memory."""
        return array

    def zeros(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], folder: str | None = None
    ) -> tuple[Any, Pages | None]:
        """A large array where the weights are."""
        pages = Pages(shape, dtype, folder)
        return pages.array, pages

    def fetched(self, value: Any) -> Any:
        """A copy on the CPU of an array that lies beside the weights, and anything else as it is."""
        return value

    def wait(self) -> None:
        """Until all writes to the weights can be seen, from any stream."""
