"""Times the forms of a module beside each other."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

from sparsa.torch.capturing.outlines import copied
from sparsa.torch.watching import Call

_ROUNDS, _ROUND_SECONDS = 7, 0.004
_FEWEST_ROUNDS, _MOST_SECONDS = 3, 2.0  # which a slow model gets, and the time after which it gets no more


def race(forwards: Sequence[Callable[..., object]], call: Call) -> list[float]:
    """The median seconds of each. They take turns, so that a change in the machine's speed falls on all alike."""
    times: list[list[float]] = [[] for _ in forwards]
    call, deadline = copied(call), time.perf_counter() + _MOST_SECONDS

    def seconds(forward: Callable[..., object]) -> float:
        arguments, keywords = copied(call, lambda tensor: tensor)  # since a call may extend a cache among them
        start = time.perf_counter()
        forward(*arguments, **keywords)
        return time.perf_counter() - start

    while len(times[0]) < (_ROUNDS if time.perf_counter() < deadline else _FEWEST_ROUNDS):
        for forward, own in zip(forwards, times):
            seconds(forward)
            taken = [seconds(forward)]
            while sum(taken) < _ROUND_SECONDS:
                taken.append(seconds(forward))
            own.append(statistics.median(taken))
    return [statistics.median(own) for own in times]
