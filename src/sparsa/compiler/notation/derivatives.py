"""Applies a function's derivative rule to index expressions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sparsa.compiler.notation.derivative_rules import Value
from sparsa.compiler.notation.expressions import Apply, Expression, Number, apply
from sparsa.errors import SparsaTypeError


@dataclass(frozen=True, eq=False)
class _Symbolic(Value):
    expression: Expression

    def call(self, name: str, *operands: Value | float) -> Value:
        dtype = [operand.expression.dtype for operand in operands if isinstance(operand, _Symbolic)][-1]
        given: Sequence[Any] = operands
        return _Symbolic(apply(name, *(o.expression if isinstance(o, _Symbolic) else Number(dtype, o) for o in given)))


def pull_back(node: Apply, cotangent: Expression) -> list[Expression | None]:
    """The cotangent of each operand of a function with a real result; None where it is zero."""
    if node.function.derivative is None:
        raise SparsaTypeError(f"{node.function.name} has no derivative; put it under sa.stop_gradient")
    found = node.function.derivative(*map(_Symbolic, (cotangent, node, *node.operands)))
    values = found if isinstance(found, tuple) else (found,)
    return [value.expression if isinstance(value, _Symbolic) else None for value in values]
