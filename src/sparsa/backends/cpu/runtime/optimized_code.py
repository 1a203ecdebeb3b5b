"""A program's best code: an object file for its glue, and one for each kernel, which all programs share."""

import contextvars
import marshal
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from sparsa import heuristics
from sparsa.backends.cpu.runtime import disk_cache
from sparsa.backends.cpu.runtime.calling_convention import PROGRAM
from sparsa.backends.cpu.runtime.object_code import ObjectCode, define_symbol
from sparsa.backends.cpu.runtime.settings import core_count, thread_count
from sparsa.backends.llvm.llvm_lock import LLVM_LOCK
from sparsa.backends.llvm.machine import compile_glue, compile_lightly, compile_text, lowered, to_object
from sparsa.backends.llvm.module import Definitions
from sparsa.backends.llvm.side_by_side import Compilations, side_by_side
from sparsa.backends.llvm.target import Target
from sparsa.backends.llvm.units import Units, kernel_unit, name_for_contents, split
from sparsa.compiler.loop.builder import KERNEL_LISTENER
from sparsa.compiler.loop.statements import Function, Module

_BUNDLE = b"glue and kernels"  # no object file starts so
_KERNELS: dict[str, ObjectCode] = {}


class Library:
    """Loaded code: a single object file, or what `compile_units` gives."""

    def __init__(self, code: bytes, compiled: bool) -> None:
        self._code, self.compiled = code, compiled
        own, kernels = marshal.loads(code[len(_BUNDLE) :]) if code.startswith(_BUNDLE) else (code, {})
        with LLVM_LOCK:
            for name in kernels:
                if name not in _KERNELS:
                    _KERNELS[name] = ObjectCode(kernels[name])
                define_symbol(name, _KERNELS[name].address(name))
            self._object = ObjectCode(own)

    @property
    def code(self) -> bytes:
        """The best, as it is written to a user's file."""
        return self._code

    def address(self, name: str) -> int:
        return self._object.address(name)


def kernel_code(name: str) -> ObjectCode:
    return _KERNELS[name]


def compile_unit(text: str, target: Target, is_glue: bool) -> bytes:
    if is_glue:
        return (compile_lightly if len(text) > heuristics.LONGEST_OPTIMIZED_GLUE else compile_glue)(text, target)
    key = f"{target}{text}"
    if (code := disk_cache.load(key, is_llvm=True)) is None:
        disk_cache.store(key, code := compile_text(text, target), is_llvm=True)
    return code


def _submit(compilations: Compilations, units: Units, target: Target) -> None:
    for text in units.glue, *units.kernels.values():
        compilations.submit(text, partial(compile_unit, target=target, is_glue=text is units.glue))


def _bundle(units: Units, codes: Mapping[str, bytes]) -> bytes:
    return _BUNDLE + marshal.dumps((codes[units.glue], {name: codes[text] for name, text in units.kernels.items()}))


def compile_units(units: Units, target: Target, known: Mapping[str, bytes]) -> bytes:
    """`known` holds the code of some of them, by their text."""
    with side_by_side(compiler_threads()) as compilations:
        compilations.codes.update(known)
        _submit(compilations, units, target)
    return _bundle(units, compilations.codes)


def compile_programs(builds: Sequence[Callable[[], Module]], target: Target) -> list[bytes]:
    """The best code of each. A kernel starts to compile as soon as it is built."""
    with side_by_side(compiler_threads()) as compilations:
        programs = [_build(build, target, compilations) for build in builds]
    return [_bundle(own, compilations.codes) if isinstance(own, Units) else own for own in programs]


def _build(build: Callable[[], Module], target: Target, compilations: Compilations) -> Units | bytes:
    definitions, count = Definitions(Module(()), target, name_for_contents), 0

    def add(functions: Sequence[Function]) -> None:
        nonlocal count
        definitions.add(lowered(Module(tuple(functions[count:]))))
        count = len(functions)

    def submit_kernel(functions: Sequence[Function]) -> None:
        add(functions)
        text = kernel_unit(definitions, definitions.define(functions[-1].name))
        compilations.submit(text, partial(compile_unit, target=target, is_glue=False))

    module = built(build, submit_kernel)
    if not is_program(module):
        return to_object(module, target)
    add(module.functions)
    _submit(compilations, units := split(definitions, PROGRAM), target)
    return units


def built(build: Callable[[], Module], listen: Callable[[Sequence[Function]], None] | None = None) -> Module:
    """One module may be built in the middle of another, whose listener must not hear of its kernels."""
    context = contextvars.copy_context()
    context.run(KERNEL_LISTENER.set, listen)
    return context.run(build)


def is_program(module: Module) -> bool:
    """Any other module is compiled whole."""
    return not module.data and [function.name for function in module.functions if function.exported] == [PROGRAM]


def compiler_threads() -> int:
    return min(thread_count(), core_count())
