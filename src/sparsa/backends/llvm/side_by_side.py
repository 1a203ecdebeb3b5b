"""Runs compilations on several threads. LLVM allows that if each has its own context and target machine."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable

from sparsa.backends.llvm.llvm_lock import collector_paused, helping, using_llvm


def side_by_side(compile: Callable[[str], bytes], texts: Iterable[str], threads: int) -> dict[str, bytes]:
    """The code for each text. A signal's handler runs once the compilations that have begun are done."""
    pending = collections.deque(sorted(set(texts), key=len))
    codes: dict[str, bytes] = {}
    errors: list[BaseException] = []

    def work(signals: set[int]) -> None:
        while not (signals or errors):
            try:
                text = pending.pop()  # the longest first, so that the threads end together
            except IndexError:
                return
            try:
                codes[text] = compile(text)
            except BaseException as error:
                errors.append(error)

    def help_with(signals: set[int]) -> None:
        with helping():
            work(signals)

    while pending and not errors:
        with using_llvm() as signals, contextlib.ExitStack() as ending:
            helpers = min(threads, len(pending)) - 1
            if helpers:  # a finalizer in one could wait for the lock that this thread holds
                ending.enter_context(collector_paused())
            with contextlib.suppress(RuntimeError):  # no more threads can be started
                for _ in range(helpers):
                    (helper := threading.Thread(target=help_with, args=(signals,), name="sparsa compiler")).start()
                    ending.callback(helper.join)
            work(signals)
    if errors:
        raise errors[0]
    return codes
