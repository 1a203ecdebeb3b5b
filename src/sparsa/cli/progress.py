"""Progress on standard error: a bar on a terminal, and elsewhere a line now and then."""

import contextlib
import sys
import time
from collections.abc import Iterator

from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from sparsa.cli.terminal import open_console

_SECONDS_BETWEEN_DRAWINGS = 0.1
_SECONDS_BETWEEN_LINES = 10.0


class Meter:
    """Counts the rows of one task."""

    def __init__(self, label: str, total: int | None, bar: Progress | None) -> None:
        self._label, self._total, self._bar, self._rows = label, total, bar, 0
        self._task = None if bar is None else bar.add_task(label, total=total, note="")
        self._due = time.monotonic() + (_SECONDS_BETWEEN_LINES if bar is None else 0)

    def advance(self, rows: int) -> None:
        self.reach(self._rows + rows)

    def reach(self, rows: int, loss: float | None = None) -> None:
        self._rows = rows
        if (now := time.monotonic()) < self._due:
            return
        note = f"{rows:,}{'' if self._total is None else f' of {self._total:,}'} rows"
        note += "" if loss is None else f", loss {loss:.4f}"
        if self._bar is None or self._task is None:
            print(f"{self._label}: {note}", file=sys.stderr, flush=True)
        else:
            self._bar.update(self._task, completed=rows, note=note, refresh=True)
        self._due = now + (_SECONDS_BETWEEN_LINES if self._bar is None else _SECONDS_BETWEEN_DRAWINGS)


@contextlib.contextmanager
def metered(label: str, total: int | None = None, may_draw: bool = True) -> Iterator[Meter]:
    console = open_console(errors=True)
    if not (may_draw and console.is_terminal):
        yield Meter(label, total, None)
        return
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[note]}"), TimeRemainingColumn()
    with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        yield Meter(label, total, bar)
