"""The system's own libraries, and those that the process has loaded."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterable
from typing import Any

# Besides the maths that kernels name, LLVM calls these where the processor has no instruction.
_IMPLIED_MATHS = "floor", "ceil", "trunc", "rint", "fma", "exp2", "ldexp"
_MEMORY_FUNCTIONS = "malloc", "free", "memcpy", "memmove", "memset", "memcmp"


@functools.cache
def system_library() -> Any:
    """The C library, or on Windows the kernel's. Calls release the GIL."""
    if sys.platform == "win32":
        return ctypes.WinDLL("kernel32")
    return ctypes.CDLL(None)


def _addresses(library: Any, names: Iterable[str]) -> dict[str, int]:
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names if hasattr(library, name)}


def ambiguous_symbols(maths: Iterable[str]) -> dict[str, int]:
    """The C functions that the loader might find in the wrong library, with their right addresses.

    A Windows process holds several C libraries, some of them decades old, and LLVM prefers the last that was loaded.
    """
    if sys.platform != "win32":
        return {}
    forms = (form.format(name) for name in (*maths, *_IMPLIED_MATHS) for form in ("{}", "{}f", "_{}f", "c{}"))
    return _addresses(ctypes.CDLL("ucrtbase"), [*_MEMORY_FUNCTIONS, *forms])


def loaded_functions(library: str, names: Iterable[str]) -> dict[str, int]:
    """Those of the names that a loaded library has, or one that it depends on. Windows does not search the latter."""
    if sys.platform == "win32":
        return {}
    try:
        return _addresses(ctypes.CDLL(library, os.RTLD_NOLOAD), names)
    except OSError:
        return {}
