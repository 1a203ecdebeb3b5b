"""Puts a module's machine code into this process, by way of the disk cache."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm

from sparsa.backends.cpu.runtime import disk_cache
from sparsa.backends.llvm.llvm_lock import LLVM_LOCK, using_llvm
from sparsa.backends.llvm.machine import create_machine, host_target, to_object
from sparsa.compiler.loop.statements import Module


class Library:
    """Loaded code. It is never unloaded: threads and the destructors of results may outlive any owner."""

    def __init__(self, code: bytes, compiled: bool) -> None:
        self.code, self.compiled = code, compiled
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
_OFFERED: dict[str, bytes] = {}
_RECORDINGS: dict[object, set[str]] = {}


def is_loaded(key: str) -> bool:
    return key in _LOADED


def load_library(key: str, build: Callable[[], Module]) -> Library:
    """`key` must say all that `build` depends on. `build` is only called if no cache has the code."""
    with LLVM_LOCK:
        if key not in _LOADED:
            code = _OFFERED.get(key) or disk_cache.load(key)
            compiled = code is None
            if code is None:
                code = to_object(build(), host_target())
                disk_cache.store(key, code)
            _LOADED[key] = Library(code, compiled)
        for keys in _RECORDINGS.values():
            keys.add(key)
        return _LOADED[key]


def offer(codes: Mapping[str, bytes]) -> None:
    """Code from a trusted file, which is taken before the disk cache's and never enters that."""
    _OFFERED.update(codes)


@contextmanager
def recording(also: Callable[[str], bool]) -> Iterator[dict[str, bytes]]:
    """After the block, it holds the code that was asked for in it, and `also` the loaded code with such keys."""
    codes: dict[str, bytes] = {}
    with LLVM_LOCK:
        keys = _RECORDINGS[token := object()] = set()
    try:
        yield codes
    finally:
        with LLVM_LOCK:
            del _RECORDINGS[token]
            codes.update((key, own.code) for key, own in _LOADED.items() if key in keys or also(key))


def define_symbol(name: str, address: int) -> None:
    """Makes an address known to code that is loaded later."""
    with using_llvm():
        llvm.add_symbol(name, address)
