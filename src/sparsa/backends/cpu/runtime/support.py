"""Loads the thread pool, the allocator and the Python entry, once, and keeps them usable after a fork."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from sparsa import heuristics
from sparsa.backends.cpu.runtime import allocator, forking, interpreter, python_entry, threads
from sparsa.backends.cpu.runtime.calling_convention import PROGRAM
from sparsa.backends.cpu.runtime.linker import Library, define_symbol, load_library
from sparsa.backends.cpu.runtime.openmp import openmp_functions
from sparsa.backends.cpu.runtime.settings import core_count, memory_limit, requested_threads, thread_count
from sparsa.backends.llvm.llvm_lock import LLVM_LOCK
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.outline import RUN_TASKS
from sparsa.compiler.loop.statements import Module

KEY = "support"
_EXPORTS = (
    RUN_TASKS,
    threads.COUNT_TASKS,
    allocator.STATE,
    allocator.ALLOCATE,
    allocator.RELEASE,
)


def build_support() -> Module:
    builder = Builder()
    threads.define_pool(builder)
    allocator.define_allocator(builder)
    forking.define_handlers(builder)
    python_entry.define_entry(builder)
    builder.functions = {name: replace(own, glue=name != "describe") for name, own in builder.functions.items()}
    return builder.module([(part.STATE, part.STATE_BYTES) for part in (threads, allocator, forking)])


def _call(library: Library, name: str, *words: int) -> None:
    ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * len(words))(library.address(name))(*words)


def _reset(library: Library) -> None:
    """Forgets the workers and pooled buffers: a forked child has neither the threads nor their locks."""
    # With more threads than cores, one that spins would keep another from its work.
    spin = heuristics.SPIN_NANOSECONDS if thread_count() <= core_count() else 0
    _call(library, threads.RESET, thread_count(), heuristics.GRAIN, spin)
    _call(library, allocator.RESET, memory_limit(), min(heuristics.MOST_POOLED_BYTES, memory_limit() // 8))


@functools.cache
def _load() -> Library:
    interpreter.define_symbols()
    library = load_library(KEY, build_support)
    _reset(library)
    for name in *_EXPORTS, forking.STATE:
        define_symbol(name, library.address(name))
    forking.register_handlers(*map(library.address, forking.HANDLERS))
    os.register_at_fork(after_in_child=lambda: _reset(library))
    return library


def share_threads_with(host: str) -> None:
    """Runs later jobs on a loaded library's OpenMP team, unless `SPARSA_NUM_THREADS` asks for more than it has."""
    if functions := openmp_functions(host):
        with LLVM_LOCK:
            _call(_load(), threads.JOIN_HOST, *functions, not requested_threads())


@contextlib.contextmanager
def without_workers() -> Iterator[None]:
    """A block in which no work is large enough to share, for a program whose own threads need the other cores."""
    grain = ctypes.c_int64.from_address(ensure_support().address(threads.STATE) + threads.GRAIN_OFFSET)
    before, grain.value = grain.value, 2**61
    try:
        yield
    finally:
        grain.value = before


def ensure_support() -> Library:
    interpreter.note_bfloat16()
    with LLVM_LOCK:
        return _load()


def load_program(key: str, build: Callable[[], Module]) -> tuple[Callable[..., Any], Library]:
    """A program as a Python function, which gives None if the program declines its arguments."""
    entry, library = ensure_support().address(python_entry.ENTRY), load_library(key, build)
    return interpreter.as_builtin(entry, library.address(PROGRAM)), library
