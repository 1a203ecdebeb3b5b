"""Finds the OpenMP runtime of a library that the process has loaded."""

import ctypes
import os
from pathlib import Path

# LLVM's and Intel's runtimes have GNU's entry point too.
_FUNCTIONS = "GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads"
_FORKED_WITHOUT_EXEC = 0x40  # among the flags that Linux shows for a process
_FIRST_PROCESS = os.getpid()


def _is_forked() -> bool:
    """The fork may have come before Sparsa was imported."""
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
    except (OSError, ValueError, IndexError):
        flags = 0
    return os.getpid() != _FIRST_PROCESS or bool(flags & _FORKED_WITHOUT_EXEC)


def openmp_functions(library: str) -> list[int] | None:
    """Their addresses. A forked child gets none, since GNU OpenMP would wait for its parent's threads for ever."""
    if _is_forked():
        return None
    try:
        loaded = ctypes.CDLL(library, os.RTLD_NOLOAD)
        return [ctypes.cast(loaded[name], ctypes.c_void_p).value or 0 for name in _FUNCTIONS]
    except (OSError, AttributeError):
        return None
