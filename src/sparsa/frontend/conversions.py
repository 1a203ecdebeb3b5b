"""The same entries in another format or dtype, or with other values."""

from __future__ import annotations

import contextvars
from typing import Any

import numpy as np

from sparsa.errors import ScheduleError, SparsaValueError
from sparsa.formats.format import as_format, dense_format, is_dense, may_repeat
from sparsa.frontend import entries, foreign, functions, reductions
from sparsa.frontend.dispatch import call
from sparsa.frontend.holders import Holder
from sparsa.frontend.in_place import as_view
from sparsa.frontend.operands import normalised
from sparsa.frontend.placement import needs_program
from sparsa.frontend.tensor import Tensor
from sparsa.frontend.torch_values import TorchValues, untaped
from sparsa.frontend.traced import Traced, TracedTensor, misuse
from sparsa.storage.convert import convert, nonzero_entries
from sparsa.storage.packing import pack
from sparsa.storage.structure import default_format
from sparsa.storage.values import Values, checked_dtype


def asformat(x: Any, format: Any) -> Any:
    wanted, is_tensor = as_format(format, x.ndim), isinstance(x, Tensor)
    if is_tensor and wanted == x.format:
        return x
    if is_tensor and is_dense(x.format):
        if x._values.gpu is not None and wanted != dense_format(range(x.ndim)):
            raise ScheduleError('converting a dense tensor has no GPU schedule. Convert it after to("cpu").')
        if x._tracked_slots() is not None and wanted != dense_format(range(x.ndim)):
            listed = x._pattern.entries() if is_dense(wanted) else nonzero_entries(x._pattern, x._slot_values())
            return x._moved(pack(listed, x.shape, wanted, distinct=True, value_bytes=x.dtype.itemsize))
    if is_tensor and not needs_program(x):
        return Tensor._of(*convert(x._pattern, x._slot_values(), wanted))
    if isinstance(x, TracedTensor) and not x.has_pattern:  # a plain array is in the format `dense` already
        return as_view(x, lambda array: call(entries.converted, (format,), (array,)), lambda _, new: new)
    return call(entries.converted, (format,), (x,))


def astype(x: Any, dtype: Any, copy: bool = True) -> Any:
    dtype = checked_dtype(foreign.numpy_dtype(dtype))
    has_dtype = x._values.has_values if isinstance(x, Tensor) else isinstance(getattr(x, "kind", None), np.dtype)
    if not copy and has_dtype and dtype == x.dtype:
        return x
    if not isinstance(x, Tensor) or needs_program(x):
        return call(entries.with_dtype, (dtype,), (x,))
    values = x._slot_values()
    return Tensor._of(x._pattern, np.ones(x._pattern.slots, dtype) if values is None else values.astype(dtype))


def copy(x: Any) -> Any:
    if isinstance(x, Traced):
        return x.fork() if isinstance(x, TracedTensor) else x
    if isinstance(x, Holder) or (x._values.gpu is not None and x._values.has_values):
        return x.astype(x.dtype)
    if (slots := x._tracked_slots()) is not None:
        return Tensor._sharing(x._pattern, TorchValues(slots.clone()))
    if x._values.gpu is not None:
        return x.pattern
    values = x._slot_values()
    result = Tensor._of(x._pattern, None if values is None else values.copy())
    result._values.adopts = x._values.adopts
    return result


def with_values(x: Any, values: Any) -> Any:
    if not isinstance(x, Tensor) or isinstance(values, Traced | Holder):
        like = x.fork() if isinstance(x, TracedTensor) else x
        return as_view(values, lambda v: call(entries.with_entry_values, (), (like, v)), lambda _, new: new.values)
    pattern = x._pattern
    if x._values.gpu is not None:
        return Tensor._sharing(pattern, x._values.replaced(pattern, values))  # type: ignore[attr-defined]
    if isinstance(values, Tensor) and values.requires_grad and is_dense(values.format):
        values = values.to_torch(copy=False)
    with untaped():
        array = foreign.value_array(values, "values")
    if array.shape != (x.nnz,):
        raise SparsaValueError(f"values has shape {array.shape}, and the tensor stores {x.nnz} entries")
    shared = TorchValues.of_entries(pattern, values) if foreign.is_torch(values) else Values.of_entries(pattern, array)
    return Tensor._sharing(pattern, shared)


def are_equal(broadcasts: bool, a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    """NumPy's `array_equal`, or if it `broadcasts`, `array_equiv`. No sparse operand is made dense."""
    if isinstance(a1, Traced) or isinstance(a2, Traced):
        raise misuse("this compares the contents of a traced value", "Use sa.sum(x != y).")
    try:
        first, second = (_comparable(value) for value in (a1, a2))
    except (TypeError, ValueError):
        return False
    shapes = np.shape(first), np.shape(second)
    fits = all(1 in sizes or sizes[0] == sizes[1] for sizes in zip(shapes[0][::-1], shapes[1][::-1]))
    if not (fits if broadcasts else shapes[0] == shapes[1]):
        return False

    def count_differences() -> Any:
        differs = functions.not_equal(first, second)
        if equal_nan:
            differs = differs != (functions.isnan(first) & functions.isnan(second))
        return reductions.sum(differs)

    return not contextvars.Context().run(count_differences)


def _comparable(value: Any) -> Any:
    """On the CPU, and with repeated entries summed."""
    value = value.to("cpu") if isinstance(value, Tensor | Holder) else value
    plain = normalised(value.detach() if isinstance(value, Tensor) else value, "an operand")
    if isinstance(plain, Tensor) and may_repeat(plain.format):
        return Tensor._of(*convert(plain._pattern, plain._slot_values(), default_format(plain.ndim, dense_rows=False)))
    return plain
