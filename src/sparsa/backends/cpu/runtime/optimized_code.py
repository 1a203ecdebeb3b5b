"""A program's best code: an object file for its glue, and one for each kernel, which all programs share."""

import marshal
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from sparsa import heuristics
from sparsa.backends.cpu.runtime import disk_cache
from sparsa.backends.cpu.runtime.object_code import ObjectCode, define_symbol
from sparsa.backends.cpu.runtime.settings import core_count, thread_count
from sparsa.backends.llvm.llvm_lock import LLVM_LOCK
from sparsa.backends.llvm.machine import compile_glue, compile_lightly, compile_text
from sparsa.backends.llvm.side_by_side import side_by_side
from sparsa.backends.llvm.target import Target
from sparsa.backends.llvm.units import Units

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


def compile_units(writers: Sequence[Callable[[], Units]], target: Target, known: Mapping[str, bytes]) -> list[bytes]:
    """The code of the program that each writer gives. `known` holds that of some units, by their text."""
    programs, glue = list[Units](), set[str]()

    def texts(write: Callable[[], Units]) -> set[str]:
        programs.append(units := write())
        glue.add(units.glue)
        return {units.glue, *units.kernels.values()}.difference(known)

    def compile(text: str) -> bytes:
        return compile_unit(text, target, text in glue)

    codes = {**known, **side_by_side(compile, [partial(texts, write) for write in writers], compiler_threads())}
    kernels = ({name: codes[text] for name, text in units.kernels.items()} for units in programs)
    return [_BUNDLE + marshal.dumps((codes[units.glue], own)) for units, own in zip(programs, kernels)]


def compiler_threads() -> int:
    return min(thread_count(), core_count())
