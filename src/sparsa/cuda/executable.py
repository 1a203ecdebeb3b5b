"""Runs a program on a GPU: gives its symbols their values, allocates, and launches on the caller's stream."""

from __future__ import annotations

import hashlib
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa.codegen.nvptx import emit_kernels, to_ptx
from sparsa.cuda import frame
from sparsa.cuda.arrays import Session
from sparsa.cuda.dlpack import View, packed_strides
from sparsa.cuda.driver import Array, Device
from sparsa.cuda.program import Program
from sparsa.cuda.residence import address_of, words_of
from sparsa.cuda.writable import HostWords
from sparsa.driver.executable import Held, built_pattern, pattern_of
from sparsa.loop.expressions import Constant, Expression, Operation, Sum, Symbol
from sparsa.loop.statements import Function
from sparsa.loop.types import dtype_of
from sparsa.notation.expressions import Operand
from sparsa.runtime import cache
from sparsa.runtime.counters import COUNTERS
from sparsa.runtime.failures import BROKEN_BOUND, STATUS_WORDS, raise_failure
from sparsa.storage.pattern import Pattern, Stored

Values = dict[Expression, Any]
_PTX: dict[str, str] = {}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{"multiply": operator.mul, "minimum": min, "maximum": max, "shift_left": operator.lshift},
    **{"less": operator.lt, "less_equal": operator.le, "equal": operator.eq, "and": operator.and_},
    "divide": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "select": lambda condition, first, second: first if condition else second,
}


class Placed(NamedTuple):
    """A pattern, and its values on a GPU or None for all ones."""

    pattern: Pattern
    values: Any


def compiled_ptx(program: Program) -> str:
    """From memory, from the disk cache, or from LLVM."""
    text = emit_kernels(program.module, program.target)
    key = f"{program.target.cpu} {hashlib.sha256(text.encode()).hexdigest()}"
    if key not in _PTX:
        COUNTERS["compiles" if (code := cache.load(key)) is None else "cache_hits"] += 1
        if code is None:
            cache.store(key, code := to_ptx(text, program.target).encode())
        _PTX[key] = code.decode()
    return _PTX[key]


def evaluate(expression: Expression, values: Values) -> Any:
    """Sizes, and conditions on them."""
    if isinstance(expression, Symbol):
        return values[expression]
    if isinstance(expression, Sum):
        return expression.offset + sum(weight * evaluate(term, values) for term, weight in expression.terms)
    if isinstance(expression, Constant):
        return expression.value
    assert isinstance(expression, Operation)
    return _OPERATIONS[expression.name](*[evaluate(operand, values) for operand in expression.operands])


def _packer(kernel: Function) -> struct.Struct:
    codes = (
        "Q"
        if p.type.kind in ("pointer", "uint")
        else {32: "f4x", 64: "d"}[p.type.bits]
        if p.type.kind == "float"
        else "q"
        for p in kernel.parameters
    )
    return struct.Struct("<" + "".join(codes))


class DeviceExecutable:
    """The caller has matched the arguments' types, formats and layouts. This checks their sizes."""

    def __init__(self, program: Program, device: Device) -> None:
        self.program = program
        ptx, kernels = compiled_ptx(self.program), self.program.module.functions
        self._functions = {kernel.name: (device.function(ptx, kernel.name), _packer(kernel)) for kernel in kernels}

    def run(self, flat: Sequence[Any], session: Session) -> list[Any] | None:
        """Each argument is a number, a `View` or `HostWords`; a tensor takes two places: its pattern and its values.

        Each result is an array of the session's, or is `Placed`.
        """
        program, held, values = self.program, Held(), Values()
        if not all(condition(flat) for condition in program.graph.conditions):
            return None
        for place, size in program.boundary.interface.sizes:
            values[program.words[size][0]] = flat[place]
        for place, operand in program.graph.inputs:
            if operand.structure is not None:
                held[operand] = flat[place]
                address = 0 if flat[place + 1] is None else flat[place + 1].address
                words = [address, *words_of(flat[place], session.device)]
            elif isinstance(flat[place], HostWords):
                words = [flat[place], len(flat[place]), 1]
            elif not operand.by_value:
                words = [flat[place].address, *flat[place].shape, *flat[place].strides]
            elif (words := _number(flat[place], operand.dtype)) is None:  # type: ignore[assignment]
                return None
            values.update(zip(program.words[operand], words))
        if not self._holds(values, is_complete=False):
            return None
        self._look_up(held, values, session.device)
        if not self._holds(values, is_complete=True):
            return None
        arrays: dict[Expression, Any] = {}
        self._run(program.frame.steps, values, arrays, session)
        for root in program.boundary.interface.patterns:
            held[root] = self._fetch_rows(root, values, session)
        return [self._result(output, held, values, arrays, session) for output in program.graph.outputs]

    def _holds(self, values: Values, is_complete: bool) -> bool:
        """Before the look-ups, which rely on the rest, conditions on what they give are passed over."""
        if not (is_complete or self.program.boundary.lookups):
            return True
        for condition in self.program.guard:
            try:
                if not evaluate(condition, values):
                    return False
            except KeyError:
                if is_complete:
                    raise
        return True

    def _look_up(self, held: Held, values: Values, device: Device) -> None:
        for lookup in self.program.boundary.lookups:
            source = pattern_of(lookup.operands[0], None, held, self.program.boundary.origins)
            for operand, made in zip(lookup.results, lookup.run(Stored(source, None))):
                held[operand,] = made
                if operand.structure is None:
                    words = [address_of(made, device), *made.shape, *packed_strides(made.shape)]
                else:
                    held[operand] = made.pattern
                    words = [address_of(made.values, device), *words_of(made.pattern, device)]
                values.update(zip(self.program.words[operand], words))

    def _run(
        self, steps: Sequence[frame.Step], values: Values, arrays: dict[Expression, Any], session: Session
    ) -> None:
        for step in steps:
            match step:
                case frame.Launch(kernel, blocks):
                    if (count := evaluate(blocks, values)) > 0:
                        function, packer = self._functions[kernel.name]
                        parameters = packer.pack(*[values[parameter] for parameter in kernel.parameters])
                        session.device.launch(function, count, kernel.threads, session.stream, parameters)
                case frame.Allocate(pointer, count):
                    arrays[pointer], values[pointer] = session.empty(
                        evaluate(count, values), dtype_of(pointer.type.element)
                    )
                case frame.Release(pointer):
                    del arrays[pointer]
                case frame.Branch(condition, first, second):
                    self._run(first if evaluate(condition, values) else second, values, arrays, session)
                case frame.Passes(counter, condition, body):
                    values[counter] = 0
                    while evaluate(condition, values):
                        self._run(body, values, arrays, session)
                        values[counter] += 1
                case frame.Check(status, report):
                    if _download(status, 1, values, session)[0] != frame.SOUND:
                        self._run(report, values, arrays, session)
                        raise_failure(_download(status, STATUS_WORDS, values, session).tobytes())
                case frame.Fetch(word, pointer, place):
                    values[word] = _download(pointer, place + 1, values, session).item(place)
                case frame.GetWord(word, array, place):
                    values[word] = values[array].item(place)
                case frame.SetWord(array, place, value):
                    values[array][place] = evaluate(value, values)
                case frame.Bound(extent, bound) if (length := evaluate(extent, values)) > bound:
                    raise_failure(
                        np.array([0, BROKEN_BOUND, length, bound, *[0] * STATUS_WORDS])[:STATUS_WORDS].tobytes()
                    )

    def _fetch_rows(self, gradient: Operand, values: Values, session: Session) -> Pattern:
        """Every pattern is on the CPU too, and this `row_sparse` one was built on the device."""
        level = self.program.frame.buffers[gradient].parts[0].levels[0]
        shape = tuple(evaluate(size, values) for size in self.program.frame.shape(gradient))
        rows = _download(level.coordinates, evaluate(level.size, values), values, session)
        return built_pattern(gradient, iter([shape, np.array([0, len(rows)], np.int64), rows]))

    def _result(
        self, output: Operand, held: Held, values: Values, arrays: Mapping[Expression, Any], session: Session
    ) -> Any:
        program = self.program
        data, shape = (
            program.frame.buffers[output].values,
            tuple(evaluate(size, values) for size in program.frame.shape(output)),
        )
        array = None if data is None else arrays[data]
        if output.structure is None:
            return arrays[program.frame.buffers[output].data].reshape(shape)
        return Placed(pattern_of(output, shape, held, program.boundary.origins), array)


def _download(pointer: Expression, count: int, values: Values, session: Session) -> Array:
    return session.download(View(values[pointer], dtype_of(pointer.type.element), (count,), (1,), None))


def _number(value: Any, dtype: np.dtype[Any]) -> list[Any] | None:
    """As a kernel takes it; None if an integer does not fit."""
    if dtype.kind in "iu":
        return [int(value)] if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max else None
    with np.errstate(over="ignore"):
        return [bool(value) if dtype.kind == "b" else float(dtype.type(value))]
