"""The derivative of each elementwise function.

A rule takes the result's cotangent `g`, the result `y` and the operands, and gives each operand's
cotangent. It uses `y` where it can, because a stored result saves keeping or recomputing the operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from sparsa.errors import SparsaTypeError
from sparsa.notation.expressions import Apply, Expression, Number, apply
from sparsa.notation.internal_functions import QUANTIZING


@dataclass(frozen=True, eq=False)
class _Value:
    expression: Expression

    def of(self, name: str, *others: _Value | float) -> _Value:
        return _call(name, self, *others)

    def __add__(self, other: _Value | float) -> _Value:
        return self.of("add", other)

    def __sub__(self, other: _Value | float) -> _Value:
        return self.of("subtract", other)

    def __rsub__(self, other: float) -> _Value:
        return _call("subtract", other, self)

    def __mul__(self, other: _Value | float) -> _Value:
        return self.of("multiply", other)

    def __truediv__(self, other: _Value | float) -> _Value:
        return self.of("divide", other)

    def __neg__(self) -> _Value:
        return self.of("negative")


def _call(name: str, *operands: _Value | float) -> _Value:
    dtype = [operand.expression.dtype for operand in operands if isinstance(operand, _Value)][-1]
    return _Value(apply(name, *(o.expression if isinstance(o, _Value) else Number(dtype, o) for o in operands)))


def _where(condition: _Value, first: _Value | float, second: _Value | float) -> _Value:
    return _call("where", condition, first, second)


def _extreme(g: _Value, y: _Value, a: _Value, b: _Value) -> tuple[_Value, _Value]:
    """A tie shares the gradient evenly."""
    share = _where(a.of("equal", b), g * 0.5, g)
    return _where(a.of("equal", y), share, 0), _where(b.of("equal", y), share, 0)


def _clip(g: _Value, y: _Value, x: _Value, low: _Value, high: _Value) -> tuple[_Value, ...]:
    is_low = x.of("less", low).of("logical_and", low.of("less_equal", high))
    is_high = x.of("maximum", low).of("greater", high)
    return _where(is_low.of("logical_or", is_high), 0, g), _where(is_low, g, 0), _where(is_high, g, 0)


def _power(g: _Value, y: _Value, x: _Value, p: _Value) -> tuple[_Value, _Value]:
    lowered = _where(p.of("equal", 0), 1, p - 1)
    return g * p * x.of("power", lowered), g * y * _where(x.of("equal", 0), 1, x).of("log")


def _gelu(g: _Value, y: _Value, x: _Value) -> _Value:
    density = (x * x * -0.5).of("exp") * (1 / math.sqrt(2 * math.pi))
    return g * (((x * math.sqrt(0.5)).of("erf") + 1) * 0.5 + x * density)


def _silu(g: _Value, y: _Value, x: _Value) -> _Value:
    return g * (y + x.of("sigmoid") * (1 - y))


_RULES: dict[str, Callable[..., _Value | tuple[_Value | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g * (a / b) / b)),
    "remainder": lambda g, y, a, b: (g, -(g * a.of("floor_divide", b))),
    "negative": lambda g, y, x: -g,
    **dict.fromkeys(("positive", "real", "conj"), lambda g, y, x: g),
    "abs": lambda g, y, x: g * x.of("sign"),
    "copysign": lambda g, y, a, b: (g * a.of("sign") * y.of("sign"), None),
    "square": lambda g, y, x: g * (x + x),
    "reciprocal": lambda g, y, x: -(g * y * y),
    "power": _power,
    "sqrt": lambda g, y, x: g / (y + y),
    "rsqrt": lambda g, y, x: g * y * y * y * -0.5,
    "hypot": lambda g, y, a, b: tuple(g * x / _where(y.of("equal", 0), 1, y) for x in (a, b)),
    "exp": lambda g, y, x: g * y,
    "expm1": lambda g, y, x: g * x.of("exp"),
    "log": lambda g, y, x: g / x,
    "log1p": lambda g, y, x: g / (x + 1),
    "log2": lambda g, y, x: g / (x * math.log(2)),
    "log10": lambda g, y, x: g / (x * math.log(10)),
    "sin": lambda g, y, x: g * x.of("cos"),
    "cos": lambda g, y, x: -(g * x.of("sin")),
    "tan": lambda g, y, x: g * (y * y + 1),
    "arcsin": lambda g, y, x: g * (1 - x * x).of("rsqrt"),
    "arccos": lambda g, y, x: -(g * (1 - x * x).of("rsqrt")),
    "arctan": lambda g, y, x: g / (x * x + 1),
    "arctan2": lambda g, y, a, b: (g * b / (a * a + b * b), -(g * a / (a * a + b * b))),
    "sinh": lambda g, y, x: g * x.of("cosh"),
    "cosh": lambda g, y, x: g * x.of("sinh"),
    "tanh": lambda g, y, x: g * (1 - y * y),
    "arcsinh": lambda g, y, x: g / x.of("hypot", 1),
    "arccosh": lambda g, y, x: g * (x * x - 1).of("rsqrt"),
    "arctanh": lambda g, y, x: g / (1 - x * x),
    "erf": lambda g, y, x: g * (-(x * x)).of("exp") * (2 / math.sqrt(math.pi)),
    "sigmoid": lambda g, y, x: g * y * (1 - y),
    "softplus": lambda g, y, x: g * x.of("sigmoid"),
    "silu": _silu,
    "gelu": _gelu,
    "relu": lambda g, y, x: _where(y.of("greater", 0), g, 0),
    "leaky_relu": lambda g, y, x, s: (_where(x.of("greater", 0), g, g * s), _where(x.of("greater", 0), 0, g * x)),
    "maximum": _extreme,
    "minimum": _extreme,
    "clip": _clip,
    "where": lambda g, y, c, a, b: (None, _where(c, g, 0), _where(c, 0, g)),
}
_PIECEWISE_CONSTANT = frozenset({"sign", "floor", "ceil", "trunc", "rint", "floor_divide", "imag", "angle"})


def pull_back(node: Apply, cotangent: Expression) -> list[Expression | None]:
    """The cotangent of each operand of a function with a real result; None where it is zero."""
    if node.function is QUANTIZING:
        raise SparsaTypeError("no gradient passes through a quantized layer; train with quantize=None")
    if node.function.name in _PIECEWISE_CONSTANT:
        return [None] * len(node.operands)
    found = _RULES[node.function.name](*map(_Value, (cotangent, node, *node.operands)))
    return [None if value is None else value.expression for value in (found if isinstance(found, tuple) else (found,))]
