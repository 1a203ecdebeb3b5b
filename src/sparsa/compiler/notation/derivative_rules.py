"""The form of a derivative rule, and the rules that are too long for the table of functions.

A rule takes the result's cotangent `g`, the result `y` and the operands, and gives each operand's cotangent, or None
where it is zero. It uses `y` where it can, because a stored result saves keeping or recomputing the operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable


class Value:
    """What a rule computes with."""

    def call(self, name: str, *operands: Value | float) -> Value:
        raise NotImplementedError

    def of(self, name: str, *others: Value | float) -> Value:
        """The function of this name, with this value as its first operand."""
        return self.call(name, self, *others)

    def __add__(self, other: Value | float) -> Value:
        return self.of("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.of("subtract", other)

    def __rsub__(self, other: float) -> Value:
        return self.call("subtract", other, self)

    def __mul__(self, other: Value | float) -> Value:
        return self.of("multiply", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.of("divide", other)

    def __neg__(self) -> Value:
        return self.of("negative")


Derivative = Callable[..., Value | tuple[Value | None, ...]]


def where(condition: Value, first: Value | float, second: Value | float) -> Value:
    return condition.of("where", first, second)


def flat(g: Value, y: Value, *operands: Value) -> tuple[None, ...]:
    """For a function that is constant, piece by piece."""
    return (None,) * len(operands)


def extreme(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """A tie shares the gradient evenly."""
    share = where(a.of("equal", b), g * 0.5, g)
    return where(a.of("equal", y), share, 0), where(b.of("equal", y), share, 0)


def clip(g: Value, y: Value, x: Value, low: Value, high: Value) -> tuple[Value, ...]:
    is_low = x.of("less", low).of("logical_and", low.of("less_equal", high))
    is_high = x.of("maximum", low).of("greater", high)
    return where(is_low.of("logical_or", is_high), 0, g), where(is_low, g, 0), where(is_high, g, 0)


def power(g: Value, y: Value, x: Value, p: Value) -> tuple[Value, Value]:
    lowered = where(p.of("equal", 0), 1, p - 1)
    return g * p * x.of("power", lowered), g * y * where(x.of("equal", 0), 1, x).of("log")


def gelu(g: Value, y: Value, x: Value) -> Value:
    density = (x * x * -0.5).of("exp") * (1 / math.sqrt(2 * math.pi))
    return g * (((x * math.sqrt(0.5)).of("erf") + 1) * 0.5 + x * density)


def silu(g: Value, y: Value, x: Value) -> Value:
    return g * (y + x.of("sigmoid") * (1 - y))
