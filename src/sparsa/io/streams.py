"""Bytes in and out of files: compression, and writes that replace a file whole or not at all."""

import contextlib
import errno
import io
import os
import re
import stat
import zlib
from collections.abc import Iterator
from typing import IO, Any, cast

from sparsa.errors import SparsaValueError
from sparsa.io.errors import file_error
from sparsa.runtime.settings import require_memory

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bzip2", ".xz": "xz"}
_MAGIC = {"gzip": rb"\x1f\x8b", "bzip2": rb"BZh[1-9]", "xz": rb"\xfd7zXZ\x00"}
_UNSUPPORTED = {".zst": "Zstandard", ".zip": "zip", ".tar": "tar", ".tgz": "tar", ".7z": "7-Zip"}
_BLOCK_BYTES = 1 << 24
_COPIES = 2  # a file's bytes are held beside the arrays made of them


def split_name(name: str) -> tuple[str, str | None]:
    """A file's extension in lower case, and the compression that a further extension asks for."""
    stem, extension = os.path.splitext(name.lower())
    if extension in COMPRESSIONS:
        return os.path.splitext(stem)[1], COMPRESSIONS[extension]
    return extension, None


def _codec(compression: str, file: IO[bytes], writing: bool) -> IO[bytes]:
    # The default levels of gzip and xz take several times as long, for files that are a tenth smaller.
    stream: io.BufferedIOBase
    mode: Any = "wb" if writing else "rb"
    if compression == "gzip":
        import gzip

        stream = gzip.GzipFile("", mode, 4, file, mtime=0)
    elif compression == "bzip2":
        import bz2

        stream = bz2.BZ2File(file, mode)
    else:
        import lzma

        stream = lzma.LZMAFile(file, mode, preset=1 if writing else None)  # noqa: SIM115
    return cast(IO[bytes], stream)


def _decompressed(name: str, data: bytes, compression: str) -> bytes:
    damage: tuple[type[Exception], ...] = (OSError, zlib.error)
    if compression == "xz":
        import lzma

        damage = (OSError, lzma.LZMAError)
    output = io.BytesIO()
    try:
        with _codec(compression, io.BytesIO(data), writing=False) as stream:
            while block := stream.read(_BLOCK_BYTES):
                require_memory(f"{name}: unpacking and reading it", _COPIES * (output.tell() + len(block)))
                output.write(block)
    except EOFError:
        raise SparsaValueError(f"{name}: the {compression} stream is cut off; the file is truncated") from None
    except damage as error:
        raise SparsaValueError(f"{name}: the {compression} stream is damaged ({error})") from None
    return output.getvalue()


def read_bytes(name: str) -> bytes:
    """A file's contents, unpacked if its first bytes say that it is compressed."""
    try:
        with open(name, "rb") as file:
            require_memory(f"{name}: reading it", _COPIES * os.fstat(file.fileno()).st_size)
            data = file.read()
    except OSError as error:
        raise file_error("read", name, error) from None
    # A download that was compressed in transit can hold a second layer.
    for _ in range(2):
        if compression := next((kind for kind, magic in _MAGIC.items() if re.match(magic, data)), None):
            data = _decompressed(name, data, compression)
    if archive := "tar" if data[257:263] in (b"ustar\0", b"ustar ") else _UNSUPPORTED.get(split_name(name)[0]):
        raise SparsaValueError(f"{name}: this is a {archive} archive; unpack it, and read the file inside")
    return data


@contextlib.contextmanager
def _replacing(name: str) -> Iterator[IO[bytes]]:
    try:
        old = os.stat(name)
    except FileNotFoundError:
        old = None
    if old is not None and not stat.S_ISREG(old.st_mode):
        # A pipe or device has no old contents to keep, and renaming would put a plain file in its place.
        with open(name, "wb") as file:
            yield file
        return
    if old is not None and not os.access(name, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    target = os.path.realpath(name)
    temporary = os.path.join(os.path.dirname(target), f".sparsa-{os.urandom(8).hex()}.tmp")
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if old is None else 0o600)
    try:
        with open(descriptor, "wb") as file:
            if old is not None:
                # Only root may give a file away, and some file systems have neither owners nor modes.
                with contextlib.suppress(OSError):
                    os.fchown(descriptor, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
                with contextlib.suppress(OSError):
                    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


@contextlib.contextmanager
def open_atomic(name: str, compression: str | None = None) -> Iterator[IO[bytes]]:
    """A stream whose bytes take the place of the file `name` once the block ends without an error."""
    try:
        with _replacing(name) as file:
            if compression is None:
                yield file
            else:
                with _codec(compression, file, writing=True) as stream:
                    yield stream
    except OSError as error:
        raise file_error("write", name, error) from None
