"""Real functions as inline, straight-line code for float32 and float64, accurate to a few ulp.

Each reduces its argument to a short interval and evaluates a polynomial there, after Cody and Waite's
"Software Manual for the Elementary Functions". No step needs a fused multiply-add or is harmed by one.
Operands must be cheap to repeat: symbols or constants.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sparsa.compiler.loop import coefficients
from sparsa.compiler.loop.arithmetic import absolute, copysign
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    Constant,
    Expression,
    binary,
    cast,
    equal,
    not_equal,
    reinterpret,
    select,
    unary,
)
from sparsa.compiler.loop.types import FLOAT32, FLOAT64, INT32, INT64, Type

_LOG_2 = math.log(2)


class _Layout(NamedTuple):
    word: Type  # the integer of the same width
    fraction_bits: int
    bias: int
    log_2_high: float  # short enough that its product with any exponent is exact
    log_2_low: float

    @property
    def overflow(self) -> int:
        """Just past where exp becomes infinite."""
        return math.ceil((self.bias + 1) * _LOG_2)

    @property
    def underflow(self) -> int:
        """Below this, exp is zero even when multiplied by its argument."""
        return -math.ceil((self.bias + self.fraction_bits + 11) * _LOG_2)

    @property
    def saturation(self) -> int:
        """Past this, exp(-x) is lost when added to one."""
        return math.ceil((self.fraction_bits + 3) * _LOG_2)


LAYOUTS = {
    32: _Layout(INT32, 23, 127, 0.693145751953125, 1.4286068203094173e-06),
    64: _Layout(INT64, 52, 1023, 0.6931471803691238, 1.9082149292705877e-10),
}


def polynomial(x: Expression, table: Mapping[int, Sequence[float]]) -> Expression:
    *lower, highest = table[x.type.bits]
    total: Expression = Constant(x.type, highest)
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def at_most(x: Expression, limit: float) -> Expression:
    """Keeps NaN, as `minimum` does, but in one instruction."""
    return select(x > limit, limit, x)


def _at_least(x: Expression, limit: float) -> Expression:
    return select(x < limit, limit, x)


def _power_of_two(exponent: Expression, type: Type) -> Expression:
    layout = LAYOUTS[type.bits]
    return reinterpret((exponent + layout.bias) << layout.fraction_bits, type)


def reduce_exponential(builder: Builder, x: Expression, low: Expression | None = None) -> tuple[Expression, Expression]:
    """The integer n and the small `excess` for which exp(x + low) = 2^n (1 + excess)."""
    layout = LAYOUTS[x.type.bits]
    # Adding this rounds to an integer, and leaves that integer in the low bits.
    shifter = Constant(x.type, 1.5 * 2.0**layout.fraction_bits)
    shifted = builder.let((x if low is None else x + low) * (1 / _LOG_2) + shifter, "shifted")
    whole = builder.let(shifted - shifter, "whole")
    correction = whole * -layout.log_2_low
    rest = builder.let((x - whole * layout.log_2_high) + (correction if low is None else correction + low), "rest")
    exponent = builder.let(reinterpret(shifted, layout.word) - reinterpret(shifter, layout.word), "exponent")
    return exponent, builder.let(rest + rest * rest * polynomial(rest, coefficients.EXPONENTIAL), "excess")


def scale(builder: Builder, value: Expression, exponent: Expression) -> Expression:
    """Multiplies by 2^exponent in two steps, so that overflow and subnormals round as they should."""
    half = builder.let(exponent >> 1, "half")
    return value * _power_of_two(half, value.type) * _power_of_two(exponent - half, value.type)


def exp(builder: Builder, x: Expression) -> Expression:
    layout = LAYOUTS[x.type.bits]
    exponent, excess = reduce_exponential(builder, builder.let(at_most(x, layout.overflow)))
    # Clamping from below instead would make masked scores underflow, which is slow on some processors.
    return select(x < layout.underflow, 0, scale(builder, excess + 1, exponent))


def expm1(builder: Builder, x: Expression) -> Expression:
    layout = LAYOUTS[x.type.bits]
    clamped = builder.let(_at_least(builder.let(at_most(x, layout.overflow)), -layout.saturation))
    exponent, excess = reduce_exponential(builder, clamped)
    half = builder.let(_power_of_two(exponent - 1, x.type), "half")  # the whole power may overflow
    return select(absolute(x) < 0.5 ** (layout.fraction_bits + 2), x, (half * excess + (half - 0.5)) * 2)


def tanh(builder: Builder, x: Expression) -> Expression:
    doubled = builder.let(absolute(x) * 2)
    exponent, excess = reduce_exponential(builder, builder.let(at_most(doubled, LAYOUTS[x.type.bits].saturation)))
    power = builder.let(_power_of_two(exponent, x.type), "power")
    growth = builder.let(power * excess + (power - 1), "growth")  # expm1(2 |x|)
    return copysign(growth / (growth + 2), x)


def _reduce_logarithm(builder: Builder, x: Expression) -> tuple[Expression, Expression]:
    """The whole number n and the small `rest` for which log(x) = n log(2) + rest. x is normal and positive."""
    layout = LAYOUTS[x.type.bits]
    bits = builder.let(reinterpret(x, layout.word), "bits")
    exponent = builder.let((bits - reinterpret(Constant(x.type, math.sqrt(0.5)), layout.word)) >> layout.fraction_bits)
    excess = builder.let(reinterpret(bits - (exponent << layout.fraction_bits), x.type) - 1, "excess")
    # log(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2 s = f - s f keeps the leading term exact.
    ratio = builder.let(excess / (excess + 2), "ratio")
    square = builder.let(ratio * ratio, "square")
    rest = excess - ratio * (excess - square * polynomial(square, coefficients.LOGARITHM))
    # Few processors convert vectors of 64-bit integers.
    return builder.let(cast(cast(exponent, INT32), x.type), "whole"), builder.let(rest, "rest")


def reduce_any_logarithm(builder: Builder, x: Expression) -> tuple[Expression, Expression]:
    layout = LAYOUTS[x.type.bits]
    subnormal = builder.let(x < 2.0 ** (1 - layout.bias), "subnormal")
    whole, rest = _reduce_logarithm(builder, select(subnormal, x * 2.0**layout.fraction_bits, x))
    return builder.let(select(subnormal, whole - layout.fraction_bits, whole), "whole"), rest


def _natural(whole: Expression, rest: Expression) -> Expression:
    layout = LAYOUTS[whole.type.bits]
    return whole * layout.log_2_high + (whole * layout.log_2_low + rest)


def within_domain(x: Expression, logarithm: Expression) -> Expression:
    outside = select(equal(x, 0), Constant(x.type, -math.inf), math.nan)
    return select(x > 0, select(x < math.inf, logarithm, x), outside)


def log(builder: Builder, x: Expression) -> Expression:
    return within_domain(x, _natural(*reduce_any_logarithm(builder, x)))


def log2(builder: Builder, x: Expression) -> Expression:
    whole, rest = reduce_any_logarithm(builder, x)
    return within_domain(x, whole + rest * (1 / _LOG_2))


def _finite_log1p(builder: Builder, x: Expression) -> Expression:
    rounded = builder.let(x + 1, "rounded")
    whole, rest = _reduce_logarithm(builder, rounded)
    return _natural(whole, rest + (x - (rounded - 1)) / rounded)  # to first order, what rounding the sum lost


def log1p(builder: Builder, x: Expression) -> Expression:
    return select(equal(x, 0), x, within_domain(builder.let(x + 1), _finite_log1p(builder, x)))


def power(builder: Builder, base: Expression, exponent: Expression) -> Expression:
    """As C's pow. float64 has the spare bits to get float32 from exp and log; it has no wider type itself."""
    if isinstance(exponent, Constant) and exponent.value in (1, 2, -1):
        return base if exponent.value == 1 else base * base if exponent.value == 2 else 1 / base
    return (
        power_by_logarithm(builder, base, exponent) if base.type == FLOAT32 else binary("library_pow", base, exponent)
    )


def power_by_logarithm(builder: Builder, base: Expression, exponent: Expression) -> Expression:
    """A float64 result is off by up to about as many ulp as the size of its logarithm."""
    logarithm = log(builder, builder.let(cast(absolute(base), FLOAT64)))
    size = builder.let(cast(exp(builder, builder.let(logarithm * cast(exponent, FLOAT64))), base.type), "size")
    size = builder.let(select(equal(absolute(base), 1) | equal(exponent, 0), 1, size), "size")
    is_fraction = builder.let(not_equal(unary("round", exponent), exponent), "is_fraction")
    is_odd = ~is_fraction & not_equal(unary("round", exponent * 0.5) * 2, exponent)
    undefined = is_fraction & (base < 0) & (base > -math.inf)
    return select(undefined, math.nan, select(is_odd, copysign(size, base), size))


def sigmoid(builder: Builder, x: Expression) -> Expression:
    decay = builder.let(exp(builder, builder.let(-absolute(x))), "decay")
    return select(x < 0, decay, 1) / (decay + 1)


def softplus(builder: Builder, x: Expression) -> Expression:
    decay = builder.let(exp(builder, builder.let(-absolute(x))), "decay")
    return _at_least(x, 0) + _finite_log1p(builder, decay)


def silu(builder: Builder, x: Expression) -> Expression:
    left = builder.let(_at_least(builder.let(-absolute(x)), LAYOUTS[x.type.bits].underflow), "left")
    exponent, excess = reduce_exponential(builder, left)
    # x is multiplied in before scaling, since the decay alone turns subnormal earlier than the result.
    damped = scale(builder, left * (excess + 1), exponent)
    return select(x < 0, damped, x) / (scale(builder, excess + 1, exponent) + 1)


def _tail_ratio(builder: Builder, x: Expression) -> Expression:
    """Phi(-x) exp(x^2 / 2), for the normal distribution Phi. The change of variable is Shepherd and Laframboise's."""
    center = coefficients.NORMAL_TAIL_CENTER
    inverse = builder.let(1 / (x + center), "inverse")
    return polynomial(builder.let((x - center) * inverse), coefficients.NORMAL_TAIL) * inverse


def erf(builder: Builder, x: Expression) -> Expression:
    size = builder.let(at_most(builder.let(absolute(x)), math.sqrt(LAYOUTS[x.type.bits].saturation)), "size")
    square = builder.let(size * size, "square")
    exponent, excess = reduce_exponential(builder, builder.let(-square))
    tail = _tail_ratio(builder, builder.let(size * math.sqrt(2))) * (excess + 1) * _power_of_two(exponent + 1, x.type)
    return copysign(select(size < 1, size + size * polynomial(square, coefficients.ERROR_FUNCTION), 1 - tail), x)


def gelu(builder: Builder, x: Expression) -> Expression:
    """x Phi(x), from the tail of Phi, since 1 + erf cancels for negative x."""
    layout = LAYOUTS[x.type.bits]
    size = builder.let(at_most(builder.let(absolute(x)), math.sqrt(-2 * layout.underflow)), "size")
    # exp magnifies the rounding of x^2, so that is split into an exact square and a small remainder.
    high = builder.let(reinterpret(reinterpret(size, layout.word) & -(2 << (layout.fraction_bits + 1) // 2), x.type))
    exact, remainder = builder.let(high * high * -0.5), builder.let((high - size) * (high + size) * 0.5)
    exponent, excess = reduce_exponential(builder, exact, remainder)
    tail = scale(builder, _tail_ratio(builder, size) * (excess + 1) * size, exponent)
    return copysign(_at_least(x, 0) - tail, x)
