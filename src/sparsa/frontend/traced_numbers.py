"""Traced numbers: arguments passed by value, literals, and the integers that sizes are made of."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.formats.format import dense_format
from sparsa.frontend import foresight
from sparsa.frontend.arithmetic import OPERATORS
from sparsa.frontend.terms import Scalar, Term, literal, require_fits
from sparsa.frontend.traced import Traced
from sparsa.graph.nodes import SizeRule
from sparsa.notation.expressions import INDEX_DTYPE, Access, DType, Expression, Extent, Operand, apply, cast
from sparsa.notation.promotion import Kind, is_inexact, promote
from sparsa.notation.sizes import Size, constant_size

if TYPE_CHECKING:
    from sparsa.frontend.tracing import Trace

T = TypeVar("T")
Origin = tuple[str, "TracedNumber", "TracedNumber"]  # an operation on two Python integers


def derived_size(trace: Trace, operation: str, left: Size | int, right: Size | int) -> Size:
    """A size that the entry computes from two others. A divisor must be positive."""
    first, second = (constant_size(side) if isinstance(side, int) else side for side in (left, right))
    example = foresight.SIZE_OPERATIONS[operation](first.example, second.example)
    if first.constant is not None and second.constant is not None:
        return constant_size(example)
    if second.constant == {"add": 0, "subtract": 0, "multiply": 1, "floor_divide": 1}.get(operation, "none"):
        return first
    key = operation, *(side.root if side.constant is None else side.constant for side in (first, second))
    if key not in trace.graph.known:
        trace.graph.known[key] = Size(example)
        trace.graph.size_rules.append(SizeRule(trace.graph.known[key], operation, (first, second)))
    size: Size = trace.graph.known[key]
    return size


def _lies_within(trace: Trace, size: Size, low: int, high: int) -> bool:
    if size.constant is not None:
        return low <= size.constant <= high
    return trace.graph.is_at_most(size, high) and not trace.graph.is_at_most(size, low - 1)


class TracedNumber(Traced):
    """A number whose value in the traced call is known. Arithmetic on integers among these can give sizes."""

    __slots__ = ("example",)
    kind: Kind

    def __init__(self, trace: Trace, name: str, kind: Kind, example: Scalar) -> None:
        super().__init__(trace, name, (), kind)
        self.example = example

    @property
    def dtype(self) -> DType:
        return promote(self.kind)

    @property
    def is_integer(self) -> bool:
        return type(self.example) is int and -(2**63) <= self.example < 2**63

    def symbol(self) -> Size:
        """This integer, as the entry holds it."""
        raise NotImplementedError

    def as_size(self, what: str) -> Size:
        if not self.is_integer:
            error = SparsaValueError if type(self.example) is int else SparsaTypeError
            raise error(f"{what} must be a 64-bit integer, not {self.example!r}")
        size = self.symbol()
        if self.trace.graph.is_at_most(size, -1):
            raise SparsaValueError(f"{what} must be an integer that is not negative, not {self.example}")
        return size

    def _combine(self, operation: str, left: Any, right: Any) -> Any:
        from sparsa.frontend.tracing import CURRENT  # tracing imports this module

        trace = CURRENT.get() or self.trace
        if not all(isinstance(side, TracedNumber | int | np.integer) for side in (left, right)):
            return OPERATORS[operation](left, right)
        first, second = trace.lift(left), trace.lift(right)
        if not all(
            isinstance(s, TracedSize) or (isinstance(s, TracedNumber) and s.is_integer) for s in (first, second)
        ):
            return OPERATORS[operation](left, right)
        assert isinstance(first, TracedNumber) and isinstance(second, TracedNumber)
        if not np.can_cast(dtype := promote(first.kind, second.kind), INDEX_DTYPE):
            return OPERATORS[operation](left, right)
        if operation in ("floor_divide", "remainder") and trace.graph.is_at_most(second.symbol(), 0):
            return OPERATORS[operation](left, right)
        if operation == "remainder":
            return first - first // second * second
        kind = int if first.kind is int and second.kind is int else dtype
        is_shape = all(isinstance(side, TracedLiteral) or getattr(side, "is_shape", False) for side in (first, second))
        size = derived_size(trace, operation, first.symbol(), second.symbol())
        if dtype != INDEX_DTYPE and not _lies_within(trace, size, np.iinfo(dtype).min, np.iinfo(dtype).max):
            return OPERATORS[operation](left, right)  # which wraps, as NumPy does
        return TracedSize(trace, size, kind, is_shape, (operation, first, second) if kind is int else None)

    def __add__(self, other: Any) -> Any:
        return self._combine("add", self, other)

    def __radd__(self, other: Any) -> Any:
        return self._combine("add", other, self)

    def __sub__(self, other: Any) -> Any:
        return self._combine("subtract", self, other)

    def __rsub__(self, other: Any) -> Any:
        return self._combine("subtract", other, self)

    def __mul__(self, other: Any) -> Any:
        return self._combine("multiply", self, other)

    def __rmul__(self, other: Any) -> Any:
        return self._combine("multiply", other, self)

    def __floordiv__(self, other: Any) -> Any:
        return self._combine("floor_divide", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._combine("floor_divide", other, self)

    def __rmod__(self, other: Any) -> Any:
        return self._combine("remainder", other, self)

    def __mod__(self, other: Any) -> Any:
        return self._combine("remainder", self, other)

    def __neg__(self) -> Any:
        return self._combine("subtract", 0, self) if self.is_integer else OPERATORS["negative"](self)


class TracedArgument(TracedNumber):
    """It is passed by value, and converted on the way in to each type that it is used as."""

    __slots__ = ("_graph", "_operands", "place")

    def __init__(self, trace: Trace, name: str, place: int, kind: Kind, example: Scalar) -> None:
        super().__init__(trace, name, kind, example)
        self.place = place
        self._graph = trace.graph  # its stand-in in a loop's body has another trace
        self._operands: dict[DType, Operand] = {}

    def at(self, subscripts: Sequence[Expression]) -> Term:
        return Term(self.kind, self._as_type)

    def _as_type(self, dtype: DType) -> Expression:
        if isinstance(self.kind, np.dtype) and promote(self.kind, dtype) != dtype:
            return cast(self._as_type(self.kind), dtype)
        if type(self.example) is float and dtype.kind in "iu":
            return cast(self._as_type(np.dtype(np.float64)), dtype)
        require_fits(self.example, dtype)
        if dtype not in self._operands:
            self._operands[dtype] = Operand(self.name, dtype, (), dense_format(()), by_value=True)
            self._graph.inputs.append((self.place, self._operands[dtype]))
            self._graph.example_numbers[self.place] = self.example
        return Access(self._operands[dtype], ())

    def symbol(self) -> Size:
        if self.place not in dict(self._graph.size_arguments):
            assert isinstance(self.example, int)
            self._graph.size_arguments.append((self.place, Size(self.example)))
        return dict(self._graph.size_arguments)[self.place]


def _forecast(trace: Trace, number: Any) -> foresight.Forecast:
    if not isinstance(number, Traced) or isinstance(number, TracedLiteral):
        return foresight.fixed(getattr(number, "example", number))
    if isinstance(number, TracedArgument):
        return foresight.argument(number.place, number.example)
    graphs = [trace.graph]
    while trace := getattr(trace, "outer", None):  # type: ignore[assignment]
        graphs.insert(0, trace.graph)
    found = None if number.ndim else foresight.forecast(graphs, number.at(()).expression)

    def as_python(flat: Sequence[Any] | None) -> Any:
        with np.errstate(all="ignore"):
            return found and np.asarray(found(flat)).item()

    return as_python if found else foresight.fixed(None)


def decide(trace: Trace, question: Callable[..., T], *numbers: Any) -> T:
    """Answers for the traced call's numbers, and makes later calls that get another answer trace again.

    A traced value that depends on the contents of an array is given to the question as None.
    """
    forecasts = [_forecast(trace, number) for number in numbers]
    examples = [forecast(None) for forecast in forecasts]
    answer = question(*examples)

    def holds(flat: Sequence[Any]) -> bool:
        try:
            return question(*[forecast(flat) for forecast in forecasts]) == answer
        except (
            ArithmeticError,
            AttributeError,
            IndexError,
            TypeError,
            ValueError,
        ):  # the entry would decline these too
            return False

    if any(
        isinstance(n, Traced) and not isinstance(n, TracedLiteral) and e is not None for n, e in zip(numbers, examples)
    ):
        trace.graph.conditions.append(holds)
    return answer


class TracedLiteral(TracedNumber):
    """A number written in the function, which is compiled in."""

    __slots__ = ()

    def __init__(self, trace: Trace, kind: Kind, example: Scalar) -> None:
        super().__init__(trace, "number", kind, example)

    def at(self, subscripts: Sequence[Expression]) -> Term:
        return Term(self.kind, literal(self.example).as_type, self.example)

    def symbol(self) -> Size:
        return constant_size(self.__index__())

    def __index__(self) -> int:
        return operator.index(self.example)  # type: ignore[arg-type]

    def __float__(self) -> float:  # type: ignore[override]
        return float(self.example)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.example)


class TracedSize(TracedNumber):
    """If it comes from shapes alone, Python may look at it: the program is then specialised on what it saw."""

    __slots__ = ("_origin", "_size", "is_shape")

    def __init__(
        self, trace: Trace, size: Size, kind: Kind = int, is_shape: bool = True, origin: Origin | None = None
    ) -> None:
        super().__init__(trace, "size", kind, size.example)
        self._size, self.is_shape, self._origin = size, is_shape, origin

    def at(self, subscripts: Sequence[Expression]) -> Term:
        return Term(self.kind, self._as_type)

    def _as_type(self, dtype: DType) -> Expression:
        """Python's integers never wrap. So one that may pass 64 bits is worked out in floats, if a float is wanted."""
        if self._origin and is_inexact(dtype) and self._may_wrap():
            operation, *sides = self._origin
            return cast(apply(operation, *(side.at(()).as_type(np.dtype(np.float64)) for side in sides)), dtype)
        return cast(Extent(self._size), dtype)

    def _may_wrap(self) -> bool:
        if self._origin is None:
            return False
        operation, first, second = self._origin
        if any(isinstance(side, TracedSize) and side._may_wrap() for side in (first, second)):
            return True
        most = 2**31 if operation == "multiply" else 2**61
        return not all(_lies_within(self.trace, side.symbol(), -most, most) for side in (first, second))

    def symbol(self) -> Size:
        return self._size

    def __index__(self) -> int:
        return self._size.pin() if self.is_shape else self._as_number()

    def __float__(self) -> float:  # type: ignore[override]
        return float(self.__index__())

    def __bool__(self) -> bool:
        return bool(self != 0) if self.is_shape else super().__bool__()

    def _compare(self, name: str, other: Any) -> Any:
        if not self.is_shape or not (isinstance(other, int | np.integer) or getattr(other, "is_shape", False)):
            return NotImplemented if other is None or isinstance(other, str) else OPERATORS[name](self, other)
        gap, graph = (self - other).symbol(), self.trace.graph
        is_less, is_at_most = graph.is_at_most(gap, -1), graph.is_at_most(gap, 0)
        outcomes = {"less": is_less, "less_equal": is_at_most, "greater": not is_at_most, "greater_equal": not is_less}
        return outcomes.get(name, (is_less != is_at_most) == (name == "equal"))

    def __eq__(self, other: object) -> Any:
        return self._compare("equal", other)

    def __ne__(self, other: object) -> Any:
        return self._compare("not_equal", other)

    def __lt__(self, other: Any) -> Any:
        return self._compare("less", other)

    def __le__(self, other: Any) -> Any:
        return self._compare("less_equal", other)

    def __gt__(self, other: Any) -> Any:
        return self._compare("greater", other)

    def __ge__(self, other: Any) -> Any:
        return self._compare("greater_equal", other)

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Size({self.example})"


OPERATORS["size_of"] = TracedSize
