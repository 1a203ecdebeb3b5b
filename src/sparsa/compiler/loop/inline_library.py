"""Puts inline code in the place of the C library's mathematical functions, which a GPU's driver does not bring."""

import math
from collections.abc import Callable
from dataclasses import replace

from sparsa.compiler.loop import complex_numbers, mathematics, trigonometry
from sparsa.compiler.loop.arithmetic import absolute, copysign, is_finite, is_infinite
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    Expression,
    Operation,
    as_index,
    cast,
    equal,
    imaginary,
    make_complex,
    maximum,
    minimum,
    real,
    reinterpret,
    select,
    unary,
)
from sparsa.compiler.loop.mathematics import LAYOUTS
from sparsa.compiler.loop.statements import Assign, Block, Let, Statement, Store, rewrite
from sparsa.compiler.loop.types import UINT64
from sparsa.errors import ScheduleError

Code = Callable[..., Expression]


def without_library(body: Block) -> Block:
    return rewrite(body, _rule)


def _rule(statement: Statement) -> Block:
    if not (isinstance(statement, Let | Assign | Store) and _calls_library(statement.value)):
        return (statement,)
    builder, blocks = Builder(), list[Block]()
    with builder.capture(blocks.append):
        builder.emit(replace(statement, value=_inlined(builder, statement.value)))
    return without_library(blocks[0])  # complex functions call real ones


def _function_name(value: Operation) -> str | None:
    if (value.name, value.type.kind) == ("remainder", "float"):
        return "fmod"
    return value.name.removeprefix("library_") if value.name.startswith("library_") else None


def _calls_library(value: Expression) -> bool:
    return isinstance(value, Operation) and (bool(_function_name(value)) or any(map(_calls_library, value.operands)))


def _inlined(builder: Builder, value: Expression) -> Expression:
    if not isinstance(value, Operation):
        return value
    operands = tuple(_inlined(builder, operand) for operand in value.operands)
    if (name := _function_name(value)) is None:
        return replace(value, operands=operands)
    if (code := (_COMPLEX if value.type.kind == "complex" else _REAL).get(name)) is None:
        raise ScheduleError(f'{name} of {value.type} has no GPU schedule. Compute that part after to("cpu").')
    return builder.let(code(builder, *map(builder.let, operands)), name)


def _log10(builder: Builder, x: Expression) -> Expression:
    whole, rest = mathematics.reduce_any_logarithm(builder, x)
    high = 1233 / 4096  # near log10(2), and short enough that its product with any exponent is exact
    return mathematics.within_domain(x, whole * high + (whole * 4.6050389811952137e-06 + rest * math.log10(math.e)))


def _hypot(builder: Builder, x: Expression, y: Expression) -> Expression:
    low, high = (builder.let(extreme(absolute(x), absolute(y))) for extreme in (minimum, maximum))
    ratio = builder.let(select(equal(high, 0), 0, low / high), "ratio")
    return select(is_infinite(x) | is_infinite(y), math.inf, high * unary("sqrt", ratio * ratio + 1))


def _fmod(builder: Builder, x: Expression, y: Expression) -> Expression:
    """It is exact: a long division of the significands, by as many bits at a time as fit in an integer."""
    layout = LAYOUTS[x.type.bits]
    step = 63 - layout.fraction_bits

    def parts(value: Expression) -> tuple[Expression, Expression]:
        bits = builder.let(cast(reinterpret(absolute(value), layout.word), UINT64), "bits")
        exponent = builder.let(maximum(bits >> layout.fraction_bits, 1) - 1, "exponent")
        return builder.let(maximum(bits - (exponent << layout.fraction_bits), 1), "significand"), as_index(exponent)

    (dividend, high), (divisor, low) = parts(x), parts(y)
    rest, gap = builder.variable(dividend % divisor, "rest"), builder.let(high - low, "gap")
    with builder.loop(0, gap, step, "done") as done:
        builder.assign(rest, (rest << cast(minimum(gap - done, step), UINT64)) % divisor)
    size = mathematics.scale(
        builder, cast(rest, x.type), cast(low + 1 - layout.bias - layout.fraction_bits, layout.word)
    )
    return select(is_finite(x) & (absolute(y) > 0), select(absolute(x) < absolute(y), x, copysign(size, x)), math.nan)


def _call(builder: Builder, name: str, *operands: Expression) -> Expression:
    return builder.let(Operation(operands[0].type, f"library_{name}", operands), name)


def _times(size: Expression, factor: Expression) -> Expression:
    """A zero factor stays, though the size has overflowed."""
    return select(equal(factor, 0) & ~is_finite(size), factor, size * factor)


def _complex_sqrt(builder: Builder, z: Expression) -> Expression:
    x, y = real(z), imaginary(z)
    large = builder.let(unary("sqrt", absolute(x) * 0.5 + _call(builder, "hypot", x * 0.5, y * 0.5)), "large")
    small = builder.let(select(equal(large, 0), 0, absolute(y) / (large + large)), "small")
    return make_complex(select(x < 0, small, large), copysign(select(x < 0, large, small), y))


def _rotating(along: str, across: str) -> Code:
    """For z = x + iy, along(x) cos(y) + i across(x) sin(y)."""

    def code(builder: Builder, z: Expression) -> Expression:
        cosine, sine = (_call(builder, name, imaginary(z)) for name in ("cos", "sin"))
        return make_complex(_call(builder, along, real(z)) * cosine, _times(_call(builder, across, real(z)), sine))

    return code


def _complex_log(builder: Builder, z: Expression) -> Expression:
    return make_complex(_call(builder, "log", complex_numbers.magnitude(builder, z)), complex_numbers.angle(builder, z))


def _complex_pow(builder: Builder, base: Expression, exponent: Expression) -> Expression:
    return _call(builder, "exp", complex_numbers.multiply(builder, exponent, _call(builder, "log", base)))


def _complex_tanh(builder: Builder, z: Expression) -> Expression:
    """It divides through by cosh(x)^2, which may overflow."""
    ratio, tangent = _call(builder, "tanh", real(z)), _call(builder, "tan", imaginary(z))
    secant = builder.let(1 / _call(builder, "cosh", real(z)), "secant")
    divisor = builder.let(ratio * tangent * (ratio * tangent) + 1, "divisor")
    return make_complex(ratio * (tangent * tangent + 1) / divisor, tangent * secant * secant / divisor)


def _roots(builder: Builder, *values: tuple[Expression, Expression]) -> list[Expression]:
    """The parts of each square root. The inverse functions below are from Kahan's "Branch Cuts" (1987)."""
    return [
        part(root)
        for root in [_call(builder, "sqrt", make_complex(*own)) for own in values]
        for part in (real, imaginary)
    ]


def _complex_asin(builder: Builder, z: Expression) -> Expression:
    a, b, c, d = _roots(builder, (1 - real(z), -imaginary(z)), (1 + real(z), imaginary(z)))
    return make_complex(_call(builder, "atan2", real(z), a * c - b * d), _call(builder, "asinh", a * d - b * c))


def _complex_acos(builder: Builder, z: Expression) -> Expression:
    a, b, c, d = _roots(builder, (1 - real(z), -imaginary(z)), (1 + real(z), imaginary(z)))
    return make_complex(2 * _call(builder, "atan2", a, c), _call(builder, "asinh", c * b - d * a))


def _complex_acosh(builder: Builder, z: Expression) -> Expression:
    a, b, c, d = _roots(builder, (real(z) - 1, imaginary(z)), (real(z) + 1, imaginary(z)))
    return make_complex(_call(builder, "asinh", a * c + b * d), 2 * _call(builder, "atan2", b, c))


def _complex_atanh(builder: Builder, z: Expression) -> Expression:
    x, y = builder.let(absolute(real(z)), "x"), imaginary(z)
    distance = _call(builder, "hypot", 1 - x, y)
    size = _call(builder, "log1p", x / distance * 4 / distance) * 0.25
    return make_complex(copysign(size, real(z)), _call(builder, "atan2", y + y, (1 - x) * (1 + x) - y * y) * 0.5)


def _turned(name: str, turns_back: bool = True) -> Code:
    """f(iz) / i, or else f(iz), which relates the circular functions to the hyperbolic ones."""

    def code(builder: Builder, z: Expression) -> Expression:
        value = _call(builder, name, make_complex(-imaginary(z), real(z)))
        return make_complex(imaginary(value), -real(value)) if turns_back else value

    return code


_REAL: dict[str, Code] = {
    **{name: getattr(mathematics, name) for name in ("exp", "expm1", "log", "log1p", "tanh")},
    **{name: getattr(trigonometry, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    **{name: getattr(trigonometry, name) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
    "pow": mathematics.power_by_logarithm,
    "log10": _log10,
    "hypot": _hypot,
    "fmod": _fmod,
}
_COMPLEX: dict[str, Code] = {
    "sqrt": _complex_sqrt,
    "exp": _rotating("exp", "exp"),
    "log": _complex_log,
    "pow": _complex_pow,
    "sinh": _rotating("sinh", "cosh"),
    "cosh": _rotating("cosh", "sinh"),
    "tanh": _complex_tanh,
    "sin": _turned("sinh"),
    "cos": _turned("cosh", turns_back=False),
    "tan": _turned("tanh"),
    "asin": _complex_asin,
    "acos": _complex_acos,
    "atan": _turned("atanh"),
    "asinh": _turned("asin"),
    "acosh": _complex_acosh,
    "atanh": _complex_atanh,
}
