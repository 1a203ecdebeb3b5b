"""Forks and signals. Windows has no forks, and few signals."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from sparsa.system.shared_libraries import system_library

# Those whose handlers commonly raise.
STOPPING_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGBREAK if sys.platform == "win32" else signal.SIGALRM  # type: ignore[attr-defined,unused-ignore]
_FORKED_WITHOUT_EXEC = 0x40  # among the flags that Linux shows for a process
_FIRST_PROCESS = os.getpid()


def at_fork(**handlers: Callable[[], object]) -> None:
    """Takes the keywords of `os.register_at_fork`."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


def hold_across_forks(lock: "threading.RLock") -> None:
    """So that a child never finds the lock held by a thread that it lacks."""
    at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def at_fork_natively(before: int, in_parent: int, in_child: int) -> None:
    """Registers machine code with the C library, which runs it inside all of Python's handlers."""
    if sys.platform != "win32":
        library = system_library()
        register = library["__register_atfork" if hasattr(library, "__register_atfork") else "pthread_atfork"]
        register(*map(ctypes.c_void_p, (before, in_parent, in_child)), None)


def is_forked() -> bool:
    """The fork may have come before Sparsa was imported."""
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
    except (OSError, ValueError, IndexError):
        flags = 0
    return os.getpid() != _FIRST_PROCESS or bool(flags & _FORKED_WITHOUT_EXEC)
