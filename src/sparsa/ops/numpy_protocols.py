"""`__array_ufunc__` and `__array_function__`: NumPy's functions on tensors, parameters and traced values.

A call goes to Sparsa's function of the same name. Where there is none, NumPy runs its own, which can use an operand's
methods, and can convert it only if it is dense and not traced.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.base import ArrayBase
from sparsa.array.parameter_base import ParameterBase
from sparsa.array.tensor import Tensor
from sparsa.compiler.formats.format import is_dense
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops import conversions
from sparsa.ops.elementwise import Element
from sparsa.ops.in_place import apply_in_place
from sparsa.ops.numpy_functions import FUNCTIONS, UFUNCS, astype, with_repeats_summed
from sparsa.ops.placement import needs_program
from sparsa.tracing.number_arithmetic import combine
from sparsa.tracing.number_tracers import NumberTracer
from sparsa.tracing.trace import CURRENT
from sparsa.tracing.tracer import Tracer, at_users_line, misuse

_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min", "logaddexp": "logsumexp"}
_REDUCTIONS |= {"logical_or": "any", "logical_and": "all"}
_IGNORED = frozenset({"subok", "kind", "stable"})  # Sparsa has no subclasses, and its sorts are stable


def _public(name: str) -> Any:
    """Whatever the package exports is found, with no second list to keep."""
    package = sys.modules["sparsa"]
    return getattr(package, name) if name in package.__all__ else None


def _among(arguments: Any) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, ArrayBase):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from _among(argument)


def _is_array(x: Any) -> bool:
    """Whether NumPy can convert it, and so lose nothing."""
    if isinstance(x, Tensor):
        return is_dense(x.format) and not needs_program(x)
    return x.is_static if isinstance(x, NumberTracer) else isinstance(x, ParameterBase) and not CURRENT.get()


def _lacking(what: str, operands: Sequence[Any]) -> SparsaTypeError:
    if any(isinstance(x, Tracer | ParameterBase | Element) and not _is_array(x) for x in operands):
        return at_users_line(f"Sparsa has no {what}, and NumPy cannot compute with a traced value.")
    if any(not (_is_array(x) or is_dense(x.format)) for x in operands):
        cause = "a sparse tensor is never made dense implicitly; call its to_numpy() or to_scipy()"
    else:
        cause = 'NumPy cannot follow a gradient or read a GPU; call the tensor\'s detach() or to("cpu")'
    return SparsaTypeError(f"Sparsa has no {what}, and {cause}")


def write_into(out: Any, result: Any, casting: Any = "same_kind") -> Any:
    """`out=` as NumPy means it, which may narrow the result. A sparse `out` must have its pattern."""
    if isinstance(out, ParameterBase):
        raise SparsaTypeError("NumPy cannot write into a parameter; assign to it, as in p[:] = values")
    if isinstance(out, Tensor) or (isinstance(out, Tracer) and out.ndim):
        return apply_in_place(_second, "out", out, result)
    if isinstance(result, Tracer) or isinstance(out, Tracer):
        raise misuse(
            "this changes a NumPy array or a number in place by a traced value",
            "Write x = x + y, or make the array with sa.zeros.",
        )
    if not isinstance(out, np.ndarray):
        raise SparsaValueError(f"out must be an array or a tensor, not {type(out).__name__}")
    if getattr(result, "requires_grad", False):
        raise SparsaTypeError("a gradient cannot pass into a NumPy array; write x = x + y, or pass the detach()")
    _require_fit(out, tuple(result.shape), np.dtype(interop.numpy_dtype(result.dtype)), casting)
    np.copyto(out, result.to_numpy() if isinstance(result, Tensor) else interop.from_dense_torch(result), casting)
    return out


def require_cast(source: Any, target: Any, casting: Any) -> None:
    if not np.can_cast(source, target, casting):
        raise SparsaTypeError(f"cannot cast {source} to {np.dtype(target)} by the rule {casting!r}")


def _second(out: Any, result: Any) -> Any:
    return result


def _require_fit(out: np.ndarray[Any, Any], shape: tuple[int, ...], dtype: Any, casting: Any) -> None:
    if out.shape != shape:
        raise SparsaValueError(
            f"the output parameter has the wrong dimensions: out's {out.shape} do not match shape {shape} of the result"
        )
    if not np.can_cast(dtype, out.dtype, casting):
        raise SparsaTypeError(f"out is {out.dtype}, which cannot hold a result of {dtype} by the rule {casting!r}")
    if not out.flags.writeable:
        raise SparsaValueError("out is read-only")


def array_ufunc(self: Any, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
    """An array's own `+`, `@` and `+=` come here too."""
    own = UFUNCS.get(ufunc.__name__)
    if own and method == "__call__" and not keywords:
        if isinstance(self, NumberTracer) and (number := _on_sizes(ufunc, operands)) is not None:
            return number
        return own(*operands)
    written = (*keywords.get("out", ()), *operands[: method == "at"])
    ours = [*_among(operands), *_among(keywords.values())]
    if all(map(_is_array, ours)) and not [*_among(written)]:
        mask = {"where": _as_array(keywords["where"])} if "where" in keywords else {}
        return getattr(ufunc, method)(*map(_as_array, operands), **keywords | mask)
    if method == "at" and isinstance(operands[0], ParameterBase):
        write_into(operands[0], None)  # raises
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    out, *other_outs = keywords.pop("out", (None,))
    if method in ("reduce", "accumulate"):
        own = _public("cumsum" if name == "add.accumulate" else _REDUCTIONS.get(name.removesuffix(".reduce"), ""))
        if own and _takes(own, keywords := {"axis": 0} | keywords):
            return _finished(own(*operands, **keywords), out, "unsafe")
    elif own and method in ("__call__", "outer") and not other_outs and set(keywords) <= {"where", "dtype", "casting"}:
        if method == "outer":
            first, second = (x if hasattr(x, "ndim") else np.asarray(x) for x in operands)
            operands = first[(..., *[None] * second.ndim)], second
        return _elementwise(own, operands, out, **keywords)
    raise _lacking(f"np.{name}" + (f" with {', '.join(keywords)}" if own and keywords else ""), ours)


def _on_sizes(ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
    """`np.ceil(n / 2)` for a size `n` is still a number that Python may look at."""
    if ufunc.nout > 1 or not all(x.is_static for x in operands if isinstance(x, NumberTracer)):
        return None
    number = combine("", lambda *numbers: ufunc(*numbers).item(), operands)
    if isinstance(number, NumberTracer):
        number.kind = ufunc(*(getattr(x, "example", x) for x in operands)).dtype
    return number


def _as_array(x: Any) -> Any:
    return x.look() if isinstance(x, NumberTracer) else np.asarray(x) if isinstance(x, ArrayBase) else x


def _elementwise(
    own: Any, operands: Sequence[Any], out: Any, where: Any = True, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    if dtype is not None and np.dtype(dtype) != bool:  # a comparison's dtype is only its result's
        for x in operands:
            if isinstance(x, Tensor | np.ndarray) or isinstance(getattr(x, "kind", None), np.dtype):
                require_cast(x.dtype, dtype, casting)
        operands = [astype(x, dtype) for x in operands]
    elif where is True and _is_update(own, operands, out):
        return _update_entries(own, out, operands[1], casting)
    result = own(*operands)
    result = result if dtype is None else astype(result, dtype)
    if where is not True:  # without `out`, NumPy leaves the other elements undefined
        result = UFUNCS["where"](where, result, np.zeros_like(result) if out is None else out)
    if out is not None and np.shape(result) != np.shape(out) and np.ndim(result) <= np.ndim(out):
        result = FUNCTIONS["broadcast_to"](result, out.shape)
    return _finished(result, out, casting)


def _is_update(own: Any, operands: Sequence[Any], out: Any) -> bool:
    """Whether this is `dense += A` or `dense -= A`, outside any program."""
    if own not in (UFUNCS["add"], UFUNCS["subtract"]) or operands[0] is not out or not isinstance(out, np.ndarray):
        return False
    other = operands[1]
    return isinstance(other, Tensor) and other.shape == out.shape != () and not (CURRENT.get() or needs_program(other))


def _update_entries(own: Any, out: np.ndarray[Any, Any], tensor: Tensor, casting: Any) -> Any:
    """It costs only the entries, however large the array is."""
    tensor = with_repeats_summed(tensor.detach())
    places, array = tuple(tensor.coords), np.asarray(out)
    values = own(array[places], tensor.values if tensor._values.has_values else 1)
    _require_fit(out, out.shape, values.dtype, casting)
    array[places] = values
    return out


def _finished(result: Any, out: Any, casting: Any) -> Any:
    return result if out is None else write_into(out, result, casting)


def array_function(self: Any, function: Any, types: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    # These two take an error in converting an operand for a difference, so NumPy's own must not run.
    if function is np.array_equal or function is np.array_equiv:
        return conversions.are_equal(function is np.array_equiv, *arguments, **keywords)
    numpys = getattr(function, "_implementation", function)  # one that was given `like=` has none
    ours = [*_among(arguments), *_among(keywords.values())]
    if all(map(_is_array, ours)):
        return numpys(*arguments, **keywords)
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    if own := FUNCTIONS.get(name) or _public(name):
        required, options = _sorted_arguments(function, own, arguments, keywords)
        out = options.pop("out", None)
        if unknown := [key for key in options if not _takes(own, [key])]:
            raise _lacking(f"np.{name} with {', '.join(unknown)}", ours)
        return _finished(own(*required, **options), out, "unsafe")
    try:
        return numpys(*arguments, **keywords)
    except SparsaTypeError as error:
        raise _lacking(f"np.{name}", ours) from error


_signature: Callable[[Any], inspect.Signature] = functools.cache(inspect.signature)


def _takes(function: Any, keywords: Any) -> bool:
    return all(keyword in _signature(function).parameters for keyword in keywords)


def _sorted_arguments(
    function: Any, own: Any, arguments: Sequence[Any], keywords: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments that NumPy requires, in order; and by name, those of the others that were not left as they are."""
    try:
        signature = _signature(function)
    except ValueError:  # before NumPy 2.4, functions in C have none. Sparsa's take their arguments in the same order.
        signature = _signature(own)
    required: list[Any] = []
    options: dict[str, Any] = {}
    for key, value in signature.bind(*arguments, **keywords).arguments.items():
        parameter = signature.parameters[key]
        default = parameter.default
        if parameter.kind is parameter.VAR_KEYWORD:
            options |= value
        elif default is parameter.empty:
            required += value if parameter.kind is parameter.VAR_POSITIONAL else [value]
        elif key not in _IGNORED and not (value is default or (type(value) is type(default) and value == default)):
            options[key] = value
    return required, options
