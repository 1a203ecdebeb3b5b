"""The elementwise functions: for each, its type rule, its effect on a pattern, and its code."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sparsa.loop import arithmetic, complex_numbers, expressions, mathematics
from sparsa.loop.builder import Builder
from sparsa.loop.expressions import Constant, Expression, Number, Operation, select, unary
from sparsa.notation import signatures
from sparsa.notation.signatures import Rule, comparison, inexact, logical, numeric, part, predicate, same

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


def _define(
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
) -> None:
    """`real` is the code for the categories in `takes`: bool, integer, float. `complex` adds complex operands."""

    def emit(builder: Builder, *operands: Expression) -> Expression:
        return (complex if complex and operands[-1].type.kind == "complex" else real)(builder, *operands)

    signature = signatures.restricted(name, rule, takes + "c" if complex else takes)
    FUNCTIONS[name] = Function(name, arity, absence, signature, emit, summary, defaults)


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


_add, _subtract, _negate, _select = _plain(operator.add), _plain(operator.sub), _plain(operator.neg), _plain(select)
_and, _or, _xor, _not = _plain(operator.and_), _plain(operator.or_), _plain(operator.xor), _plain(operator.invert)

# The entries below are a table, which one argument a line would hide.
# fmt: off

# Arithmetic
_define("add", 2, "all", same, "The sum.", _add, _add)
_define("subtract", 2, "all", same, "The difference.", _subtract, _subtract, takes="if")
_define("multiply", 2, "any", signatures.product, "The product. Two 8-bit integer operands give int32.",
        _plain(operator.mul), complex_numbers.multiply)
_define("divide", 2, "first", signatures.quotient, "The true quotient.",
        _plain(operator.truediv), complex_numbers.divide)
_define("floor_divide", 2, "first", numeric, "The quotient, rounded down. An integer divided by zero gives zero.",
        arithmetic.floor_divide)
_define("remainder", 2, "first", numeric, "What `floor_divide` leaves, with the divisor's sign.", arithmetic.remainder)
_define("negative", 1, "all", same, "The negation.", _negate, _negate, takes="if")
_define("positive", 1, "all", same, "The same values.", _identity, _identity, takes="if")
_define("abs", 1, "all", part, "The absolute value.", _plain(arithmetic.absolute), complex_numbers.magnitude)
_define("sign", 1, "all", same, "x / |x|, and zero at zero.", arithmetic.sign, complex_numbers.sign, takes="if")
_define("copysign", 2, "first", inexact, "The first operand's size with the second's sign.", _primitive("copysign"))
_define("square", 1, "all", numeric, "x * x.", lambda builder, x: x * x, complex_numbers.square)
_define("reciprocal", 1, "never", numeric, "1 / x, truncated for integers.",
        arithmetic.reciprocal, complex_numbers.reciprocal)
_define("power", 2, "never", numeric, "The first operand raised to the second.", _power, complex_numbers.power)
_define("sqrt", 1, "all", inexact, "The square root.", _primitive("sqrt"), _library("sqrt"))
_define("rsqrt", 1, "never", inexact, "1 / sqrt(x).", lambda builder, x: 1 / unary("sqrt", x), complex_numbers.rsqrt)
_define("hypot", 2, "all", inexact, "sqrt(x * x + y * y), without needless overflow.", _library("hypot"))

# Exponentials and logarithms
_define("exp", 1, "never", inexact, "The exponential.", mathematics.exp, _library("exp"))
_define("expm1", 1, "all", inexact, "exp(x) - 1, accurate near zero.", mathematics.expm1, complex_numbers.expm1)
_define("log", 1, "never", inexact, "The natural logarithm.", mathematics.log, _library("log"))
_define("log1p", 1, "all", inexact, "log(1 + x), accurate near zero.", mathematics.log1p, complex_numbers.log1p)
_define("log2", 1, "never", inexact, "The logarithm to base 2.", mathematics.log2, complex_numbers.log2)
_define("log10", 1, "never", inexact, "The logarithm to base 10.", _library("log10"), complex_numbers.log10)

# Circular and hyperbolic functions
_define("sin", 1, "all", inexact, "The sine.", _library("sin"), _library("sin"))
_define("cos", 1, "never", inexact, "The cosine.", _library("cos"), _library("cos"))
_define("tan", 1, "all", inexact, "The tangent.", _library("tan"), _library("tan"))
_define("arcsin", 1, "all", inexact, "The inverse sine.", _library("asin"), _library("asin"))
_define("arccos", 1, "never", inexact, "The inverse cosine.", _library("acos"), _library("acos"))
_define("arctan", 1, "all", inexact, "The inverse tangent.", _library("atan"), _library("atan"))
_define("arctan2", 2, "all", inexact, "The angle of the point (x, y), given y first.", _library("atan2"))
_define("sinh", 1, "all", inexact, "The hyperbolic sine.", _library("sinh"), _library("sinh"))
_define("cosh", 1, "never", inexact, "The hyperbolic cosine.", _library("cosh"), _library("cosh"))
_define("tanh", 1, "all", inexact, "The hyperbolic tangent.", mathematics.tanh, _library("tanh"))
_define("arcsinh", 1, "all", inexact, "The inverse hyperbolic sine.", _library("asinh"), _library("asinh"))
_define("arccosh", 1, "never", inexact, "The inverse hyperbolic cosine.", _library("acosh"), _library("acosh"))
_define("arctanh", 1, "all", inexact, "The inverse hyperbolic tangent.", _library("atanh"), _library("atanh"))

# Activations
_define("erf", 1, "all", inexact, "The error function.", mathematics.erf)
_define("sigmoid", 1, "never", inexact, "1 / (1 + exp(-x)).", mathematics.sigmoid, complex_numbers.sigmoid)
_define("softplus", 1, "never", inexact, "log(1 + exp(x)).", mathematics.softplus)
_define("silu", 1, "all", inexact, "x * sigmoid(x).", mathematics.silu)
_define("gelu", 1, "all", inexact, "x times the normal distribution function at x.", mathematics.gelu)
_define("relu", 1, "all", same, "maximum(x, 0).", lambda builder, x: select(x < 0, 0, x))
_define("leaky_relu", 2, "first", inexact, "x, times `negative_slope` where it is negative.",
        lambda builder, x, slope: select(x < 0, x * slope, x), defaults=(("negative_slope", 0.01),))

# Rounding and choosing
_define("floor", 1, "all", same, "Rounds down.", _rounding("floor"))
_define("ceil", 1, "all", same, "Rounds up.", _rounding("ceil"))
_define("trunc", 1, "all", same, "Rounds toward zero.", _rounding("truncate"))
_define("rint", 1, "all", inexact, "Rounds to nearest, ties to even.", _rounding("round"), complex_numbers.rint)
_define("maximum", 2, "all", same, "The larger operand. NaN wins.", _plain(expressions.maximum))
_define("minimum", 2, "all", same, "The smaller operand. NaN wins.", _plain(expressions.minimum))
_define("clip", 3, "all", same, "Limits x to the range from a low to a high bound.", arithmetic.clip)
_define("where", 3, "where", signatures.choice, "The second operand where the first is true, else the third.",
        _select, _select)

# Comparisons and tests
_define("equal", 2, "never", comparison, "x == y.", _comparing("equal"), complex_numbers.are_equal)
_define("not_equal", 2, "all", comparison, "x != y.", _comparing("not_equal"), complex_numbers.are_unequal)
_define("less", 2, "all", comparison, "x < y.", _comparing("less"))
_define("less_equal", 2, "never", comparison, "x <= y.", _comparing("less_equal"))
_define("greater", 2, "all", comparison, "x > y.", _comparing("less", swapped=True))
_define("greater_equal", 2, "never", comparison, "x >= y.", _comparing("less_equal", swapped=True))
_define("isnan", 1, "all", predicate, "Whether x is NaN.", _plain(arithmetic.is_nan), complex_numbers.is_nan)
_define("isinf", 1, "all", predicate, "Whether x is infinite.",
        _plain(arithmetic.is_infinite), complex_numbers.is_infinite)
_define("isfinite", 1, "never", predicate, "Whether x is neither infinite nor NaN.",
        _plain(arithmetic.is_finite), complex_numbers.is_finite)

# Truth values and bits
_define("logical_and", 2, "any", logical, "Whether both operands are non-zero.", _and, takes="bifc")
_define("logical_or", 2, "all", logical, "Whether either operand is non-zero.", _or, takes="bifc")
_define("logical_xor", 2, "all", logical, "Whether exactly one operand is non-zero.", _xor, takes="bifc")
_define("logical_not", 1, "never", logical, "Whether x is zero.", _not, takes="bifc")
_define("bitwise_and", 2, "any", same, "x & y.", _and, takes="bi")
_define("bitwise_or", 2, "all", same, "x | y.", _or, takes="bi")
_define("bitwise_xor", 2, "all", same, "x ^ y.", _xor, takes="bi")
_define("invert", 1, "never", same, "~x.", _not, takes="bi")
_define("left_shift", 2, "first", numeric, "x << y.", arithmetic.left_shift, takes="bi")
_define("right_shift", 2, "first", numeric, "x >> y.", arithmetic.right_shift, takes="bi")

# Parts of complex numbers
_define("real", 1, "all", part, "The real part.", _identity, _plain(expressions.real))
_define("imag", 1, "all", part, "The imaginary part.",
        lambda builder, x: Constant(x.type, 0), _plain(expressions.imaginary))
_define("conj", 1, "all", numeric, "The complex conjugate.", _identity, complex_numbers.conjugate)
_define("angle", 1, "all", signatures.angle, "The angle from the positive real axis, in radians.",
        lambda builder, x: expressions.binary("library_atan2", 0, x), complex_numbers.angle)

# fmt: on
