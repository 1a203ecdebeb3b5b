"""Quotients and remainders of indices that are never negative, in forms that keep a vector's lanes consecutive."""

from __future__ import annotations

from sparsa.compiler.loop.loop_expressions import Expression, Lane, Sum, known, linear


def divide_index(value: Expression, divisor: int) -> tuple[Expression, Expression]:
    """`divmod`. The index `16 * tile + lane` over 16 gives `tile` and `lane`, with no division."""
    if known(value) is not None:
        return value // divisor, value % divisor
    terms, offset = (value.terms, value.offset) if isinstance(value, Sum) else (((value, 1),), 0)
    rest = [(term, weight) for term, weight in terms if weight % divisor]
    lanes = [term for term, weight in rest if isinstance(term, Lane) and weight == 1]
    if len(rest) == len(lanes) and offset % divisor + sum(lane.width - 1 for lane in lanes) < divisor:
        whole = [(term, weight // divisor) for term, weight in terms if not weight % divisor]
        return linear(whole, offset // divisor), linear(rest, offset % divisor)
    if len(lanes) == 1:
        others = [divisor, offset, *(weight for term, weight in terms if term is not lanes[0])]
        if not any(number % lanes[0].width for number in others):  # so the vector lies within one block
            start = value - lanes[0]
            return start // divisor, start % divisor + lanes[0]
    return value // divisor, value % divisor
