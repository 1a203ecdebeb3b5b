"""The tuning log: one record a line, which processes only ever append to."""

from __future__ import annotations

import collections
import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sparsa.backends.cpu.runtime.settings import cache_folder
from sparsa.backends.llvm.machine import host_target
from sparsa.compiler.records.record import Record, UnusableRecordError, processor_name
from sparsa.system.file_system import lock_file
from sparsa.system.forks import hold_across_forks


@dataclass
class Contents:
    """The records of each task, oldest first, and a count of the lines that this release or processor cannot use."""

    by_task: dict[str, list[Record]] = field(default_factory=dict)
    skipped: collections.Counter[str] = field(default_factory=collections.Counter)


@dataclass
class _Known:
    stamp: object = None
    contents: Contents = field(default_factory=Contents)
    parsed: dict[bytes, Record | str] = field(default_factory=dict)
    unsaved: list[bytes] = field(default_factory=list)  # if the log cannot be written, this process still has them
    has_warned: bool = False


_LOGS: dict[Path, _Known] = collections.defaultdict(_Known)
_LOCK = threading.RLock()
hold_across_forks(_LOCK)


def log_path() -> Path:
    return cache_folder() / "tuning.jsonl"


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _lines(path: Path) -> list[bytes]:
    try:
        with open(path, "rb") as file:
            lock_file(file, is_exclusive=False)
            return file.read().removeprefix(b"\xef\xbb\xbf").splitlines()
    except OSError:
        return []


def _parse(line: bytes) -> Record | str:
    try:
        return Record.from_line(line)
    except UnusableRecordError as error:
        return str(error)


def read_log(warns: bool = True) -> Contents:
    """The file is read again only if it has changed. Lines that are skipped stay in it, and get one warning."""
    path = log_path()
    with _LOCK:
        known = _LOGS[path]
        if (stamp := _stamp(path)) != known.stamp:
            lines = [line for line in (*_lines(path), *known.unsaved) if line.strip()]
            known.parsed = {line: known.parsed.get(line) or _parse(line) for line in lines}
            known.stamp, known.contents = stamp, Contents()
            for found in map(known.parsed.__getitem__, lines):
                if isinstance(found, str):
                    known.contents.skipped[found] += 1
                    continue
                known.contents.by_task.setdefault(found.task, []).append(found)
                if found.processor != processor_name(host_target()) and not found.processor.startswith("sm_"):  # a GPU
                    known.contents.skipped["from another processor"] += 1
        if warns and known.contents.skipped and not known.has_warned:
            known.has_warned = True
            counts = ", ".join(f"{count} {kind}" for kind, count in known.contents.skipped.items())
            warnings.warn(f"{path}: some tuning records are skipped ({counts}); the file is kept", stacklevel=2)
        return known.contents


def append_records(records: Sequence[Record]) -> None:
    path, lines = log_path(), [record.to_line().encode() for record in records]
    with _LOCK:
        _LOGS[path].stamp = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "a+b") as file:
                lock_file(file, is_exclusive=True)
                # A writer that was killed may have left half a line, which must not swallow the next.
                file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
                is_cut = file.read(1) not in (b"", b"\n")
                file.write(b"\n" * is_cut + b"".join(line + b"\n" for line in lines))
        except OSError as error:
            _LOGS[path].unsaved += lines
            warnings.warn(f"{path} cannot be written ({error.strerror}); only this process is tuned", stacklevel=2)
