"""The elementwise operators."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from sparsa.array import interop
from sparsa.array.base import ArrayBase
from sparsa.array.devices import any_on_gpu
from sparsa.array.operands import normalised
from sparsa.array.parameter_base import ParameterBase
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import ArrayResult
from sparsa.compiler.notation.functions import FUNCTIONS, Function
from sparsa.compiler.notation.promotion import promote
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError
from sparsa.tracing.number_tracers import decide
from sparsa.tracing.terms import apply_terms, keeps_pattern
from sparsa.tracing.trace import CURRENT, Trace, broadcast
from sparsa.tracing.tracer import Tracer

# The functions for which a number decides whether the pattern is kept, as in `A > 0.5` and `A ** 2`.
_DEPENDS_ON_NUMBERS = frozenset(
    {"where", "power", "maximum", "minimum", "clip", "arctan2", "hypot"}
    | {"logical_or", "logical_xor", "bitwise_or", "bitwise_xor"}
    | {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
)
_UNDECIDED: tuple[bool, ...] = ()  # under a trace, where the numbers may be arguments


class Element(ArrayBase):
    """Stands for one element inside `on`: a function of others, or with no function, an element of its operand."""

    __slots__ = ("function", "operands")

    def __init__(self, function: str | None, operands: tuple[Any, ...]) -> None:
        self.function, self.operands = function, operands

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise SparsaTypeError(
            "the function given to sa.on sees one element at a time; use Sparsa's elementwise operators"
        )

    def __bool__(self) -> NoReturn:
        raise SparsaTypeError("the function given to sa.on cannot branch on an element; use sa.where")


def _elementwise(trace: Trace, name: str, keeps: tuple[bool, ...] | None, *operands: Tracer) -> Tracer:
    indices, terms = broadcast(operands)
    if keeps is _UNDECIDED:
        keeps = None
        if any(operand.is_sparse for operand in operands):
            dtype = promote(*(operand.dtype for operand in operands if not isinstance(operand.kind, type)))
            keeps = decide(trace, functools.lru_cache(lambda *numbers: keeps_pattern(name, numbers, dtype)), *operands)
    return trace.define(indices, apply_terms(name, terms, keeps))


def _number(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, int | float | complex) else None


def _zeros_among(operands: Sequence[Any]) -> tuple[bool, ...] | None:
    """Which terms are the number zero, if one is and the other is sparse. So Python's `sum` keeps the pattern."""
    are_zero = tuple([_number(o[()] if type(o) is np.ndarray and not o.ndim else o) == 0 for o in operands])
    is_sparse = any(isinstance(o, Tensor) or interop.is_scipy(o) or interop.is_sparse_torch(o) for o in operands)
    return are_zero if is_sparse and any(are_zero) else None


_DOCSTRING = """{summary} Elementwise, with broadcasting.

Parameters
----------
{operands}
    A dense or sparse array, or a number.{optional}

Returns
-------
ndarray or Tensor
    {pattern}

Examples
--------
>>> A = sa.asarray([[1, 0, 2], [0, 3, 0]], "csr")
{example}
"""
_PATTERNS = {
    "any": "Sparse if either operand is. Two patterns give their intersection.",
    "all": "Sparse if every operand is, with the union of their patterns.",
    "first": "Sparse if `x` is, with its pattern.",
    "where": "Absent where the operand that is chosen is absent.",
    "never": "Dense, since the function is not zero at zero.",
}


def _docstring(function: Function, operands: Sequence[str]) -> str:
    """Its example shows what the function does to a pattern, which the function's row in the table tells."""
    name, is_dense = function.name, function.absence == "never"
    pattern = _PATTERNS["first" if len(operands) == 1 and not is_dense else function.absence]
    if name in _DEPENDS_ON_NUMBERS:
        pattern += (
            "\n    A sparse operand keeps its pattern if the others are numbers that make the result zero at zero."
        )
    optional = "".join(f"\n{label}\n    By default {default}." for label, default in function.defaults)
    if name == "clip":
        optional = " A bound may be None, for no limit."
    used = f"sa.{name}({', '.join('A' * len(operands))})"
    example = f">>> type({used})\n<class 'numpy.ndarray'>" if is_dense else f">>> {used}.nnz\n3"
    return _DOCSTRING.format(
        summary=function.summary, operands=", ".join(operands), optional=optional, pattern=pattern, example=example
    )


def _public(function: Function) -> Callable[..., ArrayResult]:
    name = function.name
    required = {1: ["x"], 2: ["x", "y"]}.get(function.arity - len(function.defaults), ["x", "y", "z"])
    required = {"where": ["condition", "x", "y"], "clip": ["x", "min", "max"]}.get(name, required)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(label, kind) for label in required]
    signature = inspect.Signature([*parameters, *(inspect.Parameter(n, kind, default=d) for n, d in function.defaults)])
    names, is_sum = tuple(signature.parameters), name in ("add", "subtract")

    def operator(*operands: Any, **keywords: Any) -> Any:
        if keywords or len(operands) != function.arity:
            try:
                bound = signature.bind(*operands, **keywords)
            except TypeError as error:
                raise SparsaTypeError(f"{name}{signature}: {error}") from None
            bound.apply_defaults()
            operands = bound.args
        if name == "power" and type(operands[1]) is int and operands[1] == 2:
            return ELEMENTWISE["square"](operands[0])
        if name == "clip" and any(limit is None for limit in operands[1:]):
            value, low, high = operands
            value = ELEMENTWISE["positive"](value) if low is None else ELEMENTWISE["maximum"](value, low)
            return value if high is None else ELEMENTWISE["minimum"](value, high)
        if Element in map(type, operands):
            return Element(name, operands)
        if name not in _DEPENDS_ON_NUMBERS:
            keeps = None
            if is_sum and not (getattr(operands[0], "ndim", 0) and getattr(operands[1], "ndim", 0)):
                keeps = _zeros_among(operands)
            return call(_elementwise, (name, keeps), operands, names)
        if CURRENT.get() or any_on_gpu(operands):
            return call(_elementwise, (name, _UNDECIDED), operands, names)
        plain = [
            o if isinstance(o, Tracer | ParameterBase) else normalised(o, label) for o, label in zip(operands, names)
        ]
        keeps = None
        if any(isinstance(operand, ArrayBase) for operand in plain):
            dtype = promote(*(operand.dtype for operand in plain if hasattr(operand, "dtype")))
            keeps = keeps_pattern(name, [*map(_number, plain)], dtype)
        return call(_elementwise, (name, keeps), operands, names)

    operator.__name__ = operator.__qualname__ = name
    operator.__module__, operator.__doc__ = "sparsa", _docstring(function, required)
    annotated = [parameter.replace(annotation="TensorLike") for parameter in signature.parameters.values()]
    operator.__signature__ = inspect.Signature(annotated, return_annotation="ArrayResult")  # type: ignore[attr-defined]
    return operator


ELEMENTWISE = {name: _public(function) for name, function in FUNCTIONS.items()}
