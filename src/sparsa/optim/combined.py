"""`combine`: several optimizers that step as one."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.optim.groups import Group, check_parameters
from sparsa.optim.optimizer import Optimizer
from sparsa.optim.state import State


class _AllLocks:
    """Never waits for one lock while it holds another, since a fork takes them in an order of its own."""

    def __init__(self, locks: Sequence[threading.RLock]) -> None:
        self._locks = locks

    def __enter__(self) -> None:
        while True:
            held = []
            try:
                for lock in self._locks:
                    if not lock.acquire(blocking=False):
                        break
                    held.append(lock)
                else:
                    held = []
                    return
            finally:
                for taken in held:
                    taken.release()
            with lock:
                pass

    def __exit__(self, *details: object) -> None:
        for lock in self._locks:
            lock.release()


class Combined(Optimizer):
    """A view of its members, which keep their own groups, rules and state."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self._held, self._checked_groups = tuple(members), 0
        self._lock: Any = _AllLocks([member._lock for member in members])
        self._require_disjoint()

    @property
    def _members(self) -> Sequence[Optimizer]:
        return self._held

    @property
    def _groups(self) -> list[Group]:  # type: ignore[override]
        return [group for member in self._held for group in member._groups]

    def _require_disjoint(self) -> None:
        if (count := len(self._groups)) != self._checked_groups:  # a member may have been given another group
            if len({id(parameter) for parameter in self.params}) < len(self.params):
                raise SparsaValueError("two of the combined optimizers have the same parameter; give it to only one")
            check_parameters(self.params, [])
            self._checked_groups = count

    def _states(self) -> list[State]:
        self._require_disjoint()
        return [state for member in self._held for state in member._states()]

    @property
    def lr(self) -> float:
        """The first optimizer's learning rate. It cannot be assigned, since each rule needs a rate of its own."""
        return self._held[0].lr

    @lr.setter
    def lr(self, value: float) -> None:
        raise SparsaTypeError("combined optimizers have a learning rate each; assign to theirs, or to a group's")

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        raise SparsaTypeError("add the group to the one of the combined optimizers whose rule it should follow")

    def set_state(self, parameter: Any, state: Mapping[str, Any], rows: Any = None) -> None:
        owners = (member for member in self._held if any(parameter is own for own in member.params))
        next(owners, self._held[0]).set_state(parameter, state, rows)

    def __repr__(self) -> str:
        return f"combine({', '.join(map(repr, self._held))})"


def combine(*optimizers: Optimizer) -> Optimizer:
    """One `minimize`, `step`, `save` and `load` for several optimizers, each with its own rule.

    Parameters
    ----------
    *optimizers
        No two may have the same parameter. They stay usable, so a schedule goes on assigning to their `lr`.

    Returns
    -------
    Optimizer
        Its `params` and `param_groups` are theirs, in order.

    Examples
    --------
    >>> table, w = sa.Parameter(np.ones((3, 2))), sa.Parameter(np.ones(2))
    >>> optimizer = sa.optim.combine(sa.optim.RowWiseAdagrad([table], lr=0.5), sa.optim.Adam([w], lr=0.25))
    >>> step = optimizer.minimize(lambda table, w, ids: sa.sum(table[ids] @ w))
    >>> float(step(np.array([1])))
    2.0
    >>> table.to_numpy()[1].round(4), w.to_numpy().round(4)
    (array([0.5, 0.5]), array([0.75, 0.75]))
    """
    if not optimizers:
        raise SparsaValueError("combine needs at least one optimizer")
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise SparsaTypeError(f"each argument of combine is a sa.optim.Optimizer, not a {type(optimizer).__name__}")
    return Combined([member for optimizer in optimizers for member in optimizer._members])
