"""What the environment and the machine allow: threads, memory and the cache's place."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from sparsa.errors import SparsaMemoryError, SparsaValueError

MAXIMUM_THREADS = 256
_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _control_folders(controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, each of which may set a limit. Versions 1 and 2."""
    for line in _words(_MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            yield from (_CONTROL_GROUPS / controllers / folder for folder in (relative, *relative.parents))


def _quotas() -> Iterator[int]:
    for folder in _control_folders("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            yield math.ceil(int(words[0]) / int(words[1]))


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
    """The cores that affinity and the CPU quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, MAXIMUM_THREADS, *_quotas()))


@functools.cache
def memory_limit() -> int:
    """The bytes of physical memory, or fewer if a control group says so."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _control_folders("memory"):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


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


def cache_folder() -> Path:
    try:
        return Path(os.environ.get("SPARSA_CACHE_DIR") or platformdirs.user_cache_dir("sparsa")).expanduser()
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
