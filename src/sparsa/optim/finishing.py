"""Sees that work is not left half done: by Ctrl-C, or by an optimizer that goes while rows still lag."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence

from sparsa.backends.llvm.llvm_lock import LLVM_LOCK
from sparsa.optim.groups import Group
from sparsa.optim.state import State
from sparsa.system.forks import at_fork


def to_the_end(work: Callable[[], object]) -> None:
    """Runs `work` again if it is cut short, and then raises. Repeating it must do no harm."""
    try:
        work()
    except Exception:  # a signal's handler may raise any class, but this may also be the work's own error
        work()
        raise
    except BaseException:
        to_the_end(work)
        raise


class Debts:
    """The steps that an optimizer owes to rows in shared memory. They are paid when it is dropped, and at exit."""

    def __init__(self, optimizer: object, groups: Sequence[Group], lock: threading.RLock) -> None:
        self._groups, self._lock = groups, lock
        weakref.finalize(optimizer, self._on_drop)
        _LIVE.add(self)
        _watch_forks()

    def _shared_states(self) -> list[State]:
        states = (state for group in self._groups for state in group.states)
        return [state for state in states if not state.parameter._shared.is_private]

    def _on_drop(self) -> None:
        if LLVM_LOCK._is_owned():  # type: ignore[attr-defined]
            # The collector has run inside the compiler, which cannot be entered again to compile the catch-up.
            threading.Thread(target=self._on_drop).start()
            return
        with self._lock:
            for state in self._shared_states():
                parameter = state.parameter
                if parameter._trainer in (state, None) and parameter._shared.is_intact():
                    if parameter._lags:
                        parameter._settle()
                    parameter._shared.unlock()
                    parameter._trainer = None  # so that the two are freed without the collector

    def pay_for_mapped_rows(self) -> None:
        with self._lock:
            for state in self._shared_states():
                if state.parameter._lags and state.parameter._shared.is_mapped():
                    state.parameter._settle()


_LIVE: weakref.WeakSet[Debts] = weakref.WeakSet()


def _before_fork() -> None:
    """A child would share a mapped file but copy the record of what its rows are owed, so both would pay."""
    for debts in list(_LIVE):
        debts.pay_for_mapped_rows()


@functools.cache
def _watch_forks() -> None:
    at_fork(before=_before_fork)
