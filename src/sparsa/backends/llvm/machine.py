"""Finds targets, and runs LLVM on Loop modules."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import replace
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from sparsa import heuristics
from sparsa.backends.llvm import arm, x86
from sparsa.backends.llvm.llvm_lock import using_llvm
from sparsa.backends.llvm.module import emit_module
from sparsa.backends.llvm.target import Target
from sparsa.compiler.loop.loop_verifier import verify
from sparsa.compiler.loop.outline import outline
from sparsa.compiler.loop.statements import Module
from sparsa.compiler.loop.vectorize import vectorize
from sparsa.errors import CompilerError, SparsaValueError
from sparsa.system import processors
from sparsa.system.object_formats import addressing, architecture_of, likely_triple, system_of, triple_for

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

_FAMILIES = {"x86_64": x86, "aarch64": arm}
_CACHE_FIELDS = {1: "nearest_cache_bytes", 2: "cache_bytes", 3: "shared_cache_bytes"}


@functools.cache
def host_target() -> Target:
    with using_llvm():
        process, features, cpu = llvm.get_process_triple(), llvm.get_host_cpu_features(), llvm.get_host_cpu_name()
        triple = triple_for(architecture := architecture_of(process), system_of(process))
        if (family := _FAMILIES[architecture]) is arm:
            features.update(processors.arm_features())
        flattened = features.flatten()
    enabled = frozenset(name for name, present in features.items() if present)
    target: Target = family.describe(triple, cpu, flattened, enabled)
    # A cache that the system does not report keeps the size that is usual for the family.
    sizes: dict[str, Any] = {
        _CACHE_FIELDS[level]: min(size, heuristics.MOST_CACHE_BYTES[level - 1])
        for level, size in processors.cache_bytes().items()
        if level in _CACHE_FIELDS
    }
    return replace(target, **sizes)


def find_target(cpu: str | None) -> Target:
    """The host, or a processor by its LLVM name."""
    if cpu is None:
        return host_target()
    for architecture, family in _FAMILIES.items():
        if cpu in family.PROCESSORS:
            triple = likely_triple(architecture, cpu, host_target().triple)
            target: Target = family.describe(triple, cpu, "", family.PROCESSORS[cpu])
            return target
    raise SparsaValueError(f"unknown target {cpu!r}; the targets are {', '.join([*x86.PROCESSORS, *arm.PROCESSORS])}")


def create_machine(target: Target, level: int = 2) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=level, **addressing(target.triple)
    )


shared_machine = functools.cache(create_machine)


_IDLE_MACHINES: dict[tuple[Target, int], list[Any]] = {}  # one serves one compilation at a time


def lowered(module: Module) -> Module:
    module = outline(vectorize(module))
    verify(module)
    return module


def emitted(module: Module, target: Target) -> str:
    return emit_module(lowered(module), target)


def _unlocked(name: str) -> Any:
    """A function of llvmlite's library, without the lock that would make all threads take turns at it."""
    function = getattr(ffi.lib, name)
    return getattr(function, "_cfn", function)


def _parse(text: str, target: Target, machine: Any) -> Any:
    parsed = llvm.parse_assembly(text, llvm.create_context())
    parsed.triple, parsed.data_layout = target.triple, str(machine.target_data)
    parsed.verify()
    return parsed


def _run_passes(parsed: Any, machine: Any) -> None:
    # Schedules decide what is unrolled and vectorized. LLVM's own guesses cost compile time and undo tiles.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    _unlocked("LLVMPY_RunNewModulePassManager")(passes := builder.getModulePassManager(), parsed, builder)
    llvm.NewPassManager._dispose(passes)  # which its own `close` forgets, leaking 46 KiB
    passes.detach()


def optimize(text: str, target: Target) -> Any:
    parsed = _parse(text, target, machine := shared_machine(target))
    _run_passes(parsed, machine)
    return parsed


def to_llvm(module: Module, target: Target) -> str:
    text = emitted(module, target)
    with using_llvm():
        return str(optimize(text, target))


def to_assembly(module: Module, target: Target) -> str:
    text = emitted(module, target)
    with using_llvm():
        return str(shared_machine(target).emit_assembly(optimize(text, target)))


def to_object(module: Module, target: Target) -> bytes:
    return compile_text(emitted(module, target), target)


def compile_text(text: str, target: Target) -> bytes:
    return _compile(text, target, level=2, runs_passes=True)


def compile_glue(text: str, target: Target) -> bytes:
    """For functions that no pass is to change, but whose registers are worth allocating well."""
    return _compile(text, target, level=2, runs_passes=False)


def compile_lightly(text: str, target: Target) -> bytes:
    """In a tenth of the time. The code is several times slower, and computes the same bits."""
    return _compile(text, target, level=0, runs_passes=False)


def _compile(text: str, target: Target, level: int, runs_passes: bool) -> bytes:
    """Object code that can be loaded.

    The loader reserves all its memory at once, and aborts the process if that runs out. On x86 it forgets the table
    entry of each external function that is called. It does reserve a section's alignment beyond the section's size,
    so one strictly aligned byte makes room for 256 such functions. It then reserves as much for each further section.
    """
    room = "\n@sparsa_room = global i8 0, align 2048\n"
    for number in range(text.count("declare ") // 128):
        room += f'@sparsa_room{number} = global i8 1, section "__DATA,room{number}"\n'
    with using_llvm():
        idle = _IDLE_MACHINES.setdefault((target, level), [])
        try:
            machine = idle.pop()
        except IndexError:
            machine = create_machine(target, level)
        with _parse(text + room, target, machine) as parsed:
            if runs_passes:
                _run_passes(parsed, machine)
            code = _emit_object(parsed, machine)
        del parsed  # its context goes too, which a signal must not cut short either
        idle.append(machine)
        return code


def _emit_object(parsed: Any, machine: Any) -> bytes:
    with ffi.OutputString() as error:
        if not (buffer := _unlocked("LLVMPY_TargetMachineEmitToMemory")(machine, parsed, 1, error)):
            raise CompilerError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
