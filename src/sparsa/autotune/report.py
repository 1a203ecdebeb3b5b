"""What tuning tells the user: its progress, and its outcome."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sparsa.autotune.listing import Candidate


def describe_time(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "us")
    )
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


@dataclass(frozen=True)
class TaskReport:
    """One kernel's `expression`, `default_seconds` and `tuned_seconds`, and the candidate that was `chosen`. Of those
    `tried`, some may have been `wrong` or `too_large`.
    """

    expression: str
    chosen: Candidate
    default_seconds: float
    tuned_seconds: float
    tried: int
    wrong: int
    too_large: int

    def __str__(self) -> str:
        counts = {"tried": self.tried, "rejected as wrong": self.wrong, "too large for memory": self.too_large}
        tally = ", ".join(f"{count} {label}" for label, count in counts.items() if count) or "none tried"
        times = f"{describe_time(self.default_seconds)} -> {describe_time(self.tuned_seconds)}"
        return f"{self.expression}\n    {times} ({tally})\n    {self.chosen}"


@dataclass(frozen=True, repr=False)
class Report:
    """The whole program's `default_seconds` and `tuned_seconds`; the `conversion_seconds` that are paid once, for each
    pattern or constant; and the `tasks` that got time.
    """

    default_seconds: float
    tuned_seconds: float
    conversion_seconds: float
    tasks: tuple[TaskReport, ...]

    @property
    def speedup(self) -> float:
        """The default time over the tuned one."""
        return self.default_seconds / self.tuned_seconds

    @property
    def calls_to_repay(self) -> int:
        """After how many calls the time saved has paid for the conversions."""
        saved = self.default_seconds - self.tuned_seconds
        return math.ceil(self.conversion_seconds / saved) if saved > 0 else 0

    def __repr__(self) -> str:
        default, tuned = describe_time(self.default_seconds), describe_time(self.tuned_seconds)
        summary = f"default {default}, tuned {tuned}: {self.speedup:.2f}x"
        if self.conversion_seconds:
            summary += f"; converting takes {describe_time(self.conversion_seconds)} once, "
            summary += f"which {self.calls_to_repay:,} calls repay"
        elif self.speedup == 1:
            summary = f"default {default}; nothing that was tried is faster"
        return "\n".join([*map(str, self.tasks), summary])


def is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress_bar(seconds: float, is_shown: bool) -> Iterator[Callable[[str], None]]:
    """Gives a function that redraws it with a note. No thread does, since that would disturb the timing."""
    if not is_shown:
        yield lambda note: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = TextColumn("Tuning"), BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        bar, start = progress.add_task("", total=seconds), time.perf_counter()
        yield lambda note: progress.update(bar, completed=time.perf_counter() - start, description=note, refresh=True)
