"""Bytes in and out of files: compression, and writes that replace a file whole or not at all."""

import contextlib
import errno
import io
import os
import re
import stat
import zlib
from collections.abc import Generator, Iterator
from typing import IO, Any, cast

from sparsa.errors import SparsaValueError
from sparsa.io.file_errors import FileError, file_error
from sparsa.io.memory import require_room
from sparsa.system.file_system import copy_access, give_name, names_folder, open_nameless, replace_file

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bzip2", ".xz": "xz"}
_MAGIC = {"gzip": rb"\x1f\x8b", "bzip2": rb"BZh[1-9]", "xz": rb"\xfd7zXZ\x00"}
_UNSUPPORTED = {".zst": "Zstandard", ".zip": "zip", ".tar": "tar", ".tgz": "tar", ".7z": "7-Zip"}
_BLOCK_BYTES = 1 << 24
_SIGNATURE_BYTES = 263  # as far as a tar archive's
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


def _compression_of(start: bytes) -> str | None:
    return next((kind for kind, magic in _MAGIC.items() if re.match(magic, start)), None)


def _stream_error(name: str, compression: str | None, error: Exception) -> Exception:
    if isinstance(error, EOFError):
        return SparsaValueError(f"{name}: the {compression} stream is cut off; the file is truncated")
    # The codecs report damage as an `OSError` too, but one that has no number.
    if isinstance(error, OSError) and (error.errno is not None or compression is None):
        return file_error("read", name, error)
    return SparsaValueError(f"{name}: the {compression} stream is damaged ({error})")


@contextlib.contextmanager
def open_unpacked(name: str) -> Iterator[io.BufferedReader]:
    """A stream of a file's contents, unpacked if its first bytes say that it is compressed."""
    compression = None
    failures: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error)
    try:
        with contextlib.ExitStack() as stack:
            stream: Any = stack.enter_context(open(name, "rb"))
            # A download that was compressed in transit can hold a second layer.
            for _ in range(2):
                if layer := _compression_of(stream.peek(8)):
                    compression = layer
                    if layer == "xz":
                        import lzma

                        failures += (lzma.LZMAError,)
                    # Without a buffer of its own, `peek` would stop at the end of a compressed block.
                    stream = stack.enter_context(io.BufferedReader(_codec(layer, stream, writing=False)))  # type: ignore[type-var]
            is_tar = stream.peek(_SIGNATURE_BYTES)[257:263] in (b"ustar\0", b"ustar ")
            if archive := "tar" if is_tar else _UNSUPPORTED.get(split_name(name)[0]):
                raise SparsaValueError(f"{name}: this is a {archive} archive; unpack it, and read the file inside")
            yield stream
    except failures as error:
        raise _stream_error(name, compression, error) from None


def read_pieces(name: str, size: int) -> Generator[bytes, None, None]:
    """A file's unpacked contents, `size` bytes at a time after a first piece that holds any header."""
    with open_unpacked(name) as stream:
        piece = stream.read(max(size, _SIGNATURE_BYTES))
        while piece:
            yield piece
            piece = stream.read(size)


def stored_size(name: str) -> int | None:
    """The bytes that a file takes on disk. None for a pipe or a device, which can be read only once."""
    try:
        status = os.stat(name)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    except OSError as error:
        raise file_error("read", name, error) from None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def read_whole(name: str, stream: IO[bytes]) -> bytes:
    """All that is left of a stream, unless that outgrows memory."""
    output = io.BytesIO()
    while piece := stream.read(_BLOCK_BYTES):
        output.write(piece)
        require_room(f"{name}: unpacking and reading it", _COPIES * output.tell(), held=output.tell())
    return output.getvalue()


@contextlib.contextmanager
def _replacing(name: str) -> Iterator[IO[bytes]]:
    try:
        old = os.stat(name)
    except FileNotFoundError:
        old = None
    if names_folder(name):  # `realpath` would drop the slash, and make a file in the folder's place
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if old is not None and not stat.S_ISREG(old.st_mode):
        # A pipe or device has no old contents to keep, and renaming would put a plain file in its place.
        with open(name, "wb") as file:
            yield file
        return
    if old is not None and not os.access(name, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    target = os.path.realpath(name)
    temporary = os.path.join(os.path.dirname(target), f".sparsa-{os.urandom(8).hex()}.tmp")
    mode = 0o666 if old is None else 0o600
    nameless = open_nameless(temporary, mode)
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode) if nameless is None else nameless
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if nameless is not None:
                give_name(descriptor, temporary)
            if old is not None:
                copy_access(descriptor, old)
        replace_file(temporary, target)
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
    except FileError:  # of another file, which the block was reading
        raise
    except OSError as error:
        raise file_error("write", name, error) from None
