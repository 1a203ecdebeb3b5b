"""Selections: the expressions whose pattern depends on values. One stands only at the top of a `Keep` node's value."""

from __future__ import annotations

from typing import NamedTuple, NoReturn

import numpy as np

from sparsa.compiler.loop.loop_expressions import select
from sparsa.compiler.notation.expressions import INDEX_DTYPE, Apply, Expression, Extent
from sparsa.compiler.notation.functions import Absence, Emit, Function
from sparsa.compiler.notation.promotion import DType
from sparsa.compiler.notation.sizes import Size
from sparsa.errors import SparsaTypeError


def _needs_row(*operands: object) -> NoReturn:
    raise SparsaTypeError("the largest entries of a row cannot be chosen one element at a time")


def _selector(name: str, absence: Absence, second: DType, emit: Emit, summary: str) -> Function:
    return Function(
        name, 2, absence, lambda kind, _: ((kind, second), kind), emit, summary, derivative=lambda g, *_: (g, None)
    )


_KEEP = _selector("keep", "any", np.dtype(bool), lambda _, x, holds: select(holds, x, 0), "x where a condition holds.")
_KEEP_TOP = _selector("keep_top", "first", INDEX_DTYPE, _needs_row, "The k largest entries of each row.")
_TOP = _selector("top", "first", INDEX_DTYPE, _needs_row, "The k largest elements of each row, absent ones included.")


class Selection(NamedTuple):
    """The entries of `value` at which the `condition` holds, and of those the `k` largest in each row.

    A row is what the result's last level holds under one parent. Of equal values the first wins, and NaN is largest.
    If it `takes_absent` entries, they compete as zeros, and so do those that fail the condition.
    """

    value: Expression
    condition: Expression | None = None
    k: Size | None = None
    takes_absent: bool = False

    @property
    def expression(self) -> Expression:
        value = self.value
        if self.condition is not None:
            value = Apply(value.dtype, _KEEP, (value, self.condition))
        if self.k is not None:
            value = Apply(value.dtype, _TOP if self.takes_absent else _KEEP_TOP, (value, Extent(self.k)))
        return value


def selection_of(expression: Expression) -> Selection | None:
    match expression:
        case Apply(_, function, (value, condition)) if function is _KEEP:
            return Selection(value, condition)
        case Apply(_, function, (value, Extent(k))) if function in (_KEEP_TOP, _TOP):
            return (selection_of(value) or Selection(value))._replace(k=k, takes_absent=function is _TOP)
    return None
