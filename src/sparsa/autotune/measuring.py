"""Times calls, and compares their answers."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa.backends.cpu.executable import Result
from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.loop.types import is_bfloat16
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.storage.pattern import Stored

Run = Callable[[], Any]

_SHORTEST_BATCH, _LONGEST_BATCH = 0.0003, 0.0015  # seconds
_MOST_CALLS = 2000


class OnBackend:
    """A call of a program. A GPU's only queues its work, so a batch of them is timed as a whole, by the backend."""

    def __init__(self, run: Callable[[], Any], backend: Backend) -> None:
        self._run, self.backend, self._seconds = run, backend, math.inf

    def __call__(self) -> Any:
        return self._run()

    def results(self) -> list[Any]:
        return [*map(self.backend.to_host, self._run())]

    def batch(self, seconds: float = _LONGEST_BATCH) -> float:
        """The time of one call, among as many as fill these seconds at the pace of the last batch."""
        count = min(max(1, round(seconds / self._seconds)), _MOST_CALLS)

        def queue() -> None:
            for _ in range(count):
                self._run()

        self._seconds = max(self.backend.time(queue), 1e-9) / count
        return self._seconds


def _batch(run: Run, seconds: float) -> float:
    if isinstance(run, OnBackend):
        return run.batch(seconds)
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not count:
        run()
        count += 1
    return elapsed / count


def seconds_per_call(runs: Sequence[Run], rounds: int, seconds: float) -> list[float]:
    """They take turns, so that a busy moment slows them alike. Each turn starts by warming the caches and threads.

    To stay near the seconds allowed, the turns get shorter, and slow calls get fewer rounds.
    """
    samples: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + seconds
    length = min(max(seconds / (3 * rounds * len(runs)), _SHORTEST_BATCH), _LONGEST_BATCH)
    for _ in range(rounds):
        for run, times in zip(runs, samples):
            if (first := _batch(run, length)) > 30 * _LONGEST_BATCH:
                times.append(first)
            else:
                times.append(min(_batch(run, length), _batch(run, length)))
        if time.perf_counter() > deadline:
            break
    # Each is set against its own round, or one run's median could come from a busy spell and another's from a calm one.
    paces = [statistics.geometric_mean(times) for times in zip(*samples)]
    pace = statistics.median(paces)
    return [pace * statistics.median(taken / own for taken, own in zip(times, paces)) for times in samples]


def stored_values(result: Result) -> Array:
    if not isinstance(result, Stored):
        return result
    pattern, values = result
    return (
        np.ones(0) if values is None else values if pattern.entry_positions is None else values[pattern.entry_positions]
    )


def agrees(result: Result, expected: Result) -> bool:
    """Exactly for integers. Floats may differ by rounding, which scales with the largest of them."""
    if (
        isinstance(expected, Stored)
        and isinstance(result, Stored)
        and result.pattern.identity != expected.pattern.identity
    ):
        if not np.array_equal(result.pattern.entries().indices, expected.pattern.entries().indices):
            return False
    found, wanted = stored_values(result), stored_values(expected)
    if found.shape != wanted.shape or not is_inexact(wanted.dtype):
        return np.array_equal(found, wanted)
    tolerance = 0.05 if is_bfloat16(wanted.dtype) else float(np.finfo(wanted.dtype).eps) ** 0.5 / 2
    if wanted.itemsize < 4:
        found, wanted = found.astype(np.float32), wanted.astype(np.float32)
    with np.errstate(all="ignore"):
        if np.isfinite(scale := np.abs(wanted).max(initial=0)):
            return bool(np.abs(found - wanted).max(initial=0) <= tolerance * scale)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        return bool(np.allclose(found, wanted, 0, tolerance * scale, equal_nan=True))
