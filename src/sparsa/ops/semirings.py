"""Semirings: the sum and the product that `matmul`, `einsum` and `compute` use in place of `+` and `*`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa.compiler.graph.graph_builder import store
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.result_formats import has_sparse_result
from sparsa.compiler.notation.expressions import Expression, Index, Number, Reduce, apply
from sparsa.compiler.notation.functions import FUNCTIONS
from sparsa.compiler.notation.monoids import MAX, MIN, MONOIDS, PRODUCT, SUM
from sparsa.compiler.notation.presence import ALWAYS, both, either, masked, presence
from sparsa.compiler.notation.promotion import is_byte, promote, sum_dtype
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops.elementwise import Element
from sparsa.tracing.terms import Term, apply_terms, kinds_of, literal, typed

# A function of two factors, as data: a factor's number, a constant with its type, or a function's name and operands.
_Formula = int | tuple[Any, ...]

_BOOL = np.dtype(bool)
# GraphBLAS's words for functions.
_WORDS = {"plus": "add", "minus": "subtract", "times": "multiply", "div": "divide", "min": "minimum", "max": "maximum"}
_WORDS |= {prefix + word: f"logical_{word}" for word in ("or", "and", "xor") for prefix in ("", "l")}
_WORDS |= {f"b{word}": f"bitwise_{word}" for word in ("or", "and", "xor")}
_PROJECTIONS: dict[str, _Formula] = {"first": 0, "second": 1, "pair": (int, 1)}
# Sums and products get special care, for which they must have one spelling.
_COMMUTED: dict[_Formula, _Formula] = {(name, 1, 0): (name, 0, 1) for name in ("add", "multiply")}


class Semiring:
    """The sum and the product of a generalized matrix product, for `semiring=`.

    An absent entry contributes no term. A dense result holds the sum's identity where there was none.

    Parameters
    ----------
    add
        It folds the terms, in any order, so it must be a commutative monoid: `sa.add`, `multiply`, `minimum`,
        `maximum`, or the logical or bitwise *and*, *or* or *xor*. NumPy's function, or its name, also serves.
    multiply
        It makes a term of two factors: an elementwise function, or a Python function that is written with those and
        with numbers. Or its name; "first" and "second" give that factor, and "pair" gives one.

    Raises
    ------
    ValueError
        If `add` is not a monoid.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 0, 0]], "csr")
    >>> sa.matmul(A, np.array([5.0, 0, 1]), semiring=sa.Semiring(sa.minimum, sa.add))
    array([ 3., inf])
    """

    __slots__ = ("_key",)

    def __init__(self, add: Callable[..., Any] | str, multiply: Callable[..., Any] | str) -> None:
        match _formula(add, "sum"):
            case (str(name), 0, 1) | (str(name), 1, 0) if name in MONOIDS:
                product = _formula(multiply, "product")
                self._key = name, _COMMUTED.get(product, product)
            case other:
                raise SparsaValueError(
                    f"a semiring's sum must be a monoid, which is associative, commutative and has an identity, and "
                    f"{_text(other)} is not known to be one; the monoids are {', '.join(MONOIDS)}"
                )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Semiring) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Semiring({self._key[0]}, {_text(self._key[1])})"


def _formula(function: object, role: str) -> _Formula:
    name = function.__name__ if isinstance(function, np.ufunc) else function
    if isinstance(name, str):
        name = _WORDS.get(name, name)
        if name in _PROJECTIONS:
            return _PROJECTIONS[name]
        if name not in FUNCTIONS or FUNCTIONS[name].arity != 2:
            wanted = "a monoid" if role == "sum" else "an elementwise function of two operands"
            words = ", ".join(word for word in (*_WORDS, *_PROJECTIONS) if role != "sum" or _WORDS.get(word) in MONOIDS)
            raise SparsaValueError(f"a semiring's {role} must be {wanted}, which {name!r} is not; try {words}")
        return name, 0, 1
    factors = Element(None, ()), Element(None, ())

    def read(value: object) -> _Formula:
        if isinstance(value, Element):
            return (value.function, *map(read, value.operands)) if value.function else int(value is factors[1])
        number = value.item() if isinstance(value, np.generic) else value
        if not isinstance(number, int | float | complex):
            raise SparsaTypeError(f"it may use its two operands and numbers, but not {type(value).__name__}")
        return type(number), number

    try:
        return read(function(*factors))  # type: ignore[operator]
    except TypeError as error:
        wanted = "a monoid, such as sa.minimum" if role == "sum" else "an elementwise function of two operands"
        raise SparsaTypeError(f"a semiring's {role} must be {wanted}: {error}") from None


def _text(formula: _Formula) -> str:
    match formula:
        case int():
            return "ab"[formula]
        case (type(), number):
            return repr(number)
        case (name, 0, 1):
            return str(name)
    return f"{formula[0]}({', '.join(map(_text, formula[1:]))})"


@functools.cache
def _named(name: str) -> Semiring:
    add, _, multiply = name.partition("_")
    if not multiply:
        raise SparsaValueError(f"unknown semiring {name!r}; name its sum and its product, as in 'min_plus' or 'or_and'")
    try:
        return Semiring(add, multiply)
    except SparsaValueError as error:
        raise SparsaValueError(f"unknown semiring {name!r}: {error}") from None


def checked_semiring(semiring: object) -> Semiring | None:
    """None stands for the ordinary one."""
    if semiring is None:
        return None
    semiring = _named(semiring) if isinstance(semiring, str) else semiring
    if not isinstance(semiring, Semiring):
        raise SparsaTypeError(f"semiring is a name such as 'min_plus', or a sa.Semiring, not {type(semiring).__name__}")
    return None if semiring._key == ("add", ("multiply", 0, 1)) else semiring


class Arithmetic:
    """A semiring's operations on terms. What is absent annihilates a product, and is left out of a sum."""

    def __init__(self, graph: Graph, semiring: Semiring) -> None:
        self.graph, self.monoid, self._formula = graph, MONOIDS[semiring._key[0]], semiring._key[1]

    def apply(self, name: str, terms: Sequence[Term]) -> Term:
        """An elementwise function, where `add` and `multiply` are the semiring's."""
        terms = [*map(self.as_operand, terms)]
        own = {"add": self.add, "multiply": self.multiply}.get(name)
        return own(*terms) if own else apply_terms(name, terms)

    def as_operand(self, term: Term) -> Term:
        """A total is computed first if it is sparse, or if it is a sum, into which factors would be moved."""
        value = term.expression
        if isinstance(value, Reduce) and ((is_sparse := has_sparse_result(value)) or value.is_sum):
            return typed(store(self.graph, value, is_sparse=is_sparse))
        return term

    def multiply(self, left: Term, right: Term) -> Term:
        if self._formula in (("add", 0, 1), ("subtract", 0, 1)) and is_byte(left.kind) and is_byte(right.kind):
            left = typed(left.as_type(np.dtype(np.int32)))  # so that it is exact, as an ordinary product is

        def evaluate(formula: _Formula) -> Term:
            if isinstance(formula, int):
                return (left, right)[formula]
            name, *operands = formula
            return apply_terms(name, [*map(evaluate, operands)]) if isinstance(name, str) else literal(*operands)

        term = evaluate(self._formula)
        kinds = [term.kind] if isinstance(term.kind, np.dtype) else kinds_of([left, right, term])
        value = term.as_type(promote(*kinds))
        if self._formula == ("add", 0, 1) and self.monoid in (MIN, MAX) and value.dtype.kind in "iu":
            # The integer that stands for infinity must stay so, where adding to it would wrap.
            infinity = self._identity(value)
            for factor in (left, right) if infinity.value else ():
                value = apply("where", apply("equal", factor.as_type(value.dtype), infinity), infinity, value)
        return typed(masked(both(presence(left.expression), presence(right.expression)), value))

    def add(self, left: Term, right: Term) -> Term:
        dtype = promote(*kinds_of([left, right]))
        terms = [self.summand(typed(term.as_type(dtype))).expression for term in (left, right)]
        value = apply(self.monoid.combine.name, *map(self._filled, terms))
        return typed(masked(either(*map(presence, terms)), value))

    def total(self, indices: Sequence[Index], term: Term) -> Term:
        term = self.summand(self.as_operand(term))
        return typed(Reduce(self.monoid, tuple(indices), term.expression)) if indices else term

    def dense(self, term: Term) -> Term:
        """The identity in place of what is absent."""
        return typed(self._filled(term.expression))

    def summand(self, term: Term) -> Term:
        """In a type that the sum takes. Booleans are counted, as `sum` counts them."""
        dtype = term.expression.dtype
        dtype = sum_dtype(dtype) if self.monoid in (SUM, PRODUCT) and dtype == _BOOL else dtype
        return typed(term.as_type(self.monoid.combine.signature(dtype, dtype)[1]))

    def _identity(self, like: Expression) -> Number:
        return Number(like.dtype, self.monoid.identity(like.dtype))

    def _filled(self, value: Expression) -> Expression:
        if presence(value) == ALWAYS:
            return value
        return apply("where", masked(presence(value), Number(_BOOL, True)), value, self._identity(value))
