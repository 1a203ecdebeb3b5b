"""The limits that a Linux container sets. Other systems have none of these files, and so no limits."""

import math
from collections.abc import Iterator
from pathlib import Path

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


def core_limits() -> Iterator[int]:
    for folder in _control_folders("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            yield math.ceil(int(words[0]) / int(words[1]))


def memory_limits() -> Iterator[int]:
    for folder in _control_folders("memory"):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        yield from (int(word) for word in words if word.isdigit())
