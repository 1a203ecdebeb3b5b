"""The elementwise functions: for each, its type rule, its effect on a pattern, its code and its derivative."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sparsa.compiler.loop import arithmetic, complex_numbers, mathematics
from sparsa.compiler.loop import loop_expressions as expressions
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Constant, Expression, Number, Operation, select, unary
from sparsa.compiler.notation import derivative_rules, signatures
from sparsa.compiler.notation.derivative_rules import Derivative, where
from sparsa.compiler.notation.signatures import Rule, comparison, inexact, logical, numeric, part, predicate, same

# Which absent operands make the result absent: any one, all together, the first, the one that `where` picks, or none.
Absence = Literal["any", "all", "first", "where", "never"]
Emit = Callable[..., Expression]


@dataclass(frozen=True, eq=False)
class Function:
    """`signature(*kinds)` gives the dtypes that the operands are cast to, and the result's.

    `emit(builder, *operands)` takes symbols or constants of those dtypes' arithmetic types. It writes
    straight-line code that never traps. `defaults` are trailing optional operands, counted in `arity`.
    """

    name: str
    arity: int
    absence: Absence
    signature: Rule
    emit: Emit
    summary: str
    defaults: tuple[tuple[str, float], ...] = ()
    derivative: Derivative | None = None


FUNCTIONS: dict[str, Function] = {}


def vanishes(function: Function, *operands: Number) -> bool:
    """Whether one of NumPy's functions is zero at these operands. False is always safe, and is said in doubt."""
    if not hasattr(np, function.name):
        return False
    try:
        with np.errstate(all="ignore"):
            return bool(getattr(np, function.name)(*operands) == 0)
    except (ArithmeticError, TypeError, ValueError):
        return False


def define(
    name: str,
    arity: int,
    absence: Absence,
    rule: Rule,
    summary: str,
    real: Emit,
    complex: Emit | None = None,
    *,
    takes: str = "bif",
    defaults: tuple[tuple[str, float], ...] = (),
    derivative: Derivative | None = None,
) -> None:
    """`real` is the code for the categories in `takes`: bool, integer, float. `complex` adds complex operands."""

    def emit(builder: Builder, *operands: Expression) -> Expression:
        return (complex if complex and operands[-1].type.kind == "complex" else real)(builder, *operands)

    signature = signatures.restricted(name, rule, takes + "c" if complex else takes)
    FUNCTIONS[name] = Function(name, arity, absence, signature, emit, summary, defaults, derivative)


def _plain(formula: Callable[..., Expression]) -> Emit:
    """For code that binds nothing."""
    return lambda builder, *operands: formula(*operands)


def _primitive(name: str) -> Emit:
    return lambda builder, *operands: Operation(operands[0].type, name, operands)


def _library(name: str) -> Emit:
    return _primitive(f"library_{name}")


def _identity(builder: Builder, x: Expression) -> Expression:
    return x


def _rounding(name: str) -> Emit:
    return lambda builder, x: unary(name, x) if x.type.kind == "float" else x


def _comparing(name: str, *, swapped: bool = False) -> Emit:
    return lambda builder, x, y: arithmetic.compare(name, y, x) if swapped else arithmetic.compare(name, x, y)


def _power(builder: Builder, base: Expression, exponent: Expression) -> Expression:
    return (arithmetic.integer_power if base.type.is_integer else mathematics.power)(builder, base, exponent)


def _unfused(name: str) -> Emit:
    """No product is fused into it, so an expression has the same bits in every kernel that computes it again.

    A softmax subtracts the maximum of its scores from them, and the gradient of a maximum compares them with it.
    """
    return lambda builder, a, b: expressions.binary(f"unfused_{name}" if a.type.kind == "float" else name, a, b)


_add, _subtract, _negate, _select = _unfused("add"), _unfused("subtract"), _plain(operator.neg), _plain(select)
_and, _or, _xor, _not = _plain(operator.and_), _plain(operator.or_), _plain(operator.xor), _plain(operator.invert)

# The entries below are a table, which one argument a line would hide.
# fmt: off

# Arithmetic
define("add", 2, "all", same, "The sum.", _add, _add,
        derivative=lambda g, y, a, b: (g, g))
define("subtract", 2, "all", same, "The difference.", _subtract, _subtract, takes="if",
        derivative=lambda g, y, a, b: (g, -g))
define("multiply", 2, "any", signatures.product, "The product. Two 8-bit integer operands give int32.",
        _plain(operator.mul), complex_numbers.multiply,
        derivative=lambda g, y, a, b: (g * b, g * a))
define("divide", 2, "first", signatures.quotient, "The true quotient.",
        _plain(operator.truediv), complex_numbers.divide,
        derivative=lambda g, y, a, b: (g / b, -(g * (a / b) / b)))
define("floor_divide", 2, "first", numeric, "The quotient, rounded down. An integer divided by zero gives zero.",
        arithmetic.floor_divide, derivative=derivative_rules.flat)
define("remainder", 2, "first", numeric, "What `floor_divide` leaves, with the divisor's sign.", arithmetic.remainder,
        derivative=lambda g, y, a, b: (g, -(g * a.of("floor_divide", b))))
define("negative", 1, "all", same, "The negation.", _negate, _negate, takes="if",
        derivative=lambda g, y, x: -g)
define("positive", 1, "all", same, "The same values.", _identity, _identity, takes="if",
        derivative=lambda g, y, x: g)
define("abs", 1, "all", part, "The absolute value.", _plain(arithmetic.absolute), complex_numbers.magnitude,
        derivative=lambda g, y, x: g * x.of("sign"))
define("sign", 1, "all", same, "x / |x|, and zero at zero.", arithmetic.sign, complex_numbers.sign, takes="if",
        derivative=derivative_rules.flat)
define("copysign", 2, "first", inexact, "The first operand's size with the second's sign.", _primitive("copysign"),
        derivative=lambda g, y, a, b: (g * a.of("sign") * y.of("sign"), None))
define("square", 1, "all", numeric, "x * x.", lambda builder, x: x * x, complex_numbers.square,
        derivative=lambda g, y, x: g * (x + x))
define("reciprocal", 1, "never", numeric, "1 / x, truncated for integers.",
        arithmetic.reciprocal, complex_numbers.reciprocal,
        derivative=lambda g, y, x: -(g * y * y))
define("power", 2, "never", numeric, "The first operand raised to the second.", _power, complex_numbers.power,
        derivative=derivative_rules.power)
define("sqrt", 1, "all", inexact, "The square root.", _primitive("sqrt"), _library("sqrt"),
        derivative=lambda g, y, x: g / (y + y))
define("rsqrt", 1, "never", inexact, "1 / sqrt(x).", lambda builder, x: 1 / unary("sqrt", x), complex_numbers.rsqrt,
        derivative=lambda g, y, x: g * y * y * y * -0.5)
define("hypot", 2, "all", inexact, "sqrt(x * x + y * y), without needless overflow.", _library("hypot"),
        derivative=lambda g, y, a, b: tuple(g * x / where(y.of("equal", 0), 1, y) for x in (a, b)))

# Exponentials and logarithms
define("exp", 1, "never", inexact, "The exponential.", mathematics.exp, _library("exp"),
        derivative=lambda g, y, x: g * y)
define("expm1", 1, "all", inexact, "exp(x) - 1, accurate near zero.", mathematics.expm1, complex_numbers.expm1,
        derivative=lambda g, y, x: g * x.of("exp"))
define("log", 1, "never", inexact, "The natural logarithm.", mathematics.log, _library("log"),
        derivative=lambda g, y, x: g / x)
define("log1p", 1, "all", inexact, "log(1 + x), accurate near zero.", mathematics.log1p, complex_numbers.log1p,
        derivative=lambda g, y, x: g / (x + 1))
define("log2", 1, "never", inexact, "The logarithm to base 2.", mathematics.log2, complex_numbers.log2,
        derivative=lambda g, y, x: g / (x * math.log(2)))
define("log10", 1, "never", inexact, "The logarithm to base 10.", _library("log10"), complex_numbers.log10,
        derivative=lambda g, y, x: g / (x * math.log(10)))

# Circular and hyperbolic functions
define("sin", 1, "all", inexact, "The sine.", _library("sin"), _library("sin"),
        derivative=lambda g, y, x: g * x.of("cos"))
define("cos", 1, "never", inexact, "The cosine.", _library("cos"), _library("cos"),
        derivative=lambda g, y, x: -(g * x.of("sin")))
define("tan", 1, "all", inexact, "The tangent.", _library("tan"), _library("tan"),
        derivative=lambda g, y, x: g * (y * y + 1))
define("arcsin", 1, "all", inexact, "The inverse sine.", _library("asin"), _library("asin"),
        derivative=lambda g, y, x: g * (1 - x * x).of("rsqrt"))
define("arccos", 1, "never", inexact, "The inverse cosine.", _library("acos"), _library("acos"),
        derivative=lambda g, y, x: -(g * (1 - x * x).of("rsqrt")))
define("arctan", 1, "all", inexact, "The inverse tangent.", _library("atan"), _library("atan"),
        derivative=lambda g, y, x: g / (x * x + 1))
define("arctan2", 2, "all", inexact, "The angle of the point (x, y), given y first.", _library("atan2"),
        derivative=lambda g, y, a, b: (g * b / (a * a + b * b), -(g * a / (a * a + b * b))))
define("sinh", 1, "all", inexact, "The hyperbolic sine.", _library("sinh"), _library("sinh"),
        derivative=lambda g, y, x: g * x.of("cosh"))
define("cosh", 1, "never", inexact, "The hyperbolic cosine.", _library("cosh"), _library("cosh"),
        derivative=lambda g, y, x: g * x.of("sinh"))
define("tanh", 1, "all", inexact, "The hyperbolic tangent.", mathematics.tanh, _library("tanh"),
        derivative=lambda g, y, x: g * (1 - y * y))
define("arcsinh", 1, "all", inexact, "The inverse hyperbolic sine.", _library("asinh"), _library("asinh"),
        derivative=lambda g, y, x: g / x.of("hypot", 1))
define("arccosh", 1, "never", inexact, "The inverse hyperbolic cosine.", _library("acosh"), _library("acosh"),
        derivative=lambda g, y, x: g * (x * x - 1).of("rsqrt"))
define("arctanh", 1, "all", inexact, "The inverse hyperbolic tangent.", _library("atanh"), _library("atanh"),
        derivative=lambda g, y, x: g / (1 - x * x))
define("deg2rad", 1, "all", inexact, "Degrees to radians.", lambda builder, x: x * (math.pi / 180),
        derivative=lambda g, y, x: g * (math.pi / 180))
define("rad2deg", 1, "all", inexact, "Radians to degrees.", lambda builder, x: x * (180 / math.pi),
        derivative=lambda g, y, x: g * (180 / math.pi))

# Activations
define("erf", 1, "all", inexact, "The error function.", mathematics.erf,
        derivative=lambda g, y, x: g * (-(x * x)).of("exp") * (2 / math.sqrt(math.pi)))
define("sigmoid", 1, "never", inexact, "1 / (1 + exp(-x)).", mathematics.sigmoid, complex_numbers.sigmoid,
        derivative=lambda g, y, x: g * y * (1 - y))
define("softplus", 1, "never", inexact, "log(1 + exp(x)).", mathematics.softplus,
        derivative=lambda g, y, x: g * x.of("sigmoid"))
define("silu", 1, "all", inexact, "x * sigmoid(x).", mathematics.silu,
        derivative=derivative_rules.silu)
define("gelu", 1, "all", inexact, "x times the normal distribution function at x.", mathematics.gelu,
        derivative=derivative_rules.gelu)
define("relu", 1, "all", same, "maximum(x, 0).", lambda builder, x: select(x < 0, 0, x),
        derivative=lambda g, y, x: where(y.of("greater", 0), g, 0))
define("leaky_relu", 2, "first", inexact, "x, times `negative_slope` where it is negative.",
        lambda builder, x, slope: select(x < 0, x * slope, x), defaults=(("negative_slope", 0.01),),
        derivative=lambda g, y, x, s: (where(x.of("greater", 0), g, g * s), where(x.of("greater", 0), 0, g * x)))

# Rounding and choosing
define("floor", 1, "all", same, "Rounds down.", _rounding("floor"), derivative=derivative_rules.flat)
define("ceil", 1, "all", same, "Rounds up.", _rounding("ceil"), derivative=derivative_rules.flat)
define("trunc", 1, "all", same, "Rounds toward zero.", _rounding("truncate"), derivative=derivative_rules.flat)
define("rint", 1, "all", inexact, "Rounds to nearest, ties to even.", _rounding("round"), complex_numbers.rint,
        derivative=derivative_rules.flat)
define("maximum", 2, "all", same, "The larger operand. NaN wins.", _plain(expressions.maximum),
        complex_numbers.maximum, derivative=derivative_rules.extreme)
define("minimum", 2, "all", same, "The smaller operand. NaN wins.", _plain(expressions.minimum),
        complex_numbers.minimum, derivative=derivative_rules.extreme)
define("clip", 3, "all", same, "Limits x to the range from a low to a high bound.", arithmetic.clip,
        derivative=derivative_rules.clip)
define("where", 3, "where", signatures.choice, "The second operand where the first is true, else the third.",
        _select, _select,
        derivative=lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)))

# Comparisons and tests
define("equal", 2, "never", comparison, "x == y.", _comparing("equal"), complex_numbers.are_equal)
define("not_equal", 2, "all", comparison, "x != y.", _comparing("not_equal"), complex_numbers.are_unequal)
define("less", 2, "all", comparison, "x < y.", _comparing("less"))
define("less_equal", 2, "never", comparison, "x <= y.", _comparing("less_equal"))
define("greater", 2, "all", comparison, "x > y.", _comparing("less", swapped=True))
define("greater_equal", 2, "never", comparison, "x >= y.", _comparing("less_equal", swapped=True))
define("isnan", 1, "all", predicate, "Whether x is NaN.", _plain(arithmetic.is_nan), complex_numbers.is_nan)
define("isinf", 1, "all", predicate, "Whether x is infinite.",
        _plain(arithmetic.is_infinite), complex_numbers.is_infinite)
define("isfinite", 1, "never", predicate, "Whether x is neither infinite nor NaN.",
        _plain(arithmetic.is_finite), complex_numbers.is_finite)

# Truth values and bits
define("logical_and", 2, "any", logical, "Whether both operands are non-zero.", _and, takes="bifc")
define("logical_or", 2, "all", logical, "Whether either operand is non-zero.", _or, takes="bifc")
define("logical_xor", 2, "all", logical, "Whether exactly one operand is non-zero.", _xor, takes="bifc")
define("logical_not", 1, "never", logical, "Whether x is zero.", _not, takes="bifc")
define("bitwise_and", 2, "any", same, "x & y.", _and, takes="bi")
define("bitwise_or", 2, "all", same, "x | y.", _or, takes="bi")
define("bitwise_xor", 2, "all", same, "x ^ y.", _xor, takes="bi")
define("invert", 1, "never", same, "~x.", _not, takes="bi")
define("left_shift", 2, "first", numeric, "x << y.", arithmetic.left_shift, takes="bi")
define("right_shift", 2, "first", numeric, "x >> y.", arithmetic.right_shift, takes="bi")

# Parts of complex numbers
define("real", 1, "all", part, "The real part.", _identity, _plain(expressions.real),
        derivative=lambda g, y, x: g)
define("imag", 1, "all", part, "The imaginary part.",
        lambda builder, x: Constant(x.type, 0), _plain(expressions.imaginary), derivative=derivative_rules.flat)
define("conj", 1, "all", numeric, "The complex conjugate.", _identity, complex_numbers.conjugate,
        derivative=lambda g, y, x: g)
define("angle", 1, "all", signatures.angle, "The angle from the positive real axis, in radians.",
        lambda builder, x: expressions.binary("library_atan2", 0, x), complex_numbers.angle,
        derivative=derivative_rules.flat)

# fmt: on
