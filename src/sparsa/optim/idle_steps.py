"""Derives from a rule what happens to a row while it is idle, which is while its gradient is zero.

In an idle step, each variable's formula is split into a part that is linear in the variables, and a remainder.
Any number of linear steps are one small matrix. A remainder is allowed for the weight alone, in two forms:
it is all that the weight is, so only the last step counts; or it fades geometrically, so only the first few do.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsa.compiler.notation.expressions import (
    Access,
    Apply,
    Cast,
    Expression,
    Number,
    Reduce,
    accesses,
    apply,
    cast,
    map_children,
    outer_reductions,
    subexpressions,
    substitute,
)
from sparsa.compiler.notation.functions import vanishes
from sparsa.optim.update_rules import FLOAT64, Rule

_ONE = Number(FLOAT64, 1.0)
LONGEST_WINDOW = 1 << 24


class NoCatchUpError(Exception):
    """The rule has no catch-up whose cost is independent of the gap. The message says why."""


@dataclass(frozen=True, eq=False)
class IdleStep:
    """One idle step: `x[row] = sum(matrix[row, column] * x[column])`, and the weight also gets `remainder`.

    Variables that have no row in the matrix stand still, except for a weight that is only its remainder.
    """

    rule: Rule
    matrix: Mapping[tuple[int, int], Expression]
    remainder: Expression | None

    def __str__(self) -> str:
        """It follows from its rule, so a program's key needs no more."""
        return "exact"

    @functools.cached_property
    def entries(self) -> list[tuple[int, int]]:
        """Where a product of any number of the matrices can be non-zero."""
        found = {*self.matrix, *((number, number) for pair in self.matrix for number in pair)}
        for _ in self.rule.variables:
            found |= {(row, column) for (row, via), (same, column) in itertools.product(found, found) if via == same}
        return sorted(found)

    @property
    def is_replayed(self) -> bool:
        return self.remainder is not None and (0, 0) in self.matrix

    @functools.cached_property
    def fading(self) -> list[int]:
        """The variables in the remainder that shrink by a factor on each step."""
        read = accesses(self.remainder) if self.remainder else []
        numbers = (number for number, variable in enumerate(self.rule.variables) if variable.symbol in read)
        return [number for number in numbers if self.matrix.get((number, number), _ONE) != _ONE]

    @functools.cached_property
    def frozen(self) -> list[Access]:
        """The scalars that set those factors. A replay takes them to be the same over the whole gap."""
        return accesses(*(self.matrix[number, number] for number in self.fading))

    @functools.cached_property
    def coefficients(self) -> list[Expression]:
        """The parts of the remainder that are kept for each step."""
        parts = self.rule.scalar_parts(self.remainder) if self.remainder else []
        return [part for part in parts if not set(accesses(part)) <= set(self.frozen)]

    @functools.cached_property
    def driver(self) -> int | None:
        """A fading variable without which there is no remainder."""
        symbols = {number: self.rule.variables[number].symbol for number in self.fading}
        return next(
            (n for n, own in symbols.items() if self.remainder and _is_zero(_zeroed(self.remainder, own))), None
        )

    def factors(self, scalars: Mapping[Expression, float]) -> dict[int, float]:
        with np.errstate(all="ignore"):
            return {number: float(_number(self.matrix[number, number], scalars)) for number in self.fading}

    def window(self, factors: Mapping[int, float]) -> int:
        """After this many steps, the remainder has shrunk to the rounding level of what it began as."""
        assert self.remainder is not None and self.driver is not None
        limits = np.finfo(self.rule.dtype)
        rates = {self.rule.variables[number].symbol: abs(factor) for number, factor in factors.items()}
        bounds = (_rates(self.remainder, rates)[1], limits.eps), (abs(factors[self.driver]), limits.tiny)
        steps = [math.log(level) / math.log(max(rate, 1e-300)) for rate, level in bounds if rate < 1]
        return math.ceil(min([*steps, LONGEST_WINDOW]))


def derive_idle_step(rule: Rule) -> IdleStep | None:
    """None if an idle row stands still."""
    symbols = [variable.symbol for variable in rule.variables]
    values = [_zeroed(value, rule.gradient) for value in rule.values]
    forms = [_split(rule, value) for value in values]
    moving = [n for n, (terms, left) in enumerate(forms) if left is not None or terms != {symbols[n]: _ONE}]
    if not moving:
        return None
    for number in moving:
        if number and forms[number][1] is not None:
            raise NoCatchUpError(f"with a zero gradient, its {rule.variables[number].name} is not linear in the state")
    terms, remainder = forms[0]
    if remainder is not None and symbols[0] not in terms:
        forms[0], remainder = ({}, None), values[0]
        moving.remove(0)
    matrix = {(row, symbols.index(read)): factor for row in moving for read, factor in forms[row][0].items()}
    for number in {*moving, *(column for _, column in matrix)}:
        matrix.setdefault((number, number), Number(FLOAT64, 0.0) if number in moving else _ONE)
    idle_step = IdleStep(rule, matrix, remainder)
    if remainder is not None:
        _check_remainder(idle_step, remainder, 0 in moving)
    return idle_step


def _check_remainder(idle_step: IdleStep, remainder: Expression, is_replayed: bool) -> None:
    rule = idle_step.rule
    read = [number for number, variable in enumerate(rule.variables) if variable.symbol in accesses(remainder)]
    feeds_back = 0 in read or any(column == 0 and (row or not is_replayed) for row, column in idle_step.matrix)
    if (
        feeds_back
        or outer_reductions(remainder)
        or any(row in read and row != column for row, column in idle_step.matrix)
    ):
        raise NoCatchUpError("with a zero gradient, each step of a weight depends on the last in a non-linear way")
    if idle_step.fading if not is_replayed else idle_step.driver is None:
        raise NoCatchUpError("with a zero gradient, the steps of a weight do not die away")
    if any(scalar in rule.scalars[:2] or scalar.operand.name == "lr" for scalar in idle_step.frozen):
        raise NoCatchUpError("its state fades at a rate that changes from step to step")
    if is_replayed:  # raises if the rate of fading cannot be worked out
        idle_step.window(idle_step.factors(dict.fromkeys(idle_step.frozen, 0.5)))


def _is_zero(expression: Expression) -> bool:
    return isinstance(expression, Number) and not expression.value


def _zeroed(expression: Expression, symbol: Access) -> Expression:
    return _folded(substitute(expression, {symbol: Number(symbol.dtype, 0)}))


def _folded(expression: Expression) -> Expression:
    """Simplifies as for real numbers: what is not finite has ruined the run already."""
    expression = map_children(expression, _folded)
    zero = Number(expression.dtype, 0)
    if isinstance(expression, Cast) and isinstance(expression.value, Number):
        return Number(expression.dtype, np.asarray(expression.value.value).astype(expression.dtype).item())
    if isinstance(expression, Reduce) and _is_zero(expression.body):
        return zero
    if not isinstance(expression, Apply):
        return expression
    function, operands = expression.function, expression.operands
    zeros = [*map(_is_zero, operands)]
    if function.name == "where":
        choice = operands[0]
        return (operands[1] if choice.value else operands[2]) if isinstance(choice, Number) else expression
    numbers = [operand.value for operand in operands if isinstance(operand, Number)]
    if {"any": any(zeros), "first": zeros[0], "all": all(zeros)}.get(function.absence):
        return zero
    if len(numbers) == len(operands) and vanishes(function, *numbers):
        return zero
    if len(numbers) == len(operands) and expression.dtype.kind == "b":
        return Number(expression.dtype, bool(_number(expression, {})))
    if function.name in ("add", "subtract") and zeros[1]:
        return operands[0]
    if function.name in ("add", "subtract") and zeros[0]:
        return operands[1] if function.name == "add" else apply("negative", operands[1])
    return zero if function.name == "subtract" and operands[0] == operands[1] else expression


_Form = tuple[dict[Access, Expression], Expression | None]


def _split(rule: Rule, expression: Expression) -> _Form:
    """A float64 factor for each variable that the expression is linear in, and what is left."""
    if _is_zero(expression):
        return {}, None
    if rule.is_scalar(expression):
        return {}, expression
    if isinstance(expression, Access):
        return {expression: _ONE}, None
    if isinstance(expression, Cast) and expression.dtype.kind == expression.value.dtype.kind == "f":
        terms, left = _split(rule, expression.value)
        return terms, left and cast(left, expression.dtype)
    if not isinstance(expression, Apply):
        return {}, expression
    name, operands = expression.function.name, expression.operands
    if name == "negative":
        return _scaled(_split(rule, operands[0]), "multiply", Number(expression.dtype, -1))
    if name in ("multiply", "divide") and rule.is_scalar(operands[1]):
        return _scaled(_split(rule, operands[0]), name, operands[1])
    if name == "multiply" and rule.is_scalar(operands[0]):
        return _scaled(_split(rule, operands[1]), name, operands[0])
    if name not in ("add", "subtract"):
        return {}, expression
    terms, left = _split(rule, operands[0])
    others, right = _split(rule, operands[1] if name == "add" else apply("negative", operands[1]))
    for variable, factor in others.items():
        terms[variable] = apply("add", terms[variable], factor) if variable in terms else factor
    return terms, apply("add", left, right) if left and right else left or right


def _scaled(form: _Form, name: str, scalar: Expression) -> _Form:
    terms, left = form
    is_narrowed = isinstance(scalar, Cast) and scalar.dtype.kind == "f"
    wide = cast(scalar.value if isinstance(scalar, Cast) and is_narrowed else scalar, FLOAT64)
    scaled = {v: wide if f == _ONE and name == "multiply" else apply(name, f, wide) for v, f in terms.items()}
    return scaled, left and apply(name, left, scalar)


def _number(expression: Expression, scalars: Mapping[Expression, float]) -> Any:
    match expression:
        case Number(_, value):
            return value
        case Cast(dtype, inner):
            return np.asarray(_number(inner, scalars)).astype(dtype)
        case Apply(_, function, operands):
            if not hasattr(np, function.name):
                raise NoCatchUpError(f"the rate at which its state fades goes through {function.name}")
            return getattr(np, function.name)(*(_number(operand, scalars) for operand in operands))
    return scalars[expression]


def _rates(expression: Expression, rates: Mapping[Access, float]) -> tuple[float, float]:
    """The least and the greatest factor by which an expression's size can change in one step."""
    if not any(part in rates for part in subexpressions(expression)):
        return 1.0, 1.0
    if isinstance(expression, Access):
        return rates[expression], rates[expression]
    if isinstance(expression, Cast):
        return _rates(expression.value, rates)
    assert isinstance(expression, Apply)
    name = expression.function.name
    (low, high), *others = (_rates(operand, rates) for operand in expression.operands)
    if name in ("sqrt", "rsqrt", "square", "reciprocal", "abs", "negative", "positive"):
        power = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2, "reciprocal": -1}.get(name, 1)
        ends = max(low, 1e-100) ** power, max(high, 1e-100) ** power
        return min(ends), max(ends)
    if name == "multiply":
        return low * others[0][0], high * others[0][1]
    if name == "divide":
        return low / max(others[0][1], 1e-100), high / max(others[0][0], 1e-100)
    if name in ("add", "subtract", "maximum", "minimum", "hypot"):
        return min(low, others[0][0]), max(high, others[0][1])
    raise NoCatchUpError(f"with a zero gradient, a weight's step goes through {name}, and may not die away")
