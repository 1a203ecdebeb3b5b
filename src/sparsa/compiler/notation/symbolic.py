"""Applies the rules in the tables of functions and of reductions to index expressions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sparsa.compiler.notation.derivative_rules import Value
from sparsa.compiler.notation.expressions import Apply, Expression, Number, apply
from sparsa.errors import SparsaTypeError


@dataclass(frozen=True, eq=False)
class Symbolic(Value):
    expression: Expression

    def call(self, name: str, *operands: Value | float) -> Value:
        dtype = [operand.expression.dtype for operand in operands if isinstance(operand, Symbolic)][-1]
        given: Sequence[Any] = operands
        return Symbolic(apply(name, *(o.expression if isinstance(o, Symbolic) else Number(dtype, o) for o in given)))


def evaluate_rule(rule: Callable[..., Value], *operands: Any) -> Expression:
    found = rule(*(Symbolic(operand) if isinstance(operand, Expression) else operand for operand in operands))
    assert isinstance(found, Symbolic)
    return found.expression


def pull_back(node: Apply, cotangent: Expression) -> list[Expression | None]:
    """The cotangent of each operand of a function with a real result; None where it is zero."""
    if node.function.derivative is None:
        raise SparsaTypeError(f"{node.function.name} has no derivative; put it under sa.stop_gradient")
    found = node.function.derivative(*map(Symbolic, (cotangent, node, *node.operands)))
    values = found if isinstance(found, tuple) else (found,)
    return [value.expression if isinstance(value, Symbolic) else None for value in values]
