"""An optimizer's rule, as a scalar formula for each number that a row holds."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparsa.compiler.notation.expressions import Access, DType, Expression, Number, children, subexpressions
from sparsa.compiler.notation.notation_printer import show

FLOAT64: DType = np.dtype(np.float64)


class Variable(NamedTuple):
    """The weight, or a piece of state: one number for each element, or one for each row."""

    name: str
    symbol: Access
    per_row: bool = False
    initial: float = 0.0


@dataclass(frozen=True, eq=False)
class Rule:
    """`values` are the variables after a step, the weight first. A reduction in them runs along the row.

    `scalars` stand for the step's number, the row's width, and then each option that may change.
    """

    label: str
    variables: tuple[Variable, ...]
    gradient: Access
    scalars: tuple[Access, ...]
    values: tuple[Expression, ...]

    @property
    def dtype(self) -> DType:
        return self.gradient.dtype

    @property
    def options(self) -> list[str]:
        return [scalar.operand.name for scalar in self.scalars[2:]]

    def is_scalar(self, expression: Expression) -> bool:
        """Whether it is the same for every row."""
        return all(part in self.scalars for part in subexpressions(expression) if isinstance(part, Access))

    def scalar_parts(self, *expressions: Expression) -> list[Expression]:
        """The largest subexpressions that are the same for every row, and are not plain numbers."""
        found: list[Expression] = []
        for expression in expressions:
            if not self.is_scalar(expression):
                found += self.scalar_parts(*children(expression))
            elif not isinstance(expression, Number):
                found.append(expression)
        return list(dict.fromkeys(found))

    def formulas(self, casts: bool = False) -> list[str]:
        return [f"{v.name} = {show(value, casts=casts)}" for v, value in zip(self.variables, self.values)]

    def __str__(self) -> str:
        return self.title

    @functools.cached_property
    def title(self) -> str:
        """Equal only for rules that give the same code."""
        variables = [(variable.name, variable.per_row, variable.initial) for variable in self.variables]
        text = repr((self.dtype.name, variables, self.options, self.formulas(casts=True)))
        return f"{self.label} {hashlib.sha256(text.encode()).hexdigest()[:16]}"
