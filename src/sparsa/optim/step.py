"""`Step`: a loss, its gradient and an optimizer's update, called as one program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from sparsa.array.type_aliases import PyTree
from sparsa.compiler.explanation import Explanation
from sparsa.dispatch.dispatcher import call, explain_call
from sparsa.dispatch.programs import Operator, Programs
from sparsa.optim.counted_batches import BatchCounts
from sparsa.optim.state import State
from sparsa.optim.step_programs import Member, from_loss
from sparsa.tracing import pytrees
from sparsa.transforms.jit import Jitted


def step_arguments(states: Sequence[State]) -> tuple[tuple[Member, ...], list[Any]]:
    arguments = []
    for state in states:
        state.prepare()
        arguments.append(state.parameter._weights)
        arguments += state.arrays
    return tuple([state.member for state in states]), arguments


def take_step(states: Sequence[State], *arguments: Any) -> Any:
    """`call`, for a program that changes the parameters of these states."""
    for state in states:
        state.parameter._mark_changed()
    try:
        result = call(*arguments)
    finally:
        for state in states:
            if state.idle_step:
                state.parameter._protect_shared_memory()
    for state in states:
        state.finish_step()
    return result


class Stepper(Protocol):
    """What a step needs of its optimizer."""

    _lock: Any

    def _states(self) -> list[State]: ...


class Step:
    """One compiled step of training. Call it with a batch."""

    def __init__(self, optimizer: Stepper, loss: Callable[..., Any], has_aux: bool, max_norm: float | None) -> None:
        self._optimizer, self._loss, self._has_aux, self._max_norm = optimizer, loss, has_aux, max_norm
        self._programs = Programs()
        self._counts, self._table_lengths = BatchCounts(), set[int]()
        self._labels = Jitted(loss, ())._names
        self._names: tuple[Sequence[Member], list[str]] = (), []

    def _as_call(
        self, batch: Sequence[Any], keywords: dict[str, Any], states: Sequence[State] | None = None
    ) -> tuple[Operator, tuple[Any, ...], list[Any], Sequence[str]]:
        states = self._optimizer._states() if states is None else states
        members, arguments = step_arguments(states)
        if self._max_norm is not None:
            arguments.append(self._max_norm)
        if members != self._names[0]:
            self._names = members, self._named(members)
            self._table_lengths = {len(s.parameter._weights) for s in states if s.parameter.device == "cpu"}
        leaves: list[Any] = []
        shape = pytrees.flatten((batch, keywords), leaves)
        arguments += [self._counts.given_to(leaf, self._table_lengths) for leaf in leaves]
        static = self._loss, members, shape, self._has_aux, self._max_norm is not None
        return from_loss, static, arguments, self._names[1]

    def _named(self, members: Sequence[Member]) -> list[str]:
        """The arguments go by the names that the loss gives them."""
        labels = [*self._labels, *(f"parameter{number}" for number in range(len(self._labels), len(members)))]
        names = [f"{label}.{part}".rstrip(".") for label, m in zip(labels, members) for part in ("", *m.layout.names)]
        return [*names, *["max_norm"] * (self._max_norm is not None), *labels[len(members) :]]

    def __call__(self, *batch: PyTree, **keywords: PyTree) -> PyTree:
        with self._optimizer._lock:
            states = self._optimizer._states()
            return take_step(states, *self._as_call(batch, keywords, states), self._programs)

    def explain(self, *batch: PyTree, target: str | None = None, **keywords: PyTree) -> Explanation:
        """The kernels that this batch gets, and their code. It takes no step.

        Parameters
        ----------
        *batch, **keywords
            The arguments of a step.
        target
            An LLVM CPU name; by default this machine's.

        Returns
        -------
        Explanation
        """
        with self._optimizer._lock:
            return explain_call(*self._as_call(batch, keywords), target)
