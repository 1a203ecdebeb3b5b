"""Runs a program on a GPU: gives its symbols their values, allocates, and launches on the caller's stream."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparsa.backends.cpu.runtime import disk_cache
from sparsa.backends.cpu.runtime.counters import COUNTERS
from sparsa.backends.cuda.arrays import Session
from sparsa.backends.cuda.device_cache import address_of, words_of
from sparsa.backends.cuda.dlpack import View, packed_strides
from sparsa.backends.cuda.driver import Device, Launcher
from sparsa.backends.cuda.launcher import Returned, host_function
from sparsa.backends.cuda.program import DeviceModule, parts_in
from sparsa.backends.cuda.writable import HostWords
from sparsa.backends.llvm.nvptx import emit_kernels, to_ptx
from sparsa.backends.llvm.target import Target
from sparsa.compiler.loop.loop_expressions import ONE
from sparsa.compiler.loop.statements import Function, Module
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.pattern_recovery import Held, built_pattern, recover_pattern
from sparsa.compiler.scheduled_program import Program
from sparsa.storage.pattern import Pattern, Stored

_PTX: dict[str, str] = {}
_FITS_EVERY_FLOAT = 65504


def compiled_ptx(module: Module, target: Target) -> str:
    """From memory, from the disk cache, or from LLVM."""
    text = emit_kernels(module, target)
    key = f"{target.cpu} {hashlib.sha256(text.encode()).hexdigest()}"
    if key not in _PTX:
        COUNTERS["compiles" if (code := disk_cache.load(key)) is None else "cache_hits"] += 1
        if code is None:
            disk_cache.store(key, code := to_ptx(text, target).encode())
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

    def __init__(self, program: Program, session: Session) -> None:
        module, device, boundary = program.module, session.device, program.boundary
        assert isinstance(module, DeviceModule)
        self.program, self._session, frame, ptx = program, session, module.frame, compiled_ptx(module, device.target)
        launchers = {
            kernel.name: Launcher(device, device.function(ptx, kernel.name), kernel.threads, _packer(kernel))
            for kernel in module.functions
        }
        given = [module.words[size][0] for _, size in boundary.interface.sizes]
        given += (word for _, operand in program.graph.inputs for word in module.words[operand])
        found = [word for lookup in boundary.lookups for result in lookup.results for word in module.words[result]]
        # The look-ups rely on the conditions that do not concern what they give.
        early = [condition for condition in module.guard if set(found).isdisjoint(parts_in([condition]))]
        self._may_look_up = host_function(given, early) if boundary.lookups else None
        returned: list[Returned] = []
        for pattern in boundary.interface.patterns:
            *rows, level = frame.buffers[pattern].parts[0].levels
            returned += (
                (level.offsets, [rows[0].size + 1 if rows else ONE + 1]),
                (level.coordinates, frame.shape(pattern)),
            )
        returned += ((frame.buffers[output].values, frame.shape(output)) for output in program.graph.outputs)
        self._launch = host_function([*given, *found], module.guard, frame.steps, launchers, returned)

    def run(self, flat: Sequence[Any], patterns: Sequence[Pattern], session: Session | None = None) -> list[Any] | None:
        """Each argument is a number, `HostWords` or an array on the GPU; a tensor takes a place before its values'.

        Each result is an array of the session's, or a `Stored` with one. The default session is the first call's.
        """
        graph, boundary, held, remaining = self.program.graph, self.program.boundary, Held(), iter(patterns)
        session = session or self._session
        for condition in graph.conditions:
            if not condition(flat):
                return None
        words = [flat[place] for place, _ in boundary.interface.sizes]
        for place, operand in graph.inputs:
            value = flat[place + bool(operand.structure)]
            if operand.by_value:
                if (number := _number(value, operand.dtype)) is None:
                    return None
                words.append(number)
            elif isinstance(value, HostWords):
                words += value, len(value), 1
            else:
                view = value if value is None or isinstance(value, View) else session.view(value, operand.name)
                words.append(0 if view is None else view.address)
                if operand.structure is None:
                    assert view is not None
                    words += *view.shape, *view.strides
                else:
                    held[operand] = next(remaining)
                    words += words_of(held[operand], session.device)
        if self._may_look_up:
            if self._may_look_up(session, *words) is None:
                return None
            words += self._look_up(held, session.device)
        if (returned := self._launch(session, *words)) is None:
            return None
        for pattern in boundary.interface.patterns:
            held[pattern] = _fetch_pattern(pattern, returned.pop(0), returned.pop(0), session)
        return [
            (array if len(shape) == 1 else array.reshape(shape))
            if output.structure is None
            else Stored(recover_pattern(output, shape, held, boundary.origins), array)
            for output, (array, shape) in zip(graph.outputs, returned)
        ]

    def _look_up(self, held: Held, device: Device) -> Iterator[int]:
        for lookup in self.program.boundary.lookups:
            source = recover_pattern(lookup.inputs[0], None, held, self.program.boundary.origins)
            for operand, made in zip(lookup.results, lookup.run(Stored(source, None))):
                held[operand,] = made
                if operand.structure is None:
                    yield from (address_of(made, device), *made.shape, *packed_strides(made.shape))
                else:
                    held[operand] = made.pattern
                    yield from (address_of(made.values, device), *words_of(made.pattern, device))


def _fetch_pattern(
    operand: Operand, offsets: tuple[Any, Any], coordinates: tuple[Any, Any], session: Session
) -> Pattern:
    """Every pattern is on the CPU too, and this one, of one sparse level, was built on the device."""
    ends = session.download(replace(session.view(offsets[0], "offsets"), shape=offsets[1]))
    found = session.download(replace(session.view(coordinates[0], "coordinates"), shape=(int(ends[-1]),)))
    return built_pattern(operand, iter([coordinates[1], ends, found]))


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
