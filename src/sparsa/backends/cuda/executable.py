"""Runs a program on a GPU: gives its symbols their values, allocates, and launches on the caller's stream."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sparsa.backends.cpu.runtime import disk_cache
from sparsa.backends.cpu.runtime.counters import COUNTERS
from sparsa.backends.cuda.arrays import Session
from sparsa.backends.cuda.device_cache import address_of, words_of
from sparsa.backends.cuda.dlpack import View, packed_strides
from sparsa.backends.cuda.driver import Device, Launcher
from sparsa.backends.cuda.launcher import Run, host_function
from sparsa.backends.cuda.program import DeviceModule, parts_in, pattern_words
from sparsa.backends.cuda.writable import HostWords
from sparsa.backends.llvm.nvptx import emit_kernels, to_ptx
from sparsa.backends.llvm.target import Target
from sparsa.compiler.graph.callbacks import Adopt, HostCallback
from sparsa.compiler.loop.loop_expressions import NULL
from sparsa.compiler.loop.statements import Function, Module
from sparsa.compiler.notation.expressions import INDEX_DTYPE, Operand
from sparsa.compiler.pattern_recovery import Held, built_pattern, recover_pattern
from sparsa.compiler.schedule.space import part_format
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
        returned = [pattern_words(frame, pattern) for pattern in boundary.interface.patterns]
        for output in program.graph.outputs:
            values = frame.buffers[output].values
            returned.append([NULL if values is None else values, frame.value_count(output), *frame.shape(output)])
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
            if operand.by_value and operand.dtype.kind == "c":
                words += (_number(part, np.finfo(operand.dtype).dtype) for part in (value.real, value.imag))
            elif operand.by_value:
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
        run = Run(session)
        if self._may_look_up:
            if self._may_look_up(run, None, *words) is None:
                return None
            for lookup in boundary.lookups:
                words += self._run_in_python(lookup, [None], held, session.device)
        try:
            return self._results(run, words, held)
        finally:
            run.release_all()  # now, though a traceback may keep it

    def _results(self, run: Run, words: Sequence[Any], held: Held) -> list[Any] | None:
        boundary, results = self.program.boundary, list[Any]()

        def call_back(number: int, *given: int) -> list[int]:
            node, remaining = boundary.callbacks[number], iter(given)
            if isinstance(node, Adopt):
                held[node.inputs[0]] = _fetch_pattern(node.inputs[0], remaining, run)
                return []
            shapes = [tuple(next(remaining) for _ in operand.shape) for operand in node.inputs]
            return [*self._run_in_python(node, shapes, held, run.session.device)]

        if (returned := self._launch(run, call_back, *words)) is None:
            return None
        for pattern in boundary.interface.patterns:
            held[pattern] = _fetch_pattern(pattern, iter(returned.pop(0)), run)
        for output, (address, count, *shape) in zip(self.program.graph.outputs, returned):
            array = run.take(address, output.dtype, count) if output.has_values else None
            if output.structure is not None:
                results.append(Stored(recover_pattern(output, tuple(shape), held, boundary.origins), array))
            else:
                results.append(array if array is None or len(shape) == 1 else array.reshape(tuple(shape)))
        return results

    def _run_in_python(
        self, node: HostCallback, shapes: Sequence[tuple[int, ...] | None], held: Held, device: Device
    ) -> Iterator[int]:
        """Gives the words of its results, which `held` keeps on the GPU."""
        origins = self.program.boundary.origins
        given = (Stored(recover_pattern(*pair, held, origins), None) for pair in zip(node.inputs, shapes))
        for operand, made in zip(node.results, node.run(*given)):
            held[operand,] = made
            if operand.structure is None:
                yield from (address_of(made, device), *made.shape, *packed_strides(made.shape))
            else:
                held[operand] = made.pattern
                yield from (address_of(made.values, device), *words_of(made.pattern, device))


def _fetch_pattern(operand: Operand, words: Iterator[int], run: Run) -> Pattern:
    """Every pattern is on the CPU too, and this one was built on the device. The words are its `pattern_words`."""
    pieces: list[Any] = [tuple(next(words) for _ in operand.shape)]
    parents = 1
    for level in part_format(operand, 0).levels:
        size, offsets, coordinates = next(words), next(words), next(words)
        if level.stores_coordinates:
            pieces.append(None if level.is_single else run.download(offsets, INDEX_DTYPE, parents + 1))
            pieces.append(run.download(coordinates, level.index_dtype, size) if coordinates or not size else None)
        parents = size
    return built_pattern(operand, iter(pieces))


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
