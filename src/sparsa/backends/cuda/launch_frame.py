"""A program for a GPU: kernels, and the Loop code around them, which Python runs.

Outside a kernel, a load waits for the GPU, and a call names a method of `launcher.Run`. The symbols from outside that a
kernel uses are its parameters.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sparsa.backends.cpu.runtime.failures import Status
from sparsa.backends.cuda.alignment import with_aligned_vectors
from sparsa.backends.llvm.target import Target
from sparsa.compiler.loop import device
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.inline_library import without_library
from sparsa.compiler.loop.loop_expressions import (
    ONE,
    TRUE,
    Expression,
    Symbol,
    Value,
    as_index,
    call,
    ceiling_divide,
    known,
    minimum,
    product,
)
from sparsa.compiler.loop.statements import Block, Function, Let, free_symbols
from sparsa.compiler.loop.types import VOID, Type
from sparsa.compiler.loop.vectorize import vectorize_block
from sparsa.compiler.lower.frame import Frame

ELEMENT_THREADS = 256


@dataclass(frozen=True)
class Launch:
    kernel: Function
    blocks: Expression


@dataclass(frozen=True)
class GetWord:
    """Reads an array that is in Python's memory."""

    word: Symbol
    array: Expression
    place: int


@dataclass(frozen=True)
class SetWord:
    array: Expression
    place: int
    value: Expression


@dataclass(frozen=True)
class CallBack:
    """Gives Python the `given` words for the program's callback of this number, and takes the `words` from it."""

    number: int
    given: tuple[Expression, ...]
    words: tuple[Symbol, ...]


class _Builder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.outside: list[Any] | None = None  # the steps around the kernel that is being built
        self.meanings: dict[Expression, Expression] = {}  # of the symbols that are bound outside kernels

    @property
    def steps(self) -> list[Any]:
        return self._block if self.outside is None else self.outside

    def let(self, value: Value, name: str = "value") -> Expression:
        symbol = super().let(value, name)
        if self.outside is None and isinstance(symbol, Symbol) and isinstance(value, Expression):
            self.meanings[symbol] = value
        return symbol


class _Raising(Status):
    """Python raises at once, so nothing runs after a failure. A kernel can neither fail nor allocate."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    @property
    def ok(self) -> Expression:
        return TRUE

    def fail(self, cause: Value, *details: Value) -> None:
        self.builder.evaluate(call("fail", VOID, cause, *details))

    def release(self, buffer: Expression) -> None:
        self.builder.evaluate(call("release", VOID, buffer))


class DeviceFrame(Frame):
    builder: _Builder
    status: _Raising

    def __init__(self, target: Target) -> None:
        super().__init__(_Raising(_Builder()), target)
        self.kernels: list[Function] = []
        self.aligned: set[Expression] = set()  # the pointers at which a whole vector may start
        self.first_change: int | None = None  # the first of the steps that change what a parameter's values are

    @property
    def steps(self) -> list[Any]:
        """Of the innermost block outside kernels: Loop statements, and the steps above."""
        return self.builder.steps

    def allocate(self, element: Type, shape: Sequence[Value], name: str) -> Symbol:
        pointer = Symbol(element.pointer, name)
        self.steps.append(Let(pointer, call("allocate", pointer.type, product(shape))))
        self.owned.append(pointer)
        self.aligned.add(pointer)
        return pointer

    @contextmanager
    def scratch(self, element: Type, shape: Sequence[Expression], name: str) -> Iterator[Expression]:
        count = known(product(shape))
        assert count is not None
        yield self.builder.local(element, count + self.target.lanes(element.size), name)

    @contextmanager
    def launch(self, name: str, blocks: Value, threads: int) -> Iterator[None]:
        """The block is a kernel's body. It must cope with fewer blocks than it asks for.

        The words that it sets are set once it is launched.
        """
        builder, steps, first = self.builder, self.steps, len(self.steps)

        def define(body: Block) -> None:
            body = with_aligned_vectors(vectorize_block(without_library(body)), self.aligned, builder.meanings)
            parameters, label = tuple(free_symbols(body)), f"{name}{len(self.kernels) + 1}"
            self.kernels.append(Function(label, parameters, VOID, body, exported=True, distinct=True, threads=threads))
            steps.append(Launch(self.kernels[-1], minimum(as_index(blocks), device.MOST_BLOCKS)))
            steps[first:] = sorted(steps[first:], key=lambda step: isinstance(step, SetWord))

        builder.outside = steps
        with builder.capture(define):
            yield
        builder.outside = None

    @contextmanager
    def kernel(self, checks_status: bool = True) -> Iterator[None]:
        """It has one thread."""
        with self.launch("single", ONE, 1):
            yield

    @contextmanager
    def each(self, name: str, count: Expression) -> Iterator[Expression]:
        """A kernel whose body runs once for each place up to `count`, in a thread of its own."""
        first, stride = device.BLOCK * ELEMENT_THREADS + device.THREAD, device.BLOCKS * ELEMENT_THREADS
        with self.launch(name, ceiling_divide(count, ELEMENT_THREADS), ELEMENT_THREADS):
            with self.builder.loop(first, count, stride, "place") as place:
                yield place

    def copy(self, target: Expression, source: Expression, count: Expression) -> None:
        self.builder.evaluate(call("memcpy", VOID, target, source, count * target.type.element.size))

    def fill(self, data: Expression, count: Expression, value: Value) -> None:
        with self.each("fill", count) as place:
            self.builder.store(data, place, value)
