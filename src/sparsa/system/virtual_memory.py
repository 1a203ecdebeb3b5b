"""How much memory there is, and pages that cost nothing until they are written."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
from pathlib import Path
from typing import IO, Any

import numpy as np

from sparsa.system.control_groups import memory_limits
from sparsa.system.file_system import allow_holes
from sparsa.system.shared_libraries import system_library

PAGE_BYTES = mmap.PAGESIZE
HAS_HUGE_PAGES = sys.platform == "linux"
# Linux's advice: use huge pages from now on, do not, or move to them at once.
HUGE_PAGES, SMALL_PAGES, COLLAPSE = 14, 15, 25
_NO_RESERVE = 0x4000  # Python does not name it in every version
_PRESENT_OR_SWAPPED = 3 << 62


def physical_bytes() -> int:
    """The machine's, or fewer if a control group says so."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        system_library().GlobalMemoryStatusEx(status)
        return status[1]
    return min([PAGE_BYTES * os.sysconf("SC_PHYS_PAGES"), *memory_limits()])


def address_space_left() -> int | None:
    """The bytes that `ulimit -v` and `ulimit -d` leave to this process. None if there is no limit, or no telling."""
    try:
        import resource

        pages = Path("/proc/self/statm").read_text().split()
    except (ImportError, OSError):
        return None
    used = {resource.RLIMIT_AS: int(pages[0]), resource.RLIMIT_DATA: int(pages[5])}
    limits = {kind: limit for kind in used if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY}
    return min((limit - used[kind] * PAGE_BYTES for kind, limit in limits.items()), default=None)


def map_zeros(size: int, file: IO[bytes] | None = None) -> mmap.mmap:
    """In an empty file, or else in anonymous memory, all of which Windows counts against its paging file."""
    if sys.platform == "win32":
        if file is not None:
            allow_holes(file)
        return mmap.mmap(-1 if file is None else file.fileno(), size)  # this extends the file; `truncate` would fill it
    if file is not None:
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE * (sys.platform == "linux"))


def map_contents(file: Any, size: int) -> memoryview:
    """A read-only view that starts on a page. Windows cannot replace a file while it is mapped, so there it is read."""
    if not size:
        return memoryview(b"")
    if sys.platform == "win32":
        copy = memoryview(mmap.mmap(-1, size))
        return copy[: file.readinto(copy)].toreadonly()
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def advise(address: int, size: int, advice: int) -> None:
    """From the first whole page on. It is only advice, which older kernels refuse. The GIL is released meanwhile."""
    if HAS_HUGE_PAGES and size > (skipped := -address % PAGE_BYTES):
        system_library().madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), advice)


def discard(memory: mmap.mmap) -> bool:
    """Makes anonymous memory zero again by giving its pages back, if the system can."""
    if sys.platform == "linux":
        memory.madvise(mmap.MADV_DONTNEED)
    return sys.platform == "linux"


def pages_in_use(first: int, count: int) -> np.ndarray[Any, Any] | None:
    """Which of `count` pages, from page `first` of the address space on, have been touched. None if unknown."""
    if sys.platform != "linux":
        return None
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:
        entries = np.frombuffer(os.pread(file.fileno(), 8 * count, 8 * first), np.uint64)
        if len(entries) == count:
            return np.flatnonzero(entries & np.uint64(_PRESENT_OR_SWAPPED)) + first
    return None


def is_private_mapping(address: int) -> bool:
    """Whether the address is in a file's pages, to which a write would change neither the file nor another process."""
    mappings = Path("/proc/self/maps")
    for line in mappings.read_bytes().splitlines() if mappings.exists() else ():
        span, permissions, _, _, inode = line.split()[:5]
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False
