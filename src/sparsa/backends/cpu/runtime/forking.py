"""Makes a fork wait for work that a child could neither finish nor undo."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from sparsa.backends.cpu.runtime.threads import atomic, wait_until_zero
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Global, not_equal
from sparsa.compiler.loop.types import INDEX
from sparsa.system.forks import at_fork

STATE, STATE_BYTES = "sparsa_forks", 16
HANDLERS = "sparsa_before_fork", "sparsa_after_fork_in_parent", "sparsa_after_fork_in_child"
_FORKING, _INSIDE = range(2)
_state = Global(INDEX.pointer, STATE)

_LOCKS: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_LISTING = threading.RLock()
_HELD: list[threading.RLock] = []


@contextmanager
def without_forks(builder: Builder) -> Iterator[None]:
    """A block of generated code that no fork cuts in half. It must not need the GIL, nor return early."""
    builder.evaluate(atomic("add", _state, _INSIDE, 1))
    with builder.repeat(not_equal(atomic("load", _state, _FORKING), 0)):
        builder.evaluate(atomic("add", _state, _INSIDE, -1))
        wait_until_zero(builder, atomic("load", _state, _FORKING))
        builder.evaluate(atomic("add", _state, _INSIDE, 1))
    yield
    builder.evaluate(atomic("add", _state, _INSIDE, -1))


def define_handlers(builder: Builder) -> None:
    """For the C library: between Python's own handlers, a thread could take the GIL and then wait for the fork."""
    before, in_parent, in_child = HANDLERS
    with builder.function(before, [], exported=True):
        builder.evaluate(atomic("add", _state, _FORKING, 1))
        wait_until_zero(builder, atomic("load", _state, _INSIDE))
    with builder.function(in_parent, [], exported=True):
        builder.evaluate(atomic("add", _state, _FORKING, -1))
    with builder.function(in_child, [], exported=True):
        for word in _FORKING, _INSIDE:
            builder.store(_state, word, 0)


def lock_held_across_forks() -> threading.RLock:
    """A reentrant lock that a child never finds held by a thread that it lacks."""
    with _LISTING:
        _register_locks()
        _LOCKS.add(lock := threading.RLock())
    return lock


def _take_locks() -> None:
    _LISTING.acquire()
    for lock in list(_LOCKS):
        lock.acquire()
        _HELD.append(lock)


def _release_locks() -> None:
    while _HELD:
        _HELD.pop().release()
    _LISTING.release()


@functools.cache
def _register_locks() -> None:
    """Late, so that these locks are taken before those of the compiler and the log, as they are in a step."""
    at_fork(before=_take_locks, after_in_parent=_release_locks, after_in_child=_release_locks)
