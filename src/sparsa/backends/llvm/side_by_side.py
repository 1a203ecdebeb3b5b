"""Runs compilations on several threads. LLVM allows that if each has its own context and target machine."""

import collections
import contextlib
import heapq
import sys
import threading
from collections.abc import Callable, Iterable, Iterator

from sparsa import heuristics
from sparsa.backends.llvm.llvm_lock import collector_paused, helping, using_llvm


@contextlib.contextmanager
def _switching_often() -> Iterator[None]:
    """A helper needs the GIL back after each of its many calls into LLVM, and would wait 5 ms for it each time."""
    before = sys.getswitchinterval()
    try:
        sys.setswitchinterval(min(before, heuristics.SECONDS_TO_YIELD_THE_GIL))
        yield
    finally:
        sys.setswitchinterval(before)


def side_by_side(
    compile: Callable[[str], bytes], writers: Iterable[Callable[[], Iterable[str]]], threads: int
) -> dict[str, bytes]:
    """The code for each text that the writers give. This thread calls those in turn, while helpers compile.

    A signal's handler runs once the compilations that have begun are done.
    """
    waiting, pending, seen = collections.deque(writers), list[tuple[int, str]](), set[str]()
    codes: dict[str, bytes] = {}
    errors: list[BaseException] = []

    def work(signals: set[int]) -> None:
        while not (signals or errors):
            try:
                _, text = heapq.heappop(pending)  # the longest first, so that the threads end together
            except IndexError:
                return
            try:
                codes[text] = compile(text)
            except BaseException as error:
                errors.append(error)

    def help_with(signals: set[int]) -> None:
        with helping():
            work(signals)

    def write() -> None:
        try:
            for text in set(waiting.popleft()()) - seen:
                seen.add(text)
                heapq.heappush(pending, (-len(text), text))
        except BaseException as error:
            errors.append(error)

    while (waiting or pending) and not errors:
        helpers: list[threading.Thread] = []
        with using_llvm() as signals, contextlib.ExitStack() as ending:
            ending.enter_context(collector_paused())  # a finalizer in a helper could wait for the lock that is held
            if len(waiting) > 1:
                ending.enter_context(_switching_often())
            while not (signals or errors):
                if waiting:
                    write()
                idle = threads - 1 - sum(helper.is_alive() for helper in helpers)
                with contextlib.suppress(RuntimeError):  # no more threads can be started
                    for _ in range(min(idle, len(pending) - (not waiting))):
                        (helper := threading.Thread(target=help_with, args=(signals,), name="sparsa compiler")).start()
                        helpers.append(helper)
                        ending.callback(helper.join)
                if not waiting:
                    break
            work(signals)
    if errors:
        raise errors[0]
    return codes
