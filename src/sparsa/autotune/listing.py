"""`tasks`: a program's tuning tasks and their candidates, for people."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sparsa.array.type_aliases import PyTree
from sparsa.backends.cpu.backend import CpuBackend
from sparsa.backends.llvm.machine import find_target
from sparsa.compiler.formats.format import AnyFormat, transposed
from sparsa.compiler.graph.tasks import Task, letter
from sparsa.compiler.planner import Call, Planner
from sparsa.compiler.records.record import Choice
from sparsa.compiler.schedule.schedule import Schedule, with_operand_names
from sparsa.dispatch.dispatcher import traced_for_backend
from sparsa.dispatch.programs import TracedCall
from sparsa.errors import SparsaTypeError
from sparsa.tracing.trace import CURRENT
from sparsa.transforms.jit import Jitted


@dataclass(frozen=True)
class Candidate:
    """The `formats` of the operands that change theirs, by name, and the `schedule`, or None for the default one."""

    formats: dict[str, AnyFormat]
    schedule: Schedule | None

    def __repr__(self) -> str:
        formats = ", ".join(_describe(name, format) for name, format in self.formats.items()) or "formats as given"
        return f"{formats}; {'the default schedule' if self.schedule is None else self.schedule}"


def _describe(name: str, format: AnyFormat) -> str:
    if format.name is None and format.ndim == 2 and (turned := transposed(format, (1, 0)).name):
        return f"{name}.T: {turned}"
    return f"{name}: {format.name or format}"


def public_candidate(task: Task, choice: Choice) -> Candidate:
    names = {letter(number): operand.name for number, operand in enumerate(task.operands)}
    schedule = None if choice.schedule is None else with_operand_names(choice.schedule, names)
    return Candidate({task.operands[number].name: format for number, format in choice.layout}, schedule)


class TuningTask:
    """One kernel's computation. `expression` has the names that its candidates use."""

    def __init__(self, task: Task, planner: Planner, call: Call) -> None:
        self._task, self._planner, self._call = task, planner, call
        self.expression = task.node.describe()

    def candidates(self, target: str | None = None) -> list[Candidate]:
        """Each format that the rules offer, with its default schedule and those that differ from it in one choice.

        Parameters
        ----------
        target
            An LLVM CPU name; by default this machine's.

        Returns
        -------
        list of Candidate
            The first is what runs untuned. The tuner also combines these changes.
        """
        listed = self._planner.candidates(
            self._task, self._call, None if target is None else CpuBackend(find_target(target))
        ).listed()
        return [public_candidate(self._task, candidate.choice) for candidate in listed]

    def __repr__(self) -> str:
        return f"Task({self.expression})"


@contextmanager
def traced_for_tuning(
    f: Any, arguments: Sequence[Any], keywords: dict[str, Any]
) -> Iterator[tuple[TracedCall, Planner, Call]]:
    """For the backend that the operands are on."""
    if CURRENT.get():
        raise SparsaTypeError("a function is tuned on real data, so tune it before it is called under jit")
    if not callable(f):
        raise SparsaTypeError(f"the first argument is the function to tune, not {type(f).__name__}")
    call = (f if hasattr(f, "_as_call") else Jitted(f, ()))._as_call(arguments, keywords)
    with traced_for_backend(*call) as (traced, backend):
        planner = traced.planner(backend)
        yield traced, planner, Call(planner.graph, traced.flat, traced.patterns)


def tasks(f: Callable[..., PyTree], /, *arguments: PyTree, **keywords: PyTree) -> list[TuningTask]:
    """The tuning tasks of `f` for these arguments: one for each stage that has no schedule of yours. Nothing runs.

    Parameters
    ----------
    f
        As for `tune`.
    *arguments, **keywords
        Those of a call of `f`.

    Returns
    -------
    list of TuningTask
        Each has an `expression`, and lists its `candidates()`.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> (task,) = sa.tasks(lambda A, x: A @ x, A, np.ones(3))
    >>> task.candidates()[0].formats
    {}
    """
    with traced_for_tuning(f, arguments, keywords) as (_, planner, call):
        return [TuningTask(task, planner, call) for task in planner.tasks]
