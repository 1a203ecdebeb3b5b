"""Work on background threads, a bounded distance ahead of its reader."""

import collections
import contextlib
import itertools
import os
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

from sparsa.errors import SparsaValueError

Item = TypeVar("Item")
Result = TypeVar("Result")
THREAD_NAME = "sparsa-prefetch"
_GROUPS_AHEAD = 3
_GROUP_BYTES = 1 << 20  # items go over in groups, since waking a thread costs as much as a small training step
_GROUP_ITEMS = 64
_MOST_THREADS = 6  # about as many as the one thread that reads the file can feed
_SECONDS_TO_STOP = 5.0  # only a thread that waits on a silent pipe takes longer; it ends when the pipe does


class _AbandonedError(Exception):
    """Unwinds the background thread, closing its files."""


class Producer:
    """The background thread. Its queues are reentrant, since a garbage collection on any thread may stop it."""

    def __init__(self) -> None:
        self._groups: queue.SimpleQueue[tuple[list[Any], bool, BaseException | None]] = queue.SimpleQueue()
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_stopped = False

    def watched(self, items: Generator[Item, None, None]) -> Generator[Item, None, None]:
        """The same items, until the reader goes away. For work that may run long between two results."""
        with contextlib.closing(items):
            for item in items:
                if self._is_stopped:
                    raise _AbandonedError
                yield item

    def _run(self, items: Generator[tuple[Any, int], None, None]) -> None:
        group, size, failure = [], 0, None
        try:
            for item, item_bytes in self.watched(items):
                group.append(item)
                size += item_bytes
                if size >= _GROUP_BYTES or len(group) >= _GROUP_ITEMS:
                    self._groups.put((group, False, None))
                    group, size = [], 0
                    self._permits.get()
        except _AbandonedError:
            return
        except BaseException as error:
            failure = error
        self._groups.put((group, True, failure))

    def _stop(self, thread: threading.Thread) -> None:
        self._is_stopped = True
        self._permits.put(None)
        if thread is not threading.current_thread() and thread.is_alive():
            thread.join(_SECONDS_TO_STOP)

    def _receive(self) -> Iterator[Any]:
        process, is_last = os.getpid(), False
        for _ in range(_GROUPS_AHEAD - 1):
            self._permits.put(None)
        while not is_last:
            if os.getpid() != process:
                raise SparsaValueError("this stream was started before a fork; make a new one in each process")
            group, is_last, failure = self._groups.get()
            self._permits.put(None)
            yield from group
            if failure is not None:
                raise failure


def prefetched(produce: Callable[[Producer], Iterable[tuple[Item, int]]]) -> Generator[Item, None, None]:
    """The items that `produce` gives, each beside its size in bytes. Its error follows the items before it.

    The thread starts with the first item that is asked for. It ends with the last, or when this generator is
    closed or dropped, or before the interpreter exits.
    """
    producer = Producer()

    def items() -> Generator[tuple[Item, int], None, None]:
        yield from produce(producer)

    thread = threading.Thread(target=producer._run, args=(items(),), name=THREAD_NAME, daemon=True)
    stop = weakref.finalize(producer, producer._stop, thread)  # runs once: when it is called, or else at exit
    try:
        thread.start()
        yield from producer._receive()
    finally:
        stop()


def mapped(function: Callable[[Item], Result], items: Iterator[Item], threads: int) -> Generator[Result, None, None]:
    """As `map`, on some threads. The first item is done in place, so that a small file starts none."""
    yield from map(function, itertools.islice(items, 1 if threads > 1 else None))
    if (following := next(items, None)) is None:
        return
    from concurrent.futures import ThreadPoolExecutor

    threads = min(threads, _MOST_THREADS)
    with ThreadPoolExecutor(threads, THREAD_NAME) as pool:
        pending = collections.deque([pool.submit(function, following)])
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
