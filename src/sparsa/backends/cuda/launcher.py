"""Writes a program's guard and steps as Python functions. Interpreting them would outlast most kernels.

The text holds only generated names and integers. Every other object comes through the functions' globals.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from sparsa.backends.cpu.runtime.failures import BROKEN_BOUND, STATUS_WORDS, raise_failure
from sparsa.backends.cuda import launch_frame
from sparsa.backends.cuda.arrays import Session
from sparsa.backends.cuda.dlpack import View
from sparsa.backends.cuda.driver import Array, Launcher
from sparsa.compiler.loop.loop_expressions import Constant, Expression, Operation, Sum, Symbol
from sparsa.compiler.loop.types import dtype_of

_OPERATIONS = {
    **{"multiply": "{} * {}", "divide": "divide({}, {})", "shift_left": "{} << {}"},
    **{"minimum": "{0} if {0} < {1} else {1}", "maximum": "{0} if {0} > {1} else {1}"},
    **{"less": "{} < {}", "less_equal": "{} <= {}", "equal": "{} == {}", "and": "{} & {}"},
    "select": "{1} if {0} else {2}",
}

# An allocated buffer or None, and sizes that go with it.
Returned = tuple[Expression | None, Sequence[Expression]]


def host_function(
    given: Sequence[Symbol],
    guard: Iterable[Expression],
    steps: Sequence[launch_frame.Step] = (),
    launchers: Mapping[str, Launcher] | None = None,
    returned: Sequence[Returned] = (),
) -> Callable[..., list[tuple[Any, tuple[int, ...]]] | None]:
    """It takes a session and the values of the `given` symbols, and gives None unless the guard holds."""
    writer = _Writer(launchers or {})
    with writer.block(f"def run(session, {', '.join(map(writer.name, given))})"):
        for condition in guard:
            writer.write(f"if not {writer.value(condition)}: return None")
        writer.steps(steps)
        pairs = [
            f"({'None' if buffer is None else writer.array(buffer)}, ({''.join(f'{writer.value(s)},' for s in sizes)}))"
            for buffer, sizes in returned
        ]
        writer.write(f"return [{', '.join(pairs)}]")
    exec(compile("\n".join(writer.lines), "<launches>", "exec"), writer.objects)
    return writer.objects["run"]  # type: ignore[no-any-return]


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

    def array(self, pointer: Expression) -> str:
        """The name of what keeps a buffer alive."""
        return f"array_of_{self.name(pointer)}"

    def _object(self, value: object) -> str:
        self.objects[name := f"object{len(self.objects)}"] = value
        return name

    def value(self, expression: Expression) -> str:
        """Of a size, or a condition on sizes. Each part has a line of its own, since Python limits nesting."""
        if isinstance(expression, Symbol):
            return self.name(expression)
        if isinstance(expression, Constant):
            assert isinstance(expression.value, int)
            return f"({expression.value:d})"
        if isinstance(expression, Sum):
            terms = [f"{weight:d} * {self.value(term)}" for term, weight in expression.terms]
            text = " + ".join([*terms, f"{expression.offset:d}"])
        else:
            assert isinstance(expression, Operation)
            text = _OPERATIONS[expression.name].format(*map(self.value, expression.operands))
        self.write(f"{(name := f'part{len(self.lines)}')} = {text}")
        return name

    def _downloaded(self, pointer: Expression, count: int) -> str:
        dtype = self._object(dtype_of(pointer.type.element))
        return f"{self._object(_download)}(session, {self.name(pointer)}, {dtype}, {count:d})"

    def steps(self, steps: Sequence[launch_frame.Step]) -> None:
        write, name, value = self.write, self.name, self.value
        for step in steps:
            match step:
                case launch_frame.Launch(kernel, blocks):
                    count, launch = value(blocks), self._object(self._launchers[kernel.name].launch)
                    write(
                        f"if {count} > 0: {launch}({count}, session.stream, {', '.join(map(name, kernel.parameters))})"
                    )
                case launch_frame.Allocate(pointer, elements):
                    dtype = self._object(dtype_of(pointer.type.element))
                    write(f"{self.array(pointer)}, {name(pointer)} = session.empty({value(elements)}, {dtype})")
                case launch_frame.Release(pointer):
                    write(f"del {self.array(pointer)}")
                case launch_frame.Branch(condition, first, second):
                    with self.block(f"if {value(condition)}"):
                        self.steps(first)
                    with self.block("else"):
                        self.steps(second)
                case launch_frame.Passes(counter, condition, body):
                    write(f"{name(counter)} = 0")
                    with self.block("while True"):
                        write(f"if not {value(condition)}: break")
                        self.steps(body)
                        write(f"{name(counter)} += 1")
                case launch_frame.Check(status, report):
                    with self.block(f"if {self._downloaded(status, 1)}[0] != {launch_frame.SOUND}"):
                        self.steps(report)
                        write(f"{self._object(raise_failure)}({self._downloaded(status, STATUS_WORDS)}.tobytes())")
                case launch_frame.Fetch(word, pointer, place):
                    write(f"{name(word)} = {self._downloaded(pointer, place + 1)}.item({place:d})")
                case launch_frame.GetWord(word, array, place):
                    write(f"{name(word)} = {name(array)}.item({place:d})")
                case launch_frame.SetWord(array, place, new):
                    write(f"{name(array)}[{place:d}] = {value(new)}")
                case launch_frame.Bound(extent, bound):
                    write(f"{self._object(_check_bound)}({value(extent)}, {bound:d})")


def _divide(dividend: int, divisor: int) -> int:
    """Towards zero, as in a kernel."""
    return dividend // divisor if (dividend < 0) == (divisor < 0) else -(-dividend // divisor)


def _download(session: Session, address: int, dtype: np.dtype[Any], count: int) -> Array:
    return session.download(View(address, dtype, (count,), (1,), None))


def _check_bound(length: int, bound: int) -> None:
    if length > bound:
        raise_failure(np.array([0, BROKEN_BOUND, length, bound, *[0] * STATUS_WORDS])[:STATUS_WORDS].tobytes())
