"""Traced numbers: arguments passed by value, literals, sizes, and what Python's arithmetic makes of them."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from sparsa.compiler.formats.format import dense_format
from sparsa.compiler.graph.nodes import SizeRule
from sparsa.compiler.notation.expressions import Access, DType, Expression, Extent, Operand, cast
from sparsa.compiler.notation.promotion import Kind, promote
from sparsa.compiler.notation.sizes import Size, constant_size
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.tracing import guard_evaluation
from sparsa.tracing.guard_evaluation import Evaluator
from sparsa.tracing.terms import Scalar, Term, literal, require_fits
from sparsa.tracing.tracer import Tracer

T = TypeVar("T")


def derived_size(trace: Any, operation: str, left: Size | int, right: Size | int) -> Size:
    """A size that the entry computes from two others. A divisor must be positive."""
    first, second = (constant_size(side) if isinstance(side, int) else side for side in (left, right))
    example = guard_evaluation.SIZE_OPERATIONS[operation](first.example, second.example)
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


class NumberTracer(Tracer):
    """A number whose value in the traced call is known.

    Python may look at one that `is_static`, which comes from shapes and literals alone. The program is then
    specialised on what it saw.
    """

    __slots__ = ("example", "is_static")
    kind: Kind

    def __init__(self, trace: Any, name: str, kind: Kind, example: Scalar, is_static: bool) -> None:
        super().__init__(trace, name, (), kind)
        self.example, self.is_static = example, is_static

    @property
    def dtype(self) -> DType:
        return promote(self.kind)

    @property
    def is_integer(self) -> bool:
        return type(self.example) is int and -(2**63) <= self.example < 2**63

    def symbol(self) -> Size:
        """This integer, as the entry holds it."""
        raise NotImplementedError

    def evaluator(self) -> Evaluator | None:
        """None if only the program can tell it, as it can the entry count of a pattern that it builds."""
        raise NotImplementedError

    def specialize(self) -> None:
        """Makes later calls in which it has another value trace again."""

    def look(self) -> Any:
        if not self.is_static:
            self._as_number()
        self.specialize()
        return self.example

    def as_size(self, what: str) -> Size:
        if not self.is_integer:
            error = SparsaValueError if type(self.example) is int else SparsaTypeError
            raise error(f"{what} must be a 64-bit integer, not {self.example!r}")
        size = self.symbol()
        if self._trace.graph.is_at_most(size, -1):
            raise SparsaValueError(f"{what} must be an integer that is not negative, not {self.example}")
        return size

    def item(self) -> Any:
        return self.look()

    def __index__(self) -> int:
        return operator.index(self.look())

    def __int__(self) -> int:
        return int(self.look())

    def __float__(self) -> float:
        return float(self.look())

    def __complex__(self) -> complex:
        return complex(self.look())

    def __hash__(self) -> int:
        return hash(self.look())

    def __bool__(self) -> bool:
        return bool(self != 0) if self.is_static else super().__bool__()

    def __format__(self, specification: str) -> str:
        """The text may become a key or a name, so it is that of the true value."""
        if not self.is_static:
            self._trace.require_retracing()
        return format(self.look() if self.is_static else self.example, specification)

    def __array__(self, *arguments: Any, **keywords: Any) -> Any:
        if not self.is_static:
            return super().__array__()
        return np.asarray(np.asarray(self.look(), self.dtype), *arguments)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` falls back on this. Sparsa's own code must see a tracer, and any other sees a number."""
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "sparsa":
            return type(self)
        return self.kind if isinstance(self.kind, type) else self.kind.type

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        return repr(self.example) if self.is_static else super().__repr__()


class ArgumentTracer(NumberTracer):
    """It is passed by value, and converted on the way in to each type that it is used as."""

    __slots__ = ("_operands", "_place")

    def __init__(self, trace: Any, name: str, place: int | None, kind: Kind, example: Scalar) -> None:
        super().__init__(trace, name, kind, example, False)
        self._place = [place]  # these are shared with its tracer in a loop's body
        self._operands: dict[DType, Operand] = {}

    @property
    def place(self) -> int:
        """Among the flat arguments. One that the caller does not pass gets its place when it is first used."""
        if (place := self._place[0]) is None:
            place = self._place[0] = self._trace.root.capture_number(self.evaluator(), self.example)
        return place

    def at(self, subscripts: Sequence[Expression]) -> Term:
        return Term(self.kind, self._as_type)

    def _as_type(self, dtype: DType) -> Expression:
        if isinstance(self.kind, np.dtype) and promote(self.kind, dtype) != dtype:
            return cast(self._as_type(self.kind), dtype)
        if type(self.example) is float and dtype.kind in "iu":
            return cast(self._as_type(np.dtype(np.float64)), dtype)
        require_fits(self.example, dtype)
        if dtype not in self._operands:
            graph = self._trace.root.graph
            self._operands[dtype] = Operand(self.name, dtype, (), dense_format(()), by_value=True)
            graph.inputs.append((self.place, self._operands[dtype]))
            graph.example_numbers[self.place] = self.example
        return Access(self._operands[dtype], ())

    def symbol(self) -> Size:
        arguments: list[tuple[int, Size]] = self._trace.root.graph.size_arguments
        if self.place not in dict(arguments):
            assert isinstance(self.example, int)
            arguments.append((self.place, Size(self.example)))
        return dict(arguments)[self.place]

    def evaluator(self) -> Evaluator | None:
        return guard_evaluation.argument(self.place, self.example)


class FormulaTracer(ArgumentTracer):
    """A function of other Python numbers. Python computes it before each call, unless `native` code agrees exactly."""

    __slots__ = ("_evaluator", "_native", "_parts")

    def __init__(
        self, trace: Any, example: Scalar, parts: Sequence[NumberTracer], evaluator: Evaluator, native: Term | None
    ) -> None:
        super().__init__(trace, "number", None, type(example), example)
        self._parts, self._evaluator, self._native = parts, evaluator, native
        self.is_static = all(part.is_static for part in parts)

    def at(self, subscripts: Sequence[Expression]) -> Term:
        return self._native or super().at(subscripts)

    def evaluator(self) -> Evaluator:
        return self._evaluator

    def specialize(self) -> None:
        pending: list[NumberTracer] = [self]
        while pending:
            if isinstance(part := pending.pop(), FormulaTracer):
                pending += part._parts
                part._parts = ()
            else:
                part.specialize()


class LiteralTracer(NumberTracer):
    """A number that the function wrote or read from outside. It is compiled in, unless it is likely to change."""

    __slots__ = ()

    def __init__(self, trace: Any, kind: Kind, example: Scalar) -> None:
        super().__init__(trace, "number", kind, example, True)

    def at(self, subscripts: Sequence[Expression]) -> Term:
        passed = self._trace.root.passed_literal(self.kind, self.example)
        return Term(self.kind, (literal(self.example) if passed is None else passed.at(())).as_type, self.example)

    def symbol(self) -> Size:
        return constant_size(self.__index__())

    def evaluator(self) -> Evaluator:
        return guard_evaluation.fixed(self.example)

    def __bool__(self) -> bool:
        return bool(self.example)


class SizeTracer(NumberTracer):
    """An integer that the entry computes, from shapes and integer arguments."""

    __slots__ = ("_size",)

    def __init__(self, trace: Any, size: Size, kind: Kind = int, is_static: bool = True) -> None:
        super().__init__(trace, "size", kind, size.example, is_static)
        self._size = size

    def at(self, subscripts: Sequence[Expression]) -> Term:
        return Term(self.kind, lambda dtype: cast(Extent(self._size), dtype))

    def symbol(self) -> Size:
        return self._size

    def evaluator(self) -> Evaluator | None:
        return guard_evaluation.size_evaluator(self._trace.root.graph, self._size)

    def specialize(self) -> None:
        self._size.specialize()


def _evaluator(trace: Any, number: Any) -> Evaluator:
    if not isinstance(number, Tracer):
        return guard_evaluation.fixed(number)
    if isinstance(number, NumberTracer):
        return number.evaluator() or guard_evaluation.fixed(None)
    graphs = [trace.graph]
    while trace := getattr(trace, "outer", None):
        graphs.insert(0, trace.graph)
    found = None if number.ndim else guard_evaluation.evaluator(graphs, number.at(()).expression)

    def as_python(flat: Sequence[Any] | None) -> Any:
        with np.errstate(all="ignore"):
            return found and np.asarray(found(flat)).item()

    return as_python if found else guard_evaluation.fixed(None)


def decide(trace: Any, question: Callable[..., T], *numbers: Any) -> T:
    """Answers for the traced call's numbers, and makes later calls that get another answer trace again.

    A traced value that depends on the contents of an array is given to the question as None.
    """
    evaluators = [_evaluator(trace, number) for number in numbers]
    examples = [evaluator(None) for evaluator in evaluators]
    answer = question(*examples)

    def holds(flat: Sequence[Any]) -> bool:
        try:
            return question(*[evaluator(flat) for evaluator in evaluators]) == answer
        except guard_evaluation.MISFITS:
            return False

    if any(
        isinstance(n, Tracer) and not isinstance(n, LiteralTracer) and e is not None for n, e in zip(numbers, examples)
    ):
        trace.graph.conditions.append(holds)
    return answer
