"""Complex arithmetic, as straight-line code on the real and imaginary parts.

Operands must be cheap to repeat: symbols or constants.
"""

import math

from sparsa.compiler.loop import arithmetic
from sparsa.compiler.loop.arithmetic import absolute, copysign
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    Constant,
    Expression,
    binary,
    cast,
    equal,
    imaginary,
    make_complex,
    not_equal,
    real,
    select,
    unary,
)
from sparsa.compiler.loop.types import INT32

_WHOLE_EXPONENT_BITS = 7


def _parts(builder: Builder, value: Expression) -> tuple[Expression, Expression]:
    return builder.let(real(value), "real"), builder.let(imaginary(value), "imaginary")


def _is_zero(value: Expression) -> Expression:
    return equal(real(value), 0) & equal(imaginary(value), 0)


def multiply(builder: Builder, left: Expression, right: Expression) -> Expression:
    (a, b), (c, d) = _parts(builder, left), _parts(builder, right)
    return make_complex(a * c - b * d, a * d + b * c)


def square(builder: Builder, value: Expression) -> Expression:
    return multiply(builder, value, value)


def divide(builder: Builder, dividend: Expression, divisor: Expression) -> Expression:
    """Smith's method, which never squares the divisor and so does not overflow early."""
    (a, b), (c, d) = _parts(builder, dividend), _parts(builder, divisor)
    flat = builder.let(absolute(c) >= absolute(d), "flat")
    # Dividing both by i makes the divisor's real part the larger one.
    a, b, c, d = (builder.let(select(flat, kept, turned)) for kept, turned in ((a, b), (b, -a), (c, d), (d, -c)))
    by_zero = builder.let(_is_zero(divisor))
    ratio = builder.let(select(by_zero, 0, d / c), "ratio")
    scale = builder.let(select(by_zero, 0, c + d * ratio), "scale")
    return make_complex(select(by_zero, a, a + b * ratio) / scale, select(by_zero, b, b - a * ratio) / scale)


def reciprocal(builder: Builder, value: Expression) -> Expression:
    return divide(builder, Constant(value.type, 1), value)


def conjugate(builder: Builder, value: Expression) -> Expression:
    return make_complex(real(value), -imaginary(value))


def magnitude(builder: Builder, value: Expression) -> Expression:
    return binary("library_hypot", real(value), imaginary(value))


def angle(builder: Builder, value: Expression) -> Expression:
    return binary("library_atan2", imaginary(value), real(value))


def sign(builder: Builder, value: Expression) -> Expression:
    """The point on the unit circle in the same direction, and zero at zero."""
    length = builder.let(magnitude(builder, value), "length")

    def scaled(part: Expression, other: Expression) -> Expression:
        along_axis = select(arithmetic.is_infinite(part), copysign(Constant(part.type, 1), part), 0)
        on_axis = arithmetic.is_infinite(part) ^ arithmetic.is_infinite(other)
        return select(on_axis, along_axis, select(equal(length, 0), 0, part / length))

    x, y = _parts(builder, value)
    return make_complex(scaled(x, y), scaled(y, x))


def rint(builder: Builder, value: Expression) -> Expression:
    return make_complex(unary("round", real(value)), unary("round", imaginary(value)))


def are_equal(builder: Builder, left: Expression, right: Expression) -> Expression:
    return equal(real(left), real(right)) & equal(imaginary(left), imaginary(right))


def are_unequal(builder: Builder, left: Expression, right: Expression) -> Expression:
    return ~are_equal(builder, left, right)


def is_nan(builder: Builder, value: Expression) -> Expression:
    return are_unequal(builder, value, value)


def _precedes(builder: Builder, left: Expression, right: Expression) -> Expression:
    """In NumPy's order: by real parts, and then by imaginary ones. False if either is NaN."""
    (a, b), (c, d) = _parts(builder, left), _parts(builder, right)
    return ((a < c) & equal(b, b) & equal(d, d)) | (equal(a, c) & (b < d))


def maximum(builder: Builder, left: Expression, right: Expression) -> Expression:
    return select(is_nan(builder, left) | _precedes(builder, right, left), left, right)


def minimum(builder: Builder, left: Expression, right: Expression) -> Expression:
    return select(is_nan(builder, left) | _precedes(builder, left, right), left, right)


def is_infinite(builder: Builder, value: Expression) -> Expression:
    return arithmetic.is_infinite(real(value)) | arithmetic.is_infinite(imaginary(value))


def is_finite(builder: Builder, value: Expression) -> Expression:
    return arithmetic.is_finite(real(value)) & arithmetic.is_finite(imaginary(value))


def rsqrt(builder: Builder, value: Expression) -> Expression:
    return reciprocal(builder, builder.let(unary("library_sqrt", value)))


def _logarithm(builder: Builder, value: Expression, base: float) -> Expression:
    x, y = _parts(builder, builder.let(unary("library_log", value)))
    return make_complex(x / math.log(base), y / math.log(base))


def log2(builder: Builder, value: Expression) -> Expression:
    return _logarithm(builder, value, 2)


def log10(builder: Builder, value: Expression) -> Expression:
    return _logarithm(builder, value, 10)


def expm1(builder: Builder, value: Expression) -> Expression:
    """Uses cos(y) - 1 = -2 sin(y / 2)^2, which does not cancel near zero."""
    x, y = _parts(builder, value)
    half_sine = builder.let(unary("library_sin", y * 0.5))
    real_part = unary("library_expm1", x) * unary("library_cos", y) - 2 * half_sine * half_sine
    return make_complex(real_part, imaginary(unary("library_exp", value)))


def log1p(builder: Builder, value: Expression) -> Expression:
    x, y = _parts(builder, value)
    far = builder.let(unary("library_log", make_complex(x + 1, y)))
    near = 0.5 * unary("library_log1p", x * (x + 2) + y * y)
    return make_complex(select(absolute(x) + absolute(y) < 0.5, near, real(far)), imaginary(far))


def sigmoid(builder: Builder, value: Expression) -> Expression:
    """Takes the exponential on the side where it cannot overflow."""
    negative = builder.let(real(value) < 0)
    decay = builder.let(unary("library_exp", select(negative, value, -value)), "decay")
    return divide(builder, builder.let(select(negative, decay, 1)), builder.let(decay + 1))


def power(builder: Builder, base: Expression, exponent: Expression) -> Expression:
    """Small whole exponents multiply, as in NumPy, so that 1j ** 2 is exactly -1."""
    x, y = _parts(builder, exponent)
    is_whole = builder.let(equal(y, 0) & equal(unary("round", x), x) & (absolute(x) < 1 << _WHOLE_EXPONENT_BITS))
    count = builder.let(cast(select(is_whole, absolute(x), 0), INT32), "count")
    factor, result = base, builder.let(select(not_equal(count & 1, 0), base, 1), "power")
    for bit in range(1, _WHOLE_EXPONENT_BITS):
        factor = builder.let(square(builder, factor), "square")
        result = builder.let(select(not_equal(count & (1 << bit), 0), multiply(builder, result, factor), result))
    result = select(is_whole, select(x < 0, reciprocal(builder, result), result), binary("library_pow", base, exponent))
    of_zero = select(x > 0, Constant(base.type, 0), complex(math.nan, math.nan))
    return select(_is_zero(base) & ~_is_zero(exponent), of_zero, result)
