"""Finds targets, and runs LLVM on Loop modules."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import llvmlite.binding as llvm

from sparsa import heuristics
from sparsa.backends.llvm import arm, x86
from sparsa.backends.llvm.llvm_lock import using_llvm
from sparsa.backends.llvm.module import emit_module
from sparsa.backends.llvm.target import Target
from sparsa.compiler.loop.loop_verifier import verify
from sparsa.compiler.loop.outline import outline
from sparsa.compiler.loop.statements import Module
from sparsa.compiler.loop.vectorize import vectorize
from sparsa.errors import SparsaValueError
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
    enabled = frozenset(name for name, present in features.items() if present)
    target: Target = family.describe(triple, cpu, features.flatten(), enabled)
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


def create_machine(target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, **addressing(target.triple)
    )


shared_machine = functools.cache(create_machine)


def emitted(module: Module, target: Target) -> str:
    module = outline(vectorize(module))
    verify(module)
    return emit_module(module, target)


def optimize(text: str, target: Target) -> Any:
    machine = shared_machine(target)
    parsed = llvm.parse_assembly(text, llvm.create_context())
    parsed.triple, parsed.data_layout = target.triple, str(machine.target_data)
    parsed.verify()
    # Schedules decide what is unrolled and vectorized. LLVM's own guesses cost compile time and undo tiles.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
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
    """Object code that can be loaded.

    The loader reserves all its memory at once, and aborts the process if that runs out. On x86 it forgets the table
    entry of each external function that is called. It does reserve a section's alignment beyond the section's size,
    so one strictly aligned byte makes room for 256 such functions.
    """
    room = "\n@sparsa_room = global i8 0, align 2048\n"
    with using_llvm():
        return bytes(shared_machine(target).emit_object(optimize(text + room, target)))
