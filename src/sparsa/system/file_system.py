"""Locking files, and putting one in another's place."""

import contextlib
import ctypes
import errno
import os
import stat
import sys
import time
from pathlib import PurePath
from typing import IO

from sparsa.system.shared_libraries import system_library

if sys.platform == "win32":
    import msvcrt

    def _handle(file: IO[bytes]) -> ctypes.c_void_p:
        return ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
else:
    import fcntl

_EXCLUSIVE_LOCK, _SET_SPARSE = 2, 0x900C4  # LOCKFILE_EXCLUSIVE_LOCK and FSCTL_SET_SPARSE
_INVALID_NAME = 123
_SECONDS_BETWEEN_TRIES = 0.01, 0.03, 0.1, 0.3, 0.6


def lock_file(file: IO[bytes], is_exclusive: bool) -> None:
    """Waits for a lock that lasts until the file is closed. On a file system with no locks it takes none."""
    if sys.platform == "win32":
        # A lock there forbids others to read, so it covers one byte that no file reaches.
        overlapped = (ctypes.c_uint64 * 4)(0, 0, 1 << 62)
        system_library().LockFileEx(_handle(file), _EXCLUSIVE_LOCK * is_exclusive, 0, 1, 0, overlapped)
    else:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH)


def allow_holes(file: IO[bytes]) -> None:
    """Lets the parts of a file that are never written take no room, as they do by default except on Windows."""
    if sys.platform == "win32":
        returned = ctypes.byref(ctypes.c_uint32())
        system_library().DeviceIoControl(_handle(file), _SET_SPARSE, None, 0, None, 0, returned, None)


def names_folder(path: str) -> bool:
    """Whether a path ends in a separator."""
    return path.endswith((os.sep, "/"))


def give_name(descriptor: int, name: str) -> None:
    """To a file from `open_nameless`."""
    # Only with a folder's descriptor does Python ask the system to follow this link. The path makes no use of it.
    os.link(f"/proc/self/fd/{descriptor}", name, src_dir_fd=descriptor)


def open_nameless(later_name: str, mode: int) -> int | None:
    """A file that vanishes if the process is killed before naming it. None unless a trial shows that naming works."""
    if (flag := getattr(os, "O_TMPFILE", None)) is None:
        return None
    folder = os.path.dirname(later_name)
    try:
        with open(os.open(folder, flag | os.O_WRONLY, mode), "wb") as trial:
            give_name(trial.fileno(), later_name)
        os.unlink(later_name)
        return os.open(folder, flag | os.O_WRONLY, mode)
    except OSError:
        return None


def copy_access(descriptor: int, old: os.stat_result) -> None:
    """Gives a file another's owner and mode. On Windows it keeps those that it inherits from its folder."""
    if sys.platform != "win32":
        # Only root may give a file away, and some file systems have neither owners nor modes.
        with contextlib.suppress(OSError):
            os.fchown(descriptor, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def replace_file(source: str, target: str) -> None:
    """Atomically. Windows refuses while a reader or a virus scanner has either file open, so it is tried again."""
    for pause in _SECONDS_BETWEEN_TRIES if sys.platform == "win32" else ():
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    os.replace(source, target)


def portable_error(error: OSError, path: str) -> OSError:
    """The error that the other systems give. Windows has none for a folder in a file's place, or the reverse."""
    if sys.platform == "win32":
        number = None
        if isinstance(error, PermissionError) and os.path.isdir(path):
            number = errno.EISDIR
        elif (isinstance(error, FileNotFoundError) and any(map(os.path.isfile, PurePath(path).parents))) or (
            error.winerror == _INVALID_NAME and os.path.isfile(path)
        ):
            number = errno.ENOTDIR
        elif error.errno == errno.EINVAL and not set(path).isdisjoint('*?<>|"'):  # no file can have such a name
            number = errno.ENOENT
        if number:
            return OSError(number, os.strerror(number))
    return error
