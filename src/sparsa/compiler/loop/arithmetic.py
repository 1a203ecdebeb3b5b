"""NumPy's arithmetic on bools, integers and floats, as straight-line code that never traps.

Operands must be cheap to repeat: symbols or constants.
"""

import math

from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    Constant,
    Expression,
    binary,
    cast,
    equal,
    maximum,
    minimum,
    not_equal,
    select,
    unary,
)
from sparsa.compiler.loop.types import BOOL


def absolute(value: Expression) -> Expression:
    return unary("absolute", value)


def copysign(magnitude: Expression, sign: Expression) -> Expression:
    return binary("copysign", magnitude, sign)


def is_nan(value: Expression) -> Expression:
    return not_equal(value, value)


def is_infinite(value: Expression) -> Expression:
    return equal(absolute(value), math.inf) if value.type.kind == "float" else Constant(BOOL, False)


def is_finite(value: Expression) -> Expression:
    return absolute(value) < math.inf if value.type.kind == "float" else Constant(BOOL, True)


def compare(name: str, left: Expression, right: Expression) -> Expression:
    """The operands have one type, or are a signed and an unsigned integer of one width."""
    if left.type == right.type:
        return binary(name, left, right)
    signed, unsigned = (left, right) if left.type.is_signed else (right, left)
    when_negative = name == "not_equal" or (name != "equal" and signed is left)
    otherwise = binary(name, cast(left, unsigned.type), cast(right, unsigned.type))
    return (signed < 0) | otherwise if when_negative else (signed >= 0) & otherwise


def sign(builder: Builder, value: Expression) -> Expression:
    return select(is_nan(value), value, cast(value > 0, value.type) - cast(value < 0, value.type))


def clip(builder: Builder, value: Expression, low: Expression, high: Expression) -> Expression:
    return minimum(maximum(value, low), high)


def reciprocal(builder: Builder, value: Expression) -> Expression:
    """An integer's is truncated, and zero at zero."""
    return select(equal(absolute(value), 1), value, 0) if value.type.is_integer else 1 / value


def _safe_divisor(builder: Builder, divisor: Expression) -> Expression:
    """One, in place of the divisors that can trap: zero, and -1 under the most negative integer."""
    traps = equal(divisor, 0) | equal(divisor, -1) if divisor.type.is_signed else equal(divisor, 0)
    return builder.let(select(traps, 1, divisor), "divisor")


def _truncated_remainder(builder: Builder, dividend: Expression, divisor: Expression) -> tuple[Expression, Expression]:
    """The remainder with the dividend's sign, and whether that differs from the divisor's."""
    left_over = builder.let(dividend % (_safe_divisor(builder, divisor) if divisor.type.is_integer else divisor))
    return left_over, builder.let(not_equal(left_over, 0) & ((left_over < 0) ^ (divisor < 0)), "opposed")


def remainder(builder: Builder, dividend: Expression, divisor: Expression) -> Expression:
    left_over, opposed = _truncated_remainder(builder, dividend, divisor)
    result = select(opposed, left_over + divisor, left_over)
    return result if divisor.type.is_integer else copysign(result, divisor)


def floor_divide(builder: Builder, dividend: Expression, divisor: Expression) -> Expression:
    left_over, opposed = _truncated_remainder(builder, dividend, divisor)
    if divisor.type.is_integer:
        floored = dividend // _safe_divisor(builder, divisor) - cast(opposed, divisor.type)
        if divisor.type.is_signed:
            floored = select(equal(divisor, -1), -dividend, floored)
        return select(equal(divisor, 0), 0, floored)
    # As in Python: flooring the rounded quotient would make 1 // 0.1 ten, which disagrees with 1 % 0.1.
    nearly_whole = builder.let((dividend - left_over) / divisor - cast(opposed, divisor.type))
    below, quotient = builder.let(unary("floor", nearly_whole)), builder.let(dividend / divisor)
    whole = select(nearly_whole - below > 0.5, below + 1, below)
    return select(equal(divisor, 0), quotient, copysign(whole, quotient))


def _is_within_width(amount: Expression) -> Expression:
    return (amount >= 0) & (amount < amount.type.bits)


def left_shift(builder: Builder, value: Expression, amount: Expression) -> Expression:
    return select(_is_within_width(amount), value << (amount & (value.type.bits - 1)), 0)


def right_shift(builder: Builder, value: Expression, amount: Expression) -> Expression:
    last = value.type.bits - 1
    return select(_is_within_width(amount), value >> (amount & last), value >> last if value.type.is_signed else 0)


def integer_power(builder: Builder, base: Expression, exponent: Expression) -> Expression:
    """Wraps around. A negative exponent, which NumPy refuses, gives the truncated result as in PyTorch."""
    result: Expression = Constant(base.type, 1)
    square = base
    for bit in range(int(exponent.value.real).bit_length() if isinstance(exponent, Constant) else base.type.bits):
        result = builder.let(select(not_equal(exponent & (1 << bit), 0), result * square, result), "power")
        square = builder.let(square * square, "square")
    return select((exponent < 0) & not_equal(absolute(base), 1), 0, result)
