"""Elementwise functions that operators are built from, but that users do not call."""

from __future__ import annotations

import math
from typing import NoReturn

import numpy as np

from sparsa.compiler.loop import loop_expressions as loop
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.types import FLOAT64, INT64, UINT32
from sparsa.compiler.notation.expressions import INDEX_DTYPE, Apply, Expression, Number, apply, cast, map_children
from sparsa.compiler.notation.functions import Function
from sparsa.errors import SparsaTypeError

_UINT32, _FLOAT32 = np.dtype(np.uint32), np.dtype(np.float32)


def _scramble(builder: Builder, word: loop.Expression) -> loop.Expression:
    """MurmurHash3's finaliser (Appleby): a bijection in which each bit affects every other."""
    for shift, multiplier in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        word = builder.let(word)
        word = (word ^ word >> shift) * multiplier
    word = builder.let(word)
    return word ^ word >> 16


def _absorb(builder: Builder, state: loop.Expression, counter: loop.Expression) -> loop.Expression:
    folded = loop.cast(counter, UINT32) * 0x9E3779B9 + loop.cast(counter >> 32, UINT32) * 0x7F4A7C15
    return _scramble(builder, _scramble(builder, state + 0x6A09E667) ^ folded)


ABSORB = Function("hash", 2, "never", lambda *kinds: ((_UINT32, INDEX_DTYPE), _UINT32), _absorb, "")
PADDED = Function(
    "padded",
    2,
    "never",
    lambda *kinds: ((INDEX_DTYPE, np.dtype(bool)), INDEX_DTYPE),
    lambda builder, id, is_padding: loop.select(is_padding, 0, id),
    "An id, or row zero in place of a padding id. A sparse gradient leaves such look-ups out.",
)

WINDOW = Function(
    "window",
    2,
    "never",
    lambda *kinds: ((INDEX_DTYPE, INDEX_DTYPE), INDEX_DTYPE),
    lambda builder, place, extent: loop.maximum(loop.minimum(place, extent - 1), 0),
    "A place, clamped to an extent. Whoever reads by it discards what is read from a place that had to move.",
)


def _quotient(builder: Builder, place: loop.Expression, length: loop.Expression) -> loop.Expression:
    """By a reciprocal, which leaves the loop. Half a place outweighs its rounding, up to 2**50 places."""
    return loop.cast((loop.cast(place, FLOAT64) + 0.5) * (1 / loop.cast(length, FLOAT64)), INT64)


QUOTIENT = Function(
    "quotient",
    2,
    "never",
    lambda *kinds: ((INDEX_DTYPE, INDEX_DTYPE), INDEX_DTYPE),
    _quotient,
    "The row of a place, which is never negative, among rows of a length.",
)

SURROGATE = Function(
    "surrogate",
    2,
    "never",
    lambda value, surrogate: ((value, value), value),
    lambda builder, value, surrogate: value,
    "The first operand's values, with the second's gradient.",
    derivative=lambda g, y, value, surrogate: (None, g),
)


def unclamped(subscript: Expression) -> Expression:
    """What a subscript is, wherever it matters."""
    if isinstance(subscript, Apply) and subscript.function is WINDOW:
        return unclamped(subscript.operands[0])
    return map_children(subscript, unclamped)


def _refuse_gradient(*values: object) -> NoReturn:
    raise SparsaTypeError("no gradient passes through a quantized layer; train with quantize=None")


QUANTIZING = Function(
    "quantizing",
    1,
    "all",
    lambda kind: ((kind,), kind),
    lambda builder, x: x,
    "The same values, on their way to being rounded to levels. A gradient through them is refused.",
    derivative=_refuse_gradient,
)


def random_word(*counters: Expression) -> Expression:
    """32 random bits that depend on these integers alone, so that any pass can make them again."""
    state: Expression = Number(_UINT32, 0)
    for counter in counters:
        state = Apply(_UINT32, ABSORB, (state, cast(counter, INDEX_DTYPE)))
    return state


def random_normal(*counters: Expression) -> Expression:
    """A standard normal float32 that depends on these integers alone, by Box and Muller's transform."""

    def uniform(stream: int) -> Expression:
        bits = apply("right_shift", random_word(*counters, Number(INDEX_DTYPE, stream)), Number(_UINT32, 9))
        return apply("multiply", apply("add", cast(bits, _FLOAT32), real(0.5)), real(2.0**-23))

    def real(value: float) -> Expression:
        return Number(_FLOAT32, float(np.float32(value)))

    # Over half a turn the sine takes each value once, and its series, unlike the library's sine, is vector code.
    angle = apply("multiply", apply("subtract", uniform(0), real(0.5)), real(math.pi))
    series = real(0)
    for power in range(11, 0, -2):
        scaled = apply("multiply", series, apply("square", angle))
        series = apply("subtract", real(1 / math.factorial(power)), scaled)
    radius = apply("sqrt", apply("multiply", apply("log", uniform(1)), real(-2)))
    return apply("multiply", radius, apply("multiply", angle, series))
