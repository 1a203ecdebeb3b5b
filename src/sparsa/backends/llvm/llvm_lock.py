"""Keeps other threads, forks and Ctrl-C out of LLVM while it works."""

import gc
import inspect
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from sparsa.system.forks import STOPPING_SIGNALS, hold_across_forks

# Held around every use of LLVM, and across a fork, so that a child never inherits a half-done compilation.
LLVM_LOCK = threading.RLock()
hold_across_forks(LLVM_LOCK)
_THREAD = threading.local()


@contextmanager
def helping() -> Iterator[None]:
    """For a thread that works for the one that holds the lock, and is waited for by it."""
    _THREAD.is_helping = True
    try:
        yield
    finally:
        _THREAD.is_helping = False


@contextmanager
def using_llvm() -> Iterator[set[int]]:
    """Runs signals' handlers after the block: an exception inside llvmlite frees memory twice or keeps its lock.

    It gives the signals that are waiting.
    """
    if getattr(_THREAD, "is_helping", False):
        yield set()
        return
    handlers: dict[int, Any] = {}
    caught: set[int] = set()
    is_inside = True

    def defer(number: int, frame: FrameType | None) -> None:
        if is_inside:
            caught.add(number)
        else:
            handlers[number](number, frame)

    with LLVM_LOCK:
        try:
            with suppress(ValueError):  # only the main thread sets handlers, and only it runs them
                for number in STOPPING_SIGNALS:
                    if callable(handler := signal.getsignal(number)):
                        handlers[number] = handler
                        signal.signal(number, defer)
            yield caught
        finally:
            is_inside = False
            with suppress(ValueError):
                for replaced, handler in handlers.items():
                    signal.signal(replaced, handler)
            for waiting in caught:
                handlers[waiting](waiting, inspect.currentframe())


@contextmanager
def collector_paused() -> Iterator[None]:
    """For the holder of the lock, so that no two threads undo each other's pause."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
