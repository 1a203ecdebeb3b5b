"""The table of reductions, and the monoids that they are made of.

A monoid folds scalars, and kernels may take its terms in any grouping. A reduction has a tuple of such totals as its
state. Each total may read those before it, as a sum of exponentials reads the maximum, so they are folded one after
another, and row fusion runs them in one kernel. Axes, segments, bags and index notation all reduce through this table.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparsa.compiler.notation.derivative_rules import Value, where
from sparsa.compiler.notation.functions import FUNCTIONS, Function
from sparsa.compiler.notation.promotion import DType, mean_dtype, sum_dtype

Fold = Callable[["Monoid", Value], Value]  # folds another term over the same groups


@dataclass(frozen=True, eq=False)
class Monoid:
    """`repeated(x, count)` folds so many equal terms, as the absent entries are.

    `derivative(g, y, x, fold)` gives a term's cotangent from the total's; without one, they are equal. A
    `terminal` truth value settles the total, so the terms after it need not be read.
    """

    name: str
    combine: Function
    identity: Callable[[DType], complex]
    repeated: Callable[[Value, Value], Value]
    derivative: Callable[[Value, Value, Value, Fold], Value] | None = None
    terminal: bool | None = None


def _limit(dtype: DType, is_lowest: bool) -> complex:
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min if is_lowest else np.iinfo(dtype).max)
    infinity = -math.inf if is_lowest else math.inf
    return not is_lowest if dtype.kind == "b" else complex(infinity, infinity) if dtype.kind == "c" else infinity


def _shared_by_ties(g: Value, y: Value, x: Value, fold: Fold) -> Value:
    return where(x.of("equal", y), g / fold(SUM, x.of("equal", y)), 0)


def _other_factors(g: Value, y: Value, x: Value, fold: Fold) -> Value:
    """The product of the other terms. Beside a second zero that is zero, but has a derivative."""
    is_zero = x.of("equal", 0)
    zeros, divisor = fold(SUM, is_zero), where(is_zero, 1, x)
    other_zero = where(zeros.of("equal", 2), fold(SUM, where(is_zero, x, 0)) - x, 0)
    return g * where(is_zero, fold(PRODUCT, divisor) * where(zeros.of("equal", 1), 1, other_zero), y / divisor)


def _all_bits(dtype: DType) -> complex:
    return -1 if dtype.kind == "i" else _limit(dtype, False)


def _if_odd(x: Value, count: Value) -> Value:
    return where(count.of("remainder", 2), x, 0)


SUM = Monoid("sum", FUNCTIONS["add"], lambda dtype: 0, lambda x, count: count * x)
MAX = Monoid("max", FUNCTIONS["maximum"], lambda dtype: _limit(dtype, True), lambda x, count: x, _shared_by_ties)
MIN = Monoid("min", FUNCTIONS["minimum"], lambda dtype: _limit(dtype, False), lambda x, count: x, _shared_by_ties)
PRODUCT = Monoid("prod", FUNCTIONS["multiply"], lambda dtype: 1, lambda x, count: x.of("power", count), _other_factors)
ANY = Monoid("any", FUNCTIONS["logical_or"], lambda dtype: False, lambda x, count: x, terminal=True)
ALL = Monoid("all", FUNCTIONS["logical_and"], lambda dtype: True, lambda x, count: x, terminal=False)

# Each by the name of the function that it combines with.
MONOIDS = {
    monoid.combine.name: monoid
    for monoid in (
        *(SUM, MAX, MIN, PRODUCT, ANY, ALL),
        Monoid("parity", FUNCTIONS["logical_xor"], lambda dtype: False, _if_odd),
        Monoid("bits_in_any", FUNCTIONS["bitwise_or"], lambda dtype: 0, lambda x, count: x),
        Monoid("bits_in_all", FUNCTIONS["bitwise_and"], _all_bits, lambda x, count: x),
        Monoid("bit_parities", FUNCTIONS["bitwise_xor"], lambda dtype: 0, _if_odd),
    )
}


class Total(NamedTuple):
    """One part of a state: the fold of `term(x, *earlier_totals)`. Without a term, it is the number of terms.

    The term is cast to `dtype`, if there is one. One that `locates` also takes its position, after `x`; its monoid must
    prefer the least, since the first absent entry stands for them all. No gradient passes through one that `cancels`.
    """

    monoid: Monoid
    term: Callable[..., Value] | None = lambda x, *earlier: x
    dtype: DType | None = None
    locates: bool = False
    cancels: bool = False


COUNT = Total(SUM, None)


def own_total(total: Value) -> Value:
    return total


class Reduction(NamedTuple):
    """`dtype` gives the type that the terms are taken in, and `finish` makes the result of the totals and `options`.

    One that `is_linear` need not sum repeated coordinates first. One that `vanishes` on zeros can give a sparse result.
    One that `needs_terms` has no value without any. `initial=` is one more term of one that `takes_initial`, as in
    NumPy; otherwise it is only the result where there are none. `exact` is a simpler row that serves for integers.
    """

    name: str
    dtype: Callable[[DType], DType]
    state: tuple[Total, ...]
    finish: Callable[..., Value] = own_total
    is_linear: bool = False
    vanishes: bool = True
    needs_terms: bool = False
    takes_initial: bool = False
    exact: Reduction | None = None
    options: tuple[str, ...] = ()


def _same(dtype: DType) -> DType:
    return dtype


def _truth(dtype: DType) -> DType:
    return np.dtype(bool)


def _root(squares: Value) -> Value:
    """Its gradient at zero is zero."""
    is_zero = squares.of("equal", 0)
    return where(is_zero, 0, where(is_zero, 1, squares).of("sqrt"))


def _magnitude_if_finite(x: Value, product: Value) -> Value:
    return x.of("abs") + x.of("abs") * 0


def _product(product: Value, least: Value) -> Value:
    """A zero among finite factors gives zero, even if the others overflowed before it was met."""
    return where(least.of("equal", 0).of("logical_and", product.of("isnan")), 0, product)


def _deviation(x: Value, total: Value, count: Value) -> Value:
    return (x - total / count).of("abs").of("square")


def _variance(total: Value, count: Value, squares: Value, ddof: Value | float = 0) -> Value:
    return squares / (count - ddof).of("real").of("maximum", 0)


def _shift(largest: Value) -> Value:
    return where(largest.of("isfinite"), largest, 0)


def _place_of(x: Value, position: Value, extreme: Value) -> Value:
    return where(x.of("equal", extreme).of("logical_or", x.of("isnan")), position, np.iinfo(np.int64).max)


def _extremes(monoid: Monoid) -> tuple[Reduction, ...]:
    """The maximum or the minimum, its first position, and the same without NaN."""
    name, located = monoid.name, (Total(monoid), Total(MIN, _place_of, locates=True))
    plain = Reduction(name, _same, (Total(monoid),), needs_terms=True, takes_initial=True)

    def number(x: Any) -> Value:
        return where(x.of("isnan"), monoid.identity(x.expression.dtype), x)  # type: ignore[arg-type]

    numbers = Total(monoid, number), Total(ALL, lambda x, _: x.of("isnan"))
    return (
        plain,
        Reduction(f"arg{name}", _same, located, lambda _, position: position, vanishes=False, needs_terms=True),
        plain._replace(name=f"nan{name}", state=numbers, finish=lambda y, nan: where(nan, math.nan, y), exact=plain),
    )


_SUM = Reduction("sum", sum_dtype, (Total(SUM),), is_linear=True, takes_initial=True)
_NUMBERS = Total(SUM, lambda x: where(x.of("isnan"), 0, x))
_PRODUCT = Reduction("prod", sum_dtype, (Total(PRODUCT),), takes_initial=True)
_MOMENTS = Total(SUM), COUNT, Total(SUM, _deviation)
_EXPONENTIALS = Total(MAX, cancels=True), Total(SUM, lambda x, largest: (x - _shift(largest)).of("exp"))

REDUCTIONS = {
    reduction.name: reduction
    for reduction in (
        _SUM,
        Reduction("nansum", sum_dtype, (_NUMBERS,), takes_initial=True, exact=_SUM),
        _PRODUCT._replace(state=(Total(PRODUCT), Total(MIN, _magnitude_if_finite)), finish=_product, exact=_PRODUCT),
        *_extremes(MAX),
        *_extremes(MIN),
        Reduction("any", _truth, (Total(ANY),)),
        Reduction("all", _truth, (Total(ALL),)),
        Reduction("count_nonzero", _truth, (Total(SUM, dtype=np.dtype(np.int64)),)),
        Reduction("mean", mean_dtype, (Total(SUM), COUNT), lambda total, count: total / count, is_linear=True),
        Reduction("var", mean_dtype, _MOMENTS, _variance, options=("ddof",)),
        Reduction("std", mean_dtype, _MOMENTS, lambda *totals: _root(_variance(*totals)), options=("ddof",)),
        Reduction("norm", mean_dtype, (Total(SUM, lambda x: x.of("abs").of("square")),), _root),
        Reduction("logsumexp", mean_dtype, _EXPONENTIALS, lambda top, y: y.of("log") + _shift(top), vanishes=False),
    )
}
