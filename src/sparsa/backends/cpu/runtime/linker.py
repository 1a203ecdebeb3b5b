"""Puts a module's machine code into this process, by way of the disk cache."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from sparsa.backends.cpu.runtime import disk_cache
from sparsa.backends.llvm.llvm_lock import LLVM_LOCK, using_llvm
from sparsa.backends.llvm.machine import create_machine, host_target, to_object
from sparsa.compiler.loop.statements import Module


class Library:
    """Loaded code. It is never unloaded: threads and the destructors of results may outlive any owner."""

    def __init__(self, code: bytes, compiled: bool) -> None:
        self.compiled = compiled
        with using_llvm():
            # llvmlite's memory manager keeps an object's sections together, as the small code model needs.
            self._engine: Any = llvm.create_mcjit_compiler(
                llvm.parse_assembly(""), create_machine(host_target()), use_lmm=True
            )
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        with using_llvm():
            return int(self._engine.get_global_value_address(name))


_LOADED: dict[str, Library] = {}


def is_loaded(key: str) -> bool:
    return key in _LOADED


def load_library(key: str, build: Callable[[], Module]) -> Library:
    """`key` must say all that `build` depends on. `build` is only called if no cache has the code."""
    with LLVM_LOCK:
        if key not in _LOADED:
            code = disk_cache.load(key)
            compiled = code is None
            if code is None:
                code = to_object(build(), host_target())
                disk_cache.store(key, code)
            _LOADED[key] = Library(code, compiled)
        return _LOADED[key]


def define_symbol(name: str, address: int) -> None:
    """Makes an address known to code that is loaded later."""
    with using_llvm():
        llvm.add_symbol(name, address)
