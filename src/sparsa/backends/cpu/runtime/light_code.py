"""Runs a program from lightly optimized code until its work repays the best, which computes the same bits."""

from __future__ import annotations

import _thread
import atexit
import ctypes
import functools
import marshal
import threading
import time
import zlib
from collections.abc import Callable, Mapping, Sequence

from sparsa import heuristics
from sparsa.backends.cpu.runtime.calling_convention import PROGRAM
from sparsa.backends.cpu.runtime.optimized_code import Library, compile_unit, compile_units, kernel_code
from sparsa.backends.cpu.runtime.threads import nanoseconds
from sparsa.backends.llvm import light_module
from sparsa.backends.llvm.llvm_lock import LLVM_LOCK
from sparsa.backends.llvm.machine import compile_lightly, lowered
from sparsa.backends.llvm.module import Definitions
from sparsa.backends.llvm.target import Target
from sparsa.backends.llvm.units import Units, name_for_contents, split
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Global, Symbol, equal, select
from sparsa.compiler.loop.statements import Function, Module
from sparsa.compiler.loop.types import INDEX

_EXITING = threading.Event()


def _forwarded(tasks: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The kernel that holds each. Kernels and tasks are forwarded too, so that a long call gains on its way."""
    return {name: kernel for kernel, own in tasks.items() for name in (kernel, *own)}


def _clock() -> Function:
    """Time counts too, since a product of sparse matrices may take far longer than their entries suggest."""
    builder, state = Builder(), Global(INDEX.pointer, light_module.STATE)
    with builder.function(light_module.CLOCK, [began := Symbol(INDEX, "began")], INDEX, exported=True):
        now = nanoseconds(builder)
        work = select(equal(began, 0), 0, (now - began) // heuristics.NANOSECONDS_OF_WORK)
        builder.store(state, light_module.WORK, state[light_module.WORK] + work)
        builder.finish(now)
    return builder.functions[light_module.CLOCK]


def compile_light_code(module: Module, target: Target) -> bytes:
    """It holds the text of the units too, so that optimizing them is no work for Python."""
    definitions = Definitions(lowered(Module((*module.functions, _clock()))), target, name_for_contents)
    units = split(definitions, PROGRAM)
    code = compile_lightly(light_module.light_text(definitions, [PROGRAM, *_forwarded(units.tasks)]), target)
    return marshal.dumps((code, len(units.kernels), zlib.compress(marshal.dumps(tuple(units)), 1)))


class LightLibrary(Library):
    """`keep` is given the optimized code, if that is ever made."""

    def __init__(self, light: bytes, compiled: bool, target: Target, keep: Callable[[bytes], None]) -> None:
        code, kernel_count, self._units = marshal.loads(light)
        super().__init__(code, compiled)
        self._target, self._keep, self._arguments = target, keep, (self,)
        self._optimized: Library | None = None
        self._codes: dict[str, bytes] = {}  # of the units that the background has compiled so far
        state = (ctypes.c_int64 * light_module.STATE_WORDS).from_address(self.address(light_module.STATE))
        state[light_module.LIMIT] = heuristics.WORK_TO_OPTIMIZE
        state[light_module.LEAST_WORK] = heuristics.WORK_OF_A_KERNEL_CALL * max(1, kernel_count)
        state[light_module.CALLBACK] = _starter()
        state[light_module.ARGUMENT] = id(self._arguments)

    @property
    def code(self) -> bytes:
        return self.optimized().code

    def _unpacked(self) -> Units:
        return Units(*marshal.loads(zlib.decompress(self._units)))

    def optimized(self) -> Library:
        """Compiles what is left to do. From then on, the light code passes its calls to the result."""
        with LLVM_LOCK:
            if self._optimized is None:
                units = self._unpacked()
                library = Library(compile_units(units, self._target, self._codes), compiled=True)
                addresses = [kernel_code(kernel).address(name) for name, kernel in _forwarded(units.tasks).items()]
                addresses.insert(0, library.address(PROGRAM))
                self._optimized, self._codes = library, {}
                slots = (ctypes.c_int64 * len(addresses)).from_address(self.address(light_module.SLOTS))
                for slot, address in enumerate(addresses):
                    slots[slot] = address
                self._keep(library.code)
            return self._optimized

    def _optimize_in_background(self) -> None:
        """A unit at a time, since a fork, the exit and any other compilation wait for the lock."""
        units = self._unpacked()
        for text in *units.kernels.values(), units.glue, None:
            if _EXITING.is_set():
                return
            with LLVM_LOCK:
                if _EXITING.is_set() or self._optimized:
                    return
                if text is None:
                    self.optimized()
                elif text not in self._codes:
                    self._codes[text] = compile_unit(text, self._target, is_glue=text is units.glue)
            time.sleep(1e-4)  # a lock that is taken again at once never passes to a thread that waits


@atexit.register
def _finish_unit() -> None:
    """The exit destroys LLVM's own tables, which a compilation would then crash on."""
    _EXITING.set()
    with LLVM_LOCK:
        pass


@functools.cache
def _starter() -> int:
    """The address of a function that starts the thread. It runs no bytecode, in which a Ctrl-C would be lost."""
    start = functools.partial(_thread.start_new_thread, LightLibrary._optimize_in_background)
    callback = ctypes.CFUNCTYPE(None, ctypes.py_object)(start)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # a program may run until the very end
    return ctypes.cast(callback, ctypes.c_void_p).value or 0
