"""Times rivals fairly: they take turns, so that a change in the machine's speed falls on all alike."""

import statistics
import time
from collections.abc import Callable


def _seconds_for_each(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def _calls_in_a_round(call: Callable[[], object], round_seconds: float) -> int:
    call()  # may compile
    count = 1
    while (seconds := _seconds_for_each(call, count)) * count < round_seconds / 4:
        count *= 4
    return max(1, round(round_seconds / seconds))


def race(*calls: Callable[[], object], rounds: int = 11, seconds: float = 0.05) -> list[float]:
    """The median seconds that each call takes. In a round, each is repeated for about so many `seconds`."""
    counts = [_calls_in_a_round(call, seconds) for call in calls]
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, count, own in zip(calls, counts, times):
            time.sleep(0.06)  # lets the last rival's threads stop spinning
            call()
            own.append(_seconds_for_each(call, count))
    return [statistics.median(own) for own in times]


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.4g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.4g} us"


def compare(label: str, rounds: int = 11, **calls: Callable[[], object]) -> None:
    """Prints each call's time, and how many times faster the first is than each of the others."""
    (name, first), *others = zip(calls, race(*calls.values(), rounds=rounds))
    rivals = ", ".join(f"{rival} {duration(seconds)} ({seconds / first:.2f}x)" for rival, seconds in others)
    print(f"{label}: {name} {duration(first)}, {rivals}", flush=True)
