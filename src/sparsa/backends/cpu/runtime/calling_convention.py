"""The C calling convention of compiled programs, and the program's side of it. No program touches a Python object.

    struct value { int64_t type, rank; void *data; int64_t *shape, *strides, flags; };
    struct host { void *give, *call_back, *detach, *poll; int64_t status[22]; };
    int64_t sparsa_program(const struct value *arguments, int64_t count, struct host *host);

A program checks its arguments, and returns DECLINED if they are not what it was compiled for. So a warm call needs no
checks in Python, and wrong arguments never reach a kernel. After FAILED, the status holds the cause, or is zero if
one of the host's own functions failed. Before DONE, the program has given its results:

    void give(host, const struct value *results, int64_t count);       /* the host now owns the OWNED buffers */
    int64_t call_back(host, void *function, given, count, returned, count);  /* nonzero on failure */
    void detach(host);                                                 /* long work follows */
    int64_t poll(host);                                                /* nonzero ends a loop, as for Ctrl-C */
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.runtime.failures import STATUS_WORDS, Status
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    TRUE,
    ZERO,
    Call,
    Expression,
    Operation,
    Symbol,
    Value,
    cast,
    equal,
    make_complex,
    not_equal,
    offset,
    reinterpret,
    typed,
)
from sparsa.compiler.loop.statements import Module
from sparsa.compiler.loop.types import ADDRESS, FLOAT64, INDEX, NUMPY_DTYPES, UINT64, VOID, Type, is_bfloat16, type_of

PROGRAM = "sparsa_program"
DONE, DECLINED, FAILED = range(3)

# Strides are in bytes, and null for a row-major array. A number has its integer in the place of the data, and its
# real and imaginary parts, as float64, in those of the shape and the strides.
TYPE, RANK, DATA, SHAPE, STRIDES, FLAGS = range(VALUE_WORDS := 6)
# The types that are not arrays. SIZES is a shape alone, and ARGUMENT is a result that is the argument of that number.
OPAQUE, NOTHING, SIZES, ARGUMENT, INTEGER, UNSIGNED, REAL, COMPLEX = range(FIRST_ARRAY_TYPE := 8)
WRITABLE, OWNED = 1, 2
GIVE, CALL_BACK, DETACH, POLL, STATUS = range(5)
HOST_WORDS = STATUS + STATUS_WORDS

Words = tuple[Value, ...]  # the first words of a value


def array_type(dtype: np.dtype[Any]) -> int:
    return FIRST_ARRAY_TYPE + (len(NUMPY_DTYPES) if is_bfloat16(dtype) else NUMPY_DTYPES.index(dtype))


class ArrayArgument(NamedTuple):
    data: Expression
    shape: tuple[Expression, ...]
    byte_strides: tuple[Expression, ...]  # none if it is row-major


class Caller:
    """Builds a program's exchanges with its caller.

    The program may return early from anywhere, and then releases the buffers that are `owned` at that point.
    """

    def __init__(self, builder: Builder, arguments: Expression, host: Expression) -> None:
        self.builder, self._arguments, self._host = builder, arguments, host
        self.status = Status(builder, builder.let(offset(host, STATUS), "status"))
        self.owned: Callable[[], Sequence[Expression]] = tuple

    def _leave_if(self, condition: Expression, outcome: int) -> None:
        with self.builder.when(condition):
            for buffer in self.owned():
                self.status.release(buffer)
            self.builder.finish(outcome)

    def require(self, condition: Expression) -> None:
        self._leave_if(~condition, DECLINED)

    def leave_if_failed(self) -> None:
        self._leave_if(~self.status.ok, FAILED)

    def _word(self, position: int, word: int) -> Expression:
        return self._arguments[position * VALUE_WORDS + word]

    def is_none(self, position: int) -> Expression:
        return equal(self._word(position, TYPE), NOTHING)

    def array(
        self, position: int, dtype: np.dtype[Any], rank: int, name: str, strided: bool = False, written: bool = False
    ) -> ArrayArgument:
        """A row-major array; or if `strided`, any other, since a slow variant must not take a fast one's calls."""
        builder, word = self.builder, functools.partial(self._word, position)
        fits = equal(word(TYPE), array_type(dtype)) & equal(word(RANK), rank)
        fits &= not_equal(word(FLAGS) & WRITABLE, 0) if written else TRUE
        self.require(fits & (not_equal if strided else equal)(word(STRIDES), 0))
        shape, strides = (cast(word(place), INDEX.pointer) for place in (SHAPE, STRIDES))
        return ArrayArgument(
            builder.let(cast(word(DATA), type_of(dtype).pointer), name),
            tuple(builder.let(shape[axis], "size") for axis in range(rank)),
            tuple(builder.let(strides[axis], "stride") for axis in range(rank * strided)),
        )

    def scalar(self, position: int, type: Type, name: str = "scalar") -> Expression:
        """A number, converted to this type and held by value."""
        kind, value = self._word(position, TYPE), self._word(position, DATA)
        real_part, imaginary_part = (reinterpret(self._word(position, word), FLOAT64) for word in (SHAPE, STRIDES))
        if type == UINT64:
            self.require(equal(kind, UNSIGNED) | equal(kind, INTEGER) & (value >= 0))
        elif type.is_integer:
            self.require(equal(kind, INTEGER))
        else:
            self.require((kind >= INTEGER) & (kind <= (COMPLEX if type.kind == "complex" else REAL)))
            value = make_complex(real_part, imaginary_part) if type.kind == "complex" else real_part
        return self.builder.let(cast(value, type), name)

    def _ask_host(self, function: int, result: Type, *arguments: Value) -> Expression:
        given = self._host, *(typed(argument, INDEX) for argument in arguments)
        return Call(result, cast(self._host[function], ADDRESS), given)

    def detach_for(self, elements: Expression) -> None:
        """Lets the host's other threads run, if the work to come touches many elements."""
        with self.builder.when(elements >= heuristics.ELEMENTS_TO_RELEASE_GIL):
            self.builder.evaluate(self._ask_host(DETACH, VOID))

    def _count_work(self, elements: Value) -> None:
        """Lightly optimized code asks for better once these add up. It may take the GIL, so no kernel may call it."""
        self.builder.evaluate(Operation(VOID, "work", (typed(elements, INDEX),)))

    def begin(self, elements: Expression, dense_terms: Expression = ZERO) -> None:
        """Before the first kernel of a call that touches about so many elements."""
        elements = self.builder.let(elements + dense_terms // heuristics.TERMS_FOR_AN_ELEMENT, "elements")
        self._count_work(elements)
        self.detach_for(elements)

    def poll(self) -> None:
        self._count_work(heuristics.WORK_BETWEEN_POLLS)
        self._leave_if(not_equal(self._ask_host(POLL, INDEX), 0), FAILED)

    def _stored(self, items: Sequence[Value], name: str) -> Expression:
        words = self.builder.local(INDEX, max(1, len(items)), name)
        for place, item in enumerate(items):
            self.builder.store(words, place, cast(typed(item, INDEX), INDEX))
        return words

    def _values(self, values: Sequence[Words]) -> Expression:
        return self._stored([word for value in values for word in (*value, *[0] * VALUE_WORDS)[:VALUE_WORDS]], "values")

    def sizes(self, shape: Sequence[Value]) -> Words:
        return SIZES, len(shape), 0, self._stored(shape, "shape")

    def result(self, buffer: Expression, dtype: np.dtype[Any], shape: Sequence[Value], is_owned: bool) -> Words:
        return array_type(dtype), len(shape), buffer, self._stored(shape, "shape"), 0, OWNED * is_owned

    def call_back(self, position: int, given: Sequence[Words], count: int) -> Caller:
        """Has the host call an argument. The host keeps its `count` results alive, and they are read as arguments."""
        reader, function = copy.copy(self), self._word(position, DATA)
        reader._arguments = self.builder.local(INDEX, max(count, 1) * VALUE_WORDS, "returned")
        answer = self._ask_host(CALL_BACK, INDEX, function, self._values(given), len(given), reader._arguments, count)
        self._leave_if(not_equal(answer, 0), FAILED)
        return reader

    def finish(self, results: Sequence[Words]) -> None:
        self.builder.evaluate(self._ask_host(GIVE, VOID, self._values(results), len(results)))
        self._leave_if(TRUE, DONE)


def build_program(argument_count: int, body: Callable[[Caller], None]) -> Module:
    builder = Builder()
    arguments, count, host = Symbol(INDEX.pointer, "arguments"), Symbol(INDEX, "count"), Symbol(INDEX.pointer, "host")
    with builder.function(PROGRAM, [arguments, count, host], INDEX, exported=True, glue=True):
        caller = Caller(builder, arguments, host)
        caller.require(equal(count, argument_count))
        body(caller)
    module = builder.module()
    builder.functions.clear()  # cycles hold the builder, so the code would otherwise wait for the garbage collector
    return module
