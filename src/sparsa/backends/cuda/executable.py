"""Runs a program on a GPU: gives its symbols their values, allocates, and launches on the caller's stream."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sparsa.backends.cpu.executable import Held, built_pattern, pattern_of
from sparsa.backends.cpu.runtime import disk_cache
from sparsa.backends.cpu.runtime.counters import COUNTERS
from sparsa.backends.cuda.arrays import Session
from sparsa.backends.cuda.device_cache import address_of, words_of
from sparsa.backends.cuda.dlpack import View, packed_strides
from sparsa.backends.cuda.driver import Device, Launcher
from sparsa.backends.cuda.gpu_program import Program, parts_in
from sparsa.backends.cuda.launcher import Returned, host_function
from sparsa.backends.cuda.writable import HostWords
from sparsa.backends.llvm.nvptx import emit_kernels, to_ptx
from sparsa.compiler.loop.loop_expressions import Expression
from sparsa.compiler.loop.statements import Function
from sparsa.compiler.notation.expressions import Operand
from sparsa.storage.pattern import Pattern, Stored

_PTX: dict[str, str] = {}
_FITS_EVERY_FLOAT = 65504


class Placed(NamedTuple):
    """A pattern, and its values on a GPU or None for all ones."""

    pattern: Pattern
    values: Any


def compiled_ptx(program: Program) -> str:
    """From memory, from the disk cache, or from LLVM."""
    text = emit_kernels(program.module, program.target)
    key = f"{program.target.cpu} {hashlib.sha256(text.encode()).hexdigest()}"
    if key not in _PTX:
        COUNTERS["compiles" if (code := disk_cache.load(key)) is None else "cache_hits"] += 1
        if code is None:
            disk_cache.store(key, code := to_ptx(text, program.target).encode())
        _PTX[key] = code.decode()
    return _PTX[key]


def _packer(kernel: Function) -> struct.Struct:
    """Each parameter has eight bytes, and starts at the first of them."""
    floats = {32: "f4x", 64: "d"}
    codes = (
        floats[p.type.bits] if p.type.kind == "float" else "Q" if p.type.kind in ("pointer", "uint") else "q"
        for p in kernel.parameters
    )
    return struct.Struct("<" + "".join(codes))


class DeviceExecutable:
    """The caller has matched the arguments' types, formats and layouts. This checks their sizes."""

    def __init__(self, program: Program, device: Device) -> None:
        self.program, ptx, frame, interface = program, compiled_ptx(program), program.frame, program.boundary.interface
        launchers = {
            kernel.name: Launcher(device, device.function(ptx, kernel.name), kernel.threads, _packer(kernel))
            for kernel in program.module.functions
        }
        given = [program.words[size][0] for _, size in interface.sizes]
        given += (word for _, operand in program.graph.inputs for word in program.words[operand])
        found = [word for lookup in program.boundary.lookups for o in lookup.results for word in program.words[o]]
        # The look-ups rely on the conditions that do not concern what they give.
        early = [condition for condition in program.guard if set(found).isdisjoint(parts_in([condition]))]
        self._may_look_up = host_function(given, early) if program.boundary.lookups else None
        returned: list[Returned] = []
        for gradient in interface.patterns:
            level = frame.buffers[gradient].parts[0].levels[0]
            assert isinstance(level.coordinates, Expression)
            returned.append((level.coordinates, (level.size, *frame.shape(gradient))))
        returned += ((frame.buffers[output].values, frame.shape(output)) for output in program.graph.outputs)
        self._launch = host_function([*given, *found], program.guard, frame.steps, launchers, returned)

    def run(self, flat: Sequence[Any], session: Session) -> list[Any] | None:
        """Each argument is a number, a `View` or `HostWords`; a tensor takes two places: its pattern and its values.

        Each result is an array of the session's, or is `Placed`.
        """
        graph, boundary, held = self.program.graph, self.program.boundary, Held()
        for condition in graph.conditions:
            if not condition(flat):
                return None
        words = [flat[place] for place, _ in boundary.interface.sizes]
        for place, operand in graph.inputs:
            value = flat[place]
            if operand.structure is not None:
                held[operand] = value
                words.append(0 if flat[place + 1] is None else flat[place + 1].address)
                words += words_of(value, session.device)
            elif isinstance(value, View):
                words += value.address, *value.shape, *value.strides
            elif isinstance(value, HostWords):
                words += value, len(value), 1
            elif (number := _number(value, operand.dtype)) is None:
                return None
            else:
                words.append(number)
        if self._may_look_up:
            if self._may_look_up(session, *words) is None:
                return None
            words += self._look_up(held, session.device)
        if (returned := self._launch(session, *words)) is None:
            return None
        for gradient in boundary.interface.patterns:
            held[gradient] = _fetch_rows(gradient, *returned.pop(0), session)
        return [
            (array if len(shape) == 1 else array.reshape(shape))
            if output.structure is None
            else Placed(pattern_of(output, shape, held, boundary.origins), array)
            for output, (array, shape) in zip(graph.outputs, returned)
        ]

    def _look_up(self, held: Held, device: Device) -> Iterator[int]:
        for lookup in self.program.boundary.lookups:
            source = pattern_of(lookup.operands[0], None, held, self.program.boundary.origins)
            for operand, made in zip(lookup.results, lookup.run(Stored(source, None))):
                held[operand,] = made
                if operand.structure is None:
                    yield from (address_of(made, device), *made.shape, *packed_strides(made.shape))
                else:
                    held[operand] = made.pattern
                    yield from (address_of(made.values, device), *words_of(made.pattern, device))


def _fetch_rows(gradient: Operand, array: Any, sizes: tuple[int, ...], session: Session) -> Pattern:
    """Every pattern is on the CPU too, and this `row_sparse` one was built on the device."""
    rows = session.download(replace(session.view(array, "rows"), shape=sizes[:1]))
    return built_pattern(gradient, iter([sizes[1:], np.array([0, len(rows)], np.int64), rows]))


def _number(value: Any, dtype: np.dtype[Any]) -> int | float | None:
    """As a kernel takes it; None if an integer does not fit."""
    if dtype.kind in "iu":
        return int(value) if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max else None
    if dtype.kind == "b":
        return bool(value)
    if abs(value) < _FITS_EVERY_FLOAT:
        return float(dtype.type(value))
    with np.errstate(over="ignore"):
        return float(dtype.type(value))
