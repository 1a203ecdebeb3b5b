"""Writes Loop statements in order, with `with` blocks for control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from sparsa.compiler.loop import statements
from sparsa.compiler.loop.loop_expressions import (
    TRUE,
    Constant,
    Expression,
    Lane,
    Operation,
    Symbol,
    Value,
    as_index,
    call,
    cast,
    known,
    offset,
    typed,
)
from sparsa.compiler.loop.statements import Block, Function, Statement, free_symbols
from sparsa.compiler.loop.types import ADDRESS, BOOL, INDEX, VOID, Type

# It is told of each kernel that a program's entry calls, as soon as that is built, so that compiling can begin. It gets
# the functions so far, of which that kernel is the last.
KERNEL_LISTENER = ContextVar[Callable[[Sequence[Function]], None] | None]("kernel_listener", default=None)


class Builder:
    """Builds the functions of one module.

    with builder.function("total", [values, count], FLOAT32):
        total = builder.variable(Constant(FLOAT32, 0))
        with builder.loop(0, count) as position:
            builder.assign(total, total + values[position])
        builder.finish(total)
    """

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self._block: list[Statement] = []
        self._depth = 0  # of the kernels and parallel blocks that are open

    def module(self, data: Sequence[tuple[str, int]] = ()) -> statements.Module:
        return statements.Module(tuple(self.functions.values()), tuple(data))

    def emit(self, *emitted: Statement) -> None:
        self._block.extend(emitted)

    @contextmanager
    def capture(self, receive: Callable[[Block], object]) -> Iterator[None]:
        """Collects the statements of a `with` block, and hands them over in place of emitting them."""
        outer, self._block = self._block, []
        yield
        body, self._block = tuple(self._block), outer
        receive(body)

    @contextmanager
    def function(
        self,
        name: str,
        parameters: Sequence[Symbol],
        result: Type = VOID,
        *,
        exported: bool = False,
        glue: bool = False,
    ) -> Iterator[None]:
        """Defines a function. This may happen in the middle of another one."""

        def define(body: Block) -> None:
            self.functions[name] = Function(name, tuple(parameters), result, body, exported, glue=glue)

        with self.capture(define):
            yield

    @contextmanager
    def kernel(self, name: str) -> Iterator[None]:
        """Moves a block into a function of its own, where no two of the pointers that it uses overlap."""

        def define(body: Block) -> None:
            parameters = tuple(free_symbols(body))
            self.functions[name] = Function(name, parameters, VOID, body, distinct=True)
            self.evaluate(call(name, VOID, *parameters))

        self._depth += 1
        with self.capture(define):
            yield
        self._depth -= 1
        if not self._depth and (listen := KERNEL_LISTENER.get()):
            listen([*self.functions.values()])

    def let(self, value: Value, name: str = "value") -> Expression:
        """Evaluates an expression here, once."""
        value = typed(value, INDEX)
        if isinstance(value, Constant):
            return value
        symbol = Symbol(value.type, name)
        self.emit(statements.Let(symbol, value))
        return symbol

    def variable(self, initial: Value, name: str = "variable") -> Symbol:
        initial = typed(initial, INDEX)
        symbol = Symbol(initial.type, name)
        self.emit(statements.Let(symbol, initial, variable=True))
        return symbol

    def assign(self, variable: Symbol, value: Value) -> None:
        self.emit(statements.Assign(variable, typed(value, variable.type)))

    def local(self, element: Type, count: int, name: str = "local", shared: bool = False) -> Symbol:
        symbol = Symbol(element.pointer, name)
        self.emit(statements.Local(symbol, count, shared))
        return symbol

    def store(self, pointer: Expression, index: Value, value: Value, **manner: bool) -> None:
        self.emit(statements.Store(pointer, as_index(index), typed(value, pointer.type.element), TRUE, **manner))

    def store_vector(self, pointer: Expression, start: Value, vector: Expression) -> None:
        self.emit(statements.Store(pointer, as_index(start), vector, Constant(BOOL.vector(vector.type.lanes), True)))

    def evaluate(self, value: Expression) -> None:
        self.emit(statements.Evaluate(value))

    def copy_bytes(self, target: Expression, source: Expression, count: Value) -> None:
        """Between arrays that do not overlap."""
        self.evaluate(call("memcpy", ADDRESS, cast(target, ADDRESS), cast(source, ADDRESS), as_index(count)))

    def prefetch(self, pointer: Expression, index: Value) -> None:
        """A hint, which cannot fault wherever it points."""
        self.evaluate(Operation(VOID, "prefetch", (offset(pointer, index),)))

    def finish(self, value: Value | None = None) -> None:
        """Returns from the function."""
        self.emit(statements.Return(None if value is None else typed(value, INDEX)))

    def leave(self, condition: Expression = TRUE) -> None:
        """Breaks out of the innermost loop."""
        with self.when(condition):
            self.emit(statements.Break())

    @contextmanager
    def when(self, condition: Expression) -> Iterator[bool]:
        """Gives False if the block can never run, so that building it may be skipped."""

        def receive(body: Block) -> None:
            if isinstance(condition, Constant):
                self.emit(*(body if condition.value else ()))
            elif body:
                self.emit(statements.If(condition, body))

        with self.capture(receive):
            yield not isinstance(condition, Constant) or bool(condition.value)

    def branch(self, condition: Expression, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        """An if with an else. A side that cannot run is not built."""
        if isinstance(condition, Constant):
            (then if condition.value else otherwise)()
            return
        with self.capture(lambda body: self.emit(statements.If(condition, body))):
            then()
        first = self._block.pop()
        assert isinstance(first, statements.If)
        with self.capture(lambda body: self.emit(replace(first, otherwise=body))):
            otherwise()

    @contextmanager
    def loop(self, start: Value, stop: Value, step: Value = 1, name: str = "counter") -> Iterator[Expression]:
        """Counts upward. The bounds are evaluated once."""
        first, last = as_index(start), as_index(stop)
        counter = Symbol(INDEX, name)

        def receive(body: Block) -> None:
            length = known(last - first)
            if body and (length is None or length > 0):
                self.emit(statements.For(counter, first, last, as_index(step), body))

        with self.capture(receive):
            yield counter

    @contextmanager
    def repeat(self, condition: Expression = TRUE) -> Iterator[None]:
        """A while loop."""
        with self.capture(lambda body: self.emit(statements.While(condition, body))):
            yield

    @contextmanager
    def lanes(self, width: int, start: Value = 0, stop: Value | None = None) -> Iterator[Expression]:
        """One vector's worth of independent iterations. At least one of them must be in range."""
        counter = Lane(INDEX, "lane", width)
        bounds = as_index(start), as_index(width if stop is None else stop)
        with self.capture(lambda body: self.emit(statements.Lanes(counter, width, *bounds, body))):
            yield counter

    @contextmanager
    def parallel(self, count: Value) -> Iterator[Expression]:
        """Independent tasks. They see the outer variables as constants."""
        task = Symbol(INDEX, "task")
        self._depth += 1
        with self.capture(lambda body: self.emit(statements.Parallel(task, as_index(count), body))):
            yield task
        self._depth -= 1

    def first_where(self, start: Value, stop: Value, reached: Callable[[Expression], Expression]) -> Expression:
        """Binary search: the first index from which on `reached` holds, or else `stop`.

        It has no branch on what it finds, since half of those would be mispredicted.
        """
        low = self.variable(start, "low")
        length = self.variable(stop - low, "length")
        with self.repeat(length > 0):
            beyond = self.let(low + ((length + 1) >> 1), "beyond")
            is_reached = reached(self.let(beyond - 1, "middle"))
            self.assign(low, Operation(INDEX, "unpredictable_select", (is_reached, low, beyond)))
            self.assign(length, length >> 1)
        return self.let(low, "found")
