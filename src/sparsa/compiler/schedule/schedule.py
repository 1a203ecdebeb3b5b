"""Schedules: lists of steps, as data."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.recording import REWRITES, Step
from sparsa.compiler.schedule.steps import Steps
from sparsa.errors import ScheduleError

_VERSION = 1
T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class Schedule(Steps):
    """How the loops of a computation are arranged. It is immutable: each step returns a new schedule.

    Steps name loops, which start as the index variables in the operands' storage order. A schedule
    gives the right answer or raises `ScheduleError`. It prints as the Python that builds it.

    Examples
    --------
    >>> tiled = sa.Schedule().split("k", "tile", "lane", 8).vectorize("lane").parallel("i")
    >>> tiled
    sa.Schedule().split("k", "tile", "lane", 8).vectorize("lane").parallel("i")
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.compute("Y[i,k] = A[i,j] * X[j,k]", schedule=tiled, A=A, X=np.ones((3, 2)))
    array([[3., 3.],
           [3., 3.]])
    """

    _steps: tuple[Step, ...] = ()

    def __repr__(self) -> str:
        return "sa.Schedule()" + "".join(f".{step}" for step in self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule.from_json, (self.to_json(),)

    def to_json(self) -> str:
        """The schedule as text that `from_json` reads, in this release and in later ones."""
        return json.dumps({"version": _VERSION, "steps": [[step.name, *step.arguments] for step in self._steps]})

    @classmethod
    def from_json(cls, text: str) -> Schedule:
        """Reads what `to_json` wrote.

        Parameters
        ----------
        text
            A schedule's JSON.

        Returns
        -------
        Schedule

        Examples
        --------
        >>> sa.Schedule.from_json('{"version": 1, "steps": [["parallel", "i"]]}')
        sa.Schedule().parallel("i")
        """
        try:
            record = json.loads(text)
        except (TypeError, ValueError, RecursionError) as error:
            raise ScheduleError(f"a schedule's JSON could not be read: {error}") from None
        if not isinstance(record, dict) or not isinstance(record.get("steps"), list) or "version" not in record:
            raise ScheduleError('a schedule\'s JSON is an object with a "version" and a list of "steps"')
        if record["version"] != _VERSION:
            raise ScheduleError(f"this release reads schedules of version {_VERSION}, not {record['version']!r}")
        schedule = cls()
        for item in record["steps"]:
            if not (isinstance(item, list) and item and isinstance(item[0], str) and item[0] in REWRITES):
                raise ScheduleError(f"{item!r} is not a step. A step is a list that starts with {', '.join(REWRITES)}")
            try:
                schedule = getattr(schedule, item[0])(*item[1:])
            except TypeError as error:
                raise ScheduleError(f"{item!r} has the wrong arguments: {error}") from None
        return schedule


def with_operand_names(schedule: Schedule, names: Mapping[str, str]) -> Schedule:
    """The same steps, for operands that are called otherwise."""

    def renamed(role: str, value: str | int) -> str | int:
        if role == "expr":
            return re.sub(r"\b\w+\b(?!\s*\()", lambda word: names.get(word[0], word[0]), str(value))
        return names.get(str(value), value) if role == "operand" else value

    steps = (replace(step, given=tuple((role, renamed(role, v)) for role, v in step.given)) for step in schedule._steps)
    return Schedule(tuple(steps))


def apply_steps(schedule: Schedule, stage: Stage, plan: Callable[[Stage], T]) -> T:
    """Only the outcome must be legal, so steps may pass through illegal states.

    A refusal names the step after which the stage was never legal again.
    """
    stages = [stage]
    for step in schedule._steps:
        try:
            stages.append(step.apply(stages[-1]))
        except ScheduleError as error:
            raise ScheduleError(f"{step}: {error}") from None
    try:
        return plan(stages[-1])
    except ScheduleError as error:
        for step, before in zip(reversed(schedule._steps), reversed(stages[:-1])):
            if _is_legal(before, plan):
                raise ScheduleError(f"{step}: {error}") from None
        raise


def _is_legal(stage: Stage, plan: Callable[[Stage], object]) -> bool:
    try:
        plan(stage)
    except ScheduleError:
        return False
    return True
