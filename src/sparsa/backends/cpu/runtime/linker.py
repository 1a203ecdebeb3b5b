"""Puts a module's machine code into this process, by way of the disk cache."""

import contextvars
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from sparsa.backends.cpu.runtime import disk_cache
from sparsa.backends.cpu.runtime.light_code import LightLibrary, compile_light_code
from sparsa.backends.cpu.runtime.object_code import define_symbol
from sparsa.backends.cpu.runtime.optimized_code import Library, built, compile_programs, is_program
from sparsa.backends.llvm.llvm_lock import LLVM_LOCK, collector_paused
from sparsa.backends.llvm.machine import host_target, to_object
from sparsa.compiler.loop.statements import Module
from sparsa.errors import SparsaValueError

__all__ = ["Library", "define_symbol"]  # beside its own functions

_LOADED: dict[str, Library] = {}
_OFFERED: dict[str, bytes] = {}
_RECORDINGS: dict[object, set[str]] = {}
_WANTS_THE_BEST = contextvars.ContextVar("wants_the_best", default=False)


def is_loaded(key: str) -> bool:
    return key in _LOADED


@contextmanager
def fully_optimizing() -> Iterator[None]:
    """Programs that are linked in this block get their best code at once, as they must if they are to be timed."""
    token = _WANTS_THE_BEST.set(True)
    try:
        yield
    finally:
        _WANTS_THE_BEST.reset(token)


def _may_start_light() -> bool:
    setting = os.environ.get("SPARSA_OPTIMIZE", "").strip() or "auto"
    if setting not in ("auto", "always"):
        raise SparsaValueError(f"SPARSA_OPTIMIZE must be auto or always, not {setting!r}")
    return setting == "auto" and not _WANTS_THE_BEST.get()


def load_library(key: str, build: Callable[[], Module], is_small: bool = False) -> Library:
    """`key` must say all that `build` depends on. `build` is only called if no cache has the code.

    A program whose work `is_small` so far may start from lightly optimized code.
    """
    is_light = _may_start_light() and is_small
    with LLVM_LOCK:
        if key not in _LOADED:
            with collector_paused():  # lowering makes many objects, and scanning them would take a third of its time
                _LOADED[key] = _load(key, build, is_light)
        for keys in _RECORDINGS.values():
            keys.add(key)
        library = _LOADED[key]
        return library.optimized() if isinstance(library, LightLibrary) and not is_light else library


def _load(key: str, build: Callable[[], Module], is_light: bool) -> Library:
    if code := _OFFERED.get(key) or disk_cache.load(key):
        return Library(code, compiled=False)
    target, keep = host_target(), functools.partial(disk_cache.store, key)
    if light := disk_cache.load(f"light {key}"):
        return LightLibrary(light, False, target, keep)
    if not is_light:
        (code,) = compile_programs([build], target)
    elif is_program(module := built(build)):
        disk_cache.store(f"light {key}", light := compile_light_code(module, target))
        return LightLibrary(light, True, target, keep)
    else:
        code = to_object(module, target)
    keep(code)
    return Library(code, compiled=True)


def load_together(builds: Mapping[str, Callable[[], Module]]) -> int:
    """Compiles those of these programs that no cache has, side by side, and counts them."""
    with LLVM_LOCK:
        keys = [key for key in builds if key not in _LOADED and not (_OFFERED.get(key) or disk_cache.load(key))]
        for key, code in zip(keys, compile_programs([builds[key] for key in keys], host_target())):
            disk_cache.store(key, code)
            _LOADED[key] = Library(code, compiled=True)
        return len(keys)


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
        with fully_optimizing():
            yield codes
    finally:
        with LLVM_LOCK:
            del _RECORDINGS[token]
            codes.update((key, own.code) for key, own in list(_LOADED.items()) if key in keys or also(key))
