"""Builds typed index expressions from values whose type may still be open."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsa.compiler.notation.expressions import Apply, DType, Expression, Number, cast
from sparsa.compiler.notation.functions import FUNCTIONS, vanishes
from sparsa.compiler.notation.presence import ALWAYS, both, either, masked, presence
from sparsa.compiler.notation.promotion import Kind, is_inexact, promote
from sparsa.errors import SparsaValueError

Scalar = bool | int | float | complex
_ONES_DTYPE = np.dtype(np.float64)
_PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "negative": operator.neg,
    "square": lambda number: number * number,
}


@dataclass(frozen=True)
class Term:
    """`kind` is a dtype, a Python type for a weak number, or None for a pattern, which adopts its neighbours'."""

    kind: Kind | None
    as_type: Callable[[DType], Expression]
    literal: Scalar | None = None

    @property
    def expression(self) -> Expression:
        return self.as_type(_ONES_DTYPE if self.kind is None else promote(self.kind))


def typed(expression: Expression, adopts: bool = False) -> Term:
    return Term(None if adopts else expression.dtype, lambda dtype: cast(expression, dtype))


def require_fits(value: Scalar, dtype: DType) -> None:
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise SparsaValueError(f"an integer of {value.bit_length()} bits is out of range for every dtype")
    if dtype.kind in "iu" and isinstance(value, int) and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise SparsaValueError(
            f"the integer {value} is out of range for {dtype}; cast the other operand to a wider type"
        )


def literal(value: Scalar) -> Term:
    def as_type(dtype: DType) -> Expression:
        require_fits(value, dtype)
        with np.errstate(over="ignore"):
            return Number(
                dtype,
                np.asarray(float(value) if isinstance(value, int) and dtype.kind == "f" else value)
                .astype(dtype)
                .item(),
            )

    return Term(type(value), as_type, value)


def kinds_of(terms: Sequence[Term]) -> list[Kind]:
    dtypes = [term.kind for term in terms if isinstance(term.kind, np.dtype)]
    adopted = promote(*dtypes) if dtypes else _ONES_DTYPE
    return [adopted if term.kind is None else term.kind for term in terms]


def keeps_pattern(name: str, numbers: Sequence[Scalar | None], dtype: DType) -> tuple[bool, ...] | None:
    """Whether a function of these numbers, with None for each tensor, is zero where the tensors are absent.

    For `where`, it tells which operands are the number zero. None means that only the usual rule holds.
    """
    function = FUNCTIONS[name]
    if name == "where":
        return tuple(number == 0 for number in numbers) if 0 in numbers[1:] else None
    if function.absence in ("any", "first") or all(n is None for n in numbers):
        return None
    with np.errstate(all="ignore"):
        rounded = [
            0 if n is None else np.asarray(n).astype(promote(dtype, type(n))).item() if isinstance(n, float) else n
            for n in numbers
        ]
    return tuple(number is not None for number in numbers) if vanishes(function, *rounded) else None


def _fold(name: str, numbers: Sequence[Any]) -> Scalar:
    """Arithmetic on written numbers is Python's: `10**-3` is a float, and `10**20` does not wrap."""
    try:
        if name == "power" and all(isinstance(number, int) for number in numbers):
            math.pow(*numbers)  # overflows at once, where the integers would take for ever
        folded: Scalar = _PYTHON_OPERATORS[name](*numbers)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise SparsaValueError(f"cannot compute {name}{tuple(numbers)}: {error.args[-1]}") from None
    return folded


def apply_terms(name: str, terms: Sequence[Term], keeps: tuple[bool, ...] | None = None) -> Term:
    """`keeps` is from `keeps_pattern`, for numbers that are not literals."""
    function = FUNCTIONS[name]
    if name in _PYTHON_OPERATORS and all(term.literal is not None and isinstance(term.kind, type) for term in terms):
        return literal(_fold(name, [term.literal for term in terms]))
    if name == "power" and terms[1].literal is not None and isinstance(terms[1].kind, type):
        terms = [terms[0], literal(terms[1].literal)]  # a known exponent gets cheaper code
    kinds = kinds_of(terms) if name != "where" else [*kinds_of(terms[:1]), *kinds_of(terms[1:])]
    taken, result = function.signature(*kinds)
    if (
        all(isinstance(kind, type) for kind in kinds) and result.kind != "b"
    ):  # arithmetic on Python numbers gives a Python number
        weak = {"b": bool, "i": int, "u": int, "c": complex}.get(result.kind, float)

        def as_type(dtype: DType) -> Expression:
            # Integers that end up as floats are combined as floats, where they cannot wrap as Python's do not.
            is_real = (
                result.kind == "i" and is_inexact(dtype) and name in ("add", "subtract", "multiply", "power", "square")
            )
            types, outcome = ([_ONES_DTYPE] * len(terms), _ONES_DTYPE) if is_real else (list(taken), result)
            return cast(Apply(outcome, function, tuple(term.as_type(own) for term, own in zip(terms, types))), dtype)

        return Term(weak, as_type)
    operands = tuple(term.as_type(dtype) for term, dtype in zip(terms, taken))
    value: Expression = Apply(result, function, operands)
    keeps = keeps or keeps_pattern(name, [term.literal for term in terms], taken[-1])
    if keeps:
        formulas = [presence(operand) for operand in operands]
        if name == "where":
            sides = both(formulas[0], formulas[1]), formulas[2]
            formula = (
                either(*(side for side, is_zero in zip(sides, keeps[1:]) if not is_zero))
                if not all(keeps[1:])
                else formulas[0]
            )
        else:
            formula = either(*(formula for formula, is_number in zip(formulas, keeps) if not is_number))
        value = value if formula == ALWAYS else masked(formula, value)
    # A product of patterns is a pattern still.
    return typed(value, adopts=name == "multiply" and all(term.kind is None for term in terms))
