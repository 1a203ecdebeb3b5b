"""Loop expressions. The constructors fold constants, so the IR is simplified as it is built.

None is ever changed. They are not frozen only because that triples the time to make one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from sparsa.compiler.loop.types import ADDRESS, BOOL, INDEX, Type

Number = bool | int | float | complex


@dataclass(eq=False, slots=True)
class Expression:
    """Python's operators build expressions, except `==`, which compares the trees: use `equal`.

    `//` and `%` round toward zero. An expression is evaluated where a statement uses it, so one that
    loads or reads a variable is bound with `Builder.let` to keep its present value.
    """

    type: Type

    def __add__(self, other: Value) -> Expression:
        return binary("add", self, other)

    def __radd__(self, other: Value) -> Expression:
        return binary("add", other, self)

    def __sub__(self, other: Value) -> Expression:
        return binary("subtract", self, other)

    def __rsub__(self, other: Value) -> Expression:
        return binary("subtract", other, self)

    def __mul__(self, other: Value) -> Expression:
        return binary("multiply", self, other)

    def __rmul__(self, other: Value) -> Expression:
        return binary("multiply", other, self)

    def __truediv__(self, other: Value) -> Expression:
        return binary("divide", self, other)

    def __rtruediv__(self, other: Value) -> Expression:
        return binary("divide", other, self)

    __floordiv__ = __truediv__

    def __mod__(self, other: Value) -> Expression:
        return binary("remainder", self, other)

    def __and__(self, other: Value) -> Expression:
        return binary("and", self, other)

    def __or__(self, other: Value) -> Expression:
        return binary("or", self, other)

    def __xor__(self, other: Value) -> Expression:
        return binary("xor", self, other)

    def __lshift__(self, other: Value) -> Expression:
        return binary("shift_left", self, other)

    def __rshift__(self, other: Value) -> Expression:
        return binary("shift_right", self, other)

    def __lt__(self, other: Value) -> Expression:
        return binary("less", self, other)

    def __le__(self, other: Value) -> Expression:
        return binary("less_equal", self, other)

    def __gt__(self, other: Value) -> Expression:
        return binary("less", other, self)

    def __ge__(self, other: Value) -> Expression:
        return binary("less_equal", other, self)

    def __neg__(self) -> Expression:
        return 0 - self if self.type.is_integer else unary("negate", self)

    def __invert__(self) -> Expression:
        return self ^ (True if self.type.kind == "bool" else -1)

    def __getitem__(self, index: Value) -> Load:
        return Load(self.type.element, self, as_index(index), TRUE)

    def __bool__(self) -> bool:
        raise TypeError("a Loop expression has no truth value until it runs; use Builder.when")


Value = Expression | Number


@dataclass(eq=False, slots=True)
class Symbol(Expression):
    """A parameter, loop counter, bound value or variable. The name is only for reading."""

    name: str


@dataclass(eq=False, slots=True)
class Lane(Symbol):
    """The counter of a vector's lanes, which lies in `range(width)`."""

    width: int


@dataclass(unsafe_hash=True, slots=True)
class Constant(Expression):
    value: Number


@dataclass(unsafe_hash=True, slots=True)
class Global(Expression):
    """The address of a function or of data, in this module or linked from outside."""

    name: str


@dataclass(unsafe_hash=True, slots=True)
class Sum(Expression):
    """Index arithmetic in normal form, in which equal terms cancel and strides can be read off."""

    terms: tuple[tuple[Expression, int], ...]
    offset: int


@dataclass(unsafe_hash=True, slots=True)
class Operation(Expression):
    """A primitive, by its name in `backends/llvm/operations.py`."""

    name: str
    operands: tuple[Expression, ...]


@dataclass(unsafe_hash=True, slots=True)
class Shuffle(Expression):
    """The chosen lanes of two vectors laid end to end."""

    first: Expression
    second: Expression
    chosen: tuple[int, ...]


@dataclass(unsafe_hash=True, slots=True)
class Load(Expression):
    """Reads zero where the mask is off. A vector is consecutive at a scalar index, else gathered.

    `padded` promises that a whole vector at this place belongs to this thread, so that no mask is needed.
    """

    pointer: Expression
    index: Expression
    mask: Expression
    padded: bool = False


@dataclass(unsafe_hash=True, slots=True)
class Call(Expression):
    function: Expression
    arguments: tuple[Expression, ...]


TRUE: Expression = Constant(BOOL, True)
FALSE: Expression = Constant(BOOL, False)
ZERO: Expression = Constant(INDEX, 0)
ONE: Expression = Constant(INDEX, 1)
NULL: Expression = Constant(ADDRESS, 0)

_COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})
_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "divide": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "remainder": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "minimum": min,
    "maximum": max,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
}


def typed(value: Value, type: Type) -> Expression:
    """An expression as it is, or a Python number as a constant of this type."""
    return value if isinstance(value, Expression) else Constant(type, value)


def as_index(value: Value) -> Expression:
    return cast(value, INDEX) if isinstance(value, Expression) else Constant(INDEX, value)


def known(value: Expression) -> int | None:
    """The value of an integer expression, if it is a constant."""
    return value.value if isinstance(value, Constant) and isinstance(value.value, int) else None


def linear(parts: Iterable[tuple[Expression, int]], offset: int = 0) -> Expression:
    """The normal form of a weighted sum of index expressions."""
    terms: dict[Expression, int] = {}
    for part, weight in parts:
        if isinstance(part, Sum):
            offset += weight * part.offset
            for term, inner_weight in part.terms:
                terms[term] = terms.get(term, 0) + weight * inner_weight
        elif (value := known(part)) is not None:
            offset += weight * value
        else:
            terms[part] = terms.get(part, 0) + weight
    kept = tuple([item for item in terms.items() if item[1]])
    if not kept:
        return Constant(INDEX, offset)
    if len(kept) == 1 and kept[0][1] == 1 and not offset:
        return kept[0][0]
    return Sum(INDEX, kept, offset)


def _unify(left: Value, right: Value) -> tuple[Expression, Expression]:
    type = left.type if isinstance(left, Expression) else right.type if isinstance(right, Expression) else INDEX
    return typed(left, type), typed(right, type)


def binary(name: str, left: Value, right: Value) -> Expression:
    first, second = _unify(left, right)
    result = BOOL.vector(first.type.lanes) if name in _COMPARISONS else first.type
    if first.type == second.type:
        fold = _fold_index if first.type == INDEX else _fold_bool if first.type.kind == "bool" else None
        if fold and (folded := fold(name, first, second)) is not None:
            return folded
    return Operation(result, name, (first, second))


def _fold_index(name: str, first: Expression, second: Expression) -> Expression | None:
    if name in ("add", "subtract"):
        return linear([(first, 1), (second, 1 if name == "add" else -1)])
    left, right = known(first), known(second)
    if name == "multiply":
        return linear([(second, left)]) if left is not None else None if right is None else linear([(first, right)])
    if name in _COMPARISONS or name in ("minimum", "maximum"):
        if (gap := known(first - second)) is None:
            return None
        outcome = _FOLDS[name](gap, 0)
        return Constant(BOOL, outcome) if name in _COMPARISONS else first if outcome == gap else second
    if left is not None and right and name in _FOLDS:
        return Constant(INDEX, _FOLDS[name](left, right))
    if name in ("divide", "remainder") and (right == 1 or left == 0):
        return first if name == "divide" else ZERO
    return None


def _fold_bool(name: str, first: Expression, second: Expression) -> Expression | None:
    if isinstance(first, Constant) and isinstance(second, Constant) and name in _FOLDS:
        return Constant(first.type, bool(_FOLDS[name](first.value, second.value)))
    if name in ("and", "or"):
        for one, other in (first, second), (second, first):
            if isinstance(one, Constant):
                return other if bool(one.value) == (name == "and") else one
        if first is second:
            return first
    return None


def unary(name: str, operand: Expression) -> Expression:
    return Operation(operand.type, name, (operand,))


def equal(left: Value, right: Value) -> Expression:
    return binary("equal", left, right)


def not_equal(left: Value, right: Value) -> Expression:
    return binary("not_equal", left, right)


def minimum(left: Value, right: Value) -> Expression:
    """As in NumPy, NaN wins."""
    return binary("minimum", left, right)


def maximum(left: Value, right: Value) -> Expression:
    """As in NumPy, NaN wins."""
    return binary("maximum", left, right)


def ceiling_divide(dividend: Expression, divisor: Value) -> Expression:
    return (dividend + divisor - 1) // divisor


def all_of(conditions: Iterable[Expression]) -> Expression:
    result: Expression = TRUE
    for condition in conditions:
        result &= condition
    return result


def rarely(condition: Expression) -> Expression:
    """The same condition, with a hint that the code under it should yield registers and layout to the rest."""
    return condition if isinstance(condition, Constant) else Operation(condition.type, "rarely", (condition,))


def product(factors: Iterable[Value]) -> Expression:
    result: Expression = ONE
    for factor in factors:
        result *= factor
    return result


def select(condition: Expression, when_true: Value, when_false: Value) -> Expression:
    first, second = _unify(when_true, when_false)
    if isinstance(condition, Constant):
        return first if condition.value else second
    return Operation(first.type, "select", (condition, first, second))


def cast(value: Expression, type: Type) -> Expression:
    """Converts as NumPy's `astype` does. Also converts between pointers, and between pointers and indices."""
    type = type.vector(value.type.lanes)
    if value.type == type:
        return value
    if isinstance(value, Constant) and value.value in (0, 1) and value.type.kind in ("bool", "index"):
        return Constant(type, int(value.value != 0))
    return Operation(type, "cast", (value,))


def reinterpret(value: Expression, type: Type) -> Expression:
    """The same bits, as another type of the same width."""
    return Operation(type.vector(value.type.lanes), "reinterpret", (value,))


def offset(pointer: Expression, index: Value) -> Expression:
    """The address of `pointer[index]`."""
    index = as_index(index)
    return pointer if known(index) == 0 else Operation(pointer.type, "offset", (pointer, index))


def real(value: Expression) -> Expression:
    return Operation(value.type.part, "real", (value,))


def imaginary(value: Expression) -> Expression:
    return Operation(value.type.part, "imaginary", (value,))


def make_complex(real_part: Expression, imaginary_part: Expression) -> Expression:
    type = Type("complex", 2 * real_part.type.bits, real_part.type.lanes)
    return Operation(type, "complex", (real_part, imaginary_part))


def splat(value: Expression, lanes: int) -> Expression:
    if value.type.lanes == lanes:
        return value
    type = value.type.vector(lanes)
    return Constant(type, value.value) if isinstance(value, Constant) else Operation(type, "splat", (value,))


def shuffle(first: Expression, second: Expression, chosen: Iterable[int]) -> Expression:
    lanes = tuple(chosen)
    return Shuffle(first.type.vector(len(lanes)), first, second, lanes)


def call(name: str, result: Type, *arguments: Value) -> Expression:
    """A call by name. Python integers are passed as 64-bit."""
    return Call(result, Global(ADDRESS, name), tuple(typed(argument, INDEX) for argument in arguments))


def children(expression: Expression) -> tuple[Expression, ...]:
    if isinstance(expression, Operation):
        return expression.operands
    if isinstance(expression, Sum):
        return tuple([term for term, _ in expression.terms])
    if isinstance(expression, Load):
        return expression.pointer, expression.index, expression.mask
    if isinstance(expression, Shuffle):
        return expression.first, expression.second
    if isinstance(expression, Call):
        return expression.function, *expression.arguments
    return ()


def load_padded(array: Expression, place: Expression) -> Load:
    """An element of an array whose vectors may be read without a mask, as a local one's may."""
    return Load(array.type.element, array, place, TRUE, padded=True)


def load_vector(array: Expression, start: Expression, lanes: int) -> Expression:
    return Load(array.type.element.vector(lanes), array, start, Constant(BOOL.vector(lanes), True))
