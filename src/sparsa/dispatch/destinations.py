"""`out=`: writing a result where the caller asks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.operands import normalised
from sparsa.array.parameter_base import ParameterBase
from sparsa.array.tensor import Tensor
from sparsa.array.torch_values import TorchValues
from sparsa.compiler.formats.format import dense_format
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Compute
from sparsa.compiler.notation.expressions import Access, DType, cast, everywhere
from sparsa.compiler.notation.promotion import can_store
from sparsa.dispatch.assignment import mark_changed
from sparsa.dispatch.dispatcher import call
from sparsa.dispatch.programs import Operator, named
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.tracer import TensorTracer, Tracer


def call_into(
    out: Any, operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str]
) -> Any:
    """As `call`, but the result goes to `out`, which is returned."""
    if CURRENT.get():
        raise SparsaTypeError("out= cannot be used in a traced function; return the result instead")
    for name, argument in named(arguments, names):
        if getattr(argument, "requires_grad", False) and interop.torch().is_grad_enabled():
            raise SparsaTypeError(f"{name} requires a gradient, which cannot pass through out=; pass its detach()")
    if isinstance(out, Tensor) and out.requires_grad:
        raise SparsaTypeError("out cannot be a tensor that requires a gradient")
    if isinstance(out, Tensor) and (out._values.is_constant or not out._values.has_values):
        raise SparsaValueError("out is read-only: it is a constant, or stores no values")
    if isinstance(out, Tensor) and not out._pattern.is_array:
        return _assign_values(out, call(operator, static, arguments, names))
    if interop.is_torch(out) and (out.requires_grad or out.is_conj() or out.is_neg()):
        raise SparsaTypeError(
            "out cannot be a PyTorch tensor that requires a gradient, or is lazily conjugated or negated"
        )
    array = out._as_array() if isinstance(out, Tensor) else interop.from_dense_torch(out)
    if not isinstance(array, np.ndarray):
        raise SparsaTypeError(f"out must be an array or a tensor, not {type(out).__name__}")
    if not array.flags.writeable:
        raise SparsaValueError("out is read-only")
    if type(array) is not np.ndarray:
        array = interop.value_array(array, "out")
    mark_changed(_kept_by_torch(out, array))
    labelled = named(arguments, names)
    plain = [
        v if type(v) is np.ndarray or isinstance(v, ParameterBase) else normalised(v, name) for name, v in labelled
    ]
    memories = [
        a._stored_values() if type(a) is Tensor else a._weights if isinstance(a, ParameterBase) else a for a in plain
    ]
    overlaps = any(type(memory) is np.ndarray and np.may_share_memory(memory, array) for memory in memories)
    if array.ndim and array.flags.carray and array.dtype.isnative and not overlaps:
        call(_into_last, (operator, static), [*plain, array], [*(name for name, _ in labelled), "out"])
        return out
    result = call(operator, static, plain, names)
    _require_fit(result.shape, result.dtype, array.shape, array.dtype)
    array[...] = result.to_numpy() if isinstance(result, Tensor) else result
    return out


def _kept_by_torch(out: Any, array: Any) -> Any:
    if isinstance(out, Tensor) and type(out._values) is TorchValues:
        return out._values.source[0]
    return out if interop.is_torch(out) else array


def _require_fit(shape: tuple[int, ...], dtype: DType, out_shape: tuple[int, ...], out_dtype: DType) -> None:
    if shape != out_shape:
        raise SparsaValueError(f"out has shape {out_shape}, and the result has shape {shape}")
    if not can_store(dtype, out_dtype):
        raise SparsaTypeError(f"out is {out_dtype}, which cannot hold a result of {dtype} without loss")


def _into_last(trace: Trace, operator: Operator, static: tuple[Any, ...], *arguments: TensorTracer) -> Tracer:
    result, out, graph = operator(trace, *static, *arguments[:-1]), arguments[-1].operand, trace.graph
    _require_fit(result.example_shape, result.dtype, arguments[-1].example_shape, out.dtype)
    for size, wanted in zip(result.sizes, out.shape):
        size.unify(wanted)
    last, indices = result.operand, everywhere(out)
    is_last = isinstance(graph.nodes[-1], Compute) and graph.nodes[-1].result is last
    if not is_last or result.has_pattern or last.dtype != out.dtype:
        last = define(graph, indices, cast(Access(last, indices), out.dtype), format=dense_format(range(len(indices))))
    graph.destinations[last] = out
    return TensorTracer(trace, last)


def _assign_values(out: Tensor, result: Any) -> Tensor:
    _require_fit(result.shape, result.dtype, out.shape, out.dtype)
    is_same = isinstance(result, Tensor) and result.format == out.format
    if not is_same or not (
        result._pattern.identity == out._pattern.identity or np.array_equal(result.coords, out.coords)
    ):
        raise SparsaValueError("out must have the result's format and pattern, since a tensor's pattern never changes")
    if not (values := out.values).flags.writeable:
        raise SparsaValueError("out is read-only")
    mark_changed(_kept_by_torch(out, values))
    values[...] = result.values
    return out
