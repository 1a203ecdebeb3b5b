"""Loads the thread pool, the allocator and the Python entry, once, and keeps them usable after a fork."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from sparsa import heuristics
from sparsa.backends.cpu.runtime import allocator, forking, interpreter, python_entry, threads
from sparsa.backends.cpu.runtime.calling_convention import PROGRAM
from sparsa.backends.cpu.runtime.linker import Library, define_symbol, load_library
from sparsa.backends.cpu.runtime.settings import core_count, memory_limit, requested_threads, thread_count
from sparsa.backends.llvm.llvm_lock import LLVM_LOCK
from sparsa.backends.llvm.machine import host_target
from sparsa.backends.llvm.operations import LIBRARY_FUNCTIONS
from sparsa.backends.llvm.target import Target
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.outline import RUN_TASKS
from sparsa.compiler.loop.statements import Module
from sparsa.system.forks import at_fork, at_fork_natively, is_forked
from sparsa.system.shared_libraries import ambiguous_symbols, loaded_functions
from sparsa.system.system_calls import system_calls

KEY = "support"
_EXPORTS = (
    RUN_TASKS,
    threads.COUNT_TASKS,
    threads.YIELD,
    threads.CLOCK,
    allocator.STATE,
    allocator.ALLOCATE,
    allocator.RELEASE,
)
# LLVM's and Intel's runtimes have GNU's entry point too.
_OPENMP = "GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads"


def build_support(target: Target) -> Module:
    builder, system = Builder(), system_calls(target.triple)
    threads.define_pool(builder, system)
    allocator.define_allocator(builder, system)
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
    for name, address in ambiguous_symbols(LIBRARY_FUNCTIONS).items():
        define_symbol(name, address)
    library = load_library(KEY, lambda: build_support(host_target()))
    _reset(library)
    for name in *_EXPORTS, forking.STATE:
        define_symbol(name, library.address(name))
    at_fork_natively(*map(library.address, forking.HANDLERS))
    at_fork(after_in_child=lambda: _reset(library))
    return library


def share_threads_with(host: str) -> None:
    """Runs later jobs on a loaded library's OpenMP team, unless `SPARSA_NUM_THREADS` asks for more than it has."""
    # In a forked child, GNU OpenMP would wait for the parent's threads for ever.
    if not is_forked() and len(functions := loaded_functions(host, _OPENMP)) == len(_OPENMP):
        with LLVM_LOCK:
            _call(_load(), threads.JOIN_HOST, *functions.values(), not requested_threads())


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


def load_program(key: str, build: Callable[[], Module], is_small: bool = False) -> tuple[Callable[..., Any], Library]:
    """A program as a Python function, which gives None if the program declines its arguments."""
    entry, library = ensure_support().address(python_entry.ENTRY), load_library(key, build, is_small)
    return interpreter.as_builtin(entry, library.address(PROGRAM)), library
