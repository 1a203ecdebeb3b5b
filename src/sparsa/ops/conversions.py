"""The same entries in another format or dtype, or with other values."""

from __future__ import annotations

import contextvars
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.operands import normalised
from sparsa.array.parameter_base import ParameterBase
from sparsa.array.tensor import Tensor
from sparsa.array.torch_values import TorchValues, untaped
from sparsa.compiler.formats.format import as_format, conversion_target, dense_format, is_dense, may_repeat
from sparsa.dispatch.dispatcher import call
from sparsa.errors import ScheduleError, SparsaValueError
from sparsa.ops import reductions, ufuncs
from sparsa.ops.in_place import as_view
from sparsa.ops.placement import needs_program
from sparsa.storage.conversion import convert, nonzero_entries
from sparsa.storage.packing import pack
from sparsa.storage.structure import default_format
from sparsa.storage.values import Values, checked_dtype
from sparsa.tracing import traced_entries
from sparsa.tracing.tracer import TensorTracer, Tracer, misuse


def asformat(x: Any, format: Any, fill: bool = False) -> Any:
    wanted, is_tensor = as_format(format, x.ndim), isinstance(x, Tensor)
    if is_tensor and (wanted := conversion_target(x._pattern.format, wanted, fill)) == x._pattern.format:
        return x
    if is_tensor and is_dense(x.format):
        if x._values.gpu is not None and wanted != dense_format(range(x.ndim)):
            raise ScheduleError('converting a dense tensor has no GPU schedule. Convert it after to("cpu").')
        if x._tracked_values() is not None and wanted != dense_format(range(x.ndim)):
            listed = x._pattern.entries() if is_dense(wanted) else nonzero_entries(x._pattern, x._stored_values())
            return x._moved(pack(listed, x.shape, wanted, distinct=True, value_bytes=x.dtype.itemsize))
    if is_tensor and not needs_program(x):
        pattern, values = convert(x._pattern, x._stored_values(), wanted)
        return x._apart(Tensor._of(pattern.without_idle_mask(), values))
    if isinstance(x, TensorTracer) and not x.has_pattern:  # a plain array is in the format `dense` already
        return as_view(x, lambda array: call(traced_entries.converted, (format, fill), (array,)), lambda _, new: new)
    return call(traced_entries.converted, (format, fill), (x,))


def astype(x: Any, dtype: Any, copy: bool = True) -> Any:
    dtype = checked_dtype(interop.numpy_dtype(dtype))
    has_dtype = x._values.has_values if isinstance(x, Tensor) else isinstance(getattr(x, "kind", None), np.dtype)
    if not copy and has_dtype and dtype == x.dtype:
        return x
    if not isinstance(x, Tensor) or needs_program(x):
        return call(traced_entries.with_dtype, (dtype,), (x,))
    values = x._stored_values()
    return Tensor._of(x._pattern, np.ones(x._pattern.value_count, dtype) if values is None else values.astype(dtype))


def copy(x: Any) -> Any:
    if isinstance(x, Tracer):
        return x.fork() if isinstance(x, TensorTracer) else x
    if isinstance(x, ParameterBase) or (x._values.gpu is not None and x._values.has_values):
        return x.astype(x.dtype)
    if (stored := x._tracked_values()) is not None:
        return Tensor._sharing(x._pattern, TorchValues(stored.clone()))
    if x._values.gpu is not None:
        return x.pattern
    values = x._stored_values()
    result = Tensor._of(x._pattern, None if values is None else values.copy())
    result._values.adopts = x._values.adopts
    return result


def with_values(x: Any, values: Any) -> Any:
    if not isinstance(x, Tensor) or isinstance(values, Tracer | ParameterBase):
        like = x.fork() if isinstance(x, TensorTracer) else x
        return as_view(
            values, lambda v: call(traced_entries.with_entry_values, (), (like, v)), lambda _, new: new.values
        )
    pattern = x._pattern
    if x._values.gpu is not None:
        from sparsa.array.device_values import with_entries  # which `import sparsa` should not wait for

        return with_entries(x, values)
    if isinstance(values, Tensor) and values.requires_grad and is_dense(values.format):
        values = values.to_torch(copy=False)
    with untaped():
        array = interop.value_array(interop.outline_of(values), "values")
    if array.shape != (x.nnz,):
        raise SparsaValueError(f"values has shape {array.shape}, and the tensor stores {x.nnz} entries")
    shared = TorchValues.of_entries(pattern, values) if interop.is_torch(values) else Values.of_entries(pattern, array)
    return Tensor._sharing(pattern, shared)


def are_equal(broadcasts: bool, a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    """NumPy's `array_equal`, or if it `broadcasts`, `array_equiv`. No sparse operand is made dense."""
    if isinstance(a1, Tracer) or isinstance(a2, Tracer):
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
        differs = ufuncs.not_equal(first, second)
        if equal_nan:
            differs = differs != (ufuncs.isnan(first) & ufuncs.isnan(second))
        return reductions.sum(differs)

    return not contextvars.Context().run(count_differences)


def _comparable(value: Any) -> Any:
    """On the CPU, and with repeated entries summed."""
    value = value.to("cpu") if isinstance(value, Tensor | ParameterBase) else value
    plain = normalised(value.detach() if isinstance(value, Tensor) else value, "an operand")
    if isinstance(plain, Tensor) and may_repeat(plain.format):
        return Tensor._of(
            *convert(plain._pattern, plain._stored_values(), default_format(plain.ndim, dense_rows=False))
        )
    return plain
