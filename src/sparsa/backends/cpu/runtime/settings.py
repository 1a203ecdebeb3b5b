"""What the environment and the machine allow: threads, memory and the cache's place."""

import functools
import os
from pathlib import Path

from sparsa.errors import SparsaMemoryError, SparsaValueError
from sparsa.system.processors import usable_cores
from sparsa.system.virtual_memory import physical_bytes

MAXIMUM_THREADS = 256


def requested_threads() -> str:
    return os.environ.get("SPARSA_NUM_THREADS", "").strip()


def thread_count() -> int:
    """`SPARSA_NUM_THREADS`, or else a thread for each core."""
    if requested := requested_threads():
        if not (requested.isdecimal() and int(requested) > 0):
            raise SparsaValueError(f"SPARSA_NUM_THREADS must be a positive integer, not {requested!r}")
        return min(int(requested), MAXIMUM_THREADS)
    return core_count()


def core_count() -> int:
    return min(usable_cores(), MAXIMUM_THREADS)


@functools.cache
def memory_limit() -> int:
    return physical_bytes()


def describe_bytes(count: float) -> str:
    for unit in "bytes", "KiB", "MiB", "GiB", "TiB", "PiB":
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.3g} EiB"


def memory_error(what: str, count: float, advice: str = "") -> SparsaMemoryError:
    message = f"{what} would take {describe_bytes(count)}, and this machine has {describe_bytes(memory_limit())}"
    return SparsaMemoryError(f"{message}; {advice}" if advice else message)


def require_memory(what: str, count: float, advice: str = "") -> None:
    """Refuses an allocation of `count` bytes that cannot fit."""
    if count > memory_limit():
        raise memory_error(what, count, advice)


def _users_cache() -> str:
    import platformdirs  # which `import sparsa` should not wait for

    return platformdirs.user_cache_dir("sparsa")


def cache_folder() -> Path:
    try:
        return Path(os.environ.get("SPARSA_CACHE_DIR") or _users_cache()).expanduser()
    except RuntimeError:  # a user with no home gets no cache, since others could put code into a shared folder
        return Path(os.devnull, "sparsa")


def cache_limit() -> int:
    """About how many bytes of compiled kernels are kept."""
    requested = os.environ.get("SPARSA_CACHE_MIB", "").strip() or "512"
    if not requested.isdecimal():
        raise SparsaValueError(f"SPARSA_CACHE_MIB must be a whole number, not {requested!r}")
    return int(requested) << 20


def debug_level() -> int:
    level = os.environ.get("SPARSA_DEBUG", "").strip()
    return int(level) if level.isdecimal() else int(bool(level))
