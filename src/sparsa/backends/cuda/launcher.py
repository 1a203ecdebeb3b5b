"""Writes a program's guard and steps as Python functions. Interpreting them would outlast most kernels.

The text holds only generated names and integers. Every other object comes through the functions' globals.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from sparsa.backends.cpu.runtime.failures import STATUS_WORDS, raise_failure
from sparsa.backends.cuda import launch_frame
from sparsa.backends.cuda.arrays import Session
from sparsa.backends.cuda.dlpack import View
from sparsa.backends.cuda.driver import Array, Launcher
from sparsa.compiler.loop import statements
from sparsa.compiler.loop.loop_expressions import Call, Constant, Expression, Global, Load, Operation, Sum, Symbol
from sparsa.compiler.loop.types import dtype_of

_OPERATIONS = {
    **{"multiply": "{} * {}", "divide": "divide({}, {})", "shift_left": "{} << {}"},
    **{"minimum": "{0} if {0} < {1} else {1}", "maximum": "{0} if {0} > {1} else {1}"},
    **{"less": "{} < {}", "less_equal": "{} <= {}", "equal": "{} == {}", "not_equal": "{} != {}"},
    **{"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "select": "{1} if {0} else {2}"},
    "cast": "{}",  # to an index or a pointer, which are both Python's integers
}


class Run:
    """What one call's steps ask of its session. It keeps each buffer alive, by its address, until that is released."""

    def __init__(self, session: Session) -> None:
        self.session, self.stream = session, session.stream
        self._buffers: dict[int, tuple[Any, int]] = {}

    def allocate(self, count: int, dtype: np.dtype[Any]) -> int:
        if not count:  # an empty array would have no address of its own
            return 0
        array, address = self.session.empty(count, dtype)
        self._buffers[address] = array, count
        return address

    def release(self, address: int) -> None:
        self._buffers.pop(address, None)

    def release_all(self) -> None:
        self._buffers.clear()

    def memcpy(self, target: int, source: int, size: int) -> None:
        self.session.device.copy(target, source, size, self.stream)

    def download(self, address: int, dtype: np.dtype[Any], count: int) -> Array:
        return self.session.download(View(address, dtype, (count,), (1,), None))

    def fail(self, *words: int) -> None:
        raise_failure(struct.pack(f"{STATUS_WORDS}q", 0, *words, *[0] * (STATUS_WORDS - 1 - len(words))))

    def take(self, address: int, dtype: np.dtype[Any], count: int) -> Any:
        """A result's flat array. It is a copy, unless it is the whole of a buffer that no other result has."""
        array, length = self._buffers.get(address, (None, -1))
        if length == count:
            self._buffers[address] = array, -1
            return array
        array, copy = self.session.empty(count, dtype)
        self.memcpy(copy, address, count * dtype.itemsize)
        return array


def host_function(
    given: Sequence[Symbol],
    guard: Iterable[Expression],
    steps: Sequence[Any] = (),
    launchers: Mapping[str, Launcher] | None = None,
    returned: Sequence[Sequence[Expression]] = (),
) -> Callable[..., list[tuple[int, ...]] | None]:
    """It takes a `Run`, what it calls back, and the values of the `given` symbols. None declines them."""
    writer = _Writer(launchers or {})
    with writer.block(f"def steps(run, call_back, {', '.join(map(writer.name, given))})"):
        for condition in guard:
            writer.write(f"if not {writer.value(condition)}: return None")
        writer.steps(steps)
        writer.write(f"return [{', '.join(f'({writer.values(words)})' for words in returned)}]")
    exec(compile("\n".join(writer.lines), "<launches>", "exec"), writer.objects)
    return writer.objects["steps"]  # type: ignore[no-any-return]


class _Writer:
    def __init__(self, launchers: Mapping[str, Launcher]) -> None:
        self.lines: list[str] = []
        self.objects: dict[str, Any] = {"divide": _divide}
        self._launchers, self._depth = launchers, 0
        self._names: dict[Expression, str] = {}

    def write(self, line: str) -> None:
        self.lines.append(" " * self._depth + line)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.write(f"{header}:")
        self._depth += 1
        self.write("pass")
        yield
        self._depth -= 1

    def name(self, symbol: Expression) -> str:
        return self._names.setdefault(symbol, f"word{len(self._names)}")

    def _object(self, value: object) -> str:
        self.objects[name := f"object{len(self.objects)}"] = value
        return name

    def values(self, expressions: Iterable[Expression]) -> str:
        return "".join(f"{self.value(expression)}, " for expression in expressions)

    def value(self, expression: Expression) -> str:
        """Of a size, an address or a condition. Each part has a line of its own, since Python limits nesting."""
        match expression:
            case Symbol():
                return self.name(expression)
            case Constant(_, int(number)):
                return f"({number:d})"
            case Sum(_, terms, offset):
                text = " + ".join([*(f"{weight:d} * {self.value(term)}" for term, weight in terms), f"{offset:d}"])
            case Operation(type, "offset", (pointer, index)):
                text = f"{self.value(pointer)} + {type.element.size:d} * {self.value(index)}"
            case Operation(_, name, operands):
                text = _OPERATIONS[name].format(*map(self.value, operands))
            case Load(type, pointer, index, mask):
                address = f"{self.value(pointer)} + {type.size:d} * {self.value(index)}"
                text = f"run.download({address}, {self._object(dtype_of(type))}, 1).item() if {self.value(mask)} else 0"
            case Call(type, Global(_, "allocate"), (count,)):
                text = f"run.allocate({self.value(count)}, {self._object(dtype_of(type.element))})"
            case Call(_, Global(_, name), arguments):
                text = f"run.{name}({self.values(arguments)})"
            case _:
                raise AssertionError(expression)
        self.write(f"{(part := f'part{len(self.lines)}')} = {text}")
        return part

    def steps(self, steps: Sequence[Any]) -> None:
        write, name, value = self.write, self.name, self.value
        for step in steps:
            match step:
                case launch_frame.Launch(kernel, blocks):
                    count, launch = value(blocks), self._object(self._launchers[kernel.name].launch)
                    write(f"if {count} > 0: {launch}({count}, run.stream, {self.values(kernel.parameters)})")
                case launch_frame.GetWord(word, array, place):
                    write(f"{name(word)} = {name(array)}.item({place:d})")
                case launch_frame.SetWord(array, place, new):
                    write(f"{name(array)}[{place:d}] = {value(new)}")
                case launch_frame.CallBack(number, given, words):
                    write(f"[{self.values(words)}] = call_back({number:d}, {self.values(given)})")
                case statements.Let(symbol, new) | statements.Assign(symbol, new):
                    write(f"{name(symbol)} = {value(new)}")
                case statements.Evaluate(call):
                    value(call)
                case statements.If(condition, body, otherwise):
                    with self.block(f"if {value(condition)}"):
                        self.steps(body)
                    with self.block("else"):
                        self.steps(otherwise)
                case statements.For(counter, start, stop, stride, body):
                    with self.block(f"for {name(counter)} in range({self.values((start, stop, stride))})"):
                        self.steps(body)
                case statements.While(condition, body):
                    with self.block("while True"):
                        write(f"if not {value(condition)}: break")
                        self.steps(body)
                case statements.Break():
                    write("break")
                case statements.Return():
                    write("return None")
                case _:
                    raise AssertionError(step)


def _divide(dividend: int, divisor: int) -> int:
    """Towards zero, as in a kernel."""
    return dividend // divisor if (dividend < 0) == (divisor < 0) else -(-dividend // divisor)
