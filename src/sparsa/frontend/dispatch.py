"""Calls an operator: finds the program compiled for these arguments, or traces and compiles one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from sparsa.codegen.machine import find_target
from sparsa.driver.compile import compile_graph, explain_graph
from sparsa.driver.executable import Executable, Result, Stored
from sparsa.driver.explanation import Explanation
from sparsa.errors import CompilerError, SparsaTypeError, SparsaValueError
from sparsa.formats.format import dense_format
from sparsa.frontend import foreign
from sparsa.frontend.operands import NUMBER_TYPES, normalised
from sparsa.frontend.tensor import Tensor
from sparsa.frontend.tracing import Trace, Traced, TracedTensor, indices_for
from sparsa.graph.nodes import Compute, Graph
from sparsa.notation.expressions import Access, cast
from sparsa.notation.promotion import can_store
from sparsa.storage.pattern import Pattern

# Takes the trace, then the static arguments, then the traced ones.
Operator = Callable[..., Traced]

_PROGRAMS: dict[Hashable, list[Executable]] = {}
_ndarray = np.ndarray


def call(operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str] = ()) -> Any:
    """`static` must be hashable. `names` are the arguments' in messages and in schedules."""
    # This is the warm path. The entries check all that the key leaves out.
    key: Any = operator, static
    flat: list[Any] = []
    patterns: list[Pattern] = []
    for argument in arguments:
        kind = type(argument)
        if kind is _ndarray and argument.ndim:
            flat.append(argument)
        elif kind is Tensor and not argument._pattern.is_array:
            pattern, values = argument._pattern, argument._values
            patterns.append(pattern)
            flat += pattern.handle, values.slots if values.entries is None else values.refreshed(pattern)
            if values.adopts:
                key = key, "adopts", len(flat)
        elif kind in NUMBER_TYPES:
            flat.append(argument)
            key = key, kind, len(flat)
        elif isinstance(argument, np.generic) and argument.dtype.kind in "biufc":
            flat.append(argument.item())
            key = key, kind, len(flat)
        else:
            return _call_unusual(operator, static, arguments, names)
    for program in _PROGRAMS.get(key, ()):
        if program.entry:
            if (result := program.entry(*flat)) is not None:
                return result
        elif (results := program.run(flat, patterns)) is not None:
            return _as_result(results[0])
    return _call_new(operator, static, arguments, names, key, flat, patterns)


def _named(arguments: Sequence[Any], names: Sequence[str]) -> list[tuple[str, Any]]:
    return [(names[n] if n < len(names) else f"operand{n}", argument) for n, argument in enumerate(arguments)]


def _normalised(arguments: Sequence[Any], names: Sequence[str]) -> list[Any]:
    return [normalised(argument, name) for name, argument in _named(arguments, names)]


def _call_unusual(operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str]) -> Any:
    if traced := next((argument for argument in arguments if isinstance(argument, Traced)), None):
        return operator(traced.trace, *static, *arguments)
    plain = _normalised(arguments, names)
    # Only a bfloat16 scalar is left that the warm path does not know.
    plain = [
        np.float32(value) if isinstance(value, np.generic) and value.dtype.kind == "V" else value for value in plain
    ]
    result = call(operator, static, plain, names)
    return (
        foreign.to_dense_torch(result) if type(result) is _ndarray and any(map(foreign.is_torch, arguments)) else result
    )


def _call_new(
    operator: Operator,
    static: tuple[Any, ...],
    arguments: Sequence[Any],
    names: Sequence[str],
    key: Hashable,
    flat: Sequence[Any],
    patterns: Sequence[Pattern],
) -> Any:
    plain = _normalised(arguments, names)
    if any(type(old) is _ndarray and new is not old for old, new in zip(arguments, plain)):
        return call(operator, static, plain, names)
    program = compile_graph(_trace(operator, static, plain, names))
    results = program.run(flat, patterns)
    if results is None:
        raise CompilerError("a program refused the arguments that it was compiled for")
    _PROGRAMS.setdefault(key, []).append(program)
    return _as_result(results[0])


def _as_result(result: Result) -> Any:
    return Tensor._of(*result) if isinstance(result, Stored) else result


def _trace(operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str]) -> Graph:
    trace = Trace()
    traced: list[Traced] = []
    for name, argument in _named(arguments, names):
        if isinstance(argument, Tensor):
            adopts = argument._values.slots is None or argument._values.adopts
            traced.append(trace.tensor(name, argument._pattern, argument._slot_values(), adopts))
        elif isinstance(argument, np.ndarray):
            traced.append(trace.array(name, argument))
        elif isinstance(argument, np.generic):
            traced.append(trace.number(name, argument.item(), argument.dtype))
        else:
            traced.append(trace.number(name, argument, type(argument)))
    result = operator(trace, *static, *traced)
    assert isinstance(result, TracedTensor)
    trace.graph.outputs = [result.operand]
    return trace.graph


def explain_call(
    operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str], target: str | None
) -> Explanation:
    return explain_graph(_trace(operator, static, _normalised(arguments, names), names), find_target(target))


def call_into(
    out: Any, operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str]
) -> Any:
    """As `call`, but the result goes to `out`, which is returned."""
    if isinstance(out, Tensor) and not out._pattern.is_array:
        return _assign_values(out, call(operator, static, arguments, names))
    array = out.to_numpy() if isinstance(out, Tensor) else foreign.from_dense_torch(out)
    if not isinstance(array, np.ndarray):
        raise SparsaTypeError(f"out must be an array or a tensor, not {type(out).__name__}")
    if not array.flags.writeable:
        raise SparsaValueError("out is read-only")
    if type(array) is not _ndarray:
        array = foreign.value_array(array, "out")
    plain = [a if type(a) is _ndarray else normalised(a, name) for name, a in _named(arguments, names)]
    memories = [argument._slot_values() if type(argument) is Tensor else argument for argument in plain]
    overlaps = any(type(memory) is _ndarray and np.may_share_memory(memory, array) for memory in memories)
    if array.ndim and array.flags.carray and array.dtype.isnative and not overlaps:
        call(_into_last, (operator, static), [*plain, array], [*(name for name, _ in _named(arguments, names)), "out"])
        return out
    result = call(operator, static, plain, names)
    _require_fit(result.shape, result.dtype, array.shape, array.dtype)
    array[...] = result.to_numpy() if isinstance(result, Tensor) else result
    return out


def _require_fit(
    shape: tuple[int, ...], dtype: np.dtype[Any], out_shape: tuple[int, ...], out_dtype: np.dtype[Any]
) -> None:
    if shape != out_shape:
        raise SparsaValueError(f"out has shape {out_shape}, and the result has shape {shape}")
    if not can_store(dtype, out_dtype):
        raise SparsaTypeError(f"out is {out_dtype}, which cannot hold a result of {dtype} without loss")


def _into_last(trace: Trace, operator: Operator, static: tuple[Any, ...], *arguments: TracedTensor) -> Traced:
    result, out = operator(trace, *static, *arguments[:-1]), arguments[-1].operand
    assert isinstance(result, TracedTensor)
    _require_fit(result.example_shape, result.operand.dtype, arguments[-1].example_shape, out.dtype)
    for size, wanted in zip(result.sizes, out.shape):
        size.join(wanted)
    if result.has_pattern or result.operand.dtype != out.dtype or not isinstance(trace.graph.nodes[-1], Compute):
        indices = indices_for(out.shape)
        value = cast(Access(result.operand, indices), out.dtype)
        result = trace.define(indices, value, format=dense_format(range(len(indices))))
    trace.graph.destinations[result.operand] = out
    return result


def _assign_values(out: Tensor, result: Any) -> Tensor:
    _require_fit(result.shape, result.dtype, out.shape, out.dtype)
    is_same = isinstance(result, Tensor) and result.format == out.format
    if not is_same or not (
        result._pattern.identity == out._pattern.identity or np.array_equal(result.coords, out.coords)
    ):
        raise SparsaValueError("out must have the result's format and pattern, since a tensor's pattern never changes")
    if not (values := out.values).flags.writeable:
        raise SparsaValueError("out is read-only: it is a constant, or stores no values")
    values[...] = result.values
    return out
