"""Python's own arithmetic on traced numbers: integers never wrap, `10**-k` is a float, and `True + True` is 2."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa.array.operands import NUMBER_TYPES
from sparsa.compiler.notation.expressions import INDEX_DTYPE
from sparsa.compiler.notation.promotion import promote
from sparsa.compiler.notation.sizes import Size
from sparsa.tracing import guard_evaluation
from sparsa.tracing.number_tracers import FormulaTracer, LiteralTracer, NumberTracer, SizeTracer, derived_size
from sparsa.tracing.terms import Term, apply_terms, typed
from sparsa.tracing.trace import CURRENT, Trace

# The operations that the entry does on sizes, and the greatest operands for which 64 bits hold the result.
_SIZE_BOUNDS = {"add": 2**61, "subtract": 2**61, "multiply": 2**31, "floor_divide": 2**63 - 1, "remainder": 2**31}
_COMPARISONS = frozenset({"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"})
_EXACT_IN_FLOATS = frozenset({"add", "subtract", "multiply", "divide", "negative", "positive", "abs"})
_FLOAT64 = np.dtype(np.float64)


def combine(name: str, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """`function` is Python's operator, and `name` Sparsa's. None if the operands are not all numbers."""
    trace = CURRENT.get()
    if trace is None or not all(type(o) in NUMBER_TYPES or isinstance(o, NumberTracer | np.integer) for o in operands):
        return None
    numbers: list[Any] = [trace.lift(operand) for operand in operands]
    are_pythons = all(isinstance(number.kind, type) for number in numbers)
    if are_pythons and all(isinstance(number, LiteralTracer) for number in numbers):
        return function(*(number.example for number in numbers))
    if all(number.is_integer for number in numbers):
        if name == "negative":
            name, numbers, function = "subtract", [trace.lift(0), *numbers], lambda zero, number: -number
        if name in _SIZE_BOUNDS and (size := _size(trace, name, *numbers)) is not None:
            return size
        if name in _COMPARISONS and all(number.is_static for number in numbers):
            return _compared(trace, function, *numbers)
    if name in _COMPARISONS and all(number.is_static for number in numbers):
        return function(*(number.look() for number in numbers))
    return _formula(trace, name, function, numbers) if are_pythons else None


def _lies_within(trace: Trace, size: Size, low: int, high: int) -> bool:
    if size.constant is not None:
        return low <= size.constant <= high
    return trace.graph.is_at_most(size, high) and not trace.graph.is_at_most(size, low - 1)


def _size(trace: Trace, name: str, first: NumberTracer, second: NumberTracer) -> Any:
    """None if the entry's 64-bit arithmetic could differ from Python's or NumPy's."""
    if not np.can_cast(dtype := promote(first.kind, second.kind), INDEX_DTYPE):
        return None
    kind, left, right = int if first.kind is int and second.kind is int else dtype, first.symbol(), second.symbol()
    if name in ("floor_divide", "remainder") and not _lies_within(trace, right, 1, 2**63 - 1):
        return None
    if not all(_lies_within(trace, side, -_SIZE_BOUNDS[name], _SIZE_BOUNDS[name]) for side in (left, right)):
        return None
    if name == "remainder":
        whole = derived_size(trace, "multiply", derived_size(trace, "floor_divide", left, right), right)
        size = derived_size(trace, "subtract", left, whole)
    else:
        size = derived_size(trace, name, left, right)
    if dtype != INDEX_DTYPE and not _lies_within(trace, size, np.iinfo(dtype).min, np.iinfo(dtype).max):
        return None  # NumPy's narrow integers wrap
    return SizeTracer(trace, size, kind, first.is_static and second.is_static)


def _compared(trace: Trace, function: Callable[[int, int], Any], first: NumberTracer, second: NumberTracer) -> Any:
    """The program serves every call in which the two sizes are in the same order."""
    gap = derived_size(trace, "subtract", first.symbol(), second.symbol())
    sign = -1 if trace.graph.is_at_most(gap, -1) else 0 if trace.graph.is_at_most(gap, 0) else 1
    return function(sign, 0)


def _formula(trace: Trace, name: str, function: Callable[..., Any], numbers: Sequence[NumberTracer]) -> Any:
    if trace.root.graph.example_arguments is None:  # an optimizer's rule becomes a formula in its options
        return None
    evaluator = guard_evaluation.combined(function, [number.evaluator() for number in numbers])
    if evaluator is None:
        return None
    example = function(*(number.example for number in numbers))
    return FormulaTracer(trace, example, numbers, evaluator, _native(trace, name, numbers, type(example)))


def _native(trace: Trace, name: str, numbers: Sequence[NumberTracer], kind: type) -> Term | None:
    """The operation in float64, where that is what Python does and it cannot raise."""
    if kind is not float or name not in _EXACT_IN_FLOATS:
        return None
    if name == "divide" and not isinstance(divisor := numbers[1], LiteralTracer):
        if not (divisor.is_integer and _lies_within(trace, divisor.symbol(), 1, 2**53)):
            return None
    terms = [typed(number.at(()).as_type(_FLOAT64)) for number in numbers]
    return Term(float, trace.define((), apply_terms(name, terms)).at(()).as_type)
