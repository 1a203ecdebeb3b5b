"""Runs compilations on several threads. LLVM allows that if each has its own context and target machine."""

import contextlib
import heapq
import sys
import threading
from collections.abc import Callable, Iterator

from sparsa import heuristics
from sparsa.backends.llvm.llvm_lock import LLVM_LOCK, collector_paused, helping, using_llvm


@contextlib.contextmanager
def _switching_often() -> Iterator[None]:
    """A helper needs the GIL back after each of its many calls into LLVM, and would wait 5 ms for it each time."""
    before = sys.getswitchinterval()
    try:
        sys.setswitchinterval(min(before, heuristics.SECONDS_TO_YIELD_THE_GIL))
        yield
    finally:
        sys.setswitchinterval(before)


class Compilations:
    """Helpers compile each text as it is submitted, while the thread that holds the lock goes on to write more."""

    def __init__(self, threads: int) -> None:
        self._threads, self._helpers = threads, list[threading.Thread]()
        self._compilers: dict[str, Callable[[str], bytes]] = {}
        self._pending: list[tuple[int, str]] = []
        self._errors: list[BaseException] = []
        self._signals: set[int] = set()
        self.codes: dict[str, bytes] = {}

    def submit(self, text: str, compile: Callable[[str], bytes]) -> None:
        if text not in self._compilers and text not in self.codes:
            self._compilers[text] = compile
            heapq.heappush(self._pending, (-len(text), text))  # the longest first, so that the threads end together
            self._start_helpers(len(self._pending))

    def _start_helpers(self, wanted: int) -> None:
        self._helpers = [helper for helper in self._helpers if helper.is_alive()]
        for _ in range(min(wanted, self._threads - 1 - len(self._helpers))):
            with using_llvm(), contextlib.suppress(RuntimeError):  # no more threads can be started
                (helper := threading.Thread(target=self._help, name="sparsa compiler")).start()
                self._helpers.append(helper)

    def _help(self) -> None:
        with helping():
            self._work()

    def _work(self) -> None:
        while not (self._signals or self._errors):
            try:
                _, text = heapq.heappop(self._pending)
            except IndexError:
                return
            try:
                self.codes[text] = self._compilers[text](text)
            except BaseException as error:
                self._errors.append(error)

    def finish(self) -> None:
        """This thread joins in. A signal's handler runs once the compilations that have begun are done."""
        while True:
            with using_llvm() as self._signals:
                self._start_helpers(len(self._pending) - 1)
                self._work()
                for helper in self._helpers:
                    helper.join()
            if self._errors:
                raise self._errors[0]
            if not self._pending:
                return

    def abandon(self) -> None:
        self._pending.clear()
        with using_llvm():
            for helper in self._helpers:
                helper.join()


@contextlib.contextmanager
def side_by_side(threads: int) -> Iterator[Compilations]:
    """After the block, it holds the code for each text that was submitted."""
    compilations = Compilations(threads)
    # With the collector running, a finalizer in a helper could wait for the lock that this thread holds.
    with LLVM_LOCK, collector_paused(), _switching_often():
        try:
            yield compilations
            compilations.finish()
        except BaseException:
            compilations.abandon()
            raise
