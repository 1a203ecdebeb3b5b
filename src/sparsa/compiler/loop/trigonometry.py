"""Circular and hyperbolic functions as straight-line code, accurate to a few ulp, for targets without a C library.

Operands must be cheap to repeat: symbols or constants.
"""

import functools
import itertools
import math

from sparsa.compiler.loop.arithmetic import absolute, copysign, is_finite
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    Constant,
    Expression,
    cast,
    equal,
    maximum,
    minimum,
    not_equal,
    reinterpret,
    select,
    typed,
    unary,
)
from sparsa.compiler.loop.mathematics import LAYOUTS, at_most, log1p, polynomial, reduce_exponential, scale
from sparsa.compiler.loop.types import INT64, UINT32, UINT64

# Taylor's series in x^2, after their first terms, which are x or 1.
_SINE = {bits: [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, stop)] for bits, stop in ((32, 5), (64, 9))}
_COSINE = {bits: [(-1) ** n / math.factorial(2 * n) for n in range(1, stop)] for bits, stop in ((32, 6), (64, 9))}
_ARCTANGENT = {bits: [(-1) ** n / (2 * n + 1) for n in range(1, stop)] for bits, stop in ((32, 9), (64, 20))}
_LIMB = 2**32 - 1
_TABLE_BITS = 2304


@functools.cache
def _two_over_pi() -> int:
    """Times 2^_TABLE_BITS, from Machin's formula."""
    one = 1 << _TABLE_BITS + 64

    def arccotangent(x: int) -> int:
        return sum((-1) ** n * (one // ((2 * n + 1) * x ** (2 * n + 1))) for n in range(_TABLE_BITS // 4))

    return (one << _TABLE_BITS) // (8 * arccotangent(5) - 2 * arccotangent(239))


def _window(builder: Builder, shift: Expression, bits: int) -> list[Expression]:
    """The limbs of 2 / pi, lowest first, that decide a product with a float modulo 4. A half has a `shift` of zero."""
    layout, count = LAYOUTS[bits], 3 * bits // 32
    steps = ((layout.bias + 2) >> 5).bit_length()
    places = (_TABLE_BITS + layout.fraction_bits + 3 - 32 * (n + 1) for n in range(count + 2**steps))
    words: list[Expression] = [Constant(UINT32, _two_over_pi() >> place & _LIMB) for place in places]
    for step in reversed(range(steps)):  # a table in registers cannot be indexed
        moves = builder.let(not_equal(shift & 32 << step, 0), "moves")
        words = [builder.let(select(moves, later, word)) for word, later in zip(words, words[1 << step :])][
            : count + 2**step
        ]
    pairs = (cast(word, UINT64) << 32 | cast(later, UINT64) for word, later in itertools.pairwise(words))
    return [builder.let(pair >> 32 - (shift & 31) & _LIMB, "limb") for pair in pairs][::-1]


def _reduce_angle(builder: Builder, x: Expression) -> tuple[Expression, Expression]:
    """The quarter turns in |x|, modulo 4, and the angle that is left: Payne and Hanek's method, exact for any size."""
    layout, size = LAYOUTS[x.type.bits], builder.let(absolute(x), "size")
    bits, unit = builder.let(cast(reinterpret(size, layout.word), UINT64), "bits"), 1 << layout.fraction_bits
    window = _window(builder, builder.let((bits >> layout.fraction_bits) - (layout.bias - 1), "shift"), x.type.bits)
    significand = builder.let(bits & unit - 1 | unit, "significand")
    limbs: list[Expression] = [Constant(UINT64, 0)] * len(window)
    for low in range(x.type.bits // 32):
        factor, total = builder.let(significand >> 32 * low & _LIMB), typed(0, UINT64)
        for place in range(low, len(limbs)):
            total = builder.let(factor * window[place - low] + limbs[place] + (total >> 32), "total")
            limbs[place] = total & _LIMB
    top = builder.let(limbs[-1] << 32 | limbs[-2], "top")  # it has two bits before the point
    rest = cast(cast(top << 2, INT64) >> 2, x.type)
    if x.type.bits == 64:
        rest += cast(limbs[-3] << 32 | limbs[-4], x.type) * 2.0**-64
    is_small = builder.let(size < math.pi / 4, "is_small")
    angle = select(is_small, size, select(is_finite(x), rest * (math.pi * 2.0**-63), math.nan))
    return builder.let(select(is_small, 0, top + 2**61 >> 62), "turns"), builder.let(angle, "angle")


def _sine_and_cosine(builder: Builder, x: Expression) -> tuple[Expression, Expression]:
    turns, angle = _reduce_angle(builder, x)
    square, is_odd = builder.let(angle * angle, "square"), builder.let(not_equal(turns & 1, 0), "is_odd")
    sine = builder.let(angle + angle * square * polynomial(square, _SINE), "sine")
    cosine = builder.let(square * polynomial(square, _COSINE) + 1, "cosine")
    sine, cosine = builder.let(select(is_odd, cosine, sine)), builder.let(select(is_odd, -sine, cosine))
    half_turn = builder.let(select(equal(turns & 2, 0), Constant(x.type, 1), -1), "sign")
    return sine * copysign(Constant(x.type, 1), x) * half_turn, cosine * half_turn


def sin(builder: Builder, x: Expression) -> Expression:
    return _sine_and_cosine(builder, x)[0]


def cos(builder: Builder, x: Expression) -> Expression:
    return _sine_and_cosine(builder, x)[1]


def tan(builder: Builder, x: Expression) -> Expression:
    sine, cosine = _sine_and_cosine(builder, x)
    return sine / cosine


def atan2(builder: Builder, y: Expression, x: Expression) -> Expression:
    low, high = (builder.let(extreme(absolute(y), absolute(x))) for extreme in (minimum, maximum))
    ratio = builder.let(select(equal(low, high), cast(high > 0, x.type), low / high), "ratio")
    is_steep = builder.let(ratio > math.tan(math.pi / 8), "is_steep")
    slope = builder.let(select(is_steep, (ratio - 1) / (ratio + 1), ratio), "slope")
    square = builder.let(slope * slope, "square")
    angle = builder.let(slope + slope * square * polynomial(square, _ARCTANGENT), "angle")
    angle = builder.let(select(is_steep, angle + math.pi / 4, angle), "angle")
    angle = builder.let(select(absolute(y) > absolute(x), math.pi / 2 - angle, angle), "angle")
    return copysign(select(copysign(Constant(x.type, 1), x) < 0, math.pi - angle, angle), y)


def atan(builder: Builder, x: Expression) -> Expression:
    return atan2(builder, x, Constant(x.type, 1))


def asin(builder: Builder, x: Expression) -> Expression:
    return atan2(builder, x, builder.let(unary("sqrt", (1 - x) * (1 + x))))


def acos(builder: Builder, x: Expression) -> Expression:
    return atan2(builder, builder.let(unary("sqrt", (1 - x) * (1 + x))), x)


def _half_exponential(builder: Builder, x: Expression) -> Expression:
    """exp(|x|) / 2, which is finite for a little longer than exp."""
    size = builder.let(at_most(builder.let(absolute(x)), LAYOUTS[x.type.bits].overflow + 1), "size")
    exponent, excess = reduce_exponential(builder, size)
    return builder.let(scale(builder, excess + 1, exponent - 1), "half")


def sinh(builder: Builder, x: Expression) -> Expression:
    half, square = _half_exponential(builder, x), builder.let(-(x * x), "square")
    return copysign(select(absolute(x) < 1, x + x * square * polynomial(square, _SINE), half - 0.25 / half), x)


def cosh(builder: Builder, x: Expression) -> Expression:
    half = _half_exponential(builder, x)
    return half + 0.25 / half


def _log1p_or_log_of_double(builder: Builder, size: Expression, excess: Expression) -> Expression:
    """log1p(excess), which for a huge size is log(2 size), while the excess may have overflowed."""
    is_huge = builder.let(size > 2.0 ** LAYOUTS[size.type.bits].fraction_bits, "is_huge")
    return log1p(builder, builder.let(select(is_huge, size, excess))) + cast(is_huge, size.type) * math.log(2)


def asinh(builder: Builder, x: Expression) -> Expression:
    size, square = builder.let(absolute(x), "size"), builder.let(x * x, "square")
    return copysign(_log1p_or_log_of_double(builder, size, size + square / (unary("sqrt", square + 1) + 1)), x)


def acosh(builder: Builder, x: Expression) -> Expression:
    return select(x < 1, math.nan, _log1p_or_log_of_double(builder, x, x - 1 + unary("sqrt", (x - 1) * (x + 1))))


def atanh(builder: Builder, x: Expression) -> Expression:
    size = builder.let(absolute(x), "size")
    return copysign(log1p(builder, builder.let((size + size) / (1 - size))) * 0.5, x)
