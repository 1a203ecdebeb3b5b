"""Object code on disk.

An entry is a SHA-256 digest of its name and contents, then the contents. It appears by an atomic
rename, so readers never see half of one. A damaged entry is a miss, and a folder that cannot be
written only costs compile time.
"""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from pathlib import Path

import llvmlite
import numpy as np

from sparsa.codegen.machine import host_target
from sparsa.runtime.settings import cache_folder

_DIGEST_BYTES = 32


@functools.cache
def _compiler_digest() -> bytes:
    """Everything but the program that decides what code is generated, Sparsa's own source included."""
    python = sys.implementation.cache_tag, sys.abiflags
    digest = hashlib.sha256(repr((python, llvmlite.__version__, np.__version__, host_target())).encode())
    for folder, _, names in sorted(os.walk(Path(__file__).parents[1])):
        for name in sorted(names):
            if name.endswith(".py"):
                with open(os.path.join(folder, name), "rb") as source:
                    digest.update(source.read())
    return digest.digest()


def _path(key: str) -> Path:
    return cache_folder() / "kernels" / f"{hashlib.sha256(_compiler_digest() + key.encode()).hexdigest()}.bin"


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def load(key: str) -> bytes | None:
    path = _path(key)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    code = entry[_DIGEST_BYTES:]
    return code if entry[:_DIGEST_BYTES] == _checksum(path, code) else None


def store(key: str, code: bytes) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(path, code) + code)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
