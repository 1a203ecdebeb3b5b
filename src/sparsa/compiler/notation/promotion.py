"""The dtypes of results: NumPy 2's rules, extended to bfloat16."""

from typing import Any

import numpy as np

from sparsa.compiler.loop.types import bfloat16_dtype, is_bfloat16

DType = np.dtype[Any]
Weak = type[bool] | type[int] | type[float] | type[complex]  # stands for a Python number
Kind = DType | Weak

_FLOAT16: DType = np.dtype(np.float16)
_FLOAT32: DType = np.dtype(np.float32)


def promote(*kinds: Kind) -> DType:
    """The common dtype. A Python number adopts the width of the others."""
    dtypes = [kind for kind in kinds if isinstance(kind, np.dtype)]
    numbers = [kind() for kind in kinds if isinstance(kind, type)]
    if not any(map(is_bfloat16, dtypes)):
        return np.result_type(*dtypes, *numbers)
    # bfloat16 holds the same integer dtypes as float16 does, but neither of the two holds the other.
    placeholder = _FLOAT32 if _FLOAT16 in dtypes else _FLOAT16
    common = np.result_type(*(placeholder if is_bfloat16(dtype) else dtype for dtype in dtypes), *numbers)
    return bfloat16_dtype() if common == _FLOAT16 else common


def is_inexact(dtype: DType) -> bool:
    return dtype.kind in "fc" or is_bfloat16(dtype)


def is_byte(kind: Kind | None) -> bool:
    return isinstance(kind, np.dtype) and kind.kind in "iu" and kind.itemsize == 1


def sum_dtype(dtype: DType) -> DType:
    return dtype if is_inexact(dtype) else np.dtype(np.uint64 if dtype.kind == "u" else np.int64)


def mean_dtype(dtype: DType) -> DType:
    return dtype if is_inexact(dtype) else np.dtype(np.float64)


def accumulator_dtype(dtype: DType) -> DType:
    return _FLOAT32 if dtype == _FLOAT16 or is_bfloat16(dtype) else dtype


def double_dtype(dtype: DType) -> DType:
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64) if is_inexact(dtype) else dtype


def can_store(result: DType, out: DType) -> bool:
    """Whether a result may be written to an array of this dtype. It is never narrowed."""
    return promote(result, out) == out.newbyteorder("=")
