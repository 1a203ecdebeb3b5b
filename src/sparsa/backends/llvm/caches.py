"""The sizes of the host's caches, as the system reports them."""

from __future__ import annotations

import contextlib
from pathlib import Path

from sparsa import heuristics

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


def _kibibytes(cache: Path) -> int:
    return int((cache / "size").read_text().strip().removesuffix("K")) << 10


def cache_sizes() -> dict[str, int]:
    """Fields of a `Target`. One that the system does not report keeps the size that is usual for the family."""
    names, sizes = {1: "nearest_cache_bytes", 2: "cache_bytes", 3: "shared_cache_bytes"}, {}
    for cache in _CACHES.glob("index*"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            if (cache / "type").read_text().strip() != "Instruction" and (size := _kibibytes(cache)):
                level = int((cache / "level").read_text())
                sizes[names[level]] = min(size, heuristics.MOST_CACHE_BYTES[level - 1])
    return sizes
