"""A program for a GPU: kernels, and the steps that Python takes to launch them.

Sizes, addresses and numbers are symbols, to which each call gives values. Those that a kernel uses are its parameters.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sparsa.backends.cuda.alignment import with_aligned_vectors
from sparsa.backends.llvm.target import Target
from sparsa.compiler.loop import device
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    Expression,
    Symbol,
    Value,
    as_index,
    ceiling_divide,
    known,
    minimum,
    product,
)
from sparsa.compiler.loop.statements import Block, Function, free_symbols
from sparsa.compiler.loop.types import VOID, Type
from sparsa.compiler.loop.vectorize import vectorize_block
from sparsa.compiler.lower.frame import Frame

ELEMENT_THREADS = 256


@dataclass(frozen=True)
class Allocate:
    pointer: Symbol
    count: Expression


@dataclass(frozen=True)
class Release:
    pointer: Symbol


@dataclass(frozen=True)
class Launch:
    kernel: Function
    blocks: Expression


@dataclass(frozen=True)
class Check:
    """Waits to read the first word of a status. Unless that is `SOUND`, `report` fills in the rest, which is raised."""

    status: Symbol
    report: tuple[Step, ...]


@dataclass(frozen=True)
class Bound:
    """Refuses the call if a loop is longer than its schedule promised."""

    extent: Expression
    bound: int


@dataclass(frozen=True)
class Branch:
    condition: Expression
    steps: tuple[Step, ...]
    otherwise: tuple[Step, ...]


@dataclass(frozen=True)
class Passes:
    """Repeats steps while a condition on their number holds. The counter keeps its last value."""

    counter: Symbol
    condition: Expression
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Fetch:
    """Waits to read an index from the device."""

    word: Symbol
    pointer: Symbol
    place: int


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


Step = Allocate | Release | Launch | Check | Bound | Branch | Passes | Fetch | GetWord | SetWord
SOUND = 2**63 - 1


class DeviceFrame(Frame):
    """It has no status: a kernel cannot allocate or fail."""

    def __init__(self, target: Target) -> None:
        self.builder, self.target = Builder(has_library=False), target
        self.sizes, self.buffers, self.owned, self.places, self.prefetching = {}, {}, [], {}, {}
        self.steps: list[Step] = []
        self.kernels: list[Function] = []
        self.aligned: set[Expression] = set()  # the pointers at which a whole vector may start
        self.first_change: int | None = None  # the first of the steps that change what a parameter's values are

    def allocate(self, element: Type, shape: Sequence[Value], name: str) -> Symbol:
        pointer = Symbol(element.pointer, name)
        self.steps.append(Allocate(pointer, product(shape)))
        self.owned.append(pointer)
        self.aligned.add(pointer)
        return pointer

    def release(self, buffer: Expression) -> None:
        assert isinstance(buffer, Symbol)
        self.steps.append(Release(buffer))
        self.disown(buffer)

    @contextmanager
    def scratch(self, element: Type, shape: Sequence[Expression], name: str) -> Iterator[Expression]:
        count = known(product(shape))
        assert count is not None
        yield self.builder.local(element, count + self.target.lanes(element.size), name)

    def recorded(self, emit: Callable[[], object]) -> tuple[Step, ...]:
        """The steps that a function adds, taken out of the program."""
        outer, self.steps = self.steps, []
        emit()
        steps, self.steps = tuple(self.steps), outer
        return steps

    @contextmanager
    def only_if(self, condition: Expression) -> Iterator[None]:
        first = len(self.steps)
        yield
        self.steps[first:] = [Branch(condition, tuple(self.steps[first:]), ())]

    @contextmanager
    def launch(self, name: str, blocks: Value, threads: int) -> Iterator[None]:
        """The block is a kernel's body. It must cope with fewer blocks than it asks for.

        The words that it sets are set once it is launched.
        """
        first = len(self.steps)

        def define(body: Block) -> None:
            body = with_aligned_vectors(vectorize_block(body), self.aligned)
            parameters, label = tuple(free_symbols(body)), f"{name}{len(self.kernels) + 1}"
            self.kernels.append(Function(label, parameters, VOID, body, exported=True, distinct=True, threads=threads))
            self.steps.append(Launch(self.kernels[-1], minimum(as_index(blocks), device.MOST_BLOCKS)))
            self.steps[first:] = sorted(self.steps[first:], key=lambda step: isinstance(step, SetWord))

        with self.builder.capture(define):
            yield

    @contextmanager
    def each(self, name: str, count: Expression) -> Iterator[Expression]:
        """A kernel whose body runs once for each place up to `count`, in a thread of its own."""
        first, stride = device.BLOCK * ELEMENT_THREADS + device.THREAD, device.BLOCKS * ELEMENT_THREADS
        with self.launch(name, ceiling_divide(count, ELEMENT_THREADS), ELEMENT_THREADS):
            with self.builder.loop(first, count, stride, "place") as place:
                yield place

    def copy(self, target: Expression, source: Expression, count: Expression) -> None:
        with self.each("copy", count) as place:
            self.builder.store(target, place, source[place])

    def fill(self, data: Expression, count: Expression, value: Value) -> None:
        with self.each("fill", count) as place:
            self.builder.store(data, place, value)
