"""Quotients and remainders of indices that are never negative, in forms that keep a vector's lanes consecutive."""

from __future__ import annotations

from sparsa.loop.expressions import Expression, Lane, Sum, known, linear


def divide_index(value: Expression, divisor: int) -> tuple[Expression, Expression]:
    """`divmod`. The index `16 * tile + lane` over 16 gives `tile` and `lane`, with no division."""
    if known(value) is None:
        terms, offset = (value.terms, value.offset) if isinstance(value, Sum) else (((value, 1),), 0)
        rest = [(term, weight) for term, weight in terms if weight % divisor]
        if all(isinstance(term, Lane) and weight > 0 for term, weight in rest):
            reach = sum((term.width - 1) * weight for term, weight in rest if isinstance(term, Lane))
            if offset % divisor + reach < divisor:
                whole = [(term, weight // divisor) for term, weight in terms if not weight % divisor]
                return linear(whole, offset // divisor), linear(rest, offset % divisor)
    return value // divisor, value % divisor
