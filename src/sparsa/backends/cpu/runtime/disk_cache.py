"""Object code on disk.

An entry is a SHA-256 digest of its name and contents, then the contents. It appears by an atomic
rename, so readers never see half of one. A damaged entry is a miss, and a folder that cannot be
written only costs compile time. Past a bound on its size, the entries that were used longest ago go.
"""

import contextlib
import functools
import hashlib
import os
import re
import sys
import time
from pathlib import Path

import llvmlite
import numpy as np

from sparsa import errors
from sparsa.backends.cpu.runtime.settings import cache_folder, cache_limit
from sparsa.backends.llvm import machine

_DIGEST_BYTES = 32
_OURS = re.compile(r"[0-9a-f]{64}\.bin|tmp\w+\.partial")  # the folder is the user's choice, and may hold other files
_SECONDS_TO_ABANDON = 3600  # after which a partial file's writer must have been killed
_SHARE_TO_KEEP = 0.8
_SWEEPS_TO_FILL = 64


@functools.cache
def release_digest() -> bytes:
    """Everything but the program and the processor that decides what code is generated, Sparsa's source included."""
    python = sys.implementation.cache_tag, object.__basicsize__  # which is larger in a build with no GIL
    digest = hashlib.sha256(repr((python, llvmlite.__version__, np.__version__)).encode())
    for folder, _, names in sorted(os.walk(Path(errors.__file__).parent)):
        for name in sorted(names):
            if name.endswith(".py"):
                with open(os.path.join(folder, name), "rb") as source:
                    digest.update(source.read())
    return digest.digest()


@functools.cache
def _compiler_digest(is_llvm: bool) -> bytes:
    """Of all that lies between a key and its code. If the key is LLVM's text, most of Sparsa's source does not."""
    source = Path(machine.__file__).read_bytes() + llvmlite.__version__.encode() if is_llvm else release_digest()
    return hashlib.sha256(source + repr(machine.host_target()).encode()).digest()


def _path(key: str, is_llvm: bool = False) -> Path:
    return cache_folder() / "kernels" / f"{hashlib.sha256(_compiler_digest(is_llvm) + key.encode()).hexdigest()}.bin"


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def load(key: str, is_llvm: bool = False) -> bytes | None:
    path = _path(key, is_llvm)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    code = entry[_DIGEST_BYTES:]
    if entry[:_DIGEST_BYTES] != _checksum(path, code):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return code


def store(key: str, code: bytes, is_llvm: bool = False) -> None:
    path, limit = _path(key, is_llvm), cache_limit()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f"tmp{os.urandom(8).hex()}.partial")
        try:
            with open(temporary, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(_checksum(path, code) + code)
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
    # Listing a full folder takes as long as a compilation. By lot, processes need not agree on whose turn it is.
    if int(path.stem, 16) % (limit // _SWEEPS_TO_FILL + 1) < len(code):
        _evict(limit)


def entries() -> dict[Path, os.stat_result]:
    """The cache's own files, whole or partial."""
    found = {}
    with contextlib.suppress(OSError), os.scandir(cache_folder() / "kernels") as listing:
        for file in listing:
            if _OURS.fullmatch(file.name):
                with contextlib.suppress(OSError):  # another process may have removed it
                    found[Path(file.path)] = file.stat()
    return found


def _evict(limit: int) -> None:
    found, now = entries(), time.time()
    size = sum(status.st_size for status in found.values())
    wanted = size if size <= limit else _SHARE_TO_KEEP * limit
    for path, status in sorted(found.items(), key=lambda item: item[1].st_mtime_ns):
        if (now - status.st_mtime > _SECONDS_TO_ABANDON) if path.suffix == ".partial" else size > wanted:
            size -= status.st_size
            with contextlib.suppress(OSError):
                path.unlink()
