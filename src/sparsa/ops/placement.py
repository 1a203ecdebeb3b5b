"""Decides where a structural operator, which only moves values, does so: in Python, or as part of a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sparsa.array import interop
from sparsa.array.devices import gpu_of
from sparsa.array.parameter_base import ParameterBase
from sparsa.array.tensor import Tensor
from sparsa.compiler.formats.format import is_dense
from sparsa.dispatch.dispatcher import call
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.tracer import Tracer
from sparsa.transforms.jit import run_traced


def is_captured(x: Any) -> bool:
    """Whether a traced function is using a sparse tensor whose values may change, so that a copy would go stale."""
    if CURRENT.get() is None or not isinstance(x, Tensor):
        return False
    return x._values.has_values and not x._values.is_constant and not is_dense(x.format)


def needs_program(x: Any) -> bool:
    """Whether NumPy cannot do the work: the values are traced or on a GPU, or PyTorch wants a gradient."""
    if (
        isinstance(x, Tracer)
        or (isinstance(x, ParameterBase) and CURRENT.get())
        or is_captured(x)
        or gpu_of(x) is not None
    ):
        return True
    return interop.wants_gradient(x._values.source[0] if isinstance(x, Tensor) and x.requires_grad else x)


def as_program(function: Callable[..., Any], operands: Sequence[Any], *options: Any) -> Any:
    """`function(*operands, *options)`, run on traced operands."""
    options = tuple(tuple(option) if type(option) is list else option for option in options)
    try:
        hash(options)
    except TypeError:
        return run_traced(lambda *traced: function(*traced, *options), *operands)
    return call(_applied, (function, options), operands)


def _applied(trace: Trace, function: Callable[..., Any], options: Sequence[Any], *operands: Tracer) -> Any:
    return function(*operands, *options)
