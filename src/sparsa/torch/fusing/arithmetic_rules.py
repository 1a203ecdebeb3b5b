"""PyTorch's elementwise operators and sums, in Sparsa's operators, with PyTorch's gradients at the corners."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

import sparsa as sa
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.torch.fusing.fx_values import Value, common_dtype, in_single, is_literal, promoted
from sparsa.torch.fusing.translation import Role, rule
from sparsa.torch.maxima import with_gradient_of

# Before, `clamp` gives its input all of the gradient at a bound. Since, none at a number, and half at a tensor.
_CLAMP_SHARES_TIES = torch.__version__ >= "2.14"  # a version, which compares by its numbers


def _unary(function: Callable[..., Any], to_float: bool) -> Callable[..., Any]:
    return lambda input, inplace=False: function(*promoted(input, to_float=to_float))


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, other: function(*promoted(input, other))


def _absolute(x: Any) -> Any:
    """The derivative is zero at NaN."""
    return with_gradient_of(sa.abs(x), x * ((x > 0).astype(x.dtype) - (x < 0))) if is_inexact(x.dtype) else sa.abs(x)


def _choosing(choose: Callable[..., Any], loses: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """Equal operands each get half of the gradient. If either is NaN, each gets all of it."""

    def share(own: Any, other: Any) -> Any:
        return sa.where(loses(own, other), 0, sa.where(own == other, own * 0.5, own))

    def chosen(a: Any, b: Any) -> Any:
        return with_gradient_of(choose(a, b), share(a, b) + share(b, a)) if is_inexact(a.dtype) else choose(a, b)

    return chosen


_maximum, _minimum = _choosing(sa.maximum, sa.less), _choosing(sa.minimum, sa.greater)

_TO_FLOAT = "exp expm1 log log1p log2 log10 sqrt rsqrt reciprocal sin cos tan tanh sigmoid erf"
for _name in _TO_FLOAT.split():
    rule(Role.ARITHMETIC, _name)(_unary(getattr(sa, _name), to_float=True))
for _names, _function in {
    "abs": _absolute,
    "neg negative": sa.negative,
    "square": sa.square,
    "relu": lambda x: sa.where(x <= 0, 0, x),  # NaN passes a gradient on
    "logical_not": sa.logical_not,
    "invert bitwise_not": sa.invert,
}.items():
    rule(Role.ARITHMETIC, *_names.split())(_unary(_function, to_float=False))
for _names, _operator in {
    "maximum": _maximum,
    "minimum": _minimum,
    "eq": sa.equal,
    "ne": sa.not_equal,
    "lt": sa.less,
    "le": sa.less_equal,
    "gt": sa.greater,
    "ge": sa.greater_equal,
    "and bitwise_and": sa.bitwise_and,
    "or bitwise_or": sa.bitwise_or,
    "logical_and": sa.logical_and,
    "logical_or": sa.logical_or,
}.items():
    rule(Role.ARITHMETIC, *_names.split())(_binary(_operator))
rule(Role.ARITHMETIC, "mul", "multiply")(in_single(_binary(sa.multiply)))


@rule(Role.ARITHMETIC)
def _clone(input: Value) -> Any:
    return input.array


@rule(Role.ARITHMETIC)
def _add(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    left, right = promoted(input, other)
    return sa.add(left, right if is_literal(alpha, 1) else right * alpha)


@rule(Role.ARITHMETIC, "sub", "subtract")
def _subtract(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    left, right = promoted(input, other)
    return sa.subtract(left, right if is_literal(alpha, 1) else right * alpha)


@rule(Role.ARITHMETIC, "div", "divide", "truediv", unless=lambda rounding_mode, **_: rounding_mode and "it rounds")
@in_single
def _divide(input: Any, other: Any, *, rounding_mode: None = None) -> Any:
    return sa.divide(*promoted(input, other, to_float=True))


def _remainder_objection(input: Any, other: Any) -> str | None:
    """PyTorch raises an error on a division by zero, which only a written divisor rules out."""
    is_plain = type(other) is int and other > 0 and isinstance(input, torch.Tensor) and not input.is_floating_point()
    return None if is_plain else "it is not of integers by a fixed number"


rule(Role.ARITHMETIC, "mod", "remainder", unless=_remainder_objection)(_binary(sa.remainder))
rule(Role.ARITHMETIC, "floordiv", "floor_divide", unless=_remainder_objection)(_binary(sa.floor_divide))


def _power_objection(input: Any, exponent: Any) -> str | None:
    is_plain = isinstance(input, torch.Tensor) and input.is_floating_point() and type(exponent) in (int, float)
    return None if is_plain and exponent else "it is not of floats to a fixed power other than zero"


@rule(Role.ARITHMETIC, unless=_power_objection)
@in_single
def _pow(input: Value, exponent: float) -> Any:
    special = {2: sa.square, 3: lambda x: x * x * x, 0.5: sa.sqrt, -0.5: sa.rsqrt, -1: sa.reciprocal}.get(exponent)
    return special(input.array) if special else sa.power(input.array, exponent)


@rule(Role.ARITHMETIC)
@in_single
def _leaky_relu(input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    return sa.leaky_relu(input.array, negative_slope)


@rule(Role.ARITHMETIC)
@in_single
def _silu(input: Value, inplace: bool = False) -> Any:
    return input.array * sa.sigmoid(input.array)  # which is NaN at minus infinity


@rule(Role.ARITHMETIC)
@in_single
def _elu(input: Value, alpha: float = 1.0, inplace: bool = False) -> Any:
    x = input.array
    return sa.where(x < 0, alpha * sa.expm1(sa.where(x < 0, x, 0)), sa.leaky_relu(x, alpha))  # straight at zero


@rule(Role.ARITHMETIC)
@in_single
def _softplus(input: Value, beta: float = 1.0, threshold: float = 20.0) -> Any:
    x = input.array
    smooth = sa.softplus(x * beta) / beta
    tangent = with_gradient_of(smooth, x * sa.stop_gradient(sa.sigmoid(x * beta)))  # straight at the threshold
    return sa.where(x * beta > threshold, x, sa.where(x * beta == threshold, tangent, smooth))


@rule(Role.ARITHMETIC)
@in_single
def _gelu(input: Value, approximate: str = "none") -> Any:
    x = input.array
    if approximate == "none":
        return sa.gelu(x)
    return 0.5 * x * (1 + sa.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@rule(Role.ARITHMETIC, "clamp", "clip", "clamp_min")
def _clamp(input: Value, min: Any = None, max: Any = None) -> Any:
    x, *limits = promoted(input, *(limit for limit in (min, max) if limit is not None))
    low, high = None if min is None else limits[0], None if max is None else limits[-1]
    clamped = x if low is None else sa.maximum(x, low)
    clamped = clamped if high is None else sa.minimum(clamped, high)
    if not is_inexact(x.dtype):
        return clamped
    has_tensors = isinstance(min, Value) or isinstance(max, Value)
    surrogate = _sharing_ties(x, low, high) if has_tensors and _CLAMP_SHARES_TIES else _by_pieces(x, low, high)
    return with_gradient_of(clamped, surrogate)


def _by_pieces(x: Any, low: Any, high: Any) -> Any:
    """The operand of a clamp that gets the gradient. Where there is a NaN, none does."""
    is_within = sa.less if _CLAMP_SHARES_TIES else sa.less_equal
    if high is None:
        return sa.where(is_within(low, x), x, sa.where(x < low, low, 0))
    if low is None:
        return sa.where(is_within(x, high), x, sa.where(x > high, high, 0))
    outside = sa.where((x > high) | (high < low), high, sa.where((x < low) & (low < high), low, 0))
    return sa.where(is_within(low, x) & is_within(x, high), x, outside)


def _sharing_ties(x: Any, low: Any, high: Any) -> Any:
    if low is None or high is None:
        return _maximum(x, low) if high is None else _minimum(x, high)
    at_low, at_high = (x == low) & (low < high), (x == high) & (low < high)

    def share(operand: Any, has_all: Any, has_half: Any) -> Any:
        return sa.where(has_half, operand * 0.5, sa.where(has_all, operand, 0))

    bounds = share(low, (x < low) & (low <= high), at_low) + share(
        high, (high < low) | (x > high) & (low <= high), at_high
    )
    return share(x, ~((x < low) | (x > high)), at_low | at_high) + bounds


@rule(Role.ARITHMETIC)
def _clamp_max(input: Value, max: Any) -> Any:
    return _clamp(input, max=max)


@rule(Role.ARITHMETIC)
def _where(condition: Value, input: Any, other: Any) -> Any:
    return Value(sa.where(condition.array, *promoted(input, other))).to(common_dtype(input, other))


@rule(Role.ARITHMETIC, "Tensor.where")
def _where_method(input: Value, condition: Value, other: Any) -> Any:
    return _where(condition, input, other)


@rule(Role.ARITHMETIC)
def _masked_fill(input: Value, mask: Value, value: Any) -> Any:
    return sa.where(
        mask.array, sa.full((), value.array if isinstance(value, Value) else value, input.dtype), input.array
    )


@rule(Role.ARITHMETIC)
def _sum(input: Value, dim: Any = None, keepdim: bool = False) -> Any:
    terms = input.array if input.dtype.is_floating_point else input.to(torch.int64)
    return sa.sum(terms, None if dim in ((), []) else dim, keepdim)


@rule(Role.ARITHMETIC)
def _mean(input: Value, dim: Any = None, keepdim: bool = False) -> Any:
    return sa.mean(input.array, None if dim in ((), []) else dim, keepdim)
