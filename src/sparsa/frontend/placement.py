"""Decides where a structural operator, which only moves values, does so: in Python, or as part of a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sparsa.formats.format import is_dense
from sparsa.frontend import foreign
from sparsa.frontend.devices import gpu_of
from sparsa.frontend.dispatch import call
from sparsa.frontend.holders import Holder
from sparsa.frontend.jit import run_traced
from sparsa.frontend.tensor import Tensor
from sparsa.frontend.traced import Traced
from sparsa.frontend.tracing import CURRENT, Trace


def is_captured(x: Any) -> bool:
    """Whether a traced function is using a sparse tensor whose values may change, so that a copy would go stale."""
    if CURRENT.get() is None or not isinstance(x, Tensor):
        return False
    return x._values.has_values and not x._values.is_constant and not is_dense(x.format)


def needs_program(x: Any) -> bool:
    """Whether NumPy cannot do the work: the values are traced or on a GPU, or PyTorch wants a gradient."""
    if isinstance(x, Traced) or (isinstance(x, Holder) and CURRENT.get()) or is_captured(x) or gpu_of(x) is not None:
        return True
    return x.requires_grad and foreign.torch().is_grad_enabled() if isinstance(x, Tensor) else foreign.wants_gradient(x)


def as_program(function: Callable[..., Any], operands: Sequence[Any], *options: Any) -> Any:
    """`function(*operands, *options)`, run on traced operands."""
    options = tuple(tuple(option) if type(option) is list else option for option in options)
    try:
        hash(options)
    except TypeError:
        return run_traced(lambda *traced: function(*traced, *options), *operands)
    return call(_applied, (function, options), operands)


def _applied(trace: Trace, function: Callable[..., Any], options: Sequence[Any], *operands: Traced) -> Any:
    return function(*operands, *options)
