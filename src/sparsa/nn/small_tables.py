"""Matrices in int8 or float16, for serving: a table's rows are widened as they are looked up."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparsa.array.constructors import asarray, constant, detached
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import TensorLike
from sparsa.compiler.formats.format import is_dense
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.notation.promotion import accumulator_dtype, is_inexact
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops import reductions, ufuncs
from sparsa.ops.lookups import take


def quantize_rows(matrix: Tensor, row_name: str) -> tuple[Tensor, Array]:
    """The matrix as int8, symmetric in each row, and each row's scale."""
    matrix = matrix.astype(np.promote_types(accumulator_dtype(matrix.dtype), np.float32), copy=False)
    largest = reductions.max(ufuncs.abs(matrix), axis=1, stored=True)
    if not np.isfinite(largest).all():
        raise SparsaValueError(f"the weights of {row_name} {np.argmin(np.isfinite(largest))} are not finite")
    if (is_too_large := largest > np.finfo(np.float32).max).any():  # the scales are float32
        raise SparsaValueError(f"the weights of {row_name} {np.argmax(is_too_large)} are beyond the range of float32")
    scales = np.maximum(largest / 127, np.finfo(np.float32).tiny).astype(np.float32)
    return asarray(ufuncs.rint(matrix / scales[:, None])).astype(np.int8), scales


def pack_table(table: TensorLike, quantize: str | None = None) -> tuple[Tensor, ...]:
    """The constants that `look_up` takes for a table of rows x width."""
    if quantize not in (None, "int8", "float16"):
        raise SparsaValueError(f'a table is quantized to "int8" or "float16", not to {quantize!r}')
    matrix = detached(table)
    if matrix.ndim != 2 or not is_dense(matrix.format):
        raise SparsaValueError(f"a table is a dense matrix, not of shape {matrix.shape} in {matrix.format!r}")
    if not is_inexact(matrix.dtype) or matrix.dtype.kind == "c":
        raise SparsaTypeError(f"a table holds real floats, not {matrix.dtype}")
    if quantize == "int8":
        levels, scales = quantize_rows(matrix, "row")
        return constant(levels), constant(scales)
    if quantize == "float16":
        with np.errstate(over="ignore"):
            narrow = matrix.astype(np.float16)
        if (overflows := reductions.any(ufuncs.isinf(narrow) > ufuncs.isinf(matrix), axis=1)).any():
            raise SparsaValueError(f'row {np.argmax(overflows)} is beyond the range of float16; use "int8"')
        matrix = narrow
    return (constant(matrix),)


def look_up(ids: Any, table: Any, scales: Any = None) -> Any:
    """The rows at `ids`, in float32 or wider."""
    rows = take(table, ids)
    if scales is None:
        return rows.astype(accumulator_dtype(rows.dtype))
    return rows.astype(scales.dtype) * take(scales, ids)[..., None]
