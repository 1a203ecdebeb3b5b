"""Refuses a file that outgrows the memory that this process can still get."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from sparsa.backends.cpu.runtime.settings import describe_bytes, require_memory
from sparsa.errors import SparsaError, SparsaMemoryError

_NEGLIGIBLE_BYTES = 1 << 24


def _address_space_left() -> int | None:
    """The bytes that `ulimit -v` and `ulimit -d` leave to this process. None if there is no limit, or no telling."""
    try:
        import resource

        pages = Path("/proc/self/statm").read_text().split()
    except (ImportError, OSError):
        return None
    used = {resource.RLIMIT_AS: int(pages[0]), resource.RLIMIT_DATA: int(pages[5])}
    limits = {kind: limit for kind in used if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY}
    return min((limit - used[kind] * os.sysconf("SC_PAGE_SIZE") for kind, limit in limits.items()), default=None)


def require_room(what: str, count: int, advice: str = "", held: int = 0) -> None:
    """Refuses work that takes `count` bytes at its peak, of which `held` are allocated already."""
    require_memory(what, count, advice)
    if count - held > _NEGLIGIBLE_BYTES and (left := _address_space_left()) is not None and count - held > left:
        room = f"this process's memory limit leaves {describe_bytes(max(0, left) + held)}"
        raise SparsaMemoryError(f"{what} would take {describe_bytes(count)}, and {room}" + (advice and f"; {advice}"))


@contextlib.contextmanager
def naming_memory_errors(name: str) -> Iterator[None]:
    """Gives the file's name to an allocation that fails although the estimates allowed it."""
    try:
        yield
    except MemoryError as error:
        if isinstance(error, SparsaError):
            raise
        raise SparsaMemoryError(f"{name}: reading it takes more memory than this process can get") from None
